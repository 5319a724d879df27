"""Affine layers as the classes of a mixture: their scores, and their M-step."""

import dataclasses
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from mixedstate.arrays import AnyArray, Host, Shape
from mixedstate.models.motion_clusters import affine
from mixedstate.models.motion_clusters.least_squares import Regression
from mixedstate.models.motion_clusters.matching import MATCH_STRIDE, Matches
from mixedstate.models.motion_clusters.settings import AffineLayers
from mixedstate.models.video.imaging import (
    doubled,
    edge_compatibility,
    gradient,
    halved,
    warped,
)

# It keeps weighted means finite when no pixel has any weight.
_LEAST_WEIGHT = 1e-6

Weights = Float[AnyArray, "layers rows cols"]


class Level(eqx.Module):
    """A pair of frames at one resolution, with what does not change as EM runs.

    Attributes:
        slopes: The gradient of the first frame: to the right, then down.
        coupling: What neighbours gain by sharing a layer: to the right, then down.
        matches: The rough flow at each pixel of this level.
        inside: The share of each pixel that is within the user's mask.
        frame_shape: The shape of the frames at full resolution.
        stride: The size of a pixel of this level, in pixels of the frames.
    """

    first: Float[Array, "rows cols"]
    second: Float[Array, "rows cols"]
    slopes: Float[Array, "2 rows cols"]
    coupling: Float[Array, "2 rows cols"]
    matches: Matches
    inside: Float[Array, "rows cols"]
    frame_shape: Shape = eqx.field(static=True)
    stride: int = eqx.field(static=True)

    def basis(self, thinning: int = 1) -> Float[Array, "3 _ _"]:
        """The affine basis at every `thinning`-th pixel of this level."""
        return affine.basis(self.frame_shape, self.stride * thinning)


@functools.partial(jax.jit, static_argnames=("half", "settings"))
def level_of(
    first: Float[Array, "rows cols"],
    second: Float[Array, "rows cols"],
    matches: Matches,
    inside: Float[Array, "rows cols"],
    settings: AffineLayers,
    *,
    half: bool,
) -> Level:
    """The frames at full resolution, or at half, which is that of the matches."""
    shape = first.shape
    if half:
        stride = MATCH_STRIDE
        first = halved(first)
        second = halved(second)
        inside = halved(inside)
    else:
        stride = 1
        matches = jax.tree.map(lambda part: doubled(part, shape), matches)

    compatibility = edge_compatibility(first, settings.edge_contrast)
    coupling = -settings.coupling_weight * jnp.log(compatibility)
    # A coarse pixel stands for stride² scores, but its side for only stride edges.
    coupling = jnp.minimum(coupling, settings.coupling_cap) / stride
    slopes = jnp.stack(gradient(first))
    return Level(first, second, slopes, coupling, matches, inside, shape, stride)


