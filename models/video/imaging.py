"""Small image operations in JAX. An image is the last two axes of an array."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Bool, Float

from mixedstate.arrays import AnyArray, Numeric, Shape

_ROWS = -2
_COLS = -1

_CENTRAL_DIFFERENCE = (-0.5, 0.0, 0.5)
_BINOMIAL = (1 / 16, 1 / 4, 3 / 8, 1 / 4, 1 / 16)
_MEAN_WITH_NEXT = (0.0, 0.5, 0.5)

# The floor in Rennie (2005), which keeps the coupling of equal pixels finite.
_LEAST_COMPATIBILITY = 0.02


def _correlated(image: Array, taps: tuple[float, ...], axis: int) -> Array:
    """Correlate with an odd number of taps along an axis, repeating the border."""
    widths = [(0, 0)] * image.ndim
    widths[axis] = (len(taps) // 2, len(taps) // 2)
    padded = jnp.pad(image, widths, "edge")
    # XLA fuses a sum of slices with what surrounds it, which it cannot do for a
    # convolution.
    length = image.shape[axis]
    terms = [
        tap * lax.slice_in_dim(padded, start, start + length, axis=axis)
        for start, tap in enumerate(taps)
        if tap != 0
    ]
    return jnp.asarray(sum(terms))


def _smoothed(image: Array, taps: tuple[float, ...]) -> Array:
    return _correlated(_correlated(image, taps, _ROWS), taps, _COLS)


def box(
    image: Float[Array, "*batch rows cols"], side: int
) -> Float[Array, "*batch rows cols"]:
    """The mean over a square of odd side around each pixel."""
    return _smoothed(image, (1 / side,) * side)


def gradient(
    image: Float[Array, "rows cols"],
) -> tuple[Float[Array, "rows cols"], Float[Array, "rows cols"]]:
    """The slope to the right, and the slope downward."""
    right = _correlated(image, _CENTRAL_DIFFERENCE, _COLS)
    down = _correlated(image, _CENTRAL_DIFFERENCE, _ROWS)
    return right, down


def halved(image: Float[Array, "*batch rows cols"]) -> Float[Array, "*batch _ _"]:
    """The next level of a Gaussian pyramid. Its pixel i is pixel 2i of the image."""
    return _smoothed(image, _BINOMIAL)[..., ::2, ::2]


def doubled(
    image: Float[Array, "*batch rows cols"], shape: Shape
) -> Float[Array, "*batch _ _"]:
    """A halved image, brought back to its first shape by linear interpolation."""
    for axis, length in zip((_ROWS, _COLS), shape):
        repeated = jnp.repeat(image, 2, axis)
        interpolated = _correlated(repeated, _MEAN_WITH_NEXT, axis)
        image = lax.slice_in_dim(interpolated, 0, length, axis=axis)
    return image


def grid(
    shape: Shape, stride: int = 1
) -> tuple[Float[Array, "rows cols"], Float[Array, "rows cols"]]:
    """The column and the row of every `stride`-th pixel."""
    rows, cols = jnp.indices(shape, jnp.float32)
    return cols[::stride, ::stride], rows[::stride, ::stride]


def warped(
    image: Float[Array, "rows cols"],
    flow: Float[Array, "*batch 2 _ _"],
    stride: int = 1,
) -> tuple[Float[Array, "*batch _ _"], Bool[Array, "*batch _ _"]]:
    """The image where a flow takes every `stride`-th pixel, and whether that is inside.

    Values are bilinear, and beyond the image its border repeats.
    """
    rows, cols = image.shape
    batch_axes = tuple(range(flow.ndim - 3))
    start_x, start_y = grid(image.shape, stride)
    x = jnp.expand_dims(start_x, batch_axes) + flow[..., 0, :, :]
    y = jnp.expand_dims(start_y, batch_axes) + flow[..., 1, :, :]
    inside = (x > -0.5) & (x < cols - 0.5) & (y > -0.5) & (y < rows - 0.5)
    return map_coordinates(image, [y, x], order=1, mode="nearest"), inside


@jax.jit
def edge_compatibility(
    image: Float[AnyArray, "rows cols"], contrast: Numeric
) -> Float[Array, "2 rows cols"]:
    """How well two different labels suit each edge, to the right and then downward.

    It is 1 − exp(−|step| / contrast), for the step in grey level across the edge, and
    at least 0.02.
    """

    def steps(axis: int) -> Array:
        last = lax.slice_in_dim(image, -1, None, axis=axis)
        return jnp.diff(image, axis=axis, append=last)

    sizes = jnp.abs(jnp.stack([steps(_COLS), steps(_ROWS)]))
    return jnp.maximum(_LEAST_COMPATIBILITY, 1 - jnp.exp(-sizes / contrast))
