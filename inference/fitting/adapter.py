"""Any optax optimiser as a step of the constrained loop."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mixedstate.arrays import Host
from mixedstate.inference.fitting.optimise import Problem
from mixedstate.inference.fitting.quadratic import Curvature


def constrained(
    optimiser: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Run an optimiser on the loss per site, in coordinates that whiten the first Hessian.

    It is given the projected gradient, which vanishes at the constrained optimum, and each of its
    steps is projected back into the region. A learning rate near 0.05 suits most problems.
    """
    optimiser = optax.with_extra_args_support(optimiser)

    def update(
        gradient: Host, state: Any, params: Host, *, problem: Problem, **_: Any
    ) -> tuple[Host, Any]:
        here = problem(params)
        metric, inner = state or (_Metric(here.hessian / problem.count), None)

        def projected(gradient: Host, at: Host) -> Host:
            return -metric.whiten(
                problem.region.step(metric.curvature, gradient / problem.count, at)
            )

        def evaluate(white: Array) -> tuple[Array, Array]:
            with jax.disable_jit(False), jax.enable_x64(wide):
                value, slope, _ = problem(
                    params + metric.colour(np.asarray(white) - origin)
                )
            slope = (
                metric.slope(slope / problem.count) if value != math.inf else 0 * slope
            )
            return jnp.asarray((value or 0.0) / problem.count), jnp.asarray(slope)

        value_fn = jax.custom_vjp(lambda white: evaluate(white)[0])
        value_fn.defvjp(evaluate, lambda slope, cotangent: (slope * cotangent,))
        origin, wide, slope = (
            metric.whiten(params),
            jax.config.read("jax_enable_x64"),
            projected(gradient, params),
        )
        # Without jit, a line search calls the objective with values and not tracers.
        with jax.enable_x64(True), jax.disable_jit():
            white, grad = jnp.asarray(origin), jnp.asarray(slope)
            value = jnp.asarray((here.value or 0.0) / problem.count)
            inner = optimiser.init(white) if inner is None else inner
            move, inner = optimiser.update(
                grad, inner, white, value=value, grad=grad, value_fn=value_fn
            )
            wanted = metric.colour(np.asarray(move))
        return problem.region.step(
            metric.curvature, -(metric.curvature.matrix @ wanted), params
        ), (metric, inner)

    return optax.GradientTransformationExtraArgs(lambda _: None, update)


class _Metric:
    """A square root R of a Hessian RᵀR, or of its diagonal if it is sparse."""

    def __init__(self, hessian: Any) -> None:
        if isinstance(hessian, np.ndarray):
            hessian = hessian + np.diag(1e-6 * hessian.diagonal())
            self._root = np.linalg.cholesky(hessian).T
            self._inverse = np.linalg.inv(self._root)
        else:
            from scipy.sparse import diags_array

            hessian = diags_array(hessian.diagonal())
            self._root, self._inverse = (
                hessian.power(0.5),
                diags_array(hessian.diagonal() ** -0.5),
            )
        self.curvature = Curvature(hessian)

    def whiten(self, point: Host) -> Host:
        return np.asarray(self._root @ point)

    def colour(self, white: Host) -> Host:
        return np.asarray(self._inverse @ white)

    def slope(self, gradient: Host) -> Host:
        return np.asarray(self._inverse.T @ gradient)
