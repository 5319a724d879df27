"""The base class of the library's pytrees."""

import equinox as eqx


class Module(eqx.Module):
    """An Equinox module whose methods are ordinary bound methods.

    Equinox makes each method into a pytree as it is looked up, which doubles the time of a small fit.
    """

    __getattribute__ = object.__getattribute__
