"""Video files, through PyAV."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import av.filter
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from jaxtyping import Integer

from mixedstate import limits
from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.io import gif
from mixedstate.io.files import VIDEOS, PathLike, local_file, reading
from mixedstate.io.video_damage import CheckedDecoder

# Playlists and other formats that name further files or addresses are left out on
# purpose. The sound formats are here so that the message can say there is no video.
_FORMATS = (
    "mov,avi,matroska,webm,mpeg,mpegts,mpegvideo,m4v,h264,hevc,ivf,gif,apng,flv,asf,"
    "ogg,mxf,dv,nut,yuv4mpegpipe,wav,mp3,flac,aac"
)


def decode(path: PathLike) -> Iterator[tuple[float | None, Integer[Host, "rows cols"]]]:
    """Yield the time and the upright, grey picture of each frame.

    Raises:
        DataError: If the file is damaged, or after the last frame if it is cut short.
    """
    file = local_file(path)
    with reading(path, "video"), _open_container(file) as container:
        stream = _video_stream(container)
        if container.format.name == "gif":
            gif.check_blocks(file)
        stream.codec_context.thread_type = "AUTO"
        to_grey = _GreyConverter(stream)
        frames = CheckedDecoder(container, stream, path).frames()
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
        if file.suffix.lower() not in VIDEOS:
            raise DataError(
                f"the suffix {file.suffix!r} is not one that is known for video, "
                "pictures or fields, and the content is in no known format of video"
            ) from error
        raise DataError(
            "not a video in a known format, or damaged or truncated"
        ) from error
    return container


def _video_stream(container: InputContainer) -> av.VideoStream:
    """The default video stream, or else the first, if it can be decoded."""
    streams = [
        stream
        for stream in container.streams.video
        if not stream.disposition & stream.disposition.attached_pic
    ]
    if not streams:
        if container.streams.audio:
            raise DataError("has no video stream, only audio")
        raise DataError("has no video stream")
    stream = max(
        streams, key=lambda own: bool(own.disposition & own.disposition.default)
    )
    codec = stream.codec_context
    if codec is None:
        raise DataError("its video codec is not supported")
    limits.require_frame(codec.width, codec.height)
    return stream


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
        self._reformatter = VideoReformatter()
        self._display: Host | None = None

    def __call__(self, frame: av.VideoFrame) -> Integer[Host, "rows cols"]:
        # The first frame's turn and mirror hold for the whole stream.
        if self._display is None:
            self._display = _display_matrix(frame)
        width = max(round(frame.width * self._stretch), 1)
        limits.require_frame(width, frame.height)
        bits = max(component.bits for component in frame.format.components)
        grey_format = "gray16le" if bits > 8 else "gray"
        grey = self._reformatter.reformat(
            frame, width, frame.height, grey_format, interpolation="BICUBIC"
        )
        picture = grey.to_ndarray()
        (right_of_right, down_of_right), (right_of_down, down_of_down) = self._display
        if abs(down_of_right) > abs(right_of_right):
            picture = picture.T
            steps = (down_of_right, right_of_down)
        else:
            steps = (down_of_down, right_of_right)
        reversed_axes = tuple(axis for axis, step in enumerate(steps) if step < 0)
        return np.ascontiguousarray(np.flip(picture, reversed_axes))


def _display_matrix(frame: av.VideoFrame) -> Integer[Host, "2 2"]:
    """Where a player takes a step to the right, and a step down, as (right, down)."""
    data = frame.side_data.get("DISPLAYMATRIX")
    if data is None:
        return np.eye(2, dtype=int)
    return np.frombuffer(bytes(data), np.int32).reshape(3, 3)[:2, :2]
