"""Scoring segmentations."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def percent_wrong(labels, truth):
    """The percent of wrong labels, under the best matching of labels to true ones."""
    count = int(max(labels.max(), truth.max())) + 1
    cells = labels.astype(int) * count + truth
    confusion = np.bincount(cells.ravel(), minlength=count**2).reshape(count, count)
    matching = linear_sum_assignment(confusion, maximize=True)
    return 100 * (1 - confusion[matching].sum() / truth.size)


def best_overlap(labels, mask):
    """Intersection over union with a mask, for the better of two labels."""
    return max(overlap(labels == 0, mask), overlap(labels == 1, mask))


def overlap(region, mask):
    return (region & mask).sum() / (region | mask).sum()
