"""Lattices with shared terms, whose features are formed from the field tile by tile.

In a padded and flattened field, every neighbour lies at a constant distance. Those
distances and the number of tiles are arguments, and stretches have one length, so that
one compilation serves fields of every size.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Shaped

from mixedstate.arrays import (
    AnyArray,
    Components,
    Count,
    Numeric,
    cast,
    materialised,
    namespace,
)
from mixedstate.families.base import AbstractFamily
from mixedstate.fields import Fields
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.fitting import robust
from mixedstate.inference.fitting.columns import Columns, Feature, fixed_parameters
from mixedstate.inference.fitting.coordinates import Covariates
from mixedstate.inference.fitting.design import CPU_TILE, LANE_GROUPS, lane_products
from mixedstate.inference.fitting.scaling import SiteScaling
from mixedstate.inference.fitting.tiles import AbstractTiles, Tile, add_up
from mixedstate.model import AutoModel
from mixedstate.natural import Matrix, apply, transposed

_CHUNK = 8 * LANE_GROUPS  # entries; a tile holds whole chunks
# A small traced field is often one of a batch, whose tiles must share the cache.
_LEAST_TILES = 9
_CPU_STRETCH = 2**17
_ACCELERATOR_TILE = 2**19  # and a stretch is one tile
_LEAST_REACH = 512  # so that fields up to about this wide share one compilation


def suits_stencil(model: AutoModel) -> bool:
    """Whether the model is on a lattice, with shared terms and no covariates."""
    return isinstance(model.graph, Lattice) and model.homogeneous


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stretch:
    """Part of a flattened field, with `reach` entries before it and twice that after.

    Attributes:
        values: The field, which holds the vacant value in its padding.
        weights: How much each site counts; zero in the padding.
        wrapped_weights: On a torus, the same with the padding wrapped around too.
        distances: How far ahead each offset's neighbour lies.
        position: Where its first entry lies among all the data, in replicates.
        pace: The share of a replicate that one entry is.
        used_tiles: How many tiles hold sites, or None if all do.
        tile_length: The number of entries in a tile.
        reach: At least the longest distance.
    """

    values: Float[AnyArray, "entries *event"]
    weights: Shaped[AnyArray, " entries"]
    wrapped_weights: Shaped[AnyArray, " entries"] | None
    distances: Shaped[AnyArray, " offsets"]
    position: Numeric
    pace: Numeric
    used_tiles: Count | None
    tile_length: int = dataclasses.field(metadata={"static": True})
    reach: int = dataclasses.field(metadata={"static": True})

    @property
    def capacity(self) -> int:
        """The number of entries in all its tiles."""
        return len(self.weights) - 3 * self.reach

    @property
    def n_tiles(self) -> Count:
        """How many tiles hold sites."""
        if self.used_tiles is None:
            return self.capacity // self.tile_length
        return self.used_tiles


class _Flattened(NamedTuple):
    values: AnyArray
    weights: AnyArray
    wrapped_weights: AnyArray | None
    distances: np.ndarray


def suits_stretches(model: AutoModel, fields: Fields) -> bool:
    """Whether a stencil serves these fields. It has no room for the user's groups."""
    return suits_stencil(model) and fields.groups is None


def fits_one_stretch(model: AutoModel, fields: Fields) -> bool:
    """Whether the fields, with their padding, fill no more than a standard stretch."""
    lattice = model.graph
    assert isinstance(lattice, Lattice)
    sides = [n + sum(width) for n, width in zip(fields.shape, _padding(lattice))]
    return len(fields.values) * math.prod(sides) <= _CPU_STRETCH


def _padding(lattice: Lattice) -> list[tuple[int, int]]:
    """How many entries go before and after the sites, along each axis."""
    if lattice.periodic:
        # The score of a neighbour needs that neighbour's own neighbours.
        return [(2 * r, 2 * r) for r in lattice.reach]
    if lattice.reflect:
        return [(r, r) for r in lattice.reach]
    # The padding after one row is also the padding before the next.
    return [(0, r) for r in lattice.reach]


