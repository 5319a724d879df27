"""The adjusted pseudo-likelihood, which stands in for the likelihood.

Bouranis, Friel and Maire (2018) map the parameters affinely, so that the
pseudo-likelihood has the likelihood's mode and curvature. Here it takes the
likelihood's slope and curvature at any anchor φ₀, so that a bound or a prior may hold
the posterior away from that mode. With δ = φ − φ₀,

    log L(φ) ≈ slope·δ − Σᵢ [Ψ(θᵢ + XᵢWδ) − Ψ(θᵢ) − ∇Ψ(θᵢ)·XᵢWδ],

where Xᵢ is site i's design, and W makes the curvature right. The sum only adds skew to
a Gaussian, so a sample of the sites serves for it.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from mixedstate.arrays import AnyArray, Host, detached
from mixedstate.families.base import AbstractFamily
from mixedstate.inference.bayes.correction import Correction
from mixedstate.inference.bayes.likelihood import Expansion
from mixedstate.inference.fitting.coordinates import Coordinates
from mixedstate.inference.fitting.parametric_loss import of_points
from mixedstate.inference.fitting.stored import Sites
from mixedstate.model import AutoModel

_SAMPLED_SITES = 1024
# Where the sample holds less than this share of the information, a Gaussian fills in.
_LEAST_SHARE = 0.05

Matrix = Float[AnyArray, "parameters parameters"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Surrogate:
    """The terms of that formula.

    Attributes:
        theta: θᵢ at the anchor.
        design: XᵢW.
        weight: How many sites each sampled one stands for.
        remainder: The curvature that the sample cannot supply.
        correction: What further simulation has added.
    """

    family: AbstractFamily
    anchor: Float[AnyArray, " parameters"]
    slope: Float[AnyArray, " parameters"]
    theta: Float[AnyArray, "statistics sites"]
    design: Float[AnyArray, "parameters statistics sites"]
    weight: Float[AnyArray, ""]
    remainder: Matrix
    correction: Correction

    @classmethod
    def of(
        cls, model: AutoModel, coordinates: Coordinates, sites: Sites, around: Expansion
    ) -> "Surrogate":
        """The surrogate that has this expansion."""
        counted = np.flatnonzero(sites.weights)
        size = min(len(counted), _SAMPLED_SITES)
        chosen = np.random.default_rng(0).choice(counted, size, replace=False)
        with jax.enable_x64(True):
            arguments = detached((model, coordinates, sites, around.anchor, chosen))
            theta, design, hessian = jax.device_get(_linearised(*arguments))
        weight = np.asarray(len(counted) / size)
        hessian = weight * hessian

        adjustment = _adjustment(hessian, around.information)
        remainder = around.information - adjustment.T @ hessian @ adjustment
        adjusted = np.tensordot(adjustment.T, design, 1)
        anchor, slope, *_ = around
        correction = Correction.none(len(anchor))
        return cls(
            model.family, anchor, slope, theta, adjusted, weight, remainder, correction
        )

    def log_likelihood(self, point: Float[Array, " parameters"]) -> Float[Array, ""]:
        """Up to a constant. It is NaN where some site has no law."""
        family = self.family
        move = point - self.anchor
        change = jnp.tensordot(move, self.design, 1)
        at_anchor, linear = jax.jvp(
            family.log_normalizer, (tuple(self.theta),), (tuple(change),)
        )
        excess = family.log_normalizer(tuple(self.theta + change)) - at_anchor - linear
        gaussian = move @ (self.slope - self.remainder @ move / 2)
        adjusted = gaussian - self.weight * excess.sum()
        return jnp.asarray(adjusted + self.correction.at(point))

    def corrected(self, points: Host, slopes: Host, root: Host) -> "Surrogate":
        """With the true slopes at some draws, whose covariance is root·rootᵀ."""
        with jax.enable_x64(True):
            own = np.asarray(_slopes(detached(self), points))
        correction = Correction.fitted(points, slopes - own, root)
        return dataclasses.replace(self, correction=correction)


@jax.jit
def _slopes(surrogate: Surrogate, points: Array) -> Array:
    return jnp.asarray(jax.vmap(jax.grad(surrogate.log_likelihood))(points))


def _adjustment(
    hessian: Host, information: Host
) -> Float[Host, "parameters parameters"]:
    """The W nearest to the identity for which Wᵀ·hessian·W = information."""
    from scipy import linalg

    # These axes make the information the identity, and the Hessian diagonal.
    ratios, axes = linalg.eigh(hessian, information)
    scales = np.maximum(ratios, _LEAST_SHARE) ** -0.5
    return np.asarray(axes * scales @ axes.T @ information)


@jax.jit
def _linearised(
    model: AutoModel,
    coordinates: Coordinates,
    sites: Sites,
    point: Array,
    chosen: Integer[Array, " chosen"],
) -> tuple[Array, Array, Array]:
    """θ at some sites, its Jacobian, and the Hessian of their pseudo-likelihood."""
    loss = of_points(model, coordinates, sites)

    def at_chosen(point: Array) -> Array:
        return jnp.stack(
            [jnp.ravel(part)[chosen] for part in loss.natural_parameters(point)]
        )

    theta, derivative = jax.linearize(at_chosen, point)
    design = jax.lax.map(derivative, jnp.eye(len(point)))
    fisher = jnp.array(model.family.fisher(tuple(theta)))
    return theta, design, jnp.einsum("pui,uvi,qvi->pq", design, fisher, design)
