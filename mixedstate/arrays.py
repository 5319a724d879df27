"""Array aliases, and helpers that treat concrete and traced values alike."""

import math
import typing
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol, TypeAlias, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike

from mixedstate import limits
from mixedstate.errors import DataError

Host: TypeAlias = np.ndarray
"""A NumPy array."""
AnyArray: TypeAlias = jax.Array | np.ndarray
"""A NumPy array or a JAX array, traced or not."""
Numeric: TypeAlias = jax.Array | np.ndarray | np.floating | np.integer | float | int
"""An array or a single number."""
Flag: TypeAlias = jax.Array | np.ndarray | np.bool_ | bool
"""A truth value, which may be traced."""
Count: TypeAlias = jax.Array | np.ndarray | np.integer | int
"""A whole number, which may be traced."""


@runtime_checkable
class Sparse(Protocol):
    """A sparse matrix, whose absent entries are zeros."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def toarray(self) -> Host: ...


Data: TypeAlias = Numeric | ArrayLike | Sequence[Any]
"""What a user may pass as an array: also nested lists, or a labelled array."""

Observations: TypeAlias = Data | Sparse
"""The same for a model's data."""
Shape: TypeAlias = tuple[int, ...]
Components: TypeAlias = tuple[Numeric, ...]
"""One array per sufficient statistic. They broadcast, so a constant stays a scalar."""

Tree = TypeVar("Tree")
Operand = TypeVar("Operand")
SameArray = TypeVar("SameArray", jax.Array, np.ndarray, AnyArray)
"""For a function that returns the kind of array that it is given."""


def is_traced(tree: object) -> bool:
    """Whether any leaf is a tracer, whose values cannot be validated."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def namespace(*arrays: object) -> ModuleType:
    """`jax.numpy` if an argument holds a JAX array, else NumPy, which keeps float64."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arrays)):
        return jnp
    return np


def add_batch_axes(array: Operand, like: object) -> Operand:
    """Give a per-site array the leading axes of a batch, each of length one.

    This is NumPy's rule of broadcasting made explicit, as JAX's strict mode asks. A
    scalar, or an array that has as many axes as `like`, is returned as it is.
    """
    if not isinstance(array, AnyArray) or array.ndim == 0:
        return array
    n_new_axes = getattr(like, "ndim", 0) - array.ndim
    if n_new_axes <= 0:
        return array
    return typing.cast(Operand, array.reshape((1,) * n_new_axes + array.shape))


def shape_of(value: Numeric | None) -> Shape:
    """The shape of an array, and () for a number or None."""
    return getattr(value, "shape", ())


def broadcasts_to(shape: Shape, whole: Shape) -> bool:
    """Whether an array of one shape can be broadcast to the other."""
    pairs = zip(reversed(shape), reversed(whole))
    return len(shape) <= len(whole) and all(own in (1, n) for own, n in pairs)


def as_parameter(value: Data | None) -> AnyArray | None:
    """Hold a concrete value in float64. A tracer keeps its precision."""
    if value is None:
        return None
    if is_traced(value):
        return as_float(value)
    return np.asarray(value, np.float64)


def as_numbers(x: Any, what: str = "the data") -> Host:
    """An array of floats in which masked entries are NaN."""
    if isinstance(x, Sparse):
        limits.require(math.prod(x.shape), limits.VALUES, "values in dense form")
        x = x.toarray()
    try:
        if _holds_masks(x):
            x = np.stack([as_numbers(item, what) for item in x])
        is_masked = np.ma.isMaskedArray(x)
        array = np.ma.getdata(x, subok=False) if is_masked else np.asarray(x)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its type is {array.dtype}")
        if array.dtype.kind == "O" and hasattr(x, "to_numpy"):
            # pandas' nullable columns mark their gaps with an object of their own.
            array = x.astype(float).to_numpy()
        if array.dtype not in (np.float32, np.float64):
            # float32 holds every integer of up to 16 bits exactly.
            exact_type = np.float32 if array.dtype.itemsize <= 2 else np.float64
            array = array.astype(exact_type)
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} must be an array of real numbers: {error}") from error
    if is_masked:
        return np.where(np.ma.getmaskarray(np.asanyarray(x)), np.nan, array)
    return np.asarray(array)


def _holds_masks(x: object) -> bool:
    """Whether a list has masked arrays at any depth, whose masks NumPy would drop."""
    if not isinstance(x, list | tuple):
        return False
    kinds = set(map(type, x))
    if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
        return True
    return not kinds.isdisjoint((list, tuple)) and any(map(_holds_masks, x))


def as_float(x: Data) -> jax.Array:
    """A JAX array of floats, in the precision of `x` if it has one."""
    # R's NA is a signalling NaN, about which a cast would warn.
    with np.errstate(invalid="ignore"):
        array = jnp.asarray(x)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if array.weak_type:
        # A Python integer has no precision, and takes that of whatever it meets.
        return array * 1.0
    return array.astype(jnp.float32)


def cast(tree: Tree, dtype: DTypeLike) -> Tree:
    """Give every floating-point leaf the same precision."""

    def convert(leaf: Numeric) -> Numeric:
        if jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            return jnp.asarray(leaf, dtype)
        return leaf

    converted: Tree = jax.tree.map(convert, tree)
    return converted


def detached(tree: Tree) -> Tree:
    """A copy with NumPy leaves of its own, for use under `jax.enable_x64`.

    JAX 0.12 remembers the precision in which it last saw a NumPy array, and later
    fails on that array in the other precision.
    """

    def copied(leaf: object) -> object:
        if isinstance(leaf, np.ndarray):
            return leaf.copy()
        return leaf

    copy: Tree = jax.tree.map(copied, tree)
    return copy


def unchecked_copy(module: Tree, **fields: object) -> Tree:
    """A frozen object with other fields, made without its constructor's checks."""
    changed = object.__new__(type(module))
    vars(changed).update(vars(module), **fields)
    return changed


def to_host(array: Numeric) -> Host:
    """A NumPy copy, gathered from the other processes if they hold part of it."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        from jax.experimental import multihost_utils

        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def first_index(where: AnyArray | np.bool_) -> tuple[int, ...]:
    """The position of the first true entry."""
    position = np.unravel_index(np.argmax(where), where.shape)
    return tuple(int(i) for i in position)


def default_key(key: PRNGKeyArray | None) -> PRNGKeyArray:
    """The caller's key, or a fixed one so that results repeat."""
    if key is None:
        return jax.random.key(0)
    return key


def materialised(compute: Callable[[], Tree], witness: jax.Array) -> Tree:
    """`compute()`, held in memory so that XLA does not redo it in each consumer.

    The CPU compiler of JAX 0.10 drops `optimization_barrier` before it fuses, but it
    never fuses across a branch.

    Args:
        compute: The computation.
        witness: Any traced scalar. It gives the branch a condition that always holds,
            and that the compiler cannot evaluate.
    """
    if jax.default_backend() != "cpu":
        return compute()
    compiled = jax.jit(compute)
    shapes = jax.eval_shape(compiled)
    always = ~(witness.astype(jnp.float32) > jnp.inf)
    result: Tree = jax.lax.cond(
        always, compiled, lambda: jax.tree.map(jnp.zeros_like, shapes)
    )
    return result
