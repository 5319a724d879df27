"""Checks that a model's terms suit its family and its graph."""

from collections.abc import Sequence

import numpy as np

from mixedstate.arrays import AnyArray, Shape, broadcasts_to, first_index, shape_of
from mixedstate.errors import ModelError
from mixedstate.families.base import AbstractFamily
from mixedstate.families.categorical import AbstractFinite, Categorical
from mixedstate.graphs.base import AbstractGraph
from mixedstate.terms import EdgeTerm, SiteTerm, Term


def check_terms(
    terms: Sequence[Term], family: AbstractFamily, graph: AbstractGraph
) -> None:
    """Raise unless the terms have distinct names, and use what the model has."""
    names = [term.name for term in terms]
    if len(set(names)) < len(names):
        raise ModelError(f"two terms are named {max(names, key=names.count)!r}")
    # Looking up a method of an Equinox module is slow, so it is done sparingly.
    known = family.names
    select = graph.select
    for term in terms:
        for statistic in _statistics_used(term):
            if statistic not in known:
                # This raises, and lists the names that the family has.
                family.index(statistic)
        if isinstance(term, EdgeTerm):
            # This raises for an offset that the graph does not have.
            select(term.offsets)
            _check_finite(term)
            _check_per_edge(term, graph)
            _check_table(term, family)
        elif not isinstance(family, AbstractFinite):
            # Only a label can be forbidden, by α = −∞.
            _check_finite(term)


def check_term_shapes(
    terms: Sequence[Term], graph: AbstractGraph, sites: Shape
) -> None:
    """Raise unless each weight, and each array of values, has one per site or edge."""
    for term in terms:
        if isinstance(term, SiteTerm) and term.weight is not None:
            _check_covariate(term.name, term.weight.shape, sites)
        elif term.weight is not None:
            _check_shape(term, "weight", term.weight, graph, sites)
        if isinstance(term.value, AnyArray) and term.value.ndim > 0:
            _check_shape(term, "value", term.value, graph, sites)
        if isinstance(term, EdgeTerm) and term.edges_of_table:
            assert term.table is not None
            _check_shape(term, "array of tables", term.table[..., 0, 0], graph, sites)


def shape_of_terms(
    terms: Sequence[Term], ndim: int, may_broadcast: bool = True
) -> Shape | None:
    """The shape of the sites, if an array of some term fixes it.

    A covariate with an axis of length one does not, unless `may_broadcast` is false.
    """
    for term in terms:
        shapes: list[Shape] = [shape_of(term.value)]
        weight = shape_of(term.weight)
        if isinstance(term, EdgeTerm):
            shapes += [weight, term.edges_of_table]
        else:
            is_whole = len(weight) >= ndim and 1 not in weight[-ndim:]
            if is_whole or (len(weight) == ndim and not may_broadcast):
                shapes.append(weight)
        for shape in filter(None, shapes):
            return shape[-ndim:]
    return None


def _check_covariate(term: str, shape: Shape, sites: Shape) -> None:
    if not broadcasts_to(shape[-len(sites) :], sites):
        raise ModelError(
            f"the weight of term {term!r} has shape {shape}, but one per site needs "
            f"shape {sites}, and one per replicate (replicates{', 1' * len(sites)}) "
            "or covariate_terms(..., per='replicate')"
        )


def term_shape(term: Term, graph: AbstractGraph, sites: Shape) -> Shape:
    """The shape of a term's weight, and of its value if that is not shared."""
    if isinstance(term, SiteTerm):
        return sites
    return graph.edge_shape(len(graph.select(term.offsets)), sites)


def _statistics_used(term: Term) -> list[str]:
    if isinstance(term, SiteTerm):
        lagged = [] if term.lag is None else [term.lag.statistic]
        return [u for u, _ in term.statistics] + lagged
    used: list[str] = []
    for pair, _ in term.statistics:
        used += pair
    return used


def _check_finite(term: Term) -> None:
    """Refuse −∞, which is the one non-finite value that a term accepts by itself."""
    if not isinstance(term.value, np.ndarray):
        return
    finite = np.isfinite(term.value)
    if finite.all():
        return
    message = f"the value of term {term.name!r} must be finite, but it is -inf"
    if finite.ndim:
        message += f" at {first_index(~finite)}"
    raise ModelError(message)


def _check_table(term: EdgeTerm, family: AbstractFamily) -> None:
    if term.table is None:
        return
    if not isinstance(family, Categorical):
        raise ModelError(
            f"the table of term {term.name!r} needs a Categorical family, "
            f"not {type(family).__name__}"
        )
    if term.table.shape[-2:] != (family.n_labels, family.n_labels):
        raise ModelError(
            f"the table of term {term.name!r} has shape {term.table.shape}, but its "
            f"last two axes must each hold the {family.n_labels} labels"
        )


def _check_per_edge(term: EdgeTerm, graph: AbstractGraph) -> None:
    """A mirror image is not an edge, so it has no weight or value of its own."""
    if term.weight is not None or not term.shared or term.edges_of_table:
        graph.require_joint(f"a weight or value per edge, as in term {term.name!r},")


def _check_shape(
    term: Term, what: str, array: AnyArray, graph: AbstractGraph, sites: Shape
) -> None:
    expected = term_shape(term, graph, sites)
    if array.shape != expected:
        kind = "site" if isinstance(term, SiteTerm) else "edge"
        raise ModelError(
            f"the {what} of term {term.name!r} has shape {array.shape}, "
            f"but one per {kind} needs shape {expected}"
        )
