"""Minimising a loss in stages: on samples, on all the data, and at need with a prior.

No prior acts while a finite optimum exists. Data that has none, because it has no zeros
or is separated or is tiny, is fitted again under a weak one.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optax
from jaxtyping import Bool, Float, Integer

from mixedstate import control
from mixedstate.arrays import AnyArray, Count, Flag, Numeric, is_traced, namespace
from mixedstate.inference.fitting.curvature import curvature_of
from mixedstate.inference.fitting.projection import Point
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.fitting.solver import (
    Constraints,
    Evaluation,
    Outcome,
    Problem,
    bowl,
    minimise,
    rounding_of,
)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The tuned constants of a fit. Lengths are in standardised units.

    Attributes:
        discrete_prior: The weak prior's standard deviation, for terms in indicators.
        continuous_prior: The same for the other terms.
        tolerance: The relative size of the last step, which leaves an error of about
            its square.
        lattice_tolerance: The same for lattices with shared terms, where no site has
            much more leverage than another.
        centred_tolerance: The same for centred models, whose steps shrink more slowly.
        pilot_tolerance: The same for a fit to a sample of the tiles.
        pilot_steps: The most steps of such a fit.
        pilot_tiles: The fewest tiles in a sample.
        pilot_growth: How many times larger each sample is than the one before.
    """

    discrete_prior: float = 30.0
    continuous_prior: float = 300.0
    tolerance: float = 1e-3
    lattice_tolerance: float = 6e-3
    centred_tolerance: float = 1e-5
    pilot_tolerance: float = 0.15
    pilot_steps: int = 12
    pilot_tiles: int = 3
    pilot_growth: int = 8

    def pilot_strides(self, n_tiles: int, least: int = 1) -> list[int]:
        """The strides of ever larger samples: powers of two, and at least `least`."""
        stride = self.pilot_growth
        if n_tiles < stride * self.pilot_tiles:
            stride //= 2
        if least > 1:
            stride = least
        strides = []
        while n_tiles >= stride * self.pilot_tiles:
            strides.append(stride)
            stride *= self.pilot_growth
        return strides[::-1]


SCHEDULE = Schedule()


class Stages(NamedTuple):
    """What each stage does. The last runs only if the one before finds no optimum."""

    strides: Integer[AnyArray, " stages"]
    max_steps: Integer[AnyArray, " stages"]
    tolerances: Float[AnyArray, " stages"]
    use_prior: Bool[AnyArray, " stages"]

    @classmethod
    def of(
        cls, pilots: Sequence[int], settings: Settings, tolerance: float
    ) -> "Stages":
        """Pilot fits with these strides, and then the two fits to all the data.

        A pilot whose stride is 1 is skipped. So are all, if the user counts the steps
        or chose the optimiser.
        """
        wanted = settings.is_default
        pilot_steps = [SCHEDULE.pilot_steps * (wanted and s > 1) for s in pilots]
        return cls(
            np.array([*pilots, 1, 1], np.int32),
            np.array([*pilot_steps, settings.steps, settings.steps], np.int32),
            np.array([SCHEDULE.pilot_tolerance] * len(pilots) + [tolerance] * 2),
            np.array([True] * len(pilots) + [False, True]),
        )


class Penalty(NamedTuple):
    """The ridge and the weak prior: ½ Σ precision · (point − centre)²."""

    centre: Point
    ridge: Numeric
    prior: Float[AnyArray, " parameters"]

    def precision(self, use_prior: Flag) -> Float[AnyArray, " parameters"]:
        """The precision of the ridge, and of the prior if that is used."""
        xp = namespace(self, use_prior)
        precision: AnyArray = self.ridge + xp.where(use_prior, self.prior, 0)
        return precision

    def value(self, point: Point, use_prior: Flag) -> Numeric:
        """The penalty, in nats."""
        return self.precision(use_prior) @ (point - self.centre) ** 2 / 2

    def gradient(self, point: Point, use_prior: Flag) -> Point:
        """Its gradient."""
        return self.precision(use_prior) * (point - self.centre)

    def added_to(self, loss: Evaluation, point: Point, use_prior: Flag) -> Evaluation:
        """A loss with the penalty."""
        return Evaluation(
            loss.value + self.value(point, use_prior),
            loss.gradient + self.gradient(point, use_prior),
            add_to_diagonal(loss.hessian, self.precision(use_prior)),
        )


def add_to_diagonal(hessian: Any, vector: Float[AnyArray, " parameters"]) -> Any:
    """A dense, diagonal or sparse Hessian, plus a diagonal matrix."""
    if hessian.ndim == 1:
        return hessian + vector
    if isinstance(hessian, AnyArray):
        return hessian + namespace(vector).diag(vector)
    from scipy import sparse

    return (hessian + sparse.diags_array(vector)).tocsr()


