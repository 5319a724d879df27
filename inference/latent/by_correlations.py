"""Fitting a latent field with a varying amplitude, by matching correlations."""

import dataclasses
import itertools
import math
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import optimize, special

from mixedstate.arrays import AnyArray, Host, Shape
from mixedstate.errors import ModelError
from mixedstate.inference.fitting import robust
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.robust import RunScores
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.latent.coordinates import PRIOR_SD, KernelCoordinates
from mixedstate.inference.latent.estimate import Optimum, fit_of
from mixedstate.inference.latent.readings import Readings
from mixedstate.latent import amplitude
from mixedstate.latent.amplitude import Amplitude
from mixedstate.latent.field import LatentField

METHOD = "matched correlations"

# Values are cut into bins at these normal scores, and at either side of the atom.
_BIN_SCORES = np.linspace(-3.2, 3.2, 47)
_N_BINS = len(_BIN_SCORES) + 3
# If the atom has less than this share of the data, so many small values stand for it.
_SMALL_SHARE = 0.05
# The expansion is tabulated at these values of σ.
_SIGMAS = np.linspace(0, 3, 21)
# Lags are these multiples of each direction, up to this share of the reach.
_MULTIPLES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 1024)
_FURTHEST = 1 / 4
_MOST_LAGS = 96
# The misfit at lag one counts as if it had this relative error.
_MISFIT = 0.02


@dataclasses.dataclass(frozen=True)
class LatentCorrelations:
    """Fits a latent field on a lattice to the correlations of five features.

    Those are x and |x|, their normal scores, and being at the atom. The
    amplitude varies, which suits signed data such as motion maps. The fit simulates
    well, but fills gaps less well than `LatentLikelihood`.

    Args:
        components: How many each kernel has.
        sites: The most sites whose partners at each lag are read.
    """

    components: int = 3
    sites: int = 2**16
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def fit_latent(
        self,
        model: LatentField,
        readings: Readings,
        max_steps: int | None,
        rng: np.random.Generator,
    ) -> Fit[LatentField]:
        """Minimise Σ log²((1 − C) / (1 − Ĉ)) / |lag|. The model has its marginal."""
        if not model.is_stationary:
            raise ModelError(
                "LatentCorrelations needs a lattice without covariates; use "
                "LatentLikelihood"
            )
        centre = model.atoms[0] if model.atoms else 0.0
        bins = _Bins.of(readings.values, centre)
        form = _Form(
            KernelCoordinates.on_lattice(self.components, readings.shape),
            KernelCoordinates.on_lattice(self.components, readings.shape),
            np.array(_offset(readings.values, centre)),
        )
        lags = _lags(readings.shape, form.of_z.reach)
        variogram, deviations = _variogram(bins, readings.shape, lags, self.sites, rng)
        lengths = np.linalg.norm(lags, axis=1)
        is_usable = np.isfinite(variogram) & (variogram > 0)
        weights = np.where(is_usable, 1 / (_MISFIT * np.sqrt(lengths)), 0)
        variogram = np.where(is_usable, variogram, 1)

        start = form.start(max(readings.shape))
        with jax.enable_x64(True):
            spectra = _spectra(form.offset, bins.edges, bins.levels)
            target = _Target(lags, np.log(variogram), weights, spectra, start)
            found = optimize.least_squares(
                lambda point: np.asarray(_misfits(point, form, target)),
                start,
                lambda point: np.asarray(_slopes(point, form, target)),
                ftol=1e-3,
                max_nfev=max_steps or 200,
            )
        shifts = np.reshape(weights / variogram, (-1, 1)) * deviations.root()
        scatter = deviations.widening() * found.jac[: weights.size].T @ shifts
        hessian = found.jac.T @ found.jac
        optimum = Optimum(found.x, hessian, scatter, found.nfev, bool(found.success))
        n_sites = int(np.isfinite(readings.values).sum())
        return fit_of(model, form, optimum, METHOD, n_sites)


