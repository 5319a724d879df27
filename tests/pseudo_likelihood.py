"""The motion texture's pseudo-likelihood, written out directly and fitted by SciPy."""

import numpy as np
from scipy import optimize

STEPS = ((0, 1), (1, 0), (1, 1), (1, -1))
IS_H = np.isin(range(11), [4, 6, 8, 10])


def neighbour_sums(field, step, periodic):
    padded = field if periodic else np.pad(field, 1)
    total = np.roll(padded, step, (0, 1)) + np.roll(padded, np.negative(step), (0, 1))
    return total if periodic else total[1:-1, 1:-1]


def site_losses(phi, x, periodic=False):
    """The negative log pseudo-likelihood of each site; NaN at and beside a gap."""
    x = np.asarray(x, float)
    moving = np.where(np.isnan(x), np.nan, x != 0)
    a, b, c = phi[:3]
    for d, h, step in zip(phi[3::2], phi[4::2], STEPS):
        a = a + d * neighbour_sums(moving, step, periodic)
        c = c + h * neighbour_sums(x, step, periodic)
    with np.errstate(invalid="ignore"):
        log_normalizer = np.logaddexp(0, a + c**2 / (4 * b) + np.log(np.pi / b) / 2)
    return log_normalizer - a * moving + b * x**2 - c * x


def by_scipy(x, periodic=False, weights=1.0):
    """The estimate with h ≥ 0 and Σh ≤ 0.999·b."""
    lower = np.where(IS_H, 0, -np.inf)
    lower[1] = 0.01
    result = optimize.minimize(
        lambda phi: np.nanmean(weights * site_losses(phi, x, periodic)),
        np.eye(11)[1],
        method="SLSQP",
        bounds=optimize.Bounds(lower),
        constraints=optimize.LinearConstraint(0.999 * np.eye(11)[1] - IS_H, 0),
        tol=1e-13,
        options={"maxiter": 500},
    )
    return result.x
