"""The method of Rennie (2005), with the signs of its equations made consistent."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from mixedstate.arrays import AnyArray, Host
from mixedstate.inference.assignment import LabelEngine
from mixedstate.inference.labels.propagation import BeliefPropagation
from mixedstate.inference.mixtures import alternate
from mixedstate.models.motion_clusters.affine import MotionEstimate
from mixedstate.models.motion_clusters.least_squares import Regression
from mixedstate.models.video.imaging import edge_compatibility, gradient, warped

_ONE_SWEEP = BeliefPropagation(iterations=1, tolerance=0)
# It keeps the variance of an empty cluster finite.
_LEAST_WEIGHT = 1e-6

Shifts = Float[AnyArray, "clusters 2"]
"""The velocity of each cluster: to the right, then down."""


@dataclasses.dataclass(frozen=True)
class Published:
    """Constant motions, fitted by weighted least squares.

    Pass one as `preset` to vary the method.

    Attributes:
        gradient: Use the linearised brightness constraint.
        coherence: Use the difference between the first frame and the shifted second.
        smoothness: Pass messages between neighbours.
        contrast: K, the difference in grey level (0 to 255) over which neighbours
            decouple. With None, all neighbours have `uniform_compatibility`.
        coherence_variance: ψ; about twice the variance of the noise.
        iterations: The rounds of EM, each with one sweep of messages.
        velocities: Where the motions start, as (right, down) for each cluster; by
            default, at random.
        uniform_compatibility: How well two different labels suit a pair of neighbours,
            from 0 to 1, when there is no `contrast`.
        least_variance: The floor of a cluster's variance in the brightness constraint.
        ridge: The precision that holds the velocity of an empty or flat cluster at 0.
    """

    gradient: bool = True
    coherence: bool = True
    smoothness: bool = True
    contrast: float | None = 40.0
    coherence_variance: float = 2.0
    iterations: int = 30
    velocities: tuple[tuple[int | float, int | float], ...] | None = None
    uniform_compatibility: float = 0.1
    least_variance: float = 0.25
    ridge: float = 1e-3

    def estimate(
        self,
        first: Float[Host, "rows cols"],
        second: Float[Host, "rows cols"],
        count: int,
        engine: LabelEngine | None,
        key: PRNGKeyArray,
        previous: Float[Host, "clusters 2 3"] | None,
    ) -> MotionEstimate:
        """The clusters of one pair of frames.

        Args:
            first: The first frame, on a scale of 0 to 255.
            second: The second, likewise.
            count: The number of clusters.
            engine: The label engine, or None for one sweep of belief propagation.
            key: A random key, for the starting velocities.
            previous: The motions of the pair before, to start from, if there are any.
        """
        # The variance that no motion would leave, kept above 0 for identical frames.
        variances = np.full(count, np.var(second - first) + 1, np.float32)
        shifts = self._first_shifts(count, key, previous)
        mixture = alternate(
            _ShiftClasses(self, shifts, variances),
            _Frames(first, second),
            coupling=self._coupling(first),
            engine=_ONE_SWEEP if engine is None else engine,
            rounds=max(self.iterations, 1),
        )
        velocities = np.asarray(mixture.classes.shifts)
        motions = np.zeros((count, 2, 3), np.float32)
        motions[:, :, 0] = velocities
        return MotionEstimate(motions, mixture.weights, velocities[mixture.labels])

    def _first_shifts(
        self, count: int, key: PRNGKeyArray, previous: Host | None
    ) -> Shifts:
        if previous is not None:
            return previous[:, :, 0].astype(np.float32)
        if self.velocities is not None:
            return np.array(self.velocities, np.float32).reshape(count, 2)
        return np.asarray(jax.random.normal(key, (count, 2)), np.float32)

    def _coupling(self, first: Host) -> Host | float:
        """What neighbours gain by agreeing: −log of the compatibility of two labels."""
        if not self.smoothness:
            return 0.0
        if self.contrast is None:
            return -float(np.log(self.uniform_compatibility))
        return np.asarray(-np.log(edge_compatibility(first, self.contrast)))


class _Frames(NamedTuple):
    first: Float[AnyArray, "rows cols"]
    second: Float[AnyArray, "rows cols"]


@dataclasses.dataclass(frozen=True)
class _ShiftClasses:
    """Clusters, each with a velocity and a variance of the brightness constraint."""

    settings: Published
    shifts: Shifts
    variances: Float[AnyArray, " clusters"]

    def log_scores(self, data: _Frames) -> Float[Array, "clusters rows cols"]:
        scores: Array = _log_scores(self.settings, data, self.shifts, self.variances)
        return scores

    def refitted(
        self, data: _Frames, weights: Float[Host, "clusters rows cols"]
    ) -> "_ShiftClasses":
        shifts, variances = _least_squares(
            data, weights, self.settings.ridge, self.settings.least_variance
        )
        return dataclasses.replace(self, shifts=shifts, variances=variances)


def _derivatives(frames: _Frames) -> tuple[Array, Array, Array]:
    """The slopes of the grey level to the right, downward and in time."""
    first = jnp.asarray(frames.first)
    second = jnp.asarray(frames.second)
    gx, gy = gradient((first + second) / 2)
    return gx, gy, second - first


def _constraint(frames: _Frames, shifts: Shifts) -> Float[Array, "clusters rows cols"]:
    """The residual of the linearised brightness constraint, gₜ + gₓ·u + gᵧ·v."""
    gx, gy, gt = _derivatives(frames)
    right = shifts[:, 0, None, None]
    down = shifts[:, 1, None, None]
    return gt[None] + gx[None] * right + gy[None] * down


@functools.partial(jax.jit, static_argnames="settings")
def _log_scores(
    settings: Published,
    frames: _Frames,
    shifts: Float[Array, "clusters 2"],
    variances: Float[Array, " clusters"],
) -> Float[Array, "clusters rows cols"]:
    """The Gaussian log likelihood of the gradient term and of the coherence term."""
    deviance = jnp.zeros((len(shifts), *frames.first.shape), jnp.float32)
    if settings.gradient:
        variance = variances[:, None, None]
        deviance += _constraint(frames, shifts) ** 2 / variance + jnp.log(variance)
    if settings.coherence:
        shifted, _ = warped(jnp.asarray(frames.second), shifts[:, :, None, None])
        deviance += (shifted - frames.first[None]) ** 2 / settings.coherence_variance
    return -0.5 * deviance


@functools.partial(jax.jit, static_argnames=("ridge", "least_variance"))
def _least_squares(
    frames: _Frames,
    weights: Float[Array, "clusters rows cols"],
    ridge: float,
    least_variance: float,
) -> tuple[Float[Array, "clusters 2"], Float[Array, " clusters"]]:
    """The velocities that best meet the brightness constraint, and their variances."""
    gx, gy, gt = _derivatives(frames)
    regression = Regression.on(jnp.stack([gx, gy]).reshape(2, -1))
    flat_weights = weights.reshape(len(weights), -1)
    shifts = -regression.fit(gt.reshape(1, 1, -1), flat_weights, ridge)[:, 0]

    squares = (weights * _constraint(frames, shifts) ** 2).sum((1, 2))
    variances = squares / (weights.sum((1, 2)) + _LEAST_WEIGHT)
    return shifts, jnp.maximum(variances, least_variance)
