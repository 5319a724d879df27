"""Classes that score the cells of a grid, each with a model for every channel."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mixedstate.arrays import Host
from mixedstate.families.mixed import MixedState
from mixedstate.inference.fitting.least_squares import LeastSquares
from mixedstate.inference.fitting.moments import Moments
from mixedstate.models.motion_texture.channels import Channel
from mixedstate.models.motion_texture.evidence import Evidence
from mixedstate.models.motion_texture.pixel_classes import PixelClasses
from mixedstate.models.motion_texture.settings import Energy, SegmentationSettings


@dataclasses.dataclass(frozen=True, eq=False)
class CellClasses:
    """The classes of `inference.alternate` for the `Evidence` on a grid of cells.

    Attributes:
        n_classes: How many there are.
        settings: How they are fitted and scored.
        moments: For each channel that least squares can fit, each class's moments.
        by_pixel: For each other channel, classes that `inference.fit` fits.
        identities: Which known model each class is, if there are known models.
    """

    n_classes: int
    settings: SegmentationSettings
    moments: dict[Channel, Moments] = dataclasses.field(default_factory=dict)
    by_pixel: dict[Channel, PixelClasses] = dataclasses.field(default_factory=dict)
    identities: Int[Host, " classes"] | None = None

    @functools.cached_property
    def _costs(self) -> dict[Channel, "_Cost"]:
        return {
            channel: _Cost.of(channel, moments, self.settings)
            for channel, moments in self.moments.items()
        }

    def refitted(
        self, evidence: Evidence, weights: Float[Host, "classes rows cols"]
    ) -> "CellClasses":
        """The classes, each fitted to a weighted mean of the cells."""
        members = weights.reshape(len(weights), -1) * evidence.grid.inside
        # A little weight on every cell gives even an empty class a model.
        shares = members + np.float32(self.settings.prior_cells / members.shape[1])
        shares /= shares.sum(1, keepdims=True)
        moments = {
            channel: cells.pooled(shares) for channel, cells in evidence.moments.items()
        }
        by_pixel = {}
        for channel, field in evidence.fields.items():
            unfitted = PixelClasses.unfitted(channel.model, self.n_classes, Energy())
            start = self.by_pixel.get(channel, unfitted)
            by_pixel[channel] = start.refitted(field, evidence.grid.spread(members))
        identities = None
        if evidence.known_scores is not None:
            identities = identities_of(members, evidence)
        return CellClasses(self.n_classes, self.settings, moments, by_pixel, identities)

    def log_scores(self, evidence: Evidence) -> Float[Host, "classes rows cols"]:
        """Each cell's score under each class: minus the channels' summed `_Cost`."""
        settings = self.settings
        grid = evidence.grid
        sites_per_pixel = settings.cell_sites / grid.side**2
        scores = np.zeros((self.n_classes, math.prod(grid.shape)), np.float32)
        counts = []
        for channel, cost in self._costs.items():
            cells = evidence.moments[channel]
            scores -= cost.of_residuals(cells, sites_per_pixel)
            counts += [cells.off_atoms, cells.sites - cells.off_atoms]
        if counts:
            # The rest of the cost is linear in the counts: one product serves all.
            per_site = np.hstack([cost.per_site for cost in self._costs.values()])
            scores -= (sites_per_pixel * per_site) @ np.array(counts)

        for channel, classes in self.by_pixel.items():
            pixels = classes.log_scores(evidence.fields[channel])
            # A class that is too small for this model may still win on the others.
            pixels = np.maximum(pixels, pixels.max(0) - classes.energy.most_cost)
            scores += channel.weight * settings.cell_sites * grid.means(pixels)
        if evidence.known_scores is not None:
            known = evidence.known_scores[self.identities]
            scores += settings.known_weight * settings.cell_sites * known
        return scores.reshape(self.n_classes, *grid.shape)

    def identified(self, labels: Int[Host, "*sites"]) -> Int[Host, "*sites"]:
        """The labels as the numbers of their known models, if there are any."""
        if self.identities is None:
            return labels
        return np.asarray(self.identities[labels])

    def coupling(self, evidence: Evidence) -> float:
        """What two neighbouring cells gain by agreeing."""
        return float(self.settings.smoothness * evidence.weight)


def identities_of(
    members: Float[Host, "classes cells"], evidence: Evidence
) -> Int[Host, " classes"]:
    """A different known model for each class, with the highest total score."""
    from scipy.optimize import linear_sum_assignment

    assert evidence.known_scores is not None
    scores = members @ evidence.known_scores.T
    _, models = linear_sum_assignment(scores, maximize=True)
    return np.asarray(models, np.int32)


class _Cost(NamedTuple):
    """One channel's weighted negative log pseudo-likelihood of a cell, for each class.

    Each cell has its own scale, which is integrated out, so its residuals follow a
    Student law with ν degrees of freedom. For n sites off the atom, whose squared
    residuals add up to R, the cost is ½·n·log σ² + ½·(ν + n)·log(1 + R/(ν·σ²)), up to a
    constant. The zeros add their binomial cost.

    Attributes:
        forms: R/(ν·σ²) is the product of these with a cell's flattened moments.
        per_site: The weighted cost of each site off the atom, and of each site on it.
        freedom: ν.
        weight: The weight of the channel.
    """

    forms: Float[Host, "classes products"]
    per_site: Float[Host, "classes 2"]
    freedom: float | int
    weight: float | int

    @classmethod
    def of(
        cls, channel: Channel, moments: Moments, settings: SegmentationSettings
    ) -> "_Cost":
        """The cost under the channel's model, fitted to each class's moments."""
        engine = LeastSquares(settings.shrinkage, channel.variance_floor)
        regression = engine.regression(channel.model, moments)
        variance = np.asarray(regression.variance)
        # R = rᵀ M r, for a class's residual vector r and a cell's moments M.
        residual = np.ones((len(variance), 1 + regression.coefficients.shape[1]))
        residual[:, 1:] = -regression.coefficients
        scaled = residual / (settings.scale_freedom * variance[:, None])
        forms = np.asarray(residual[:, :, None] * scaled[:, None, :], np.float32)

        per_site = np.zeros((len(variance), 2), np.float32)
        per_site[:, 0] = np.log(variance) / 2
        if isinstance(channel.model.family, MixedState):
            least = settings.least_share
            zeros = np.clip(regression.atom_share, least, 1 - least)
            per_site[:, 0] -= settings.atom_weight * np.log1p(-zeros)
            per_site[:, 1] -= settings.atom_weight * np.log(zeros)
        flat_forms = forms.reshape(len(forms), -1)
        per_site *= channel.weight
        return cls(flat_forms, per_site, settings.scale_freedom, channel.weight)

    def of_residuals(
        self, cells: Moments, sites_per_pixel: float
    ) -> Float[Host, "classes cells"]:
        """The part of each cell's cost that depends on R."""
        off_atom = sites_per_pixel * cells.off_atoms
        products = cells.products.reshape(len(off_atom), -1)
        costs = (sites_per_pixel * self.forms) @ products.T
        # With a hundred classes these arrays are large, so they are updated in place.
        # R is never negative, except by rounding.
        costs += 1
        np.log(np.maximum(costs, 1, out=costs), out=costs)
        costs *= self.weight / 2 * (self.freedom + off_atom)
        return np.asarray(costs)
