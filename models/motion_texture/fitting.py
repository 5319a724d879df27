"""Fitting the motion-texture model to a clip."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.inference.fitting.fit import Stream, fit
from mixedstate.inference.fitting.result import Fit
from mixedstate.io.frames import Frames, FrameSource, read_frames
from mixedstate.models.motion_texture.measurement import Measurement
from mixedstate.models.motion_texture.model import MotionTexture
from mixedstate.models.video.pairs import pairs_of
from mixedstate.threads import prefetched

_STILL = "{}: nothing moves in this clip, so its motion maps are all zeros"


class PairFit(NamedTuple):
    """The fit to the pair that starts at a frame, or None if nothing moves in it."""

    frame: int
    time: float | None
    fit: Fit | None

    def to_record(self) -> dict[str, Any]:
        """As plain data."""
        empty = {"params": None, "stderr": None, "status": "no motion"}
        return {
            "frame": self.frame,
            "time": self.time,
            **(empty if self.fit is None else self.fit.to_record()),
        }


def fit_clip(
    frames: FrameSource,
    *,
    mask: Host | None = None,
    measurement: Measurement | None = None,
) -> Fit:
    """One model for a whole clip. A long file is read a few times rather than held in memory.

    Repeated frames, and pairs that span a gap in time, are left out.

    Args:
        frames: An array (time, rows, cols), a path, or an iterable of frames.
        mask: True at the pixels to use.
        measurement: How motion is measured.
    """
    clip, measure = read_frames(frames), measurement or Measurement()

    def maps() -> Iterator[Host]:
        moved = False
        for pair in pairs_of(clip):
            if not (pair.repeated or pair.uneven):
                flow = measure(pair)
                moved = moved or bool(flow.any())
                yield flow
        if not moved:
            raise DataError(_STILL.format(clip.name))

    source = (
        Stream(lambda: prefetched(maps()))
        if clip.repeatable
        else np.stack(list(maps()))
    )
    return fit(MotionTexture(), source, mask=mask)


def fit_pairs(
    frames: FrameSource,
    *,
    mask: Host | None = None,
    measurement: Measurement | None = None,
) -> Iterator[PairFit]:
    """A model for each pair in turn, started from the one before."""
    model, measure, clip, moved = (
        MotionTexture(),
        measurement or Measurement(),
        read_frames(frames),
        False,
    )
    for pair, flow in prefetched((pair, measure(pair)) for pair in pairs_of(clip)):
        moves = (
            flow.any()
            if mask is None or np.shape(mask) != flow.shape
            else flow[np.asarray(mask, bool)].any()
        )
        result = fit(model, flow, mask=mask) if moves and not pair.repeated else None
        model = model if result is None or result.undetermined else result.model
        moved |= result is not None
        yield PairFit(pair.frame, pair.time, result)
    if not moved:
        raise DataError(_STILL.format(clip.name))


def settings_of(frames: Frames, measurement: Measurement) -> dict[str, Any]:
    """Everything that must be equal for two fits to be comparable, as it is saved with a model."""
    return {
        **dataclasses.asdict(measurement),
        "downscale": frames.downscale,
        "stride": frames.numbers.step,
    }


def require_same_settings(
    ours: dict[str, Any] | None, theirs: dict[str, Any] | None, what: str
) -> None:
    """Raise if two records of settings differ. A model with no record fits any."""
    if ours is not None and theirs is not None and ours != theirs:
        keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
        changes = ", ".join(
            f"{key} {ours.get(key)} against {theirs.get(key)}" for key in keys
        )
        raise DataError(
            f"{what} were measured with different settings ({changes}), so they cannot be compared"
        )
