"""What the verbs do under `jit`, `vmap` and `grad`.

A verb either gives the right answer under a transformation or raises a `ModelError`
that says why it cannot. These helpers serve both cases.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

import equinox as eqx
import jax
from jaxtyping import Array, Float

from mixedstate.arrays import Tree, is_traced
from mixedstate.errors import ModelError

Solution = TypeVar("Solution")


def host_error(engine: object) -> ModelError:
    """The error for an engine, or a verb, that has to read values which are traced."""
    name = getattr(engine, "__name__", type(engine).__name__)
    return ModelError(
        f"{name} runs on the host and cannot take traced values: "
        "call it outside jit and vmap, or choose another engine"
    )


@contextlib.contextmanager
def on_host(engine: object, inputs: object) -> Iterator[None]:
    """Run the body of an engine that has to read its inputs' values.

    If a function under `jit` closes over the inputs, the body runs once, while that
    function is traced.

    Raises:
        ModelError: If any of the inputs is traced.
    """
    if is_traced(inputs):
        raise host_error(engine)
    with jax.core.eval_context():
        yield


def split_traced(tree: Tree) -> tuple[Tree, Tree]:
    """The traced leaves of a tree and the others, which `equinox.combine` rejoins.

    A custom derivative rule takes only the first part, because JAX would round the
    float64 values in the second.
    """
    traced, concrete = eqx.partition(tree, is_traced)
    return traced, concrete


def refuse_derivative(tree: Tree, message: str) -> Tree:
    """The same tree, but differentiating it raises a `ModelError` with this message.

    JAX consults the rule only when some leaf depends on the variable of
    differentiation, so `jit`, `vmap` and `stop_gradient` all pass.
    """
    if not is_traced(tree):
        return tree
    traced, concrete = split_traced(tree)
    guarded: Tree = eqx.combine(_identity(message, traced), concrete)
    return guarded


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _identity(message: str, tree: Tree) -> Tree:
    return tree


@_identity.defjvp
def _raise_error(message: str, primals: object, tangents: object) -> NoReturn:
    raise ModelError(message)


def stationary_value(
    objective: Callable[[Tree, Solution], Float[Array, ""]],
    solve: Callable[[Tree], Solution],
    parameters: Tree,
) -> tuple[Float[Array, ""], Solution]:
    """f(p, s(p)) and s(p), where `solve` finds an s(p) at which f is stationary.

    By the envelope theorem the first derivative is ∂f/∂p with s held fixed, so the
    solver's loop is never differentiated. A second derivative would need ds/dp, and
    raises a `ModelError`.
    """
    traced, concrete = split_traced(parameters)

    solution = solve(eqx.combine(jax.lax.stop_gradient(traced), concrete))

    @jax.custom_jvp
    def value(traced: Tree, solution: Solution) -> Array:
        return objective(eqx.combine(traced, concrete), solution)

    @value.defjvp
    def value_and_tangent(
        primals: tuple[Tree, Solution], tangents: tuple[Tree, Solution]
    ) -> tuple[Array, Array]:
        point, solution = primals
        point = refuse_derivative(
            point, "this engine's log_partition has only a first derivative"
        )
        result, tangent = jax.jvp(
            lambda moved: objective(eqx.combine(moved, concrete), solution),
            (point,),
            tangents[:1],
        )
        return result, tangent

    return value(traced, solution), solution
