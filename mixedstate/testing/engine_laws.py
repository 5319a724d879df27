"""Holding an engine to the guarantee that it declares."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from scipy.sparse import coo_array, csgraph

from mixedstate import inference
from mixedstate.arrays import Host
from mixedstate.errors import ModelError
from mixedstate.families.categorical import AbstractFinite
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.exact.solution import Solved
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.restriction import Restriction, existing
from mixedstate.model import AutoModel
from mixedstate.table import Table
from mixedstate.terms import EdgeTerm
from mixedstate.testing.cases import ModelCase, Patch, cases, solved
from mixedstate.testing.laws import (
    NotApplicable,
    require,
    require_close,
    require_within,
    verify,
)

_ROUNDING = 1e-3  # engines may work in float32, and stop at a tolerance


def check_engine(
    engine: Any,
    model: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    examples: int = 5,
    seed: int = 0,
) -> Table:
    """Test every verb that an engine offers against the exact oracle, as far as its `guarantee` promises.

    Args:
        engine: Any object with a `guarantee` and one or more of `start`, `marginals`, `log_partition`,
            `mode` and `fit`.
        model: The model to test on. Valid values are drawn for its unset terms. If it is too large for
            the oracle, a few of its sites are used, given the rest.
        shape: The shape of the sites; by default the model's own, or a small one.
        examples: How many examples each law is tried on.
        seed: Chooses them.

    Raises:
        LawViolation: With the law in words and a shrunk counterexample.
    """
    guarantee = getattr(engine, "guarantee", None)
    if not isinstance(guarantee, Guarantee):
        raise ModelError(
            f"{type(engine).__name__} must declare a `guarantee` from inference.Guarantee"
        )
    verbs = [verb for verb in _LAWS if hasattr(engine, verb)]
    if "mode" in verbs and not isinstance(model.family, AbstractFinite):
        verbs.remove("mode")
    if not verbs:
        raise ModelError(
            f"{type(engine).__name__} offers no verb that suits this model"
        )
    laws: dict[str, Callable[[ModelCase], None]] = {
        f"{_LAWS[verb][0]} what the guarantee ({guarantee.value}) promises": functools.partial(
            _LAWS[verb][1], engine
        )
        for verb in verbs
    }
    return verify(
        laws,
        cases(model, shape, 0.8),
        f"{type(engine).__name__} keeps its guarantee",
        examples,
        seed,
    )


def _small(engine: Any, case: ModelCase) -> tuple[ModelCase, Solved]:
    """An instance that the oracle can solve whole, and a tree if the engine is only exact on those."""
    model, shape = case.model, case.shape
    room = min(
        inference.Exact.site_limit(model.family),
        12,
        int(18 / math.log2(getattr(model.family, "n_labels", 2) + 0.01)),
    )
    if existing(model, shape).sum() > room:
        if isinstance(model.graph, Lattice):
            mask = np.isin(np.arange(math.prod(shape)), case.sites(room)).reshape(shape)
            model = model.on(
                Lattice(model.graph.offsets, periodic=model.graph.periodic, mask=mask)
            )
        else:
            model = Patch.of(case).law.model()
    case = case._replace(model=model, shape=model.shape or shape)
    if engine.guarantee is Guarantee.EXACT_ON_TREES:
        case = case._replace(model=_on_a_tree(case))
    return case, solved(case, Restriction.whole(case.model, case.shape))


def _on_a_tree(case: ModelCase) -> AutoModel:
    """The model with the couplings outside a random spanning tree set to zero."""
    model, graph, rng = case.model, case.model.graph, np.random.default_rng(case.seed)
    edges = [graph.edges(k, case.shape) for k in range(len(graph.classes))]
    ends = tuple(np.concatenate([e[end] for e in edges]) for end in (0, 1))
    lengths = coo_array(
        (rng.uniform(1, 2, len(ends[0])), ends), shape=(math.prod(case.shape),) * 2
    )
    tree = csgraph.minimum_spanning_tree(lengths).toarray()
    terms = list(model.terms)
    for n, term in enumerate(terms):
        if isinstance(term, EdgeTerm):
            classes, kept = (
                graph.select(term.offsets),
                np.zeros(model.term_shape(term, case.shape)),
            )
            for row, k in zip(kept.reshape(len(classes), -1), classes):
                row[edges[k].slots] = (tree + tree.T)[
                    edges[k].heads, edges[k].tails
                ] > 0
            terms[n] = term.replace(
                weight=kept if term.weight is None else kept * term.weight
            )
    return AutoModel(model.family, graph, terms, name=model.name)


def _draws(engine: Any, case: ModelCase) -> None:
    patch = Patch.of(case)
    patch = patch._replace(draws=patch.draws[:4096])
    patch.require_kept_by(
        engine,
        300 if engine.guarantee is Guarantee.CONSISTENT else 1,
        np.repeat(patch.draws[:1], len(patch.draws), 0),
    )


def _marginals(engine: Any, case: ModelCase) -> None:
    case, truth = _small(engine, case)
    result = inference.marginals(
        case.model, case.shape, engine=engine, key=jax.random.key(case.seed)
    )
    exists = existing(case.model, case.shape)
    found = np.asarray(result.probabilities)[exists]
    require_close("The sum of a site's probabilities", found.sum(-1), 1.0, _ROUNDING)
    if engine.guarantee is Guarantee.BOUND:
        _below(float(result.log_partition), truth)
        law = Restriction.whole(case.model, case.shape)
        alone = law._replace(
            pairs=law.pairs[:0], beta={}
        )  # without couplings the bound is tight
        free = inference.marginals(alone.model(), engine=engine)
        require_close(
            "With no couplings, the bound",
            free.log_partition,
            solved(case, alone).log_partition,
            _ROUNDING,
        )
    elif result.stderr is not None:
        require_within(
            "A marginal probability",
            found,
            truth.probabilities,
            np.asarray(result.stderr)[exists] + 1e-4,
        )
    else:
        require_close("A marginal probability", found, truth.probabilities, _ROUNDING)


def _below(bound: float, truth: Solved) -> None:
    require(
        bound <= truth.log_partition + _ROUNDING,
        f"The bound is {bound:.6g}, above log Z = {truth.log_partition:.6g}.",
    )


def _log_partition(engine: Any, case: ModelCase) -> None:
    case, truth = _small(engine, case)
    found = inference.log_partition(
        case.model, case.shape, engine=engine, key=jax.random.key(case.seed)
    )
    if engine.guarantee is Guarantee.BOUND:
        _below(found.value, truth)
    else:
        require_within(
            "log Z", found.value, truth.log_partition, found.stderr + _ROUNDING / 5
        )


def _mode(engine: Any, case: ModelCase) -> None:
    case, truth = _small(engine, case)
    exists, start = existing(case.model, case.shape), case.shaped(case.fields(1))[0]

    def energy(labels: Host) -> float:
        return float(_energy(case.model, np.asarray(labels, float)))

    result = inference.mode(
        case.model, case.shape, engine=engine, init=start, key=jax.random.key(case.seed)
    )
    best = start.copy()
    best[exists] = truth.best
    require_close("The reported energy", result.energy, energy(result.state), _ROUNDING)
    if engine.guarantee is Guarantee.MONOTONE:
        require(
            energy(result.state) <= energy(start) + _ROUNDING,
            f"The energy rose from {energy(start):.6g} to {energy(result.state):.6g}.",
        )
        again = inference.mode(case.model, case.shape, engine=engine, init=best)
        require_close(
            "The energy after starting from the optimum",
            energy(again.state),
            energy(best),
            _ROUNDING,
        )
    else:
        require_close("The energy", energy(result.state), energy(best), _ROUNDING)


_energy = jax.jit(AutoModel.energy)


def _fit(engine: Any, case: ModelCase) -> None:
    case, truth = _small(engine, case)
    model = case.model
    data = np.repeat(case.shaped(case.fields(1)), 2000, axis=0)
    data[:, existing(model, case.shape)] = truth.draw(
        np.random.default_rng(case.seed), len(data)
    )
    unset = model.with_unchecked(
        {term.name: None for term in model.terms if not term.fixed}
    )
    result = inference.fit(unset, data, engine=engine, key=jax.random.key(case.seed))
    determined = [name for name in result.stderr if name not in result.undetermined]
    if not determined:
        raise NotApplicable
    for name in determined:
        require_within(
            f"The estimate of {name!r}",
            result.params[name],
            model.params[name],
            result.stderr[name],
        )


_LAWS: dict[str, tuple[str, Callable[[Any, ModelCase], None]]] = {
    "start": ("its draws are", _draws),
    "marginals": ("its marginals are", _marginals),
    "log_partition": ("its log Z is", _log_partition),
    "mode": ("its labelling is", _mode),
    "fit": ("its estimates are", _fit),
}
