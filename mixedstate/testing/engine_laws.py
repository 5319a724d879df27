"""Holding an engine to the guarantee that it declares."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from hypothesis.strategies import SearchStrategy
from scipy.sparse import coo_array, csgraph

from mixedstate import inference
from mixedstate.arrays import AnyArray, Data
from mixedstate.errors import ConvergenceError, ModelError
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.exact.solution import Solved
from mixedstate.inference.fitting.fit import Fitter
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.labels.verbs import Marginaliser, Maximiser
from mixedstate.inference.partition import Normaliser
from mixedstate.inference.replicates import standard_error
from mixedstate.inference.restriction import Restriction, existing
from mixedstate.inference.sampling.chains import Sampler
from mixedstate.inference.sampling.equilibrium import equilibrate
from mixedstate.inference.structure import couples_only_indicators
from mixedstate.model import AutoModel
from mixedstate.noise import fold, key_words
from mixedstate.table import Table
from mixedstate.terms import EdgeTerm
from mixedstate.testing.cases import (
    ModelCase,
    Patch,
    cases,
    oracle_sites,
    sizes_off_atoms,
    solved,
)
from mixedstate.testing.laws import (
    Broken,
    NotApplicable,
    require,
    require_close,
    require_mean,
    require_within,
    verify,
)
from mixedstate.testing.strategies import small_shape
from mixedstate.testing.strong import state_couplings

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
_N_CONVERGED = 1024
"""This many run until they have converged."""
_N_REPLICATES = 2000
"""The exact draws that an estimator is given."""

_DEFAULT_SAMPLER = inference.Gibbs()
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

    Each verb is tried again with strong couplings and several phases, if the model
    leaves its couplings of states unset. There an engine may raise a
    `ConvergenceError`, or give a status other than "converged", but it may not be wrong
    by more than it states.

    Args:
        engine: Any object with a `guarantee` and one or more of `start`, `marginals`,
            `log_partition`, `mean_statistics`, `mode` and `fit`. None stands for the
            engines that the verbs choose when an exact answer is too dear.
        model: The model to test on. Valid values are drawn for its unset terms. If it
            is too large for the oracle, a few of its sites are used, given the rest.
        shape: The shape of the sites; by default the model's own, or a small one.
        examples: How many examples each law is tried on.
        seed: Chooses them.

    Raises:
        LawViolation: With the law in words and a shrunk counterexample.
    """
    name = "The default" if engine is None else type(engine).__name__
    moderate = cases(model, shape, _NEARNESS, strong=False)
    strong = _strongly_coupled_cases(model, shape)

    laws: dict[str, Callable[[ModelCase], None]] = {}
    strategies = {}
    for verb, server in _servers(engine, name, model).items():
        subject, check, check_strong = _LAWS[verb]
        law = f"{subject} what the guarantee ({server.guarantee.value}) promises"
        laws[law] = functools.partial(check, server)
        strategies[law] = moderate
        if strong is not None and check_strong is not None:
            law = f"with several phases, {subject} right or flagged"
            laws[law] = functools.partial(_unless_refused, check_strong, server)
            strategies[law] = strong
    return verify(laws, strategies, f"{name} keeps its guarantee", examples, seed)


def _servers(engine: Any, name: str, model: AutoModel) -> dict[str, Any]:
    """The engine that serves each verb which suits the model."""
    servers: dict[str, Any]
    if engine is None:
        servers = {
            "start": _DEFAULT_SAMPLER,
            "marginals": inference.RaoBlackwell(),
            "log_partition": inference.ThermodynamicIntegration(),
            "mean_statistics": inference.Simulation(),
            "mode": inference.TreeReweighted(),
        }
    elif isinstance(getattr(engine, "guarantee", None), Guarantee):
        servers = {verb: engine for verb in _LAWS if hasattr(engine, verb)}
    else:
        raise ModelError(f"{name} must declare a `guarantee` from inference.Guarantee")
    if not isinstance(model.family, AbstractFinite):
        servers.pop("mode", None)
    if not servers:
        raise ModelError(f"{name} offers no verb that suits this model")
    return servers


def _strongly_coupled_cases(
    model: AutoModel, shape: Sequence[int] | None
) -> SearchStrategy[ModelCase] | None:
    """Cases with several phases, or None if the model leaves no room for any."""
    unset = [term.name for term in model.terms if term.value is None]
    if not state_couplings(model, unset):
        return None
    # The phases are balanced on the sites that the oracle will see.
    sites = model.resolve_shape(shape or small_shape(model))
    few = _with_few_sites(ModelCase(model, sites, 0))
    return cases(few, sites, _NEARNESS, strong=True)


def _unless_refused(
    check: Callable[[Any, ModelCase], None], engine: Any, case: ModelCase
) -> None:
    try:
        check(engine, case)
    except ConvergenceError as error:
        raise NotApplicable from error


def _most_sites(model: AutoModel) -> int:
    """How many sites the oracle solves quickly."""
    if isinstance(model.family, MixedState) and couples_only_indicators(model):
        return _WHOLE_SITES
    return oracle_sites(model.family, _WHOLE_SITES, _WHOLE_BITS)


def _with_few_sites(case: ModelCase) -> AutoModel:
    """A lattice model, with all but a few connected sites masked if it has too many."""
    model = case.model
    graph = model.graph
    n_sites = _most_sites(model)
    if not isinstance(graph, Lattice) or existing(model, case.shape).sum() <= n_sites:
        return model
    mask = np.zeros(case.shape, bool)
    mask.flat[case.sites(n_sites)] = True
    return model.on(Lattice(graph.offsets, periodic=graph.periodic, mask=mask))


