"""Measuring time and memory."""

import os
import resource
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import jax

MAX_REPEATS = 50

# A child's peak memory starts from its parent's, so a bare interpreter stands between.
LAUNCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
seconds = time.perf_counter() - began
print(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


class Finished(NamedTuple):
    """What a process took, and what it printed."""

    seconds: float
    peak_megabytes: float
    output: str


def seconds(call):
    """The time of one call, including the work that JAX does asynchronously."""
    began = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - began


def first_and_warm(call, budget=2.0):
    """The time of the first call, and the median of as many more as fit the budget."""
    first = seconds(call)
    times = [seconds(call)]
    while sum(times) < budget and len(times) < MAX_REPEATS:
        times.append(seconds(call))
    return first, statistics.median(times)


def warm(call, budget=2.0):
    """The median time of a call, after a first one that compiles."""
    _, median = first_and_warm(call, budget)
    return median


def process(*arguments, env=None):
    """Run a fresh Python process with these arguments, and measure it."""
    launcher = [sys.executable, "-S", "-c", LAUNCHER]
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        launcher + command,
        capture_output=True,
        text=True,
        check=True,
        env={**os.environ, **(env or {})},
    )
    *output, measurements = done.stdout.splitlines()
    elapsed, peak = map(float, measurements.split())
    return Finished(elapsed, peak, "\n".join(output))


def peak_megabytes():
    """The peak memory of this process so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def bytes_per_item(set_up, job, small, large):
    """The peak memory for each site of an n×n field, beyond the runtime's own.

    It is the difference between two fresh processes. Each runs the code `set_up` and
    then `job`, one with `n = small` and the other with `n = large`.
    """

    def peak_bytes(n):
        return process("-c", f"n = {n}\n{set_up}\n{job}").peak_megabytes * 2**20

    small_peak = peak_bytes(small)
    large_peak = peak_bytes(large)
    return (large_peak - small_peak) / (large**2 - small**2)
