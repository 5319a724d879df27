"""The 11-parameter motion-texture model of Crivelli et al. (2013)."""

import math
from typing import Any

from mixedstate.arrays import Data
from mixedstate.errors import ModelError
from mixedstate.families.gaussian import Gaussian
from mixedstate.families.mixed import MixedState
from mixedstate.graphs.lattice import Lattice
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm, SiteTerm, Term

DIRECTIONS = {"H": (0, 1), "V": (1, 0), "D": (1, 1), "AD": (1, -1)}
_POSITIVE = (0, math.inf)


def MotionTexture(
    a: Data | None = None,
    b: Data | None = None,
    c: Data | None = None,
    d: Data | None = None,
    h: Data | None = None,
    *,
    periodic: bool = False,
    mask: Data | None = None,
) -> AutoModel:
    """A mixed Gaussian field on eight neighbours.

    With s = 1[x ≠ 0], its log density is

        Σᵢ (a·sᵢ − b·xᵢ² + c·xᵢ) + Σₖ Σᵢ (dₖ·sᵢ·sᵢ₊ₖ + hₖ·xᵢ·xᵢ₊ₖ) − log Z.

    Fits keep every h ≥ 0, and then the model is integrable at all sizes exactly when
    b > Σ h.

    Args:
        a: Favours motion over stillness.
        b: Half the precision of a moving site, given its neighbours.
        c: Shifts the mean motion.
        d: How much moving sites attract each other: horizontal, vertical, diagonal and
            antidiagonal.
        h: How much neighbours' motions agree, in the same order.
        periodic: Whether the lattice wraps around.
        mask: True where a site exists.
    """
    terms: list[Term] = [
        SiteTerm("a", "s", a),
        SiteTerm("b", "-x^2", b),
        SiteTerm("c", "x", c),
    ]
    couplings = zip(DIRECTIONS.items(), _by_direction("d", d), _by_direction("h", h))
    for (label, offset), d_k, h_k in couplings:
        terms += [
            EdgeTerm(f"d_{label}", ("s", "s"), d_k, offsets=[offset]),
            EdgeTerm(f"h_{label}", ("x", "x"), h_k, offsets=[offset], bounds=_POSITIVE),
        ]
    lattice = Lattice(list(DIRECTIONS.values()), periodic=periodic, mask=mask)
    return AutoModel(MixedState(Gaussian()), lattice, terms, name="MotionTexture")


def _by_direction(name: str, values: Any) -> list[Data | None]:
    """One value for each direction, which is None while the model is unfitted."""
    if values is None:
        return [None] * len(DIRECTIONS)
    if not hasattr(values, "__len__") or len(values) != len(DIRECTIONS):
        raise ModelError(
            f"{name} needs four values, ordered H, V, D, AD, not {values!r}"
        )
    return [values[k] for k in range(len(DIRECTIONS))]
