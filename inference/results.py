"""What the verbs return."""

import dataclasses
from typing import Any

import jax
import numpy as np

from mixedstate.arrays import Numeric
from mixedstate.inference.status import Status
from mixedstate.table import Table, Tabular


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate(Tabular):
    """A number, or a matrix of them, with its Monte Carlo standard error; that is 0 if nothing was drawn."""

    value: Any
    stderr: Any = 0.0

    def __float__(self) -> float:
        return float(self.value)

    def to_table(self) -> Table:
        """One row for each entry."""
        index = (
            {"entry": list(np.ndindex(np.shape(self.value)))}
            if np.ndim(self.value)
            else {}
        )
        errors = np.broadcast_to(self.stderr, np.shape(self.value))
        return Table(
            {
                **index,
                "value": np.ravel(self.value).tolist(),
                "std. error": errors.ravel().tolist(),
            }
        )


@dataclasses.dataclass(frozen=True, repr=False)
class _Iterated(Tabular):
    converged: Numeric = dataclasses.field(default=True, kw_only=True)
    steps: Numeric = dataclasses.field(default=0, kw_only=True)

    @property
    def status(self) -> Status:
        """How the iteration ended. Under `jit`, read `converged` instead."""
        return Status.CONVERGED if self.converged else Status.STOPPED


@dataclasses.dataclass(frozen=True, repr=False)
class Marginals(_Iterated):
    """The law of each site on its own. Absent sites hold zeros.

    Attributes:
        probabilities: Axes (*sites, state). The states are the labels of a finite family, or the atoms
            and then the continuous state.
        means: E[S], with axes (*sites, statistic).
        log_partition: The engine's value for log Z, if it has one.
        stderr: The Monte Carlo error of the probabilities, if they were simulated.
        state: Pass it as `init` to go on from here.
    """

    probabilities: Numeric
    means: Numeric
    log_partition: Numeric = None
    stderr: Numeric = None
    state: Any = None

    def to_table(self) -> Table:
        """The mean probability of each state."""
        shares = (
            np.asarray(self.probabilities)
            .reshape(-1, self.probabilities.shape[-1])
            .sum(0)
        )
        title = f"Marginals of {self.probabilities.shape[:-1]} sites, {self.status} in {self.steps} steps"
        return Table(
            {
                "state": list(range(len(shares))),
                "share": (shares / shares.sum()).tolist(),
            },
            title,
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Mode(_Iterated):
    """A labelling of low energy, and that energy. Absent sites hold −1."""

    state: Numeric
    energy: Numeric

    def to_table(self) -> Table:
        """How many sites have each label."""
        labels, counts = np.unique(self.state, return_counts=True)
        title = f"Labelling with energy {float(self.energy):.6g}, {self.status} in {self.steps} steps"
        return Table({"label": labels.tolist(), "sites": counts.tolist()}, title)


for _result in (Marginals, Mode):
    jax.tree_util.register_dataclass(_result)
