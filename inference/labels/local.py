"""Engines that improve one colour of sites at a time: mean field, ICM and annealing."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from mixedstate.arrays import Components, Shape, cast, default_key
from mixedstate.errors import DataError
from mixedstate.families.base import AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.labels.field import LabelField, finite_family, pick
from mixedstate.inference.results import Estimate, Marginals, Mode
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.model import AutoModel
from mixedstate.noise import fold, key_words
from mixedstate.terms import NaturalParameters


@dataclasses.dataclass(frozen=True)
class MeanField:
    """The best law with independent sites, for any family. Its `log_partition` is a lower bound.

    Args:
        iterations: The most sweeps.
        tolerance: Stop once no natural parameter changes by more than this, relative to its size.
    """

    iterations: int = 500
    tolerance: float = 1e-5
    guarantee: ClassVar[Guarantee] = Guarantee.BOUND

    def marginals(
        self, model: AutoModel, shape: Shape, key: Array | None = None, init: Any = None
    ) -> Marginals:
        """The approximation. `init` is the `state` of an earlier result."""
        result: Marginals = _mean_field(self, shape, model, init)
        return result

    def log_partition(
        self, model: AutoModel, shape: Shape, key: Array | None = None
    ) -> Estimate:
        """The bound."""
        return Estimate(float(self.marginals(model, shape).log_partition))


def site_laws(model: AutoModel, theta: Components, shape: Shape) -> tuple[Array, Array]:
    """The probabilities of the states and E[S], along last axes, with zeros at absent sites."""
    family: AbstractFamily = model.family
    states = (
        family.probabilities(theta)
        if isinstance(family, AbstractFinite | MixedState)
        else (jnp.float32(1),)
    )
    first, second = (
        jnp.stack([jnp.broadcast_to(p, shape) for p in part], -1)
        for part in (states, family.mean(theta))
    )
    exists = True if model.graph.mask is None else model.graph.mask[..., None]
    return jnp.where(exists, first, 0), jnp.where(exists, second, 0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _mean_field(
    engine: MeanField, shape: Shape, model: AutoModel, init: Components | None
) -> Marginals:
    family, graph, natural = (
        model.family,
        model.graph,
        cast(model, "float32").natural_parameters(),
    )
    colours, count = graph.colours(shape)
    size, zero, exists = (
        range(len(family.names)),
        jnp.zeros(shape, jnp.float32),
        True if graph.mask is None else graph.mask,
    )

    def theta(pull: Components) -> Components:
        return tuple(natural.alpha.get(u, 0) + pull[u] for u in size)

    def respond(pull: Components) -> tuple[Components, Components]:
        means = tuple(jnp.where(exists, mean, 0) for mean in family.mean(theta(pull)))
        felt = NaturalParameters({}, natural.beta).conditional(graph, means)
        return means, tuple(felt.get(u, zero) for u in size)

    def turn(colour: Array, pull: Components) -> Components:
        return tuple(
            jnp.where(colours == colour, new, old)
            for new, old in zip(respond(pull)[1], pull)
        )

    def sweep(
        state: tuple[Components, Array, Array],
    ) -> tuple[Components, Array, Array]:
        new = lax.fori_loop(0, count, turn, state[0])
        changes = [
            jnp.abs(b - a).max() / (1e-30 + jnp.abs(b).max())
            for a, b in zip(state[0], new)
        ]
        return new, jnp.max(jnp.stack(changes)), state[2] + 1

    start = (
        (zero,) * len(size) if init is None else init,
        jnp.float32(jnp.inf),
        jnp.int32(0),
    )
    pull, change, steps = lax.while_loop(
        lambda s: (s[1] > engine.tolerance) & (s[2] < engine.iterations), sweep, start
    )
    means, felt = respond(pull)
    local = family.log_normalizer(theta(pull)) + sum(
        m * (f / 2 - p) for m, f, p in zip(means, felt, pull)
    )
    bound = jnp.where(exists, local, 0).sum()
    return Marginals(
        *site_laws(model, theta(pull), shape),
        bound,
        state=pull,
        converged=change <= engine.tolerance,
        steps=steps,
    )


@dataclasses.dataclass(frozen=True)
class ICM:
    """Iterated conditional modes: each site takes its best label until none changes.

    Args:
        iterations: The most sweeps.
    """

    iterations: int = 200
    guarantee: ClassVar[Guarantee] = Guarantee.MONOTONE

    def mode(
        self, model: AutoModel, shape: Shape, key: Array | None = None, init: Any = None
    ) -> Mode:
        """A local optimum, from `init` or each site's own best."""
        result: Mode = _descend(self, shape, model, init)
        return result


@functools.partial(jax.jit, static_argnums=(0, 1))
def _descend(engine: ICM, shape: Shape, model: AutoModel, init: Array | None) -> Mode:
    field, (colours, count) = LabelField.of(model, shape), model.graph.colours(shape)

    def turn(colour: Array, labels: Array) -> Array:
        theta = model.conditionals(field.output(labels).astype(jnp.float32))
        logits = jnp.stack(jnp.broadcast_arrays(*finite_family(model).logits(theta)))
        better = (colours == colour) & (logits.max(0) > pick(logits, labels))
        return jnp.where(better, logits.argmax(0).astype(jnp.int32), labels)

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        labels = lax.fori_loop(0, count, turn, state[0])
        return labels, (labels != state[0]).any(), state[2] + 1

    start = field.start(init), jnp.array(True), jnp.int32(0)
    labels, changed, steps = lax.while_loop(
        lambda s: s[1] & (s[2] < engine.iterations), sweep, start
    )
    return Mode(
        field.output(labels), field.energy(labels), converged=~changed, steps=steps
    )


@dataclasses.dataclass(frozen=True)
class Annealing:
    """Gibbs sampling at a falling temperature, then ICM. It keeps the start if that stays better.

    Args:
        sweeps: The number of Gibbs sweeps.
        hottest: The first temperature; the model itself is at 1.
        coldest: The last. Those between fall geometrically.
    """

    sweeps: int = 300
    hottest: float = 3.0
    coldest: float = 0.05
    guarantee: ClassVar[Guarantee] = Guarantee.MONOTONE

    def mode(
        self, model: AutoModel, shape: Shape, key: Array | None = None, init: Any = None
    ) -> Mode:
        """A good labelling."""
        if not 0 < self.coldest <= self.hottest:
            raise DataError(f"need 0 < coldest ≤ hottest: {self}")
        result: Mode = _anneal(self, shape, model, init, default_key(key))
        return result


@functools.partial(jax.jit, static_argnums=(0, 1))
def _anneal(
    engine: Annealing, shape: Shape, model: AutoModel, init: Array | None, key: Array
) -> Mode:
    seed, plain = key_words(key), _descend(ICM(), shape, model, init)

    def cool(i: Array, fields: Array) -> Array:
        temperature = engine.hottest * (engine.coldest / engine.hottest) ** (
            i / max(engine.sweeps - 1, 1)
        )
        cooled = model.with_unchecked(
            {term.name: term.value / temperature for term in model.terms}
        )
        return Gibbs().start(cooled, fields, None).sweep(fold(seed, i)).fields()

    fields = lax.fori_loop(
        0, engine.sweeps, cool, plain.state[None].astype(jnp.float32)
    )
    annealed = _descend(ICM(), shape, model, fields[0].astype(jnp.int32))
    annealed = dataclasses.replace(annealed, steps=annealed.steps + engine.sweeps)
    best: Mode = jax.tree.map(
        lambda a, b: jnp.where(annealed.energy <= plain.energy, a, b), annealed, plain
    )
    return best
