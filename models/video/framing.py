"""Which pixels of a frame belong to the scene: the user's mask, and black bars."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Shaped

from mixedstate.arrays import Data, Host, Shape
from mixedstate.errors import DataError
from mixedstate.io.frames import Frames, Timed

# Bars are looked for in this many frames, since a clip may fade in.
_OPENING = 6
# Black, with a codec's noise, stays within this share of a frame's range of levels.
_BLACK = 0.04
# A codec's ringing fades within this many lines of a bar's edge.
_RINGING = 3
# Thinner bars do no harm, and may be chance.
_THINNEST = 2
# Bars leave at least this share of each side for the picture.
_LEAST_PICTURE = 0.25


def checked_mask(mask: Data | None, shape: Shape) -> Bool[Host, "rows cols"]:
    """A user's mask for frames of some shape, or else the whole frame."""
    if mask is None:
        return np.ones(shape, bool)
    region = np.asarray(mask, bool)
    if region.shape != shape or not region.any():
        raise DataError(f"the mask must have shape {shape} and not be empty")
    return region


def scene_of(
    frames: Frames, mask: Data | None, cut_bars: bool
) -> tuple[Frames, Host | None]:
    """A clip and its checked mask, if it has one; both without black bars if asked."""
    mask = frames.within(mask)
    unread = frames.timed()
    opening = list(itertools.islice(unread, _OPENING))
    if not opening:
        return frames, None
    brightest = np.max([frame for _, frame in opening], axis=0)
    window = _within_bars(brightest) if cut_bars else np.s_[:, :]

    def source() -> Iterator[Timed]:
        whole = (
            frames.timed() if frames.repeatable else itertools.chain(opening, unread)
        )
        return ((time, frame[window]) for time, frame in whole)

    picture = dataclasses.replace(frames, source=source, masked=None)
    if mask is None:
        return picture, None
    region = checked_mask(mask, brightest.shape)[window]
    if not region.any():
        raise DataError(f"{frames.name}: the mask selects nothing but black bars")
    return picture, region


def _within_bars(frame: Shaped[Host, "rows cols"]) -> tuple[slice, slice]:
    """The rows and columns of the picture, between any black bars."""
    darkest = float(frame.min())
    is_lit = frame > darkest + _BLACK * (float(frame.max()) - darkest)
    rows = _between_bars(is_lit.mean(axis=1))
    cols = _between_bars(is_lit[rows].mean(axis=0))
    # Bars at the sides hide how sharply those above and below end.
    return _between_bars(is_lit[:, cols].mean(axis=1)), cols


def _between_bars(lit: Host) -> slice:
    """From the share of each line that is not black."""
    start = _thickness(lit)
    stop = len(lit) - _thickness(lit[::-1])
    if stop - start < _LEAST_PICTURE * len(lit):
        return slice(0, len(lit))
    return slice(start, stop)


def _thickness(lit: Host) -> int:
    """That of a bar at the start. Unlike a night sky, it ends in a straight edge."""
    edge = int(np.argmax(lit > 0.5))
    if edge < _THINNEST or lit[: max(edge - _RINGING, 1)].max() > _BLACK:
        return 0
    return edge
