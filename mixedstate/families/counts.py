"""The Poisson, binomial and negative binomial families. Each has the statistic x."""

import abc
import math

import equinox as eqx
import jax
import jax.numpy as jnp

from mixedstate.arrays import Components, as_float
from mixedstate.elementary import expm1, log1p
from mixedstate.errors import ModelError
from mixedstate.families.base import (
    NON_POSITIVE,
    REAL_LINE,
    Interval,
    PerSite,
    StatisticPair,
    Statistics,
    Values,
)
from mixedstate.families.discrete import AbstractCounts
from mixedstate.families.gamma import gamma_variate, log_gamma
from mixedstate.families.variates import (
    binomial_variate,
    first_arrival,
    logarithmic_variate,
    negative_binomial_variate,
    poisson_variate,
)
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise


class _AbstractPowerSeries(AbstractCounts):
    """P(x) ∝ k(x)·exp(θ·x), where k(0) = 1."""

    names = ("x",)

    @abc.abstractmethod
    def log_coefficient(self, x: Values) -> PerSite:
        """log k(x)."""

    def statistics(self, x: Values) -> Statistics:
        return (x,)

    def log_base_measure(self, x: Values) -> PerSite:
        # Any rounding at zero would swamp a small chance of passing a hurdle.
        return jnp.where(x == 0, 0, self.log_coefficient(x))


class Poisson(_AbstractPowerSeries):
    """P(x) ∝ exp(θ·x) / x!, with the mean exp(θ).

    A joint model is integrable only if neighbours' counts repel. For counts that
    attract, couple the indicator `s` of `MixedState(Poisson())`, or use `Binomial`. An
    exposure is a fixed term of value 1, whose weight is its logarithm.

    Example:
        >>> import mixedstate as ms
        >>> ms.MixedState(ms.Poisson()).names
        ('s', 'x')
    """

    def log_coefficient(self, x: Values) -> PerSite:
        return -log_gamma(x + 1)

    def log_normalizer(self, theta: Components) -> PerSite:
        return jnp.exp(as_float(theta[0]))

    def sample(self, noise: Noise, theta: Components) -> Values:
        return poisson_variate(noise, self.log_normalizer(theta))

    def sample_above_zero(self, noise: Noise, theta: Components) -> Values:
        mean = self.log_normalizer(theta)
        return 1 + poisson_variate(noise, mean * (1 - first_arrival(noise, mean)))

    def couplings(self) -> dict[StatisticPair, Interval]:
        return {("x", "x"): NON_POSITIVE}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return joint.repulsive("x")


class Binomial(_AbstractPowerSeries):
    """The number of successes in so many trials, each with the log odds θ.

    Counts are bounded, so every joint model is integrable.
    """

    trials: int = eqx.field(static=True)

    def __check_init__(self) -> None:
        if self.trials != int(self.trials) or not 1 <= self.trials < 2**24:
            raise ModelError(f"trials must be a whole number from 1, not {self.trials}")

    @property
    def most(self) -> int:
        return self.trials

    def log_coefficient(self, x: Values) -> PerSite:
        failures = self.trials - x
        return math.lgamma(self.trials + 1) - log_gamma(x + 1) - log_gamma(failures + 1)

    def log_normalizer(self, theta: Components) -> PerSite:
        return self.trials * jax.nn.softplus(as_float(theta[0]))

    def sample(self, noise: Noise, theta: Components) -> Values:
        return binomial_variate(noise, self.trials, theta[0], self.trials)

    def sample_above_zero(self, noise: Noise, theta: Components) -> Values:
        arrival = first_arrival(noise, self.log_normalizer(theta))
        failures_first = jnp.minimum(jnp.floor(self.trials * arrival), self.trials - 1)
        left = self.trials - 1 - failures_first
        return 1 + binomial_variate(noise, left, theta[0], self.trials)

    def couplings(self) -> dict[StatisticPair, Interval]:
        return {("x", "x"): REAL_LINE}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return []


class NegativeBinomial(_AbstractPowerSeries):
    """P(x) ∝ exp(θ·x)·Γ(x + size) / x!, for θ < 0.

    Its mean is μ = size / (exp(−θ) − 1), and its variance μ + μ² / size. Terms act on
    θ, and not on log μ. A joint model is integrable if counts repel, and θ is negative
    whichever neighbours are on atoms.
    """

    size: float = eqx.field(static=True, converter=float)

    def __check_init__(self) -> None:
        if not 0 < self.size < math.inf:
            raise ModelError(f"the size must be positive, not {self.size}")

    def log_coefficient(self, x: Values) -> PerSite:
        return log_gamma(x + self.size) - log_gamma(x + 1) - math.lgamma(self.size)

    def log_normalizer(self, theta: Components) -> PerSite:
        return -self.size * _log_one_minus_exp(as_float(theta[0]))

    def sample(self, noise: Noise, theta: Components) -> Values:
        log_ratio = as_float(theta[0])
        of_zero = jnp.exp(-self.log_normalizer(theta))

        def as_mixture(noise: Noise) -> Values:
            return _gamma_poisson(noise, self.size, log_ratio)

        return negative_binomial_variate(
            noise, self.size, log_ratio, 0, of_zero, as_mixture
        )

    def sample_above_zero(self, noise: Noise, theta: Components) -> Values:
        log_ratio = as_float(theta[0])
        n_jumps = self.log_normalizer(theta)
        # This is 0 / 0 where the ratio underflows, and the draw is then surely 1.
        of_one = jnp.nan_to_num(self.size * jnp.exp(log_ratio) / expm1(n_jumps), nan=1)

        def by_jumps(noise: Noise) -> Values:
            # The count is a Poisson number of jumps, each of a logarithmic size.
            left = 1 - first_arrival(noise, n_jumps)
            first = logarithmic_variate(noise, _log_one_minus_exp(log_ratio))
            return first + _gamma_poisson(noise, self.size * left, log_ratio)

        return negative_binomial_variate(
            noise, self.size, log_ratio, 1, of_one, by_jumps
        )

    def typical(self) -> tuple[float, ...]:
        return (-math.log1p(self.size),)

    def couplings(self) -> dict[StatisticPair, Interval]:
        return {("x", "x"): NON_POSITIVE}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return joint.negative("x") + joint.repulsive("x")


def _gamma_poisson(noise: Noise, size: PerSite | float, log_ratio: PerSite) -> Values:
    return poisson_variate(noise, gamma_variate(noise, size) / jnp.expm1(-log_ratio))


def _log_one_minus_exp(z: PerSite) -> PerSite:
    """log(1 − eᶻ), by the formula that keeps its digits on each side of −log 2."""
    is_near = z > -math.log(2)
    near = jnp.log(-expm1(jnp.where(is_near, z, -1)))
    return jnp.where(is_near, near, log1p(-jnp.exp(jnp.where(is_near, -1, z))))
