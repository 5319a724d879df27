"""Finding the frames at which a dynamic texture changes."""

import collections
import dataclasses
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mixedstate import inference
from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.io.frames import FrameSource, read_frames
from mixedstate.models.labelling import check_preset
from mixedstate.models.motion_texture import descriptors
from mixedstate.models.motion_texture.measurement import Measurement
from mixedstate.models.motion_texture.model import MotionTexture
from mixedstate.models.video.pairs import Pair, pairs_of
from mixedstate.table import Table, Tabular

_WINDOW, _LEAST = 6, 4  # pairs on each side of a possible change
_LONGEST_REPEAT = (
    5  # more repeats than this are a scene at rest, not a change of frame rate
)
_FLOOR = 0.02
_THRESHOLD, _OVER_USUAL = 5.6, 2.5


class Reading(NamedTuple):
    """What the detector made of one pair.

    Attributes:
        frame: The number of the pair's second frame in the source.
        time: That frame's time in seconds, if known.
        from_reference: The distance from the first pair since the last change.
        from_previous: The distance from the pair before.
        score: The step between the pairs before and from this one, relative to their own variation.
        threshold: The score that a change must exceed.
        change: Whether `frame` is the first after a change.
    """

    frame: int
    time: float | None
    from_reference: float
    from_previous: float
    score: float
    threshold: float
    change: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Changes(Tabular):
    """A reading for each pair that is not a repeat."""

    readings: list[Reading]

    @property
    def frames(self) -> list[int]:
        """The first frame after each change."""
        return [reading.frame for reading in self.readings if reading.change]

    @property
    def times(self) -> list[float | None]:
        """The same in seconds, or None if the source has no times."""
        return [reading.time for reading in self.readings if reading.change]

    def to_table(self) -> Table:
        """One row for each reading."""
        columns = {
            name: [getattr(reading, name) for reading in self.readings]
            for name in Reading._fields
        }
        return Table(
            dict(columns),
            f"Changes at frames {self.frames}" if self.frames else "No change",
        )


