"""Loopy belief propagation."""

import collections
import dataclasses
import functools
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, Real

from mixedstate.arrays import AnyArray, Shape, is_traced
from mixedstate.errors import DataError
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.labels.field import LabelField, finite_family
from mixedstate.inference.labels.iteration import FixedPoint, iterate
from mixedstate.inference.labels.messages import (
    LOG_RANGE,
    LOG_ZERO,
    Algebra,
    Logarithms,
    Probabilities,
)
from mixedstate.inference.labels.schedules import Messages, Network
from mixedstate.inference.results import Estimate, Marginals, Mode
from mixedstate.inference.structure import acting_edge_terms, is_forest
from mixedstate.inference.tracing import stationary_value
from mixedstate.model import AutoModel
from mixedstate.noise import Noise
from mixedstate.terms import EdgeTerm

# Below this β, the Potts message 1 + (eᵝ − 1)·p loses too many digits in float32.
_STRONGEST_REPULSION = -4.0


@dataclasses.dataclass(frozen=True)
class BeliefPropagation:
    """Sum-product for `marginals` and the Bethe log Z, and max-product for `mode`.

    A message costs O(labels) when β is diagonal, as in a Potts model, and O(labels²)
    otherwise.

    Args:
        iterations: The most sweeps.
        tolerance: Stop once no message changes by more than this share. With 0, exactly
            `iterations` sweeps run, and the result can be differentiated through them.
        damping: The share of its old value that a message keeps. Try 0.5 if sweeps
            oscillate.
        schedule: "parallel" updates every message at once. "sequential" carries
            information across a free lattice in one sweep, and goes colour by colour
            elsewhere. It needs far fewer sweeps, but each is slower.
        tie_break: `mode` adds fixed noise of this size to the unaries, so that a tie
            between labellings breaks the same way at every site.
    """

    iterations: int = 200
    tolerance: float | int = 1e-5
    damping: float | int = 0.0
    schedule: Literal["parallel", "sequential"] = "parallel"
    tie_break: float = 1e-4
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
        self,
        model: AutoModel,
        shape: Shape,
        key: PRNGKeyArray | None = None,
        init: PyTree = None,
    ) -> Marginals:
        """The beliefs. `init` is the `state` of an earlier result on the same graph."""
        result: Marginals = _marginals(self, _algebra_for(model), shape, model, init)
        if is_forest(model.graph, shape):
            return result
        return dataclasses.replace(result, approximate=True)

    def log_partition(
        self, model: AutoModel, shape: Shape, key: PRNGKeyArray | None = None
    ) -> Estimate:
        """The Bethe estimate. Its gradient is the mean statistics under the beliefs."""

        def beliefs(model: AutoModel) -> Marginals:
            return self.marginals(model, shape)

        def bethe(model: AutoModel, solution: Marginals) -> Array:
            value: Array = _bethe(shape, model, solution.state)
            return value

        if is_traced(model) and self.tolerance > 0:
            value, solution = stationary_value(bethe, beliefs, model)
        else:
            # A fixed number of sweeps need not reach a stationary point, so a
            # derivative has to go through them.
            solution = beliefs(model)
            value = bethe(model, solution)
        return Estimate.from_iteration(value, solution)

    def mode(
        self,
        model: AutoModel,
        shape: Shape,
        key: PRNGKeyArray | None = None,
        init: Real[AnyArray, "*sites"] | None = None,
    ) -> Mode:
        """The label of greatest max-marginal at each site, or `init` if better."""
        # The noise that breaks ties must have reached every site before sweeps stop.
        tolerance = min(self.tolerance, self.tie_break / 100 or self.tolerance)
        engine = dataclasses.replace(self, tolerance=tolerance)
        result: Mode = _mode(engine, shape, model, init)
        return result

    def propagate(self, network: Network, init: PyTree) -> FixedPoint:
        """Pass messages, from uniform ones or from the state of an earlier result."""

        def sweep(messages: Messages) -> Messages:
            if self.schedule == "parallel":
                return network.parallel(messages, self.damping)
            return network.sequential(messages, self.damping)

        def largest_change(old: Messages, new: Messages) -> Array:
            changes = jax.tree.leaves(jax.tree.map(network.algebra.change, old, new))
            return jnp.stack([change.max(initial=0) for change in changes]).max()

        start = network.uniform_messages() if init is None else network.restore(init)
        if self.tolerance > 0:
            return iterate(
                sweep, largest_change, start, self.tolerance, self.iterations
            )
        # A loop of known length can be differentiated in reverse mode.
        messages = lax.fori_loop(0, self.iterations, lambda _, old: sweep(old), start)
        return FixedPoint(messages, jnp.array(False), jnp.array(self.iterations))


def _algebra_for(model: AutoModel) -> Algebra:
    """Plain probabilities if the couplings are known to be mild, else logarithms."""
    finite_family(model)
    if not isinstance(model.graph, Lattice):
        return Logarithms()
    lowest, highest = _coupling_range(model)
    degree = 2 * len(model.graph.offsets)
    if lowest >= _STRONGEST_REPULSION and degree * (highest - lowest) <= LOG_RANGE:
        return Probabilities()
    return Logarithms()


