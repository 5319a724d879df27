"""What a user may choose about any fit."""

import dataclasses
import math

import optax

from mixedstate.errors import DataError, ModelError
from mixedstate.inference.fitting.optimisers import (
    Newton,
    Optimiser,
    newton,
    preconditioned,
    require_gradients_only,
)
from mixedstate.inference.fitting.robust import Errors

_NEWTON_STEPS = 100
_OTHER_STEPS = 3000


@dataclasses.dataclass(frozen=True)
class Settings:
    """What `fit` passes to every engine.

    Attributes:
        optimizer: The user's optax optimiser, or None for Newton's method.
        max_steps: The most steps to take, or None for the engine's own limit.
        ridge: The precision, in standardised units, of a penalty toward independent
            sites.
        errors: Whether standard errors allow for a wrong model, or trust it, or come
            from the `groups` of the fields.
        by_information: Whether they come from the Hessian alone, as befits a true
            likelihood that is trusted.
    """

    optimizer: Optimiser | None = None
    max_steps: int | None = None
    ridge: float = 0.0
    errors: Errors = "robust"
    by_information: bool = False

    def __post_init__(self) -> None:
        too_few_steps = self.max_steps is not None and self.max_steps < 1
        if too_few_steps or not 0 <= self.ridge < math.inf:
            raise DataError(
                f"need ridge ≥ 0 and max_steps ≥ 1, not {self.ridge} and "
                f"{self.max_steps}"
            )
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise ModelError(
                "optimizer must be an optax optimiser, such as optax.adam(0.05), not "
                f"{self.optimizer!r}"
            )

    @property
    def is_default(self) -> bool:
        """Whether the user has left the optimiser and the number of steps alone."""
        return self.optimizer in (None, newton()) and self.max_steps is None

    @property
    def steps(self) -> int:
        """The most steps that a fit to an exact loss takes."""
        if self.max_steps is not None:
            return self.max_steps
        if self.optimizer in (None, newton()):
            return _NEWTON_STEPS
        return _OTHER_STEPS

    def require_no_loss_needed(self, engine: str) -> None:
        """Raise if the optimiser reads the loss, which the named engine lacks."""
        if self.optimizer is not None and not isinstance(self.optimizer, Newton):
            require_gradients_only(self.optimizer, engine)

    def optimiser(
        self, rate: float = 1.0, noisy: bool = False
    ) -> optax.GradientTransformationExtraArgs:
        """The optimiser, in the form that the solver takes.

        Args:
            rate: The share of Newton's step that is taken by default.
            noisy: Whether gradients are simulated, so that there is no loss to read.
        """
        if self.optimizer in (None, newton()):
            return newton(rate)
        if isinstance(self.optimizer, Newton):
            return self.optimizer
        return preconditioned(self.optimizer, noisy)
