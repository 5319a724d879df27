"""What the segmentation tasks share: checks of options, and stable label numbers."""

import numpy as np
from jaxtyping import Int

from mixedstate import limits
from mixedstate.arrays import Host
from mixedstate.errors import DataError

PRESETS = ("default", "published")


def is_published(preset: object) -> bool:
    """Whether the published method is asked for. An unknown name is an error."""
    if preset not in PRESETS:
        raise DataError(f"preset must be one of {PRESETS}, not {preset!r}")
    return preset == "published"


def check_count(count: object, name: str) -> int | None:
    """A number of labels, or None for "auto"."""
    if count == "auto":
        return None
    if not isinstance(count, int | np.integer) or count < 1:
        raise DataError(
            f"{name} must be a whole number from 1 up, or 'auto', not {count!r}"
        )
    limits.require(int(count), limits.REGIONS, name)
    return int(count)


def matching_order(
    previous: Int[Host, "*sites"], labels: Int[Host, "*sites"], count: int
) -> Int[Host, " labels"]:
    """For each previous label, the new one that continues it. Sites of −1 are ignored.

    The labels are paired so as to overlap most, by the Hungarian method.
    """
    from scipy.optimize import linear_sum_assignment

    labelled = (previous >= 0) & (labels >= 0)
    pairs = previous[labelled] * count + labels[labelled]
    overlap = np.bincount(pairs, minlength=count**2).reshape(count, count)
    # Half a site breaks ties, so that a label with no overlap keeps its number.
    _, order = linear_sum_assignment(overlap + 0.5 * np.eye(count), maximize=True)
    return np.asarray(order)
