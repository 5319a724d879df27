"""The gamma family."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mixedstate.arrays import Components, Numeric, as_float
from mixedstate.elementary import log1p
from mixedstate.families.base import (
    NON_POSITIVE,
    AbstractContinuous,
    Interval,
    PerSite,
    StatisticPair,
    Statistics,
    Values,
)
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise

_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
"""The coefficients of 1/z, 1/z³, … in Stirling's series for log Γ(z)."""
_STIRLING_FROM = 8
"""From this argument on, those terms are accurate to about 10⁻¹⁴."""
_MAX_ROUNDS = 32
"""A round accepts over 95% of draws, so only invalid parameters use this many."""


class Gamma(AbstractContinuous):
    """Density ∝ x^(κ−1)·exp(−λx) for x > 0, with parameters (λ, κ).

    A joint model is integrable if −x couples to itself with a weight ≤ 0, log x couples
    only to indicators, and λ and κ are positive whatever the neighbours.
    """

    names = ("-x", "log x")
    support = (0.0, math.inf)
    positive = names

    def statistics(self, x: Values) -> Statistics:
        return -x, jnp.log(x)

    def log_base_measure(self, x: Values) -> PerSite:
        return -jnp.log(x)

    def log_normalizer(self, theta: Components) -> PerSite:
        rate, shape = theta
        return log_gamma(shape) - jnp.log(rate) * shape

    def sample(self, noise: Noise, theta: Components) -> Values:
        rate, shape = theta
        return self.inside(gamma_variate(noise, shape) / rate)

    def couplings(self) -> dict[StatisticPair, Interval]:
        return {("-x", "-x"): NON_POSITIVE}

    def conditions(self, joint: Couplings) -> list[Condition]:
        return joint.positive(*self.names) + joint.repulsive("-x")


def log_gamma(shape: Numeric) -> PerSite:
    """log Γ by Stirling's series, and NaN where the argument is not positive.

    XLA's own function also serves negative arguments, with a sine that it does not
    vectorise.
    """
    x = as_float(shape)
    # A small argument is stepped up with Γ(x) = Γ(x + n) / (x·(x + 1)·…·(x + n − 1)).
    small = x < _STIRLING_FROM
    z = jnp.where(small, x + _STIRLING_FROM, x)
    start = jnp.where(small, x, 1)
    rising = math.prod(start + k for k in range(_STIRLING_FROM))
    divisor = jnp.where(small, rising, 1)

    inverse = 1 / z
    series = sum(c * inverse ** (2 * k + 1) for k, c in enumerate(_STIRLING))
    stirling = (z - 0.5) * jnp.log(z) - z + math.log(2 * math.pi) / 2 + series
    return jnp.where(x > 0, stirling - jnp.log(divisor), jnp.nan)


class _Rejection(NamedTuple):
    """The state of a rejection loop. A draw is zero until one is accepted."""

    n_rounds: Int[Array, ""]
    draws: Float[Array, "*sites"]


def gamma_variate(noise: Noise, shape: Numeric) -> Float[Array, "*sites"]:
    """A gamma draw of unit rate, by Marsaglia and Tsang's rejection method.

    The method needs a shape of at least 1, so it draws at shape + 1, and the draw is
    scaled back down by U^(1/shape).
    """
    d = jnp.asarray(shape + 2 / 3, noise.dtype)
    rounds = noise.split()

    def unfinished(state: _Rejection) -> Bool[Array, ""]:
        return (state.draws.min() <= 0) & (state.n_rounds < _MAX_ROUNDS)

    def retry(state: _Rejection) -> _Rejection:
        stream = rounds.attempt(state.n_rounds)
        w = stream.normal() * lax.rsqrt(9 * d)
        # The log acceptance ratio is z²/2 + d·(1 − v + log v) for v = (1 + w)³. Its
        # z²/2 is cancelled by hand, so that large shapes keep their digits.
        log_ratio = 3 * d * (log1p(w) - w * (1 - w * (1 / 2 - w / 3)))
        accepted = jnp.log(stream.uniform()) < log_ratio
        proposal = jnp.where(accepted, d * (1 + w) ** 3, 0)
        draws = jnp.where(state.draws > 0, state.draws, proposal)
        return _Rejection(state.n_rounds + 1, draws)

    start = _Rejection(jnp.int32(0), jnp.zeros(noise.shape, noise.dtype))
    draws = lax.while_loop(unfinished, retry, start).draws
    scale = jnp.exp(jnp.log(noise.uniform()) / shape)
    return jnp.where(shape > 0, draws * scale, jnp.nan)
