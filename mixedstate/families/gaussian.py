"""The Gaussian family."""

import math

import jax.numpy as jnp
from jax import Array, lax

from mixedstate.arrays import Components
from mixedstate.families.base import (
    REAL_LINE,
    AbstractContinuous,
    Interval,
    StatisticPair,
)
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise


class Gaussian(AbstractContinuous):
    """Density ∝ exp(−b·x² + c·x) on the real line: mean c/2b and variance 1/2b.

    A joint model is integrable when its precision matrix is positive definite on every support.
    """

    names = ("-x^2", "x")
    support = REAL_LINE
    positive = ("-x^2",)
    degrees = (2, 1)

    def statistics(self, x: Array) -> Components:
        return -x * x, x

    def log_normalizer(self, theta: Components) -> Array:
        b, c = theta
        return jnp.asarray(c * c * (0.25 / b) + 0.5 * jnp.log(math.pi / b))

    def sample(self, noise: Noise, theta: Components) -> Array:
        b, c = theta
        return jnp.asarray(c * (0.5 / b) + noise.normal() * lax.rsqrt(2.0 * b))

    def relax(
        self, noise: Noise, theta: Components, x: Array, strength: float
    ) -> tuple[Array, Array]:
        fresh, mean = self.sample(noise, theta), theta[1] * (0.5 / theta[0])
        return fresh, mean - strength * (x - mean) + math.sqrt(1 - strength**2) * (
            fresh - mean
        )  # Adler's move

    def couplings(self) -> dict[StatisticPair, Interval]:
        return {("x", "x"): REAL_LINE}

    def squares(self) -> dict[str, StatisticPair]:
        return {"-x^2": ("x", "x")}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return joint.gaussian(square="-x^2", value="x")
