"""How far apart models are."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import ClassVar, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mixedstate.arrays import Components, Host, Numeric, Shape
from mixedstate.errors import ModelError
from mixedstate.families.base import AbstractFamily
from mixedstate.inference.budget import Budget
from mixedstate.inference.exact.engine import Exact
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.replicates import standard_error
from mixedstate.inference.restriction import existing
from mixedstate.inference.results import Estimate
from mixedstate.inference.sampling.averages import averages
from mixedstate.inference.sampling.burn_in import BurnIn
from mixedstate.inference.sampling.chains import Sampler, sufficient_statistics
from mixedstate.inference.structure import forbids_pairs, require_one_field
from mixedstate.inference.tracing import on_host
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm, Term

# The size at which models that fit any lattice are compared. The boundary is then a
# small part of a two-dimensional field.
_DEFAULT_SITES = 128**2

_CHAINS = Budget(sites=2**16, least=8, most=1024)


@runtime_checkable
class Averager(Protocol):
    """An engine for `divergence`."""

    def mean_statistics(
        self, model: AutoModel, shape: Shape, key: PRNGKeyArray
    ) -> dict[str, Float[Host, "replicates ..."]]:
        """Independent estimates of each term's expected statistic."""


@dataclasses.dataclass(frozen=True)
class Simulation:
    """Expected statistics as averages over independent chains.

    Args:
        chains: How many. By default `default_chains` decides.
        draws: How many fields of each chain are averaged.
        sweeps: The length of the burn-in. By default, run until converged.
        sampler: By default it is that of `sample`.
        thin: The number of sweeps between draws.
        default_chains: It gives 8 chains, and more on a small field.
        burn_in: The test of convergence when there is no `sweeps`.
    """

    chains: int | None = None
    draws: int = 100
    sweeps: int | None = None
    sampler: Sampler | None = None
    thin: int = 2
    default_chains: Budget = _CHAINS
    burn_in: BurnIn = dataclasses.field(default_factory=BurnIn)
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def mean_statistics(
        self, model: AutoModel, shape: Shape, key: PRNGKeyArray
    ) -> dict[str, Float[Host, "chains ..."]]:
        """The average of each chain."""
        with on_host(self, (model, key)):
            recorded = averages(
                key,
                model,
                shape,
                sufficient_statistics,
                chains=self.chains or self.default_chains.count(shape),
                draws=self.draws,
                thin=self.thin,
                sweeps=self.sweeps,
                engine=self.sampler,
                burn_in=self.burn_in,
            )
        return dict(recorded.values)


def default_averager(model: AutoModel, shape: Shape) -> Averager:
    """`Exact()` where that is cheap, and otherwise `Simulation()`."""
    return Exact() if Exact.is_cheap(model, shape) else Simulation()


def divergence(
    key: PRNGKeyArray,
    first: AutoModel,
    second: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    engine: Averager | None = None,
) -> Estimate:
    """The symmetrised Kullback–Leibler divergence per site.

    It is ½ (φ₁ − φ₂)·(E₁T − E₂T) / sites, for parameters φ with statistics T, so it
    needs no partition function. A model with several phases is taken over them all.
    For fits to real data, see `conditional_divergences`.

    Args:
        key: A JAX random key.
        first: A model.
        second: Another of the same family on the same graph. Their terms may differ.
        shape: The shape of the sites. By default it is the model's own, or about 128².
        engine: By default `Exact()` where that is cheap, and otherwise `Simulation()`.
    """
    matrix = divergence_matrix(key, [first, second], shape, engine=engine)
    value = np.asarray(matrix.value)[0, 1]
    stderr = np.asarray(matrix.stderr)[0, 1]
    return Estimate(float(value), float(stderr))


