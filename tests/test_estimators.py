"""The engines of `fit`, against exact answers and known truths."""

import numpy as np
import pytest
from mixed_chain import CHAIN, GAUSSIAN, values

import mixedstate as ms
from mixedstate import inference, testing


def largest_z_score(params, expected, stderr):
    errors = values(params) - values(expected)
    return np.max(np.abs(errors) / values(stderr))


@pytest.mark.parametrize(
    "engine", [inference.MaximumLikelihood(), inference.BlockLikelihood()], ids=repr
)
def test_monte_carlo_fits_agree_with_the_exact_one(engine, key):
    truth = CHAIN.on(ms.Graph.from_edges([[0, 1], [1, 2], [2, 0], [2, 3]]))
    x = inference.sample(key, truth, chains=400, engine=inference.Exact())
    x[::2, 0] *= 2  # Under a wrong model, pseudo-likelihood aims elsewhere.
    exact = inference.fit(truth, x, engine=inference.Exact())
    pseudo = inference.fit(truth, x)
    assert largest_z_score(pseudo.params, exact.params, exact.stderr) > 0.15

    fitted = inference.fit(truth, x, engine=engine)
    assert fitted.converged
    assert largest_z_score(fitted.params, exact.params, exact.stderr) < 0.15


@pytest.mark.parametrize("missing_share", [0, 0.2])
def test_block_likelihood_recovers_a_long_chain(missing_share, key):
    x = np.array(inference.sample(key, CHAIN, (8000,), sweeps=50))
    x[np.random.default_rng(0).random(8000) < missing_share] = np.nan
    engine = inference.BlockLikelihood(sites=16, sweeps=5)
    fitted = inference.fit(CHAIN, x, engine=engine, max_steps=120)
    assert largest_z_score(fitted.params, CHAIN.params, fitted.stderr) < 4
    assert values(fitted.stderr).max() < 0.15


def test_pseudo_likelihood_keeps_its_guarantee(depth):
    engine = inference.PseudoLikelihood()
    model = ms.AutoModel(GAUSSIAN, ms.Lattice([1]))
    report = testing.check_engine(engine, model, examples=4 * depth)
    assert report.rows()[0]["result"].startswith("held")
