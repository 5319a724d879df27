"""Partitioning around medoids. This is the one module that calls kmedoids, which is under the GPL."""

import kmedoids
import numpy as np

from mixedstate.arrays import Host


def cluster(distances: Host, count: int, seed: int) -> tuple[Host, Host]:
    """The cluster of each item, and the item at the centre of each cluster."""
    result = kmedoids.fasterpam(
        distances, count, init="build", random_state=seed, n_cpu=1
    )
    return np.asarray(result.labels, int), np.asarray(result.medoids, int)
