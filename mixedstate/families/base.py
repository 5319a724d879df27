"""What a family is: the law of one site, in exponential form."""

import abc
import math
from collections.abc import Callable
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mixedstate.arrays import (
    AnyArray,
    Components,
    Data,
    Host,
    Numeric,
    SameArray,
    Shape,
    as_float,
    namespace,
)
from mixedstate.errors import ModelError
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise

StatisticPair: TypeAlias = tuple[str, str]
Interval: TypeAlias = tuple[float, float]
Values: TypeAlias = Float[Array, "..."]
"""The values of any number of sites, with axes (*sites, *event)."""
PerSite: TypeAlias = Float[Array, "..."]
"""One number for each site, or a scalar that serves them all."""
Statistics: TypeAlias = tuple[PerSite, ...]
"""S(x), with one array for each statistic."""

REAL_LINE: Interval = (-math.inf, math.inf)
NON_POSITIVE: Interval = (-math.inf, 0.0)


class AbstractFamily(eqx.Module):
    """A law with density exp(θ·S(x) − Ψ(θ)) relative to a base measure.

    Statistics and parameters are tuples with one array per component, and every method
    acts elementwise. To define a new law, subclass `AbstractContinuous`.

    A subclass may supply each of the properties below as a class constant, as a
    property, or as a field that has a default.
    """

    @property
    @abc.abstractmethod
    def names(self) -> tuple[str, ...]:
        """The name of each statistic. Terms refer to statistics by these."""

    @property
    def positive(self) -> tuple[str, ...]:
        """The statistics whose parameters must be positive."""
        return ()

    @property
    def indicators(self) -> tuple[str, ...]:
        """The statistics that only take the values 0 and 1."""
        return ()

    @property
    def degrees(self) -> tuple[int, ...] | None:
        """Optionally, the power of the unit of x that each statistic carries.

        Declare them for a law whose log-normaliser only gains a constant when that
        unit changes. Fits then standardise the data.
        """
        return None

    @property
    def event_shape(self) -> Shape:
        """The shape of the value at one site."""
        return ()

    @property
    def vacant(self) -> float:
        """The value that absent sites hold. Its `site_statistics` are all zero."""
        return math.nan

    @abc.abstractmethod
    def statistics(self, x: Values) -> Statistics:
        """The sufficient statistics S(x)."""

    @abc.abstractmethod
    def log_normalizer(self, theta: Components) -> PerSite:
        """Ψ(θ). It is NaN or infinite outside the domain of θ."""

    @abc.abstractmethod
    def contains(self, x: AnyArray) -> Bool[AnyArray, "..."]:
        """Whether each value is in the support. A NumPy array stays on the host."""

    @abc.abstractmethod
    def sample(self, noise: Noise, theta: Components) -> Values:
        """One draw for each site of `noise`."""

    def relax(
        self, noise: Noise, theta: Components, x: Values, strength: float
    ) -> tuple[Values, Values]:
        """A fresh draw, and an over-relaxed move from x.

        The move keeps the law, but tends to land on the far side of the mean. Such
        moves cross smooth fields much faster than fresh draws do. Defining one is
        optional.
        """
        fresh = self.sample(noise, theta)
        return fresh, fresh

    def log_base_measure(self, x: Values) -> PerSite | float:
        """log k(x), the part of the log density that has no parameter."""
        return 0.0

    def conditions(self, joint: Couplings) -> list[Condition] | None:
        """Conditions that together make a joint density integrable, if any is known."""
        return None

    def couplings(self) -> dict[StatisticPair, Interval]:
        """The pairs of statistics that a default model couples, with their ranges."""
        return {(name, name): REAL_LINE for name in self.indicators}

    def squares(self) -> dict[str, StatisticPair]:
        """For a law that is Gaussian in some statistics, how the others are made.

        Each entry names a statistic, and the two of which it is minus the product.
        Fits then centre the data, and least squares can fit the law. A subclass
        inherits this declaration, so one that changes its statistics or its support
        must override it too.
        """
        return {}

    @property
    def is_calibrated(self) -> bool:
        """False if the family has a part that `fit` must first learn from the data."""
        return True

    def calibrated(self, x: Host) -> "AbstractFamily":
        """The family with that part learnt from some values, which may be NaN."""
        return self

    def typical(self) -> tuple[float, ...]:
        """A valid parameter for values of about unit size, where fits start."""
        degrees = self.degrees or (1,) * len(self.names)
        theta = [0.0] * len(self.names)
        for u, name in enumerate(self.names):
            if name in self.positive:
                theta[u] = 1 / degrees[u]
        return tuple(theta)

    def unit_shift(self, log_unit: float) -> tuple[float, ...]:
        """What θ gains, besides its powers of the unit, when x is divided by a unit."""
        return (0.0,) * len(self.names)

    def index(self, name: str) -> int:
        """The position of a statistic."""
        names = self.names
        if name not in names:
            raise ModelError(
                f"{type(self).__name__} has no statistic {name!r}; it has {list(names)}"
            )
        return names.index(name)

    def site_statistics(self, x: Values) -> Statistics:
        """S(x), and zeros where a site holds the vacant value."""
        if not math.isnan(self.vacant):
            return self.statistics(x)
        vacant = jnp.isnan(x).any(self.event_axes)
        return tuple(jnp.where(vacant, 0, s) for s in self.statistics(x))

    @property
    def event_axes(self) -> tuple[int, ...]:
        """The trailing axes of a field that lie within one site."""
        return tuple(range(-len(self.event_shape), 0))

    def per_event(self, array: SameArray) -> SameArray:
        """Add axes to a per-site array so that it broadcasts against values."""
        return array.reshape(array.shape + (1,) * len(self.event_shape))

    def output(self, x: Values) -> Array:
        """A field as users receive it. Engines hold every field as floats."""
        return x

    def log_prob(self, x: Data, theta: Components) -> PerSite:
        """The log density of x, or its log probability at an atom.

        It is −∞ outside the support.
        """
        values = as_float(x)
        supported = self.contains(values)
        linear: Numeric = 0.0
        for parameter, statistic in zip(theta, self.statistics(values)):
            # S is the gradient in θ, and it may be NaN outside the support.
            linear = linear + parameter * jnp.where(supported, statistic, 0)
        log_prob = linear + self.log_base_measure(values) - self.log_normalizer(theta)
        return jnp.where(supported, log_prob, -jnp.inf)

    def mean(self, theta: Components) -> tuple[PerSite, ...]:
        """E[S] = ∇Ψ."""
        return tuple(_partial(self.log_normalizer, u)(theta) for u in range(len(theta)))

    def fisher(self, theta: Components) -> tuple[tuple[PerSite, ...], ...]:
        """Cov[S] = ∇²Ψ, as a tuple of rows."""
        rows: list[tuple[PerSite, ...]] = []
        for u in range(len(theta)):
            slope = _partial(self.log_normalizer, u)
            # The matrix is symmetric, so the rows above hold the start of this one.
            before = [row[u] for row in rows]
            rest = [_partial(slope, v)(theta) for v in range(u, len(theta))]
            rows.append((*before, *rest))
        return tuple(rows)


