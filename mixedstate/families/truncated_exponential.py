"""The exponential family on a bounded interval."""

import math

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from mixedstate.arrays import Components
from mixedstate.errors import ModelError
from mixedstate.families.base import (
    REAL_LINE,
    AbstractContinuous,
    Interval,
    StatisticPair,
)
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise

_SERIES = (
    1 / 479001600,
    -1 / 9676800,
    1 / 181440,
    -1 / 2880,
    1 / 24,
    0.0,
)  # log(sinh(y/2) / (y/2)) in y²


class TruncatedExponential(AbstractContinuous):
    """Density ∝ exp(−λx) on (0, upper), for λ of either sign. Every joint model is integrable."""

    upper: float = eqx.field(static=True, default=1.0, converter=float)
    names = ("-x",)

    def __check_init__(self) -> None:
        if not 0 < self.upper < math.inf:
            raise ModelError(
                f"the upper end must be positive and finite, not {self.upper}"
            )

    @property
    def support(self) -> Interval:
        return (0.0, self.upper)

    def statistics(self, x: Array) -> Components:
        return (-x,)

    def log_normalizer(self, theta: Components) -> Array:
        y = theta[0] * self.upper
        near = jnp.abs(y) < 0.5
        small, large = jnp.where(near, y, 0), jnp.where(near, 1, jnp.abs(y))
        series = -small / 2 + sum(
            c * small ** (2 * k) for k, c in enumerate(reversed(_SERIES)) if c
        )
        exact = jnp.maximum(-y, 0) + jnp.log((1 - jnp.exp(-large)) / large)
        return math.log(self.upper) + jnp.where(near, series, exact)

    def sample(self, noise: Noise, theta: Components) -> Array:
        y = theta[0] * self.upper
        rate = jnp.maximum(jnp.abs(y), 1e-6)
        share = -jnp.log1p(noise.uniform() * jnp.expm1(-rate)) / rate
        return self.inside(self.upper * jnp.where(y > 0, share, 1 - share))

    def couplings(self) -> dict[StatisticPair, Interval]:
        return {("-x", "-x"): REAL_LINE}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return []
