"""The Gaussian family."""

import math

import jax.numpy as jnp
from jax import lax

from mixedstate.arrays import Components
from mixedstate.families.base import (
    REAL_LINE,
    AbstractContinuous,
    Interval,
    PerSite,
    StatisticPair,
    Statistics,
    Values,
)
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise


class Gaussian(AbstractContinuous):
    """Density ∝ exp(−b·x² + c·x) on the real line: mean c/2b and variance 1/2b.

    A joint model is integrable when its precision matrix is positive definite on
    every set of sites that can be continuous together.
    """

    names = ("-x^2", "x")
    support = REAL_LINE
    positive = ("-x^2",)
    degrees = (2, 1)

    def statistics(self, x: Values) -> Statistics:
        return -x * x, x

    def log_normalizer(self, theta: Components) -> PerSite:
        b, c = theta
        return jnp.asarray(c * c * (0.25 / b) + 0.5 * jnp.log(math.pi / b))

    def sample(self, noise: Noise, theta: Components) -> Values:
        b, c = theta
        return jnp.asarray(c * (0.5 / b) + noise.normal() * lax.rsqrt(2.0 * b))

    def relax(
        self, noise: Noise, theta: Components, x: Values, strength: float
    ) -> tuple[Values, Values]:
        b, c = theta
        fresh = self.sample(noise, theta)
        mean = c * (0.5 / b)
        # Adler's move: reflect x about the mean, and add noise to keep the variance.
        reflected = jnp.asarray(mean - strength * (x - mean))
        return fresh, reflected + math.sqrt(1 - strength**2) * (fresh - mean)

    def couplings(self) -> dict[StatisticPair, Interval]:
        return {("x", "x"): REAL_LINE}

    def squares(self) -> dict[str, StatisticPair]:
        return {"-x^2": ("x", "x")}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return joint.gaussian(square="-x^2", value="x")
