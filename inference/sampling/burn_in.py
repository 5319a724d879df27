"""Running chains until they no longer depend on their start."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixedstate.arrays import Host, Numeric, to_host
from mixedstate.compilation import jit_wide
from mixedstate.errors import ConvergenceError, DataError, ModelError
from mixedstate.inference.progress import Progress
from mixedstate.inference.sampling.chains import AbstractChains, statistic_totals
from mixedstate.noise import Words, fold

# The relative difference between totals that is put down to rounding in float32.
_ROUNDING = 1e-5
# Sums over sites may differ by this many of their standard errors.
_STANDARD_ERRORS = 3


class Round(NamedTuple):
    """Where a round of burn-in ended.

    Attributes:
        sweeps: How many have run in all.
        is_stationary: Whether each chain has stopped drifting, and mixes quickly.
        agree: Whether the chains are all in the same place.
    """

    chains: AbstractChains
    fields: Float[Array, "chains *field"]
    sweeps: int
    is_stationary: bool
    agree: bool

    @property
    def has_converged(self) -> bool:
        """Whether the chains have forgotten their starts."""
        return self.is_stationary and self.agree


@dataclasses.dataclass(frozen=True)
class BurnIn:
    """When a sampler that was given no number of sweeps counts as converged.

    The chains run in rounds, each twice as long as the last. A round records the totals
    Σᵢ S(xᵢ) at evenly spaced times. The chains are stationary if every total has a low
    lag-one autocorrelation, both within the chains and in their mean. With the
    defaults, such a round spans well over ten autocorrelation times. They agree if
    their mean totals vary less than one chain's total does, and if, site by site, each
    has moved about as far as it lies from the next.

    Args:
        draws: How many times a round records the totals.
        max_autocorrelation: The autocorrelation below which chains are stationary.
        min_moved: How far a chain must move in a round, as a share of that distance.
        patience: The sweeps after which a default sampler gives way to a stronger one.
        max_sweeps: Raise a `ConvergenceError` if no round has passed after so many.
        max_updates: On a large field, give up sooner: after this many site updates in
            each chain, but not before 16 times `patience`.
    """

    draws: int = 32
    max_autocorrelation: float = 0.6
    min_moved: float = 0.8
    patience: int = 500
    max_sweeps: int = 2**16
    max_updates: int = 2**28

    def __post_init__(self) -> None:
        if self.draws < 4 or not 0 < self.max_autocorrelation < 1:
            raise DataError(f"need draws ≥ 4 and 0 < max_autocorrelation < 1: {self}")

    def most_sweeps(self, n_sites: int) -> int:
        """The Gibbs sweeps after which to give up on a field of this size."""
        affordable = max(self.max_updates // n_sites, 16 * self.patience)
        return min(affordable, self.max_sweeps)

    def rounds(
        self, chains: AbstractChains, seed: Words, most_sweeps: int, thin: int = 2
    ) -> Iterator[Round]:
        """One round after another, for as long as they fit within so many sweeps."""
        progress = Progress("Burning in")
        sweeps = 0
        # The first sweeps undo a start that is far off, and would only look like drift.
        burn = self.draws * thin // 2
        while not sweeps or sweeps + self.draws * thin <= most_sweeps:
            chains, fields, recorded, distances = _run_round(
                chains, fold(seed, thin), burn, thin, self.draws
            )
            sweeps += burn + (self.draws - 1) * thin
            totals = to_host(recorded).astype(float)
            require_finite(totals)
            moved, apart, stderr = to_host(distances)
            have_moved = moved >= self.min_moved * apart - _STANDARD_ERRORS * stderr
            agree = _totals_agree(totals) and bool(have_moved.all())
            yield Round(chains, fields, sweeps, self._is_stationary(totals), agree)
            progress.report(f"{sweeps:,} sweeps of at most {most_sweeps:,}")
            thin *= 2
            burn = thin

    def run(self, chains: AbstractChains, seed: Words, n_sites: int) -> Round:
        """The first round in which the chains are stationary, wherever they are."""
        for last in self.rounds(chains, seed, self.most_sweeps(n_sites)):
            if last.is_stationary:
                return last
        raise still_drifting(last.sweeps)

    def _is_stationary(self, totals: Float[Host, "chains draws statistics"]) -> bool:
        # Slow mixing shows within each chain, and drift in the mean over chains.
        within_chains = _largest_autocorrelation(totals)
        of_the_mean = _largest_autocorrelation(totals.mean(0, keepdims=True))
        return max(within_chains, of_the_mean) < self.max_autocorrelation


@functools.partial(jit_wide, static_argnames="draws")
def _run_round(
    chains: AbstractChains, seed: Words, burn: Array, thin: Array, draws: int
) -> tuple[AbstractChains, Array, Array, Float[Array, "3 statistics"]]:
    """The chains, their fields, their totals, and three sums for each statistic.

    Those are how far the chains moved, how far apart they ended, and a generous
    standard error for the difference.
    """
    site_statistics = chains.model.family.site_statistics

    def observe(
        carry: tuple[AbstractChains, Array], draw: Array
    ) -> tuple[tuple[AbstractChains, Array], Array]:
        chains, first = carry
        chains = chains.advance(fold(seed, draw), jnp.where(draw == 0, burn, thin))
        fields = chains.fields()
        # Leaving a start that is far off would pass for movement.
        first = jnp.where(draw == 0, fields, first)
        return (chains, first), statistic_totals(chains.model, fields)

    start = (chains, chains.fields())
    (chains, first), totals = jax.lax.scan(observe, start, jnp.arange(draws))
    fields = chains.fields()
    distances = []
    for earlier, later in zip(site_statistics(first), site_statistics(fields)):
        moved = jnp.abs(later - earlier)
        apart = jnp.abs(later - jnp.roll(later, 1, axis=0))
        stderr = jnp.sqrt(jnp.sum((moved - apart) ** 2))
        distances.append(jnp.stack([moved.sum(), apart.sum(), stderr]))
    return chains, fields, totals.swapaxes(0, 1), jnp.stack(distances, axis=1)


def _totals_agree(totals: Float[Host, "chains draws statistics"]) -> bool:
    """Gelman and Rubin's comparison of the variance between chains and within them."""
    if len(totals) == 1:
        return True
    between = totals.mean(1).var(0, ddof=1)
    within = totals.var(1, ddof=1).mean(0)
    rounding = (_ROUNDING * totals.mean((0, 1))) ** 2
    return bool((between <= within + rounding).all())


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


def still_drifting(sweeps: int) -> ConvergenceError:
    """The error for chains that did not settle."""
    return ConvergenceError(
        f"the sampler was still drifting after {sweeps:,} sweeps: the model is very "
        "near a phase transition or the edge of integrability. Pass sweeps= to take "
        "what a fixed run gives."
    )


def sweeps_needed() -> ModelError:
    """The error for a traced run without `sweeps=`. Burn-in rules run on the host."""
    return ModelError(
        "under jit or vmap the sampler cannot test for convergence: pass sweeps="
    )