class _Form(eqx.Module):
    """A point holds the two kernels, then the logits of σ and of the shared part."""

    of_z: KernelCoordinates
    of_w: KernelCoordinates
    offset: Float[AnyArray, ""]

    def start(self, extent: int) -> Float[Host, " size"]:
        kernels = [part.start(1.0, float(extent)) for part in (self.of_z, self.of_w)]
        return np.concatenate([*kernels, [-1.0, -3.0]])

    def model(self, template: LatentField, point: Array) -> LatentField:
        of_z, of_w, (sigma, shared) = jnp.split(point, [self.of_z.size, len(point) - 2])
        varying = Amplitude(
            float(_SIGMAS[-1]) * jax.nn.sigmoid(sigma),
            self.of_w.kernel(of_w),
            jax.nn.sigmoid(shared),
            self.offset,
        )
        return template.replace(kernel=self.of_z.kernel(of_z), amplitude=varying)


class _Target(NamedTuple):
    """What the misfits are measured from.

    Attributes:
        log_variogram: log(1 − Ĉ).
        spectra: The expansion of each feature, at each tabulated σ.
        start: The centre of the weak prior.
    """

    lags: Int[AnyArray, "lags axes"]
    log_variogram: Float[AnyArray, "features lags"]
    weights: Float[AnyArray, "features lags"]
    spectra: Float[AnyArray, "sigmas features m n"]
    start: Float[AnyArray, " size"]


@jax.jit
def _spectra(offset: Array, edges: Array, levels: Array) -> Array:
    def at(sigma: Array) -> Array:
        return amplitude.spectrum_of(sigma, offset, edges, levels)

    spectra: Array = jax.lax.map(at, jnp.asarray(_SIGMAS))
    return spectra


@jax.jit
def _misfits(point: Array, form: _Form, target: _Target) -> Array:
    model = form.model(LatentField(), point)
    assert model.kernel is not None
    assert model.amplitude is not None
    position = model.amplitude.sigma / _SIGMAS[1]
    below = jnp.minimum(position.astype(int), len(_SIGMAS) - 2)
    share = position - below.astype(float)
    of_z = model.kernel(target.lags)
    of_w = model.amplitude.correlation(target.lags)
    spectra = jnp.asarray(target.spectra)
    correlations = (1 - share) * amplitude.correlations(spectra[below], of_z, of_w)
    correlations += share * amplitude.correlations(spectra[below + 1], of_z, of_w)
    misfits = target.weights * (jnp.log1p(-correlations) - target.log_variogram)
    return jnp.append(misfits, (point - target.start) / PRIOR_SD)


_slopes = jax.jit(jax.jacfwd(_misfits))


def _offset(values: Host, centre: float) -> float:
    """μ, from the share of the values off the atom that lie above it."""
    above = np.count_nonzero(values > centre)
    below = np.count_nonzero(values < centre)
    if above and below:
        return float(special.ndtri(above / (above + below)))
    share = (above + 0.5) / (np.isfinite(values).sum() + 1)
    return float(special.ndtri(share))


class _Bins(NamedTuple):
    """The data, cut into bins that keep equal values together.

    Attributes:
        of_sites: The bin of each site. One past the last stands for no reading.
        edges: The normal scores between the bins.
        levels: The value of each feature in each bin.
        variances: Those of the features.
    """

    of_sites: Int[Host, "replicates sites"]
    edges: Float[Host, " edges"]
    levels: Float[Host, "features bins"]
    variances: Float[Host, " features"]

    @classmethod
    def of(cls, values: Float[Host, "replicates sites"], centre: float) -> "_Bins":
        seen = np.isfinite(values)
        ordered = np.sort(values[seen])
        atom = values.dtype.type(centre)
        tops = ordered[(special.ndtr(_BIN_SCORES) * len(ordered)).astype(int)]
        tops = np.sort(np.append(tops, [np.nextafter(atom, atom - 1), atom]))
        of_sites = np.where(seen, np.searchsorted(tops, values), _N_BINS)

        ends = np.searchsorted(ordered, tops, "right")
        counts = np.diff(ends, prepend=0, append=len(ordered))
        shares = counts / len(ordered)
        totals = np.bincount(of_sites[seen], np.abs(values[seen] - atom), _N_BINS)
        sizes = totals / np.maximum(counts, 1)
        # The share of the data that is smaller in size than each bin, and no larger.
        smaller = (sizes[:, None] > sizes) @ shares
        no_larger = (sizes[:, None] >= sizes) @ shares
        middles = [np.cumsum(shares) - shares / 2, (smaller + no_larger) / 2]
        scores = special.ndtri(np.clip(middles, 1e-9, 1 - 1e-9))
        relative = sizes / sizes.max()
        signed = relative * np.where(np.append(tops, np.inf) <= atom, -1, 1)
        levels = np.vstack([scores, signed, relative, smaller < _SMALL_SHARE])
        edges = special.ndtri(np.clip(ends / len(ordered), 1e-12, 1 - 1e-12))
        variances = levels**2 @ shares - (levels @ shares) ** 2
        # Data of one size, such as ±1, leaves only the first feature.
        levels = np.where(variances[:, None] > 1e-12, levels, levels[:1])
        variances = np.where(variances > 1e-12, variances, variances[0])
        return cls(of_sites.astype(np.int16), edges, levels, variances)


