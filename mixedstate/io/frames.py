"""The one reader of frames, whatever they are stored as."""

import dataclasses
import glob
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from mixedstate import limits
from mixedstate.arrays import Host, first_index
from mixedstate.errors import DataError
from mixedstate.io import images
from mixedstate.io.files import PathLike, local_file, members

Timed: TypeAlias = tuple[float | None, Host]
FrameSource: TypeAlias = "PathLike | Frames | Host | Iterable[Any]"
Region: TypeAlias = tuple[int, int, int, int]
ARRAYS = (".npy", ".npz", ".nc", ".nc4", ".cdf", ".h5", ".hdf5")


@dataclasses.dataclass(frozen=True, repr=False)
class Frames:
    """Grey frames that are decoded as they are iterated over. `np.asarray(frames)` holds them all.

    Attributes:
        name: Where they come from, for messages.
        repeatable: Whether they can be iterated over more than once.
        downscale: How many times smaller they are than their source.
        numbers: Which frames of the source they are.
    """

    name: str
    source: Callable[[], Iterator[Timed]]
    repeatable: bool = True
    downscale: int = 1
    numbers: range = range(2**62)

    def timed(self) -> Iterator[Timed]:
        """Each frame with its time in seconds, or None if the source has no times."""
        return self.source()

    def __iter__(self) -> Iterator[Host]:
        return (frame for _, frame in self.source())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Host:
        return np.array(list(self), dtype)

    def __repr__(self) -> str:
        return f"Frames({self.name!r})"


def read_frames(
    source: FrameSource,
    *,
    downscale: int = 1,
    roi: Region | None = None,
    start: int = 0,
    stop: int | None = None,
    stride: int = 1,
) -> Frames:
    """Open frames lazily, grey and upright.

    Args:
        source: A video, a TIFF stack, a folder or glob of stills, a list of stills, a file that holds
            an array, an array with axes (time, rows, cols[, channels]), or an iterable of frames.
        downscale: Average blocks of this many pixels each way.
        roi: Keep only (left, top, width, height), in pixels of the upright frame before downscaling.
        start: The first frame to keep.
        stop: The frame to stop before.
        stride: Keep every this many frames.

    Raises:
        DataError: When opening or iterating, if the source is missing, damaged, truncated, or
            changes size.
    """
    if downscale < 1 or stride < 1 or start < 0 or (stop is not None and stop <= start):
        raise DataError(
            f"need downscale ≥ 1, stride ≥ 1 and 0 ≤ start < stop, not {downscale}, {stride}, {start} and {stop}"
        )
    frames = source if isinstance(source, Frames) else _open(source)
    if (downscale, roi, start, stop, stride) == (1, None, 0, None, 1):
        return frames

    def selected() -> Iterator[Timed]:
        for time, frame in itertools.islice(frames.timed(), start, stop, stride):
            yield time, reduce(frame, roi, downscale, frames.name)

    numbers = frames.numbers[start:stop:stride]
    return Frames(
        frames.name, selected, frames.repeatable, frames.downscale * downscale, numbers
    )


