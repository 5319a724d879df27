"""Successive frames as pairs, on a scale that is the same however they were stored."""

import collections
import dataclasses
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Shaped

from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.io.frames import Frames
from mixedstate.models.video.camera import Registration, aligned, register, relit
from mixedstate.models.video.stabilisation import Stabilisation

# Enough pixels for a mean or a standard deviation, at a cost that no frame exceeds.
_SAMPLE_SIZE = 30_000
# A pixel this many standard deviations out, such as a saturated one, sets no scale.
_STRAY = 30
# In smaller frames, the camera cannot be told from the scene.
_LEAST_STABILISED_SIDE = 32


@dataclasses.dataclass(frozen=True)
class Pairing:
    """How repeated frames and uneven intervals are recognised.

    The change of a pair is the mean absolute difference between its frames.

    Attributes:
        window: How many pairs on each side a pair's change is compared with. That many
            are read ahead, to tell a repeat from a scene that comes to rest.
        repeat_share: A pair is a repeat if its change is below this share of the
            changes around it.
        interval_history: How many recent intervals the usual one is the median of.
        uneven_ratio: A pair is uneven if its interval is this many times longer or
            shorter than the usual one.
        other_rate: The frame rate has changed if the usual interval within that window
            has, by this factor.
        stabilisation: What counts as the camera's doing, over the window.
    """

    window: int = 5
    repeat_share: float = 0.15
    interval_history: int = 25
    uneven_ratio: float = 1.6
    other_rate: float = 1.15
    stabilisation: Stabilisation = dataclasses.field(default_factory=Stabilisation)


class Pair(NamedTuple):
    """Frames t and t + 1.

    Attributes:
        frame: The number of the first frame in its source.
        step: How many frames later the second is.
        time: Its time in seconds, if known.
        interval: The seconds between the two, if known.
        repeated: Whether the second frame only repeats the first, exactly or up to
            compression noise.
        uneven: Whether the time between them is far from the clip's usual.
        camera: How the frames lay on each other, if they were stabilised.
        removed: The shift of the camera that was removed, if any was.
    """

    first: Host
    second: Host
    frame: int
    step: int
    time: float | None
    interval: float | None
    repeated: bool = False
    uneven: bool = False
    camera: Registration | None = None
    removed: Host | None = None

    def scale(self) -> "Scale":
        """The mean and the contrast of the two frames together."""
        return Scale.of(self.first, self.second)

    def standardised(self) -> tuple[Host, Host]:
        """Both frames on that scale."""
        scale = self.scale()
        return scale(self.first), scale(self.second)


class Scale(NamedTuple):
    """Takes grey levels to float32 with a mean of 0 and a standard deviation of 1."""

    centre: float
    spread: float

    @classmethod
    def of(cls, *frames: Shaped[Host, "rows cols"]) -> "Scale":
        """The scale of some frames."""
        sample = np.array([thinned(frame) for frame in frames], float)
        spread = sample.std()
        deviations = np.abs(sample - sample.mean())
        if deviations.max() > _STRAY * spread:
            usual = sample[deviations <= _STRAY * spread]
            if np.ptp(usual) > 0:
                sample = usual
                spread = usual.std()
        if spread == 0:  # The sample can miss a small object on a flat background.
            spread = np.std(frames)
        if spread == 0:
            spread = 1.0
        return cls(float(sample.mean()), float(spread))

    def __call__(self, levels: Shaped[Host, "*shape"]) -> Float32[Host, "*shape"]:
        # Wide types are centred before they are rounded to float32.
        dtype = np.result_type(levels.dtype, np.float32)
        scaled = np.subtract(levels, self.centre, dtype=dtype)
        scaled *= dtype.type(1 / self.spread)
        return np.asarray(scaled, np.float32)

    def levels(self, standardised: Float32[Host, "*shape"]) -> Float[Host, "*shape"]:
        """The grey levels again, in float32 unless that would lose their detail."""
        dtype = np.float32 if abs(self.centre) < 100 * self.spread else np.float64
        return np.asarray(standardised * dtype(self.spread) + dtype(self.centre))


def thinned(frame: Shaped[Host, "rows cols"]) -> Shaped[Host, "_ cols"]:
    """A sample of about 30,000 pixels, in whole rows."""
    stride = frame.size // _SAMPLE_SIZE
    if stride % 2 == 0:  # An odd stride meets both fields of an interlaced frame.
        stride += 1
    return frame[::stride]


