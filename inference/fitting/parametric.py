"""Fitting a function from any pytree of parameters to a model.

That serves reparameterised models, and networks that supply α. The solver is the usual
one, but an optax optimiser is given the parameters themselves, in their own pytree.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, PyTree

from mixedstate.arrays import AnyArray, Count, Flag, Numeric, is_traced
from mixedstate.errors import ConvergenceError, ModelError, NotIntegrableError
from mixedstate.fields import Fields, for_each_replicate
from mixedstate.inference.fitting.curvature import curvature_of
from mixedstate.inference.fitting.loss import Scores
from mixedstate.inference.fitting.optimisers import Newton, newton, on_parameters
from mixedstate.inference.fitting.parametric_loss import Flat, ParametricLoss
from mixedstate.inference.fitting.projection import Point
from mixedstate.inference.fitting.pseudo import METHOD
from mixedstate.inference.fitting.report import plain, status_of
from mixedstate.inference.fitting.result import Fit, named_leaves
from mixedstate.inference.fitting.sandwich import Uncertainty, uncertainty_of
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.fitting.solver import (
    Evaluation,
    Outcome,
    Unconstrained,
    rounding_of,
)
from mixedstate.inference.fitting.stages import (
    SCHEDULE,
    Optimum,
    Penalty,
    StagedProblem,
    Stages,
)
from mixedstate.inference.fitting.stored import Sites
from mixedstate.inference.status import Status
from mixedstate.model import AutoModel


@dataclasses.dataclass(frozen=True)
class FunctionSettings:
    """The tuned constants of fits to functions.

    Attributes:
        dense_parameters: The most parameters for which a Hessian is formed. Beyond
            them, the default optimiser is L-BFGS and there are no standard errors.
        damping: Newton's method adds this multiple of the gradient's length to the
            Hessian, which keeps steps short where the function is far from linear.
        gradient_tolerance: An optimiser without a Hessian stops once the gradient for
            each site is this small.
        negligible_gain: Where a Hessian can be formed, such a fit has converged if a
            Newton step would gain fewer nats than this.
    """

    dense_parameters: int = 128
    damping: float = 0.03
    gradient_tolerance: float = 1e-4
    negligible_gain: float = 0.01


_FUNCTIONS = FunctionSettings()
_LBFGS = optax.lbfgs()


class _Solution(NamedTuple):
    """An estimate as arrays. Parameters are flat."""

    parameters: Point
    uncertainty: Uncertainty
    constrained: Bool[AnyArray, " parameters"]
    outcome: Count
    steps: Count
    sites: Numeric
    log_likelihood: Numeric
    use_prior: Flag


def fit(
    build: Callable[[PyTree], AutoModel],
    init: PyTree,
    check: Callable[[AutoModel], Fields],
    settings: Settings,
    dtype: str,
) -> Fit:
    """Maximise the pseudo-likelihood of `build(parameters)`, starting from `init`.

    `check` gives the data, once it has been checked against a model.
    """
    start, rest = eqx.partition(init, _is_parameter)
    if not jax.tree.leaves(start):
        raise ModelError("init holds no numbers, so there is nothing to fit")
    start = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), start)
    first = build(eqx.combine(start, rest))
    if not isinstance(first, AutoModel):
        raise ModelError(f"the function must return an AutoModel, not {first!r}")
    first.require_values()
    checked = check(first)
    regression, fields = for_each_replicate(first, checked)
    build_regression = build
    if first.lags or first.replicates:
        build_regression = eqx.Partial(_for_each_replicate, build, checked)

    def solve(dtype: str) -> _Solution:
        sites = Sites.of(regression, fields, jax.dtypes.canonicalize_dtype(dtype).name)
        solution: _Solution = _solve(build_regression, start, rest, sites, settings)
        return solution

    if is_traced((first, start, fields)):
        return _fit_of(build, start, rest, solve(dtype))
    with jax.enable_x64(dtype == "float64" or jax.config.read("jax_enable_x64")):
        solution = jax.device_get(solve(dtype))
    doubtful = solution.use_prior or solution.outcome != Outcome.CONVERGED
    if doubtful and dtype != "float64" and _uses_newton(start, settings):
        # The function may mix its float64 parameters with float32 constants.
        with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
            solution = jax.device_get(solve("float64"))
    return _fit_of(build, start, rest, solution)


def _for_each_replicate(
    build: Callable[[PyTree], AutoModel], fields: Fields, parameters: PyTree
) -> AutoModel:
    model, _ = for_each_replicate(build(parameters), fields)
    return model


def _is_parameter(leaf: object) -> bool:
    """Arrays of floats are fitted, and so are plain numbers, whole ones too."""
    if isinstance(leaf, jax.Array) and leaf.weak_type:  # a plain number, under jit
        return True
    return eqx.is_inexact_array(leaf) or type(leaf) in (int, float)


def _uses_newton(parameters: PyTree, settings: Settings) -> bool:
    if settings.optimizer is not None:
        return isinstance(settings.optimizer, Newton)
    size = sum(leaf.size for leaf in jax.tree.leaves(parameters))
    return bool(size <= _FUNCTIONS.dense_parameters)


@eqx.filter_jit
def _solve(
    build: Callable[[PyTree], AutoModel],
    start: PyTree,
    rest: PyTree,
    sites: Sites,
    settings: Settings,
) -> _Solution:
    with jax.default_matmul_precision("highest"):
        start = jax.tree.map(lambda leaf: leaf.astype(float), start)
        origin, unravel = ravel_pytree(jax.lax.stop_gradient(start))
        loss = ParametricLoss(
            lambda flat: build(eqx.combine(unravel(flat), rest)), sites
        )
        uses_newton = _uses_newton(start, settings)
        return _Search.of(loss, origin, unravel, settings, uses_newton).solution()


@dataclasses.dataclass(frozen=True)
class _Search:
    """The problem in coordinates that give each parameter a unit effect on a site.

    Attributes:
        origin: The starting parameters, where the point is zero.
        units: The change in each parameter when its entry of the point moves by one.
        unravel: Takes flat parameters to their pytree.
    """

    loss: ParametricLoss
    origin: Flat
    units: Flat
    unravel: Callable[[Flat], PyTree]
    settings: Settings
    uses_newton: bool

    @classmethod
    def of(
        cls,
        loss: ParametricLoss,
        origin: Flat,
        unravel: Callable[[Flat], PyTree],
        settings: Settings,
        uses_newton: bool,
    ) -> "_Search":
        units = jnp.ones_like(origin)
        if len(origin) <= _FUNCTIONS.dense_parameters:
            information = loss.information(origin, with_penalty=False).diagonal()
            per_site = jax.lax.stop_gradient(information / loss.count)
            units = jnp.where(per_site > 0, per_site, 1) ** -0.5
        return cls(loss, origin, units, unravel, settings, uses_newton)

    @property
    def has_hessian(self) -> bool:
        return len(self.origin) <= _FUNCTIONS.dense_parameters

    @property
    def dtype(self) -> str:
        return str(self.loss.sites.values.dtype)

    @property
    def penalty(self) -> Penalty:
        prior = jnp.full_like(self.origin, SCHEDULE.continuous_prior**-2)
        ridge = self.settings.ridge * self.units**2
        return Penalty(jnp.zeros_like(self.origin), ridge, prior)

    def parameters(self, point: Point) -> Flat:
        return self.origin + self.units * point

    def hessian(self, point: Point, with_penalty: bool = True) -> Array:
        information = self.loss.information(self.parameters(point), with_penalty)
        return self.units[:, None] * information * self.units[None, :]

    def objective(self, point: Point) -> Array:
        """The loss with the ridge."""
        ridge = self.penalty.value(point, use_prior=False)
        return self.loss.total(self.parameters(point)) + ridge

    def evaluate(self, point: Point, stride: Count) -> Evaluation:
        value, gradient = jax.value_and_grad(self.loss.total)(self.parameters(point))
        gradient *= self.units
        if not self.uses_newton:
            return Evaluation(value, gradient, jnp.full_like(point, self.loss.count))
        ridge = self.penalty.gradient(point, use_prior=False)
        damping = _FUNCTIONS.damping * jnp.linalg.norm(gradient + ridge)
        hessian = self.hessian(point) + damping * jnp.eye(len(point))
        return Evaluation(value, gradient, hessian)

    def optimum(self) -> Optimum:
        """Where the solver ends, with the implicit derivative of that point."""

        def solve(_: object, start: Flat) -> tuple[Point, Any]:
            optimum = self._run(start)
            progress = jnp.array([optimum.steps, optimum.outcome], float)
            return optimum.point, (progress, jnp.asarray(optimum.use_prior, float))

        def solve_linear(apply: Callable[[Flat], Flat], right: Flat) -> Flat:
            if self.has_hessian:
                solved: Flat = jnp.linalg.solve(jax.jacfwd(apply)(right), right)
            else:
                solved, _ = jax.scipy.sparse.linalg.cg(apply, right)
            return solved

        point, (progress, use_prior) = jax.lax.custom_root(
            jax.grad(self.objective),
            jnp.zeros_like(self.origin),
            solve,
            solve_linear,
            has_aux=True,
        )
        steps, outcome = progress.astype(np.int32)
        return Optimum(point, 0.0, None, None, steps, outcome, use_prior > 0)

    def _run(self, start: Flat) -> Optimum:
        settings = self.settings
        tolerance = SCHEDULE.tolerance
        if self.uses_newton:
            optimiser = settings.optimizer or newton()
        else:
            chosen = settings.optimizer or _LBFGS
            settings = dataclasses.replace(settings, optimizer=chosen)
            optimiser = on_parameters(chosen, self)
            tolerance = _FUNCTIONS.gradient_tolerance
        problem = StagedProblem(
            self.evaluate,
            self.penalty,
            Unconstrained(),
            optimiser,
            self.loss.count,
            self.dtype,
            diagonal=not self.uses_newton,
        )
        return problem.solve(Stages.of([], settings, tolerance), start)

    def solution(self) -> _Solution:
        optimum = self.optimum()
        point = optimum.point
        parameters = self.parameters(point)
        outcome = optimum.outcome
        unknown = jnp.full_like(point, jnp.nan)
        uncertainty = Uncertainty(unknown, None, unknown > 0, unknown[0])
        if self.has_hessian:
            uncertainty = self._uncertainty(optimum)
            if not self.uses_newton:
                outcome = self._judged_by_newton(optimum)

        # The parameters that the penalty for leaving the region pushes on.
        push = jax.grad(lambda flat: jnp.sum(self.loss.excess(flat) ** 2))(parameters)
        valid = self.loss.is_valid(parameters) | (outcome == Outcome.NOT_FINITE.value)
        return _Solution(
            parameters,
            uncertainty,
            push != 0,
            jnp.where(valid, outcome, Outcome.INFEASIBLE.value),
            optimum.steps,
            self.loss.count,
            -self.loss.data_loss(parameters),
            optimum.use_prior,
        )

    def _uncertainty(self, optimum: Optimum) -> Uncertainty:
        point = optimum.point
        rounding = rounding_of(self.dtype)
        # A network has flat directions, which an optimiser without a Hessian ignores.
        use_prior = optimum.use_prior | (not self.uses_newton)
        precision = self.penalty.precision(use_prior)
        hessian = self.hessian(point, with_penalty=False) + jnp.diag(precision)
        covariance = self.loss.score_covariance(self.parameters(point))
        covariance = self.units[:, None] * covariance * self.units[None, :]
        runs = [
            scores._replace(sums=scores.sums * self.units[None, :])
            for scores in self.loss.run_scores(self.parameters(point))
        ]
        mean_weight = jnp.sum(self.loss.sites.weights**2, dtype=float) / self.loss.count
        return uncertainty_of(
            curvature_of(hessian, rounding),
            Scores(covariance, mean_weight=mean_weight, runs=tuple(runs)),
            jnp.where(use_prior, self.penalty.prior, 0),
            rounding,
            lambda moves: self.units[:, None] * moves,
            self.settings.errors,
        )

    def _judged_by_newton(self, optimum: Optimum) -> Array:
        """The outcome of a fit without a Hessian, by what a Newton step would gain."""
        point = optimum.point
        hessian = self.hessian(point) + jnp.diag(self.penalty.precision(True))
        gradient = jax.grad(self.objective)(point)
        step = curvature_of(hessian, rounding_of(self.dtype)).solve(gradient)
        converged = gradient @ step / 2 < _FUNCTIONS.negligible_gain
        outcome = jnp.where(
            converged, Outcome.CONVERGED.value, Outcome.OUT_OF_STEPS.value
        )
        failed = optimum.outcome == Outcome.NOT_FINITE.value
        return jnp.where(failed, optimum.outcome, outcome)


def _fit_of(
    build: Callable[[PyTree], AutoModel],
    start: PyTree,
    rest: PyTree,
    solution: _Solution,
) -> Fit:
    """Describe a solution. A concrete one that has failed raises an error."""
    leaves, structure = jax.tree.flatten(start)
    ends = np.cumsum([leaf.size for leaf in leaves])

    def unflatten(flat: AnyArray) -> PyTree:
        parts = []
        for leaf, end in zip(leaves, ends):
            parts.append(flat[end - leaf.size : end].reshape(leaf.shape))
        return jax.tree.unflatten(structure, parts)

    def any_by_name(flags: AnyArray) -> dict[str, Flag]:
        named = named_leaves(unflatten(flags))
        return {name: plain(part.any()) for name, part in named.items()}

    status = status_of(solution.outcome)
    parameters = solution.parameters
    sites = solution.sites
    if is_traced(solution):
        parameters = jnp.where(status == Status.FAILED.code, jnp.nan, parameters)
    else:
        sites = round(float(sites))
    arguments = eqx.combine(unflatten(parameters), rest)
    if not is_traced(solution) and status == Status.FAILED.code:
        _raise_cause(build, arguments, solution)
    return Fit(
        model=build(arguments),
        stderr=jax.tree.map(plain, unflatten(solution.uncertainty.stderr)),
        status=plain(status),
        steps=plain(solution.steps),
        method=METHOD,
        n_sites=sites,
        undetermined=any_by_name(solution.uncertainty.undetermined),
        constrained=any_by_name(solution.constrained),
        log_likelihood=plain(solution.log_likelihood),
        effective_parameters=plain(solution.uncertainty.effective_parameters),
        covariance=solution.uncertainty.covariance,
        arguments=arguments,
    )


def _raise_cause(
    build: Callable[[PyTree], AutoModel], arguments: PyTree, solution: _Solution
) -> None:
    if solution.outcome == Outcome.NOT_FINITE:
        raise ConvergenceError(
            "the likelihood is not finite at init: some conditional law is outside its "
            "domain, or no site can be used"
        )
    verdict = build(arguments).integrability()  # a broken bound raises here
    raise NotIntegrableError(
        f"the fitted model is {verdict}. Give its terms bounds, or choose parameters "
        "that keep it integrable"
    )
