"""The exponential family on a bounded interval."""

import math

import equinox as eqx
import jax.numpy as jnp

from mixedstate.arrays import Components
from mixedstate.elementary import expm1, log1p
from mixedstate.errors import ModelError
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

_SERIES = {2: 1 / 24, 4: -1 / 2880, 6: 1 / 181440, 8: -1 / 9676800, 10: 1 / 479001600}
"""The coefficient of each power of y in log(sinh(y/2) / (y/2))."""
_SERIES_BELOW = 0.5
"""Below this |λ·upper| the closed form of Ψ loses digits, so the series is used."""
_SMALLEST_RATE = 1e-6
"""The sampler divides by |λ·upper|. Below this, the law is uniform to rounding."""


class TruncatedExponential(AbstractContinuous):
    """Density ∝ exp(−λx) on (0, upper), for λ of either sign.

    Every joint model is integrable.
    """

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

    def statistics(self, x: Values) -> Statistics:
        return (-x,)

    def log_normalizer(self, theta: Components) -> PerSite:
        # Ψ = log(upper) + log((1 − exp(−y)) / y) for y = λ·upper.
        (rate,) = theta
        y = rate * self.upper
        near_zero = jnp.abs(y) < _SERIES_BELOW
        # Each branch sees only values that are harmless to its gradient.
        small = jnp.where(near_zero, y, 0)
        large = jnp.where(near_zero, 1, jnp.abs(y))
        series = -small / 2 + sum(c * small**power for power, c in _SERIES.items())
        exact = jnp.maximum(-y, 0) + jnp.log((1 - jnp.exp(-large)) / large)
        return math.log(self.upper) + jnp.where(near_zero, series, exact)

    def sample(self, noise: Noise, theta: Components) -> Values:
        (rate,) = theta
        y = rate * self.upper
        # Invert the distribution function on (0, 1), and mirror it if λ is negative.
        decay = jnp.maximum(jnp.abs(y), _SMALLEST_RATE)
        share = -log1p(noise.uniform() * expm1(-decay)) / decay
        return self.inside(self.upper * jnp.where(y > 0, share, 1 - share))

    def couplings(self) -> dict[StatisticPair, Interval]:
        return {("-x", "-x"): REAL_LINE}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return []
