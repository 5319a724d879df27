"""One sufficient condition for integrability."""

import dataclasses
from typing import Literal

from jaxtyping import Bool, Float

from mixedstate.arrays import AnyArray, Numeric, namespace


@dataclasses.dataclass(frozen=True)
class Condition:
    """The requirement that `bound` exceeds `load` in every entry.

    Their difference must be concave in the model's values, so that a fit can replace
    the condition by planes that touch it.

    Attributes:
        description: The requirement in words.
        bound: The side that must be larger.
        load: The side that must be smaller. The two broadcast together.
        strict: If false, they may also be equal.
        linear: Whether both sides are linear in the values, so that one plane for
            each entry is enough.
        entries: What the entries stand for, if a message can point at one.
        unless: Another condition, which is also sufficient if it holds throughout.
    """

    description: str
    bound: Numeric
    load: Numeric
    strict: bool = True
    linear: bool = False
    entries: Literal["sites", "edges"] | None = None
    unless: "Condition | None" = None

    def sides(self) -> tuple[Float[AnyArray, " entries"], Float[AnyArray, " entries"]]:
        """The bound and the load, flattened to one length."""
        xp = namespace(self.bound, self.load)
        bound, load = xp.broadcast_arrays(self.bound, self.load)
        return bound.ravel(), load.ravel()

    def slack(self, margin: float = 0.0) -> Float[AnyArray, " entries"]:
        """The bound less the load, after a strict bound loses the share `margin`."""
        bound, load = self.sides()
        if self.strict:
            bound = (1 - margin) * bound
        return bound - load

    def violated(self, margin: float = 0.0) -> Bool[AnyArray, " entries"]:
        """Which entries fail, with that margin."""
        slack = self.slack(margin)
        # Written as "does not hold", so that NaN fails.
        failing = ~(slack > 0) if self.strict else ~(slack >= 0)
        if self.unless is not None:
            failing = failing & self.unless.violated(margin).any()
        return failing
