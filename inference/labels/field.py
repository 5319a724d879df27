"""A finite-state model as arrays with a leading axis of labels."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Real, Shaped

from mixedstate.arrays import AnyArray, Shape, add_batch_axes, cast
from mixedstate.errors import ModelError
from mixedstate.families.categorical import AbstractFinite
from mixedstate.graphs.base import AbstractGraph
from mixedstate.label_table import LabelTable, scaled
from mixedstate.model import AutoModel
from mixedstate.natural import Matrix

UNROLLED_LABELS = 16
"""Up to this many labels, a loop over them is unrolled, which XLA vectorises best."""


class Coupling(NamedTuple):
    """The log potential of one class of edges, in one of two forms.

    The axes of the edges have length one where it is the same on every edge.

    Attributes:
        diagonal: For a Potts form, the log potential of equal labels, with axes
            (labels or 1, *edges). That of unequal labels is zero.
        table: Otherwise every entry, with axes (head's label, tail's label, *edges).
        scale: The factor on that table, with axes (*edges).
    """

    diagonal: Array | None = None
    table: Array | None = None
    scale: Array | None = None

    @classmethod
    def of(
        cls, family: AbstractFinite, beta: Matrix, table: LabelTable | None, ndim: int
    ) -> "Coupling":
        """The form that suits β and a table, where edges have `ndim` axes."""
        if table is None:
            return cls._of_products(family, beta, ndim)
        entries = jnp.moveaxis(table.entries, (-2, -1), (0, 1))
        if table.is_shared:
            entries = entries.reshape(*entries.shape, *[1] * ndim)
        scale = jnp.array(table.scale, jnp.float32, ndmin=ndim)
        coupling = cls(table=entries, scale=scale)
        if not beta:
            return coupling
        products = cls._of_products(family, beta, ndim)
        total = coupling.dense(family.n_labels) + products.dense(family.n_labels)
        return cls(table=total, scale=jnp.ones((1,) * ndim, jnp.float32))

    @classmethod
    def _of_products(
        cls, family: AbstractFinite, beta: Matrix, ndim: int
    ) -> "Coupling":
        entries = {
            (family.label_of(u), family.label_of(v)): value
            for (u, v), value in beta.items()
        }
        edges = jnp.broadcast_shapes((1,) * ndim, *map(jnp.shape, entries.values()))
        labels = range(family.n_labels)

        def entry(head: int, tail: int) -> Array:
            return jnp.broadcast_to(entries.get((head, tail), jnp.float32(0)), edges)

        def row(head: int) -> Array:
            return jnp.stack([entry(head, tail) for tail in labels])

        if any(head != tail for head, tail in entries):
            table = jnp.stack([row(head) for head in labels])
            return cls(table=table, scale=jnp.ones((1,) * ndim, jnp.float32))
        # One term that serves every label leaves the same object in every entry, which
        # can be seen even when its value is traced.
        if all(entries.get((k, k)) is entries.get((0, 0)) for k in labels):
            return cls(diagonal=entry(0, 0)[None])
        return cls(diagonal=jnp.stack([entry(k, k) for k in labels]))

    def reversed(self) -> "Coupling":
        """The same with head and tail exchanged."""
        if self.table is None:
            return self
        return self._replace(table=self.table.swapaxes(0, 1))

    def dense(self, n_labels: int) -> Float[Array, "labels labels ..."]:
        """Every entry, times its scale."""
        if self.diagonal is not None:
            equal = jnp.eye(n_labels, dtype=bool)
            equal = equal.reshape(*equal.shape, *[1] * (self.diagonal.ndim - 1))
            return jnp.where(equal, self.diagonal[None], 0)
        assert self.table is not None
        assert self.scale is not None
        return jnp.asarray(scaled(self.table, self.scale[None, None]))

    def masked(self, kept: Bool[AnyArray, "*edges"]) -> "Coupling":
        """The same on the edges that are kept, and zero on the others."""

        def zeroed(part: Array) -> Array:
            return part * add_batch_axes(kept, part).astype(part.dtype)

        if self.diagonal is not None:
            return Coupling(diagonal=zeroed(self.diagonal))
        assert self.scale is not None
        return self._replace(scale=zeroed(self.scale))

    def at(
        self, heads: Int[AnyArray, "*edges"], tails: Int[AnyArray, "*edges"]
    ) -> Float[Array, "..."]:
        """The log potential of each edge, given the labels at its ends."""
        if self.diagonal is not None:
            return jnp.where(heads == tails, pick(self.diagonal, heads), 0)
        assert self.table is not None
        assert self.scale is not None
        n_labels = len(self.table)
        by_pair = self.table.reshape(-1, *self.table.shape[2:])
        return jnp.asarray(scaled(pick(by_pair, heads * n_labels + tails), self.scale))


class LabelField(NamedTuple):
    """The log potentials of a finite family. Absent sites are flat and uncoupled.

    Attributes:
        graph: The model's graph.
        unary: The log potential of each label at each site.
        couplings: That of each class of edges.
    """

    graph: AbstractGraph
    unary: Float[Array, "labels *sites"]
    couplings: tuple[Coupling, ...]

    @classmethod
    def of(cls, model: AutoModel, shape: Shape) -> "LabelField":
        """The arrays of a model, in float32."""
        family = finite_family(model)
        graph = model.graph
        natural = cast(model, "float32").natural_parameters()
        zero = jnp.zeros((), jnp.float32)
        alpha = tuple(natural.alpha.get(u, zero) for u in range(len(family.names)))
        logits = [jnp.asarray(logit, jnp.float32) for logit in family.logits(alpha)]
        unary = jnp.stack([jnp.broadcast_to(logit, shape) for logit in logits])
        couplings = [
            Coupling.of(family, beta, natural.tables.get(k), len(shape))
            for k, beta in enumerate(natural.beta)
        ]

        if graph.mask is not None:
            unary = jnp.where(graph.mask[None], unary, 0)
            for k, coupling in enumerate(couplings):
                head_exists, tail_exists = graph.ends(k, graph.mask)
                couplings[k] = coupling.masked(head_exists & tail_exists)
        return cls(graph, unary, tuple(couplings))

    @property
    def shape(self) -> Shape:
        """The shape of the sites."""
        return self.unary.shape[1:]

    def is_edge(self, k: int) -> Bool[Array, "*edges"]:
        """Which entries of a per-edge array of class k do not cross a free boundary."""
        _, has_tail = self.graph.ends(k, jnp.ones(self.shape, bool))
        return jnp.asarray(has_tail)

    def log_potentials(self, labels: Int[Array, "*sites"]) -> list[Array]:
        """The log potential of each site, and then of each edge, class by class."""
        potentials = [pick(self.unary, labels)]
        for k, coupling in enumerate(self.couplings):
            heads, tails = self.graph.ends(k, labels)
            on_edges = coupling.at(heads, tails)
            potentials.append(jnp.where(self.is_edge(k), on_edges, 0))
        return potentials

    def energy(self, labels: Int[Array, "*sites"]) -> Float[Array, ""]:
        """The negative log density of a labelling, up to log Z."""
        return -jnp.asarray(sum(part.sum() for part in self.log_potentials(labels)))

    def start(self, init: Real[Array, "*sites"] | None) -> Int[Array, "*sites"]:
        """The given labels where they are allowed, and elsewhere the best unary."""
        best = self.unary.argmax(0).astype(jnp.int32)
        if init is None:
            return best
        given = jnp.maximum(init, 0).astype(jnp.int32)
        allowed = (init >= 0) & (pick(self.unary, given) > -jnp.inf)
        return jnp.where(allowed, given, best)

    def output(self, labels: Int[Array, "*sites"]) -> Int[Array, "*sites"]:
        """The labels, with −1 at absent sites."""
        if self.graph.mask is None:
            return labels
        return jnp.where(self.graph.mask, labels, -1)


def finite_family(model: AutoModel) -> AbstractFinite:
    """The model's family, which must be finite."""
    if not isinstance(model.family, AbstractFinite):
        raise ModelError(
            "this needs a finite family such as Categorical, "
            f"not {type(model.family).__name__}"
        )
    return model.family


def pick(
    stack: Shaped[Array, "labels ..."], index: Int[AnyArray, "..."]
) -> Shaped[Array, "..."]:
    """stack[index[i], i] at every i. A few selections are faster than a gather."""
    if len(stack) > UNROLLED_LABELS:
        return jnp.take_along_axis(stack, index[None], 0, mode="promise_in_bounds")[0]
    chosen = stack[0]
    for label in range(1, len(stack)):
        chosen = jnp.where(index == label, stack[label], chosen)
    return chosen
