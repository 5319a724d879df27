"""Measuring time and memory."""

import os
import resource
import statistics
import subprocess
import sys
import time

import jax


def seconds(call):
    began = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - began


def first_and_warm(call, budget=2.0):
    """The time of the first call, and the median of as many more as fit in the budget."""
    first, times = seconds(call), [seconds(call)]
    while sum(times) < budget and len(times) < 50:
        times.append(seconds(call))
    return first, statistics.median(times)


def warm(call, budget=2.0):
    return first_and_warm(call, budget)[1]


# A child's peak memory starts from its parent's, so a bare interpreter stands between.
LAUNCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def process(*command, env=None):
    """The seconds, the peak megabytes and the output of a fresh Python process."""
    launch = [sys.executable, "-S", "-c", LAUNCHER, sys.executable, *map(str, command)]
    done = subprocess.run(
        launch,
        capture_output=True,
        text=True,
        check=True,
        env={**os.environ, **(env or {})},
    )
    *output, last = done.stdout.splitlines()
    return *map(float, last.split()), "\n".join(output)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def bytes_per_item(set_up, job, small, large):
    """Peak memory beyond the runtime's own: the difference between fresh processes at two sizes of `n`."""
    peaks = [process("-c", f"n = {n}\n{set_up}\n{job}")[1] for n in (small, large)]
    return (peaks[1] - peaks[0]) * 2**20 / (large**2 - small**2)
