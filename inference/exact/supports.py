"""Gaussian mixed states, by enumerating which sites are continuous.

The set of continuous sites is the support. Given a support, the density is
exp(k + c·x − ½ xᵀQx) on its sites, whose integral and moments have closed forms. A
plain Gaussian is the case of a single support that holds every site.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mixedstate import limits
from mixedstate.arrays import Host
from mixedstate.errors import NotIntegrableError
from mixedstate.families.base import AbstractFamily
from mixedstate.families.gaussian import Gaussian
from mixedstate.families.mixed import MixedState
from mixedstate.inference.exact.solution import Solved, normalised
from mixedstate.inference.restriction import Restriction

# The work grows as 2ⁿ·n³ for n mixed sites, and as n³ for plain ones.
MIXED_SITES = 16
PLAIN_SITES = 2048

# The positions of the statistics s, −x² and x in a mixed Gaussian.
_S = 0
_SQUARE = 1
_X = 2


def site_limit(family: AbstractFamily) -> int | None:
    """The most sites that this oracle takes, or None if it does not suit the family."""
    if type(family) is Gaussian:
        return PLAIN_SITES
    if not isinstance(family, MixedState) or len(family.atoms) > 1:
        return None
    return MIXED_SITES if type(family.continuous) is Gaussian else None


def suits(law: Restriction) -> bool:
    """Whether the density is Gaussian on each support: −x² may couple only to s."""
    if site_limit(law.family) is None:
        return False
    square = law.family.index("-x^2")
    return not any(min(uv) == square and value.any() for uv, value in law.beta.items())


def work(law: Restriction) -> int:
    """About how many operations the oracle needs, counted as elimination's are."""
    n_sites = len(law.alpha)
    if not isinstance(law.family, MixedState):
        # One large matrix is factorised far faster than many small ones.
        return n_sites**3 // 16
    return int(2**n_sites * n_sites**3)


class _Gaussians(NamedTuple):
    """The Gaussian law on each support. Sites outside a support hold zeros.

    Attributes:
        log_mass: The log of the integral of the unnormalised density.
        mean: The mean of x.
        covariance: Its covariance.
        inverse_root: L⁻¹, where L Lᵀ is the precision matrix.
    """

    log_mass: Float[Host, " supports"]
    mean: Float[Host, "supports sites"]
    covariance: Float[Host, "supports sites sites"]
    inverse_root: Float[Host, "supports sites sites"]


class BySupports(Solved):
    """The Gaussian integral on each support, summed over all the supports."""

    def __init__(self, law: Restriction) -> None:
        n_sites = len(law.alpha)
        self._law = law
        self._is_mixed = isinstance(law.family, MixedState)
        limit = MIXED_SITES if self._is_mixed else PLAIN_SITES
        limits.require(n_sites, limit, "sites for exact Gaussian inference")
        # A plain Gaussian has neither the statistic s nor the state of the atom.
        self._own = slice(0 if self._is_mixed else 1, None)

        # Row k of the supports holds s at every site: the binary digits of k.
        self._supports = np.ones((1, n_sites))
        if self._is_mixed:
            digits = np.arange(2**n_sites)[:, None] >> np.arange(n_sites)
            self._supports = (digits & 1).astype(float)
        self._gaussians = _gaussians(law, self._supports)
        self._log_partition, self._weights = normalised(self._gaussians.log_mass)

    @property
    def log_partition(self) -> float:
        return self._log_partition

    @functools.cached_property
    def _given_support(self) -> Float[Host, "supports sites 3"]:
        """E[Sᵢ] on each support, for the statistics (s, −x², x)."""
        mean = self._gaussians.mean
        mean_square = self._gaussians.covariance.diagonal(0, 1, 2) + mean**2
        return np.stack([self._supports, -mean_square, mean], axis=-1)

    @property
    def means(self) -> Float[Host, "sites statistics"]:
        return np.tensordot(self._weights, self._given_support, 1)[:, self._own]

    @functools.cached_property
    def products(self) -> Float[Host, "edges statistics statistics"]:
        heads, tails = self._law.pairs.T
        weights = self._weights
        means = self._given_support
        products: Host = np.einsum(
            "u,uea,ueb->eab", weights, means[:, heads], means[:, tails], optimize=True
        )

        # Those are products of means. Isserlis's theorem gives the covariances to add.
        covariance = self._gaussians.covariance[:, heads, tails]
        at_heads = self._gaussians.mean[:, heads]
        at_tails = self._gaussians.mean[:, tails]
        of_squares = 2 * covariance**2 + 4 * at_heads * at_tails * covariance
        products[:, _X, _X] += weights @ covariance
        products[:, _SQUARE, _X] -= weights @ (2 * at_heads * covariance)
        products[:, _X, _SQUARE] -= weights @ (2 * at_tails * covariance)
        products[:, _SQUARE, _SQUARE] += weights @ of_squares
        return products[:, self._own, self._own]

    @property
    def probabilities(self) -> Float[Host, "sites states"]:
        continuous = self._weights @ self._supports
        return np.column_stack([1 - continuous, continuous])[:, self._own]

    def draw(self, rng: np.random.Generator, count: int) -> Host:
        inverse_root = self._gaussians.inverse_root
        chosen = rng.choice(len(self._weights), count, p=self._weights)
        noise = rng.standard_normal((count, len(self._law.alpha)))
        if self._is_mixed:
            deviations = np.einsum("di,dij->dj", noise, inverse_root[chosen])
        else:
            deviations = noise @ inverse_root[0]
        values = self._gaussians.mean[chosen] + deviations
        return np.where(self._supports[chosen], values, self._law.family.vacant)


