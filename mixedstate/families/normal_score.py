"""A transform that is learnt from data, and makes its values standard normal."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mixedstate.arrays import AnyArray, Data, Host, as_parameter, is_traced
from mixedstate.errors import DataError, ModelError
from mixedstate.families.base import Interval, Values
from mixedstate.families.transformed import AbstractTransform

# The knots lie at these scores. The first keeps a dead band around zero nearly empty.
_SCORES = np.array([0.002, 0.2, 0.4, 0.65, 0.9, 1.2, 1.5, 1.8, 2.1, 2.5, 2.9, 3.4])


class NormalScore(AbstractTransform):
    """y = sign(x)·Φ⁻¹((1 + G(|x|)) / 2), where G is the law of |x| off zero.

    It is linear between a few knots. Without them it is the identity, until `fit`
    learns them from its data.

    Args:
        knots: Increasing positive values of |x|.
        scores: The increasing value of y at each.

    Example:
        >>> import numpy as np
        >>> import mixedstate as ms
        >>> x = np.random.default_rng(0).laplace(size=100_000)
        >>> round(float(ms.NormalScore.of(x).forward(x).std()), 1)
        1.0
    """

    knots: Float[AnyArray, " knots"] | None
    scores: Float[AnyArray, " knots"] | None

    def __init__(self, knots: Data | None = None, scores: Data | None = None) -> None:
        self.knots = as_parameter(knots)
        self.scores = as_parameter(scores)

    def __check_init__(self) -> None:
        if self.knots is None and self.scores is None:
            return
        if (
            self.knots is None
            or self.scores is None
            or len(self.knots) != len(self.scores)
        ):
            raise ModelError("NormalScore needs one score for each knot")
        if is_traced(self):
            return
        if not (np.diff([self.knots, self.scores], prepend=0) > 0).all():
            raise ModelError("knots and scores must be positive and increasing")

    @classmethod
    def of(cls, data: Data) -> "NormalScore":
        """The transform for the finite values of some data that are not zero."""
        sizes = np.abs(np.asarray(data))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        if not sizes.size:
            raise DataError("the data is all zeros, so it has no normal scores")
        levels = [math.erf(score / math.sqrt(2)) for score in _SCORES]
        quantiles = np.quantile(sizes, levels).astype(float)
        # Tied values would leave a step, so their knots are moved slightly apart.
        return cls(quantiles * (1 + 1e-3 * np.arange(len(levels))), _SCORES)

    @property
    def is_calibrated(self) -> bool:
        return self.knots is not None

    def calibrated(self, x: Host) -> "NormalScore":
        return self.of(x)

    def domain(self, image: Interval) -> Interval:
        if not set(image) <= {-math.inf, 0.0, math.inf}:
            raise ModelError("NormalScore needs a family on the line or a half of it")
        return image

    def forward(self, x: Values | Host) -> Values:
        return _odd_polyline(jnp.asarray(x), self.knots, self.scores)

    def inverse(self, y: Values) -> Values:
        return _odd_polyline(y, self.scores, self.knots)


def _odd_polyline(
    x: Values, knots: AnyArray | None, heights: AnyArray | None
) -> Values:
    """The odd function through the origin and the knots, whose last piece goes on.

    As a sum of ramps it needs no search, and so fuses with a sampler's arithmetic.
    """
    if knots is None or heights is None:
        return x
    corners = jnp.pad(jnp.asarray(knots, x.dtype), (1, 0))
    slopes = jnp.diff(jnp.asarray(heights, x.dtype), prepend=0.0) / jnp.diff(corners)
    total = slopes[0] * jnp.clip(x, -corners[1], corners[1])
    beyond = jnp.zeros_like(x)
    for k in range(1, len(slopes)):
        end = corners[k + 1] if k + 1 < len(slopes) else None
        beyond += slopes[k] * (jnp.clip(jnp.abs(x), corners[k], end) - corners[k])
    return total + jnp.sign(x) * beyond
