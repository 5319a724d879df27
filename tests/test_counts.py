"""Counts and hurdles, against SciPy, statsmodels and sums over every field."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln
from scipy import special, stats
from statsmodels.discrete import discrete_model, truncated_model

import mixedstate as ms
from mixedstate import inference, io, plot, testing

FAMILIES = [ms.Poisson(), ms.Binomial(5), ms.NegativeBinomial(2.5)]
CHAIN = ms.Lattice([1])
SQUARE = ms.Lattice([(0, 1), (1, 0)])


class OwnPoisson(ms.AbstractCounts):
    names = ("x",)

    def statistics(self, x):
        return (x,)

    def log_base_measure(self, x):
        return -gammaln(x + 1)

    def log_normalizer(self, theta):
        return jnp.exp(theta[0])

    def sample(self, noise, theta):
        draws = jax.random.poisson(noise.key(), jnp.exp(theta[0]), noise.shape)
        return draws.astype(noise.dtype)


def law_in_scipy(family, theta):
    if isinstance(family, ms.Binomial):
        return stats.binom(family.trials, special.expit(theta))
    if isinstance(family, ms.NegativeBinomial):
        return stats.nbinom(family.size, -np.expm1(theta))
    return stats.poisson(np.exp(theta))


def name_of(value):
    return type(value).__name__ if isinstance(value, ms.AbstractFamily) else None


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize(
    ("family", "thetas"),
    [
        (ms.Poisson(), (-7.0, 0.0, 2.25, 2.35, 5.0, 12.0)),
        (ms.Binomial(5), (-8.0, -0.5, 3.0)),
        (ms.Binomial(200), (-9.0, -3.0, 1.0)),
        (ms.NegativeBinomial(0.3), (-6.0, -0.5, -0.01)),
        (ms.NegativeBinomial(4.0), (-9.0, -1.5, -0.75, -0.6)),
        (OwnPoisson(), (-2.0, 1.0, 4.0)),
    ],
    ids=name_of,
)
def test_probabilities_and_draws_are_scipys(family, thetas, truncated, key):
    law = ms.ZeroTruncated(family) if truncated else family
    n_draws = 100_000

    @jax.jit
    def draw(theta):
        return law.sample(ms.Noise.from_key(key, (n_draws,), jnp.float32), (theta,))

    for theta in thetas:
        expected = law_in_scipy(family, theta)
        left_out = expected.pmf(0) if truncated else 0.0
        levels = np.array([0.001, 0.1, 0.3, 0.5, 0.7, 0.9, 0.999])
        cuts = expected.ppf(left_out + levels * (1 - left_out))
        with jax.enable_x64(True):
            found = law.log_prob(cuts, (theta,))
        log_pmf = expected.logpmf(cuts) - np.log1p(-left_out)
        np.testing.assert_allclose(found, log_pmf, atol=1e-6)

        draws = np.asarray(draw(np.float32(theta)))
        assert law.contains(draws).all()
        above = expected.sf(cuts) / (1 - left_out)
        errors = np.sqrt(above * (1 - above) / n_draws) + 1 / n_draws
        shares = (draws[:, None] > cuts).mean(axis=0)
        assert (np.abs(shares - above) < 4.5 * errors).all()


@pytest.mark.parametrize("theta", [-200.0, -50.0, -12.0, -8.0, -3.0])
def test_a_count_that_rarely_passes_one_keeps_its_moments(theta):
    counts = np.arange(1, 30)
    log_weights = theta * counts - special.gammaln(counts + 1)
    chances = special.softmax(log_weights)
    variance = chances @ (counts - chances @ counts) ** 2

    law, at = ms.ZeroTruncated(ms.Poisson()), (np.float32(theta),)
    assert law.log_normalizer(at) == pytest.approx(special.logsumexp(log_weights))
    assert law.fisher(at)[0][0] == pytest.approx(variance, rel=0.01)


@pytest.mark.parametrize("hurdle", [False, True])
@pytest.mark.parametrize("family", FAMILIES, ids=name_of)
def test_counts_obey_the_laws(family, hurdle, depth):
    law = ms.MixedState(family) if hurdle else family
    assert testing.check_family(law, examples=depth).rows()


def test_a_hurdle_model_obeys_the_laws(depth):
    model = ms.AutoModel(ms.MixedState(ms.Poisson()), CHAIN)
    assert testing.check_model(model, examples=depth).rows()


def regression(family, **covariates):
    """A model without edges, in which the covariates act on every statistic."""
    terms = [
        ms.SiteTerm(f"{statistic}: {name}", statistic, weight=values)
        for statistic in family.names
        for name, values in covariates.items()
    ]
    return ms.AutoModel(family, CHAIN, terms)


def require_same(fitted, names, reference):
    for name, value, error in zip(names, reference.params, reference.bse):
        assert abs(fitted.params[name] - value) < 0.01 * error
        assert fitted.stderr[name] == pytest.approx(error, rel=0.01)


def test_without_edges_a_binary_fit_is_statsmodels_logit():
    rng = np.random.default_rng(0)
    age = rng.normal(size=500)
    x = rng.random(500) < special.expit(age - 0.5)
    model = regression(ms.Bernoulli(), one=np.ones(500), age=age)

    design = np.column_stack([np.ones(500), age])
    reference = discrete_model.Logit(x, design).fit(disp=0)
    fitted = inference.fit(model, x, errors="model")
    require_same(fitted, ["x: one", "x: age"], reference)

    table = fitted.to_table().columns
    np.testing.assert_allclose(table["z"], reference.tvalues, rtol=1e-3)
    np.testing.assert_allclose(np.log(table["p"]), np.log(reference.pvalues), rtol=5e-3)
    intervals = np.column_stack([table["2.5%"], table["97.5%"]])
    np.testing.assert_allclose(intervals, reference.conf_int(), atol=1e-3)


def test_without_edges_a_poisson_fit_with_an_exposure_is_statsmodels():
    rng = np.random.default_rng(0)
    age, births = rng.normal(size=500), rng.uniform(100, 5000, 500)
    x = rng.poisson(births * np.exp(-6 + 0.3 * age))
    terms = regression(ms.Poisson(), one=np.ones(500), age=age).terms
    exposure = ms.SiteTerm("exposure", "x", 1.0, fixed=True, weight=np.log(births))
    model = ms.AutoModel(ms.Poisson(), CHAIN, [*terms, exposure])

    design = np.column_stack([np.ones(500), age])
    reference = discrete_model.Poisson(x, design, exposure=births).fit(disp=0)
    fitted = inference.fit(model, x, errors="model")
    require_same(fitted, ["x: one", "x: age"], reference)


def test_without_edges_a_hurdles_counts_are_statsmodels():
    # With one parameter of `s` for each level of the covariate, the zeros and the
    # other counts have separate likelihoods, as they have in statsmodels.
    rng = np.random.default_rng(0)
    urban = rng.integers(2, size=800).astype(float)
    x = rng.poisson(np.exp(0.5 + urban)) * (rng.random(800) < 0.6)
    model = regression(ms.MixedState(ms.Poisson()), one=np.ones(800), urban=urban)

    design = np.column_stack([np.ones(800), urban])
    reference = truncated_model.TruncatedLFPoisson(x, design).fit(disp=0)
    fitted = inference.fit(model, x, errors="model")
    require_same(fitted, ["x: one", "x: urban"], reference)


def hurdle(family, graph, coupling):
    terms = [
        ms.SiteTerm("a", "s", -1.5),
        ms.SiteTerm("c", "x", -0.6),
        ms.EdgeTerm("d", ("s", "s"), 0.7),
        ms.EdgeTerm("h", ("x", "x"), coupling),
    ]
    return ms.AutoModel(ms.MixedState(family), graph, terms)


@pytest.mark.parametrize(
    ("family", "coupling"),
    [
        (ms.Binomial(5), 0.08),
        (ms.Poisson(), 0.0),
        (ms.Poisson(), -0.2),
        (ms.NegativeBinomial(1.5), -0.05),
    ],
    ids=name_of,
)
def test_three_sites_equal_the_sum_over_all_their_fields(family, coupling, key):
    model = hurdle(family, CHAIN, coupling)
    x = np.array(list(itertools.product(range(40), repeat=3)))
    s = x > 0
    alone = law_in_scipy(family, -0.6)
    log_weights = (alone.logpmf(x) - alone.logpmf(0) - 1.5 * s).sum(axis=1)
    log_weights += (0.7 * s[:, 1:] * s[:, :-1] + coupling * x[:, 1:] * x[:, :-1]).sum(1)
    chances = special.softmax(log_weights)

    found = inference.log_partition(model, (3,), engine=inference.Exact())
    assert found.value == pytest.approx(special.logsumexp(log_weights), abs=1e-5)
    states = inference.marginals(model, (3,), engine=inference.Exact()).probabilities
    np.testing.assert_allclose(states[:, 1], chances @ s, atol=1e-5)
    for engine in (inference.Exact(), inference.Gibbs()):
        draws = inference.sample(key, model, (3,), chains=4000, engine=engine)
        errors = np.sqrt((chances @ x**2 - (chances @ x) ** 2) / 4000)
        assert (np.abs(np.mean(draws, axis=0) - chances @ x) < 4 * errors).all()


@pytest.mark.parametrize("family", FAMILIES, ids=name_of)
def test_a_hurdle_is_fitted_saved_and_filled(family, key, tmp_path):
    truth = hurdle(family, SQUARE, -0.02)
    x = np.array(inference.sample(key, truth, (96, 96), sweeps=100))
    fitted = inference.fit(truth, x)
    for name, value in truth.params.items():
        assert abs(fitted.params[name] - value) < 4 * fitted.stderr[name]

    io.save(tmp_path / "counts.json", fitted)
    loaded = io.load(tmp_path / "counts.json")
    assert loaded.family == truth.family
    x[40:44, 40:44] = np.nan
    filled = np.asarray(inference.impute(key, loaded, x, draws=3, sweeps=20))
    assert truth.family.contains(filled).all()


def test_the_histogram_shows_the_probability_of_each_count():
    terms = [ms.SiteTerm("a", "s", 0.0), ms.SiteTerm("c", "x", 1.0)]
    model = ms.AutoModel(ms.MixedState(ms.Poisson()), CHAIN, terms)
    x = np.random.default_rng(0).poisson(np.e, 2000)
    counts, chances = plot.histogram(x, model).lines[0].get_data()
    np.testing.assert_allclose(chances, stats.poisson(np.e).pmf(counts), rtol=1e-4)


def test_only_bounded_counts_may_attract():
    assert hurdle(ms.Binomial(5), SQUARE, 0.5).integrability()
    assert not hurdle(ms.Poisson(), SQUARE, 1e-3).integrability()


@pytest.mark.parametrize(("lift", "integrable"), [(0.29, True), (0.31, False)])
def test_neighbours_cannot_lift_a_negative_binomial_to_infinite_mass(lift, integrable):
    base = hurdle(ms.NegativeBinomial(2), CHAIN, 0.0)
    cross = ms.EdgeTerm("e", {("s", "x"): 1, ("x", "s"): 1}, lift)
    model = ms.AutoModel(base.family, CHAIN, [*base.terms, cross])
    assert bool(model.integrability()) == integrable


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ms.MixedState(ms.Poisson(), atoms=(0, 1)), "one atom of a hurdle"),
        (lambda: ms.MixedState(ms.Bernoulli()), "or counts such as"),
        (lambda: ms.ZeroTruncated(ms.Gaussian()), "Gaussian is not one"),
        (lambda: ms.MixedState(ms.Binomial(1)), "to at least 2"),
        (lambda: ms.Binomial(0), "whole number from 1"),
        (lambda: ms.NegativeBinomial(-1), "must be positive"),
        (
            lambda: inference.fit(hurdle(ms.Poisson(), CHAIN, 0.0), [0, 1, 2.5, 0]),
            r"2.5 at index \(2,\).*whole numbers",
        ),
        (
            lambda: inference.fit(hurdle(ms.Binomial(5), CHAIN, 0.0), [0, 1, 6, 0]),
            "up to 5",
        ),
    ],
)
def test_bad_counts_name_the_cause(call, message):
    with pytest.raises(ms.MixedStateError, match=message):
        call()
