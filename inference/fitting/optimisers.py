"""Newton's method as an optax transformation, and any other optimiser in its place."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from mixedstate.arrays import AnyArray, Numeric, is_traced
from mixedstate.errors import ModelError
from mixedstate.inference.fitting.curvature import Curvature

Optimiser: TypeAlias = optax.GradientTransformation | optax.MultiSteps
"""Any optax optimiser."""

_PATIENCE = 20  # moves without progress, after which moves are halved


class Newton(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """What `newton` returns. A fit halves its steps until the loss falls."""


@functools.cache
def newton(rate: float = 1.0) -> Newton:
    """Newton's method, the default optimiser of `fit`.

    Its update takes the Hessian matrix as the extra argument `curvature`. A fit also
    passes `newton_step`, which minimises the quadratic model within the model's
    constraints, and is then used in place of the unconstrained step.

    Args:
        rate: The share of the step that is taken.

    Example:
        >>> import jax.numpy as jnp
        >>> from mixedstate import inference
        >>> optimiser = inference.newton()
        >>> point = jnp.zeros(2)
        >>> state = optimiser.init(point)
        >>> gradient = jnp.array([2.0, -4.0])
        >>> move, state = optimiser.update(gradient, state, curvature=2 * jnp.eye(2))
        >>> move.tolist()
        [-1.0, 2.0]
    """

    def init(params: object) -> optax.EmptyState:
        return optax.EmptyState()

    def update(
        gradient: Any,
        state: optax.EmptyState,
        params: object = None,
        *,
        curvature: Any,
        newton_step: Any = None,
        **_: object,
    ) -> tuple[Any, optax.EmptyState]:
        if newton_step is None:
            newton_step = -jnp.linalg.solve(curvature, gradient)
        return jax.tree.map(lambda part: rate * part, newton_step), state

    return Newton(init, update)


class _Preconditioned(NamedTuple):
    """The state of `preconditioned`.

    Attributes:
        inner: The state of the optimiser itself.
        position: The sum of its moves, which it sees as the parameters.
        factor: What its moves are multiplied by.
        best: The least value that it has seen since that factor last changed.
        stalls: How many moves it has made since that value.
    """

    inner: Any
    position: Any
    factor: Array
    best: Array
    stalls: Array


def preconditioned(
    optimiser: Optimiser, noisy: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Run any optimiser on the natural gradient, in units of a site's information.

    The natural gradient is minus Newton's constrained step, so it vanishes at an
    optimum on the edge of the region too. A line search, or a rule that reads the loss,
    is given half its squared length: the quadratic model, with a minimum of zero. A
    learning rate near 0.05 then suits any model and any data.

    Optimisers whose moves do not shrink by themselves would circle the optimum for
    ever, so moves are halved each time that progress stops.

    Args:
        optimiser: Any optax optimiser.
        noisy: Whether gradients are simulated, so that there is no loss to read.
    """

    def init(point: AnyArray) -> _Preconditioned:
        position = jnp.asarray(point)
        inner = optimiser.init(position)
        position = _with_slow_weights(position, inner)
        one = jnp.ones((), float)
        return _Preconditioned(inner, position, one, one * jnp.inf, jnp.int32(0))

    def update(
        gradient: AnyArray,
        state: _Preconditioned,
        params: AnyArray,
        *,
        curvature: Curvature,
        newton_step: AnyArray,
        count: Numeric,
        **_: object,
    ) -> tuple[AnyArray, _Preconditioned]:
        unit = (count / curvature.diagonal) ** 0.5
        move, state = _update(optimiser, noisy, -newton_step / unit, state)
        if not is_traced(move):
            move = jax.device_get(move)
        return unit * move, state

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit(static_argnums=(0, 1))
def _update(
    optimiser: Optimiser,
    noisy: bool,
    gradient: Float[Array, " parameters"],
    state: _Preconditioned,
) -> tuple[Array, _Preconditioned]:
    here = _fast_weights(state.position)

    # A line search passes on every extra argument that it does not know.
    def model_loss(
        position: Array, curvature: None = None, newton_step: object = None
    ) -> Array:
        return jnp.sum((position - here + gradient) ** 2) / 2

    value = model_loss(here)
    extras: dict[str, Any] = {"curvature": None, "newton_step": -gradient}
    if not noisy:
        extras |= {"value": value, "grad": gradient, "value_fn": model_loss}
    updates, inner = _checked_update(
        optimiser, gradient, state.inner, state.position, extras, "fit"
    )
    updates = jax.tree.map(lambda part: state.factor * part, updates)
    move = _fast_weights(updates)
    position = optax.apply_updates(state.position, updates)
    state = state._replace(inner=inner, position=position)
    if noisy:
        return move, state

    # An optimiser that is warming up or accumulating makes no move, and is not stuck.
    stalls = jnp.where(move.any(), state.stalls + 1, state.stalls)
    stalls = jnp.where(value < state.best, 0, stalls)
    stuck = stalls >= _PATIENCE
    return move, state._replace(
        factor=jnp.where(stuck, state.factor / 2, state.factor),
        best=jnp.where(stuck, value, jnp.minimum(value, state.best)),
        stalls=jnp.where(stuck, 0, stalls),
    )


