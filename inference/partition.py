"""The partition function, and its derivative."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mixedstate.arrays import Shape, default_key, is_traced
from mixedstate.errors import ModelError
from mixedstate.inference.clamped_site import ClampedSite
from mixedstate.inference.divergences import Averager, default_averager
from mixedstate.inference.exact.engine import Exact
from mixedstate.inference.guarantee import Engine
from mixedstate.inference.phases.thermodynamic import ThermodynamicIntegration
from mixedstate.inference.results import Estimate
from mixedstate.inference.runaway import require_no_runaway
from mixedstate.inference.structure import require_one_field
from mixedstate.inference.tracing import split_traced
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm


@runtime_checkable
class Normaliser(Engine, Protocol):
    """An engine for `log_partition`.

    One that runs on the host becomes differentiable by also being an `Averager`. Any
    other is handed the traced model itself.
    """

    def log_partition(
        self, model: AutoModel, shape: Shape, key: PRNGKeyArray | None
    ) -> Estimate:
        """log Z of a checked model."""


def log_partition(
    model: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    engine: Normaliser | None = None,
    key: PRNGKeyArray | None = None,
) -> Estimate:
    """log Z of the whole field, with its standard error.

    The gradient of its `value` in the parameters φ is E[T], the mean of each term's
    statistic, and covariates have a gradient too. It is exact where that is cheap, and
    otherwise simulated. `BeliefPropagation` and `MeanField` give the
    gradient of their own approximation, once it has converged, and they alone run under
    `jit` and `vmap`. The standard error counts as a constant. A second derivative
    raises a `ModelError`, except through the fixed sweeps of
    `BeliefPropagation(tolerance=0)`.

    Args:
        model: A model with all its values set.
        shape: The shape of the sites, unless the model fixes it.
        engine: By default `Exact()` where that is cheap, and otherwise
            `ThermodynamicIntegration()`.
        key: A random key, for engines that draw.

    Example:
        >>> import jax
        >>> import mixedstate as ms
        >>> from mixedstate import inference
        >>> terms = [ms.SiteTerm("a", "x")]
        >>> coins = ms.AutoModel(ms.Bernoulli(), ms.Lattice([1]), terms)
        >>> def log_z(a):
        ...     model = coins.with_params(a=a)
        ...     return inference.log_partition(model, (6,))
        >>> float(jax.grad(lambda a: log_z(a).value)(0.0))  # the mean number of ones
        3.0
    """
    require_one_field(model, "log_partition")
    sites = model.resolve_shape(shape)
    model.require_integrable(sites)
    model = model.explicit(sites)
    runs_on_host = isinstance(engine, Averager | ClampedSite | ThermodynamicIntegration)
    if engine is not None and not runs_on_host:
        return engine.log_partition(model, sites, key)
    if is_traced(model):
        return _with_mean_statistics_as_gradient(engine, model, sites, key)
    return _on_host(engine, model, sites, key)


def _on_host(
    engine: Normaliser | None, model: AutoModel, shape: Shape, key: PRNGKeyArray | None
) -> Estimate:
    """log Z of a concrete model, once it has shown no sign of being infinite."""
    with jax.core.eval_context():
        require_no_runaway(model, shape)
    if engine is None:
        engine = Exact() if Exact.is_cheap(model, shape) else ThermodynamicIntegration()
    return engine.log_partition(model, shape, key)


def _with_mean_statistics_as_gradient(
    engine: Normaliser | None, model: AutoModel, shape: Shape, key: PRNGKeyArray | None
) -> Estimate:
    """log Z from an engine on the host, with the rule d log Z = Σ E[T]·dφ.

    Under `grad` or `jvp` alone, JAX hands the rule concrete values, which the engine
    can read. Under `jit`, `vmap` or a second derivative they are still traced.
    """
    traced, constants = split_traced(model)
    name = "the default engine" if engine is None else type(engine).__name__

    def concrete_model(values: AutoModel) -> AutoModel:
        if is_traced((values, key)):
            raise ModelError(
                f"{name} runs on the host, so its log_partition "
                "has one derivative, and runs under neither jit nor vmap; "
                "BeliefPropagation and MeanField do"
            )
        concrete: AutoModel = eqx.combine(jax.device_get(values), constants)
        # The verb could not check values that were traced.
        concrete = concrete.with_params(concrete.params)
        concrete.require_integrable(shape)
        return concrete

    def estimate_at(concrete: AutoModel) -> Estimate:
        result: Estimate = jax.tree.map(_as_jax, _on_host(engine, concrete, shape, key))
        return result

    @jax.custom_jvp
    def estimate(values: AutoModel) -> Estimate:
        return estimate_at(concrete_model(values))

    @estimate.defjvp
    def estimate_and_tangent(
        primals: tuple[AutoModel], tangents: tuple[AutoModel]
    ) -> tuple[Estimate, Estimate]:
        concrete = concrete_model(*primals)
        tables = [term.table for term in model.terms if isinstance(term, EdgeTerm)]
        if is_traced((model.family, tables)):
            raise ModelError(
                f"the log_partition of {name} has a derivative in the values and "
                "covariates of terms, but not in a table or the arrays of a family"
            )
        result = estimate_at(concrete)
        averager = engine if isinstance(engine, Averager) else None
        slope = _directional_derivative(averager, concrete, *tangents, shape, key)
        constant = jax.tree.map(jnp.zeros_like, result)
        return result, dataclasses.replace(constant, value=slope)

    return estimate(traced)


def _directional_derivative(
    averager: Averager | None,
    model: AutoModel,
    direction: AutoModel,
    shape: Shape,
    key: PRNGKeyArray | None,
) -> Float[Array, ""]:
    """The change in log Z along `direction`, whose constant leaves are None.

    A term adds value · weight · T to the log density at each site or edge. If only its
    value varies, the mean of the term's own statistic is the slope. If its weight
    varies, the slope needs the unweighted mean of T at each site or edge.
    """
    terms = []
    changes = {}
    for term, change in zip(model.terms, direction.terms):
        if change.weight is not None:
            # The product rule: d(value · weight) = dvalue · weight + value · dweight.
            changes[term.name] = _as_jax(term.value) * _as_jax(change.weight)
            if change.value is not None:
                changes[term.name] += _as_jax(change.value) * _as_jax(term.weight)
            term = term.replace(
                value=term.strength, weight=None, shared=False, bounds=(-np.inf, np.inf)
            )
        elif change.value is not None:
            changes[term.name] = _as_jax(change.value)
        terms.append(term)

    local_model = AutoModel(model.family, model.graph, terms)
    with jax.core.eval_context():
        averager = averager or default_averager(local_model, shape)
        replicates = averager.mean_statistics(local_model, shape, default_key(key))
    slope = jnp.zeros(())
    for name, difference in changes.items():
        mean = _as_jax(replicates[name].mean(0))
        slope += jnp.sum(mean * difference)
    return slope


def _as_jax(value: object) -> Array:
    """An array in JAX's default precision, in which log Z is differentiated."""
    return jnp.asarray(value, float)
