"""The covariance of a least-squares fit, by the sandwich formula.

To first order the error of the estimate is a sum Σ ψᵢ of one influence for each site.
Each ψᵢ has mean zero given all other sites, so only neighbours' influences are
correlated, and the covariance is Σ ψᵢψⱼᵀ over i = j and over neighbours.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mixedstate.arrays import Host
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.fitting import robust
from mixedstate.inference.fitting.curvature import DiagonalCurvature
from mixedstate.inference.fitting.robust import Errors
from mixedstate.inference.fitting.sandwich import with_blocks
from mixedstate.inference.fitting.site_regression import Regression, Roles


class Sites(NamedTuple):
    """What a fit saw at each site.

    Attributes:
        z: The value, the indicator s of being off the atom, and the regressors.
        weights: The weight of each site.
        log_odds: The fitted log odds of s = 1, or None if there is no atom.
    """

    z: Float[Host, "z replicates *sites"]
    weights: Float[Host, "replicates *sites"]
    log_odds: Float[Host, "replicates *sites"] | None


def covariance(
    lattice: Lattice,
    roles: Roles,
    regression: Regression,
    sites: Sites,
    names: Sequence[str],
    partitions: Sequence[robust.Partition],
    errors: Errors,
) -> Float[Host, "terms terms"] | None:
    """The covariance of the named terms, or None if the sites are too few for one."""
    by_name = _influences(roles, regression, sites)
    influences = np.array([by_name[name] for name in names])
    flat = influences.reshape(len(names), -1)
    total = flat @ flat.T
    # A mirror image is a site that is counted already, so these edges do not reflect.
    edges = Lattice(lattice.offsets, periodic=lattice.periodic)
    for offset in lattice.offsets:
        across = flat @ edges.shift(influences, offset).reshape(flat.shape).T
        total += across + across.T

    if not (total.diagonal() > 0).all():
        return None
    sizes = np.sqrt(total.diagonal())
    if np.linalg.eigvalsh(total / np.outer(sizes, sizes))[0] <= 0:
        return None
    if errors == "model":
        return np.asarray(total)

    # In these units the model's covariance is the identity, as if it were the Hessian.
    factor = np.linalg.cholesky(total)
    scores = np.linalg.solve(factor, flat).T
    runs = []
    for partition in partitions:
        labels = np.broadcast_to(partition.labels, sites.weights.shape).ravel()
        runs.append(robust.summed(scores, labels, sites.weights.ravel()))
    identity = DiagonalCurvature(np.ones(len(names)))
    root, _ = with_blocks(identity, np.eye(len(names)), len(names), runs, errors)
    return np.asarray(factor @ root @ root.T @ factor.T)


def _influences(roles: Roles, regression: Regression, sites: Sites) -> dict[str, Host]:
    """The influence of every site on the value of each free term."""
    z = sites.z
    value = z[0]
    off_atom = z[1]
    variance = regression.variance
    used = [k for k, role in enumerate(roles.mean) if role is not None]
    coefficients = np.asarray(regression.coefficients)[used]
    regressors = np.concatenate([np.ones_like(z[:1]), z[2:]])[used]
    mean = np.tensordot(coefficients, regressors, 1)
    residual = value - mean
    weights = sites.weights * off_atom

    # The estimating equations are Σ w·r·e = 0 and Σ w·(e² − variance) = 0.
    flat = regressors.reshape(len(used), value.size)
    inverse_gram = np.linalg.inv((flat * weights.ravel()) @ flat.T)
    on_coefficients = np.tensordot(inverse_gram, regressors * (weights * residual), 1)
    on_variance = weights * (residual**2 - variance) / weights.sum()

    # The delta method carries these to b = 1/(2·variance) and coefficient/variance.
    on_square = -on_variance / (2 * variance**2)
    influences = {roles.square.name: on_square / roles.square.factor}
    free = [role for role in roles.mean if role is not None]
    for role, coefficient, influence in zip(free, coefficients, on_coefficients):
        on_natural = (influence - coefficient * on_variance / variance) / variance
        influences[role.name] = on_natural / role.factor

    if roles.atom is not None and sites.log_odds is not None:
        # The equation is Σ w·(s − p) = 0, where the log odds of p are
        # a + mean²/(2·variance) + ½·log(2π·variance), so the other errors enter it.
        probability = (1 + np.tanh(sites.log_odds / 2)) / 2
        slope = sites.weights * probability * (1 - probability)
        by_coefficients = flat @ (slope * mean).ravel() / variance
        by_variance = np.vdot(slope, variance - mean**2) / (2 * variance**2)
        imbalance = sites.weights * (off_atom - probability)
        imbalance -= np.tensordot(by_coefficients, on_coefficients, 1)
        imbalance -= by_variance * on_variance
        influences[roles.atom.name] = imbalance / (slope.sum() * roles.atom.factor)
    return influences
