"""Expectation propagation, for a Gaussian vector whose entries lie within intervals.

Each interval is replaced by a pseudo-observation ỹ with a noise of variance V. With
P = (sK + V)⁻¹ and a = P(ỹ − mean), the law of one entry given all the other readings
has the mean ỹ − a / Pᵢᵢ and the variance 1 / Pᵢᵢ − V. A pass chooses ỹ and V so that
this law times the pseudo-observation has the moments of the same law cut to the
interval.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import log_ndtr
from jaxtyping import Array, Float

Vector = Float[Array, " sites"]
Matrix = Float[Array, "sites sites"]

PASSES = 6
"""How many passes bring the pseudo-observations near enough to their fixed point."""
# All sites are updated at once, so each takes only this share of its step.
_STEP = 0.6
# The prior on the scale s is worth this many readings, and is centred on one.
_SCALE_PRIOR = 10.0
# An interval that says nothing gets this precision, and a point this variance.
_LEAST_PRECISION = 1e-6
_LEAST_VARIANCE = 1e-10
# In an interval narrower than this many standard deviations, the density is flat.
_NARROW = 1e-3


class Normal(NamedTuple):
    """Independent normal laws."""

    mean: Array
    variance: Array

    def log_mass(self, lower: Array, upper: Array) -> Array:
        """The log probability of each interval."""
        a, b, _ = self.in_lower_tail(lower, upper)
        return _log_mass(a, b)

    def within(self, lower: Array, upper: Array) -> "Normal":
        """The mean and the variance of each law, cut to an interval."""
        a, b, sign = self.in_lower_tail(lower, upper)
        log_norm = _log_mass(a, b) + math.log(2 * math.pi) / 2
        at_a = jnp.exp(-(a**2) / 2 - log_norm)
        at_b = jnp.exp(-(b**2) / 2 - log_norm)
        is_narrow = b - a < _NARROW
        mean = jnp.where(is_narrow, (a + b) / 2, at_a - at_b)
        variance = 1 + a * at_a - b * at_b - mean**2
        variance = jnp.where(is_narrow, (b - a) ** 2 / 12, jnp.minimum(variance, 1))
        return Normal(
            self.mean + sign * jnp.sqrt(self.variance) * mean,
            jnp.maximum(self.variance * variance, _LEAST_VARIANCE),
        )

    def in_lower_tail(self, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
        """The standardised ends, mirrored if need be, and the sign that undoes that."""
        a = (lower - self.mean) / jnp.sqrt(self.variance)
        b = (upper - self.mean) / jnp.sqrt(self.variance)
        mirror = a + b > 0
        sign = jnp.where(mirror, -1.0, 1.0)
        return jnp.where(mirror, -b, a), jnp.where(mirror, -a, b), sign


def _log_mass(a: Array, b: Array) -> Array:
    is_narrow = b - a < _NARROW
    width = jnp.maximum(b - a, 1e-30)
    narrow = jnp.log(width) - (a + b) ** 2 / 8 - math.log(2 * math.pi) / 2
    # The branch that is not taken must still have a finite slope.
    a = jnp.where(is_narrow, b - 1, a)
    wide = log_ndtr(b) + jnp.log(-jnp.expm1(log_ndtr(a) - log_ndtr(b)))
    return jnp.where(is_narrow, narrow, wide)


class Evidence(NamedTuple):
    """The pseudo-observations of one set of sites, and its scale s."""

    values: Vector
    variances: Vector
    scale: Float[Array, ""]


class Pass(NamedTuple):
    """What one pass found.

    Attributes:
        evidence: The evidence to go on with.
        others: The law of each site given the readings of all the others.
        whitening: W with WᵀW = P.
        weights: a.
    """

    evidence: Evidence
    others: Normal
    whitening: Matrix
    weights: Vector


def first_evidence(mean: Vector, lower: Vector, upper: Vector) -> Evidence:
    """The evidence if the sites were independent, and of unit variance."""
    precision, shift = _natural(Normal(mean, jnp.ones_like(mean)), lower, upper)
    return Evidence(shift / precision, 1 / precision, jnp.ones(()))


def _natural(others: Normal, lower: Vector, upper: Vector) -> tuple[Vector, Vector]:
    """1/V and ỹ/V."""
    cut = others.within(lower, upper)
    precision = jnp.maximum(1 / cut.variance - 1 / others.variance, _LEAST_PRECISION)
    return precision, cut.mean * precision + (cut.mean - others.mean) / others.variance


def one_pass(
    covariance: Matrix, mean: Vector, lower: Vector, upper: Vector, evidence: Evidence
) -> Pass:
    """Update every pseudo-observation, and the scale by a step of EM."""
    values, variances, scale = evidence
    factor = jnp.linalg.cholesky(
        scale * covariance + jnp.diag(variances), symmetrize_input=False
    )
    whitening = solve_triangular(factor, jnp.eye(len(mean)), lower=True)
    diagonal = jnp.sum(whitening**2, axis=0)
    weights = whitening.T @ (whitening @ (values - mean))
    others = Normal(
        values - weights / diagonal,
        jnp.maximum(1 / diagonal - variances, _LEAST_VARIANCE),
    )

    precision, shift = _natural(others, lower, upper)
    precision = _STEP * precision + (1 - _STEP) / variances
    shift = _STEP * shift + (1 - _STEP) * values / variances

    # These are s·aᵀKa and s·tr(PK), since sK = P⁻¹ − V.
    squares = weights @ (values - mean - variances * weights)
    count = jnp.sum(1 - diagonal * variances)
    scale = (_SCALE_PRIOR + scale * squares) / (_SCALE_PRIOR + count)
    updated = Evidence(shift / precision, 1 / precision, scale)
    return Pass(updated, others, whitening, weights)


def propagate(
    covariance: Matrix, mean: Vector, lower: Vector, upper: Vector
) -> tuple[Evidence, Normal]:
    """The evidence after all the passes, and each site's law given the others."""

    def step(_: Array, state: tuple[Evidence, Normal]) -> tuple[Evidence, Normal]:
        found = one_pass(covariance, mean, lower, upper, state[0])
        return found.evidence, found.others

    start = (first_evidence(mean, lower, upper), Normal(mean, mean))
    end: tuple[Evidence, Normal] = jax.lax.fori_loop(0, PASSES, step, start)
    return end
