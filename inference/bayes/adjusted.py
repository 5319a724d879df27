"""The default engine for posteriors."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mixedstate.arrays import AnyArray, Host, detached
from mixedstate.errors import DataError, ModelError
from mixedstate.fields import Fields
from mixedstate.inference.bayes.correction import PROBES
from mixedstate.inference.bayes.likelihood import SimulatedLikelihood
from mixedstate.inference.bayes.prior import LogPrior, Prior
from mixedstate.inference.bayes.surrogate import Surrogate
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.status import Status
from mixedstate.model import AutoModel

# Chains run in blocks of this many draws, of which the first few adapt the sampler.
_BLOCK = 250
_WARM_UP_BLOCKS = 2
_MOST_THINNING = 20
# The anchor moves to the posterior mean at most this often.
_MOST_ANCHORS = 5
# The surrogate's error grows as (distance from the anchor)² / √sites, and must be
# under:
_LARGEST_ERROR = 0.04
# A log density that stands for −∞, from which a slice sampler could not move.
_EXCLUDED = -1e12


class Draws(NamedTuple):
    """What an engine for `posterior` returns.

    Attributes:
        points: The draws, in the coordinates of the prior.
        status: How far they can be trusted, if their chains have mixed.
    """

    points: Float[Host, "chains draws parameters"]
    prior: Prior
    status: Status


class Reference(NamedTuple):
    """A Gaussian that is close to the posterior, with covariance root · rootᵀ."""

    mean: Float[AnyArray, " parameters"]
    root: Float[AnyArray, "parameters parameters"]

    def adapted_to(self, points: Float[Host, "chains draws parameters"]) -> "Reference":
        """The Gaussian of some draws, shrunk toward this one by how few they are."""
        flat = points.reshape(-1, len(self.mean))
        share = len(flat) / (len(flat) + 10 * len(self.mean))
        covariance = share * np.atleast_2d(np.cov(flat.T))
        covariance += (1 - share) * self.root @ self.root.T
        return Reference(flat.mean(axis=0), np.linalg.cholesky(covariance))


@dataclasses.dataclass(frozen=True)
class AdjustedPseudoLikelihood:
    """The pseudo-likelihood, reshaped to have the likelihood's slope and curvature.

    Both come from simulated fields, at a point that is moved until it lies near the
    posterior mean. Up to 4,096 sites, simulations at further draws then correct its
    shape. BlackJAX's elliptical slice sampler draws the parameters. It needs no tuning,
    and the edges of the integrable region do not hinder it.

    Args:
        sweeps: The Gibbs sweeps between simulated fields.
        precision: The Monte Carlo error to aim for, in posterior standard deviations.
    """

    sweeps: int = 10
    precision: float = 0.03

    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def __post_init__(self) -> None:
        if self.sweeps < 1 or not self.precision > 0:
            raise DataError(f"need sweeps ≥ 1 and precision > 0, not {self}")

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
        likelihood_key, chain_key = jax.random.split(key)
        likelihood = SimulatedLikelihood(likelihood_key, model, fields, self.sweeps)
        estimator = likelihood.estimator
        prior = Prior(estimator.region, estimator.penalty, log_prior)
        anchor = likelihood.mode(prior)
        sampler = _Sampler(chain_key, prior, np.tile(anchor, (chains, 1)))

        for _ in range(_MOST_ANCHORS):
            around = likelihood.expansion(anchor, self.precision)
            sites = likelihood.completed_sites()
            surrogate = Surrogate.of(
                estimator.model, estimator.coordinates, sites, around
            )
            _, curvature = prior.slope_and_curvature(anchor)
            covariance = np.linalg.inv(around.information + curvature)
            reference = Reference(anchor, np.linalg.cholesky(covariance))
            for _ in range(_WARM_UP_BLOCKS):
                reference = sampler.warm_up(surrogate, reference)
            anchor = np.asarray(reference.mean)
            move = anchor - around.anchor
            distance = move @ around.information @ move
            is_near = distance < _LARGEST_ERROR * math.sqrt(likelihood.n_sites)
            if is_near:
                break

        if likelihood.is_small:
            flat = sampler.run(surrogate, reference).reshape(-1, len(anchor))
            probes = flat[:: len(flat) // PROBES][:PROBES]
            slopes = np.array([likelihood.slope(probe) for probe in probes])
            surrogate = surrogate.corrected(probes, slopes, np.asarray(reference.root))
            reference = sampler.warm_up(surrogate, reference)

        blocks = [sampler.run(surrogate, reference) for _ in range(-(-draws // _BLOCK))]
        points = np.concatenate(blocks, axis=1)[:, :draws]
        is_settled = is_near and around.error < 5 * self.precision
        return Draws(
            points, prior, Status.APPROXIMATE if is_settled else Status.STOPPED
        )


class _Sampler:
    """Chains of points, which go on from where they last stopped."""

    def __init__(self, key: PRNGKeyArray, prior: Prior, starts: Host) -> None:
        self._key = key
        self._prior = prior
        self._points = starts
        self._thin = 1

    def run(
        self, surrogate: Surrogate, reference: Reference
    ) -> Float[Host, "chains draws parameters"]:
        self._key, key = jax.random.split(self._key)
        with jax.enable_x64(True):
            arguments = detached((surrogate, self._prior, reference, self._points))
            points, log_densities = jax.device_get(_block(key, *arguments, self._thin))
        if (log_densities[:, -1] <= _EXCLUDED).any():
            raise ModelError(
                "the prior gives no weight to any values that suit the data, and that "
                "make the model integrable"
            )
        self._points = points[:, -1]
        return np.asarray(points)

    def warm_up(self, surrogate: Surrogate, reference: Reference) -> Reference:
        """A better reference. Slow chains also get more steps for each draw."""
        self._thin = 1
        points = self.run(surrogate, reference)
        squares = (points - points.mean(axis=(0, 1))) ** 2
        steps = np.mean(np.diff(squares, axis=1) ** 2, axis=(0, 1))
        # This is about 1 / (1 − ρ), for the squares' lag-one autocorrelation ρ.
        time = np.max(2 * squares.var(axis=(0, 1)) / np.maximum(steps, 1e-300))
        self._thin = int(np.clip(time - 1, 1, _MOST_THINNING))
        return reference.adapted_to(points)


@jax.jit
def _block(
    key: Array,
    surrogate: Surrogate,
    prior: Prior,
    reference: Reference,
    starts: Array,
    thin: Array,
) -> tuple[Float[Array, "chains draws parameters"], Float[Array, "chains draws"]]:
    """Elliptical slice sampling, in coordinates where the reference is standard."""
    import blackjax

    size = len(reference.mean)
    # A reference that is a little too wide keeps chains from sticking in a long tail.
    root = (1 + 0.4 / math.sqrt(size)) * reference.root

    def log_ratio(z: Array) -> Array:
        point = jnp.asarray(reference.mean + root @ z)
        total = prior.log_density(point) + surrogate.log_likelihood(point) + z @ z / 2
        return jnp.where(total > _EXCLUDED, total, _EXCLUDED)

    kernel = blackjax.elliptical_slice(
        log_ratio, mean=jnp.zeros(size), cov=jnp.ones(size)
    )

    def step(state: Any, step_key: Array) -> tuple[Any, Any]:
        def move(number: Array, state: Any) -> Any:
            return kernel.step(jax.random.fold_in(step_key, number), state)[0]

        state = jax.lax.fori_loop(0, thin, move, state)
        return state, state

    def chain(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        chain_key, start = inputs
        z = jax.scipy.linalg.solve_triangular(root, start - reference.mean, lower=True)
        _, states = jax.lax.scan(
            step, kernel.init(z), jax.random.split(chain_key, _BLOCK)
        )
        return reference.mean[None] + states.position @ root.T, states.logdensity

    # Under vmap, every chain would wait for the slowest one's search.
    found: tuple[Array, Array] = jax.lax.map(
        chain, (jax.random.split(key, len(starts)), starts)
    )
    return found
