"""Gap filling on radar and gauges, and the recovery of edges."""

import time

import jax
import numpy as np
from baselines.rain import Kriging, hurdle

import mixedstate as ms
from mixedstate import inference, models

DRAWS = 40
HIDDEN = np.pad(np.ones((16, 16), bool), 8)
STEPS = {"radar_knmi": 0.01, "radar_bom": 0.05}


def crps(draws, truth):
    """The unbiased estimate from draws along the first axis."""
    n = len(draws)
    spread = np.tensordot(2 * np.arange(n) - n + 1, np.sort(draws, axis=0), 1) / (
        n * (n - 1)
    )
    return float(np.mean(np.abs(draws - truth).mean(0) - spread))


def brier(draws, truth, step):
    return float(np.mean(((draws >= step / 2).mean(0) - (truth > 0)) ** 2))


def wet_tiles(frames, count, rng):
    tiles = []
    while len(tiles) < count:
        t, i, j = (rng.integers(n) for n in np.subtract(frames.shape, (0, 31, 31)))
        tile = frames[t, i : i + 32, j : j + 32]
        if np.isfinite(tile).all() and (tile > 0).mean() > 0.2:
            tiles.append(tile)
    return np.array(tiles, float)


def radar(data):
    """16×16 gaps in radar, against Matérn kriging of √rain."""
    for name, step in STEPS.items():
        rain, rng = (
            np.load(data / "fields" / f"{name}.npz")["rain"],
            np.random.default_rng(0),
        )
        train, tiles = rain[[0, 2, 4, 6]], wet_tiles(rain[[12, 16, 20]], 100, rng)
        truth, began = tiles[:, HIDDEN], time.perf_counter()
        kriged = Kriging(wet_tiles(train, 200, rng)).fill(tiles, HIDDEN, DRAWS, rng)
        middle = time.perf_counter()
        model = inference.fit(
            models.Rainfall(), train, engine=inference.BlockLikelihood()
        ).model
        ours = inference.impute(
            jax.random.key(0), model, np.where(HIDDEN, np.nan, tiles), draws=DRAWS
        )[:, :, HIDDEN]
        for method, draws, seconds in (
            ("kriging", kriged, middle - began),
            ("Rainfall", ours, time.perf_counter() - middle),
        ):
            score = crps(draws, truth)
            yield {
                "data": name,
                "method": method,
                "CRPS": score,
                "ratio": score / crps(kriged, truth),
                "Brier": brier(draws, truth, step),
                "seconds": seconds,
            }


def gauges(data):
    """A fifth of the stations hidden after 1997, against a hurdle regression for each."""
    archive, rng = (
        np.load(data / "fields" / "gauges_trentino.npz"),
        np.random.default_rng(0),
    )
    early = archive["date"] < np.datetime64("1998")
    rain = np.where(
        np.isnan(archive["rain"]), np.nan, archive["rain"]
    )  # R's NA is a signalling NaN
    train, test = rain[early], rain[~early]
    known = np.flatnonzero((np.isfinite(train).sum(0) > 365) & np.isfinite(test).any(0))
    hidden = rng.choice(known, train.shape[1] // 5, replace=False)
    truth, scored = test[:, hidden], np.isfinite(test[:, hidden])
    test[:, hidden] = np.nan
    places = archive["lonlat"] * [np.cos(np.radians(archive["lonlat"][:, 1].mean())), 1]
    visible, began = np.setdiff1d(known, hidden), time.perf_counter()
    nearest = [
        visible[np.argsort(np.linalg.norm(places[visible] - places[s], axis=1))[:16]]
        for s in hidden
    ]
    draws = np.stack(
        [hurdle(train, test, s, near, DRAWS, rng) for s, near in zip(hidden, nearest)],
        axis=-1,
    )
    yield {
        "method": "hurdle regression",
        "CRPS": crps(draws[:, scored], truth[scored]),
        "seconds": time.perf_counter() - began,
    }
    began = time.perf_counter()
    model = inference.fit(
        models.Rainfall(ms.Graph.from_coordinates(places, 16)), train, ridge=10
    ).model
    draws = inference.impute(jax.random.key(0), model, test, draws=DRAWS)[:, :, hidden]
    yield {
        "method": "Rainfall",
        "CRPS": crps(draws[:, scored], truth[scored]),
        "seconds": time.perf_counter() - began,
    }


def edges():
    """50 sites, 75 true edges and 2,000 replicates; the penalty is chosen by BIC."""
    family = ms.MixedState(ms.Gaussian())
    for seed in range(3):
        rng, candidates = np.random.default_rng(seed), ms.Graph.complete(50)
        graph = ms.Graph.from_edges(rng.permutation(candidates.pairs)[:75], 50)
        d, h = (
            rng.choice([-1, 1], 75) * rng.uniform(low, 2 * low, 75)
            for low in (0.3, 0.2)
        )
        values = {"alpha[s]": -0.5, "alpha[-x^2]": 1.0, "alpha[x]": 0.0}
        values = {name: np.full(50, value) for name, value in values.items()} | {
            "beta[s,s]": d,
            "beta[x,x]": h,
        }
        truth = ms.AutoModel(
            family, graph, ms.default_terms(family, graph, shared=False)
        ).with_params(values)
        x, began = (
            inference.sample(jax.random.key(seed), truth, chains=2000),
            time.perf_counter(),
        )
        path = inference.select_edges(
            ms.AutoModel(
                family, candidates, ms.default_terms(family, candidates, shared=False)
            ),
            x,
        )
        found, real = (
            set(map(tuple, pairs.tolist())) for pairs in (path.edges, graph.pairs)
        )
        yield {
            "seed": seed,
            "found": len(found),
            "F1": 2 * len(found & real) / (len(found) + len(real)),
            "seconds": time.perf_counter() - began,
        }
