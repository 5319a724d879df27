"""What a user may choose about a fit."""

import dataclasses

import numpy as np
import optax

from mixedstate.errors import DataError
from mixedstate.inference.fitting.adapter import constrained
from mixedstate.inference.fitting.optimise import newton


@dataclasses.dataclass(frozen=True)
class Settings:
    """What `fit` passes to every engine."""

    optimizer: optax.GradientTransformation | None = None
    max_steps: int | None = None
    ridge: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.ridge < np.inf or (
            self.max_steps is not None and self.max_steps < 1
        ):
            raise DataError(
                f"need ridge ≥ 0 and max_steps ≥ 1, not {self.ridge} and {self.max_steps}"
            )

    def optimiser(self, rate: float = 1.0) -> optax.GradientTransformationExtraArgs:
        """The step that the loop takes."""
        return newton(rate) if self.optimizer is None else constrained(self.optimizer)

    @property
    def steps(self) -> int:
        """The most steps that a deterministic fit takes."""
        return self.max_steps or (100 if self.optimizer is None else 2000)
