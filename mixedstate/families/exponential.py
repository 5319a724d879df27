"""The exponential family."""

import math

import jax.numpy as jnp
from jax import Array

from mixedstate.arrays import Components
from mixedstate.families.base import (
    NON_POSITIVE,
    AbstractContinuous,
    Interval,
    StatisticPair,
)
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise


class Exponential(AbstractContinuous):
    """Density λ·exp(−λx) for x > 0.

    Values can only compete: a joint model needs their coupling to be ≤ 0, and λ > 0 at worst.
    """

    names = ("-x",)
    support = (0.0, math.inf)
    positive = ("-x",)
    degrees = (1,)

    def statistics(self, x: Array) -> Components:
        return (-x,)

    def log_normalizer(self, theta: Components) -> Array:
        return -jnp.log(theta[0])

    def sample(self, noise: Noise, theta: Components) -> Array:
        return self.inside(-jnp.log(noise.uniform()) / theta[0])

    def couplings(self) -> dict[StatisticPair, Interval]:
        return {("-x", "-x"): NON_POSITIVE}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return joint.positive("-x") + joint.repulsive("-x")
