"""Adjacency matrices and their names, from arrays, NetworkX, libpysal and pandas."""

from typing import Any

import numpy as np

from mixedstate import limits
from mixedstate.errors import ModelError
from mixedstate.graphs.base import SparseArray
from mixedstate.names import Alignment, Names, axis_names, site_order


def comes_from(adjacency: object, library: str) -> bool:
    """Whether its class is from that library, or derives from one that is."""
    modules = [kind.__module__ for kind in type(adjacency).__mro__]
    return any(module.partition(".")[0] == library for module in modules)


def ids_of(adjacency: Any) -> Names | None:
    """The names of the rows of `as_matrix`."""
    ids = None
    if comes_from(adjacency, "networkx"):
        ids = Names(adjacency.nodes)
    elif comes_from(adjacency, "libpysal"):
        # Its W and its newer Graph differ in this attribute.
        is_w = hasattr(adjacency, "id_order")
        ids = Names.of(adjacency.id_order if is_w else adjacency.unique_ids)
    elif names := axis_names(adjacency):
        ids = names[0]
    if ids is not None:
        ids.require_distinct("the adjacency")
    return ids


def as_matrix(adjacency: Any) -> SparseArray:
    """A square CSR array with sorted, non-zero entries."""
    from scipy import sparse

    if comes_from(adjacency, "networkx"):
        import networkx

        adjacency = networkx.to_scipy_sparse_array(adjacency)
    elif comes_from(adjacency, "libpysal"):
        adjacency = adjacency.sparse
    elif len(names := axis_names(adjacency)) == 2 and len(set(adjacency.shape)) == 1:
        rows, columns = names
        order = site_order(columns, rows, "the adjacency's columns")
        adjacency = Alignment(order=order).apply(np.asarray(adjacency))

    if sparse.issparse(adjacency):
        n_stored_edges = adjacency.size // 2
    else:
        adjacency = np.asarray(adjacency, float)
        n_stored_edges = 0
    shape = adjacency.shape
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ModelError(
            f"an adjacency matrix is square, not {shape}; "
            "for a list of pairs use Graph.from_edges"
        )
    check_size(shape[0], n_stored_edges)

    matrix = sparse.csr_array(adjacency)
    finite = np.isfinite(matrix.data)
    if not finite.all():
        site = np.searchsorted(matrix.indptr, np.argmin(finite), "right") - 1
        raise ModelError(
            f"the adjacency has an entry that is not finite in the row of site {site}"
        )
    if not matrix.has_canonical_format or not matrix.data.all():
        # The copy leaves the caller's matrix as it is.
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    return matrix


def check_size(n_sites: int, n_edges: int) -> None:
    """Refuse a graph that is empty, or past the limits."""
    if n_sites < 1:
        raise ModelError("a graph needs at least one site")
    limits.require(n_sites, limits.SITES, "sites")
    limits.require(n_edges, limits.GRAPH_EDGES, "edges")
