"""What an oracle knows about a small model."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mixedstate.arrays import Host


class Solved(NamedTuple):
    """The exact law of a `Restriction`.

    Attributes:
        log_partition: log Z.
        means: E[Sᵢ] at each site.
        products: E[Sᵢ Sⱼᵀ] on each edge.
        probabilities: The probability of each state of each site.
        draw: Gives so many independent configurations, with axes (draw, site, *event).
        best: The most probable configuration, for a finite family.
    """

    log_partition: float
    means: Float[Host, "sites statistics"]
    products: Float[Host, "edges statistics statistics"]
    probabilities: Float[Host, "sites states"]
    draw: Callable[[np.random.Generator, int], Host]
    best: Float[Host, " sites"] | None = None


def normalised(log_weights: Float[Host, "*axes"]) -> tuple[float, Float[Host, "*axes"]]:
    """The log of the total weight, and each weight's share of it."""
    top = log_weights.max()
    weights = np.exp(log_weights - top)
    total = weights.sum()
    return float(top + np.log(total)), np.asarray(weights / total)
