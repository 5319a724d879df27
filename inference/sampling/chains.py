"""What every sampler provides, and the one loop that runs any of them."""

import abc
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, Self, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from mixedstate.arrays import Numeric
from mixedstate.inference.guarantee import Guarantee
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold

_BURST = 32

Observer = Callable[[AutoModel, Array], Any]
"""A function of the model and a batch of fields that returns a pytree with one leading entry per field."""


class AbstractChains(eqx.Module):
    """The state of a batch of Markov chains."""

    if TYPE_CHECKING:

        @property
        def model(self) -> AutoModel: ...

    else:
        model: eqx.AbstractVar[AutoModel]

    @abc.abstractmethod
    def fields(self) -> Array:
        """The current fields, as floats, with the chains along the first axis."""

    @abc.abstractmethod
    def sweep(self, seed: Words) -> Self:
        """Update every free site once."""

    def advance(self, seed: Words, sweeps: Numeric) -> Self:
        """Run some sweeps; their number may be traced."""
        chains, done = self, 0
        if jax.default_backend() != "cpu":
            # A loop of unknown length waits for the host at every turn, so most sweeps run in bursts.
            def burst(n: Array, chains: Self) -> Self:
                seeds = fold(seed, n * _BURST + jnp.arange(_BURST))
                return lax.scan(lambda c, words: (c.sweep(words), None), chains, seeds)[
                    0
                ]

            chains, done = (
                lax.fori_loop(0, sweeps // _BURST, burst, chains),
                sweeps // _BURST * _BURST,
            )
        moved: Self = lax.fori_loop(
            done, sweeps, lambda i, chains: chains.sweep(fold(seed, i)), chains
        )
        return moved

    def record(
        self,
        seed: Words,
        burn: Numeric,
        thin: Numeric,
        *,
        draws: int,
        observe: Observer,
        average: bool = False,
    ) -> tuple[Self, Any]:
        """Observe the chains after `burn` sweeps, and then after every `thin`, `draws` times in all.

        Returns:
            The moved chains, and the observations with axes (chain, draw, ...) or their running mean.
        """
        result: tuple[Self, Any] = _record(
            self, seed, burn, thin, draws, observe, average
        )
        return result


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _record(
    chains: AbstractChains,
    seed: Words,
    burn: Array,
    thin: Array,
    draws: int,
    observe: Observer,
    average: bool,
) -> tuple[AbstractChains, Any]:
    def look(chains: AbstractChains) -> Any:
        return observe(chains.model, chains.fields())

    def step(
        carry: tuple[AbstractChains, Any], i: Array
    ) -> tuple[tuple[AbstractChains, Any], Any]:
        chains, mean = carry
        chains = chains.advance(fold(seed, i), jnp.where(i == 0, burn, thin))
        seen = look(chains)
        if average:
            return (
                chains,
                jax.tree.map(lambda m, new: m + (new - m) / (i + 1), mean, seen),
            ), None
        return (chains, None), seen

    def zeros(leaf: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros(leaf.shape, jnp.promote_types(leaf.dtype, jnp.float32))

    start = jax.tree.map(zeros, jax.eval_shape(look, chains)) if average else None
    (chains, mean), seen = lax.scan(step, (chains, start), jnp.arange(draws))
    return chains, mean if average else jax.tree.map(
        lambda leaf: leaf.swapaxes(0, 1), seen
    )


@runtime_checkable
class Sampler(Protocol):
    """An engine for `sample`, `trace` and `impute`."""

    @property
    def guarantee(self) -> Guarantee:
        """What the engine promises."""

    @property
    def dtype(self) -> str:
        """The precision of its fields."""

    def start(
        self, model: AutoModel, fields: Array, free: Array | None
    ) -> AbstractChains:
        """Chains that begin at `fields`, shaped (chain, *sites), and change only where `free` is true."""


def whole_fields(model: AutoModel, fields: Array) -> Array:
    """The observer that keeps the fields themselves."""
    return model.family.output(fields)


def sufficient_statistics(model: AutoModel, fields: Array) -> dict[str, Array]:
    """The observer that keeps each term's statistic."""
    return OrderedDict(
        model.statistics(fields)
    )  # JAX would sort the keys of a plain one
