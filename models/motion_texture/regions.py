"""Segmentation of motion maps pixel by pixel, with an auto-model for each class."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.families.mixed_gaussian import MixedGaussianLaw
from mixedstate.inference.assignment import LabelEngine
from mixedstate.inference.fitting.moments import Moments
from mixedstate.inference.mixtures import alternate
from mixedstate.model import AutoModel
from mixedstate.models.motion_texture import cells
from mixedstate.models.motion_texture.channels import NORMAL, SEGMENTATION
from mixedstate.models.motion_texture.evidence import Evidence, Grid
from mixedstate.models.motion_texture.motion import Image
from mixedstate.models.motion_texture.pixel_classes import PixelClasses
from mixedstate.models.motion_texture.settings import Energy, SegmentationSettings

PUBLISHED = Energy("published", 0.6, 20)

# The search that starts the labels has the map as its one channel. The zeros count in
# full, and the map's regions may be finer than those of video.
_MAP_CHANNEL = dataclasses.replace(
    next(channel for channel in SEGMENTATION if channel.name == NORMAL), weight=1.0
)
_START = SegmentationSettings(
    channels=(_MAP_CHANNEL,), atom_weight=1.0, smoothness=1.25
)


class PixelSegmenter:
    """Labels motion maps in turn, each from the labels of the one before.

    Args:
        count: The number of classes, or None to choose it on the first map.
        models: The classes' models, if they are known.
        template: Otherwise, the unfitted model of a class.
        energy: How labellings are scored and started.
        engine: The label engine; None for `GraphCut()`.
        seed: Chooses the start.
    """

    def __init__(
        self,
        count: int | None,
        models: Sequence[AutoModel | None] | None,
        template: AutoModel,
        energy: Energy,
        engine: LabelEngine | None,
        seed: int,
    ) -> None:
        self._count = count
        self._template = template
        self._energy = energy
        self._engine = engine
        self._seed = seed
        self._labels: Host | None = None
        self._classes: PixelClasses | None = None
        if models is not None:
            self._classes = PixelClasses.of(models, energy)

    @property
    def n_classes(self) -> int:
        """The number of classes so far."""
        return self._count or 1

    def __call__(self, x: Image) -> Int[Host, "rows cols"]:
        """The labels of the next map."""
        known = self._classes is not None and self._classes.known
        if not known and not x.any():
            # A map of zeros has nothing to learn from, so the labels stay.
            if self._labels is None:
                return np.zeros(x.shape, np.int32)
            return self._labels

        rounds = 1
        if self._classes is None:
            self._labels, self._count = _start(x, self._count, self._energy, self._seed)
            self._classes = PixelClasses.unfitted(
                self._template, self._count, self._energy
            )
            rounds = self._energy.rounds
        mixture = alternate(
            self._classes,
            x,
            coupling=PixelClasses.coupling,
            graph=self._classes.graph,
            engine=self._engine,
            rounds=rounds,
            init=self._labels,
        )
        self._classes = mixture.classes
        self._labels = mixture.labels
        return mixture.labels


def _start(x: Image, count: int | None, energy: Energy, seed: int) -> tuple[Host, int]:
    """The first labels, and the number of classes."""
    if energy.block is None:
        return _searched_cells(x, count, seed)
    if count is None:
        raise DataError(
            "the published start cannot choose the number of textures; give n_textures"
        )
    return _clustered_blocks(x, count, energy.block, energy.pruning, seed), count


def _searched_cells(x: Image, count: int | None, seed: int) -> tuple[Host, int]:
    """The labels that the search on cells finds, and the number of classes."""
    grid = Grid.on(x.shape, _START)
    standardised = x / np.abs(x[x != 0]).mean()
    moments = Moments.by_cell(_MAP_CHANNEL.model, standardised, grid.side)
    (moving,) = grid.means((x != 0)[None].astype(np.float32))
    evidence = Evidence(grid, {_MAP_CHANNEL: moments}, moving)
    search = cells.Search(_START, seed=seed)
    if count is None:
        mixture = search.best_count(evidence)
        count = mixture.classes.n_classes
    else:
        mixture = search.best(evidence, count)
    return cells.to_pixels(mixture.labels, count, grid), count


def _clustered_blocks(
    x: Image, count: int, side: int, pruning: float | int, seed: int
) -> Int[Host, "rows cols"]:
    """Blocks clustered around medoids, with −1 for those far from their medoid."""
    # kmedoids is under the GPL, so it is imported only by the method that needs it.
    from mixedstate.models.motion_texture.medoids import cluster

    rows = x.shape[0] // max(side, 1)
    cols = x.shape[1] // max(side, 1)
    if side < 2 or rows * cols < count:
        raise DataError(
            f"a frame of shape {x.shape} is smaller than {count} blocks of "
            f"{side}×{side}; use a smaller block"
        )
    blocks = x[: rows * side, : cols * side].reshape(rows, side, cols, side)
    laws = MixedGaussianLaw.of(blocks, axis=(1, 3))
    as_column = MixedGaussianLaw(*(np.reshape(part, (-1, 1)) for part in laws))
    as_row = MixedGaussianLaw(*(np.ravel(part) for part in laws))
    distances = np.asarray(as_column.divergence(as_row))
    labels, medoids = cluster(np.maximum(distances, 0), count, seed)

    diameters = np.zeros(count)
    for k in range(count):
        diameters[k] = distances[np.ix_(labels == k, labels == k)].max(initial=0)
    to_medoid = distances[np.arange(len(labels)), medoids[labels]]
    # The margin keeps a cluster of equal blocks, whose diameter is rounding error.
    labels[to_medoid > pruning * diameters[labels] + 1e-12] = -1

    pixels = np.full(x.shape, -1, np.int32)
    by_block = labels.reshape(rows, cols)
    pixels[: rows * side, : cols * side] = by_block.repeat(side, 0).repeat(side, 1)
    return pixels
