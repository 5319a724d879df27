"""Sums over the tiles of some data, however its features are stored."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mixedstate.arrays import AnyArray, Components, Count, Numeric, materialised
from mixedstate.families.base import AbstractFamily
from mixedstate.inference.fitting.columns import Columns, mixing_pattern
from mixedstate.inference.fitting.design import Design, lane_sums, packed, stacked
from mixedstate.inference.fitting.scaling import SiteScaling, centred_statistics


class Tile(NamedTuple):
    """A run of sites, in the data's own units.

    Attributes:
        features: One array for each of `Columns.features`. A constant is a scalar.
        offsets: What fixed terms add to each component of θ, less its constant part.
        values: The sites' own values.
        weights: How much each site counts.
    """

    features: list[Numeric]
    offsets: dict[int, Numeric]
    values: Float[Array, "sites *event"]
    weights: Float[Array, " sites"]


class Thinning(NamedTuple):
    """Every `stride`-th tile, from tile `first` on."""

    first: Count = 0
    stride: Count = 1


Kernel = Callable[..., Array]
"""A compiled function from some tiles, a `Thinning` and more to packed totals."""


class AbstractTiles(abc.ABC):
    """Sites that are read a tile at a time, with the features of their regression."""

    family: AbstractFamily
    columns: Columns

    @property
    @abc.abstractmethod
    def n_tiles(self) -> Count:
        """How many tiles there are."""

    @abc.abstractmethod
    def tile(self, number: Array) -> Tile:
        """One of them."""

    @abc.abstractmethod
    def score_sums(
        self,
        scaling: SiteScaling,
        coefficients: Float[Array, " columns"],
        n_replicates: Array,
    ) -> list[Array]:
        """Partial sums of a matrix K, and each run's sum of the scores and the weights.

        K + Kᵀ is Σᵢ uᵢ(uᵢ + Σⱼ uⱼ)ᵀ, for the score uᵢ of each site and those of its
        neighbours. If the model is right, that is the gradient's covariance.
        """

    def summed(self, kernel: Kernel, stride: Count | None, *arguments: object) -> Array:
        """A kernel's total over every `stride`-th tile, or over all of them."""
        if stride is None or (isinstance(stride, int) and stride == 1):
            return kernel(self, None, *arguments)
        return kernel(self, Thinning(stride // 2, stride), *arguments)

    def design(
        self, read: Callable[[], Tile], scaling: SiteScaling, witness: Array
    ) -> Design:
        """A tile in standardised units.

        The tile is read again within each stage that needs it, so that XLA fuses the
        reading with the arithmetic. `scaling` is in the precision of the sites.
        """
        tile = read()

        def by_component() -> list[Array | None]:
            features = read().features
            stacks: list[Array | None] = []
            for positions in self.columns.by_component:
                rows = [features[k] * scaling.inverse_sizes[k] for k in positions]
                stacks.append(stacked([1.0, *rows], tile.weights) if rows else None)
            return stacks

        features = materialised(by_component, witness)

        def statistics() -> Components:
            centred = self.statistics(tile.values, scaling.origin)
            return tuple(s * g for s, g in zip(centred, scaling.inverse_gains))

        offsets: dict[int, Numeric] = {}
        for u, sources in enumerate(mixing_pattern(self.family, self.columns.centred)):
            for v in sources & tile.offsets.keys():
                offsets[u] = offsets.get(u, 0) + scaling.mixing[u, v] * tile.offsets[v]
        return Design(self.family, features, offsets, statistics, tile.weights, witness)

    def statistics(self, values: Array, origin: AnyArray) -> Components:
        """The sites' statistics, after any centring."""
        statistics = self.family.site_statistics(values)
        if not self.columns.centred:
            return statistics
        return centred_statistics(self.family, statistics, origin.astype(values.dtype))

    def total(
        self, of_tile: Callable[[Array], list[Array]], thinning: Thinning | None
    ) -> Float[Array, " totals"]:
        """The packed sum of a function of each tile's number."""
        first, stride = thinning or Thinning()
        count = (self.n_tiles - first + stride - 1) // stride
        return packed(add_up(count, lambda turn: of_tile(turn * stride + first)))


def add_up(count: Count, part: Callable[[Array], list[Array]]) -> list[Array]:
    """Σ part(i) for i < count. A Python integer allows reverse differentiation."""
    # Under jit the function is traced once, for its shapes and for the loop.
    part = jax.jit(part)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, jnp.int32(0)))

    def add(turn: Array, totals: list[Array]) -> Any:
        return jax.tree.map(lax.add, totals, part(jnp.int32(turn)))

    totals: list[Array] = lax.fori_loop(0, count, add, zeros)
    return totals


@jax.jit
def statistic_totals(tiles: AbstractTiles, thinning: Thinning | None) -> Array:
    """The number of sites, and the sum of each statistic."""

    def of_sites(tile: Tile) -> list[Numeric]:
        return [1.0, *tiles.family.site_statistics(tile.values)]

    return _weighted_totals(tiles, thinning, of_sites)


@jax.jit
def summary_totals(
    tiles: AbstractTiles, thinning: Thinning | None, origin: Array
) -> Array:
    """The weighted sums of 1, the weight, log k(x), each |S| and each S."""

    def of_sites(tile: Tile) -> list[Numeric]:
        log_base = tiles.family.log_base_measure(tile.values)
        magnitudes = map(jnp.abs, tiles.statistics(tile.values, origin))
        statistics = tiles.family.site_statistics(tile.values)
        return [1.0, tile.weights, log_base, *magnitudes, *statistics]

    return _weighted_totals(tiles, thinning, of_sites)


def _weighted_totals(
    tiles: AbstractTiles,
    thinning: Thinning | None,
    of_sites: Callable[[Tile], list[Numeric]],
) -> Array:
    """The weighted sum of each of some functions of a site."""

    def of_tile(number: Array) -> list[Array]:
        tile = tiles.tile(number)
        rows = materialised(lambda: stacked(of_sites(tile), tile.weights), number)
        weights = tile.weights[None]
        return [lane_sums(jnp.where(weights != 0, rows, 0) * weights)]

    return tiles.total(of_tile, thinning)


@jax.jit
def derivative_totals(
    tiles: AbstractTiles,
    thinning: Thinning | None,
    scaling: SiteScaling,
    coefficients: Array,
) -> Array:
    """The loss with its gradient and Hessian in the coefficients, for `unpack`."""

    def of_tile(number: Array) -> list[Array]:
        design = tiles.design(lambda: tiles.tile(number), scaling, number)
        return design.derivatives(coefficients)

    return tiles.total(of_tile, thinning)


@jax.jit
def score_totals(
    tiles: AbstractTiles,
    thinning: None,
    scaling: SiteScaling,
    coefficients: Array,
    n_replicates: Array,
) -> Array:
    """Both parts of `score_sums`, in one vector."""
    products, by_run = tiles.score_sums(scaling, coefficients, n_replicates)
    return jnp.append(packed([products]), by_run.astype(float))
