"""Loopy belief propagation."""

import dataclasses
import functools
import itertools
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from mixedstate.arrays import Shape, is_traced
from mixedstate.errors import DataError
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.labels.field import LabelField, finite_family
from mixedstate.inference.labels.messages import Algebra, Logarithms, Probabilities
from mixedstate.inference.labels.schedules import Messages, Network
from mixedstate.inference.results import Estimate, Marginals, Mode
from mixedstate.model import AutoModel
from mixedstate.noise import Noise
from mixedstate.terms import EdgeTerm

_SAFE_TOTAL = 60.0  # products of messages then stay within float32
_SAFE_REPULSION = 4.0


@dataclasses.dataclass(frozen=True)
class BeliefPropagation:
    """Sum-product for `marginals` and the Bethe `log_partition`, and max-product for `mode`.

    A message costs O(labels) when β is diagonal, as in a Potts model, and O(labels²) otherwise.

    Args:
        iterations: The most sweeps.
        tolerance: Stop once no message changes by more than this share. With 0, exactly `iterations`
            sweeps run, and the result can be differentiated.
        damping: The share of its old value that a message keeps. Try 0.5 if sweeps oscillate.
        schedule: "parallel" updates every message at once. "sequential" carries news across a free
            lattice in one sweep, and goes colour by colour elsewhere; it needs far fewer, slower sweeps.
    """

    iterations: int = 200
    tolerance: float = 1e-5
    damping: float = 0.0
    schedule: Literal["parallel", "sequential"] = "parallel"
    guarantee: ClassVar[Guarantee] = Guarantee.EXACT_ON_TREES

    def __post_init__(self) -> None:
        if self.schedule not in ("parallel", "sequential"):
            raise DataError(
                f"the schedule is 'parallel' or 'sequential', not {self.schedule!r}"
            )
        if self.iterations < 0 or self.tolerance < 0 or not 0 <= self.damping < 1:
            raise DataError(
                f"need iterations ≥ 0, tolerance ≥ 0 and 0 ≤ damping < 1: {self}"
            )

    def marginals(
        self, model: AutoModel, shape: Shape, key: Array | None = None, init: Any = None
    ) -> Marginals:
        """The beliefs. `init` is the `state` of an earlier result on the same graph."""
        result: Marginals = _marginals(self, _algebra(model), shape, model, init)
        return result

    def log_partition(
        self, model: AutoModel, shape: Shape, key: Array | None = None
    ) -> Estimate:
        """The Bethe estimate."""
        value = _bethe(shape, model, self.marginals(model, shape).state)
        return Estimate(value if is_traced(value) else float(value))

    def mode(
        self, model: AutoModel, shape: Shape, key: Array | None = None, init: Any = None
    ) -> Mode:
        """The label of greatest max-marginal at each site, or `init` if that is better."""
        result: Mode = _mode(self, shape, model, init)
        return result

    def propagate(
        self, network: Network, init: Messages | None
    ) -> tuple[Messages, Array, Array]:
        """The messages, whether they settled, and the number of sweeps."""
        algebra = network.algebra
        sweep = network.parallel if self.schedule == "parallel" else network.sequential

        def measured(
            state: tuple[Messages, Array, Array],
        ) -> tuple[Messages, Array, Array]:
            old, _, count = state
            new = sweep(old, self.damping)
            pairs = zip(itertools.chain(*old), itertools.chain(*new))
            changes = [
                (jnp.abs(b - a) / (a if algebra.neutral else 1 + jnp.abs(a))).max(
                    initial=0
                )
                for a, b in pairs
            ]
            return new, jnp.max(jnp.stack(changes)), count + 1

        messages = network.silence() if init is None else network.restore(init)
        if self.tolerance == 0:
            messages = lax.fori_loop(
                0, self.iterations, lambda _, m: sweep(m, self.damping), messages
            )
            return messages, jnp.array(False), jnp.array(self.iterations)
        start = messages, jnp.float32(jnp.inf), jnp.int32(0)
        messages, change, count = lax.while_loop(
            lambda s: (s[1] > self.tolerance) & (s[2] < self.iterations),
            measured,
            start,
        )
        return messages, change <= self.tolerance, count


