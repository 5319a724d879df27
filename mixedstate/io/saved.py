"""Models as versioned JSON.

Loading builds only the library's own classes, so it runs no code from the file.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import numpy as np

import mixedstate
from mixedstate.errors import DataError
from mixedstate.graphs.base import AbstractGraph
from mixedstate.graphs.graph import Graph
from mixedstate.graphs.lattice import Lattice
from mixedstate.io import saved_labels, saved_latent
from mixedstate.io.files import (
    PathLike,
    describe_numbers,
    read_document,
    write_document,
)
from mixedstate.latent.field import LatentField
from mixedstate.model import AutoModel
from mixedstate.target import Target
from mixedstate.terms import EdgeTerm, SiteTerm, Term

VERSION = 2
"""A model is saved as version 1 unless a reader of that version would misread it."""

# These mark a user's own class or function, which a file can name but not rebuild.
_CUSTOM = "custom "
_CUSTOM_FUNCTION = "custom function"


@runtime_checkable
class Fitted(Protocol):
    """What `save` needs of a fit."""

    @property
    def model(self) -> AutoModel | LatentField: ...

    @property
    def target(self) -> Target | None: ...


def save(
    path: PathLike,
    model: AutoModel | LatentField | Fitted,
    *,
    measurement: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Write a model as JSON, with every digit of its values.

    Args:
        path: Where to write.
        model: A model; or a fit, of which the model is saved with its `target`, so
            that it can be simulated as the fit can.
        measurement: The settings with which its data was measured. Fits can be compared
            only at equal settings.
        overwrite: Whether to replace an existing file.
    """
    target = None
    if isinstance(model, Fitted):
        target = model.target
        model = model.model
    content: dict[str, Any]
    if isinstance(model, LatentField):
        content = {"latent_field": saved_latent.describe(model)}
        version = 2
    elif isinstance(model, AutoModel):
        content = _describe_model(model)
        version = 2 if _needs_version_2(model) else 1
    else:
        raise DataError(
            f"save takes a path and then a model or a fit, not {type(model).__name__}"
        )
    content["measurement"] = None if measurement is None else dict(measurement)
    if target is not None:
        content["target"] = {
            "means": describe_numbers(target.means),
            "taper": describe_numbers(target.taper),
        }
    write_document(path, "model", version, content, overwrite)


def _needs_version_2(model: AutoModel) -> bool:
    for term in model.terms:
        if isinstance(term, EdgeTerm):
            if term.table is not None:
                return True
        elif term.weight is not None and term.weight.shape != model.shape:
            return True
    return model.centred or bool(model.lags)


def _describe_model(model: AutoModel) -> dict[str, Any]:
    description: dict[str, Any] = {
        "name": model.name,
        "family": _describe_family(model.family),
        "graph": _describe_graph(model.graph),
        "terms": [_describe_term(term) for term in model.terms],
    }
    if model.centred:
        description["centred"] = True
    return description


def load(path: PathLike, like: AutoModel | None = None) -> AutoModel | LatentField:
    """Read a model.

    Args:
        path: A file that `save` wrote.
        like: Any model of the same family. It is needed if that family is your own.
    """
    with read_document(path, "model", VERSION) as document:
        if "latent_field" in document:
            return saved_latent.build(document["latent_field"])
        if like is None:
            family = _build_family(document["family"])
        else:
            family = like.family
            expected = _describe_family(family)
            if document["family"] != expected:
                raise DataError(
                    f"its family is {document['family']}, "
                    f"but that of `like` is {expected}"
                )
        terms = [_build_term(term) for term in document["terms"]]
        graph = _build_graph(document["graph"])
        name = str(document["name"])
        centred = bool(document.get("centred", False))
        return AutoModel(family, graph, terms, name=name, centred=centred)


def load_target(path: PathLike) -> Target | None:
    """Read what `inference.simulate` needs of a saved fit, or None for a bare model."""
    with read_document(path, "model", VERSION) as document:
        if "target" not in document:
            return None
        means = np.array(document["target"]["means"], float)
        taper = document["target"]["taper"]
        return Target(means, None if taper is None else np.array(taper, float))


def load_measurement(path: PathLike) -> dict[str, Any] | None:
    """Read the measurement settings that were saved with a model, if any were."""
    with read_document(path, "model", VERSION) as document:
        measurement = document["measurement"]
        if not isinstance(measurement, dict | None):
            raise DataError("its measurement is not a table of settings")
        return measurement


