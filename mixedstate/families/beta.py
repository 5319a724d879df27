"""The beta family."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array

from mixedstate.arrays import Components
from mixedstate.families.base import (
    NON_POSITIVE,
    AbstractContinuous,
    Interval,
    StatisticPair,
)
from mixedstate.families.gamma import gamma_variate, log_gamma
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise


class Beta(AbstractContinuous):
    """Density ∝ x^(p−1)·(1−x)^(q−1) on (0, 1).

    A joint model is integrable if all four continuous couplings are ≤ 0, and p and q are positive at
    worst. A negative coupling of log x with log(1−x) makes neighbours alike.
    """

    names = ("log x", "log(1-x)")
    support = (0.0, 1.0)
    positive = names

    def statistics(self, x: Array) -> Components:
        return jnp.log(x), jnp.log1p(-x)

    def log_base_measure(self, x: Array) -> Array:
        return -jnp.log(x) - jnp.log1p(-x)

    def log_normalizer(self, theta: Components) -> Array:
        p, q = theta
        return log_gamma(p) + log_gamma(q) - log_gamma(p + q)

    def sample(self, noise: Noise, theta: Components) -> Array:
        first, second = (
            gamma_variate(noise, shape) + float(np.finfo(noise.dtype).tiny)
            for shape in theta
        )
        return self.inside(first / (first + second))

    def couplings(self) -> dict[StatisticPair, Interval]:
        return dict.fromkeys(
            itertools.combinations_with_replacement(self.names, 2), NON_POSITIVE
        )

    def conditions(self, joint: Couplings) -> list[Condition]:
        return joint.positive(*self.names) + joint.repulsive(*self.names)
