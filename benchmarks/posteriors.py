"""Whether posteriors are right, and how long they take."""

import itertools

import jax
import numpy as np
from scipy import special, stats
from timing import first_and_warm

import mixedstate as ms
from mixedstate import inference, models

MIXED = ms.MixedState(ms.Gaussian())
SITE_TERMS = [ms.SiteTerm("a", "s"), ms.SiteTerm("b", "-x^2"), ms.SiteTerm("c", "x")]
ATOMS_COUPLED = [*SITE_TERMS, ms.EdgeTerm("d", ("s", "s"))]
ALL_COUPLED = [*ATOMS_COUPLED, ms.EdgeTerm("h", ("x", "x"), bounds=(0, np.inf))]


def log_z_by_transfer(log_weights, log_links, length):
    """log Z of a chain of so many slices, from the states of one slice."""
    log_transfer = log_links + (log_weights[:, None] + log_weights) / 2
    # Powers by repeated squaring have no negative entries, so nothing cancels.
    power, log_scale = np.exp(log_transfer - log_transfer.max()), log_transfer.max()
    ends = np.exp(log_weights / 2)
    vector, total = ends, 0.0
    for bit in f"{length - 1:b}"[::-1]:
        if bit == "1":
            vector = power @ vector
            total += log_scale + np.log(vector.max())
            vector /= vector.max()
        power = power @ power
        log_scale = 2 * log_scale + np.log(power.max())
        power /= power.max()
    return total + np.log(ends @ vector)


def log_z_of_strip(p, shape):
    """With only atoms coupled, the values integrate out and leave an Ising strip."""
    rows, length = shape
    states = np.array(list(itertools.product([0, 1], repeat=rows)))
    log_mass = p["a"] + p["c"] ** 2 / (4 * p["b"]) + np.log(np.pi / p["b"]) / 2
    within = log_mass * states.sum(1) + p["d"] * (states[:, 1:] * states[:, :-1]).sum(1)
    return log_z_by_transfer(within, p["d"] * states @ states.T, length)


def log_z_of_chain(p, shape):
    """With values coupled too, by the trapezoid rule over each site's value."""
    if p["h"] < 0 or p["h"] >= p["b"]:
        return np.inf
    grid, step = np.linspace(-16, 16, 81, retstep=True)
    x = np.append(0, grid)
    s = np.append(0, np.ones_like(grid))
    log_weights = s * (p["a"] + np.log(step)) - p["b"] * x**2 + p["c"] * x
    log_links = p["d"] * np.outer(s, s) + p["h"] * np.outer(x, x)
    return log_z_by_transfer(log_weights, log_links, *shape)


def exact_moments(model, x, log_z, near):
    """The means and deviations, by importance sampling around some draws."""
    law = stats.multivariate_t(near.mean(0), 1.3 * np.cov(near.T), df=6, seed=0)
    points = law.rvs(20_000)
    names = list(model.params)
    totals = model.with_params(dict.fromkeys(names, 1.0)).statistics(x)
    log_weights = points @ [float(totals[name]) for name in names] - law.logpdf(points)
    for row, point in enumerate(points):
        p = dict(zip(names, point))
        log_weights[row] -= log_z(p, x.shape) if p["b"] > 0 else np.inf
    weights = special.softmax(log_weights)
    mean = weights @ points
    return mean, np.sqrt(weights @ (points - mean) ** 2)


STRIPS = {
    "4×50, d = 0.5": (ATOMS_COUPLED, (4, 50), {"a": -1.4, "d": 0.5}, log_z_of_strip),
    "4×50, d = 1.5": (ATOMS_COUPLED, (4, 50), {"a": -3.2, "d": 1.5}, log_z_of_strip),
    "6×150, d = 1.2": (ATOMS_COUPLED, (6, 150), {"a": -2.8, "d": 1.2}, log_z_of_strip),
    "chain of 200, h = 0.5": (
        ALL_COUPLED,
        (200,),
        {"a": -1.5, "d": 1, "h": 0.5},
        log_z_of_chain,
    ),
    "chain of 400, h = 0": (
        ALL_COUPLED,
        (400,),
        {"a": -1.5, "d": 1, "h": 0},
        log_z_of_chain,
    ),
}


