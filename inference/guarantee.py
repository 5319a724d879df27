"""What an engine promises."""

import enum
from typing import Protocol, runtime_checkable


class Guarantee(enum.Enum):
    """The promise that `testing.check_engine` holds an engine to."""

    EXACT = "exact"
    """The true answer, up to rounding; for a sampler, independent draws."""
    EXACT_ON_TREES = "exact on trees"
    """The true answer where the graph has no cycle, and an approximation elsewhere."""
    CONSISTENT = "consistent"
    """The true answer in the limit of many sweeps or much data."""
    BOUND = "a bound"
    """Marginals whose free energy is a lower bound on log Z."""
    MONOTONE = "monotone"
    """A state whose energy is no higher than that of the start."""


@runtime_checkable
class Engine(Protocol):
    """What every engine has. It adds one method for each verb that it serves."""

    @property
    def guarantee(self) -> Guarantee:
        """What the engine promises."""
