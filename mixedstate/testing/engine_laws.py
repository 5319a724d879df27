"""Holding an engine to the guarantee that it declares."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.sparse import coo_array, csgraph

from mixedstate import inference
from mixedstate.arrays import Data
from mixedstate.errors import ModelError
from mixedstate.families.categorical import AbstractFinite
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.exact.solution import Solved
from mixedstate.inference.fitting.fit import Fitter
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.labels.verbs import Marginaliser, Maximiser
from mixedstate.inference.partition import Normaliser
from mixedstate.inference.restriction import Restriction, existing
from mixedstate.inference.sampling.chains import Sampler
from mixedstate.model import AutoModel
from mixedstate.table import Table
from mixedstate.terms import EdgeTerm
from mixedstate.testing.cases import ModelCase, Patch, cases, oracle_sites, solved
from mixedstate.testing.laws import (
    Broken,
    NotApplicable,
    require,
    require_close,
    require_within,
    verify,
)

_ROUNDING = 1e-3
"""Engines may work in float32, and stop at a tolerance."""
_NEARNESS = 0.8
"""Values stay this share of the way to the edge of integrability, so chains mix."""
_WHOLE_SITES = 12
_WHOLE_BITS = 18
"""A model that is solved whole has at most that many sites, and under 2¹⁸ states."""
_N_CHAINS = 4096
_N_SWEEPS = 300
"""A sampler runs that many chains, for this many sweeps unless it is exact."""
_N_REPLICATES = 2000
"""The exact draws that an estimator is given."""

_energy = jax.jit(AutoModel.energy)


def check_engine(
    engine: object,
    model: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    examples: int = 5,
    seed: int = 0,
) -> Table:
    """Test an engine's verbs against the exact oracle, as far as its guarantee goes.

    Args:
        engine: Any object with a `guarantee` and one or more of `start`, `marginals`,
            `log_partition`, `mode` and `fit`.
        model: The model to test on. Valid values are drawn for its unset terms. If it
            is too large for the oracle, a few of its sites are used, given the rest.
        shape: The shape of the sites; by default the model's own, or a small one.
        examples: How many examples each law is tried on.
        seed: Chooses them.

    Raises:
        LawViolation: With the law in words and a shrunk counterexample.
    """
    name = type(engine).__name__
    guarantee = getattr(engine, "guarantee", None)
    if not isinstance(guarantee, Guarantee):
        raise ModelError(f"{name} must declare a `guarantee` from inference.Guarantee")
    verbs = [verb for verb in _LAWS if hasattr(engine, verb)]
    if "mode" in verbs and not isinstance(model.family, AbstractFinite):
        verbs.remove("mode")
    if not verbs:
        raise ModelError(f"{name} offers no verb that suits this model")

    laws: dict[str, Callable[[ModelCase], None]] = {}
    for verb in verbs:
        subject, check = _LAWS[verb]
        law = f"{subject} what the guarantee ({guarantee.value}) promises"
        laws[law] = functools.partial(check, engine)
    strategy = cases(model, shape, _NEARNESS)
    return verify(laws, strategy, f"{name} keeps its guarantee", examples, seed)


def _solvable(case: ModelCase, guarantee: Guarantee) -> tuple[ModelCase, Solved]:
    """An instance that the oracle solves whole, and a tree if the engine needs one."""
    model = case.model
    n_sites = oracle_sites(model.family, _WHOLE_SITES, _WHOLE_BITS)
    if existing(model, case.shape).sum() > n_sites:
        graph = model.graph
        if isinstance(graph, Lattice):
            mask = np.zeros(case.shape, bool)
            mask.flat[case.sites(n_sites)] = True
            model = model.on(Lattice(graph.offsets, periodic=graph.periodic, mask=mask))
        else:
            model = Patch.of(case).law.model()
    case = case._replace(model=model, shape=model.shape or case.shape)
    if guarantee is Guarantee.EXACT_ON_TREES:
        case = case._replace(model=_on_a_tree(case))
    return case, solved(case, Restriction.whole(case.model, case.shape))


def _on_a_tree(case: ModelCase) -> AutoModel:
    """The model with the couplings outside a random spanning tree set to zero."""
    model = case.model
    graph = model.graph
    edges = [graph.edges(k, case.shape) for k in range(len(graph.classes))]
    heads = np.concatenate([part.heads for part in edges])
    tails = np.concatenate([part.tails for part in edges])
    lengths = np.random.default_rng(case.seed).uniform(1, 2, len(heads))
    n_sites = math.prod(case.shape)
    distances = coo_array((lengths, (heads, tails)), shape=(n_sites, n_sites))
    tree = csgraph.minimum_spanning_tree(distances).toarray()
    in_tree = tree + tree.T > 0

    terms = []
    for term in model.terms:
        if isinstance(term, EdgeTerm):
            classes = graph.select(term.offsets)
            weight = np.zeros(model.term_shape(term, case.shape))
            for row, k in zip(weight.reshape(len(classes), -1), classes):
                row[edges[k].slots] = in_tree[edges[k].heads, edges[k].tails]
            if term.weight is not None:
                weight *= np.asarray(term.weight)
            term = term.replace(weight=weight)
        terms.append(term)
    return AutoModel(model.family, graph, terms, name=model.name)


def _draws(engine: Sampler, case: ModelCase) -> None:
    patch = Patch.of(case)
    patch = patch._replace(draws=patch.draws[:_N_CHAINS])
    # All chains start from one field, so the engine must reach the law by itself.
    start = np.repeat(patch.draws[:1], len(patch.draws), 0)
    sweeps = _N_SWEEPS if engine.guarantee is Guarantee.CONSISTENT else 1
    patch.require_kept_by(engine, sweeps, start)


def _marginals(engine: Marginaliser, case: ModelCase) -> None:
    case, truth = _solvable(case, engine.guarantee)
    key = jax.random.key(case.seed)
    result = inference.marginals(case.model, case.shape, engine=engine, key=key)
    exists = existing(case.model, case.shape)
    found = np.asarray(result.probabilities)[exists]
    require_close("The sum of a site's probabilities", found.sum(-1), 1.0, _ROUNDING)

    if engine.guarantee is Guarantee.BOUND:
        _require_lower_bound(_bound(result), truth)
        _require_tight_without_couplings(engine, case)
    elif result.stderr is not None:
        stderr = np.asarray(result.stderr)[exists] + _ROUNDING / 10
        require_within("A marginal probability", found, truth.probabilities, stderr)
    else:
        require_close("A marginal probability", found, truth.probabilities, _ROUNDING)


def _bound(result: inference.Marginals) -> float:
    if result.log_partition is None:
        raise Broken("The engine promises a bound on log Z, but gives none.")
    return float(result.log_partition)


def _require_lower_bound(bound: float, truth: Solved) -> None:
    require(
        bound <= truth.log_partition + _ROUNDING,
        f"The bound is {bound:.6g}, above log Z = {truth.log_partition:.6g}.",
    )


def _require_tight_without_couplings(engine: Marginaliser, case: ModelCase) -> None:
    law = Restriction.whole(case.model, case.shape)
    independent = law._replace(pairs=law.pairs[:0], beta={})
    found = _bound(inference.marginals(independent.model(), engine=engine))
    expected = solved(case, independent).log_partition
    require_close("With no couplings, the bound", found, expected, _ROUNDING)


def _log_partition(engine: Normaliser, case: ModelCase) -> None:
    case, truth = _solvable(case, engine.guarantee)
    key = jax.random.key(case.seed)
    found = inference.log_partition(case.model, case.shape, engine=engine, key=key)
    if engine.guarantee is Guarantee.BOUND:
        _require_lower_bound(float(found.value), truth)
    else:
        # About five standard errors are allowed, so this adds about `_ROUNDING`.
        stderr = found.stderr + _ROUNDING / 5
        require_within("log Z", found.value, truth.log_partition, stderr)


def _mode(engine: Maximiser, case: ModelCase) -> None:
    case, truth = _solvable(case, engine.guarantee)
    model = case.model

    def energy(labels: Data) -> float:
        return float(_energy(model, np.asarray(labels, float)))

    (start,) = case.shaped(case.fields(1))
    best = start.copy()
    best[existing(model, case.shape)] = truth.best
    key = jax.random.key(case.seed)
    result = inference.mode(model, case.shape, engine=engine, init=start, key=key)
    reached = energy(result.state)
    require_close("The reported energy", result.energy, reached, _ROUNDING)

    if engine.guarantee is Guarantee.MONOTONE:
        require(
            reached <= energy(start) + _ROUNDING,
            f"The energy rose from {energy(start):.6g} to {reached:.6g}.",
        )
        again = inference.mode(model, case.shape, engine=engine, init=best)
        what = "The energy after starting from the optimum"
        require_close(what, energy(again.state), energy(best), _ROUNDING)
    else:
        require_close("The energy", reached, energy(best), _ROUNDING)


def _fit(engine: Fitter, case: ModelCase) -> None:
    case, truth = _solvable(case, engine.guarantee)
    model = case.model
    rng = np.random.default_rng(case.seed)
    data = np.repeat(case.shaped(case.fields(1)), _N_REPLICATES, axis=0)
    data[:, existing(model, case.shape)] = truth.draw(rng, _N_REPLICATES)

    free = [term.name for term in model.terms if not term.fixed]
    unset = model.holding(dict.fromkeys(free))
    result = inference.fit(unset, data, engine=engine, key=jax.random.key(case.seed))
    determined = [name for name in result.stderr if name not in result.undetermined]
    if not determined:
        raise NotApplicable
    for name in determined:
        estimate = result.params[name]
        what = f"The estimate of {name!r}"
        require_within(what, estimate, model.params[name], result.stderr[name])


class _Law(NamedTuple):
    """The start of a law's name, and its check, which takes an engine of that verb."""

    subject: str
    check: Callable[[Any, ModelCase], None]


_LAWS = {
    "start": _Law("its draws are", _draws),
    "marginals": _Law("its marginals are", _marginals),
    "log_partition": _Law("its log Z is", _log_partition),
    "mode": _Law("its labelling is", _mode),
    "fit": _Law("its estimates are", _fit),
}
