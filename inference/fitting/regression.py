"""The pseudo-likelihood of a tile of sites, as a generalised linear model."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mixedstate.arrays import Components, Host, Numeric, materialised
from mixedstate.families.base import AbstractFamily

# Reduced-precision products on a GPU would put a floor of 1e-3 under every fit.
_product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class Tile(NamedTuple):
    """Sites whose θᵤ is shiftᵤ + Σ coefficient·feature over the columns of component u.

    Attributes:
        components: The component of each column, in increasing order.
        features: The feature of each column. A constant is a scalar.
        statistics: The sites' own statistics.
        used: Which sites count.
    """

    family: AbstractFamily
    components: Sequence[int]
    features: Sequence[Numeric]
    statistics: Components
    used: Array

    def _theta(self, coefficients: Array, shift: Components) -> Components:
        theta = list(shift)
        for k, (u, feature) in enumerate(zip(self.components, self.features)):
            theta[u] = theta[u] + coefficients[k] * feature
        return tuple(theta)

    def _kept(self, value: Numeric) -> Array:
        return jnp.where(self.used, value, 0)

    def _residuals(self, theta: Components) -> dict[int, Array]:
        mean = self.family.mean(theta)
        return {
            u: self._kept(mean[u] - self.statistics[u]) for u in set(self.components)
        }

    def scores(self, coefficients: Array, shift: Components) -> list[Array]:
        """The slope of each site's loss in each coefficient."""
        theta = materialised(lambda: self._theta(coefficients, shift), coefficients[0])
        residuals = materialised(lambda: self._residuals(theta), coefficients[0])
        return [
            residuals[u] * feature for u, feature in zip(self.components, self.features)
        ]

    def derivatives(self, coefficients: Array, shift: Components) -> Array:
        """The loss, its gradient and its Hessian, packed for `unpack` so that tiles simply add up."""
        family, active = self.family, sorted(set(self.components))
        theta = materialised(lambda: self._theta(coefficients, shift), coefficients[0])

        def moments() -> tuple[Array, dict[int, Array], dict[tuple[int, int], Array]]:
            linear = sum(
                jnp.where(s == 0, 0, t * s) for t, s in zip(theta, self.statistics)
            )
            fisher = family.fisher(theta)
            weights = {
                (u, v): self._kept(fisher[u][v])
                for u in active
                for v in active
                if u <= v
            }
            return (
                self._kept(family.log_normalizer(theta) - linear),
                self._residuals(theta),
                weights,
            )

        loss, residuals, weights = materialised(moments, coefficients[0])
        columns, blocks = list(zip(self.components, self.features)), []
        for u in active:
            own = [
                jnp.broadcast_to(f, loss.shape).astype(loss.dtype)
                for v, f in columns
                if v == u
            ]
            others = [residuals[u], *(weights[u, v] * f for v, f in columns if v >= u)]
            if (
                len(own) == 1
            ):  # XLA would transpose the matrix of a matrix–vector product
                blocks.append(jnp.stack([(own[0] * other).sum() for other in others]))
            else:
                blocks.append(_product(jnp.stack(own), jnp.stack(others).T).ravel())
        return jnp.concatenate([loss.sum(keepdims=True), *blocks])


def unpack(packed: Host, components: tuple[int, ...]) -> tuple[Host, Host, Host]:
    """The loss, gradient and Hessian in the columns' coefficients; leading axes are kept."""
    gradient, hessian = _positions(components)
    return packed[..., 0], packed[..., gradient], packed[..., hessian]


@functools.cache
def _positions(components: tuple[int, ...]) -> tuple[Host, Host]:
    size, at = len(components), 1
    gradient, hessian = np.zeros(size, int), np.zeros((size, size), int)
    for row, u in enumerate(components):
        first = components.index(u)
        gradient[row], hessian[row, first:] = at, at + 1 + np.arange(size - first)
        at += 1 + size - first
    return gradient, np.triu(hessian) + np.triu(hessian, 1).T
