"""The one optimisation loop behind every fit, and its default step."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import optax

from mixedstate.arrays import Host
from mixedstate.errors import ConvergenceError
from mixedstate.inference.fitting.quadratic import Curvature

_HALVINGS = 40


class Evaluation(NamedTuple):
    """A loss, in nats, and its derivatives. A Monte Carlo objective has no value."""

    value: float | None
    gradient: Host
    hessian: Any


Objective = Callable[[Host], Evaluation]


class Stepper(Protocol):
    """The part of a problem that is not smooth: its constraints, or a penalty with a proximal step."""

    def step(self, curvature: Curvature, gradient: Host, point: Host) -> Host:
        """The move from `point` that minimises the quadratic model together with that part."""


@dataclasses.dataclass
class Problem:
    """A convex objective, a quadratic penalty ½ Σ precision·(point − centre)², and a region.

    Attributes:
        count: The number of sites that the objective adds up.
        rounding: The relative precision of the objective.
    """

    objective: Objective
    region: Stepper
    precision: Host
    centre: Host
    count: float
    rounding: float
    _last: tuple[Host, Evaluation] | None = None

    def penalty(self, point: Host) -> float:
        """The penalty alone."""
        return float(0.5 * self.precision @ (point - self.centre) ** 2)

    def __call__(self, point: Host) -> Evaluation:
        """The penalised objective. The last point is remembered, so a line search costs nothing extra."""
        if self._last is None or not np.array_equal(self._last[0], point):
            value, gradient, hessian = self.objective(point)
            if isinstance(hessian, np.ndarray):
                hessian = hessian + np.diag(self.precision)
            else:
                hessian = hessian.tocsr(copy=True)
                hessian.setdiag(hessian.diagonal() + self.precision)
            if value is not None:
                finite = math.isfinite(value + gradient.sum() + hessian.sum())
                value = value + self.penalty(point) if finite else math.inf
            self._last = (
                point,
                Evaluation(
                    value, gradient + self.precision * (point - self.centre), hessian
                ),
            )
        return self._last[1]


class Solution(NamedTuple):
    """Where the loop ended, with the last evaluation, and the path if it was averaged."""

    point: Host
    converged: bool
    steps: int
    evaluation: Evaluation
    curvature: Curvature
    path: Host | None = None


def newton(rate: float = 1.0) -> optax.GradientTransformationExtraArgs:
    """Newton's method within the model's constraints, halving a step until the loss falls.

    Its update takes `newton_step`, the constrained minimum of the quadratic model, and the `problem`.

    Args:
        rate: The share of the step that is tried first.
    """

    def update(
        gradient: Host,
        state: optax.EmptyState,
        params: Host,
        *,
        newton_step: Host,
        problem: Problem,
        **_: Any,
    ) -> tuple[Host, optax.EmptyState]:
        move, value = rate * newton_step, problem(params).value
        if value is None:
            return move, state
        # A nearly flat direction must not throw the search far beyond where the model holds.
        move = move / max(1.0, float(np.max(np.abs(move) / (8 + 4 * np.abs(params)))))
        noise = problem.rounding * (abs(value) + problem.count)
        for _halving in range(_HALVINGS):
            trial = problem(params + move)
            assert trial.value is not None
            # By convexity, a slope that is still downhill proves a decrease that rounding may hide.
            if trial.value <= value + 1e-4 * (gradient @ move) + noise or (
                trial.value < math.inf and trial.gradient @ move <= 0
            ):
                return move, state
            move = move / 2
        return 0 * move, state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)


def minimise(
    problem: Problem,
    start: Host,
    optimiser: optax.GradientTransformationExtraArgs,
    max_steps: int,
    tolerance: float,
    average_from: int | None = None,
) -> Solution:
    """Take the optimiser's steps until the Newton step is below `tolerance`, relative to each entry.

    A Monte Carlo objective instead takes every step, and averages the points from `average_from` on.
    """
    point, state, path = start, optimiser.init(start), []
    for steps in range(1, max_steps + 1):
        here = problem(point)
        if here.value == math.inf or not np.isfinite(here.gradient).all():
            raise ConvergenceError(
                "the likelihood is not finite: some conditional law is outside its domain"
            )
        curvature = Curvature(here.hessian, max(problem.rounding / 100, 1e-14))
        newton_step = problem.region.step(curvature, here.gradient, point)
        gain = -0.5 * float(here.gradient @ newton_step)
        small = (np.abs(newton_step) <= tolerance * (1 + np.abs(point))).all()
        if (
            average_from is None
            and small
            and gain <= max(tolerance, 2 * tolerance**2 * problem.count)
        ):
            # Convergence is quadratic, so this last step needs no check.
            here = here._replace(
                value=None if here.value is None else here.value - gain
            )
            return Solution(point + newton_step, True, steps, here, curvature)
        move, state = optimiser.update(
            here.gradient, state, point, newton_step=newton_step, problem=problem
        )
        if average_from is None and not move.any():
            break
        point = point + move
        if average_from is not None and steps > average_from:
            path.append(point)
    if average_from is None:
        return Solution(point, False, steps, problem(point), curvature)
    return Solution(np.mean(path, axis=0), True, steps, here, curvature, np.array(path))
