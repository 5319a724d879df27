"""The nearest point that obeys linear constraints, in the metric of a Hessian.

The problem is solved through its dual, which has one multiplier for each constraint.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mixedstate import control
from mixedstate.arrays import AnyArray, Count, Flag, namespace
from mixedstate.inference.fitting.curvature import Curvature, inverse_root

Point = Float[AnyArray, " parameters"]
RowFlags = Bool[AnyArray, " rows"]


class _Dual(NamedTuple):
    """Minimising ½ λᵀGλ − tᵀλ gives the multipliers λ, which move the point."""

    gram: Float[AnyArray, "rows rows"]
    shortfall: Float[AnyArray, " rows"]
    directions: Float[AnyArray, "parameters rows"]

    @classmethod
    def of(
        cls, curvature: Curvature, point: Point, rows: AnyArray, floors: AnyArray
    ) -> "_Dual":
        """The dual problem, scaled so that G has a unit diagonal."""
        xp = namespace(point, rows)
        directions = curvature.solve(rows.T)
        gram = rows @ directions
        squares = gram.diagonal()
        scale = xp.where(squares > 0, squares, 1) ** -0.5
        return cls(
            scale[:, None] * gram * scale[None, :],
            scale * (floors - rows @ point),
            directions * scale[None, :],
        )

    def multipliers(self, active: RowFlags) -> Float[AnyArray, " rows"]:
        """The multipliers that make the active constraints hold with equality."""
        xp = namespace(self)
        damping = max(4 * float(np.finfo(self.gram.dtype).eps), 1e-13)
        if xp is np:
            multipliers = np.zeros(len(active))
            block = self.gram[np.ix_(active, active)]
            block = block + damping * np.eye(len(block))
            multipliers[active] = np.linalg.solve(block, self.shortfall[active])
            return multipliers
        block = xp.where(active[:, None] & active[None, :], self.gram, 0)
        whitening, _ = inverse_root(block, xp.ones_like(self.shortfall), damping)
        shortfall = xp.where(active, self.shortfall, 0)
        solved: AnyArray = whitening.T @ (whitening @ shortfall)
        return solved


class _ActiveSet(NamedTuple):
    multipliers: Float[AnyArray, " rows"]
    active: RowFlags
    changed: Flag
    iteration: Count


def nearest_within(
    curvature: Curvature,
    point: Point,
    rows: Float[AnyArray, "rows parameters"],
    floors: Float[AnyArray, " rows"],
    guess: RowFlags,
) -> tuple[Point, RowFlags]:
    """The nearest point with rows @ point ≥ floors, by Lawson and Hanson's method.

    Args:
        curvature: The metric.
        point: The point to project.
        rows: The constraints' normals.
        floors: Their right-hand sides.
        guess: The constraints that are likely to hold the point back.

    Returns:
        The projection, and the constraints that do hold it back.
    """
    xp = namespace(point, rows)
    if not len(rows):
        return point, guess
    dual = _Dual.of(curvature, point, rows, floors)
    tolerance = 10 * float(np.finfo(dual.gram.dtype).eps) * dual.shortfall.max()

    def exchange(state: _ActiveSet) -> _ActiveSet:
        # Move toward the solution on the active set, until a multiplier reaches zero.
        current = state.multipliers
        wanted = dual.multipliers(state.active)
        blocked = wanted < 0
        reach = xp.where(blocked, current / xp.where(blocked, current - wanted, 1), 1)
        multipliers = current + reach.min() * (wanted - current)
        leaving = blocked & (reach <= reach.min())

        # If none did, the most violated of the other constraints joins.
        violation = xp.where(state.active, 0, dual.shortfall - dual.gram @ multipliers)
        worst = xp.arange(len(rows)) == violation.argmax()
        joining = worst & (violation > tolerance) & ~blocked.any()
        return _ActiveSet(
            xp.where(leaving, 0, multipliers),
            (state.active & ~leaving) | joining,
            (leaving | joining).any(),
            state.iteration + 1,
        )

    def unfinished(state: _ActiveSet) -> Flag:
        # Rounding can make the exchanges cycle.
        return state.changed & (state.iteration < 4 * len(rows) + 4)

    violated = dual.shortfall > 0
    active = (violated | guess) & violated.any()
    start = _ActiveSet(xp.zeros_like(floors), active, violated.any(), xp.int32(0))
    end = control.while_loop(unfinished, exchange, start)
    return point + dual.directions @ end.multipliers, end.active


def nearest_on(
    curvature: Curvature,
    point: Point,
    rows: Float[AnyArray, "rows parameters"],
    floors: Float[AnyArray, " rows"],
    active: RowFlags,
) -> Point:
    """The nearest point at which the active constraints hold with equality."""
    if not len(rows):
        return point
    dual = _Dual.of(curvature, point, rows, floors)
    return point + dual.directions @ dual.multipliers(active)
