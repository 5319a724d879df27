"""Arbitrary sparse graphs."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Integer

from mixedstate.arrays import (
    AnyArray,
    Data,
    Host,
    SameArray,
    Shape,
    namespace,
    unchecked_copy,
)
from mixedstate.errors import DataError, ModelError
from mixedstate.graphs.adjacency import as_matrix, check_size, comes_from, ids_of
from mixedstate.graphs.base import AbstractGraph, Edges, Offset, SparseArray
from mixedstate.graphs.schedule import Schedule
from mixedstate.names import Names, axis_names, listed, site_order

_ASYMMETRY = 1e-9
"""The relative difference between mirrored entries that is put down to rounding."""


class Graph(AbstractGraph):
    """Sites 0 to n − 1 joined by any edges. Isolated sites are allowed.

    Args:
        adjacency: A symmetric SciPy sparse matrix, NumPy array or data frame, a
            NetworkX graph, or libpysal weights. Non-zero entries are edges; to use
            their values, pass `edge_values(matrix)` as a term's weight. Sites follow
            the object's own order of nodes, and keep its names as their `ids`.
        symmetrise: Join two sites if either has the other as a neighbour, as directed
            nearest neighbours need. The edges' values are then ignored.

    Attributes:
        ids: The name of each site, or None. pandas and xarray inputs are matched to
            these, and plain arrays follow their order.

    Example:
        >>> import mixedstate as ms
        >>> ms.Graph([[0, 1, 0], [1, 0, 1], [0, 1, 0]]).pairs.tolist()
        [[0, 1], [1, 2]]
    """

    heads: Integer[AnyArray, " edges"]
    tails: Integer[AnyArray, " edges"]
    schedule: Schedule
    n_sites: int = eqx.field(static=True)
    ids: Names | None = eqx.field(static=True)

    ndim = 1
    classes = ("",)
    mask = None

    def __init__(self, adjacency: Any, *, symmetrise: bool = False) -> None:
        matrix = None
        self.ids = None
        if isinstance(adjacency, _EdgeList):
            edges = adjacency
        else:
            self.ids = ids_of(adjacency)
            matrix = as_matrix(adjacency)
            if symmetrise:
                matrix = as_matrix(abs(matrix) + abs(matrix.T) != 0)
            elif comes_from(adjacency, "libpysal"):
                # Row-standardised weights are symmetric only in their pattern.
                matrix = matrix != 0
            edges = _upper_triangle(matrix)
        self.heads = edges.heads
        self.tails = edges.tails
        self.n_sites = edges.n_sites
        self.schedule = Schedule.of(edges.heads, edges.tails, edges.n_sites)
        if matrix is not None:
            _check_symmetry(matrix, self)

    def named(self, ids: Iterable[Any] | None) -> "Graph":
        """The same graph with a name for each site, in order."""
        names = None if ids is None else Names.of(ids)
        if names is not None:
            names.require_distinct("the graph")
            if len(names) != self.n_sites:
                raise ModelError(
                    f"the graph has {self.n_sites} sites, so it cannot take "
                    f"{len(names)} names"
                )
        return unchecked_copy(self, ids=names)

    @classmethod
    def from_edges(
        cls,
        pairs: Data,
        n_sites: int | None = None,
        *,
        ids: Iterable[Any] | None = None,
    ) -> "Graph":
        """A graph from rows (i, j), whose order and direction are kept.

        Of an edge that is repeated in either direction, the first is kept.

        Args:
            pairs: The numbers of the sites, or their names.
            n_sites: How many there are, if the last ones have no edges.
            ids: The names of all the sites, which `pairs` then holds. Without it,
                names that are text take the order in which they first appear.
        """
        rows = np.asarray(pairs)
        if rows.size == 0:
            rows = np.zeros((0, 2), int)
        if ids is None and isinstance(next(rows.flat, None), str):
            ids = dict.fromkeys(rows.ravel().tolist())
        if ids is not None:
            names = Names.of(ids)
            return cls.from_edges(_numbered(rows, names), len(names)).named(names)
        if rows.ndim != 2 or rows.shape[1] != 2 or (rows != np.floor(rows)).any():
            raise ModelError(
                "an edge list is whole numbers in shape (edges, 2), "
                f"not {rows.dtype} {rows.shape}"
            )
        if n_sites is None:
            n_sites = int(rows.max(initial=-1)) + 1
        check_size(n_sites, len(rows))
        outside = ((rows < 0) | (rows >= n_sites)).any(1)
        if outside.any():
            edge = int(np.argmax(outside))
            raise ModelError(
                f"edge {edge} joins sites {rows[edge].tolist()}, "
                f"but the sites are 0 to {n_sites - 1}"
            )
        heads, tails = rows.T.astype(np.int32, order="C")
        _check_no_loops(heads, tails)
        return cls(_without_repeats(_EdgeList(heads, tails, n_sites)))

    @classmethod
    def from_coordinates(cls, coordinates: Data, neighbours: int = 8) -> "Graph":
        """Join each point, a row of `coordinates`, to its nearest other points.

        The distance is Euclidean. The index of a data frame names the sites.
        """
        from scipy.spatial import KDTree

        points = np.asarray(coordinates, float)
        if points.ndim != 2 or neighbours < 1:
            raise ModelError(
                f"need coordinates of shape (sites, axes), not {points.shape}, "
                "and neighbours ≥ 1"
            )
        finite = np.isfinite(points).all(1)
        if not finite.all():
            raise ModelError(
                f"the coordinates of site {np.argmin(finite)} are not finite"
            )
        n_sites = len(points)
        n_nearest = min(neighbours, n_sites - 1)
        check_size(n_sites, n_sites * n_nearest)

        # Ask for one more, because a point also finds itself.
        ranks = np.arange(1, n_nearest + 2)
        _, nearest = KDTree(points).query(points, ranks, workers=-1)
        own = np.broadcast_to(np.arange(n_sites)[:, None], nearest.shape)
        keep = nearest != own
        # Among many coincident points it may not, and then its last one is spare.
        keep[keep.all(1), -1] = False
        pairs = np.sort(np.column_stack([own[keep], nearest[keep]]))
        ids, *_ = axis_names(coordinates) or (None,)
        return cls.from_edges(pairs, n_sites).named(ids)

    @classmethod
    def complete(cls, n_sites: int | np.integer | Iterable[Any]) -> "Graph":
        """Every pair of sites joined: the candidates when edges are to be learned.

        It takes the number of sites, or their names.
        """
        if isinstance(n_sites, Iterable):
            ids = Names.of(n_sites)
            return cls.complete(len(ids)).named(ids)
        n_sites = int(n_sites)
        check_size(n_sites, n_sites * (n_sites - 1) // 2)
        heads, tails = (ends.astype(np.int32) for ends in np.triu_indices(n_sites, 1))
        return cls(_EdgeList(heads, tails, n_sites))

    @property
    def pairs(self) -> Integer[Host, "edges 2"]:
        """The (head, tail) of each edge, in the order that per-edge arrays follow."""
        return np.column_stack([self.heads, self.tails])

    @property
    def named_pairs(self) -> list[tuple[Hashable, Hashable]]:
        """The same with the sites' names, if they have any."""
        ids = self.ids or range(self.n_sites)
        return [(ids[head], ids[tail]) for head, tail in self.pairs.tolist()]

    def site_name(self, site: int) -> str:
        return str(site) if self.ids is None else repr(self.ids[site])

    def edge_values(self, matrix: Any) -> Float[Host, " edges"]:
        """The entries of a dense or sparse matrix on this graph's edges.

        Of libpysal weights, which often differ between an edge's two directions, it is
        the mean of both. Sites are matched by name where both sides have names.
        """
        weights = as_matrix(matrix)
        if weights.shape[0] != self.n_sites:
            raise ModelError(
                f"the graph has {self.n_sites} sites, and the matrix {weights.shape[0]}"
            )
        if comes_from(matrix, "libpysal"):
            weights = (weights + weights.T) / 2
        ends = self.pairs
        if self.ids is not None:
            order = site_order(ids_of(matrix), self.ids, "the matrix")
            ends = ends if order is None else order[ends]
        entries = weights[ends[:, 0], ends[:, 1]]
        return np.asarray(entries, float)

    @property
    def shape(self) -> Shape:
        return (self.n_sites,)

    def check_shape(self, shape: Shape) -> None:
        if shape != self.shape:
            raise DataError(
                f"the graph has {self.n_sites} sites, "
                f"so a field cannot have shape {shape}"
            )

    def select(self, offsets: Sequence[Offset] | None) -> tuple[int, ...]:
        if offsets is not None:
            raise ModelError(
                "a Graph has no offsets; pick out edges with a term's weight"
            )
        return (0,)

    def ends(self, k: int, values: SameArray) -> tuple[SameArray, SameArray]:
        # Traced edges cannot index a NumPy array.
        indexable = namespace(values, self.heads).asarray(values)
        return indexable[..., self.heads], indexable[..., self.tails]

    def collect(self, k: int, to_heads: AnyArray, to_tails: AnyArray) -> AnyArray:
        batch = to_heads.shape[:-1]
        total = jnp.zeros((*batch, self.n_sites), to_heads.dtype)
        if total.dtype == bool:  # whose sum is "or"
            total = total.at[..., self.heads].max(to_heads)
            return total.at[..., self.tails].max(to_tails)
        total = total.at[..., self.heads].add(to_heads)
        return total.at[..., self.tails].add(to_tails)

    def edges(self, k: int, shape: Shape) -> Edges:
        slots = np.arange(len(self.heads))
        return Edges(np.asarray(self.heads), np.asarray(self.tails), slots)

    def edge_shape(self, n_classes: int, shape: Shape) -> Shape:
        return (len(self.heads),)

    def split(self, per_edge: SameArray) -> Sequence[SameArray]:
        return [per_edge]

    def join(self, parts: Sequence[SameArray]) -> SameArray:
        return parts[0]

    def colours(self, shape: Shape) -> tuple[Integer[AnyArray, "*sites"], int]:
        return self.schedule.colours, self.schedule.n_colours

    def __repr__(self) -> str:
        return f"Graph({self.n_sites:,} sites, {len(self.heads):,} edges)"


