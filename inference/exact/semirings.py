"""Tables over a few sites, and the three arithmetics in which they are combined."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mixedstate.arrays import Host

# The product of two weights above this is still a normal number in float64.
_SMALLEST_WEIGHT = 1e-150


class Underflow(Exception):
    """Plain weights cannot hold a table, so logarithms are needed."""


class Factor(NamedTuple):
    """A table with one axis for each site of its scope, times exp(log_scale)."""

    scope: tuple[int, ...]
    values: Float[Host, "..."]
    log_scale: float = 0.0

    def grouped(self, *groups: Sequence[int]) -> Float[Host, "..."]:
        """The values with one axis for each group of sites."""
        axes = [[self.scope.index(site) for site in group] for group in groups]
        sizes = [math.prod(self.values.shape[a] for a in group) for group in axes]
        order = [axis for group in axes for axis in group]
        return self.values.transpose(order).reshape(sizes)


@dataclasses.dataclass(frozen=True)
class Semiring:
    """How two weights are multiplied, and how alternatives are added."""

    multiply: np.ufunc
    add: np.ufunc

    @property
    def is_logarithmic(self) -> bool:
        """Whether the values are logarithms of weights."""
        return self.multiply is np.add

    def from_log(self, scope: tuple[int, ...], log_weights: Host) -> Factor:
        """A factor with these log weights."""
        top = log_weights.max()
        if self.is_logarithmic or top == -np.inf:
            values = log_weights if self.is_logarithmic else np.exp(log_weights)
            return Factor(scope, np.asarray(values))
        lowest = log_weights.min(where=log_weights > -np.inf, initial=top)
        if lowest - top < math.log(_SMALLEST_WEIGHT):
            raise Underflow
        return Factor(scope, np.asarray(np.exp(log_weights - top)), float(top))

    def to_log(self, values: Host) -> Host:
        """The log weights of some values."""
        if self.is_logarithmic:
            return values
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(values))

    def contract(self, left: Factor, right: Factor, keep: Collection[int]) -> Factor:
        """The product of two factors, added up over the sites that are not kept."""
        if left.values.size > right.values.size:
            left, right = right, left
        small = self._added_up(left, {*keep, *right.scope})
        large = self._added_up(right, {*keep, *left.scope})
        shared = [site for site in large.scope if site in small.scope]
        batch = [site for site in shared if site in keep]
        summed = [site for site in shared if site not in keep]
        rows = [site for site in small.scope if site not in shared]
        columns = [site for site in large.scope if site not in shared]

        # NumPy is fast only along a long last axis, so the larger group goes there.
        if len(batch) > len(columns):
            scope = (*rows, *columns, *batch)
            values = self._sum_of_products(
                small.grouped(summed, rows, [], batch),
                large.grouped(summed, [], columns, batch),
            )
        elif self.is_logarithmic or not summed:
            scope = (*batch, *rows, *columns)
            values = self._sum_of_products(
                small.grouped(summed, batch, rows, []),
                large.grouped(summed, batch, [], columns),
            )
        else:
            scope = (*batch, *rows, *columns)
            matrices = large.grouped(batch, columns, summed).swapaxes(1, 2)
            values = small.grouped(batch, rows, summed) @ matrices

        n_states = max((*left.values.shape, *right.values.shape), default=1)
        values = values.reshape((n_states,) * len(scope))
        return self._rescaled(Factor(scope, values, left.log_scale + right.log_scale))

    def _sum_of_products(self, first: Host, second: Host) -> Host:
        """Σₖ first[k] · second[k]."""
        first = np.ascontiguousarray(first)
        second = np.ascontiguousarray(second)
        total: Host = self.multiply(first[0], second[0])
        for k in range(1, len(first)):
            self.add(total, self.multiply(first[k], second[k]), out=total)
        return total

    def _added_up(self, factor: Factor, keep: Collection[int]) -> Factor:
        """A factor without the sites that are not kept."""
        kept = [site for site in factor.scope if site in keep]
        dropped = [site for site in factor.scope if site not in keep]
        if not dropped:
            return factor
        values = self.add.reduce(factor.grouped(dropped, kept), axis=0)
        shape = factor.values.shape[: len(kept)]
        return Factor(tuple(kept), values.reshape(shape), factor.log_scale)

    def _rescaled(self, factor: Factor) -> Factor:
        """The same factor with a largest weight of one. Its values change in place."""
        values = factor.values
        if self.is_logarithmic or (top := values.max()) == 0:
            return factor
        values *= 1 / top
        lowest = values.min()
        if lowest == 0:
            lowest = values.min(where=values > 0, initial=1)
        if lowest < _SMALLEST_WEIGHT:
            raise Underflow
        return factor._replace(log_scale=factor.log_scale + math.log(top))


SUM_PRODUCT = Semiring(np.multiply, np.add)
"""Plain weights, which are fastest."""
LOG_SUM = Semiring(np.add, np.logaddexp)
"""Their logarithms, for couplings of any strength."""
MAX_SUM = Semiring(np.add, np.maximum)
"""The weight of the best configuration in place of the total."""
