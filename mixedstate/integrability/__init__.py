"""Integrability: valid conditionals do not guarantee that the joint density has a finite integral."""

from mixedstate.integrability.couplings import Couplings
from mixedstate.integrability.linear import Condition
from mixedstate.integrability.verdict import Integrability, check_integrability, conditions_of

__all__ = ["Condition", "Couplings", "Integrability", "check_integrability", "conditions_of"]
