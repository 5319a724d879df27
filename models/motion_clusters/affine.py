"""Affine motions, and the estimate that both methods return.

A motion has shape (2, 3). Its flow, to the right and downward in pixels, is
motion @ (1, x, y), where x and y are measured from the frame's centre in units of half
its longer side.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mixedstate.arrays import Host, Shape
from mixedstate.models.video.imaging import grid


class MotionEstimate(NamedTuple):
    """What a method finds in one pair of frames.

    Attributes:
        motions: The affine motion of each cluster.
        weights: The probability of each cluster at every pixel of the first frame.
        flow: The motion of every pixel: to the right, then down.
    """

    motions: Float[Host, "clusters 2 3"]
    weights: Float[Host, "clusters rows cols"]
    flow: Float[Host, "rows cols 2"]


def unit(shape: Shape) -> float:
    """The length, in pixels, in which x and y are measured."""
    return max(shape) / 2


def _centre(shape: Shape) -> tuple[float, float]:
    """The column and the row of the frame's centre."""
    rows, cols = shape
    return (cols - 1) / 2, (rows - 1) / 2


def basis(shape: Shape, stride: int = 1) -> Float[Array, "3 rows cols"]:
    """(1, x, y) at every `stride`-th pixel of a frame."""
    cols, rows = grid(shape, stride)
    centre_col, centre_row = _centre(shape)
    x = (cols - centre_col) / unit(shape)
    y = (rows - centre_row) / unit(shape)
    return jnp.stack([jnp.ones_like(x), x, y])


def flows(
    motions: Float[Array, "motions 2 3"], points: Float[Array, "3 *points"]
) -> Float[Array, "motions 2 *points"]:
    """The flow of each motion at the points of a basis."""
    # Written out, the product fuses with its consumers; a matrix product would not.
    x = points[1][None, None]
    y = points[2][None, None]
    point_axes = tuple(range(3, 2 + points.ndim))
    coefficients = jnp.expand_dims(motions, point_axes)
    return coefficients[:, :, 0] + coefficients[:, :, 1] * x + coefficients[:, :, 2] * y


def in_pixels(
    motions: Float[Host, "motions 2 3"], shape: Shape
) -> Float[Host, "motions 2 3"]:
    """The same motions as matrices that multiply (1, column, row)."""
    centre_col, centre_row = _centre(shape)
    centring = np.array([[unit(shape), 0, 0], [-centre_col, 1, 0], [-centre_row, 0, 1]])
    return np.asarray(motions @ centring / unit(shape))
