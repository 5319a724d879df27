"""Parallel tempering over the strength of the couplings."""

import dataclasses
from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from mixedstate.errors import DataError
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.sampling.chains import AbstractChains
from mixedstate.inference.sampling.gibbs import Gibbs, GibbsChains
from mixedstate.inference.sampling.layout import numbered
from mixedstate.model import AutoModel
from mixedstate.noise import Noise, Words, fold


@dataclasses.dataclass(frozen=True)
class ParallelTempering:
    """Gibbs on replicas with ever weaker couplings, which trade places and so cross between phases.

    Weakening the couplings keeps a model integrable. The replicas needed grow as √sites.

    Args:
        replicas: How many each chain has.
        weakest: The factor on the couplings of the last one.
        dtype: The precision.
    """

    replicas: int = 16
    weakest: float = 0.0
    dtype: str = "float32"
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def __post_init__(self) -> None:
        if self.replicas < 2 or not 0 <= self.weakest < 1:
            raise DataError(
                f"need replicas ≥ 2 and 0 ≤ weakest < 1, not {self.replicas} and {self.weakest}"
            )

    def start(
        self, model: AutoModel, fields: Array, free: Array | None
    ) -> "TemperedChains":
        """Chains whose replicas all begin at `fields`."""
        free = (
            free
            if free is None or len(free) == 1
            else jnp.repeat(free, self.replicas, axis=0)
        )
        gibbs = Gibbs(self.dtype).start(
            model, jnp.repeat(fields, self.replicas, axis=0), free
        )
        ladder = (
            1
            - (1 - self.weakest)
            * jnp.linspace(0, 1, self.replicas, dtype=self.dtype) ** 1.5
        )
        holders = jnp.tile(jnp.arange(self.replicas), (len(fields), 1))
        return TemperedChains(gibbs, ladder, holders, jnp.int32(0))


class TemperedChains(AbstractChains):
    """Replicas that swap their rungs rather than their fields. `holders[c, r]` is on rung r of chain c."""

    gibbs: GibbsChains
    ladder: Array
    holders: Array
    parity: Array

    @property
    def model(self) -> AutoModel:
        return self.gibbs.model

    def fields(self) -> Array:
        chains, replicas = self.holders.shape
        return self.gibbs.fields()[jnp.arange(chains) * replicas + self.holders[:, 0]]

    def sweep(self, seed: Words) -> Self:
        gibbs = self.gibbs.sweep(
            fold(seed, 0), heat=self.ladder[jnp.argsort(self.holders)].ravel()
        )
        gain = pair_log_density(self.model, gibbs.fields()).reshape(self.holders.shape)
        gain, rungs = (
            jnp.take_along_axis(gain, self.holders, 1),
            jnp.arange(len(self.ladder)),
        )
        partner = jnp.clip(
            jnp.where(rungs % 2 == self.parity, rungs + 1, rungs - 1), 0, len(rungs) - 1
        )
        chance = Noise(fold(seed, 1), numbered(gain.shape), gain.dtype).uniform()[
            :, jnp.minimum(rungs, partner)
        ]
        swap = jnp.log(chance) < (self.ladder - self.ladder[partner]) * (
            gain[:, partner] - gain
        )
        return type(self)(
            gibbs,
            self.ladder,
            jnp.where(swap, self.holders[:, partner], self.holders),
            1 - self.parity,
        )


def pair_log_density(model: AutoModel, fields: Array) -> Array:
    """The part of each field's log density that the couplings contribute."""
    return -model.edge_potentials(fields).reshape(len(fields), -1).sum(1)
