"""A continuous family seen through a change of variable."""

import abc
import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mixedstate.arrays import Components, Host, Shape
from mixedstate.errors import ModelError
from mixedstate.families.base import (
    AbstractContinuous,
    Interval,
    PerSite,
    StatisticPair,
    Statistics,
    Values,
)
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise

_N_PROBES = 10
_PROBED_WIDTH = 6.0
"""A transform is tested at this many points, in at most this much of the support."""


class AbstractTransform(eqx.Module):
    """A smooth, monotone, elementwise map. Its Jacobian comes from differentiation."""

    @abc.abstractmethod
    def forward(self, x: Values) -> Values:
        """From a datum to the scale that the family describes."""

    @abc.abstractmethod
    def inverse(self, y: Values) -> Values:
        """From the scale that the family describes back to a datum."""

    def domain(self, image: Interval) -> Interval:
        """The data whose values fill an interval. It must be one-to-one there."""
        return _domain(image, self)

    @property
    def is_calibrated(self) -> bool:
        """False if `fit` must first learn the transform from its data."""
        return True

    def calibrated(self, x: Host) -> "AbstractTransform":
        """The transform as learnt from some values, which may be NaN."""
        return self


class Power(AbstractTransform):
    """y = x^exponent, for x > 0."""

    exponent: float = eqx.field(static=True, converter=float)

    def forward(self, x: Values) -> Values:
        return x**self.exponent

    def inverse(self, y: Values) -> Values:
        if self.exponent == 0:
            # There is no inverse, which `Transformed` reports.
            return jnp.full_like(y, jnp.nan)
        return y ** (1 / self.exponent)


class Sqrt(AbstractTransform):
    """y = √x."""

    def forward(self, x: Values) -> Values:
        return jnp.sqrt(x)

    def inverse(self, y: Values) -> Values:
        return y * y


class Log(AbstractTransform):
    """y = log x."""

    def forward(self, x: Values) -> Values:
        return jnp.log(x)

    def inverse(self, y: Values) -> Values:
        return jnp.exp(y)


class Asinh(AbstractTransform):
    """y = asinh(x / scale): linear near zero, and logarithmic in both tails."""

    scale: float = eqx.field(static=True, default=1.0, converter=float)

    def forward(self, x: Values) -> Values:
        return jnp.arcsinh(x / self.scale)

    def inverse(self, y: Values) -> Values:
        return self.scale * jnp.sinh(y)


class Transform(AbstractTransform):
    """Your own pair of JAX functions."""

    function: Callable[[Array], Array] = eqx.field(static=True)
    inverse_function: Callable[[Array], Array] = eqx.field(static=True)

    def forward(self, x: Values) -> Values:
        return self.function(x)

    def inverse(self, y: Values) -> Values:
        return self.inverse_function(y)


class Transformed(AbstractContinuous):
    """The law of x when `transform.forward(x)` follows `base`.

    The statistics keep the base's names, in which "x" now means the transformed
    value. The integrability condition is the base's.

    Example:
        >>> import mixedstate as ms
        >>> ms.Transformed(ms.PositiveGaussian(), ms.Sqrt()).support
        (0.0, inf)
    """

    base: AbstractContinuous
    transform: AbstractTransform

    def __check_init__(self) -> None:
        is_continuous = isinstance(self.base, AbstractContinuous)
        if not is_continuous or not isinstance(self.transform, AbstractTransform):
            raise ModelError(
                "Transformed takes a continuous family, then a transform; "
                "add atoms afterwards"
            )
        # This raises unless the transform is one-to-one.
        self.transform.domain(self.base.support)

    @property
    def support(self) -> Interval:
        return self.transform.domain(self.base.support)

    @property
    def is_calibrated(self) -> bool:
        return self.transform.is_calibrated

    def calibrated(self, x: Host) -> "Transformed":
        return Transformed(self.base, self.transform.calibrated(x))

    @property
    def untransformed(self) -> AbstractContinuous:
        return self.base.untransformed

    @property
    def names(self) -> tuple[str, ...]:
        return self.base.names

    @property
    def positive(self) -> tuple[str, ...]:
        return self.base.positive

    @property
    def degrees(self) -> tuple[int, ...] | None:
        return self.base.degrees

    @property
    def event_shape(self) -> Shape:
        return self.base.event_shape

    def statistics(self, x: Values) -> Statistics:
        return self.base.statistics(self.transform.forward(x))

    def log_base_measure(self, x: Values) -> PerSite:
        y, slope = jax.jvp(self.transform.forward, (x,), (jnp.ones_like(x),))
        log_jacobian = jnp.log(jnp.abs(slope)).sum(self.event_axes)
        return self.base.log_base_measure(y) + log_jacobian

    def log_normalizer(self, theta: Components) -> PerSite:
        return self.base.log_normalizer(theta)

    def sample(self, noise: Noise, theta: Components) -> Values:
        return self._to_data(self.base.sample(noise, theta))

    def relax(
        self, noise: Noise, theta: Components, x: Values, strength: float
    ) -> tuple[Values, Values]:
        y = self.transform.forward(x)
        fresh, moved = self.base.relax(noise, theta, y, strength)
        return self._to_data(fresh), self._to_data(moved)

    def _to_data(self, y: Values) -> Values:
        return self.inside(self.transform.inverse(y))

    def typical(self) -> tuple[float, ...]:
        return self.base.typical()

    def couplings(self) -> dict[StatisticPair, Interval]:
        return self.base.couplings()

    def squares(self) -> dict[str, StatisticPair]:
        return self.base.squares()

    def conditions(self, joint: Couplings) -> list[Condition] | None:
        return self.base.conditions(joint)


@functools.lru_cache(maxsize=64)
def _domain(base: Interval, transform: AbstractTransform) -> Interval:
    """The image of the base's support, on which the transform must be one-to-one."""
    lower, upper = base
    start = lower
    if not math.isfinite(lower):
        start = min(upper, 0.0) - _PROBED_WIDTH / 2
    stop = min(upper, start + _PROBED_WIDTH)
    probes = np.linspace(start, stop, _N_PROBES + 2)[1:-1]
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        y = jnp.asarray(np.concatenate([[lower], probes, [upper]]))
        x = np.asarray(transform.inverse(y))
        round_trip = np.asarray(transform.forward(jnp.asarray(x[1:-1])))
    monotone = (x[1:] > x[:-1]).all() or (x[1:] < x[:-1]).all()
    if not monotone or not np.allclose(round_trip, probes, atol=1e-6):
        raise ModelError(
            f"{type(transform).__name__} and its inverse are not one-to-one on the "
            f"base family's support {base}; "
            "a root or a power needs a positive family such as PositiveGaussian"
        )
    return float(x.min()), float(x.max())
