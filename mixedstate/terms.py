"""The named terms of a log density, and their linear map to natural parameters."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import numpy as np

from mixedstate.arrays import (
    AnyArray,
    Data,
    Host,
    Numeric,
    add_batch_axes,
    as_parameter,
    first_index,
    namespace,
)
from mixedstate.errors import ModelError
from mixedstate.families.base import REAL_LINE, AbstractFamily, StatisticPair
from mixedstate.graphs.base import AbstractGraph, Offset
from mixedstate.graphs.lattice import as_offset

Matrix: TypeAlias = dict[tuple[int, int], Numeric]
"""The entries of a β that are not structurally zero."""

Key = TypeVar("Key")
AnyTerm = TypeVar("AnyTerm", bound="AbstractTerm")


class AbstractTerm(eqx.Module):
    """A parameter, and the statistics that it multiplies in the log density."""

    name: eqx.AbstractVar[str]
    value: eqx.AbstractVar[Numeric | None]
    weight: eqx.AbstractVar[AnyArray | None]
    bounds: eqx.AbstractVar[tuple[float, float]]
    shared: eqx.AbstractVar[bool]
    fixed: eqx.AbstractVar[bool]

    def __check_init__(self) -> None:
        _check_term(self)

    def replace(self: AnyTerm, **changes: Any) -> AnyTerm:
        """A copy with some of the constructor's arguments changed."""
        return dataclasses.replace(self, **changes)

    def holding(self: AnyTerm, value: Numeric | None) -> AnyTerm:
        """A copy with another value, rebuilt as a pytree so that no check runs."""
        (copy,) = terms_holding((self,), {self.name: value})
        return copy

    @property
    def strength(self) -> Numeric:
        """The value times the weight."""
        value = self.value
        if value is None:
            raise ModelError(f"term {self.name!r} has no value")
        if self.weight is None:
            return value
        # A traced float32 value may meet a weight that is held in float64.
        with jax.numpy_dtype_promotion("standard"):
            return value * self.weight


class SiteTerm(AbstractTerm):
    """Adds value · weightᵢ · S(xᵢ) to the log density at every site i.

    Args:
        name: The parameter's name.
        statistics: The name of a statistic, or a mapping from names to coefficients
            for a linear combination.
        value: None until the model is fitted.
        weight: A covariate, in the shape of the field.
        bounds: The range that the value must stay in.
        shared: Whether one value serves all sites. Otherwise the value has the shape
            of the field.
        fixed: Whether fits leave the value as it is.
    """

    name: str = eqx.field(static=True)
    statistics: tuple[tuple[str, float], ...] = eqx.field(static=True)
    value: Numeric | None
    weight: AnyArray | None
    bounds: tuple[float, float] = eqx.field(static=True)
    shared: bool = eqx.field(static=True)
    fixed: bool = eqx.field(static=True)

    def __init__(
        self,
        name: str,
        statistics: str | Mapping[str, float | int] | Iterable[Sequence[Any]],
        value: Data | None = None,
        *,
        weight: Data | None = None,
        bounds: Sequence[float | int] = REAL_LINE,
        shared: bool = True,
        fixed: bool = False,
    ) -> None:
        self.name = name
        self.statistics = _site_combination(statistics)
        self.value = as_parameter(value)
        self.weight = as_parameter(weight)
        self.bounds = (bounds[0], bounds[1])
        self.shared = shared
        self.fixed = fixed


