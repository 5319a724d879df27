"""Families that are atoms only."""

import abc
import functools
from typing import TYPE_CHECKING

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from mixedstate import limits
from mixedstate.arrays import Components, Numeric, as_float, namespace
from mixedstate.errors import ModelError
from mixedstate.families.base import AbstractFamily
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise


class AbstractFinite(AbstractFamily):
    """A law on the labels 0, 1, …; every joint model of one is integrable. Absent sites hold −1."""

    if TYPE_CHECKING:

        @property
        def n_labels(self) -> int: ...

    else:
        n_labels: eqx.AbstractVar[int]

    vacant = -1.0

    @abc.abstractmethod
    def label_of(self, u: int) -> int:
        """The label that statistic u indicates."""

    @property
    def indicators(self) -> tuple[str, ...]:
        return self.names

    def statistics(self, x: Array) -> Components:
        return tuple(
            (x == self.label_of(u)).astype(x.dtype) for u in range(len(self.names))
        )

    def logits(self, theta: Components) -> list[Array]:
        """The unnormalised log probability of each label."""
        given = {self.label_of(u): value for u, value in enumerate(theta)}
        return [as_float(given.get(label, 0.0)) for label in range(self.n_labels)]

    def _weights(self, theta: Components) -> tuple[Array, list[Array]]:
        logits = self.logits(theta)
        top = functools.reduce(jnp.maximum, logits)
        return top, [jnp.exp(logit - top) for logit in logits]

    def log_normalizer(self, theta: Components) -> Array:
        top, weights = self._weights(theta)
        return top + jnp.log(sum(weights))

    def probabilities(self, theta: Components) -> Components:
        """The probability of each label."""
        weights = self._weights(theta)[1]
        total = sum(weights)
        return tuple(weight / total for weight in weights)

    def mean(self, theta: Components) -> Components:
        # The closed forms keep tracing linear in the number of labels, and finite for forbidden ones.
        probabilities = self.probabilities(theta)
        return tuple(probabilities[self.label_of(u)] for u in range(len(theta)))

    def fisher(self, theta: Components) -> tuple[Components, ...]:
        mean = self.mean(theta)
        return tuple(
            tuple(p * (float(u == v) - q) for v, q in enumerate(mean))
            for u, p in enumerate(mean)
        )

    def log_prob(self, x: Numeric, theta: Components) -> Array:
        chosen: Numeric = -jnp.inf
        for label, logit in enumerate(self.logits(theta)):
            chosen = jnp.where(x == label, logit, chosen)
        return jnp.asarray(chosen - self.log_normalizer(theta))

    def contains(self, x: Numeric) -> Numeric:
        return (x >= 0) & (x < self.n_labels) & (x == namespace(x).floor(x))

    def sample(self, noise: Noise, theta: Components) -> Array:
        *weights, last = self._weights(theta)[1]
        level = noise.uniform() * (sum(weights) + last)
        label = below = jnp.zeros(noise.shape, noise.dtype)
        for weight in weights:
            below = below + weight
            label = label + (below < level).astype(noise.dtype)
        return label

    def conditions(self, joint: Couplings) -> list[Condition]:
        return []

    def output(self, x: Array) -> Array:
        return x.astype(jnp.int32)


class Categorical(AbstractFinite):
    """One of `n_labels` labels, with a statistic `x=0`, `x=1`, … for each. α = −∞ forbids a label."""

    n_labels: int = eqx.field(static=True)

    def __check_init__(self) -> None:
        if self.n_labels < 1:
            raise ModelError(
                f"a categorical family needs at least one label, not {self.n_labels}"
            )
        limits.require(self.n_labels, limits.LABELS, "labels")

    @property
    def names(self) -> tuple[str, ...]:
        return _label_names(self.n_labels)

    def label_of(self, u: int) -> int:
        return u


class Bernoulli(AbstractFinite):
    """0 or 1, with the single statistic `x`; its auto-model is the auto-logistic (Ising) model."""

    names = ("x",)
    n_labels = 2

    def label_of(self, u: int) -> int:
        return 1


@functools.cache
def _label_names(count: int) -> tuple[str, ...]:
    return tuple(f"x={label}" for label in range(count))
