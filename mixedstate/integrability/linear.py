"""Values that carry their exact dependence on a model's free parameters."""

import dataclasses
from typing import Any

import numpy as np

from mixedstate.arrays import Host, Numeric


@dataclasses.dataclass(frozen=True, slots=True)
class Linear:
    """The vector `matrix @ point`, where `point` is the free parameters followed by a 1.

    `minimum` keeps the piece that is active at the point. A concave expression therefore ends as a
    plane that touches it there and lies above it elsewhere, which a fit can use as a constraint.
    """

    matrix: Any
    """A NumPy array, or a SciPy sparse array when there are many parameters."""
    point: Host

    @property
    def value(self) -> Host:
        """The vector itself."""
        return np.asarray(self.matrix @ self.point)

    def __add__(self, other: "Linear") -> "Linear":
        return Linear(self.matrix + other.matrix, self.point)

    def __sub__(self, other: "Linear") -> "Linear":
        return Linear(self.matrix - other.matrix, self.point)

    def __mul__(self, factor: Numeric) -> "Linear":
        """Scale by a number, or by one number for each entry."""
        return Linear(
            self.matrix * (factor[:, None] if np.ndim(factor) else factor), self.point
        )

    def mixed(self, weights: Any) -> "Linear":
        """The product `weights @ self`."""
        if not isinstance(self.matrix, np.ndarray):
            weights = type(self.matrix.tocsr())(weights)
        return Linear(weights @ self.matrix, self.point)

    def minimum(self, other: "Linear") -> "Linear":
        """The smaller of each pair of entries; ties go to `self`."""
        keep = self.value <= other.value
        return self * keep + other * ~keep

    def negative_part(self) -> "Linear":
        """min(self, 0)."""
        return self * (self.value < 0)

    def magnitude(self) -> "Linear":
        """The absolute value."""
        return self * np.where(self.value < 0, -1.0, 1.0)


@dataclasses.dataclass(frozen=True, slots=True)
class Condition:
    """The requirement that `bound` exceeds `load` in every entry, or only reaches it if not `strict`."""

    description: str
    bound: Linear
    load: Linear
    strict: bool = True

    def violated(self, slack: float = 0.0) -> Host:
        """Which entries fail, when a strict bound is first reduced by the share `slack`."""
        bound, load = self.bound.value, self.load.value
        return np.asarray(
            ~((1 - slack) * bound > load if self.strict else bound >= load)
        )
