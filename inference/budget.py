"""How much to simulate, given the size of a field."""

import dataclasses
import math

from mixedstate.arrays import Shape


@dataclasses.dataclass(frozen=True)
class Budget:
    """A number of chains or sweeps that falls as the field grows.

    A large field averages over its own sites, so it needs fewer of either.

    Args:
        sites: The target for that number times the number of sites in one field.
        least: The smallest number allowed.
        most: The largest number allowed.
    """

    sites: int
    least: int
    most: int

    def count(self, shape: Shape) -> int:
        """The number for fields of this shape."""
        affordable = self.sites // math.prod(shape)
        return min(max(affordable, self.least), self.most)
