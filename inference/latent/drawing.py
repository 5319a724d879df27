"""Independent draws of a latent field."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.fft import next_fast_len

from mixedstate import limits
from mixedstate.arrays import AnyArray, Shape, add_batch_axes, cast, is_traced
from mixedstate.errors import ModelError
from mixedstate.inference.latent.covariances import lags_within
from mixedstate.inference.latent.filling import draw_residuals
from mixedstate.inference.sampling.layout import numbered
from mixedstate.inference.tracing import on_host
from mixedstate.latent.amplitude import Amplitude
from mixedstate.latent.field import LatentField
from mixedstate.latent.kernel import Kernel
from mixedstate.latent.marginal import Intervals, Marginal
from mixedstate.noise import Noise, Words, fold, generator, key_words

# A histogram is read from about this many sites, at so many levels.
_HISTOGRAM_SITES = 2**13
_HISTOGRAM_LEVELS = np.linspace(-2.75, 2.75, 45)


def draw(
    key: PRNGKeyArray, model: LatentField, shape: Shape, batch: Shape, hold: bool
) -> Float[AnyArray, "..."]:
    """Fields with the axes (*batch, *the covariates' replicates, *shape).

    With `hold`, fields on a lattice are together given the histogram that is expected.
    """
    marginal, _ = model.parts()
    axes = (*batch, *model.shape_of_mean[: -model.ndim], *shape)
    limits.require(math.prod(axes), limits.SITES, "sites in all fields")
    count = math.prod(axes[: -model.ndim])
    drawn = residuals(key, model, shape, count, hold).reshape(axes)
    if not is_traced(marginal) and not marginal.survives(drawn.dtype):
        if is_traced(drawn):
            raise ModelError(
                f"{drawn.dtype} cannot tell this field's values apart; draw it outside "
                "jit, or enable float64"
            )
        drawn = np.asarray(drawn, float)
    if isinstance(drawn, np.ndarray):
        return marginal.quantile(drawn + model.mean())
    values: Array = _values(marginal, drawn, model.mean())
    return values


def residuals(
    key: PRNGKeyArray, model: LatentField, shape: Shape, count: int, hold: bool = False
) -> Float[AnyArray, "fields *sites"]:
    """Draws of t less its mean."""
    _, kernel = model.parts()
    if model.coordinates is None:
        fields: Array = _on_lattice(key, kernel, model.amplitude, shape, count, hold)
        return fields
    with on_host(model, (key, model)):
        unseen = np.full((1, *shape), np.nan)
        rng = generator(key_words(key))
        nothing = Intervals(unseen, unseen)
        return draw_residuals(rng, model, shape, nothing, np.isnan(unseen), count).T


@jax.jit
def _values(marginal: Marginal, residuals: Array, mean: Array) -> AnyArray:
    shift = add_batch_axes(jnp.asarray(mean, residuals.dtype), residuals)
    return marginal.quantile(residuals + shift)


@functools.partial(jax.jit, static_argnames=("shape", "count", "hold"))
def _on_lattice(
    key: PRNGKeyArray,
    kernel: Kernel,
    amplitude: Amplitude | None,
    shape: Shape,
    count: int,
    hold: bool,
) -> Float[Array, "fields *sites"]:
    kernel, amplitude = cast((kernel, amplitude), float)
    seed = key_words(key)
    of_z = _Torus(kernel, shape)
    of_w = None if amplitude is None else _Torus(amplitude.kernel, shape)

    def one_field(number: Array) -> Array:
        own = fold(seed, number)
        field = of_z.draw(fold(own, 0))
        if amplitude is not None and of_w is not None:
            w = jnp.sqrt(1 - amplitude.shared) * of_w.draw(fold(own, 1))
            level = Noise(fold(own, 2), numbered(()), w.dtype).normal()
            w += jnp.sqrt(amplitude.shared) * level
            field = amplitude.scores(field, w)
        return field

    fields: Array = jax.lax.map(one_field, jnp.arange(count))
    if hold:
        return jnp.sqrt(kernel.variance) * _normal_scores(fields)
    return fields


class _Torus:
    """Exact draws by the Fourier transform, on a torus too large for a site to feel."""

    def __init__(self, kernel: Kernel, shape: Shape) -> None:
        reach = math.ceil(kernel.reach)
        self._shape = shape
        self._sides = tuple(next_fast_len(max(n, reach) + reach, True) for n in shape)
        limits.require(math.prod(self._sides), 2 * limits.SITES, "sites on the torus")
        centre = tuple(side // 2 for side in self._sides)
        covariance = jnp.fft.ifftshift(kernel(lags_within(self._sides, centre)))
        # Only rounding makes the spectrum negative.
        self._amplitudes = jnp.sqrt(jnp.maximum(jnp.fft.rfftn(covariance).real, 0))

    def draw(self, seed: Words) -> Float[Array, "*sites"]:
        noise = Noise(seed, numbered(self._sides), self._amplitudes.dtype).normal()
        spectrum = jnp.fft.rfftn(noise)
        spectrum *= self._amplitudes.astype(spectrum.dtype)
        whole = jnp.fft.irfftn(spectrum, self._sides)
        return whole[tuple(slice(n) for n in self._shape)]


def _normal_scores(field: Float[Array, "..."]) -> Float[Array, "..."]:
    """Some fields, mapped monotonically so that their values are standard normal."""
    stride = max(field.size // _HISTOGRAM_SITES, 1) | 1
    ordered = jnp.sort(field.ravel()[::stride])
    levels = jnp.asarray(_HISTOGRAM_LEVELS, field.dtype)
    ranks = ndtri((jnp.arange(len(ordered), dtype=field.dtype) + 0.5) / len(ordered))
    quantiles = jnp.interp(levels, ranks, ordered)
    # Beyond the last levels, which too few sites pin down, the tails keep their form.
    inside = jnp.clip(field, quantiles[0], quantiles[-1])
    return jnp.interp(inside, quantiles, levels) + (field - inside) / field.std()
