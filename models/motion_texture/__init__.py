"""Dynamic textures in video, described by mixed-state models of their motion.

The model and the published presets are those of Crivelli et al. (2013).
"""

import lazy_loader

# The public names are listed in __init__.pyi, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
