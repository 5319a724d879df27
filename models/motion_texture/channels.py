"""The channels of the video tasks: each is a field of the motion, and its model."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

import numpy as np

from mixedstate.arrays import Host
from mixedstate.families.gaussian import Gaussian
from mixedstate.families.mixed import MixedState
from mixedstate.graphs.base import Offset
from mixedstate.graphs.lattice import Lattice
from mixedstate.model import AutoModel
from mixedstate.models.motion_texture.model import DIRECTIONS
from mixedstate.models.motion_texture.motion import EARLIER, Motion
from mixedstate.terms import EdgeTerm, SiteTerm, Term


@dataclasses.dataclass(frozen=True, eq=False)
class Channel:
    """One view of the motion, and the model that a texture has in it.

    Attributes:
        name: What the channel is called.
        measure: Gives the field, from the motion of a pair.
        model: The unfitted model of the field.
        weight: How much the channel's log likelihood counts in a segmentation.
        covariates: Gives the weights of the model's terms by name, or None for a pair
            that does not have them. The channel is then left out for that pair.
        variance_floor: What a segmentation adds to a class's variance in this channel.
    """

    name: str
    measure: Callable[[Motion], Host]
    model: AutoModel = dataclasses.field(repr=False)
    weight: float | int = 1.0
    covariates: Callable[[Motion], Mapping[str, Host] | None] | None = None
    variance_floor: float | int = 1e-4


NEAR = tuple(DIRECTIONS.values())
CROSS = (*NEAR, (0, 2), (2, 0))
WIDE = (*CROSS, (1, 2), (2, 1), (1, -2), (2, -1), (2, 2), (2, -2))

_GAUSSIAN_TERMS: tuple[Term, ...] = (SiteTerm("b", "-x^2"), SiteTerm("c", "x"))
_ATOM_TERM = SiteTerm("a", "s")
_COUPLINGS: dict[Offset, Term] = {
    offset: EdgeTerm(f"h{offset}", ("x", "x"), offsets=[offset]) for offset in WIDE
}


def gaussian_field(offsets: Sequence[Offset]) -> AutoModel:
    """A Gaussian field with a coupling for each offset, mirrored at the border."""
    terms = [*_GAUSSIAN_TERMS, *(_COUPLINGS[offset] for offset in offsets)]
    # A lattice needs offsets, even if no term couples along them.
    return AutoModel(Gaussian(), Lattice(offsets or NEAR, reflect=True), terms)


def mixed_field(offsets: Sequence[Offset], *more: Term) -> AutoModel:
    """The same with an atom at zero, and any further terms."""
    couplings = [_COUPLINGS[offset] for offset in offsets]
    terms = [_ATOM_TERM, *_GAUSSIAN_TERMS, *couplings, *more]
    lattice = Lattice(offsets or NEAR, reflect=True)
    return AutoModel(MixedState(Gaussian()), lattice, terms)


_MIXED_NEAR = mixed_field(NEAR)
_MIXED_CROSS = mixed_field(CROSS)
_MIXED_WIDE = mixed_field(WIDE)
_GAUSSIAN_NEAR = gaussian_field(NEAR)
_GAUSSIAN_CROSS = gaussian_field(CROSS)
# Independent sites. A smooth field's couplings hide its level, which this one keeps.
_LEVEL = gaussian_field(())
# The weights only mark these terms as covariates; each pair brings its own.
_EARLIER_TERMS = [SiteTerm(name, "x", weight=np.ones((1, 1))) for name in EARLIER]
_PERSISTENCE = mixed_field((), *_EARLIER_TERMS)


def _none_after_the_first(motion: Motion) -> dict[str, Host] | None:
    """The covariates of a channel that needs none, but does need a past."""
    return {} if motion.has_past else None


NORMAL = "normal"
"""The name of the channel of normal flow."""

SEGMENTATION = (
    Channel("pattern", attrgetter("pattern"), _MIXED_WIDE, 1.0),
    Channel(NORMAL, attrgetter("normal"), _MIXED_NEAR, 0.5),
    Channel("down", attrgetter("down"), _GAUSSIAN_NEAR, 0.12),
    Channel("right", attrgetter("right"), _GAUSSIAN_NEAR, 0.12),
    Channel("level of down", attrgetter("down"), _LEVEL, 0.12),
    Channel("level of right", attrgetter("right"), _LEVEL, 0.06),
    Channel("level of strength", attrgetter("strength"), _LEVEL, 0.08),
    Channel("level of speed", attrgetter("speed"), _LEVEL, 0.04),
    # This field is constant in clear motion, so a class needs a spread of its own.
    Channel(
        "lasting change",
        attrgetter("lasting"),
        _LEVEL,
        0.3,
        _none_after_the_first,
        variance_floor=0.2,
    ),
    Channel(
        "persistence", attrgetter("pattern"), _PERSISTENCE, 0.5, attrgetter("earlier")
    ),
)
"""The channels that tell the textures within a clip apart."""

APPEARANCE = (
    Channel("brightness", attrgetter("brightness"), _LEVEL, 0.25, variance_floor=0.02),
    Channel("detail", attrgetter("detail"), _LEVEL, 0.1, variance_floor=0.02),
)
"""The channels that are added once a user has pointed at examples."""

DESCRIPTORS = (
    Channel("pattern", attrgetter("pattern"), _MIXED_CROSS),
    Channel("difference", attrgetter("difference"), _MIXED_NEAR),
    Channel(NORMAL, attrgetter("normal"), _MIXED_NEAR),
    Channel("right", attrgetter("right"), _GAUSSIAN_NEAR),
    Channel("down", attrgetter("down"), _GAUSSIAN_NEAR),
    Channel("coherence", attrgetter("coherence"), _LEVEL),
    Channel("strength", attrgetter("strength"), _GAUSSIAN_CROSS),
    Channel("speed", attrgetter("speed"), _GAUSSIAN_CROSS),
    Channel("bursts", attrgetter("bursts"), _GAUSSIAN_NEAR),
)
"""The channels of recognition and of changes. Saved recognisers depend on them."""
