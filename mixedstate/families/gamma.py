"""The gamma family."""

import math

import jax.numpy as jnp
from jax import Array, lax

from mixedstate.arrays import Components, Numeric, as_float
from mixedstate.families.base import (
    NON_POSITIVE,
    AbstractContinuous,
    Interval,
    StatisticPair,
)
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise

_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)


class Gamma(AbstractContinuous):
    """Density ∝ x^(κ−1)·exp(−λx) for x > 0, with parameters (λ, κ).

    A joint model is integrable if −x couples to itself with a weight ≤ 0, log x couples only to
    indicators, and λ and κ are positive at worst.
    """

    names = ("-x", "log x")
    support = (0.0, math.inf)
    positive = names

    def statistics(self, x: Array) -> Components:
        return -x, jnp.log(x)

    def log_base_measure(self, x: Array) -> Array:
        return -jnp.log(x)

    def log_normalizer(self, theta: Components) -> Array:
        rate, shape = theta
        return jnp.asarray(log_gamma(shape) - shape * jnp.log(rate))

    def sample(self, noise: Noise, theta: Components) -> Array:
        rate, shape = theta
        return self.inside(gamma_variate(noise, shape) / rate)

    def couplings(self) -> dict[StatisticPair, Interval]:
        return {("-x", "-x"): NON_POSITIVE}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return joint.positive(*self.names) + joint.repulsive("-x")


def log_gamma(shape: Numeric) -> Array:
    """log Γ, and NaN where the argument is not positive.

    Stirling's series, eight steps up from a small argument. XLA's own also handles negative ones, with a
    sine that it does not vectorise.
    """
    x = as_float(shape)
    small = x < 8
    low, z = jnp.where(small, x, 1), jnp.where(small, x + 8, x)
    steps, inverse = jnp.where(small, math.prod(low + k for k in range(8)), 1), 1 / z
    series = sum(c * inverse ** (2 * k + 1) for k, c in enumerate(_STIRLING))
    return jnp.where(
        x > 0,
        (z - 0.5) * jnp.log(z)
        - z
        + math.log(2 * math.pi) / 2
        + series
        - jnp.log(steps),
        jnp.nan,
    )


def gamma_variate(noise: Noise, shape: Numeric) -> Array:
    """A gamma draw of unit rate, by Marsaglia and Tsang's rejection at shape + 1, scaled back down."""
    d = jnp.asarray(shape + 2 / 3, noise.dtype)
    rounds = noise.split()

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        number, value = state
        stream = rounds.attempt(number)
        z = stream.normal()
        w = z * lax.rsqrt(9 * d)
        # d·(1 − v + log v) for v = (1 + w)³, with z²/2 cancelled by hand so that large shapes keep their digits.
        log_ratio = 3 * d * (jnp.log1p(w) - w * (1 - w * (1 / 2 - w / 3)))
        proposal = jnp.where(jnp.log(stream.uniform()) < log_ratio, d * (1 + w) ** 3, 0)
        return number + 1, jnp.where(value > 0, value, proposal)

    def unfinished(state: tuple[Array, Array]) -> Array:
        return (state[1].min() <= 0) & (state[0] < 32)

    value = lax.while_loop(
        unfinished, retry, (jnp.int32(0), jnp.zeros(noise.shape, noise.dtype))
    )[1]
    return jnp.where(
        shape > 0, value * jnp.exp(jnp.log(noise.uniform()) / shape), jnp.nan
    )
