"""How well a latent field describes some data."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixedstate.arrays import Data, Host
from mixedstate.errors import DataError
from mixedstate.inference.latent.covariances import Covariance
from mixedstate.inference.latent.filling import Padded, matrix_of, solved
from mixedstate.inference.latent.neighbourhoods import Neighbourhoods
from mixedstate.inference.latent.propagation import propagate
from mixedstate.inference.latent.readings import Readings, places_of
from mixedstate.latent.field import LatentField
from mixedstate.latent.marginal import FAR, Intervals
from mixedstate.threads import one_blas_thread

# A score is taken over at most this many patches.
_PATCHES = 256
_LAGS = (1, 4, 16)


@one_blas_thread()
def site_scores(
    model: LatentField, x: Data, resolution: float | None
) -> Float[Host, " sites"]:
    """The log probability of readings given those around them, in the data's order.

    Without a resolution, a value off the atoms has a density. Large data is sampled.
    """
    readings = Readings.of(model, x)
    mean = readings.spread(model.mean())
    lower, upper = readings.intervals(model, resolution)
    allowed = Intervals(lower - mean, upper - mean)
    seen = np.isfinite(allowed.lower)
    if not seen.any():
        raise DataError("no site can be scored: each one is missing")
    geometry = Neighbourhoods(places_of(model, readings.shape))
    patches = geometry.patches(seen, _PATCHES)
    found = solved(_log_masses, model, readings.shape, allowed, patches)

    log_masses = np.full(seen.shape, np.nan)
    for patch, own in zip(patches, found):
        log_masses[patch.replicate, patch.targets] = own[: len(patch.targets)]
    scored = ~np.isnan(log_masses)
    if resolution is not None:
        return np.asarray(log_masses[scored])

    marginal, _ = model.parts()
    values = readings.values
    on_atom = np.isin(values, np.array(model.atoms, values.dtype))
    if not marginal.resolution:
        # A value past the last knots has the whole tail's probability.
        on_atom |= marginal.is_flat(values) | (lower == -FAR) | (upper == FAR)
    log_widths = np.log(2 * marginal.slack(values))
    return np.asarray((log_masses - np.where(on_atom, 0, log_widths))[scored])


@jax.jit
def _log_masses(covariance: Covariance, shape: Array, patches: Padded) -> Array:
    def of_patch(patch: Padded) -> Array:
        _, known, lower, upper, _ = map(jnp.asarray, patch)
        matrix = matrix_of(covariance, shape, known)
        _, others = propagate(matrix, jnp.zeros(len(known)), lower, upper)
        return others.log_mass(lower, upper)

    return jax.vmap(of_patch)(patches)


def summaries(model: LatentField, x: Data) -> dict[str, float]:
    """The statistics that `simulation_check` compares."""
    readings = Readings.of(model, x)
    values = readings.values
    seen = values[np.isfinite(values)]
    atoms = np.array(model.atoms, values.dtype)
    found = {f"share at {atom:g}": np.mean(seen == atom) for atom in atoms}
    others = seen[~np.isin(seen, atoms)]
    for level in (50, 90, 99):
        found[f"{level}% point of |x|"] = np.percentile(
            np.append(abs(others), 0), level
        )

    on_atom = np.where(np.isnan(values), np.nan, np.isin(values, atoms))
    features = {"x": values, "at an atom": on_atom}
    if model.parts()[0].values.min() < 0:
        features["|x|"] = np.abs(values)
    for pairing, (heads, tails) in _pairings(model, readings).items():
        for name, feature in features.items():
            correlation = _correlation(feature[:, heads], feature[:, tails])
            found[f"correlation of {name}, {pairing}"] = correlation
    return {name: float(value) for name, value in found.items()}


def _pairings(model: LatentField, readings: Readings) -> dict[str, tuple[Host, Host]]:
    """The two ends of some pairs of sites, by a description of them."""
    sites = np.arange(readings.values.shape[1])
    if model.coordinates is not None:
        from scipy.spatial import KDTree

        ranks = [rank for rank in _LAGS if rank < len(sites)]
        _, found = KDTree(model.coordinates).query(model.coordinates, max(ranks) + 1)
        return {f"neighbour {rank}": (sites, found[:, rank]) for rank in ranks}
    pairings = {}
    for axis, side in enumerate(readings.shape):
        along = np.moveaxis(sites.reshape(readings.shape), axis, 0)
        for lag in _LAGS:
            if lag < side:
                pairings[f"lag {lag} on axis {axis}"] = (along[:-lag], along[lag:])
    return pairings


def _correlation(first: Host, second: Host) -> float:
    """Pearson's, over the pairs that are seen. It is 0 if either side is constant."""
    pairs = np.array([first.ravel(), second.ravel()], float)
    pairs = pairs[:, np.isfinite(pairs).all(0)]
    if not pairs.size or not np.ptp(pairs, axis=1).all():
        return 0.0
    return float(np.corrcoef(pairs)[0, 1])
