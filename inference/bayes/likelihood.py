"""The slope and the curvature of the true log likelihood, by simulation."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from mixedstate.arrays import AnyArray, Count, Host
from mixedstate.fields import Fields
from mixedstate.inference.bayes.prior import Prior
from mixedstate.inference.fitting import blocks
from mixedstate.inference.fitting.approximation import Run
from mixedstate.inference.fitting.optimisers import newton
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.fitting.simulated import APPROXIMATION
from mixedstate.inference.fitting.solver import Evaluation
from mixedstate.inference.fitting.stored import Sites
from mixedstate.inference.progress import Progress
from mixedstate.model import AutoModel

# The search for the mode runs in rounds of this many steps, up to a limit.
_STEPS = 20
_MOST_ROUNDS = 20
# At a fixed point, the chains first move on this many times, and are then averaged in
# this many batches. The batches grow up to a limit, until their mean is precise enough.
_BURN_IN = 4
_BATCHES = 8
_LONGEST_BATCH = 64
_CATCHING_UP = 2
# Drawing the gaps adds noise to a gradient, so it is then averaged this many times.
_COMPLETIONS = 10
_MANY_COPIES = 32

Point = Float[Host, " parameters"]


class Expansion(NamedTuple):
    """The log likelihood around a point.

    Attributes:
        anchor: The point.
        slope: The gradient there, T − E[T].
        information: Cov[T], less what is lost in gaps.
        error: The Monte Carlo error of the slope, in posterior standard deviations.
    """

    anchor: Point
    slope: Point
    information: Float[Host, "parameters parameters"]
    error: float


class SimulatedLikelihood:
    """Persistent chains of fields, which start at the data.

    Attributes:
        estimator: Holds the coordinates of the points, and their region.
        n_sites: How many sites are observed.
    """

    def __init__(
        self, key: PRNGKeyArray, model: AutoModel, fields: Fields, sweeps: int
    ) -> None:
        model.graph.require_joint("a posterior")
        self._fields = fields
        self._run = Run(model, fields, Settings(), key)
        self._loss = self._run.simulated_loss(blocks.whole(model, fields), sweeps)
        self._progress = Progress("Simulating the likelihood")
        self.estimator = self._run.estimator(integrable=True)
        self.n_sites = int(fields.observed.sum())

    def completed_sites(self) -> Sites:
        """The data, with its gaps as they were last drawn."""
        model = self.estimator.model
        fields = self._fields._replace(values=np.asarray(self._loss.data))
        sites = Sites.of(model, fields, "float64")
        return sites._replace(weights=np.asarray(fields.observed, float))

    def mode(self, prior: Prior) -> Point:
        """Roughly the posterior's mode, by stochastic approximation."""

        def evaluate(at: AnyArray, stride: Count) -> Evaluation:
            point = np.asarray(at)
            _, gradient, hessian = self._evaluate(point)
            slope, curvature = prior.slope_and_curvature(point)
            return Evaluation(0.0, gradient + slope, hessian + curvature)

        estimator = self.estimator
        problem = dataclasses.replace(
            estimator.problem(evaluate), optimiser=newton(APPROXIMATION.rate)
        )
        rows = estimator.region.first_rows()
        end = self._run.pseudo_optimum._replace(constraint_state=rows)
        for _ in range(_MOST_ROUNDS):
            start = end.point
            end = problem.follow(end, _STEPS)
            move = end.point - start
            # Within sampling error of the start, twenty steps are enough to arrive.
            if move @ end.hessian @ move < 4 * len(move):
                break
        return np.asarray(end.point)

    def expansion(self, point: Point, precision: float) -> Expansion:
        """The expansion at a point, with an `error` below `precision` if affordable."""
        self._loss.averages.restart(_BURN_IN)
        for _ in range(_BURN_IN):
            self._evaluate(point)

        # Independent chains would need no more evaluations than this.
        copies = self._loss.copies
        batch = math.ceil(1 / (precision**2 * copies * _BATCHES))
        batch = min(max(batch, 4), _LONGEST_BATCH)
        gradients: list[Host] = []
        while True:
            while len(gradients) < batch * _BATCHES:
                gradients.append(np.asarray(self._evaluate(point).gradient))
            information = self._information()
            means = np.reshape(gradients, (_BATCHES, batch, -1)).mean(axis=1)
            covariance = np.atleast_2d(np.cov(means.T)) / _BATCHES
            error = math.sqrt(
                np.linalg.solve(information, covariance).diagonal().mean()
            )
            if error < 1.5 * precision or 2 * batch > _LONGEST_BATCH:
                return Expansion(point, -means.mean(axis=0), information, error)
            batch *= 2

    @property
    def is_small(self) -> bool:
        """Whether the data is so small that many copies of it are simulated."""
        return self._loss.copies >= _MANY_COPIES

    def slope(self, point: Point) -> Point:
        """A rough gradient at another point, once the chains have caught up with it."""
        for _ in range(_CATCHING_UP):
            self._evaluate(point)
        count = 1 if self._fields.missing is None else _COMPLETIONS
        gradients = [self._evaluate(point).gradient for _ in range(count)]
        return -np.asarray(np.mean(gradients, axis=0))

    def _evaluate(self, point: Point) -> Evaluation:
        self._progress.report(f"step {self._loss.averages.calls}")
        return self._loss.evaluate(point)

    def _information(self) -> Float[Host, "parameters parameters"]:
        """The mean so far, kept definite although gaps make it a noisy difference."""
        strengths, axes = np.linalg.eigh(self._loss.averages.information)
        least = self.estimator.penalty.prior.min()
        return np.asarray(axes * np.maximum(strengths, least) @ axes.T)
