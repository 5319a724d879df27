"""The partition function."""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mixedstate import limits
from mixedstate.arrays import Host, Shape, default_key, detached
from mixedstate.errors import ModelError
from mixedstate.families.mixed import MixedState
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.restriction import existing
from mixedstate.inference.results import Estimate
from mixedstate.inference.sampling.burn_in import converge
from mixedstate.inference.sampling.chains import AbstractChains
from mixedstate.inference.sampling.gibbs import Gibbs, GibbsChains
from mixedstate.inference.sampling.starts import initial_fields
from mixedstate.inference.sampling.tempering import pair_log_density
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold, key_words

_WINDOW_SITES = 512


@runtime_checkable
class Normaliser(Protocol):
    """An engine for `log_partition`."""

    @property
    def guarantee(self) -> Guarantee:
        """What the engine promises."""

    def log_partition(
        self, model: AutoModel, shape: Shape, key: Array | None
    ) -> Estimate:
        """log Z of a checked model."""


def log_partition(
    model: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    engine: Normaliser | None = None,
    key: Array | None = None,
) -> Estimate:
    """log Z of the whole field, with its standard error.

    Args:
        model: A model with all its values set.
        shape: The shape of the sites, unless the model fixes it.
        engine: By default `ClampedSite()` where it applies, and otherwise `ThermodynamicIntegration()`.
        key: A random key, for engines that draw.
    """
    sites = model.resolve_shape(shape)
    model.require_integrable(sites)
    if engine is None:
        engine = (
            ClampedSite()
            if ClampedSite.suits(model, sites)
            else ThermodynamicIntegration()
        )
    return engine.log_partition(model, sites, key)


@dataclasses.dataclass(frozen=True)
class ClampedSite:
    """log Z = −Σᵢ log P(xᵢ is the reference atom | all earlier sites are), each found by Gibbs.

    On a large 1-D or 2-D lattice with shared terms, every site is matched to one in a 14×28 window
    that is as far from each boundary, so the cost does not grow with the size. The error of ignoring
    longer ranges is not in the standard error; on the published motion textures it is below 0.002 a site.

    Args:
        sweeps: How many sweeps are averaged.
        chains: The total number of chains, shared among the sites by how many each stands for.
    """

    sweeps: int = 1000
    chains: int = 1024
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    @staticmethod
    def suits(model: AutoModel, shape: Shape) -> bool:
        """Whether the estimator applies."""
        graph = model.graph
        if (
            not isinstance(model.family, MixedState)
            or math.prod(shape) <= _WINDOW_SITES
        ):
            return isinstance(model.family, MixedState)
        regular = (
            isinstance(graph, Lattice)
            and max(graph.reach) <= 2
            and (not graph.periodic or min(shape) >= 28)
        )
        return regular and model.homogeneous and graph.mask is None and len(shape) <= 2

    def log_partition(
        self, model: AutoModel, shape: Shape, key: Array | None = None
    ) -> Estimate:
        """The estimate."""
        if not self.suits(model, shape):
            raise ModelError(
                f"ClampedSite needs a MixedState family, on at most {_WINDOW_SITES} sites or on an unmasked "
                "1-D or 2-D lattice with shared terms and short edges; use ThermodynamicIntegration"
            )
        model, counts = _window(model, shape)
        sites = np.flatnonzero(counts)
        weights = counts.ravel()[sites]
        repeats = np.maximum(2, np.round(self.chains * weights / weights.sum())).astype(
            int
        )
        targets = np.repeat(sites, repeats)
        free = (np.arange(counts.size) >= targets[:, None]).reshape(-1, *counts.shape)
        seed = key_words(default_key(key))
        fields = initial_fields(fold(seed, 0), model, free.shape, "half", "float32")
        fields = jnp.where(model.family.per_event(free), fields, model.family.vacant)
        chains, _ = converge(
            Gibbs().start(model, fields, jnp.asarray(free)), fold(seed, 1)
        )
        rho = np.asarray(
            _mean_atom_probability(chains, fold(seed, 2), self.sweeps // 2, targets),
            float,
        )
        groups = np.split(rho, np.cumsum(repeats)[:-1])
        means, variances = np.array(
            [(g.mean(), g.var(ddof=1) / len(g)) for g in groups]
        ).T
        relative = variances / means**2
        return Estimate(
            float(-weights @ (np.log(means) + relative / 2)),
            float(np.sqrt(weights**2 @ relative)),
        )


def _window(model: AutoModel, shape: Shape) -> tuple[AutoModel, Host]:
    """The model to simulate, and how many of the real sites each of its sites stands for."""
    if math.prod(shape) <= _WINDOW_SITES:
        return model, existing(model, shape).astype(int)
    assert isinstance(model.graph, Lattice)
    sides = np.minimum(shape, (14, 28)[-len(shape) :])
    if model.graph.periodic:
        counts = np.zeros(sides, int)  # every site of a large torus is in the bulk
        counts[(0,) * (len(shape) - 1) + (13,)] = math.prod(shape)
        return model.on(Lattice(model.graph.offsets)), counts
    per_axis = [np.ones(side, int) for side in sides]
    for axis, (n, side) in enumerate(zip(shape, sides)):
        # Earlier rows are all clamped, so only the distance to the last row matters.
        per_axis[axis][0 if axis == 0 else min(13, side - 1)] += n - side
    return model, per_axis[0] if len(shape) == 1 else np.outer(*per_axis)


@jax.jit
def _mean_atom_probability(
    chains: AbstractChains, seed: Words, draws: Array, targets: Array
) -> Array:
    def step(
        i: Array, carry: tuple[AbstractChains, Array]
    ) -> tuple[AbstractChains, Array]:
        chains, total = carry[0].advance(fold(seed, i), 2), carry[1]
        theta = [
            t.reshape(len(targets), -1)[jnp.arange(len(targets)), targets]
            for t in chains.model.conditionals(chains.fields())
        ]
        return chains, total + jnp.exp(
            -chains.model.family.log_normalizer(tuple(theta))
        )

    return (
        jax.lax.fori_loop(
            0, draws, step, (chains, jnp.zeros(len(targets), jnp.float32))
        )[1]
        / draws
    )  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True)
