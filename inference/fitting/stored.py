"""Any graph, with covariates: each site's features are computed once and stored."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mixedstate import limits
from mixedstate.arrays import AnyArray, Numeric, Shape, add_batch_axes, cast
from mixedstate.families.base import AbstractFamily
from mixedstate.fields import Fields
from mixedstate.graphs.base import AbstractGraph
from mixedstate.inference.fitting.columns import Columns, Feature, fixed_parameters
from mixedstate.inference.fitting.coordinates import Covariates
from mixedstate.inference.fitting.design import CPU_TILE, LANE_GROUPS
from mixedstate.inference.fitting.robust import Partition, partitions_of
from mixedstate.inference.fitting.scaling import SiteScaling
from mixedstate.inference.fitting.tiles import AbstractTiles, Tile
from mixedstate.model import AutoModel
from mixedstate.natural import NaturalParameters
from mixedstate.terms import EdgeTerm, Term

STORED_FEATURES = 2**31
"""The most numbers that a fit stores."""


class Sites(NamedTuple):
    """Fields, how much the conditional law of each site counts, and their runs.

    Only a centred model needs to know which sites are `present`.
    """

    values: Float[AnyArray, "replicates ..."]
    weights: Float[AnyArray, "replicates *sites"]
    partitions: tuple[Partition, ...]
    present: Bool[AnyArray, "replicates *sites"] | None = None

    @classmethod
    def of(cls, model: AutoModel, fields: Fields, dtype: str) -> "Sites":
        """From checked fields."""
        weights = fields.conditional_weights(model.graph)
        partitions = partitions_of(model, fields)
        present = fields.present if model.centred else None
        values = fields.values.astype(dtype)
        return cls(values, weights.astype(dtype), partitions, present)

    @property
    def run_counts(self) -> tuple[int, ...]:
        """How many runs each partition has."""
        return tuple(partition.count for partition in self.partitions)

    @property
    def n_tiles(self) -> int:
        """How many tiles they fill."""
        return math.ceil(self.weights.size / _tile_length(self.weights.size))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stored(AbstractTiles):
    """The features of every site, each with axes (tile, site).

    Attributes:
        graph: Who neighbours whom.
        sites: A tile with one more leading axis, which counts the tiles.
        partitions: The ways of cutting the sites into runs.
        shape: The replicates and the sites, which the tiles hold in row-major order.
    """

    family: AbstractFamily
    columns: Columns = dataclasses.field(metadata={"static": True})
    graph: AbstractGraph
    sites: Tile
    partitions: tuple[Partition, ...]
    shape: Shape = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, model: AutoModel, columns: Columns, data: Sites, dtype: str
    ) -> tuple["Stored", Covariates]:
        """The tiles, and what was taken out of their features.

        Covariates are centred and scaled in their own precision, before they are
        rounded to `dtype`.
        """
        family = model.family
        values = jnp.asarray(data.values)
        weights = jnp.asarray(data.weights)
        n_rows = len(columns.features) + len(family.names)
        limits.require(n_rows * weights.size, STORED_FEATURES, "stored features")
        statistics = family.site_statistics(values)
        site_weights = weights.astype(float)

        free = [term for term in model.terms if not term.fixed]
        features, centres, spreads = [], [], []
        for feature in columns.features:
            term = free[feature.term]
            weight, centre, spread = _standardised_weight(term, site_weights)
            weight = None if weight is None else weight.astype(dtype)
            features.append(_feature(model.graph, term, feature, weight, statistics))
            centres.append(feature.constant * centre)
            spreads.append(spread)
        offsets, constants = fixed_offsets(model, statistics, site_weights)

        def tiled(array: Numeric, event: Shape = (), fill: float = 0.0) -> Array:
            whole = jnp.broadcast_to(jnp.asarray(array, dtype), weights.shape + event)
            return _tiled(whole, event, fill)

        sites = Tile(
            [tiled(feature) for feature in features],
            {u: tiled(offset) for u, offset in offsets.items()},
            tiled(values, family.event_shape, family.vacant),
            tiled(weights),
        )
        covariates = Covariates(
            jnp.array(centres, float), jnp.array(spreads, float), constants
        )
        stored = cls(
            family, columns, model.graph, sites, data.partitions, weights.shape
        )
        return stored, covariates

    @property
    def n_tiles(self) -> int:
        return len(self.sites.weights)

    def tile(self, number: Array) -> Tile:
        tile: Tile = jax.tree.map(lambda array: array[number], self.sites)
        return tile

    def score_sums(
        self,
        scaling: SiteScaling,
        coefficients: Float[Array, " columns"],
        n_replicates: Array,
    ) -> list[Array]:
        """K is Σᵢ uᵢ(uᵢ + Σⱼ uⱼ)ᵀ / 2."""

        def scores_of(number: Array) -> Array:
            design = self.design(lambda: self.tile(number), scaling, number)
            return design.scores(coefficients)

        by_tile = jax.lax.map(scores_of, jnp.arange(self.n_tiles))
        scores = by_tile.swapaxes(0, 1).reshape(len(coefficients), -1)
        scores = scores[:, : math.prod(self.shape)]
        around = with_neighbours(self.graph, scores.reshape(-1, *self.shape))
        half = around.reshape(scores.shape) / 2
        products = jnp.matmul(scores, half.T, precision=jax.lax.Precision.HIGHEST)
        weights = self.sites.weights.ravel()[None, : scores.shape[1]]
        rows = jnp.concatenate([scores, weights]).T.reshape(*self.shape, -1)
        by_run = [sums_by_run(partition, rows) for partition in self.partitions]
        return [products[..., None], jnp.concatenate(by_run)]


def sums_by_run(
    partition: Partition, rows: Float[Array, "replicates *sites columns"]
) -> Float[Array, "runs columns"]:
    """The sum of the sites' rows within each run."""
    labels = jnp.broadcast_to(partition.labels, rows.shape[:-1]).ravel()
    flat = rows.reshape(len(labels), -1).astype(float)
    return jax.ops.segment_sum(flat, labels, partition.count)


