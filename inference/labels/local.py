"""Engines that improve one colour of sites at a time: mean field, ICM and annealing."""

import dataclasses
import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Real

from mixedstate.arrays import (
    AnyArray,
    Components,
    Shape,
    add_batch_axes,
    cast,
    default_key,
    is_traced,
)
from mixedstate.errors import DataError, ModelError
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.labels.field import LabelField, finite_family, pick
from mixedstate.inference.labels.iteration import iterate
from mixedstate.inference.results import Estimate, Marginals, Mode
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.inference.structure import forbids_pairs
from mixedstate.inference.tracing import stationary_value
from mixedstate.model import AutoModel
from mixedstate.natural import NaturalParameters
from mixedstate.noise import fold, key_words

# Keeps a relative change finite where a parameter is zero at every site.
_TINY = 1e-30


@dataclasses.dataclass(frozen=True)
class MeanField:
    """The best law with independent sites, for any family.

    Site i gets the parameter θᵢ = αᵢ + hᵢ, where the mean field hᵢ = Σⱼ βᵢⱼ E[S(xⱼ)]
    is found by coordinate ascent on a lower bound of log Z.

    Args:
        iterations: The most sweeps.
        tolerance: Stop once no mean field changes by more than this share of its size.
    """

    iterations: int = 500
    tolerance: float | int = 1e-5
    guarantee: ClassVar[Guarantee] = Guarantee.BOUND

    def marginals(
        self,
        model: AutoModel,
        shape: Shape,
        key: PRNGKeyArray | None = None,
        init: Components | None = None,
    ) -> Marginals:
        """The approximation. `init` is the `state` of an earlier result."""
        if forbids_pairs(model):
            raise ModelError(
                "independent sites cannot keep a table's forbidden pairs apart; "
                "use BeliefPropagation"
            )
        result: Marginals = _mean_field(self, shape, model, init)
        return result

    def log_partition(
        self, model: AutoModel, shape: Shape, key: PRNGKeyArray | None = None
    ) -> Estimate:
        """The bound. Its gradient is the mean statistics under the approximation."""

        def solve(model: AutoModel) -> Marginals:
            return self.marginals(model, shape)

        def bound(model: AutoModel, solution: Marginals) -> Array:
            value: Array = _lower_bound(model, solution.state)
            return value

        if is_traced(model):
            return Estimate.from_iteration(*stationary_value(bound, solve, model))
        solution = solve(model)
        assert solution.log_partition is not None
        return Estimate.from_iteration(solution.log_partition, solution)


class _IndependentSites:
    """The mean-field equations of a model, in float32."""

    def __init__(self, model: AutoModel) -> None:
        natural = cast(model, "float32").natural_parameters()
        self.model = model
        self.alpha = natural.alpha
        self.couplings = NaturalParameters({}, natural.beta, natural.tables)

    def theta(self, fields: Components) -> Components:
        """θᵢ = αᵢ + hᵢ."""
        return tuple(self.alpha.get(u, 0) + h for u, h in enumerate(fields))

    def means(self, fields: Components) -> tuple[Array, ...]:
        """E[S(xᵢ)] under those parameters, and zero at absent sites."""
        means = self.model.family.mean(self.theta(fields))
        return tuple(_zero_if_absent(self.model, jnp.asarray(mean)) for mean in means)

    def induced_fields(self, means: tuple[Array, ...]) -> Components:
        """Σⱼ βᵢⱼ E[S(xⱼ)]."""
        sums = self.couplings.conditional(self.model.graph, means)
        return tuple(sums.get(u, jnp.zeros_like(mean)) for u, mean in enumerate(means))


@jax.jit
def _lower_bound(model: AutoModel, fields: Components) -> Float[Array, ""]:
    """Σᵢ Ψ(θᵢ) + mᵢ·(½ Σⱼ βᵢⱼ mⱼ − hᵢ), for any mean fields h with means m."""
    sites = _IndependentSites(model)
    means = sites.means(fields)
    induced = sites.induced_fields(means)
    correction = sum(m * (total / 2 - h) for m, total, h in zip(means, induced, fields))
    per_site = model.family.log_normalizer(sites.theta(fields)) + correction
    return _zero_if_absent(model, per_site).sum()


@functools.partial(jax.jit, static_argnames=("engine", "shape"))
def _mean_field(
    engine: MeanField, shape: Shape, model: AutoModel, init: Components | None
) -> Marginals:
    sites = _IndependentSites(model)

    def update_colour(colour: Array, fields: Components) -> Components:
        induced = sites.induced_fields(sites.means(fields))
        chosen = _has_colour(model, shape, colour)
        return tuple(jnp.where(chosen, new, old) for new, old in zip(induced, fields))

    def sweep(fields: Components) -> Components:
        _, n_colours = model.graph.colours(shape)
        swept: Components = lax.fori_loop(0, n_colours, update_colour, fields)
        return swept

    def largest_change(old: Components, new: Components) -> Array:
        changes = [
            jnp.abs(after - before).max() / (_TINY + jnp.abs(after).max())
            for before, after in zip(old, new)
        ]
        return jnp.stack(changes).max()

    if init is None:
        init = (jnp.zeros(shape, jnp.float32),) * len(model.family.names)
    fields, converged, steps = iterate(
        sweep, largest_change, init, engine.tolerance, engine.iterations
    )
    probabilities, means = site_laws(model, sites.theta(fields), shape)
    bound = _lower_bound(model, fields)
    return Marginals(
        probabilities,
        means,
        bound,
        state=fields,
        converged=converged,
        steps=steps,
        approximate=True,
    )


