"""The Gaussian family cut off at zero."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtri

from mixedstate.arrays import Components, as_float
from mixedstate.families.base import (
    REAL_LINE,
    AbstractContinuous,
    Interval,
    PerSite,
    StatisticPair,
    Statistics,
    Values,
)
from mixedstate.families.gaussian import Gaussian
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise

_TAIL = 5.0
"""Where the mean is this many standard deviations below zero, Φ loses its digits."""
_DEPTH_32 = 8
_DEPTH_64 = 28
"""The depths at which the continued fraction is cut off in float32 and in float64."""


class PositiveGaussian(AbstractContinuous):
    """Density ∝ exp(−b·x² + c·x) for x > 0.

    It stays accurate in float32 however negative c is. A joint model is integrable if
    the Gaussian one is, or if it is once negative couplings are dropped.
    """

    names = ("-x^2", "x")
    support = (0.0, math.inf)
    positive = ("-x^2",)
    degrees = (2, 1)

    def statistics(self, x: Values) -> Statistics:
        return -x * x, x

    def log_normalizer(self, theta: Components) -> PerSite:
        b, c = map(as_float, theta)
        return 0.5 * jnp.log(math.pi / b) + _log_mass(c * lax.rsqrt(2 * b))

    def sample(self, noise: Noise, theta: Components) -> Values:
        b, c = map(as_float, theta)
        sd = lax.rsqrt(2 * b)
        z = c * sd
        # Invert the survival function of N(z, 1) given that it is positive.
        survival = noise.uniform()
        body = z - ndtri(survival * _normal_cdf(jnp.maximum(z, -_TAIL)))
        tail = _tail_quantile(z, survival)
        return self.inside(sd * jnp.where(z < -_TAIL, tail, body))

    def relax(
        self, noise: Noise, theta: Components, x: Values, strength: float
    ) -> tuple[Values, Values]:
        _, c = theta
        fresh = self.sample(noise, theta)
        _, proposal = Gaussian().relax(noise, theta, x, strength)
        # The Gaussian move is reversible, so refusing it below zero keeps the law.
        moved = jnp.where(proposal > 0, proposal, x)
        # It is seldom accepted when the mean is negative, so a fresh draw does better.
        return fresh, jnp.where(c > 0, moved, fresh)

    def couplings(self) -> dict[StatisticPair, Interval]:
        return {("x", "x"): REAL_LINE}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return joint.gaussian(square="-x^2", value="x", positive=True)


# The functions below describe N(z, 1), given that it is positive.


def _normal_cdf(z: PerSite) -> PerSite:
    """Φ(z)."""
    return 0.5 * lax.erfc(-z * math.sqrt(0.5))


def _tail_quantile(z: PerSite, survival: PerSite) -> PerSite:
    """The value that is exceeded with a given probability, for z within the tail.

    There the hazard is nearly linear, so its integral is a quadratic to solve.
    """
    t = jnp.maximum(-z, _TAIL)
    mean = (t * t + 3) / (t * (t * t + 5))
    hazard = t + mean
    slope = 1 - mean * mean
    integral = -jnp.log(survival)
    return 2 * integral / (hazard + jnp.sqrt(hazard**2 + 2 * integral * slope))


def _continued_fraction(z: PerSite, first: int) -> PerSite:
    """Laplace's first / (t + (first + 1) / (t + …)) for t = −z, within the tail."""
    t = jnp.maximum(-z, _TAIL)
    depth = _DEPTH_64 if z.dtype == jnp.float64 else _DEPTH_32
    # Keeping the two apart leaves a single division by anything but t.
    numerator = jnp.zeros_like(t)
    denominator = jnp.ones_like(t)
    for k in range(depth, first - 1, -1):
        previous = numerator
        numerator = k / t * denominator
        denominator = denominator + previous / t
    return numerator / denominator


@jax.custom_jvp
def _log_mass(z: PerSite) -> PerSite:
    """z²/2 + log Φ(z), whose first two derivatives are the mean and the variance."""
    in_tail = z < -_TAIL
    # In the tail, exp(z²/2)·Φ(z) is computed as one number.
    tail = 1 / (math.sqrt(2 * math.pi) * (_continued_fraction(z, 1) - z))
    body = _normal_cdf(jnp.maximum(z, -_TAIL))
    return jnp.where(in_tail, 0, z * z / 2) + jnp.log(jnp.where(in_tail, tail, body))


def _hazard(z: PerSite) -> PerSite:
    """φ(z) / Φ(z), the inverse Mills ratio, outside the tail."""
    z = jnp.maximum(z, -_TAIL)
    return jnp.exp(-z * z / 2) / (math.sqrt(2 * math.pi) * _normal_cdf(z))


@jax.custom_jvp
def _mean(z: PerSite) -> PerSite:
    return jnp.where(z < -_TAIL, _continued_fraction(z, 1), z + _hazard(z))


def _variance(z: PerSite, mean: PerSite) -> PerSite:
    tail = mean * (_continued_fraction(z, 2) - mean)
    return jnp.where(z < -_TAIL, tail, 1 - _hazard(z) * mean)


_log_mass.defjvps(lambda tangent, _, z: tangent * _mean(z))
_mean.defjvps(lambda tangent, mean, z: tangent * _variance(z, mean))
