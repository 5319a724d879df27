"""`fit` under jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pseudo_likelihood import by_scipy
from reference import vector

import mixedstate as ms
from mixedstate import inference, models

TEMPLATE = models.MotionTexture()


@pytest.fixture(scope="module")
def fields(draw_texture):
    return np.array([draw_texture(seed)[:32, :32] for seed in range(6)])


@pytest.fixture(scope="module")
def fit_each():
    return jax.jit(jax.vmap(lambda x: inference.fit(TEMPLATE, x)))


def test_a_batch_of_fits_equals_the_eager_ones(fields, fit_each):
    fits = fit_each(fields)
    assert fits.converged.all()
    assert (fits.status == inference.Status.CONVERGED).all()
    assert "6 fits of which 6 converged" in str(fits)
    assert fits.constrained  # so that the constrained step is tested too
    for number, x in enumerate(fields):
        batched = jax.tree.map(lambda leaf, number=number: leaf[number], fits)
        eager = inference.fit(TEMPLATE, x)
        np.testing.assert_allclose(vector(batched.params), by_scipy(x), atol=1e-3)
        # Errors rest on the Hessian before the last step, and the two paths differ.
        errors = vector(batched.stderr)
        np.testing.assert_allclose(errors, vector(eager.stderr), rtol=0.015)
        assert batched.aic == pytest.approx(eager.aic, abs=0.2)
        assert batched.constrained == eager.constrained
        assert batched.status is inference.Status.CONVERGED


def test_bad_fields_fail_alone_and_gaps_are_left_out(fields, fit_each):
    damaged = fields.copy()
    damaged[0] = 0
    damaged[1, 3, 4] = np.inf
    damaged[2, 10:14, 10:14] = np.nan
    damaged[3] += 0.01  # no zeros
    fits = fit_each(damaged)
    failed = fits.status == inference.Status.FAILED
    assert failed.tolist() == [True, True, False, False, False, False]
    estimates = vector(fits.params)
    assert np.isnan(estimates[:2]).all()
    np.testing.assert_allclose(estimates[2], by_scipy(damaged[2]), atol=1e-3)
    assert fits.is_undetermined["a"][2:].tolist() == [False, True, False, False]


def test_a_traced_fit_serves_data_far_from_zero(fields, fit_each):
    """It cannot fall back on float64, as the eager fit does."""
    shifted = np.where(fields != 0, fields + 30, 0)
    fits = fit_each(shifted)
    assert not fits.undetermined
    eager = inference.fit(TEMPLATE, inference.Stream(lambda: [shifted[0]]))
    difference = vector(fits.params)[0] - vector(eager.params)
    assert np.abs(difference / vector(eager.stderr)).max() < 0.01


def test_a_fit_is_a_pytree(fields):
    fitted = inference.fit(TEMPLATE, fields[0])
    copy = jax.jit(lambda fit: fit)(fitted)
    assert list(copy.stderr) == list(fitted.stderr)
    assert copy.status == "converged"
    assert copy.params["b"] == pytest.approx(fitted.params["b"])
    assert str(copy).splitlines()[0] == str(fitted).splitlines()[0]


def test_gradients_equal_those_of_least_squares():
    """Without edges, a Gaussian fit is a linear regression, which has a closed form."""
    rng = np.random.default_rng(0)
    height = rng.normal(5, 2, 200)
    x = jnp.asarray(3 + 0.5 * height + rng.normal(size=200), jnp.float32)
    height = jnp.asarray(height, jnp.float32)
    weights = jnp.asarray(rng.uniform(0.5, 1.5, 200), jnp.float32)

    def by_fit(x, height, weights):
        terms = [
            ms.SiteTerm("b", "-x^2"),
            ms.SiteTerm("c", "x"),
            ms.SiteTerm("slope", "x", weight=height),
        ]
        model = ms.AutoModel(ms.Gaussian(), ms.Lattice([1]), terms)
        fitted = inference.fit(model, x, weights=weights)
        return jnp.array([fitted.params["slope"], fitted.log_likelihood / 200])

    def by_formula(x, height, weights):
        def mean(values):
            return jnp.average(values, weights=weights)

        centred = height - mean(height)
        slope = mean(centred * x) / mean(centred**2)
        variance = mean((x - mean(x) - slope * centred) ** 2)
        log_likelihood = -weights.sum() * (jnp.log(2 * jnp.pi * variance) + 1) / 2
        return jnp.array([slope / variance, log_likelihood / 200])

    found = jax.jit(jax.jacrev(by_fit, (0, 1, 2)))(x, height, weights)
    expected = jax.jit(jax.jacrev(by_formula, (0, 1, 2)))(x, height, weights)
    for ours, theirs in zip(found, expected):
        np.testing.assert_allclose(ours, theirs, atol=2e-3 * np.abs(theirs).max())


def test_gradients_at_a_constrained_optimum_equal_differences():
    rng = np.random.default_rng(0)
    x = np.cumsum(rng.normal(size=(30, 30)), axis=1) / 3
    x[np.abs(x) < 0.2] = 0
    direction = rng.normal(size=x.shape) * (x != 0) / 10

    def results(change, h_d):
        model = TEMPLATE.fix(h_D=h_d)
        fitted = inference.fit(model, x + change * direction, errors="model")
        return [*fitted.params.values(), fitted.stderr["a"]]

    assert "b" in inference.fit(TEMPLATE.fix(h_D=0.5), x).constrained
    traced = jax.jacfwd(lambda *at: jnp.array(results(*at)), (0, 1))
    by_data, by_fixed_value = jax.jit(traced)(0.0, 0.5)
    step = 0.02
    along_data = np.subtract(results(step, 0.5), results(-step, 0.5))
    along_value = np.subtract(results(0, 0.5 + step), results(0, 0.5 - step))
    np.testing.assert_allclose(by_data, along_data / (2 * step), atol=0.01, rtol=0.01)
    np.testing.assert_allclose(by_fixed_value, along_value / (2 * step), atol=0.01)


def test_a_traced_graph_is_held_integrable():
    """Without the constraint, the fit to a random walk would have no joint law."""
    rng = np.random.default_rng(0)
    graph = ms.Graph.from_edges([[i, i + 1] for i in range(39)] + [[3, 20]])
    x = np.cumsum(rng.normal(size=(30, 40)), axis=1) + 20 * rng.normal(size=(30, 1))
    terms = [ms.SiteTerm("b", "-x^2"), ms.EdgeTerm("h", ("x", "x"))]
    model = ms.AutoModel(ms.Gaussian(), graph, terms)
    fitted = jax.jit(inference.fit)(model, x)
    largest = np.linalg.eigvalsh(graph.adjacency((40,)).toarray())[-1]
    share = fitted.params["h"] * largest / (2 * fitted.params["b"])
    assert share == pytest.approx(0.999, abs=6e-4)
    assert fitted.constrained == ("b", "h")


def test_known_data_can_be_fitted_within_jit(fields):
    shifted = jax.jit(lambda y: y + inference.fit(TEMPLATE, fields[0]).params["b"])
    assert shifted(1.0) == pytest.approx(1 + by_scipy(fields[0])[1], abs=1e-3)


@pytest.mark.parametrize(
    ("model", "engine", "message"),
    [
        (TEMPLATE, inference.MaximumLikelihood(), "MaximumLikelihood runs on the host"),
        (TEMPLATE, inference.PseudoLikelihood(impute=True), "impute=True"),
        (
            ms.AutoModel(
                TEMPLATE.family,
                TEMPLATE.graph,
                [ms.SiteTerm("b", "-x^2", shared=False)],
            ),
            None,
            "model.with_params",
        ),
    ],
    ids=["simulation", "imputation", "sparse"],
)
def test_what_needs_the_host_is_refused_by_name(fields, model, engine, message):
    with pytest.raises(ms.ModelError, match=message):
        jax.jit(lambda x: inference.fit(model, x, engine=engine))(fields)
