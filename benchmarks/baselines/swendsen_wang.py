"""Swendsen–Wang for a Potts model on a torus, with SciPy's connected components."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph


def agreements(side, n_labels, coupling, sweeps):
    """The number of agreeing neighbours after each sweep."""
    rng = np.random.default_rng(0)
    n_sites = side * side
    sites = np.arange(n_sites, dtype=np.int32).reshape(side, side)
    # Each site's two edges are adjacent, so the bonds come in compressed sparse rows.
    tails = np.stack([np.roll(sites, -1, 0), np.roll(sites, -1, 1)], -1).ravel()
    starts = np.arange(0, 2 * n_sites + 1, 2, dtype=np.int32)
    heads = np.repeat(sites.ravel(), 2)
    ones = np.ones(len(heads))

    labels = rng.integers(n_labels, size=n_sites)
    counts = []
    for _ in range(sweeps):
        agree = labels[heads] == labels[tails]
        counts.append(agree.sum())
        bonded = agree & (rng.random(len(heads), np.float32) > np.exp(-coupling))
        # An edge without a bond becomes a loop, which joins nothing.
        bonds = sparse.csr_array((ones, np.where(bonded, tails, heads), starts))
        bonds.resize(n_sites, n_sites)
        n_clusters, clusters = csgraph.connected_components(bonds, directed=False)
        labels = rng.integers(n_labels, size=n_clusters)[clusters]
    return np.array(counts)
