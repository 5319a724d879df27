"""From an objective to a `Fit`: the prior that keeps values finite, and the standard errors."""

from typing import Any

import numpy as np

from mixedstate.arrays import Host
from mixedstate.inference.fitting.coordinates import Coordinates
from mixedstate.inference.fitting.optimise import Objective, Problem, Solution
from mixedstate.inference.fitting.quadratic import Curvature
from mixedstate.inference.fitting.region import MARGIN, Region
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.status import Status

# Standard deviations of the weak prior in standardised units: for terms in indicators alone, and the rest.
_PRIOR_WIDTHS = (30.0, 300.0)
_PRIOR_SHARE = 0.01
_FULL_COVARIANCE = 512
_PROBES = 32


class Estimator:
    """Sets up the problem for a set of coordinates, and turns its solution into a `Fit`.

    Args:
        relax: A factor on the weak prior's precision.
        margin: How far inside its integrability condition the fit stays.
    """

    def __init__(
        self,
        coordinates: Coordinates,
        ridge: float,
        relax: float = 1.0,
        margin: float = MARGIN,
    ) -> None:
        self.coordinates, self.region = coordinates, Region(coordinates, margin)
        self.prior = relax / np.where(coordinates.discrete(), *_PRIOR_WIDTHS) ** 2
        self.precision = self.prior + ridge

    def problem(
        self, objective: Objective, dtype: str, count: float | None = None
    ) -> Problem:
        """The objective with the penalty and the constraints."""
        count = self.coordinates.summary.sites if count is None else count
        return Problem(
            objective,
            self.region,
            self.precision,
            self.coordinates.start,
            count,
            4 * np.finfo(dtype).eps.item(),
        )

    def feasible(self, point: Host) -> Host:
        """The nearest point of the region."""
        point = np.clip(point, self.region.lower, self.region.upper)
        if not self.region.failing(point):
            return point
        from scipy.sparse import eye_array

        return point + self.region.step(
            Curvature(eye_array(len(point))), 0 * point, point
        )

    def prior_cost(self, point: Host) -> float:
        """The weak prior's penalty, in nats."""
        return float(0.5 * self.prior @ (point - self.coordinates.start) ** 2)

    def report(
        self,
        solution: Solution,
        method: str,
        scores: tuple[Host, bool] | None,
        log_likelihood: float | None = None,
        extra: Host | None = None,
    ) -> Fit:
        """Describe a solution.

        Args:
            solution: Where the loop ended.
            method: The kind of likelihood.
            scores: The gradient's covariance as a design gives it, or None if it is the Hessian.
            log_likelihood: Its value, if known.
            extra: Further independent error, as a root with one row for each entry.
        """
        coordinates, curvature = self.coordinates, solution.curvature
        size = len(solution.point)
        root = _root(curvature, scores)
        errors = curvature.solve(root)
        effective = float(np.sum(root * errors))
        probes = (
            np.eye(size)
            if size <= _FULL_COVARIANCE
            else np.random.default_rng(0).normal(size=(size, _PROBES)) / _PROBES**0.5
        )
        # Where the prior, or rounding, supplies a noticeable share of the curvature, the data does not.
        ignorance = np.sqrt(self.prior + curvature.damping)[:, None]
        doubt = curvature.solve(ignorance * probes)
        undetermined = np.linalg.norm(ignorance * doubt, axis=1) > _PRIOR_SHARE
        errors = (
            np.concatenate([errors, doubt, *([] if extra is None else [extra])], axis=1)
            / coordinates.scale[:, None]
        )
        stderr = coordinates.unflatten(np.linalg.norm(errors, axis=1))

        def named(flags: Host) -> tuple[str, ...]:
            return (
                tuple(
                    name for name, at in coordinates.columns.items() if flags[at].any()
                )
                if flags.any()
                else ()
            )

        return Fit(
            model=coordinates.model_at(solution.point),
            stderr={
                name: value if value.ndim else float(value)
                for name, value in stderr.items()
            },
            status=Status.CONVERGED if solution.converged else Status.STOPPED,
            steps=solution.steps,
            method=method,
            n_sites=round(coordinates.summary.sites),
            undetermined=named(undetermined),
            constrained=named(self.region.at_bound | self.region.at_edge),
            log_likelihood=log_likelihood,
            effective_parameters=effective,
            covariance=errors @ errors.T if size <= _FULL_COVARIANCE else None,
        )


def _root(curvature: Curvature, scores: tuple[Host, bool] | None) -> Any:
    """R with R Rᵀ = J."""
    matrix, is_root = (curvature.matrix, False) if scores is None else scores
    if is_root:
        return matrix
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        # On a small field the estimate of J can be indefinite; H stands in along those directions.
        lower = np.linalg.cholesky(curvature.matrix + np.diag(10 * curvature.damping))
        values, vectors = np.linalg.eigh(
            np.linalg.solve(lower, np.linalg.solve(lower, matrix).T)
        )
        return lower @ vectors * np.sqrt(np.where(values > 0, values, 1.0))
