"""Values for a model's terms at which it has several phases."""

from collections.abc import Collection

import jax
import numpy as np
from jaxtyping import Float

from mixedstate.arrays import Host, Shape
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState
from mixedstate.inference.restriction import Restriction
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm, SiteTerm


def state_couplings(model: AutoModel, names: Collection[str]) -> list[EdgeTerm]:
    """The named edge terms that act on states alone, and so may be of any strength."""
    indicators = set(model.family.indicators)
    found = []
    for term in model.terms:
        if isinstance(term, EdgeTerm) and term.name in names:
            used = {name for pair, _ in term.statistics for name in pair}
            if used <= indicators:
                found.append(term)
    return found


def with_phases(
    model: AutoModel, shape: Shape, names: Collection[str], pull: float, lean: float
) -> AutoModel:
    """The model with its states strongly coupled, and about equally likely.

    Args:
        model: A model with all its values set.
        shape: The shape of the sites.
        names: The terms whose values may change.
        pull: The sum of the couplings around a typical site. Above about 8 it has
            phases, and below about −8 it has chequerboards or is frustrated.
        lean: By how many nats the whole field prefers the other states to the first.
    """
    law = Restriction.whole(model, shape)
    degree = max(2 * len(law.pairs) / len(law.alpha), 1)
    values = {}
    for coupling in state_couplings(model, names):
        strong = np.clip(pull / degree, *coupling.bounds)
        values[coupling.name] = np.full(np.shape(model.params[coupling.name]), strong)
    model = model.with_params(values)

    log_weights = _log_weights_of_states(Restriction.whole(model, shape))
    shifts = (log_weights[0] + lean - log_weights) / len(law.alpha)
    # The indicators stand for the last states, in order.
    indicators = model.family.indicators
    shift_of = dict(zip(indicators, shifts[-len(indicators) :]))
    values = {}
    for term in model.terms:
        if isinstance(term, SiteTerm) and term.name in names and term.weight is None:
            (name, coefficient), *others = term.statistics
            if name in shift_of and coefficient and not others:
                shifted = term.value + shift_of.pop(name) / coefficient
                values[term.name] = np.clip(shifted, *term.bounds)
    return model.with_params(values)


def _log_weights_of_states(law: Restriction) -> Float[Host, " states"]:
    """The log weight of each field of one state, without the couplings of values."""
    family = law.family
    assert isinstance(family, AbstractFinite | MixedState)
    with jax.enable_x64(True):
        logits = np.broadcast_arrays(*family.logits(tuple(law.alpha.T)))
    totals: Host = np.sum(logits, axis=1, where=np.isfinite(logits))
    n_indicators = len(family.indicators)
    totals[-n_indicators:] += np.einsum("euu->u", law.matrices())[:n_indicators]
    return totals
