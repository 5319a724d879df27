"""Maximum pseudo-likelihood."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from mixedstate.arrays import Host
from mixedstate.errors import ConvergenceError, ModelError
from mixedstate.fields import Fields
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.fitting.design import AbstractDesign
from mixedstate.inference.fitting.estimate import Estimator
from mixedstate.inference.fitting.optimise import Problem, Solution, minimise, newton
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.fitting.stencil import StencilDesign
from mixedstate.inference.guarantee import Guarantee
from mixedstate.model import AutoModel

METHOD = "pseudo-likelihood"
TOLERANCE = 4e-3  # of the last step, which leaves an error of about its square
_PRIOR_COST = 2.0
_LARGEST = 1e7


@dataclasses.dataclass(frozen=True)
class PseudoLikelihood:
    """Maximises the sum of each site's log probability given its neighbours. Fast, and convex.

    Args:
        impute: What to do about the neighbours of missing sites. True draws the missing values during
            the fit, and False leaves those neighbours out. By default they are imputed when leaving
            them out would lose more than a tenth of the observed sites.
        dtype: The precision of the first attempt. Data that float32 cannot resolve is refitted in float64.
        mesh: Share the sites of a lattice model with shared terms among these devices, in stretches with
            halos. Every process must pass the same data.
    """

    impute: bool | None = None
    dtype: str = "float32"
    mesh: Mesh | None = None
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def fit(
        self, model: AutoModel, fields: Fields, settings: Settings, key: Array | None
    ) -> Fit:
        """Fit checked data."""
        if fields.missing is not None and self.impute is not False:
            from mixedstate.inference.fitting import incomplete

            if self.impute or incomplete.scattered(model, fields):
                return incomplete.fit(model, fields, settings, key, self.dtype)
        return self._fit(
            lambda dtype: design_of(model, fields, dtype, self._devices(model)),
            settings,
        )

    def fit_stream(
        self,
        model: AutoModel,
        source: Callable[[], Iterable[Fields]],
        settings: Settings,
    ) -> Fit:
        """Fit fields that are read again for each pass."""
        if not _has_stencil(model):
            raise ModelError(
                "fields of differing sizes, and streams, need a lattice model with shared terms"
            )
        return self._fit(
            lambda dtype: StencilDesign(
                model, source, True, dtype, self._devices(model)
            ),
            settings,
        )

    def _devices(self, model: AutoModel) -> list[Any]:
        if self.mesh is not None and not _has_stencil(model):
            raise ModelError(
                "a fit is shared among devices only for a lattice model with shared terms"
            )
        return [] if self.mesh is None else list(self.mesh.devices.ravel())

    def _fit(self, build: Callable[[str], AbstractDesign], settings: Settings) -> Fit:
        with jax.enable_x64(self.dtype == "float64"):
            design = build(self.dtype)
            estimator, solution = solve(design, settings)
            fit = _report(design, estimator, solution)
        stalled = (
            not solution.converged
            and settings.max_steps is None
            and settings.optimizer is None
        )
        if not (
            stalled
            or _ill_conditioned(solution)
            or estimator.prior_cost(solution.point) > _PRIOR_COST
        ):
            return fit
        # Values far from zero with little spread need more digits, and extreme parameters that the
        # prior would hold back. Data that determines no finite estimate keeps the prior.
        with jax.enable_x64(True):
            design = build("float64")
            estimator, solution = solve(design, settings)
            if estimator.prior_cost(solution.point) > _PRIOR_COST:
                fit, (relaxed, further) = (
                    _report(design, estimator, solution),
                    solve(design, settings, 1e-12),
                )
                if not further.converged or np.abs(further.point).max() > _LARGEST:
                    return fit
                estimator, solution = relaxed, further
            return _report(design, estimator, solution)


def _has_stencil(model: AutoModel) -> bool:
    return isinstance(model.graph, Lattice) and model.homogeneous


def design_of(
    model: AutoModel, fields: Fields, dtype: str, devices: Sequence[Any] = ()
) -> AbstractDesign:
    """The fastest design that suits the model."""
    if _has_stencil(model):
        return StencilDesign(model, lambda: [fields], False, dtype, devices)
    from mixedstate.inference.fitting.stored import StoredDesign

    return StoredDesign(model, fields, dtype)


def solve(
    design: AbstractDesign, settings: Settings, relax: float = 1.0
) -> tuple[Estimator, Solution]:
    """Minimise a design's loss, from the model's own values or else from fits to subsamples."""
    estimator = Estimator(design.coordinates, settings.ridge, relax)
    problem = estimator.problem(design.evaluate, design.dtype)
    start = estimator.feasible(design.coordinates.start)
    pilots = [
        estimator.problem(objective, design.dtype, count)
        for objective, count in design.pilots()
    ]
    if (given := design.coordinates.given()) is not None and np.isfinite(given).all():
        given, judge = estimator.feasible(given), (pilots or [problem])[0]
        start = given if _value(judge, start) > _value(judge, given) else start
    for pilot in pilots if settings.optimizer is None else ():
        try:
            rough = minimise(pilot, start, newton(), 12, 10 * TOLERANCE)
        except ConvergenceError:
            break
        start = rough.point if rough.converged else start
    if _value(problem, start) == math.inf:
        start = estimator.feasible(design.coordinates.start)
    return estimator, minimise(
        problem, start, settings.optimiser(), settings.steps, TOLERANCE
    )


def _value(problem: Problem, point: Host) -> float:
    return problem(point).value or 0.0


def _ill_conditioned(solution: Solution) -> bool:
    """Whether some column is so nearly a combination of the others that float32 cannot tell it apart."""
    curvature = solution.curvature
    if not curvature.dense or len(solution.point) > 256:
        return False
    inflation = curvature.solve(np.diag(curvature.matrix.diagonal())).diagonal()
    return bool(inflation.max() > 1e5)


def _report(design: AbstractDesign, estimator: Estimator, solution: Solution) -> Fit:
    coordinates, summary = design.coordinates, design.coordinates.summary
    loss = (solution.evaluation.value or 0.0) - 0.5 * estimator.precision @ (
        solution.point - coordinates.start
    ) ** 2
    log_likelihood = float(
        summary.log_base - loss - coordinates.shift @ summary.magnitudes
    )
    return estimator.report(
        solution, METHOD, design.score_covariance(solution.point), log_likelihood
    )