def site_laws(
    model: AutoModel, theta: Components, shape: Shape
) -> tuple[Float[Array, "*sites states"], Float[Array, "*sites statistics"]]:
    """The probability of each state and E[S] at every site, or zeros if it is absent.

    `shape` may have batch axes before those of the sites.
    """
    family = model.family

    def stacked(parts: Components) -> Array:
        planes = [jnp.broadcast_to(part, shape) for part in parts]
        return jnp.stack([_zero_if_absent(model, plane) for plane in planes], -1)

    # A continuous family has a single state.
    probabilities: Components = (jnp.float32(1),)
    if isinstance(family, AbstractFinite | MixedState):
        probabilities = family.probabilities(theta)
    return stacked(probabilities), stacked(family.mean(theta))


def _zero_if_absent(model: AutoModel, per_site: Array) -> Array:
    if model.graph.mask is None:
        return per_site
    return jnp.where(add_batch_axes(model.graph.mask, per_site), per_site, 0)


def _has_colour(model: AutoModel, shape: Shape, colour: Array) -> Bool[Array, "*sites"]:
    colours, _ = model.graph.colours(shape)
    return jnp.asarray(colours).astype(colour.dtype) == colour


@dataclasses.dataclass(frozen=True)
class ICM:
    """Iterated conditional modes: each site takes its best label until none changes.

    Args:
        iterations: The most sweeps.
    """

    iterations: int = 200
    guarantee: ClassVar[Guarantee] = Guarantee.MONOTONE

    def mode(
        self,
        model: AutoModel,
        shape: Shape,
        key: PRNGKeyArray | None = None,
        init: Real[AnyArray, "*sites"] | None = None,
    ) -> Mode:
        """A local optimum, from `init` or each site's best unary."""
        result: Mode = _descend(self, shape, model, init)
        return result


@functools.partial(jax.jit, static_argnames=("engine", "shape"))
def _descend(engine: ICM, shape: Shape, model: AutoModel, init: Array | None) -> Mode:
    field = LabelField.of(model, shape)
    family = finite_family(model)
    _, n_colours = model.graph.colours(shape)

    def update_colour(colour: Array, labels: Array) -> Array:
        theta = model.conditionals(field.output(labels).astype(jnp.float32))
        logits = jnp.stack(jnp.broadcast_arrays(*family.logits(theta)))
        # A site changes only for a strict gain, so that ties cannot cycle.
        gains = logits.max(0) > pick(logits, labels)
        changes = _has_colour(model, shape, colour) & gains
        return jnp.where(changes, logits.argmax(0).astype(jnp.int32), labels)

    def sweep(labels: Array) -> Array:
        swept: Array = lax.fori_loop(0, n_colours, update_colour, labels)
        return swept

    def any_change(old: Array, new: Array) -> Array:
        return (new != old).any().astype(jnp.float32)

    labels, converged, steps = iterate(
        sweep, any_change, field.start(init), 0, engine.iterations
    )
    energy = field.energy(labels)
    return Mode(field.output(labels), energy, converged=converged, steps=steps)


@dataclasses.dataclass(frozen=True)
class Annealing:
    """Gibbs sampling at a falling temperature, and then ICM.

    It starts from the result of ICM, and returns that if it stays the better.

    Args:
        sweeps: The number of Gibbs sweeps.
        hottest: The first temperature. The model itself is at 1.
        coldest: The last. Those between fall geometrically.
    """

    sweeps: int = 300
    hottest: float = 3.0
    coldest: float = 0.05
    guarantee: ClassVar[Guarantee] = Guarantee.MONOTONE

    def mode(
        self,
        model: AutoModel,
        shape: Shape,
        key: PRNGKeyArray | None = None,
        init: Real[AnyArray, "*sites"] | None = None,
    ) -> Mode:
        """A labelling that is at least as good as that of ICM."""
        if not 0 < self.coldest <= self.hottest:
            raise DataError(f"need 0 < coldest ≤ hottest: {self}")
        result: Mode = _anneal(self, shape, model, init, default_key(key))
        return result


@functools.partial(jax.jit, static_argnames=("engine", "shape"))
def _anneal(
    engine: Annealing,
    shape: Shape,
    model: AutoModel,
    init: Array | None,
    key: PRNGKeyArray,
) -> Mode:
    seed = key_words(key)

    def cool(i: Array, fields: Array) -> Array:
        progress = i / max(engine.sweeps - 1, 1)
        temperature = engine.hottest * (engine.coldest / engine.hottest) ** progress
        values = {name: value / temperature for name, value in model.params.items()}
        chains = Gibbs().start(model.holding(values), fields, None)
        return chains.sweep(fold(seed, i)).fields()

    greedy = _descend(ICM(), shape, model, init)
    one_chain = greedy.state[None].astype(jnp.float32)
    cooled = lax.fori_loop(0, engine.sweeps, cool, one_chain)
    annealed = _descend(ICM(), shape, model, cooled[0].astype(jnp.int32))
    annealed = dataclasses.replace(annealed, steps=annealed.steps + engine.sweeps)

    choose = functools.partial(jnp.where, annealed.energy <= greedy.energy)
    best: Mode = jax.tree.map(choose, annealed, greedy)
    return best