class AbstractContinuous(AbstractFamily):
    """A continuous exponential family on an interval.

    A subclass sets `names`, `support` and `positive`, and defines `statistics`,
    `log_normalizer` and `sample`. It also defines `log_base_measure`, unless the base
    measure is plain length.
    """

    @property
    @abc.abstractmethod
    def support(self) -> Interval:
        """The open interval that holds the values, or each coordinate of them."""

    def contains(self, x: AnyArray) -> Bool[AnyArray, "..."]:
        lower, upper = self.support
        inside: AnyArray = (x > lower) & (x < upper)
        if self.event_shape:
            inside = namespace(x).all(inside, self.event_axes)
        return inside

    @property
    def untransformed(self) -> "AbstractContinuous":
        """The family without any change of variable, which has the same Ψ."""
        return self

    @property
    def interior(self) -> float:
        """A value in the support, which stands in for atoms while S is computed."""
        lower, upper = self.support
        if math.isfinite(lower) and math.isfinite(upper):
            return (lower + upper) / 2
        if math.isfinite(lower):
            return lower + 1.0
        return min(upper - 1.0, 0.0)

    def inside(self, x: Values) -> Values:
        """Move a draw that rounding put on an end of the support to just within it."""
        lower, upper = self.support
        info = np.finfo(x.dtype)

        def gap(end: float) -> float:
            return max(abs(end) * float(info.eps), float(info.tiny))

        if math.isfinite(lower):
            x = jnp.maximum(x, lower + gap(lower))
        if math.isfinite(upper):
            x = jnp.minimum(x, upper - gap(upper))
        return x


def _partial(
    function: Callable[[Components], PerSite], u: int
) -> Callable[[Components], PerSite]:
    """The elementwise derivative of a function of θ in component u.

    It uses forward mode, which keeps a scalar component scalar.
    """

    def derivative(theta: Components) -> PerSite:
        def of_component(value: PerSite) -> PerSite:
            return function((*theta[:u], value, *theta[u + 1 :]))

        at = as_float(theta[u])
        _, slope = jax.jvp(of_component, (at,), (jnp.ones_like(at),))
        return jnp.asarray(slope)

    return derivative
