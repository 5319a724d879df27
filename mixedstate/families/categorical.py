"""Families that are atoms only."""

import abc
import functools

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mixedstate import limits
from mixedstate.arrays import AnyArray, Components, Data, as_float, namespace
from mixedstate.errors import ModelError
from mixedstate.families.base import AbstractFamily, PerSite, Statistics, Values
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise


class AbstractFinite(AbstractFamily):
    """A law on the labels 0, 1, …, of which every joint model is integrable.

    Each statistic indicates one label. Absent sites hold −1.
    """

    n_labels: eqx.AbstractVar[int]

    vacant = -1.0

    @abc.abstractmethod
    def label_of(self, u: int) -> int:
        """The label that statistic u indicates."""

    @property
    def indicators(self) -> tuple[str, ...]:
        return self.names

    def statistics(self, x: Values) -> Statistics:
        labels = map(self.label_of, range(len(self.names)))
        return tuple((x == label).astype(x.dtype) for label in labels)

    def logits(self, theta: Components) -> list[PerSite]:
        """The unnormalised log probability of each label."""
        given = {self.label_of(u): value for u, value in enumerate(theta)}
        return [as_float(given.get(label, 0.0)) for label in range(self.n_labels)]

    def states(self, x: Values) -> Int[Array, "..."]:
        """The position of each value among the `logits`: its label."""
        return jnp.maximum(x, 0).astype(jnp.int32)

    def _weights(self, theta: Components) -> tuple[PerSite, list[PerSite]]:
        """The largest logit, and exp(logit − largest), which cannot overflow."""
        logits = self.logits(theta)
        largest = functools.reduce(jnp.maximum, logits)
        return largest, [jnp.exp(logit - largest) for logit in logits]

    def log_normalizer(self, theta: Components) -> PerSite:
        largest, weights = self._weights(theta)
        return largest + jnp.log(sum(weights))

    def probabilities(self, theta: Components) -> tuple[PerSite, ...]:
        """The probability of each label."""
        _, weights = self._weights(theta)
        total = sum(weights)
        return tuple(weight / total for weight in weights)

    def mean(self, theta: Components) -> tuple[PerSite, ...]:
        # Unlike derivatives of Ψ, the closed forms take a time to trace that is linear
        # in the number of labels, and stay finite for a forbidden label.
        probabilities = self.probabilities(theta)
        return tuple(probabilities[self.label_of(u)] for u in range(len(theta)))

    def fisher(self, theta: Components) -> tuple[tuple[PerSite, ...], ...]:
        # Cov[Sᵤ, Sᵥ] = pᵤ·(δᵤᵥ − pᵥ).
        mean = self.mean(theta)
        rows = []
        for u, p in enumerate(mean):
            rows.append(tuple(p * (float(u == v) - q) for v, q in enumerate(mean)))
        return tuple(rows)

    def log_prob(self, x: Data, theta: Components) -> PerSite:
        labels = jnp.asarray(x)
        chosen = jnp.asarray(-jnp.inf)
        for label, logit in enumerate(self.logits(theta)):
            chosen = jnp.where(labels == label, logit, chosen)
        return chosen - self.log_normalizer(theta)

    def contains(self, x: AnyArray) -> Bool[AnyArray, "..."]:
        whole: AnyArray = x == namespace(x).floor(x)
        return (x >= 0) & (x < self.n_labels) & whole

    def sample(self, noise: Noise, theta: Components) -> Values:
        # Invert the distribution function: count the labels that end below a level.
        _, weights = self._weights(theta)
        level = noise.uniform() * sum(weights)
        label = jnp.zeros(noise.shape, noise.dtype)
        cumulative = jnp.zeros(noise.shape, noise.dtype)
        for weight in weights[:-1]:
            cumulative = cumulative + weight
            label = label + (cumulative < level).astype(noise.dtype)
        return label

    def conditions(self, joint: Couplings) -> list[Condition]:
        return []

    def output(self, x: Values) -> Int[Array, "..."]:
        return x.astype(jnp.int32)


class Categorical(AbstractFinite):
    """One of `n_labels` labels, with a statistic `x=0`, `x=1`, … for each.

    α = −∞ forbids a label.
    """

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
    """0 or 1, with the single statistic `x`.

    Its auto-model is the auto-logistic model, or Ising model.
    """

    names = ("x",)
    n_labels = 2

    def __init__(self) -> None:
        """It takes no arguments."""

    def label_of(self, u: int) -> int:
        return 1


@functools.cache
def _label_names(count: int) -> tuple[str, ...]:
    return tuple(f"x={label}" for label in range(count))
