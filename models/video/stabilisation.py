"""Deciding how much of a pair's motion and change of light is the camera's."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mixedstate.models.video.camera import Registration, Shift


@dataclasses.dataclass(frozen=True)
class Stabilisation:
    """When a shift is put down to the camera. Each test is a median over nearby pairs.

    A river also shifts, but no part of it is rigid, and its shift is steady.

    Attributes:
        rigid_ratio: All of the shift is removed if that leaves a quarter of the blocks
            with less than this share of their squared difference.
        most_residual: What it leaves there must also be within this, on the standard
            scale, as noise is and the churning of a waterfall is not.
        anchored_share: But none is, if this share of the blocks stay as exactly in
            place.
        jitter_gain: Otherwise its jitter is removed, if that lowers the blocks' mean
            log squared difference by this much.
        loose_ratio: Jitter must go back and forth, as the surges of smoke do not,
            unless the shift leaves a quarter of the blocks with less than this share.
        least_jitter: A shift within this many pixels of the usual one is no jitter.
        light_gain: A change of exposure is removed if that lowers it by this much. A
            texture's own flicker does not.
    """

    rigid_ratio: float = 0.1
    most_residual: float = 0.015
    anchored_share: float = 0.1
    jitter_gain: float = 0.25
    loose_ratio: float = 0.5
    least_jitter: float = 0.15
    light_gain: float = 0.1

    def camera_shift(self, own: Registration, nearby: Sequence[Registration]) -> Shift:
        """The camera's part in a pair's shift. `nearby` includes the pair itself."""
        rigidity, residual, anchored = np.median(
            [self._rigidity(pair) for pair in nearby], axis=0
        )
        if anchored >= self.anchored_share:
            return np.zeros(2)
        if rigidity < self.rigid_ratio and residual < self.most_residual:
            return own.shift

        shifts = np.array([pair.shift for pair in nearby])
        usual = np.median(shifts, axis=0)
        gains = [self._jitter_gain(pair, usual) for pair in nearby]
        jitter = shifts - shifts.mean(axis=0)
        reverses = np.vdot(jitter[1:], jitter[:-1]) < 0
        is_plausible = reverses or rigidity < self.loose_ratio
        if is_plausible and np.median(gains) > self.jitter_gain:
            return np.asarray(own.shift - shifts.mean(axis=0))
        return np.zeros(2)

    def _rigidity(self, pair: Registration) -> tuple[float, float, float]:
        """Lower quartiles of what the shift leaves, and the share that it spoils."""
        relative, absolute = pair.lower_quartiles
        spoiled = pair.ratios > 1 / self.rigid_ratio
        return float(relative), float(absolute), float(spoiled.mean())

    def _jitter_gain(self, pair: Registration, usual: Shift) -> float:
        if np.abs(pair.shift - usual).max() < self.least_jitter:
            return 0.0
        return pair.advantage_over(usual, relit=True)

    def changes_light(self, pair: Registration) -> bool:
        """Whether the change of exposure is large enough to remove."""
        return pair.advantage_over(pair.shift, relit=False) > self.light_gain
