"""What engines need to know of a model's couplings, read from its terms alone."""

import operator

import numpy as np
from jaxtyping import Float, Integer

from mixedstate.arrays import AnyArray, Host, Numeric, Shape, is_traced
from mixedstate.errors import ModelError
from mixedstate.graphs.base import AbstractGraph
from mixedstate.graphs.lattice import Lattice
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm, SiteTerm, Term

# A weight of e⁻⁴⁰ for each of 2²⁹ sites still adds nothing to Z.
_NEGLIGIBLE = 40.0


def acting_edge_terms(model: AutoModel) -> list[EdgeTerm]:
    """The edge terms, without those whose value is known to be zero."""
    acting = []
    for term in model.terms:
        if not isinstance(term, EdgeTerm):
            continue
        if term.value is None or is_traced(term.value) or np.any(term.value):
            acting.append(term)
    return acting


def coupled_statistics(model: AutoModel) -> set[str]:
    """The names of the statistics that some coupling acts on."""
    names: set[str] = set()
    for term in acting_edge_terms(model):
        if term.table is not None:
            return set(model.family.names)
        for pair, _ in term.statistics:
            names.update(pair)
    return names


def couples_only_indicators(model: AutoModel) -> bool:
    """Whether neighbours see only each other's states, and no continuous value."""
    return coupled_statistics(model) <= set(model.family.indicators)


def forbids_pairs(model: AutoModel) -> bool:
    """Whether a table is known to hold −∞."""
    for term in acting_edge_terms(model):
        if isinstance(term.table, np.ndarray) and np.isneginf(term.table).any():
            return True
    return False


def is_forest(graph: AbstractGraph, shape: Shape) -> bool:
    """Whether the graph is known to have no cycle."""
    if isinstance(graph, Lattice):
        fitting = [
            o for o in graph.offsets if all(map(operator.lt, map(abs, o), shape))
        ]
        return not graph.periodic and len(fitting) <= 1
    (n_edges,) = graph.edge_shape(1, shape)
    if is_traced(graph) or n_edges >= shape[0]:
        return False
    from scipy.sparse import csgraph

    n_components, _ = csgraph.connected_components(graph.adjacency(shape))
    return bool(n_components == shape[0] - n_edges)


def softened(model: AutoModel, shape: Shape) -> AutoModel:
    """The model with a finite penalty for each forbidden label or pair of labels.

    The penalty outweighs all that a site could gain by paying it. A model that forbids
    nothing is returned as it is.
    """
    if not forbids_pairs(model) and not _forbids_labels(model):
        return model
    penalty = _NEGLIGIBLE + _largest_gain(model, shape)
    terms: list[Term] = []
    for term in model.terms:
        if isinstance(term, SiteTerm) and np.isneginf(term.strength).any():
            strength = np.asarray(term.strength)
            finite = strength[np.isfinite(strength)]
            value = np.maximum(strength, finite.min(initial=0) - penalty)
            term = SiteTerm(term.name, term.statistics, value, shared=not value.ndim)
        elif isinstance(term, EdgeTerm) and term.table is not None:
            forbidden = np.isneginf(term.table)
            value = penalty * (np.asarray(term.strength) != 0)
            barrier = EdgeTerm(
                f"{term.name}, forbidden",
                value=value,
                table=-1.0 * forbidden,
                offsets=term.offsets,
                shared=not value.ndim,
            )
            terms.append(barrier)
            term = term.replace(table=np.where(forbidden, 0, term.table))
        terms.append(term)
    return AutoModel(model.family, model.graph, terms, name=model.name)


def _forbids_labels(model: AutoModel) -> bool:
    site_terms = [term for term in model.terms if isinstance(term, SiteTerm)]
    return any(np.min(term.strength) == -np.inf for term in site_terms)


def _largest_gain(model: AutoModel, shape: Shape) -> float:
    """A bound on what one site can gain by changing its label, barring −∞."""

    def largest(values: Numeric) -> float:
        sizes = np.abs(values)
        return float(np.max(sizes, where=np.isfinite(sizes), initial=0))

    natural = model.natural_parameters()
    on_site = max(map(largest, natural.alpha.values()), default=0.0)
    on_edge = max(
        (largest(b) for beta in natural.beta for b in beta.values()), default=0
    )
    tables = natural.tables.values()
    on_edge += max((largest(t.entries) * largest(t.scale) for t in tables), default=0)
    degree = model.graph.adjacency(shape).sum(axis=0).max()
    return 2 * float(on_site + degree * on_edge)


def ranks_by_nearness(graph: AbstractGraph, shape: Shape) -> Integer[Host, "*sites"]:
    """Each site's place in an order that keeps neighbours close (Cuthill and McKee)."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    order = reverse_cuthill_mckee(graph.adjacency(shape).tocsr(), symmetric_mode=True)
    return np.argsort(order).reshape(shape)


def tilted(model: AutoModel, tilt: Float[AnyArray, "statistics *sites"]) -> AutoModel:
    """The model with something added to the α of each statistic."""
    added = [
        SiteTerm(f"tilt of {name}", name, values, shared=not values.ndim)
        for name, values in zip(model.family.names, tilt)
    ]
    return model.replace(terms=[*model.terms, *added])


def on_a_torus(model: AutoModel, shape: Shape) -> tuple[AutoModel, Shape]:
    """A stationary model on a torus that holds a window of this shape.

    Real data is such a window, and has no border at which it behaves otherwise. Any
    other model is returned as it is.
    """
    graph = model.graph
    if not isinstance(graph, Lattice) or graph.periodic or model.shape is not None:
        return model, shape
    # Sides that are multiples of the colours' period need the fewest colours.
    periods = [reach + 1 for reach in graph.reach]
    sides = [max(-(-n // period), 2) * period for n, period in zip(shape, periods)]
    return model.on(Lattice(graph.offsets, periodic=True)), tuple(sides)


def require_auto_model(model: object, verb: str) -> None:
    """Refuse what has no density, for a verb that needs one."""
    if not isinstance(model, AutoModel):
        raise ModelError(
            f"{verb} needs an AutoModel, not a {type(model).__name__}. A latent field "
            "serves fit, sample, impute, log_score and the checks of a fit"
        )


def require_one_field(model: object, verb: str) -> None:
    """Refuse what is not the law of a single field, for a verb that needs that."""
    require_auto_model(model, verb)
    assert isinstance(model, AutoModel)
    if model.lags or model.replicates:
        raise ModelError(
            f"{verb} needs the law of one field, but this model's varies by replicate. "
            "Pick one with model.given_past(x).of_replicates(number), or use predict"
        )
