"""The one reader of frames, whatever they are stored as."""

import dataclasses
import glob
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Shaped
from numpy.typing import DTypeLike

from mixedstate import limits
from mixedstate.arrays import Data, Host, first_index
from mixedstate.errors import DataError
from mixedstate.io import images
from mixedstate.io.fields import NETCDF, holds_fields, read_field
from mixedstate.io.files import PathLike, local_file, members
from mixedstate.io.picking import Pick, check_pick
from mixedstate.io.stills import stills_among

Timed: TypeAlias = tuple[float | None, Host]
"""A frame's time in seconds, or None if its source has no times, and the frame."""
Rectangle: TypeAlias = tuple[int, int, int, int]
"""The left, top, width and height of a part of a frame, in pixels."""

ARRAYS = (".npy", ".npz", *NETCDF)

# Stands in for the number of frames, which is unknown until a source has been read.
_UNBOUNDED = 2**62
# Motion is measured from the pixels this near.
_MASK_MARGIN = 2
# An array of shape (n, m, 3) or (n, m, 4) is one colour picture if n is above this.
_MAX_NARROW_FRAMES = 16


@dataclasses.dataclass(frozen=True, repr=False)
class Frames:
    """Grey frames that are decoded as they are iterated over.

    `np.asarray(frames)` holds them all.

    Attributes:
        name: Where they come from, for messages.
        source: A function that starts a pass over the frames and their times.
        repeatable: Whether they can be iterated over more than once.
        downscale: How many times smaller they are than their source.
        numbers: Which frames of the source they are.
        cropped: Whether they are a part of the source's picture.
        masked: The pixels that are masked in any frame of a masked array. They hold a
            constant, and the tasks leave them out.
        time_scale: Motion between them is to be measured as this many times larger.
    """

    name: str
    source: Callable[[], Iterator[Timed]]
    repeatable: bool = True
    downscale: int = 1
    numbers: range = range(_UNBOUNDED)
    cropped: bool = False
    time_scale: float = 1.0
    masked: Host | None = dataclasses.field(default=None, compare=False)

    def timed(self) -> Iterator[Timed]:
        """Each frame with its time in seconds, or None if the source has no times."""
        return self.source()

    def within(self, mask: Data | None) -> Data | None:
        """A user's mask, less any pixels that are masked or within two of those."""
        if self.masked is None or (
            mask is not None and np.shape(mask) != self.masked.shape
        ):
            return mask
        from scipy import ndimage

        usable: Host = ~ndimage.maximum_filter(self.masked, 2 * _MASK_MARGIN + 1)
        return usable if mask is None else usable & np.asarray(mask, bool)

    def __iter__(self) -> Iterator[Shaped[Host, "rows cols"]]:
        return (frame for _, frame in self.source())

    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> Host:
        return np.array(list(self), dtype)

    def __repr__(self) -> str:
        return f"Frames({self.name!r})"


FrameSource: TypeAlias = PathLike | Frames | Data | Iterable[object]
"""Whatever `read_frames` can open."""


