"""The default method: affine layers under a robust likelihood."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mixedstate.arrays import Host, Shape
from mixedstate.inference.labels.field import pick
from mixedstate.inference.labels.propagation import BeliefPropagation
from mixedstate.models.labelling import Labeller, best_labels
from mixedstate.models.motion_clusters import affine
from mixedstate.models.motion_clusters.matching import Matches, match, polished
from mixedstate.models.potts import Potts
from mixedstate.models.video.imaging import (
    doubled,
    edge_similarity,
    gradient,
    grid,
    halved,
    sampled,
)

ENGINE = BeliefPropagation(iterations=2, tolerance=0, schedule="sequential")
_STRONGEST = 15.0
_ROUNDS = 3
_MOST_CHOSEN = 8
# What a cluster must gain, in nats for each pixel of the frame and for each of its own: to be chosen by
# "auto", and to count as distinct from the others.
_WORTH_A_CLUSTER, _DISTINCT = (0.004, 0.25), (2e-4, 0.0)


class Level(NamedTuple):
    """A pair of frames at one resolution, with what does not change as EM runs."""

    first: Array
    second: Array
    slopes: Array
    coupling: Array
    matches: Matches


@functools.partial(jax.jit, static_argnums=3)
def _level(first: Array, second: Array, matches: Matches, step: int) -> Level:
    if step == 2:
        first, second = halved(first), halved(second)
    else:
        matches = Matches(*(doubled(part, first.shape) for part in matches))
    # The published compatibility to the eighth power: real residuals are far from independent.
    coupling = -8 * jnp.log(edge_similarity(first, 30))
    coupling = jnp.minimum(coupling, _STRONGEST) * (0.5 if step == 2 else 1)
    return Level(first, second, jnp.stack(gradient(first)), coupling, matches)


def _residuals(
    level: Level, flows: Array, step: int, every: int = 1
) -> tuple[Array, Array, Array]:
    """The warped second frame, whether it is within the picture, and the residual's variance."""
    x, y = (g[::every, ::every] for g in grid(level.first.shape))
    warped, inside = sampled(
        level.second, x + flows[:, 0] / step, y + flows[:, 1] / step
    )
    slopes = level.slopes[:, ::every, ::every]
    return warped, inside, 1.5 + 0.16 * (slopes[0] ** 2 + slopes[1] ** 2)


