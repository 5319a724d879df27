"""Judging and choosing fitted models: the bootstrap, criteria, scores and the lasso."""

import jax
import numpy as np
import pytest
from mixed_chain import CHAIN, GAUSSIAN, values
from scipy import stats

import mixedstate as ms
from mixedstate import inference


def test_the_bootstrap_agrees_with_the_sandwich(key):
    x, _ = inference.sample(key, CHAIN, (3000,), sweeps=50, chains=2)
    fitted = inference.fit(CHAIN, x)
    n_samples = 150
    spread = inference.bootstrap(
        jax.random.key(1), fitted.model, x, samples=n_samples, sweeps=20
    )

    # A standard deviation of n normal draws has a relative error of 1/√(2n).
    relative_error = 1 / np.sqrt(2 * n_samples)
    np.testing.assert_allclose(
        values(spread.stderr), values(fitted.stderr), rtol=4.5 * relative_error
    )
    for name, (low, high) in spread.interval().items():
        assert low < fitted.params[name] < high


def test_criteria_scores_and_checks_prefer_the_true_model(key):
    x, held_out = inference.sample(key, CHAIN, (3000,), sweeps=50, chains=2)
    right = inference.fit(CHAIN, x)
    wrong = inference.fit(CHAIN.fix(d=0.0), x)
    assert right.aic < wrong.aic
    assert right.bic < wrong.bic

    right_score = inference.log_score(right.model, held_out)
    wrong_score = inference.log_score(wrong.model, held_out)
    assert right_score.value > wrong_score.value

    def largest_z_score(model):
        check = inference.simulation_check(jax.random.key(0), model, x, sweeps=20)
        return np.abs(check.columns["z"]).max()

    assert largest_z_score(right.model) < 1.5 < largest_z_score(wrong.model)


def test_the_log_score_of_rounded_values_is_that_of_their_bins():
    # Each site is zero with probability 1/2, and otherwise a standard exponential.
    family = ms.MixedState(ms.Exponential())
    model = ms.AutoModel(family, ms.Lattice([1]), [ms.SiteTerm("rate", "-x", 1.0)])
    x = [0, 1.0]
    rounds_to_zero = 0.5 + 0.5 * stats.expon.cdf(0.25)
    rounds_to_one = 0.5 * (stats.expon.cdf(1.25) - stats.expon.cdf(0.75))
    expected = np.log([rounds_to_zero, rounds_to_one]).mean()

    rounded = inference.log_score(model, x, resolution=0.5)
    assert rounded.value == pytest.approx(expected)
    unrounded = inference.log_score(model, x)
    assert unrounded.value == pytest.approx(np.log(0.5) - 0.5)


def test_the_lasso_path_finds_the_edges(key):
    links = [[i, i + 1] for i in range(9)]
    ring = ms.Graph.from_edges([*links, [0, 9]], 12)  # Two sites are isolated.
    x = inference.sample(key, CHAIN.on(ring), chains=1500, sweeps=20)
    candidates = ms.Graph.complete(12)
    terms = ms.default_terms(GAUSSIAN, candidates, shared=False)

    path = inference.select_edges(ms.AutoModel(GAUSSIAN, candidates, terms), x)
    assert sorted(path.edges.tolist()) == sorted(ring.pairs.tolist())
    assert not path.kept[0].any()
    assert path.kept[-1].sum() > 10
    assert path.fit.model.integrability()
