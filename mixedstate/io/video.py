"""Video files, through PyAV."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import av
import numpy as np

from mixedstate import limits
from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.io.files import PathLike, atomic, local_file, reading

# Playlists and other formats that name further files or addresses are left out on purpose. The sound
# formats are here so that the message can say that there is no video.
_FORMATS = (
    "mov,avi,matroska,webm,mpeg,mpegts,mpegvideo,m4v,h264,hevc,ivf,gif,apng,flv,asf,ogg,mxf,dv,nut,"
    "yuv4mpegpipe,wav,mp3,flac,aac"
)
# PyAV 18 refuses a file whose tags are not UTF-8 unless told otherwise; later releases lack the option.
_LENIENT_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
)
_NEARLY_SQUARE = 1.125


def decode(path: PathLike) -> Iterator[tuple[float | None, Host]]:
    """The time and the upright, grey picture of each frame. Raises at the end if the file is cut short."""
    file = local_file(path)
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "file"}
    with reading(path, "video"):
        try:
            container = av.open(
                f"file:{file.resolve()}", options=options, **_LENIENT_TAGS
            )
        except (av.InvalidDataError, av.ArgumentError, av.EOFError) as error:
            raise DataError(
                "not a video in a known format, or damaged or truncated"
            ) from error
        with container:
            streams = [
                s
                for s in container.streams.video
                if not s.disposition & s.disposition.attached_pic
            ]
            if not streams:
                raise DataError(
                    "has no video stream"
                    + (", only audio" if container.streams.audio else "")
                )
            stream = streams[0]
            if (codec := stream.codec_context) is None:
                raise DataError("its video codec is not supported")
            limits.require(
                codec.width * codec.height, limits.FRAME_PIXELS, "pixels in a frame"
            )
            if container.format.name == "gif" and not _ends_with_trailer(file):
                raise DataError("truncated: the GIF has no end marker")
            codec.thread_type = "AUTO"
            picture = _Picture(stream)
            for frame in _deinterlaced(_sound_frames(container, stream, path)):
                yield frame.time, picture(frame)


def _ends_with_trailer(file: Any) -> bool:
    with file.open("rb") as content:
        content.seek(max(file.stat().st_size - 256, 0))
        return bool(content.read().rstrip(b"\0\r\n").endswith(b"\0;"))


def _sound_frames(container: Any, stream: Any, path: PathLike) -> Iterator[Any]:
    """Decoded frames, checked against what the container says it holds."""
    # An MPEG stream states no length and may be cut anywhere, so a damaged end is normal there.
    open_ended = container.format.name in ("mpeg", "mpegts", "mpegvideo")
    packets, count, end, size, damaged = 0, 0, 0.0, None, None
    for packet in container.demux():
        if packet.pts is not None or packet.dts is not None:
            ticks = max(t for t in (packet.pts, packet.dts) if t is not None) + (
                packet.duration or 0
            )
            end = max(end, float(ticks * packet.time_base))
        if packet.stream is not stream:
            continue
        packets += packet.size > 0
        try:
            frames = packet.decode()
        except av.InvalidDataError as error:
            raise DataError(f"damaged or truncated after frame {count}") from error
        if packet.is_corrupt and not open_ended:
            raise DataError(f"damaged or truncated after frame {count}")
        for frame in frames:
            if (size := size or (frame.width, frame.height)) != (
                frame.width,
                frame.height,
            ):
                change = f"{size[0]}×{size[1]} to {frame.width}×{frame.height}"
                raise DataError(
                    f"the frame size changes from {change} at frame {count}"
                )
            if frame.is_corrupt:
                damaged = count if damaged is None else damaged
            if damaged is None:
                yield frame
            elif not open_ended or count > damaged + 2:
                raise DataError(f"frame {damaged} is damaged")
            count += 1
    if count == 0:
        raise DataError("holds no frame that can be decoded")
    if damaged is not None:
        warnings.warn(
            f"{path}: the stream is cut within frame {damaged}; it is read up to there",
            stacklevel=1,
        )
    rate = float(stream.average_rate or stream.guessed_rate or 25)
    if stream.frames > packets and (
        container.format.name != "avi" or end * rate < stream.frames - 1.5
    ):
        raise DataError(f"truncated: it holds {packets} of its {stream.frames} frames")
    stated = (container.duration or 0) / av.time_base
    if not stream.frames and not open_ended and end < stated - 1.5 / rate - 0.05:
        raise DataError(f"truncated: it ends at {end:.2f} s of {stated:.2f} s")


def _deinterlaced(frames: Iterator[Any]) -> Iterator[Any]:
    """From the first interlaced frame on, pass frames through FFmpeg's filter."""
    for first in frames:
        if not first.interlaced_frame:
            yield first
            continue
        graph = av.filter.Graph()
        source = graph.add_buffer(
            width=first.width,
            height=first.height,
            format=first.format,
            time_base=first.time_base,
        )
        graph.link_nodes(
            source, graph.add("yadif", "deint=interlaced"), graph.add("buffersink")
        ).configure()
        for frame in itertools.chain([first], frames, [None]):
            graph.vpush(frame)
            with contextlib.suppress(av.BlockingIOError, av.EOFError):
                while True:
                    yield graph.vpull()


class _Picture:
    """Converts a stream's frames to upright grey arrays with square pixels."""

    def __init__(self, stream: Any) -> None:
        aspect = float(stream.sample_aspect_ratio or 1)
        # Resampling would disturb fine motion more than the slight stretch of PAL and NTSC pixels does.
        self._stretch = (
            1.0 if 1 / _NEARLY_SQUARE <= aspect <= _NEARLY_SQUARE else aspect
        )
        self._converter = av.video.reformatter.VideoReformatter()
        self._turns: int | None = None

    def __call__(self, frame: Any) -> Host:
        if self._turns is None:
            self._turns = round(frame.rotation / 90)
        width = max(round(frame.width * self._stretch), 1)
        limits.require(width * frame.height, limits.FRAME_PIXELS, "pixels in a frame")
        deep = max(component.bits for component in frame.format.components) > 8
        grey = self._converter.reformat(
            frame,
            width,
            frame.height,
            "gray16le" if deep else "gray",
            interpolation="BICUBIC",
        )
        return np.ascontiguousarray(np.rot90(grey.to_ndarray(), self._turns))


@contextlib.contextmanager
def video_writer(
    path: PathLike, rate: float = 25, *, overwrite: bool = False
) -> Iterator[Callable[[Host], None]]:
    """A function that appends a grey or RGB uint8 frame. The file appears when the block ends."""
    with (
        atomic(path, overwrite) as temporary,
        av.open(f"file:{temporary}", "w") as container,
    ):
        stream = container.add_stream(
            "libx264",
            rate=Fraction(rate).limit_denominator(1001),
            options={"crf": "16"},
        )
        started = False

        def write(picture: Host) -> None:
            nonlocal started
            even = [(0, n % 2) for n in picture.shape[:2]] + [(0, 0)] * (
                picture.ndim - 2
            )
            frame = av.VideoFrame.from_ndarray(
                np.pad(picture, even, "edge"), "gray" if picture.ndim == 2 else "rgb24"
            )
            if not started:
                stream.codec_context.width, stream.codec_context.height, started = (
                    frame.width,
                    frame.height,
                    True,
                )
            container.mux(stream.encode(frame))

        yield write
        container.mux(stream.encode(None))
