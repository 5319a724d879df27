"""Following one path out and back, and the estimate of log Z that it gives.

Chains lag behind a changing law. On the way out that makes the integral too low, and on
the way back too high, so the two bracket the truth. Their mean is the estimate, and
half their gap counts in its error. A path that jumps between phases has a wide gap.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mixedstate.arrays import AnyArray, Host
from mixedstate.inference.phases.groups import Group
from mixedstate.inference.phases.paths import Path, Visit
from mixedstate.inference.replicates import student_factor
from mixedstate.inference.results import Estimate

# Two quadrature rules differ by chance too. Only what lies beyond this many standard
# errors counts as the error of the quadrature.
_NOISE_ALLOWANCE = 2
# The relative error that float32 leaves in the mean of a large sum.
_ROUNDING = 2e-7
# At the model itself, the chains stay this many times longer than at a node, twice
# over.
_STAY = 4

Visitor = Callable[[Path, float, int], Visit]
"""Visits a position of a path, for so many times the usual number of sweeps."""


class Branch(NamedTuple):
    """The record of one path. Its visits are the start, the way out, and the way back.

    Attributes:
        arrival: What the chains did at the model itself.
        fields: Where they were then.
    """

    path: Path
    slopes: Float[Host, "visits chains draws"]
    totals: Float[Host, "visits chains draws statistics"]
    arrival: Group
    fields: Float[AnyArray, "chains ..."]

    @classmethod
    def along(cls, path: Path, n_nodes: int, visit: Visitor) -> "Branch":
        """Go out along a path, stay at its end, and come back."""
        nodes, _ = _quadrature_rule(n_nodes)
        slopes = []
        totals = []
        moving = path

        def pass_through(positions: list[float]) -> None:
            nonlocal moving
            for position in positions:
                seen = visit(moving, position, 1)
                moving = moving._replace(fields=seen.fields)
                slopes.append(seen.slopes)
                totals.append(seen.totals)

        pass_through([0.0, *nodes.tolist()])
        for _ in range(2):
            arrival = visit(moving, 1.0, _STAY)
            moving = moving._replace(fields=arrival.fields)
        pass_through(nodes[::-1].tolist())
        return cls(
            path,
            np.array(slopes, float),
            np.array(totals, float),
            Group.of(arrival),
            arrival.fields,
        )

    @staticmethod
    def count_visits(n_nodes: int) -> int:
        """The length of a branch, in usual visits."""
        return 1 + 2 * n_nodes + 2 * _STAY

    def estimate(self, inside: Bool[Host, "visits chains draws"]) -> Estimate:
        """log Z of one region of fields, given which draws lie inside it.

        Within a region, d log Z / dτ is the mean of the same statistic over the region.
        """
        n_visits, n_chains, n_draws = inside.shape
        n_nodes = n_visits // 2
        _, weights = _quadrature_rule(n_nodes)

        # The first column has all the chains, and each other one leaves one chain out.
        kept = np.column_stack([np.ones(n_chains), 1 - np.eye(n_chains)])
        counts = inside.sum(2) @ kept
        means = np.where(inside, self.slopes, 0).sum(2) @ kept / counts
        out = means[1 : 1 + n_nodes]
        back = means[:n_nodes:-1]
        slopes = (out + back) / 2
        log_share = np.log(counts[0] / (n_draws * kept.sum(0)))
        values = self.path.log_partition + log_share + weights @ slopes

        _, coarse_weights = _quadrature_rule(n_nodes // 2)
        weight_gaps = weights.copy()
        weight_gaps[1::2] -= coarse_weights
        rule_gaps = weight_gaps @ slopes
        chance = _NOISE_ALLOWANCE**2 * _jackknife_variance(rule_gaps)

        variance = student_factor(n_chains) ** 2 * _jackknife_variance(values)
        variance += (weights @ (back - out)[:, 0] / 2) ** 2
        variance += max(rule_gaps[0] ** 2 - chance, 0)
        size = abs(self.path.log_partition) + np.abs(slopes[:, 0]).max()
        variance += (_ROUNDING * size) ** 2
        return Estimate(float(values[0]), math.sqrt(variance))


def _jackknife_variance(estimates: Float[Host, " columns"]) -> float:
    """The variance of the first estimate, from the others, which each lack a chain."""
    without_one = estimates[1:]
    return float((len(without_one) - 1) * without_one.var())


def _quadrature_rule(
    n_nodes: int,
) -> tuple[Float[Host, " nodes"], Float[Host, " nodes"]]:
    """The nodes and weights of Fejér's second rule on (0, 1), crowded toward 1.

    The rule is applied in u, where τ = 1 − u², because a nearly critical model changes
    fastest near τ = 1. With an odd number of nodes, every second one forms a coarser
    rule.
    """
    angles = np.pi * np.arange(1, n_nodes + 1) / (n_nodes + 1)
    odd = np.arange(1, n_nodes + 1, 2)
    series = (np.sin(np.outer(angles, odd)) / odd).sum(1)
    weights = 2 * np.sin(angles) / (n_nodes + 1) * series
    u = (1 + np.cos(angles)) / 2
    return 1 - u**2, weights * 2 * u
