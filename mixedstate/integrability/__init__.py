"""Integrability: valid conditionals do not guarantee that the joint density has a finite integral."""

from mixedstate.integrability.couplings import Couplings
from mixedstate.integrability.linear import Condition

__all__ = ["Condition", "Couplings"]
