"""Successive frames as pairs, on a scale that does not depend on how they were stored."""

import collections
import itertools
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.io.frames import Frames

_AHEAD = 5
_REPEAT_SHARE = 0.15
_UNEVEN = 1.6


class Pair(NamedTuple):
    """Frames t and t + 1.

    Attributes:
        frame: The number of the first frame in its source.
        step: How many frames later the second is.
        time: Its time in seconds, if known.
        interval: The seconds between the two, if known.
        repeated: Whether the second frame only repeats the first, exactly or up to compression noise.
        uneven: Whether the time between them is far from the clip's usual.
    """

    first: Host
    second: Host
    frame: int
    step: int
    time: float | None
    interval: float | None
    repeated: bool = False
    uneven: bool = False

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
    def of(cls, *frames: Host) -> "Scale":
        """The scale of some frames."""
        sample = np.array([thinned(frame) for frame in frames], float)
        return cls(
            float(sample.mean()), float(sample.std() or np.std(frames) or 1)
        )  # a sample can miss a small object

    def __call__(self, levels: Host) -> Host:
        kind = np.result_type(levels.dtype, np.float32)
        scaled = np.subtract(levels, self.centre, dtype=kind)
        scaled *= kind.type(1 / self.spread)
        return np.asarray(scaled, np.float32)


def thinned(frame: Host) -> Host:
    """About 30,000 pixels, in whole rows."""
    return frame[:: max(frame.size // 30_000, 1) | 1]


def pairs_of(frames: Frames) -> Iterator[Pair]:
    """Each pair in turn. It reads five frames ahead, to tell a repeat from a scene that comes to rest."""
    raw = _raw_pairs(frames)
    waiting = collections.deque(itertools.islice(raw, _AHEAD))
    if not waiting:
        raise DataError(f"{frames.name}: motion needs at least two frames")
    changes: collections.deque[float] = collections.deque(maxlen=_AHEAD)
    intervals = collections.deque(
        (p.interval for p, _ in waiting if p.interval), maxlen=25
    )
    while waiting:
        pair, change = waiting.popleft()
        for later in itertools.islice(raw, 1):
            waiting.append(later)
            intervals.extend(filter(None, [later[0].interval]))
        sides = [sorted(side) for side in (changes, [c for _, c in waiting])]
        # With only one side to judge by, it takes two large changes: one could be a cut.
        around = (
            min(side[-1] for side in sides)
            if all(sides)
            else [0.0, 0.0, *sides[0], *sides[1]][-2]
        )
        repeated = change < _REPEAT_SHARE * around or (
            change == 0 and np.array_equal(pair.first, pair.second)
        )
        ratio = (
            pair.interval / statistics.median_low(intervals) if pair.interval else 1.0
        )
        changes.append(change)
        yield pair._replace(repeated=repeated, uneven=not 1 / _UNEVEN < ratio < _UNEVEN)


def _raw_pairs(frames: Frames) -> Iterator[tuple[Pair, float]]:
    for number, ((before, first), (after, second)) in zip(
        frames.numbers, itertools.pairwise(frames.timed())
    ):
        interval = (
            after - before
            if before is not None and after is not None and after > before
            else None
        )
        change = np.abs(
            np.subtract(thinned(second), thinned(first), dtype=np.float64)
        ).mean()
        yield (
            Pair(first, second, number, frames.numbers.step, before, interval),
            float(change),
        )
