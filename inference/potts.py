"""Label fields in which neighbours gain by agreeing."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from mixedstate import limits
from mixedstate.arrays import (
    AnyArray,
    Data,
    Host,
    Shape,
    as_parameter,
    is_traced,
    namespace,
)
from mixedstate.errors import ModelError
from mixedstate.families.categorical import Categorical
from mixedstate.graphs.base import AbstractGraph
from mixedstate.graphs.lattice import Lattice
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm, SiteTerm, Term


def Potts(
    log_unary: Data,
    coupling: Data | None = 1.0,
    *,
    graph: AbstractGraph | None = None,
    compatibility: Data | None = None,
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> AutoModel:
    """A categorical field in which neighbours gain by having the same label.

    Its log density is Σᵢ log_unary[i, xᵢ] + Σᵢⱼ couplingᵢⱼ · [xᵢ = xⱼ] − log Z.

    Args:
        log_unary: Axes (*sites, label). −∞ forbids a label. It is fixed in fits.
        coupling: A number, or None to fit it; an array over the edges, shaped like an
            `EdgeTerm`'s weight; or that with a last axis of labels.
        graph: By default a lattice of nearest neighbours: four in two dimensions.
        compatibility: What takes the place of [xᵢ = xⱼ]: a weight for each label; a
            table with axes (head's label, tail's label); or one such table for each
            edge, after the axes of the edges. −∞ in a table forbids that pair of
            labels.
        bounds: The range of the coupling. Under `jit`, narrow bounds let belief
            propagation use its faster arithmetic.
    """
    if not is_traced(log_unary):
        log_unary = np.asarray(log_unary)
    shape = np.shape(log_unary)
    if len(shape) < 2 or 0 in shape:
        raise ModelError(f"log_unary needs axes (*sites, label), not shape {shape}")
    sites = shape[:-1]
    count = shape[-1]
    limits.require(count, limits.LABELS, "labels")
    family = Categorical(count)
    if graph is None:
        graph = _nearest_neighbours(len(sites))
    graph.check_shape(sites)

    edges = graph.edge_shape(len(graph.classes), sites)
    terms = [
        *_unary_terms(family, log_unary),
        *_coupling_terms(family, coupling, edges, compatibility, bounds),
    ]
    return AutoModel(family, graph, terms, name="Potts")


def _nearest_neighbours(ndim: int) -> Lattice:
    """One offset along each axis, with the last axis first."""
    return Lattice(np.eye(ndim, dtype=int)[::-1].tolist())


def _unary_terms(family: Categorical, log_unary: Data) -> list[Term]:
    """One fixed term for each label."""
    planes = namespace(log_unary).moveaxis(log_unary, -1, 0)
    if isinstance(planes, np.ndarray):
        # One copy makes every plane contiguous, in the precision that terms keep.
        planes = np.array(planes, float, order="C")
    return [
        SiteTerm(f"unary[{label}]", name, planes[label], shared=False, fixed=True)
        for label, name in enumerate(family.names)
    ]


def _coupling_terms(
    family: Categorical,
    coupling: Data | None,
    edges: Shape,
    compatibility: Data | None,
    bounds: tuple[float, float],
) -> list[Term]:
    """One term for all labels, or one for each if the coupling differs by label."""
    names = family.names
    shape = () if coupling is None else np.shape(coupling)
    shape_by_label = (*edges, len(names))

    if shape == shape_by_label and compatibility is None:
        planes = namespace(coupling).moveaxis(coupling, -1, 0)
        return [
            EdgeTerm(
                f"coupling[{label}]",
                (name, name),
                planes[label],
                shared=False,
                bounds=bounds,
            )
            for label, name in enumerate(names)
        ]
    if shape not in ((), edges):
        raise ModelError(
            f"coupling has shape {shape}, but must be a number, "
            f"{edges} or {shape_by_label}; pass tables as compatibility"
        )
    options: dict[str, Any] = {"value": coupling, "shared": not shape, "bounds": bounds}
    if compatibility is None:
        compatibility = np.ones(len(names))
    table = as_parameter(compatibility)
    assert table is not None
    _check_compatibility(table.shape, len(names), edges)

    weights = _diagonal_weights(table)
    if weights is None:
        if table.ndim == 1:
            table = namespace(table).diag(table)
        return [EdgeTerm("coupling", table=table, **options)]
    pairs = {(name, name): weight for name, weight in zip(names, weights) if weight}
    if not pairs:
        return []
    return [EdgeTerm("coupling", pairs, **options)]


def _check_compatibility(shape: Shape, count: int, edges: Shape) -> None:
    allowed = [(count,), (count, count), (*edges, count, count)]
    if shape not in allowed:
        raise ModelError(
            f"compatibility has shape {shape}, but must have one of {allowed}"
        )


def _diagonal_weights(table: AnyArray) -> Float[Host, " labels"] | None:
    """The weights of equal labels, if they are known to be all that the table holds.

    Engines have faster arithmetic for that form.
    """
    if not isinstance(table, np.ndarray) or table.ndim > 2:
        return None
    if not np.isfinite(table).all():
        return None
    if table.ndim == 1:
        return table
    weights = table.diagonal()
    return weights if np.array_equal(table, np.diag(weights)) else None
