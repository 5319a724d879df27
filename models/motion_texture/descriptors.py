"""A pair of frames as a vector: the fitted parameters of its channels at three scales."""

from collections.abc import Sequence

import jax
import numpy as np

from mixedstate import inference
from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.model import AutoModel
from mixedstate.models.motion_texture import moments
from mixedstate.models.motion_texture.channels import Channel, Motion, smoothed
from mixedstate.models.video.pairs import Pair

CHANNELS = (
    "pattern",
    "difference",
    "normal",
    "right",
    "down",
    "coherence",
    "strength",
    "speed",
    "bursts",
)
SCALES = 3
LENGTH = 315
SMALLEST_SIDE = 24
_SIMULATED = (128, 128)


def describe(pair: Pair, regions: Sequence[Host]) -> Host:
    """A row for each boolean region, then one for all of them together."""
    frames, parts = pair.standardised(), []
    if min(pair.first.shape) < SMALLEST_SIDE:
        raise DataError(
            f"frames of shape {pair.first.shape} are too small; sides need {SMALLEST_SIDE} pixels"
        )
    for scale in range(SCALES):
        motion, sites = (
            Motion(*frames),
            [np.flatnonzero(region[:: 2**scale, :: 2**scale]) for region in regions],
        )
        sizes = np.array([*map(len, sites), sum(map(len, sites))])
        for name in CHANNELS:
            channel = getattr(motion, name)
            sums = moments.by_region(channel, sites)
            parts.append(
                _parameters(
                    channel, np.concatenate([sums, sums.sum(0, keepdims=True)]), sizes
                )
            )
            if name == "right":  # a mirror image is the same texture
                parts[-1][:, 0] = np.abs(parts[-1][:, 0])
        frames = tuple(smoothed(frame, 2)[::2, ::2] for frame in frames)  # type: ignore[assignment]
    return np.concatenate(parts, axis=1)


def _parameters(channel: Channel, sums: Host, sizes: Host) -> Host:
    """The mean, the log spread, the couplings over the precision, and the like, all of order one."""
    mean = sums / np.maximum(sums[:, 1:2, 1:2], 1)
    covariance = mean - mean[:, :, 1:2] * mean[:, 1:2]
    variance, (residual, unexplained) = (
        np.maximum(covariance[:, 0, 0], 0) + 1e-4,
        moments.regress(sums),
    )
    columns = [mean[:, 0, 1], np.log(variance) / 2]
    if channel.offsets:
        correlations = np.clip(
            covariance[:, 0, 2:] / (2 * variance[:, None]), -0.999, 0.999
        )
        columns += [
            np.log(unexplained / variance) / 4,
            -residual[:, 2:],
            np.arctanh(correlations),
        ]
    if channel.has_atom:
        columns.append(2 * (1 - sums[:, 1, 1] / np.maximum(sizes, 1)))
    return np.column_stack(columns)


def quadrants(region: Host) -> list[Host]:
    """A region in four parts, split at its median row and column."""
    below, right = (np.cumsum(region.sum(axis)) > region.sum() / 2 for axis in (1, 0))
    return [
        region & np.outer(rows, cols)
        for rows in (~below, below)
        for cols in (~right, right)
    ]


def describe_model(model: AutoModel, seed: int) -> Host:
    """The published description: a model's parameters φ, then its simulated statistics per site μ."""
    engine = inference.Simulation(chains=2, draws=25, sweeps=200)
    means = engine.mean_statistics(model, _SIMULATED, jax.random.key(seed))
    return np.array(
        [
            *model.params.values(),
            *(means[name].mean() / np.prod(_SIMULATED) for name in model.params),
        ]
    )


def model_divergence(first: Host, second: Host) -> Host:
    """The symmetrised divergence per site, ½ Δφ·Δμ, between such descriptions along the last axis."""
    parameters, means = np.split(first - second, 2, axis=-1)
    return np.asarray(np.maximum((parameters * means).sum(-1) / 2, 0))
