"""Arbitrary sparse graphs."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from mixedstate import limits
from mixedstate.arrays import Host, Numeric, Shape, namespace
from mixedstate.errors import DataError, ModelError
from mixedstate.graphs.base import AbstractGraph, Edges, Offset
from mixedstate.graphs.schedule import Schedule


class Graph(AbstractGraph):
    """Sites 0 to n − 1 joined by any edges. Isolated sites are allowed.

    Args:
        adjacency: A symmetric SciPy sparse or NumPy matrix, a NetworkX graph, or libpysal weights.
            Non-zero entries are edges; to use their values, pass `edge_values(matrix)` as a term's
            weight. Sites follow the object's own order of nodes.

    Example:
        >>> import mixedstate as ms
        >>> ms.Graph([[0, 1, 0], [1, 0, 1], [0, 1, 0]]).pairs.tolist()
        [[0, 1], [1, 2]]
    """

    heads: Numeric
    tails: Numeric
    schedule: Schedule
    n_sites: int = eqx.field(static=True)

    def __init__(self, adjacency: Any) -> None:
        if isinstance(adjacency, _EdgeList):
            self.heads, self.tails, self.n_sites = (
                adjacency.heads,
                adjacency.tails,
                adjacency.n_sites,
            )
            self.schedule = Schedule.of(self.heads, self.tails, self.n_sites)
            return
        matrix = _as_matrix(adjacency)
        self.n_sites = matrix.shape[0]
        rows = np.repeat(
            np.arange(self.n_sites, dtype=np.int32), np.diff(matrix.indptr)
        )
        columns = matrix.indices.astype(np.int32, copy=False)
        _refuse_loops(rows, columns)
        upper = np.flatnonzero(rows < columns)
        self.heads, self.tails = rows[upper], columns[upper]
        self.schedule = Schedule.of(self.heads, self.tails, self.n_sites)
        # The schedule holds the upper triangle mirrored, which equals a matrix that is symmetric.
        same = np.array_equal(self.schedule.starts, matrix.indptr) and np.array_equal(
            self.schedule.others, columns
        )
        if not same or (matrix.nnz and matrix.data.min() != matrix.data.max()):
            _refuse_asymmetry(matrix)

    @classmethod
    def from_edges(cls, pairs: Numeric, n_sites: int | None = None) -> "Graph":
        """From rows (i, j), whose order and direction are kept. Of repeats either way, the first is kept."""
        pairs = np.asarray(pairs) if np.size(pairs) else np.zeros((0, 2), int)
        if pairs.ndim != 2 or pairs.shape[1] != 2 or (pairs != np.floor(pairs)).any():
            raise ModelError(
                f"an edge list is whole numbers in shape (edges, 2), not {pairs.dtype} {pairs.shape}"
            )
        n = int(pairs.max(initial=-1)) + 1 if n_sites is None else n_sites
        _check_size(n, len(pairs))
        if (outside := ((pairs < 0) | (pairs >= n)).any(1)).any():
            row = int(np.argmax(outside))
            raise ModelError(
                f"edge {row} joins sites {pairs[row].tolist()}, but the sites are 0 to {n - 1}"
            )
        heads, tails = pairs.T.astype(np.int32, order="C")
        _refuse_loops(heads, tails)
        codes = np.minimum(heads, tails).astype(np.int64) * n + np.maximum(heads, tails)
        if (np.diff(np.sort(codes)) == 0).any():
            first = np.sort(np.unique(codes, return_index=True)[1])
            heads, tails = heads[first], tails[first]
        return cls(_EdgeList(heads, tails, n))

    @classmethod
    def from_coordinates(cls, coordinates: Numeric, neighbours: int = 8) -> "Graph":
        """Join each point, a row of `coordinates`, to its nearest others in Euclidean distance."""
        from scipy.spatial import KDTree

        points = np.asarray(coordinates, float)
        if points.ndim != 2 or neighbours < 1:
            raise ModelError(
                f"need coordinates of shape (sites, axes), not {points.shape}, and neighbours ≥ 1"
            )
        if not (finite := np.isfinite(points).all(1)).all():
            raise ModelError(
                f"the coordinates of site {np.argmin(finite)} are not finite"
            )
        n, k = len(points), min(neighbours, len(points) - 1)
        _check_size(n, n * k)
        nearest = KDTree(points).query(points, np.arange(1, k + 2), workers=-1)[1]
        own = np.broadcast_to(np.arange(n)[:, None], nearest.shape)
        keep = nearest != own
        keep[keep.all(1), -1] = (
            False  # among coincident points, a site need not be its own nearest
        )
        return cls.from_edges(np.sort(np.column_stack([own[keep], nearest[keep]])), n)

    @classmethod
    def complete(cls, n_sites: int) -> "Graph":
        """Every pair of sites joined: the candidates when edges are to be learned."""
        _check_size(n_sites, n_sites * (n_sites - 1) // 2)
        return cls.from_edges(np.column_stack(np.triu_indices(n_sites, 1)), n_sites)

    @property
    def pairs(self) -> Host:
        """The (head, tail) of each edge, in the order that per-edge arrays follow."""
        return np.column_stack([self.heads, self.tails])

    def edge_values(self, matrix: Any) -> Host:
        """The entries of a dense or sparse matrix on this graph's edges."""
        return np.asarray(
            _as_matrix(matrix)[np.asarray(self.heads), np.asarray(self.tails)], float
        )

    ndim = 1
    classes = ("",)
    mask = None

    @property
    def shape(self) -> Shape:
        return (self.n_sites,)

    def select(self, offsets: Sequence[Offset] | None) -> tuple[int, ...]:
        if offsets is not None:
            raise ModelError(
                "a Graph has no offsets; pick out edges with a term's weight"
            )
        return (0,)

    def ends(self, k: int, values: Numeric) -> tuple[Numeric, Numeric]:
        values = namespace(values, self.heads).asarray(values)
        return values[..., self.heads], values[..., self.tails]

    def collect(self, k: int, to_heads: Numeric, to_tails: Numeric) -> Numeric:
        total = jnp.zeros((*to_heads.shape[:-1], self.n_sites), to_heads.dtype)
        return total.at[..., self.heads].add(to_heads).at[..., self.tails].add(to_tails)

    def edges(self, k: int, shape: Shape) -> Edges:
        return Edges(
            np.asarray(self.heads), np.asarray(self.tails), np.arange(len(self.heads))
        )

    def edge_shape(self, n_classes: int, shape: Shape) -> Shape:
        return (len(self.heads),)

    def split(self, per_edge: Numeric) -> Sequence[Numeric]:
        return [per_edge]

    def join(self, parts: Sequence[Numeric]) -> Numeric:
        return parts[0]

    def colours(self, shape: Shape) -> tuple[Numeric, int]:
        return self.schedule.colours, self.schedule.n_colours

    def check_shape(self, shape: Shape) -> None:
        if shape != self.shape:
            raise DataError(
                f"the graph has {self.n_sites} sites, so a field cannot have shape {shape}"
            )

    def __repr__(self) -> str:
        return f"Graph({self.n_sites:,} sites, {len(self.heads):,} edges)"


