"""The named terms of a log density."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import numpy as np

from mixedstate.arrays import (
    AnyArray,
    Data,
    Host,
    Numeric,
    Shape,
    add_batch_axes,
    as_parameter,
    first_index,
    namespace,
    unchecked_copy,
)
from mixedstate.errors import ModelError
from mixedstate.families.base import REAL_LINE, StatisticPair
from mixedstate.graphs.base import Offset
from mixedstate.graphs.lattice import as_offset
from mixedstate.names import AxisNames, Dimensions, axis_names, dimensions_of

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
        """A copy with another value, made with no checks."""
        return unchecked_copy(self, value=value)

    @property
    def strength(self) -> Numeric:
        """The value times the weight."""
        value = self.value
        if value is None:
            raise ModelError(f"term {self.name!r} has no value")
        if getattr(self, "lag", None) is not None:
            raise ModelError(
                f"term {self.name!r} is lagged, so it needs earlier fields: "
                "use model.given_past(x)"
            )
        if self.weight is None:
            return value
        # A traced float32 value may meet a weight that is held in float64.
        with jax.numpy_dtype_promotion("standard"):
            return add_batch_axes(value, self.weight) * add_batch_axes(
                self.weight, value
            )


@dataclasses.dataclass(frozen=True)
class Lag:
    """A covariate that is read from an earlier field of the same record.

    Args:
        statistic: The name of the statistic to read.
        steps: How many fields earlier.
        neighbours: Read its mean over the site's neighbours, and not at the site.
    """

    statistic: str
    steps: int = 1
    neighbours: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.steps, int) or self.steps < 1:
            raise ModelError(f"a lag is a whole number from 1, not {self.steps!r}")

    def __str__(self) -> str:
        whose = "the neighbours' " if self.neighbours else ""
        return f"{whose}{self.statistic} at t−{self.steps}"


@dataclasses.dataclass(frozen=True)
class TableColumn:
    """The column of a table that a covariate is made from.

    Attributes:
        name: Its heading.
        by_replicate: Whether the table's rows are replicates, and not sites.
        levels: Its categories as text, or () if it holds numbers.
        level: The category that the covariate marks.
    """

    name: str
    by_replicate: bool = False
    levels: tuple[str, ...] = ()
    level: str | None = None

    @property
    def label(self) -> str:
        """The heading, with any category in brackets."""
        return f"{self.name}[{self.level}]" if self.levels else self.name


@dataclasses.dataclass(frozen=True)
class Labels:
    """What a site term remembers of the data that it was made from.

    Attributes:
        past: The lag whose values are its whole covariate, after `given_past`.
        dimensions: Those of its weight.
    """

    of_value: AxisNames = ()
    of_weight: AxisNames = ()
    column: TableColumn | None = None
    past: Lag | None = None
    dimensions: Dimensions = ()


_UNLABELLED = Labels()


class SiteTerm(AbstractTerm):
    """Adds value · weightᵢ · S(xᵢ) to the log density at every site i.

    Args:
        name: The parameter's name.
        statistics: The name of a statistic, or a mapping from names to coefficients
            for a linear combination.
        value: None until the model is fitted.
        weight: A covariate, in any shape that broadcasts to (*replicates, *sites). So
            on a `Graph`, one number for each replicate has the shape (replicates, 1).
        lag: Also multiply by a statistic of an earlier field. The last axis of the
            replicates is then time, and the model is each field's law given its past.
        bounds: The range that the value must stay in.
        shared: Whether one value serves all sites. Otherwise the value has the shape
            of the field.
        fixed: Whether fits leave the value as it is.
        labels: Set by `covariate_terms`, and by a labelled value or weight.
    """

    name: str = eqx.field(static=True)
    statistics: tuple[tuple[str, float], ...] = eqx.field(static=True)
    value: Numeric | None
    weight: AnyArray | None
    bounds: tuple[float, float] = eqx.field(static=True)
    shared: bool = eqx.field(static=True)
    fixed: bool = eqx.field(static=True)
    lag: Lag | None = eqx.field(static=True)
    labels: Labels = eqx.field(static=True, repr=False)

    def __init__(
        self,
        name: str,
        statistics: str | Mapping[str, float | int] | Iterable[Sequence[Any]],
        value: Data | None = None,
        *,
        weight: Data | None = None,
        lag: Lag | None = None,
        bounds: Sequence[float | int] = REAL_LINE,
        shared: bool = True,
        fixed: bool = False,
        labels: Labels = _UNLABELLED,
    ) -> None:
        if lag is not None and not isinstance(lag, Lag):
            raise ModelError(f"lag= takes a Lag, such as Lag('s'), not {lag!r}")
        self.name = name
        self.statistics = _site_combination(statistics)
        self.value = as_parameter(value)
        self.weight = _as_covariate(name, weight)
        self.bounds = (bounds[0], bounds[1])
        self.shared = shared
        self.fixed = fixed
        self.lag = lag
        self.labels = Labels(
            axis_names(value) or labels.of_value,
            axis_names(weight) or labels.of_weight,
            labels.column,
            labels.past,
            dimensions_of(weight) or labels.dimensions,
        )

    def with_weight(self, weight: Numeric) -> "SiteTerm":
        """A copy with an unlabelled covariate, made with no checks."""
        return unchecked_copy(self, weight=weight, labels=Labels(past=self.labels.past))

    def given_past(self, past: AnyArray) -> "SiteTerm":
        """A copy in which the values of the lag have become part of the covariate."""
        labels = Labels(past=self.lag)
        if self.weight is not None:
            labels = _UNLABELLED
            weight = namespace(past).asarray(self.weight, past.dtype)
            past = add_batch_axes(past, weight) * add_batch_axes(weight, past)
        return unchecked_copy(self, weight=past, lag=None, labels=labels)


class EdgeTerm(AbstractTerm):
    """Adds value · weightᵢⱼ · Sᵤ(xᵢ) · Sᵥ(xⱼ) to the log density for every edge i → j.

    For a `Categorical` family, `table[xᵢ, xⱼ]` may take the place of the product.

    Args:
        name: The parameter's name.
        statistics: A pair of names (u, v), or a mapping from pairs to coefficients for
            a linear combination. A pair of different names depends on the direction of
            the edge; list both orders to make the term symmetric.
        value: None until the model is fitted.
        table: Instead of `statistics`, an array with axes (head's label, tail's label).
            To give each edge its own, put the axes of a weight before those. −∞ forbids
            a pair of labels on every edge where value · weight is not zero.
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
    table: AnyArray | None
    bounds: tuple[float, float] = eqx.field(static=True)
    shared: bool = eqx.field(static=True)
    fixed: bool = eqx.field(static=True)

    def __init__(
        self,
        name: str,
        statistics: Mapping[StatisticPair, float | int] | Iterable[Sequence[Any]] = (),
        value: Data | None = None,
        *,
        table: Data | None = None,
        offsets: Iterable[Data] | None = None,
        weight: Data | None = None,
        bounds: Sequence[float | int] = REAL_LINE,
        shared: bool = True,
        fixed: bool = False,
    ) -> None:
        self.name = name
        if table is None:
            self.statistics = _edge_combination(name, statistics)
        elif statistics:
            raise ModelError(
                f"edge term {name!r} takes statistics or a table, not both"
            )
        else:
            self.statistics = ()
        self.table = as_parameter(table)
        self.value = as_parameter(value)
        if offsets is None:
            self.offsets = None
        else:
            self.offsets = tuple(as_offset(offset) for offset in offsets)
        self.weight = as_parameter(weight)
        self.bounds = (bounds[0], bounds[1])
        self.shared = shared
        self.fixed = fixed

    def __check_init__(self) -> None:
        if isinstance(self.table, np.ndarray):
            rule = "be finite or -inf"
            _require(self.table < math.inf, self.name, "table", self.table, rule)

    @property
    def edges_of_table(self) -> Shape:
        """The shape of the edges if each has its own table, and otherwise ()."""
        if self.table is None:
            return ()
        return self.table.shape[:-2]

    @property
    def symmetric(self) -> bool:
        """Whether its products are the same in either direction along an edge."""
        reverse = {(v, u): coefficient for (u, v), coefficient in self.statistics}
        return dict(self.statistics) == reverse


Term: TypeAlias = SiteTerm | EdgeTerm


def terms_holding(
    terms: tuple[AnyTerm, ...], values: Mapping[str, Numeric | None]
) -> tuple[AnyTerm, ...]:
    """The terms with new values for those named, made with no checks."""
    return tuple(
        unchecked_copy(term, value=values[term.name]) if term.name in values else term
        for term in terms
    )


def with_values(
    terms: tuple[Term, ...], values: Mapping[str, Data | None]
) -> tuple[Term, ...]:
    """The same with the constructor's checks, at a fraction of its cost."""
    parameters = {name: as_parameter(value) for name, value in values.items()}
    copies = terms_holding(terms, parameters)
    for term in copies:
        if term.name in values:
            _check_term(term)
    # Labels are not leaves, so a term that is given some must be constructed.
    return tuple(
        term.replace(value=values[term.name])
        if axis_names(values.get(term.name))
        else term
        for term in copies
    )


def _as_covariate(term: str, weight: Data | None) -> AnyArray | None:
    try:
        return as_parameter(weight)
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"the weight of term {term!r} must be numbers ({error}); "
            "covariate_terms expands categories"
        ) from error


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
