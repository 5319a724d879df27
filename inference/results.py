"""What the verbs return. Each result is a pytree, and prints as a table."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float, Real

from mixedstate.arrays import AnyArray, Numeric, is_traced
from mixedstate.inference.status import Status
from mixedstate.table import Table, Tabular


class Estimate(Tabular, eqx.Module):
    """A number, or a matrix of them, with its Monte Carlo error.

    Attributes:
        value: The estimate.
        stderr: Its standard error, which is 0 if nothing was drawn.
    """

    value: Numeric
    stderr: Numeric = 0.0

    @classmethod
    def without_error(cls, value: Numeric) -> "Estimate":
        """A number for which nothing was drawn. It becomes a float unless traced."""
        if is_traced(value):
            return cls(value)
        return cls(float(value))

    def __float__(self) -> float:
        return float(self.value)

    def to_table(self) -> Table:
        """One row for each entry."""
        shape = np.shape(self.value)
        columns: dict[str, Any] = {}
        if shape:
            columns["entry"] = list(np.ndindex(shape))
        columns["value"] = np.ravel(self.value).tolist()
        columns["std. error"] = np.broadcast_to(self.stderr, shape).ravel().tolist()
        return Table(columns)


class _AbstractIterated(Tabular, eqx.Module):
    """The result of an iteration, with how it ended and how many steps it took."""

    converged: Numeric = eqx.field(default=True, kw_only=True)
    steps: Numeric = eqx.field(default=0, kw_only=True)

    @property
    def status(self) -> Status:
        """How the iteration ended. Under `jit`, read `converged` instead."""
        if self.converged:
            return Status.CONVERGED
        return Status.STOPPED


class Marginals(_AbstractIterated):
    """The law of each site on its own. Absent sites hold zeros.

    Attributes:
        probabilities: The probability of each state. The states are the labels of a
            finite family, or else the atoms and then the continuous state.
        means: E[S], the mean of each of the family's statistics.
        log_partition: The engine's value for log Z, if it has one.
        stderr: The Monte Carlo error of the probabilities, if they were simulated.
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


class Mode(_AbstractIterated):
    """A labelling of low energy.

    Attributes:
        state: The label of each site, and −1 at absent sites.
        energy: Its negative log density, up to log Z.
    """

    state: Real[AnyArray, "*sites"]
    energy: Numeric

    def to_table(self) -> Table:
        """How many sites have each label."""
        labels, counts = np.unique(self.state, return_counts=True)
        return Table(
            {"label": labels.tolist(), "sites": counts.tolist()},
            f"Labelling with energy {float(self.energy):.6g}, "
            f"{self.status} in {self.steps} steps",
        )
