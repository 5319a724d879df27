"""Covariates from tables, and how they line up with sites and replicates."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from mixedstate import limits
from mixedstate.arrays import AnyArray, Count, Host, Shape, namespace, shape_of
from mixedstate.errors import DataError, ModelError
from mixedstate.graphs.base import AbstractGraph
from mixedstate.graphs.graph import Graph
from mixedstate.names import (
    Alignment,
    Dimensions,
    axis_names,
    dimensions_of,
    listed,
    require_same_names,
)
from mixedstate.terms import Labels, SiteTerm, TableColumn, Term


def covariate_terms(
    table: Any,
    statistics: str | Iterable[str],
    graph: AbstractGraph,
    *,
    per: Literal["site", "replicate"] = "site",
) -> list[SiteTerm]:
    """A term for each column of a table, on each of some statistics.

    A column of text or of categories gives a term for each category but the first,
    which the model's intercept stands for. `AutoModel.with_covariates` reads another
    table in the same way.

    Args:
        table: A data frame, an xarray `Dataset`, or a mapping from names to arrays.
        statistics: The names of those that the covariates act on.
        graph: The model's graph.
        per: Whether a row describes a site, or a replicate such as a day or a cell.

    Example:
        >>> import mixedstate as ms
        >>> table = {"height": [3, 1, 2], "soil": ["clay", "sand", "clay"]}
        >>> terms = ms.covariate_terms(table, "s", ms.Graph.complete(3))
        >>> print(*(term.name for term in terms))
        s:height s:soil[sand]
    """
    if per not in ("site", "replicate"):
        raise ModelError(f"per is 'site' or 'replicate', not {per!r}")
    if isinstance(statistics, str):
        statistics = [statistics]
    by_heading = columns_of(table)
    columns = []
    for heading, values in by_heading.items():
        column = TableColumn(heading, per == "replicate", _levels_of(heading, values))
        columns += [dataclasses.replace(column, level=v) for v in column.levels[1:]]
        if not column.levels:
            columns.append(column)

    terms = []
    for statistic in statistics:
        for column in columns:
            name = f"{statistic}:{column.label}"
            term = SiteTerm(name, statistic, labels=Labels(column=column))
            terms.append(_from_column(term, by_heading[column.name], graph))
    return terms


def columns_of(table: Any) -> dict[str, Any]:
    """The columns of a table, by their headings as text."""
    if not hasattr(table, "keys") or getattr(table, "ndim", None) == 1:
        raise DataError(
            "covariates come in a data frame, or a mapping from names to arrays, not "
            f"a {type(table).__name__}"
        )
    return {str(heading): table[heading] for heading in table.keys()}  # noqa: SIM118


def _levels_of(heading: str, values: Any) -> tuple[str, ...]:
    """The categories that occur in a column, in order, or () if it holds numbers."""
    import pandas

    array = _without_gaps(heading, values)
    if array.dtype.kind in "mM":
        raise DataError(
            f"column {heading!r} holds times; turn them into numbers or categories, "
            "such as the month"
        )
    if isinstance(getattr(values, "dtype", None), pandas.CategoricalDtype):
        categories = pandas.Categorical(values).remove_unused_categories().categories
    elif pandas.Series(array.ravel()).infer_objects().dtype.kind in "biuf":
        return ()
    else:
        categories = np.unique(array.astype(str))
    if len(categories) < 2:
        raise DataError(f"column {heading!r} has one category, so it explains nothing")
    limits.require(len(categories), limits.CATEGORIES, f"categories in {heading!r}")
    return tuple(map(str, categories))


def _without_gaps(heading: str, values: Any) -> Host:
    import pandas

    array = np.asarray(values)
    gaps = np.asarray(pandas.isna(array))
    if gaps.any():
        rows = np.unique(np.nonzero(gaps)[0]).tolist()
        names, *_ = axis_names(values) or (None,)
        where = listed(rows if names is None else [names[row] for row in rows])
        raise DataError(f"column {heading!r} has no value in the rows {where}")
    return array


def _numbers_of(column: TableColumn, values: Any) -> Float[Host, "..."]:
    array = _without_gaps(column.name, values)
    if not column.levels:
        try:
            return array.astype(float)
        except (TypeError, ValueError) as error:
            raise DataError(f"column {column.name!r} must hold numbers") from error
    texts = array.astype(str)
    unknown = sorted(set(texts.ravel().tolist()) - set(column.levels))
    if unknown:
        raise DataError(
            f"column {column.name!r} holds {listed(unknown)}, but the model knows only "
            f"{listed(column.levels)}"
        )
    return np.asarray(texts == column.level, float)


def _from_column(term: SiteTerm, values: Any, graph: AbstractGraph) -> SiteTerm:
    """The term with its weight read from the column that it remembers."""
    column = term.labels.column
    assert column is not None
    weight = _numbers_of(column, values)
    names = axis_names(values)
    dimensions = dimensions_of(values)
    if column.by_replicate:
        weight = weight.reshape(*weight.shape, *[1] * graph.ndim)
        names = names and (*names, *[None] * graph.ndim)
        dimensions = dimensions and (*dimensions, *[None] * graph.ndim)
    labels = Labels(of_weight=names, column=column, dimensions=dimensions)
    return term.replace(weight=weight, labels=labels)


def with_new_weights(
    terms: Sequence[Term], covariates: Mapping[str, Any], graph: AbstractGraph
) -> list[Term]:
    """The terms, with the covariates that are given under their names or columns."""
    updated = []
    for term in terms:
        if isinstance(term, SiteTerm):
            column = term.labels.column
            if term.name in covariates:
                labels = Labels(column=column)
                term = term.replace(weight=covariates[term.name], labels=labels)
            elif column is not None and column.name in covariates:
                term = _from_column(term, covariates[column.name], graph)
        elif term.name in covariates:
            term = term.replace(weight=covariates[term.name])
        updated.append(term)
    return updated


def covariate_names(terms: Sequence[Term]) -> list[str]:
    """The names under which `with_new_weights` finds something to replace."""
    names = []
    for term in terms:
        if isinstance(term, SiteTerm) and term.labels.column is not None:
            names.append(term.labels.column.name)
        if term.weight is not None:
            names.append(term.name)
    return list(dict.fromkeys(names))


def aligned(
    graph: AbstractGraph, terms: Sequence[Term]
) -> tuple[AbstractGraph, tuple[Term, ...]]:
    """The terms with their labelled arrays in the order of the graph's sites.

    A graph with no names takes those of the first such array, so that the others and
    the data are matched to it.
    """
    done: list[Term] = []
    for term in terms:
        if isinstance(term, SiteTerm) and (
            term.labels.of_value or term.labels.of_weight
        ):
            what = f"term {term.name!r}"
            if isinstance(graph, Graph):
                graph, term = _on_graph(graph, term)
            else:
                require_covariate_dimensions(term.labels.dimensions, done, what)
            require_covariate_names(term.labels.of_weight, done, what)
        done.append(term)
    return graph, tuple(done)


def _on_graph(graph: Graph, term: SiteTerm) -> tuple[Graph, SiteTerm]:
    labels = term.labels
    changes: dict[str, Any] = {}
    for part, names in (("value", labels.of_value), ("weight", labels.of_weight)):
        sites = names[-1] if names else None
        if sites is None or len(sites) == 1 < graph.n_sites:
            continue
        what = f"the {part} of term {term.name!r}"
        alignment = Alignment.of(names, graph.ids, -1, what)
        changes[part] = alignment.apply(getattr(term, part))
        if part == "weight":
            labels = dataclasses.replace(labels, of_weight=alignment.other_names(names))
        has_names = graph.ids is not None and not graph.ids.is_numbering
        if not has_names and alignment.order is None and len(sites) == graph.n_sites:
            graph = graph.named(sites)
    if not changes:
        return graph, term
    labels = dataclasses.replace(labels, of_value=())
    return graph, term.replace(labels=labels, **changes)


def require_covariate_names(names: Any, terms: Sequence[Term], what: str) -> None:
    """Raise if an array labels an axis otherwise than some term's covariate does."""
    if not any(names):
        return
    for term in terms:
        if isinstance(term, SiteTerm):
            require_same_names(
                names,
                term.labels.of_weight,
                f"{what} and the model's covariates",
                "Reindex it, or give the model its own covariates by with_covariates",
            )