class EdgeTerm(AbstractTerm):
    """Adds value · weightᵢⱼ · Sᵤ(xᵢ) · Sᵥ(xⱼ) to the log density for every edge i → j.

    Args:
        name: The parameter's name.
        statistics: A pair of names (u, v), or a mapping from pairs to coefficients for
            a linear combination. A pair of different names depends on the direction of
            the edge; list both orders to make the term symmetric.
        value: None until the model is fitted.
        offsets: The lattice offsets that share this term. By default every edge does.
        weight: A covariate of each edge. On a lattice its shape is (offsets, *field),
            and entry [k, i] is the edge from i to i + offsets[k]. On a graph it
            follows `Graph.pairs`.
        bounds: The range that the value must stay in.
        shared: Whether one value serves all edges. Otherwise the value is shaped like
            a weight.
        fixed: Whether fits leave the value as it is.
    """

    name: str = eqx.field(static=True)
    statistics: tuple[tuple[StatisticPair, float], ...] = eqx.field(static=True)
    value: Numeric | None
    offsets: tuple[Offset, ...] | None = eqx.field(static=True)
    weight: AnyArray | None
    bounds: tuple[float, float] = eqx.field(static=True)
    shared: bool = eqx.field(static=True)
    fixed: bool = eqx.field(static=True)

    def __init__(
        self,
        name: str,
        statistics: Mapping[StatisticPair, float | int] | Iterable[Sequence[Any]],
        value: Data | None = None,
        *,
        offsets: Iterable[Data] | None = None,
        weight: Data | None = None,
        bounds: Sequence[float | int] = REAL_LINE,
        shared: bool = True,
        fixed: bool = False,
    ) -> None:
        self.name = name
        self.statistics = _edge_combination(name, statistics)
        self.value = as_parameter(value)
        if offsets is None:
            self.offsets = None
        else:
            self.offsets = tuple(as_offset(offset) for offset in offsets)
        self.weight = as_parameter(weight)
        self.bounds = (bounds[0], bounds[1])
        self.shared = shared
        self.fixed = fixed

    @property
    def symmetric(self) -> bool:
        """Whether the term is the same in either direction along an edge."""
        reverse = {(v, u): coefficient for (u, v), coefficient in self.statistics}
        return dict(self.statistics) == reverse


Term: TypeAlias = SiteTerm | EdgeTerm


def terms_holding(
    terms: tuple[AnyTerm, ...], values: Mapping[str, Numeric | None]
) -> tuple[AnyTerm, ...]:
    """The terms with new values for those named, rebuilt as a pytree with no checks."""
    leaves, structure = jax.tree.flatten(terms, is_leaf=lambda leaf: leaf is None)
    for position, term in enumerate(terms):
        if term.name in values:
            # Every term has two leaves: its value, and then its weight.
            leaves[2 * position] = values[term.name]
    copies: tuple[AnyTerm, ...] = jax.tree.unflatten(structure, leaves)
    return copies


def with_values(
    terms: tuple[Term, ...], values: Mapping[str, Data | None]
) -> tuple[Term, ...]:
    """The same with the constructor's checks, at a fraction of its cost."""
    parameters = {name: as_parameter(value) for name, value in values.items()}
    copies = terms_holding(terms, parameters)
    for term in copies:
        if term.name in values:
            _check_term(term)
    return copies


