"""A model restricted to some of its sites, given the values at the rest."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Real

from mixedstate.arrays import Host, Numeric, Shape
from mixedstate.families.base import AbstractFamily
from mixedstate.graphs.base import Edges
from mixedstate.graphs.graph import Graph
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm, Matrix, SiteTerm, Term, transposed

# `host_statistics` pads its input to a power of two that is at least this, so that it
# compiles for few sizes.
_SMALLEST_BATCH = 4096


class Restriction(NamedTuple):
    """The conditional law of the free sites, site by site and edge by edge in float64.

    Attributes:
        family: The law of one site.
        alpha: αᵢ + Σⱼ βᵢⱼ S(xⱼ) at each free site i, over its clamped neighbours j.
        pairs: The (head, tail) of each edge between free sites.
        beta: For each (u, v) that is not structurally zero, its value on those edges.
    """

    family: AbstractFamily
    alpha: Float[Host, "sites statistics"]
    pairs: Int[Host, "edges 2"]
    beta: dict[tuple[int, int], Host]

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
        natural = jax.tree.map(
            lambda leaf: np.asarray(leaf, float), model.natural_parameters()
        )
        shape = free.shape[1:]
        sites = _Sites.of(family, values, free)

        alpha = np.zeros((int(free.sum()), len(family.names)))
        for u, value in natural.alpha.items():
            alpha[:, u] = np.broadcast_to(np.ravel(value), sites.free.shape)[sites.free]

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
            sites.add_clamped_tails(alpha, edges, matrix, both_free)
            sites.add_clamped_tails(alpha, reverse, transposed(matrix), both_free)

        beta = {}
        for uv in sorted(set().union(*natural.beta)):
            by_class = [
                _on_edges(matrix.get(uv, 0.0), slots)
                for matrix, slots in zip(natural.beta, slots_by_class)
            ]
            beta[uv] = np.concatenate(by_class)
        return cls(family, alpha, np.concatenate(pairs_by_class), beta)

    @classmethod
    def whole(cls, model: AutoModel, shape: Shape) -> "Restriction":
        """The law of every site that exists."""
        return cls.of(model, None, existing(model, shape)[None])

    def matrices(self) -> Float[Host, "edges statistics statistics"]:
        """The whole matrix β of each edge."""
        n_statistics = len(self.family.names)
        dense = np.zeros((len(self.pairs), n_statistics, n_statistics))
        for (u, v), value in self.beta.items():
            dense[:, u, v] = value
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
        self, alpha: Host, edges: Edges, beta: Matrix, both_free: Host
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


def existing(model: AutoModel, shape: Shape) -> Bool[Host, "*sites"]:
    """Which sites exist."""
    if model.graph.mask is None:
        return np.ones(shape, bool)
    return np.asarray(model.graph.mask)


def host_statistics(
    family: AbstractFamily, values: Real[Host, "values *event"]
) -> Float[Host, "values statistics"]:
    """S(x) in float64, for a flat list of values."""
    size = max(2 ** math.ceil(math.log2(len(values) + 1)), _SMALLEST_BATCH)
    padded = np.full((size, *values.shape[1:]), family.vacant)
    padded[: len(values)] = values
    with jax.enable_x64(True):
        return np.stack(_site_statistics(family, padded), axis=-1)[: len(values)]


_site_statistics = jax.jit(AbstractFamily.site_statistics)


def _on_edges(value: Numeric, slots: Int[Host, " edges"]) -> Float[Host, " edges"]:
    """One entry of β on some edges, whether or not all edges share it."""
    if np.ndim(value):
        return np.asarray(np.ravel(value)[slots])
    return np.full(len(slots), value)
