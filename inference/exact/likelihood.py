"""Maximum likelihood on exact moments."""

import dataclasses
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Float

from mixedstate import limits
from mixedstate.arrays import Host, Numeric, Shape, detached
from mixedstate.errors import DataError, ModelError, NotIntegrableError
from mixedstate.fields import Fields
from mixedstate.inference.fitting import host, robust
from mixedstate.inference.fitting.coordinates import Coordinates
from mixedstate.inference.fitting.host import FieldReader, Template
from mixedstate.inference.fitting.loss import Scores
from mixedstate.inference.fitting.projection import Point
from mixedstate.inference.fitting.report import fit_of
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.fitting.solver import Evaluation
from mixedstate.inference.fitting.stages import Stages
from mixedstate.inference.restriction import existing
from mixedstate.inference.results import Estimate
from mixedstate.model import AutoModel

METHOD = "exact likelihood"
_MOST_PARAMETERS = 200
_TOLERANCE = 1e-5
_DIFFERENCE = 1e-6  # the step by which the gradient is differenced for the Hessian


@runtime_checkable
class Oracle(Protocol):
    """What the fit needs of the exact engine."""

    def log_partition(self, model: AutoModel, shape: Shape) -> Estimate:
        """log Z."""

    def moments(self, model: AutoModel, shape: Shape) -> dict[str, Any]:
        """The expected statistic of each term."""


def maximise(
    oracle: Oracle, model: AutoModel, fields: Fields, settings: Settings
) -> Fit:
    """Newton's method on the exact moments, from the pseudo-likelihood fit."""
    _require_suitable(model, fields)
    template = Template.of(model, fields.shape)
    limits.require(template.free.size, _MOST_PARAMETERS, "parameters for the exact fit")
    data = FieldReader.of(fields._replace(groups=None))
    pseudo = host.solve(template, data, Settings(ridge=settings.ridge), "float64")
    fit_of(model, template.free, pseudo.solution, METHOD)  # raises if it failed

    estimator = dataclasses.replace(pseudo.estimator, settings=settings)
    loss = _ExactLoss.of(oracle, model, fields, estimator.coordinates)
    problem = estimator.problem(loss.evaluate)
    stages = Stages.of([], settings, _TOLERANCE)
    with np.errstate(all="ignore"):
        start = pseudo.optimum
        optimum = problem.solve(stages, start.point, start.constraint_state)
    # A replicate's score is its statistic less their common mean, which runs drop.
    by_replicate = np.asarray(estimator.coordinates.normals(loss.by_replicate))
    scores = Scores(runs=(robust.by_replicate(by_replicate, fields),))
    solution = estimator.solution(optimum, scores, -loss.value(optimum.point))
    return fit_of(model, template.free, solution, METHOD)


def _require_suitable(model: AutoModel, fields: Fields) -> None:
    exists = existing(model, fields.shape)
    masked = fields.present is not None and (fields.present != exists).any()
    if masked or fields.missing is not None:
        raise DataError(
            "the exact fit needs complete replicates; put a mask on the lattice itself"
        )
    if fields.weights is not None:
        raise ModelError("Exact cannot weight single sites")


@dataclasses.dataclass(frozen=True)
class _ExactLoss:
    """The negative log likelihood, n·log Z − φ·T − constant.

    Attributes:
        by_replicate: Each replicate's T of each free value.
        constant: What the fixed terms and the base measure add to the log density.
    """

    oracle: Oracle
    model: AutoModel
    coordinates: Coordinates
    shape: Shape
    by_replicate: Float[Host, "replicates parameters"]
    constant: float

    @classmethod
    def of(
        cls, oracle: Oracle, model: AutoModel, fields: Fields, coordinates: Coordinates
    ) -> "_ExactLoss":
        free = coordinates.free
        values = np.array(fields.values, float)
        at_zero = detached(model).holding(free.unflatten(np.zeros(free.size)))
        with jax.enable_x64(True):
            statistics = jax.device_get(at_zero.statistics(values))
            constant = float(at_zero.log_density(values).sum())
        by_replicate = np.asarray(free.flatten(statistics, (len(values),)))
        return cls(oracle, model, coordinates, fields.shape, by_replicate, constant)

    @property
    def replicates(self) -> int:
        return len(self.by_replicate)

    @property
    def observed(self) -> Float[Host, " parameters"]:
        return np.asarray(self.by_replicate.sum(axis=0))

    def value(self, point: Point) -> float:
        log_z = self.oracle.log_partition(self._model_at(point), self.shape).value
        linear = self.observed @ self.coordinates.values(point)
        return float(self.replicates * log_z - linear - self.constant)

    def gradient(self, point: Point) -> Host:
        moments = self.oracle.moments(self._model_at(point), self.shape)
        excess = (
            self.replicates * self.coordinates.free.flatten(moments) - self.observed
        )
        return np.asarray(self.coordinates.normals(excess[None])[0])

    def evaluate(self, point: Point, stride: Numeric = 1) -> Evaluation:
        try:
            gradient = self.gradient(point)
            moves = _DIFFERENCE * np.eye(len(point))
            changes = np.array(
                [self.gradient(point + move) - gradient for move in moves]
            )
        except NotIntegrableError:
            return Evaluation(np.inf, np.zeros_like(point), np.ones_like(point))
        hessian = (changes + changes.T) / (2 * _DIFFERENCE)
        return Evaluation(self.value(point), gradient, hessian)

    def _model_at(self, point: Point) -> AutoModel:
        values = self.coordinates.free.unflatten(self.coordinates.values(point))
        return self.model.holding(values)
