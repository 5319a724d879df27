"""Terms: the named pieces of a log density, and their linear map to natural parameters."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np

from mixedstate.arrays import Components, Numeric, as_parameter, first_index, is_traced
from mixedstate.errors import ModelError
from mixedstate.families.base import AbstractFamily, StatisticPair
from mixedstate.graphs.base import AbstractGraph, Offset
from mixedstate.graphs.lattice import as_offset

Matrix = dict[tuple[int, int], Numeric]
"""The entries of a β that are not structurally zero."""


class AbstractTerm(eqx.Module):
    """A parameter, and the statistics that it multiplies in the log density."""

    name: eqx.AbstractVar[str]
    value: eqx.AbstractVar[Numeric]
    weight: eqx.AbstractVar[Numeric]
    bounds: eqx.AbstractVar[tuple[float, float]]
    shared: eqx.AbstractVar[bool]
    fixed: eqx.AbstractVar[bool]

    def replace(self, **changes: Any) -> Self:
        """A copy with some of the constructor's arguments changed."""
        return dataclasses.replace(self, **changes)

    def with_unchecked(self, value: Numeric | None) -> Self:
        """A copy with another value, rebuilt as a pytree so that no check runs."""
        leaves, structure = jax.tree.flatten(self, is_leaf=lambda leaf: leaf is None)
        # The value is the first leaf of every term.
        copy: Self = jax.tree.unflatten(structure, [value, *leaves[1:]])
        return copy

    @property
    def strength(self) -> Numeric:
        """The value times the weight."""
        return self.value if self.weight is None else self.value * self.weight

    def __check_init__(self) -> None:
        lower, upper = self.bounds
        if not lower <= upper:
            raise ModelError(f"term {self.name!r} has empty bounds {self.bounds}")
        if self.value is None and self.fixed:
            raise ModelError(f"term {self.name!r} is fixed, so it needs a value")
        if self.shared and np.ndim(self.value) > 0:
            raise ModelError(
                f"term {self.name!r} is shared, so its value is one number, not shape {np.shape(self.value)}; "
                "pass shared=False for a value per site or edge"
            )
        if self.weight is not None and not is_traced(self.weight):
            self._require(
                np.isfinite(self.weight), self.weight, "weight", "must be finite"
            )
        if self.value is not None and not is_traced(self.value):
            # −∞ is allowed here, because it forbids a label; the model checks that the family has labels.
            self._require(self.value < math.inf, self.value, "value", "must be finite")
            inside = (self.value >= lower) & (self.value <= upper)
            self._require(
                inside, self.value, "value", f"must lie in [{lower:g}, {upper:g}]"
            )

    def _require(self, good: Numeric, values: Numeric, what: str, rule: str) -> None:
        if not good.all():
            at = first_index(~good)
            where = f" at {at}" if at else ""
            raise ModelError(
                f"the {what} of term {self.name!r} {rule}, but it is {values[at]:g}{where}"
            )


class SiteTerm(AbstractTerm):
    """Adds value · weightᵢ · S(xᵢ) to the log density at every site i.

    Args:
        name: The parameter's name.
        statistics: The name of a statistic, or a mapping from names to coefficients for a combination.
        value: None until the model is fitted.
        weight: A covariate, in the shape of the field.
        bounds: The range that the value must stay in.
        shared: Whether one value serves all sites. Otherwise it has the shape of the field.
        fixed: Whether fits leave the value as it is.
    """

    name: str = eqx.field(static=True)
    statistics: tuple[tuple[str, float], ...] = eqx.field(static=True)
    value: Numeric
    weight: Numeric
    bounds: tuple[float, float] = eqx.field(static=True)
    shared: bool = eqx.field(static=True)
    fixed: bool = eqx.field(static=True)

    def __init__(
        self,
        name: str,
        statistics: str | Mapping[str, float] | Iterable[tuple[str, float]],
        value: Numeric = None,
        *,
        weight: Numeric = None,
        bounds: tuple[float, float] = (-math.inf, math.inf),
        shared: bool = True,
        fixed: bool = False,
    ) -> None:
        combination = (
            {statistics: 1.0} if isinstance(statistics, str) else dict(statistics)
        )
        self.statistics = tuple((u, float(c)) for u, c in combination.items())
        self.value, self.weight = as_parameter(value), as_parameter(weight)
        self.name, self.bounds, self.shared, self.fixed = (
            name,
            (bounds[0], bounds[1]),
            shared,
            fixed,
        )