def stretches_of(
    model: AutoModel, fields: Fields, dtype: str, replicates_before: int = 0
) -> list[Stretch]:
    """Cut fields into stretches of a standard length; traced ones stay whole."""
    lattice = model.graph
    assert isinstance(lattice, Lattice)
    flat = _flattened(lattice, model.family.vacant, fields, dtype)
    n_entries = len(flat.weights)
    reach = int(abs(flat.distances).max())
    on_cpu = jax.default_backend() == "cpu"
    tile_length = CPU_TILE if on_cpu else _ACCELERATOR_TILE
    traced = isinstance(flat.values, jax.Array)
    if traced:
        share = n_entries // _LEAST_TILES if on_cpu else n_entries
        tile_length = min(tile_length, _round_up(share + 1, _CHUNK))
        capacity = _round_up(n_entries, _score_length(tile_length, reach))
    else:
        reach = max(2 ** math.ceil(math.log2(reach)), _LEAST_REACH)
        capacity = max(_CPU_STRETCH, _score_length(tile_length, reach))

    pace = len(fields.values) / n_entries
    stretches = []
    for start in range(0, n_entries, capacity):
        window = slice(start - reach, start + capacity + 2 * reach)
        wrapped_weights = None
        if flat.wrapped_weights is not None:
            wrapped_weights = _cut(flat.wrapped_weights, window, 0.0)
        used_tiles = math.ceil(min(capacity, n_entries - start) / tile_length)
        stretches.append(
            Stretch(
                _cut(flat.values, window, model.family.vacant),
                _cut(flat.weights, window, 0.0),
                wrapped_weights,
                flat.distances,
                np.float32(replicates_before + start * pace),
                np.float32(pace),
                None if traced else np.int32(used_tiles),
                tile_length,
                reach,
            )
        )
    return stretches


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def _score_length(tile_length: int, reach: int) -> int:
    """Scores are formed `reach` entries beyond their own run, which must repay that."""
    return _round_up(4 * reach, tile_length)


def _flattened(
    lattice: Lattice, vacant: float, fields: Fields, dtype: str
) -> _Flattened:
    """The fields, padded so that no site's neighbour is in another row or field."""
    xp = namespace(fields)
    values = xp.asarray(fields.values, dtype)
    weights = xp.asarray(fields.conditional_weights(lattice))
    if weights.dtype != bool:
        weights = weights.astype(dtype)
    event = [(0, 0)] * (values.ndim - weights.ndim)
    widths = [(0, 0), *_padding(lattice)]
    wrapped_weights = None
    if lattice.periodic:
        values = xp.pad(values, widths + event, "wrap")
        wrapped_weights = xp.pad(weights, widths, "wrap").ravel()
    elif lattice.reflect:
        values = xp.pad(values, widths + event, "reflect")
    else:
        values = _padded(values, widths + event, vacant)
    weights = _padded(weights, widths, 0.0)

    sides = weights.shape[1:]
    strides = [math.prod(sides[axis + 1 :]) for axis in range(len(sides))]
    distances = np.array(lattice.offsets, np.int32) @ np.array(strides, np.int32)
    values = values.reshape(-1, *values.shape[weights.ndim :])
    return _Flattened(values, weights.ravel(), wrapped_weights, distances)


def _padded(array: AnyArray, widths: list[tuple[int, int]], fill: float) -> AnyArray:
    """Padding with a constant, for which `numpy.pad` is slow on a small field."""
    if not isinstance(array, np.ndarray):
        constant = jnp.array(fill).astype(array.dtype)
        return jnp.pad(array, widths, constant_values=constant)
    shape = [before + n + after for (before, after), n in zip(widths, array.shape)]
    inside = [slice(before, before + n) for (before, _), n in zip(widths, array.shape)]
    padded = np.full(shape, fill, array.dtype)
    padded[tuple(inside)] = array
    return padded


def _cut(array: AnyArray, window: slice, fill: float) -> AnyArray:
    """A slice along the first axis, filled where it reaches beyond either end."""
    inside = array[max(window.start, 0) : window.stop]
    width = (max(-window.start, 0), max(window.stop - len(array), 0))
    if width == (0, 0):
        return inside
    return _padded(inside, [width] + [(0, 0)] * (array.ndim - 1), fill)


