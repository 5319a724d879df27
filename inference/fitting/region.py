"""The parameters that a fit may choose: within their bounds, and integrable."""

import numpy as np

from mixedstate import limits
from mixedstate.arrays import Host
from mixedstate.errors import NotIntegrableError
from mixedstate.families.categorical import AbstractFinite
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.fitting.coordinates import Coordinates
from mixedstate.inference.fitting.quadratic import Curvature, constrained_minimum
from mixedstate.integrability import Condition, Couplings
from mixedstate.verdict import conditions_of

MARGIN = 1e-3
"""How far inside its integrability condition a fit stays, as a share of the bound."""
_ROUNDS = 60
_CONSTRAINT_ENTRIES = 2**27


class Region:
    """A convex set, known through its bounds and through cutting planes found as they are needed.

    Attributes:
        at_bound: Which entries the last step left on a bound.
        at_edge: Which entries take part in an integrability condition that held the last step back.
    """

    def __init__(self, coordinates: Coordinates, margin: float) -> None:
        self._margin = margin
        self._coordinates, model = coordinates, coordinates.model
        self.lower, self.upper = coordinates.lower.copy(), coordinates.upper.copy()
        size = len(self.lower)
        self._rows, self._floors = np.zeros((0, size)), np.zeros(0)
        self.at_bound, self.at_edge = np.zeros(size, bool), np.zeros(size, bool)
        self._joint = None
        if not isinstance(model.family, AbstractFinite):
            # A model without per-site arrays is held integrable at every size, not only the data's.
            shape = (
                None
                if isinstance(model.graph, Lattice) and model.homogeneous
                else coordinates.shape
            )
            terms = [t.with_unchecked(None) if not t.fixed else t for t in model.terms]
            self._joint = Couplings(
                model.family, model.graph, terms, shape, coordinates.columns
            )

    def failing(self, point: Host) -> list[Condition]:
        """The integrability conditions that a point does not meet with half the margin to spare."""
        slack = self._margin / 2
        if self._joint is None:
            return []
        conditions = conditions_of(
            self._joint.at(point / self._coordinates.scale, slack)
        )[0]
        return [
            condition for condition in conditions if condition.violated(slack).any()
        ]

    def step(self, curvature: Curvature, gradient: Host, point: Host) -> Host:
        """The move from `point` that minimises the quadratic model within the region."""
        free = point - curvature.solve(gradient)
        for _ in range(_ROUNDS):
            target = self._nearest(curvature, free)
            if not (failing := self.failing(target)):
                return np.asarray(target - point)
            for condition in failing:
                self._cut(condition)
        if self.failing(point):
            raise NotIntegrableError(
                f"no values of the free terms make the model integrable: {failing[0].description}"
            )
        while self.failing(
            target
        ):  # the region is convex, so its edge lies between the two
            target = point + 0.7 * (target - point)
        return np.asarray(target - point)

    def _nearest(self, curvature: Curvature, free: Host) -> Host:
        """Solve with the known cuts, adding bounds to the working set until none is crossed."""
        low, high = free < self.lower, free > self.upper
        self.at_bound[:] = self.at_edge[:] = False
        if not (low.any() or high.any() or (self._rows @ free < self._floors).any()):
            return free
        while True:
            bounded = np.concatenate([np.flatnonzero(low), np.flatnonzero(high)])
            count = len(bounded)
            limits.require(
                (count + len(self._rows)) * len(free),
                _CONSTRAINT_ENTRIES,
                "active constraints × parameters",
            )
            rows = np.concatenate([np.zeros((count, len(free))), self._rows])
            rows[np.arange(count), bounded] = np.where(
                np.arange(count) < low.sum(), 1, -1
            )
            floors = np.concatenate([self.lower[low], -self.upper[high], self._floors])
            target, active = constrained_minimum(curvature, free, rows, floors)
            below, above = (target < self.lower) & ~low, (target > self.upper) & ~high
            if not (below.any() or above.any()):
                break
            low, high = low | below, high | above
        held = bounded[active[:count]]
        target[held] = np.concatenate([self.lower[low], self.upper[high]])[
            active[:count]
        ]
        self.at_bound[held] = True
        self.at_edge[:] = (np.abs(self._rows[active[count:]]) > 1e-9).any(0)
        recent = active[count:] | (np.arange(len(self._rows)) >= len(self._rows) - 200)
        self._rows, self._floors = self._rows[recent], self._floors[recent]
        return np.asarray(np.clip(target, self.lower, self.upper))

    def _cut(self, condition: Condition) -> None:
        slack = self._margin if condition.strict else 0.0
        margin = (condition.bound * (1 - slack) - condition.load).matrix[
            np.flatnonzero(condition.violated(slack))
        ]
        margin = margin if isinstance(margin, np.ndarray) else margin.toarray()
        rows, floors = margin[:, :-1] / self._coordinates.scale, -margin[:, -1]
        norms, entries = np.abs(rows).max(1), np.count_nonzero(rows, axis=1)
        if not norms.all():
            raise NotIntegrableError(
                f"the model's fixed terms are not integrable: {condition.description}"
            )
        rows, floors = rows / norms[:, None], floors / norms
        if condition.strict:
            floors = floors + 1e-6  # keeps a bound that has no load clear of zero
        single = entries == 1
        for row, floor in zip(rows[single], floors[single]):
            if row[at := np.abs(row).argmax()] > 0:
                self.lower[at] = max(self.lower[at], floor)
            else:
                self.upper[at] = min(self.upper[at], -floor)
        self._rows = np.concatenate([self._rows, rows[~single]])
        self._floors = np.concatenate([self._floors, floors[~single] + 1e-9])
