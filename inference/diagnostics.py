"""Whether chains can be trusted."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from mixedstate.arrays import Data, Host
from mixedstate.errors import DataError
from mixedstate.inference.sampling.chains import statistic_totals
from mixedstate.inference.sampling.run import Trace
from mixedstate.inference.sampling.sample import trace
from mixedstate.inference.sampling.starts import Start
from mixedstate.model import AutoModel
from mixedstate.table import Table, Tabular

# ArviZ splits each chain in two, and needs a variance within each half.
_FEWEST_DRAWS = 4

# Starts whose totals differ by no more than this many sites never count as two phases,
# even when neither total varies at all.
_NEGLIGIBLE_SITES = 2


def diagnose(chains: Trace | Mapping[str, Data]) -> Table:
    """The mean, R-hat and effective sample size of each traced quantity.

    ArviZ computes the rank-normalised R-hat and the bulk effective sample size. For an
    array-valued quantity the worst entry is shown. One that never changes has neither
    figure.

    Args:
        chains: The result of `trace`, or named arrays with axes (chain, draw, ...).
    """
    quantities = chains.values if isinstance(chains, Trace) else chains
    rows = []
    for name, values in quantities.items():
        draws = np.asarray(values, float)
        if draws.ndim < 2 or draws.shape[1] < _FEWEST_DRAWS:
            raise DataError(
                f"{name!r} has shape {draws.shape}, but needs axes (chain, draw) with "
                f"{_FEWEST_DRAWS} draws or more"
            )
        r_hat, ess = _worst_entry(draws.reshape(*draws.shape[:2], -1))
        rows.append((name, float(draws.mean()), r_hat, ess))
    headings = ("quantity", "mean", "r_hat", "ess")
    return Table(dict(zip(headings, zip(*rows))))


def _worst_entry(
    draws: Float[Host, "chains draws entries"],
) -> tuple[float | None, float | None]:
    """The largest R-hat and the smallest effective sample size, where they exist."""
    from arviz_stats.base import array_stats  # type: ignore[attr-defined]

    varies = np.ptp(draws, axis=(0, 1)) > 0
    if not varies.any():
        return None, None
    by_entry = np.moveaxis(draws[..., varies], -1, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        ess = float(np.min(array_stats.ess(by_entry)))
        if len(draws) == 1:
            return None, ess
        return float(np.max(array_stats.rhat(by_entry))), ess


@dataclasses.dataclass(frozen=True, repr=False)
class PhaseTest(Tabular):
    """Where chains ended from opposite starts.

    Attributes:
        from_atoms: The mean per site of each of the family's statistics, from atoms.
        from_continuous: The same from continuous values.
        two_phases: Whether they disagree.
    """

    from_atoms: dict[str, float]
    from_continuous: dict[str, float]
    two_phases: bool

    def to_table(self) -> Table:
        """One row for each statistic."""
        columns: dict[str, Any] = {
            "statistic": list(self.from_atoms),
            "from atoms": list(self.from_atoms.values()),
            "from continuous": list(self.from_continuous.values()),
        }
        if self.two_phases:
            return Table(columns, "Two phases: the result depends on the start")
        return Table(columns, "The starts agree")


def phase_test(
    key: PRNGKeyArray,
    model: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    sweeps: int = 2000,
    chains: int = 4,
    draws: int = 32,
    threshold: float = 5.0,
) -> PhaseTest:
    """Run Gibbs from all atoms and from all continuous values, and see if they meet.

    A finite family starts from its first and from its last label.

    Args:
        key: A JAX random key.
        model: A model with all its values set.
        shape: The shape of the sites, unless the model fixes it.
        sweeps: How long the chains have to meet.
        chains: How many run from each start.
        draws: How many times each is then observed, over half as many sweeps again.
        threshold: The starts disagree if the means of some statistic differ by more
            than this many times its spread within a start.
    """
    sites = model.resolve_shape(shape)
    n_sites = math.prod(sites)
    names = model.family.names

    def site_means(key: PRNGKeyArray, start: Start) -> Float[Host, "draws statistics"]:
        totals = trace(
            key,
            model,
            sites,
            draws=draws,
            thin=max(sweeps // max(2 * draws, 1), 1),
            sweeps=sweeps,
            chains=chains,
            init=start,
            observe=statistic_totals,
        ).values
        means: Host = np.asarray(totals, float) / n_sites
        return means.reshape(-1, len(names))

    atoms_key, continuous_key = jax.random.split(key)
    from_atoms = site_means(atoms_key, "atoms")
    from_continuous = site_means(continuous_key, "continuous")
    gap = np.abs(from_atoms.mean(0) - from_continuous.mean(0))
    spread = np.hypot(from_atoms.std(0), from_continuous.std(0))
    disagree = gap > threshold * spread + _NEGLIGIBLE_SITES / n_sites
    return PhaseTest(
        from_atoms=dict(zip(names, from_atoms.mean(0).tolist())),
        from_continuous=dict(zip(names, from_continuous.mean(0).tolist())),
        two_phases=bool(disagree.any()),
    )
