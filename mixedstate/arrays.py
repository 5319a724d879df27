"""Array aliases, and helpers that treat concrete and traced values alike."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

Host: TypeAlias = np.ndarray
"""A NumPy array."""
AnyArray: TypeAlias = jax.Array | np.ndarray
"""A NumPy array or a JAX array, traced or not."""
Numeric: TypeAlias = jax.Array | np.ndarray | np.generic | float | int
"""An array or a single number."""
Data: TypeAlias = jax.Array | ArrayLike
"""What a user may pass as an array: also nested lists, or a labelled array."""
Shape: TypeAlias = tuple[int, ...]
Components: TypeAlias = tuple[Numeric, ...]
"""One array per sufficient statistic. They broadcast, so a constant stays a scalar."""

Tree = TypeVar("Tree")


def is_traced(tree: object) -> bool:
    """Whether any leaf is a tracer, whose values cannot be validated."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def namespace(*arrays: object) -> ModuleType:
    """`jax.numpy` if any argument holds a JAX array, otherwise NumPy, which keeps float64."""
    return (
        jnp
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arrays))
        else np
    )


def as_parameter(value: Numeric) -> Numeric:
    """Keep a tracer or None as it is, and hold anything else as float64."""
    if value is None:
        return None
    return jnp.asarray(value) if is_traced(value) else np.asarray(value, np.float64)


def cast(tree: Tree, dtype: Any) -> Tree:
    """Give every floating-point leaf the same precision."""

    def convert(leaf: Numeric) -> Numeric:
        return (
            jnp.asarray(leaf, dtype)
            if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
            else leaf
        )

    converted: Tree = jax.tree.map(convert, tree)
    return converted


def detached(tree: Tree) -> Tree:
    """A copy with NumPy leaves of its own, for use under `jax.enable_x64`.

    JAX 0.12 remembers the precision in which it last saw a NumPy array, and later fails on that array
    in the other precision.
    """
    copy: Tree = jax.tree.map(
        lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree
    )
    return copy


def as_float(x: Numeric) -> jax.Array:
    """A JAX array of floats, in the precision of `x` if it has one."""
    array = jnp.asarray(x)
    return (
        array
        if jnp.issubdtype(array.dtype, jnp.floating)
        else array.astype(jnp.float32)
    )


def to_host(array: Numeric) -> Host:
    """A NumPy copy, gathered from the other processes if they hold part of it."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        from jax.experimental import multihost_utils

        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def first_index(where: Host) -> tuple[int, ...]:
    """The position of the first true entry."""
    return tuple(int(i) for i in np.unravel_index(np.argmax(where), where.shape))


def default_key(key: jax.Array | None) -> jax.Array:
    """The caller's key, or a fixed one so that results repeat."""
    return jax.random.key(0) if key is None else key


def materialised(compute: Callable[[], Tree], witness: jax.Array) -> Tree:
    """`compute()`, held in memory so that XLA does not recompute it inside each of its many consumers.

    The CPU compiler of JAX 0.10 drops `optimization_barrier` before it fuses, but never fuses across a
    branch. `witness` is any traced scalar, from which a condition is made that always holds.
    """
    if jax.default_backend() != "cpu":
        return compute()
    compute = jax.jit(compute)
    nothing = jax.eval_shape(compute)
    always = ~(witness.astype(jnp.float32) > jnp.inf)
    result: Tree = jax.lax.cond(
        always, compute, lambda: jax.tree.map(jnp.zeros_like, nothing)
    )
    return result
