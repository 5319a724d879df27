"""Mixed-state Markov random fields: each value is exactly an atom, or continuous.

In a checkout, the folders `inference` and `models` lie beside this one. pyproject.toml
installs them within it.
"""

import lazy_loader

# The public names are listed in __init__.pyi, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
