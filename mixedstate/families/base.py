"""What a family is: the law of one site, in exponential form."""

import abc
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mixedstate.arrays import Components, Numeric, Shape, as_float
from mixedstate.errors import ModelError
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise

StatisticPair = tuple[str, str]
Interval = tuple[float, float]
REAL_LINE: Interval = (-math.inf, math.inf)
NON_POSITIVE: Interval = (-math.inf, 0.0)


class AbstractFamily(eqx.Module):
    """A law with density exp(θ·S(x) − Ψ(θ)) relative to a base measure.

    Statistics and parameters are tuples with one array per component, and every method acts
    elementwise. To define a new law, subclass `AbstractContinuous`.

    Attributes:
        names: The name of each statistic; terms refer to statistics by these.
        positive: The statistics whose parameters must be positive.
        indicators: The statistics that only take the values 0 and 1.
        degrees: Optionally, the power of the unit of x that each statistic carries, for a law whose
            log-normaliser only gains a constant when that unit changes. Fits then standardise the data.
        event_shape: The shape of the value at one site.
        vacant: A value whose statistics are all zero, which absent sites hold.
    """

    if (
        TYPE_CHECKING
    ):  # read-only, so that a field, a constant or a property may supply each

        @property
        def names(self) -> tuple[str, ...]: ...

        @property
        def positive(self) -> tuple[str, ...]: ...

        @property
        def indicators(self) -> tuple[str, ...]: ...

        @property
        def degrees(self) -> tuple[int, ...] | None: ...

        @property
        def event_shape(self) -> Shape: ...

        @property
        def vacant(self) -> float: ...

    else:
        names: eqx.AbstractVar[tuple[str, ...]]
        positive = ()
        indicators = ()
        degrees = None
        event_shape = ()
        vacant = math.nan

    @abc.abstractmethod
    def statistics(self, x: Array) -> Components:
        """The sufficient statistics S(x)."""

    @abc.abstractmethod
    def log_normalizer(self, theta: Components) -> Array:
        """Ψ(θ). It is NaN or infinite outside the domain of θ."""

    @abc.abstractmethod
    def contains(self, x: Numeric) -> Numeric:
        """Whether each value is in the support. Takes NumPy arrays as well as JAX ones."""

    @abc.abstractmethod
    def sample(self, noise: Noise, theta: Components) -> Array:
        """One draw for each site of `noise`."""

    def relax(
        self, noise: Noise, theta: Components, x: Array, strength: float
    ) -> tuple[Array, Array]:
        """A fresh draw, and a move from x that keeps the law but lands on the far side of its mean.

        Such moves cross smooth fields much faster than fresh draws do. Defining one is optional.
        """
        fresh = self.sample(noise, theta)
        return fresh, fresh

    def log_base_measure(self, x: Array) -> Numeric:
        """log k(x), the part of the log density that has no parameter."""
        return 0.0

    def conditions(self, joint: Couplings) -> list[Condition] | None:
        """Conditions that together make a joint density integrable, or None if none is known."""
        return None

    def couplings(self) -> dict[StatisticPair, Interval]:
        """The pairs of statistics that a default model couples, and the range allowed for each."""
        return dict.fromkeys(((name, name) for name in self.indicators), REAL_LINE)

    def squares(self) -> dict[str, StatisticPair]:
        """For a law that is Gaussian in some statistics, how the others are made.

        Each entry names a statistic, and the two of which it is minus the product.
        Fits then centre the data, and least squares can fit the law.
        """
        return {}

    def typical(self) -> tuple[float, ...]:
        """A valid parameter for values of about unit size, where fits start."""
        degrees = self.degrees or (1,) * len(self.names)
        return tuple(
            1 / d if name in self.positive else 0.0
            for name, d in zip(self.names, degrees)
        )

    def unit_shift(self, log_unit: float) -> tuple[float, ...]:
        """What θ gains, besides its powers of the unit, when x is divided by a unit."""
        return (0.0,) * len(self.names)

    def index(self, name: str) -> int:
        """The position of a statistic."""
        if name not in self.names:
            raise ModelError(
                f"{type(self).__name__} has no statistic {name!r}; it has {list(self.names)}"
            )
        return self.names.index(name)

    def site_statistics(self, x: Array) -> Components:
        """S(x), and zeros where a site holds the vacant value."""
        if not math.isnan(self.vacant):
            return self.statistics(x)
        vacant = jnp.isnan(x).any(self.event_axes)
        return tuple(jnp.where(vacant, 0, s) for s in self.statistics(x))

    @property
    def event_axes(self) -> tuple[int, ...]:
        """The trailing axes of a field that lie within one site."""
        return tuple(range(-len(self.event_shape), 0))

    def per_event(self, array: Numeric) -> Numeric:
        """Add axes to a per-site array so that it broadcasts against values."""
        return array[(..., *(None,) * len(self.event_shape))]

    def output(self, x: Array) -> Array:
        """A field as users receive it. Engines hold every field as floats."""
        return x

    def log_prob(self, x: Numeric, theta: Components) -> Array:
        """The log density of x, or its log probability at an atom; −∞ outside the support."""
        x = as_float(x)
        supported = self.contains(x)
        log_prob = self.log_base_measure(x)
        linear: Numeric = 0.0
        for parameter, statistic in zip(theta, self.statistics(x)):
            # S may be NaN outside the support, and it is the gradient in θ.
            finite = jnp.where(supported, statistic, 0)
            linear = linear + parameter * finite
        log_prob = linear + log_prob - self.log_normalizer(theta)
        return jnp.where(supported, log_prob, -jnp.inf)

    def mean(self, theta: Components) -> Components:
        """E[S] = ∇Ψ."""
        return tuple(_partial(self.log_normalizer, u)(theta) for u in range(len(theta)))

    def fisher(self, theta: Components) -> tuple[Components, ...]:
        """Cov[S] = ∇²Ψ, as a tuple of rows."""
        size = range(len(theta))
        upper = {
            (u, v): _partial(_partial(self.log_normalizer, u), v)(theta)
            for u in size
            for v in size[u:]
        }
        return tuple(tuple(upper[min(u, v), max(u, v)] for v in size) for u in size)


