"""Scoring segmentations."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def percent_wrong(labels, truth):
    """Under the best relabelling."""
    count = int(max(labels.max(), truth.max())) + 1
    table = np.bincount(
        (labels.astype(int) * count + truth).ravel(), minlength=count**2
    ).reshape(count, count)
    return 100 * (
        1 - table[linear_sum_assignment(table, maximize=True)].sum() / truth.size
    )


def best_overlap(labels, mask):
    """Intersection over union, for the better of two labels."""
    return max(
        ((labels == k) & mask).sum() / ((labels == k) | mask).sum() for k in (0, 1)
    )
