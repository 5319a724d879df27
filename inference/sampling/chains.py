"""What every sampler provides, and the one loop that runs any of them."""

import abc
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeVar, cast, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree, Real

from mixedstate.arrays import AnyArray, Numeric
from mixedstate.compilation import jit_wide
from mixedstate.inference.guarantee import Engine
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold

# On an accelerator, a loop of unknown length waits for the host at every turn. Most
# sweeps therefore run in inner loops of this fixed length.
_BURST = 32

Chains = TypeVar("Chains", bound="AbstractChains")

Observer = Callable[[AutoModel, Array], PyTree]
"""Maps the model and a batch of fields to arrays with one leading entry a field."""


class AbstractChains(eqx.Module):
    """The state of a batch of Markov chains."""

    # To a type checker this is read-only, so that a field or a property may serve.
    if TYPE_CHECKING:

        @property
        def model(self) -> AutoModel: ...

    else:
        model: eqx.AbstractVar[AutoModel]

    @abc.abstractmethod
    def fields(self) -> Float[Array, "chains *field"]:
        """The current fields, as floats."""

    @abc.abstractmethod
    def sweep(self: Chains, seed: Words) -> Chains:
        """Update every free site once."""

    def advance(self: Chains, seed: Words, sweeps: Numeric) -> Chains:
        """Run some sweeps. Their number may be traced."""

        def one_sweep(i: Array, chains: Chains) -> Chains:
            return chains.sweep(fold(seed, i))

        def one_burst(n: Array, chains: Chains) -> Chains:
            seeds = fold(seed, n * _BURST + jnp.arange(_BURST, dtype=n.dtype))
            chains, _ = lax.scan(lambda c, words: (c.sweep(words), None), chains, seeds)
            return chains

        chains = self
        done: Numeric = 0
        if jax.default_backend() != "cpu":
            n_bursts = sweeps // _BURST
            chains = lax.fori_loop(0, n_bursts, one_burst, chains)
            done = n_bursts * _BURST
        advanced: Chains = lax.fori_loop(done, sweeps, one_sweep, chains)
        return advanced

    def record(
        self: Chains,
        seed: Words,
        burn: Numeric,
        thin: Numeric,
        *,
        draws: int,
        observe: Observer,
        average: bool = False,
    ) -> tuple[Chains, PyTree]:
        """Observe the chains `draws` times: after `burn` sweeps, then every `thin`.

        Returns:
            The moved chains, and the observations with axes (chain, draw, ...). With
            `average`, their mean over the draws takes their place.
        """
        chains, observations = _record(self, seed, burn, thin, draws, observe, average)
        return cast(Chains, chains), observations


@functools.partial(jit_wide, static_argnames=("draws", "observe", "average"))
def _record(
    chains: AbstractChains,
    seed: Words,
    burn: Array,
    thin: Array,
    draws: int,
    observe: Observer,
    average: bool,
) -> tuple[AbstractChains, PyTree]:
    def observation(chains: AbstractChains) -> PyTree:
        return observe(chains.model, chains.fields())

    def move(chains: AbstractChains, draw: Array) -> AbstractChains:
        # The burn-in shares the loop, so that the sweep is compiled only once.
        return chains.advance(fold(seed, draw), jnp.where(draw == 0, burn, thin))

    def keep_each(chains: AbstractChains, draw: Array) -> tuple[AbstractChains, PyTree]:
        chains = move(chains, draw)
        return chains, observation(chains)

    def keep_mean(
        carry: tuple[AbstractChains, PyTree], draw: Array
    ) -> tuple[tuple[AbstractChains, PyTree], None]:
        chains, mean = carry
        chains = move(chains, draw)
        update = functools.partial(_running_mean, draw + 1)
        return (chains, jax.tree.map(update, mean, observation(chains))), None

    if average:
        zeros = jax.tree.map(_float_zeros, jax.eval_shape(observation, chains))
        (chains, mean), _ = lax.scan(keep_mean, (chains, zeros), jnp.arange(draws))
        return chains, mean
    chains, by_draw = lax.scan(keep_each, chains, jnp.arange(draws))
    return chains, jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), by_draw)


def _running_mean(count: Array, mean: Array, new: Numeric) -> Array:
    """The mean of `count` values, from that of all but the newest."""
    return mean + (jnp.asarray(new, mean.dtype) - mean) / count.astype(mean.dtype)


def _float_zeros(like: jax.ShapeDtypeStruct) -> Array:
    """Zeros in which to average observations, which may be integers or flags."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.zeros(like.shape, jnp.promote_types(like.dtype, jnp.float32))


@runtime_checkable
class Sampler(Engine, Protocol):
    """An engine for `sample`, `trace` and `impute`."""

    @property
    def dtype(self) -> str:
        """The precision of its fields."""

    def start(
        self,
        model: AutoModel,
        fields: Real[AnyArray, "chains *field"],
        free: Bool[AnyArray, "#chains *sites"] | None,
    ) -> AbstractChains:
        """Chains that begin at `fields`, and change only where `free` is true."""


def whole_fields(
    model: AutoModel, fields: Float[Array, "chains *field"]
) -> Real[Array, "chains *field"]:
    """The observer that keeps the fields themselves."""
    return model.family.output(fields)


def sufficient_statistics(
    model: AutoModel, fields: Float[Array, "chains *field"]
) -> dict[str, Array]:
    """The observer that keeps each term's statistic."""
    # JAX would sort the keys of a plain dictionary.
    return OrderedDict(model.statistics(fields))


def statistic_totals(
    model: AutoModel, fields: Float[Array, "chains *field"]
) -> Float[Array, "chains statistics"]:
    """The observer that keeps Σᵢ S(xᵢ), in which a sampler's slow modes show."""
    statistics = model.family.site_statistics(fields)
    totals = [jnp.reshape(s, (len(fields), -1)).sum(1) for s in statistics]
    return jnp.stack(totals, axis=1)


def pair_log_density(
    model: AutoModel, fields: Float[Array, "chains *field"]
) -> Float[Array, " chains"]:
    """The observer that keeps Σᵢⱼ S(xᵢ)ᵀ βᵢⱼ S(xⱼ), the couplings' log density."""
    return -model.edge_potentials(fields).reshape(len(fields), -1).sum(1)


@jit_wide
def advance(
    chains: AbstractChains, seed: Words, sweeps: Array
) -> tuple[AbstractChains, Float[Array, "chains *field"]]:
    """The chains after some sweeps, and their fields."""
    chains = chains.advance(seed, sweeps)
    return chains, chains.fields()
