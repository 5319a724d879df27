"""Whether chains can be trusted."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import Array

from mixedstate.arrays import Numeric
from mixedstate.errors import DataError
from mixedstate.inference.sampling.burn_in import summaries
from mixedstate.inference.sampling.run import Trace
from mixedstate.inference.sampling.sample import trace
from mixedstate.model import AutoModel
from mixedstate.table import Table, Tabular


def diagnose(chains: Trace | Mapping[str, Numeric]) -> Table:
    """The mean, rank-normalised R-hat and bulk effective sample size of each traced quantity, from ArviZ.

    For an array-valued quantity the worst entry is shown. One that never changes has neither figure.
    """
    from arviz_stats.base import array_stats  # type: ignore[attr-defined]

    rows = []
    for name, values in (
        chains.values if isinstance(chains, Trace) else chains
    ).items():
        draws = np.asarray(values, float)
        if draws.ndim < 2 or draws.shape[1] < 4:
            raise DataError(
                f"{name!r} has shape {draws.shape}, but needs axes (chain, draw) with 4 draws or more"
            )
        draws = draws.reshape(*draws.shape[:2], -1)
        varying = np.moveaxis(draws[..., np.ptp(draws, axis=(0, 1)) > 0], -1, 0)
        with np.errstate(divide="ignore", invalid="ignore"):
            r_hat = (
                float(np.max(array_stats.rhat(varying)))
                if varying.size and len(draws) > 1
                else None
            )
            ess = float(np.min(array_stats.ess(varying))) if varying.size else None
        rows.append((name, float(draws.mean()), r_hat, ess))
    return Table(dict(zip(("quantity", "mean", "r_hat", "ess"), zip(*rows))))


@dataclasses.dataclass(frozen=True, repr=False)
class PhaseTest(Tabular):
    """Where chains ended from opposite starts: the mean per site of each of the family's statistics."""

    from_atoms: dict[str, float]
    from_continuous: dict[str, float]
    two_phases: bool

    def to_table(self) -> Table:
        """One row for each statistic."""
        columns = {
            "from atoms": self.from_atoms,
            "from continuous": self.from_continuous,
        }
        title = (
            "Two phases: the result depends on the start"
            if self.two_phases
            else "The starts agree"
        )
        return Table(
            {
                "statistic": list(self.from_atoms),
                **{k: list(v.values()) for k, v in columns.items()},
            },
            title,
        )


def phase_test(
    key: Array,
    model: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    sweeps: int = 2000,
) -> PhaseTest:
    """Run Gibbs from all atoms and from all continuous values, and see whether they meet.

    A finite family starts from its first and its last label. The starts disagree when, after `sweeps`,
    some statistic differs by more than five times its spread within a start.
    """
    sites, ends = model.resolve_shape(shape), []
    for half, start in zip(jax.random.split(key), ("atoms", "continuous")):
        seen = trace(
            half,
            model,
            sites,
            draws=32,
            thin=max(sweeps // 64, 1),
            sweeps=sweeps,
            chains=4,
            init=start,
            observe=summaries,
        )
        ends.append(
            np.asarray(seen.values, float).reshape(4 * 32, -1) / math.prod(sites)
        )
    gap, spread = (
        np.abs(ends[0].mean(0) - ends[1].mean(0)),
        np.hypot(ends[0].std(0), ends[1].std(0)),
    )
    first, second = (
        dict(zip(model.family.names, end.mean(0).tolist())) for end in ends
    )
    return PhaseTest(
        first, second, bool((gap > 5 * spread + 2 / math.prod(sites)).any())
    )
