"""Video files, through PyAV."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import av.filter
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from jaxtyping import Integer, UInt8

from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.io.files import PathLike, atomic, local_file, reading
from mixedstate.io.images import check_frame_size

# Playlists and other formats that name further files or addresses are left out on
# purpose. The sound formats are here so that the message can say there is no video.
_FORMATS = (
    "mov,avi,matroska,webm,mpeg,mpegts,mpegvideo,m4v,h264,hevc,ivf,gif,apng,flv,asf,"
    "ogg,mxf,dv,nut,yuv4mpegpipe,wav,mp3,flac,aac"
)
# These state no length and may be cut anywhere, so a damaged end is normal in them.
_OPEN_ENDED_FORMATS = ("mpeg", "mpegts", "mpegvideo")
# How many frames may follow a damaged one, if the damage is to count as such an end.
_FRAMES_AFTER_CUT = 2
# A stated length is rounded, so a whole file may end this much before it.
_SLACK_FRAMES = 1.5
_SLACK_SECONDS = 0.05
# The frames a second that are assumed for a stream that gives no rate.
_DEFAULT_RATE = 25
# Pixels up to this aspect ratio are taken as square. Resampling would disturb fine
# motion more than the slight stretch of PAL and NTSC pixels does.
_NEARLY_SQUARE = 1.125
# How far from a GIF's end to look for its end marker, which padding may follow.
_GIF_TAIL_BYTES = 256


def decode(path: PathLike) -> Iterator[tuple[float | None, Integer[Host, "rows cols"]]]:
    """Yield the time and the upright, grey picture of each frame.

    Raises:
        DataError: If the file is damaged, or after the last frame if it is cut short.
    """
    file = local_file(path)
    with reading(path, "video"), _open_container(file) as container:
        stream = _video_stream(container)
        if container.format.name == "gif" and not _has_gif_end_marker(file):
            raise DataError("truncated: the GIF has no end marker")
        stream.codec_context.thread_type = "AUTO"
        to_grey = _GreyConverter(stream)
        frames = _CheckedDecoder(container, stream, path).frames()
        for frame in _deinterlaced(frames):
            yield frame.time, to_grey(frame)


def _open_container(file: Path) -> InputContainer:
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "file"}
    # PyAV 18 refuses a file whose tags are not UTF-8 unless it is told otherwise.
    # Later releases lack the option.
    lenient_tags: dict[str, Any] = {}
    if av.__version__.startswith("18."):
        lenient_tags["metadata_errors"] = "replace"
    try:
        container: InputContainer = av.open(
            f"file:{file.resolve()}", options=options, **lenient_tags
        )
    except (av.InvalidDataError, av.ArgumentError, av.EOFError) as error:
        raise DataError(
            "not a video in a known format, or damaged or truncated"
        ) from error
    return container


def _video_stream(container: InputContainer) -> av.VideoStream:
    """The first video stream that is not cover art, if it can be decoded."""
    streams = [
        stream
        for stream in container.streams.video
        if not stream.disposition & stream.disposition.attached_pic
    ]
    if not streams:
        if container.streams.audio:
            raise DataError("has no video stream, only audio")
        raise DataError("has no video stream")
    codec = streams[0].codec_context
    if codec is None:
        raise DataError("its video codec is not supported")
    check_frame_size(codec.width, codec.height)
    return streams[0]


def _has_gif_end_marker(file: Path) -> bool:
    with file.open("rb") as content:
        content.seek(max(file.stat().st_size - _GIF_TAIL_BYTES, 0))
        tail = content.read()
    return tail.rstrip(b"\0\r\n").endswith(b"\0;")


class _CheckedDecoder:
    """Decodes a stream once, and checks it against what its container declares."""

    def __init__(
        self, container: InputContainer, stream: av.VideoStream, path: PathLike
    ) -> None:
        self._container = container
        self._stream = stream
        self._path = path
        self._open_ended = container.format.name in _OPEN_ENDED_FORMATS
        # What has been seen so far.
        self._n_packets = 0
        self._n_frames = 0
        self._end_time = 0.0
        self._size: str | None = None
        self._first_damaged: int | None = None

    def frames(self) -> Iterator[av.VideoFrame]:
        """Yield the frames that come before any damage."""
        for packet in self._container.demux():
            # The container's duration covers all of its streams, and so must this.
            self._note_end_time(packet)
            if packet.stream is not self._stream:
                continue
            for frame in self._decode(packet):
                self._check_size(frame)
                self._check_damage(frame)
                if self._first_damaged is None:
                    yield frame
                self._n_frames += 1

        if self._n_frames == 0:
            raise DataError("holds no frame that can be decoded")
        if self._first_damaged is not None:
            warnings.warn(
                f"{self._path}: the stream is cut within frame {self._first_damaged}; "
                "it is read up to there",
                stacklevel=1,
            )
        self._check_length()

    def _note_end_time(self, packet: "av.Packet[Any]") -> None:
        stamps = [stamp for stamp in (packet.pts, packet.dts) if stamp is not None]
        if stamps:
            ticks = max(stamps) + (packet.duration or 0)
            self._end_time = max(self._end_time, float(ticks * packet.time_base))

    def _decode(self, packet: "av.Packet[Any]") -> list[av.VideoFrame]:
        # An empty packet only flushes the decoder.
        if packet.size > 0:
            self._n_packets += 1
        message = f"damaged or truncated after frame {self._n_frames}"
        try:
            frames = self._stream.decode(packet)
        except av.InvalidDataError as error:
            raise DataError(message) from error
        if packet.is_corrupt and not self._open_ended:
            raise DataError(message)
        return frames

    def _check_size(self, frame: av.VideoFrame) -> None:
        size = f"{frame.width}×{frame.height}"
        if self._size is None:
            self._size = size
        if size != self._size:
            raise DataError(
                f"the frame size changes from {self._size} to {size} "
                f"at frame {self._n_frames}"
            )

    def _check_damage(self, frame: av.VideoFrame) -> None:
        """Refuse damage, except in the last frames of an open-ended stream."""
        if frame.is_corrupt and self._first_damaged is None:
            self._first_damaged = self._n_frames
        if self._first_damaged is None:
            return
        frames_since = self._n_frames - self._first_damaged
        if not self._open_ended or frames_since > _FRAMES_AFTER_CUT:
            raise DataError(f"frame {self._first_damaged} is damaged")

    def _check_length(self) -> None:
        """Refuse a file that ended before its stated number of frames or duration."""
        stream = self._stream
        rate = float(stream.average_rate or stream.guessed_rate or _DEFAULT_RATE)
        if stream.frames:
            truncated = self._n_packets < stream.frames
            if truncated and self._container.format.name == "avi":
                # AVI also counts dropped frames, which have no packet.
                truncated = self._end_time * rate < stream.frames - _SLACK_FRAMES
            if truncated:
                raise DataError(
                    f"truncated: it holds {self._n_packets} "
                    f"of its {stream.frames} frames"
                )
        elif not self._open_ended:
            duration = (self._container.duration or 0) / av.time_base
            if self._end_time < duration - _SLACK_FRAMES / rate - _SLACK_SECONDS:
                raise DataError(
                    f"truncated: it ends at {self._end_time:.2f} s of {duration:.2f} s"
                )


def _deinterlaced(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """From the first interlaced frame on, pass frames through FFmpeg's yadif filter."""
    for first in frames:
        if first.interlaced_frame:
            break
        yield first
    else:
        return

    graph = av.filter.Graph()
    source = graph.add_buffer(
        width=first.width,
        height=first.height,
        format=first.format,
        time_base=first.time_base,
    )
    yadif = graph.add("yadif", "deint=interlaced")
    sink = graph.add("buffersink")
    graph.link_nodes(source, yadif, sink).configure()
    # None marks the end, which makes the filter give up the frames that it holds.
    for frame in itertools.chain([first], frames, [None]):
        graph.vpush(frame)
        with contextlib.suppress(av.BlockingIOError, av.EOFError):
            while True:
                yield graph.vpull()


