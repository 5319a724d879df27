"""Size limits, checked before anything is allocated."""

from mixedstate.errors import LimitError

FRAME_PIXELS = 2**27
SITES = 2**29
GRAPH_EDGES = 2**28
LABELS = 256


def require(count: int, limit: int, what: str) -> None:
    """Refuse `count` of `what` if that is more than `limit`."""
    if count > limit:
        raise LimitError(f"{count:,} {what} is past the limit of {limit:,}")


REGIONS = 64