def stencil_covariates(model: AutoModel, columns: Columns) -> Covariates:
    """A stencil leaves its features as they are, and takes out the fixed α."""
    alpha = fixed_parameters(model).alpha
    offsets = [alpha.get(u, 0.0) for u in range(len(model.family.names))]
    constants = namespace(offsets).array(offsets, float)
    return Covariates.scaled_only(model, columns, constants)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stencil(AbstractTiles):
    """The tiles of one stretch.

    Attributes:
        fixed: The couplings of the model's fixed terms, for each offset.
    """

    family: AbstractFamily
    columns: Columns = dataclasses.field(metadata={"static": True})
    fixed: tuple[Matrix, ...]
    stretch: Stretch

    @property
    def n_tiles(self) -> Count:
        return self.stretch.n_tiles

    def tile(self, number: Array) -> Tile:
        length = self.stretch.tile_length
        return self._tile_at(number * length, length, self.stretch.weights)

    def score_sums(
        self,
        scaling: SiteScaling,
        coefficients: Float[Array, " columns"],
        n_replicates: Array,
    ) -> list[Array]:
        """K is Σᵢ uᵢ(uᵢ/2 + Σⱼ uⱼ)ᵀ, over the neighbours j that come after i."""
        stretch = self.stretch
        length = _score_length(stretch.tile_length, stretch.reach)
        weights = stretch.weights
        if stretch.wrapped_weights is not None:
            weights = stretch.wrapped_weights

        def part(number: Array) -> list[Array]:
            start = number * length
            read = functools.partial(
                self._tile_at, start, length + stretch.reach, weights
            )
            scores = self.design(read, scaling, number).scores(coefficients)

            def with_later_neighbours() -> Array:
                total = scores[:, :length] / 2
                for distance in stretch.distances:
                    total += _slice(scores, abs(distance), length, axis=1)
                return total

            around = materialised(with_later_neighbours, number)
            own = scores[:, :length]
            own_weights = _slice(stretch.weights, stretch.reach + start, length)[None]
            if stretch.wrapped_weights is not None:
                own = jnp.where(own_weights.astype(bool), own, 0)
            rows = jnp.concatenate([own, own_weights.astype(own.dtype)])
            return [lane_products(own, around), self._by_run(rows, start, n_replicates)]

        count = (self.n_tiles * stretch.tile_length + length - 1) // length
        return add_up(count, part)

    def _by_run(
        self, rows: Float[Array, "rows entries"], start: Array, n_replicates: Array
    ) -> Float[Array, "runs rows"]:
        """Sums over the runs. A chunk of entries goes whole to that of its middle."""
        chunks = rows.reshape(len(rows), -1, _CHUNK).sum(axis=-1)
        middles = start + _CHUNK * jnp.arange(chunks.shape[1], dtype=start.dtype)
        middles = (middles + _CHUNK // 2).astype(jnp.float32)
        positions = self.stretch.position + self.stretch.pace * middles
        runs = jnp.asarray(robust.run_at(positions, n_replicates))
        return jax.ops.segment_sum(chunks.T, runs, robust.RUNS)

    def _tile_at(self, start: Array, length: int, weights: AnyArray) -> Tile:
        """The entries from `start` on."""
        stretch = self.stretch
        dtype = stretch.values.dtype
        start = start + stretch.reach

        def statistics_at(distance: Array) -> Components:
            values = _slice(stretch.values, start + distance, length)
            return self.family.site_statistics(values)

        ahead = [statistics_at(distance) for distance in stretch.distances]
        behind = [statistics_at(-distance) for distance in stretch.distances]

        def feature_values(feature: Feature) -> Numeric:
            total: Numeric = feature.constant
            for pull in feature.pulls:
                neighbours = ahead if pull.forward else behind
                statistic = neighbours[pull.edge_class][pull.statistic]
                total = total + pull.factor * statistic
            return total

        offsets: dict[int, Numeric] = {}
        for k, matrix in enumerate(cast(self.fixed, dtype)):
            offsets = apply(matrix, ahead[k], offsets)
            offsets = apply(transposed(matrix), behind[k], offsets)
        return Tile(
            [feature_values(feature) for feature in self.columns.features],
            offsets,
            _slice(stretch.values, start, length),
            _slice(weights, start, length).astype(dtype),
        )


def _slice(array: AnyArray, start: Array, length: int, axis: int = 0) -> Array:
    return lax.dynamic_slice_in_dim(
        array, start, length, axis, allow_negative_indices=False
    )
