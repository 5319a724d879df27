"""A model restricted to some of its sites, given the values at the rest."""

import math
from typing import NamedTuple

import jax
import numpy as np

from mixedstate.arrays import Host, Shape
from mixedstate.families.base import AbstractFamily
from mixedstate.graphs.graph import Graph
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm, SiteTerm, Term


class Restriction(NamedTuple):
    """The conditional law of the free sites, written out site by site and edge by edge in float64.

    Attributes:
        alpha: Shape (sites, statistics); it includes the pull of the clamped neighbours.
        pairs: The (head, tail) of each edge between free sites.
        beta: For each (u, v) that is not structurally zero, its value on each of those edges.
    """

    family: AbstractFamily
    alpha: Host
    pairs: Host
    beta: dict[tuple[int, int], Host]

    @classmethod
    def of(cls, model: AutoModel, values: Host | None, free: Host) -> "Restriction":
        """Restrict to where `free`, of shape (replicates, *sites), is true. Replicates become components."""
        family, shape, count = model.family, free.shape[1:], len(free)
        natural = jax.tree.map(
            lambda a: np.asarray(a, float), model.natural_parameters()
        )
        free = free.reshape(count, -1)
        numbers = np.cumsum(free).reshape(free.shape) - 1
        alpha = np.zeros((int(free.sum()), len(family.names)))
        for u, value in natural.alpha.items():
            alpha[:, u] = np.broadcast_to(np.ravel(value), free.shape)[free]
        flat = (
            None
            if values is None
            else values.reshape(count, math.prod(shape), *family.event_shape)
        )
        pairs, inner = [], []
        for k, matrix in enumerate(natural.beta):
            *ends, slots = model.graph.edges(k, shape)
            both = free[:, ends[0]] & free[:, ends[1]]
            rows, edges = np.nonzero(both)
            pairs.append(np.column_stack([numbers[rows, end[edges]] for end in ends]))
            inner.append({uv: _on(value, slots[edges]) for uv, value in matrix.items()})
            for side in (0, 1) if flat is not None else ():
                rows, edges = np.nonzero(free[:, ends[side]] & ~both)
                statistics = host_statistics(family, flat[rows, ends[1 - side][edges]])  # type: ignore[index]
                for uv, value in matrix.items():
                    pull = _on(value, slots[edges]) * statistics[:, uv[1 - side]]
                    alpha[:, uv[side]] += np.bincount(
                        numbers[rows, ends[side][edges]], pull, len(alpha)
                    )
        used = sorted({uv for matrix in inner for uv in matrix})
        beta = {
            uv: np.concatenate(
                [m.get(uv, np.zeros(len(p))) for m, p in zip(inner, pairs)]
            )
            for uv in used
        }
        return cls(family, alpha, np.concatenate(pairs), beta)

    @classmethod
    def whole(cls, model: AutoModel, shape: Shape) -> "Restriction":
        """Every site that exists."""
        return cls.of(model, None, existing(model, shape)[None])

    def matrices(self) -> Host:
        """β with shape (edges, statistics, statistics)."""
        dense = np.zeros((len(self.pairs), *[len(self.family.names)] * 2))
        for (u, v), value in self.beta.items():
            dense[:, u, v] = value
        return dense

    def model(self) -> AutoModel:
        """The same law as a model on a graph."""
        names = self.family.names
        terms: list[Term] = [
            SiteTerm(u, u, value, shared=False) for u, value in zip(names, self.alpha.T)
        ]
        for (u, v), value in self.beta.items():
            terms.append(
                EdgeTerm(f"{u},{v}", (names[u], names[v]), value, shared=False)
            )
        return AutoModel(
            self.family, Graph.from_edges(self.pairs, len(self.alpha)), terms
        )


def existing(model: AutoModel, shape: Shape) -> Host:
    """Which sites exist."""
    return (
        np.ones(shape, bool)
        if model.graph.mask is None
        else np.asarray(model.graph.mask)
    )


def host_statistics(family: AbstractFamily, values: Host) -> Host:
    """S(x) in float64 along a new last axis, for a flat list of values."""
    size = max(
        2 ** math.ceil(math.log2(len(values) + 1)), 4096
    )  # few sizes, so few compilations
    padded = np.full((size, *values.shape[1:]), family.vacant)
    padded[: len(values)] = values
    with jax.enable_x64(True):
        return np.stack(_statistics(family, padded), axis=-1)[: len(values)]


_statistics = jax.jit(AbstractFamily.site_statistics)


def _on(value: Host, slots: Host) -> Host:
    return value.ravel()[slots] if value.ndim else np.full(len(slots), value)
