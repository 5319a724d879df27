"""The values that a fit has for each site or edge, under the sites' names."""

from collections.abc import Mapping, Sequence

import numpy as np

from mixedstate.arrays import Flag, Numeric
from mixedstate.errors import ModelError
from mixedstate.graphs.graph import Graph
from mixedstate.model import AutoModel
from mixedstate.names import listed
from mixedstate.table import Column, Table
from mixedstate.terms import EdgeTerm, SiteTerm, Term


def site_ids(model: AutoModel) -> list[object]:
    """The name of each site, or else its index."""
    if isinstance(model.graph, Graph):
        return list(model.graph.ids or range(model.graph.n_sites))
    return list(np.ndindex(model.resolve_shape(None)))


def by_site(model: AutoModel, stderr: Mapping[str, Numeric]) -> Table:
    """One row for each site."""
    terms = [t for t in model.terms if isinstance(t, SiteTerm) and not t.shared]
    if not terms:
        raise ModelError("no term of this model has a value for each site")
    return _table("site", site_ids(model), terms, stderr)


def by_edge(model: AutoModel, stderr: Mapping[str, Numeric]) -> Table:
    """One row for each edge."""
    terms = [t for t in model.terms if isinstance(t, EdgeTerm) and not t.shared]
    if not terms or not isinstance(model.graph, Graph):
        raise ModelError("no term of this model has a value for each edge of a Graph")
    return _table("edge", model.graph.named_pairs, terms, stderr)


def _table(
    heading: str,
    names: Sequence[object],
    terms: Sequence[Term],
    stderr: Mapping[str, Numeric],
) -> Table:
    columns: dict[str, Column] = {heading: names}
    for term in terms:
        values = np.ravel(np.asarray(term.value))
        columns[term.name] = np.broadcast_to(values, len(names)).tolist()
        if term.name in stderr:
            columns[f"± {term.name}"] = np.ravel(stderr[term.name]).tolist()
    return Table(columns)


def undetermined_notes(model: AutoModel, entries: Mapping[str, Flag]) -> list[str]:
    """Lines that name the sites and edges whose values the data cannot pin down."""
    sites: dict[object, None] = {}
    edges: dict[object, None] = {}
    for term in model.terms:
        flagged = np.flatnonzero(entries.get(term.name, False))
        if len(flagged) and isinstance(term, SiteTerm):
            ids = site_ids(model)
            sites |= dict.fromkeys(ids[site] for site in flagged)
        elif len(flagged) and isinstance(model.graph, Graph):
            pairs = model.graph.named_pairs
            edges |= dict.fromkeys(pairs[edge] for edge in flagged)
    found = {"sites": sites, "edges": edges}
    return [f"undetermined {kind}: {listed(own)}" for kind, own in found.items() if own]
