"""The speed of the label engines."""

import numpy as np
from baselines.libraries import pgmax_potts
from scipy import ndimage
from timing import bytes_per_item, first_and_warm, seconds, warm

from mixedstate import inference, models

SET_UP = "import numpy as np; from mixedstate import inference, models"


def beliefs(unary, iterations):
    engine = inference.BeliefPropagation(iterations=iterations, tolerance=0)
    return inference.marginals(models.Potts(unary, 0.5), engine=engine).probabilities


def compare(shape, labels, iterations=30):
    unary, built = (
        np.random.default_rng(0).normal(size=(*shape, labels)).astype(np.float32),
        [],
    )
    first, ours = first_and_warm(lambda: beliefs(unary, iterations))
    their_first = seconds(
        lambda: built.append(pgmax_potts(unary, 0.5)) or built[0](iterations)
    )
    theirs, gap = (
        warm(lambda: built[0](iterations)),
        float(np.abs(beliefs(unary, iterations) - built[0](iterations)).max()),
    )
    times = {
        "ours, ms": 1e3 * ours / iterations,
        "PGMax, ms": 1e3 * theirs / iterations,
        "×": theirs / ours,
    }
    return {
        "labels": labels,
        **times,
        "first, s": first,
        "PGMax first, s": their_first,
        "largest gap": gap,
    }


def propagation():
    """A 240×320 Potts field, per iteration of 30. Our times include building the model."""
    beliefs(
        np.zeros((2, 2, 2)), 1
    )  # so that neither side's first result pays for importing
    for labels in (3, 8, 16):
        job = f"np.asarray(inference.marginals(models.Potts(np.ones((n, n, {labels}), 'f'), 0.5)).probabilities)"
        yield {
            **compare((240, 320), labels),
            "bytes a site and label": bytes_per_item(SET_UP, job, 64, 1024) / labels,
        }


def expansion():
    """Seconds for alpha-expansion on 480×640 with 4 labels, building included, and energy above the lowest."""
    import gco
    from maxflow import fastmin

    rng = np.random.default_rng(0)
    regions = np.eye(4)[
        ndimage.gaussian_filter(rng.normal(size=(480, 640, 4)), (24, 24, 0)).argmax(-1)
    ]
    for name, signal, coupling in (
        ("noise", 0, 0.5),
        ("clear regions", 1.5, 1.0),
        ("faint regions", 0.6, 1.0),
    ):
        unary, table = (
            rng.normal(size=regions.shape) + signal * regions,
            coupling * (1 - np.eye(4)),
        )
        whole = [np.rint(1000 * costs).astype(np.int32) for costs in (-unary, table)]
        calls = {
            "ours": lambda unary=unary, coupling=coupling: (
                inference.mode(models.Potts(unary, coupling)).state
            ),
            "fastmin": lambda unary=unary, table=table: fastmin.aexpansion_grid(
                -unary, table
            ),
            "gco": lambda whole=whole: gco.cut_grid_graph_simple(
                *whole, n_iter=-1, connect=4
            ).reshape(480, 640),
        }
        times, energies = {key: warm(call) for key, call in calls.items()}, {}
        for key, call in calls.items():
            found = call().astype(int)
            energies[key] = (
                coupling * sum(np.count_nonzero(np.diff(found, axis=a)) for a in (0, 1))
                - np.take_along_axis(unary, found[..., None], -1).sum()
            )
        yield {
            "unary": name,
            **times,
            "× fastmin": times["fastmin"] / times["ours"],
            **{
                f"energy, {key}": e - min(energies.values())
                for key, e in energies.items()
            },
        }
