"""Size limits, checked before anything is allocated."""

import numpy as np

from mixedstate.errors import LimitError

FRAME_PIXELS = 2**27
"""The pixels in one frame of a video, or in one image."""
SITES = 2**29
"""The sites of a field, or of all the chains that are sampled together."""
VALUES = 2**30
"""The values in all the draws that one call returns."""
GRAPH_EDGES = 2**27
"""The edges of a sparse graph, which take about 60 bytes each while it is built."""
LAYER_PIXELS = 2**27
"""A frame's pixels times (layers + 6) for motion clusters, at about 70 bytes each."""
LABELS = 256
"""The labels of a categorical family, each of which is an array of its own."""
CATEGORIES = 1000
"""The categories of a covariate, each of which is a term."""

TABLE_BYTES = 2**28
"""The size of a text table, which takes up to about 30 times that in memory."""
TABLE_CELLS = 2**26
"""Its cells, with short rows counted as long as the longest."""

REGIONS = 64
"""The regions of a segmentation."""


def require(count: int | np.integer, limit: int, what: str) -> None:
    """Refuse `count` of `what` if that is more than `limit`."""
    if count > limit:
        raise LimitError(f"{count:,} {what} is past the limit of {limit:,}")


def require_frame(width: int, height: int) -> None:
    """Refuse a frame that has more pixels than the limit."""
    require(width * height, FRAME_PIXELS, "pixels in a frame")
