"""From a model's loss to its estimate. The same lines run compiled and on the host."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Bool, Float

from mixedstate.arrays import AnyArray, Count, Flag, Numeric, namespace
from mixedstate.inference.fitting.coordinates import Coordinates
from mixedstate.inference.fitting.curvature import (
    curvature_of,
    variance_inflation,
)
from mixedstate.inference.fitting.loss import Scores, Standardised
from mixedstate.inference.fitting.projection import Point
from mixedstate.inference.fitting.region import MARGIN, Region
from mixedstate.inference.fitting.sandwich import Root, Uncertainty, uncertainty_of
from mixedstate.inference.fitting.scaling import Summary
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.fitting.solver import Evaluation, Outcome, rounding_of
from mixedstate.inference.fitting.stages import (
    SCHEDULE,
    Optimum,
    Penalty,
    StagedProblem,
)
from mixedstate.model import AutoModel

# Signs that float32 has too few digits for some data.
_INFLATION = 1e4  # of a variance, by collinearity
_INFLATION_WITH_PRIOR = 1e5
_PRIOR_COST = 2.0  # nats, which separation alone does not reach
_ORIGIN = 1e3  # the distance of the data from zero, in its own unit

_FURTHEST_START = 100.0  # from independent sites, in standardised units
_RUN_OFF = 1e6  # likewise


class Solution(NamedTuple):
    """An estimate as arrays.

    Attributes:
        values: The flat values.
        uncertainty: How well they are determined.
        constrained: Which of them are held by a bound or by integrability.
        outcome: The solver's `Outcome`.
        steps: How many steps it took.
        summary: The totals over the sites that were used.
        log_likelihood: In the data's units, or None if it is not known.
        imprecise: Whether more digits might change the answer.
    """

    values: Float[AnyArray, " parameters"]
    uncertainty: Uncertainty
    constrained: Bool[AnyArray, " parameters"]
    outcome: Count
    steps: Count
    summary: Summary
    log_likelihood: Numeric | None
    imprecise: Flag


def penalty_of(coordinates: Coordinates, ridge: float) -> Penalty:
    """The ridge and the weak prior, both toward independent sites."""
    free = coordinates.free
    widths = [
        SCHEDULE.discrete_prior if term.discrete else SCHEDULE.continuous_prior
        for term in free.terms
    ]
    prior = namespace(coordinates.start).asarray(free.repeat(widths) ** -2.0)
    return Penalty(coordinates.start, ridge, prior)


@dataclasses.dataclass(frozen=True)
class Estimator:
    """A model, the units of its data, and the user's settings.

    Attributes:
        model: With its free terms unset.
        dtype: The precision in which sites are evaluated.
        margin: How far inside its integrability condition the fit stays.
        integrable: Whether that condition applies. A taper does without it.
    """

    model: AutoModel
    standardised: Standardised
    dtype: str
    settings: Settings
    margin: float = MARGIN
    integrable: bool = True

    @functools.cached_property
    def region(self) -> Region:
        """Where the fit may go."""
        return Region(self.model, self.coordinates, self.margin, self.integrable)

    @property
    def coordinates(self) -> Coordinates:
        """The coordinates of the loss and of the region."""
        return self.standardised.coordinates

    @functools.cached_property
    def penalty(self) -> Penalty:
        """The ridge and the weak prior."""
        return penalty_of(self.coordinates, self.settings.ridge)

    def problem(self, evaluate: Callable[[Point, Count], Evaluation]) -> StagedProblem:
        """What the solver takes, for a loss in these coordinates."""
        return StagedProblem(
            evaluate,
            self.penalty,
            self.region,
            self.settings.optimiser(),
            self.standardised.summary.sites,
            self.dtype,
        )

    def start(self, given: Float[AnyArray, " parameters"]) -> Point:
        """The point of the model's own values, unless they are NaN or far off."""
        independent = self.coordinates.start
        point = self.coordinates.point(given)
        xp = namespace(point)
        near = xp.abs(point - independent).max() < _FURTHEST_START
        start: AnyArray = xp.where(near, point, independent)
        return start

    def pseudo_solution(self, optimum: Optimum, scores: Scores) -> Solution:
        """The estimate at an optimum of the pseudo-likelihood."""
        summary, scaling, _ = self.standardised
        loss = optimum.value - self.penalty.value(optimum.point, optimum.use_prior)
        log_likelihood = scaling.log_likelihood_gain(self.model.family, summary) - loss
        # Only a loss with very many parameters has no whole Hessian to stand in.
        if self.settings.by_information and optimum.hessian.ndim == 2:
            scores = Scores()
        return self.solution(optimum, scores, log_likelihood)

    def solution(
        self,
        optimum: Optimum,
        scores: Scores,
        log_likelihood: Numeric | None = None,
        simulation_error: Root | None = None,
    ) -> Solution:
        """The estimate at an optimum of any loss in these coordinates.

        Args:
            optimum: Where the solver ended.
            scores: The covariance of the gradient there.
            log_likelihood: Its value in the data's units, if that is known.
            simulation_error: The root of the Monte Carlo covariance of the point.
        """
        xp = namespace(optimum.point)
        coordinates = self.coordinates
        rounding = rounding_of(self.dtype)
        curvature = curvature_of(optimum.hessian, rounding)
        penalty = self.penalty
        prior = xp.where(optimum.use_prior, penalty.prior, 0)
        uncertainty = uncertainty_of(
            curvature,
            scores,
            prior,
            rounding,
            coordinates.values,
            self.settings.errors,
            simulation_error,
        )

        if not coordinates.free.shared:
            # One site's loss can fall without end, as with a single rainy day.
            has_run_off = xp.abs(optimum.point - penalty.centre) > _RUN_OFF
            undetermined = uncertainty.undetermined | has_run_off
            uncertainty = uncertainty._replace(undetermined=undetermined)
        summary, scaling, _ = self.standardised
        limit = xp.where(optimum.use_prior, _INFLATION_WITH_PRIOR, _INFLATION)
        imprecise = (
            (variance_inflation(curvature) > limit)
            | (prior @ (optimum.point - penalty.centre) ** 2 / 2 > _PRIOR_COST)
            | (xp.abs(scaling.origin) > _ORIGIN * scaling.gains).any()
            | (optimum.outcome == Outcome.NOT_FINITE.value)
        )
        if self.settings.is_default:
            imprecise |= optimum.outcome != Outcome.CONVERGED.value
        return Solution(
            coordinates.rounded_values(optimum.point),
            uncertainty,
            self.region.held_values(optimum.constraint_state),
            optimum.outcome,
            optimum.steps,
            summary,
            log_likelihood,
            imprecise,
        )
