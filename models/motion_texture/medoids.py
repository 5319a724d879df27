"""Partitioning around medoids.

This is the one module that calls kmedoids, which is under the GPL.
"""

import kmedoids
import numpy as np
from jaxtyping import Float, Int

from mixedstate.arrays import Host


def cluster(
    distances: Float[Host, "items items"], count: int, seed: int
) -> tuple[Int[Host, " items"], Int[Host, " _"]]:
    """The cluster of each item, and the item at the centre of each cluster."""
    result = kmedoids.fasterpam(
        distances, count, init="build", random_state=seed, n_cpu=1
    )
    return np.asarray(result.labels, int), np.asarray(result.medoids, int)
