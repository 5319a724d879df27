"""A pair of frames as a vector: its channels' fitted models at three scales."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Bool, Float

from mixedstate import inference
from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.families.mixed import MixedState
from mixedstate.inference.fitting.least_squares import LeastSquares
from mixedstate.inference.fitting.moments import Moments
from mixedstate.model import AutoModel
from mixedstate.models.motion_texture.channels import DESCRIPTORS, Channel
from mixedstate.models.motion_texture.model import MotionTexture
from mixedstate.models.motion_texture.motion import Motion, smoothed
from mixedstate.models.video.pairs import Pair
from mixedstate.terms import EdgeTerm

# These constants define the descriptors, so saved recognisers depend on all of them.
SCALES = 3
LENGTH = 315
PUBLISHED_LENGTH = 22
SMALLEST_SIDE = 24
_ENGINE = LeastSquares(shrinkage=1e-4, variance_floor=1e-4)
# A correlation of ±1 would have an infinite Fisher transform.
_LARGEST_CORRELATION = 0.999
# A mirror image is the same texture, so the sign of this channel's mean is dropped.
_UNSIGNED = "right"
_SIMULATED_SHAPE = (128, 128)


def describe(
    pair: Pair, regions: Sequence[Bool[Host, "rows cols"]]
) -> Float[Host, "regions_and_all features"]:
    """A row for each region, and then one for all of them together."""
    if min(pair.first.shape) < SMALLEST_SIDE:
        raise DataError(
            f"frames of shape {pair.first.shape} are too small; "
            f"sides need {SMALLEST_SIDE} pixels"
        )
    first, second = pair.standardised()
    by_scale = []
    for scale in range(SCALES):
        if scale > 0:
            first = _halved(first)
            second = _halved(second)
        step = 2**scale
        sites = [_sites_of(region[::step, ::step]) for region in regions]
        by_scale.append(_channel_moments(Motion(first, second), sites))

    # Each channel is fitted once, for all scales and regions together.
    features = []
    for channel, scales in zip(DESCRIPTORS, zip(*by_scale)):
        moments = _with_totals(scales)
        features.append(_features(channel, moments))
    rows_by_scale = np.concatenate(features, axis=-1)
    return np.concatenate(list(rows_by_scale), axis=-1)


def _halved(frame: Host) -> Host:
    return smoothed(frame, 2)[::2, ::2]


def _sites_of(region: Host) -> Host | slice:
    """An index into the flattened frame. A slice spares the whole frame a copy."""
    if region.all():
        return slice(None)
    return np.flatnonzero(region)


def _channel_moments(motion: Motion, sites: Sequence[Host | slice]) -> list[Moments]:
    return [
        Moments.by_region(channel.model, channel.measure(motion), sites)
        for channel in DESCRIPTORS
    ]


def _with_totals(scales: Sequence[Moments]) -> Moments:
    """Moments with axes (scale, region), where a last region is the sum of the rest."""

    def stacked(*parts: Host) -> Host:
        array = np.array(parts, np.float64)
        return np.concatenate([array, array.sum(1, keepdims=True)], axis=1)

    moments: Moments = jax.tree.map(stacked, *scales)
    return moments


def _features(
    channel: Channel, moments: Moments
) -> Float[Host, "scales regions features"]:
    """The figures that describe a fit to the moments, each scaled to be of order one.

    They are the mean and the log spread of the values; for a model with couplings, the
    log share of the variance that they leave, their regression coefficients and
    Fisher's transform of each correlation; and for one with an atom, its share.
    """
    means = moments.products / np.maximum(moments.off_atoms, 1)[..., None, None]
    # z = (value, 1, regressors), so the row of the 1 holds the means themselves.
    mean = means[..., 0, 1:2]
    covariances = means[..., 0, :] - mean * means[..., 1, :]
    variance = np.maximum(covariances[..., :1], 0) + _ENGINE.variance_floor
    if channel.name == _UNSIGNED:
        mean = np.abs(mean)
    features = [mean, np.log(variance) / 2]

    regression = _ENGINE.regression(channel.model, moments)
    couplings = regression.coefficients[..., 1:]
    if couplings.size:
        unexplained = np.asarray(regression.variance)[..., None] / variance
        # Each regressor is the sum of two neighbours.
        correlations = covariances[..., 2:] / (2 * variance)
        correlations = correlations.clip(-_LARGEST_CORRELATION, _LARGEST_CORRELATION)
        features += [np.log(unexplained) / 4, couplings, np.arctanh(correlations)]
    if isinstance(channel.model.family, MixedState):
        zeros = 1 - moments.off_atoms / np.maximum(moments.sites, 1)
        features.append(2 * zeros[..., None])
    return np.concatenate(features, axis=-1)


def feature_names() -> list[str]:
    """What each entry of a descriptor is, in the order of `_features`."""
    names = []
    for channel in DESCRIPTORS:
        terms = channel.model.terms
        couplings = [term.name for term in terms if isinstance(term, EdgeTerm)]
        own = ["mean", "log spread"]
        if couplings:
            own.append("log unexplained")
            own += [f"coupling {name}" for name in couplings]
            own += [f"correlation {name}" for name in couplings]
        if isinstance(channel.model.family, MixedState):
            own.append("zeros")
        names += [f"{channel.name} {name}" for name in own]
    return [f"{name} at 1/{2**scale}" for scale in range(SCALES) for name in names]


def published_feature_names() -> list[str]:
    """The same for `describe_model`."""
    names = list(MotionTexture().params)
    return [*names, *(f"mean statistic of {name}" for name in names)]


def quadrants(region: Bool[Host, "rows cols"]) -> list[Bool[Host, "rows cols"]]:
    """A region in four parts, split at its median row and its median column."""
    half = region.sum() / 2
    below = (np.cumsum(region.sum(1)) > half)[:, None]
    right = np.cumsum(region.sum(0)) > half
    return [
        region & ~below & ~right,
        region & ~below & right,
        region & below & ~right,
        region & below & right,
    ]


def describe_model(model: AutoModel, seed: int) -> Float[Host, " features"]:
    """The published descriptor: parameters φ, then mean statistics μ per site."""
    engine = inference.Simulation(chains=2, draws=25, sweeps=200)
    totals = engine.mean_statistics(model, _SIMULATED_SHAPE, jax.random.key(seed))
    n_sites = np.prod(_SIMULATED_SHAPE)
    means = [totals[name].mean() / n_sites for name in model.params]
    return np.array([*model.params.values(), *means])


def model_divergence(first: Host, second: Host) -> Host:
    """The symmetrised divergence per site, ½ Δφ·Δμ, between published descriptors."""
    parameters, means = np.split(first - second, 2, axis=-1)
    return np.asarray(np.maximum((parameters * means).sum(-1) / 2, 0))
