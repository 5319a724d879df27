"""The log-normal family."""

import math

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
from mixedstate.families.gaussian import Gaussian
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise


class LogNormal(AbstractContinuous):
    """log x is Gaussian, and a joint model is integrable when the Gaussian one is.

    An atom acts on its neighbours as x = 1 would, so couple `s` with `log x` unless
    the unit is natural.
    """

    names = ("-log^2 x", "log x")
    support = (0.0, math.inf)
    positive = ("-log^2 x",)
    degrees = Gaussian.degrees

    def statistics(self, x: Values) -> Statistics:
        return Gaussian().statistics(jnp.log(x))

    def log_base_measure(self, x: Values) -> PerSite:
        return -jnp.log(x)

    def log_normalizer(self, theta: Components) -> PerSite:
        return Gaussian().log_normalizer(theta)

    def sample(self, noise: Noise, theta: Components) -> Values:
        return self.inside(jnp.exp(Gaussian().sample(noise, theta)))

    def couplings(self) -> dict[StatisticPair, Interval]:
        return {("log x", "log x"): REAL_LINE}

    def squares(self) -> dict[str, StatisticPair]:
        return {"-log^2 x": ("log x", "log x")}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return joint.gaussian(square="-log^2 x", value="log x")
