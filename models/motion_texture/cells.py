"""Finding the textures on a grid of cells, from many random starts."""

import dataclasses
import functools
import math

import numpy as np
from jaxtyping import Float, Int

from mixedstate.arrays import Host
from mixedstate.inference.assignment import LabelEngine, best_labels, one_hot
from mixedstate.inference.mixtures import Mixture, alternate
from mixedstate.models.motion_texture.cell_classes import CellClasses
from mixedstate.models.motion_texture.evidence import Evidence, Grid
from mixedstate.models.motion_texture.motion import smoothed
from mixedstate.models.motion_texture.settings import SegmentationSettings

# A blur is cut off at this many times its width, where it has all but vanished.
_BLUR_REACH = 5


@dataclasses.dataclass(frozen=True)
class Search:
    """The search for the labelling of lowest energy.

    Attributes:
        settings: Its constants.
        engine: The label engine that finishes the best starts; None for `GraphCut()`.
        seed: Chooses the starts.
    """

    settings: SegmentationSettings
    engine: LabelEngine | None = None
    seed: int = 0

    def best(
        self, evidence: Evidence, count: int, *more_starts: Int[Host, "rows cols"]
    ) -> Mixture[CellClasses]:
        """The best mixture of that many classes, from random starts and any others."""
        starts = list(self.starts(evidence, count)[: self.settings.finished_starts])
        starts += more_starts
        # Starts often reach the same regions, and those need finishing only once.
        distinct: dict[bytes, Host] = {}
        for labels in starts:
            distinct.setdefault(largest_first(labels, count).tobytes(), labels)
        mixtures = [
            self.finished(evidence, count, labels) for labels in distinct.values()
        ]
        return min(mixtures, key=lambda mixture: mixture.energy)

    def best_count(self, evidence: Evidence, pairs: int = 1) -> Mixture[CellClasses]:
        """The best mixture, with classes added for as long as each gains enough.

        A chance split gains less the more `pairs` the evidence averages, so less is
        then enough.
        """
        if evidence.fields and evidence.moments:
            # A model that is fitted pixel by pixel has no scale for each cell. It would
            # gain from splitting any texture whose strength varies, so it has no say.
            by_moments = self.best_count(evidence.only_moments(), pairs)
            return self.best(evidence, by_moments.classes.n_classes)

        settings = self.settings
        needed = settings.second_class_gain
        best = self.best(evidence, 1)
        for count in range(2, settings.most_textures + 1):
            trial = self.best(evidence, count)
            gain = (best.energy - trial.energy) / evidence.total_weight
            all_used = len(np.unique(trial.labels)) == count
            if gain * math.sqrt(pairs) < needed or not all_used:
                break
            best = trial
            needed = settings.further_class_gain
        return best

    def finished(
        self, evidence: Evidence, count: int, labels: Int[Host, "rows cols"]
    ) -> Mixture[CellClasses]:
        """The mixture that the alternation reaches from some labels."""
        classes = CellClasses(count, self.settings)
        return alternate(
            classes,
            evidence,
            coupling=classes.coupling(evidence),
            engine=self.engine,
            rounds=self.settings.finishing_rounds,
            init=labels,
        )

    def starts(self, evidence: Evidence, count: int) -> Int[Host, "starts rows cols"]:
        """Labellings grown from random patches, with the lowest energy first.

        All starts advance together, as one large set of classes, and blurred scores
        stand in for a label engine. Only the channels with moments take part, since
        they alone are fitted quickly enough.
        """
        shape = evidence.grid.shape
        if count == 1:
            return np.zeros((1, *shape), np.int32)
        settings = self.settings
        evidence = evidence.only_moments()
        members = self._random_patches(evidence.grid, count)
        classes = CellClasses(len(members) * count, settings)
        for _ in range(settings.start_rounds):
            classes = classes.refitted(evidence, members.reshape(-1, *shape))
            scores = classes.log_scores(evidence).reshape(members.shape)
            labels = best_labels(blurred(scores, settings.start_blur).swapaxes(0, 1))
            members = one_hot(labels, count).swapaxes(0, 1)

        fits = (scores * members).sum((1, 2, 3))
        energies = classes.coupling(evidence) * _boundary_lengths(labels) - fits
        return np.asarray(labels[np.argsort(energies)])

    def _random_patches(
        self, grid: Grid, count: int
    ) -> Float[Host, "starts classes rows cols"]:
        """A square patch of cells for each class of each start."""
        settings = self.settings
        # Two classes are no harder to find than three, so they get no more starts.
        n_starts = settings.start_classes // max(count, 3)
        n_starts = max(n_starts, settings.finished_starts)
        shape = grid.shape
        cells = np.flatnonzero(grid.inside)
        radius = max(settings.start_radius * math.sqrt(len(cells)), 1)
        centres = np.random.default_rng(self.seed).choice(cells, (n_starts, count))
        rows, cols = np.unravel_index(centres, shape)
        near_row = np.abs(np.arange(shape[0]) - rows[..., None]) <= radius
        near_col = np.abs(np.arange(shape[1]) - cols[..., None]) <= radius
        patches = near_row[..., :, None] & near_col[..., None, :]
        return np.asarray(patches, np.float32)