def read_frames(
    source: FrameSource,
    *,
    downscale: int = 1,
    roi: Rectangle | None = None,
    start: int = 0,
    stop: int | None = None,
    stride: int = 1,
    pick: Pick | None = None,
) -> Frames:
    """Open frames lazily, grey and upright.

    Args:
        source: A video, a TIFF stack, a folder or glob of stills, a list of stills, a
            file that holds an array, an array with axes (time, rows, cols[, channels]),
            or an iterable of frames.
        downscale: Average blocks of this many pixels each way.
        roi: Keep only (left, top, width, height), in pixels of the upright frame before
            downscaling.
        start: The first frame to keep.
        stop: The frame to stop before.
        stride: Keep every this many frames.
        pick: For a stack with several channels, depths or positions, which to take,
            such as `{"channel": 1}`. With `{"depth": "time"}`, depths are the frames.

    Raises:
        DataError: When opening or iterating, if the source is missing, damaged,
            truncated, or changes size.
    """
    is_empty = stop is not None and stop <= start
    if downscale < 1 or stride < 1 or start < 0 or is_empty:
        raise DataError(
            "need downscale ≥ 1, stride ≥ 1 and 0 ≤ start < stop, "
            f"not {downscale}, {stride}, {start} and {stop}"
        )
    check_pick(pick or {})
    frames = _open(source, pick or {})
    keeps_every_frame = start == 0 and stop is None and stride == 1
    if keeps_every_frame and roi is None and downscale == 1:
        return frames

    def selected() -> Iterator[Timed]:
        for time, frame in itertools.islice(frames.timed(), start, stop, stride):
            cropped = crop(frame, roi, frames.name)
            yield time, block_means(cropped, downscale, frames.name)

    masked = frames.masked
    if masked is not None:
        masked = block_means(crop(masked, roi, frames.name), downscale, frames.name) > 0
    return dataclasses.replace(
        frames,
        source=selected,
        cropped=frames.cropped or roi is not None,
        masked=masked,
        downscale=frames.downscale * downscale,
        numbers=frames.numbers[start:stop:stride],
    )


def crop(
    picture: Shaped[Host, "rows cols"], roi: Rectangle | None, name: str
) -> Shaped[Host, "height width"]:
    """The part of a picture within a rectangle. `name` is its source, for messages."""
    if roi is None:
        return picture
    left, top, width, height = roi
    rows, cols = picture.shape
    right = left + width
    bottom = top + height
    if not (0 <= left < right <= cols and 0 <= top < bottom <= rows):
        raise DataError(
            f"{name}: the region {tuple(roi)} does not lie within "
            f"the {cols}×{rows} frame"
        )
    return picture[top:bottom, left:right]


def block_means(
    picture: Shaped[Host, "rows cols"], side: int, name: str
) -> Shaped[Host, "block_rows block_cols"]:
    """The mean of each whole square block. `name` is the source, for messages."""
    if side == 1:
        return picture
    rows = picture.shape[0] // side
    cols = picture.shape[1] // side
    if rows == 0 or cols == 0:
        raise DataError(
            f"{name}: frames of shape {picture.shape} are too small "
            f"to reduce {side} times"
        )
    whole_blocks = picture[: rows * side, : cols * side]
    dtype = np.result_type(picture.dtype, np.float32)
    # NumPy is slow to sum along a short last axis, so columns are added as slices.
    strips = whole_blocks.reshape(rows, side, -1).sum(axis=1, dtype=dtype)
    totals = sum(strips[:, k::side] for k in range(side))
    return np.asarray(totals / side**2)


def _open(source: FrameSource, pick: Pick) -> Frames:
    if isinstance(source, Frames):
        return source
    if isinstance(source, str | os.PathLike):
        return _open_path(os.fspath(source), pick)
    if isinstance(source, list | tuple) and _are_paths(source):
        files = [local_file(path) for path in source]
        return _open_stills(f"{source[0]}, …", files, pick)
    if hasattr(source, "shape"):
        return _open_array("the array", np.asanyarray(source))
    if isinstance(source, Iterable):
        return _open_iterable("the frames", source)
    raise DataError(
        "frames must be a path, an array or an iterable of frames, "
        f"not {type(source).__name__}"
    )


def _are_paths(items: Sequence[object]) -> bool:
    return len(items) > 0 and all(isinstance(item, str | os.PathLike) for item in items)


def _open_path(name: str, pick: Pick) -> Frames:
    path = Path(name)
    is_glob = glob.has_magic(name) and "://" not in name and not path.exists()
    if is_glob or path.is_dir():
        return _open_stills(name, stills_among(members(name), name, pick), pick)

    suffix = local_file(name).suffix.lower()
    if suffix in ARRAYS:
        return _open_array(name, np.asarray(read_field(path, missing=())))
    if holds_fields(path):
        raise DataError(f"{name}: this holds a field of values, and not video")
    if suffix in images.STILLS:
        return _open_stills(name, [path], pick)

    # PyAV is slow to import, and only video needs it.
    from mixedstate.io import video

    return Frames(name, lambda: video.decode(name))