class Optimum(NamedTuple):
    """Where the stages ended.

    Attributes:
        point: The estimate.
        value: The penalised loss there.
        hessian: Its Hessian, at the last point that was evaluated.
        constraint_state: What the constraints had found.
        steps: How many steps the last stage took.
        outcome: Its `Outcome`.
        use_prior: Whether it needed the weak prior.
    """

    point: Point
    value: Numeric
    hessian: Any
    constraint_state: Any
    steps: Count
    outcome: Count
    use_prior: Flag


@dataclasses.dataclass(frozen=True)
class StagedProblem:
    """A loss that can be estimated from a sample, with all that the solver needs.

    Attributes:
        evaluate: The loss at a point, from every so many tiles.
        diagonal: Whether its Hessians are diagonal.
    """

    evaluate: Callable[[Point, Count], Evaluation]
    penalty: Penalty
    constraints: Constraints
    optimiser: optax.GradientTransformationExtraArgs
    count: Numeric
    dtype: str
    diagonal: bool = False

    def solve(
        self, stages: Stages, start: Point, constraint_state: Any = None
    ) -> Optimum:
        """Run each stage from the best point so far."""
        xp = namespace(start)
        if is_traced(start):
            stages = Stages(*map(xp.asarray, stages))
        n_stages = len(stages.strides)

        def run_stage(number: Count, before: Optimum) -> Optimum:
            stride, max_steps, tolerance, use_prior = (part[number] for part in stages)
            is_pilot = stride > 1
            is_rescue = number == n_stages - 1
            has_estimate = before.outcome != Outcome.NO_OPTIMUM.value
            skipped = (max_steps == 0) | (is_rescue & has_estimate)
            # A skipped stage takes no step, so that `vmap` spends nothing on it.
            max_steps = xp.where(skipped, 0, max_steps)
            after = self.run(
                before, stride, max_steps, tolerance, use_prior, has_optimum=use_prior
            )
            # The next stage goes on from here only if this one found an optimum.
            lost = xp.where(
                is_pilot,
                after.outcome != Outcome.CONVERGED.value,
                after.outcome == Outcome.NO_OPTIMUM.value,
            )
            after = after._replace(point=xp.where(lost, before.point, after.point))
            return control.cond(skipped, lambda: before, lambda: after)

        return control.for_loop(
            n_stages, run_stage, self.unsolved(start, constraint_state)
        )

    def follow(self, before: Optimum, steps: int) -> Optimum:
        """Take that many steps without a test of convergence, on a noisy gradient."""
        return self.run(before, 1, steps, 0.0, before.use_prior)

    def remaining(
        self, hessian: Any, gradient: Point, point: Point, constraint_state: Any
    ) -> Point:
        """Newton's constrained step from a point with these derivatives."""
        curvature = curvature_of(hessian, rounding_of(self.dtype))
        return self.constraints.step(curvature, gradient, point, constraint_state).move

    def unsolved(self, start: Point, constraint_state: Any = None) -> Optimum:
        """Where a fit stands before its first stage."""
        xp = namespace(start)
        value, _, hessian = bowl(start, self.diagonal)
        running = xp.int32(Outcome.RUNNING)
        zero = xp.int32(0)
        return Optimum(
            start, value, hessian, constraint_state, zero, running, xp.asarray(False)
        )

    def run(
        self,
        before: Optimum,
        stride: Count,
        max_steps: Count,
        tolerance: Numeric,
        use_prior: Flag,
        has_optimum: Flag = np.True_,
    ) -> Optimum:
        """One stage."""
        xp = namespace(before.point)

        def objective(point: Point) -> Evaluation:
            return self.penalty.added_to(self.evaluate(point, stride), point, use_prior)

        problem = Problem(
            objective,
            self.constraints,
            self.optimiser,
            self.count,
            self.dtype,
            max_steps,
            tolerance,
            has_optimum,
        )
        end = minimise(
            problem,
            before.point,
            before.constraint_state,
            fallback=self.penalty.centre,
            diagonal=self.diagonal,
        )
        # Convergence is quadratic, so the last step needs no check. A fit that was
        # stopped outside the region takes it too.
        take_step = (end.outcome == Outcome.CONVERGED.value) | end.step.from_outside
        return Optimum(
            end.point + xp.where(take_step, end.step.move, 0),
            end.evaluation.value - xp.where(take_step, end.gain, 0),
            end.evaluation.hessian,
            end.step.constraint_state,
            xp.minimum(end.steps, max_steps),
            end.outcome,
            xp.asarray(use_prior),
        )
