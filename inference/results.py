"""What the verbs return. Each result is a pytree, and prints as a table."""

import math
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float, Real

from mixedstate.arrays import AnyArray, Numeric, is_traced
from mixedstate.inference.status import Status
from mixedstate.table import Table, Tabular

# A labelling counts as optimal within this share of its energy, which covers rounding.
_ROUNDING = 1e-6


class _AbstractResult(Tabular, eqx.Module):
    """A result, with how the computation ended and how many steps it took."""

    converged: Numeric = eqx.field(default=True, kw_only=True)
    steps: Numeric = eqx.field(default=0, kw_only=True)
    approximate: bool = eqx.field(default=False, kw_only=True, static=True)

    @property
    def status(self) -> Status:
        """How far the result can be trusted. Under `jit`, read `converged` instead."""
        if not self.converged:
            return Status.STOPPED
        if self.approximate:
            return Status.APPROXIMATE
        return Status.CONVERGED


class Estimate(_AbstractResult):
    """A number, or a matrix of them, with its error.

    Attributes:
        value: The estimate.
        stderr: Its standard error, which also covers its bias. It is 0 for an exact
            answer, and NaN for an approximation whose error is not known.
    """

    value: Numeric
    stderr: Numeric = 0.0

    @classmethod
    def from_iteration(cls, value: Numeric, solution: _AbstractResult) -> "Estimate":
        """A number for which nothing was drawn. It becomes a float unless traced."""
        is_exact = not is_traced(solution) and solution.status == Status.CONVERGED
        return cls(
            value if is_traced(value) else float(value),
            0.0 if is_exact else math.nan,
            converged=solution.converged,
            steps=solution.steps,
            approximate=solution.approximate,
        )

    def __float__(self) -> float:
        return float(self.value)

    def to_table(self) -> Table:
        """One row for each entry."""
        shape = np.shape(self.value)
        errors = np.broadcast_to(self.stderr, shape).ravel().tolist()
        columns: dict[str, Any] = {}
        if shape:
            columns["entry"] = list(np.ndindex(shape))
        columns["value"] = np.ravel(self.value).tolist()
        columns["std. error"] = ["unknown" if math.isnan(e) else e for e in errors]
        if self.status == Status.CONVERGED:
            return Table(columns)
        return Table(columns, notes=[f"Status: {self.status}"])


class Marginals(_AbstractResult):
    """The law of each site on its own. Absent sites hold zeros.

    Attributes:
        probabilities: The probability of each state. The states are the labels of a
            finite family, or else the atoms and then the continuous state.
        means: E[S], the mean of each of the family's statistics.
        log_partition: The engine's value for log Z, if it has one.
        stderr: The standard error of the probabilities, if they were simulated.
        state: The engine's own state. Pass it as `init` to go on from here.
    """

    probabilities: Float[AnyArray, "*sites states"]
    means: Float[AnyArray, "*sites statistics"]
    log_partition: Numeric | None = None
    stderr: Float[AnyArray, "*sites states"] | None = None
    state: Any = None

    def to_table(self) -> Table:
        """The mean probability of each state."""
        sites = self.probabilities.shape[:-1]
        n_states = self.probabilities.shape[-1]
        totals = np.asarray(self.probabilities).reshape(-1, n_states).sum(0)
        shares = totals / totals.sum()
        return Table(
            {"state": list(range(n_states)), "share": shares.tolist()},
            f"Marginals of {sites} sites, {self.status} in {self.steps} steps",
        )


class Mode(_AbstractResult):
    """A labelling of low energy. Its status is "converged" only if it is optimal.

    Attributes:
        state: The label of each site, and −1 at absent sites.
        energy: Its negative log density, up to log Z.
        lower_bound: No labelling has less energy. It is −∞ if the engine gives none.
    """

    state: Real[AnyArray, "*sites"]
    energy: Numeric
    lower_bound: Numeric = -math.inf

    @property
    def gap(self) -> Numeric:
        """The most by which the energy can exceed the optimum."""
        return self.energy - self.lower_bound

    @property
    def status(self) -> Status:
        """How far the result can be trusted. Under `jit`, read `converged` instead."""
        rounding = _ROUNDING * max(abs(float(self.energy)), 1)
        if math.isfinite(self.energy) and self.gap <= rounding:
            return Status.CONVERGED
        return Status.APPROXIMATE if self.converged else Status.STOPPED

    def to_table(self) -> Table:
        """How many sites have each label."""
        labels, counts = np.unique(self.state, return_counts=True)
        if self.status == Status.CONVERGED:
            note = "No labelling has less energy."
        elif math.isfinite(self.lower_bound):
            note = f"The optimum is at most {float(self.gap):.3g} lower."
        else:
            note = "This engine cannot say how much lower the optimum is."
        return Table(
            {"label": labels.tolist(), "sites": counts.tolist()},
            f"Labelling with energy {float(self.energy):.6g}, "
            f"{self.status} in {self.steps} steps",
            [note],
        )
