"""Alpha-expansion. This is the one module that calls PyMaxflow, which is under the GPL."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mixedstate.arrays import Host, Shape
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.labels.field import LabelField, pick
from mixedstate.inference.results import Mode
from mixedstate.model import AutoModel


@dataclasses.dataclass(frozen=True)
class GraphCut:
    """Offers each label in turn to every site at once, and takes the best offer by a minimum cut.

    With two labels that attract, the result is the global optimum. A pair that a cut cannot represent
    is replaced by an upper bound that is tight at the current labels, so the energy never rises.

    Args:
        cycles: The most passes over the labels.
    """

    cycles: int = 50
    guarantee: ClassVar[Guarantee] = Guarantee.MONOTONE

    def mode(
        self, model: AutoModel, shape: Shape, key: Array | None = None, init: Any = None
    ) -> Mode:
        """Expand labels until none lowers the energy, starting from `init` or each site's own best."""
        field, labels = _prepare(shape, model, init)
        count, idle, moves = len(field.unary), 0, 0
        ends = [np.asarray(end).ravel() for end in _tails(field)]
        while idle < count and moves < self.cycles * count:
            label, moves = moves % count, moves + 1
            decided, costs, capacities = jax.device_get(
                _reduced_move(field, labels, label)
            )
            switch, improved = (
                _cut(
                    decided.ravel(),
                    costs.ravel(),
                    [c.ravel() for c in capacities],
                    ends,
                ),
                False,
            )
            if switch.any():
                labels, improved = _accept(field, labels, label, switch.reshape(shape))
            idle = 1 if improved else idle + 1
        state, energy = _finish(field, labels)
        return Mode(
            np.asarray(state), float(energy), converged=idle >= count, steps=moves
        )


@functools.partial(jax.jit, static_argnums=0)
def _prepare(
    shape: Shape, model: AutoModel, init: Array | None
) -> tuple[LabelField, Array]:
    field = LabelField.of(model, shape)
    return field, field.start(init)


@jax.jit
def _finish(field: LabelField, labels: Array) -> tuple[Array, Array]:
    return field.output(labels), field.energy(labels)


@jax.jit
def _tails(field: LabelField) -> list[Array]:
    """For each class, the number of the site at each edge's head, then at its tail."""
    numbers = jnp.arange(field.unary[0].size, dtype=jnp.int32).reshape(
        field.unary.shape[1:]
    )
    return [
        end for k in range(len(field.couplings)) for end in field.graph.ends(k, numbers)
    ]


@jax.jit
def _reduced_move(
    field: LabelField, labels: Array, label: Array
) -> tuple[Array, Array, list[Array]]:
    """The move as Σ costᵢ·yᵢ + Σ capacity·[yᵢ ≠ yⱼ], with the sites whose y is certain taken out.

    A site keeps its label if switching costs more than all its undecided edges could save, and
    switches in the opposite case. Each such site may settle its neighbours in turn.

    Returns:
        −1, 0 or 1 for keep, undecided or switch; the costs; and the capacities between undecided sites.
    """
    graph, capacities = field.graph, []
    costs = pick(field.unary, labels) - field.unary[label]
    for k, coupling in enumerate(field.couplings):
        heads, tails = graph.ends(k, labels)
        offered, real = jnp.full_like(heads, label), field.real_edges(k) / 2
        neither, tail, head, both = (
            coupling.at(a, b) for a in (heads, offered) for b in (tails, offered)
        )
        capacities.append(jnp.maximum(neither + both - tail - head, 0) * real)
        costs += graph.collect(
            k,
            (neither - both + tail - head) * real,
            (neither - both - tail + head) * real,
        )

    def around(values: Array) -> Array:
        ends = (graph.ends(k, values) for k in range(len(capacities)))
        return jnp.asarray(
            sum(
                graph.collect(k, c * t, c * h)
                for k, (c, (h, t)) in enumerate(zip(capacities, ends))
            )
        )

    def settle(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        decided, left, _ = state
        # The least that switching can cost, with every undecided neighbour switching too, and the most.
        least, most = (
            costs - around(jnp.where(decided < 0, -1.0, 1.0)),
            costs - around(jnp.where(decided > 0, 1.0, -1.0)),
        )
        decided = jnp.where(least >= 0, -1, jnp.where(most < 0, 1, 0)).astype(jnp.int8)
        return decided, (decided == 0).sum(dtype=jnp.int32), left

    start = (
        jnp.zeros(labels.shape, jnp.int8),
        jnp.int32(labels.size),
        jnp.int32(2 * labels.size),
    )
    decided = lax.while_loop(lambda s: s[2] - s[1] > labels.size // 200, settle, start)[
        0
    ]
    inner = [
        c * jnp.logical_and(*graph.ends(k, decided == 0))
        for k, c in enumerate(capacities)
    ]
    return decided, costs - around(decided.astype(costs.dtype)), inner


def _cut(decided: Host, costs: Host, capacities: list[Host], ends: list[Host]) -> Host:
    """Which sites switch."""
    import maxflow

    switch, sites = decided > 0, np.flatnonzero(decided == 0)
    if not len(sites):
        return np.asarray(switch)
    edges = [np.flatnonzero(capacity > 0) for capacity in capacities]
    graph = maxflow.Graph[float](len(sites), sum(map(len, edges)))
    nodes = np.empty(len(decided), np.uint32)
    nodes[sites] = own = graph.add_nodes(len(sites))
    for chosen, capacity, heads, tails in zip(edges, capacities, ends[::2], ends[1::2]):
        if len(chosen):
            weights = capacity[chosen].astype(float)
            graph.add_edges(
                nodes[heads[chosen]], nodes[tails[chosen]], weights, weights
            )
    graph.add_grid_tedges(own, costs[sites].astype(float), 0.0)
    graph.maxflow()
    switch[sites] = graph.get_grid_segments(own)
    return np.asarray(switch)


@jax.jit
def _accept(
    field: LabelField, labels: Array, label: Array, switch: Array
) -> tuple[Array, Array]:
    """The move, if it truly gains. Differences are taken before summing, to keep their digits."""
    moved = jnp.where(switch, label, labels).astype(labels.dtype)
    changes = [
        new - old
        for new, old in zip(field.local_gains(moved), field.local_gains(labels))
    ]
    improved = sum(c.sum() for c in changes) > 1e-6 * sum(
        jnp.abs(c).sum() for c in changes
    )
    return jnp.where(improved, moved, labels), jnp.asarray(improved)
