"""Neither origins nor units change a fit, and no prior moves a finite estimate."""

import numpy as np
import pytest
from reference import vector
from scipy import optimize, special, stats

import mixedstate as ms
from mixedstate import inference, models

CHAIN = ms.Lattice([1])
GAUSSIAN = ms.MixedState(ms.Gaussian())
TEMPLATE = models.MotionTexture()


@pytest.fixture(scope="module")
def x(draw_texture):
    return draw_texture(1).astype(float)


def logistic_regression(design, y):
    """The estimate by SciPy, and its standard errors by the sandwich formula."""

    def scores(coefficients):
        return design * (special.expit(design @ coefficients) - y)[:, None]

    def information(coefficients):
        p = special.expit(design @ coefficients)
        return design.T @ (design * (p * (1 - p))[:, None])

    def loss(coefficients):
        return np.sum(
            np.logaddexp(0, design @ coefficients) - y * (design @ coefficients)
        )

    estimate = optimize.minimize(
        loss,
        np.zeros(design.shape[1]),
        jac=lambda at: scores(at).sum(axis=0),
        hess=information,
        method="trust-exact",
        options={"gtol": 1e-9},
    ).x
    influence = np.linalg.solve(information(estimate), scores(estimate).T)
    return estimate, np.linalg.norm(influence, axis=1)


def fit_logistic(covariate, y):
    terms = [ms.SiteTerm("slope", "x", weight=covariate), ms.SiteTerm("a", "x")]
    unconnected = ms.Graph.from_edges([], len(y))
    return inference.fit(ms.AutoModel(ms.Bernoulli(), unconnected, terms), y)


@pytest.mark.parametrize(
    ("origin", "unit", "slope"),
    [(0, 1, 2), (8, 1, 5), (5.4e6, 300, 2), (1, 1e-7, 2), (0, 1, 25)],
    ids=["plain", "logarithm", "northing", "faint", "nearly separated"],
)
def test_a_covariate_may_have_any_origin_and_unit(origin, unit, slope):
    rng = np.random.default_rng(3)
    z = rng.normal(size=200)
    y = rng.random(200) < special.expit(0.5 + slope * z)
    (a, expected), (_, error) = logistic_regression(np.column_stack([z**0, z]), y)
    fitted = fit_logistic(origin + unit * z, y)
    assert not fitted.undetermined
    assert fitted.params["slope"] * unit == pytest.approx(expected, rel=1e-4)
    assert fitted.stderr["slope"] * unit == pytest.approx(error, rel=5e-3)
    at_origin = fitted.params["a"] + fitted.params["slope"] * origin
    assert at_origin == pytest.approx(a, abs=1e-3)


@pytest.mark.parametrize("unit", [1e-6, 1e6, 1e25])
def test_the_data_may_have_any_unit(x, unit):
    plain = inference.fit(TEMPLATE, x)
    scaled = inference.fit(TEMPLATE, x * unit)
    powers = unit ** np.array([0.0, 2, 1, *(0, 2) * 4])
    estimates = vector(scaled.params) * powers
    estimates[0] += np.log(unit)
    np.testing.assert_allclose(estimates, vector(plain.params), atol=2e-4)
    # Errors rest on the Hessian before the last step, which float64 takes elsewhere.
    errors = vector(scaled.stderr) * powers
    np.testing.assert_allclose(errors, vector(plain.stderr), rtol=0.015)
    jacobian = np.count_nonzero(x) * np.log(unit)
    assert scaled.log_likelihood + jacobian == pytest.approx(
        plain.log_likelihood, abs=0.1
    )


@pytest.mark.parametrize("origin", [500, 3000, 1e5])
def test_mixed_data_may_have_any_origin(x, origin):
    """With a term that couples s and x, a shift keeps the form of the model."""
    terms = ms.default_terms(GAUSSIAN, ms.Lattice.within(1), isotropic=True, cross=True)
    model = ms.AutoModel(GAUSSIAN, ms.Lattice.within(1), terms)
    shifted = np.where(x != 0, x + origin, 0)
    near = inference.fit(model, x)
    far = inference.fit(model, shifted)
    assert far.converged
    assert not far.undetermined
    for name in ("alpha[-x^2]", "beta[x,x]"):
        assert far.params[name] == pytest.approx(near.params[name], abs=2e-4)
        assert far.stderr[name] == pytest.approx(near.stderr[name], rel=5e-3)
    assert far.aic == pytest.approx(near.aic, abs=0.1)


