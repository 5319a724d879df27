"""A continuous family seen through a change of variable."""

import abc
import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mixedstate.arrays import Components, Numeric, Shape
from mixedstate.errors import ModelError
from mixedstate.families.base import AbstractContinuous, Interval, StatisticPair
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise


class AbstractTransform(eqx.Module):
    """A smooth, monotone, elementwise map. Its Jacobian comes from differentiation."""

    @abc.abstractmethod
    def forward(self, x: Array) -> Array:
        """From a datum to the scale that the family describes."""

    @abc.abstractmethod
    def inverse(self, y: Array) -> Array:
        """Back again."""


class Power(AbstractTransform):
    """y = x^exponent, for x > 0."""

    exponent: float = eqx.field(static=True, converter=float)

    def forward(self, x: Array) -> Array:
        return x**self.exponent

    def inverse(self, y: Array) -> Array:
        return y ** (1 / self.exponent if self.exponent else math.nan)


class Sqrt(AbstractTransform):
    """y = √x."""

    def forward(self, x: Array) -> Array:
        return jnp.sqrt(x)

    def inverse(self, y: Array) -> Array:
        return y * y


class Log(AbstractTransform):
    """y = log x."""

    def forward(self, x: Array) -> Array:
        return jnp.log(x)

    def inverse(self, y: Array) -> Array:
        return jnp.exp(y)


class Asinh(AbstractTransform):
    """y = asinh(x / scale): linear near zero, and logarithmic in both tails."""

    scale: float = eqx.field(static=True, default=1.0, converter=float)

    def forward(self, x: Array) -> Array:
        return jnp.arcsinh(x / self.scale)

    def inverse(self, y: Array) -> Array:
        return self.scale * jnp.sinh(y)


class Transform(AbstractTransform):
    """Your own pair of JAX functions."""

    function: Callable[[Array], Array] = eqx.field(static=True)
    inverse_function: Callable[[Array], Array] = eqx.field(static=True)

    def forward(self, x: Array) -> Array:
        return self.function(x)

    def inverse(self, y: Array) -> Array:
        return self.inverse_function(y)


class Transformed(AbstractContinuous):
    """The law of x when `transform.forward(x)` follows `base`.

    The statistics keep the base's names, in which "x" now means the transformed value. The
    integrability condition is the base's.

    Example:
        >>> import mixedstate as ms
        >>> ms.Transformed(ms.PositiveGaussian(), ms.Sqrt()).support
        (0.0, inf)
    """

    base: AbstractContinuous
    transform: AbstractTransform

    def __check_init__(self) -> None:
        if not isinstance(self.base, AbstractContinuous) or not isinstance(
            self.transform, AbstractTransform
        ):
            raise ModelError(
                "Transformed takes a continuous family, then a transform; add atoms afterwards"
            )
        _support(self.base.support, self.transform)

    @property
    def support(self) -> Interval:
        return _support(self.base.support, self.transform)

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

    def statistics(self, x: Array) -> Components:
        return self.base.statistics(self.transform.forward(x))

    def log_base_measure(self, x: Array) -> Numeric:
        y, slope = jax.jvp(self.transform.forward, (x,), (jnp.ones_like(x),))
        return self.base.log_base_measure(y) + jnp.log(jnp.abs(slope)).sum(
            self.event_axes
        )

    def log_normalizer(self, theta: Components) -> Array:
        return self.base.log_normalizer(theta)

    def sample(self, noise: Noise, theta: Components) -> Array:
        return self.inside(self.transform.inverse(self.base.sample(noise, theta)))

    def relax(
        self, noise: Noise, theta: Components, x: Array, strength: float
    ) -> tuple[Array, Array]:
        fresh, moved = self.base.relax(
            noise, theta, self.transform.forward(x), strength
        )
        return self.inside(self.transform.inverse(fresh)), self.inside(
            self.transform.inverse(moved)
        )

    def typical(self) -> tuple[float, ...]:
        return self.base.typical()

    def couplings(self) -> dict[StatisticPair, Interval]:
        return self.base.couplings()

    def squares(self) -> dict[str, StatisticPair]:
        return self.base.squares()

    def conditions(self, joint: Couplings) -> list[Condition] | None:
        return self.base.conditions(joint)


@functools.lru_cache(maxsize=64)
def _support(base: Interval, transform: AbstractTransform) -> Interval:
    """The image of the base's support, once the transform is seen to be one-to-one on it."""
    lower, upper = base
    left = lower if math.isfinite(lower) else min(upper, 0.0) - 3
    y = np.concatenate(
        [[lower], np.linspace(left, min(upper, left + 6), 12)[1:-1], [upper]]
    )
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        x = np.asarray(transform.inverse(jnp.asarray(y)))
        back = np.asarray(transform.forward(jnp.asarray(x[1:-1])))
    monotone = (x[1:] > x[:-1]).all() or (x[1:] < x[:-1]).all()
    if not (monotone and np.allclose(back, y[1:-1], atol=1e-6)):
        raise ModelError(
            f"{type(transform).__name__} and its inverse are not one-to-one on the base family's support {base}; "
            "a root or a power needs a positive family such as PositiveGaussian"
        )
    return float(x.min()), float(x.max())
