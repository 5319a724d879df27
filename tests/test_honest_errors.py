"""Standard errors and criteria when the model is wrong, and when it is right."""

import pickle

import jax
import numpy as np
import pytest
from mixed_chain import CHAIN
from scipy import signal, stats

import mixedstate as ms
from mixedstate import inference

LINE = ms.Lattice([1])
COINS = ms.AutoModel(ms.Bernoulli(), LINE, [ms.SiteTerm("a", "x")])
NORMAL = ms.AutoModel(
    ms.Gaussian(), LINE, [ms.SiteTerm("b", "-x^2"), ms.SiteTerm("c", "x")]
)


def drifting(rng, n_replicates, n_sites):
    """Standard normal values about a level that wanders over the whole record."""
    steps = rng.normal(size=n_replicates * n_sites)
    memory = 1 - 40 / len(steps)
    level = signal.lfilter([0.3 * np.sqrt(1 - memory**2)], [1, -memory], steps)
    return (level + rng.normal(size=len(level))).reshape(n_replicates, n_sites)


def build(p):
    return NORMAL.with_params(b=p["b"], c=p["c"])


ROUTES = {
    "one field": lambda x, **o: inference.fit(NORMAL, x.ravel(), **o),
    "replicates": lambda x, **o: inference.fit(NORMAL, x, **o),
    "stream": lambda x, **o: inference.fit(NORMAL, inference.Stream(lambda: x), **o),
    "graph": lambda x, **o: inference.fit(
        NORMAL.on(ms.Graph.from_edges([], 400)), x, **o
    ),
    "function": lambda x, **o: inference.fit(build, x, init={"b": 0.5, "c": 0.0}, **o),
    "least squares": lambda x, **o: inference.fit(
        NORMAL, x, engine=inference.LeastSquares(), **o
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_errors_cover_when_the_model_is_wrong(route):
    rng = np.random.default_rng(0)
    n_fits = 40
    covered = {"robust": 0, "model": 0}
    for _ in range(n_fits):
        x = drifting(rng, 12, 400)
        for errors in covered:
            fitted = ROUTES[route](x, errors=errors)
            covered[errors] += abs(fitted.params["c"]) < 1.96 * fitted.stderr["c"]
    assert covered["robust"] >= stats.binom.ppf(0.001, n_fits, 0.95) > covered["model"]


def test_errors_still_cover_when_the_model_is_right(key):
    n_fits = 1000
    x = inference.sample(key, CHAIN, (1024,), sweeps=50, chains=n_fits)
    fits = jax.jit(jax.vmap(lambda field: inference.fit(CHAIN, field)))(x)
    distances = [
        np.abs(fits.params[name] - truth) / fits.stderr[name]
        for name, truth in CHAIN.params.items()
    ]
    assert 0.92 < np.mean(np.array(distances) < 1.96) < 0.97


@pytest.mark.parametrize("engine", [None, inference.Exact()], ids=["pseudo", "exact"])
def test_groups_give_the_cluster_sandwich(engine):
    rng = np.random.default_rng(0)
    names = np.array(["ash", "elm", "oak", "yew", "fir"]).repeat(8)
    x = rng.random((40, 6)) < rng.uniform(0.1, 0.9, 5).repeat(8)[:, None]
    fitted = inference.fit(COINS, x, errors=names, engine=engine)

    p = x.mean()
    scores = (x - p).reshape(5, -1).sum(1)
    sandwich = np.sqrt(5 / 4 * scores @ scores) / (x.size * p * (1 - p))
    widened = sandwich * stats.t.ppf(0.975, 4) / 1.96
    assert fitted.stderr["a"] == pytest.approx(widened, rel=0.015)


def test_a_smooth_covariate_is_not_significant_by_chance():
    rng = np.random.default_rng(0)
    n_fits = 40
    significant = 0
    for _ in range(n_fits):
        # All the replicates share one pattern, which the covariate does not cause.
        pattern, covariate = (np.cumsum(rng.normal(size=400)) % 8 / 8 for _ in range(2))
        x = pattern + rng.normal(size=(8, 400))
        terms = [*NORMAL.terms, ms.SiteTerm("w", "x", weight=covariate)]
        fitted = inference.fit(ms.AutoModel(ms.Gaussian(), LINE, terms), x)
        significant += abs(fitted.params["w"]) > 1.96 * fitted.stderr["w"]
    assert significant <= stats.binom.ppf(0.999, n_fits, 0.05)


def test_the_block_bootstrap_sees_what_the_model_does_not(key):
    x = drifting(np.random.default_rng(1), 12, 400)
    fitted = inference.fit(NORMAL, x, errors="model")
    found = inference.bootstrap(key, fitted.model, x, samples=200)
    # The estimate of c is about the mean, whose error the replicates' means give.
    expected = stats.sem(x.mean(1)) / x.var()
    assert found.stderr["c"] == pytest.approx(expected, rel=4.5 / np.sqrt(2 * 200))
    assert found.stderr["c"] > 3 * fitted.stderr["c"]


def test_the_bootstrap_counts_its_failures(key):
    """A resample fails if it misses the one replicate that is not all zeros."""
    terms = [ms.SiteTerm("a", "s"), ms.SiteTerm("rate", "-x")]
    model = ms.AutoModel(ms.MixedState(ms.Exponential()), LINE, terms)
    x = np.zeros((12, 30))
    x[0, :9] = np.arange(1, 10)
    found = inference.bootstrap(key, model, x, samples=200)
    low, high = stats.binom.interval(0.9999, 200, (11 / 12) ** 11)
    assert low < found.failures < high
    assert len(found.samples["a"]) == 200 - found.failures


def test_criteria_of_different_sites_are_not_comparable(key):
    x = np.array(inference.sample(key, CHAIN, (1024,), sweeps=50))
    whole = inference.fit(CHAIN, x)
    left, right = (
        inference.fit(CHAIN, x, mask=np.arange(1024) // 512 == k) for k in (0, 1)
    )
    for first, second in [(whole, left), (left, right)]:
        with pytest.raises(ms.DataError, match="different sites"):
            min(first.aic, second.aic)
        with pytest.raises(ms.DataError, match="different sites"):
            first.bic - second.bic
    assert whole.aic < inference.fit(CHAIN.fix(d=0.0), x).aic
    assert "on 1,024 sites" in repr(pickle.loads(pickle.dumps(whole.aic)))


@pytest.mark.parametrize(
    ("errors", "message"),
    [
        ("sandwich", "'robust', 'model' or"),
        (np.zeros(8), "at least two groups"),
        (np.arange(5), "the groups have shape"),
    ],
)
def test_bad_errors_name_the_cause(errors, message):
    with pytest.raises(ms.DataError, match=message):
        inference.fit(COINS, np.eye(8)[:3], errors=errors)
