"""The 11-parameter motion-texture model of Crivelli et al. (2013)."""

import math
from collections.abc import Sequence

from mixedstate.arrays import Numeric
from mixedstate.errors import ModelError
from mixedstate.families.gaussian import Gaussian
from mixedstate.families.mixed import MixedState
from mixedstate.graphs.lattice import Lattice
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm, SiteTerm, Term

DIRECTIONS = {"H": (0, 1), "V": (1, 0), "D": (1, 1), "AD": (1, -1)}


def MotionTexture(
    a: Numeric = None,
    b: Numeric = None,
    c: Numeric = None,
    d: Sequence[Numeric] | None = None,
    h: Sequence[Numeric] | None = None,
    *,
    periodic: bool = False,
    mask: Numeric = None,
) -> AutoModel:
    """A mixed Gaussian field on eight neighbours. With s = 1[x ≠ 0], its log density is

        Σᵢ (a·sᵢ − b·xᵢ² + c·xᵢ) + Σₖ Σᵢ (dₖ·sᵢ·sᵢ₊ₖ + hₖ·xᵢ·xᵢ₊ₖ) − log Z.

    Fits keep every h ≥ 0, and then the model is integrable at all sizes exactly when b > Σ h.

    Args:
        a: Favours motion over stillness.
        b: Half the precision of a moving site, given its neighbours.
        c: Shifts the mean motion.
        d: How much moving sites attract each other: horizontal, vertical, diagonal, antidiagonal.
        h: How much neighbours' motions agree, in the same order.
        periodic: Whether the lattice wraps around.
        mask: True where a site exists.
    """
    for name, values in (("d", d), ("h", h)):
        if values is not None and (
            not hasattr(values, "__len__") or len(values) != len(DIRECTIONS)
        ):
            raise ModelError(
                f"{name} needs four values, ordered H, V, D, AD, not {values!r}"
            )
    terms: list[Term] = [
        SiteTerm("a", "s", a),
        SiteTerm("b", "-x^2", b),
        SiteTerm("c", "x", c),
    ]
    for k, (label, offset) in enumerate(DIRECTIONS.items()):
        d_k, h_k = (None if values is None else values[k] for values in (d, h))
        terms.append(EdgeTerm(f"d_{label}", ("s", "s"), d_k, offsets=[offset]))
        terms.append(
            EdgeTerm(
                f"h_{label}", ("x", "x"), h_k, offsets=[offset], bounds=(0, math.inf)
            )
        )
    lattice = Lattice(list(DIRECTIONS.values()), periodic=periodic, mask=mask)
    return AutoModel(MixedState(Gaussian()), lattice, terms, name="MotionTexture")
