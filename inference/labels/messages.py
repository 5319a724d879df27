"""The arithmetic of belief propagation.

The message from site i to its neighbour j is m(xⱼ) ∝ Σ cavity(xᵢ) ψ(xᵢ, xⱼ), summed
over xᵢ. The cavity is i's belief without the message from j, and ψ is the potential of
the edge. Max-product takes a maximum in place of the sum.
"""

import dataclasses
import functools
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float

from mixedstate.inference.labels.field import UNROLLED_LABELS, Coupling
from mixedstate.label_table import scaled

LOG_ZERO = -1e30
"""Stands for the −∞ of a forbidden label where a gradient would meet ∞ − ∞."""

LOG_RANGE = 60.0
"""The widest span of log probabilities that float32 holds safely as probabilities."""

ByLabel = Float[Array, "labels *places"]
"""A number for each label, at each site or edge."""


@runtime_checkable
class Algebra(Protocol):
    """How beliefs and messages are represented and combined."""

    @property
    def neutral(self) -> float:
        """The value of a uniform message."""

    def from_log(self, log_values: ByLabel) -> ByLabel:
        """A message or a unary from its logarithm, scaled so that its peak is one."""

    def to_log(self, values: ByLabel) -> ByLabel:
        """The logarithm of a message."""

    def log_floor(self, degree: int) -> float:
        """The lowest log message for which a product of `degree` of them is safe."""

    def prepare(self, coupling: Coupling) -> Coupling:
        """A coupling in the form that `send` takes."""

    def combine(self, first: ByLabel, second: ByLabel) -> ByLabel:
        """The product of two beliefs."""

    def send(self, cavity: ByLabel, coupling: Coupling) -> ByLabel:
        """The normalised message from an edge's head to its tail."""

    def change(self, old: ByLabel, new: ByLabel) -> ByLabel:
        """The relative change in each entry of a message."""

    def probabilities(self, beliefs: ByLabel) -> ByLabel:
        """Beliefs as probabilities that sum to one."""


@dataclasses.dataclass(frozen=True)
class Probabilities:
    """Sum-product without logarithms. It is fast, but strong couplings underflow."""

    neutral = 1.0

    def from_log(self, log_values: ByLabel) -> ByLabel:
        return jnp.exp(_peak_at_zero(log_values))

    def to_log(self, values: ByLabel) -> ByLabel:
        return jnp.log(values)

    def log_floor(self, degree: int) -> float:
        return -LOG_RANGE / degree

    def prepare(self, coupling: Coupling) -> Coupling:
        if coupling.diagonal is not None:
            return Coupling(diagonal=jnp.expm1(coupling.diagonal))
        assert coupling.table is not None
        return Coupling(table=jnp.exp(coupling.dense(len(coupling.table))))

    def combine(self, first: ByLabel, second: ByLabel) -> ByLabel:
        return first * second

    def send(self, cavity: ByLabel, coupling: Coupling) -> ByLabel:
        # One reciprocal for each site is cheaper than a division for each label.
        shares = cavity * (1 / _over_labels(jnp.add, cavity))
        if coupling.diagonal is not None:
            # With ψ = 1 + (eᵝ − 1)·[xᵢ = xⱼ], the sum over xᵢ has a closed form.
            return 1 + coupling.diagonal * shares
        assert coupling.table is not None
        n_labels = len(shares)
        if n_labels > UNROLLED_LABELS and coupling.table.size == n_labels**2:
            matrix = coupling.table.reshape(n_labels, n_labels)
            return jnp.tensordot(matrix, shares, (0, 0), precision="highest")
        return _over_labels(jnp.add, shares[:, None] * coupling.table)[0]

    def change(self, old: ByLabel, new: ByLabel) -> ByLabel:
        return jnp.abs(new - old) / old

    def probabilities(self, beliefs: ByLabel) -> ByLabel:
        return beliefs / beliefs.sum(0, keepdims=True)


