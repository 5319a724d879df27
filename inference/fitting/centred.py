"""The pseudo-likelihood of a centred model, whose θ is not linear in its values.

It is minimised by Gauss–Newton steps, in the coordinates and the region of any other
fit. The loss is not convex, and the search starts from independent sites.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
from jaxtyping import Array

from mixedstate import limits
from mixedstate.arrays import Count, detached, is_traced
from mixedstate.inference.fitting.loss import Scores, Standardised
from mixedstate.inference.fitting.parametric_loss import of_points
from mixedstate.inference.fitting.projection import Point
from mixedstate.inference.fitting.solver import Evaluation
from mixedstate.inference.fitting.stored import Sites
from mixedstate.model import AutoModel

_MOST_PARAMETERS = 2000
"""The design is applied one column at a time, so time grows with their number."""

Result = TypeVar("Result")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CentredLoss:
    """The loss of a centred model, whose free terms are unset, on some sites."""

    model: AutoModel
    sites: Sites
    standardised: Standardised

    @classmethod
    def of(cls, model: AutoModel, sites: Sites, units: Standardised) -> "CentredLoss":
        """The loss, unless it has too many parameters."""
        what = "parameters of a centred model"
        limits.require(units.coordinates.free.size, _MOST_PARAMETERS, what)
        return cls(model, sites, units)

    @property
    def dtype(self) -> str:
        """The precision in which sites are evaluated."""
        return str(self.sites.values.dtype)

    def evaluate(self, point: Point, stride: Count = 1) -> Evaluation:
        """The loss of the standardised data. It always takes all the sites."""
        found: Evaluation = self._call(_evaluation, point)
        summary, scaling, _ = self.standardised
        gain = scaling.log_likelihood_gain(self.model.family, summary)
        return found._replace(value=found.value + gain)

    def scores(self, point: Point) -> Scores:
        """The covariance of the gradient."""
        mean_weight = self.standardised.summary.mean_weight
        found: Scores = self._call(_scores, point)
        return found._replace(mean_weight=mean_weight)

    def _call(self, compiled: Callable[..., Result], point: Point) -> Result:
        if is_traced((self, point)):
            return compiled(self, point)
        with jax.enable_x64(True):
            result: Result = jax.device_get(compiled(detached(self), point.copy()))
        return result


@jax.jit
def _evaluation(loss: CentredLoss, point: Array) -> Evaluation:
    function = of_points(loss.model, loss.standardised.coordinates, loss.sites)
    value, gradient = jax.value_and_grad(function.data_loss)(point)
    return Evaluation(value, gradient, function.information(point, with_penalty=False))


@jax.jit
def _scores(loss: CentredLoss, point: Array) -> Scores:
    function = of_points(loss.model, loss.standardised.coordinates, loss.sites)
    runs = tuple(function.run_scores(point))
    return Scores(function.score_covariance(point), runs=runs)
