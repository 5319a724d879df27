"""The default engines against known answers, where couplings are strong."""

import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
from subjects import KEY
from timing import process

import mixedstate as ms
from mixedstate import inference, models

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import ising

SIDE = 64


def timed(call):
    began = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - began


def exact_solutions():
    """The Ising model on a 64×64 torus: Kaufman's log Z, and Yang's magnetisation.

    Below the critical coupling the magnetisation's mean is 0. Above it, Yang's formula
    gives its size. Times are of first calls in the first row of each form.
    """
    shape = (SIDE, SIDE)
    for form in ("labels", "mixed Gaussian"):
        for coupling in (0.3, ising.CRITICAL, 0.5, 0.6):
            truth = ising.kaufman(coupling, SIDE)
            model = ising.as_mixed_gaussian(coupling)
            if form == "labels":
                model = ising.as_potts(coupling, SIDE)
                truth += 4 * coupling * SIDE**2
            log_z, for_log_z = timed(partial(inference.log_partition, model, shape))
            draw = partial(inference.sample, KEY, model, shape, chains=16)
            fields, for_draws = timed(draw)

            spins = (2 * (np.asarray(fields) != 0) - 1).mean((1, 2))
            expected = 0.0
            if coupling > ising.CRITICAL:
                spins = np.abs(spins)
                expected = ising.yang(coupling)
            stderr = spins.std(ddof=1) / np.sqrt(len(spins))
            yield {
                "form": form,
                "K": coupling,
                "log Z, stated error": log_z.stderr,
                "log Z, errors off": (log_z.value - truth) / log_z.stderr,
                "log Z, s": for_log_z,
                "magnetisation, errors off": (spins.mean() - expected) / stderr,
                "16 draws, s": for_draws,
            }


def cluster_moves():
    """Effective draws a second of the energy, on a critical Potts torus."""
    for side, n_labels in ((64, 2), (64, 3), (256, 2)):
        coupling = np.log(1 + np.sqrt(n_labels))
        unary = np.zeros((side, side, n_labels))
        field = models.Potts(unary, coupling, graph=ising.TORUS)
        n_draws = 2**25 // side**2

        def ours(engine, thin, field=field, n_draws=n_draws):
            options = {"draws": n_draws, "thin": thin, "engine": engine}
            run = inference.trace(KEY, field, sweeps=0, chains=1, **options)
            return run.values["coupling"]

        samplers = {
            "SwendsenWang": partial(ours, inference.SwendsenWang(), 1),
            "Gibbs": partial(ours, inference.Gibbs(), 32),
            "SciPy": partial(
                swendsen_wang.agreements, side, n_labels, coupling, n_draws
            ),
        }
        row = {"side": side, "labels": n_labels}
        for name, run in samplers.items():
            run()
            series, seconds = timed(run)
            settled = np.reshape(series, (1, -1))[:, n_draws // 8 :]
            (summary,) = inference.diagnose({"energy": settled}).rows()
            row[name] = summary["ess"] / seconds
        yield row


def uai(data):
    """The default verbs on instances of the UAI 2014 competition."""
    for name in ("grids_12", "segmentation_11"):
        case = np.load(data / "reference" / f"uai_{name}.npz")
        graph = ms.Graph.from_edges(case["pairs"], len(case["log_unary"]))
        tables = _in_the_order_of(graph, case["pairs"], case["log_tables"])
        model = models.Potts(case["log_unary"], graph=graph, compatibility=tables)
        marginals, for_marginals = timed(partial(inference.marginals, model))
        mode, for_mode = timed(partial(inference.mode, model))
        yield {
            "instance": name,
            "log Z error": abs(inference.log_partition(model).value - case["log_z"]),
            "marginal error": np.abs(marginals.probabilities - case["marginals"]).max(),
            "s": for_marginals,
            "mode's excess energy": mode.energy + case["best"],
            "mode, s": for_mode,
        }


def _in_the_order_of(graph, pairs, tables):
    by_pair = dict(zip(map(tuple, pairs), tables))
    return np.array([by_pair[tuple(pair)] for pair in np.asarray(graph.pairs)])


def tsukuba(data):
    """The model, and a function that gives the labels of gco's alpha-expansion."""
    import gco

    case = np.load(data / "reference" / "tsukuba.npz")
    cost, weight, table = (case[name] for name in ("cost", "weight", "table"))
    model = models.Potts(-1.0 * cost, 1.0 * weight, compatibility=-1.0 * table)
    right, down = weight.astype(np.int32)
    arrays = (cost.astype(np.int32), table.astype(np.int32), down[:-1], right[:, :-1])
    contiguous = [np.ascontiguousarray(array) for array in arrays]
    return model, lambda: gco.cut_grid_graph(*contiguous).reshape(cost.shape[:2])


def penguin(data):
    case = np.load(data / "reference" / "penguin.npz")
    levels = np.arange(256.0)
    cost = case["seen"][..., None] * (levels - case["image"][..., None]) ** 2
    table = 25 * np.minimum(np.subtract.outer(levels, levels) ** 2, 200)
    return models.Potts(-cost, compatibility=-table)


def vision(data):
    """Stereo and denoising energies of Szeliski et al. (2008)."""
    stereo, with_gco = tsukuba(data)
    short_run = inference.TreeReweighted(iterations=2)
    solvers = {
        "Tsukuba, default": partial(inference.mode, stereo),
        "Tsukuba, 2 iterations": partial(inference.mode, stereo, engine=short_run),
        "Penguin, default": partial(inference.mode, penguin(data)),
    }
    for name, solve in solvers.items():
        solve()
        result, seconds = timed(solve)
        yield {
            "case": name,
            "energy": result.energy,
            "above its bound, %": 100 * result.gap / result.lower_bound,
            "s": seconds,
        }
    labels, seconds = timed(with_gco)
    energy = float(stereo.energy(labels))
    yield {"case": "Tsukuba, gco", "energy": energy, "above": None, "s": seconds}


def dense_table():
    """Seconds for a first call in a fresh process: 64×64 sites, and 64 labels."""
    script = """
import time, jax, numpy as np
from mixedstate import inference, models
rng = np.random.default_rng(0)
unary, table = rng.normal(size=(64, 64, 64)), rng.normal(size=(64, 64)) / 2
inference.{verb}, models.Potts
began = time.perf_counter()
jax.block_until_ready(inference.{verb}(models.Potts(unary, compatibility=table)))
print(time.perf_counter() - began)
"""
    for verb in ("marginals", "mode"):
        finished = process("-c", script.format(verb=verb))
        yield {"verb": verb, "first, s": float(finished.output)}
