"""The result of a fit."""

import dataclasses
from typing import Any

import numpy as np

from mixedstate.arrays import Host
from mixedstate.inference.status import Status
from mixedstate.model import AutoModel
from mixedstate.table import Table, Tabular, describe


@dataclasses.dataclass(frozen=True, repr=False)
class Fit(Tabular):
    """A fitted model, and how far it can be trusted. Printing it gives a summary table.

    Attributes:
        model: The model with its values set. It obeys its bounds and its integrability condition.
        stderr: The standard error of each free term.
        status: Whether the optimiser converged.
        steps: How many steps it took.
        method: The kind of likelihood.
        n_sites: How many sites, over all replicates, it adds up.
        undetermined: The terms that the data cannot pin down. A weak prior keeps their values finite.
        constrained: The terms held by a bound or by integrability, whose intervals do not apply.
        log_likelihood: The maximised log (pseudo-)likelihood, or None where it is not computed.
        effective_parameters: tr(H⁻¹J), which replaces the count of parameters in a composite likelihood.
        covariance: Of the free values, flattened in the order of the terms; None if there are very many.
    """

    model: AutoModel
    stderr: dict[str, Any]
    status: Status
    steps: int
    method: str
    n_sites: int
    undetermined: tuple[str, ...]
    constrained: tuple[str, ...]
    log_likelihood: float | None
    effective_parameters: float
    covariance: Host | None

    @property
    def params(self) -> dict[str, Any]:
        """The value of each term."""
        return self.model.params

    @property
    def converged(self) -> bool:
        """Whether the optimiser converged."""
        return self.status is Status.CONVERGED

    @property
    def aic(self) -> float | None:
        """The composite-likelihood information criterion, −2ℓ + 2 tr(H⁻¹J). Lower is better."""
        return self._criterion(2.0)

    @property
    def bic(self) -> float | None:
        """The same with log(sites) in place of 2."""
        return self._criterion(float(np.log(self.n_sites)))

    def _criterion(self, price: float) -> float | None:
        return (
            None
            if self.log_likelihood is None
            else -2 * self.log_likelihood + price * self.effective_parameters
        )

    def to_record(self) -> dict[str, Any]:
        """The estimates and how they were reached, as plain data."""
        flags = {
            "undetermined": list(self.undetermined),
            "constrained": list(self.constrained),
        }
        progress = {
            "status": str(self.status),
            "steps": self.steps,
            "sites": self.n_sites,
        }
        return {"params": self.params, "stderr": self.stderr, **progress, **flags}

    def to_table(self) -> Table:
        """One row for each term."""
        names = list(self.params)
        flags = {name: "fixed" for name in names if name not in self.stderr}
        flags |= dict.fromkeys(self.constrained, "constrained") | dict.fromkeys(
            self.undetermined, "undetermined"
        )
        notes = {
            "constrained": "held by a bound or by integrability, so the usual interval does not apply",
            "undetermined": "the data cannot pin this down; a weak prior keeps it finite",
        }
        return Table(
            {
                "parameter": names,
                "estimate": [describe(self.params[name]) for name in names],
                "std. error": [
                    describe(self.stderr[name]) if name in self.stderr else None
                    for name in names
                ],
                "note": [flags.get(name, "") for name in names],
            },
            title=f"{self.model.name}: {self.method} on {self.n_sites:,} sites, {self.status} in {self.steps} steps",
            notes=[
                f"{flag}: {text}"
                for flag, text in notes.items()
                if flag in flags.values()
            ],
        )