def _algebra(model: AutoModel) -> Algebra:
    """Plain probabilities if the couplings are known to be mild, from their values or their bounds."""
    finite_family(model)
    if not isinstance(model.graph, Lattice):
        return Logarithms()
    extremes: dict[object, Any] = {}
    for term in model.terms:
        if isinstance(term, EdgeTerm):
            if is_traced(term) and term.weight is not None:
                return Logarithms()
            strength = (
                np.array(term.bounds) if is_traced(term) else np.asarray(term.strength)
            )
            for k, (pair, c) in itertools.product(
                model.graph.select(term.offsets), term.statistics
            ):
                ends = np.sort(
                    c * np.array([strength.min(initial=0), strength.max(initial=0)])
                )
                extremes[k, pair] = extremes.get((k, pair), 0) + ends
    low, high = (
        np.min([0, *(e[0] for e in extremes.values())]),
        np.max([0, *(e[1] for e in extremes.values())]),
    )
    mild = (
        low >= -_SAFE_REPULSION
        and 2 * len(model.graph.offsets) * (high - low) <= _SAFE_TOTAL
    )
    return Probabilities() if mild else Logarithms()


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _marginals(
    engine: BeliefPropagation,
    algebra: Algebra,
    shape: Shape,
    model: AutoModel,
    init: Any,
) -> Marginals:
    network, family = (
        Network(LabelField.of(model, shape), algebra),
        finite_family(model),
    )
    messages, converged, steps = engine.propagate(network, init)
    beliefs = network.beliefs(messages)
    beliefs = (
        beliefs / beliefs.sum(0) if algebra.neutral else jax.nn.softmax(beliefs, axis=0)
    )
    probabilities = jnp.moveaxis(
        beliefs if model.graph.mask is None else beliefs * model.graph.mask, 0, -1
    )
    means = probabilities[..., family.label_of(0) :]
    return Marginals(
        probabilities,
        means,
        state=jax.tree.map(algebra.to_log, messages),
        converged=converged,
        steps=steps,
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _mode(
    engine: BeliefPropagation, shape: Shape, model: AutoModel, init: Array | None
) -> Mode:
    field = LabelField.of(model, shape)
    # Ties between equally good labellings must break the same way at every site.
    nudge = 1e-4 * Noise.from_key(jax.random.key(0), field.unary.shape).uniform()
    network = Network(
        field._replace(unary=field.unary + nudge), Logarithms(maximum=True)
    )
    messages, converged, steps = engine.propagate(network, None)
    labels, given = (
        network.beliefs(messages).argmax(0).astype(jnp.int32),
        field.start(init),
    )
    labels = jnp.where(field.energy(given) < field.energy(labels), given, labels)
    return Mode(
        field.output(labels), field.energy(labels), converged=converged, steps=steps
    )


@functools.partial(jax.jit, static_argnums=0)
def _bethe(shape: Shape, model: AutoModel, state: Messages) -> Array:
    field, algebra = LabelField.of(model, shape), Logarithms()
    network, exists = (
        Network(field, algebra),
        True if model.graph.mask is None else model.graph.mask,
    )
    messages = network.restore(state)
    beliefs = network.beliefs(messages)
    norms = logsumexp(beliefs, 0)
    total = jnp.sum((norms + field.unary.max(0)) * exists)
    for k, (coupling, (at_tails, at_heads)) in enumerate(
        zip(field.couplings, messages)
    ):
        heads, tails = field.graph.ends(k, beliefs - norms)
        at_tails = (
            field.graph.ends(k, at_tails)[1]
            if isinstance(field.graph, Lattice)
            else at_tails
        )
        joint = algebra.marginalise(heads - at_heads, coupling) + jnp.maximum(
            tails - at_tails, -1e30
        )
        total += jnp.where(field.real_edges(k), logsumexp(joint, 0), 0).sum()
    return total