def _describe_family(part: object) -> object:
    """A family as plain data, or by recursion one of its settings."""
    if isinstance(part, eqx.Module):
        name = type(part).__name__
        if not _is_library_family(type(part)):
            name = _CUSTOM + name
        description: dict[str, object] = {"type": name}
        for field in dataclasses.fields(part):
            description[field.name] = _describe_family(getattr(part, field.name))
        return description
    if isinstance(part, tuple | list):
        return [_describe_family(item) for item in part]
    if isinstance(part, str):
        return part
    if callable(part):
        return _CUSTOM_FUNCTION
    return describe_numbers(part)


def _build_family(description: object) -> Any:
    """The family, or the setting of one, that `_describe_family` described."""
    if isinstance(description, list):
        return tuple(description)
    if not isinstance(description, dict):
        return description

    name = description["type"]
    settings = {key: value for key, value in description.items() if key != "type"}
    if name.startswith(_CUSTOM) or _CUSTOM_FUNCTION in settings.values():
        raise DataError(
            f"its family uses your own {name.removeprefix(_CUSTOM)}; "
            "load it with like=model"
        )
    family_class = _family_class(name)
    arguments = {key: _build_family(value) for key, value in settings.items()}
    return family_class(**arguments)


def _family_class(name: str) -> type:
    """The public class of that name, which must be a family or a part of one."""
    # A name in lower case may be a subpackage, which looking it up would import.
    if name in dir(mixedstate) and name[0].isupper():
        candidate = getattr(mixedstate, name)
        if isinstance(candidate, type) and _is_library_family(candidate):
            return candidate
    raise DataError(f"unknown family {name!r}")


def _is_library_family(kind: type) -> bool:
    return kind.__module__.startswith("mixedstate.families.")


def _describe_graph(graph: AbstractGraph) -> dict[str, object]:
    description: dict[str, object]
    if isinstance(graph, Graph):
        description = {"type": "Graph", "sites": graph.n_sites, "edges": graph.pairs}
        if graph.ids is not None:
            description["ids"] = saved_labels.describe_names(graph.ids)
        return description
    assert isinstance(graph, Lattice)
    description = {
        "type": "Lattice",
        "offsets": graph.offsets,
        "periodic": graph.periodic,
        "mask": None if graph.mask is None else np.asarray(graph.mask, np.uint8),
    }
    # The key is optional, so it is written only where it differs from its default.
    if graph.reflect:
        description["reflect"] = True
    return description


def _build_graph(description: Mapping[str, Any]) -> AbstractGraph:
    if description["type"] == "Graph":
        graph = Graph.from_edges(description["edges"], description["sites"])
        return graph.named(saved_labels.build_names(description.get("ids")))
    if description["type"] == "Lattice":
        return Lattice(
            description["offsets"],
            periodic=description["periodic"],
            reflect=description.get("reflect", False),
            mask=description["mask"],
        )
    raise DataError(f"unknown graph {description['type']!r}")


def _describe_term(term: Term) -> dict[str, object]:
    description = {
        "name": term.name,
        "value": describe_numbers(term.value),
        "on": "sites" if isinstance(term, SiteTerm) else "edges",
        "statistics": term.statistics,
    }
    if isinstance(term, EdgeTerm):
        description["offsets"] = term.offsets
        if term.table is not None:
            description["table"] = describe_numbers(term.table)
    else:
        description |= saved_labels.describe_sources(term)
    # An infinite bound is written as null.
    bounds = [float(end) if math.isfinite(end) else None for end in term.bounds]
    return {
        **description,
        "weight": describe_numbers(term.weight),
        "bounds": bounds,
        "shared": bool(term.shared),
        "fixed": bool(term.fixed),
    }


def _build_term(description: Mapping[str, Any]) -> Term:
    lower, upper = description["bounds"]
    if lower is None:
        lower = -math.inf
    if upper is None:
        upper = math.inf
    options = {
        "value": description["value"],
        "weight": description["weight"],
        "shared": description["shared"],
        "fixed": description["fixed"],
        "bounds": (lower, upper),
    }
    name = str(description["name"])
    statistics = description["statistics"]
    if description["on"] == "sites":
        lag, labels = saved_labels.build_sources(description)
        return SiteTerm(name, statistics, lag=lag, labels=labels, **options)
    offsets = description["offsets"]
    table = description.get("table")
    return EdgeTerm(name, statistics, table=table, offsets=offsets, **options)
