"""The method as Rennie (2005) gives it, with the signs of its equations made consistent."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mixedstate.arrays import Host
from mixedstate.inference.labels.propagation import BeliefPropagation
from mixedstate.models.labelling import Labeller
from mixedstate.models.motion_clusters.affine import product
from mixedstate.models.potts import Potts
from mixedstate.models.video.imaging import edge_similarity, gradient, grid, sampled

ENGINE = BeliefPropagation(iterations=1, tolerance=0)


@dataclasses.dataclass(frozen=True)
class Published:
    """Constant motions, fitted by weighted least squares. Pass one as `preset` to vary the method.

    Attributes:
        gradient: Use the linearised brightness constraint.
        coherence: Use the difference between the first frame and the shifted second.
        smoothness: Pass messages between neighbours.
        contrast: K, the difference in grey level (0 to 255) over which neighbours decouple. With None,
            every pair of neighbours has the compatibility 0.1.
        coherence_variance: ψ; about twice the variance of the noise.
        iterations: The rounds of EM, each with one sweep of messages.
        velocities: Where the motions start, as (right, down) for each cluster; by default, at random.
    """

    gradient: bool = True
    coherence: bool = True
    smoothness: bool = True
    contrast: float | None = 40.0
    coherence_variance: float = 2.0
    iterations: int = 30
    velocities: tuple[tuple[float, float], ...] | None = None

    def estimate(
        self,
        first: Host,
        second: Host,
        count: int,
        engine: Any,
        key: Array,
        previous: Host | None,
    ) -> tuple[Host, Host]:
        """The motions, and the probability of each at every pixel, from frames on a scale of 0 to 255."""
        shifts: Any
        if previous is not None:
            shifts = previous[:, :, 0]
        else:
            shifts = (
                jax.random.normal(key, (count, 2))
                if self.velocities is None
                else np.reshape(self.velocities, (count, 2))
            )
        coupling = -np.log(
            0.1 if self.contrast is None else edge_similarity(first, self.contrast)
        )
        labeller, variances = (
            Labeller(engine or ENGINE),
            np.full(count, np.var(second - first) + 1, np.float32),
        )
        for _ in range(max(self.iterations, 1)):
            unary = _log_unary(self, first, second, np.float32(shifts), variances)
            beliefs = labeller(Potts(unary, coupling * self.smoothness))
            shifts, variances = _maximise(first, second, beliefs)
        return np.pad(np.asarray(shifts)[:, :, None], ((0, 0), (0, 0), (0, 2))), beliefs


def _constraint(first: Array, second: Array, shifts: Array) -> Array:
    gx, gy = gradient((first + second) / 2)
    return (
        second - first + gx * shifts[:, 0, None, None] + gy * shifts[:, 1, None, None]
    )


@jax.jit(static_argnums=0)
def _log_unary(
    method: Published, first: Array, second: Array, shifts: Array, variances: Array
) -> Array:
    (x, y), variances = grid(first.shape), variances[:, None, None]
    linear = _constraint(first, second, shifts) ** 2 / variances + jnp.log(variances)
    warped = sampled(
        second, x + shifts[:, 0, None, None], y + shifts[:, 1, None, None]
    )[0]
    return jnp.moveaxis(
        -0.5
        * (
            method.gradient * linear
            + method.coherence * (warped - first) ** 2 / method.coherence_variance
        ),
        0,
        -1,
    )


@jax.jit
def _maximise(first: Array, second: Array, beliefs: Array) -> tuple[Array, Array]:
    slopes = jnp.stack(gradient((first + second) / 2))
    normal = product("kij,aij,bij->kab", beliefs, slopes, slopes) + 1e-3 * jnp.eye(
        2, dtype=jnp.float32
    )
    shifts = -jnp.linalg.solve(
        normal, product("kij,aij->ka", beliefs, slopes * (second - first))[..., None]
    )[..., 0]
    variances = (beliefs * _constraint(first, second, shifts) ** 2).sum((1, 2)) / (
        beliefs.sum((1, 2)) + 1e-6
    )
    return shifts, jnp.maximum(variances, 0.25)
