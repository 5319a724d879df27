"""Cutting gaps into pieces, and choosing the sites that each piece is drawn from.

The pieces are drawn in turn. Each is given the nearest sites that are known by then,
and a thinning sample of further ones (Vecchia 1988), so the cost is linear in the gap.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from mixedstate.arrays import Host

PIECE = 256
"""The most sites within the cube around a piece."""
_NEAREST = 224
# Each further level keeps this share of the sites, and adds at most so many of them.
_THINNING = 1 / 8
_PER_LEVEL = 12
_MOST_KNOWN = 256
# A patch is the inner third of so many sites.
_AROUND_A_PATCH = 160

Sites = Int[Host, " _"]


class Piece(NamedTuple):
    """Some sites of one replicate, and those that they are drawn from."""

    replicate: int
    targets: Sites
    known: Sites


class Neighbourhoods:
    """The geometry of a field's sites."""

    def __init__(self, places: Host) -> None:
        self._places = places

    @functools.cached_property
    def _levels(self) -> list[tuple[Sites, Any]]:
        """All the sites and then ever fewer, each with a tree to search them by."""
        rng = np.random.default_rng(0)
        sites = np.arange(len(self._places))
        levels = []
        while len(sites) > _PER_LEVEL:
            levels.append((sites, _tree(self._places[sites])))
            sites = sites[rng.random(len(sites)) < _THINNING]
        return levels

    def pieces(
        self, replicate: int, wanted: Bool[Host, " sites"], seen: Bool[Host, " sites"]
    ) -> Iterator[Piece]:
        """The pieces of the wanted sites, in the order in which they are drawn."""
        if len(wanted) <= PIECE:
            yield Piece(replicate, np.flatnonzero(wanted), np.flatnonzero(seen))
            return
        observed = np.flatnonzero(seen)
        of_data = (observed, _tree(self._places[observed]))
        is_known = seen.copy()
        for targets in self._cut(np.flatnonzero(wanted)):
            yield Piece(replicate, targets, self._known(targets, is_known, of_data))
            is_known[targets] = True

    def patches(self, seen: Bool[Host, "replicates sites"], most: int) -> list[Piece]:
        """Random patches of seen sites, whose `known` sites begin with them."""
        if seen.shape[1] <= PIECE:
            replicates = _some_of(np.flatnonzero(seen.any(1)), most)
            return [Piece(r, *[np.flatnonzero(seen[r])] * 2) for r in replicates]
        _, tree = self._levels[0]
        # Patches overlap a little, so that small data is covered nearly whole.
        count = min(most, math.ceil(2 * seen.sum() / (_AROUND_A_PATCH // 3)))
        patches = []
        for position in _some_of(np.flatnonzero(seen), count):
            replicate, centre = divmod(position, seen.shape[1])
            _, nearest = tree.query(self._places[centre], _AROUND_A_PATCH)
            known = nearest[seen[replicate, nearest]]
            patches.append(Piece(replicate, known[: max(len(known) // 3, 1)], known))
        return patches

    def _cut(self, sites: Sites) -> Iterator[Sites]:
        """Halve the sites across their longest side until each part is compact."""
        places = self._places[sites]
        centre, half_sides = _box(places)
        _, tree = self._levels[0]
        if len(sites) <= PIECE:
            # The search stops at the first site too many.
            distances, _ = tree.query(centre, [PIECE + 1], p=np.inf)
            if distances[0] > half_sides.max() or len(sites) == 1:
                yield sites
                return
        axis = half_sides.argmax()
        is_first = places[:, axis] <= _cutting_point(places[:, axis])
        if is_first.all():  # The stations all stand at one place.
            is_first = np.arange(len(sites)) < len(sites) // 2
        yield from self._cut(sites[is_first])
        yield from self._cut(sites[~is_first])

    def _known(
        self, targets: Sites, is_known: Bool[Host, " sites"], of_data: tuple[Sites, Any]
    ) -> Sites:
        centre, half_sides = _box(self._places[targets])

        def nearest(level: tuple[Sites, Any], count: int) -> Sites:
            sites, tree = level
            _, found = tree.query(centre, count, p=np.inf)
            candidates: Host = sites[found[found < len(sites)]]
            return np.compress(is_known[candidates], candidates)

        near = np.union1d(
            nearest(self._levels[0], 4 * PIECE), nearest(of_data, 2 * _NEAREST)
        )
        outside = np.maximum(np.abs(self._places[near] - centre) - half_sides, 0)
        near = near[np.argsort(np.linalg.norm(outside, axis=1), kind="stable")]
        chosen = near[:_NEAREST]
        for level in self._levels[2:]:
            further = nearest(level, 4 * _PER_LEVEL)
            further = further[~np.isin(further, chosen)][:_PER_LEVEL]
            chosen = np.concatenate([further, chosen])
        return np.asarray(chosen[:_MOST_KNOWN])


def _some_of(numbers: Sites, most: int) -> list[int]:
    """Up to so many of some numbers, in order. A stride could follow one column."""
    rng = np.random.default_rng(0)
    return sorted(rng.choice(numbers, min(most, len(numbers)), replace=False).tolist())


def _tree(places: Host) -> Any:
    from scipy.spatial import KDTree

    return KDTree(places, balanced_tree=False, compact_nodes=False)


def _box(places: Host) -> tuple[Host, Host]:
    """The centre of the box around some places, and half of each side."""
    lowest = places.min(0)
    highest = places.max(0)
    return (lowest + highest) / 2, (highest - lowest) / 2


def _cutting_point(positions: Host) -> float:
    """The start of a wide void, so that no gap is cut needlessly; else the middle."""
    distinct = np.unique(positions)
    voids = np.diff(distinct)
    extent = distinct[-1] - distinct[0]
    if len(voids) and voids.max() > max(extent / 8, voids.min()):
        return float(distinct[voids.argmax()])
    return float(distinct[0] + distinct[-1]) / 2