def reduce(picture: Host, roi: Region | None, downscale: int, name: str) -> Host:
    """Crop a picture, then average blocks of it."""
    if roi is not None:
        left, top, width, height = roi
        rows, cols = picture.shape
        if (
            min(left, top, width - 1, height - 1) < 0
            or left + width > cols
            or top + height > rows
        ):
            raise DataError(
                f"{name}: the region {tuple(roi)} does not lie within the {cols}×{rows} frame"
            )
        picture = picture[top : top + height, left : left + width]
    if downscale == 1:
        return picture
    rows, cols = (n // downscale for n in picture.shape)
    if not rows or not cols:
        raise DataError(
            f"{name}: frames of shape {picture.shape} are too small to reduce {downscale} times"
        )
    kind = np.result_type(picture.dtype, np.float32)
    strips = (
        picture[: rows * downscale, : cols * downscale]
        .reshape(rows, downscale, -1)
        .sum(1, kind)
    )
    return np.asarray(
        sum(strips[:, k::downscale] for k in range(downscale)) / downscale**2
    )


def _open(source: Any) -> Frames:
    if isinstance(source, str | os.PathLike):
        return _open_path(os.fspath(source))
    if (
        isinstance(source, list | tuple)
        and source
        and all(isinstance(p, str | os.PathLike) for p in source)
    ):
        return _stills(f"{source[0]}, …", [local_file(path) for path in source])
    if hasattr(source, "shape"):
        return _array("the array", np.asarray(source))
    if not isinstance(source, Iterable):
        raise DataError(
            f"frames must be a path, an array or an iterable of frames, not {type(source).__name__}"
        )
    name = "the frames"
    return Frames(
        name,
        lambda: _checked(name, ((None, f) for f in source)),
        not isinstance(source, Iterator),
    )


def _open_path(name: str) -> Frames:
    path = Path(name)
    if path.is_dir() or (
        not path.exists() and "://" not in name and glob.has_magic(name)
    ):
        return _stills(name, stills_among(members(name), name))
    if (suffix := local_file(name).suffix.lower()) in images.STILLS:
        return _stills(name, [path])
    if suffix in ARRAYS:
        from mixedstate.io.fields import read_field

        return _array(name, np.asarray(read_field(path)))
    from mixedstate.io import video

    return Frames(name, lambda: video.decode(name))


def natural_order(path: Path) -> list[Any]:
    """A sort key under which 2 comes before 10."""
    return [
        int(part) if k % 2 else part
        for k, part in enumerate(re.split(r"(\d+)", str(path).casefold()))
    ]


def _in_time_order(paths: Sequence[Path]) -> list[Path]:
    """Natural order, unless the names differ only by one decimal number, such as a time."""
    parts = [re.fullmatch(r"(\D*)(\d+\.\d+)(\D*)", path.name) for path in paths]
    if all(parts) and len({path.parent for path in paths}) == 1:
        return [
            path
            for _, path in sorted(
                (float(part[2]), path) for part, path in zip(parts, paths) if part
            )
        ]
    return sorted(paths, key=natural_order)


def stills_among(paths: Iterable[Path], name: str) -> list[Path]:
    """The stills that form a sequence, in natural order.

    A picture whose name follows another pattern than the numbered ones, such as a mask, is a stray.
    """
    stills = [
        p
        for p in paths
        if p.suffix.lower() in images.STILLS
        and not p.name.startswith(".")
        and p.is_file()
    ]
    if not stills:
        raise DataError(f"{name}: no image files found")

    def pattern(path: Path) -> str:
        return re.sub(
            r"\d+",
            "#",
            path.name.casefold().replace(".jpeg", ".jpg").replace(".tiff", ".tif"),
        )

    (commonest, count), *others = Counter(map(pattern, stills)).most_common()
    if others and others[0][1] > 1:
        raise DataError(
            f"{name}: holds two sequences, {commonest} and {others[0][0]}; choose one with a glob"
        )
    return _in_time_order([p for p in stills if count == 1 or pattern(p) == commonest])


def _stills(name: str, paths: Sequence[Path]) -> Frames:
    return Frames(
        name,
        lambda: _checked(
            name, ((None, p) for path in paths for p in images.read_pictures(path))
        ),
    )


def _array(name: str, array: Host) -> Frames:
    if array.ndim == 2 or (
        array.ndim == 3 and array.shape[-1] in (3, 4) and array.shape[0] > 16
    ):
        raise DataError(
            f"{name}: shape {array.shape} is a single frame; motion needs (time, rows, cols)"
        )
    if array.ndim not in (3, 4):
        raise DataError(
            f"{name}: frames have axes (time, rows, cols), so shape {array.shape} will not do"
        )
    return Frames(name, lambda: _checked(name, ((None, frame) for frame in array)))


def _checked(name: str, frames: Iterable[Timed]) -> Iterator[Timed]:
    shape = None
    for t, (time, given) in enumerate(frames):
        frame = np.array(given)  # a copy, because a camera loop may reuse its buffer
        if (
            frame.dtype.kind not in "biuf"
            or frame.ndim not in (2, 3)
            or frame.shape[2:] > (4,)
            or not frame.size
        ):
            raise DataError(
                f"{name}: frame {t} is not a picture: it is {frame.dtype} of shape {frame.shape}"
            )
        limits.require(
            frame.shape[0] * frame.shape[1], limits.FRAME_PIXELS, "pixels in a frame"
        )
        frame = images.to_grey(frame.astype(np.uint8) if frame.dtype == bool else frame)
        if (shape := shape or frame.shape) != frame.shape:
            raise DataError(
                f"{name}: the frame size changes from {shape} to {frame.shape} at frame {t}"
            )
        if frame.dtype.kind == "f" and not (finite := np.isfinite(frame)).all():
            raise DataError(
                f"{name}: frame {t} is NaN or infinite at {first_index(~finite)}"
            )
        yield time, frame