class _EdgeList(NamedTuple):
    """Edges whose sites are known to be valid."""

    heads: Integer[Host, " edges"]
    tails: Integer[Host, " edges"]
    n_sites: int


def _without_repeats(edges: _EdgeList) -> _EdgeList:
    """The first of each set of edges that join the same two sites."""
    lower = np.minimum(edges.heads, edges.tails).astype(np.int64)
    codes = lower * edges.n_sites + np.maximum(edges.heads, edges.tails)
    # A plain sort finds that there are no repeats much faster than `unique` does.
    if np.diff(np.sort(codes)).all():
        return edges
    _, firsts = np.unique(codes, return_index=True)
    firsts.sort()
    return _EdgeList(edges.heads[firsts], edges.tails[firsts], edges.n_sites)


def _upper_triangle(matrix: SparseArray) -> _EdgeList:
    """The entries above the diagonal, as edges from their row to their column."""
    n_sites = matrix.shape[0]
    rows = np.repeat(np.arange(n_sites, dtype=np.int32), np.diff(matrix.indptr))
    columns = matrix.indices.astype(np.int32, copy=False)
    _check_no_loops(rows, columns)
    upper = np.flatnonzero(rows < columns)
    return _EdgeList(rows[upper], columns[upper], n_sites)


def _numbered(named: Host, ids: Names) -> Integer[Host, "..."]:
    """The numbers of the sites that an edge list names."""
    numbers = ids.positions_of(named.ravel().tolist())
    if (numbers < 0).any():
        unknown = dict.fromkeys(named.ravel()[numbers < 0].tolist())
        raise ModelError(f"the edges name {listed(unknown)}, which the ids lack")
    return numbers.reshape(named.shape)