def _gaussians(law: Restriction, supports: Float[Host, "supports sites"]) -> _Gaussians:
    """Complete the square on every support at once."""
    n_sites = len(law.alpha)
    heads, tails = law.pairs.T
    # A plain Gaussian gets zeros for the statistic s, which it lacks.
    padding = (3 - len(law.family.names), 0)
    alpha = np.pad(law.alpha, [(0, 0), padding])
    beta = np.pad(law.matrices(), [(0, 0), padding, padding])

    def coupling(u: int, v: int) -> Float[Host, "sites sites"]:
        """Entry (i, j) multiplies statistic u at site i and statistic v at site j."""
        matrix = np.zeros((n_sites, n_sites))
        matrix[heads, tails] = beta[:, u, v]
        matrix[tails, heads] = beta[:, v, u]
        return matrix

    # The coefficients of −x² and of x, given which neighbours are continuous.
    b = alpha[:, _SQUARE] + supports @ coupling(_SQUARE, _S).T
    c = supports * (alpha[:, _X] + supports @ coupling(_X, _S).T)

    # A site outside the support gets a unit row, which changes neither the determinant
    # nor the other sites.
    both_inside = supports[:, :, None] * supports[:, None]
    precision = -coupling(_X, _X) * both_inside
    diagonal = np.arange(n_sites)
    precision[:, diagonal, diagonal] = np.where(supports, 2 * b, 1)
    try:
        root = np.linalg.cholesky(precision)
    except np.linalg.LinAlgError:
        raise NotIntegrableError(
            "the model is not integrable: a precision matrix is not positive definite"
        ) from None
    inverse_root = np.linalg.inv(root)
    covariance = inverse_root.swapaxes(1, 2) @ inverse_root * both_inside
    mean = np.einsum("uij,uj->ui", covariance, c)

    # On m sites the integral is exp(k) · (2π)^(m/2) · |Q|^(−1/2) · exp(½ cᵀQ⁻¹c).
    site_part = supports @ (alpha[:, _S] + 0.5 * math.log(2 * math.pi))
    pair_part = 0.5 * np.sum(supports @ coupling(_S, _S) * supports, axis=1)
    half_log_determinant = np.log(root.diagonal(0, 1, 2)).sum(1)
    quadratic = 0.5 * np.sum(c * mean, axis=1)
    log_mass = site_part + pair_part - half_log_determinant + quadratic
    return _Gaussians(log_mass, mean, covariance, inverse_root)