class NaturalParameters(eqx.Module):
    """α and β, with only the entries that some term touches.

    Attributes:
        alpha: For each statistic's index, a scalar or one value per site.
        beta: For each edge class, a mapping from (u, v) to a scalar or one value per
            edge. It multiplies statistic u at the edge's head and v at its tail.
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
        # Looking up a method of an Equinox module is slow, so it is done once.
        index = family.index
        select = graph.select
        # Concrete values are float64 and traced ones may be float32. A sum of both
        # takes the wider type, and its user casts it to the precision of the field.
        with jax.numpy_dtype_promotion("standard"):
            for term in terms:
                if isinstance(term, SiteTerm):
                    _add_site_term(alpha, term, index)
                else:
                    matrices = [beta[k] for k in select(term.offsets)]
                    _add_edge_term(matrices, term, index, graph)
        return cls(alpha, beta)

    def conditional(
        self, graph: AbstractGraph, statistics: Sequence[AnyArray]
    ) -> dict[int, Numeric]:
        """θᵢ = αᵢ + Σⱼ βᵢⱼ S(xⱼ) at every site, without its structural zeros."""
        theta = dict(self.alpha)
        ends = graph.ends
        collect = graph.collect
        for k, matrix in enumerate(self.beta):
            heads, tails = zip(*(ends(k, s) for s in statistics))
            to_heads: dict[int, Any] = apply(matrix, tails)
            to_tails: dict[int, Any] = apply(transposed(matrix), heads)
            if to_heads.keys() != to_tails.keys():
                # An asymmetric β sends some components in one direction only.
                zeros = namespace(heads).zeros_like(heads[0])
                to_heads = dict.fromkeys(to_tails, zeros) | to_heads
                to_tails = dict.fromkeys(to_heads, zeros) | to_tails
            for u in sorted(to_heads):
                accumulate(theta, u, collect(k, to_heads[u], to_tails[u]))
        return theta


def transposed(matrix: Matrix) -> Matrix:
    """β as the tail of an edge sees it."""
    return {(v, u): value for (u, v), value in matrix.items()}


def apply(
    matrix: Matrix,
    statistics: Sequence[Numeric],
    onto: Mapping[int, Numeric] | None = None,
) -> dict[int, Numeric]:
    """The product β·S, added to `onto`. The statistics may have leading batch axes."""
    total = dict(onto or {})
    for (u, v), value in matrix.items():
        accumulate(total, u, add_batch_axes(value, statistics[v]) * statistics[v])
    return total


def accumulate(totals: dict[Key, Numeric], key: Key, value: Numeric) -> None:
    """Add to an entry that is zero until it is first set. Either may be a batch."""
    if key in totals:
        total = totals[key]
        totals[key] = add_batch_axes(total, value) + add_batch_axes(value, total)
    else:
        totals[key] = value


def _add_site_term(
    alpha: dict[int, Numeric], term: SiteTerm, index: Callable[[str], int]
) -> None:
    strength = term.strength
    for u, coefficient in term.statistics:
        accumulate(alpha, index(u), _scaled(strength, coefficient))


def _add_edge_term(
    matrices: Sequence[Matrix],
    term: EdgeTerm,
    index: Callable[[str], int],
    graph: AbstractGraph,
) -> None:
    """Add a term to the β of each edge class that it covers."""
    strength = term.strength
    parts: Sequence[Numeric] = [strength] * len(matrices)
    if isinstance(strength, AnyArray) and strength.ndim > 0:
        parts = graph.split(strength)
    for matrix, part in zip(matrices, parts):
        for (u, v), coefficient in term.statistics:
            accumulate(matrix, (index(u), index(v)), _scaled(part, coefficient))


def _scaled(value: Numeric, coefficient: float) -> Numeric:
    """The product, without copying an array whose coefficient is one."""
    if coefficient == 1:
        return value
    return coefficient * value


def _site_combination(statistics: Any) -> tuple[tuple[str, float], ...]:
    """(name, coefficient) pairs, from one name, a mapping, or such pairs."""
    if isinstance(statistics, str):
        return ((statistics, 1.0),)
    return tuple((u, float(coefficient)) for u, coefficient in dict(statistics).items())


def _edge_combination(
    name: str, statistics: Iterable[Any]
) -> tuple[tuple[StatisticPair, float], ...]:
    """((u, v), coefficient) items, from one pair of names, a mapping, or such items."""
    items: list[Any]
    if isinstance(statistics, Mapping):
        items = list(statistics.items())
    else:
        items = list(statistics)
    if items and isinstance(items[0], str):
        items = [(items, 1.0)]
    all_pairs = all(len(pair) == 2 for pair, _ in items)
    if isinstance(statistics, str) or not items or not all_pairs:
        raise ModelError(
            f"edge term {name!r} needs a pair of statistics, such as ('x', 'x')"
        )
    return tuple(((u, v), float(coefficient)) for (u, v), coefficient in items)


def _check_term(term: AbstractTerm) -> None:
    lower, upper = term.bounds
    value = term.value
    weight = term.weight
    if not lower <= upper:
        raise ModelError(f"term {term.name!r} has empty bounds {term.bounds}")
    if value is None and term.fixed:
        raise ModelError(f"term {term.name!r} is fixed, so it needs a value")
    if value is not None and term.shared and np.ndim(value) > 0:
        raise ModelError(
            f"term {term.name!r} is shared, so its value is one number, "
            f"not shape {np.shape(value)}; "
            "pass shared=False for a value per site or edge"
        )
    # Concrete values are NumPy arrays. Traced ones cannot be checked.
    if isinstance(weight, np.ndarray):
        _require(np.isfinite(weight), term.name, "weight", weight, "be finite")
    if isinstance(value, np.ndarray):
        # −∞ forbids a label. The model checks that its family has labels.
        _require(value < math.inf, term.name, "value", value, "be finite")
        inside = (value >= lower) & (value <= upper)
        rule = f"lie in [{lower:g}, {upper:g}]"
        _require(inside, term.name, "value", value, rule)


def _require(
    valid: Host | np.bool_, term: str, what: str, values: Host, rule: str
) -> None:
    """Refuse a term's value or weight, naming the first entry that breaks the rule."""
    if valid.all():
        return
    at = first_index(~valid)
    message = f"the {what} of term {term!r} must {rule}, but it is {values[at]:g}"
    if at:
        message += f" at {at}"
    raise ModelError(message)
