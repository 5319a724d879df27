"""One site's mixed Gaussian law, in its everyday parameters."""

import math
from typing import NamedTuple

import numpy as np

from mixedstate.arrays import Components, Numeric, namespace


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
        logit = a + c * c / (4 * b) + 0.5 * xp.log(math.pi / b)
        return cls(xp.exp(-xp.logaddexp(0, logit)), c / (2 * b), xp.sqrt(0.5 / b))

    @classmethod
    def of(
        cls, values: Numeric, axis: int | tuple[int, ...] | None = None
    ) -> "MixedGaussianLaw":
        """The law of some data, smoothed so that all zeros, or none, still give finite divergences."""
        x = np.asarray(values, float)
        moving, total = (x != 0).sum(axis), x.sum(axis)
        pooled = (x * x).sum() / max((x != 0).sum(), 1) or 1.0
        mean = total / np.maximum(moving, 1)
        variance = ((x * x).sum(axis) - mean * total + pooled / 2) / (moving + 0.5)
        return cls(
            1 - (moving + 0.5) / (x.size / np.size(moving) + 1), mean, np.sqrt(variance)
        )

    def natural(self) -> Components:
        """θ for the statistics (s, −x², x)."""
        xp, precision = namespace(self), 1 / self.sd**2
        odds = xp.log((1 - self.rho) / self.rho)
        a = (
            odds
            - self.mean**2 * precision / 2
            - xp.log(self.sd * math.sqrt(2 * math.pi))
        )
        return a, precision / 2, self.mean * precision

    def kl(self, other: "MixedGaussianLaw") -> Numeric:
        """The Kullback–Leibler divergence of `other` from this law."""
        xp = namespace(self, other)
        spread = (self.sd**2 + (self.mean - other.mean) ** 2) / (2 * other.sd**2)
        gaussian = xp.log(other.sd / self.sd) + spread - 0.5
        moving = xp.log((1 - self.rho) / (1 - other.rho)) + gaussian
        return self.rho * xp.log(self.rho / other.rho) + (1 - self.rho) * moving

    def divergence(self, other: "MixedGaussianLaw") -> Numeric:
        """The mean of the two Kullback–Leibler divergences."""
        return (self.kl(other) + other.kl(self)) / 2