def pairs_of(
    frames: Frames,
    settings: Pairing | None = None,
    *,
    stabilise: bool = False,
    retime: bool = False,
) -> Iterator[Pair]:
    """Each pair of successive frames, marked if it is a repeat or uneven.

    With `stabilise`, the camera's motion and changes of exposure are removed from it.
    With either that or `retime`, motion is scaled to the frame rate of the opening.
    """
    if settings is None:
        settings = Pairing()
    unread = _measured_pairs(frames, stabilise)
    ahead = collections.deque(itertools.islice(unread, settings.window))
    if not ahead:
        raise DataError(f"{frames.name}: motion needs at least two frames")
    earlier_changes = collections.deque[float](maxlen=settings.window)
    earlier_cameras = collections.deque[Registration](maxlen=settings.window)
    intervals = collections.deque[float](maxlen=settings.interval_history)
    intervals.extend(pair.interval for pair, _ in ahead if pair.interval is not None)

    opening_interval = None

    while ahead:
        pair, change = ahead.popleft()
        newest = next(unread, None)
        if newest is not None:
            ahead.append(newest)
            if newest.pair.interval is not None:
                intervals.append(newest.pair.interval)

        later_changes = [later.change for later in ahead]
        usual_change = _change_around(earlier_changes, later_changes)
        earlier_changes.append(change)
        # The change is measured on a sample, so 0 does not prove the frames equal.
        identical = change == 0 and np.array_equal(pair.first, pair.second)
        pair = pair._replace(
            repeated=identical or change < settings.repeat_share * usual_change,
            uneven=_is_uneven(pair.interval, intervals, settings.uneven_ratio),
        )
        if pair.camera is not None and not pair.repeated:
            later = [other.pair.camera for other in ahead if other.change > 0]
            nearby = [*earlier_cameras, pair.camera, *filter(None, later)]
            earlier_cameras.append(pair.camera)
            pair = _stabilised(pair, nearby, settings.stabilisation)

        time_scale = frames.time_scale
        if (stabilise or retime) and intervals:
            around = usual_interval(list(intervals)[-2 * settings.window - 1 :])
            opening_interval = opening_interval or around
            ratio = opening_interval / around
            if not 1 / settings.other_rate < ratio < settings.other_rate:
                time_scale *= ratio
        yield _retimed(pair, time_scale)


def usual_interval(intervals: Sequence[float]) -> float:
    """The mean of those intervals that are no gaps."""
    limit = Pairing.uneven_ratio
    even = [step for step in intervals if not _is_uneven(step, intervals, limit)]
    return statistics.fmean(even)


def _retimed(pair: Pair, time_scale: float) -> Pair:
    """The pair with its difference scaled, as if that much more time had passed."""
    if time_scale == 1 or pair.repeated:
        return pair
    scale = pair.scale()
    first = scale(pair.first)
    second = scale(pair.second)
    added = (second - first) * np.float32((time_scale - 1) / 2)
    return pair._replace(
        first=scale.levels(first - added), second=scale.levels(second + added)
    )


def _stabilised(
    pair: Pair, nearby: Sequence[Registration], settings: Stabilisation
) -> Pair:
    camera = pair.camera
    assert camera is not None
    shift = settings.camera_shift(camera, nearby)
    changes_light = settings.changes_light(camera)
    if not shift.any() and not changes_light:
        return pair
    scale = pair.scale()
    first, second = aligned(scale(pair.first), scale(pair.second), shift)
    if changes_light:
        second = relit(second, camera.gain, camera.offset)
    return pair._replace(
        first=scale.levels(first),
        second=scale.levels(second),
        removed=shift if shift.any() else None,
    )


def _change_around(earlier: Sequence[float], later: Sequence[float]) -> float:
    """A size of change that the clip reaches both before and after a pair."""
    if earlier and later:
        return min(max(earlier), max(later))
    # At an end of the clip it must be reached twice on one side: once could be a cut.
    one_side = sorted([*earlier, *later])
    if len(one_side) < 2:
        return 0.0
    return one_side[-2]


def _is_uneven(interval: float | None, recent: Sequence[float], limit: float) -> bool:
    if interval is None:
        return False
    ratio = interval / statistics.median_low(recent)
    return not 1 / limit < ratio < limit


class _MeasuredPair(NamedTuple):
    pair: Pair
    change: float


def _measured_pairs(frames: Frames, stabilise: bool) -> Iterator[_MeasuredPair]:
    """Each pair, not yet marked, with the mean absolute difference of its frames."""
    successive = itertools.pairwise(frames.timed())
    for number, ((start, first), (end, second)) in zip(frames.numbers, successive):
        interval = None
        if start is not None and end is not None and end > start:
            interval = end - start
        pair = Pair(first, second, number, frames.numbers.step, start, interval)
        if stabilise and min(first.shape) >= _LEAST_STABILISED_SIDE:
            camera = register(first, second, standardise=pair.scale().__call__)
            pair = pair._replace(camera=camera)
        difference = np.subtract(thinned(second), thinned(first), dtype=np.float64)
        yield _MeasuredPair(pair, float(np.abs(difference).mean()))
