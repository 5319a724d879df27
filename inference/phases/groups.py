"""Telling whether two groups of chains are in the same phase."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mixedstate.arrays import Host
from mixedstate.families.categorical import AbstractFinite
from mixedstate.inference.phases.paths import Visit
from mixedstate.inference.structure import coupled_statistics
from mixedstate.model import AutoModel

# Totals are apart if they differ by this many spreads of one draw, and also by this
# many standard errors. Single chains have no such error, so they need more spreads.
_SPREADS = 0.5
_STANDARD_ERRORS = 4.0
_SPREADS_OF_SINGLE_CHAINS = 3.0
# The relative difference in a total that is put down to rounding.
_ROUNDING = 1e-5


def telling_statistics(model: AutoModel) -> Bool[Host, " statistics"]:
    """The statistics in which phases can differ.

    Given its states, a Gaussian field has a single peak, so only its states can tell.
    Its values may well differ between chains, where they are slow to mix.
    """
    family = model.family
    telling = set(family.indicators)
    if not isinstance(family, AbstractFinite) and not family.squares():
        telling |= coupled_statistics(model)
    return np.isin(family.names, list(telling))


class Group(NamedTuple):
    """What some chains did at the model itself.

    Attributes:
        totals: Σᵢ S(xᵢ) at each draw.
        means: The mean of S at each site, over all the chains and draws.
        squares: The mean of Σᵢ S(xᵢ)².
    """

    totals: Float[Host, "chains draws statistics"]
    means: Float[Host, "statistics *sites"]
    squares: Float[Host, " statistics"]

    @classmethod
    def of(cls, seen: Visit, chains: slice = slice(None)) -> "Group":
        """The group of some of a visit's chains."""
        return cls(
            np.asarray(seen.totals, float)[chains],
            np.asarray(seen.means)[chains].mean(0, dtype=float),
            np.asarray(seen.squares, float)[chains].mean(0),
        )

    @classmethod
    def pooled(cls, groups: Sequence["Group"]) -> "Group":
        """One group from several of the same size."""
        totals, means, squares = zip(*groups)
        return cls(np.concatenate(totals), np.mean(means, 0), np.mean(squares, 0))

    @property
    def centre(self) -> Float[Host, " statistics"]:
        """The mean totals."""
        return np.asarray(self.totals.mean((0, 1)))

    def totals_differ(self, other: "Group") -> Bool[Host, " statistics"]:
        """Whether each total tells the two groups apart."""
        gap = np.abs(self.centre - other.centre)
        variance = (self.totals.var((0, 1)) + other.totals.var((0, 1))) / 2
        if len(self.totals) == 1:
            allowed = _SPREADS_OF_SINGLE_CHAINS * np.sqrt(variance)
        else:
            errors = [
                g.totals.mean(1).var(0, ddof=1) / len(g.totals) for g in (self, other)
            ]
            allowed = np.maximum(
                _SPREADS * np.sqrt(variance), _STANDARD_ERRORS * np.sqrt(sum(errors))
            )
        return np.asarray(gap > allowed + _ROUNDING * np.abs(self.centre))

    def patterns_differ(self, other: "Group") -> Bool[Host, " statistics"]:
        """Whether the two mean fields lie further apart than a draw does from its mean.

        That tells apart phases with equal totals, such as the two ways of a
        chequerboard.
        """
        distance = _sum_of_squares(self.means - other.means)
        spread = sum(g.squares - _sum_of_squares(g.means) for g in (self, other))
        return np.asarray(distance > spread + _ROUNDING * self.squares)


def _sum_of_squares(means: Float[Host, "statistics *sites"]) -> Host:
    return np.asarray(np.square(means).reshape(len(means), -1).sum(1))


def clusters(
    groups: Sequence[Group], telling: Bool[Host, " statistics"]
) -> list[list[int]]:
    """The positions of the groups in each phase. Each joins the first like it."""
    found: list[list[int]] = []
    for position, group in enumerate(groups):
        for members in found:
            leader = groups[members[0]]
            differ = leader.totals_differ(group) | leader.patterns_differ(group)
            if not differ[telling].any():
                members.append(position)
                break
        else:
            found.append([position])
    return found


def nearer(
    totals: Float[Host, "*draws statistics"],
    own: Group,
    other: Group,
    telling: Bool[Host, " statistics"],
) -> Bool[Host, "*draws"]:
    """Whether each draw lies on one phase's side of the plane halfway to another.

    If no total tells the two apart, then every draw does.
    """
    differ = telling & own.totals_differ(other)
    gap = (own.centre - other.centre)[differ]
    middle = (own.centre + other.centre)[differ] / 2
    # Each total counts in units of its own gap.
    lead = ((totals[..., differ] - middle) / gap).sum(-1)
    # A draw on the plane must go to just one of the two.
    if not differ.any() or gap[0] > 0:
        return np.asarray(lead >= 0)
    return np.asarray(lead > 0)
