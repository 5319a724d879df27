"""The default segmentation of a clip: find the textures once, then follow them."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from mixedstate.arrays import Host
from mixedstate.models.motion_texture import cells
from mixedstate.models.motion_texture.cells import Evidence, Partition
from mixedstate.models.motion_texture.channels import WIDE, Channel, Motion
from mixedstate.models.video.pairs import Pair

_OPENING = 4
_MEMORY = 0.5  # the share of a cell's evidence that comes from earlier pairs
_RATE = 0.3  # the share of a class's law that comes from the newest pair
_SURPRISE = 6.0  # nats a cell


def _evidence(pairs: Iterator[Pair]) -> Iterator[tuple[Pair, Evidence | None]]:
    """The channels that tell textures apart best, with their weights. A repeated frame gives none."""
    earlier = None
    for pair in pairs:
        if pair.repeated:
            yield pair, None
            continue
        motion = Motion(*pair.standardised())
        pattern = motion.pattern
        flows = [motion.down, motion.right]
        channels = [
            (pattern._replace(offsets=WIDE), 1.0),
            (motion.normal, 0.5),
            *((flow, 0.12) for flow in flows),
        ]
        levels = zip([*flows, motion.strength, motion.speed], (0.12, 0.06, 0.08, 0.04))
        channels += [
            (channel._replace(offsets=()), weight) for channel, weight in levels
        ]
        if earlier is not None:  # how the pattern persists, and which way it drifts
            padded = np.pad(earlier, 1, "edge")
            near = (
                earlier,
                padded[:-2, 1:-1],
                padded[2:, 1:-1],
                padded[1:-1, :-2],
                padded[1:-1, 2:],
            )
            channels.append((Channel(pattern.values, covariates=near), 0.4))
        earlier = pattern.values
        yield pair, Evidence.of(channels)


def follow(
    pairs: Iterator[Pair], count: int | None, engine: Any, seed: int
) -> Iterator[tuple[Pair, Host, int]]:
    """Each pair with its labels and the number of classes.

    The classes are found on the first few pairs together. After that each pair starts from the last
    labels, and both the class laws and each cell's evidence fade over a few pairs.
    """
    seen, opening = _evidence(pairs), collections.deque[tuple[Pair, Evidence | None]]()
    for pair, evidence in seen:
        if evidence is not None:
            opening.extend([(pair, evidence), *itertools.islice(seen, _OPENING - 1)])
            break
        yield (
            pair,
            np.zeros(pair.first.shape, np.int32),
            count or 1,
        )  # a still opening has no textures yet
    if not opening:
        return
    first, *later = (evidence for _, evidence in opening if evidence is not None)
    if later:  # the first pair has no past, so it borrows the second's
        first = later[0]._replace(moments=(*first.moments, later[0].moments[-1]))
        opening[0] = opening[0][0], first
    pooled = first
    for n, evidence in enumerate(later, 2):
        pooled = pooled.blended(evidence, 1 / n)
    partition = cells.search(pooled, count, engine, 1.0, seed, 1 + len(later))
    rank = np.argsort(np.argsort(-partition.members.sum(1), kind="stable"))
    partition = partition._replace(labels=rank[partition.labels].astype(np.int32))
    laws, recent = pooled.laws(partition.members), first.blended(pooled, _MEMORY)
    del first, later, pooled
    for pair, evidence in itertools.chain(
        (opening.popleft() for _ in range(len(opening))), seen
    ):
        if evidence is not None:
            if len(evidence.moments) > len(
                laws
            ):  # only repeats followed the first pair
                recent, laws = evidence, evidence.laws(partition.members)
            recent, laws = _absorb(recent, laws, evidence, partition)
            partition = cells.relabel(recent, laws, partition.labels, engine)
        yield (
            pair,
            cells.to_pixels(partition, recent.side, pair.first.shape),
            partition.classes,
        )


def _absorb(
    recent: Evidence, laws: list[Host], evidence: Evidence, partition: Partition
) -> tuple[Evidence, list[Host]]:
    """Take in a new pair. A class whose content has plainly changed forgets its past."""
    members = partition.members
    fresh, sizes = evidence.laws(members), members.sum(1)
    old, new = np.split(
        evidence.costs([np.concatenate(both) for both in zip(laws, fresh)]), 2
    )
    changed = ((old - new) * members).sum(1) > _SURPRISE * sizes * sum(evidence.weights)
    # An empty class keeps its law, so that its texture is recognised if it returns.
    rates = np.where(sizes == 0, 0, np.where(changed, 1, _RATE))[:, None, None]
    memory = np.where(changed, 0, _MEMORY)[partition.labels.ravel()]
    return evidence.blended(recent, memory), [
        law + rates * (latest - law) for law, latest in zip(laws, fresh)
    ]
