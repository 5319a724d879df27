"""Dense flow: block matching on a pyramid, and refinement by local least squares."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from mixedstate.arrays import AnyArray, Shape
from mixedstate.models.motion_clusters.settings import Matching, Polishing
from mixedstate.models.video.imaging import box, doubled, gradient, halved, warped

MATCH_STRIDE = 2
"""Matches are found for every other pixel of every other row."""

# It keeps a mean over no consistent shifts at 0.
_LEAST_WEIGHT = 1e-6
_DIRECTIONS = ((0, 1), (1, 0), (0, -1), (-1, 0))

Image = Float[Array, "rows cols"]
Images = Float[Array, "2 rows cols"]
"""The first image and the second."""
Flow = Float[Array, "2 rows cols"]
"""To the right, then down, in pixels of the images."""


class Matches(NamedTuple):
    """A rough flow in pixels of the whole frame, with a confidence from 0 to 1."""

    flow: Flow
    confidence: Image


@functools.partial(jax.jit, static_argnames="settings")
def match(
    first: Float[AnyArray, "rows cols"],
    second: Float[AnyArray, "rows cols"],
    settings: Matching,
) -> Matches:
    """The flow from the first frame to the second, found from coarse to fine."""
    depth = _depth(first.shape, settings)
    images = jnp.stack([first, second])
    pyramid = []
    for _ in range(depth):
        images = halved(images)
        pyramid.append(images - box(images, settings.detail_window))

    flow, consistent = _coarsest_flow(pyramid[-1], depth, settings)
    for level in reversed(pyramid[:-1]):
        shape = level.shape[1:]
        consistent = doubled(consistent, shape)
        flow = 2 * doubled(flow, shape)
        flow = _propagated(level, flow, [settings.neighbour_distance], settings)
        flow = _refined(level, flow, settings)

    confidence = _confidence(pyramid[0], flow, consistent, settings)
    return Matches(MATCH_STRIDE * flow, confidence)


def _depth(shape: Shape, settings: Matching) -> int:
    """How many times a frame is halved."""
    least = 1 if min(shape) < settings.small_side else 2
    # Each halving leaves a quarter of the pixels.
    needed = math.ceil(math.log(math.prod(shape) / settings.coarse_pixels, 4))
    return max(least, needed)


def _coarsest_flow(
    images: Images, depth: int, settings: Matching
) -> tuple[Flow, Image]:
    """The flow at the top of the pyramid, and 1 where it is consistent, or else 0."""
    radius = max(math.ceil(settings.reach / 2**depth), settings.least_radius)
    half_side = max(min(images.shape[1:]) // 2, 1)
    searched, consistent = _block_matches(images, min(radius, half_side), settings)
    searched = _filled(searched, consistent, settings.fill_window)
    farthest = settings.neighbour_distance
    distances = [farthest // 2**k for k in range(int(math.log2(farthest)) + 1)]
    searched = _propagated(images, searched, distances, settings)
    searched = _refined(images, searched, settings)

    # Among many shifts a false one can beat a true half-pixel one, so small motions
    # are also sought by refining a flow of zero.
    small = _refined(images, jnp.zeros_like(searched), settings)
    small = _refined(images, small, settings)
    better = _mismatch(images, small, settings) < _mismatch(images, searched, settings)
    return jnp.where(better[None], small, searched), jnp.where(better, 1, consistent)


def _confidence(
    images: Images, flow: Flow, consistent: Image, settings: Matching
) -> Image:
    """High where a match is consistent, and explains detail in the image."""
    contrast = box(jnp.abs(images[0]), settings.window)
    worst_mismatch = settings.mismatch_ratio * contrast + settings.mismatch_floor
    explained = jnp.clip(1 - _mismatch(images, flow, settings) / worst_mismatch, 0, 1)
    least = settings.inconsistent_confidence
    consistency = least + (1 - least) * consistent
    return consistency * explained * contrast / (contrast + settings.flat_contrast)


def _mismatch(images: Images, flow: Flow, settings: Matching) -> Image:
    """The local mean of the truncated difference that a flow leaves."""
    second, inside = warped(images[1], flow)
    difference = jnp.abs(jnp.where(inside, second, 0) - images[0])
    return box(jnp.minimum(difference, settings.mismatch_cap), settings.window)


class _Best(NamedTuple):
    """Each pixel's lowest cost so far, and the number of the shift that gave it."""

    cost: Image
    shift: Int[Array, "rows cols"]

    @classmethod
    def none(cls, like: Image) -> "_Best":
        return cls(jnp.full_like(like, jnp.inf), jnp.zeros(like.shape, jnp.int32))

    def offered(self, cost: Image, shift: Int[Array, ""]) -> "_Best":
        better = cost < self.cost
        return _Best(jnp.minimum(cost, self.cost), jnp.where(better, shift, self.shift))


