"""Gaussian mixed states, by enumerating which sites are continuous."""

import math

import numpy as np

from mixedstate import limits
from mixedstate.arrays import Host
from mixedstate.errors import NotIntegrableError
from mixedstate.families.base import AbstractFamily
from mixedstate.families.gaussian import Gaussian
from mixedstate.families.mixed import MixedState
from mixedstate.inference.exact.solution import Solved, normalised
from mixedstate.inference.restriction import Restriction

MIXED_SITES = 16
PLAIN_SITES = 2048


def site_limit(family: AbstractFamily) -> int | None:
    """The most sites that this oracle takes, or None if it does not suit the family."""
    if isinstance(family, MixedState):
        return (
            MIXED_SITES
            if type(family.continuous) is Gaussian and len(family.atoms) == 1
            else None
        )
    return PLAIN_SITES if type(family) is Gaussian else None


def suits(law: Restriction) -> bool:
    """Whether the density is Gaussian on each support: −x² couples to nothing continuous."""
    square = len(law.family.names) - 2
    higher = any(min(uv) == square and value.any() for uv, value in law.beta.items())
    return site_limit(law.family) is not None and not higher


def solve(law: Restriction) -> Solved:
    """Sum, over the supports U, the Gaussian integral on U."""
    n, mixed = len(law.alpha), isinstance(law.family, MixedState)
    limits.require(
        n, MIXED_SITES if mixed else PLAIN_SITES, "sites for exact Gaussian inference"
    )
    on = (
        (np.arange(2**n)[:, None] >> np.arange(n) & 1).astype(float)
        if mixed
        else np.ones((1, n))
    )
    extra = (1 - mixed, 0)  # a plain Gaussian has no indicator
    alpha, beta = (
        np.pad(law.alpha, ((0, 0), extra)),
        np.pad(law.matrices(), ((0, 0), extra, extra)),
    )
    heads, tails = law.pairs.T

    def matrix(u: int, v: int) -> Host:
        full = np.zeros((n, n))
        full[heads, tails], full[tails, heads] = beta[:, u, v], beta[:, v, u]
        return full

    b, c = alpha[:, 1] + on @ matrix(1, 0).T, on * (alpha[:, 2] + on @ matrix(2, 0).T)
    # A site off the support gets a unit row, which changes neither the determinant nor the others.
    both = on[:, :, None] * on[:, None]
    precision = -matrix(2, 2) * both
    precision[:, np.arange(n), np.arange(n)] = np.where(on, 2 * b, 1)
    try:
        root = np.linalg.cholesky(precision)
    except np.linalg.LinAlgError:
        raise NotIntegrableError(
            "the model is not integrable: a precision matrix is not positive definite"
        ) from None
    inverse_root = np.linalg.inv(root)
    covariance = inverse_root.swapaxes(1, 2) @ inverse_root * both
    mean = np.einsum("uij,uj->ui", covariance, c)
    discrete = on @ (alpha[:, 0] + 0.5 * math.log(2 * math.pi)) + 0.5 * np.sum(
        on @ matrix(0, 0) * on, axis=1
    )
    log_z, weights = normalised(
        discrete
        - np.log(root.diagonal(0, 1, 2)).sum(1)
        + 0.5 * np.sum(c * mean, axis=1)
    )

    means = np.stack([on, -(covariance.diagonal(0, 1, 2) + mean**2), mean], axis=-1)
    products = np.einsum(
        "u,uea,ueb->eab", weights, means[:, heads], means[:, tails], optimize=True
    )
    v, m_head, m_tail = covariance[:, heads, tails], mean[:, heads], mean[:, tails]
    products[:, 2, 2] += weights @ v  # Isserlis's theorem gives the rest
    products[:, 1, 2] -= weights @ (2 * m_head * v)
    products[:, 2, 1] -= weights @ (2 * m_tail * v)
    products[:, 1, 1] += weights @ (2 * v * v + 4 * m_head * m_tail * v)
    share = weights @ on

    def draw(rng: np.random.Generator, count: int) -> Host:
        chosen, noise = (
            rng.choice(len(weights), count, p=weights),
            rng.standard_normal((count, n)),
        )
        spread = (
            np.einsum("di,dij->dj", noise, inverse_root[chosen])
            if mixed
            else noise @ inverse_root[0]
        )
        return np.where(on[chosen], mean[chosen] + spread, law.family.vacant)

    keep = slice(1 - mixed, None)
    probabilities = np.column_stack([1 - share, share])[:, keep]
    return Solved(
        log_z,
        np.tensordot(weights, means, 1)[:, keep],
        products[:, keep, keep],
        probabilities,
        draw,
    )
