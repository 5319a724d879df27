"""Alpha-expansion.

A move offers one label to every site. JAX builds each move and settles most of its
sites, and the host cuts the rest.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Int8, PRNGKeyArray, Real

from mixedstate.arrays import AnyArray, Host, Shape
from mixedstate.graphs.base import AbstractGraph
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.labels.field import LabelField, pick
from mixedstate.inference.labels.moves import edge_changes, minimum_cut
from mixedstate.inference.results import Mode
from mixedstate.inference.structure import forbids_pairs, softened
from mixedstate.inference.tracing import on_host
from mixedstate.model import AutoModel

# What is known about a site in a move. The values also serve as signs.
_KEEP = -1
_UNDECIDED = 0
_SWITCH = 1


@dataclasses.dataclass(frozen=True)
class GraphCut:
    """Alpha-expansion: a minimum cut decides which sites take each label in turn.

    With two labels that attract, the result is the global optimum. A pair that a cut
    cannot represent is replaced by an upper bound that is tight at the current labels,
    so the energy never rises. The cuts run on the host, outside `jit`.

    Args:
        cycles: The most passes over the labels.
        tolerance: A move must lower the energy by this share of the total size of its
            changes, so that rounding alone never passes for a gain.
        min_decided: Before each cut, passes over the field decide the sites whose
            choice is certain. They stop once one decides no more than this share of the
            sites. It affects only the speed.
    """

    cycles: int = 50
    tolerance: float = 1e-6
    min_decided: float = 0.005
    guarantee: ClassVar[Guarantee] = Guarantee.MONOTONE

    def mode(
        self,
        model: AutoModel,
        shape: Shape,
        key: PRNGKeyArray | None = None,
        init: Real[AnyArray, "*sites"] | None = None,
    ) -> Mode:
        """Expand labels until none lowers the energy, from `init` or the best unary."""
        with on_host(self, (model, init)):
            return self._expand(model, shape, init)

    def _expand(self, model: AutoModel, shape: Shape, init: AnyArray | None) -> Mode:
        true_field, labels = _prepare(shape, model, init)
        field = true_field
        if forbids_pairs(model):
            field, _ = _prepare(shape, softened(model, shape), init)
        edges = jax.device_get(_numbered_edges(field))
        n_labels = len(field.unary)
        moves = 0
        # The labels that cannot improve the current labelling. That includes the one
        # which produced it.
        n_exhausted = 0
        while n_exhausted < n_labels and moves < self.cycles * n_labels:
            label = moves % n_labels
            move = jax.device_get(_reduced_move(self.min_decided, field, labels, label))
            switch = _best_switches(move, edges)
            moves += 1
            n_exhausted += 1
            if switch.any():
                labels, improved = _accept(
                    self.tolerance, field, labels, label, switch.reshape(shape)
                )
                if improved:
                    n_exhausted = 1
        state, energy, is_submodular = jax.device_get(_finish(true_field, labels))
        converged = n_exhausted >= n_labels
        bound = float(energy) if converged and is_submodular else -math.inf
        return Mode(state, float(energy), bound, converged=converged, steps=moves)


class _Move(NamedTuple):
    """An expansion move, reduced to its undecided sites.

    Attributes:
        decisions: Whether each site keeps its label, switches or is undecided.
        costs: What switching costs an undecided site, given its decided neighbours.
        capacities: For each class of edges, the capacities between undecided sites.
    """

    decisions: Int8[AnyArray, "*sites"]
    costs: Float[AnyArray, "*sites"]
    capacities: Sequence[AnyArray]


class _Reduction(NamedTuple):
    """The decisions so far, and how many sites the last two passes left undecided."""

    decisions: Int8[Array, "*sites"]
    n_undecided: Int[Array, ""]
    n_undecided_before: Int[Array, ""]


@functools.partial(jax.jit, static_argnames="shape")
def _prepare(
    shape: Shape, model: AutoModel, init: Array | None
) -> tuple[LabelField, Array]:
    field = LabelField.of(model, shape)
    return field, field.start(init)


@jax.jit
def _finish(field: LabelField, labels: Array) -> tuple[Array, Array, Array]:
    """The result, its energy, and whether cuts are sure to find the optimum."""
    is_submodular = jnp.asarray(len(field.unary) <= 2)
    if len(field.unary) == 2:
        for coupling in field.couplings:
            table = coupling.dense(2)
            is_submodular &= jnp.all(
                table[0, 0] + table[1, 1] >= table[0, 1] + table[1, 0]
            )
    return field.output(labels), field.energy(labels), is_submodular


@jax.jit
def _numbered_edges(field: LabelField) -> list[tuple[Array, Array]]:
    """For each class, the numbers of the sites at its edges' heads and tails."""
    numbers = jnp.arange(field.unary[0].size, dtype=jnp.int32).reshape(field.shape)
    edges = []
    for k in range(len(field.couplings)):
        heads, tails = field.graph.ends(k, numbers)
        edges.append((heads.ravel(), tails.ravel()))
    return edges