class _EdgeList(eqx.Module):
    """Edges that are already checked."""

    heads: Host
    tails: Host
    n_sites: int


def _check_size(sites: int, edges: int) -> None:
    if sites < 1:
        raise ModelError("a graph needs at least one site")
    limits.require(sites, limits.SITES, "sites")
    limits.require(edges, limits.GRAPH_EDGES, "edges")


def _as_matrix(adjacency: Any) -> Any:
    """A square CSR array with sorted, non-zero entries."""
    from scipy import sparse

    library = type(adjacency).__module__.partition(".")[0]
    if library == "networkx":
        import networkx

        adjacency = networkx.to_scipy_sparse_array(adjacency)
    elif (
        library == "libpysal"
    ):  # its weights are often row-standardised, so only their pattern is symmetric
        adjacency = adjacency.sparse != 0
    if not sparse.issparse(adjacency):
        adjacency = np.asarray(adjacency, float)
    if len(adjacency.shape) != 2 or adjacency.shape[0] != adjacency.shape[1]:
        raise ModelError(
            f"an adjacency matrix is square, not {adjacency.shape}; for a list of pairs use Graph.from_edges"
        )
    _check_size(
        adjacency.shape[0], adjacency.size // 2 if sparse.issparse(adjacency) else 0
    )
    matrix = sparse.csr_array(adjacency)
    if not np.isfinite(matrix.data).all():
        site = (
            np.searchsorted(matrix.indptr, np.argmin(np.isfinite(matrix.data)), "right")
            - 1
        )
        raise ModelError(
            f"the adjacency has an entry that is not finite in the row of site {site}"
        )
    if not (matrix.has_canonical_format and matrix.data.all()):
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    return matrix


def _refuse_loops(heads: Host, tails: Host) -> None:
    if (loops := heads == tails).any():
        raise ModelError(
            f"site {heads[np.argmax(loops)]} is its own neighbour; self-loops are not allowed"
        )


def _refuse_asymmetry(matrix: Any) -> None:
    matrix = matrix.astype(float)
    rows, columns = (abs(matrix - matrix.T) > 1e-9 * abs(matrix)).nonzero()
    if len(rows):
        i, j = min(
            zip(np.minimum(rows, columns).tolist(), np.maximum(rows, columns).tolist())
        )
        raise ModelError(
            f"the adjacency is not symmetric: site {i} has {matrix[i, j]:g} for site {j}, "
            f"which has {matrix[j, i]:g} for it"
        )
