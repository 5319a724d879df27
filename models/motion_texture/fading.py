"""Classes that follow a clip, and forget its past."""

import dataclasses

import numpy as np
from jaxtyping import Float, Int

from mixedstate.arrays import Host
from mixedstate.inference.assignment import one_hot
from mixedstate.models.motion_texture.cell_classes import CellClasses
from mixedstate.models.motion_texture.evidence import Evidence

# The margin of safety of the quick test that a class has not changed.
_SCREEN = 0.4


@dataclasses.dataclass(frozen=True, eq=False)
class FadingClasses:
    """Classes that follow a clip: a refit takes in one more pair, and the past fades.

    They serve one round of `alternate` for each pair, which refits and then labels.

    Attributes:
        current: The classes, fitted to the pairs so far.
        recent: The evidence of the last few pairs, which is what the classes score.
        still: The label of the still class, if there is one. It then never learns from
            motion, nor any other class from stillness.
    """

    current: CellClasses
    recent: Evidence
    still: int | None = None

    @property
    def n_classes(self) -> int:
        """The number of classes."""
        return self.current.n_classes

    def refitted(
        self, evidence: Evidence, weights: Float[Host, "classes rows cols"]
    ) -> "FadingClasses":
        """Take in a new pair. A class whose content has changed forgets its past."""
        settings = self.current.settings
        weights = self._of_own_kind(evidence, weights)
        fresh = self.current.refitted(evidence, weights)
        # One pair is too little to tell the known models apart, so identities stay.
        fresh = dataclasses.replace(fresh, identities=self.current.identities)
        if fresh.moments.keys() != self.current.moments.keys():
            # Only repeats followed the first pair, so one channel has no past yet.
            return FadingClasses(fresh, evidence, self.still)

        sizes = weights.sum((1, 2))
        # An empty class keeps its models, so that its texture is known if it returns.
        rates = np.where(sizes < 0.5, 0.0, settings.learning_rate)
        updated = self._moved_toward(fresh, rates)
        past_scores = self.current.log_scores(evidence)

        def gains(classes: CellClasses) -> Host:
            by_cell = classes.log_scores(evidence) - past_scores
            return np.asarray((by_cell * weights).sum((1, 2)))

        # The usual update brings about its rate's share of the gain of a fresh fit. So
        # where it gains far less than that, the fresh models need not be solved for.
        surprising = settings.surprise * sizes * evidence.weight
        changed = np.zeros(self.n_classes, bool)
        may_have_changed = gains(updated) >= _SCREEN * rates * surprising
        if may_have_changed[rates > 0].any():
            changed = gains(fresh) > surprising
        if changed.any():
            updated = self._moved_toward(fresh, np.where(changed, 1, rates))

        unchanged_share = 1 - weights[changed].sum(0).ravel()
        recent = evidence.blended(self.recent, settings.memory * unchanged_share)
        return FadingClasses(updated, recent, self.still)

    def with_one_more(self, labels: Int[Host, "rows cols"]) -> "FadingClasses":
        """The classes and a new one, refitted to regions of the recent evidence."""
        settings = self.current.settings
        members = one_hot(labels, self.n_classes + 1)
        fresh = CellClasses(len(members), settings).refitted(self.recent, members)
        # An empty class keeps its models, and the new one has none to keep.
        is_empty = ~members.any((1, 2))
        rows = np.eye(len(members), self.n_classes, dtype=np.float32)
        moments = {
            channel: fresh.moments[channel].blended(past.pooled(rows), 1.0 * is_empty)
            for channel, past in self.current.moments.items()
        }
        still = self.still
        is_still = self.recent.moving_shares(members)[-1] < settings.still_share
        if still is None and is_still:
            still = self.n_classes
        classes = dataclasses.replace(fresh, moments=moments)
        return FadingClasses(classes, self.recent, still)

    def _of_own_kind(
        self, evidence: Evidence, weights: Float[Host, "classes rows cols"]
    ) -> Float[Host, "classes rows cols"]:
        """The weights, less those that would turn still into moving, or the reverse."""
        if self.still is None:
            return weights
        moves = evidence.moving_shares(weights) >= self.current.settings.still_share
        own = weights * moves[:, None, None]
        moving = evidence.moving.reshape(evidence.grid.shape)
        own[self.still] = weights[self.still] * (1 - moving)
        return np.asarray(own)

    def _moved_toward(
        self, fresh: CellClasses, rates: Float[Host, " classes"]
    ) -> CellClasses:
        """The classes, each with that share of its moments from the newest pair."""
        moments = {
            channel: past.blended(fresh.moments[channel], rates)
            for channel, past in self.current.moments.items()
        }
        return dataclasses.replace(fresh, moments=moments)

    def log_scores(self, _newest: Evidence, /) -> Float[Host, "classes rows cols"]:
        """The scores of the recent evidence, into which the refit has put this pair."""
        return self.current.log_scores(self.recent)
