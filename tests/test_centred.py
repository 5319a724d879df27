"""Centred models, whose site terms describe the mean."""

import jax
import numpy as np
import pytest
import small_binary
from scipy import optimize, special, stats
from small_binary import ADJACENCY, GRAPH

import mixedstate as ms
from mixedstate import inference, io, testing

SIDE = 12
HEIGHT = np.array([-1.0, 0.5, 0.0, 2.0])
AUTOREGRESSION = ms.AutoModel(
    ms.Gaussian(),
    ms.Lattice.within(1),
    [ms.SiteTerm("b", "-x^2"), ms.SiteTerm("c", "x"), ms.EdgeTerm("h", ("x", "x"))],
    centred=True,
)
NEIGHBOURS = AUTOREGRESSION.graph.adjacency((SIDE, SIDE)).toarray().astype(float)
AUTOLOGISTIC = ms.AutoModel(
    ms.Bernoulli(),
    GRAPH,
    [
        ms.SiteTerm("a", "x", -0.4),
        ms.SiteTerm("height", "x", 0.7, weight=HEIGHT),
        ms.EdgeTerm("d", ("x", "x"), 1.1),
    ],
    centred=True,
)


def covariance(variance, coupling, neighbours=NEIGHBOURS):
    return variance * np.linalg.inv(np.eye(len(neighbours)) - coupling * neighbours)


def as_autoregression(params):
    """The mean, the conditional variance and the coupling."""
    return np.array([params["c"], 1, params["h"]]) / (2 * params["b"])


@pytest.fixture(scope="module")
def yields():
    """A conditional autoregression that lies far from zero."""
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal(np.full(SIDE**2, 40.0), covariance(0.5, 0.2))
    return x.reshape(SIDE, SIDE)


def test_a_centred_gaussian_is_the_conditional_autoregression(yields):
    model = AUTOREGRESSION.with_params(b=1.0, c=80.0, h=0.4)
    law = stats.multivariate_normal(np.full(SIDE**2, 40.0), covariance(0.5, 0.2))
    fields = np.stack([yields, yields[::-1] + 0.3])
    with jax.enable_x64(True):
        found = np.asarray(model.log_density(fields))
    expected = law.logpdf(fields.reshape(2, -1))
    assert found[0] - found[1] == pytest.approx(expected[0] - expected[1], rel=1e-9)


@pytest.mark.parametrize("masked", [False, True])
def test_pseudo_likelihood_equals_least_squares_about_the_mean(yields, masked):
    kept = np.ones(SIDE**2, bool)
    if masked:
        kept = np.random.default_rng(1).random(SIDE**2) > 0.2
    x = yields.ravel()[kept]
    neighbours = NEIGHBOURS[np.ix_(kept, kept)]

    def residuals(p):
        return x - p[0] - p[1] * neighbours @ (x - p[0])

    mean, coupling = optimize.least_squares(residuals, [40, 0], xtol=1e-12).x
    expected = [mean, np.mean(residuals([mean, coupling]) ** 2), coupling]
    fitted = inference.fit(AUTOREGRESSION, yields, mask=kept.reshape(SIDE, SIDE))
    np.testing.assert_allclose(as_autoregression(fitted.params), expected, rtol=2e-4)
    log_likelihood = stats.norm.logpdf(
        residuals([mean, coupling]), 0, expected[1] ** 0.5
    )
    assert fitted.log_likelihood == pytest.approx(log_likelihood.sum(), rel=1e-6)
    assert fitted.model.centred


def test_maximum_likelihood_equals_the_closed_form(yields):
    eigenvalues = np.linalg.eigvalsh(NEIGHBOURS)

    def loss(p):
        mean, variance, coupling = p
        r = yields.ravel() - mean
        squares = (r @ r - coupling * r @ NEIGHBOURS @ r) / variance
        return (squares - np.log((1 - coupling * eigenvalues) / variance).sum()) / 2

    bounds = [(None, None), (0.1, 2), (0, 0.249)]
    exact = optimize.minimize(loss, [40, 0.5, 0.1], bounds=bounds, tol=1e-12).x
    engine = inference.MaximumLikelihood()
    fitted = inference.fit(AUTOREGRESSION, yields, engine=engine, max_steps=120)
    # These are about a tenth of each standard error.
    assert np.all(abs(as_autoregression(fitted.params) - exact) < [0.015, 0.006, 0.004])


def test_every_verb_sees_the_centred_law(key, tmp_path):
    io.save(tmp_path / "m.json", AUTOLOGISTIC)
    model = io.load(tmp_path / "m.json")
    logits = small_binary.log_probabilities(-0.4 + 0.7 * HEIGHT, 1.1, centred=True)
    expected = np.exp(logits) @ small_binary.STATES
    found = inference.marginals(model).probabilities[:, 1]
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    log_z = float(inference.log_partition(model))
    np.testing.assert_allclose(
        model.log_density(small_binary.STATES) - log_z, logits, rtol=1e-5
    )
    small_binary.assert_shares(
        inference.sample(key, model, chains=4000, sweeps=30), expected
    )

    other = small_binary.log_probabilities(-0.4 + 0.7 * HEIGHT, 1.1)
    divergence = (np.exp(logits) - np.exp(other)) @ (logits - other) / 2 / 4
    found = inference.divergence(jax.random.key(1), model, model.replace(centred=False))
    assert found.value == pytest.approx(divergence, rel=1e-5)


def test_covariates_by_replicate_are_centred_too():
    rng = np.random.default_rng(2)
    z = rng.normal(size=(500, 4))
    x = small_binary.draw(rng, -0.4 + 0.7 * z, 1.1, centred=True)
    model = AUTOLOGISTIC.with_covariates(height=z)

    def pseudo_loss(p):
        alpha = p[0] + p[1] * z
        theta = alpha + p[2] * (x - special.expit(alpha)) @ ADJACENCY
        return np.sum(np.logaddexp(0, theta) - x * theta)

    def loss(p):
        return -small_binary.log_likelihood(x, p[0] + p[1] * z, p[2], centred=True)

    expected = optimize.minimize(pseudo_loss, np.zeros(3)).x
    traced = jax.jit(lambda x: inference.fit(model, x).params)(x)
    for params in (inference.fit(model, x).params, traced):
        found = [params[name] for name in model.params]
        np.testing.assert_allclose(found, expected, rtol=2e-3)

    fitted = inference.fit(model, x, engine=inference.MaximumLikelihood(), max_steps=90)
    for name, value in zip(model.params, optimize.minimize(loss, np.zeros(3)).x):
        assert abs(fitted.params[name] - value) < 0.4 * fitted.stderr[name]


def test_integrability_is_judged_after_the_centring():
    # A site whose neighbour is zero has the rate 1 − |β|·1, at each end of one edge.
    terms = [ms.SiteTerm("rate", "-x", 1.0), ms.EdgeTerm("beta", ("-x", "-x"))]
    model = ms.AutoModel(ms.Exponential(), ms.Graph.complete(2), terms, centred=True)
    assert model.with_params(beta=-0.9).integrability()
    assert not model.with_params(beta=-1.1).integrability()
    verdict = AUTOREGRESSION.with_params(b=-1.0, c=0.0, h=0.1).integrability()
    assert "must give a law by themselves" in str(verdict)


@pytest.mark.parametrize("graph", [GRAPH, ms.Lattice([1])], ids=["graph", "chain"])
def test_a_centred_mixed_model_obeys_the_laws(graph):
    family = ms.MixedState(ms.Gaussian())
    testing.check_model(ms.AutoModel(family, graph, centred=True), examples=2)
