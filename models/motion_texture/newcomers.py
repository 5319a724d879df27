"""Noticing a texture that appears in the middle of a clip."""

import numpy as np
from jaxtyping import Bool, Int
from scipy import ndimage

from mixedstate.arrays import Host
from mixedstate.inference.assignment import one_hot
from mixedstate.models.motion_texture import cells
from mixedstate.models.motion_texture.cell_classes import CellClasses
from mixedstate.models.motion_texture.evidence import Evidence
from mixedstate.models.motion_texture.fading import FadingClasses

# Motion in a still scene counts once it fills a square of this many cells a side.
_LEAST_SIDE = 4
# A cell moves if more than this share of its recent pixels have. One key frame of a
# codec, which disturbs every pixel, stays below it.
_MOVING = 0.8


def first_motion(evidence: Evidence) -> Bool[Host, "rows cols"]:
    """The patches of cells that move."""
    moving = evidence.moving.reshape(evidence.grid.shape) > _MOVING
    square = np.ones((_LEAST_SIDE, _LEAST_SIDE), bool)
    return np.asarray(ndimage.binary_opening(moving, square))


class Lookout:
    """Compares a clip with how it was when its classes were last counted.

    Args:
        before: The classes and the evidence of that time.
        search: Finishes the labels.
    """

    def __init__(self, before: FadingClasses, search: cells.Search) -> None:
        self._before = before
        self._search = search
        self._wait = search.settings.opening_pairs

    def with_newcomer(
        self, recent: Evidence, labels: Int[Host, "rows cols"], count: int
    ) -> Int[Host, "rows cols"] | None:
        """Take in a pair. Give labels with one more class, if that now gains clearly.

        Any uneven texture gains from being split, but no more at one time than another.
        """
        settings = self._search.settings
        self._wait -= 1
        if self._wait > 0:
            return None
        self._wait = settings.opening_pairs
        needed = settings.newcomer_gain * recent.total_weight
        change = self._change_of_scores(recent)
        changed = change > change.max() / 2
        if change[changed].sum() < needed:
            return None

        # A trial costs as much as several pairs, so the next one waits longer.
        self._wait *= 2
        start = np.where(changed, count, labels).astype(np.int32)
        split = self._search.finished(recent, count + 1, start).labels
        if len(np.unique(split)) <= len(np.unique(labels)):
            return None
        whole = self._search.finished(recent, count, labels).labels

        def gain(evidence: Evidence) -> float:
            return self._fit(evidence, split) - self._fit(evidence, whole)

        if gain(recent) - max(gain(self._before.recent), 0) < needed:
            return None
        return split

    def _change_of_scores(self, recent: Evidence) -> Host:
        """How much better or worse the old classes now explain each cell."""
        classes = self._before.current
        now = classes.log_scores(recent).max(0)
        then = classes.log_scores(self._before.recent).max(0)
        width = self._search.settings.start_blur
        return np.asarray(np.abs(ndimage.gaussian_filter(now - then, width)))

    def _fit(self, evidence: Evidence, labels: Int[Host, "rows cols"]) -> float:
        """The total score of classes that are fitted to given regions."""
        members = one_hot(labels, int(labels.max()) + 1)
        classes = CellClasses(len(members), self._search.settings)
        scores = classes.refitted(evidence, members).log_scores(evidence)
        return float(np.vdot(scores, members))
