"""The default segmentation of a clip: find the textures once, then follow them."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.inference.assignment import one_hot
from mixedstate.inference.mixtures import alternate
from mixedstate.models.motion_texture import cells
from mixedstate.models.motion_texture.cell_classes import CellClasses
from mixedstate.models.motion_texture.evidence import Evidence, mean_of
from mixedstate.models.motion_texture.examples import Examples, as_scribbles, grown
from mixedstate.models.motion_texture.fading import FadingClasses
from mixedstate.models.motion_texture.known import KnownModels, Watch
from mixedstate.models.motion_texture.measurement import MeasuredPair
from mixedstate.models.motion_texture.newcomers import Lookout, first_motion
from mixedstate.models.motion_texture.observer import Observation
from mixedstate.models.motion_texture.settings import SegmentationSettings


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
    examples: Examples | None = None,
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
        tracker = Tracker(opening, count, search, known, examples)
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
        examples: Examples of every class, in place of a search.

    Attributes:
        outdated: Whether the last pair showed that the known classes have changed.
    """

    def __init__(
        self,
        opening: Sequence[Observation],
        count: int | None,
        search: cells.Search,
        known: KnownModels | None,
        examples: Examples | None,
    ) -> None:
        evidence = _evidence_in(opening)
        mean = mean_of(evidence)
        self._search = search
        self._count = count
        self._watch = None
        self._is_open = known is None and examples is None
        if known is not None:
            flows = [source.flow for source, _ in opening if not source.pair.repeated]
            mixture = known.best_mixture(mean, np.array(flows), search)
            labels = cells.largest_first(mixture.labels, mixture.classes.n_classes)
            self._watch = Watch()
        elif examples is not None:
            scribbles = as_scribbles(examples, mean.grid.frame)
            if count not in (None, scribbles.max() + 1):
                raise DataError(f"the examples are not of n_textures={count} classes")
            labels = grown(scribbles, mean, search)
        else:
            labels = _found(mean, count, search, pairs=len(evidence))

        settings = search.settings
        members = one_hot(labels, int(labels.max()) + 1)
        classes = CellClasses(len(members), settings).refitted(mean, members)
        recent = evidence[0].blended(mean, settings.memory)
        still = None
        if known is None:
            still = next(iter(_still_labels(mean, labels, settings)), None)
        self._labels = labels
        self._classes = FadingClasses(classes, recent, still)
        self._lookout = Lookout(FadingClasses(classes, mean), search)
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
            engine=self._search.engine,
            rounds=1,
            init=self._labels,
        )
        self._classes = mixture.classes
        self._labels = mixture.labels
        if self._watch is not None:
            self.outdated = self._watch.is_outdated(self._classes, self._labels)
        most = self._count or self._search.settings.most_textures
        if self._is_open and self._classes.n_classes < most:
            self._admit_any_newcomer()

    def _admit_any_newcomer(self) -> None:
        classes = self._classes
        recent = classes.recent
        labels = None
        if classes.n_classes == 1 and classes.still is not None:
            moving = first_motion(recent)
            if moving.any():
                labels = moving.astype(np.int32)
        else:
            labels = self._lookout.with_newcomer(
                recent, self._labels, classes.n_classes
            )
        if labels is not None:
            self._classes = classes.with_one_more(labels)
            self._labels = labels
            self._lookout = Lookout(self._classes, self._search)

    def labelled(self, source: MeasuredPair) -> Labelled:
        """The latest labels, for every pixel of a pair."""
        classes = self._classes.current
        grid = self._classes.recent.grid
        pixels = cells.to_pixels(self._labels, classes.n_classes, grid)
        count = self._count or classes.n_classes
        return Labelled(source, classes.identified(pixels), count)


def _found(
    evidence: Evidence, count: int | None, search: cells.Search, pairs: int
) -> Int[Host, "rows cols"]:
    """The regions that a search finds, largest first, with all still ones as one."""
    if count is None:
        mixture = search.best_count(evidence, pairs)
    else:
        mixture = search.best(evidence, count)
    labels = mixture.labels
    still = _still_labels(evidence, labels, search.settings)
    if still:
        labels = np.where(np.isin(labels, still), still[0], labels)
    return cells.largest_first(labels, mixture.classes.n_classes)


def _still_labels(
    evidence: Evidence, labels: Int[Host, "rows cols"], settings: SegmentationSettings
) -> list[int]:
    shares = evidence.moving_shares(one_hot(labels, int(labels.max()) + 1))
    return [int(k) for k in np.unique(labels) if shares[k] < settings.still_share]
