"""Ready-made models, and the tasks built on them."""

from typing import TYPE_CHECKING

from mixedstate import _lazy

if TYPE_CHECKING:
    from mixedstate.models import motion_clusters, motion_texture
    from mixedstate.models.motion_texture.model import MotionTexture
    from mixedstate.models.potts import Potts
    from mixedstate.models.rainfall import Rainfall

__all__ = ["MotionTexture", "Potts", "Rainfall", "motion_clusters", "motion_texture"]

__getattr__, __dir__ = _lazy.attach(__name__)
