"""Compiling the kernels in which most of the time is spent."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from mixedstate.arrays import is_traced
from mixedstate.control import is_being_staged

Result = TypeVar("Result")

WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
"""XLA keeps to 256 bits unless it is asked. A CPU that has no more ignores this."""


def jit_wide(function: Callable[..., Result], **options: Any) -> Callable[..., Result]:
    """`jax.jit` with the CPU's widest vectors, which can halve a kernel's time.

    Only an outermost call may instruct the compiler, so any other is a plain `jit`.
    """
    plain = jax.jit(function, **options)
    wide = jax.jit(function, compiler_options=WIDE_VECTORS, **options)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Result:
        is_nested = is_traced((args, kwargs)) or is_being_staged()
        result: Result = (plain if is_nested else wide)(*args, **kwargs)
        return result

    return call
