"""Models as versioned JSON. Loading builds only the library's own classes, so it runs no code."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import numpy as np

import mixedstate
from mixedstate.arrays import Numeric
from mixedstate.errors import DataError
from mixedstate.families.base import AbstractFamily
from mixedstate.graphs.base import AbstractGraph
from mixedstate.graphs.graph import Graph
from mixedstate.graphs.lattice import Lattice
from mixedstate.io.files import PathLike, read_document, write_document
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm, SiteTerm, Term

VERSION = 1


def save(
    path: PathLike,
    model: AutoModel,
    *,
    measurement: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Write a model as JSON, with every digit of its values.

    Args:
        path: Where to write.
        model: The model.
        measurement: The settings with which its data was measured; fits compare only at equal settings.
        overwrite: Whether to replace an existing file.
    """
    if not isinstance(model, AutoModel):
        raise DataError(
            f"save takes a path and then an AutoModel, such as fit.model, not {type(model).__name__}"
        )
    content = {
        "name": model.name,
        "family": _describe(model.family),
        "graph": _describe_graph(model.graph),
        "terms": [_describe_term(term) for term in model.terms],
        "measurement": None if measurement is None else dict(measurement),
    }
    write_document(path, "model", VERSION, content, overwrite)


def load(path: PathLike, like: AutoModel | None = None) -> AutoModel:
    """Read a model. One whose family is your own needs `like`, any model of that family."""
    with read_document(path, "model", VERSION) as document:
        if like is None:
            family = _build(document["family"])
        elif (own := _describe(family := like.family)) != document["family"]:
            raise DataError(
                f"its family is {document['family']}, but that of `like` is {own}"
            )
        terms = [_build_term(term) for term in document["terms"]]
        return AutoModel(
            family, _build_graph(document["graph"]), terms, name=str(document["name"])
        )


def load_measurement(path: PathLike) -> dict[str, Any] | None:
    """The measurement settings that were saved with a model."""
    with read_document(path, "model", VERSION) as document:
        return (
            None if document["measurement"] is None else dict(document["measurement"])
        )


def _describe(part: object) -> Any:
    """A family, or one of its settings."""
    if isinstance(part, eqx.Module):
        kind = type(part)
        own = kind.__module__.startswith("mixedstate.families.")
        settings = {
            field.name: _describe(getattr(part, field.name))
            for field in dataclasses.fields(part)
        }
        return {"type": kind.__name__ if own else f"custom {kind.__name__}", **settings}
    if isinstance(part, tuple | list):
        return [_describe(item) for item in part]
    if isinstance(part, str | None):
        return part
    return "custom function" if callable(part) else _numbers(part)


def _build(description: Any) -> Any:
    if not isinstance(description, dict):
        return tuple(description) if isinstance(description, list) else description
    name, settings = (
        description["type"],
        {k: v for k, v in description.items() if k != "type"},
    )
    if name.startswith("custom ") or "custom function" in settings.values():
        raise DataError(
            f"its family uses your own {name.removeprefix('custom ')}; load it with like=model"
        )
    kind = (
        getattr(mixedstate, name)
        if name in mixedstate.__all__ and name[0].isupper()
        else None
    )
    if kind is None or not kind.__module__.startswith(
        AbstractFamily.__module__.rpartition(".")[0]
    ):
        raise DataError(f"unknown family {name!r}")
    return kind(**{key: _build(value) for key, value in settings.items()})


def _numbers(values: Numeric) -> Any:
    """Nested lists in which infinities are strings, as strict JSON needs."""
    array = np.asarray(values)
    if values is None or array.dtype.kind != "f" or np.isfinite(array).all():
        return array.tolist()
    return np.where(
        np.isfinite(array), array.astype(object), array.astype(str)
    ).tolist()


def _describe_graph(graph: AbstractGraph) -> dict[str, Any]:
    if isinstance(graph, Graph):
        return {"type": "Graph", "sites": graph.n_sites, "edges": graph.pairs}
    assert isinstance(graph, Lattice)
    mask = None if graph.mask is None else np.asarray(graph.mask, np.uint8)
    return {
        "type": "Lattice",
        "offsets": graph.offsets,
        "periodic": graph.periodic,
        "mask": mask,
    }


def _build_graph(description: Mapping[str, Any]) -> AbstractGraph:
    if description["type"] == "Graph":
        return Graph.from_edges(description["edges"], description["sites"])
    if description["type"] != "Lattice":
        raise DataError(f"unknown graph {description['type']!r}")
    return Lattice(
        description["offsets"],
        periodic=description["periodic"],
        mask=description["mask"],
    )


def _describe_term(term: Term) -> dict[str, Any]:
    return {
        "name": term.name,
        "value": _numbers(term.value),
        "on": "sites" if isinstance(term, SiteTerm) else "edges",
        "statistics": term.statistics,
        **({"offsets": term.offsets} if isinstance(term, EdgeTerm) else {}),
        "weight": _numbers(term.weight),
        "bounds": [float(end) if math.isfinite(end) else None for end in term.bounds],
        "shared": bool(term.shared),
        "fixed": bool(term.fixed),
    }


def _build_term(description: Mapping[str, Any]) -> Term:
    lower, upper = description["bounds"]
    options = {key: description[key] for key in ("value", "weight", "shared", "fixed")}
    options["bounds"] = (
        -math.inf if lower is None else lower,
        math.inf if upper is None else upper,
    )
    name, statistics = str(description["name"]), description["statistics"]
    if description["on"] == "sites":
        return SiteTerm(name, statistics, **options)
    return EdgeTerm(name, statistics, offsets=description["offsets"], **options)
