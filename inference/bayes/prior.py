"""A prior on the points of a fit, cut off where the model has no law."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixedstate.arrays import Host, detached
from mixedstate.errors import ModelError
from mixedstate.inference.fitting.region import Region
from mixedstate.inference.fitting.stages import Penalty
from mixedstate.names import listed

LogPrior = Callable[[dict[str, Any]], Any]
"""The log density, up to a constant, of the free terms' values by name."""

Point = Float[Array, " parameters"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prior:
    """The user's prior, or else the weak one of a fit.

    A point is linear in the values, so the change of variable needs no Jacobian.
    """

    region: Region
    weak: Penalty
    function: LogPrior | None = dataclasses.field(metadata={"static": True})

    def values(self, point: Point) -> dict[str, Any]:
        """The value of each free term."""
        coordinates = self.region.coordinates
        return coordinates.free.unflatten(coordinates.values(point))

    def smooth_part(self, point: Point) -> Float[Array, ""]:
        """The log density, without the cut."""
        if self.function is None:
            return -jnp.asarray(self.weak.value(point, use_prior=True))
        # The function may mix the float64 values with float32 constants.
        values = self.values(point)
        try:
            with jax.numpy_dtype_promotion("standard"):
                log_density = jnp.asarray(self.function(values), float)
        except KeyError as error:
            raise ModelError(
                f"the prior asks for {error}, but the free terms are {listed(values)}"
            ) from error
        except jax.errors.TracerArrayConversionError as error:
            raise ModelError(
                "the prior must be written in JAX: use jax.scipy.stats and jax.numpy"
            ) from error
        if log_density.ndim:
            raise ModelError(
                "the prior must return one number, the sum of its log densities, and "
                f"not an array of shape {log_density.shape}"
            )
        return log_density

    def log_density(self, point: Point) -> Float[Array, ""]:
        """It is −∞ past a bound, and where the model is not integrable."""
        coordinates = self.region.coordinates
        free = coordinates.free
        values = coordinates.values(point)
        inside = jnp.all((values >= free.lower) & (values <= free.upper))
        for condition in self.region.conditions(values):
            inside &= ~condition.violated().any()
        log_density = self.smooth_part(point)
        return jnp.where(inside & ~jnp.isnan(log_density), log_density, -jnp.inf)

    def slope_and_curvature(
        self, point: Float[Host, " parameters"]
    ) -> tuple[Float[Host, " parameters"], Float[Host, "parameters parameters"]]:
        """Those of the negative log density, as far as they exist and are convex."""
        if self.function is None:
            slope = self.weak.gradient(point, use_prior=True)
            return np.asarray(slope), np.diag(self.weak.prior)
        with jax.enable_x64(True):
            found = jax.device_get(_derivatives(detached(self), point.copy()))
        slope, hessian = (np.where(np.isfinite(part), -part, 0) for part in found)
        strengths, axes = np.linalg.eigh(hessian)
        return slope, axes * np.maximum(strengths, 0) @ axes.T


@jax.jit
def _derivatives(prior: Prior, point: Point) -> tuple[Array, Array]:
    return jax.grad(prior.smooth_part)(point), jax.hessian(prior.smooth_part)(point)