class AbstractContinuous(AbstractFamily):
    """A continuous exponential family on an interval.

    A subclass sets `names`, `support` and `positive`, and defines `statistics`, `log_normalizer` and
    `sample`, with `log_base_measure` unless the base measure is plain length.

    Attributes:
        support: The ends of the open interval that holds the values, or each coordinate of them.
    """

    if TYPE_CHECKING:

        @property
        def support(self) -> Interval: ...

    else:
        support: eqx.AbstractVar[Interval]

    def contains(self, x: Numeric) -> Numeric:
        lower, upper = self.support
        return ((x > lower) & (x < upper)).all(self.event_axes)

    @property
    def interior(self) -> float:
        """A harmless value in the support, which stands in for atoms while statistics are computed."""
        lower, upper = self.support
        if math.isfinite(lower) and math.isfinite(upper):
            return (lower + upper) / 2
        return lower + 1 if math.isfinite(lower) else min(upper - 1, 0.0)

    def inside(self, x: Array) -> Array:
        """Move a draw that rounding put on an end of the support to the nearest value within it."""
        lower, upper = self.support
        info = np.finfo(x.dtype)

        def gap(end: float) -> float:
            return max(abs(end) * float(info.eps), float(info.tiny))

        low = lower + gap(lower) if math.isfinite(lower) else None
        high = upper - gap(upper) if math.isfinite(upper) else None
        return x if low is None and high is None else jnp.clip(x, low, high)


def _partial(
    function: Callable[[Components], Array], u: int
) -> Callable[[Components], Array]:
    """The elementwise derivative in one component. Forward mode keeps scalar components scalar."""

    def derivative(theta: Components) -> Array:
        at = as_float(theta[u])
        slope: Array = jax.jvp(
            lambda value: function((*theta[:u], value, *theta[u + 1 :])),
            (at,),
            (jnp.ones_like(at),),
        )[1]
        return slope

    return derivative