class Exposure(NamedTuple):
    """The gain and offset that bring the second frame to the levels of the first."""

    gain: Float[AnyArray, ""]
    offset: Float[AnyArray, ""]

    def corrected(self, second: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Values of the second frame, at the exposure of the first."""
        return second * self.gain + self.offset


class LayerClasses(eqx.Module):
    """Layers that each move by an affine motion. Their data is a `Level`.

    Attributes:
        shares: Each layer's share of the frame. A layer with none is forbidden.
        spreads: The typical squared distance from each layer's motion to its matches.
            It is larger for an animal with limbs than for a wall.
        memory: What each pixel's score gains from the layers of the pair before.
        outside_cost: The cost of a pixel that a motion takes out of the frame. It is a
            leaf, so that one compilation serves scoring both with it and without it.
        hold_shares: Whether a refit leaves the shares and the spreads alone.
    """

    motions: Float[AnyArray, "layers 2 3"]
    exposure: Exposure
    shares: Float[AnyArray, " layers"]
    spreads: Float[AnyArray, " layers"]
    memory: Float[AnyArray, "layers _ _"]
    outside_cost: float
    settings: AffineLayers = eqx.field(static=True)
    hold_shares: bool = eqx.field(static=True, default=False)

    @classmethod
    def starting_from(
        cls,
        motions: Float[AnyArray, "layers 2 3"],
        level: Level,
        settings: AffineLayers,
    ) -> "LayerClasses":
        """Layers of equal share and spread, with no change of exposure."""
        count = len(motions)
        exposure = Exposure(np.ones((), np.float32), np.zeros((), np.float32))
        shares = np.full(count, 1 / count, np.float32)
        spreads = np.ones(count, np.float32)
        memory = np.zeros((count, *level.first.shape), np.float32)
        outside_cost = float(settings.outside_cost)
        return cls(motions, exposure, shares, spreads, memory, outside_cost, settings)

    def log_scores(self, data: Level) -> Float[Array, "layers rows cols"]:
        """How well each layer explains each pixel's grey level and match."""
        scores: Array = _log_scores(self, data)
        return scores

    def refitted(
        self, data: Level, weights: Float[Host, "layers rows cols"]
    ) -> "LayerClasses":
        """The layers after a few Gauss–Newton steps, with new shares and spreads."""
        settings = self.settings
        motions, exposure = _gauss_newton(
            data, self.motions, self.exposure, weights, settings
        )
        if self.hold_shares:
            return dataclasses.replace(self, motions=motions, exposure=exposure)
        return dataclasses.replace(
            self,
            motions=motions,
            exposure=exposure,
            shares=weights.mean((1, 2)) + settings.share_floor,
            spreads=_spreads(data, motions, weights, settings),
        )


def _residual_variance(
    slopes: Float[Array, "2 rows cols"], settings: AffineLayers
) -> Float[Array, "1 rows cols"]:
    """The squared scale of a residual, which an error of the flow raises at an edge."""
    steepness = slopes[0] ** 2 + slopes[1] ** 2
    return (settings.noise_variance + settings.flow_variance * steepness)[None]


def _squared_match_errors(
    flows: Float[Array, "layers 2 rows cols"], matched: Float[Array, "2 rows cols"]
) -> Float[Array, "layers rows cols"]:
    errors = flows - matched[None]
    return errors[:, 0] ** 2 + errors[:, 1] ** 2


@jax.jit
def _log_scores(layers: LayerClasses, level: Level) -> Float[Array, "layers rows cols"]:
    settings = layers.settings
    flows = affine.flows(jnp.asarray(layers.motions), level.basis())

    # The negative log density of the residual under Student's t, up to a constant.
    second, inside = warped(level.second, flows / level.stride)
    residual = layers.exposure.corrected(second) - level.first[None]
    freedom = settings.degrees_of_freedom
    variance = _residual_variance(level.slopes, settings)
    cost = (freedom + 1) / 2 * jnp.log(1 + residual**2 / (freedom * variance))
    cost = jnp.minimum(cost, settings.occlusion_cost)
    cost = jnp.where(inside, cost, layers.outside_cost)

    # A confident match counts too, most for the layer that it follows most closely.
    spreads = layers.spreads[:, None, None]
    errors = _squared_match_errors(flows, level.matches.flow)
    match_cost = jnp.log(1 + errors / spreads)
    match_cost += settings.spread_penalty * jnp.log(spreads)
    match_weight = settings.match_weight * level.matches.confidence[None]

    shares = layers.shares[:, None, None]
    prior = jnp.where(shares > 0, settings.share_weight * jnp.log(shares), -jnp.inf)
    evidence = -settings.residual_weight * cost - match_weight * match_cost
    return prior + level.inside[None] * (layers.memory + evidence)


@functools.partial(jax.jit, static_argnames="settings")
def _gauss_newton(
    level: Level,
    motions: Float[Array, "layers 2 3"],
    exposure: Exposure,
    weights: Weights,
    settings: AffineLayers,
) -> tuple[Float[Array, "layers 2 3"], Exposure]:
    """Robust Gauss–Newton steps on each motion, each with a fresh warp."""
    count = len(motions)
    thinning = max(round((level.first.size / (settings.fit_pixels * count)) ** 0.5), 1)
    basis = level.basis(thinning)
    weights = (weights * level.inside[None])[:, ::thinning, ::thinning]
    first = level.first[None, ::thinning, ::thinning]
    slopes = level.slopes[:, ::thinning, ::thinning]
    variance = _residual_variance(slopes, settings)

    # The derivative of the residual by a motion's six entries. With the first frame's
    # gradient in place of the warped second's, it is the same for all layers and steps.
    jacobian = slopes[:, None] * basis[None] / level.stride
    regression = Regression.on(jacobian.reshape(6, -1))

    def step(_: Array, state: tuple[Array, Exposure]) -> tuple[Array, Exposure]:
        motions, exposure = state
        flows = affine.flows(motions, basis)
        second, inside = warped(level.second, flows / level.stride, thinning)
        residual = exposure.corrected(second) - first
        # These weights make least squares maximise the likelihood of Student's t.
        scale = settings.degrees_of_freedom * variance + residual**2
        robust_weights = weights * inside.astype(scale.dtype) / scale
        excess = regression.fit(
            residual.reshape(count, 1, -1),
            robust_weights.reshape(count, -1),
            settings.fit_damping,
        )
        return (
            motions - settings.over_relaxation * excess.reshape(count, 2, 3),
            _matched_exposure(first, second, robust_weights, settings.exposure_floor),
        )

    motions, exposure = lax.fori_loop(0, settings.fit_steps, step, (motions, exposure))
    return motions, exposure


def _matched_exposure(
    first: Float[Array, "1 rows cols"],
    second: Float[Array, "layers rows cols"],
    weights: Float[Array, "layers rows cols"],
    least_variance: float,
) -> Exposure:
    """The exposure that gives the warped second frame the first's mean and variance."""
    total = weights.sum() + _LEAST_WEIGHT

    def mean_and_deviation(image: Array) -> tuple[Array, Array]:
        mean = (weights * image).sum() / total
        variance = (weights * (image - mean) ** 2).sum() / total
        return mean, jnp.sqrt(variance + least_variance)

    first_mean, first_deviation = mean_and_deviation(first)
    second_mean, second_deviation = mean_and_deviation(second)
    gain = first_deviation / second_deviation
    return Exposure(gain, first_mean - gain * second_mean)


@functools.partial(jax.jit, static_argnames="settings")
def _spreads(
    level: Level,
    motions: Float[Array, "layers 2 3"],
    weights: Weights,
    settings: AffineLayers,
) -> Float[Array, " layers"]:
    """The geometric mean of the squared distance from each motion to its matches."""
    thinning = settings.spread_stride
    flows = affine.flows(motions, level.basis(thinning))
    matched = level.matches.flow[:, ::thinning, ::thinning]
    errors = _squared_match_errors(flows, matched) + settings.spread_floor
    confidence = level.matches.confidence[None, ::thinning, ::thinning]
    counts = confidence * weights[:, ::thinning, ::thinning] + _LEAST_WEIGHT
    return jnp.exp((counts * jnp.log(errors)).sum((1, 2)) / counts.sum((1, 2)))