def _open_stills(name: str, paths: Sequence[Path], pick: Pick) -> Frames:
    def pictures() -> Iterator[Host]:
        for path in paths:
            yield from images.read_pictures(path, pick)

    return Frames(name, lambda: _checked_frames(name, pictures()))


def _open_array(name: str, array: Host) -> Frames:
    is_colour_picture = (
        array.ndim == 3
        and array.shape[-1] in (3, 4)
        and array.shape[0] > _MAX_NARROW_FRAMES
    )
    if array.ndim == 2 or is_colour_picture:
        raise DataError(
            f"{name}: shape {array.shape} is a single frame; "
            "motion needs (time, rows, cols)"
        )
    if array.ndim not in (3, 4):
        raise DataError(
            f"{name}: frames have axes (time, rows, cols), "
            f"so shape {array.shape} will not do"
        )
    return _open_iterable(name, array)


def _open_iterable(name: str, pictures: Iterable[object]) -> Frames:
    repeatable = not isinstance(pictures, Iterator)
    masked = None
    if isinstance(pictures, np.ndarray | list | tuple):
        masked = _masked_pixels(pictures)
    return Frames(
        name, lambda: _checked_frames(name, pictures, masked), repeatable, masked=masked
    )


def _masked_pixels(pictures: Iterable[Any]) -> Host | None:
    """Those that are masked in any frame, if any are."""
    if isinstance(pictures, np.ndarray) and not np.ma.is_masked(pictures):
        return None
    masks = [np.ma.getmaskarray(own) for own in pictures if np.ma.is_masked(own)]
    # Frames of several shapes are refused when they are read.
    if not masks or len({mask.shape for mask in masks}) > 1 or masks[0].ndim < 2:
        return None
    anywhere = np.any(masks, axis=0)
    return np.asarray(anywhere.reshape(*anywhere.shape[:2], -1).any(axis=-1))


def _checked_frames(
    name: str, pictures: Iterable[object], masked: Host | None = None
) -> Iterator[Timed]:
    """The pictures as finite grey frames of one size, with no times."""
    shape = None
    level = None
    for t, picture in enumerate(pictures):
        # This copies, because a camera loop may reuse its buffer.
        frame = _as_grey_frame(np.array(picture), name, t)
        if shape is None:
            shape = frame.shape
        if frame.shape != shape:
            raise DataError(
                f"{name}: the frame size changes from {shape} to {frame.shape} "
                f"at frame {t}"
            )
        if masked is not None and masked.shape == shape and not masked.all():
            if level is None:
                level = np.median(frame[~masked])
            frame[masked] = level
        elif np.ma.is_masked(picture):
            raise DataError(
                f"{name}: frame {t} is masked throughout, or comes from a stream; "
                "pass plain frames, and the pixels to use as mask="
            )
        if frame.dtype.kind == "f" and not np.isfinite(frame).all():
            pixel = first_index(~np.isfinite(frame))
            raise DataError(f"{name}: frame {t} is NaN or infinite at {pixel}")
        yield None, frame


def _as_grey_frame(picture: Host, name: str, t: int) -> Shaped[Host, "rows cols"]:
    is_real = picture.dtype.kind in "biuf"
    has_channels = picture.ndim == 3 and picture.shape[-1] <= 4
    has_picture_shape = picture.ndim == 2 or has_channels
    if not is_real or not has_picture_shape or picture.size == 0:
        raise DataError(
            f"{name}: frame {t} is not a picture: "
            f"it is {picture.dtype} of shape {picture.shape}"
        )
    limits.require_frame(picture.shape[1], picture.shape[0])
    if picture.dtype == bool:
        picture = picture.astype(np.uint8)
    return images.to_grey(picture)
