"""Gap filling on radar and gauges, and the recovery of edges."""

import time

import jax
import numpy as np
from baselines.rain import Kriging, hurdle
from scipy import ndimage
from subjects import KEY

import mixedstate as ms
from mixedstate import inference, models

DRAWS = 40
# The radar frames that are fitted, and those in which gaps are cut.
TRAINING = [0, 2, 4, 6]
TESTING = [12, 16, 20]
# A radar tile is 32×32, and its central 16×16 pixels are hidden.
TILE = 32
HIDDEN = np.pad(np.ones((16, 16), bool), 8)
# The step to which each radar's amounts are rounded.
STEPS = {"radar_knmi": 0.01, "radar_bom": 0.05}
# The regression predicts a gauge from this many of the nearest.
NEIGHBOURS = 16


def crps(draws, truth):
    """The continuous ranked probability score, E|X − y| − E|X − X′| / 2.

    This is its unbiased estimate from draws along the first axis, averaged over sites.
    """
    n = len(draws)
    error = np.abs(draws - truth).mean(axis=0)
    # The sum of |X − X′| over pairs is a weighted sum of the order statistics.
    weights = 2 * np.arange(n) - n + 1
    pair_total = np.tensordot(weights, np.sort(draws, axis=0), 1)
    return float(np.mean(error - pair_total / (n * (n - 1))))


def brier(draws, truth, step):
    """The Brier score for rain, where a draw is wet if it rounds to a step or more."""
    chance = (draws >= step / 2).mean(axis=0)
    return float(np.mean((chance - (truth > 0)) ** 2))


def since(began):
    return time.perf_counter() - began


def cut(frames, places):
    """The tile at each frame, top row and left column."""
    tiles = [frames[t, i : i + TILE, j : j + TILE] for t, i, j in places]
    return np.array(tiles, float)


def wet_places(rain, frames, count, rng):
    """Random tiles that have no gaps, and rain on more than a fifth of their pixels."""
    _, rows, cols = rain.shape
    places = []
    while len(places) < count:
        t = frames[rng.integers(len(frames))]
        place = (t, rng.integers(rows - TILE + 1), rng.integers(cols - TILE + 1))
        tile = cut(rain, [place])
        if np.isfinite(tile).all() and (tile > 0).mean() > 0.2:
            places.append(place)
    return places


def latent_fill(train, with_gaps):
    model = inference.fit(models.LatentField(), train).model
    return inference.impute(KEY, model, with_gaps, draws=DRAWS)


def radar(data):
    """16×16 gaps in radar, against Matérn kriging of √rain. Times include the fit."""
    for name, step in STEPS.items():
        rain = np.load(data / "fields" / f"{name}.npz")["rain"]
        rng = np.random.default_rng(0)
        train = rain[TRAINING]
        tiles = cut(rain, wet_places(rain, TESTING, 100, rng))
        truth = tiles[:, HIDDEN]

        began = time.perf_counter()
        kriging = Kriging(cut(rain, wet_places(rain, TRAINING, 200, rng)))
        results = {"kriging": (kriging.fill(tiles, HIDDEN, DRAWS, rng), since(began))}

        began = time.perf_counter()
        filled = latent_fill(train, np.where(HIDDEN, np.nan, tiles))
        results["latent field"] = (filled[:, :, HIDDEN], since(began))
        for method, (draws, seconds) in results.items():
            yield {
                "data": name,
                "method": method,
                "CRPS": crps(draws, truth),
                "Brier": brier(draws, truth, step),
                "seconds": seconds,
            }


def advected(earlier, frame):
    """The frame after `frame`, if the motion from `earlier` to it goes on."""
    import cv2

    roots = np.sqrt(np.nan_to_num([frame, earlier]))
    grey = np.round(255 * roots / roots.max()).astype(np.uint8)
    dense_flow = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    backward = dense_flow.calc(*grey, None)
    sources = np.indices(frame.shape) + np.moveaxis(backward[..., ::-1], -1, 0)
    return ndimage.map_coordinates(roots[0], sources, order=1, mode="nearest") ** 2


