"""Minimising a quadratic model under linear constraints, in float64."""

import functools
from typing import Any

import numpy as np

from mixedstate.arrays import Host
from mixedstate.errors import ConvergenceError

DENSE_PARAMETERS = 6000
_SMALL = 128


class Curvature:
    """A positive semi-definite matrix, dense or sparse, that is factorised when first needed."""

    def __init__(self, matrix: Any, rounding: float = 1e-13) -> None:
        self.matrix, self._ridge = matrix, rounding
        self.dense = isinstance(matrix, np.ndarray)
        self._scale = 1 / np.sqrt(np.maximum(matrix.diagonal(), 1e-300))

    @functools.cached_property
    def _solve(self) -> Any:
        while self._ridge < 1e6:
            try:
                return self._factorise(self._ridge)
            except np.linalg.LinAlgError:
                self._ridge *= 100
        raise ConvergenceError(
            "the likelihood's curvature is not positive: check the family with check_family"
        )

    @property
    def damping(self) -> Host:
        """What is added to the diagonal to make the matrix definite despite rounding."""
        _ = self._solve
        return np.asarray(self._ridge / self._scale**2)

    def _factorise(self, ridge: float) -> Any:
        scale, size = self._scale, len(self._scale)
        if not self.dense:
            from scipy import sparse
            from scipy.sparse.linalg import splu

            scaled = sparse.diags_array(scale) @ self.matrix @ sparse.diags_array(scale)
            return splu(
                (scaled + max(ridge, 1e-7) * sparse.eye_array(size)).tocsc(),
                diag_pivot_thresh=0,
            ).solve
        scaled = self.matrix * scale * scale[:, None]
        scaled.flat[:: size + 1] += ridge
        if (
            size <= _SMALL
        ):  # NumPy alone, because importing SciPy takes longer than such a fit
            root = np.linalg.inv(np.linalg.cholesky(scaled))
            return (root.T @ root).dot
        from scipy import linalg

        factor = linalg.cho_factor(scaled, overwrite_a=True, check_finite=False)
        return functools.partial(linalg.cho_solve, factor, check_finite=False)

    def solve(self, right: Host) -> Host:
        """The inverse times a vector or a matrix."""
        scale = self._scale if right.ndim == 1 else self._scale[:, None]
        return np.asarray(scale * self._solve(scale * right))


def constrained_minimum(
    curvature: Curvature, free: Host, rows: Host, floors: Host
) -> tuple[Host, Host]:
    """The point nearest to `free`, in the curvature's metric, with `rows @ point >= floors`.

    Returns:
        The point, and which rows hold it back.
    """
    directions = curvature.solve(rows.T)
    gram = rows @ directions
    norms = np.sqrt(np.maximum(gram.diagonal(), 1e-300))
    forces = (
        _non_negative(gram / norms / norms[:, None], (floors - rows @ free) / norms)
        / norms
    )
    return free + directions @ forces, forces > 0


def _non_negative(gram: Host, target: Host) -> Host:
    """Minimise ½ fᵀGf − tᵀf over f ≥ 0, by Lawson and Hanson's active sets."""
    gram = gram + 1e-12 * np.eye(len(gram))

    def solve(active: Host) -> Host:
        forces = np.zeros(len(target))
        forces[active] = np.linalg.solve(gram[active][:, active], target[active])
        return forces

    active = target > 0
    while ((forces := solve(active)) < 0).any():
        active &= forces > 0
    for _ in range(4 * len(target)):
        shortfall = np.where(active, 0, target - gram @ forces)
        if shortfall.max() <= 1e-11 * np.abs(target).max():
            break
        active[shortfall.argmax()] = True
        while (blocked := (trial := solve(active)) < 0).any():
            shares = np.where(
                blocked, forces / np.where(blocked, forces - trial, 1), np.inf
            )
            forces += shares.min() * (trial - forces)
            active[shares.argmin()] = False
        forces = trial
    return forces
