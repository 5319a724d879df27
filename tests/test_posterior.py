"""Posteriors, against sums over a grid of the exact likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small_binary
from scipy import special, stats

import mixedstate as ms
from mixedstate import inference

pytestmark = pytest.mark.usefixtures("optimised")

BINARY = ms.AutoModel(
    ms.Bernoulli(),
    small_binary.GRAPH,
    [ms.SiteTerm("a", "x"), ms.EdgeTerm("d", ("x", "x"), bounds=(0, np.inf))],
)


def prior(params):
    return jax.scipy.stats.norm.logpdf(params["a"], 0.0, 0.4) - params["d"]


def assert_moments(found, grids, log_density):
    """Means within 0.2 standard deviations, and those within 10%."""
    weights = special.softmax(log_density)
    for name, grid in grids.items():
        mean = np.sum(weights * grid)
        spread = np.sqrt(np.sum(weights * (grid - mean) ** 2))
        assert abs(found.draws[name].mean() - mean) < 0.2 * spread
        assert found.draws[name].std() == pytest.approx(spread, rel=0.1)


def binary_posterior(x):
    """The grid, and the log density on it. Gaps are summed over."""
    a, d = np.meshgrid(np.linspace(-2, 1.5, 71), np.arange(0.0125, 2.5, 0.025))
    logits = small_binary.log_probabilities(a[..., None], d[..., None])
    agrees = (np.equal(small_binary.STATES, x[:, None]) | np.isnan(x[:, None])).all(-1)
    log_likelihood = np.log(np.exp(logits) @ agrees.T).sum(-1)
    return {"a": a, "d": d}, log_likelihood + stats.norm.logpdf(a, 0, 0.4) - d


@pytest.fixture(scope="module")
def fields():
    return small_binary.draw(np.random.default_rng(3), np.full((25, 4), -0.8), 0.5)


@pytest.mark.parametrize(
    "engine", [None, inference.Exchange(sweeps=8)], ids=["adjusted", "exchange"]
)
def test_a_posterior_at_a_bound_and_under_a_prior_is_the_exact_one(key, fields, engine):
    found = inference.posterior(key, BINARY, fields, prior=prior, engine=engine)
    assert found.draws["d"].shape == (4, 1000)
    assert found.draws["d"].min() >= 0
    assert_moments(found, *binary_posterior(fields))
    assert str(found.status) == ("converged" if engine else "approximate")
    assert found.model_at(1, 7).params["a"] == found.draws["a"][1, 7]


def test_gaps_widen_the_posterior_as_they_should(key, fields):
    x = np.where(np.random.default_rng(0).random(fields.shape) < 0.3, np.nan, fields)
    found = inference.posterior(key, BINARY, x, prior=prior)
    assert_moments(found, *binary_posterior(x))
    with pytest.raises(ms.ModelError, match="Exchange takes no missing values"):
        inference.posterior(jax.random.key(1), BINARY, x, engine=inference.Exchange())


def test_a_gaussian_strip_stays_integrable_and_matches_its_closed_form(key):
    shape = (3, 30)
    terms = [ms.SiteTerm("b", "-x^2"), ms.EdgeTerm("h", ("x", "x"), bounds=(0, np.inf))]
    model = ms.AutoModel(ms.Gaussian(), ms.Lattice.within(1), terms)
    neighbours = model.graph.adjacency(shape).toarray().astype(float)
    covariance = np.linalg.inv(2 * np.eye(90) - 0.46 * neighbours)
    x = np.random.default_rng(0).multivariate_normal(np.zeros(90), covariance)

    b, h = np.meshgrid(np.linspace(0.3, 2, 300), np.linspace(0.001, 1, 300))
    inside = b > 2 * h
    precisions = 2 * b[..., None] - h[..., None] * np.linalg.eigvalsh(neighbours)
    log_z = -np.log(np.where(inside[..., None], precisions, 1)).sum(-1) / 2
    log_density = -b * (x @ x) + h * (x @ neighbours @ x) / 2 - log_z
    found = inference.posterior(key, model, x.reshape(shape))
    assert np.all(found.draws["b"] > 2 * found.draws["h"])
    assert_moments(found, {"b": b, "h": h}, np.where(inside, log_density, -np.inf))


def test_a_prior_that_cannot_be_used_is_refused(key, fields):
    with pytest.raises(ms.ModelError, match="one number"):
        inference.posterior(
            key, BINARY, fields, prior=lambda p: jnp.stack([p["a"], p["d"]])
        )
    with pytest.raises(ms.ModelError, match="gives no weight"):
        inference.posterior(
            jax.random.key(1),
            BINARY,
            fields,
            prior=lambda p: jnp.where(p["d"] < -1, 0.0, -jnp.inf),
        )