class _GreyConverter:
    """Converts a stream's frames to upright grey arrays with square pixels."""

    def __init__(self, stream: av.VideoStream) -> None:
        self._stretch = float(stream.sample_aspect_ratio or 1)
        if 1 / _NEARLY_SQUARE <= self._stretch <= _NEARLY_SQUARE:
            self._stretch = 1.0
        self._reformatter = VideoReformatter()
        self._quarter_turns: int | None = None

    def __call__(self, frame: av.VideoFrame) -> Integer[Host, "rows cols"]:
        # The first frame's rotation holds for the whole stream.
        if self._quarter_turns is None:
            self._quarter_turns = round(frame.rotation / 90)
        width = max(round(frame.width * self._stretch), 1)
        check_frame_size(width, frame.height)
        bits = max(component.bits for component in frame.format.components)
        grey_format = "gray16le" if bits > 8 else "gray"
        grey = self._reformatter.reformat(
            frame, width, frame.height, grey_format, interpolation="BICUBIC"
        )
        return np.ascontiguousarray(np.rot90(grey.to_ndarray(), self._quarter_turns))


@contextlib.contextmanager
def video_writer(
    path: PathLike, rate: float | int = 25, *, overwrite: bool = False
) -> Iterator[Callable[[UInt8[Host, "rows cols *rgb"]], None]]:
    """Give a function that appends a grey or RGB uint8 frame to an H.264 video.

    The file appears when the block ends.

    Args:
        path: Where to write. The suffix chooses the container.
        rate: The frames a second.
        overwrite: Whether to replace an existing file.
    """
    # The rates of NTSC, such as 30000/1001, have the largest usual denominator.
    exact_rate = Fraction(rate).limit_denominator(1001)
    with (
        atomic(path, overwrite) as temporary,
        av.open(f"file:{temporary}", "w") as container,
    ):
        # A rate factor of 16 is close to lossless to the eye.
        stream = container.add_stream("libx264", rate=exact_rate, options={"crf": "16"})
        started = False

        def write(picture: Host) -> None:
            nonlocal started
            frame = _to_video_frame(picture)
            if not started:
                stream.codec_context.width = frame.width
                stream.codec_context.height = frame.height
                started = True
            container.mux(stream.encode(frame))

        yield write
        # Encoding None flushes the frames that the encoder still holds.
        container.mux(stream.encode(None))


def _to_video_frame(picture: Host) -> av.VideoFrame:
    """A frame whose sides are even, as the encoder needs, by repeating the edge."""
    rows, cols = picture.shape[:2]
    padding = [(0, rows % 2), (0, cols % 2)]
    pixel_format = "gray"
    if picture.ndim > 2:
        padding.append((0, 0))
        pixel_format = "rgb24"
    return av.VideoFrame.from_ndarray(np.pad(picture, padding, "edge"), pixel_format)
