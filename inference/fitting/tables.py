"""Fitting a model that holds a table of label couplings.

A design is built from products of statistics with constant coefficients. A finite table
that all edges share is a sum of such products. Any other is fitted as a function.
"""

from collections import OrderedDict

import numpy as np

from mixedstate.arrays import Data, Shape, is_traced
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm, Term


def has_table(model: AutoModel) -> bool:
    """Whether any term holds a table."""
    return any(_holds_table(term) for term in model.terms)


def as_products(model: AutoModel) -> AutoModel:
    """The same model, with each table that allows it written out pair by pair."""
    names = model.family.names
    terms: list[Term] = []
    for term in model.terms:
        if isinstance(term, EdgeTerm) and _is_sum_of_products(term):
            table = np.asarray(term.table)
            # A table of zeros still needs one pair.
            pairs = {(names[0], names[0]): 0.0}
            for u, v in np.argwhere(table):
                pairs[names[u], names[v]] = table[u, v]
            term = term.replace(statistics=pairs, table=None)
        terms.append(term)
    return model.replace(terms=terms)


def starting_values(model: AutoModel) -> dict[str, Data]:
    """A start for each free term: its own value, if it has one."""
    # JAX would sort the keys of a plain dictionary, and the covariance with them.
    values: dict[str, Data] = OrderedDict()
    for term in model.terms:
        if term.fixed:
            continue
        if term.value is not None:
            values[term.name] = term.value
            continue
        shape: Shape = ()
        if not term.shared:
            shape = model.term_shape(term, model.resolve_shape(None))
        # A table of strength zero forbids nothing, so the loss jumps there.
        start = 1.0 if _holds_table(term) else 0.0
        values[term.name] = np.full(shape, np.clip(start, *term.bounds))
    return values


def _holds_table(term: Term) -> bool:
    return isinstance(term, EdgeTerm) and term.table is not None


def _is_sum_of_products(term: EdgeTerm) -> bool:
    if term.table is None or is_traced(term.table):
        return False
    return term.table.ndim == 2 and bool(np.isfinite(term.table).all())
