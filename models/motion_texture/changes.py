"""Finding the frames at which a dynamic texture changes."""

import collections
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mixedstate import inference
from mixedstate.arrays import Data, Host
from mixedstate.errors import DataError
from mixedstate.io.frames import FrameSource, read_frames
from mixedstate.models.labelling import is_published
from mixedstate.models.motion_texture import descriptors
from mixedstate.models.motion_texture.activity import (
    Activity,
    Box,
    Contrast,
    NormalState,
)
from mixedstate.models.motion_texture.measurement import Measurement
from mixedstate.models.motion_texture.model import MotionTexture
from mixedstate.models.motion_texture.readings import Changes as Changes
from mixedstate.models.motion_texture.readings import Reading
from mixedstate.models.motion_texture.settings import ChangeSettings
from mixedstate.models.video.framing import checked_mask
from mixedstate.models.video.pairs import Pair, pairs_of
from mixedstate.threads import one_blas_thread

# For the published preset: the penalty that keeps the fit to one pair finite, and the
# divergence that simulation noise alone gives.
_PUBLISHED_RIDGE = 0.1
_PUBLISHED_FLOOR = 1e-3


class _Waiting(NamedTuple):
    """A pair that has no reading yet, with the number and time of its second frame."""

    frame: int
    time: float | None
    descriptor: Host
    activity: Activity


