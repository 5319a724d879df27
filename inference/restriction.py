"""A model restricted to some of its sites, given the values at the rest."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Real

from mixedstate.arrays import Host, Numeric, Shape
from mixedstate.families.base import AbstractFamily
from mixedstate.graphs.base import Edges
from mixedstate.graphs.graph import Graph
from mixedstate.label_table import LabelTable, scaled
from mixedstate.model import AutoModel
from mixedstate.natural import Matrix, NaturalParameters, transposed
from mixedstate.terms import EdgeTerm, SiteTerm, Term

# A list of values is padded to a power of two that is at least this, so that a family's
# methods compile for few sizes.
_SMALLEST_BATCH = 4096


class EdgeTables(NamedTuple):
    """The log potential scale · entries[which, head's label, tail's label] by edge."""

    entries: Float[Host, "tables labels labels"]
    which: Int[Host, " edges"]
    scale: Float[Host, " edges"]

    @classmethod
    def of(cls, table: LabelTable, slots: Int[Host, " edges"]) -> "EdgeTables":
        """The tables of some edges of one class."""
        entries = np.reshape(table.entries, (-1, *table.entries.shape[-2:]))
        scale = _on_edges(table.scale, slots)
        if table.is_shared:
            return cls(entries, np.zeros_like(slots), scale)
        return cls(entries[slots], np.arange(len(slots)), scale)

    @classmethod
    def one_for_each(cls, entries: Float[Host, "edges labels labels"]) -> "EdgeTables":
        """Edges that each have their own table."""
        return cls(entries, np.arange(len(entries)), np.ones(len(entries)))

    @classmethod
    def joined(cls, parts: Sequence["EdgeTables"]) -> "EdgeTables":
        """One list of edges from several, which share their tables if those agree."""
        scale = np.concatenate([part.scale for part in parts])
        first = parts[0].entries
        if all(np.array_equal(part.entries, first) for part in parts):
            return cls(first, np.concatenate([part.which for part in parts]), scale)
        starts = np.cumsum([0] + [len(part.entries) for part in parts])
        which = [part.which + start for part, start in zip(parts, starts)]
        entries = np.concatenate([part.entries for part in parts])
        return cls(entries, np.concatenate(which), scale)

    def of_edges(self, edges: Int[Host, " chosen"]) -> "EdgeTables":
        """The tables of some of the edges."""
        return EdgeTables(self.entries, self.which[edges], self.scale[edges])

    def at(
        self, heads: Int[Host, " edges"], tails: Int[Host, " edges"]
    ) -> Float[Host, " edges"]:
        """The log potential of each edge, given the labels at its ends."""
        n_labels = self.entries.shape[1]
        # One flat index is several times faster than three.
        entries = self.entries.take((self.which * n_labels + heads) * n_labels + tails)
        if self.entries.min() > -np.inf:
            return np.asarray(entries * self.scale)
        return np.asarray(scaled(entries, self.scale))

    def dense(self, edges: Any = slice(None)) -> Float[Host, "*edges labels labels"]:
        """The whole table of one edge, of several, or by default of all."""
        scale = np.asarray(self.scale[edges])[..., None, None]
        return np.asarray(scaled(self.entries[self.which[edges]], scale))


class Restriction(NamedTuple):
    """The conditional law of the free sites, site by site and edge by edge in float64.

    Attributes:
        family: The law of one site.
        alpha: αᵢ + Σⱼ βᵢⱼ S(xⱼ) at each free site i, over its clamped neighbours j.
        coordinates: The position of each free site within its field.
        pairs: The (head, tail) of each edge between free sites.
        beta: For each (u, v) that is not structurally zero, its value on those edges.
        tables: The part of β that is held as tables, if any is.
    """

    family: AbstractFamily
    alpha: Float[Host, "sites statistics"]
    coordinates: Int[Host, "sites axes"]
    pairs: Int[Host, "edges 2"]
    beta: dict[tuple[int, int], Host]
    tables: EdgeTables | None = None

    @classmethod
    def of(
        cls,
        model: AutoModel,
        values: Real[Host, "replicates ..."] | None,
        free: Bool[Host, "replicates *sites"],
    ) -> "Restriction":
        """The law of the sites where `free` is true, numbered in row-major order.

        Replicates become separate components of one graph. Without `values`, the sites
        that are not free count as absent.
        """
        family = model.family
        shape = free.shape[1:]
        natural = jax.tree.map(
            lambda leaf: np.asarray(leaf, float),
            model.explicit(shape).natural_parameters(),
        )
        sites = _Sites.of(family, values, free)

        alpha = np.zeros((int(free.sum()), len(family.names)))
        for u, value in natural.alpha.items():
            alpha[:, u] = np.broadcast_to(value, free.shape)[free]

        pairs_by_class = []
        slots_by_class = []
        for k, matrix in enumerate(natural.beta):
            edges = model.graph.edges(k, shape)
            both_free = sites.free[:, edges.heads] & sites.free[:, edges.tails]
            replicate, edge = np.nonzero(both_free)
            heads = sites.numbers[replicate, edges.heads[edge]]
            tails = sites.numbers[replicate, edges.tails[edge]]
            pairs_by_class.append(np.column_stack([heads, tails]))
            slots_by_class.append(edges.slots[edge])

            reverse = Edges(edges.tails, edges.heads, edges.slots)
            table = natural.tables.get(k)
            sites.add_clamped_tails(alpha, edges, matrix, table, both_free)
            if table is not None:
                table = table.transposed()
            sites.add_clamped_tails(
                alpha, reverse, transposed(matrix), table, both_free
            )

        pairs = np.concatenate(pairs_by_class)
        beta = _beta_on_edges(natural, slots_by_class)
        tables = _tables_on_edges(natural, slots_by_class)
        coordinates = np.argwhere(free)[:, 1:]
        return cls(family, alpha, coordinates, pairs, beta, tables)

    @classmethod
    def whole(cls, model: AutoModel, shape: Shape) -> "Restriction":
        """The law of every site that exists."""
        return cls.of(model, None, existing(model, shape)[None])

    @property
    def shape(self) -> Shape:
        """The shape of the sites of `model()`."""
        return (len(self.alpha),)

    def among(self, kept: Bool[Host, " sites"]) -> "Restriction":
        """The law of some sites that no edge joins to the others."""
        edges = np.flatnonzero(kept[self.pairs[:, 0]])
        numbers = np.cumsum(kept) - 1
        return Restriction(
            self.family,
            self.alpha[kept],
            self.coordinates[kept],
            numbers[self.pairs[edges]],
            {uv: value[edges] for uv, value in self.beta.items()},
            None if self.tables is None else self.tables.of_edges(edges),
        )

    def matrices(self) -> Float[Host, "edges statistics statistics"]:
        """The whole matrix β of each edge."""
        n_statistics = len(self.family.names)
        dense = np.zeros((len(self.pairs), n_statistics, n_statistics))
        for (u, v), value in self.beta.items():
            dense[:, u, v] = value
        if self.tables is not None:
            dense += self.tables.dense()
        return dense

    def model(self) -> AutoModel:
        """The same law as a model on a graph."""
        names = self.family.names
        terms: list[Term] = []
        for name, value in zip(names, self.alpha.T):
            terms.append(SiteTerm(name, name, value, shared=False))
        for (u, v), value in self.beta.items():
            pair = (names[u], names[v])
            terms.append(EdgeTerm(f"{u},{v}", pair, value, shared=False))
        if self.tables is not None and len(self.pairs):
            entries, which, scale = self.tables
            table = entries[0] if len(entries) == 1 else entries[which]
            terms.append(EdgeTerm("table", value=scale, table=table, shared=False))
        graph = Graph.from_edges(self.pairs, len(self.alpha))
        return AutoModel(self.family, graph, terms)


class _Sites(NamedTuple):
    """Replicates with their sites along one axis, and the number of each free site."""

    family: AbstractFamily
    values: Real[Host, "replicates sites *event"] | None
    free: Bool[Host, "replicates sites"]
    numbers: Int[Host, "replicates sites"]

    @classmethod
    def of(cls, family: AbstractFamily, values: Host | None, free: Host) -> "_Sites":
        free = free.reshape(len(free), -1)
        if values is not None:
            values = values.reshape(*free.shape, *family.event_shape)
        numbers = np.cumsum(free).reshape(free.shape) - 1
        return cls(family, values, free, numbers)

    def add_clamped_tails(
        self,
        alpha: Host,
        edges: Edges,
        beta: Matrix,
        table: LabelTable | None,
        both_free: Host,
    ) -> None:
        """Add β·S(tail) to the α of each free head whose tail is clamped, in place."""
        if self.values is None:
            return
        replicate, edge = np.nonzero(self.free[:, edges.heads] & ~both_free)
        heads = self.numbers[replicate, edges.heads[edge]]
        clamped_values = self.values[replicate, edges.tails[edge]]
        statistics = host_statistics(self.family, clamped_values)
        for (u, v), value in beta.items():
            products = _on_edges(value, edges.slots[edge]) * statistics[:, v]
            alpha[:, u] += np.bincount(heads, products, len(alpha))
        if table is not None:
            entries, which, scale = EdgeTables.of(table, edges.slots[edge])
            labels = clamped_values.astype(int)
            # An absent tail has the label −1, and no effect.
            scale = np.where(labels < 0, 0, scale)
            np.add.at(alpha, heads, scaled(entries[which, :, labels], scale[:, None]))


def _beta_on_edges(
    natural: NaturalParameters, slots_by_class: list[Host]
) -> dict[tuple[int, int], Host]:
    """Each entry of β on some edges of each class."""
    # One term puts the same object in many entries, which then share one array too.
    arrays: dict[tuple[int, ...], Host] = {}
    beta = {}
    for uv in sorted(set().union(*natural.beta)):
        values = [matrix.get(uv, 0.0) for matrix in natural.beta]
        identity = tuple(map(id, values))
        if identity not in arrays:
            by_class = list(map(_on_edges, values, slots_by_class))
            arrays[identity] = np.concatenate(by_class)
        beta[uv] = arrays[identity]
    return beta


def _tables_on_edges(
    natural: NaturalParameters, slots_by_class: list[Host]
) -> EdgeTables | None:
    """The tables of some edges of each class."""
    if not natural.tables:
        return None
    n_labels = next(iter(natural.tables.values())).entries.shape[-1]
    no_table = LabelTable(np.zeros((n_labels, n_labels)), 0.0)
    parts = [
        EdgeTables.of(natural.tables.get(k, no_table), slots)
        for k, slots in enumerate(slots_by_class)
    ]
    return EdgeTables.joined(parts)


def existing(model: AutoModel, shape: Shape) -> Bool[Host, "*sites"]:
    """Which sites exist."""
    if model.graph.mask is None:
        return np.ones(shape, bool)
    return np.asarray(model.graph.mask)


def on_all_sites(model: AutoModel, shape: Shape, values: Host, fill: float) -> Host:
    """Spread rows for the existing sites over the field, with `fill` elsewhere."""
    field = np.full((*shape, *values.shape[1:]), fill, float)
    field[existing(model, shape)] = values
    return field


def host_statistics(
    family: AbstractFamily, values: Real[Host, "values *event"]
) -> Float[Host, "values statistics"]:
    """S(x) in float64, for a flat list of values."""
    with jax.enable_x64(True):
        statistics = _site_statistics(family, _padded(family, values))
        return np.stack(statistics, axis=-1)[: len(values)]


def host_log_base_measure(
    family: AbstractFamily, values: Real[Host, "values *event"]
) -> Float[Host, " values"]:
    """log k(x) in float64, for a flat list of values."""
    with jax.enable_x64(True):
        log_measure = _log_base_measure(family, _padded(family, values))
        return np.asarray(log_measure)[: len(values)]


def _padded(family: AbstractFamily, values: Real[Host, "values *event"]) -> Host:
    size = max(2 ** math.ceil(math.log2(len(values) + 1)), _SMALLEST_BATCH)
    padded = np.full((size, *values.shape[1:]), family.vacant)
    padded[: len(values)] = values
    return padded


_site_statistics = jax.jit(AbstractFamily.site_statistics)


@jax.jit
def _log_base_measure(
    family: AbstractFamily, values: Float[Array, "values *event"]
) -> Float[Array, " values"]:
    log_measure = jnp.asarray(family.log_base_measure(values), float)
    return jnp.broadcast_to(log_measure, len(values))


def _on_edges(value: Numeric, slots: Int[Host, " edges"]) -> Float[Host, " edges"]:
    """One entry of β on some edges, whether or not all edges share it."""
    if np.ndim(value):
        return np.asarray(np.ravel(value)[slots])
    return np.full(len(slots), value)
