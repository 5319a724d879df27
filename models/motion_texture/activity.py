"""How much a scene stirs, block by block, apart from the camera and its noise."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mixedstate.arrays import Host
from mixedstate.models.motion_texture.measurement import noise_level
from mixedstate.models.motion_texture.settings import ChangeSettings
from mixedstate.models.video import camera
from mixedstate.models.video.pairs import Pair

Blocks = Float[Host, "block_rows block_cols"]

# The share of white noise's variance that is left in a halved frame.
_NOISE_LEFT = (6 / 16) ** 2
# No camera has noise of this variance, on the standard scale.
_MOST_NOISE = 0.125
# Motion of this many pixels, in a halved frame, may be an error of registration.
_RESIDUAL_SHIFT = 0.025
# A thin region at the border may lie outside all the blocks, which then count alike.
_LEAST_WEIGHT = 1e-9
# A block is quiet within this much of the level of its floor.
_QUIET = 1.0
# Local events are slow, so they are looked for at every so many pairs, and the past is
# thinned to about so many.
_LOCAL_STRIDE = 5
_PAST_SAMPLE = 40


class Box(NamedTuple):
    """A rectangle of pixels, in the frames as they are after any cropping."""

    left: int
    top: int
    width: int
    height: int


class Activity(NamedTuple):
    """The mean squared difference of two registered frames, in 16×16 blocks.

    Attributes:
        energy: The part of it that is not noise, at half the frames' size.
        fine: The part in finer detail, beyond what any noise has. It comes and goes
            with small objects, so only a step takes it into account.
        floor: What it cannot be told from.
        weights: The share of each block that is watched.
    """

    energy: Blocks
    fine: Blocks
    floor: Blocks
    weights: Blocks

    @classmethod
    def of(
        cls, pair: Pair, region: Bool[Host, "rows cols"], stabilise: bool
    ) -> "Activity":
        """That of a region of a pair."""
        scale = pair.scale()
        first = scale(pair.first)
        second = scale(pair.second)
        if stabilise:
            found = camera.register(first, second)
            first, second = camera.aligned(first, second, found.shift)
            second = camera.relit(second, found.gain, found.offset)
        difference = second - first
        coarse = camera.block_means(camera.halved(difference) ** 2)
        whole = camera.block_means(camera.halved(difference**2))
        noise = _NOISE_LEFT * noise_level(pair.first, pair.second, scale) ** 2
        slopes = np.gradient(camera.halved(first))
        steepness = camera.block_means(np.square(slopes).sum(axis=0))
        return cls(
            coarse - noise,
            np.maximum(whole - coarse - _MOST_NOISE, 0),
            camera.FLOOR + noise + _RESIDUAL_SHIFT**2 * steepness,
            camera.block_means(camera.halved(region.astype(np.float32)))
            + _LEAST_WEIGHT,
        )

    def overall(self) -> tuple[float, float]:
        """The mean energy and the mean floor."""
        energy = np.average(self.energy, weights=self.weights)
        return float(energy), float(np.average(self.floor, weights=self.weights))


def _stacked(stretch: Sequence[Activity]) -> Activity:
    """With a leading axis of pairs."""
    return Activity(*np.swapaxes(np.array(stretch), 0, 1))


def _higher_floor(old: Activity, new: Activity) -> Host:
    """Two stretches share it, so that the onset of noise moves nothing."""
    return np.asarray(np.maximum(np.median(old.floor, 0), np.median(new.floor, 0)))


def _levels(energy: Host, floor: Host) -> Host:
    """The log of a typical difference."""
    return np.asarray(np.log(np.maximum(energy, 0) + floor) / 2)


class Contrast(NamedTuple):
    """The level of each block in two stretches of pairs.

    Attributes:
        shares: How much each block counts. They add up to one.
    """

    before: Float[Host, "earlier block_rows block_cols"]
    after: Float[Host, "later block_rows block_cols"]
    shares: Blocks

    @classmethod
    def of(cls, before: Sequence[Activity], after: Sequence[Activity]) -> "Contrast":
        """That of two stretches."""
        old = _stacked(before)
        new = _stacked(after)
        floor = _higher_floor(old, new)
        weights = old.weights.mean(0) + new.weights.mean(0)
        return cls(
            _levels(old.energy + old.fine, floor),
            _levels(new.energy + new.fine, floor),
            weights / weights.sum(),
        )

    def step(self, narrow_window: int) -> float:
        """How far the pattern or the mean level moves, beyond its own variation."""
        return max(self._step_of_pattern(narrow_window), self._step_of_mean())

    def _step_of_pattern(self, length: int) -> float:
        def distance(first: Host, second: Host) -> float:
            return float(np.vdot(self.shares, _distances(first, second)))

        sides = (self.before, self.after)
        within = np.mean([distance(side[:length], side[-length:]) for side in sides])
        return distance(self.before[-length:], self.after[:length]) - float(within)

    def _step_of_mean(self) -> float:
        old = np.tensordot(self.before, self.shares)
        new = np.tensordot(self.after, self.shares)
        deviations = np.concatenate([old - np.median(old), new - np.median(new)])
        return float(_distances(old, new) - 2 * np.abs(deviations).mean())

    def box(self) -> Box:
        """The box around the blocks that moved at least half as far as the most."""
        moved = self.shares * _distances(self.before, self.after)
        return _box_around(moved >= moved.max() / 2)


def _box_around(blocks: Bool[Host, "block_rows block_cols"]) -> Box:
    rows, cols = np.nonzero(blocks)
    side = 2 * camera.BLOCK
    corner = side * np.array([cols.min(), rows.min()])
    size = side * np.array([cols.max() + 1, rows.max() + 1]) - corner
    return Box(*corner.tolist(), *size.tolist())


def _distances(first: Host, second: Host) -> Host:
    """Between the medians of two stretches."""
    return np.asarray(np.abs(np.median(first, 0) - np.median(second, 0)))


class NormalState:
    """The scene's activity since its last change, against which slow events show."""

    def __init__(self, settings: ChangeSettings) -> None:
        self._settings = settings
        length = settings.usual_pairs + settings.recent_pairs
        self.history = collections.deque[Activity](maxlen=length)
        self._overall = collections.deque[tuple[float, float]](maxlen=length)
        self._count = 0

    def add(self, activity: Activity) -> None:
        """Take in the next pair."""
        self._count += 1
        self.history.append(activity)
        self._overall.append(activity.overall())

    def event(self, sensitivity: float | int) -> tuple[float, Box] | None:
        """Any gradual or local event: its size, where 1 is the least, and its box."""
        drift = sensitivity * self._drift()
        if drift > 1:
            history = list(self.history)
            recent = self._settings.recent_pairs
            return drift, Contrast.of(history[:-recent], history[-recent:]).box()

        settings = self._settings
        is_early = len(self.history) < settings.quiet_pairs + settings.lasting_pairs
        if is_early or self._count % _LOCAL_STRIDE:
            return None
        rises = sensitivity * self._rises() / settings.least_stirring
        if np.count_nonzero(rises > 1) < settings.fewest_blocks:
            return None
        return float(np.median(rises[rises > 1])), _box_around(rises > 1)

    def _rises(self) -> Blocks:
        """How far each quiet block's recent lows lie above its earlier highs."""
        history = list(self.history)
        earlier = history[: -self._settings.lasting_pairs]
        recent = history[len(earlier) :]
        old = _stacked(earlier[:: max(len(earlier) // _PAST_SAMPLE, 1)])
        new = _stacked(recent)
        floor = _higher_floor(old, new)
        highs = np.quantile(_levels(old.energy, floor), 0.95, axis=0)
        lows = np.quantile(_levels(new.energy, floor), 0.1, axis=0)
        was_quiet = highs < np.log(floor) / 2 + _QUIET
        is_watched = new.weights.mean(0) > 0.5
        return np.asarray((lows - highs) * (was_quiet & is_watched))

    def _drift(self) -> float:
        """How far the recent level lies from the usual one, where 1 is an event."""
        settings = self._settings
        recent = settings.recent_pairs
        if len(self._overall) < settings.fewest_usual + recent:
            return 0.0
        energies, floors = np.transpose(self._overall)
        floor = max(np.median(floors[:-recent]), np.median(floors[-recent:]))
        levels = _levels(energies, np.asarray(floor))
        usual = np.median(levels[:-recent])
        spread = np.median(np.abs(levels[:-recent] - usual))
        limit = max(settings.least_drift, settings.drift_over_spread * spread)
        return float(abs(np.median(levels[-recent:]) - usual) / limit)
