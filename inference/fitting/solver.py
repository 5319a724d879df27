"""The one loop behind every fit: evaluate, accept or retreat, and ask optax for a move.

While JAX traces, the loop is a `lax.while_loop`. Objectives that need the host, such as
streams and simulations, run the same lines on NumPy arrays.
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import optax
from jaxtyping import Float

from mixedstate import control
from mixedstate.arrays import AnyArray, Count, Flag, Numeric, is_traced, namespace
from mixedstate.inference.fitting.curvature import (
    Curvature,
    curvature_of,
    variance_inflation,
)
from mixedstate.inference.fitting.optimisers import Newton
from mixedstate.inference.fitting.projection import Point


@dataclasses.dataclass(frozen=True)
class Safeguards:
    """The tuned constants of the loop. Lengths are in standardised units.

    Attributes:
        halvings: The most times that one move is halved.
        reach: No entry of a move exceeds this many times (2 + |entry of the point|).
        negligible_gain: A step that gains fewer nats says nothing more about the data.
        resolved: A number times the loss's rounding error must stay below this.
        furthest: No finite optimum lies further out, however many digits there are.
        least_effect: A parameter whose curvature is less has no effect.
    """

    halvings: int = 40
    reach: float = 4.0
    negligible_gain: float = 1e-5
    resolved: float = 0.05
    furthest: float = 1e10
    least_effect: float = 1e-8


_SAFEGUARDS = Safeguards()


class Evaluation(NamedTuple):
    """A loss in nats, and its derivatives.

    The Hessian is a dense matrix, a SciPy sparse one, or a vector for a diagonal one.
    """

    value: Numeric
    gradient: Float[AnyArray, " parameters"]
    hessian: Any


class Step(NamedTuple):
    """The move that minimises a quadratic model of the loss, within the constraints.

    Attributes:
        move: The move.
        constraint_state: What carries over to the next step, such as a region's `Rows`.
        from_outside: Whether the starting point itself breaks them.
        infeasible: Whether no point could be found that obeys them.
    """

    move: Point
    constraint_state: Any = None
    from_outside: Flag = np.False_
    infeasible: Flag = np.False_


@runtime_checkable
class Constraints(Protocol):
    """The part of a problem that is not smooth: a region, or a lasso's penalty."""

    def step(
        self,
        curvature: Curvature,
        gradient: Point,
        point: Point,
        constraint_state: Any,
        /,
    ) -> Step:
        """The move from `point` that minimises the quadratic model and this part."""


class Unconstrained:
    """No constraints at all."""

    def step(
        self,
        curvature: Curvature,
        gradient: Point,
        point: Point,
        constraint_state: None,
    ) -> Step:
        """Newton's step."""
        return Step(-curvature.solve(gradient))


class Outcome(enum.IntEnum):
    """Why the loop ended. An array holds one of these."""

    RUNNING = 0
    CONVERGED = 1
    OUT_OF_STEPS = 2
    STALLED = 3
    """No part of the last step lowers the loss."""
    NO_OPTIMUM = 4
    """The loss is flat in some direction, or falls without end."""
    NOT_FINITE = 5
    INFEASIBLE = 6


@dataclasses.dataclass(frozen=True)
class Problem:
    """A loss to minimise, and when to stop.

    Attributes:
        objective: Evaluates the loss at a point whose entries are of order one.
        constraints: Where the point may go.
        optimiser: Proposes each move.
        count: The number of sites that the loss adds up.
        dtype: The precision in which sites are evaluated.
        max_steps: The most moves to make.
        tolerance: Newton's step must be this small, relative to the point, and change
            the sites' laws by no more than this many standard deviations.
        has_optimum: Whether a finite optimum is certain, so that the loop need not
            watch for its absence.
    """

    objective: Callable[[Point], Evaluation]
    constraints: Constraints
    optimiser: optax.GradientTransformationExtraArgs
    count: Numeric
    dtype: str
    max_steps: Count
    tolerance: Numeric
    has_optimum: Flag = np.True_

    @property
    def rounding(self) -> float:
        """The relative error of the loss and of its derivatives."""
        return rounding_of(self.dtype)