def require_covariate_dimensions(
    dimensions: Dimensions, terms: Sequence[Term], what: str
) -> None:
    """Raise if a `DataArray` has a dimension on another axis than some covariate."""
    for term in terms:
        own = term.labels.dimensions if isinstance(term, SiteTerm) else ()
        for name in set(own) & set(dimensions) - {None}:
            if own[::-1].index(name) != dimensions[::-1].index(name):
                raise DataError(
                    f"{what} has the dimensions {dimensions}, but term {term.name!r} "
                    f"has {own}, and axes are paired from the last. Transpose one, or "
                    "use broadcast_like"
                )


def require_whole_table(table: Mapping[str, Any], terms: Sequence[Term]) -> None:
    """Raise if a table lacks a column, and has one that may be it, misspelt."""
    columns = [t.labels.column for t in terms if isinstance(t, SiteTerm)]
    kinds = {column.name: column.by_replicate for column in columns if column}
    given_kinds = {kinds[name] for name in table if name in kinds}
    lacking = [n for n in kinds if n not in table and kinds[n] in given_kinds]
    unknown = sorted(table.keys() - covariate_names(terms))
    if lacking and unknown:
        raise DataError(
            f"the table lacks {listed(lacking)}, and has {listed(unknown)}, which the "
            "model does not use. To change only some covariates, pass those alone"
        )


