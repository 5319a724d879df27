"""What a long record says about each station and each pair of them.

Gauges differ in their climate and in the hour at which they are read, and no function
of distance knows that.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri
from jaxtyping import Array, Float

from mixedstate.arrays import Host, detached
from mixedstate.inference.latent.covariances import among_places
from mixedstate.inference.latent.propagation import Normal
from mixedstate.inference.latent.readings import Readings
from mixedstate.latent.field import LatentField
from mixedstate.latent.marginal import FAR, Marginal
from mixedstate.noise import Noise

# A station gets its own marginal from this many readings.
_LEAST_READINGS = 365
# Only the latest readings count, up to ten years of days. More would add little
# precision, and stations change.
_MOST_READINGS = 3650
# The covariance of each pair is learnt for up to this many stations.
_MOST_STATIONS = 256
_ITERATIONS = 60
_SHARES = np.linspace(0, 1, 11).tolist()


def has_long_record(model: LatentField, readings: Readings) -> bool:
    """Whether the sites are a few stations, with enough replicates for each pair."""
    n_replicates, n_sites = readings.values.shape
    is_few = model.coordinates is not None and n_sites <= _MOST_STATIONS
    return is_few and n_replicates >= max(_LEAST_READINGS, 4 * n_sites)


def marginal_of(model: LatentField, readings: Readings) -> Marginal:
    """The law of the data, or that of each station if the record is long.

    Covariates are there to explain how stations differ, so with them there is one law.
    """
    pooled = Marginal.of(readings.values, model.atoms)
    if model.covariates or not has_long_record(model, readings):
        return pooled
    laws = []
    for record in readings.values.T:
        values = record[np.isfinite(record)][-_MOST_READINGS:]
        if len(values) < _LEAST_READINGS:
            laws.append(pooled)
        elif np.ptp(values) == 0:
            laws.append(Marginal.constant(float(values[0])))
        else:
            laws.append(Marginal.of(values, model.atoms))
    return Marginal.stacked(laws, pooled.resolution)


def refined(
    model: LatentField, readings: Readings, rng: np.random.Generator
) -> LatentField:
    """The model with a covariance for each pair of stations.

    Stations move and change their habits, so their history can mislead. It is therefore
    blended with the kernel, in the share that best predicts the later half of the
    record from the earlier one.
    """
    _, kernel = model.parts()
    assert model.coordinates is not None
    days = np.flatnonzero(np.isfinite(readings.values).any(1))
    count = min(len(days), _MOST_READINGS) // 2
    halves = days[-2 * count :].reshape(2, count)
    mean = readings.spread(model.mean())
    lower, upper = (
        (end - mean).astype(np.float32) for end in readings.intervals(model)
    )
    lower = np.nan_to_num(lower, nan=-FAR)
    upper = np.nan_to_num(upper, nan=FAR)
    with jax.enable_x64(True):
        prior = np.asarray(among_places(detached(kernel), model.coordinates))

    def of_days(days: Host) -> Host:
        key = jax.random.key(rng.integers(2**31))
        found = _covariance(key, prior.astype(np.float32), lower[days].T, upper[days].T)
        return np.asarray((found + found.T) / 2, float)

    earlier, later = map(of_days, halves)

    def deviance(share: float) -> float:
        blend = share * earlier + (1 - share) * prior
        _, log_determinant = np.linalg.slogdet(blend)
        return float(log_determinant + np.trace(np.linalg.solve(blend, later)))

    share = min(_SHARES, key=deviance)
    covariance = share * (earlier + later) / 2 + (1 - share) * prior
    return model.replace(station_covariance=covariance)


@jax.jit
def _covariance(
    key: Array,
    prior: Float[Array, "stations stations"],
    lower: Float[Array, "stations days"],
    upper: Float[Array, "stations days"],
) -> Float[Array, "stations stations"]:
    """Stochastic EM: redraw every score by Gibbs sampling, and take their moments."""
    n_stations = len(prior)
    spreads = jnp.sqrt(prior.diagonal())

    def iterate(
        state: tuple[Array, Array], key: Array
    ) -> tuple[tuple[Array, Array], Array]:
        covariance, scores = state
        precision = jnp.linalg.inv(covariance)
        levels = Noise.from_key(key, scores.shape, scores.dtype).uniform()

        def redraw(i: Array, scores: Array) -> Array:
            variance = 1 / precision[i, i]
            others = Normal(scores[i] - variance * (precision[i] @ scores), variance)
            return scores.at[i].set(_quantile(others, lower[i], upper[i], levels[i]))

        scores = jax.lax.fori_loop(0, n_stations, redraw, scores)
        # The kernel counts as much as one day for each station.
        moments = scores @ scores.T + n_stations * prior
        # The marginals fix the variances.
        rescaling = spreads / jnp.sqrt(moments.diagonal())
        covariance = moments * jnp.outer(rescaling, rescaling)
        return (covariance, scores), covariance

    # A day's scores start from the mean of what its readings allow.
    alone = Normal(jnp.zeros_like(lower), jnp.ones_like(lower)).within(lower, upper)
    information = 1 - alone.variance
    of_day = (information * alone.mean).sum(0) / jnp.maximum(information.sum(0), 1e-3)
    start = (prior, jnp.clip(of_day[None], lower, upper))
    with jax.default_matmul_precision("highest"):
        _, path = jax.lax.scan(iterate, start, jax.random.split(key, _ITERATIONS))
    return jnp.mean(path[_ITERATIONS // 2 :], axis=0)


def _quantile(law: Normal, lower: Array, upper: Array, level: Array) -> Array:
    """A quantile of a normal law that is cut to an interval."""
    a, b, sign = law.in_lower_tail(lower, upper)
    inside = ndtri(ndtr(a) + level * (ndtr(b) - ndtr(a)))
    # Far in the tail that underflows, and the mass lies at the nearer end.
    inside = jnp.where(jnp.isfinite(inside), jnp.clip(inside, a, b), b)
    return law.mean + sign * jnp.sqrt(law.variance) * inside
