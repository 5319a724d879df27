"""The values that a fit may choose: within their bounds, and integrable.

The region is convex, and a fit sees it as rows A·values ≥ b. A bound is one row. A
condition for integrability adds a row whenever a step would break it: the plane that
touches it there, found by differentiating the family's own conditions. The motion
texture ends with five rows, four for h ≥ 0 and one for b > Σh.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mixedstate import control, lags, limits
from mixedstate.arrays import (
    AnyArray,
    Count,
    Flag,
    Host,
    Numeric,
    detached,
    is_traced,
    namespace,
)
from mixedstate.families.categorical import AbstractFinite
from mixedstate.inference.fitting.coordinates import Coordinates, FreeTerms
from mixedstate.inference.fitting.curvature import Curvature, DiagonalCurvature
from mixedstate.inference.fitting.projection import Point, nearest_on, nearest_within
from mixedstate.inference.fitting.solver import Step
from mixedstate.integrability import Condition
from mixedstate.model import AutoModel
from mixedstate.verdict import conditions_of, couplings_of

MARGIN = 1e-3
"""How far inside its integrability condition a fit stays, as a share of the bound."""
_CUTTING_ROUNDS = 60
_SHRINKING_ROUNDS = 40  # that follow, each of which keeps this share of the move:
_SHRINKING = 0.7
_HOST_CUTS = 32  # taken in one round
_HOST_ROWS = 200  # kept although they are not active
_HOST_ENTRIES = 2**27


class Rows(NamedTuple):
    """Constraints matrix @ values ≥ floors.

    Attributes:
        active: Which of them held the last step back.
        touching: For a row that came from a condition, the values at which it was
            taken. They are NaN for a bound, and for a slot that is still empty.
    """

    matrix: Float[AnyArray, "rows parameters"]
    floors: Float[AnyArray, " rows"]
    active: Bool[AnyArray, " rows"]
    touching: Float[AnyArray, "rows parameters"]

    @classmethod
    def of(
        cls, matrix: AnyArray, floors: AnyArray, touching: Numeric = np.nan
    ) -> "Rows":
        """New rows, none of them active."""
        xp = namespace(matrix, floors)
        touching = xp.broadcast_to(touching, matrix.shape)
        return cls(matrix, floors, xp.zeros(len(matrix), bool), touching)

    def selected(self, which: AnyArray) -> "Rows":
        """Some of the rows."""
        return Rows(*(part[which] for part in self))

    def joined(self, other: "Rows") -> "Rows":
        """These rows, and then the others."""
        xp = namespace(self, other)
        return Rows(*(xp.concatenate(parts) for parts in zip(self, other)))


class _Search(NamedTuple):
    """The state of the loop that projects, cuts, and projects again."""

    target: Point
    rows: Rows
    outside: Flag
    round: Count


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Region:
    """The values of a model's free terms that a fit may choose.

    Under `jit` the rows have a fixed number of slots. On the host they grow as needed.
    If it need not be `integrable`, each conditional law must still exist.
    """

    model: AutoModel
    coordinates: Coordinates
    margin: float = dataclasses.field(default=MARGIN, metadata={"static": True})
    integrable: bool = dataclasses.field(default=True, metadata={"static": True})

    def first_rows(self) -> Rows:
        """The rows to start from."""
        free = self.coordinates.free
        if not is_traced(self):
            return Rows.of(np.zeros((0, free.size)), np.zeros(0))
        bounds = _bound_rows(free, np.isfinite(free.lower), np.isfinite(free.upper))
        slots = self._n_slots
        empty = Rows.of(jnp.zeros((slots, free.size)), jnp.full(slots, -1.0))
        return bounds.joined(empty)

    def step(
        self, curvature: Curvature, gradient: Point, point: Point, rows: Rows
    ) -> Step:
        """The move from `point` that minimises the quadratic model in the region."""
        xp = namespace(point)
        unconstrained = point - curvature.solve(gradient)

        def project_and_cut(search: _Search) -> _Search:
            normals = self.coordinates.normals(search.rows.matrix)
            target, active = nearest_within(
                curvature,
                unconstrained,
                normals,
                search.rows.floors,
                search.rows.active,
            )
            # If the cuts do not close in, retreat: the region is convex, so its edge
            # lies between the point and the target.
            retreat = point + _SHRINKING * (search.target - point)
            target = xp.where(search.round < _CUTTING_ROUNDS, target, retreat)
            rows, outside = self._cut(search.rows._replace(active=active), target)
            return _Search(target, rows, outside, search.round + 1)

        def unfinished(search: _Search) -> Flag:
            return search.outside & (search.round < _CUTTING_ROUNDS + _SHRINKING_ROUNDS)

        start = _Search(unconstrained, rows, xp.asarray(True), xp.int32(0))
        end = control.while_loop(unfinished, project_and_cut, start)
        normals = self.coordinates.normals(end.rows.matrix)
        tolerance = self.coordinates.resolution * xp.linalg.norm(normals, axis=1)
        from_outside = (normals @ point < end.rows.floors - tolerance).any()
        return Step(end.target - point, end.rows, from_outside, end.outside)

    def nearest(self, point: Point) -> Point:
        """The nearest point of the region, on the host."""
        identity = DiagonalCurvature(np.ones_like(point))
        step = self.step(identity, np.zeros_like(point), point, self.first_rows())
        nearest: Point = point + step.move
        return nearest

    def step_on_edge(
        self, curvature: Curvature, gradient: Point, point: Point, rows: Rows
    ) -> Point:
        """Newton's step with the active rows held, which can be differentiated."""
        normals = self.coordinates.normals(rows.matrix)
        target = point - curvature.solve(gradient)
        return nearest_on(curvature, target, normals, rows.floors, rows.active) - point

    def retaken(self, rows: Rows) -> Rows:
        """The same rows, as functions of the model's fixed values and covariates."""
        if not self._n_slots:
            return rows
        is_cut = ~jnp.isnan(rows.touching[:, 0])
        touching = jnp.where(is_cut[:, None], rows.touching, 0)
        cuts, _ = jax.vmap(lambda values: self._cuts(values, 1))(touching)
        return rows._replace(
            matrix=jnp.where(is_cut[:, None], cuts.matrix[:, 0], rows.matrix),
            floors=jnp.where(is_cut, cuts.floors[:, 0], rows.floors),
        )

    def held_values(self, rows: Rows) -> Bool[AnyArray, " parameters"]:
        """Which values take part in a constraint that is active."""
        xp = namespace(rows)
        effects = xp.abs(rows.matrix) * self.coordinates.units[None, :]
        largest = effects.max(axis=1, keepdims=True)
        held: AnyArray = xp.any(rows.active[:, None] & (effects > 1e-9 * largest), 0)
        return held

    def conditions(self, values: Point) -> list[Condition]:
        """The family's conditions for integrability, at these free values."""
        model = self.model
        if isinstance(model.family, AbstractFinite):
            return []
        free = self.coordinates.free
        terms = model.holding(free.unflatten(values)).terms
        joint = couplings_of(
            model.family,
            model.graph.without_reflection(),
            terms,
            free.sites,
            self.margin / 2,
            model.centred,
        )
        joint = dataclasses.replace(joint, feedback=lags.feedback(terms))
        if not self.integrable:
            return joint.positive(*model.family.positive)
        return conditions_of(model.family, joint)[0]

    @functools.cached_property
    def _n_slots(self) -> int:
        """How many cuts a compiled fit has room for."""
        size = self.coordinates.free.size
        slots = 0
        for condition in self.conditions(jnp.zeros(size)):
            slots += len(condition.slack()) if condition.linear else 2 * size
        # At most `size` rows are active at once; the spare ones save cutting again.
        return min(slots, 2 * size)

    def _cut(self, rows: Rows, target: Point) -> tuple[Rows, Flag]:
        """Add rows that exclude the target. Also returns whether any was needed."""
        if not is_traced(target):
            return self._cut_on_host(rows, np.asarray(target))
        slots = self._n_slots
        if not slots:
            return rows, jnp.asarray(False)
        values = self.coordinates.rounded_values(target)
        cut, violated = self._cuts(jnp.asarray(values), 1)

        # The cut takes an empty slot, or else that of the cut which is furthest away.
        lengths = jnp.linalg.norm(self.coordinates.normals(rows.matrix), axis=1)
        distances = (rows.matrix @ values - rows.floors) / lengths
        slot = jnp.argmax(jnp.where(rows.active, -jnp.inf, distances)[-slots:])
        chosen = violated[0] & (jnp.arange(slots - len(lengths), slots) == slot)

        def written(old: Array, new: Array) -> Array:
            return jnp.where(chosen.reshape(-1, *[1] * (old.ndim - 1)), new, old)

        return jax.tree.map(written, rows, cut), violated[0]

    def _cut_on_host(self, rows: Rows, target: Host) -> tuple[Rows, Flag]:
        coordinates = self.coordinates
        free = coordinates.free
        values = coordinates.rounded_values(target)
        overshoot = np.asarray(
            (coordinates.values(target) - values) / coordinates.units
        )
        below = overshoot < -coordinates.resolution
        above = overshoot > coordinates.resolution
        if below.any() or above.any():
            n_rows = len(rows.floors) + int(below.sum() + above.sum())
            what = "active constraints × parameters"
            limits.require(n_rows * free.size, _HOST_ENTRIES, what)
            return rows.joined(_bound_rows(free, below, above)), np.True_

        # NumPy can tell whether there is anything to cut, and needs no compilation.
        conditions = self.conditions(values)
        failing = any(c.violated(self.margin / 2).any() for c in conditions)
        if not failing or not np.isfinite(values).all():
            return rows, np.False_
        with jax.enable_x64(True):
            found = _compiled_cuts(detached(self), values, _HOST_CUTS)
            cuts, violated = jax.device_get(found)
        is_bound = np.isnan(rows.touching[:, 0])
        recent = np.arange(len(rows.floors)) >= len(rows.floors) - _HOST_ROWS
        kept = rows.selected(rows.active | is_bound | recent)
        return kept.joined(cuts.selected(violated)), violated.any()

    def _cuts(self, values: Array, count: int) -> tuple[Rows, Bool[Array, " rows"]]:
        """Planes that touch the most violated conditions, and which are violated.

        A row asks for the whole margin, and a condition counts as violated within half
        of it. The gap between the two ends the cutting at a curved edge.
        """

        def slack_at(values: Array) -> tuple[Array, dict[str, Array]]:
            conditions = self.conditions(values)
            slack = jnp.concatenate([c.slack(self.margin) for c in conditions])
            severity = jnp.concatenate([self._severity(c) for c in conditions])
            strict = [jnp.full(len(c.slack()), c.strict) for c in conditions]
            return slack, {"severity": severity, "strict": jnp.concatenate(strict)}

        slack, pullback, entries = jax.vjp(slack_at, values, has_aux=True)
        severity = entries["severity"]
        if count == 1:
            worst = jnp.argmax(severity, keepdims=True)
        else:
            worst = jax.lax.top_k(severity, min(count, len(severity)))[1]
        picks = jax.nn.one_hot(worst, len(slack), dtype=slack.dtype)
        (matrix,) = jax.vmap(pullback)(picks)

        # A little clearance keeps rounding from breaking the condition again. A sign
        # condition on a single term needs none, as `rounded_values` makes it exact.
        needs_clearance = entries["strict"][worst] | ((matrix != 0).sum(axis=1) > 1)
        normals = control.without_gradient(self.coordinates.normals(matrix))
        clearance = 10 * self.coordinates.resolution * jnp.linalg.norm(normals, axis=1)
        floors = matrix @ values - slack[worst]
        floors += jnp.where(needs_clearance, clearance, 0)
        return Rows.of(matrix, floors, values), severity[worst] > 0

    def _severity(self, condition: Condition) -> Array:
        """Between 1 and 2 for entries that are violated, and 0 for the others."""
        bound, load = condition.sides()
        excess = (load - bound) / jnp.maximum(jnp.abs(bound) + jnp.abs(load), 1e-30)
        violated = condition.violated(self.margin / 2) & jnp.isfinite(excess)
        return jnp.where(violated, 1.5 + excess / 2, 0)


@jax.jit(static_argnums=2)
def _compiled_cuts(region: Region, values: Array, count: int) -> tuple[Rows, Array]:
    return region._cuts(values, count)


def _bound_rows(
    free: FreeTerms, lower: Bool[Host, " parameters"], upper: Bool[Host, " parameters"]
) -> Rows:
    """The rows of some lower bounds and some upper bounds."""
    entries = np.concatenate([np.flatnonzero(lower), np.flatnonzero(upper)])
    signs = np.repeat([1.0, -1.0], [lower.sum(), upper.sum()])
    matrix = np.zeros((len(entries), free.size))
    matrix[np.arange(len(entries)), entries] = signs
    return Rows.of(matrix, signs * np.append(free.lower[lower], free.upper[upper]))