class Detector:
    """Takes pairs one at a time, and gives out each reading once ten later pairs have been seen.

    A score compares the medians on either side of a pair, so a key frame or a flash does not count.
    The threshold rises above its floor on a clip whose scores run high.

    Args:
        preset: "default" compares descriptors; "published", the divergence between 11-parameter models.
        sensitivity: Divides the threshold.
        seed: For the published preset's simulations.
    """

    def __init__(
        self, preset: str = "default", sensitivity: float = 1.0, seed: int = 0
    ) -> None:
        if not sensitivity > 0:
            raise DataError(f"the sensitivity must be positive, not {sensitivity}")
        self._published, self._sensitivity, self._seed = (
            check_preset(preset),
            sensitivity,
            seed,
        )
        self._past: collections.deque[Host] = collections.deque(maxlen=_WINDOW)
        self._waiting: list[tuple[Pair, Host]] = []
        self._scores: collections.deque[float] = collections.deque(maxlen=250)
        self._reference: Host | None = None
        self._previous: Host | None = None
        self._repeats = 0
        self.moved = False

    def describe(self, pair: Pair, region: Host) -> Host:
        """The vector that stands for a region of a pair."""
        if not self._published:
            return np.asarray(descriptors.describe(pair, [region])[-1])
        flow = Measurement()(pair)
        if not flow[region].any():
            return np.zeros(22)
        return descriptors.describe_model(
            inference.fit(MotionTexture(), flow, mask=region, ridge=0.1).model,
            self._seed,
        )

    def update(self, pair: Pair, region: Host | None = None) -> list[Reading]:
        """Take in a pair, or the part of it where `region` is true."""
        self._repeats = self._repeats + 1 if pair.repeated else 0
        self.moved |= not pair.repeated
        if 0 < self._repeats <= _LONGEST_REPEAT:
            return []
        region = (
            np.ones(pair.first.shape, bool)
            if region is None
            else np.asarray(region, bool)
        )
        if region.shape != pair.first.shape or not region.any():
            raise DataError(
                f"the mask must have shape {pair.first.shape} and not be empty"
            )
        vector, stub = (
            self.describe(pair, region),
            pair._replace(first=np.empty(0), second=np.empty(0)),
        )
        if self._repeats == _LONGEST_REPEAT + 1:  # date the rest from its first pair
            stub = stub._replace(
                frame=stub.frame - _LONGEST_REPEAT * stub.step,
                time=None
                if stub.time is None
                else stub.time - _LONGEST_REPEAT * (stub.interval or 0),
            )
        self._waiting.append((stub, vector))
        return [self._next()] if len(self._waiting) > _WINDOW + 4 else []

    def finish(self) -> list[Reading]:
        """The readings that were still waiting for later pairs."""
        return [self._next() for _ in range(len(self._waiting))]

    def _distance(self, first: Host, second: Host) -> float:
        return float(
            descriptors.model_divergence(first, second)
            if self._published
            else np.abs(first - second).mean()
        )

    def _score(self, series: Host, at: int) -> float:
        before, after = series[max(at - _WINDOW, 0) : at], series[at : at + _WINDOW]
        if min(len(before), len(after)) < _LEAST:
            return 0.0
        if self._published:
            across, within = (
                np.median(descriptors.model_divergence(a[:, None], b))
                for a, b in ((before, after), (before, before))
            )
            return float(
                across
                / (
                    within
                    + np.median(descriptors.model_divergence(after[:, None], after))
                    + 1e-3
                )
            )
        old, new = np.median(before, 0), np.median(after, 0)
        spread = np.sort(np.abs(np.concatenate([before - old, after - new])), 0)[
            :-1
        ].mean(0)
        # A drift moves the wide medians apart, but only a step also moves the narrow ones.
        step = np.minimum(
            np.abs(new - old),
            np.abs(np.median(after[:3], 0) - np.median(before[-3:], 0)),
        )
        return float(np.sort(step / (spread + _FLOOR))[-len(step) // 20 :].mean())

    def _next(self) -> Reading:
        series, at = (
            np.array([*self._past, *(vector for _, vector in self._waiting)]),
            len(self._past),
        )
        pair, vector = self._waiting.pop(0)
        scores = [self._score(series, at + ahead) for ahead in range(4)]
        usual = statistics.median(self._scores) if len(self._scores) >= 20 else 0.0
        threshold = max(_THRESHOLD, _OVER_USUAL * usual) / self._sensitivity
        peak = at + int(np.argmax(scores))
        change = (
            max(scores) > threshold
            and at >= _LEAST - 1
            and self._onset(series, peak) <= at
        )
        reference, previous = (
            vector if known is None else known
            for known in (self._reference, self._previous)
        )
        time = None if pair.time is None else pair.time + (pair.interval or 0)
        score = max(scores) if change else scores[0]
        reading = Reading(
            pair.frame + pair.step,
            time,
            self._distance(vector, reference),
            self._distance(vector, previous),
            score,
            threshold,
            change,
        )
        self._scores.extend(filter(None, scores[:1]))
        self._previous, self._reference = vector, None if change else reference
        if change:  # this pair may straddle a cut, so it belongs to neither side
            self._past.clear()
        else:
            self._past.append(vector)
        return reading

    def _onset(self, series: Host, peak: int) -> int:
        """The first pair near a peak from which none is like the past any more."""
        old, new = (
            np.median(series[max(peak - _WINDOW, 0) : peak], 0),
            np.median(series[peak : peak + _WINDOW], 0),
        )
        first = max(peak - 3, 0)
        gaps = [
            self._distance(v, old)
            - min(self._distance(v, new), self._distance(old, new))
            for v in series[first : peak + 4]
        ]
        return first + int(np.argmin(np.cumsum([0, *gaps[:-1]])))


def watch(
    frames: FrameSource,
    *,
    preset: str = "default",
    mask: Host | None = None,
    sensitivity: float = 1.0,
    seed: int = 0,
) -> Iterator[Reading]:
    """`detect_changes` online: readings as the frames arrive, in constant memory."""
    clip, detector = read_frames(frames), Detector(preset, sensitivity, seed)
    for pair in pairs_of(clip):
        yield from detector.update(pair, mask)
    if not detector.moved:
        raise DataError(
            f"{clip.name}: nothing moves in this clip, so it has no texture to watch"
        )
    yield from detector.finish()


def detect_changes(
    frames: FrameSource,
    *,
    preset: str = "default",
    mask: Host | None = None,
    sensitivity: float = 1.0,
    seed: int = 0,
) -> Changes:
    """Find where the texture changes: at a cut, or when its motion becomes faster, slower or of another kind.

    A change needs four pairs on either side. Repeated frames and key frames are not changes.

    Args:
        frames: An array (time, rows, cols), a path, or an iterable of frames.
        preset: "default", or "published" for the divergence between 11-parameter models.
        mask: True at the pixels to watch.
        sensitivity: Above 1 finds more, with more false alarms.
        seed: For the published preset's simulations.

    Example:
        >>> import numpy as np
        >>> from mixedstate.models import motion_texture as mt
        >>> mt.detect_changes(np.concatenate([mt.render("waves"), mt.render("leaves", seed=1)])).frames
        [12]
    """
    return Changes(
        list(
            watch(frames, preset=preset, mask=mask, sensitivity=sensitivity, seed=seed)
        )
    )
