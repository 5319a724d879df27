"""What the surrogate misses, learnt from the true slope at some posterior draws.

A likelihood can be far more skewed than its pseudo-likelihood, as near a phase
transition. The difference of their logs is taken as linear plus a Gaussian process,
which is fitted to the differences of their slopes. It fades away from the draws.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixedstate.arrays import AnyArray, Host

PROBES = 80
"""How many draws the slope is simulated at."""

# With more parameters, so few draws can tell only the linear part.
_MOST_PARAMETERS = 24
# The kernel's squared length, for each parameter, in posterior variances.
_SQUARED_LENGTH = 3.0
# The ratios of signal to noise among which the marginal likelihood chooses.
_RATIOS = np.geomspace(1e-3, 1e5, 25)

Probes = Float[AnyArray, "probes parameters"]


class Correction(NamedTuple):
    """slope·φ + Σₖ wₖ·dₖ exp(−|dₖ|²/2), where dₖ = whitening·φ − centreₖ."""

    slope: Float[AnyArray, " parameters"]
    whitening: Float[AnyArray, "parameters parameters"]
    centres: Probes
    weights: Probes

    @classmethod
    def none(cls, size: int) -> "Correction":
        """Zero everywhere, in the shapes of any other."""
        zeros = np.zeros((PROBES, size))
        return cls(np.zeros(size), np.eye(size), zeros, zeros)

    @classmethod
    def fitted(cls, points: Host, errors: Host, root: Host) -> "Correction":
        """From the slope's errors at some points, whose covariance is root·rootᵀ."""
        size = points.shape[1]
        slope = errors.mean(axis=0)
        if size > _MOST_PARAMETERS:
            return cls.none(size)._replace(slope=slope)

        scale = np.sqrt(_SQUARED_LENGTH * size) * root
        whitening = np.linalg.inv(scale)
        centres = points @ whitening.T
        weights = _regression_weights(centres, (errors - slope) @ scale)
        return cls(slope, whitening, centres, weights)

    def at(self, point: Float[Array, " parameters"]) -> Float[Array, ""]:
        """Its value."""
        offsets = (self.whitening @ point)[None] - self.centres
        kernel = jnp.exp(-jnp.sum(offsets**2, axis=1) / 2)
        return jnp.asarray(
            self.slope @ point + kernel @ jnp.sum(self.weights * offsets, axis=1)
        )


def _regression_weights(centres: Host, slopes: Host) -> Host:
    """Gaussian-process regression on noisy gradients, with a kernel of unit length."""
    offsets = centres[:, None] - centres[None]
    kernel = np.exp(-np.sum(offsets**2, axis=2) / 2)
    outer = offsets[..., :, None] * offsets[..., None, :]
    blocks = kernel[..., None, None] * (np.eye(centres.shape[1]) - outer)
    strengths, axes = np.linalg.eigh(blocks.swapaxes(1, 2).reshape(slopes.size, -1))
    along_axes = axes.T @ slopes.ravel()

    variances = 1 + _RATIOS[:, None] * np.maximum(strengths, 0)
    noise = np.mean(along_axes**2 / variances, axis=1)
    best = np.argmin(np.log(noise) + np.log(variances).mean(axis=1))
    weights = axes @ (_RATIOS[best] * along_axes / variances[best])
    return np.asarray(weights).reshape(slopes.shape)
