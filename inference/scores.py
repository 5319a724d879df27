"""Working on normal scores, for a family whose transform is dear to evaluate.

Engines evaluate each value's statistics once for every neighbour that it has. So they
transform the values first, and work with the plain family. Zero is its own score, so an
atom there stays one.
"""

from mixedstate.families.base import AbstractFamily
from mixedstate.families.mixed import MixedState
from mixedstate.families.normal_score import NormalScore
from mixedstate.families.transformed import Transformed


def split_scores(family: AbstractFamily) -> tuple[AbstractFamily, NormalScore | None]:
    """The family of the scores and their transform; or the family itself, and None."""
    law = family
    if isinstance(family, MixedState) and family.atoms == (0.0,):
        law = family.continuous
    if not isinstance(law, Transformed) or not isinstance(law.transform, NormalScore):
        return family, None
    if isinstance(family, MixedState):
        return MixedState(law.base), law.transform
    return law.base, law.transform
