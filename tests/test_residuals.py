"""Residuals, predictions, the test of dependence, and cross-validation."""

import jax
import numpy as np
import pytest
import small_binary
from mixed_chain import CHAIN
from scipy import special, stats

import mixedstate as ms
from mixedstate import inference

NARROW = stats.norm(5000, 0.01)
LAWS = {
    "narrow": (ms.Gaussian(), (0.5 / NARROW.var(), 5000 / NARROW.var()), NARROW),
    "spiked gamma": (
        ms.Gamma(),
        {"-x": 2.0, "log x": 0.2},
        stats.gamma(0.2, scale=0.5),
    ),
    "beta": (ms.Beta(), {"log x": 0.6, "log(1-x)": 4.0}, stats.beta(0.6, 4)),
    "log-normal": (ms.LogNormal(), (0.5, 1.0), stats.lognorm(1, scale=np.e)),
    "decreasing": (
        ms.Transformed(ms.Gamma(), ms.Power(-1)),
        {"-x": 1.0, "log x": 5.0},
        stats.invgamma(5),
    ),
    "poisson": (ms.Poisson(), (np.log(300.0),), stats.poisson(300)),
    "overdispersed": (ms.NegativeBinomial(0.7), (np.log(0.9),), stats.nbinom(0.7, 0.1)),
}


def independent(family, theta):
    values = theta if isinstance(theta, dict) else dict(zip(family.names, theta))
    terms = [ms.SiteTerm(name, name, value) for name, value in values.items()]
    return ms.AutoModel(family, ms.Lattice([1]), terms)


@pytest.mark.parametrize("name", LAWS)
def test_residuals_and_means_are_those_of_scipy(name, key):
    family, theta, twin = LAWS[name]
    model = independent(family, theta)
    x = twin.ppf([1e-4, 0.1, 0.5, 0.8, 0.9999])
    u = inference.residuals(key, model, x)
    below = twin.cdf(x - 1) if hasattr(twin, "pmf") else twin.cdf(x)
    tolerance = 1e-3 if name == "narrow" else 1e-6
    assert np.all((u > below - tolerance) & (u < twin.cdf(x) + tolerance))
    mean = inference.predict(model, x).mean
    np.testing.assert_allclose(mean, twin.mean(), rtol=1e-4)


def test_an_atom_within_the_support_is_a_step_that_is_drawn_across(key):
    law = ms.MixedGaussianLaw(0.3, 1.0, 2.0)
    model = independent(ms.MixedState(ms.Gaussian()), law.natural())
    x = np.concatenate([[-1.0, 2.0], np.zeros(2000)])
    u = inference.residuals(key, model, x)
    continuous = 0.7 * stats.norm(1, 2).cdf([-1, 2, 0])
    np.testing.assert_allclose(u[:2], continuous[:2] + np.array([0, 0.3]), atol=1e-6)
    assert stats.kstest(u[2:], stats.uniform(continuous[2], 0.3).cdf).pvalue > 1e-3
    predicted = inference.predict(model, x[:1])
    found = [predicted.atom, predicted.mean_off_atoms, predicted.mean]
    np.testing.assert_allclose(np.ravel(found), [0.3, 1.0, 0.7], atol=1e-5)


def test_residuals_are_uniform_and_independent_only_under_the_true_model():
    x = np.array(inference.sample(jax.random.key(1), CHAIN, (8000,), sweeps=50))
    x[101] = np.nan
    u = inference.residuals(jax.random.key(2), CHAIN, x)
    assert np.flatnonzero(np.isnan(u)).tolist() == [100, 101, 102]
    one_colour = u[104::2]
    assert stats.kstest(one_colour, "uniform").pvalue > 1e-3
    assert stats.pearsonr(one_colour[1:], one_colour[:-1]).pvalue > 1e-3
    wrong = inference.residuals(jax.random.key(2), CHAIN.with_params(d=0.0, h=0.0), x)
    assert stats.kstest(wrong[104::2], "uniform").pvalue < 1e-6


def regression(height):
    terms = [
        ms.SiteTerm("a", "x"),
        ms.SiteTerm("height", "x", weight=height),
        ms.EdgeTerm("d", ("x", "x")),
    ]
    return ms.AutoModel(ms.Poisson(), ms.Lattice.within(1), terms)


def test_the_dependence_test_keeps_its_level_under_a_trend_and_overdispersion():
    rng = np.random.default_rng(0)
    height = np.linspace(-1, 1, 24)[:, None]
    model = regression(height)
    p_values = []
    for _ in range(80):
        x = rng.poisson(np.exp(1 + height) * rng.gamma(3, 1 / 3, (24, 24)))
        p_values.append(inference.dependence_test(model, x, samples=0).p)
    assert stats.kstest(p_values, "uniform").pvalue > 1e-3


def test_the_dependence_test_finds_attraction_by_morans_score():
    x = small_binary.draw(np.random.default_rng(0), np.full((150, 4), -1.0), 1.0)
    model = ms.AutoModel(ms.Bernoulli(), small_binary.GRAPH)
    test = inference.dependence_test(model, x, samples=39)
    products = np.prod((x - x.mean())[:, small_binary.PAIRS], axis=-1)
    z = products.sum() / np.sqrt(np.sum(products**2))
    assert list(test.z.values()) == pytest.approx([z], rel=1e-4)
    assert test.statistic == pytest.approx(z**2, rel=1e-3)
    assert test.p == 1 / 40


def test_cross_validation_scores_each_block_from_the_others_alone():
    x = small_binary.draw(np.random.default_rng(0), np.full((400, 4), -1.0), 1.0)
    model = ms.AutoModel(ms.Bernoulli(), small_binary.GRAPH)
    blocks = np.array(["west", "west", "east", "east"])
    alone = inference.cross_validate(
        model.replace(terms=model.terms[:1]), x, blocks=blocks
    )
    assert alone.names == ["east", "west"]
    expected = stats.bernoulli(x[:, :2].mean()).logpmf(x[:, 2:]).mean()
    assert alone.log_scores[0] == pytest.approx(expected, rel=1e-4)

    # With the coupling known, site 3 is the only neighbour of the east's site 2 unseen.
    coupled = model.fix({"beta[x,x]": 1.0})
    engine = inference.MaximumLikelihood()
    found = inference.cross_validate(
        coupled, x, blocks=blocks, engine=engine, max_steps=60
    )
    joint = np.exp(small_binary.log_probabilities(np.full(4, -1.0), 1.0))
    given = joint * (small_binary.STATES[:, :2] == x[:, None, :2]).all(-1)
    shares = given @ small_binary.STATES[:, 2:] / given.sum(1, keepdims=True)
    expected = special.xlogy(1, np.where(x[:, 2:], shares, 1 - shares)).mean()
    assert found.log_scores[0] == pytest.approx(expected, abs=0.01)
    assert found.log_score.value > alone.log_score.value


def test_default_blocks_are_equal_and_compact():
    x = np.random.default_rng(0).poisson(3, (8, 16))
    lattice = ms.Lattice.within(1)
    graph = ms.Graph(lattice.adjacency(x.shape))
    for sites, data in ((lattice, x), (graph, x.ravel())):
        model = ms.AutoModel(ms.Poisson(), sites, [ms.SiteTerm("a", "x")])
        blocks = inference.cross_validate(model, data, blocks=4).blocks.reshape(x.shape)
        assert np.bincount(blocks.ravel()).tolist() == [32] * 4
        cut = sum(np.count_nonzero(np.diff(blocks, axis=axis)) for axis in (0, 1))
        assert cut < 60  # of 232 edges; random blocks would cut 174