class ThermodynamicIntegration:
    """Integrates d log Z/dt as the couplings are scaled by t from 0 to 1. It suits any model.

    The standard error includes that of the quadrature, which matters when the path crosses a phase
    transition.

    Args:
        nodes: The number of values of t, less than a power of two by one.
        sweeps: How many sweeps are averaged; by default fewer on a large field, which averages itself.
    """

    nodes: int = 31
    sweeps: int | None = None
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def log_partition(
        self, model: AutoModel, shape: Shape, key: Array | None = None
    ) -> Estimate:
        """The estimate."""
        size, seed = math.prod(shape), key_words(default_key(key))
        repeats = int(np.clip(2**14 // size, 2, 32))
        limits.require(size * repeats * self.nodes, limits.SITES, "sites in all chains")
        heat, weights = _rule(self.nodes | 1)
        fields = initial_fields(
            fold(seed, 0), model, (len(heat) * repeats, *shape), "half", "float32"
        )
        chains: AbstractChains = _Heated(
            Gibbs().start(model, fields, None), jnp.repeat(jnp.float32(heat), repeats)
        )
        chains, burned = converge(chains, fold(seed, 1))
        sweeps = self.sweeps or max(int(np.clip(2**22 // size, 64, 2048)), burned // 2)
        _, gains = chains.record(
            fold(seed, 2), 2, max(sweeps // 64, 1), draws=64, observe=pair_log_density
        )
        gains = np.asarray(gains, float).mean(1).reshape(len(heat), repeats)
        means, variances = gains.mean(1), gains.var(1, ddof=1) / repeats
        change = weights.copy()
        change[1::2] -= _rule(len(heat) // 2)[1]
        quadrature = max((change @ means) ** 2 - 4 * change**2 @ variances, 0.0)
        value = independent_log_partition(model, shape) + weights @ means
        return Estimate(float(value), math.sqrt(weights**2 @ variances + quadrature))


def independent_log_partition(model: AutoModel, shape: Shape) -> float:
    """log Z with the couplings switched off."""
    with jax.enable_x64(True):
        alpha = detached(model).natural_parameters().alpha
        theta = tuple(
            jnp.asarray(alpha.get(u, 0.0), float)
            for u in range(len(model.family.names))
        )
        return float(
            np.broadcast_to(model.family.log_normalizer(theta), shape)[
                existing(model, shape)
            ].sum()
        )


def _rule(count: int) -> tuple[Host, Host]:
    """Fejér's nested rule on (0, 1), crowded toward 1, where a nearly critical model changes fastest."""
    angles, odd = (
        np.pi * np.arange(1, count + 1) / (count + 1),
        np.arange(1, count + 1, 2),
    )
    weights = (
        2 * np.sin(angles) / (count + 1) * (np.sin(np.outer(angles, odd)) / odd).sum(1)
    )
    rest = (1 + np.cos(angles)) / 2
    return 1 - rest**2, weights * 2 * rest


class _Heated(AbstractChains):
    gibbs: GibbsChains
    heat: Array

    @property
    def model(self) -> AutoModel:
        return self.gibbs.model

    def fields(self) -> Array:
        return self.gibbs.fields()

    def sweep(self, seed: Words) -> Self:
        return type(self)(self.gibbs.sweep(seed, heat=self.heat), self.heat)
