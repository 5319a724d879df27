"""Families on whole numbers, and their parts above zero."""

import abc
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from mixedstate.arrays import AnyArray, Components, Numeric, namespace
from mixedstate.elementary import expm1
from mixedstate.errors import ModelError
from mixedstate.families.base import (
    AbstractFamily,
    Interval,
    PerSite,
    StatisticPair,
    Statistics,
    Values,
)
from mixedstate.integrability import Condition, Couplings
from mixedstate.noise import Noise

# Below this chance of passing zero, and of passing 1 given that, two counts make a sum.
_RARE = 1e-4
# The search for a draw above zero gives up at this count.
_LONGEST_SEARCH = 2**16
# It also ends once only this share of its level is left, and a count is this unlikely.
_ROUNDING = 1e-2
_NEGLIGIBLE = 1e-9


class AbstractCounts(AbstractFamily):
    """An exponential family on 0, 1, 2, …, up to `most` if that is finite.

    A subclass defines `names`, `statistics`, `log_base_measure`, `log_normalizer` and
    `sample`. `MixedState` then makes a hurdle model of it.
    """

    @property
    def most(self) -> Numeric:
        """The largest count."""
        return math.inf

    @abc.abstractmethod
    def log_base_measure(self, x: Values) -> PerSite | float:
        """log k(x), the part of the log probability that has no parameter."""

    def contains(self, x: AnyArray) -> Bool[AnyArray, "..."]:
        xp = namespace(x)
        inside: AnyArray = xp.isfinite(x) & (x >= 0) & (x <= self.most)
        is_whole: AnyArray = x == xp.floor(x)
        return inside & is_whole

    def sample_above_zero(self, noise: Noise, theta: Components) -> Values:
        """A draw given that it is not zero. Override this to make hurdles faster."""
        return _by_search(ZeroTruncated(self), noise, theta)


class ZeroTruncated(AbstractFamily):
    """A family on whole numbers from zero up, given that the value is not zero."""

    base: AbstractFamily

    def __check_init__(self) -> None:
        with jax.ensure_compile_time_eval():
            has = np.asarray(self.base.contains(np.array([-1, 0, 0.5, 2]))).tolist()
        if has != [False, True, False, True]:
            raise ModelError(
                "a hurdle needs a family on the counts from 0 to at least 2, and "
                f"{type(self.base).__name__} is not one"
            )

    @property
    def names(self) -> tuple[str, ...]:
        return self.base.names

    @property
    def positive(self) -> tuple[str, ...]:
        return self.base.positive

    @property
    def interior(self) -> float:
        """A value in the support, which stands in for the atom while S is computed."""
        return 1.0

    @property
    def untransformed(self) -> "ZeroTruncated":
        """The family itself, as counts have no change of variable."""
        return self

    def contains(self, x: AnyArray) -> Bool[AnyArray, "..."]:
        return self.base.contains(x) & (x > 0)

    def statistics(self, x: Values) -> Statistics:
        return self.base.statistics(x)

    def log_base_measure(self, x: Values) -> PerSite | float:
        return self.base.log_base_measure(x)

    def log_normalizer(self, theta: Components) -> PerSite:
        whole = self.base.log_normalizer(theta)
        zero, one, two = (self._log_weight(n, theta, whole.dtype) for n in range(3))
        # Where hardly any count passes 1, the whole less zero would lose its digits.
        is_rare = (whole - zero < _RARE) & (two - one < math.log(_RARE))
        from_first_two = one + jnp.exp(jnp.where(is_rare, two - one, 0))
        log_chance_of_zero = jnp.where(is_rare, -1, zero - whole)
        from_whole = whole + jnp.log(-expm1(log_chance_of_zero))
        return jnp.where(is_rare, from_first_two, from_whole)

    def _log_weight(self, count: int, theta: Components, dtype: DTypeLike) -> PerSite:
        """The log of a count's unnormalised probability."""
        x = jnp.asarray(count, dtype)
        log_base_measure = self.base.log_base_measure(x)
        total = jnp.where(self.base.contains(x), log_base_measure, -jnp.inf)
        for parameter, statistic in zip(theta, self.base.statistics(x)):
            total = total + parameter * statistic
        return total.astype(dtype)

    def sample(self, noise: Noise, theta: Components) -> Values:
        if isinstance(self.base, AbstractCounts):
            return self.base.sample_above_zero(noise, theta)
        return _by_search(self, noise, theta)

    def typical(self) -> tuple[float, ...]:
        return self.base.typical()

    def couplings(self) -> dict[StatisticPair, Interval]:
        return self.base.couplings()

    def conditions(self, joint: Couplings) -> list[Condition] | None:
        return self.base.conditions(joint)


class _Search(NamedTuple):
    """The count that is on offer, what is left of each site's level, and its draw."""

    candidate: Float[Array, ""]
    remaining: Float[Array, "*sites"]
    draws: Float[Array, "*sites"]


def _by_search(law: ZeroTruncated, noise: Noise, theta: Components) -> Values:
    """Invert the distribution function, by adding up probabilities from 1 on."""

    def unfinished(search: _Search) -> Array:
        candidate = search.candidate
        is_on_offer = law.contains(candidate) & (candidate < _LONGEST_SEARCH)
        return jnp.asarray(is_on_offer & (search.remaining > 0).any())

    def offer(search: _Search) -> _Search:
        chance = jnp.exp(law.log_prob(search.candidate, theta)).astype(noise.dtype)
        draws = jnp.where(search.remaining > 0, search.candidate, search.draws)
        # What rounding leaves of a level must not run off into the tail.
        is_nearly_spent = search.remaining < _ROUNDING * levels
        is_spent = is_nearly_spent & (chance < _NEGLIGIBLE)
        remaining = jnp.where(is_spent, 0, search.remaining - chance)
        return _Search(search.candidate + 1, remaining, draws)

    levels = noise.uniform()
    start = _Search(jnp.ones((), noise.dtype), levels, jnp.ones_like(levels))
    return lax.while_loop(unfinished, offer, start).draws