def _block_matches(
    images: Images, radius: int, settings: Matching
) -> tuple[Flow, Image]:
    """The best whole shift of each block, and whether it is consistent.

    A shift is consistent if the block that it lands on chooses, to within a pixel, the
    same shift backward. One search finds both directions.
    """
    first, second = images
    rows, cols = first.shape
    side = 2 * radius + 1
    padded = jnp.pad(second, radius, constant_values=jnp.nan)
    cap = settings.block_cap

    def try_shift(shift: Array, best: tuple[_Best, _Best]) -> tuple[_Best, _Best]:
        forward, backward = best
        down, right = divmod(shift, side)

        def crop(array: Array) -> Array:
            return lax.dynamic_slice(array, (down, right), (rows, cols))

        def paste(array: Array, part: Array) -> Array:
            return lax.dynamic_update_slice(array, part, (down, right))

        difference = jnp.abs(crop(padded) - first)
        capped = jnp.where(jnp.isnan(difference), cap / 2, cap)
        truncated = jnp.where(difference < cap, difference, capped)
        length = (abs(down - radius) + abs(right - radius)).astype(jnp.float32)
        cost = box(truncated, settings.window) + settings.shift_penalty * length

        # The backward search is kept on the padded second image, where blocks land.
        landed = jax.tree.map(crop, backward).offered(cost, shift)
        return forward.offered(cost, shift), jax.tree.map(paste, backward, landed)

    start = (_Best.none(first), _Best.none(padded))
    forward, backward = lax.fori_loop(
        jnp.int32(0), jnp.int32(side**2), try_shift, start
    )
    down, right = divmod(forward.shift, side)
    row, col = jnp.indices((rows, cols), jnp.int32)
    back_down, back_right = divmod(backward.shift[row + down, col + right], side)
    consistent = (jnp.abs(back_down - down) <= 1) & (jnp.abs(back_right - right) <= 1)
    flow = jnp.stack([right, down]).astype(jnp.float32) - radius
    return flow, consistent.astype(jnp.float32)


def _filled(flow: Flow, consistent: Image, window: int) -> Flow:
    """Replace each inconsistent shift by the mean of the consistent ones nearby."""
    weights = consistent[None]
    nearby = box(flow * weights, window) / (box(weights, window) + _LEAST_WEIGHT)
    return jnp.where(weights > 0, flow, nearby)


def _propagated(
    images: Images, flow: Flow, distances: list[int], settings: Matching
) -> Flow:
    """Let each pixel take a neighbour's flow where that fits better, as in PatchMatch.

    This mends outliers and sharpens the edges of objects.
    """
    margin = max(distances)
    directions = np.array(_DIRECTIONS)
    offsets = np.concatenate([distance * directions for distance in distances])
    corners = jnp.asarray(margin + offsets, jnp.int32)

    def try_neighbour(k: Array, best: tuple[Flow, Image]) -> tuple[Flow, Image]:
        flow, cost = best
        padded = jnp.pad(flow, ((0, 0), (margin, margin), (margin, margin)), "edge")
        other = lax.dynamic_slice(padded, (jnp.int32(0), *corners[k]), flow.shape)
        other_cost = _mismatch(images, other, settings)
        better = other_cost < cost
        return jnp.where(better[None], other, flow), jnp.minimum(other_cost, cost)

    start = (flow, _mismatch(images, flow, settings))
    flow, _ = lax.fori_loop(0, len(corners), try_neighbour, start)
    return flow


def _refined(images: Images, flow: Flow, settings: Matching) -> Flow:
    """Lucas–Kanade steps in which each pixel is linearised around its own flow."""
    first, second = images
    gx, gy = gradient(first)
    xx, xy, yy = box(jnp.stack([gx * gx, gx * gy, gy * gy]), settings.window)
    damping = settings.damping

    def step(_: Array, flow: Flow) -> Flow:
        moved, inside = warped(second, flow)
        residual = jnp.clip(moved - first, -settings.step_cap, settings.step_cap)
        right, down = flow
        target = gx * right + gy * down - jnp.where(inside, residual, 0)
        moments = [gx * target + damping * right, gy * target + damping * down]
        bx, by = box(jnp.stack(moments), settings.window)
        return _solve_2x2(xx + damping, xy, yy + damping, bx, by)

    improved: Array = lax.fori_loop(0, settings.steps, step, flow)
    return improved


def polished(images: Images, flow: Flow, settings: Polishing) -> Flow:
    """A flow with a small local correction, by robust Lucas–Kanade steps."""
    first, second = images - box(images, settings.detail_window)
    gx, gy = gradient(first)
    damping = settings.damping

    def step(_: Array, flow: Flow) -> Flow:
        moved, inside = warped(second, flow)
        residual = moved - first
        outlyingness = 1 + residual**2 / settings.outlier_variance
        weight = inside.astype(residual.dtype) / outlyingness
        products = jnp.stack([gx * gx, gx * gy, gy * gy, gx * residual, gy * residual])
        xx, xy, yy, bx, by = box(weight[None] * products, settings.window)
        return flow - _solve_2x2(xx + damping, xy, yy + damping, bx, by)

    improved: Array = lax.fori_loop(0, settings.steps, step, flow)
    return improved


def _solve_2x2(xx: Image, xy: Image, yy: Image, bx: Image, by: Image) -> Flow:
    """Solve [[xx, xy], [xy, yy]] · flow = (bx, by) at every pixel, by Cramer's rule."""
    determinant = xx * yy - xy * xy
    return jnp.stack([yy * bx - xy * by, xx * by - xy * bx]) / determinant[None]
