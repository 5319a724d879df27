"""The Gaussian family for vectors, such as optical flow."""

import itertools
import math

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from mixedstate.arrays import Components, Numeric, Shape
from mixedstate.errors import ModelError
from mixedstate.families.base import (
    REAL_LINE,
    AbstractContinuous,
    Interval,
    StatisticPair,
)
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise


class VectorGaussian(AbstractContinuous):
    """Density ∝ exp(−Σ bᵢⱼ·xᵢxⱼ + Σ cᵢ·xᵢ) over i ≤ j. A field has the coordinates as its last axis.

    A joint model is integrable if only the linear statistics couple to each other or to indicators, and
    its precision matrix is positive definite.
    """

    dim: int = eqx.field(static=True, default=2)

    def __check_init__(self) -> None:
        if not 1 <= self.dim <= 8:
            raise ModelError(f"a vector has from 1 to 8 coordinates, not {self.dim}")

    @property
    def _squares(self) -> dict[tuple[int, int], str]:
        pairs = itertools.combinations_with_replacement(range(self.dim), 2)
        return {(i, j): f"-x{i}^2" if i == j else f"-x{i}*x{j}" for i, j in pairs}

    @property
    def _values(self) -> list[str]:
        return [f"x{i}" for i in range(self.dim)]

    support = REAL_LINE

    @property
    def names(self) -> tuple[str, ...]:
        return (*self._squares.values(), *self._values)

    @property
    def positive(self) -> tuple[str, ...]:
        return tuple(self._squares[i, i] for i in range(self.dim))

    @property
    def degrees(self) -> tuple[int, ...]:
        return (2,) * len(self._squares) + (1,) * self.dim

    @property
    def event_shape(self) -> Shape:
        return (self.dim,)

    def statistics(self, x: Array) -> Components:
        return (
            *(-x[..., i] * x[..., j] for i, j in self._squares),
            *(x[..., i] for i in range(self.dim)),
        )

    def _whitened(
        self, theta: Components
    ) -> tuple[dict[tuple[int, int], Numeric], list[Numeric]]:
        """The Cholesky factor L of the precision, and L⁻¹c, written out so that they act elementwise."""
        b, root, white = (
            dict(zip(self._squares, theta)),
            dict[tuple[int, int], Numeric](),
            list[Numeric](),
        )
        for i, c in enumerate(theta[len(b) :]):
            for j in range(i + 1):
                rest = b[j, i] * (2 if i == j else 1) - sum(
                    root[i, k] * root[j, k] for k in range(j)
                )
                root[i, j] = jnp.sqrt(rest) if i == j else rest / root[j, j]
            white.append(
                (c - sum(root[i, k] * white[k] for k in range(i))) / root[i, i]
            )
        return root, white

    def log_normalizer(self, theta: Components) -> Array:
        root, white = self._whitened(theta)
        return jnp.asarray(
            sum(
                w * w / 2 + jnp.log(math.sqrt(2 * math.pi) / root[i, i])
                for i, w in enumerate(white)
            )
        )

    def sample(self, noise: Noise, theta: Components) -> Array:
        root, white = self._whitened(theta)
        x: dict[int, Array] = {}
        for i in reversed(range(self.dim)):
            x[i] = (
                white[i] + noise.normal() - sum(root[k, i] * x[k] for k in x)
            ) / root[i, i]
        return jnp.stack([x[i] for i in range(self.dim)], axis=-1)

    def couplings(self) -> dict[StatisticPair, Interval]:
        return dict.fromkeys(
            itertools.combinations_with_replacement(self._values, 2), REAL_LINE
        )

    def squares(self) -> dict[str, StatisticPair]:
        return {name: (f"x{i}", f"x{j}") for (i, j), name in self._squares.items()}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return joint.vector_gaussian(squares=self._squares, values=self._values)