def _check_no_loops(
    heads: Integer[Host, " edges"], tails: Integer[Host, " edges"]
) -> None:
    loops = heads == tails
    if loops.any():
        raise ModelError(
            f"site {heads[np.argmax(loops)]} is its own neighbour; "
            "self-loops are not allowed"
        )


def _check_symmetry(matrix: SparseArray, graph: Graph) -> None:
    """Raise unless the matrix is symmetric, given the graph of its upper half."""
    schedule = graph.schedule
    # The schedule holds the upper half mirrored. If that is the matrix's own pattern
    # and all entries are equal, there is no need for a costly transpose.
    same_rows = np.array_equal(schedule.starts, matrix.indptr)
    same_columns = np.array_equal(schedule.others, matrix.indices)
    constant = matrix.nnz == 0 or matrix.data.min() == matrix.data.max()
    if same_rows and same_columns and constant:
        return

    matrix = matrix.astype(float)
    differs = abs(matrix - matrix.T) > _ASYMMETRY * abs(matrix)
    rows, columns = differs.nonzero()
    if len(rows):
        lower = np.minimum(rows, columns).tolist()
        higher = np.maximum(rows, columns).tolist()
        i, j = min(zip(lower, higher))
        raise ModelError(
            f"the adjacency is not symmetric: site {graph.site_name(i)} has "
            f"{matrix[i, j]:g} for site {graph.site_name(j)}, which has "
            f"{matrix[j, i]:g} for it; symmetrise=True joins the sites in either case"
        )
