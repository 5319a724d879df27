"""log Z by thermodynamic integration.

With the couplings scaled by t, d log Z / dt is the mean of the pair log density
U = Σᵢⱼ S(xᵢ)ᵀ βᵢⱼ S(xⱼ). At t = 0 the sites are independent, so

    log Z = Σᵢ Ψ(αᵢ) + ∫ Eₜ[U] dt, from t = 0 to 1.
"""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mixedstate import limits
from mixedstate.arrays import Host, Shape, default_key, detached
from mixedstate.inference.budget import Budget
from mixedstate.inference.divergences import Simulation
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.restriction import existing
from mixedstate.inference.results import Estimate
from mixedstate.inference.sampling.burn_in import BurnIn
from mixedstate.inference.sampling.chains import AbstractChains, pair_log_density
from mixedstate.inference.sampling.gibbs import Gibbs, GibbsChains
from mixedstate.inference.sampling.starts import initial_fields
from mixedstate.inference.tracing import on_host
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold, key_words

# Two quadrature rules differ by chance too. Only what lies beyond this many standard
# errors counts as the error of the quadrature.
_NOISE_ALLOWANCE = 2

_CHAINS = Budget(sites=2**14, least=2, most=32)
_SWEEPS = Budget(sites=2**22, least=64, most=2048)


@dataclasses.dataclass(frozen=True)
class ThermodynamicIntegration:
    """Integrates d log Z / dt as the couplings are scaled by t from 0 to 1.

    It suits any model. The standard error includes that of the quadrature, which
    matters when the path crosses a phase transition.

    Args:
        nodes: The number of values of t, less than a power of two by one.
        sweeps: How many sweeps are averaged. By default `default_sweeps` decides, but
            they are at least half as many as the burn-in took.
        draws: How many evenly spaced fields those sweeps contribute.
        chains: How many independent chains run at each node: 2 to 32 by default.
        default_sweeps: It gives 64 sweeps, and up to 2,048 on a small field.
        burn_in: The test of convergence.
        gradient: Simulates the mean statistics for a derivative.
    """

    nodes: int = 31
    sweeps: int | None = None
    draws: int = 64
    chains: Budget = _CHAINS
    default_sweeps: Budget = _SWEEPS
    burn_in: BurnIn = dataclasses.field(default_factory=BurnIn)
    gradient: Simulation = dataclasses.field(default_factory=Simulation)
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def log_partition(
        self, model: AutoModel, shape: Shape, key: PRNGKeyArray | None = None
    ) -> Estimate:
        """The estimate."""
        n_chains = self.chains.count(shape)
        n_sites = math.prod(shape) * n_chains * self.nodes
        limits.require(n_sites, limits.SITES, "sites in all chains")
        # With an odd number of nodes, every second one forms a coarser rule.
        n_nodes = 2 * (self.nodes // 2) + 1
        scales, weights = _quadrature_rule(n_nodes)
        with on_host(self, (model, key)):
            slopes = self._simulate(model, shape, scales, n_chains, key)
            uncoupled = _uncoupled_log_partition(model, shape)

        means = slopes.mean(1)
        variances = slopes.var(1, ddof=1) / n_chains
        monte_carlo_variance = weights**2 @ variances

        _, coarse_weights = _quadrature_rule(n_nodes // 2)
        weight_gaps = weights.copy()
        weight_gaps[1::2] -= coarse_weights
        squared_gap = (weight_gaps @ means) ** 2
        chance = _NOISE_ALLOWANCE**2 * weight_gaps**2 @ variances
        stderr = math.sqrt(monte_carlo_variance + max(squared_gap - chance, 0.0))
        return Estimate(float(uncoupled + weights @ means), stderr)

    def mean_statistics(
        self, model: AutoModel, shape: Shape, key: PRNGKeyArray
    ) -> dict[str, Float[Host, "chains ..."]]:
        """Independent estimates of the gradient of log Z."""
        return self.gradient.mean_statistics(model, shape, key)

    def _simulate(
        self,
        model: AutoModel,
        shape: Shape,
        scales: Float[Host, " nodes"],
        n_chains: int,
        key: PRNGKeyArray | None,
    ) -> Float[Host, "nodes chains"]:
        """The mean pair log density in each chain at each scale of the couplings."""
        seed = key_words(default_key(key))
        batch_shape = (len(scales) * n_chains, *shape)
        fields = initial_fields(fold(seed, 0), model, batch_shape, "half", "float32")
        chains = _ScaledChains(
            Gibbs().start(model, fields, None),
            jnp.repeat(jnp.asarray(scales, jnp.float32), n_chains),
        )
        chains, burn_in_sweeps = self.burn_in.run(chains, fold(seed, 1))

        default = max(self.default_sweeps.count(shape), burn_in_sweeps // 2)
        thin = max((self.sweeps or default) // self.draws, 1)
        _, recorded = chains.record(
            fold(seed, 2), burn=2, thin=thin, draws=self.draws, observe=pair_log_density
        )
        by_chain: Host = np.asarray(recorded, float).mean(1)
        return by_chain.reshape(len(scales), n_chains)


class _ScaledChains(AbstractChains):
    """Gibbs chains that each have their own factor on the couplings."""

    gibbs: GibbsChains
    coupling_scale: Float[Array, " chains"]

    @property
    def model(self) -> AutoModel:
        return self.gibbs.model

    def fields(self) -> Float[Array, "chains *field"]:
        return self.gibbs.fields()

    def sweep(self, seed: Words) -> "_ScaledChains":
        gibbs = self.gibbs.sweep(seed, coupling_scale=self.coupling_scale)
        return _ScaledChains(gibbs, self.coupling_scale)


def _uncoupled_log_partition(model: AutoModel, shape: Shape) -> float:
    """Σᵢ Ψ(αᵢ), which is log Z with the couplings switched off."""
    family = model.family
    with jax.enable_x64(True):
        alpha = detached(model).natural_parameters().alpha
        theta = [
            jnp.asarray(alpha.get(u, 0.0), float) for u in range(len(family.names))
        ]
        per_site = np.broadcast_to(family.log_normalizer(tuple(theta)), shape)
    return float(per_site[existing(model, shape)].sum())


def _quadrature_rule(
    n_nodes: int,
) -> tuple[Float[Host, " nodes"], Float[Host, " nodes"]]:
    """The nodes and weights of Fejér's second rule on (0, 1), crowded toward 1.

    The rule is applied in u, where t = 1 − u², because a nearly critical model changes
    fastest near t = 1.
    """
    angles = np.pi * np.arange(1, n_nodes + 1) / (n_nodes + 1)
    odd = np.arange(1, n_nodes + 1, 2)
    series = (np.sin(np.outer(angles, odd)) / odd).sum(1)
    weights = 2 * np.sin(angles) / (n_nodes + 1) * series
    u = (1 + np.cos(angles)) / 2
    return 1 - u**2, weights * 2 * u
