"""The exponential family."""

import math

import jax.numpy as jnp

from mixedstate.arrays import Components
from mixedstate.families.base import (
    NON_POSITIVE,
    AbstractContinuous,
    Interval,
    PerSite,
    StatisticPair,
    Statistics,
    Values,
)
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise


class Exponential(AbstractContinuous):
    """Density λ·exp(−λx) for x > 0.

    Values can only compete: a joint model needs their coupling to be ≤ 0, and λ > 0
    whatever the neighbours.
    """

    names = ("-x",)
    support = (0.0, math.inf)
    positive = ("-x",)
    degrees = (1,)

    def statistics(self, x: Values) -> Statistics:
        return (-x,)

    def log_normalizer(self, theta: Components) -> PerSite:
        (rate,) = theta
        return -jnp.log(rate)

    def sample(self, noise: Noise, theta: Components) -> Values:
        (rate,) = theta
        return self.inside(-jnp.log(noise.uniform()) / rate)

    def couplings(self) -> dict[StatisticPair, Interval]:
        return {("-x", "-x"): NON_POSITIVE}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return joint.positive("-x") + joint.repulsive("-x")
