"""The covariance of a stationary Gaussian field."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixedstate.arrays import AnyArray, Data, Numeric, as_parameter, is_traced
from mixedstate.errors import ModelError


class Kernel(eqx.Module):
    """A nugget plus anisotropic powered exponentials, which may be cut off smoothly.

    In two dimensions, the covariance at the lag (i, j) is

        W(|lag| / reach) · [nugget · 1(lag = 0) + Σₖ weightₖ · exp(−rₖ^exponentₖ)],

    where rₖ² = (i / aₖ)² + ((j + shearₖ · i) / bₖ)² for the lengths aₖ and bₖ, and
    W(r) = (1 − r)₊⁴ (1 + 4r) is Wendland's function.

    Args:
        weights: The variance of each component.
        lengths: How far each component reaches along each axis.
        exponents: From near 0 for a rough component to 2 for a smooth one.
        shears: For each component, one for each pair of axes. They are 0 by default.
        nugget: The variance of independent noise.
        reach: The distance beyond which sites are independent. A lattice needs it to be
            finite, so that it can be drawn exactly on a torus.

    Example:
        >>> import mixedstate as ms
        >>> kernel = ms.Kernel(weights=[1.0], lengths=[[4.0, 8.0]], exponents=[1.0])
        >>> round(float(kernel([4.0, 0.0])), 3)  # nearly 1/e
        0.367
    """

    weights: Float[AnyArray, " components"]
    lengths: Float[AnyArray, "components axes"]
    exponents: Float[AnyArray, " components"]
    shears: Float[AnyArray, "components pairs"]
    nugget: Float[AnyArray, ""]
    reach: float = eqx.field(static=True)

    def __init__(
        self,
        weights: Data,
        lengths: Data,
        exponents: Data,
        shears: Data | None = None,
        nugget: Data = 0.0,
        reach: float | int = 256.0,
    ) -> None:
        self.weights = _as_array(weights)
        self.lengths = _as_array(lengths)
        self.exponents = _as_array(exponents)
        if shears is None:
            shears = np.zeros((len(self.weights), math.comb(self.lengths.shape[-1], 2)))
        self.shears = _as_array(shears)
        self.nugget = _as_array(nugget)
        self.reach = float(reach)

    def __check_init__(self) -> None:
        count = len(self.weights)
        shapes = (self.lengths.shape, self.exponents.shape, self.shears.shape)
        expected = ((count, self.ndim), (count,), (count, math.comb(self.ndim, 2)))
        if shapes != expected or self.weights.ndim != 1:
            raise ModelError(
                f"a kernel of {count} components needs lengths with axes (component, "
                "axis), a weight and an exponent for each, and shears with axes "
                "(component, pair)"
            )
        if is_traced(self):
            return
        positive = (self.lengths > 0).all() and self.reach > 0
        variances = (self.weights >= 0).all() and self.nugget >= 0
        exponents = ((self.exponents > 0) & (self.exponents <= 2)).all()
        if not (positive and variances and exponents and self.ndim <= 3):
            raise ModelError(
                "a kernel needs positive lengths on at most 3 axes, weights and a "
                "nugget that are not negative, and exponents above 0 and up to 2"
            )

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return int(self.lengths.shape[-1])

    @property
    def variance(self) -> Numeric:
        """The covariance at lag zero."""
        total: Numeric = self.nugget + self.weights.sum()
        return total

    def __call__(self, lags: Data) -> Float[Array, "..."]:
        """The covariance at lags whose last axis holds their coordinates."""
        steps = list(jnp.moveaxis(jnp.asarray(lags, float), -1, 0))
        squared_length = jnp.asarray(sum(step**2 for step in steps))
        at_origin = squared_length == 0
        total = jnp.zeros_like(squared_length)
        for k in range(len(self.weights)):
            # The power has no slope at zero, so the origin is kept away from it.
            squared = jnp.where(at_origin, 1, self._squared_distance(k, steps))
            total += self.weights[k] * jnp.exp(-(squared ** (self.exponents[k] / 2)))
        r = jnp.minimum(jnp.sqrt(squared_length) / self.reach, 1)
        return jnp.where(at_origin, self.variance, total * (1 - r) ** 4 * (1 + 4 * r))

    def _squared_distance(self, k: int, steps: list[Array]) -> Array:
        """Each axis is sheared by those before it, and then scaled."""
        shears = iter(self.shears[k])
        total = jnp.zeros_like(steps[0])
        for axis, step in enumerate(steps):
            sheared = step + sum(next(shears) * earlier for earlier in steps[:axis])
            total += (sheared / self.lengths[k, axis]) ** 2
        return total

    @property
    def params(self) -> dict[str, Numeric]:
        """Each number by name."""
        params: dict[str, Numeric] = {"nugget": self.nugget}
        for k, weight in enumerate(self.weights):
            params[f"weight[{k}]"] = weight
            for axis, length in enumerate(self.lengths[k]):
                params[f"length[{k},{axis}]"] = length
            for pair, shear in enumerate(self.shears[k]):
                params[f"shear[{k},{pair}]"] = shear
            params[f"exponent[{k}]"] = self.exponents[k]
        return params


def _as_array(values: Data) -> AnyArray:
    array = as_parameter(values)
    assert array is not None
    return array
