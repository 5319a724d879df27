"""The default segmentation of a clip: find the textures once, then follow them."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mixedstate.arrays import Host
from mixedstate.inference.assignment import one_hot
from mixedstate.inference.mixtures import alternate
from mixedstate.models.motion_texture import cells
from mixedstate.models.motion_texture.cell_classes import CellClasses, FadingClasses
from mixedstate.models.motion_texture.evidence import Evidence, mean_of
from mixedstate.models.motion_texture.known import KnownModels, Watch
from mixedstate.models.motion_texture.measurement import MeasuredPair
from mixedstate.models.motion_texture.observer import Observation


class Labelled(NamedTuple):
    """A pair, the labels of its pixels, and the number of classes."""

    source: MeasuredPair
    labels: Int[Host, "rows cols"]
    n_classes: int


def follow(
    observations: Iterator[Observation],
    count: int | None,
    search: cells.Search,
    known: KnownModels | None = None,
) -> Iterator[Labelled]:
    """Label each pair of a clip.

    The classes are found on the first few pairs together. After that each pair starts
    from the last labels, and both the classes and each cell's evidence fade over a few
    pairs. Known classes are looked for again when they no longer match their regions.
    """
    tracker = None
    for observation in observations:
        if tracker is not None:
            tracker.update(observation.evidence)
            if not tracker.outdated:
                yield tracker.labelled(observation.source)
                continue
        if observation.evidence is None:
            # A still opening has no textures yet.
            label = 0 if known is None else known.still_label
            blank = np.full(observation.source.pair.first.shape, label, np.int32)
            yield Labelled(observation.source, blank, count or 1)
            continue

        more = itertools.islice(observations, search.settings.opening_pairs - 1)
        opening = collections.deque(_completed([observation, *more]))
        tracker = Tracker(opening, count, search, known)
        while opening:
            source, evidence = opening.popleft()
            tracker.update(evidence)
            yield tracker.labelled(source)


def _evidence_in(observations: Iterable[Observation]) -> list[Evidence]:
    return [evidence for _, evidence in observations if evidence is not None]


def _completed(opening: list[Observation]) -> list[Observation]:
    """A clip's first pair takes from its second the channels that need a past."""
    first, *later = _evidence_in(opening)
    if not later:
        return opening
    return [Observation(opening[0].source, first.completed(later[0])), *opening[1:]]


class Tracker:
    """The classes of a clip and the labels of its cells, as they change over time.

    Args:
        opening: The pairs on which the classes are found.
        count: The number of labels, or None to choose it.
        search: Finds the classes.
        known: The known models. The classes are then those that are present, and each
            carries the number of its model.

    Attributes:
        outdated: Whether the last pair showed that the known classes have changed.
    """

    def __init__(
        self,
        opening: Sequence[Observation],
        count: int | None,
        search: cells.Search,
        known: KnownModels | None,
    ) -> None:
        settings = search.settings
        evidence = _evidence_in(opening)
        mean = mean_of(evidence)
        self._watch = None
        if known is not None:
            flows = [source.flow for source, _ in opening if not source.pair.repeated]
            mixture = known.best_mixture(mean, np.array(flows), search)
            self._watch = Watch()
        elif count is None:
            mixture = search.best_count(mean, pairs=len(evidence))
        else:
            mixture = search.best(mean, count)

        n_classes = mixture.classes.n_classes
        self._labels = cells.largest_first(mixture.labels, n_classes)
        members = one_hot(self._labels, n_classes)
        classes = CellClasses(n_classes, settings).refitted(mean, members)
        self._classes = FadingClasses(
            classes, evidence[0].blended(mean, settings.memory)
        )
        self._count = count or n_classes
        self._engine = search.engine
        self.outdated = False

    def update(self, evidence: Evidence | None) -> None:
        """Refit the classes with one more pair, and label the cells again."""
        self.outdated = False
        if evidence is None:
            return
        mixture = alternate(
            self._classes,
            evidence,
            coupling=self._classes.current.coupling(evidence),
            engine=self._engine,
            rounds=1,
            init=self._labels,
        )
        self._classes = mixture.classes
        self._labels = mixture.labels
        if self._watch is not None:
            self.outdated = self._watch.is_outdated(self._classes, self._labels)

    def labelled(self, source: MeasuredPair) -> Labelled:
        """The latest labels, for every pixel of a pair."""
        classes = self._classes.current
        grid = self._classes.recent.grid
        pixels = cells.to_pixels(self._labels, classes.n_classes, grid)
        return Labelled(source, classes.identified(pixels), self._count)
