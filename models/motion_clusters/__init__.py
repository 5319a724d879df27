"""Layers that each move as one, found by EM on a label field (Rennie 2005)."""

from typing import TYPE_CHECKING

from mixedstate import _lazy

if TYPE_CHECKING:
    from mixedstate.models.motion_clusters.published import Published
    from mixedstate.models.motion_clusters.segmentation import Layers, segment, stream
    from mixedstate.models.motion_clusters.synthetic import crossing_figures

__all__ = ["Layers", "Published", "crossing_figures", "segment", "stream"]

__getattr__, __dir__ = _lazy.attach(__name__)