def _lags(shape: Shape, reach: float) -> Int[Host, "lags axes"]:
    """A standard number of lags, from the shortest up. Some may not fit the field."""
    steps = range(-2, 3) if len(shape) < 3 else range(-1, 2)
    origin = (0,) * len(shape)
    directions = [
        step
        for step in itertools.product(steps, repeat=len(shape))
        if step > origin and math.gcd(*step) == 1
    ]
    lags = np.multiply.outer(_MULTIPLES, directions).reshape(-1, len(shape))
    lengths = np.linalg.norm(lags, axis=1)
    order = np.argsort(lengths, kind="stable")
    return np.asarray(lags[order[lengths[order] <= _FURTHEST * reach][:_MOST_LAGS]])


def _variogram(
    bins: _Bins, shape: Shape, lags: Host, most_sites: int, rng: np.random.Generator
) -> tuple[Float[Host, "features lags"], RunScores]:
    """1 − Ĉ, as half the mean squared difference; and each block's error in it."""
    fields = bins.of_sites.reshape(-1, *shape)
    anchors = np.flatnonzero(fields < _N_BINS)
    if len(anchors) > most_sites:
        anchors = np.sort(rng.choice(anchors, most_sites, replace=False))
    runs = robust.run_at(anchors / math.prod(shape), len(fields))
    sizes = np.bincount(runs, minlength=robust.RUNS).astype(float)
    blocks = robust.block_of_runs(sizes).astype(int)[runs]
    n_blocks = robust.BLOCKS

    # Beyond its padding, a site's partner at a lag lies at a constant distance.
    margins = np.abs(lags).max(0)
    padded = np.pad(fields, [(0, 0), *zip(margins, margins)], constant_values=_N_BINS)
    replicates, *indices = np.unravel_index(anchors, fields.shape)
    moved = [index + margin for index, margin in zip(indices, margins)]
    at = np.ravel_multi_index((replicates, *moved), padded.shape)
    distances = lags @ (np.array(padded.strides[1:]) // padded.itemsize)

    size = _N_BINS + 1
    cells = (blocks * size + padded.ravel()[at]) * size
    pairs = np.array(
        [
            np.bincount(
                cells + padded.ravel()[at + distance], minlength=n_blocks * size**2
            )
            for distance in distances
        ]
    ).reshape(len(lags), n_blocks, size, size)[..., :-1, :-1]
    halved = (bins.levels[:, :, None] - bins.levels[:, None, :]) ** 2 / 2
    totals = np.einsum("fab,lgab->gfl", halved, pairs, optimize=True)
    totals /= bins.variances[:, None]
    counts = pairs.sum((2, 3)).T[:, None]
    with np.errstate(invalid="ignore"):
        variogram = totals.sum(0) / counts.sum(0)
        deviations = (totals - counts * variogram) / counts.sum(0)
    weights = np.bincount(blocks, minlength=n_blocks).astype(float)
    return variogram, RunScores(
        np.nan_to_num(deviations).reshape(n_blocks, -1), weights
    )
