"""Models with a value for each site or edge, whose Hessian is sparse.

Every site has a regression of its own, over the replicates. Its design is one tile, and
the host scatters the tiles' small Hessians into the whole one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer
from scipy import sparse

from mixedstate import limits
from mixedstate.arrays import AnyArray, Count, Host, Numeric, detached
from mixedstate.families.base import AbstractFamily
from mixedstate.fields import Fields
from mixedstate.graphs.base import Edges
from mixedstate.inference.fitting.columns import Columns, Feature
from mixedstate.inference.fitting.coordinates import Covariates, FreeTerms
from mixedstate.inference.fitting.curvature import DENSE_PARAMETERS
from mixedstate.inference.fitting.design import Design, packed, unpack
from mixedstate.inference.fitting.loss import Scores, Standardised
from mixedstate.inference.fitting.parts import in_parallel, n_threads
from mixedstate.inference.fitting.projection import Point
from mixedstate.inference.fitting.robust import Partition, RunScores
from mixedstate.inference.fitting.scaling import Summary
from mixedstate.inference.fitting.solver import Evaluation
from mixedstate.inference.fitting.stored import STORED_FEATURES, Sites, fixed_offsets
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm, Term

_BATCH = 4096  # the replicates of as many sites as make up this many go together
# Scores are summed within nearly independent clusters: the replicates, which are
# grouped if there are too many, or cut into runs of sites if there are too few.
_FEWEST_CLUSTERS = 256
_MOST_CLUSTERS = 1024
_SHORTEST_RUN = 1024

BySite = Float[Host, "#sites #replicates"]


class _Column(NamedTuple):
    """A feature, and the entry of the point that it multiplies at each site.

    An entry past the end of the point marks a site that lacks this column.
    """

    component: int
    feature: BySite
    entries: Integer[Host, " sites"]


class _Chunk(NamedTuple):
    """The designs of some sites."""

    features: Float[Array, "sites columns replicates"]
    offsets: Float[Array, "sites statistics replicates"]
    statistics: Float[Array, "sites statistics replicates"]
    weights: Float[Array, "sites replicates"]


@dataclasses.dataclass(frozen=True)
class SparseLoss:
    """The loss of a model with some free terms that are not shared.

    Attributes:
        components: The component of θ that each column acts on.
        entries: The entry of the point that each column multiplies at each site.
        chunks: The sites' designs, in a chunk for each core.
    """

    family: AbstractFamily
    standardised: Standardised
    dtype: str
    components: tuple[int, ...]
    entries: Integer[Host, "sites columns"]
    chunks: list[_Chunk]
    partition: Partition
    weights: Float[AnyArray, "replicates *sites"]

    @classmethod
    def of(
        cls,
        model: AutoModel,
        fields: Fields,
        dtype: str,
        standardised: Standardised | None = None,
    ) -> "SparseLoss":
        """The loss on some fields, in the given units or else in their own."""
        sites = Sites.of(model, fields, dtype)
        with jax.enable_x64(True):
            measured = jax.device_get(_measure(detached(model), sites))
        statistics, offsets, constants, summary = measured
        columns = Columns.of(model, centred=False)
        free = FreeTerms.of(model, fields.shape)
        terms = [term for term in model.terms if not term.fixed]
        if standardised is None:
            summary.require_usable(model.family)
            covariates = Covariates.scaled_only(model, columns, constants)
            standardised = Standardised.of(
                model.family, free, columns, covariates, summary
            )
        _, scaling, coordinates = standardised

        by_site = _Neighbourhoods(model, fields.shape, statistics, free.size)
        plan: list[_Column] = []
        for feature in (*columns.intercepts, *columns.features):
            term = terms[feature.term]
            first = free.slices[term.name].start
            # An edge term on a graph without edges has no entries, and no columns.
            if first < free.slices[term.name].stop:
                gain = scaling.gains[feature.component] * coordinates.basis[first]
                plan += by_site.columns(term, feature, first, float(gain))
        plan.sort(key=lambda column: column.component)

        gains = scaling.gains[:, None, None]
        offsets = gains * (offsets + constants[:, None, None])
        chunks = _chunks(
            [column.feature for column in plan],
            offsets + scaling.shift[:, None, None],
            statistics / gains,
            np.reshape(sites.weights, (len(fields.values), -1)).T,
            dtype,
        )
        components = tuple(column.component for column in plan)
        entries = np.stack([column.entries for column in plan], axis=1)
        return cls(
            model.family,
            standardised,
            dtype,
            components,
            entries,
            chunks,
            sites.partitions[0],
            sites.weights,
        )

    def evaluate(self, point: Point, stride: Count = 1) -> Evaluation:
        """The loss of the standardised data."""
        values, gradients, blocks = unpack(
            self._by_site(_derivatives, point), self.components
        )
        size = len(point) + 1
        gradient = np.bincount(self.entries.ravel(), gradients.ravel(), size)
        rows = np.broadcast_to(self.entries[:, :, None], blocks.shape).ravel()
        columns = np.broadcast_to(self.entries[:, None, :], blocks.shape).ravel()
        entries = sparse.coo_array((blocks.ravel(), (rows, columns)), (size, size))
        hessian = entries.toarray() if size <= DENSE_PARAMETERS else entries.tocsr()
        return Evaluation(float(values.sum()), gradient[:-1], hessian[:-1, :-1])

    def scores(self, point: Point) -> Scores:
        """The sum of the scores within each cluster."""
        scores = self._by_site(_scores, point)
        n_sites, _, n_replicates = scores.shape
        n_groups = min(n_replicates, _MOST_CLUSTERS)
        starts = np.arange(n_groups) * n_replicates // n_groups
        by_group = np.add.reduceat(scores, starts, axis=2, dtype=float)

        n_runs = min(
            math.ceil(_FEWEST_CLUSTERS / n_replicates),
            math.ceil(n_sites / _SHORTEST_RUN),
        )
        runs = np.arange(n_sites) * n_runs // n_sites
        targets = (self.entries * n_runs + runs[:, None]).ravel()
        size = len(point) + 1
        scatter = sparse.coo_array(
            (np.ones(len(targets)), (targets, np.arange(len(targets)))),
            (size * n_runs, len(targets)),
        )
        root = (scatter @ by_group.reshape(-1, n_groups)).reshape(size, -1)[:-1]
        return Scores(root=root, runs=(self._run_scores(scores, size),))

    def _run_scores(
        self, scores: Float[Host, "sites columns replicates"], size: int
    ) -> RunScores:
        count = self.partition.count
        labels = np.broadcast_to(self.partition.labels, self.weights.shape)
        runs = labels.reshape(len(labels), -1).T
        sums = np.zeros(size * count)
        for entries, column in zip(self.entries.T, scores.swapaxes(0, 1)):
            cells = entries[:, None] * count + runs
            sums += np.bincount(cells.ravel(), column.ravel(), len(sums))
        weights = np.bincount(labels.ravel(), np.ravel(self.weights), count)
        return RunScores(sums.reshape(size, count)[:-1].T, weights)

    def _by_site(
        self, of_design: Callable[[Design, Array], Array], point: Point
    ) -> Host:
        """A function of each site's design and coefficients."""
        n_sites = len(self.entries)
        per_chunk = len(self.chunks[0].weights)
        coefficients = np.zeros(
            (per_chunk * len(self.chunks), len(self.components)), self.dtype
        )
        coefficients[:n_sites] = np.append(point, 0.0)[self.entries]
        calls = [
            functools.partial(
                _map_sites, of_design, self.components, self.family, chunk, own
            )
            for chunk, own in zip(self.chunks, np.split(coefficients, len(self.chunks)))
        ]
        return np.concatenate(in_parallel(calls))[:n_sites]


