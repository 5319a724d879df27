"""What an oracle knows about a small model."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mixedstate.arrays import Host


class Solved(NamedTuple):
    """The exact law of a `Restriction`.

    Attributes:
        log_partition: log Z.
        means: E[Sᵢ], with axes (site, statistic).
        products: E[Sᵢ Sⱼᵀ] on each edge.
        probabilities: Of each site's states.
        draw: Gives that many independent configurations, with axes (draw, site, *event).
        best: The most probable configuration, for a finite family.
    """

    log_partition: float
    means: Host
    products: Host
    probabilities: Host
    draw: Callable[[np.random.Generator, int], Host]
    best: Host | None = None


def normalised(log_weights: Host) -> tuple[float, Host]:
    """The log of the total, and the shares."""
    top = log_weights.max()
    weights = np.exp(log_weights - top)
    total = weights.sum()
    return float(top + np.log(total)), weights / total
