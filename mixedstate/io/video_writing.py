"""Writing video, through PyAV."""

import contextlib
from collections.abc import Callable, Iterator
from fractions import Fraction

import av
import numpy as np
from jaxtyping import UInt8

from mixedstate.arrays import Host
from mixedstate.io.files import PathLike, atomic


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
