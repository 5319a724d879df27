"""The partition function, and its derivative."""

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
from mixedstate.inference.divergences import Averager
from mixedstate.inference.guarantee import Engine
from mixedstate.inference.results import Estimate
from mixedstate.inference.thermodynamic import ThermodynamicIntegration
from mixedstate.inference.tracing import split_traced
from mixedstate.model import AutoModel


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


@runtime_checkable
class _HostNormaliser(Normaliser, Averager, Protocol):
    """An engine that gives both log Z and the mean statistics, its gradient."""


def log_partition(
    model: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    engine: Normaliser | None = None,
    key: PRNGKeyArray | None = None,
) -> Estimate:
    """log Z of the whole field, with its standard error.

    The gradient of its `value` in the parameters φ is E[T], the mean of each term's
    statistic, and covariates have a gradient too. `Exact` computes it exactly, and the
    Monte Carlo engines simulate it. `BeliefPropagation` and `MeanField` give the
    gradient of their own approximation, once it has converged, and they alone run under
    `jit` and `vmap`. The standard error counts as a constant. A second derivative
    raises a `ModelError`, except through the fixed sweeps of
    `BeliefPropagation(tolerance=0)`.

    Args:
        model: A model with all its values set.
        shape: The shape of the sites, unless the model fixes it.
        engine: By default `ClampedSite()` where it applies, and otherwise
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
        ...     return inference.log_partition(model, (6,), engine=inference.Exact())
        >>> float(jax.grad(lambda a: log_z(a).value)(0.0))  # the mean number of ones
        3.0
    """
    sites = model.resolve_shape(shape)
    model.require_integrable(sites)
    if engine is None:
        engine = ClampedSite()
        if not ClampedSite.suits(model, sites):
            engine = ThermodynamicIntegration()
    if is_traced(model) and isinstance(engine, _HostNormaliser):
        return _with_mean_statistics_as_gradient(engine, model, sites, key)
    return engine.log_partition(model, sites, key)


def _with_mean_statistics_as_gradient(
    engine: _HostNormaliser, model: AutoModel, shape: Shape, key: PRNGKeyArray | None
) -> Estimate:
    """log Z from an engine on the host, with the rule d log Z = Σ E[T]·dφ.

    Under `grad` or `jvp` alone, JAX hands the rule concrete values, which the engine
    can read. Under `jit`, `vmap` or a second derivative they are still traced.
    """
    traced, constants = split_traced(model)

    def concrete_model(values: AutoModel) -> AutoModel:
        if is_traced((values, key)):
            raise ModelError(
                f"{type(engine).__name__} runs on the host, so its log_partition "
                "has one derivative, and runs under neither jit nor vmap; "
                "BeliefPropagation and MeanField do"
            )
        concrete: AutoModel = eqx.combine(jax.device_get(values), constants)
        # The verb could not check values that were traced.
        concrete = concrete.with_params(concrete.params)
        concrete.require_integrable(shape)
        return concrete

    def estimate_at(concrete: AutoModel) -> Estimate:
        result = engine.log_partition(concrete, shape, key)
        return Estimate(_as_jax(result.value), _as_jax(result.stderr))

    @jax.custom_jvp
    def estimate(values: AutoModel) -> Estimate:
        return estimate_at(concrete_model(values))

    @estimate.defjvp
    def estimate_and_tangent(
        primals: tuple[AutoModel], tangents: tuple[AutoModel]
    ) -> tuple[Estimate, Estimate]:
        concrete = concrete_model(*primals)
        if is_traced(model.family):
            raise ModelError(
                "log_partition has a derivative in the values and covariates of terms, "
                "but not in the arrays of a family"
            )
        result = estimate_at(concrete)
        slope = _directional_derivative(engine, concrete, *tangents, shape, key)
        return result, Estimate(slope, jnp.zeros_like(result.stderr))

    return estimate(traced)


def _directional_derivative(
    averager: Averager,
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
        replicates = averager.mean_statistics(local_model, shape, default_key(key))
    slope = jnp.zeros(())
    for name, difference in changes.items():
        mean = _as_jax(replicates[name].mean(0))
        slope += jnp.sum(mean * difference)
    return slope


def _as_jax(value: object) -> Array:
    """An array in JAX's default precision, in which log Z is differentiated."""
    return jnp.asarray(value, float)
