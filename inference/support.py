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


def off_atoms(family: AbstractFamily) -> AbstractFamily:
    """The family itself, or the law of a mixed state off its atoms."""
    return family.continuous if isinstance(family, MixedState) else family


def is_discrete(family: AbstractFamily) -> bool:
    """Whether the values off any atoms are whole numbers, and not labels."""
    return not isinstance(off_atoms(family), AbstractContinuous | AbstractFinite)


def whole_numbers(family: AbstractFamily) -> Float[Host, " values"]:
    """The values of a discrete family off any atom, up to a great distance from 0."""
    candidates = np.arange(-_DISCRETE_REACH, _DISCRETE_REACH + 1, dtype=float)
    if not family.event_shape:
        values: Host = candidates[np.asarray(off_atoms(family).contains(candidates))]
        if len(values):
            return values
    raise ModelError(
        f"{type(family).__name__} is neither an AbstractContinuous nor a law on whole "
        "numbers, so there is no rule that sums over its values"
    )


def continuous_part(family: AbstractFamily) -> AbstractContinuous:
    """The law off any atoms, which must be continuous."""
    law = off_atoms(family)
    assert isinstance(law, AbstractContinuous)
    return law
