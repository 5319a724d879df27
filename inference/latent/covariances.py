"""The covariance of the normal scores among any few sites."""

import math
from typing import Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array, Float, Int

from mixedstate.arrays import AnyArray, Shape
from mixedstate.latent import amplitude
from mixedstate.latent.field import LatentField
from mixedstate.latent.kernel import Kernel

# With an amplitude, the normal score is expanded as a step function with these edges.
# So smooth a function needs only this many orders.
_EDGES = np.linspace(-4, 4, 81)
_ORDERS = 40
# The expansion is summed at so many lags at a time, which stay in the cache.
_BATCH = 1024


@runtime_checkable
class Covariance(Protocol):
    """A pytree that gives covariance matrices."""

    def among(self, sites: Int[Array, " sites"], shape: Int[Array, " _"]) -> Array:
        """The matrix for the sites with these row-major numbers, in a field's shape."""


class ByLag(eqx.Module):
    """A table over the lags of a lattice, which is zero along its rim."""

    table: Float[Array, "..."]

    def among(self, sites: Int[Array, " sites"], shape: Int[Array, " _"]) -> Array:
        reach = len(self.table) // 2
        entry = jnp.zeros((len(sites), len(sites)), sites.dtype)
        for index in jnp.unravel_index(sites, tuple(shape)):
            lag = jnp.clip(index[:, None] - index[None, :], -reach, reach)
            entry = entry * len(self.table) + lag + reach
        return self.table.ravel()[entry]


class ByPair(eqx.Module):
    """A matrix over the stations."""

    matrix: Float[AnyArray, "stations stations"]

    def among(self, sites: Int[Array, " sites"], shape: Int[Array, " _"]) -> Array:
        return jnp.asarray(self.matrix)[sites][:, sites]


class ByPlace(eqx.Module):
    """A kernel, and where the stations are."""

    kernel: Kernel
    places: Float[AnyArray, "stations axes"]

    def among(self, sites: Int[Array, " sites"], shape: Int[Array, " _"]) -> Array:
        return among_places(self.kernel, jnp.asarray(self.places)[sites])


def among_places(kernel: Kernel, places: Float[AnyArray, "sites axes"]) -> Array:
    """The covariance matrix. Two stations at one place do not share their nugget."""
    lags = places[:, None] - places[None, :]
    twins = (lags == 0).all(-1) & ~np.eye(len(places), dtype=bool)
    return kernel(lags) - jnp.where(twins, kernel.nugget, 0)


def covariance_of(model: LatentField) -> Covariance:
    """The form that suits the model's sites."""
    _, kernel = model.parts()
    if model.station_covariance is not None:
        return ByPair(model.station_covariance)
    if model.coordinates is not None:
        return ByPlace(kernel, model.coordinates)
    return ByLag(_table(kernel, model.amplitude))


def lags_within(sides: Shape, centre: Shape) -> Float[Array, "*sides axes"]:
    """The lag of each point of a box from one of them."""
    axes = [jnp.arange(float(n)) - middle for n, middle in zip(sides, centre)]
    return jnp.stack(jnp.meshgrid(*axes, indexing="ij"), axis=-1)


@jax.jit
def _table(kernel: Kernel, varying: amplitude.Amplitude | None) -> Array:
    reach = math.ceil(kernel.reach)
    lags = lags_within((2 * reach + 1,) * kernel.ndim, (reach,) * kernel.ndim)
    of_z = kernel(lags)
    if varying is None:
        return of_z
    edges = jnp.asarray(_EDGES)
    density = jnp.pad(jnp.exp(-(edges**2) / 2) / math.sqrt(2 * math.pi), 1)
    mean_scores = -jnp.diff(density) / jnp.diff(ndtr(edges), prepend=0.0, append=1.0)
    spectrum = amplitude.spectrum_of(
        varying.sigma, varying.offset, edges, mean_scores[None]
    )
    of_w = varying.correlation(lags)

    def at(rho: Float[Array, " 2"]) -> Array:
        return amplitude.correlations(spectrum[:, :_ORDERS], rho[:1], rho[1:])

    pairs = jnp.column_stack([of_z.ravel(), of_w.ravel()])
    found: Array = jax.lax.map(at, pairs, batch_size=_BATCH)
    return found.reshape(of_z.shape)
