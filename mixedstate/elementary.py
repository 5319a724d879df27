"""Elementary functions, in forms that XLA vectorises on the CPU.

XLA's own `log1p`, `expm1` and `erf_inv` are computed a lane at a time, and would take
half of a Gibbs sweep. These are as accurate in float32, and are XLA's in float64.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Floats = Float[Array, "*shape"]

# Nearer to zero than this, 1 + x would round away the digits of x.
_SERIES_BELOW = 0.25
_LOG_SERIES = [(-1) ** k / (k + 1) for k in range(11)]
_EXP_SERIES = [1 / math.factorial(k + 1) for k in range(7)]

# Giles's (2010) polynomials for erf⁻¹(x) / x, in terms of w = −log(1 − x²). The first
# takes w − 2.5 for w below 5, and the second √w − 3.
_ERF_INV_CENTRE = (
    1.50140941,
    0.246640727,
    -4.17768164e-3,
    -1.25372503e-3,
    2.1858087e-4,
    -4.39150654e-6,
    -3.5233877e-6,
    3.43273939e-7,
    2.81022636e-8,
)
_ERF_INV_TAILS = (
    2.83297682,
    1.00167406,
    9.43887047e-3,
    -7.6224613e-3,
    5.73950773e-3,
    -3.67342844e-3,
    1.34934322e-3,
    1.00950558e-4,
    -2.00214257e-4,
)


def _polynomial(coefficients: Sequence[float], x: Floats) -> Floats:
    """Σₖ cₖ·xᵏ, by Horner's rule."""
    *lower, highest = coefficients
    total = jnp.full_like(x, highest)
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def log1p(x: Floats) -> Floats:
    """log(1 + x)."""
    if x.dtype != jnp.float32:
        return jnp.log1p(x)
    return _near_zero_by_series(_LOG_SERIES, x, jnp.log(1 + x))


def expm1(x: Floats) -> Floats:
    """exp(x) − 1."""
    if x.dtype != jnp.float32:
        return jnp.expm1(x)
    return _near_zero_by_series(_EXP_SERIES, x, jnp.exp(x) - 1)


def _near_zero_by_series(series: Sequence[float], x: Floats, direct: Floats) -> Floats:
    is_near = jnp.abs(x) < _SERIES_BELOW
    # Far from zero the series would overflow, and spoil the gradient.
    small = jnp.where(is_near, x, 0)
    return jnp.where(is_near, small * _polynomial(series, small), direct)


def erf_inv(x: Floats) -> Floats:
    """The inverse of the error function, strictly between −1 and 1."""
    if x.dtype != jnp.float32:
        return lax.erf_inv(x)
    w = -jnp.log((1 - x) * (1 + x))
    centre = _polynomial(_ERF_INV_CENTRE, w - 2.5)
    tails = _polynomial(_ERF_INV_TAILS, jnp.sqrt(w) - 3)
    return x * jnp.where(w < 5, centre, tails)
