"""A rough dense flow to start from: block matching on a pyramid, refined by local least squares."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mixedstate.arrays import Shape
from mixedstate.models.video.imaging import (
    box,
    doubled,
    gradient,
    grid,
    halved,
    sampled,
)

_REACH = 36  # pixels, or 9 at the coarsest level of a large frame
_COARSE_PIXELS = 20_000


class Matches(NamedTuple):
    """Flow at every other pixel, in pixels of the whole frame, with a trust from 0 to 1."""

    flow: Array
    trust: Array


def depth(shape: Shape) -> int:
    """How many times a frame is halved for matching."""
    return max(
        1 if min(shape) < 128 else 2,
        math.ceil(math.log(math.prod(shape) / _COARSE_PIXELS, 4)),
    )


@jax.jit
def match(first: Array, second: Array) -> Matches:
    """The flow from the first frame to the second."""
    pyramid = [jnp.stack([first, second])]
    for _ in range(depth(first.shape)):
        pyramid.append(halved(pyramid[-1]))
    details = [
        level - box(level, 7) for level in pyramid[1:]
    ]  # which a change of exposure hardly alters
    radius = min(
        max(-(-_REACH // 2 ** len(details)), 9), max(min(details[-1].shape[1:]) // 2, 1)
    )
    flow, agreed = _blocks(details[-1][0], details[-1][1], radius)
    flow = _refined(
        details[-1], _borrowed(details[-1], _filled(flow, agreed), (4, 2, 1))
    )
    # Among many shifts a false one can beat a true half-pixel one, so small motions get a second route.
    near = _refined(details[-1], _refined(details[-1], jnp.zeros_like(flow)))
    better = mismatch(details[-1], near) < mismatch(details[-1], flow)
    flow, agreed = jnp.where(better, near, flow), jnp.where(better, 1, agreed)
    for level in reversed(details[:-1]):
        flow, agreed = (
            2 * doubled(flow, level.shape[1:]),
            doubled(agreed, level.shape[1:]),
        )
        flow = _refined(level, _borrowed(level, flow, (4,)))
    # A match is trusted as far as it explains the picture's own detail.
    detail = box(jnp.abs(details[0][0]), 5)
    explained = jnp.clip(1 - mismatch(details[0], flow) / (2.4 * detail + 0.1), 0, 1)
    return Matches(
        2 * flow, (0.3 + (1 - 0.3) * agreed) * explained * detail / (detail + 1)
    )


def mismatch(pair: Array, flow: Array) -> Array:
    """The local mean of the truncated difference that a flow leaves between two pictures."""
    x, y = grid(pair.shape[1:])
    warped, inside = sampled(pair[1], x + flow[0], y + flow[1])
    return box(jnp.minimum(jnp.abs(jnp.where(inside, warped, 0) - pair[0]), 12), 5)


def _borrowed(pair: Array, flow: Array, distances: tuple[int, ...]) -> Array:
    """Let each pixel take a neighbour's flow where that fits better, which mends outliers and edges."""
    width = max(distances)
    steps = jnp.array(
        [
            (d * i, d * j)
            for d in distances
            for i, j in ((0, 1), (1, 0), (0, -1), (-1, 0))
        ],
        jnp.int32,
    )

    def attempt(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        flow, cost = state
        padded = jnp.pad(flow, ((0, 0), (width, width), (width, width)), "edge")
        other = lax.dynamic_slice(
            padded, (jnp.int32(0), *(width + steps[k])), flow.shape
        )
        new = mismatch(pair, other)
        return jnp.where(new < cost, other, flow), jnp.minimum(new, cost)

    return lax.fori_loop(0, len(steps), attempt, (flow, mismatch(pair, flow)))[0]  # type: ignore[no-any-return]


def _blocks(first: Array, second: Array, radius: int) -> tuple[Array, Array]:
    """The best whole shift of each block, and whether the block that it lands on points back."""
    (rows, cols), side = first.shape, 2 * radius + 1
    padded = jnp.pad(second, radius, constant_values=jnp.nan)

    def attempt(k: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        cost, shift, back_cost, back_shift = state
        at = (k // side, k % side)
        gap = jnp.abs(lax.dynamic_slice(padded, at, (rows, cols)) - first)
        # A slight preference for small shifts settles flat regions.
        new = box(
            jnp.where(gap < 10, gap, jnp.where(jnp.isnan(gap), 5, 10)), 5
        ) + 0.01 * (abs(at[0] - radius) + abs(at[1] - radius))
        old, old_shift = (
            lax.dynamic_slice(a, at, (rows, cols)) for a in (back_cost, back_shift)
        )
        back_cost = lax.dynamic_update_slice(back_cost, jnp.minimum(new, old), at)
        back_shift = lax.dynamic_update_slice(
            back_shift, jnp.where(new < old, k, old_shift), at
        )
        return (
            jnp.minimum(new, cost),
            jnp.where(new < cost, k, shift),
            back_cost,
            back_shift,
        )

    start = [
        a
        for like in (first, padded)
        for a in (jnp.full_like(like, jnp.inf), jnp.zeros(like.shape, jnp.int32))
    ]
    _, shift, _, back_shift = lax.fori_loop(
        jnp.int32(0), jnp.int32(side**2), attempt, tuple(start)
    )
    down, right = shift // side, shift % side
    back = back_shift[jnp.arange(rows)[:, None] + down, jnp.arange(cols) + right]
    agreed = (jnp.abs(back // side - down) <= 1) & (jnp.abs(back % side - right) <= 1)
    return jnp.stack([right, down]).astype(jnp.float32) - radius, agreed.astype(
        jnp.float32
    )


def _filled(flow: Array, agreed: Array) -> Array:
    """Replace doubtful shifts by the mean of the trusted ones nearby."""
    return jnp.where(agreed > 0, flow, box(flow * agreed, 7) / (box(agreed, 7) + 1e-6))


def _refined(pair: Array, flow: Array) -> Array:
    """Lucas–Kanade steps in which each pixel is linearised around its own flow."""
    (x, y), (gx, gy) = grid(pair.shape[1:]), gradient(pair[0])
    xx, xy, yy = box(jnp.stack([gx * gx, gx * gy, gy * gy]), 5)
    prior = 0.5

    def step(_: Array, flow: Array) -> Array:
        warped, inside = sampled(pair[1], x + flow[0], y + flow[1])
        target = (
            gx * flow[0]
            + gy * flow[1]
            - jnp.where(inside, jnp.clip(warped - pair[0], -15, 15), 0)
        )
        bx, by = box(
            jnp.stack([gx * target + prior * flow[0], gy * target + prior * flow[1]]), 5
        )
        return _solved(xx + prior, xy, yy + prior, bx, by)

    return lax.fori_loop(0, 3, step, flow)  # type: ignore[no-any-return]


def polished(pair: Array, flow: Array) -> Array:
    """A layered flow with a small local correction, for the detail that affine layers miss."""
    pair = pair - box(pair, 7)
    (x, y), (gx, gy) = grid(pair.shape[1:]), gradient(pair[0])

    def step(_: Array, flow: Array) -> Array:
        warped, inside = sampled(pair[1], x + flow[0], y + flow[1])
        change = warped - pair[0]
        weight = inside / (1 + change**2 / 10)
        xx, xy, yy, bx, by = box(
            weight * jnp.stack([gx * gx, gx * gy, gy * gy, gx * change, gy * change]), 7
        )
        return flow - _solved(xx + 10, xy, yy + 10, bx, by)

    return lax.fori_loop(0, 2, step, flow)  # type: ignore[no-any-return]


def _solved(xx: Array, xy: Array, yy: Array, bx: Array, by: Array) -> Array:
    return jnp.stack([yy * bx - xy * by, xx * by - xy * bx]) / (xx * yy - xy * xy)
