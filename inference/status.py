"""How an iteration ended."""

import enum
from typing import Any

from mixedstate.arrays import AnyArray


class Status(enum.StrEnum):
    """How an iteration ended.

    Under `jit` or `vmap` a status is an array of codes, which compares with these.
    """

    CONVERGED = "converged"
    STOPPED = "stopped before converging"
    FAILED = "failed"
    """There is no answer. Outside `jit`, an error says why."""
    APPROXIMATE = "approximate"
    """The iteration converged, to an approximation whose error is not known."""

    @property
    def code(self) -> int:
        """The number that stands for this status in an array."""
        return list(Status).index(self)

    # NumPy leaves a comparison to an operand that sets this.
    __array_ufunc__ = None
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> Any:
        if isinstance(other, AnyArray):
            return other == self.code
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        if isinstance(other, AnyArray):
            return other != self.code
        return super().__ne__(other)
