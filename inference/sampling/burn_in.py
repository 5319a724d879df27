"""Running chains until they no longer depend on their start."""

import dataclasses

import numpy as np
from jaxtyping import Float

from mixedstate.arrays import Host, Numeric, to_host
from mixedstate.errors import ConvergenceError, DataError, ModelError
from mixedstate.inference.sampling.chains import Chains, statistic_totals
from mixedstate.noise import Words, fold


@dataclasses.dataclass(frozen=True)
class BurnIn:
    """When a sampler that was given no number of sweeps counts as converged.

    The chains run in rounds, each twice as long as the last. A round records the totals
    Σᵢ S(xᵢ) at evenly spaced times. It passes if every total has a low lag-one
    autocorrelation, both within the chains and in their mean. With the defaults, such a
    round spans well over ten autocorrelation times.

    Args:
        draws: How many times a round records the totals.
        max_autocorrelation: The autocorrelation below which a round passes.
        max_sweeps: Raise a `ConvergenceError` if no round has passed after so many.
    """

    draws: int = 32
    max_autocorrelation: float = 0.6
    max_sweeps: int = 2**18

    def __post_init__(self) -> None:
        if self.draws < 4 or not 0 < self.max_autocorrelation < 1:
            raise DataError(f"need draws ≥ 4 and 0 < max_autocorrelation < 1: {self}")

    def run(self, chains: Chains, seed: Words) -> tuple[Chains, int]:
        """The converged chains, and the number of sweeps that they ran."""
        sweeps = 0
        thin = 2
        while sweeps < self.max_sweeps:
            chains, recorded = chains.record(
                fold(seed, thin), thin, thin, draws=self.draws, observe=statistic_totals
            )
            sweeps += self.draws * thin
            totals = to_host(recorded).astype(float)
            require_finite(totals)
            # Slow mixing shows within each chain, and drift in the mean over chains.
            within_chains = _largest_autocorrelation(totals)
            of_the_mean = _largest_autocorrelation(totals.mean(0, keepdims=True))
            if max(within_chains, of_the_mean) < self.max_autocorrelation:
                return chains, sweeps
            thin *= 2
        raise ConvergenceError(
            f"the sampler was still drifting after {sweeps:,} sweeps: the model is "
            "very near a phase transition or the edge of integrability. Pass sweeps= "
            "to take what a fixed run gives."
        )


def _largest_autocorrelation(series: Float[Host, "chains draws statistics"]) -> float:
    """The largest lag-one autocorrelation of any statistic, pooled over the chains.

    It is 1 − d / 2 for von Neumann's ratio d = Σ (yₜ₊₁ − yₜ)² / Σ (yₜ − ȳ)², and 0 for
    a statistic that never changes.
    """
    centred = series - series.mean(1, keepdims=True)
    squared_steps = (np.diff(centred, axis=1) ** 2).sum((0, 1))
    squared_deviations = (centred**2).sum((0, 1))
    varies = squared_deviations > 0
    ratio = squared_steps / np.where(varies, squared_deviations, 1)
    return float(np.max(np.where(varies, 1 - ratio / 2, 0)))


def require_finite(values: Numeric) -> None:
    """Raise if chains have run off to infinity."""
    if not np.isfinite(values).all():
        raise ConvergenceError(
            "the sampler's values overflowed: the model is not integrable, or its "
            "parameters leave the family's domain for some neighbours"
        )


def sweeps_needed() -> ModelError:
    """The error for a traced run without `sweeps=`. Burn-in rules run on the host."""
    return ModelError(
        "under jit or vmap the sampler cannot test for convergence: pass sweeps="
    )
