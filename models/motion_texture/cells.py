"""Segmentation on a grid of small cells, each summarised by its channels' moments."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mixedstate.arrays import Host, Shape
from mixedstate.errors import DataError
from mixedstate.inference.labels.graph_cut import GraphCut
from mixedstate.models.labelling import Labeller, best_labels, one_hot
from mixedstate.models.motion_texture import moments
from mixedstate.models.motion_texture.channels import Channel, smoothed
from mixedstate.models.potts import Potts

SMALLEST_SIDE = 16
_MOST_CELLS = 8000
_SITES = 16  # a cell counts as this many sites, whatever its size
_FREEDOM = 30  # degrees of freedom of a cell's own scale
_SMOOTHNESS = 2.5
_WORTH_A_SPLIT, _WORTH_A_CLASS = (
    0.6,
    0.4,
)  # in nats a cell: for a second class, and for each further one
_MOST_CHOSEN = 5
_SEEDS, _FINISHED = 96, 4


class Evidence(NamedTuple):
    """The moments of each channel in each cell, how much each channel counts, and how much its zeros do."""

    grid: Shape
    side: int
    moments: tuple[Host, ...]
    weights: tuple[float, ...]
    atoms: float = 0.1

    @classmethod
    def of(cls, channels: Sequence[tuple[Channel, float]]) -> "Evidence":
        """From channels with their weights."""
        shape = channels[0][0].values.shape
        if min(shape) < SMALLEST_SIDE:
            raise DataError(
                f"frames of shape {shape} are too small to segment; sides need {SMALLEST_SIDE} pixels"
            )
        side = min(
            max(4, math.ceil(math.sqrt(math.prod(shape) / _MOST_CELLS))),
            min(shape) // 4,
        )
        cells = tuple(moments.by_cell(channel, side) for channel, _ in channels)
        return cls(
            tuple(n // side for n in shape),
            side,
            cells,
            tuple(weight for _, weight in channels),
        )

    def blended(self, other: "Evidence", share: Any) -> "Evidence":
        """A weighted mean, with that share, or one for each cell, going to `other`."""
        share = np.reshape(np.float32(share), (-1, 1, 1))
        return self._replace(
            moments=tuple(
                a + share * (b - a) for a, b in zip(self.moments, other.moments)
            )
        )

    def laws(self, members: Host) -> list[Host]:
        """Each class's mean moments, from weights with axes (class, cell), shrunk a little toward all cells'."""
        members = members + np.float32(2 / members.shape[1])
        members = members / members.sum(1, keepdims=True)
        return [
            (members @ m.reshape(len(m), -1)).reshape(-1, *m.shape[1:]).astype(float)
            for m in self.moments
        ]

    def costs(self, laws: Sequence[Host]) -> Host:
        """The negative log pseudo-likelihood of each cell under each class, with axes (class, cell).

        Each cell has its own scale, which is integrated out, so one odd cell cannot cost much.
        """
        total = np.zeros((len(laws[0]), len(self.moments[0])), np.float32)
        for cells, law, weight in zip(self.moments, laws, self.weights):
            residual, variance = moments.regress(law)
            form = (
                residual[:, :, None] * residual[:, None] / variance[:, None, None]
            ).reshape(len(law), -1)
            squares = np.maximum(
                np.float32(_SITES * form) @ cells.reshape(len(cells), -1).T, 0
            )
            moving, share = (
                _SITES * cells[:, 1, 1],
                np.float32(np.clip(law[:, 1, 1, None], 0.01, 0.99)),
            )
            total += (
                weight
                / 2
                * (
                    moving * np.float32(np.log(variance[:, None]))
                    + (_FREEDOM + moving) * np.log(1 + squares / _FREEDOM)
                )
            )
            total -= (
                weight
                * self.atoms
                * (moving * np.log(share) + (_SITES - moving) * np.log(1 - share))
            )
        return total

    @property
    def smoothness(self) -> float:
        """What two neighbouring cells gain by agreeing."""
        return _SMOOTHNESS * sum(self.weights)


class Partition(NamedTuple):
    """Labels on the grid of cells, and their energy."""

    labels: Host
    classes: int
    energy: float

    @property
    def members(self) -> Host:
        """Axes (class, cell)."""
        return one_hot(self.labels.ravel(), self.classes)


def _boundary(labels: Host) -> Any:
    return sum((np.diff(labels, axis=axis) != 0).sum((-2, -1)) for axis in (-2, -1))


def relabel(
    evidence: Evidence,
    laws: Sequence[Host],
    start: Host,
    engine: Any,
    smoothness: float = 1.0,
) -> Partition:
    """The best labels for the given class laws."""
    costs, gain, engine = (
        evidence.costs(laws),
        smoothness * evidence.smoothness,
        engine or GraphCut(),
    )
    field = Potts(-(costs - costs.min(0)).T.reshape(*evidence.grid, -1), gain)
    labels = best_labels(Labeller.from_labels(engine, start)(field))
    energy = np.take_along_axis(costs, labels.reshape(1, -1), 0).sum(
        dtype=float
    ) + gain * _boundary(labels)
    return Partition(labels, len(costs), float(energy))


def search(
    evidence: Evidence,
    count: int | None,
    engine: Any,
    smoothness: float,
    seed: int,
    pairs: int = 1,
) -> Partition:
    """The best of many starts. With no count, classes are added while each gains enough.

    Chance splits gain less the more `pairs` the evidence averages, so less is then enough.
    """
    if count is not None:
        return _search(evidence, count, engine, smoothness, np.random.default_rng(seed))
    best = search(evidence, 1, engine, smoothness, seed)
    for more in range(2, _MOST_CHOSEN + 1):
        trial = search(evidence, more, engine, smoothness, seed)
        gain = (best.energy - trial.energy) / (
            trial.labels.size * sum(evidence.weights)
        )
        if (
            gain * math.sqrt(pairs) < (_WORTH_A_SPLIT if more == 2 else _WORTH_A_CLASS)
            or not trial.members.any(1).all()
        ):
            break
        best = trial
    return best


def _search(
    evidence: Evidence,
    count: int,
    engine: Any,
    smoothness: float,
    rng: np.random.Generator,
) -> Partition:
    """Grow classes from many sets of random patches, then finish the best few with the label engine."""
    grid, starts = (
        evidence.grid,
        1 if count == 1 else max(_SEEDS // max(count, 3), _FINISHED),
    )
    places, radius = (
        np.indices(grid).reshape(2, -1),
        max(math.sqrt(math.prod(grid)) / 10, 1),
    )
    centres = places[:, rng.integers(places.shape[1], size=(starts, count))]
    members = (
        np.abs(places[:, None, None] - centres[..., None]).max(0) <= radius
    ).astype(np.float32)
    finished = []
    for labels in _grown(evidence, members, smoothness)[:_FINISHED]:
        partition = Partition(labels, count, math.inf)
        for _ in range(3):
            partition = relabel(
                evidence,
                evidence.laws(partition.members),
                partition.labels,
                engine,
                smoothness,
            )
        finished.append(partition)
    return min(finished, key=lambda partition: partition.energy)


def _grown(evidence: Evidence, members: Host, smoothness: float) -> Host:
    """Labellings from many starts at once, with blurred costs standing in for a label engine; best first."""
    starts, count = members.shape[:2]
    lags = (np.subtract.outer(np.arange(n), np.arange(n)) for n in evidence.grid)
    down, across = (
        np.float32(np.exp(-(lag**2) / 4.5) * (np.abs(lag) < 8)) for lag in lags
    )
    for _ in range(6):
        costs = evidence.costs(
            evidence.laws(members.reshape(starts * count, -1))
        ).reshape(starts, count, *evidence.grid)
        labels = best_labels(-(down @ costs @ across).swapaxes(0, 1))
        members = one_hot(labels, count).swapaxes(0, 1)
    return labels[
        np.argsort(
            (costs * members).sum((1, 2, 3))
            + smoothness * evidence.smoothness * _boundary(labels)
        )
    ]


def to_pixels(partition: Partition, side: int, shape: Shape) -> Host:
    """Labels for every pixel, with the staircase of the cells rounded off."""

    def stretch(array: Host, n: int) -> Host:
        at = np.clip((np.arange(n) + 0.5) / side - 0.5, 0, array.shape[1] - 1)
        low = at.astype(int)
        return np.asarray(
            array[:, low]
            + np.float32((at - low)[:, None])
            * (array[:, np.minimum(low + 1, array.shape[1] - 1)] - array[:, low])
        )

    members = np.array(
        [
            member + 2 * smoothed(member, 1)
            for member in one_hot(partition.labels, partition.classes)
        ]
    )
    return best_labels(
        stretch(stretch(members.swapaxes(1, 2), shape[1]).swapaxes(1, 2), shape[0])
    )
