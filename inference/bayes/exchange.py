"""The exchange algorithm (Murray, Ghahramani and MacKay 2006)."""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mixedstate.arrays import AnyArray, detached
from mixedstate.errors import ConvergenceError, DataError, ModelError
from mixedstate.fields import Fields
from mixedstate.inference.bayes.adjusted import AdjustedPseudoLikelihood, Draws
from mixedstate.inference.bayes.prior import LogPrior, Prior
from mixedstate.inference.fitting.simulated import observed_statistics
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.progress import Progress
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.inference.sampling.replicated import probed_sweeps
from mixedstate.inference.status import Status
from mixedstate.model import AutoModel
from mixedstate.noise import key_words

# Chains run in blocks of this many draws. The first block is their warm-up.
_BLOCK = 50
# The draws of the adjusted pseudo-likelihood that shape the proposal.
_PILOT_DRAWS = 500
# A step is this many posterior standard deviations, over √parameters. The usual 2.38 is
# divided by √2, because the auxiliary field doubles the variance of the log ratio.
_STEP = 1.7


@dataclasses.dataclass(frozen=True)
class Exchange:
    """The reference engine: a random walk in which a simulated field cancels Z.

    It is exact if that field is an exact draw. Each proposal costs a Gibbs run from the
    data, so it suits fields of up to a few thousand sites, and takes no missing values.

    Args:
        sweeps: The length of that run. By default it is twice what chains need to
            forget their start, at the posterior mean.
        thin: The proposals between draws. By default, two for each parameter.
    """

    sweeps: int | None = None
    thin: int | None = None

    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def __post_init__(self) -> None:
        if any(count is not None and count < 1 for count in (self.sweeps, self.thin)):
            raise DataError(f"the settings of {self} must be at least 1")

    def posterior(
        self,
        key: PRNGKeyArray,
        model: AutoModel,
        fields: Fields,
        log_prior: LogPrior | None,
        chains: int,
        draws: int,
    ) -> Draws:
        """Draw the free terms of a model, given checked data."""
        if fields.missing is not None:
            raise ModelError(
                "Exchange takes no missing values; AdjustedPseudoLikelihood does"
            )
        pilot_key, probe_key, chain_key = jax.random.split(key, 3)
        pilot, prior, _ = AdjustedPseudoLikelihood().posterior(
            pilot_key, model, fields, log_prior, chains, _PILOT_DRAWS
        )
        flat = pilot.reshape(-1, pilot.shape[-1])
        size = flat.shape[1]
        root = np.linalg.cholesky(np.atleast_2d(np.cov(flat.T)))
        walk = _Walk(
            prior,
            np.asarray(fields.values, float),
            np.asarray(fields.observed),
            fields.present,
            _STEP / math.sqrt(size) * root,
        )
        sweeps = self.sweeps or _settling(probe_key, prior, flat.mean(axis=0), fields)
        thin = self.thin or 2 * size

        progress = Progress("Exchange algorithm")
        blocks = [pilot]
        keys = jax.random.split(chain_key, 1 + math.ceil(draws / _BLOCK))
        for number, block_key in enumerate(keys):
            progress.report(f"draw {number * _BLOCK:,} of {draws:,}")
            with jax.enable_x64(True):
                starts = blocks[-1][:, -1].copy()
                block = _block(block_key, detached(walk), starts, sweeps, thin)
                blocks.append(np.asarray(block))
        points = np.concatenate(blocks[2:], axis=1)[:, :draws]
        return Draws(points, prior, Status.CONVERGED)


def _settling(key: PRNGKeyArray, prior: Prior, point: AnyArray, fields: Fields) -> int:
    region = prior.region
    values = region.coordinates.free.unflatten(region.coordinates.rounded_values(point))
    sweeps = probed_sweeps(
        key_words(key), region.model.holding(values), fields.shape, Gibbs()
    )
    if sweeps is None:
        raise ConvergenceError(
            "the fitted field has several phases, so Gibbs cannot draw the auxiliary "
            "fields exactly. Pass Exchange(sweeps=...) to stay in the data's phase."
        )
    return 2 * sweeps


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Walk:
    """The data, and a root of the covariance of a step."""

    prior: Prior
    values: Float[AnyArray, "replicates ..."]
    free: Bool[AnyArray, "replicates *sites"]
    present: Bool[AnyArray, "replicates *sites"] | None
    root: Float[AnyArray, "parameters parameters"]

    def model_at(self, point: Array) -> AutoModel:
        model = self.prior.region.model.holding(self.prior.values(point))
        return model.explicit(self.free.shape[1:], self.present)

    def log_ratio(self, model: AutoModel, simulated: Array) -> Array:
        """log p(data) − log p(simulated), in which Z cancels."""
        of_data = observed_statistics(model, self.values, self.present)
        of_simulated = observed_statistics(model, simulated.astype(float), self.present)
        total = jnp.zeros(())
        for term in model.terms:
            difference = (of_data[term.name] - of_simulated[term.name]).sum(axis=0)
            assert term.value is not None
            total += jnp.sum(jnp.where(difference == 0, 0, term.value * difference))
        return total

    def step(self, key: Array, point: Array, sweeps: Array) -> Array:
        from blackjax.mcmc.proposal import static_binomial_sampling

        move_key, field_key, accept_key = jax.random.split(key, 3)
        proposal = point + self.root @ jax.random.normal(move_key, point.shape)
        of_priors = self.prior.log_density(proposal) - self.prior.log_density(point)
        # A proposal outside the prior is sure to fail, and has no law to simulate.
        proposed = self.model_at(jnp.where(of_priors > -jnp.inf, proposal, point))
        chains = Gibbs().start(proposed, self.values, self.free)
        simulated = chains.advance(key_words(field_key), sweeps).fields()
        log_acceptance = (
            of_priors
            + self.log_ratio(proposed, simulated)
            - self.log_ratio(self.model_at(point), simulated)
        )
        chosen: Array
        chosen, _ = static_binomial_sampling(
            accept_key, log_acceptance, point, proposal
        )
        return chosen


@jax.jit
def _block(
    key: Array, walk: _Walk, starts: Array, sweeps: Array, thin: Array
) -> Float[Array, "chains draws parameters"]:
    def next_draw(point: Array, draw_key: Array) -> tuple[Array, Array]:
        def step(number: Array, point: Array) -> Array:
            return walk.step(jax.random.fold_in(draw_key, number), point, sweeps)

        point = jax.lax.fori_loop(0, thin, step, point)
        return point, point

    def chain(chain_key: Array, start: Array) -> Array:
        _, points = jax.lax.scan(next_draw, start, jax.random.split(chain_key, _BLOCK))
        return points

    return jax.vmap(chain)(jax.random.split(key, len(starts)), starts)