@dataclasses.dataclass(frozen=True)
class Logarithms:
    """Sum-product or max-product on logarithms, for couplings of any strength."""

    max_product: bool = False
    neutral = 0.0

    def from_log(self, log_values: ByLabel) -> ByLabel:
        return _peak_at_zero(log_values)

    def to_log(self, values: ByLabel) -> ByLabel:
        return values

    def log_floor(self, degree: int) -> float:
        return -jnp.inf

    def prepare(self, coupling: Coupling) -> Coupling:
        return coupling

    def combine(self, first: ByLabel, second: ByLabel) -> ByLabel:
        return first + second

    def send(self, cavity: ByLabel, coupling: Coupling) -> ByLabel:
        return _peak_at_zero(self.marginalise(cavity, coupling))

    def change(self, old: ByLabel, new: ByLabel) -> ByLabel:
        return jnp.abs(new - old) / (1 + jnp.abs(old))

    def probabilities(self, beliefs: ByLabel) -> ByLabel:
        return jax.nn.softmax(beliefs, axis=0)

    def marginalise(self, cavity: ByLabel, coupling: Coupling) -> ByLabel:
        """The message before it is normalised."""
        cavity = jnp.maximum(cavity, LOG_ZERO)
        if coupling.table is not None:
            return self._through_table(cavity, coupling)

        # In the Potts form the sender either agrees with the receiver's label, or has
        # any other label and a potential of one.
        assert coupling.diagonal is not None
        agreeing = cavity + coupling.diagonal
        if self.max_product:
            return jnp.maximum(agreeing, self._over_other_labels(cavity))
        return jnp.logaddexp(agreeing, self._over_other_labels(cavity))

    def _through_table(self, cavity: ByLabel, coupling: Coupling) -> ByLabel:
        """The message for any table."""
        table = coupling.table
        scale = coupling.scale
        assert table is not None
        assert scale is not None

        def joint(label: Array) -> Array:
            # With both parts above −∞, no message is −∞ and no cavity is ∞ − ∞.
            row = jnp.maximum(scaled(table[label], scale[None]), LOG_ZERO)
            return cavity[label][None] + row

        labels = jnp.arange(len(table))
        if len(table) <= UNROLLED_LABELS:
            joints = jax.vmap(joint)(labels)
            return joints.max(0) if self.max_product else logsumexp(joints, 0)

        # A loop over the sender's labels needs no array of labels² at each site.
        def raise_top(top: Array, label: Array) -> tuple[Array, None]:
            return jnp.maximum(top, joint(label)), None

        top, _ = lax.scan(raise_top, jnp.full_like(cavity, -jnp.inf), labels)
        if self.max_product:
            return top
        top = lax.stop_gradient(top)

        def add_weight(total: Array, label: Array) -> tuple[Array, None]:
            return total + jnp.exp(joint(label) - top), None

        total, _ = lax.scan(add_weight, jnp.zeros_like(cavity), labels)
        return top + jnp.log(total)

    def _over_other_labels(self, cavity: ByLabel) -> ByLabel:
        """For each label, the maximum or the log-sum-exp over all the other labels."""
        labels = lax.broadcasted_iota(jnp.int32, cavity.shape, 0)
        top = _over_labels(jnp.maximum, cavity)
        tied_for_top = jnp.where(cavity == top, labels, len(cavity))
        is_best = labels == _over_labels(jnp.minimum, tied_for_top)
        without_best = jnp.where(is_best, LOG_ZERO, cavity)
        runner_up = _over_labels(jnp.maximum, without_best)
        if self.max_product:
            return jnp.where(is_best, runner_up, top)

        # Subtracting a label's own weight from the total would cancel at the best
        # label, so the sum without that one is formed apart, on its own scale.
        top = lax.stop_gradient(top)
        runner_up = lax.stop_gradient(runner_up)
        weights = jnp.exp(cavity - top)
        total_without_best = _over_labels(jnp.add, jnp.exp(without_best - runner_up))
        total_without_own = _over_labels(jnp.add, weights) - weights
        others = jnp.where(is_best, total_without_best, total_without_own)
        return jnp.where(is_best, runner_up, top) + jnp.log(others)


def _peak_at_zero(log_values: ByLabel) -> ByLabel:
    """Subtract the largest entry. Beliefs ignore the shift, so it has no gradient."""
    return log_values - lax.stop_gradient(log_values.max(0, keepdims=True))


def _over_labels(operation: Any, values: Array) -> Array:
    """Reduce the first axis to length one with a ufunc, such as `jnp.add`."""
    if len(values) > UNROLLED_LABELS:
        return jnp.asarray(operation.reduce(values, axis=0))[None]
    return jnp.asarray(functools.reduce(operation, list(values)))[None]