def rounding_of(dtype: str) -> float:
    """The relative error of sums of sites that were evaluated in some precision."""
    return max(4 * float(np.finfo(dtype).eps), 1e-13)


class State(NamedTuple):
    """Where the loop stands.

    Attributes:
        point: The last point that was accepted.
        evaluation: The loss there.
        step: Newton's step from there.
        gain: The fall in the loss that this step promises.
        trial: The point to evaluate next.
        optimiser_state: The optimiser's own.
        steps: How many moves the optimiser has proposed.
        halvings: How many times the last one has been halved.
        outcome: An `Outcome`.
    """

    point: Point
    evaluation: Evaluation
    step: Step
    gain: Numeric
    trial: Point
    optimiser_state: Any
    steps: Count
    halvings: Count
    outcome: Count


def minimise(
    problem: Problem,
    start: Point,
    constraint_state: Any = None,
    *,
    fallback: Point | None = None,
    diagonal: bool = False,
) -> State:
    """Run the optimiser until Newton's step is negligible.

    Args:
        problem: What to minimise.
        start: The first point to try. It need not obey the constraints.
        constraint_state: What the constraints start with.
        fallback: If the loss is not finite at the start, the loop goes on from the
            nearest point to this one that obeys the constraints.
        diagonal: Whether the objective's Hessians are diagonal.
    """
    xp = namespace(start)
    zero = xp.zeros_like(start)
    state = State(
        point=start if fallback is None else fallback,
        evaluation=bowl(start, diagonal),
        step=Step(zero, constraint_state),
        gain=xp.asarray(np.inf, start.dtype),
        trial=start,
        optimiser_state=problem.optimiser.init(start),
        steps=xp.int32(0),
        halvings=xp.int32(0),
        outcome=_first_true(
            [(problem.max_steps < 1, Outcome.OUT_OF_STEPS)], like=start
        ),
    )
    return control.while_loop(
        lambda state: state.outcome == Outcome.RUNNING.value,
        lambda state: _advance(problem, state),
        state,
    )


def bowl(like: Point, diagonal: bool) -> Evaluation:
    """What stands in for the loss until a finite one is seen.

    Newton's step in this bowl goes to the nearest point that obeys the constraints.
    """
    xp = namespace(like)
    hessian = xp.ones_like(like)
    if is_traced(like) and not diagonal:  # a compiled loop keeps its shapes
        hessian = xp.diag(hessian)
    return Evaluation(xp.asarray(np.inf, like.dtype), xp.zeros_like(like), hessian)


def _advance(problem: Problem, state: State) -> State:
    """Evaluate the trial point. Then go on from it, or try a shorter move."""
    here = problem.objective(state.trial)
    accepted = _is_acceptable(problem, state, here)
    state = control.cond(
        accepted,
        lambda: state._replace(point=state.trial, evaluation=here),
        lambda: state,
    )
    nothing_to_retreat_to = state.evaluation.value == np.inf
    return control.cond(
        accepted | nothing_to_retreat_to,
        lambda: _propose(problem, state),
        lambda: _retreat(state),
    )


def _is_acceptable(problem: Problem, state: State, here: Evaluation) -> Flag:
    """Any finite loss is acceptable, except that Newton's method never goes uphill."""
    xp = namespace(state.point)
    finite: Flag = xp.isfinite(here.value + here.gradient.sum() + here.hessian.sum())
    if not isinstance(problem.optimiser, Newton):
        return finite
    before = state.evaluation.value
    noise = problem.rounding * (xp.abs(before) + problem.count)
    lower = here.value <= before + noise
    # The loss is convex, so a slope that is still downhill proves a fall that rounding
    # may hide.
    downhill = here.gradient @ (state.trial - state.point) <= 0
    acceptable: Flag = finite & (lower | downhill | state.step.from_outside)
    return acceptable


