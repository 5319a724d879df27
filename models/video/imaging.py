"""Small image operations in JAX. An image is the last two axes of an array."""

import jax
import jax.numpy as jnp
from jax import Array, lax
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


def sampled(
    image: Float[Array, "rows cols"],
    x: Float[Array, "*points"],
    y: Float[Array, "*points"],
) -> tuple[Float[Array, "*points"], Bool[Array, "*points"]]:
    """Bilinear values at any points, and whether each point is within the image.

    Beyond the image its border repeats.
    """
    rows, cols = image.shape
    inside = (x > -0.5) & (x < cols - 0.5) & (y > -0.5) & (y < rows - 0.5)
    x = jnp.clip(x, 0, cols - 1)
    y = jnp.clip(y, 0, rows - 1)
    left = jnp.minimum(jnp.floor(x), cols - 2)
    top = jnp.minimum(jnp.floor(y), rows - 2)

    # One flat index with no checks of bounds is faster than `map_coordinates`.
    flat = image.ravel()
    top_left = top.astype(jnp.int32) * cols + left.astype(jnp.int32)

    def corner(offset: int) -> Array:
        pixels = flat.at[top_left + offset]
        return pixels.get(mode="promise_in_bounds", wrap_negative_indices=False)

    def between(start: Array, end: Array, share: Array) -> Array:
        return start + share * (end - start)

    upper = between(corner(0), corner(1), x - left)
    lower = between(corner(cols), corner(cols + 1), x - left)
    return between(upper, lower, y - top), inside


def warped(
    image: Float[Array, "rows cols"],
    flow: Float[Array, "*batch 2 _ _"],
    stride: int = 1,
) -> tuple[Float[Array, "*batch _ _"], Bool[Array, "*batch _ _"]]:
    """The image where a flow takes every `stride`-th pixel, as `sampled` gives it."""
    x, y = grid(image.shape, stride)
    right = flow[..., 0, :, :]
    down = flow[..., 1, :, :]
    batch = tuple(range(right.ndim - 2))
    return sampled(
        image, jnp.expand_dims(x, batch) + right, jnp.expand_dims(y, batch) + down
    )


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
