"""Running chains on the gaps in some data until they have converged."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mixedstate.errors import ConvergenceError
from mixedstate.families.base import AbstractFamily
from mixedstate.inference.sampling.burn_in import require_finite
from mixedstate.inference.sampling.chains import AbstractChains
from mixedstate.inference.sampling.run import require_at_least
from mixedstate.noise import Words, fold


@dataclasses.dataclass(frozen=True)
class GapBurnIn:
    """When `impute`, given no number of sweeps, counts as converged.

    The test compares distances within and between chains, as Gelman and Rubin's
    compares variances. It works site by site, so it needs no long record. Let x be a
    chain after t sweeps, y the same chain after 2t, and y′ another chain after 2t. For
    each statistic S, with sums over sites and chains,

        lagged = Σ |S(x) − S(y)|
        crossed = Σ |S(x) − S(y′)|
        between = Σ |S(y) − S(y′)|

    have one expectation if x, y and y′ are independent draws from the same law. Slow
    mixing makes `lagged` less than `crossed`, and drift makes `crossed` differ from
    `between`. The time t doubles until neither shows.

    Args:
        first_sweeps: The first t.
        max_sweeps: Raise a `ConvergenceError` rather than run more than this.
        min_lagged_ratio: The least that `lagged` may be, as a share of `crossed`.
        max_drift: The most that `crossed` may differ from `between`, as a share of it.
        standard_errors: How many of these each comparison allows for noise.
        min_values: Extra chains run until there are this many missing values in all, so
            that the noise is small.
        max_chains: The most chains that run for that reason.
    """

    first_sweeps: int = 16
    max_sweeps: int = 2**18
    min_lagged_ratio: float = 0.9
    max_drift: float = 0.03
    standard_errors: float = 3.0
    min_values: int = 8192
    max_chains: int = 1024

    def __post_init__(self) -> None:
        require_at_least(1, self.first_sweeps, "first_sweeps")

    def fewest_chains(self, n_missing: int) -> int:
        """How many chains the test needs on this many missing sites."""
        return max(2, min(self.min_values // n_missing, self.max_chains))

    def run(self, chains: AbstractChains, seed: Words) -> Float[Array, "chains *field"]:
        """The chains' fields once the test passes."""
        sweeps = self.first_sweeps
        chains, earlier = advance(chains, fold(seed, 0), sweeps)
        while True:
            later: Array
            chains, later = advance(chains, fold(seed, sweeps), sweeps)
            require_finite(later)
            if _distances_agree(self, chains.model.family, earlier, later):
                return later
            sweeps *= 2
            if sweeps > self.max_sweeps:
                raise ConvergenceError(
                    f"the gaps had not settled after {sweeps:,} sweeps; pass sweeps="
                )
            earlier = later


@jax.jit
def advance(
    chains: AbstractChains, seed: Words, sweeps: Array
) -> tuple[AbstractChains, Float[Array, "chains *field"]]:
    """The chains after some sweeps, and their fields."""
    chains = chains.advance(seed, sweeps)
    return chains, chains.fields()


@functools.partial(jax.jit, static_argnames="rule")
def _distances_agree(
    rule: GapBurnIn,
    family: AbstractFamily,
    earlier: Float[Array, "chains *field"],
    later: Float[Array, "chains *field"],
) -> Bool[Array, ""]:
    """Whether every statistic passes the test that `GapBurnIn` describes."""
    passed = []
    for x, y in zip(family.site_statistics(earlier), family.site_statistics(later)):
        other = jnp.roll(y, 1, axis=0)
        lagged = jnp.abs(x - y).sum()
        crossed = jnp.abs(x - other).sum()
        between = jnp.abs(y - other).sum()
        # A generous standard error for the difference between two of those sums.
        stderr = jnp.sqrt(jnp.sum((x - y) ** 2 + (y - other) ** 2))
        noise = rule.standard_errors * stderr
        mixed = lagged >= rule.min_lagged_ratio * crossed - noise
        stationary = jnp.abs(crossed - between) <= rule.max_drift * between + noise
        passed.append(mixed & stationary)
    return jnp.array(passed).all()
