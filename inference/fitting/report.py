"""From a `Solution` to a `Fit`, or to the error that says why there is none."""

from typing import Any

import numpy as np

from mixedstate.arrays import AnyArray, Count, Flag, Numeric, is_traced, namespace
from mixedstate.errors import ConvergenceError, DataError, NotIntegrableError
from mixedstate.inference.fitting.coordinates import FreeTerms
from mixedstate.inference.fitting.estimate import Solution
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.solver import Outcome
from mixedstate.inference.status import Status
from mixedstate.model import AutoModel
from mixedstate.target import Target


def fit_of(model: AutoModel, free: FreeTerms, solution: Solution, method: str) -> Fit:
    """Describe a solution. A concrete one that has failed raises an error."""
    require_success(model, free, solution)
    status = status_of(solution.outcome)
    values = solution.values
    uncertainty = solution.uncertainty
    if is_traced(solution):
        failed = status == Status.FAILED.code
        values = namespace(values).where(failed, np.nan, values)

    def any_by_term(flags: AnyArray) -> dict[str, Flag]:
        return {name: plain(flags[where].any()) for name, where in free.slices.items()}

    errors = free.unflatten(uncertainty.stderr)
    sites = solution.summary.sites
    totals = solution.summary.totals
    fitted: Fit = Fit(
        model=model.holding(free.unflatten(values)),
        stderr={name: plain(error) for name, error in errors.items()},
        status=plain(status),
        steps=plain(solution.steps),
        method=method,
        n_sites=sites if is_traced(sites) else round(float(sites)),
        undetermined=any_by_term(uncertainty.undetermined),
        constrained=any_by_term(solution.constrained),
        log_likelihood=plain(solution.log_likelihood),
        effective_parameters=plain(uncertainty.effective_parameters),
        covariance=uncertainty.covariance,
        target=None if totals is None else Target(totals / sites),
    )
    flags = free.unflatten(uncertainty.undetermined)
    entries = {name: own for name, own in flags.items() if own.ndim}
    return fitted.replace(undetermined_entries=entries)


def status_of(outcome: Count) -> Count:
    """The code of the `Status` that an `Outcome` means to a user."""
    statuses = {
        Outcome.CONVERGED: Status.CONVERGED,
        Outcome.NOT_FINITE: Status.FAILED,
        Outcome.INFEASIBLE: Status.FAILED,
    }
    codes = [statuses.get(known, Status.STOPPED).code for known in Outcome]
    code: Count = namespace(outcome).asarray(codes, np.int32)[outcome]
    return code


def plain(value: Numeric | Flag | None) -> Any:
    """A concrete scalar as a Python number. Anything else is returned as it is."""
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        return value.item()
    return value


def require_success(model: AutoModel, free: FreeTerms, solution: Solution) -> None:
    """Raise an error that names the cause, if a concrete solution has failed."""
    outcome = solution.outcome
    if is_traced(outcome) or status_of(outcome) != Status.FAILED.code:
        return
    solution.summary.require_usable(model.family)
    if not np.isfinite(solution.summary.magnitudes).all():
        raise DataError("the data's statistics overflow; divide it by a constant")
    if outcome == Outcome.INFEASIBLE:
        nearest = model.holding(free.unflatten(solution.values))
        reasons = "; ".join(nearest.integrability().failures)
        raise NotIntegrableError(
            f"no values of the free terms make the model integrable: {reasons}"
        )
    raise ConvergenceError(
        "the likelihood is not finite: some conditional law is outside its domain"
    )
