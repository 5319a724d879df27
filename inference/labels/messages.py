"""The arithmetic of messages. Each kind turns a site's cavity into what it tells a neighbour."""

import dataclasses
import functools
from typing import Any, Protocol, runtime_checkable

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import logsumexp

from mixedstate.inference.labels.field import Coupling


@runtime_checkable
class Algebra(Protocol):
    """How beliefs are represented and combined. Arrays have the labels along their first axis."""

    @property
    def neutral(self) -> float:
        """The message that says nothing."""

    def from_log(self, log_values: Array) -> Array:
        """A message or a unary from its logarithm."""

    def to_log(self, values: Array) -> Array:
        """The inverse."""

    def prepare(self, coupling: Coupling) -> Coupling:
        """A coupling in the form that `send` takes."""

    def combine(self, first: Array, second: Array) -> Array:
        """The product of two beliefs."""

    def send(self, cavity: Array, coupling: Coupling) -> Array:
        """The normalised message from an edge's head to its tail."""


@dataclasses.dataclass(frozen=True)
class Probabilities:
    """Sum-product with no logarithms: the fast kind, for couplings too weak to underflow."""

    neutral = 1.0

    def from_log(self, log_values: Array) -> Array:
        return jnp.exp(log_values - lax.stop_gradient(log_values.max(0)))

    def to_log(self, values: Array) -> Array:
        return jnp.log(values)

    def prepare(self, coupling: Coupling) -> Coupling:
        if coupling.agree is not None:
            return Coupling(agree=jnp.expm1(coupling.agree))
        assert coupling.table is not None
        return Coupling(table=jnp.exp(coupling.table))

    def combine(self, first: Array, second: Array) -> Array:
        return first * second

    def send(self, cavity: Array, coupling: Coupling) -> Array:
        share = cavity * (1 / _over_labels(jnp.add, cavity))
        if coupling.agree is not None:
            return 1 + coupling.agree * share
        assert coupling.table is not None
        return _over_labels(jnp.add, share[:, None] * coupling.table)


@dataclasses.dataclass(frozen=True)
class Logarithms:
    """Sum-product, or max-product if `maximum`, exact for couplings of any strength."""

    maximum: bool = False
    neutral = 0.0

    def from_log(self, log_values: Array) -> Array:
        return log_values - lax.stop_gradient(log_values.max(0))

    def to_log(self, values: Array) -> Array:
        return values

    def prepare(self, coupling: Coupling) -> Coupling:
        return coupling

    def combine(self, first: Array, second: Array) -> Array:
        return first + second

    def send(self, cavity: Array, coupling: Coupling) -> Array:
        return self.from_log(self.marginalise(cavity, coupling))

    def marginalise(self, cavity: Array, coupling: Coupling) -> Array:
        """The message before it is normalised."""
        cavity = jnp.maximum(
            cavity, -1e30
        )  # a forbidden label must not give ∞ − ∞ in a gradient
        if coupling.table is not None:
            joint = cavity[:, None] + coupling.table
            return joint.max(0) if self.maximum else jnp.asarray(logsumexp(joint, 0))
        assert coupling.agree is not None
        # What the other labels add up to. Subtracting from the total would cancel at the best label,
        # so the sum without that one is formed apart.
        labels = lax.broadcasted_iota(jnp.int32, cavity.shape, 0)
        top = _over_labels(jnp.maximum, cavity)
        best = labels == _over_labels(
            jnp.minimum, jnp.where(cavity == top, labels, len(cavity))
        )
        lesser = jnp.where(best, -1e30, cavity)
        second = _over_labels(jnp.maximum, lesser)
        if self.maximum:
            return jnp.maximum(cavity + coupling.agree, jnp.where(best, second, top))
        top, second = lax.stop_gradient((top, second))
        weights = jnp.exp(cavity - top)
        rest = jnp.where(
            best,
            _over_labels(jnp.add, jnp.exp(lesser - second)),
            _over_labels(jnp.add, weights) - weights,
        )
        return jnp.logaddexp(
            cavity + coupling.agree, jnp.where(best, second, top) + jnp.log(rest)
        )


def _over_labels(operation: Any, values: Array) -> Array:
    """A reduction over the first axis; unrolled when short, which XLA vectorises much better."""
    if len(values) > 16:
        return jnp.asarray(operation.reduce(values, axis=0))
    return jnp.asarray(functools.reduce(operation, list(values)))
