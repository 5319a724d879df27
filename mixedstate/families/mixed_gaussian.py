"""One site's mixed Gaussian law, in its everyday parameters."""

import math
from typing import NamedTuple

import numpy as np

from mixedstate.arrays import Components, Data, Numeric, namespace

_PSEUDO_COUNT = 0.5
"""Jeffreys's prior: a summary of data adds this many values to each state."""


class MixedGaussianLaw(NamedTuple):
    """Zero with probability `rho`, and otherwise Gaussian. The fields may be arrays."""

    rho: Numeric
    mean: Numeric
    sd: Numeric

    @classmethod
    def from_natural(cls, theta: Components) -> "MixedGaussianLaw":
        """The law that `MixedState(Gaussian())` has at θ."""
        a, b, c = theta
        xp = namespace(theta)
        log_odds = a + c * c / (4 * b) + 0.5 * xp.log(math.pi / b)
        rho = xp.exp(-xp.logaddexp(0, log_odds))
        return cls(rho, mean=c / (2 * b), sd=xp.sqrt(0.5 / b))

    @classmethod
    def of(
        cls, values: Data, axis: int | tuple[int, ...] | None = None
    ) -> "MixedGaussianLaw":
        """The law of some data, along the given axes.

        It is smoothed, so that data with only zeros, or with none, still has finite
        divergences.
        """
        x = np.asarray(values, float)
        n_nonzero = (x != 0).sum(axis)
        n_values = x.size / np.size(n_nonzero)
        smoothed_count = n_nonzero + _PSEUDO_COUNT
        rho = 1 - smoothed_count / (n_values + 2 * _PSEUDO_COUNT)

        total = x.sum(axis)
        mean = total / np.maximum(n_nonzero, 1)

        # The added value deviates by the root mean square of all non-zero data.
        pooled_square = (x * x).sum() / max((x != 0).sum(), 1)
        if pooled_square == 0:
            pooled_square = 1.0
        deviations = (x * x).sum(axis) - mean * total
        variance = (deviations + _PSEUDO_COUNT * pooled_square) / smoothed_count
        return cls(rho, mean, np.sqrt(variance))

    def natural(self) -> Components:
        """θ for the statistics (s, −x², x)."""
        xp = namespace(self)
        precision = 1 / self.sd**2
        log_odds = xp.log((1 - self.rho) / self.rho)
        log_scale = xp.log(self.sd * math.sqrt(2 * math.pi))
        a = log_odds - self.mean**2 * precision / 2 - log_scale
        return a, precision / 2, self.mean * precision

    def kl(self, other: "MixedGaussianLaw") -> Numeric:
        """The Kullback–Leibler divergence of `other` from this law."""
        xp = namespace(self, other)
        spread = (self.sd**2 + (self.mean - other.mean) ** 2) / (2 * other.sd**2)
        gaussian = xp.log(other.sd / self.sd) + spread - 0.5
        if_zero = xp.log(self.rho / other.rho)
        if_nonzero = xp.log((1 - self.rho) / (1 - other.rho)) + gaussian
        kl: Numeric = self.rho * if_zero + (1 - self.rho) * if_nonzero
        return kl

    def divergence(self, other: "MixedGaussianLaw") -> Numeric:
        """The mean of the two Kullback–Leibler divergences."""
        return (self.kl(other) + other.kl(self)) / 2
