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
    "fitting": ["fit", "verbs", "sizes"],
    "labels": ["propagation", "expansion"],
    "rain": ["radar", "gauges", "edges"],
    "clusters": ["accuracy", "ablation", "speed"],
    "textures": [
        "segmentation",
        "simulated",
        "recognition",
        "changes",
        "stability",
        "speed",
    ],
    "commands": ["per_frame", "start_up", "streaming"],
    "accelerator": ["gibbs", "fit", "propagation"],
}


def cell(value):
    if isinstance(value, float | np.floating):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)


def report(name, data):
    import jax
    from timing import peak_megabytes

    module, function = name.split(".")
    benchmark = getattr(importlib.import_module(module), function)
    arguments = [data] if "data" in inspect.signature(benchmark).parameters else []
    print(f"\n### {name}\n\n{inspect.getdoc(benchmark)}\n")
    if arguments == [None] or (
        module == "accelerator" and jax.default_backend() == "cpu"
    ):
        print("Skipped: it needs", "--data." if arguments else "a GPU.")
        return
    for n, row in enumerate(benchmark(*arguments)):
        if n == 0:
            print("| " + " | ".join(row) + " |\n|" + " --- |" * len(row))
        print("| " + " | ".join(map(cell, row.values())) + " |", flush=True)
    print(
        f"\nJAX {jax.__version__} on {jax.devices()[0].device_kind}; peak memory {peak_megabytes():,.0f} MB."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument(
        "--data", type=Path, help="the folder that holds cases/, fields/ and video/"
    )
    options = parser.parse_args()
    every = [
        f"{module}.{function}"
        for module, functions in BENCHMARKS.items()
        for function in functions
    ]
    chosen = [
        name
        for name in every
        if not options.names or {name, name.split(".")[0]} & set(options.names)
    ]
    if not chosen:
        parser.error(f"choose among {', '.join(every)}")
    if len(chosen) == 1:
        report(chosen[0], options.data and options.data.resolve())
    else:
        data = ["--data", options.data] if options.data else []
        sys.exit(
            max(
                [
                    subprocess.run([sys.executable, __file__, name, *data]).returncode
                    for name in chosen
                ]
            )
        )
