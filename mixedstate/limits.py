"""Size limits, checked before anything is allocated."""

import numpy as np

from mixedstate.errors import LimitError

FRAME_PIXELS = 2**27
"""The pixels in one frame of a video, or in one image."""
SITES = 2**29
"""The sites of a field, or of all the chains that are sampled together."""
VALUES = 2**31
"""The values in all the completions of some data, of which only the gaps are drawn."""
GRAPH_EDGES = 2**28
"""The edges of a sparse graph, whose two entries each are indexed with int32."""
LABELS = 256
"""The labels of a categorical family, each of which is an array of its own."""
CATEGORIES = 1000
"""The categories of a covariate, each of which is a term."""

REGIONS = 64
"""The regions of a segmentation."""


def require(count: int | np.integer, limit: int, what: str) -> None:
    """Refuse `count` of `what` if that is more than `limit`."""
    if count > limit:
        raise LimitError(f"{count:,} {what} is past the limit of {limit:,}")
