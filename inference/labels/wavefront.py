"""The edges of a label problem in blocks, for passes through the sites in order.

Each site has a level, which differs from those of its neighbours. A block holds edges
whose earlier ends share a level, so its messages do not depend on one another. Taken in
order the blocks make a forward pass, and in reverse order a backward one.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.sparse import csgraph

from mixedstate.arrays import AnyArray, Host
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.factors import Factors
from mixedstate.model import AutoModel

# The messages of a block hold at most about this many numbers, and so stay in the
# cache.
_BLOCK_ENTRIES = 2**14
# The time that a block takes, however small, is worth that of this many numbers.
_BLOCK_OVERHEAD = 2**9


class EdgeBlocks(NamedTuple):
    """The edges with axes (block, place). Padding joins a spare site to itself.

    Attributes:
        earlier: The end of each edge that has the lower level.
        later: Its other end.
        which: Its table, among those whose first axis is the earlier end's label.
        scale: The factor on that table.
    """

    earlier: Int[AnyArray, "*blocks places"]
    later: Int[AnyArray, "*blocks places"]
    which: Int[AnyArray, "*blocks places"]
    scale: Float[AnyArray, "*blocks places"]


def levels_of(
    model: AutoModel, factors: Factors, coordinates: Int[Host, "sites axes"]
) -> Int[Host, " sites"]:
    """Levels that rise across the graph, so that a pass carries news all the way."""
    graph = model.graph
    if isinstance(graph, Lattice):
        levels: Host = coordinates @ _slopes(graph)
        heads, tails = levels[factors.pairs.T]
        if (heads != tails).all():  # The seam of a torus may break this.
            return levels
    shape = tuple(coordinates.max(0) + 1) if model.shape is None else model.shape
    colours = graph.colouring(tuple(map(int, shape)))[tuple(coordinates.T)]
    return np.asarray(_depths(factors) * (colours.max() + 1) + colours)


def _slopes(lattice: Lattice) -> Int[Host, " axes"]:
    """The smallest rise in level along each axis that keeps the raster order."""
    slopes = np.ones(lattice.ndim, int)
    for axis in reversed(range(lattice.ndim)):
        for offset in lattice.offsets:
            step = offset[axis]
            if step and not any(offset[:axis]):
                # The edge must still rise, whatever it does along the later axes.
                rest = np.sign(step) * np.dot(offset[axis + 1 :], slopes[axis + 1 :])
                slopes[axis] = max(slopes[axis], -rest // abs(step) + 1)
    return slopes


def _depths(factors: Factors) -> Int[Host, " sites"]:
    """The number of edges from each site to the first one of its component."""
    n_sites = len(factors.unary)
    ones = np.ones(len(factors.pairs))
    adjacency = sparse.csr_array((ones, tuple(factors.pairs.T)), (n_sites, n_sites))
    _, components = csgraph.connected_components(adjacency, directed=False)
    _, roots = np.unique(components, return_index=True)
    depths = csgraph.dijkstra(adjacency, directed=False, indices=roots, min_only=True)
    return np.asarray(depths, int)


def edge_blocks(
    factors: Factors, levels: Int[Host, " sites"]
) -> tuple[EdgeBlocks, Float[Host, "tables labels labels"]]:
    """The blocks, and the tables that they refer to."""
    n_sites, n_labels = factors.unary.shape
    entries, which, scale = factors.tables
    heads, tails = factors.pairs.T
    is_reversed = levels[heads] > levels[tails]
    earlier, later = np.where(
        is_reversed[:, None], factors.pairs[:, ::-1], factors.pairs
    ).T
    transposes = entries.swapaxes(1, 2)
    if is_reversed.any() and not np.array_equal(entries, transposes):
        which = which + len(entries) * is_reversed
        entries = np.concatenate([entries, transposes])

    level = levels[earlier] - levels.min()
    counts = np.bincount(level, minlength=1)
    size = _block_size(counts, n_labels)
    n_blocks = -(-counts // size)
    # NumPy sorts small integer types by radix, in linear time.
    order = np.argsort(level.astype(np.min_scalar_type(len(counts))), kind="stable")
    padding = n_blocks * size - counts
    padding_before = np.cumsum(padding) - padding
    places = np.arange(len(order)) + np.repeat(padding_before, counts)

    def blocked(values: Host, fill: int, dtype: type) -> Host:
        padded: Host = np.full(max(n_blocks.sum(), 1) * size, fill, dtype)
        padded[places] = values[order]
        return padded.reshape(-1, size)

    blocks = EdgeBlocks(
        earlier=blocked(earlier, n_sites, np.int32),
        later=blocked(later, n_sites, np.int32),
        which=blocked(which, 0, np.int32),
        scale=blocked(scale, 0, np.float32),
    )
    return blocks, entries


def _block_size(counts: Int[Host, " levels"], n_labels: int) -> int:
    """The power of two that best trades padding against the number of blocks."""

    def cost(size: int) -> int:
        n_blocks = int(np.sum(-(-counts // size)))
        return n_blocks * (size * n_labels + _BLOCK_OVERHEAD)

    n_sizes = int(math.log2(_BLOCK_ENTRIES // n_labels)) + 1
    return min((1 << power for power in range(n_sizes)), key=cost)
