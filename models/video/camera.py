"""The camera's own motion between two frames, and any change in its exposure.

The motion is a shift. It is found from coarse to fine, by regressing the frames'
difference on their gradient, their mean and a constant. Each block of pixels counts by
the inverse of its squared residual, so that rigid parts of the scene outweigh a
texture.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Float32, Shaped

from mixedstate.arrays import Host

Image = Float32[Host, "_ _"]
Shift = Float[Host, " 2"]
"""Pixels down, and to the right."""

BLOCK = 8
"""The side of a block."""

FLOOR = 1e-4
"""A squared residual that is as good as zero: about half a grey level."""

# The pyramid runs from at most this many pixels down to a short side of at least this.
_MOST_PIXELS = 2**17
_LEAST_SIDE = 40
_REWEIGHTINGS = 5
# A level takes up to this many steps, until one is shorter than this many of its
# pixels.
_MOST_STEPS = 3
_SHORT_STEP = 0.1
_LANCZOS_LOBES = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Registration:
    """How the second of two standardised frames lies on the first.

    Attributes:
        shift: How far the scene has moved.
        gain: The relative change in contrast.
        offset: The change in the mean grey level.
        residuals: The mean squared difference in each block, once all three are undone.
        unshifted: The same if only the gain and the offset are.
        moments: Each block's mean of z zᵀ, for z = (∂y, ∂x, mean, 1, residual).
        reduction: How many pixels of the frames make one of those blocks' pixels.
    """

    shift: Shift
    gain: float
    offset: float
    residuals: Float[Host, "rows cols"]
    unshifted: Float[Host, "rows cols"]
    moments: Float[Host, "_ _ 5 5"]
    reduction: int

    @functools.cached_property
    def ratios(self) -> Float[Host, "rows cols"]:
        """The share of each block's squared difference that the shift leaves."""
        return np.asarray((self.residuals + FLOOR) / (self.unshifted + FLOOR))

    @functools.cached_property
    def lower_quartiles(self) -> Float[Host, " 2"]:
        """Those of the ratios and of the residuals."""
        return np.asarray(np.quantile([self.ratios, self.residuals], 0.25, (1, 2)))

    def advantage_over(self, shift: Shift, relit: bool) -> float:
        """The mean log ratio of the residuals at a nearby shift to ours."""
        light = (0.0, 0.0) if relit else (self.gain, self.offset)
        change = np.array([*(shift - self.shift) / self.reduction, *light, 1])
        others = np.maximum(self.moments @ change @ change, 0)
        return float(np.mean(np.log((others + FLOOR) / (self.residuals + FLOOR))))


def register(
    first: Shaped[Host, "rows cols"],
    second: Shaped[Host, "rows cols"],
    standardise: Callable[[Host], Image] = np.asarray,
) -> Registration:
    """Estimate the camera's part in the difference of two frames.

    They are standardised, if they are not yet, only once they are small.
    """
    reduction = 1
    while first.size > _MOST_PIXELS and min(first.shape) >= 2 * _LEAST_SIDE:
        first = halved(first)
        second = halved(second)
        reduction *= 2
    first = standardise(first)
    second = standardise(second)
    levels = [(first, second)]
    while min(levels[-1][0].shape) >= 2 * _LEAST_SIDE:
        levels.append((halved(levels[-1][0]), halved(levels[-1][1])))

    shift = np.zeros(2)
    for level in reversed(levels):
        shift = 2 * shift
        for _ in range(_MOST_STEPS):
            moments = _block_moments(*aligned(level[0], level[1], shift))
            coefficients = _robust_regression(moments)
            shift = np.clip(shift - coefficients[:2], *_reach(level[0]))
            if np.abs(coefficients[:2]).max() < _SHORT_STEP:
                break

    # Replace the difference, in the moments, by the residual of the regression.
    to_residual = np.eye(5)
    to_residual[4, :4] = -coefficients
    moments = to_residual @ moments @ to_residual.T
    gain, offset = coefficients[2:].tolist()
    unshifted = (relit(second, gain, offset) - first)[1:-1, 1:-1]
    return Registration(
        reduction * shift,
        gain,
        offset,
        np.maximum(moments[..., 4, 4], 0),
        block_means(unshifted**2),
        moments,
        reduction,
    )


def aligned(first: Image, second: Image, shift: Shift) -> tuple[Image, Image]:
    """Both frames with a shift undone, to within a quarter of a pixel of the first.

    They share its fraction equally, so that resampling blurs them alike. Where the
    second has left the view, it repeats the first.
    """
    if not shift.any():
        return first, second
    half_fraction = (shift - np.round(shift)) / 2
    first = resampled(first, -half_fraction)
    second = resampled(second, shift - half_fraction)
    for axis, distance in enumerate(shift):
        margin = math.ceil(abs(distance))
        border = slice(-margin, None) if distance > 0 else slice(margin)
        second.swapaxes(0, axis)[border] = first.swapaxes(0, axis)[border]
    return first, second


