"""The beta family."""

import itertools

import jax.numpy as jnp
import numpy as np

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
from mixedstate.families.gamma import gamma_variate, log_gamma
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise


class Beta(AbstractContinuous):
    """Density ∝ x^(p−1)·(1−x)^(q−1) on (0, 1).

    A joint model is integrable if all four continuous couplings are ≤ 0, and p and q
    are positive whatever the neighbours. A negative coupling of log x with log(1−x)
    makes neighbours alike.
    """

    names = ("log x", "log(1-x)")
    support = (0.0, 1.0)
    positive = names

    def statistics(self, x: Values) -> Statistics:
        return jnp.log(x), jnp.log1p(-x)

    def log_base_measure(self, x: Values) -> PerSite:
        return -jnp.log(x) - jnp.log1p(-x)

    def log_normalizer(self, theta: Components) -> PerSite:
        p, q = theta
        return log_gamma(p) + log_gamma(q) - log_gamma(p + q)

    def sample(self, noise: Noise, theta: Components) -> Values:
        p, q = theta
        # Both gamma draws can underflow at small shapes, which must not give 0 / 0.
        tiny = float(np.finfo(noise.dtype).tiny)
        first = gamma_variate(noise, p) + tiny
        second = gamma_variate(noise, q) + tiny
        return self.inside(first / (first + second))

    def couplings(self) -> dict[StatisticPair, Interval]:
        pairs = itertools.combinations_with_replacement(self.names, 2)
        return dict.fromkeys(pairs, NON_POSITIVE)

    def conditions(self, joint: Couplings) -> list[Condition]:
        return joint.positive(*self.names) + joint.repulsive(*self.names)
