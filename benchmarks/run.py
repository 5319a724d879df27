"""Runs the benchmarks, each in a fresh process, and prints Markdown tables.

    python benchmarks/run.py [--data FOLDER] [NAME ...]

A name is a module, such as `labels`, or one benchmark, such as `labels.propagation`.
"""

import argparse
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np

BENCHMARKS = {
    "sampling": ["gibbs", "families", "sparse_graph", "growth"],
    "fitting": ["fit", "batch", "verbs", "sizes"],
    "labels": ["propagation", "expansion"],
    "engines": ["exact_solutions", "cluster_moves", "uai", "vision", "dense_table"],
    "intervals": ["coverage"],
    "rain": ["radar", "nowcast", "gauges", "edges"],
    "realism": ["latent", "textures", "speed"],
    "errors": ["clips", "covariate"],
    "regression": ["wheat", "generator", "speed"],
    "posteriors": ["strips", "calibration", "speed"],
    "natural": ["crowds", "steady", "recognition", "scenes", "highway"],
    "clusters": ["accuracy", "ablation", "speed"],
    "textures": [
        "segmentation",
        "simulated",
        "recognition",
        "changes",
        "stability",
        "speed",
        "busy_machine",
        "many_clips",
    ],
    "commands": ["per_frame", "start_up", "streaming"],
    "accelerator": ["gibbs", "fit", "propagation", "batched_fits", "latent"],
}


def cell(value):
    if value is None:
        return ""
    if not isinstance(value, float | np.floating):
        return str(value)
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def print_row(cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_table(rows):
    """Print each row as soon as it is measured. The first one names the columns."""
    for number, row in enumerate(rows):
        if number == 0:
            print_row(row.keys())
            print_row(["---"] * len(row))
        print_row(cell(value) for value in row.values())


def report(name, data):
    """Run one benchmark in this process."""
    # A process that only starts the others has no need to import JAX.
    import jax
    from timing import peak_megabytes

    module, function = name.split(".")
    benchmark = getattr(importlib.import_module(module), function)
    print(f"\n### {name}\n\n{inspect.getdoc(benchmark)}\n")

    arguments = []
    if "data" in inspect.signature(benchmark).parameters:
        if data is None:
            print("Skipped: it needs --data.")
            return
        arguments.append(data.resolve())
    if module == "accelerator" and jax.default_backend() == "cpu":
        print("Skipped: it needs a GPU.")
        return

    print_table(benchmark(*arguments))
    device = jax.devices()[0].device_kind
    peak = peak_megabytes()
    print(f"\nJAX {jax.__version__} on {device}; peak memory {peak:,.0f} MB.")


def report_each(names, data):
    """Run each benchmark in a fresh process, and say whether all of them succeeded."""
    exit_codes = []
    for name in names:
        command = [sys.executable, __file__, name]
        if data is not None:
            command += ["--data", data]
        exit_codes.append(subprocess.run(command).returncode)
    return not any(exit_codes)


def matching(requested):
    """The full names of the benchmarks that are requested, alone or by module."""
    names = []
    for module, functions in BENCHMARKS.items():
        for function in functions:
            name = f"{module}.{function}"
            if name in requested or module in requested:
                names.append(name)
    return names


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS))
    parser.add_argument(
        "--data", type=Path, help="the folder of data sets; see docs/benchmarks.md"
    )
    options = parser.parse_args()

    chosen = matching(options.names)
    if not chosen:
        parser.error(f"choose among {', '.join(matching(BENCHMARKS))}")
    if len(chosen) == 1:
        report(chosen[0], options.data)
    elif not report_each(chosen, options.data):
        sys.exit(1)


if __name__ == "__main__":
    main()
