"""Solving with a Hessian, which may be dense, sparse or diagonal."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixedstate.arrays import AnyArray, Flag, Host, Numeric, namespace

DENSE_PARAMETERS = 6000
"""The most parameters whose Hessian is held as a dense matrix."""
# Up to this size a matrix is factorised without SciPy, whose import takes longer than a
# small fit. JAX imports it too, as soon as a program calls LAPACK.
_SMALL = 96


@runtime_checkable
class Curvature(Protocol):
    """A positive semi-definite matrix, made definite by a little damping."""

    @property
    def matrix(self) -> Any:
        """The matrix: dense, a SciPy sparse one, or a vector for a diagonal one."""

    @property
    def diagonal(self) -> Float[AnyArray, " n"]:
        """Its diagonal, with the damping."""

    def times(self, vector: AnyArray) -> AnyArray:
        """The matrix times a vector."""

    def solve(self, right: AnyArray) -> AnyArray:
        """Its inverse times a vector or a matrix."""


def curvature_of(hessian: Any, rounding: float) -> Curvature:
    """Factorise a Hessian whose entries have the relative error `rounding`."""
    xp = namespace(hessian)
    if hessian.ndim == 1:
        return DiagonalCurvature(hessian)
    # A parameter that has no effect at all still gets a finite step, of zero.
    floor = float(np.finfo(hessian.dtype).tiny) ** 0.25
    diagonal = xp.maximum(hessian.diagonal(), floor)
    if isinstance(hessian, AnyArray):
        whitening, _ = inverse_root(hessian, diagonal, rounding)
        return DenseCurvature(hessian, diagonal, whitening)
    return SparseCurvature.of(hessian, diagonal, rounding)


class DiagonalCurvature(NamedTuple):
    """A diagonal matrix."""

    matrix: Float[AnyArray, " n"]

    @property
    def diagonal(self) -> Float[AnyArray, " n"]:
        return self.matrix

    def times(self, vector: AnyArray) -> AnyArray:
        return self.matrix * vector

    def solve(self, right: AnyArray) -> AnyArray:
        return scaled_rows(1 / self.matrix, right)


class DenseCurvature(NamedTuple):
    """A dense matrix, with a W such that WᵀW is its inverse."""

    matrix: Float[AnyArray, "n n"]
    diagonal: Float[AnyArray, " n"]
    whitening: Float[AnyArray, "n n"]

    def times(self, vector: AnyArray) -> AnyArray:
        return self.matrix @ vector

    def solve(self, right: AnyArray) -> AnyArray:
        return self.whitening.T @ (self.whitening @ right)


class SparseCurvature(NamedTuple):
    """A SciPy sparse matrix, with the LU factors of its form with a unit diagonal."""

    matrix: Any
    diagonal: Float[Host, " n"]
    factors: Any

    @classmethod
    def of(cls, matrix: Any, diagonal: Host, rounding: float) -> "SparseCurvature":
        from scipy import sparse
        from scipy.sparse.linalg import splu

        scale = sparse.diags_array(diagonal**-0.5)
        scaled = (scale @ matrix @ scale).tocsc()
        scaled.setdiag(1 + rounding)
        return cls(matrix, diagonal, splu(scaled, diag_pivot_thresh=0))

    def times(self, vector: AnyArray) -> AnyArray:
        return np.asarray(self.matrix @ vector)

    def solve(self, right: AnyArray) -> AnyArray:
        scale = self.diagonal**-0.5
        return scaled_rows(scale, self.factors.solve(scaled_rows(scale, right)))


def scaled_rows(scale: Float[AnyArray, " n"], array: AnyArray) -> AnyArray:
    """diag(scale) times a vector or a matrix."""
    if array.ndim == 1:
        return scale * array
    return scale[:, None] * array


def variance_inflation(curvature: Curvature) -> Numeric:
    """Roughly how many times collinearity multiplies the largest variance.

    This is one step of inverse iteration on the matrix with a unit diagonal.
    """
    scale = curvature.diagonal**0.5
    # A fixed vector with no pattern, so that no direction of the model escapes it.
    probe = np.cos(np.arange(len(scale)) ** 2.0)
    xp = namespace(scale)
    response = scale * curvature.solve(scale * xp.asarray(probe, scale.dtype))
    largest: Numeric = xp.abs(response).max()
    return largest


def inverse_root(
    matrix: Float[AnyArray, "n n"], diagonal: Float[AnyArray, " n"], damping: float
) -> tuple[Float[AnyArray, "n n"], Flag]:
    """The inverse W of a Cholesky factor, so that WᵀW is the matrix's inverse.

    Args:
        matrix: A symmetric matrix.
        diagonal: Its diagonal, made positive.
        damping: The share of the diagonal that is added first. More is added if the
            matrix is not positive definite even then.

    Returns:
        W, and whether that damping was enough.
    """
    xp = namespace(matrix)
    scale = diagonal**-0.5
    scaled = scale[:, None] * matrix * scale[None, :]
    scaled = xp.where(np.eye(len(matrix), dtype=bool), 1 + damping, scaled)
    inverse: AnyArray
    definite: Flag
    if isinstance(scaled, np.ndarray):
        inverse, definite = _by_lapack(scaled, damping)
    else:
        inverse, definite = _by_elimination(scaled, damping)
    return inverse * scale[None, :], definite


def _by_lapack(matrix: Host, damping: float) -> tuple[Host, Host]:
    extra = 0.0
    while True:
        try:
            factor = np.linalg.cholesky(matrix + extra * np.eye(len(matrix)))
            break
        except np.linalg.LinAlgError:
            if not np.isfinite(matrix).all():
                return np.full_like(matrix, np.nan), np.asarray(False)
            extra = 100 * max(extra, damping)
    if len(matrix) <= _SMALL:
        return np.linalg.inv(factor), np.asarray(extra == 0)
    from scipy.linalg import lapack

    return lapack.dtrtri(factor, lower=True)[0], np.asarray(extra == 0)


@jax.jit(static_argnums=1)
def _by_elimination(matrix: Array, damping: float) -> tuple[Array, Array]:
    """Gaussian elimination on [matrix, I], which leaves [D Lᵀ, L⁻¹] for L D Lᵀ.

    Under `vmap` this runs along the batch, where LAPACK takes one matrix at a time.
    """
    size = len(matrix)
    rows = jnp.arange(size)

    def eliminate(k: Array, table: Array) -> Array:
        pivot_row = table[k]
        # A row that the earlier ones explain is left out of the later ones.
        active = (rows > k) & (pivot_row[k] > damping / 2)
        factors = jnp.where(active, table[:, k], 0) / jnp.maximum(pivot_row[k], damping)
        return table - factors[:, None] * pivot_row[None, :]

    table = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], axis=1)
    table = jax.lax.fori_loop(0, size, eliminate, table)
    pivots = table.diagonal()
    inverse = table[:, size:] / jnp.sqrt(jnp.maximum(abs(pivots), damping))[:, None]
    return inverse, (pivots > damping / 2).all()
