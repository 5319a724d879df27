"""Moves in which each site either keeps its value, or switches to one on offer.

With yᵢ = 1 where site i switches, the energy changes by

    Σᵢ costᵢ·yᵢ + Σᵢⱼ capacityᵢⱼ·[yᵢ ≠ yⱼ].

A minimum cut finds the best such move, and Swendsen–Wang draws one at random. This is
the one module that calls PyMaxflow, which is under the GPL.
"""

import dataclasses
from typing import Generic, TypeVar

import numpy as np
from jaxtyping import Array, Bool, Float, Int, Integer

from mixedstate.arrays import Host
from mixedstate.inference.factors import Factors

PerEdge = TypeVar("PerEdge", Array, Host)


@dataclasses.dataclass(frozen=True)
class EdgeChanges(Generic[PerEdge]):
    """What each edge adds to a move: its capacity, and a cost at either end."""

    capacities: PerEdge
    head_costs: PerEdge
    tail_costs: PerEdge


def edge_changes(
    neither: PerEdge, head_only: PerEdge, tail_only: PerEdge, both: PerEdge
) -> EdgeChanges[PerEdge]:
    """The parts of a move, from the log potentials according to which ends switch."""
    return EdgeChanges(
        capacities=(neither + both - head_only - tail_only) / 2,
        head_costs=(neither - both - head_only + tail_only) / 2,
        tail_costs=(neither - both + head_only - tail_only) / 2,
    )


def minimum_cut(
    costs: Float[Host, " sites"],
    heads: Integer[Host, " edges"],
    tails: Integer[Host, " edges"],
    capacities: Float[Host, " edges"],
) -> Bool[Host, " sites"]:
    """Which sites switch in the best move, for capacities that are not negative."""
    import maxflow

    network = maxflow.Graph[float](len(costs), len(capacities))
    nodes = network.add_nodes(len(costs))
    if len(capacities):
        weights = capacities.astype(float)
        network.add_edges(heads, tails, weights, weights)
    # A site on the sink's side switches, and pays for its edge from the source.
    network.add_grid_tedges(nodes, costs.astype(float), 0.0)
    network.maxflow()
    return np.asarray(network.get_grid_segments(nodes))


def expand_within(
    factors: Factors, labels: Int[Host, " sites"], offered: Bool[Host, "labels sites"]
) -> Int[Host, " sites"]:
    """One expansion move for each label, among the few sites that are offered it."""
    labels = labels.copy()
    all_heads, all_tails = np.ascontiguousarray(factors.pairs.T)
    for label, is_offered in enumerate(offered):
        is_open = is_offered & (labels != label)
        sites = np.flatnonzero(is_open)
        if not len(sites):
            continue
        edges = np.flatnonzero(is_open[all_heads] | is_open[all_tails])
        heads = all_heads[edges]
        tails = all_tails[edges]
        tables = factors.tables.of_edges(edges)
        proposal = np.where(is_open, label, labels)
        changes = edge_changes(
            neither=tables.at(labels[heads], labels[tails]),
            head_only=tables.at(proposal[heads], labels[tails]),
            tail_only=tables.at(labels[heads], proposal[tails]),
            both=tables.at(proposal[heads], proposal[tails]),
        )
        from_edges = np.bincount(heads, changes.head_costs, len(labels))
        from_edges += np.bincount(tails, changes.tail_costs, len(labels))
        costs = factors.unary[sites, labels[sites]] - factors.unary[sites, label]

        # Without the negative capacities the cut bounds the energy, so it cannot rise.
        used = changes.capacities > 0
        used &= is_open[heads] & is_open[tails]
        node = np.cumsum(is_open) - 1
        switch = minimum_cut(
            costs + from_edges[sites],
            node[heads[used]],
            node[tails[used]],
            changes.capacities[used],
        )
        labels[sites[switch]] = label
    return labels