def _solvable(case: ModelCase, guarantee: Guarantee) -> tuple[ModelCase, Solved]:
    """An instance that the oracle solves whole, and a tree if the engine needs one."""
    model = _with_few_sites(case)
    if existing(model, case.shape).sum() > _most_sites(model):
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
    tree = csgraph.minimum_spanning_tree(distances.toarray()).toarray()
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
    return model.replace(terms=terms)


def _draws(engine: Sampler, case: ModelCase) -> None:
    patch = Patch.of(case)
    patch = patch._replace(draws=patch.draws[:_N_CHAINS])
    # All chains start from one field, so the engine must reach the law by itself.
    start = np.repeat(patch.draws[:1], len(patch.draws), 0)
    sweeps = _N_SWEEPS if engine.guarantee is Guarantee.CONSISTENT else 1
    patch.require_kept_by(engine, sweeps, start)


def _converged_draws(engine: Sampler, case: ModelCase) -> None:
    case, truth = _solvable(case, engine.guarantee)
    model = case.model
    key = jax.random.key(case.seed)
    fields: AnyArray
    if engine is _DEFAULT_SAMPLER:
        # `sample` would draw so few sites exactly.
        seed = key_words(key)
        rule = inference.BurnIn()
        settled = equilibrate(seed, model, case.shape, _N_CONVERGED, None, rule)
        fields = settled.draw(fold(seed, _N_CONVERGED))
    else:
        fields = inference.sample(
            key, model, case.shape, chains=_N_CONVERGED, engine=engine
        )
    by_site = np.stack(model.site_statistics(np.asarray(fields, float)), axis=-1)
    statistics = by_site[:, existing(model, case.shape)]
    what = f"The mean over (site, statistic of {model.family.names})"
    sizes = sizes_off_atoms(model.family, truth.means)
    require_mean(what, statistics, truth.means, sizes)


def _require_claim(
    result: inference.Estimate | inference.Marginals, lenient: bool
) -> None:
    """Leave out a result that does not claim to be right, where that is allowed."""
    if lenient and result.status != inference.Status.CONVERGED:
        raise NotApplicable


def _marginals(engine: Marginaliser, case: ModelCase, lenient: bool = False) -> None:
    case, truth = _solvable(case, engine.guarantee)
    key = jax.random.key(case.seed)
    result = inference.marginals(case.model, case.shape, engine=engine, key=key)
    exists = existing(case.model, case.shape)
    found = np.asarray(result.probabilities)[exists]
    require_close("The sum of a site's probabilities", found.sum(-1), 1.0, _ROUNDING)

    if engine.guarantee is Guarantee.BOUND:
        _require_lower_bound(_bound(result), truth)
        _require_tight_without_couplings(engine, case)
        return
    _require_claim(result, lenient and engine.guarantee is Guarantee.CONSISTENT)
    if result.stderr is not None:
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
    independent = law._replace(pairs=law.pairs[:0], beta={}, tables=None)
    found = _bound(inference.marginals(independent.model(), engine=engine))
    expected = solved(case, independent).log_partition
    require_close("With no couplings, the bound", found, expected, _ROUNDING)


def _log_partition(engine: Normaliser, case: ModelCase, lenient: bool = False) -> None:
    case, truth = _solvable(case, engine.guarantee)
    key = jax.random.key(case.seed)
    found = inference.log_partition(case.model, case.shape, engine=engine, key=key)
    if engine.guarantee is Guarantee.BOUND:
        _require_lower_bound(float(found.value), truth)
    else:
        _require_claim(found, lenient and engine.guarantee is Guarantee.CONSISTENT)
        # About five standard errors are allowed, so this adds about `_ROUNDING`.
        stderr = np.nan_to_num(found.stderr) + _ROUNDING / 5
        require_within("log Z", found.value, truth.log_partition, stderr)


def _mean_statistics(engine: Any, case: ModelCase) -> None:
    case, _ = _solvable(case, engine.guarantee)
    truth = inference.Exact().moments(case.model, case.shape)
    found = engine.mean_statistics(case.model, case.shape, jax.random.key(case.seed))
    for name, replicates in found.items():
        stderr = standard_error(replicates) + _ROUNDING
        what = f"The mean statistic of {name!r}"
        require_within(what, replicates.mean(0), truth[name], stderr)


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

    require(
        result.lower_bound <= energy(best) + _ROUNDING,
        f"The lower bound is {result.lower_bound:.6g}, "
        f"yet a labelling has the energy {energy(best):.6g}.",
    )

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
    """The start of a law's name, and its checks, which take an engine of that verb."""

    subject: str
    check: Callable[[Any, ModelCase], None]
    check_strong: Callable[[Any, ModelCase], None] | None


_LAWS = {
    "start": _Law("its draws are", _draws, _converged_draws),
    "marginals": _Law(
        "its marginals are", _marginals, functools.partial(_marginals, lenient=True)
    ),
    "log_partition": _Law(
        "its log Z is", _log_partition, functools.partial(_log_partition, lenient=True)
    ),
    "mean_statistics": _Law(
        "its mean statistics are", _mean_statistics, _mean_statistics
    ),
    "mode": _Law("its labelling is", _mode, _mode),
    "fit": _Law("its estimates are", _fit, None),
}
