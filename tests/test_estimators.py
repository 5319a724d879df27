import numpy as np
import pytest
from scipy import stats

import mixedstate as ms
from mixedstate import inference, models, testing

GAUSSIAN = ms.MixedState(ms.Gaussian())
TERMS = [
    ms.SiteTerm("a", "s", -0.5),
    ms.SiteTerm("b", "-x^2", 1.0),
    ms.EdgeTerm("d", ("s", "s"), 0.6),
    ms.EdgeTerm("h", ("x", "x"), 0.6),
]
CHAIN = ms.AutoModel(GAUSSIAN, ms.Lattice([1]), TERMS)


def values(mapping):
    return np.array(list(mapping.values()))


@pytest.mark.parametrize(
    "engine", [inference.MaximumLikelihood(), inference.BlockLikelihood()], ids=repr
)
def test_monte_carlo_fits_agree_with_the_exact_one(engine, key):
    truth = CHAIN.on(ms.Graph.from_edges([[0, 1], [1, 2], [2, 0], [2, 3]]))
    x = inference.sample(key, truth, chains=400, engine=inference.Exact())
    x[::2, 0] *= 2  # under a wrong model, pseudo-likelihood aims elsewhere
    exact, fitted, pseudo = (
        inference.fit(truth, x, engine=e) for e in (inference.Exact(), engine, None)
    )
    errors = [
        np.abs((values(f.params) - values(exact.params)) / values(exact.stderr)).max()
        for f in (fitted, pseudo)
    ]
    assert fitted.converged
    assert errors[0] < 0.15 < errors[1]


@pytest.mark.parametrize("gaps", [0, 0.2])
def test_block_likelihood_recovers_a_long_chain(gaps, key):
    x = np.array(inference.sample(key, CHAIN, (8000,), sweeps=50))
    x[np.random.default_rng(0).random(8000) < gaps] = np.nan
    fitted = inference.fit(
        CHAIN, x, engine=inference.BlockLikelihood(sites=16, sweeps=5), max_steps=120
    )
    assert (
        np.abs(values(fitted.params) - values(CHAIN.params)) < 4 * values(fitted.stderr)
    ).all()
    assert values(fitted.stderr).max() < 0.15


def test_pseudo_likelihood_keeps_its_guarantee(depth):
    report = testing.check_engine(
        inference.PseudoLikelihood(),
        ms.AutoModel(GAUSSIAN, ms.Lattice([1])),
        examples=4 * depth,
    )
    assert report.rows()[0]["result"].startswith("held")


def test_the_bootstrap_agrees_with_the_sandwich(key):
    x = inference.sample(key, CHAIN, (3000,), sweeps=50)
    fitted = inference.fit(CHAIN, x)
    spread = inference.bootstrap(key, fitted.model, x, samples=150, sweeps=50)
    np.testing.assert_allclose(
        values(spread.stderr), values(fitted.stderr), rtol=4.5 / np.sqrt(2 * 150)
    )
    assert all(
        low < fitted.params[name] < high
        for name, (low, high) in spread.interval().items()
    )


def test_criteria_scores_and_checks_prefer_the_true_model(key):
    x, held_out = inference.sample(key, CHAIN, (3000,), sweeps=50, chains=2)
    right, wrong = inference.fit(CHAIN, x), inference.fit(CHAIN.fix(d=0.0), x)
    assert right.aic < wrong.aic
    assert right.bic < wrong.bic
    assert (
        inference.log_score(right.model, held_out).value
        > inference.log_score(wrong.model, held_out).value
    )
    worst = [
        np.abs(
            inference.simulation_check(key, f.model, x, sweeps=50).columns["z"]
        ).max()
        for f in (right, wrong)
    ]
    assert worst[0] < 1.5 < worst[1]


def test_the_log_score_of_rounded_values_is_that_of_their_bins():
    model = ms.AutoModel(
        ms.MixedState(ms.Exponential()),
        ms.Lattice([1]),
        [ms.SiteTerm("rate", "-x", 1.0)],
    )
    bins = [
        0.5 + 0.5 * stats.expon.cdf(0.25),
        0.5 * (stats.expon.cdf(1.25) - stats.expon.cdf(0.75)),
    ]
    assert inference.log_score(model, [0, 1.0], resolution=0.5).value == pytest.approx(
        np.log(bins).mean()
    )
    assert inference.log_score(model, [0, 1.0]).value == pytest.approx(
        np.log(0.5) - 0.5
    )


def test_the_lasso_path_finds_the_edges(key):
    ring, candidates = (
        ms.Graph.from_edges([[i, i + 1] for i in range(9)] + [[0, 9]], 12),
        ms.Graph.complete(12),
    )
    x = inference.sample(key, CHAIN.on(ring), chains=1500, sweeps=50)
    path = inference.select_edges(
        ms.AutoModel(
            GAUSSIAN, candidates, ms.default_terms(GAUSSIAN, candidates, shared=False)
        ),
        x,
    )
    assert sorted(path.edges.tolist()) == sorted(ring.pairs.tolist())
    assert not path.kept[0].any()
    assert path.kept[-1].sum() > 10
    assert path.fit.model.integrability()


def test_rainfall_on_gauges_fills_a_hidden_station(key):
    rng = np.random.default_rng(0)
    places = rng.random((8, 2))
    storm = rng.multivariate_normal(
        np.zeros(8),
        np.exp(-np.linalg.norm(places[:, None] - places, axis=-1) / 2),
        1200,
    )
    rain = np.maximum(storm, 0) ** 2
    model = inference.fit(
        models.Rainfall(ms.Graph.from_coordinates(places, 4)), rain[:1000]
    ).model
    drawn = inference.impute(
        key, model, np.where(np.arange(8) == 0, np.nan, rain[1000:]), draws=50
    )[..., 0]
    assert model.integrability()
    assert np.mean(((drawn > 0).mean(0) - (rain[1000:, 0] > 0)) ** 2) < 0.5 * np.var(
        rain[1000:, 0] > 0
    )