def relit(second: Image, gain: float, offset: float) -> Image:
    """The second frame at the exposure of the first."""
    # This solves: second − first = gain · (first + second) / 2 + offset.
    lit = second * np.float32(1 - gain / 2) - np.float32(offset)
    return np.asarray(lit / np.float32(1 + gain / 2))


def block_means(image: Float[Host, "rows cols"]) -> Float[Host, "_ _"]:
    """The mean of each whole block."""
    return np.asarray(_in_blocks(image).mean(axis=-1))


def _reach(image: Image) -> tuple[Host, Host]:
    """The range of shifts that leave most of a frame in view."""
    quarter = np.array(image.shape) / 4
    return -quarter, quarter


def resampled(image: Image, shift: Shift) -> Image:
    """The value at each pixel plus a shift, by Lanczos interpolation."""
    for axis, distance in enumerate(shift):
        whole = math.floor(distance)
        steps = np.arange(1 - _LANCZOS_LOBES, 1 + _LANCZOS_LOBES)
        lags = steps - (distance - whole)
        taps = np.sinc(lags) * np.sinc(lags / _LANCZOS_LOBES)
        taps = (taps / taps.sum()).astype(np.float32)

        length = image.shape[axis]
        sources = np.arange(length + len(steps) - 1) + whole + steps[0]
        padded = image.take(sources, axis, mode="clip").swapaxes(0, axis)
        total = taps[0] * padded[:length]
        for start, tap in enumerate(taps[1:], 1):
            total += tap * padded[start : start + length]
        image = total.swapaxes(0, axis)
    return image


def halved(image: Shaped[Host, "rows cols"]) -> Float[Host, "_ _"]:
    """Every second pixel, after a [1 2 1] blur."""
    dtype = np.result_type(image.dtype, np.float32)
    rows = np.multiply(image[1:-1:2], 2, dtype=dtype)
    rows += image[:-2:2]
    rows += image[2::2]
    both = rows[:, :-2:2] + rows[:, 2::2] + 2 * rows[:, 1:-1:2]
    return np.asarray(both * np.float32(1 / 16))


def _in_blocks(images: Float[Host, "*stack rows cols"]) -> Float[Host, "..."]:
    """From axes (*stack, row, col) to (block row, block col, *stack, pixel)."""
    *stack, height, width = images.shape
    side = min(BLOCK, height, width)
    rows = height // side
    cols = width // side
    whole = images[..., : rows * side, : cols * side]
    blocks = whole.reshape(-1, rows, side, cols, side).transpose(1, 3, 0, 2, 4)
    return np.asarray(blocks.reshape(rows, cols, *stack, side * side))


def _block_moments(first: Image, second: Image) -> Float[Host, "_ _ 5 5"]:
    mean = (first + second) * np.float32(0.5)
    z = np.ones((5, mean.shape[0] - 2, mean.shape[1] - 2), np.float32)
    np.subtract(mean[2:, 1:-1], mean[:-2, 1:-1], out=z[0])
    np.subtract(mean[1:-1, 2:], mean[1:-1, :-2], out=z[1])
    z[:2] *= 0.5
    z[2] = mean[1:-1, 1:-1]
    np.subtract(second[1:-1, 1:-1], first[1:-1, 1:-1], out=z[4])
    blocks = _in_blocks(z)
    return np.asarray(blocks @ blocks.swapaxes(-1, -2) / blocks.shape[-1], float)


def _robust_regression(moments: Float[Host, "_ _ 5 5"]) -> Float[Host, " 4"]:
    """The coefficients of the difference, by iteratively reweighted least squares."""
    flat = moments.reshape(-1, 25)
    # Black bars and burnt-out sky show neither motion nor exposure.
    has_detail = flat[:, 0] + flat[:, 6] > FLOOR / 100
    coefficients = np.zeros(4)
    for _ in range(_REWEIGHTINGS):
        to_residual = np.append(-coefficients, 1)
        residuals = flat @ np.outer(to_residual, to_residual).ravel()
        weights = has_detail / (np.maximum(residuals, 0) + FLOOR)
        total = (weights @ flat).reshape(5, 5)
        ridge = 1e-6 * (1 + np.trace(total[:4, :4])) * np.eye(4)
        coefficients = np.linalg.solve(total[:4, :4] + ridge, total[:4, 4])
    return coefficients
