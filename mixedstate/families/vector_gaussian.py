"""The Gaussian family for vectors, such as optical flow."""

import itertools
import math

import equinox as eqx
import jax.numpy as jnp

from mixedstate.arrays import Components, Shape
from mixedstate.errors import ModelError
from mixedstate.families.base import (
    REAL_LINE,
    AbstractContinuous,
    Interval,
    PerSite,
    StatisticPair,
    Statistics,
    Values,
)
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise

_MAX_DIM = 8
"""The Cholesky factor is written out, so the time to compile grows as dim³."""


class VectorGaussian(AbstractContinuous):
    """Density ∝ exp(−Σ bᵢⱼ·xᵢxⱼ + Σ cᵢ·xᵢ), where the first sum is over i ≤ j.

    A field has the coordinates as its last axis. A joint model is integrable if only
    the linear statistics couple to each other or to indicators, and its precision
    matrix is positive definite.
    """

    dim: int = eqx.field(static=True, default=2)

    support = REAL_LINE

    def __check_init__(self) -> None:
        if not 1 <= self.dim <= _MAX_DIM:
            raise ModelError(
                f"a vector has from 1 to {_MAX_DIM} coordinates, not {self.dim}"
            )

    @property
    def _quadratic(self) -> dict[tuple[int, int], str]:
        """The name of the statistic −xᵢxⱼ, for each i ≤ j."""
        names = {}
        for i in range(self.dim):
            names[i, i] = f"-x{i}^2"
            for j in range(i + 1, self.dim):
                names[i, j] = f"-x{i}*x{j}"
        return names

    @property
    def _linear(self) -> list[str]:
        """The name of each statistic xᵢ."""
        return [f"x{i}" for i in range(self.dim)]

    @property
    def names(self) -> tuple[str, ...]:
        return (*self._quadratic.values(), *self._linear)

    @property
    def positive(self) -> tuple[str, ...]:
        return tuple(self._quadratic[i, i] for i in range(self.dim))

    @property
    def degrees(self) -> tuple[int, ...]:
        return (2,) * len(self._quadratic) + (1,) * self.dim

    @property
    def event_shape(self) -> Shape:
        return (self.dim,)

    def statistics(self, x: Values) -> Statistics:
        coordinates = [x[..., i] for i in range(self.dim)]
        products = [-coordinates[i] * coordinates[j] for i, j in self._quadratic]
        return (*products, *coordinates)

    def _whitened(
        self, theta: Components
    ) -> tuple[dict[tuple[int, int], PerSite], list[PerSite]]:
        """The Cholesky factor L of the precision, and L⁻¹c.

        Both are written out entry by entry, so that they act elementwise on sites.
        """
        b = dict(zip(self._quadratic, theta))
        c = theta[len(b) :]
        factor: dict[tuple[int, int], PerSite] = {}
        whitened: list[PerSite] = []
        for i in range(self.dim):
            # The precision has bᵢⱼ off its diagonal, and 2bᵢᵢ on it.
            for j in range(i):
                known = sum(factor[i, k] * factor[j, k] for k in range(j))
                factor[i, j] = jnp.divide(b[j, i] - known, factor[j, j])
            known = sum(factor[i, k] * factor[i, k] for k in range(i))
            factor[i, i] = jnp.sqrt(2 * b[i, i] - known)
            # Forward substitution.
            known = sum(factor[i, k] * whitened[k] for k in range(i))
            whitened.append(jnp.divide(c[i] - known, factor[i, i]))
        return factor, whitened

    def log_normalizer(self, theta: Components) -> PerSite:
        factor, whitened = self._whitened(theta)
        total = jnp.asarray(0.0)
        for i, w in enumerate(whitened):
            total += w * w / 2 + jnp.log(math.sqrt(2 * math.pi) / factor[i, i])
        return total

    def sample(self, noise: Noise, theta: Components) -> Values:
        # Solve Lᵀx = L⁻¹c + z for standard normal z, by back substitution.
        factor, whitened = self._whitened(theta)
        x: dict[int, PerSite] = {}
        for i in reversed(range(self.dim)):
            known = sum(factor[k, i] * x[k] for k in x)
            x[i] = (whitened[i] + noise.normal() - known) / factor[i, i]
        return jnp.stack([x[i] for i in range(self.dim)], axis=-1)

    def couplings(self) -> dict[StatisticPair, Interval]:
        pairs = itertools.combinations_with_replacement(self._linear, 2)
        return dict.fromkeys(pairs, REAL_LINE)

    def squares(self) -> dict[str, StatisticPair]:
        return {name: (f"x{i}", f"x{j}") for (i, j), name in self._quadratic.items()}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return joint.vector_gaussian(squares=self._quadratic, values=self._linear)
