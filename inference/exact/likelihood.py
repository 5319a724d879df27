"""Maximum likelihood on exact moments."""

from typing import Any

import jax
import numpy as np

from mixedstate import limits
from mixedstate.arrays import Host, detached
from mixedstate.errors import DataError
from mixedstate.fields import Fields
from mixedstate.inference.fitting.estimate import Estimator
from mixedstate.inference.fitting.optimise import Evaluation, minimise
from mixedstate.inference.fitting.pseudo import design_of, solve
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.restriction import existing
from mixedstate.model import AutoModel

_FITTED_PARAMETERS = 200


def maximise(oracle: Any, model: AutoModel, fields: Fields, settings: Settings) -> Fit:
    """Newton's method on the exact moments."""
    if fields.missing is not None or (
        fields.present is not None
        and (fields.present != existing(model, fields.shape)).any()
    ):
        raise DataError(
            "the exact fit needs complete replicates; put a mask on the lattice itself"
        )
    limits.require(
        int(existing(model, fields.shape).sum()),
        oracle.site_limit(model.family),
        "sites for the exact engine on this family",
    )
    model = detached(model)
    with jax.enable_x64(True):
        design = design_of(model, fields, "float64")
        coordinates, count = design.coordinates, len(fields.values)
        limits.require(
            len(coordinates.scale), _FITTED_PARAMETERS, "parameters for the exact fit"
        )
        start, values = (
            solve(design, Settings(ridge=settings.ridge))[1].point,
            fields.values.astype(float),
        )
        statistics = model.statistics(values)
        observed = coordinates.flatten(statistics, (count,)).sum(0) / coordinates.scale
        rest = (
            float(coordinates.model_at(start).log_density(values).sum())
            - observed @ start
        )

    def first_order(point: Host) -> tuple[float, Host]:
        at = model.with_unchecked(coordinates.unflatten(point / coordinates.scale))
        log_z = oracle.log_partition(at, fields.shape).value
        expected = (
            coordinates.flatten(oracle.moments(at, fields.shape)) / coordinates.scale
        )
        return count * log_z - observed @ point - rest, count * expected - observed

    def objective(point: Host) -> Evaluation:
        value, gradient = first_order(point)
        hessian = (
            np.array(
                [
                    first_order(point + 1e-6 * e)[1] - gradient
                    for e in np.eye(len(point))
                ]
            )
            / 1e-6
        )
        return Evaluation(value, gradient, (hessian + hessian.T) / 2)

    estimator = Estimator(coordinates, settings.ridge)
    solution = minimise(
        estimator.problem(objective, "float64"),
        start,
        settings.optimiser(),
        settings.steps,
        1e-6,
    )
    return estimator.report(
        solution, "exact likelihood", None, -first_order(solution.point)[0]
    )
