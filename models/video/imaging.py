"""Small image operations in JAX. Pictures are the last two axes."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from mixedstate.arrays import Shape


def _padded(image: Array, axis: int, width: int) -> Array:
    return jnp.pad(
        image,
        [
            (width, width) if a == image.ndim + axis else (0, 0)
            for a in range(image.ndim)
        ],
        "edge",
    )


def filtered(
    image: Array, taps: tuple[float, ...], axes: tuple[int, ...] = (-2, -1)
) -> Array:
    """A separable correlation that repeats the border."""
    for axis in axes:
        n, padded = image.shape[axis], _padded(image, axis, len(taps) // 2)
        parts = (
            tap * padded[(..., slice(k, k + n), *[slice(None)] * (-1 - axis))]
            for k, tap in enumerate(taps)
            if tap
        )
        image = jnp.asarray(sum(parts))
    return image


def box(image: Array, side: int) -> Array:
    """The mean over a square."""
    return filtered(image, (1 / side,) * side)


def gradient(image: Array) -> tuple[Array, Array]:
    """The slope to the right, and downward."""
    return filtered(image, (-0.5, 0, 0.5), (-1,)), filtered(
        image, (-0.5, 0, 0.5), (-2,)
    )


def halved(image: Array) -> Array:
    """Every other pixel after smoothing, so pixel i of the result is pixel 2i of the picture."""
    return filtered(image, (1 / 16, 1 / 4, 3 / 8, 1 / 4, 1 / 16))[..., ::2, ::2]


def doubled(image: Array, shape: Shape) -> Array:
    """The inverse of `halved` in size, by linear interpolation."""
    for axis, n in zip((-2, -1), shape):
        image = filtered(jnp.repeat(image, 2, axis), (0, 0.5, 0.5), (axis,))[
            (..., slice(n), *[slice(None)] * (-1 - axis))
        ]
    return image


def grid(shape: Shape) -> tuple[Array, Array]:
    """The column and the row of each pixel."""
    rows, cols = jnp.indices(shape, jnp.float32)
    return cols, rows


def sampled(image: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Bilinear values at any points, with the border repeated, and which points are within the picture."""
    rows, cols = image.shape
    inside = (x > -0.5) & (x < cols - 0.5) & (y > -0.5) & (y < rows - 0.5)
    x, y = jnp.clip(x, 0, cols - 1), jnp.clip(y, 0, rows - 1)
    left, top = jnp.minimum(jnp.floor(x), cols - 2), jnp.minimum(jnp.floor(y), rows - 2)
    at, flat, x, y = (
        top.astype(jnp.int32) * cols + left.astype(jnp.int32),
        image.ravel(),
        x - left,
        y - top,
    )
    a, b, c, d = (
        flat.at[at + step].get(mode="promise_in_bounds", wrap_negative_indices=False)
        for step in (0, 1, cols, cols + 1)
    )
    upper, lower = a + x * (b - a), c + x * (d - c)
    return upper + y * (lower - upper), inside


@jax.jit
def edge_similarity(image: Array, contrast: float) -> Array:
    """How compatible two different labels are across each edge, to the right and downward: from 0.02 to 1."""
    steps = [
        jnp.diff(image, axis=axis, append=lax.slice_in_dim(image, -1, None, axis=axis))
        for axis in (1, 0)
    ]
    return jnp.maximum(0.02, 1 - jnp.exp(-jnp.abs(jnp.stack(steps)) / contrast))