class Detector:
    """Takes pairs one at a time, and gives out each reading ten pairs later.

    A score compares the medians on either side of a pair, so a key frame or a flash
    does not count. The threshold rises above its floor on a clip whose scores run high.
    By default a step must also show in the scene's activity, where the camera has no
    part, and a drift of that activity, or a quiet place that stirs, is a change too.

    Args:
        preset: "default", or any `ChangeSettings`, compares descriptors. "published"
            takes the divergence between 11-parameter models.
        sensitivity: Divides the threshold.
        seed: For the published preset's simulations.
        stabilise: Whether the activity leaves out the camera's motion and exposure.

    Attributes:
        moved: Whether any pair so far was more than a repeat.
    """

    def __init__(
        self,
        preset: str | ChangeSettings = "default",
        sensitivity: float | int = 1.0,
        seed: int = 0,
        stabilise: bool = True,
    ) -> None:
        if not sensitivity > 0:
            raise DataError(f"the sensitivity must be positive, not {sensitivity}")
        if isinstance(preset, ChangeSettings):
            self._published = False
            self._settings = preset
        else:
            self._published = is_published(preset)
            self._settings = ChangeSettings()
        self._sensitivity = sensitivity
        self._seed = seed
        self._stabilise = stabilise
        # The descriptors of the pairs before and after the next reading.
        self._past = collections.deque[Host](maxlen=self._settings.window)
        self._waiting: list[_Waiting] = []
        self._scores = collections.deque[float](maxlen=self._settings.usual_pairs)
        self._normal = NormalState(self._settings)
        self._reference: Host | None = None
        self._previous: Host | None = None
        self._repeats = 0
        self.moved = False

    def describe(
        self, pair: Pair, region: Bool[Host, "rows cols"]
    ) -> Float[Host, " features"]:
        """The descriptor of a region of a pair."""
        if not self._published:
            return np.asarray(descriptors.describe(pair, [region])[-1])
        flow = Measurement()(pair)
        if not flow[region].any():
            return np.zeros(descriptors.PUBLISHED_LENGTH)
        fitted = inference.fit(
            MotionTexture(), flow, mask=region, ridge=_PUBLISHED_RIDGE
        )
        return descriptors.describe_model(fitted.model, self._seed)

    @one_blas_thread()
    def update(self, pair: Pair, region: Data | None = None) -> list[Reading]:
        """Take in a pair, or the part of it where `region` is true."""
        settings = self._settings
        if pair.repeated:
            self._repeats += 1
        else:
            self._repeats = 0
            self.moved = True
        if 0 < self._repeats <= settings.longest_repeat:
            return []

        region = checked_mask(region, pair.first.shape)
        steps = 1
        if self._repeats == settings.longest_repeat + 1:
            # The repeats turn out to be a rest, which is dated from the first of them.
            steps -= settings.longest_repeat
        time = pair.time
        if time is not None and pair.interval is not None:
            time += steps * pair.interval
        frame = pair.frame + steps * pair.step
        descriptor = self.describe(pair, region)
        activity = Activity.of(pair, region, self._stabilise)
        self._waiting.append(_Waiting(frame, time, descriptor, activity))

        if len(self._waiting) > settings.window + settings.lookahead:
            return [self._next_reading()]
        return []

    def finish(self) -> list[Reading]:
        """The readings that were still waiting for later pairs."""
        return [self._next_reading() for _ in range(len(self._waiting))]

    def _next_reading(self) -> Reading:
        """The reading of the oldest waiting pair."""
        settings = self._settings
        later = [waiting.descriptor for waiting in self._waiting]
        series = np.array([*self._past, *later])
        at = len(self._past)
        activities = [waiting.activity for waiting in self._waiting]
        frame, time, descriptor, activity = self._waiting.pop(0)

        scores = [self._score(series, at + k) for k in range(settings.lookahead)]
        peak = at + int(np.argmax(scores))
        threshold = self._threshold()
        score = scores[0]
        where = None
        is_high = max(scores) > threshold and at >= settings.fewest_pairs - 1
        if is_high and self._onset(series, peak) <= at:
            where = self._box_of_step(activities)
        self._normal.add(activity)
        if where is not None:
            score = max(scores)
        elif not self._published and (event := self._normal.event(self._sensitivity)):
            size, where = event
            score = size * threshold
        change = where is not None
        if scores[0] > 0:
            self._scores.append(scores[0])

        if self._reference is None:
            self._reference = descriptor
        if self._previous is None:
            self._previous = descriptor
        reading = Reading(
            frame=frame,
            time=time,
            from_reference=self._distance(descriptor, self._reference),
            from_previous=self._distance(descriptor, self._previous),
            score=score,
            threshold=threshold,
            change=change,
            where=where,
        )
        self._previous = descriptor
        if change:
            # This pair may straddle a cut, so it belongs to neither side.
            self._reference = None
            self._past.clear()
            self._normal = NormalState(settings)
        else:
            self._past.append(descriptor)
        return reading

    def _box_of_step(self, later: list[Activity]) -> Box | None:
        """Where a step shows in the activity, unless it does too little to be real."""
        settings = self._settings
        earlier = list(self._normal.history)[-settings.window :]
        contrast = Contrast.of(earlier, later[: settings.window])
        step = contrast.step(settings.narrow_window)
        is_real = self._sensitivity * step > settings.least_contrast
        return contrast.box() if is_real or self._published else None

    def _threshold(self) -> float:
        settings = self._settings
        threshold = settings.threshold
        if len(self._scores) >= settings.fewest_usual:
            usual = statistics.median(self._scores)
            threshold = max(threshold, settings.over_usual * usual)
        return threshold / self._sensitivity

    def _distance(self, first: Host, second: Host) -> float:
        if self._published:
            return float(descriptors.model_divergence(first, second))
        return float(np.abs(first - second).mean())

    def _sides(self, series: Host, at: int) -> tuple[Host, Host]:
        """The window of descriptors before a position, and the one from it on."""
        window = self._settings.window
        return series[max(at - window, 0) : at], series[at : at + window]

    def _score(self, series: Host, at: int) -> float:
        """The size of a step at a position; 0 if either side has too few pairs."""
        before, after = self._sides(series, at)
        if min(len(before), len(after)) < self._settings.fewest_pairs:
            return 0.0
        if self._published:
            return _divergence_ratio(before, after)
        return _standardised_step(before, after, self._settings)

    def _onset(self, series: Host, peak: int) -> int:
        """The first position near a peak from which no pair is like the past."""
        before, after = self._sides(series, peak)
        old = np.median(before, 0)
        new = np.median(after, 0)
        step = self._distance(old, new)
        lookahead = self._settings.lookahead
        first = max(peak - lookahead + 1, 0)
        # A gap is negative for a pair like the past, so its running sum turns at the
        # change, as in a CUSUM test. A pair across a cut is like neither side.
        gaps = []
        for descriptor in series[first : peak + lookahead]:
            to_new = min(self._distance(descriptor, new), step)
            gaps.append(self._distance(descriptor, old) - to_new)
        return first + int(np.argmin(np.cumsum([0, *gaps[:-1]])))