def blurred(
    scores: Float[Host, "*classes rows cols"], width: float | int
) -> Float[Host, "*classes rows cols"]:
    """A Gaussian blur of each class's scores, up to a factor that all share."""
    down = _blur_matrix(scores.shape[-2], width)
    across = _blur_matrix(scores.shape[-1], width)
    return np.asarray(down @ scores @ across)


@functools.lru_cache(maxsize=8)
def _blur_matrix(length: int, width: float | int) -> Float[Host, "length length"]:
    """The matrix of a Gaussian blur along one axis, up to a factor."""
    lags = np.subtract.outer(np.arange(length), np.arange(length)) / width
    weights = np.exp(-(lags**2) / 2) * (np.abs(lags) < _BLUR_REACH)
    return np.asarray(weights, np.float32)


def _boundary_lengths(labels: Int[Host, "starts rows cols"]) -> Int[Host, " starts"]:
    """How many pairs of neighbouring cells disagree."""
    down = (labels[:, 1:] != labels[:, :-1]).sum((1, 2))
    across = (labels[:, :, 1:] != labels[:, :, :-1]).sum((1, 2))
    return np.asarray(down + across)


def largest_first(labels: Int[Host, "rows cols"], count: int) -> Int[Host, "rows cols"]:
    """The same regions, numbered in order of decreasing size."""
    sizes = np.bincount(labels.ravel(), minlength=count)
    ranks = np.argsort(np.argsort(-sizes, kind="stable"))
    return np.asarray(ranks[labels], np.int32)


def to_pixels(
    labels: Int[Host, "_ _"], count: int, grid: Grid
) -> Int[Host, "rows cols"]:
    """Labels for every pixel, with the staircase of the cells rounded off."""
    members = one_hot(labels, count)
    rounded = np.array([member + 2 * smoothed(member, 1) for member in members])
    # Whole rows are copied fastest, so the frame's columns are made while transposed.
    columns = _stretched(rounded.swapaxes(1, 2), grid.side, grid.frame[1])
    return best_labels(_stretched(columns.swapaxes(1, 2), grid.side, grid.frame[0]))


def _stretched(cells: Host, side: int, length: int) -> Host:
    """Linear interpolation along axis 1, from the centres of cells to every pixel."""
    last = cells.shape[1] - 1
    positions = np.clip((np.arange(length) + 0.5) / side - 0.5, 0, last)
    before = positions.astype(int)
    after = np.minimum(before + 1, last)
    fractions = (positions - before).astype(np.float32)[:, None]
    low = cells[:, before]
    return np.asarray(low + fractions * (cells[:, after] - low))