@jax.jit
def _measure(model: AutoModel, sites: Sites) -> tuple[Array, Array, Array, Summary]:
    """The statistics and the fixed terms' offsets, the offsets' means, and a summary.

    The first two have axes (statistic, site, replicate).
    """
    family = model.family
    values = jnp.asarray(sites.values)
    weights = jnp.asarray(sites.weights, float)
    statistics = family.site_statistics(values)
    offsets, constants = fixed_offsets(model, statistics, weights)

    def by_site(components: list[Numeric]) -> Array:
        whole = jnp.stack([jnp.broadcast_to(c, weights.shape) for c in components])
        return whole.reshape(len(whole), len(weights), -1).swapaxes(1, 2)

    def total(per_site: Numeric) -> Array:
        return jnp.sum(jnp.where(weights != 0, per_site, 0).astype(float) * weights)

    summary = Summary(
        weights.sum(),
        total(family.log_base_measure(values)),
        jnp.stack([total(abs(statistic)) for statistic in statistics]),
        jnp.zeros(len(statistics)),
    )
    zero = jnp.zeros((), values.dtype)
    all_offsets = [offsets.get(u, zero) for u in range(len(statistics))]
    return by_site(list(statistics)), by_site(all_offsets), constants, summary


@dataclasses.dataclass(frozen=True)
class _Neighbourhoods:
    """Builds the columns of each site's regression.

    Attributes:
        statistics: Every site's own.
        unused: The entry that marks a site which lacks a column.
    """

    model: AutoModel
    shape: tuple[int, ...]
    statistics: Float[Host, "statistics sites replicates"]
    unused: int

    @functools.cached_property
    def edges(self) -> list[Edges]:
        """The edges of each class."""
        graph = self.model.graph
        return [graph.edges(k, self.shape) for k in range(len(graph.classes))]

    def columns(
        self, term: Term, feature: Feature, first: int, gain: float
    ) -> list[_Column]:
        """The columns of one feature of a term whose entries begin at `first`."""
        n_sites = math.prod(self.shape)
        weight = gain * np.ravel(1.0 if term.weight is None else term.weight)
        shared_entry = np.full(n_sites, first)
        if not isinstance(term, EdgeTerm):
            by_replicate = weight.reshape(-1, min(n_sites, weight.size))
            values = feature.constant * by_replicate.T
            entries = shared_entry if term.shared else first + np.arange(n_sites)
            return [_Column(feature.component, values, entries)]

        sites, slots, pulled = self._pulls(term, feature)
        if term.weight is not None:
            weight = weight[slots]
        pulled *= weight[:, None]
        if term.shared:
            ones = np.ones(len(sites), pulled.dtype)
            ends = (sites, np.arange(len(sites)))
            total = sparse.coo_array((ones, ends), (n_sites, len(sites))) @ pulled
            return [_Column(feature.component, total, shared_entry)]

        # Column r holds the r-th edge of each site.
        order = np.argsort(sites, stable=True)
        ranks = np.arange(len(order)) - np.searchsorted(sites[order], sites[order])
        width = int(ranks.max(initial=-1)) + 1
        what = "sites × replicates × largest degree"
        limits.require(width * self.statistics[0].size, STORED_FEATURES // 8, what)
        values = np.zeros((width, *self.statistics[0].shape), pulled.dtype)
        by_rank = np.full((width, n_sites), self.unused)
        values[ranks, sites[order]] = pulled[order]
        by_rank[ranks, sites[order]] = first + slots[order]
        return [_Column(feature.component, values[r], by_rank[r]) for r in range(width)]

    def _pulls(self, term: EdgeTerm, feature: Feature) -> tuple[Host, Host, Host]:
        """For each end of each edge: its site, the edge's slot, and what it is sent."""
        _, n_sites, n_replicates = self.statistics.shape
        sites, slots, pulled = [], [], []
        for position, k in enumerate(self.model.graph.select(term.offsets)):
            edges = self.edges[k]
            for forward in (True, False):
                own, other = edges.heads, edges.tails
                if not forward:
                    own, other = other, own
                total = np.zeros((len(own), n_replicates), self.statistics.dtype)
                for pull in feature.pulls:
                    if (pull.edge_class, pull.forward) == (k, forward):
                        total += pull.factor * self.statistics[pull.statistic, other]
                sites.append(own)
                slots.append(edges.slots + position * n_sites)
                pulled.append(total)
        return np.concatenate(sites), np.concatenate(slots), np.concatenate(pulled)


def _chunks(
    features: list[BySite], offsets: Host, statistics: Host, weights: Host, dtype: str
) -> list[_Chunk]:
    """Equal chunks of the sites, which are filled up with sites of no weight."""
    n_sites, n_replicates = weights.shape
    limits.require(len(features) * weights.size, STORED_FEATURES, "stored features")
    n_chunks = n_threads() if weights.size > 4 * _BATCH else 1
    n_padded = math.ceil(n_sites / n_chunks) * n_chunks

    def stacked(rows: list[Host] | Host) -> Host:
        whole = np.zeros((n_padded, len(rows), n_replicates), dtype)
        for number, row in enumerate(rows):
            whole[:n_sites, number] = row
        return whole

    arrays = [stacked(features), stacked(offsets), stacked(statistics)]
    arrays.append(stacked([weights])[:, 0])
    pieces = zip(*(np.split(array, n_chunks) for array in arrays))
    with jax.enable_x64(True):
        return [_Chunk(*jax.device_put(piece)) for piece in pieces]


def _derivatives(design: Design, coefficients: Array) -> Array:
    return packed(design.derivatives(coefficients))


def _scores(design: Design, coefficients: Array) -> Array:
    return design.scores(coefficients)


@jax.jit(static_argnums=(0, 1))
def _map_sites(
    of_design: Callable[[Design, Array], Array],
    components: tuple[int, ...],
    family: AbstractFamily,
    chunk: _Chunk,
    coefficients: Float[Array, "sites columns"],
) -> Array:
    witness = coefficients[0, 0]
    widths = np.bincount(components, minlength=len(family.names))

    def of_site(pair: tuple[_Chunk, Array]) -> Array:
        site, own = pair
        design = Design(
            family,
            jnp.split(site.features, np.cumsum(widths)[:-1]),
            dict(enumerate(site.offsets)),
            lambda: tuple(site.statistics),
            site.weights,
            witness,
        )
        return of_design(design, own)

    n_sites, n_replicates = chunk.weights.shape
    together = n_sites
    if jax.default_backend() == "cpu":
        together = min(_BATCH // n_replicates, n_sites)
    results: Array = jax.lax.map(
        of_site, (chunk, coefficients), batch_size=together if together > 1 else None
    )
    return results