@functools.partial(jax.jit, static_argnums=(5, 6))
def _log_unary(
    level: Level,
    motions: Array,
    exposure: Array,
    shares: Array,
    spreads: Array,
    shape: Shape,
    step: int,
    unseen: float = 1.5,
) -> Array:
    flows = affine.flows(motions, affine.basis(shape, step))
    warped, inside, variance = _residuals(level, flows, step)
    # Student's t with 2 degrees of freedom. The cap stands for occlusion, and half of it for leaving the frame.
    cost = 1.5 * jnp.log(
        1 + (exposure[0] * warped + exposure[1] - level.first) ** 2 / (2 * variance)
    )
    cost = jnp.where(inside, jnp.minimum(cost, 3), unseen)
    errors = (flows[:, 0] - level.matches.flow[0]) ** 2 + (
        flows[:, 1] - level.matches.flow[1]
    ) ** 2
    spreads = spreads[:, None, None]
    # Where matches are trusted they count too, most for the layer that they follow most closely.
    guide = (
        0.1
        * level.matches.trust
        * (jnp.log(1 + errors / spreads) + 4 * jnp.log(spreads))
    )
    # At full weight a prior on the shares feeds on itself.
    prior = jnp.where(shares > 0, 0.015 * jnp.log(shares), -jnp.inf)[:, None, None]
    return jnp.moveaxis(prior - 0.8 * cost - guide, 0, -1)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _maximise(
    level: Level,
    motions: Array,
    exposure: Array,
    weights: Array,
    shape: Shape,
    step: int,
) -> tuple[Array, Array]:
    """Re-warped Gauss–Newton steps on each motion, and the second frame's gain and offset."""
    every = max(round((level.first.size / (4000 * len(motions))) ** 0.5), 1)
    terms, weights, first = (
        affine.basis(shape, step * every),
        weights[:, ::every, ::every],
        level.first[::every, ::every],
    )
    design = (level.slopes[:, None, ::every, ::every] * terms / step).reshape(6, -1)
    outer = (design[:, None] * design).reshape(36, -1)

    def improve(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        motions, exposure = state
        warped, inside, variance = _residuals(
            level, affine.flows(motions, terms), step, every
        )
        residual = exposure[0] * warped + exposure[1] - first
        trust = weights * inside / (2 * variance + residual**2)
        hessian = affine.product(
            "kn,an->ka", trust.reshape(len(motions), -1), outer
        ).reshape(-1, 6, 6)
        slope = affine.product(
            "kn,an->ka", (trust * residual).reshape(len(motions), -1), design
        )
        change = jnp.linalg.solve(
            hessian + 0.5 * jnp.eye(6, dtype=jnp.float32), slope[..., None]
        )
        total = trust.sum() + 1e-6
        means = [(trust * image).sum() / total for image in (first, warped)]
        spreads = [
            jnp.sqrt((trust * (image - mean) ** 2).sum() / total + 1)
            for image, mean in zip((first, warped), means)
        ]
        gain = spreads[0] / spreads[1]
        # Reweighted steps fall short, so they are lengthened.
        return motions - 1.5 * change.reshape(-1, 2, 3), jnp.stack(
            [gain, means[0] - gain * means[1]]
        )

    return lax.fori_loop(0, 3, improve, (motions, exposure))  # type: ignore[no-any-return]


_doubled = jax.jit(doubled, static_argnums=1)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _spreads(
    level: Level, motions: Array, weights: Array, shape: Shape, step: int
) -> Array:
    """How far each layer's matches stray from its motion, squared. A limbed animal strays more than a wall."""
    flows, flow = (
        affine.flows(motions, affine.basis(shape, 4 * step)),
        level.matches.flow[:, ::4, ::4],
    )
    weights = weights[:, ::4, ::4] * level.matches.trust[::4, ::4] + 1e-6
    errors = ((flows - flow) ** 2).sum(1) + 1
    return jnp.exp((weights * jnp.log(errors)).sum((1, 2)) / weights.sum((1, 2)))


@jax.jit
def _dense_flow(level: Level, motions: Array, exposure: Array, beliefs: Array) -> Array:
    layered = pick(
        affine.flows(motions, affine.basis(level.first.shape)), beliefs.argmax(0)
    )
    pair = jnp.stack([level.first, exposure[0] * level.second + exposure[1]])
    return jnp.moveaxis(polished(pair, layered), 0, -1)


def _needed(unary: Host, beliefs: Host, least: tuple[float, float]) -> Host:
    """Which clusters to keep. Each in turn is dropped if others explain its pixels nearly as well."""
    scores, labels = (
        np.moveaxis(unary[::2, ::2], -1, 0).reshape(len(beliefs), -1),
        best_labels(beliefs[:, ::2, ::2]).ravel(),
    )
    totals = np.stack(
        [np.bincount(labels, np.maximum(s, -1e6), len(beliefs)) for s in scores], axis=1
    ) / len(labels)
    kept, sizes = (
        np.ones(len(beliefs), bool),
        np.bincount(labels, minlength=len(beliefs)) / len(labels),
    )
    while kept.sum() > 1:
        rivals = kept & kept[:, None] & ~np.eye(len(kept), dtype=bool)
        losses = np.where(rivals, totals.diagonal()[:, None] - totals, np.inf)
        losses /= np.maximum(least[0], least[1] * sizes)[:, None]
        weakest, heir = np.unravel_index(losses.argmin(), losses.shape)
        if losses[weakest, heir] > 1:
            break
        kept[weakest], totals[heir], sizes[heir] = (
            False,
            totals[heir] + totals[weakest],
            sizes[heir] + sizes[weakest],
        )
    return kept


def estimate(
    first: Host,
    second: Host,
    count: int | None,
    engine: Any,
    key: Array,
    previous: Host | None,
) -> tuple[Host, Host, Host]:
    """The motions, the probability of each at every pixel, and the dense flow. None chooses the count."""
    shape, matches, slots = first.shape, match(first, second), count or _MOST_CHOSEN
    motions = affine.propose(matches, shape, slots, key, previous)
    exposure, shares, spreads = (
        np.array([1, 0], np.float32),
        np.full(slots, 1 / slots, np.float32),
        np.ones(slots, np.float32),
    )
    level, labeller = _level(first, second, matches, 2), Labeller(engine or ENGINE)
    for _ in range(_ROUNDS):
        beliefs = labeller(
            Potts(
                _log_unary(level, motions, exposure, shares, spreads, shape, 2),
                level.coupling,
            )
        )
        motions, exposure = _maximise(level, motions, exposure, beliefs, shape, 2)
        shares, spreads = (
            beliefs.mean((1, 2)) + 1e-4,
            _spreads(level, motions, beliefs, shape, 2),
        )
    # Pixels that leave the frame are no reason for a cluster of their own.
    evidence = _log_unary(
        level,
        motions,
        exposure,
        np.ones_like(shares),
        np.ones_like(shares),
        shape,
        2,
        0.0,
    )
    kept = _needed(
        np.asarray(evidence), beliefs, _WORTH_A_CLUSTER if count is None else _DISTINCT
    )
    level = _level(first, second, matches, 1)
    motions, exposure = _maximise(
        level, motions, exposure, _doubled(beliefs, shape), shape, 1
    )
    beliefs = Labeller(engine or ENGINE)(
        Potts(
            _log_unary(level, motions, exposure, shares * kept, spreads, shape, 1),
            level.coupling,
        )
    )
    motions, exposure = _maximise(level, motions, exposure, beliefs, shape, 1)
    flow, shown = (
        np.asarray(_dense_flow(level, motions, exposure, beliefs)),
        kept | (count is not None),
    )
    return np.asarray(motions)[shown], beliefs[shown], flow
