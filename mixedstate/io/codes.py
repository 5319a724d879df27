"""Numbers that stand for "no data", and packed numbers that stand for zero."""

import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Shaped

from mixedstate.arrays import Host
from mixedstate.errors import DataError

# Codes are looked for among about this many values.
_SAMPLE = 2**21
# Each end of the values may hold up to this many codes.
_MOST_CODES = 3
# The rest must have this many distinct values, or nothing is far from them.
_FEWEST_VALUES = 4
# A code lies this many times the range of the rest beyond it; less if it is all nines.
_FAR = 20
_FAR_FOR_NINES = 2
_NINES = re.compile(r"-?9{2,}0*(\.9*0*)?")


def unpacked(
    stored: Shaped[Host, "*shape"], step: float, offset: float
) -> Float[Host, "*shape"]:
    """step · stored + offset. Packed integers within half a step of zero are zero."""
    values = stored * np.float64(step) + np.float64(offset)
    if stored.dtype.kind in "iu":
        # The margin is for a step and an offset that were rounded to float32.
        values[np.abs(values) <= abs(step) * 0.5 + 1e-7 * abs(offset)] = 0
    return np.asarray(values)


def type_limits(
    dtype: np.dtype[np.generic], step: float = 1.0, offset: float = 0.0
) -> list[float]:
    """What the ends of an integer type stand for. An end that is 0 is no code."""
    if dtype.kind not in "iu":
        return []
    extent = np.iinfo(dtype.name)
    return [step * end + offset for end in (extent.min, extent.max) if end != 0]


def is_among(values: Host, codes: Sequence[float]) -> Bool[Host, "..."]:
    """Where the values are any of some codes, to the digits that a message shows."""
    found = np.zeros(values.shape, bool)
    for code in codes:
        found |= np.isclose(values, code, rtol=1e-7, atol=0)
    return found


def refuse_undeclared(values: Host, limits: Sequence[float]) -> None:
    """Raise if some value looks like a code.

    Args:
        values: The field.
        limits: What the ends of the file's integer type stand for, if it has one.
    """
    if values.dtype.kind not in "iuf" or not values.size:
        return
    fields = values.reshape(-1, *values.shape[-1:])
    sample = fields[:: max(values.size // _SAMPLE, 1)]
    distinct, counts = np.unique(sample[np.isfinite(sample)], return_counts=True)
    distinct = distinct.astype(float)
    is_code = is_among(distinct, limits) & (counts > 1)
    is_code |= _is_far(distinct, counts)
    is_code |= _is_far(-distinct[::-1], counts[::-1])[::-1]
    is_code |= _is_lone_negative(distinct, counts)
    codes = [f"{code:.9g}" for code in distinct[is_code & (distinct != 0)]]
    if codes:
        raise DataError(
            f"{' and '.join(codes)} may stand for no data, which the file does not "
            f"declare: say --missing={','.join(codes)} or --missing=none"
        )


def _is_far(distinct: Host, counts: Host) -> Host:
    """Which of the highest of some sorted values lie far above all that are lower."""
    is_far = np.zeros(len(distinct), bool)
    for cut in range(max(len(distinct) - _MOST_CODES, _FEWEST_VALUES), len(distinct)):
        # The range of the rest leaves out any codes at their other end.
        low = min(_MOST_CODES, cut - _FEWEST_VALUES)
        extent = max(distinct[cut - 1] - distinct[low], abs(distinct[cut - 1]) / _FAR)
        gap = distinct[cut] - distinct[cut - 1]
        has_nines = _NINES.fullmatch(f"{distinct[cut]:.7g}") is not None
        repeats = counts[cut:].max() > 1
        if (repeats and gap > _FAR * extent) or (
            has_nines and gap > _FAR_FOR_NINES * extent
        ):
            is_far[cut:] = True
    return is_far


def _is_lone_negative(distinct: Host, counts: Host) -> Host:
    """A whole number that repeats below zero, where all else is zero or positive."""
    is_negative = distinct < 0
    has_amounts = 0 in distinct and np.count_nonzero(distinct > 0) > 2 * _FEWEST_VALUES
    if is_negative.sum() != 1 or not has_amounts:
        return np.zeros(len(distinct), bool)
    return np.asarray(is_negative & (counts > 1) & (distinct % 1 == 0))
