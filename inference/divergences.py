"""How far apart models are."""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar, Protocol, runtime_checkable

import equinox as eqx
import jax
import numpy as np
from jax import Array

from mixedstate.arrays import Components, Host, Shape
from mixedstate.errors import ModelError
from mixedstate.families.base import AbstractFamily
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.restriction import existing
from mixedstate.inference.results import Estimate
from mixedstate.inference.sampling.chains import Sampler
from mixedstate.inference.sampling.sample import trace
from mixedstate.model import AutoModel
from mixedstate.terms import Term

_DEFAULT_SITES = 128**2


@runtime_checkable
class Averager(Protocol):
    """An engine for `divergence`."""

    def mean_statistics(
        self, model: AutoModel, shape: Shape, key: Array
    ) -> dict[str, Host]:
        """Independent estimates of each term's expected statistic, along the first axis."""


@dataclasses.dataclass(frozen=True)
class Simulation:
    """Expected statistics as averages over independent chains.

    Args:
        chains: By default 8, and more on a small field.
        draws: How many fields of each are averaged, two sweeps apart.
        sweeps: The burn-in; by default, until converged.
        sampler: `Gibbs()` by default.
    """

    chains: int | None = None
    draws: int = 100
    sweeps: int | None = None
    sampler: Sampler | None = None
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def mean_statistics(
        self, model: AutoModel, shape: Shape, key: Array
    ) -> dict[str, Host]:
        """The average of each chain."""
        chains = self.chains or int(np.clip(2**16 // math.prod(shape), 8, 1024))
        seen = trace(
            key,
            model,
            shape,
            draws=self.draws,
            thin=2,
            average=True,
            sweeps=self.sweeps,
            chains=chains,
            engine=self.sampler,
        )
        return {name: np.asarray(value, float) for name, value in seen.values.items()}


def divergence(
    key: Array,
    first: AutoModel,
    second: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    engine: Averager | None = None,
) -> Estimate:
    """The symmetrised Kullback–Leibler divergence per site, ½ (φ₁ − φ₂)·(E₁T − E₂T) / sites.

    It needs no partition function. A model with two phases is taken in its stable one.

    Args:
        key: A JAX random key.
        first: A model.
        second: Another of the same family on the same graph. Their terms may differ.
        shape: The shape of the sites; by default the model's own, or about 128².
        engine: `Simulation()` by default, or `Exact()`.
    """
    matrix = divergence_matrix(key, [first, second], shape, engine=engine)
    return Estimate(float(matrix.value[0, 1]), float(matrix.stderr[0, 1]))


def divergence_matrix(
    key: Array,
    models: Sequence[AutoModel],
    shape: Sequence[int] | None = None,
    *,
    engine: Averager | None = None,
) -> Estimate:
    """The `divergence` between every two of n models, from n simulations."""
    models = _with_common_terms(models)
    if shape is None and models[0].shape is None:
        shape = (round(_DEFAULT_SITES ** (1 / models[0].graph.ndim)),) * models[
            0
        ].graph.ndim
    sites, engine = models[0].resolve_shape(shape), engine or Simulation()
    values = np.array(
        [
            np.concatenate(
                [
                    np.broadcast_to(
                        t.value, () if t.shared else m.term_shape(t, sites)
                    ).ravel()
                    for t in m.terms
                ]
            )
            for m in models
        ]
    )
    if not np.isfinite(values).all():
        raise ModelError("the divergence of models that forbid labels is not computed")
    gaps, variances = np.zeros((2, len(models), len(models)))
    for i, model in enumerate(models):
        means = engine.mean_statistics(model, sites, jax.random.fold_in(key, i))
        flat = np.concatenate(
            [means[t.name].reshape(len(means[t.name]), -1) for t in model.terms], axis=1
        )
        ratios = flat @ (values[i] - values).T / (2 * existing(model, sites).sum())
        gaps[i], variances[i] = ratios.mean(0), ratios.var(0) / max(len(ratios) - 1, 1)
    return Estimate(np.maximum(gaps + gaps.T, 0), np.sqrt(variances + variances.T))


def site_divergence(
    family: AbstractFamily, first: Components, second: Components
) -> Array:
    """The symmetrised divergence between two laws of one site, in closed form."""
    parts = zip(first, second, family.mean(first), family.mean(second))
    return jax.numpy.asarray(
        sum((a - b) * (mean_a - mean_b) for a, b, mean_a, mean_b in parts) / 2
    )


def _with_common_terms(models: Sequence[AutoModel]) -> list[AutoModel]:
    """The same models, each over the union of their terms."""
    if not models:
        raise ModelError("there are no models to compare")
    first, common, values = models[0], dict[object, Term](), list[dict[object, Host]]()
    for model in models:
        model.require_values()
        if not eqx.tree_equal((model.family, model.graph), (first.family, first.graph)):
            raise ModelError(
                f"models must share a family and a graph, unlike {first.name} and {model.name}"
            )
        values.append({})
        for term in model.terms:
            weight = None if term.weight is None else np.asarray(term.weight).tobytes()
            offsets = (
                getattr(term, "offsets", None)
                if isinstance(model.graph, Lattice)
                else None
            )
            kind = (term.statistics, offsets, term.shared, term.bounds, weight)
            common.setdefault(kind, term.replace(name=f"term {len(common)}"))
            values[-1][kind] = values[-1].get(kind, 0.0) + term.value
    template = AutoModel(first.family, first.graph, common.values())
    return [
        template.with_unchecked(
            {t.name: np.asarray(own.get(kind, 0.0)) for kind, t in common.items()}
        )
        for own in values
    ]
