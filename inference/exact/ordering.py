"""The order in which to eliminate sites, and the steps that it gives.

Eliminating a site joins all its remaining neighbours to one another. The work is the
total size of the tables over each site and those neighbours, so it grows exponentially
with the graph's width, and only linearly with its size.
"""

import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy import sparse
from scipy.sparse import csgraph

from mixedstate.arrays import Host

LARGEST_TABLE = 2**25
"""The most entries in the table over a site and its remaining neighbours."""
SITES = 2**18
"""The most sites, each of which takes a turn of a Python loop."""

# An order with less work than this for each site is not worth improving.
_NEGLIGIBLE_WORK = 2**12


@dataclasses.dataclass
class Step:
    """The elimination of some sites.

    Attributes:
        sites: The sites that are summed out.
        edges: The edges whose tables are first used here.
        local: Those sites, and the other ends of those edges.
        children: The earlier steps whose results are used here.
        separator: The sites on which the result depends.
    """

    sites: list[int]
    edges: list[int]
    local: set[int]
    children: list[int]
    separator: set[int]


class Plan(NamedTuple):
    """One step for each site, and how many entries their tables hold in all."""

    steps: list[Step]
    work: int


def widest_table(n_states: int) -> int:
    """The most sites that one table may span."""
    return int(math.log2(LARGEST_TABLE) / math.log2(max(n_states, 2)))


def best_plan(
    pairs: Int[Host, "edges 2"],
    coordinates: Int[Host, "sites axes"],
    n_states: int,
) -> Plan | None:
    """The plan of least work among a few, or None if all need too large a table."""
    n_sites = len(coordinates)
    if n_sites > SITES:
        return None
    widest = widest_table(n_states)
    best = None
    for order in _candidate_orders(pairs, coordinates, widest):
        plan = _plan(order, pairs, n_states, widest)
        if plan is not None and (best is None or plan.work < best.work):
            best = plan
        if best is not None and best.work <= _NEGLIGIBLE_WORK * n_sites:
            break
    return best


def _candidate_orders(
    pairs: Int[Host, "edges 2"], coordinates: Int[Host, "sites axes"], widest: int
) -> Iterator[list[int]]:
    n_sites, n_axes = coordinates.shape
    # A raster scan that crosses a strip, and does not run along it.
    extents = np.ptp(coordinates, axis=0) + 1
    yield np.lexsort(coordinates.T[np.argsort(extents)]).tolist()

    ones = np.ones(len(pairs), bool)
    adjacency = sparse.csr_array((ones, tuple(pairs.T)), shape=(n_sites, n_sites))
    yield csgraph.reverse_cuthill_mckee(adjacency).tolist()

    # On a whole grid a greedy search is slow, and loses to the raster scan.
    if n_axes == 1 or n_sites < math.prod(extents):
        order = _least_fill_order(pairs, n_sites, widest)
        if order is not None:
            yield order


def _least_fill_order(
    pairs: Int[Host, "edges 2"], n_sites: int, widest: int
) -> list[int] | None:
    """Always eliminate the site that adds the fewest edges. None if that gets stuck."""
    neighbours: list[set[int]] = [set() for _ in range(n_sites)]
    for head, tail in pairs.tolist():
        neighbours[head].add(tail)
        neighbours[tail].add(head)

    def priority(site: int) -> tuple[float, int, int]:
        around = neighbours[site]
        if len(around) >= widest:
            return math.inf, len(around), site
        unjoined = sum(len(around - neighbours[other]) - 1 for other in around)
        return unjoined, len(around), site

    current = {site: priority(site) for site in range(n_sites)}
    heap = sorted(current.values())
    order = []
    while current:
        entry = heapq.heappop(heap)
        fill, _, site = entry
        if current.get(site) != entry:
            continue  # It is out of date.
        if fill == math.inf:
            return None
        del current[site]
        order.append(site)
        around = neighbours[site]
        affected = set(around)
        for first, second in itertools.combinations(around, 2):
            if second not in neighbours[first]:
                affected |= neighbours[first] & neighbours[second]
                neighbours[first].add(second)
                neighbours[second].add(first)
        for other in around:
            neighbours[other].discard(site)
        for other in affected - {site}:
            current[other] = priority(other)
            heapq.heappush(heap, current[other])
    return order


def _plan(
    order: list[int], pairs: Int[Host, "edges 2"], n_states: int, widest: int
) -> Plan | None:
    """Bucket elimination without the numbers. None if a table spans too many sites."""
    rank = np.argsort(order)
    # Each edge is used by the step of its earlier end.
    step_of_edge = rank[pairs].min(axis=1)
    by_step = np.argsort(step_of_edge, kind="stable")
    starts = np.searchsorted(step_of_edge[by_step], np.arange(len(order) + 1))

    children: dict[int, list[int]] = {}
    steps: list[Step] = []
    work = 0
    for number, site in enumerate(order):
        edges = by_step[starts[number] : starts[number + 1]]
        local = {site, *pairs[edges].ravel().tolist()}
        own_children = children.pop(site, [])
        clique = local.union(*(steps[child].separator for child in own_children))
        if len(clique) > widest:
            return None
        work += n_states ** len(clique)
        separator = clique - {site}
        steps.append(Step([site], edges.tolist(), local, own_children, separator))
        if separator:
            next_site = min(separator, key=rank.__getitem__)
            children.setdefault(next_site, []).append(number)
    return Plan(steps, work)


def merged(steps: list[Step], most_sites: int) -> list[Step]:
    """The steps with each chain of them joined, while `local` stays within a size.

    One product of matrices then does the work of several passes over a large table.
    """
    joined: list[Step] = []
    position: list[int] = []
    for step in steps:
        children = [position[child] for child in step.children]
        if children == [len(joined) - 1]:
            last = joined[-1]
            local = last.local | step.local
            if len(local) <= most_sites:
                joined.pop()
                sites = last.sites + step.sites
                edges = last.edges + step.edges
                step = Step(sites, edges, local, [], step.separator)
                children = last.children
        position.append(len(joined))
        joined.append(dataclasses.replace(step, children=children))
    return joined