def with_neighbours(graph: AbstractGraph, values: Array) -> Array:
    """Each site's value plus those of its neighbours."""
    # Mirror images are not further sites.
    return values + graph.without_reflection().neighbour_sums(values)


def _tile_length(n_sites: int) -> int:
    length = math.ceil(n_sites / LANE_GROUPS) * LANE_GROUPS
    if jax.default_backend() == "cpu":
        return min(length, CPU_TILE)
    return length


def _tiled(array: Array, event: Shape, fill: float) -> Array:
    """From axes (replicate, *sites, *event) to (tile, site, *event)."""
    flat = array.reshape(-1, *event)
    length = _tile_length(len(flat))
    widths = [(0, -len(flat) % length)] + [(0, 0)] * len(event)
    return jnp.pad(flat, widths, constant_values=fill).reshape(-1, length, *event)


def _weighted_mean(values: Array, weights: Float[Array, "replicates *sites"]) -> Array:
    """The mean over the sites that count, of values that replicates may share."""
    if values.ndim < weights.ndim:
        weights = weights.sum(axis=0)
    return jnp.sum(values * weights) / jnp.maximum(jnp.sum(weights), 1e-30)


def _standardised_weight(
    term: Term, site_weights: Float[Array, "replicates *sites"]
) -> tuple[Array | None, Numeric, Numeric]:
    """A term's covariate less a centre and over a spread, and those two.

    A site's covariate is standardised over the sites that count. An edge's is only
    scaled.
    """
    if term.weight is None:
        return None, 0.0, 1.0
    weight = jnp.asarray(term.weight, float)
    if isinstance(term, EdgeTerm):
        centre = jnp.zeros(())
        variance = jnp.sum(weight**2) / max(weight.size, 1)
    else:
        centre = _weighted_mean(weight, site_weights)
        variance = _weighted_mean((weight - centre) ** 2, site_weights)
    # A constant covariate leaves only rounding, which must not pass for variation.
    varies = variance > (100 * np.finfo(weight.dtype).eps * centre) ** 2
    spread = jnp.sqrt(jnp.where(varies, variance, jnp.where(centre == 0, 1, centre**2)))
    return jnp.where(varies, (weight - centre) / spread, 0), centre, spread


def _feature(
    graph: AbstractGraph,
    term: Term,
    feature: Feature,
    weight: Array | None,
    statistics: Sequence[Array],
) -> Numeric:
    """The values of a feature at every site."""
    if not isinstance(term, EdgeTerm):
        return feature.constant * (1.0 if weight is None else weight)
    classes = graph.select(term.offsets)
    edge_weights: Sequence[Numeric] = [1.0] * len(classes)
    if weight is not None:
        edge_weights = graph.split(weight)

    total: Numeric = 0.0
    for k, edge_weight in zip(classes, edge_weights):
        ends = [graph.ends(k, statistic) for statistic in statistics]
        to_heads = to_tails = jnp.zeros_like(ends[0][0])
        for pull in feature.pulls:
            at_heads, at_tails = ends[pull.statistic]
            if pull.edge_class == k and pull.forward:
                to_heads = to_heads + pull.factor * at_tails
            elif pull.edge_class == k:
                to_tails = to_tails + pull.factor * at_heads
        edge_weight = add_batch_axes(edge_weight, to_heads)
        total = total + graph.collect(k, edge_weight * to_heads, edge_weight * to_tails)
    return total


def fixed_offsets(
    model: AutoModel,
    statistics: Sequence[Array],
    site_weights: Float[Array, "replicates *sites"],
) -> tuple[dict[int, Numeric], Float[Array, " statistics"]]:
    """What the fixed terms add to θ: the part that varies, and the mean of their α."""
    natural = fixed_parameters(model)
    constants = [jnp.zeros(())] * len(statistics)
    varying: dict[int, Numeric] = {}
    for u, value in natural.alpha.items():
        alpha = jnp.asarray(value, float)
        # A forbidden label has α = −∞.
        finite = jnp.where(alpha > -np.inf, alpha, 0)
        constants[u] = _weighted_mean(finite, site_weights)
        varying[u] = alpha - constants[u]
    centred = cast(NaturalParameters(varying, natural.beta), statistics[0].dtype)
    return centred.conditional(model.graph, statistics), jnp.stack(constants)
