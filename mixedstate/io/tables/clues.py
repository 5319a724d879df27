"""What tells labels and totals from data, when all of them are numbers."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

from mixedstate.arrays import Host

Line = Float[Host, " length"]
Lines = Float[Host, "length others"]
Summary = Callable[..., Host]

# Data seldom runs in order for the first length, and all but never for the second.
_DOUBTFUL_RUN = 4
_CERTAIN_RUN = 8
# A line whose values are all this many times the others' largest is not like them.
_FAR = 10
# Nor is one that misses their atom, if that is less likely than this.
_UNLIKELY = 1e-4
# A long table has at least this many rows, and fills this share of its grid.
_FEWEST_RECORDS = 6
_LEAST_FILLED = 0.5


def counts_up(line: Line) -> bool:
    """Whether it is 0, 1, 2, … or 1, 2, 3, …."""
    return line[0] in (0, 1) and bool((np.diff(line) == 1).all())


def is_ordered(line: Line) -> bool:
    """Whether it rises, or falls, at every step."""
    steps = np.diff(line)
    return bool((steps > 0).all() or (steps < 0).all())


def is_regular(line: Line) -> bool:
    """Whether it holds whole numbers, or has equal steps up to rounding."""
    steps = np.diff(line)
    return bool((line % 1 == 0).all() or np.ptp(steps) < 0.05 * np.abs(steps).max())


def may_be_labels(line: Line, others: Lines, has_heading: bool) -> bool:
    """Whether a first row or column looks less like the data than like its labels.

    A table with headings is likely to have labels, so less is then enough.
    """
    data = others[np.isfinite(others)]
    if len(line) < 2 or not np.isfinite(line).all() or not data.size:
        return False
    stands_out = is_ordered(line) and not is_ordered(others[:, 0])
    if not has_heading:
        return stands_out and len(line) >= _DOUBTFUL_RUN and is_regular(line)
    if is_ordered(line) and len(line) >= _DOUBTFUL_RUN and line.all():
        return True
    if len(line) > 2 and counts_up(line):
        return True
    if np.abs(line).min() > _FAR * np.abs(data).max() > 0:
        return True
    values, counts = np.unique(data, return_counts=True)
    chance = (1 - counts.max() / data.size) ** len(line)
    return values[counts.argmax()] not in line and bool(chance < _UNLIKELY)


def count_sorted_keys(columns: Float[Host, "rows cols"]) -> int:
    """How many leading columns, such as year, month and day, order the rows; or 0."""
    steps = np.sign(np.diff(columns, axis=0))
    is_tied = np.ones(len(steps), bool)
    for k in range(columns.shape[1] - 1 if len(columns) >= _CERTAIN_RUN else 0):
        own = steps[is_tied, k]
        is_key = np.isfinite(columns[:, k]).all() and np.any(columns[:, k])
        if not is_key or ((own > 0).any() and (own < 0).any()):
            return 0
        if own.any() and not is_regular(np.unique(columns[:, k])):
            return 0
        is_tied &= steps[:, k] == 0
        if not is_tied.any():
            return 0 if is_ordered(columns[:, k + 1]) else k + 1
    return 0


def is_grid(keys: Shaped[Host, "rows keys"]) -> bool:
    """Whether each row names another cell of a grid, and they fill most of it."""
    table = pd.DataFrame(keys)
    lengths = table.nunique().to_numpy(float)
    if len(table) < _FEWEST_RECORDS or lengths.min() < 2 or (keys == "").any():
        return False
    is_filled = len(table) >= _LEAST_FILLED * lengths.prod()
    return bool(
        is_filled and lengths.max() < len(table) and not table.duplicated().any()
    )


def summary_in(
    last: Line, others: Lines, unit: float, is_named: bool
) -> Summary | None:
    """The sum or the mean, if a last line is that of the others up to its rounding."""
    is_known = np.isfinite(last) & np.isfinite(others).any(axis=1)
    if others.shape[1] < 2 or np.isinf(others).any() or not is_known.any():
        return None
    last = last[is_known]
    others = others[is_known]
    # Zeros, or one value among zeros, add up by chance.
    telling = np.count_nonzero(np.count_nonzero(np.nan_to_num(others), axis=1) > 1)
    if telling < (1 if is_named else _DOUBTFUL_RUN) or len(last) < 2:
        return None

    rounding = unit / 2 * (1 + np.sqrt(others.shape[1]))
    for summary, tolerance in ((np.nansum, rounding), (np.nanmean, 0.51 * unit)):
        error = np.abs(summary(others, axis=1) - last).max()
        is_exact = error <= 1e-9 * np.abs(last).max() and summary is np.nansum
        is_telling = telling >= _DOUBTFUL_RUN and np.ptp(last) > _FAR * tolerance
        if is_exact or (is_telling and error <= max(tolerance, 1e-9 * np.ptp(last))):
            return summary
    return None