def strips():
    """The largest error over all parameters and three data sets, under a flat prior.

    That of a mean is in exact standard deviations, and that of a width in percent.
    """
    engines = {"adjusted": None, "exchange": inference.Exchange()}
    for name, (terms, shape, values, log_z) in STRIPS.items():
        model = ms.AutoModel(MIXED, ms.Lattice.within(1, ndim=len(shape)), terms)
        truth = model.with_params(values, b=1.0, c=0.3)
        errors = {engine: [] for engine in engines}
        for seed in range(3):
            data_key, key = jax.random.split(jax.random.key(seed))
            x = np.asarray(inference.sample(data_key, truth, shape, sweeps=2000))
            exact = None
            for label, engine in engines.items():
                draws = inference.posterior(key, model, x, engine=engine).draws
                points = np.column_stack([np.ravel(d) for d in draws.values()])
                mean, spread = exact = exact or exact_moments(model, x, log_z, points)
                of_means = np.abs(points.mean(0) - mean) / spread
                of_widths = 100 * np.abs(points.std(0) / spread - 1)
                errors[label].append([of_means.max(), of_widths.max()])
        row = {"field": name}
        for label, found in errors.items():
            row[f"{label}, mean"], row[f"{label}, width"] = np.max(found, axis=0)
        yield row


PRIOR = {
    "a": stats.norm(-1.5, 0.5),
    "b": stats.norm(1.5, 0.2),
    "c": stats.norm(0, 0.3),
    "d": stats.norm(0.4, 0.2),
    "h": stats.norm(0.2, 0.2),
}


def log_prior(params):
    laws = [(params[name], *law.args) for name, law in PRIOR.items()]
    return sum(jax.scipy.stats.norm.logpdf(*arguments) for arguments in laws)


def calibration():
    """Simulation-based calibration on 16², from 400 draws of the prior.

    p is that of Kolmogorov and Smirnov's test that the truth's ranks are uniform.
    """
    model = ms.AutoModel(MIXED, ms.Lattice.within(1), ALL_COUPLED)
    rng = np.random.default_rng(1)
    ranks = []
    while len(ranks) < 400:
        truth = {name: law.rvs(random_state=rng) for name, law in PRIOR.items()}
        if not 0 < 2 * truth["h"] < truth["b"]:
            continue
        data_key, key = jax.random.split(jax.random.key(len(ranks)))
        x = inference.sample(data_key, model.with_params(truth), (16, 16), sweeps=2000)
        draws = inference.posterior(key, model, x, prior=log_prior, draws=250).draws
        ranks.append([np.mean(draws[name] < truth[name]) for name in PRIOR])
    for name, own in zip(PRIOR, np.transpose(ranks)):
        covered = np.mean(np.abs(own - 0.5) < 0.45)
        p = stats.kstest(own, "uniform").pvalue
        yield {"parameter": name, "p": p, "in the 90% interval": covered}


def speed():
    """Seconds for 4,000 draws of the motion texture's 11 parameters."""
    truth = models.MotionTexture(a=0, b=2, c=0, d=(0.2,) * 4, h=(0.3,) * 4)
    key = jax.random.key(0)
    for side in (64, 256):
        x = inference.sample(key, truth, (side, side), sweeps=200)
        results = []

        def call(x=x, results=results):
            results.append(inference.posterior(key, models.MotionTexture(), x))

        first, warm = first_and_warm(call)
        least = min(results[0].diagnostics.columns["ess"])
        yield {"side": side, "first": first, "warm": warm, "least ESS": least}