def nowcast(data):
    """The same gaps, with the previous frame moved along its flow as a covariate.

    The flow comes from the two frames before, so the hidden pixels play no part in it.
    """
    for name in STEPS:
        rain = np.load(data / "fields" / f"{name}.npz")["rain"]
        places = wet_places(rain, TESTING, 100, np.random.default_rng(0))
        training = [t for t in TRAINING if t >= 2]
        moved = np.zeros(rain.shape)
        for t in training + TESTING:
            moved[t] = advected(rain[t - 2], rain[t - 1])
        scores = ms.Marginal.of(rain[training]).normal_scores(moved)
        # The finest detail does not last from one frame to the next.
        scores = ndimage.gaussian_filter(scores, (0, 1, 1))

        began = time.perf_counter()
        model = models.LatentField(covariates={"previous": scores[training]})
        model = inference.fit(model, rain[training]).model
        tiles = cut(rain, places)
        at_tiles = model.with_covariates(previous=cut(scores, places))
        with_gaps = np.where(HIDDEN, np.nan, tiles)
        filled = inference.impute(KEY, at_tiles, with_gaps, draws=DRAWS)
        score = crps(filled[:, :, HIDDEN], tiles[:, HIDDEN])
        yield {"data": name, "CRPS": score, "seconds": since(began)}


def nearest_stations(places, station, candidates):
    distances = np.linalg.norm(places[candidates] - places[station], axis=1)
    return candidates[np.argsort(distances)[:NEIGHBOURS]]


def gauges(data):
    """A fifth of the stations hidden after 1997, against a hurdle regression each."""
    archive = np.load(data / "fields" / "gauges_trentino.npz")
    rng = np.random.default_rng(0)
    # R's NA is a signalling NaN, so it is replaced by a quiet one.
    rain = np.where(np.isnan(archive["rain"]), np.nan, archive["rain"])
    early = archive["date"] < np.datetime64("1998")
    train = rain[early]
    test = rain[~early]
    # A degree of longitude is shorter than one of latitude.
    latitude = np.radians(archive["lonlat"][:, 1].mean())
    places = archive["lonlat"] * [np.cos(latitude), 1]

    has_a_year = np.isfinite(train).sum(axis=0) > 365
    has_test_days = np.isfinite(test).any(axis=0)
    usable = np.flatnonzero(has_a_year & has_test_days)
    hidden = rng.choice(usable, train.shape[1] // 5, replace=False)
    visible = np.setdiff1d(usable, hidden)
    truth = test[:, hidden]
    scored = np.isfinite(truth)
    test[:, hidden] = np.nan

    # The latent field learns most from the last ten years, so the regression tries
    # both.
    for method, most in (("hurdle regression", len(train)), ("on ten years", 3650)):
        began = time.perf_counter()
        by_station = []
        for station in hidden:
            record = train[np.isfinite(train[:, station])][-most:]
            predictors = nearest_stations(places, station, visible)
            by_station.append(hurdle(record, test, station, predictors, DRAWS, rng))
        draws = np.stack(by_station, axis=-1)
        score = crps(draws[:, scored], truth[scored])
        yield {"method": method, "CRPS": score, "seconds": since(began)}

    began = time.perf_counter()
    model = inference.fit(models.LatentField(coordinates=places), train).model
    filled = inference.impute(KEY, model, test, draws=DRAWS)
    draws = filled[:, :, hidden]
    yield {
        "method": "latent field",
        "CRPS": crps(draws[:, scored], truth[scored]),
        "seconds": time.perf_counter() - began,
    }


def unshared_model(graph):
    """A mixed Gaussian model with values of its own for each site and edge."""
    family = ms.MixedState(ms.Gaussian())
    return ms.AutoModel(family, graph, ms.default_terms(family, graph, shared=False))


def random_couplings(least, count, rng):
    """Couplings of either sign, whose sizes lie between `least` and twice that."""
    signs = rng.choice([-1, 1], count)
    return signs * rng.uniform(least, 2 * least, count)


def edges():
    """50 sites, 75 true edges and 2,000 replicates; the penalty is chosen by BIC."""
    n_sites = 50
    n_edges = 75
    for seed in range(3):
        rng = np.random.default_rng(seed)
        candidates = ms.Graph.complete(n_sites)
        graph = ms.Graph.from_edges(
            rng.permutation(candidates.pairs)[:n_edges], n_sites
        )
        values = {
            "alpha[s]": np.full(n_sites, -0.5),
            "alpha[-x^2]": np.full(n_sites, 1.0),
            "alpha[x]": np.full(n_sites, 0.0),
            "beta[s,s]": random_couplings(0.3, n_edges, rng),
            "beta[x,x]": random_couplings(0.2, n_edges, rng),
        }
        truth = unshared_model(graph).with_params(values)
        x = inference.sample(jax.random.key(seed), truth, chains=2000)

        began = time.perf_counter()
        path = inference.select_edges(unshared_model(candidates), x)
        found = set(map(tuple, path.edges.tolist()))
        real = set(map(tuple, graph.pairs.tolist()))
        yield {
            "seed": seed,
            "found": len(found),
            "F1": 2 * len(found & real) / (len(found) + len(real)),
            "seconds": time.perf_counter() - began,
        }