def _coupling_range(model: AutoModel) -> tuple[float, float]:
    """An interval that holds zero and every entry of β.

    A traced value is known only to lie within its term's bounds.
    """
    lowest: dict[object, float] = collections.defaultdict(float)
    highest: dict[object, float] = collections.defaultdict(float)
    for term in model.terms:
        if not isinstance(term, EdgeTerm):
            continue
        if not is_traced(term):
            strengths = np.asarray(term.strength)
        elif term.weight is None:
            strengths = np.array(term.bounds)
        else:
            return -np.inf, np.inf
        extremes = [float(strengths.min(initial=0)), float(strengths.max(initial=0))]
        coefficients: list[tuple[object, float]] = list(term.statistics)
        if term.table is not None:
            if (
                not isinstance(term.table, np.ndarray)
                or len(acting_edge_terms(model)) > 1
            ):
                return -np.inf, np.inf
            coefficients = [("least", term.table.min()), ("most", term.table.max())]
        if any(coefficient == -np.inf for _, coefficient in coefficients):
            return -np.inf, np.inf
        for k in model.graph.select(term.offsets):
            for pair, coefficient in coefficients:
                if coefficient:
                    low, high = sorted(coefficient * end for end in extremes)
                    lowest[k, pair] += low
                    highest[k, pair] += high
    return min(lowest.values(), default=0.0), max(highest.values(), default=0.0)


@functools.partial(jax.jit, static_argnames=("engine", "algebra", "shape"))
def _marginals(
    engine: BeliefPropagation,
    algebra: Algebra,
    shape: Shape,
    model: AutoModel,
    init: PyTree,
) -> Marginals:
    network = Network(LabelField.of(model, shape), algebra)
    messages, converged, steps = engine.propagate(network, init)
    by_label = algebra.probabilities(network.beliefs(messages))
    if model.graph.mask is not None:
        by_label = by_label * model.graph.mask[None].astype(by_label.dtype)
    probabilities = jnp.moveaxis(by_label, 0, -1)
    # The statistics are the indicators of the labels, from some label onward.
    means = probabilities[..., finite_family(model).label_of(0) :]
    state = jax.tree.map(algebra.to_log, messages)
    return Marginals(
        probabilities, means, state=state, converged=converged, steps=steps
    )


@functools.partial(jax.jit, static_argnames=("engine", "shape"))
def _mode(
    engine: BeliefPropagation, shape: Shape, model: AutoModel, init: Array | None
) -> Mode:
    field = LabelField.of(model, shape)
    noise = Noise.from_key(jax.random.key(0), field.unary.shape).uniform()
    without_ties = field._replace(unary=field.unary + engine.tie_break * noise)
    network = Network(without_ties, Logarithms(max_product=True))
    messages, converged, steps = engine.propagate(network, None)

    decoded = network.beliefs(messages).argmax(0).astype(jnp.int32)
    given = field.start(init)
    labels = jnp.where(field.energy(given) < field.energy(decoded), given, decoded)
    energy = field.energy(labels)
    return Mode(field.output(labels), energy, converged=converged, steps=steps)


@functools.partial(jax.jit, static_argnames="shape")
def _bethe(shape: Shape, model: AutoModel, log_messages: Messages) -> Float[Array, ""]:
    """The Bethe approximation, log Z ≈ Σᵢ log Zᵢ + Σᵢⱼ log Zᵢⱼ.

    Zᵢ normalises the belief bᵢ, and Zᵢⱼ = Σ ψᵢⱼ · (bᵢ / mⱼᵢ) · (bⱼ / mᵢⱼ) over both
    labels. In this form it is stationary in the messages m at any fixed point.
    """
    field = LabelField.of(model, shape)
    graph = field.graph
    algebra = Logarithms()
    network = Network(field, algebra)
    messages = network.restore(log_messages)
    unnormalised = network.beliefs(messages)
    log_norms = logsumexp(unnormalised, 0)
    beliefs = unnormalised - log_norms[None]

    # The network took each unary's peak out as a constant, so it returns as one.
    site_terms = log_norms + lax.stop_gradient(field.unary.max(0))
    if graph.mask is not None:
        site_terms = jnp.where(graph.mask, site_terms, 0)
    total = jnp.sum(site_terms)

    for k, (forward, backward) in enumerate(messages):
        at_heads, at_tails = graph.ends(k, beliefs)
        if isinstance(graph, Lattice):
            _, forward = graph.ends(k, forward)  # It was indexed by the tail.
        from_heads = algebra.marginalise(at_heads - backward, field.couplings[k])
        tail_cavity = jnp.maximum(at_tails - forward, LOG_ZERO)
        edge_terms = logsumexp(from_heads + tail_cavity, 0)
        total += jnp.where(field.is_edge(k), edge_terms, 0).sum()
    return total
