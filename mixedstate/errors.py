"""The exceptions that the library raises on purpose."""


class MixedStateError(ValueError):
    """Base of every error caused by an input rather than by a fault in the library."""


class DataError(MixedStateError):
    """A field, frame or file cannot be used."""


class ModelError(MixedStateError):
    """A model is ill-formed, or unsuited to what was asked of it."""


class NotIntegrableError(ModelError):
    """A model fails its integrability condition, so it may have no joint law."""


class LimitError(MixedStateError):
    """An input is past a stated size limit."""


class ConvergenceError(MixedStateError):
    """An iteration ended without a usable answer."""
