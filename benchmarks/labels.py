"""The speed of the label engines."""

import time
from functools import partial

import numpy as np
from baselines.libraries import pgmax_potts
from scipy import ndimage
from timing import bytes_per_item, first_and_warm, seconds, warm

from mixedstate import inference, models

# The coupling of the Potts fields on which belief propagation is timed.
COUPLING = 0.5
SET_UP = "import numpy as np; from mixedstate import inference, models"


def random_unary(shape, n_labels):
    rng = np.random.default_rng(0)
    return rng.normal(size=(*shape, n_labels)).astype(np.float32)


def beliefs(unary, iterations):
    """Build a Potts model, and run exactly this many iterations of propagation."""
    model = models.Potts(unary, COUPLING)
    engine = inference.BeliefPropagation(iterations=iterations, tolerance=0)
    return inference.marginals(model, engine=engine).probabilities


def compare(shape, n_labels, iterations=30):
    """A row of times for our belief propagation and PGMax's, on the same field."""
    unary = random_unary(shape, n_labels)
    run_ours = partial(beliefs, unary, iterations)
    our_first, ours = first_and_warm(run_ours)

    # PGMax's first result includes building its graph, but its warm times do not.
    began = time.perf_counter()
    run_theirs = partial(pgmax_potts(unary, COUPLING), iterations)
    building = time.perf_counter() - began
    their_first = building + seconds(run_theirs)
    theirs = warm(run_theirs)

    return {
        "labels": n_labels,
        "ours, ms": 1e3 * ours / iterations,
        "PGMax, ms": 1e3 * theirs / iterations,
        "×": theirs / ours,
        "first, s": our_first,
        "PGMax first, s": their_first,
        "largest gap": float(np.abs(run_ours() - run_theirs()).max()),
    }


def propagation():
    """A 240×320 Potts field, per iteration of 30.

    Our times include building the model.
    """
    # A tiny run comes first, so that neither side's first result pays for importing.
    beliefs(np.zeros((2, 2, 2)), 1)
    for n_labels in (3, 8, 16):
        row = compare((240, 320), n_labels)
        model = f"models.Potts(np.ones((n, n, {n_labels}), 'f'), {COUPLING})"
        job = f"np.asarray(inference.marginals({model}).probabilities)"
        bytes_per_site = bytes_per_item(SET_UP, job, 64, 1024)
        yield {**row, "bytes a site and label": bytes_per_site / n_labels}


def expansion_solvers(unary, coupling):
    """For each library, a function that finds labels by alpha-expansion."""
    import gco
    from maxflow import fastmin

    rows, cols, n_labels = unary.shape
    pair_costs = coupling * (1 - np.eye(n_labels))
    # gco takes whole numbers.
    whole_unary_costs = np.rint(-1000 * unary).astype(np.int32)
    whole_pair_costs = np.rint(1000 * pair_costs).astype(np.int32)

    def with_ours():
        return inference.mode(models.Potts(unary, coupling)).state

    def with_fastmin():
        return fastmin.aexpansion_grid(-unary, pair_costs)

    def with_gco():
        labels = gco.cut_grid_graph_simple(
            whole_unary_costs, whole_pair_costs, n_iter=-1, connect=4
        )
        return labels.reshape(rows, cols)

    return {"ours": with_ours, "fastmin": with_fastmin, "gco": with_gco}


def potts_energy(labels, unary, coupling):
    """The coupling for each pair of unequal neighbours, less the chosen unaries."""
    labels = labels.astype(int)
    unequal_down = np.count_nonzero(np.diff(labels, axis=0))
    unequal_across = np.count_nonzero(np.diff(labels, axis=1))
    chosen = np.take_along_axis(unary, labels[..., None], axis=-1)
    return coupling * (unequal_down + unequal_across) - chosen.sum()


def expansion():
    """Seconds for alpha-expansion on 480×640 with 4 labels, building included.

    Each energy is given as its excess over the lowest of the three.
    """
    rng = np.random.default_rng(0)
    smooth = ndimage.gaussian_filter(rng.normal(size=(480, 640, 4)), (24, 24, 0))
    one_hot_regions = np.eye(4)[smooth.argmax(axis=-1)]
    for name, signal, coupling in (
        ("noise", 0, 0.5),
        ("clear regions", 1.5, 1.0),
        ("faint regions", 0.6, 1.0),
    ):
        unary = rng.normal(size=smooth.shape) + signal * one_hot_regions
        solvers = expansion_solvers(unary, coupling)
        times = {library: warm(solve) for library, solve in solvers.items()}
        row = {"unary": name, **times, "× fastmin": times["fastmin"] / times["ours"]}

        energies = {}
        for library, solve in solvers.items():
            energies[library] = potts_energy(solve(), unary, coupling)
        lowest = min(energies.values())
        for library, energy in energies.items():
            row[f"energy, {library}"] = energy - lowest
        yield row
