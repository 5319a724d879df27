"""Parallel tempering over the strength of the couplings."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Real

from mixedstate.arrays import AnyArray
from mixedstate.errors import DataError
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.sampling.chains import AbstractChains, pair_log_density
from mixedstate.inference.sampling.gibbs import Gibbs, GibbsChains
from mixedstate.inference.sampling.layout import numbered
from mixedstate.model import AutoModel
from mixedstate.noise import Noise, Words, fold


class TemperedChains(AbstractChains):
    """Replicas that exchange their rungs on a ladder, so that no field has to move.

    Attributes:
        gibbs: All replicas of all chains, chain after chain.
        ladder: The factor on the couplings at each rung. The first is 1.
        replica_at: Which of each chain's replicas is on each rung.
        parity: Whether even or odd rungs next try to swap with the following one.
    """

    gibbs: GibbsChains
    ladder: Float[Array, " rungs"]
    replica_at: Int[Array, "chains rungs"]
    parity: Int[Array, ""]

    @property
    def model(self) -> AutoModel:
        return self.gibbs.model

    def fields(self) -> Float[Array, "chains *field"]:
        n_chains, n_rungs = self.replica_at.shape
        on_first_rung = jnp.arange(n_chains) * n_rungs + self.replica_at[:, 0]
        return self.gibbs.fields()[on_first_rung]

    def sweep(self, seed: Words) -> "TemperedChains":
        rung_of_replica = jnp.argsort(self.replica_at)
        scales = self.ladder[rung_of_replica].ravel()
        gibbs = self.gibbs.sweep(fold(seed, 0), coupling_scale=scales)
        replica_at = self._swapped(fold(seed, 1), gibbs.fields())
        return TemperedChains(gibbs, self.ladder, replica_at, 1 - self.parity)

    def _swapped(self, seed: Words, fields: Array) -> Int[Array, "chains rungs"]:
        """One round of Metropolis swaps between neighbouring rungs.

        Rungs with factors t and t′, whose replicas have pair log densities U and U′,
        swap with probability min(1, exp((t − t′)(U′ − U))).
        """
        by_replica = pair_log_density(self.model, fields).reshape(self.replica_at.shape)
        by_rung = jnp.take_along_axis(by_replica, self.replica_at, 1)

        rungs = jnp.arange(len(self.ladder), dtype=self.parity.dtype)
        partner = jnp.where(rungs % 2 == self.parity, rungs + 1, rungs - 1)
        partner = jnp.clip(partner, 0, len(rungs) - 1)
        scale_gap = self.ladder - self.ladder[partner]
        log_ratio = scale_gap[None] * (by_rung[:, partner] - by_rung)

        # Both partners read the same random number, so they reach the same decision.
        uniform = Noise(seed, numbered(by_rung.shape), by_rung.dtype).uniform()
        accepted = jnp.log(uniform[:, jnp.minimum(rungs, partner)]) < log_ratio
        return jnp.where(accepted, self.replica_at[:, partner], self.replica_at)


@dataclasses.dataclass(frozen=True)
class ParallelTempering:
    """Gibbs on replicas with ever weaker couplings, which swap and so cross phases.

    Weakening the couplings keeps a model integrable. The number of replicas that is
    needed grows as the square root of the number of sites.

    Args:
        replicas: How many each chain has.
        weakest: The factor on the couplings of the last one.
        dtype: The precision.
        spacing: The factor falls from 1 as this power of the replica's number. Above 1
            the replicas crowd near the model itself.
    """

    replicas: int = 16
    weakest: float = 0.0
    dtype: str = "float32"
    spacing: float = 1.5
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def __post_init__(self) -> None:
        if self.replicas < 2 or not 0 <= self.weakest < 1:
            raise DataError(
                "need replicas ≥ 2 and 0 ≤ weakest < 1, "
                f"not {self.replicas} and {self.weakest}"
            )
        if not self.spacing > 0:
            raise DataError(f"spacing must be positive, not {self.spacing}")

    def start(
        self,
        model: AutoModel,
        fields: Real[AnyArray, "chains *field"],
        free: Bool[AnyArray, "#chains *sites"] | None,
    ) -> TemperedChains:
        """Chains whose replicas all begin at `fields`."""
        if free is not None and len(free) > 1:
            free = jnp.repeat(free, self.replicas, axis=0)
        replicated = jnp.repeat(fields, self.replicas, axis=0)
        gibbs = Gibbs(self.dtype).start(model, replicated, free)

        position = jnp.linspace(0, 1, self.replicas, dtype=self.dtype)
        ladder = 1 - (1 - self.weakest) * position**self.spacing
        replica_at = jnp.tile(jnp.arange(self.replicas), (len(fields), 1))
        return TemperedChains(gibbs, ladder, replica_at, jnp.int32(0))
