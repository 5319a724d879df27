"""The loop that the iterative label engines share."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree


class FixedPoint(NamedTuple):
    """Where an iteration ended, whether it had converged, and after how many sweeps."""

    value: PyTree
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


class _Progress(NamedTuple):
    value: PyTree
    change: Float[Array, ""]
    steps: Int[Array, ""]


def iterate(
    sweep: Callable[[PyTree], PyTree],
    distance: Callable[[PyTree, PyTree], Float[Array, ""]],
    start: PyTree,
    tolerance: float | int,
    max_steps: int,
) -> FixedPoint:
    """Repeat `sweep` until `distance(old, new)` is within the tolerance."""

    def unfinished(progress: _Progress) -> Array:
        return (progress.change > tolerance) & (progress.steps < max_steps)

    def step(progress: _Progress) -> _Progress:
        new = sweep(progress.value)
        return _Progress(new, distance(progress.value, new), progress.steps + 1)

    first = _Progress(start, jnp.float32(jnp.inf), jnp.int32(0))
    last = lax.while_loop(unfinished, step, first)
    return FixedPoint(last.value, last.change <= tolerance, last.steps)
