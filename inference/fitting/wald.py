"""What an estimate and its standard error say, if the estimate is normal."""

import math
from statistics import NormalDist

import numpy as np

from mixedstate.arrays import Numeric

HEADINGS = ("z", "p", "2.5%", "97.5%")
BLANK = (None,) * len(HEADINGS)

_HALF_WIDTH = NormalDist().inv_cdf(0.975)


def cells(estimate: Numeric, stderr: Numeric) -> tuple[float | None, ...]:
    """The two-sided test against zero, and the 95% interval. An array gets blanks."""
    if np.ndim(estimate) or not 0 < stderr < math.inf:
        return BLANK
    value = float(estimate)
    z = value / float(stderr)
    p = math.erfc(abs(z) / math.sqrt(2))
    margin = _HALF_WIDTH * float(stderr)
    return z, p, value - margin, value + margin
