"""The scatter of scores between blocks, by which errors allow for a wrong model.

If the conditionals are right, only neighbours' scores are correlated. On real data
those of distant sites and of successive replicates are too. The sums of the scores over
a few large blocks show that, but they are too few to estimate it precisely. So they add
to the model's own covariance, and only in so far as they scatter more than chance
allows.

A block is a run of whole replicates, or if those are few, a band of consecutive sites.
"""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Integer, Shaped

from mixedstate.arrays import AnyArray, Host, Numeric, is_traced, namespace
from mixedstate.errors import ModelError
from mixedstate.fields import Fields
from mixedstate.graphs.graph import Graph
from mixedstate.inference.replicates import student_factor
from mixedstate.inference.structure import ranks_by_nearness
from mixedstate.model import AutoModel

Errors = Literal["robust", "model", "groups"]
"""Which kind of standard errors a fit gives."""

BLOCKS = 4
"""How many blocks there are, at most."""
RUNS = 64
"""Scores are summed over so many runs, which join into blocks of about equal weight."""
LEAST_REPLICATES = 4
"""Fewer replicates than this are cut into bands."""
# The blocks count once their scatter is this many standard errors above the model's.
_STANDARD_ERRORS = 2.5


class RunScores(NamedTuple):
    """The sum of the scores, and of the sites' weights, in each run or group."""

    sums: Float[AnyArray, "runs parameters"]
    weights: Float[AnyArray, " runs"]

    def in_blocks(self) -> "RunScores":
        """The runs, joined in order."""
        xp = namespace(self)
        blocks = block_of_runs(self.weights)
        members = xp.arange(BLOCKS, dtype=blocks.dtype)[:, None] == blocks[None]
        joining = members.astype(self.sums.dtype)
        return RunScores(joining @ self.sums, joining @ self.weights)

    @property
    def n_blocks(self) -> Numeric:
        """How many hold any sites. Unequal ones count for fewer (Kish)."""
        shares = self.weights / self.weights.sum()
        count: Numeric = 1 / (shares @ shares)
        return count

    def root(self) -> Float[AnyArray, "parameters runs"]:
        """R, such that R Rᵀ estimates the covariance of the total."""
        xp = namespace(self)
        shares = self.weights / self.weights.sum()
        # A constraint or a penalty leaves the scores with a mean.
        centred = self.sums - xp.outer(shares, self.sums.sum(axis=0))
        root: AnyArray = centred.T / xp.sqrt(xp.maximum(1 - 1 / self.n_blocks, 0.5))
        return root

    def widening(self) -> Numeric:
        """What makes ±1.96 errors cover 95%, with so few degrees of freedom."""
        return student_factor(namespace(self).maximum(self.n_blocks, 2))


def block_of_runs(
    weights: Float[AnyArray, " runs"], count: int = BLOCKS
) -> Float[AnyArray, " runs"]:
    """The number of the block that each run joins."""
    xp = namespace(weights)
    middles = xp.cumsum(weights) - weights / 2
    blocks: AnyArray = xp.floor(count * middles / weights.sum())
    return blocks


def share_beyond_chance(ratio: Numeric, blocks: RunScores) -> Numeric:
    """The part of the blocks' scatter that counts, by James and Stein's shrinkage.

    Args:
        ratio: tr(H⁻¹J) by the blocks, over the same by the model.
        blocks: The blocks.
    """
    xp = namespace(blocks)
    freedom = blocks.sums.shape[1] * xp.maximum(blocks.n_blocks - 1, 1e-6)
    by_chance = 1 + _STANDARD_ERRORS * xp.sqrt(2 / freedom)
    share: Numeric = 1 - by_chance / xp.maximum(ratio, by_chance)
    return share


def run_at(positions: AnyArray, n_replicates: Numeric) -> Integer[AnyArray, "..."]:
    """The run of each site, from its place in the flattened data, in replicates."""
    xp = namespace(positions)
    count = xp.asarray(n_replicates, positions.dtype)
    starts = xp.where(count < LEAST_REPLICATES, positions, xp.floor(positions))
    runs: AnyArray = xp.minimum(starts * RUNS / count, RUNS - 1).astype(np.int32)
    return runs


def summed(
    scores: Float[Host, "items parameters"], runs: Host, weights: Host
) -> RunScores:
    """The totals of some scores within their runs, on the host."""
    count = max(RUNS, runs.max() + 1)
    sums = [np.bincount(runs, column, count) for column in scores.T]
    return RunScores(np.transpose(sums), np.bincount(runs, weights, count))


def by_replicate(
    scores: Float[Host, "replicates parameters"], fields: Fields, is_whole: bool = True
) -> RunScores:
    """Runs or groups of the scores of whole replicates, or else runs of their parts."""
    weights = np.ones(len(scores))
    if fields.groups is None:
        positions = np.arange(len(scores), dtype=float)
        return summed(scores, np.asarray(run_at(positions, len(scores))), weights)
    groups = fields.groups.reshape(len(fields.groups), -1)
    if not is_whole or np.ptp(groups, axis=1).any():
        raise ModelError(
            "this engine scores whole fields, so its groups must be whole replicates; "
            "PseudoLikelihood takes any"
        )
    return summed(scores, groups[:, 0], weights)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Partition:
    """The run of each site, or its group if the user gave them."""

    labels: Shaped[AnyArray, "#replicates *sites"]
    count: int = dataclasses.field(metadata={"static": True})


def partitions_of(model: AutoModel, fields: Fields) -> tuple[Partition, ...]:
    """The ways in which the sites are cut into runs."""
    if fields.groups is not None:
        return (Partition(fields.groups, int(fields.groups.max()) + 1),)
    n_replicates = len(fields.values)
    places = places_of(model, fields)
    replicates = np.arange(n_replicates).reshape(-1, *[1] * len(fields.shape))
    in_time = Partition(run_at(replicates + places[None], n_replicates), RUNS)
    if n_replicates == 1 or all(term.weight is None for term in model.terms):
        return (in_time,)
    # A covariate may meet a pattern that all replicates share, which only space shows.
    return in_time, Partition(run_at(places[None], 1), RUNS)


def places_of(model: AutoModel, fields: Fields) -> Float[Host, "*sites"]:
    """Positions from 0 to 1, in an order that keeps neighbours close."""
    n_sites = math.prod(fields.shape)
    ranks = np.arange(n_sites)
    if isinstance(model.graph, Graph) and not is_traced(model.graph):
        ranks = ranks_by_nearness(model.graph, fields.shape)
    return ranks.reshape(fields.shape) / n_sites
