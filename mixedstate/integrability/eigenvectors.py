"""The vectors on which a symmetric matrix comes closest to not being definite."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Integer

from mixedstate.arrays import Host

DENSE_SITES = 1500
"""The most sites whose precision matrix is decomposed as a dense one."""

# A band is factorised if that takes no more than so many operations, and entries.
_BAND_OPERATIONS = 2e9
_BAND_ENTRIES = 2**25
# Shifts toward definiteness start at the first of these, and grow by the second.
_LEAST_SHIFT = 1e-6
_SHIFT_GROWTH = 4


class Entries(NamedTuple):
    """A symmetric matrix, in which repeated entries add up."""

    rows: Integer[Host, " entries"]
    columns: Integer[Host, " entries"]
    values: Float[Host, " entries"]
    size: int


def least_eigenvectors(
    matrix: Entries, count: int, dense: bool
) -> Float[Host, "size count"]:
    """Unit vectors of which one has xᵀAx ≤ 0, unless the matrix is positive definite.

    They are its least eigenvectors, where the diagonal or a Cholesky factor does not
    already settle the question.
    """
    rows, columns, values, size = matrix
    on_diagonal = rows == columns
    diagonal = np.bincount(rows[on_diagonal], values[on_diagonal], size)
    is_dominant = (2 * diagonal > np.bincount(rows, np.abs(values), size)).all()

    vectors = None
    if not is_dominant and (diagonal > 0).all() and np.isfinite(values).all():
        # A unit diagonal makes the answer independent of each site's unit.
        scale = diagonal**-0.5
        scaled = matrix._replace(values=scale[rows] * values * scale[columns])
        vectors = _of_dense(scaled, count) if dense else _of_sparse(scaled)
    if vectors is None:
        least = np.zeros((size, count))
        least[np.argsort(diagonal)[:count], np.arange(count)] = 1
        return least
    vectors = scale[:, None] * vectors
    return np.asarray(vectors / np.linalg.norm(vectors, axis=0))


def _of_dense(matrix: Entries, count: int) -> Float[Host, "size count"] | None:
    from scipy import linalg

    rows, columns, values, size = matrix
    dense = np.bincount(rows * size + columns, values, size**2).reshape(size, size)
    _, failure = linalg.lapack.dpotrf(dense)
    if not failure:
        return None
    return np.asarray(linalg.eigh(dense, subset_by_index=(0, count - 1))[1])


def _of_sparse(matrix: Entries) -> Float[Host, "size 1"] | None:
    from scipy import sparse
    from scipy.sparse.csgraph import reverse_cuthill_mckee
    from scipy.sparse.linalg import eigsh

    rows, columns, values, size = matrix
    whole = sparse.csr_array((values, (rows, columns)), (size, size))
    start = np.random.default_rng(0).uniform(size=size)
    places = np.argsort(reverse_cuthill_mckee(whole, symmetric_mode=True))
    below = places[rows] - places[columns]
    width = int(below.max()) + 1
    if size * width**2 > _BAND_OPERATIONS or size * width > _BAND_ENTRIES:
        return np.asarray(eigsh(whole, k=1, which="SA", tol=1e-5, v0=start)[1])

    # A long, thin graph, such as gauges through time, has eigenvalues too crowded for
    # the plain Lanczos method. Its matrix has a narrow band, which factorises quickly.
    lower = below >= 0
    cells = places[columns[lower]] * width + below[lower]
    band = np.bincount(cells, values[lower], size * width).reshape(size, width).T
    vector = _of_band(band, start)
    return None if vector is None else vector[places]


def _of_band(
    band: Float[Host, "width size"], start: Host
) -> Float[Host, "size 1"] | None:
    """The top eigenvector of the inverse, after a shift that makes it definite."""
    from scipy.linalg import lapack
    from scipy.sparse.linalg import LinearOperator, eigsh

    shift = 0.0
    while True:
        shifted = band.copy(order="F")
        shifted[0] += shift
        factor, failure = lapack.dpbtrf(shifted, lower=True, overwrite_ab=True)
        if not failure:
            break
        shift = max(_SHIFT_GROWTH * shift, _LEAST_SHIFT)
    if not shift:
        return None

    def solve(vector: Host) -> Host:
        return np.asarray(lapack.dpbtrs(factor, vector, lower=True)[0])

    inverse = LinearOperator((len(start), len(start)), solve, dtype=float)
    return np.asarray(eigsh(inverse, k=1, tol=1e-2, v0=start)[1])
