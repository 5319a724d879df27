"""What an oracle knows about a small model."""

import abc

import numpy as np
from jaxtyping import Float

from mixedstate.arrays import Host


class Solved(abc.ABC):
    """The exact law of a `Restriction`."""

    @property
    @abc.abstractmethod
    def log_partition(self) -> float:
        """log Z."""

    @property
    @abc.abstractmethod
    def means(self) -> Float[Host, "sites statistics"]:
        """E[Sᵢ] at each site."""

    @property
    @abc.abstractmethod
    def products(self) -> Float[Host, "edges statistics statistics"]:
        """E[Sᵢ Sⱼᵀ] on each edge."""

    @property
    @abc.abstractmethod
    def probabilities(self) -> Float[Host, "sites states"]:
        """The probability of each state of each site."""

    @abc.abstractmethod
    def draw(self, rng: np.random.Generator, count: int) -> Host:
        """So many independent configurations, with axes (draw, site, *event)."""

    @property
    def best(self) -> Float[Host, " sites"] | None:
        """The most probable configuration, for a finite family."""
        return None


def normalised(log_weights: Float[Host, "*axes"]) -> tuple[float, Float[Host, "*axes"]]:
    """The log of the total weight, and each weight's share of it."""
    top = log_weights.max()
    weights = np.exp(log_weights - top)
    total = weights.sum()
    return float(top + np.log(total)), np.asarray(weights / total)
