"""Where a family's values lie."""

import numpy as np
from jaxtyping import Float

from mixedstate.arrays import Host
from mixedstate.errors import ModelError
from mixedstate.families.base import AbstractContinuous, AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState

# A discrete family's support is looked for this far on either side of zero.
_DISCRETE_REACH = 2**16


def is_discrete(family: AbstractFamily) -> bool:
    """Whether a family is a user's own, whose base measure is on whole numbers."""
    return not isinstance(family, AbstractContinuous | MixedState | AbstractFinite)


def whole_numbers(family: AbstractFamily) -> Float[Host, " values"]:
    """The values of a discrete family, up to a great distance from zero."""
    candidates = np.arange(-_DISCRETE_REACH, _DISCRETE_REACH + 1, dtype=float)
    if not family.event_shape:
        values: Host = candidates[np.asarray(family.contains(candidates))]
        if len(values):
            return values
    raise ModelError(
        f"{type(family).__name__} is neither an AbstractContinuous nor a law on whole "
        "numbers, so there is no rule that sums over its values"
    )


def continuous_part(family: AbstractFamily) -> AbstractContinuous:
    """The family itself, or the law of a mixed state off its atoms."""
    law = family.continuous if isinstance(family, MixedState) else family
    assert isinstance(law, AbstractContinuous)
    return law