def _fast_weights(params: PyTree) -> PyTree:
    """The parameters themselves, which `optax.lookahead` pairs with slow ones."""
    if isinstance(params, optax.LookaheadParams):
        return params.fast
    return params


def _with_slow_weights(params: PyTree, state: optax.OptState) -> PyTree:
    """The parameters in the form that an optimiser with this state takes."""
    if isinstance(state, optax.LookaheadState):
        return optax.LookaheadParams.init_synced(params)
    return params


@runtime_checkable
class Parametrised(Protocol):
    """A loss of the solver's point, which stands for a pytree of parameters."""

    @property
    def origin(self) -> Array:
        """The flat parameters where the point is zero."""

    @property
    def units(self) -> Array:
        """How far they move for each unit of the point."""

    @property
    def unravel(self) -> Callable[[Array], Any]:
        """Takes flat parameters to their pytree."""

    def objective(self, point: Array) -> Array:
        """The loss."""


def on_parameters(
    optimiser: Optimiser, problem: Parametrised
) -> optax.GradientTransformationExtraArgs:
    """Run any optimiser on a function's own parameters, and the mean loss of a site."""

    def init(point: Array) -> tuple[Any, Any]:
        params = problem.unravel(problem.origin + problem.units * point)
        inner = optimiser.init(params)
        return inner, _with_slow_weights(params, inner)

    def update(
        gradient: Array,
        state: tuple[Any, Any],
        point: Array,
        *,
        value: Array,
        count: Array,
        **_: object,
    ) -> tuple[Array, tuple[Any, Any]]:
        inner, last = state
        params = problem.unravel(problem.origin + problem.units * point)
        if isinstance(last, optax.LookaheadParams):
            params = last._replace(fast=params)

        def mean_loss(params: Any) -> Array:
            flat = ravel_pytree(params)[0]
            return problem.objective((flat - problem.origin) / problem.units) / count

        slope = problem.unravel(gradient / (problem.units * count))
        extras = {"value": value / count, "grad": slope, "value_fn": mean_loss}
        updates, inner = _checked_update(optimiser, slope, inner, params, extras, "fit")
        move = ravel_pytree(_fast_weights(updates))[0] / problem.units
        return move, (inner, optax.apply_updates(params, updates))

    return optax.GradientTransformationExtraArgs(init, update)


def require_gradients_only(optimiser: Optimiser, engine: str) -> None:
    """Raise if an optimiser needs the loss, which the named engine cannot supply."""

    def trial(params: Array) -> object:
        state = optimiser.init(params)
        extras = {"curvature": None, "newton_step": params}
        position = _with_slow_weights(params, state)
        return _checked_update(optimiser, params, state, position, extras, engine)

    jax.eval_shape(trial, jax.ShapeDtypeStruct((2,), jnp.float32))


def _checked_update(
    optimiser: Optimiser,
    gradient: Any,
    state: Any,
    params: Any,
    extras: Mapping[str, Any],
    engine: str,
) -> tuple[Any, Any]:
    """The optimiser's update, or an error that names it if it needs more arguments."""
    update = optax.with_extra_args_support(optimiser).update
    try:
        # Optax mixes integer counts with floats, which JAX's strict mode forbids.
        with jax.numpy_dtype_promotion("standard"):
            updates, state = update(gradient, state, params, **extras)
    except TypeError as error:
        # An optax optimiser has no name, but Python's message gives its function's.
        missing = re.search(r"(\w+)\.<locals>.* missing .*: (.*)", str(error))
        if missing is None:
            raise
        raise ModelError(
            f"optax's {missing[1]} needs {missing[2]}, which {engine} cannot supply; "
            "use an optimiser that needs only gradients, such as optax.adam(0.05)"
        ) from error
    return updates, state
