"""The Gaussian family cut off at zero."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from mixedstate.arrays import Components, as_float
from mixedstate.families.base import (
    REAL_LINE,
    AbstractContinuous,
    Interval,
    StatisticPair,
)
from mixedstate.families.gaussian import Gaussian
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise

_TAIL = 5.0


class PositiveGaussian(AbstractContinuous):
    """Density ∝ exp(−b·x² + c·x) for x > 0. It stays accurate in float32 however negative c is.

    A joint model is integrable if the Gaussian one is, or if it is once negative couplings are dropped.
    """

    names = ("-x^2", "x")
    support = (0.0, math.inf)
    positive = ("-x^2",)
    degrees = (2, 1)

    def statistics(self, x: Array) -> Components:
        return -x * x, x

    def log_normalizer(self, theta: Components) -> Array:
        b, c = map(as_float, theta)
        return 0.5 * jnp.log(math.pi / b) + _log_mass(c * lax.rsqrt(2 * b))

    def sample(self, noise: Noise, theta: Components) -> Array:
        b, c = map(as_float, theta)
        sd, u = lax.rsqrt(2 * b), noise.uniform()
        z = c * sd
        body = z - ndtri(u * _below(jnp.maximum(z, -_TAIL)))
        # Far in the tail the hazard is nearly linear, so its integral inverts in closed form.
        t, level = jnp.maximum(-z, _TAIL), -jnp.log(u)
        mean = (t * t + 3) / (t * (t * t + 5))
        tail = (
            2
            * level
            / (t + mean + jnp.sqrt((t + mean) ** 2 + 2 * level * (1 - mean * mean)))
        )
        return self.inside(sd * jnp.where(z < -_TAIL, tail, body))

    def relax(
        self, noise: Noise, theta: Components, x: Array, strength: float
    ) -> tuple[Array, Array]:
        fresh, proposal = (
            self.sample(noise, theta),
            Gaussian().relax(noise, theta, x, strength)[1],
        )
        # The Gaussian move is reversible, so refusing it below zero keeps the law. It is seldom
        # accepted when the mean is negative.
        return fresh, jnp.where(
            theta[1] > 0, jnp.where(proposal > 0, proposal, x), fresh
        )

    def couplings(self) -> dict[StatisticPair, Interval]:
        return {("x", "x"): REAL_LINE}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return joint.gaussian(square="-x^2", value="x", positive=True)


def _below(z: Array) -> Array:
    return 0.5 * lax.erfc(-z * math.sqrt(0.5))


def _fraction(z: Array, first: int) -> Array:
    """first / (t + (first + 1) / (t + …)) for t = −z: Laplace's continued fraction, within the tail."""
    t = jnp.maximum(-z, _TAIL)
    top, bottom = jnp.zeros_like(t), jnp.ones_like(t)
    for k in range(28 if z.dtype == jnp.float64 else 8, first - 1, -1):
        top, bottom = k / t * bottom, bottom + top / t
    return top / bottom


@jax.custom_jvp
def _log_mass(z: Array) -> Array:
    """z²/2 + log Φ(z). Its derivatives are the mean and variance of N(z, 1) given that it is positive."""
    tail = z < -_TAIL
    mass = jnp.where(
        tail,
        1 / (math.sqrt(2 * math.pi) * (_fraction(z, 1) - z)),
        _below(jnp.maximum(z, -_TAIL)),
    )
    return jnp.where(tail, 0, z * z / 2) + jnp.log(mass)


def _hazard(z: Array) -> Array:
    z = jnp.maximum(z, -_TAIL)
    return jnp.exp(-z * z / 2) / (math.sqrt(2 * math.pi) * _below(z))


@jax.custom_jvp
def _mean(z: Array) -> Array:
    return jnp.where(z < -_TAIL, _fraction(z, 1), z + _hazard(z))


def _variance(z: Array, mean: Array) -> Array:
    return jnp.where(z < -_TAIL, mean * (_fraction(z, 2) - mean), 1 - _hazard(z) * mean)


_log_mass.defjvps(lambda tangent, _, z: tangent * _mean(z))
_mean.defjvps(lambda tangent, mean, z: tangent * _variance(z, mean))
