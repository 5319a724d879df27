"""A Gaussian family whose two halves may lean apart or together."""

import jax
import jax.numpy as jnp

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
from mixedstate.families.positive_gaussian import PositiveGaussian
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise

_HALF = PositiveGaussian()


class TwoSidedGaussian(AbstractContinuous):
    """Density ∝ exp(−b·x² + c·x + g·|x|) on the real line.

    Each half-line holds a Gaussian that is cut off at zero. Coupling |x| lets
    neighbours agree in size whatever their signs, as speeds do.
    """

    names = ("-x^2", "x", "|x|")
    support = REAL_LINE
    positive = ("-x^2",)
    degrees = (2, 1, 1)

    def statistics(self, x: Values) -> Statistics:
        return -x * x, x, jnp.abs(x)

    def log_normalizer(self, theta: Components) -> PerSite:
        above, below = self._log_masses(theta)
        return jnp.logaddexp(above, below)

    def _log_masses(self, theta: Components) -> tuple[PerSite, PerSite]:
        b, c, g = theta
        return _HALF.log_normalizer((b, g + c)), _HALF.log_normalizer((b, g - c))

    def sample(self, noise: Noise, theta: Components) -> Values:
        b, c, g = theta
        above, below = self._log_masses(theta)
        is_above = noise.uniform() < jax.nn.sigmoid(above - below)
        sign = jnp.where(is_above, 1, -1).astype(noise.dtype)
        return sign * _HALF.sample(noise, (b, g + sign * c))

    def couplings(self) -> dict[StatisticPair, Interval]:
        return {("x", "x"): REAL_LINE, ("|x|", "|x|"): REAL_LINE}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return joint.two_sided(square="-x^2", value="x", size="|x|")
