"""Fitting the motion-texture model to a clip."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from mixedstate.arrays import Data, Host
from mixedstate.errors import DataError
from mixedstate.inference.fitting.fit import Stream, fit
from mixedstate.inference.fitting.parts import EvenSample
from mixedstate.inference.fitting.result import Fit
from mixedstate.io.frames import Frames, FrameSource, read_frames
from mixedstate.models.motion_texture.measurement import Measurement
from mixedstate.models.motion_texture.model import MotionTexture
from mixedstate.models.video.pairs import pairs_of
from mixedstate.threads import prefetched

_NOTHING_MOVES = "{}: nothing moves in this clip, so its motion maps are all zeros"


class PairFit(NamedTuple):
    """The fit to the pair that starts at a frame, or None if nothing moves in it."""

    frame: int
    time: float | None
    fit: Fit | None

    def to_record(self) -> dict[str, Any]:
        """As plain data."""
        place = {"frame": self.frame, "time": self.time}
        if self.fit is None:
            return {**place, "params": None, "stderr": None, "status": "no motion"}
        return {**place, **self.fit.to_record()}


def fit_clip(
    frames: FrameSource,
    *,
    mask: Data | None = None,
    measurement: Measurement | None = None,
    errors: str = "robust",
) -> Fit:
    """One model for a whole clip. A long file is read a few times, not held in memory.

    Repeated frames, and pairs that span a gap in time, are left out.

    Args:
        frames: An array (time, rows, cols), a path, or an iterable of frames.
        mask: True at the pixels to use.
        measurement: How motion is measured.
        errors: "robust" or "model", as in `inference.fit`.
    """
    clip = read_frames(frames)
    maps = functools.partial(_usable_maps, clip, measurement or Measurement())
    data = Stream(lambda: prefetched(maps())) if clip.repeatable else maps()
    return fit(MotionTexture(), data, mask=mask, errors=errors)


def some_maps(
    frames: FrameSource, measurement: Measurement | None = None, *, most: int = 16
) -> Float[Host, "pairs rows cols"]:
    """Up to `most` motion maps from all over a clip, to fit another model to.

    Pairs are left out as in `fit_clip`.
    """
    sample = EvenSample[Host](most)
    for flow in _usable_maps(read_frames(frames), measurement or Measurement()):
        sample.add(flow)
    return np.stack(sample.items)


def _usable_maps(clip: Frames, measure: Measurement) -> Iterator[Host]:
    moved = False
    for pair in pairs_of(clip):
        if pair.repeated or pair.uneven:
            continue
        flow = measure(pair)
        moved |= bool(flow.any())
        yield flow
    if not moved:
        raise DataError(_NOTHING_MOVES.format(clip.name))


def fit_pairs(
    frames: FrameSource,
    *,
    mask: Data | None = None,
    measurement: Measurement | None = None,
) -> Iterator[PairFit]:
    """A model for each pair in turn, started from the one before."""
    clip = read_frames(frames)
    measure = measurement or Measurement()
    start = MotionTexture()
    moved = False
    for pair, flow in prefetched((pair, measure(pair)) for pair in pairs_of(clip)):
        if pair.repeated or not _moves(flow, mask):
            yield PairFit(pair.frame, pair.time, None)
            continue
        result = fit(start, flow, mask=mask)
        if not result.undetermined:
            start = result.model
        moved = True
        yield PairFit(pair.frame, pair.time, result)
    if not moved:
        raise DataError(_NOTHING_MOVES.format(clip.name))


def _moves(flow: Host, mask: Data | None) -> bool:
    """Whether anything moves in the mask. `fit` reports a mask of the wrong shape."""
    if mask is None or np.shape(mask) != flow.shape:
        return bool(flow.any())
    return bool(flow[np.asarray(mask, bool)].any())


def settings_of(frames: Frames, measurement: Measurement) -> dict[str, Any]:
    """What must be equal for two fits to be comparable, as it is saved with a model."""
    return {
        **dataclasses.asdict(measurement),
        "downscale": frames.downscale,
        "stride": frames.numbers.step,
    }


def require_same_settings(
    ours: dict[str, Any] | None, theirs: dict[str, Any] | None, what: str
) -> None:
    """Raise if two records of settings differ. A model with no record fits any."""
    if ours is None or theirs is None or ours == theirs:
        return
    differences = []
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            differences.append(f"{key} {ours.get(key)} against {theirs.get(key)}")
    raise DataError(
        f"{what} were measured with different settings ({', '.join(differences)}), "
        "so they cannot be compared"
    )
