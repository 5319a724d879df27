"""Matplotlib figures. Each function draws on the axes that it is given, or on new ones, and returns them."""

from typing import TYPE_CHECKING

from mixedstate import _lazy

if TYPE_CHECKING:
    from mixedstate.plot.fields import comparison, couplings, field, histogram, traces
    from mixedstate.plot.video import changes, flow, overlay

__all__ = ["changes", "comparison", "couplings", "field", "flow", "histogram", "overlay", "traces"]

__getattr__, __dir__ = _lazy.attach(__name__)
