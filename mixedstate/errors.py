"""The exceptions that the library raises on purpose, and how failures are told."""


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


def explain(error: BaseException) -> str | None:
    """One line for a failure that the input or the machine caused, or else None."""
    first_line, _, _ = str(error).partition("\n")
    if isinstance(error, MixedStateError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else first_line
    # XLA has no class of its own for this.
    if isinstance(error, MemoryError) or "out of memory" in first_line.lower():
        return "out of memory; use a smaller input, or fewer draws or classes"
    return None
