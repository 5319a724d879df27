"""A finite-state model as arrays with a leading axis of labels."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mixedstate.arrays import Numeric, Shape, cast
from mixedstate.errors import ModelError
from mixedstate.families.categorical import AbstractFinite
from mixedstate.graphs.base import AbstractGraph
from mixedstate.model import AutoModel
from mixedstate.terms import Matrix


class Coupling(NamedTuple):
    """The log potential of one class of edges. Edge axes have length 1 where it is the same everywhere.

    Attributes:
        agree: For a Potts shape, what equal labels gain, with axes (label or 1, *edges).
        table: Otherwise every entry, with axes (head's label, tail's label, *edges).
    """

    agree: Array | None = None
    table: Array | None = None

    def reversed(self) -> "Coupling":
        """The same with head and tail exchanged."""
        return self if self.table is None else Coupling(table=self.table.swapaxes(0, 1))

    def at(self, heads: Numeric, tails: Numeric) -> Array:
        """The log potential of each edge, given its labels."""
        shape = jnp.broadcast_shapes(jnp.shape(heads), jnp.shape(tails))
        if self.agree is not None:
            return jnp.where(
                heads == tails, pick(self.agree, jnp.broadcast_to(heads, shape)), 0
            )
        assert self.table is not None
        return pick(
            self.table.reshape(-1, *self.table.shape[2:]),
            heads * len(self.table) + tails,
        )


class LabelField(NamedTuple):
    """Log potentials, with `unary` on axes (label, *sites). Absent sites are flat and uncoupled."""

    graph: AbstractGraph
    unary: Array
    couplings: tuple[Coupling, ...]

    @classmethod
    def of(cls, model: AutoModel, shape: Shape) -> "LabelField":
        """The arrays of a model, in float32."""
        family, graph = finite_family(model), model.graph
        natural = cast(model, "float32").natural_parameters()
        zero = jnp.zeros((), jnp.float32)
        logits = family.logits(
            tuple(natural.alpha.get(u, zero) for u in range(len(family.names)))
        )
        unary = jnp.stack([jnp.broadcast_to(logit, shape) for logit in logits]).astype(
            jnp.float32
        )
        couplings = [_coupling(family, matrix, len(shape)) for matrix in natural.beta]
        if graph.mask is not None:
            unary = jnp.where(graph.mask, unary, 0)
            for k, (agree, table) in enumerate(couplings):
                both = jnp.logical_and(*graph.ends(k, graph.mask))
                couplings[k] = Coupling(
                    *(None if part is None else part * both for part in (agree, table))
                )
        return cls(graph, unary, tuple(couplings))

    def real_edges(self, k: int) -> Array:
        """Which entries of a per-edge array of class k are edges, and not beyond a boundary."""
        return jnp.asarray(self.graph.ends(k, jnp.ones(self.unary.shape[1:], bool))[1])

    def local_gains(self, labels: Array) -> list[Array]:
        """The log potential of each site, then of each class of edges."""
        edges = (
            c.at(*self.graph.ends(k, labels)) * self.real_edges(k)
            for k, c in enumerate(self.couplings)
        )
        return [pick(self.unary, labels), *edges]

    def energy(self, labels: Array) -> Array:
        """The negative log density of a labelling, up to log Z."""
        return -jnp.asarray(sum(gains.sum() for gains in self.local_gains(labels)))

    def start(self, init: Array | None) -> Array:
        """The given labels where they are allowed, and elsewhere each site's own best."""
        best = self.unary.argmax(0).astype(jnp.int32)
        if init is None:
            return best
        given = jnp.maximum(init, 0).astype(jnp.int32)
        return jnp.where(
            (init >= 0) & (pick(self.unary, given) > -jnp.inf), given, best
        )

    def output(self, labels: Array) -> Array:
        """Labels with −1 at absent sites."""
        return (
            labels
            if self.graph.mask is None
            else jnp.where(self.graph.mask, labels, -1)
        )


def finite_family(model: AutoModel) -> AbstractFinite:
    """The model's family, which must be finite."""
    if not isinstance(model.family, AbstractFinite):
        raise ModelError(
            f"this needs a finite family such as Categorical, not {type(model.family).__name__}"
        )
    return model.family


def pick(stack: Array, index: Array) -> Array:
    """stack[index[i], i] at every i. A few selections are faster than a gather."""
    if len(stack) > 16:
        return jnp.take_along_axis(stack, index[None], 0, mode="promise_in_bounds")[0]
    chosen = stack[0]
    for label in range(1, len(stack)):
        chosen = jnp.where(index == label, stack[label], chosen)
    return chosen


def _coupling(family: AbstractFinite, matrix: Matrix, ndim: int) -> Coupling:
    entries = {
        (family.label_of(u), family.label_of(v)): value
        for (u, v), value in matrix.items()
    }
    shape, labels = (
        jnp.broadcast_shapes((1,) * ndim, *map(jnp.shape, entries.values())),
        range(family.n_labels),
    )

    def entry(a: int, b: int) -> Array:
        return jnp.broadcast_to(entries.get((a, b), jnp.float32(0)), shape)

    if any(a != b for a, b in entries):
        return Coupling(
            table=jnp.stack([jnp.stack([entry(a, b) for b in labels]) for a in labels])
        )
    uniform = all(entries.get((a, a)) is entries.get((0, 0)) for a in labels)
    return Coupling(
        agree=jnp.stack([entry(a, a) for a in (labels[:1] if uniform else labels)])
    )