def _standardised_step(before: Host, after: Host, settings: ChangeSettings) -> float:
    """The step between the sides' medians over their spread, where that is largest."""
    old = np.median(before, 0)
    new = np.median(after, 0)
    deviations = np.abs(np.concatenate([before - old, after - new]))
    # The largest deviation is left out, since one pair may straddle the change.
    spread = np.sort(deviations, 0)[:-1].mean(0)

    # A drift moves the wide medians apart, but only a step also moves the narrow ones.
    just_before = np.median(before[-settings.narrow_window :], 0)
    just_after = np.median(after[: settings.narrow_window], 0)
    step = np.minimum(np.abs(new - old), np.abs(just_after - just_before))

    ratios = np.sort(step / (spread + settings.spread_floor))
    top = math.ceil(settings.top_share * len(ratios))
    return float(ratios[-top:].mean())


def _divergence_ratio(before: Host, after: Host) -> float:
    """The median divergence across the two sides, over the sum of those within them."""

    def median_divergence(first: Host, second: Host) -> float:
        return float(np.median(descriptors.model_divergence(first[:, None], second)))

    within = median_divergence(before, before) + median_divergence(after, after)
    return median_divergence(before, after) / (within + _PUBLISHED_FLOOR)


def watch(
    frames: FrameSource,
    *,
    preset: str | ChangeSettings = "default",
    mask: Data | None = None,
    sensitivity: float | int = 1.0,
    stabilise: bool = True,
    seed: int = 0,
) -> Iterator[Reading]:
    """`detect_changes` online: readings as the frames arrive, in constant memory."""
    clip = read_frames(frames)
    detector = Detector(preset, sensitivity, seed, stabilise)
    mask = clip.within(mask)
    for pair in pairs_of(clip, retime=stabilise):
        yield from detector.update(pair, mask)
    if not detector.moved:
        raise DataError(
            f"{clip.name}: nothing moves in this clip, so it has no texture to watch"
        )
    yield from detector.finish()


def detect_changes(
    frames: FrameSource,
    *,
    preset: str | ChangeSettings = "default",
    mask: Data | None = None,
    sensitivity: float | int = 1.0,
    stabilise: bool = True,
    seed: int = 0,
) -> Changes:
    """Find where the texture changes: at a cut, or in the speed or kind of its motion.

    A sudden change needs four pairs on either side, and a gradual one about thirty
    before it. Repeated frames and key frames are not changes. Nor is the onset of
    shake, flicker, noise or a new exposure.

    Args:
        frames: An array (time, rows, cols), a path, or an iterable of frames.
        preset: "default" or any `ChangeSettings`, or "published" for the divergence
            between 11-parameter models.
        mask: True at the pixels to watch.
        sensitivity: Above 1 finds more, with more false alarms.
        stabilise: With False, the camera's motion and exposure count as the scene's.
        seed: For the published preset's simulations.

    Example:
        >>> import numpy as np
        >>> from mixedstate.models import motion_texture as mt
        >>> clip = np.concatenate([mt.render("waves"), mt.render("leaves", seed=1)])
        >>> mt.detect_changes(clip).frames
        [12]
    """
    readings = watch(
        frames,
        preset=preset,
        mask=mask,
        sensitivity=sensitivity,
        stabilise=stabilise,
        seed=seed,
    )
    return Changes(list(readings))