def replicates_of(terms: Sequence[Term], ndim: int) -> Shape:
    """The leading axes over which the covariates vary."""
    shapes = {
        term.name: term.weight.shape[:-ndim]
        for term in terms
        if isinstance(term, SiteTerm) and term.weight is not None
    }
    try:
        return np.broadcast_shapes(*shapes.values()) if shapes else ()
    except ValueError as error:
        one_of_each = {shape: name for name, shape in shapes.items() if shape}
        counts = ", ".join(f"{n!r} has {shape}" for shape, n in one_of_each.items())
        raise ModelError(
            f"the covariates differ in their replicates: {counts}"
        ) from error


def at_every_site(terms: tuple[Term, ...], sites: Shape) -> tuple[Term, ...]:
    """The terms with their covariates broadcast over the sites."""

    def spread(term: Term) -> Term:
        if not isinstance(term, SiteTerm) or term.weight is None:
            return term
        whole = (*term.weight.shape[: -len(sites)], *sites)
        if term.weight.shape == whole:
            return term
        return term.with_weight(namespace(term.weight).broadcast_to(term.weight, whole))

    return tuple(map(spread, terms))


def of_replicates(terms: Sequence[Term], ndim: int, numbers: Count) -> tuple[Term, ...]:
    """The terms for some replicates, which are numbered in row-major order."""
    replicates = replicates_of(terms, ndim)
    count = math.prod(replicates)
    if replicates and isinstance(numbers, int) and not -count <= numbers < count:
        raise ModelError(f"there is no replicate {numbers}: the model has {count:,}")

    def chosen(term: Term) -> Term:
        if not isinstance(term, SiteTerm) or len(shape_of(term.weight)) <= ndim:
            return term
        assert term.weight is not None
        sites = term.weight.shape[-ndim:]
        whole: AnyArray = namespace(term.weight, numbers).broadcast_to(
            term.weight, (*replicates, *sites)
        )
        return term.with_weight(whole.reshape(count, *sites)[numbers])

    return tuple(map(chosen, terms))
