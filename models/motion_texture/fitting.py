"""Fitting the motion-texture model to a clip."""

import collections
import functools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from mixedstate.arrays import Data, Host
from mixedstate.errors import DataError
from mixedstate.inference.fitting.fit import Stream, fit
from mixedstate.inference.fitting.parts import EvenSample
from mixedstate.inference.fitting.result import Fit
from mixedstate.io.frames import Frames, FrameSource, read_frames
from mixedstate.model import AutoModel
from mixedstate.models.motion_texture.measurement import Measurement
from mixedstate.models.motion_texture.model import MotionTexture
from mixedstate.models.video.framing import scene_of
from mixedstate.models.video.pairs import Pair, pairs_of
from mixedstate.threads import prefetched

_NOTHING_MOVES = (
    "{}: nothing moves in this clip, other than with the camera, "
    "so its motion maps are all zeros"
)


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
    stabilise: bool = True,
    errors: str = "robust",
) -> Fit:
    """One model for a whole clip. A long file is read a few times, not held in memory.

    Repeated frames, and pairs that span a gap in time, are left out.

    Args:
        frames: An array (time, rows, cols), a path, or an iterable of frames.
        mask: True at the pixels to use.
        measurement: How motion is measured.
        stabilise: Remove what is the camera's and not the scene's: shake or pan,
            changes of exposure or frame rate, and black bars.
        errors: "robust" or "model", as in `inference.fit`.
    """
    clip, region = scene_of(read_frames(frames), mask, stabilise)
    measure = measurement or Measurement()
    maps = functools.partial(_usable_maps, clip, measure, stabilise)
    data = Stream(lambda: prefetched(maps())) if clip.repeatable else maps()
    return fit(MotionTexture(), data, mask=region, errors=errors)


def some_maps(
    frames: FrameSource,
    measurement: Measurement | None = None,
    *,
    stabilise: bool = True,
    most: int = 16,
) -> Float[Host, "pairs rows cols"]:
    """Up to `most` motion maps from all over a clip, to fit another model to.

    Pairs and black bars are left out as in `fit_clip`.
    """
    sample = EvenSample[Host](most)
    clip, region = scene_of(read_frames(frames), None, stabilise)
    for flow in _usable_maps(clip, measurement or Measurement(), stabilise):
        sample.add(flow if region is None else np.where(region, flow, np.nan))
    return np.stack(sample.items)


def _usable_maps(clip: Frames, measure: Measurement, stabilise: bool) -> Iterator[Host]:
    moved = False
    for pair in pairs_of(clip, stabilise=stabilise):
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
    stabilise: bool = True,
) -> Iterator[PairFit]:
    """A model for each pair in turn.

    Two pairs are fitted at a time, each from the model of the pair two before it. One
    can then sum over its sites while the other is in Python.
    """
    clip, region = scene_of(read_frames(frames), mask, stabilise)
    measure = measurement or Measurement()
    recent = collections.deque[Future[_Progress]](maxlen=2)
    moved = False
    with ThreadPoolExecutor(recent.maxlen) as pool:

        def begin(pair: Pair) -> Future[_Progress]:
            earlier = recent[0] if recent else None
            recent.append(pool.submit(_fit_pair, pair, measure(pair), region, earlier))
            return recent[-1]

        for future in prefetched(map(begin, pairs_of(clip, stabilise=stabilise))):
            result = future.result().result
            moved |= result.fit is not None
            yield result
    if not moved:
        raise DataError(_NOTHING_MOVES.format(clip.name))


class _Progress(NamedTuple):
    """A pair's result, and the last model that is a good start for a later pair."""

    result: PairFit
    start: AutoModel


def _fit_pair(
    pair: Pair, flow: Host, region: Host | None, earlier: Future[_Progress] | None
) -> _Progress:
    start = MotionTexture() if earlier is None else earlier.result().start
    fitted = None
    if not pair.repeated and (flow if region is None else flow[region]).any():
        fitted = fit(start, flow, mask=region)
        if not fitted.undetermined:
            start = fitted.model
    return _Progress(PairFit(pair.frame, pair.time, fitted), start)
