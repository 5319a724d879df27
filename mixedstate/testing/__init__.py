"""Property-based checks of families, models and engines. They need the `testing` extra (Hypothesis)."""

from typing import TYPE_CHECKING

from mixedstate import _lazy

if TYPE_CHECKING:
    from mixedstate.testing import claims, strategies
    from mixedstate.testing.engine_laws import check_engine
    from mixedstate.testing.family_laws import check_family
    from mixedstate.testing.laws import LawViolation
    from mixedstate.testing.model_laws import check_model

__all__ = ["LawViolation", "check_engine", "check_family", "check_model", "claims", "strategies"]

__getattr__, __dir__ = _lazy.attach(__name__)
