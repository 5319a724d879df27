"""From branches to phases: which branch measured which, and what each weighs.

The space of fields is cut into one region for each phase, so that Z is the sum of their
parts whether or not chains ever cross between them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mixedstate.arrays import AnyArray, Host
from mixedstate.inference.phases.branches import Branch
from mixedstate.inference.phases.groups import Group, clusters, nearer
from mixedstate.inference.results import Estimate

# A branch is void if, anywhere, fewer than this share of its draws lie in its own
# region.
_LEAST_INSIDE = 0.4
# How many standard errors a phase is given the benefit of, when it may be left out.
_DOUBT = 4.0


class Phase(NamedTuple):
    """One phase.

    Attributes:
        log_partition: The log of its part of Z.
        branches: The position of each branch that measured it, and what that one found.
        arrival: What the chains of the most precise one did there.
        fields: Their fields.
    """

    log_partition: Estimate
    branches: dict[int, Estimate]
    arrival: Group
    fields: Float[AnyArray, "chains ..."]


class Phases(NamedTuple):
    """The phases of a model, from the heaviest down."""

    phases: list[Phase]

    @classmethod
    def of(
        cls, branches: Sequence[Branch], telling: Bool[Host, " statistics"]
    ) -> "Phases":
        """Sort the branches by where they arrived, and combine those that agree."""
        members = clusters([branch.arrival for branch in branches], telling)
        while True:
            inside = _inside_own_region(branches, members, telling)
            shares = {k: where.mean((1, 2)).min() for k, where in inside.items()}
            worst = min(shares, key=shares.__getitem__)
            if shares[worst] >= _LEAST_INSIDE:
                break
            # Without it the other regions grow, so they are drawn again.
            members = [[k for k in group if k != worst] for group in members]
            members = [group for group in members if group]

        phases = []
        for group in members:
            estimates = {k: branches[k].estimate(inside[k]) for k in group}
            best = branches[min(group, key=lambda k: estimates[k].stderr)]
            pooled = _pooled(list(estimates.values()))
            phases.append(Phase(pooled, estimates, best.arrival, best.fields))
        phases.sort(key=lambda phase: -phase.log_partition.value)
        return cls(phases)

    @property
    def _values(self) -> Float[Host, " phases"]:
        return np.array([phase.log_partition.value for phase in self.phases])

    @property
    def _errors(self) -> Float[Host, " phases"]:
        return np.array([phase.log_partition.stderr for phase in self.phases])

    @property
    def weights(self) -> Float[Host, " phases"]:
        """The probability of each phase."""
        return _shares(self._values)

    def log_partition(self) -> Estimate:
        """The log of the sum. A light phase's error counts as far as it matters."""
        total = np.logaddexp.reduce(self._values)
        each_raised = self._values + 2 * np.diag(self._errors)
        effects = (np.logaddexp.reduce(each_raised, axis=1) - total) / 2
        return Estimate(float(total), float(np.linalg.norm(effects)))

    def plausible_weights(self, count: int) -> Float[Host, "count phases"]:
        """So many sets of weights, which scatter as the errors allow."""
        rng = np.random.default_rng(0)
        noise = rng.standard_normal((count, len(self.phases)))
        noise = (noise - noise.mean(0)) / noise.std(0)
        return _shares(self._values + self._errors * noise)

    def heavier_than(self, weight: float) -> "Phases":
        """Without the phases that surely weigh less than this."""
        floor = np.max(self._values - _DOUBT * self._errors) + math.log(weight)
        may_matter = self._values + _DOUBT * self._errors > floor
        return Phases([p for p, matters in zip(self.phases, may_matter) if matters])


def _inside_own_region(
    branches: Sequence[Branch],
    members: list[list[int]],
    telling: Bool[Host, " statistics"],
) -> dict[int, Bool[Host, "visits chains draws"]]:
    """For each branch, which draws are nearer to its own phase than to any other."""
    inside = {}
    for own in members:
        for k in own:
            inside[k] = np.ones(branches[k].slopes.shape, bool)
            for other in members:
                if other is not own:
                    ends = (branches[own[0]].arrival, branches[other[0]].arrival)
                    inside[k] &= nearer(branches[k].totals, *ends, telling)
    return inside


def _pooled(estimates: Sequence[Estimate]) -> Estimate:
    """The precision-weighted mean, with its error widened if the estimates disagree."""
    values = np.array([estimate.value for estimate in estimates])
    errors = np.array([estimate.stderr for estimate in estimates])
    precisions = 1 / np.maximum(errors, 1e-12) ** 2
    mean = np.average(values, weights=precisions)
    misfit = precisions @ (values - mean) ** 2 / max(len(values) - 1, 1)
    return Estimate(float(mean), math.sqrt(max(misfit, 1) / precisions.sum()))


def _shares(log_weights: Float[Host, "... phases"]) -> Float[Host, "... phases"]:
    total = np.logaddexp.reduce(log_weights, axis=-1, keepdims=True)
    return np.asarray(np.exp(log_weights - total))
