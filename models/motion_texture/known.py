"""Known classes in the default segmentation.

A model of the normal flow tells whole regions apart well, and single cells badly. So
the regions are still found by channels that are learned from the clip. The known models
add their own scores to those, say which region is which, and decide which are present.
"""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from mixedstate.arrays import Host, first_index
from mixedstate.errors import DataError
from mixedstate.inference.assignment import best_labels, one_hot
from mixedstate.inference.mixtures import Mixture
from mixedstate.model import AutoModel
from mixedstate.models.motion_texture import cells
from mixedstate.models.motion_texture.cell_classes import CellClasses, identities_of
from mixedstate.models.motion_texture.evidence import Evidence, Grid
from mixedstate.models.motion_texture.fading import FadingClasses
from mixedstate.models.motion_texture.motion import Image
from mixedstate.models.motion_texture.pixel_classes import PixelClasses
from mixedstate.models.motion_texture.settings import Energy, SegmentationSettings

# The search gives up once this many more classes in a row have brought no gain.
_PATIENCE = 2


class KnownModels:
    """Models of the normal flow, one for each label, with None for a still class."""

    def __init__(
        self, models: Sequence[AutoModel | None], settings: SegmentationSettings
    ) -> None:
        self._classes = PixelClasses.of(models, Energy(most_cost=settings.known_cost))
        self._still = np.array([model is None for model in models])
        self._settings = settings

    @property
    def still_label(self) -> int:
        """The label of the still class, or 0 if there is none."""
        return int(np.argmax(self._still))

    def scores(self, flow: Image, grid: Grid) -> Float[Host, "models cells"]:
        """The mean conditional log likelihood in each cell, less each pixel's best."""
        scores = self._classes.log_scores(flow)
        best = scores.max(0)
        if not np.isfinite(best).all():
            at = first_index(~np.isfinite(best))
            raise DataError(f"no known model allows the flow {flow[at]:g} at {at}")
        scores -= best
        # Noise makes a few pixels of any still region move.
        scores[self._still] = np.maximum(
            scores[self._still], -self._settings.still_cost
        )
        return grid.means(scores)

    def best_mixture(
        self,
        evidence: Evidence,
        flows: Float[Host, "pairs rows cols"],
        search: cells.Search,
    ) -> Mixture[CellClasses]:
        """The mixture of those known classes that are present in some pairs."""
        scores = _blurred_scores(evidence, self._settings)
        sizes = np.bincount(best_labels(scores).ravel(), minlength=len(scores))
        most_likely = np.argsort(-sizes)

        mixtures = []
        merits = []
        for count in range(1, len(scores) + 1):
            start = best_labels(scores[most_likely[:count]])
            mixtures.append(search.best(evidence, count, start))
            merits.append(self._merit(mixtures[-1], evidence, flows))
            if max(merits) not in merits[-_PATIENCE:]:
                break
        return mixtures[int(np.argmax(merits))]

    def _merit(
        self, mixture: Mixture[CellClasses], evidence: Evidence, flows: Host
    ) -> float:
        """How well the known models account for a labelling, in nats a pixel.

        The learned channels gain from splitting any texture whose motion varies, so
        the mixture's energy cannot tell whether a class is present. The known models'
        likelihood tells more, but one of them may suit the calm part of another's
        texture. Such a part then fits neither model as a whole texture would.
        """
        settings = self._settings
        count = mixture.classes.n_classes
        likelihood = _likelihood(evidence, mixture.classes.identified(mixture.labels))

        pixels = cells.to_pixels(mixture.labels, count, evidence.grid)
        pixels = mixture.classes.identified(pixels)
        misfit = sum(self._misfit(k, flows, pixels == k) for k in np.unique(pixels))
        # Models from other footage fit no region closely, so large misfits say little.
        scale = settings.misfit_scale
        penalty = (
            settings.misfit_weight * scale * math.log1p(misfit / flows.size / scale)
        )
        return float(likelihood - penalty - settings.known_class_gain * count)

    def _misfit(self, label: np.integer, flows: Host, region: Host) -> float:
        """The log pseudo-likelihood that a fit to a region gains over its model."""
        known = self._classes.members[label]
        if known.still or all(term.fixed for term in known.model.terms):
            return 0.0
        refitted = known.refitted(flows, region, self._classes.energy)
        gain = 0.0
        # A map at a time, for which the scores are compiled already.
        for flow in flows:
            own = refitted.log_scores(flow, "conditional")
            gain += (own - known.log_scores(flow, "conditional"))[region].sum(
                dtype=float
            )
        return max(float(gain), 0.0)


class Watch:
    """Notices when known textures come, go or change places.

    The classes adapt to whatever their regions hold, so only the known models can tell.
    """

    def __init__(self) -> None:
        self._least_disagreement = math.inf

    def is_outdated(
        self, classes: FadingClasses, labels: Int[Host, "rows cols"]
    ) -> bool:
        """Whether the latest labels call for a new search."""
        current = classes.current
        recent = classes.recent
        settings = current.settings
        members = one_hot(labels.ravel(), current.n_classes)
        renamed = identities_of(members, recent)[labels]
        identified = current.identified(labels)
        gain = _likelihood(recent, renamed) - _likelihood(recent, identified)
        if gain > settings.renaming_gain:
            return True

        # Cell by cell the models are often wrong, so only a rise counts.
        by_cell = best_labels(_blurred_scores(recent, settings))
        disagreement = float(np.mean(by_cell != identified))
        self._least_disagreement = min(self._least_disagreement, disagreement)
        return disagreement > self._least_disagreement + settings.known_drift


def _likelihood(evidence: Evidence, labels: Int[Host, "rows cols"]) -> float:
    """The mean score of a pixel under the known model of its cell's label."""
    assert evidence.known_scores is not None
    scores = np.take_along_axis(evidence.known_scores, labels.reshape(1, -1), axis=0)
    return float(scores.mean())


def _blurred_scores(
    evidence: Evidence, settings: SegmentationSettings
) -> Float[Host, "models rows cols"]:
    assert evidence.known_scores is not None
    scores = evidence.known_scores.reshape(-1, *evidence.grid.shape)
    return cells.blurred(scores, settings.start_blur)
