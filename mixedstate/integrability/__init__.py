"""Integrability: valid conditionals do not give the joint density a finite integral.

A family states its sufficient conditions through `Couplings`. They are ordinary array
code, so that the same lines judge a model in NumPy and constrain a fit under `jit`.
"""

from mixedstate.integrability.condition import Condition
from mixedstate.integrability.couplings import Contribution, Couplings

__all__ = ["Condition", "Contribution", "Couplings"]
