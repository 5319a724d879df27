"""A law on a few states a site, as a list of sites and a list of edges."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mixedstate.arrays import Host
from mixedstate.families.categorical import AbstractFinite
from mixedstate.inference.restriction import EdgeTables, Restriction


class Factors(NamedTuple):
    """The log density Σᵢ unary[i, xᵢ] + Σₑ tableₑ[x at its head, x at its tail]."""

    unary: Float[Host, "sites states"]
    pairs: Int[Host, "edges 2"]
    tables: EdgeTables

    @classmethod
    def of_labels(cls, law: Restriction) -> "Factors":
        """The factors of a finite family, whose states are its labels."""
        family = law.family
        assert isinstance(family, AbstractFinite)
        # The statistics are the indicators of the labels, from some label onward.
        first = family.label_of(0)
        unary = np.pad(law.alpha, [(0, 0), (first, 0)])
        return cls.of(law, unary, np.eye(family.n_labels)[:, first:])

    @classmethod
    def of(
        cls,
        law: Restriction,
        unary: Float[Host, "sites states"],
        statistics: Float[Host, "states statistics"],
    ) -> "Factors":
        """The factors for states in which the coupled statistics have these values."""
        if law.tables is not None and not law.beta:
            return cls(unary, law.pairs, law.tables)
        tables = _tables_of_products(law, statistics)
        if law.tables is not None:
            tables = EdgeTables.one_for_each(tables.dense() + law.tables.dense())
        return cls(unary, law.pairs, tables)

    def log_density(self, states: Int[Host, " sites"]) -> float:
        """The log density of one configuration, up to log Z."""
        on_sites = np.take_along_axis(self.unary, states[:, None], axis=1)
        heads, tails = states[self.pairs.T]
        return float(on_sites.sum() + self.tables.at(heads, tails).sum())

    def least_energy(self) -> float:
        """The energy if every site and every edge could have its best states."""
        entries, which, scale = self.tables
        allowed = entries > -np.inf
        highest = entries.max((1, 2), where=allowed, initial=-np.inf)[which]
        lowest = entries.min((1, 2), where=allowed, initial=np.inf)[which]
        best = np.where(scale == 0, 0, np.where(scale > 0, highest, lowest))
        return -float(self.unary.max(1).sum() + scale @ best)


def _tables_of_products(
    law: Restriction, statistics: Float[Host, "states statistics"]
) -> EdgeTables:
    """Σᵤᵥ βᵤᵥ·Sᵤ·Sᵥ on each edge, with as few different tables as there can be."""
    n_states, n_statistics = statistics.shape
    n_edges = len(law.pairs)
    # The entries of β that hold the same array form one pattern.
    strengths: dict[int, Host] = {}
    patterns: dict[int, Host] = {}
    for uv, strength in law.beta.items():
        if id(strength) not in strengths:
            strengths[id(strength)] = strength
            patterns[id(strength)] = np.zeros((n_statistics, n_statistics))
        patterns[id(strength)][uv] = 1

    the_first = np.zeros(n_edges, int)
    if not strengths or not n_edges:
        zeros = np.zeros((1, n_states, n_states))
        return EdgeTables(zeros, the_first, np.zeros(n_edges))
    tables = statistics @ np.stack(list(patterns.values())) @ statistics.T
    by_edge = np.column_stack(list(strengths.values()))
    if len(tables) == 1:
        return EdgeTables(tables, the_first, by_edge[:, 0])
    distinct, which = np.unique(by_edge, axis=0, return_inverse=True)
    return EdgeTables(np.tensordot(distinct, tables, 1), which, np.ones(n_edges))
