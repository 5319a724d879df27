"""The latent field. It is built in the core, because saved files must know it too."""

from mixedstate.latent.field import LatentField

__all__ = ["LatentField"]
