"""The parts of a saved model that name sites, and say where covariates come from."""

import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any

from mixedstate.names import Names
from mixedstate.terms import Labels, Lag, SiteTerm, TableColumn


def describe_names(names: Names | None) -> list[object] | None:
    """Names as JSON. One that it has no type for, such as a date, becomes its text."""
    return None if names is None else [_describe_name(name) for name in names]


def _describe_name(name: Hashable) -> object:
    if isinstance(name, tuple):
        parts = [_describe_name(part) for part in name]
        return parts if str(_build_name(parts)) == str(name) else str(name)
    if isinstance(name, int | float) and math.isfinite(name):
        return name
    return str(name)


def build_names(description: list[Any] | None) -> Names | None:
    """The names that `describe_names` described."""
    return None if description is None else Names(map(_build_name, description))


def _build_name(description: Any) -> Hashable:
    if isinstance(description, list):
        return tuple(map(_build_name, description))
    name: Hashable = description
    return name


def describe_sources(term: SiteTerm) -> dict[str, Any]:
    """The term's lag, its column and its covariate's labels, where it has them."""
    description: dict[str, Any] = {}
    if term.lag is not None:
        description["lag"] = dataclasses.asdict(term.lag)
    if term.labels.column is not None:
        description["column"] = dataclasses.asdict(term.labels.column)
    if any(term.labels.of_weight):
        description["labels"] = list(map(describe_names, term.labels.of_weight))
    if term.labels.dimensions:
        description["dimensions"] = list(term.labels.dimensions)
    return description


def build_sources(description: Mapping[str, Any]) -> tuple[Lag | None, Labels]:
    """The same, from a term's description."""
    lag = Lag(**description["lag"]) if "lag" in description else None
    column = None
    if "column" in description:
        parts = description["column"]
        column = TableColumn(**parts | {"levels": tuple(parts["levels"])})
    names = tuple(map(build_names, description.get("labels", ())))
    dimensions = tuple(description.get("dimensions", ()))
    return lag, Labels(of_weight=names, column=column, dimensions=dimensions)
