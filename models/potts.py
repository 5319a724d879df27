"""The Potts model. It is built in `inference`, whose mixtures use it as their prior."""

from mixedstate.inference.potts import Potts

__all__ = ["Potts"]
