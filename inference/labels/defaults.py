"""Which engine `marginals` and `mode` use when they are given none.

It is the most trustworthy one that is affordable for the model.
"""

import dataclasses
import math
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray, Real

from mixedstate.arrays import AnyArray, Shape, is_traced
from mixedstate.control import is_being_staged
from mixedstate.errors import ConvergenceError
from mixedstate.families.categorical import AbstractFinite
from mixedstate.inference.budget import Budget
from mixedstate.inference.exact.engine import Exact
from mixedstate.inference.labels.field import UNROLLED_LABELS, finite_family
from mixedstate.inference.labels.graph_cut import GraphCut
from mixedstate.inference.labels.local import Annealing
from mixedstate.inference.labels.propagation import BeliefPropagation
from mixedstate.inference.labels.rao_blackwell import RaoBlackwell
from mixedstate.inference.labels.reweighted import TreeReweighted
from mixedstate.inference.results import Marginals, Mode
from mixedstate.inference.structure import acting_edge_terms
from mixedstate.model import AutoModel

# Labels are simulated up to this many sites times labels, which takes some seconds.
_SIMULATED_ENTRIES = 2**17
# Couplings count as frustrated if the gap to the bound exceeds this share of a typical
# one for each site. Annealing then does better than messages.
_FRUSTRATED = 0.02
_ANNEALING_SWEEPS = Budget(sites=2**26, least=100, most=4000)


def default_marginals(
    model: AutoModel, shape: Shape, key: PRNGKeyArray | None, init: Any
) -> Marginals:
    """Exact marginals, or else simulated ones, or else beliefs."""
    family = model.family
    # The state of propagation is a list of messages, and that of chains an array.
    has_messages = isinstance(init, list)
    if not has_messages and Exact.is_cheap(model, shape):
        return Exact().marginals(model, shape)
    if not isinstance(family, AbstractFinite):
        return RaoBlackwell().marginals(model, shape, key, init)

    is_small = math.prod(shape) * family.n_labels <= _SIMULATED_ENTRIES
    on_host = not is_traced((model, key, init)) and not is_being_staged()
    if on_host and is_small and family.n_labels <= UNROLLED_LABELS and not has_messages:
        try:
            return RaoBlackwell().marginals(model, shape, key, init)
        except ConvergenceError:
            init = None  # The beliefs' status says that they are only approximate.
    return BeliefPropagation().marginals(model, shape, key, init)


def default_mode(
    model: AutoModel,
    shape: Shape,
    key: PRNGKeyArray | None,
    init: Real[AnyArray, "*sites"] | None,
) -> Mode:
    """The optimum if it is cheap, and else what suits the couplings."""
    n_labels = finite_family(model).n_labels
    suits_cuts = not is_traced(model) and _only_rewards_agreement(model)
    # With two labels such cuts are exact too, and faster.
    if not (suits_cuts and n_labels <= 2) and Exact.is_cheap(model, shape):
        return Exact().mode(model, shape)
    if suits_cuts:
        return GraphCut().mode(model, shape, key, init)

    result = TreeReweighted().mode(model, shape, key, init)
    size = _typical_coupling(model)
    is_close = result.gap <= _FRUSTRATED * size * math.prod(shape)
    if is_close or n_labels > UNROLLED_LABELS or not size:
        return result
    annealing = Annealing(_ANNEALING_SWEEPS.count(shape), size, size / 20)
    annealed = annealing.mode(model, shape, key, np.asarray(result.state))
    if not annealed.energy < result.energy:
        return result
    state = np.asarray(annealed.state)
    return dataclasses.replace(result, state=state, energy=float(annealed.energy))


def _only_rewards_agreement(model: AutoModel) -> bool:
    """Whether the couplings are a Potts model's, and attract."""
    for term in acting_edge_terms(model):
        if term.table is not None:
            return False
        extremes = (np.min(term.strength, initial=0), np.max(term.strength, initial=0))
        for (u, v), coefficient in term.statistics:
            if u != v or min(coefficient * end for end in extremes) < 0:
                return False
    return True


def _typical_coupling(model: AutoModel) -> float:
    """About how much the choice of labels moves the log potential of an edge."""
    sizes = [0.0]
    for term in acting_edge_terms(model):
        if term.table is None:
            spread = max(abs(coefficient) for _, coefficient in term.statistics)
        else:
            entries = np.where(np.isneginf(term.table), 0, term.table)
            spread = np.ptp(entries, axis=(-2, -1)).mean()
        sizes.append(float(spread * np.mean(np.abs(term.strength))))
    return max(sizes)