def divergence_matrix(
    key: PRNGKeyArray,
    models: Sequence[AutoModel],
    shape: Sequence[int] | None = None,
    *,
    engine: Averager | None = None,
) -> Estimate:
    """The `divergence` between every two of n models, from n simulations."""
    with on_host(engine or Simulation(), (key, list(models))):
        _require_comparable(models)
        sites = _shape_to_compare(models, shape)
        models = _with_common_terms([model.explicit(sites) for model in models])
        parameters = np.array([_flat_parameters(model, sites) for model in models])
        if not np.isfinite(parameters).all() or any(map(forbids_pairs, models)):
            raise ModelError(
                "the divergence of models that forbid labels or pairs is not computed"
            )
        n_sites = existing(models[0], sites).sum()

        # Entry (i, j) is model i's part of the divergence, ½ (φᵢ − φⱼ)·EᵢT / sites.
        parts = np.zeros((len(models), len(models)))
        variances = np.zeros_like(parts)
        for i, model in enumerate(models):
            averager = engine or default_averager(model, sites)
            means = averager.mean_statistics(model, sites, jax.random.fold_in(key, i))
            differences = parameters[i] - parameters
            replicates = _flat_statistics(model, means) @ differences.T / (2 * n_sites)
            parts[i] = replicates.mean(0)
            variances[i] = standard_error(replicates) ** 2
    return Estimate(np.maximum(parts + parts.T, 0), np.sqrt(variances + variances.T))


def site_divergence(
    family: AbstractFamily, first: Components, second: Components
) -> Float[Array, "..."]:
    """The symmetrised divergence of two laws of one site: ½ (θ₁ − θ₂)·(E₁S − E₂S)."""
    theta_gaps = map(jnp.subtract, first, second)
    mean_gaps = map(jnp.subtract, family.mean(first), family.mean(second))
    return jnp.asarray(sum(map(jnp.multiply, theta_gaps, mean_gaps)) / 2)


def _shape_to_compare(
    models: Sequence[AutoModel], shape: Sequence[int] | None
) -> Shape:
    model = next((m for m in models if m.shape is not None), models[0])
    if shape is None and model.shape is None:
        ndim = model.graph.ndim
        shape = (round(_DEFAULT_SITES ** (1 / ndim)),) * ndim
    sites = model.resolve_shape(shape)
    for other in models:
        other.resolve_shape(sites)
    return sites


def _flat_parameters(model: AutoModel, sites: Shape) -> Float[Host, " parameters"]:
    """All the terms' values in one vector."""
    parts = []
    for term in model.terms:
        value = np.asarray(term.value)
        if not term.shared:
            value = np.broadcast_to(value, model.term_shape(term, sites))
        parts.append(value.ravel())
    return np.concatenate(parts)


def _flat_statistics(
    model: AutoModel, statistics: dict[str, Host]
) -> Float[Host, "replicates parameters"]:
    """The terms' statistics in the order of `_flat_parameters`."""
    by_term = [statistics[term.name] for term in model.terms]
    return np.concatenate([part.reshape(len(part), -1) for part in by_term], axis=1)


def _require_comparable(models: Sequence[AutoModel]) -> None:
    if not models:
        raise ModelError("there are no models to compare")
    first = models[0]
    for model in models:
        require_one_field(model, "divergence")
        model.require_values()
        if not eqx.tree_equal((model.family, model.graph), (first.family, first.graph)):
            raise ModelError(
                "models must share a family and a graph, "
                f"unlike {first.name} and {model.name}"
            )


def _with_common_terms(models: Sequence[AutoModel]) -> list[AutoModel]:
    """The same models over the union of their terms, with zero for those they lack."""
    first = models[0]
    common: dict[Hashable, Term] = {}
    values_by_model = []
    for model in models:
        values: dict[str, Numeric] = collections.defaultdict(float)
        for term in model.terms:
            renamed = term.replace(name=f"term {len(common)}")
            name = common.setdefault(_signature(term), renamed).name
            values[name] = values[name] + np.asarray(term.value)
        values_by_model.append(values)

    template = AutoModel(first.family, first.graph, common.values())
    aligned = []
    for values in values_by_model:
        params = {term.name: np.asarray(values[term.name]) for term in template.terms}
        aligned.append(template.holding(params))
    return aligned


def _signature(term: Term) -> Hashable:
    """What two terms must share for their values to be comparable."""
    arrays = [term.weight]
    offsets = None
    if isinstance(term, EdgeTerm):
        arrays.append(term.table)
        offsets = term.offsets
    contents = tuple(None if a is None else np.asarray(a).tobytes() for a in arrays)
    return term.statistics, offsets, term.shared, term.bounds, contents
