"""The pseudo-likelihood fit as one JAX function, from the data to the estimate.

It can be placed under `jit` and `vmap`. Its derivative comes from the implicit function
theorem, so that `grad` never looks inside the solver's loop.
"""

import functools

import jax
from jaxtyping import Array, Float

from mixedstate.inference.fitting import robust
from mixedstate.inference.fitting.centred import CentredLoss
from mixedstate.inference.fitting.columns import Columns, fixed_parameters
from mixedstate.inference.fitting.coordinates import FreeTerms
from mixedstate.inference.fitting.curvature import curvature_of
from mixedstate.inference.fitting.estimate import Estimator
from mixedstate.inference.fitting.loss import (
    Loss,
    Scores,
    Standardised,
    TiledLoss,
    summary_of,
)
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.fitting.solver import rounding_of
from mixedstate.inference.fitting.stages import Optimum, Stages
from mixedstate.inference.fitting.stencil import Stencil, Stretch, stencil_covariates
from mixedstate.inference.fitting.stored import Sites, Stored
from mixedstate.inference.fitting.tiles import AbstractTiles
from mixedstate.model import AutoModel


@jax.jit(static_argnames=("settings", "dtype", "centred"))
def solve(
    model: AutoModel,
    data: Stretch | Sites,
    n_replicates: Array,
    given: Float[Array, " parameters"],
    stages: Stages,
    settings: Settings,
    dtype: str,
    centred: bool,
) -> tuple[Standardised, Optimum, Scores]:
    """Fit a model whose free terms are shared.

    Sites are evaluated in `dtype`. Everything of the size of the parameters is in
    float64 where JAX has that enabled, as it has within an eager fit.

    Args:
        model: The model, with its free terms unset.
        data: One stretch for a lattice without covariates, or else the sites.
        n_replicates: How many fields it holds.
        given: The values to start from, or NaN.
        stages: The pilot fits and the tolerances.
        settings: The user's settings.
        dtype: The precision of the sites.
        centred: Whether the data is centred as well as scaled.
    """
    # Reduced-precision products on a GPU would put a floor of 1e-3 under every fit.
    with jax.default_matmul_precision("highest"):
        columns = Columns.of(model, centred)
        tiles: AbstractTiles
        if isinstance(data, Stretch):
            tiles = Stencil(model.family, columns, fixed_parameters(model).beta, data)
            covariates = stencil_covariates(model, columns)
            free = FreeTerms.of(model, None)
            run_counts: tuple[int, ...] = (robust.RUNS,)
        else:
            tiles, covariates = Stored.of(model, columns, data, dtype)
            free = FreeTerms.of(model, data.weights.shape[1:])
            run_counts = data.run_counts
        summary = summary_of(tiles, model.family, columns, dtype)
        standardised = Standardised.of(model.family, free, columns, covariates, summary)
        loss: Loss
        loss = TiledLoss(tiles, standardised, n_replicates, run_counts, columns, dtype)
        if model.centred:
            assert isinstance(data, Sites)
            loss = CentredLoss.of(model, data, standardised)
        optimum = _optimum(settings, model, loss, given, stages)
        return standardised, optimum, loss.scores(optimum.point)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _optimum(
    settings: Settings, model: AutoModel, loss: Loss, given: Array, stages: Stages
) -> Optimum:
    estimator = Estimator(model, loss.standardised, loss.dtype, settings)
    problem = estimator.problem(loss.evaluate)
    return problem.solve(stages, estimator.start(given), estimator.region.first_rows())


@_optimum.defjvp
def _optimum_jvp(
    settings: Settings,
    primals: tuple[AutoModel, Loss, Array, Stages],
    tangents: tuple[AutoModel, Loss, Array, Stages],
) -> tuple[Optimum, Optimum]:
    """The derivative of the optimum, by the implicit function theorem.

    The point is held constant, and one more Newton step is differentiated. The gradient
    g is zero there, so that step goes nowhere, and its derivative is −H⁻¹ ∂g along the
    constraints that are active. Where one is about to be released, this is one-sided.
    """
    optimum = _optimum(settings, *primals)

    def after_a_step(model: AutoModel, loss: Loss, *_: object) -> Optimum:
        estimator = Estimator(model, loss.standardised, loss.dtype, settings)
        penalty = estimator.penalty
        region = estimator.region
        point = optimum.point
        rows = region.retaken(optimum.constraint_state)
        here = penalty.added_to(loss.evaluate(point), point, optimum.use_prior)
        curvature = curvature_of(here.hessian, rounding_of(loss.dtype))
        point = point + region.step_on_edge(curvature, here.gradient, point, rows)
        there = penalty.added_to(loss.evaluate(point), point, optimum.use_prior)
        return optimum._replace(
            point=point, value=there.value, hessian=there.hessian, constraint_state=rows
        )

    with jax.default_matmul_precision("highest"):
        _, tangent = jax.jvp(after_a_step, primals, tangents)
    return optimum, tangent