def _expansion(
    field: LabelField, labels: Int[Array, "*sites"], label: Int[Array, ""]
) -> tuple[Float[Array, "*sites"], list[Array]]:
    """The costs and the capacities of the move that offers `label`."""
    costs = pick(field.unary, labels) - field.unary[label]
    capacities = []
    for k, coupling in enumerate(field.couplings):
        heads, tails = field.graph.ends(k, labels)
        offered = jnp.full_like(heads, label)
        changes = edge_changes(
            neither=coupling.at(heads, tails),
            head_only=coupling.at(offered, tails),
            tail_only=coupling.at(heads, offered),
            both=coupling.at(offered, offered),
        )
        exists = field.is_edge(k).astype(costs.dtype)
        # A cut cannot represent a negative capacity. Raising it to zero gives an upper
        # bound on the energy that is tight when nothing switches.
        capacities.append(jnp.maximum(changes.capacities, 0) * exists)
        head_costs = changes.head_costs * exists
        tail_costs = changes.tail_costs * exists
        costs += field.graph.collect(k, head_costs, tail_costs)
    return costs, capacities


@functools.partial(jax.jit, static_argnames="min_decided")
def _reduced_move(
    min_decided: float, field: LabelField, labels: Array, label: Array
) -> _Move:
    """The move that offers `label`, without the sites whose choice is certain.

    This is dead-end elimination. A site keeps its label if switching would not pay even
    with all its undecided neighbours switching too. It switches if that pays even with
    none of them switching. Each decision may settle the site's neighbours in turn.
    """
    costs, capacities = _expansion(field, labels, label)

    def switching_cost(signs: Array) -> Array:
        """Each site's cost if neighbours with sign 1 switch and those with −1 keep."""
        return costs - _weighted_sum(field.graph, capacities, signs)

    def decide(reduction: _Reduction) -> _Reduction:
        known = reduction.decisions
        least = switching_cost(jnp.where(known < _UNDECIDED, -1.0, 1.0))
        most = switching_cost(jnp.where(known > _UNDECIDED, 1.0, -1.0))
        decisions = jnp.where(most < 0, _SWITCH, _UNDECIDED)
        decisions = jnp.where(least >= 0, _KEEP, decisions).astype(jnp.int8)
        n_undecided = (decisions == _UNDECIDED).sum(dtype=jnp.int32)
        return _Reduction(decisions, n_undecided, reduction.n_undecided)

    def worth_another_pass(reduction: _Reduction) -> Array:
        newly_decided = reduction.n_undecided_before - reduction.n_undecided
        return newly_decided > int(min_decided * labels.size)

    start = _Reduction(
        decisions=jnp.full(labels.shape, _UNDECIDED, jnp.int8),
        n_undecided=jnp.int32(labels.size),
        n_undecided_before=jnp.int32(2 * labels.size),
    )
    decisions = lax.while_loop(worth_another_pass, decide, start).decisions

    remaining = []
    for k, capacity in enumerate(capacities):
        head_is_open, tail_is_open = field.graph.ends(k, decisions == _UNDECIDED)
        remaining.append(capacity * (head_is_open & tail_is_open).astype(costs.dtype))
    return _Move(decisions, switching_cost(decisions.astype(costs.dtype)), remaining)


def _weighted_sum(
    graph: AbstractGraph, capacities: list[Array], values: Float[Array, "*sites"]
) -> Float[Array, "*sites"]:
    """Σⱼ capacityᵢⱼ · valuesⱼ over the neighbours j of each site i."""
    by_class = []
    for k, capacity in enumerate(capacities):
        at_heads, at_tails = graph.ends(k, values)
        by_class.append(graph.collect(k, capacity * at_tails, capacity * at_heads))
    return jnp.asarray(sum(by_class))


def _best_switches(move: _Move, edges: list[tuple[Host, Host]]) -> Bool[Host, " sites"]:
    """Which sites switch in the best move."""
    decisions = np.ravel(move.decisions)
    switch = np.asarray(decisions == _SWITCH)
    undecided = np.flatnonzero(decisions == _UNDECIDED)
    if not len(undecided):
        return switch

    node_of_site = np.empty(len(decisions), np.uint32)
    node_of_site[undecided] = np.arange(len(undecided))
    by_class = []
    for capacity, (heads, tails) in zip(map(np.ravel, move.capacities), edges):
        used = np.flatnonzero(capacity > 0)
        ends = (node_of_site[heads[used]], node_of_site[tails[used]])
        by_class.append((*ends, capacity[used]))
    costs = np.ravel(move.costs)[undecided]
    switch[undecided] = minimum_cut(costs, *map(np.concatenate, zip(*by_class)))
    return switch


@functools.partial(jax.jit, static_argnames="tolerance")
def _accept(
    tolerance: float,
    field: LabelField,
    labels: Int[Array, "*sites"],
    label: Int[Array, ""],
    switch: Bool[Array, "*sites"],
) -> tuple[Int[Array, "*sites"], Bool[Array, ""]]:
    """The labels after the move if it lowers the true energy, and whether it does."""
    moved = jnp.where(switch, label, labels).astype(labels.dtype)
    # Differences are taken before the sum, which would round a small gain away.
    after = field.log_potentials(moved)
    before = field.log_potentials(labels)
    changes = [new - old for new, old in zip(after, before)]
    gain = sum(change.sum() for change in changes)
    size = sum(jnp.abs(change).sum() for change in changes)
    improved = jnp.asarray(gain > tolerance * size)
    return jnp.where(improved, moved, labels), improved
