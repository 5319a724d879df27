"""Weighted least squares for many motions at once, each with weights of its own."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float


class Regression(NamedTuple):
    """The regressors X at some points, with their products, which every fit reuses."""

    regressors: Float[Array, "terms points"]
    products: Float[Array, "terms terms points"]

    @classmethod
    def on(cls, regressors: Float[Array, "terms points"]) -> "Regression":
        """The regression on these regressors."""
        return cls(regressors, regressors[:, None] * regressors[None])

    def fit(
        self,
        targets: Float[Array, "#fits outputs points"],
        weights: Float[Array, "fits points"],
        ridge: Float[Array, "fits terms"] | float,
        centre: Float[Array, "fits outputs terms"] | None = None,
    ) -> Float[Array, "fits outputs terms"]:
        """The β of each fit and output that minimises Σ w(y − βX)² + Σ λ(β − β₀)².

        Args:
            targets: y, for each fit, or with a first axis of 1 for all of them.
            weights: w.
            ridge: λ, the precision of each coefficient, or of all.
            centre: β₀, which is 0 by default.
        """
        if len(targets) == 1:
            # Shared targets need no array over both the fits and the points.
            moments = _sums(weights, self.regressors[:, None] * targets)
        else:
            by_output = _sums(weights[:, None] * targets, self.regressors)
            moments = by_output.swapaxes(1, 2)

        fits, terms, _ = moments.shape
        precision = jnp.broadcast_to(ridge, (fits, terms))[:, :, None]
        gram = _sums(weights, self.products)
        gram += precision * jnp.eye(terms, dtype=gram.dtype)[None]
        if centre is not None:
            moments += precision * centre.swapaxes(1, 2)
        coefficients: Array = jnp.linalg.solve(gram, moments)
        return coefficients.swapaxes(1, 2)


def _sums(weights: Array, values: Array) -> Array:
    """Σ weight · value over the points, with the axes of `weights` first."""
    points = weights.shape[-1]
    # By default a GPU multiplies matrices with too few digits for normal equations.
    sums = jnp.einsum(
        "wp,vp->wv",
        weights.reshape(-1, points),
        values.reshape(-1, points),
        precision=lax.Precision.HIGHEST,
    )
    return sums.reshape(*weights.shape[:-1], *values.shape[:-1])
