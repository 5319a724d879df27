"""Standard errors: the sandwich H⁻¹JH⁻¹ of the Hessian and the scores' covariance."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mixedstate import control
from mixedstate.arrays import AnyArray, Numeric, namespace
from mixedstate.inference.fitting.curvature import (
    Curvature,
    DenseCurvature,
    inverse_root,
)
from mixedstate.inference.fitting.loss import Scores
from mixedstate.inference.fitting.robust import Errors, RunScores, share_beyond_chance

FULL_COVARIANCE = 512
"""The most parameters whose whole covariance matrix is kept."""
_PROBES = 32  # random vectors, which stand in for the identity matrix beyond that
_PRIOR_SHARE = 0.01  # of a value's variance, beyond which the value is undetermined

Root = Float[AnyArray, "parameters _"]


class Uncertainty(NamedTuple):
    """How well the data determines the flat values.

    Attributes:
        stderr: The standard error of each.
        covariance: Their covariance, or None if there are very many.
        undetermined: Which of them rest on the weak prior.
        effective_parameters: tr(H⁻¹J).
    """

    stderr: Float[AnyArray, " parameters"]
    covariance: Float[AnyArray, "parameters parameters"] | None
    undetermined: Bool[AnyArray, " parameters"]
    effective_parameters: Numeric


def uncertainty_of(
    curvature: Curvature,
    scores: Scores,
    prior: Float[AnyArray, " parameters"],
    rounding: float,
    to_values: Callable[[Root], Root],
    errors: Errors,
    simulation_error: Root | None = None,
) -> Uncertainty:
    """The sandwich. Variances are kept as roots R, with R Rᵀ the covariance.

    Args:
        curvature: The Hessian H of the penalised loss.
        scores: The gradient's covariance J. If they hold none, it is H.
        prior: The weak prior's precision, or zeros if there is none.
        rounding: The relative error of H and J.
        to_values: Takes moves of the point to changes of the values.
        errors: Which kind the user asked for.
        simulation_error: The root of a further, independent error of the point.
    """
    xp = namespace(prior)
    size = len(prior)
    # Rounding leaves a direction as open as a prior of this precision would.
    unknown = prior + xp.where(prior > 0, rounding * curvature.diagonal, 0)
    root = _root_of_scores(curvature, scores, unknown, rounding)
    from_data = curvature.solve(root)
    effective_parameters = (root * from_data).sum()
    if errors != "model":
        from_data, effective_parameters = with_blocks(
            curvature, from_data, effective_parameters, scores.runs, errors
        )

    probes = np.eye(size)
    if size > FULL_COVARIANCE:
        probes = np.random.default_rng(0).normal(size=(size, _PROBES)) / _PROBES**0.5
    spread = control.without_gradient(unknown) ** 0.5  # its slope at 0 is infinite
    from_prior = to_values(curvature.solve(spread[:, None] * probes))
    roots = [to_values(from_data), from_prior]
    if simulation_error is not None:
        roots.append(to_values(simulation_error))
    total = xp.concatenate(roots, axis=1)

    # Dividing first keeps the squares within range, whatever the data's unit.
    largest = xp.abs(total).max(axis=1, keepdims=True)
    largest = xp.where(largest > 0, largest, 1)
    variances = ((total / largest) ** 2).sum(axis=1)
    prior_variances = ((from_prior / largest) ** 2).sum(axis=1)
    return Uncertainty(
        stderr=largest[:, 0] * variances**0.5,
        covariance=total @ total.T if size <= FULL_COVARIANCE else None,
        undetermined=prior_variances > _PRIOR_SHARE * variances,
        effective_parameters=effective_parameters,
    )


def with_blocks(
    curvature: Curvature,
    by_model: Root,
    model_trace: Numeric,
    runs: Sequence[RunScores],
    errors: Errors,
) -> tuple[Root, Numeric]:
    """The root of H⁻¹JH⁻¹, and tr(H⁻¹J), once J allows for a wrong model."""
    xp = namespace(by_model)
    roots = [by_model]
    trace = model_trace
    for scores in runs:
        blocks = scores if errors == "groups" else scores.in_blocks()
        root = blocks.root()
        influence = curvature.solve(root)
        own_trace = (root * influence).sum()
        if errors == "groups":
            return blocks.widening() * influence, own_trace
        share = share_beyond_chance(own_trace / model_trace, blocks)
        # The root has no slope at zero.
        scale = xp.where(share > 0, xp.sqrt(xp.where(share > 0, share, 1)), 0)
        roots.append(scale * blocks.widening() * influence)
        trace = trace + share * own_trace
    return xp.concatenate(roots, axis=1), trace


def _root_of_scores(
    curvature: Curvature, scores: Scores, unknown: AnyArray, rounding: float
) -> Root:
    """R with R Rᵀ = J."""
    if scores.root is not None:
        return scores.root
    assert isinstance(curvature, DenseCurvature)
    xp = namespace(unknown)
    of_hessian: Root = (curvature.matrix - xp.diag(unknown)) @ curvature.whitening.T
    if scores.covariance is None:
        return of_hessian

    # J is singular along directions that the data leaves open, and they need no root.
    definite_part = scores.covariance + xp.diag(unknown + rounding * curvature.diagonal)
    diagonal = definite_part.diagonal()
    whitening, definite = inverse_root(definite_part, xp.abs(diagonal), rounding)
    # On a small field the estimate of J can be indefinite. A coupling counts in the
    # conditionals at both of its ends, so 2H then stands in for it.
    usable = definite & (diagonal > 0).all()
    stand_in = (2 * scores.mean_weight) ** 0.5 * of_hessian
    root: AnyArray = xp.where(usable, scores.covariance @ whitening.T, stand_in)
    return root