@pytest.mark.parametrize("origin", [0, 3000, 1e5])
def test_a_conditional_autoregression_may_have_any_origin(x, origin):
    terms = [
        ms.SiteTerm("b", "-x^2"),
        ms.SiteTerm("c", "x"),
        ms.EdgeTerm("h", ("x", "x")),
    ]
    ring = ms.AutoModel(ms.Gaussian(), ms.Lattice([1], periodic=True), terms)
    values = x.ravel()
    around = np.roll(values, 1) + np.roll(values, -1)
    line = stats.linregress(around, values)
    variance = np.var(values - line.slope * around)
    fitted = inference.fit(ring, values + origin)
    assert fitted.params["b"] == pytest.approx(1 / (2 * variance), rel=1e-4)
    assert fitted.params["h"] == pytest.approx(line.slope / variance, rel=1e-3)


@pytest.mark.parametrize(
    ("family", "law"),
    [(ms.Gaussian(), stats.norm), (ms.LogNormal(), stats.lognorm)],
    ids=["Gaussian", "log-normal"],
)
def test_the_log_likelihood_is_in_the_units_of_the_data(family, law):
    values = np.random.default_rng(0).lognormal(3, 0.4, 500)
    terms = [ms.SiteTerm(name, name) for name in family.names]
    fitted = inference.fit(ms.AutoModel(family, CHAIN, terms), values)
    options = {"floc": 0} if law is stats.lognorm else {}
    expected = law.logpdf(values, *law.fit(values, **options)).sum()
    assert fitted.log_likelihood == pytest.approx(expected, abs=0.01)


def test_a_hub_of_high_degree():
    rng = np.random.default_rng(0)
    n_leaves = 10_000
    star = ms.Graph.from_edges([[0, leaf] for leaf in range(1, n_leaves + 1)])
    hub = np.arange(12) % 2
    leaves = rng.random((12, n_leaves)) < 0.3 + 0.02 * hub[:, None]
    y = np.column_stack([hub, leaves])
    neighbours = np.column_stack([leaves.sum(axis=1), np.tile(hub[:, None], n_leaves)])
    design = np.column_stack([np.ones(y.size), neighbours.ravel()])
    expected, _ = logistic_regression(design, y.ravel())
    fitted = inference.fit(ms.AutoModel(ms.Bernoulli(), star), y)
    assert fitted.converged
    np.testing.assert_allclose(list(fitted.params.values()), expected, rtol=1e-3)


@pytest.mark.parametrize(
    "term",
    [
        ms.SiteTerm("z", "s", weight=np.arange(400.0).reshape(20, 20)),
        ms.SiteTerm("z", "-x^2", weight=np.arange(400.0).reshape(20, 20)),
        ms.EdgeTerm("z", ("x", "x"), weight=np.ones((4, 20, 20))),
    ],
    ids=["atom", "precision", "coupling"],
)
def test_a_covariate_fixed_at_zero_changes_nothing(term):
    smooth = np.cumsum(np.random.default_rng(0).normal(size=(20, 20)), axis=1)
    smooth[np.abs(smooth) < 0.5] = 0
    larger = ms.AutoModel(TEMPLATE.family, TEMPLATE.graph, [*TEMPLATE.terms, term])
    plain = inference.fit(TEMPLATE, smooth)
    fitted = inference.fit(larger.fix(z=0.0), smooth)
    assert "b" in plain.constrained
    assert fitted.params == pytest.approx({**plain.params, "z": 0}, abs=1e-5)
    assert fitted.aic == pytest.approx(plain.aic)


def test_a_free_covariate_leaves_the_condition_as_it_is():
    rng = np.random.default_rng(0)
    smooth = np.cumsum(rng.normal(size=(12, 12)), axis=1) + 5 * rng.normal(size=(12, 1))
    smooth[np.abs(smooth) < 1] = 0
    term = ms.SiteTerm("z", "s", weight=rng.normal(size=(12, 12)))
    larger = ms.AutoModel(TEMPLATE.family, TEMPLATE.graph, [*TEMPLATE.terms, term])
    estimates = vector(inference.fit(larger, smooth).params)
    assert estimates[4::2].sum() == pytest.approx(0.999 * estimates[1], rel=1e-5)
