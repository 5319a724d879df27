"""Running chains on the gaps in some data until they have converged."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mixedstate.arrays import Host
from mixedstate.compilation import jit_wide
from mixedstate.errors import ConvergenceError, DataError
from mixedstate.families.base import AbstractFamily
from mixedstate.inference.phases.groups import telling_statistics
from mixedstate.inference.progress import Progress
from mixedstate.inference.sampling.burn_in import require_finite
from mixedstate.inference.sampling.chains import AbstractChains, advance
from mixedstate.noise import Words, fold


class _Distances(NamedTuple):
    """The sums that `GapBurnIn` compares, and a generous variance for them."""

    lagged: Float[Host, "statistics *gaps"]
    crossed: Float[Host, "statistics *gaps"]
    between: Float[Host, "statistics *gaps"]
    variance: Float[Host, "statistics *gaps"]


@dataclasses.dataclass(frozen=True)
class GapBurnIn:
    """When `impute`, given no number of sweeps, counts as converged.

    The test compares distances within and between chains, as Gelman and Rubin's
    compares variances. It works site by site, so it needs no long record. Let x be a
    chain after t sweeps, y the same chain after 2t, and y′ a chain from an opposite
    start after 2t. For each statistic S, with sums over sites and chains,

        lagged = Σ |S(x) − S(y)|
        crossed = Σ |S(x) − S(y′)|
        between = Σ |S(y) − S(y′)|

    have one expectation if x, y and y′ are independent draws from the same law. Slow
    mixing makes `lagged` less than `crossed`, and drift makes `crossed` differ from
    `between`. The time t doubles until neither shows over all the gaps, and no single
    gap mixes slowly. A gap that stays so is stuck between phases, and is drawn on its
    own.

    Args:
        first_sweeps: The first t.
        max_sweeps: Raise a `ConvergenceError` rather than run more than this.
        min_lagged_ratio: The least that `lagged` may be, as a share of `crossed`.
        max_drift: The most that `crossed` may differ from `between`, as a share of it.
        standard_errors: How many of these each comparison allows for noise.
        min_values: Extra chains run until there are this many missing values in all, so
            that the noise is small.
        max_chains: The most chains that run for that reason.
        patience: No gap counts as stuck before t reaches this.
        stuck_ratio: A stuck gap has a `lagged` below this share of `crossed`.
        min_progress: That share also grew by less than this factor as t doubled.
    """

    first_sweeps: int = 16
    max_sweeps: int = 2**16
    min_lagged_ratio: float = 0.9
    max_drift: float = 0.03
    standard_errors: float = 3.0
    min_values: int = 8192
    max_chains: int = 1024
    patience: int = 512
    stuck_ratio: float = 0.5
    min_progress: float = 1.1

    def __post_init__(self) -> None:
        if self.first_sweeps < 1:
            raise DataError(f"first_sweeps must be at least 1, not {self.first_sweeps}")

    def fewest_chains(self, n_missing: int) -> int:
        """How many chains the test needs on this many missing sites."""
        return max(4, min(self.min_values // n_missing, self.max_chains))

    def run(
        self, chains: AbstractChains, seed: Words, gap_of_site: Int[Host, " sites"]
    ) -> tuple[Float[Array, "chains *field"], Bool[Host, " gaps"], int]:
        """The fields once the test passes, the stuck gaps, and the sweeps in all."""
        progress = Progress("Filling the gaps")
        family = chains.model.family
        telling = telling_statistics(chains.model)
        sweeps = self.first_sweeps
        chains, earlier = advance(chains, fold(seed, 0), sweeps)
        ratios = np.zeros(())
        while sweeps <= self.max_sweeps // 2:
            later: Array
            chains, later = advance(chains, fold(seed, sweeps), sweeps)
            require_finite(later)
            by_site = np.asarray(_site_distances(family, earlier, later), float)
            by_gap = np.apply_along_axis(
                functools.partial(np.bincount, gap_of_site), 2, by_site
            )
            distances = _Distances(*by_gap)

            is_slow = self._mixes_slowly(distances)
            previous_ratios = ratios
            ratios = distances.lagged / np.maximum(distances.crossed, 1e-300)
            is_frozen = ratios <= np.minimum(
                self.stuck_ratio, self.min_progress * previous_ratios
            )
            stuck = (is_slow & is_frozen)[telling].any(0) & (sweeps >= self.patience)

            pooled = _Distances(*by_gap[..., ~stuck].sum(-1))
            unsettled = self._mixes_slowly(pooled) | self._drifts(pooled)
            if not unsettled.any() and not is_slow[:, ~stuck].any():
                return later, stuck, 2 * sweeps
            sweeps *= 2
            progress.report(
                f"{sweeps:,} sweeps, {is_slow.any(0).sum():,} gaps unsettled"
            )
            earlier = later
        raise ConvergenceError(
            f"the gaps had not settled after {sweeps:,} sweeps; pass sweeps="
        )

    def _mixes_slowly(self, distances: _Distances) -> Bool[Host, "statistics ..."]:
        noise = self.standard_errors * np.sqrt(distances.variance)
        least = self.min_lagged_ratio * distances.crossed - noise
        return np.asarray(distances.lagged < least)

    def _drifts(self, distances: _Distances) -> Bool[Host, "statistics ..."]:
        noise = self.standard_errors * np.sqrt(distances.variance)
        gap = np.abs(distances.crossed - distances.between)
        return np.asarray(gap > self.max_drift * distances.between + noise)


@jit_wide
def _site_distances(
    family: AbstractFamily,
    earlier: Float[Array, "chains *field"],
    later: Float[Array, "chains *field"],
) -> Float[Array, "4 statistics sites"]:
    """Each site's part of the `_Distances`."""
    x = jnp.stack(family.site_statistics(earlier))
    y = jnp.stack(family.site_statistics(later))
    other = jnp.roll(y, 1, axis=1)
    parts = [
        jnp.abs(x - y),
        jnp.abs(x - other),
        jnp.abs(y - other),
        (x - y) ** 2 + (y - other) ** 2,
    ]
    return jnp.stack([part.sum(1) for part in parts])
