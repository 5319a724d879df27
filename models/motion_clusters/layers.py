"""The default method: affine layers under a robust likelihood, from coarse to fine."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray

from mixedstate.arrays import Host
from mixedstate.inference.assignment import LabelEngine, best_labels
from mixedstate.inference.labels.field import pick
from mixedstate.inference.labels.propagation import BeliefPropagation
from mixedstate.inference.mixtures import Mixture, alternate
from mixedstate.models.motion_clusters import affine
from mixedstate.models.motion_clusters.affine import MotionEstimate
from mixedstate.models.motion_clusters.continuity import Past, continuing
from mixedstate.models.motion_clusters.layer_classes import (
    LayerClasses,
    Level,
    level_of,
)
from mixedstate.models.motion_clusters.matching import MATCH_STRIDE, match, polished
from mixedstate.models.motion_clusters.proposals import propose
from mixedstate.models.motion_clusters.settings import AffineLayers
from mixedstate.models.video.imaging import doubled

# The gain of a layer is a mean over the frame, for which every other pixel of every
# other row is plenty.
_GAIN_STRIDE = 2

_doubled = jax.jit(doubled, static_argnames="shape")


def estimate(
    settings: AffineLayers,
    first: Float[Host, "rows cols"],
    second: Float[Host, "rows cols"],
    count: int | None,
    engine: LabelEngine | None,
    key: PRNGKeyArray,
    previous: Past | None,
    mask: Bool[Host, "rows cols"],
) -> MotionEstimate:
    """The layers of one pair of frames.

    Args:
        settings: The method's constants.
        first: The first frame, with a standard deviation of 50.
        second: The second, likewise.
        count: The number of layers, or None to choose it.
        engine: The label engine, or None for belief propagation.
        key: A random key, for the proposals.
        previous: The layers of the pair before, if there are any.
        mask: The pixels that count.
    """
    if engine is None:
        engine = BeliefPropagation(settings.sweeps, tolerance=0, schedule="sequential")
    matches = match(first, second, settings.matching)
    inside = mask.astype(np.float32)
    confidence = matches.confidence * inside[::MATCH_STRIDE, ::MATCH_STRIDE]
    matches = matches._replace(confidence=confidence)
    fewest = 0 if previous is None else len(previous.motions)
    if count is None and previous is not None:
        previous = previous.with_a_spare(settings.most_clusters)
    slots = count or settings.most_clusters
    if previous is not None:
        slots = len(previous.motions)
    motions = propose(matches, first.shape, slots, key, previous, settings.proposals)

    # EM at half resolution.
    half = level_of(first, second, matches, inside, settings, half=True)
    start = LayerClasses.starting_from(motions, half, settings)
    is_new = np.ones(slots, bool)
    if previous is not None:
        start, is_new = continuing(previous, start, half)
    coarse = alternate(
        start, half, coupling=half.coupling, engine=engine, rounds=settings.rounds
    )
    needed = _needed_layers(coarse, half, on_trial=is_new & (count is None))

    # At full resolution: refit, label with the layers that are needed, and refit again.
    full = level_of(first, second, matches, inside, settings, half=False)
    shares = coarse.classes.shares * needed
    memory = _doubled(start.memory, first.shape)
    fine = alternate(
        dataclasses.replace(
            coarse.classes, shares=shares, memory=memory, hold_shares=True
        ),
        full,
        coupling=full.coupling,
        engine=engine,
        rounds=1,
        init=_doubled(coarse.weights, first.shape),
    )
    layers = fine.classes.refitted(full, fine.weights)

    flow = np.asarray(_dense_flow(layers, full, fine.weights))
    if count is None:
        kept = needed | ~is_new
        # A layer that has emptied keeps its number.
        kept[np.flatnonzero(~kept)[: max(fewest - kept.sum(), 0)]] = True
        return MotionEstimate(
            np.asarray(layers.motions)[kept], fine.weights[kept], flow
        )
    return MotionEstimate(np.asarray(layers.motions), fine.weights, flow)


def _needed_layers(
    mixture: Mixture[LayerClasses], level: Level, *, on_trial: Bool[Host, " layers"]
) -> Bool[Host, " layers"]:
    """Which layers explain their pixels clearly better than another layer would.

    One that is on trial adds to the count, and so must gain more.
    """
    layers = mixture.classes
    settings = layers.settings
    # Only the motions are compared. Pixels that leave the frame cost nothing, since
    # they are no reason for a layer of their own.
    ones = np.ones(len(layers.motions), np.float32)
    alike = dataclasses.replace(
        layers, shares=ones, spreads=ones, memory=0 * layers.memory, outside_cost=0.0
    )
    scores = np.asarray(alike.log_scores(level))[:, ::_GAIN_STRIDE, ::_GAIN_STRIDE]
    labels = best_labels(mixture.weights[:, ::_GAIN_STRIDE, ::_GAIN_STRIDE]).ravel()

    count = len(scores)
    totals = [np.bincount(labels, plane.ravel(), count) for plane in scores]
    totals_by_layer = np.stack(totals, axis=1) / labels.size
    shares = np.bincount(labels, minlength=count) / labels.size
    least_gain = np.where(on_trial, settings.least_gain, settings.distinct_gain)
    least_own_gain = settings.least_own_gain * on_trial
    return _merge(totals_by_layer, shares, least_gain, least_own_gain)


def _merge(
    totals: Float[Host, "layers layers"],
    shares: Float[Host, " layers"],
    least_gain: Float[Host, " layers"],
    least_own_gain: Float[Host, " layers"],
) -> Bool[Host, " layers"]:
    """Merge layers, the cheapest first, until each gains enough. Return which are left.

    Args:
        totals: Entry (a, b) is the score of layer a's pixels under layer b's motion,
            for each pixel of the frame.
        shares: Each layer's share of the frame.
        least_gain: What a layer must gain for each pixel of the frame.
        least_own_gain: What it must gain for each of its own pixels.
    """
    totals = totals.copy()
    shares = shares.copy()
    kept = np.ones(len(shares), bool)
    while kept.sum() > 1:
        possible = np.outer(kept, kept)
        np.fill_diagonal(possible, False)
        gains = totals.diagonal()[:, None] - totals
        required = np.maximum(least_gain, least_own_gain * shares)
        margins = np.where(possible, gains / required[:, None], np.inf)
        source, target = np.unravel_index(margins.argmin(), margins.shape)
        if margins[source, target] > 1:
            break
        kept[source] = False
        totals[target] += totals[source]
        shares[target] += shares[source]
    return kept


@jax.jit
def _dense_flow(
    layers: LayerClasses, level: Level, weights: Float[Array, "layers rows cols"]
) -> Float[Array, "rows cols 2"]:
    """The flow of each pixel's most probable layer, with a local correction."""
    flows = affine.flows(jnp.asarray(layers.motions), level.basis())
    labels = weights.argmax(0)
    layered = pick(flows, jnp.broadcast_to(labels, flows.shape[1:]))
    images = jnp.stack([level.first, layers.exposure.corrected(level.second)])
    return jnp.moveaxis(polished(images, layered, layers.settings.polishing), 0, -1)
