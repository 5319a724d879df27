"""Draws of counts, written to fuse with a sampler's arithmetic."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mixedstate.arrays import Numeric
from mixedstate.elementary import expm1, log1p
from mixedstate.noise import Noise

Draws = Float[Array, "*sites"]

# Below this mean, a count is found among the first so many, in unrolled steps. The
# chance of a larger one is under 10⁻⁸.
_SMALL_MEAN = 10.0
_STEPS = 33
# A tail whose chance has a bound below this is finer than a uniform draw in float32.
_LOG_NEGLIGIBLE = math.log(1e-7)
# A round of rejection accepts over three draws in four.
_MAX_ROUNDS = 32


def poisson_variate(noise: Noise, mean: Numeric) -> Draws:
    """A Poisson draw. It is NaN where the mean is."""
    means = jnp.broadcast_to(jnp.asarray(mean, noise.dtype), noise.shape)
    small = _by_inversion(noise, jnp.exp(-means), means, 0.0, _STEPS)
    draws = _by_rejection(noise, means, jnp.where(means < _SMALL_MEAN, small, -1))
    return jnp.where(means >= 0, draws, jnp.nan)


def binomial_variate(
    noise: Noise, trials: Numeric, log_odds: Numeric, most: int
) -> Draws:
    """A binomial draw, for numbers of trials that are at most `most`."""
    counts = jnp.asarray(trials, noise.dtype)
    theta = jnp.asarray(log_odds, noise.dtype)
    # The rarer outcome is counted, so that the chance of none does not underflow.
    rare = -jnp.abs(theta)
    if most <= _STEPS:
        odds = jnp.exp(rare)
        none = jnp.exp(-counts * log1p(odds))
        draws = _by_inversion(noise, none, counts * odds, -odds, most)
    else:
        chance = jax.nn.sigmoid(rare)
        draws = jax.random.binomial(
            noise.key(), counts, chance, noise.shape, noise.dtype
        )
    draws = jnp.minimum(draws, counts)
    return jnp.where(theta > 0, counts - draws, draws) + 0 * theta


def negative_binomial_variate(
    noise: Noise,
    size: float,
    log_ratio: Numeric,
    least: int,
    of_least: Array,
    otherwise: Callable[[Noise], Draws],
) -> Draws:
    """A draw in which P(k + 1) = P(k)·ratio·(size + k) / (k + 1), from `least` up.

    Args:
        noise: The random numbers.
        size: The family's own.
        log_ratio: Its natural parameter.
        least: The lowest count.
        of_least: The chance of that count.
        otherwise: A sampler for the sites whose tail is too long to invert. It runs
            only if there are any.
    """
    ratio = jnp.exp(jnp.asarray(log_ratio, noise.dtype))
    start = of_least.astype(noise.dtype)
    draws = least + _by_inversion(noise, start, size * ratio, ratio, _STEPS, least)
    # Chernoff's bound on the log chance of `beyond` or more, which holds past the mean.
    beyond = least + _STEPS
    log_chance_of_zero = size * jnp.log(1 - ratio)
    log_tail = beyond * jnp.log(ratio * (1 + size / beyond)) + log_chance_of_zero
    log_tail += size * math.log(1 + beyond / size)
    is_short = (ratio * (size + beyond) < beyond) & (log_tail < _LOG_NEGLIGIBLE)
    draws = jnp.where(is_short, draws, -1)
    spare = noise.split()
    completed: Draws = lax.cond(
        draws.min() < 0,
        lambda: jnp.where(draws < 0, otherwise(spare), draws),
        lambda: draws,
    )
    return completed


def first_arrival(noise: Noise, mean: Numeric) -> Draws:
    """The first time of a Poisson process on (0, 1) with this mean, given one arrival.

    What arrives later is free, which makes a draw above zero as cheap as any other.
    """
    rate = jnp.maximum(jnp.asarray(mean, noise.dtype), 1e-30)
    arrival = -log1p(noise.uniform() * expm1(-rate)) / rate
    return jnp.minimum(arrival, 1 - 1e-6)


def logarithmic_variate(noise: Noise, log_complement: Numeric) -> Draws:
    """A draw with P(k) ∝ pᵏ / k for k ≥ 1, given log(1 − p) (Kemp 1981)."""
    ratio = -expm1(noise.uniform() * jnp.asarray(log_complement, noise.dtype))
    return jnp.floor(1 + jnp.log(noise.uniform()) / jnp.log(ratio))


def _by_inversion(
    noise: Noise,
    of_least: Array,
    first: Array,
    slope: Numeric,
    steps: int,
    least: int = 0,
) -> Draws:
    """A draw of k − `least`, where P(k + 1) = P(k)·(first + slope·k) / (k + 1)."""
    # Rounding leaves the sum of the chances up to this far short of one.
    remaining = noise.uniform() * (1 - 4 * float(np.finfo(noise.dtype).eps))
    chance = of_least
    draws = jnp.zeros_like(remaining)
    for k in range(least, least + steps):
        remaining -= chance
        draws += (remaining > 0).astype(draws.dtype)
        chance *= (first + slope * k) * (1 / (k + 1))
    return draws


class _Rejection(NamedTuple):
    """The state of a rejection loop. A draw is negative until one is accepted."""

    n_rounds: Int[Array, ""]
    draws: Draws


def _by_rejection(noise: Noise, mean: Draws, draws: Draws) -> Draws:
    """Hörmann's (1993) transformed rejection, for the Poisson draws that are −1.

    If there are none, no round runs.
    """
    rounds = noise.split()

    def unfinished(state: _Rejection) -> Array:
        return (state.draws.min() < 0) & (state.n_rounds < _MAX_ROUNDS)

    def retry(state: _Rejection) -> _Rejection:
        stream = rounds.attempt(state.n_rounds)
        b = 0.931 + 2.53 * jnp.sqrt(mean)
        a = 0.02483 * b - 0.059
        u = stream.uniform() - 0.5
        to_edge = 0.5 - jnp.abs(u)
        k = jnp.floor((2 * a / to_edge + b) * u + mean + 0.43)
        hat = (1.1239 + 1.1328 / (b - 3.4)) / (a / to_edge**2 + b)
        accepted = (k >= 0) & (jnp.log(stream.uniform() * hat) <= _log_poisson(k, mean))
        draws = jnp.where((state.draws < 0) & accepted, k, state.draws)
        return _Rejection(state.n_rounds + 1, draws)

    found = lax.while_loop(unfinished, retry, _Rejection(jnp.int32(0), draws)).draws
    # A mean beyond the precision of the draws is never accepted, and is its own draw.
    return jnp.where(found < 0, jnp.floor(mean), found)


def _log_poisson(k: Array, mean: Array) -> Array:
    """log P(k) by Stirling's series, with its large terms cancelled by hand."""
    count = jnp.maximum(k, 1)
    excess = count - mean
    series = 1 / (12 * count) - 1 / (360 * count**3)
    stirling = jnp.log(2 * math.pi * count) / 2 + series
    return jnp.where(k > 0, excess - count * jnp.log1p(excess / mean) - stirling, -mean)