def _retreat(state: State) -> State:
    halvings = state.halvings + 1
    stalled = halvings > _SAFEGUARDS.halvings
    return state._replace(
        trial=(state.point + state.trial) / 2,
        halvings=halvings,
        outcome=_first_true([(stalled, Outcome.STALLED)], like=state.point),
    )


def _propose(problem: Problem, state: State) -> State:
    """Find Newton's step, test it for convergence, and ask the optimiser for a move."""
    xp = namespace(state.point)
    point = state.point
    value, gradient, hessian = state.evaluation
    curvature = curvature_of(hessian, problem.rounding)
    step = problem.constraints.step(
        curvature, gradient, point, state.step.constraint_state
    )
    gain = -step.move @ (gradient + curvature.times(step.move) / 2)

    move, optimiser_state = problem.optimiser.update(
        gradient,
        state.optimiser_state,
        point,
        value=value,
        curvature=curvature,
        newton_step=step.move,
        count=problem.count,
    )
    if not isinstance(problem.optimiser, Newton):
        # The nearest move to the optimiser's that obeys the constraints.
        pull = -curvature.times(move)
        move = problem.constraints.step(
            curvature, pull, point, step.constraint_state
        ).move
    # A nearly flat direction must not throw the search far beyond where the quadratic
    # model holds.
    longest = _SAFEGUARDS.reach * (2 + xp.abs(point))
    move = move / xp.maximum(1, (xp.abs(move) / longest).max())
    # Until a finite loss is seen, the move is the one into the region.
    move = xp.where(value == np.inf, step.move, move)

    return state._replace(
        step=step,
        gain=gain,
        trial=point + move,
        optimiser_state=optimiser_state,
        steps=state.steps + 1,
        halvings=xp.int32(0),
        outcome=_outcome(problem, state, curvature, step, gain),
    )


def _outcome(
    problem: Problem, state: State, curvature: Curvature, step: Step, gain: Numeric
) -> Count:
    """Whether the loop ends at the accepted point, and why."""
    xp = namespace(state.point)
    tolerance = problem.tolerance
    finite = xp.less(state.evaluation.value, np.inf)
    short = (xp.abs(step.move) <= tolerance * (1 + xp.abs(state.point))).all()
    small_gain = xp.abs(gain) <= xp.maximum(tolerance, tolerance**2 * problem.count / 2)
    converged = finite & short & small_gain

    # Near a finite optimum Newton's gains collapse. Where the loss only levels off, as
    # with separated data, they fade slowly while the steps stay long.
    fading = (gain < _SAFEGUARDS.negligible_gain) & (gain > state.gain / 10)
    levels_off = fading & ~short
    resolvable = _SAFEGUARDS.resolved / problem.rounding
    distance = xp.abs(state.point).max()
    beyond_precision = distance > min(resolvable, _SAFEGUARDS.furthest)
    singular = variance_inflation(curvature) > resolvable
    effects = curvature.diagonal * (1 + state.point**2)
    without_effect = effects.min() < _SAFEGUARDS.least_effect
    flat = singular | without_effect
    no_optimum = levels_off | beyond_precision | (converged & flat)

    return _first_true(
        [
            (step.infeasible, Outcome.INFEASIBLE),
            (~finite & (state.steps > 0), Outcome.NOT_FINITE),
            (finite & no_optimum & ~problem.has_optimum, Outcome.NO_OPTIMUM),
            (converged, Outcome.CONVERGED),
            (finite & (state.steps >= problem.max_steps), Outcome.OUT_OF_STEPS),
        ],
        like=state.point,
    )


def _first_true(cases: list[tuple[Flag, Outcome]], like: AnyArray) -> Count:
    """The outcome of the first case that holds, or else `RUNNING`."""
    xp = namespace(like)
    outcome: Count = xp.int32(Outcome.RUNNING)
    for holds, candidate in reversed(cases):
        outcome = xp.where(holds, xp.int32(candidate), outcome)
    return outcome
