"""Label fields in which neighbours gain by agreeing."""

import math

import numpy as np

from mixedstate import limits
from mixedstate.arrays import Numeric, is_traced, namespace
from mixedstate.errors import ModelError
from mixedstate.families.categorical import Categorical
from mixedstate.graphs.base import AbstractGraph
from mixedstate.graphs.lattice import Lattice
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm, SiteTerm, Term


def Potts(
    log_unary: Numeric,
    coupling: Numeric = 1.0,
    *,
    graph: AbstractGraph | None = None,
    compatibility: Numeric = None,
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> AutoModel:
    """A categorical field with log density Σᵢ log_unary[i, xᵢ] + Σᵢⱼ couplingᵢⱼ · [xᵢ = xⱼ].

    Args:
        log_unary: Axes (*sites, label). −∞ forbids a label. It is fixed in fits.
        coupling: A number, or None to fit it; an array over the edges, shaped like an `EdgeTerm`'s
            weight; or that with a last axis of labels.
        graph: By default a lattice of nearest neighbours: four in two dimensions.
        compatibility: A weight for each label, or a table (head's label, tail's label), that takes
            the place of [xᵢ = xⱼ]. It is part of the model's structure, so it cannot be traced.
        bounds: The range of the coupling. Under `jit`, narrow bounds let belief propagation use its
            faster arithmetic.
    """
    unary = log_unary if is_traced(log_unary) else np.asarray(log_unary)
    if unary.ndim < 2 or not unary.size:
        raise ModelError(
            f"log_unary needs axes (*sites, label), not shape {unary.shape}"
        )
    *sites, count = unary.shape
    limits.require(count, limits.LABELS, "labels")
    family, graph = (
        Categorical(count),
        graph or Lattice(np.eye(len(sites), dtype=int)[::-1].tolist()),
    )
    graph.check_shape(tuple(sites))
    planes = namespace(unary).moveaxis(unary, -1, 0)
    planes = (
        np.array(planes, float, order="C") if isinstance(planes, np.ndarray) else planes
    )
    terms: list[Term] = [
        SiteTerm(f"unary[{c}]", u, planes[c], shared=False, fixed=True)
        for c, u in enumerate(family.names)
    ]
    table = np.asarray(
        np.ones(count) if compatibility is None else compatibility, float
    )
    if table.shape not in ((count,), (count, count)) or not np.isfinite(table).all():
        raise ModelError(
            f"compatibility must be finite, of shape ({count},) or ({count}, {count})"
        )
    table = np.diag(table) if table.ndim == 1 else table
    pairs = {
        (family.names[a], family.names[b]): table[a, b]
        for a, b in zip(*np.nonzero(table))
    }
    edges = graph.edge_shape(len(graph.classes), tuple(sites))
    if np.shape(coupling) == (*edges, count) and compatibility is None:
        by_label = namespace(coupling).moveaxis(coupling, -1, 0)
        terms += [
            EdgeTerm(f"coupling[{c}]", (u, u), by_label[c], shared=False, bounds=bounds)
            for c, u in enumerate(family.names)
        ]
    elif np.shape(coupling) not in ((), edges):
        raise ModelError(
            f"coupling has shape {np.shape(coupling)}, but must be a number, {edges} or {(*edges, count)}"
        )
    elif pairs:
        terms.append(
            EdgeTerm(
                "coupling", pairs, coupling, shared=not np.ndim(coupling), bounds=bounds
            )
        )
    return AutoModel(family, graph, terms, name="Potts")
