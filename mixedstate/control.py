"""Control flow that is compiled while JAX traces, and plain Python otherwise.

An algorithm written with these and `arrays.namespace` runs both under `jit` and on
the host, where it can call SciPy or read a stream, and compiles nothing.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax

from mixedstate.arrays import Count, Flag, is_traced

State = TypeVar("State")


def while_loop(
    unfinished: Callable[[State], Flag],
    advance: Callable[[State], State],
    state: State,
) -> State:
    """Apply `advance` for as long as `unfinished` holds."""
    if is_traced(state):
        return lax.while_loop(unfinished, advance, state)
    while unfinished(state):
        state = advance(state)
    return state


def for_loop(
    count: int, advance: Callable[[Count, State], State], state: State
) -> State:
    """Apply `advance` to each number below `count` in turn."""
    if is_traced(state):
        final: State = lax.fori_loop(0, count, advance, state)
        return final
    for number in range(count):
        state = advance(number, state)
    return state


def cond(
    condition: Flag, if_true: Callable[[], State], if_false: Callable[[], State]
) -> State:
    """Call one of two functions."""
    if is_traced(condition):
        chosen: State = lax.cond(condition, if_true, if_false)
        return chosen
    if condition:
        return if_true()
    return if_false()


def without_gradient(tree: State) -> State:
    """The same values, which differentiation treats as constants."""
    if is_traced(tree):
        return lax.stop_gradient(tree)
    return tree


def is_being_staged() -> bool:
    """Whether `jit` is recording, so that even known values give unknown results."""
    return is_traced(_compiled_zero())


@jax.jit
def _compiled_zero() -> jax.Array:
    return lax.full((), 0)
