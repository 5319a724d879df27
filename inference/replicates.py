"""The standard error of a mean of a few independent estimates."""

import math

import numpy as np
from jaxtyping import Float

from mixedstate.arrays import Host, Numeric

# The 97.5% point of the normal law.
_Z = 1.96


def student_factor(count: Numeric) -> Numeric:
    """What widens an error from so many replicates until ±1.96 of it covers 95%.

    It is Student's 97.5% point over the normal one, by its series in 1 / (count − 1).
    """
    freedom = count - 1
    first = (_Z**2 + 1) / 4
    second = (5 * _Z**4 + 16 * _Z**2 + 3) / 96
    third = (3 * _Z**6 + 19 * _Z**4 + 17 * _Z**2 - 15) / 384
    return 1 + first / freedom + second / freedom**2 + third / freedom**3


def standard_error(replicates: Float[Host, "replicates ..."]) -> Float[Host, "..."]:
    """The error of the mean along the first axis. One replicate counts as exact."""
    count = len(replicates)
    if count == 1:
        return np.zeros(replicates.shape[1:])
    spread = replicates.std(0, ddof=1)
    return np.asarray(student_factor(count) * spread / math.sqrt(count))