class EdgeTerm(AbstractTerm):
    """Adds value · weightᵢⱼ · Sᵤ(xᵢ) · Sᵥ(xⱼ) to the log density for every edge from i to j.

    Args:
        name: The parameter's name.
        statistics: A pair of names (u, v), or a mapping from pairs to coefficients for a combination.
            A pair of different names depends on the direction of the edge; list both orders to
            make the term symmetric.
        value: None until the model is fitted.
        offsets: The lattice offsets that share this term; by default every edge does.
        weight: A covariate of each edge. On a lattice its shape is (offsets, *field), and entry
            [k, i] is the edge from i to i + offsets[k]. On a graph it follows `Graph.pairs`.
        bounds: The range that the value must stay in.
        shared: Whether one value serves all edges. Otherwise it is shaped like a weight.
        fixed: Whether fits leave the value as it is.
    """

    name: str = eqx.field(static=True)
    statistics: tuple[tuple[StatisticPair, float], ...] = eqx.field(static=True)
    value: Numeric
    offsets: tuple[Offset, ...] | None = eqx.field(static=True)
    weight: Numeric
    bounds: tuple[float, float] = eqx.field(static=True)
    shared: bool = eqx.field(static=True)
    fixed: bool = eqx.field(static=True)

    def __init__(
        self,
        name: str,
        statistics: StatisticPair
        | Mapping[StatisticPair, float]
        | Iterable[tuple[StatisticPair, float]],
        value: Numeric = None,
        *,
        offsets: Sequence[Sequence[int] | int] | None = None,
        weight: Numeric = None,
        bounds: tuple[float, float] = (-math.inf, math.inf),
        shared: bool = True,
        fixed: bool = False,
    ) -> None:
        items: list[Any] = list(
            statistics.items() if isinstance(statistics, Mapping) else statistics
        )
        if items and isinstance(items[0], str):
            items = [(items, 1.0)]
        if (
            isinstance(statistics, str)
            or not items
            or any(len(pair) != 2 for pair, _ in items)
        ):
            raise ModelError(
                f"edge term {name!r} needs a pair of statistics, such as ('x', 'x')"
            )
        self.statistics = tuple(((u, v), float(c)) for (u, v), c in items)
        self.offsets = None if offsets is None else tuple(map(as_offset, offsets))
        self.value, self.weight = as_parameter(value), as_parameter(weight)
        self.name, self.bounds, self.shared, self.fixed = (
            name,
            (bounds[0], bounds[1]),
            shared,
            fixed,
        )

    @property
    def symmetric(self) -> bool:
        """Whether the term is the same in either direction along an edge."""
        return dict(self.statistics) == {(v, u): c for (u, v), c in self.statistics}


Term = SiteTerm | EdgeTerm


class NaturalParameters(eqx.Module):
    """α and β, with only the entries that some term touches.

    Attributes:
        alpha: For each statistic's index, a scalar or one value per site.
        beta: For each edge class, a mapping from (u, v) to a scalar or one value per edge. It
            multiplies statistic u at the edge's head and statistic v at its tail.
    """

    alpha: dict[int, Numeric]
    beta: tuple[Matrix, ...]

    @classmethod
    def of(
        cls, terms: Iterable[Term], family: AbstractFamily, graph: AbstractGraph
    ) -> "NaturalParameters":
        """Add up the terms."""
        alpha: dict[int, Numeric] = {}
        beta: tuple[Matrix, ...] = tuple({} for _ in graph.classes)
        for term in terms:
            strength = term.strength
            if isinstance(term, SiteTerm):
                for u, c in term.statistics:
                    accumulate(
                        alpha, family.index(u), strength if c == 1 else c * strength
                    )
                continue
            classes = graph.select(term.offsets)
            parts = (
                graph.split(strength)
                if np.ndim(strength)
                else [strength] * len(classes)
            )
            for k, part in zip(classes, parts):
                for (u, v), c in term.statistics:
                    accumulate(
                        beta[k],
                        (family.index(u), family.index(v)),
                        part if c == 1 else c * part,
                    )
        return cls(alpha, beta)

    def conditional(
        self, graph: AbstractGraph, statistics: Components
    ) -> dict[int, Numeric]:
        """θᵢ = αᵢ + Σⱼ βᵢⱼ S(xⱼ) at every site, for the components that are not structurally zero."""
        theta = dict(self.alpha)
        for k, matrix in enumerate(self.beta):
            heads, tails = zip(*(graph.ends(k, s) for s in statistics))
            forward, backward = apply(matrix, tails), apply(transposed(matrix), heads)
            for u in sorted(forward.keys() | backward.keys()):
                nothing = 0 * heads[0]
                accumulate(
                    theta,
                    u,
                    graph.collect(k, forward.get(u, nothing), backward.get(u, nothing)),
                )
        return theta


def transposed(matrix: Matrix) -> Matrix:
    """β as the tail of an edge sees it."""
    return {(v, u): value for (u, v), value in matrix.items()}


def apply(
    matrix: Matrix, statistics: Components, onto: Mapping[int, Numeric] | None = None
) -> dict[int, Numeric]:
    """The product β·S, added to `onto`."""
    total = dict(onto or {})
    for (u, v), value in matrix.items():
        accumulate(total, u, value * statistics[v])
    return total


def accumulate(totals: dict[Any, Numeric], key: object, value: Numeric) -> None:
    """Add to an entry that is zero until first set."""
    totals[key] = totals[key] + value if key in totals else value
