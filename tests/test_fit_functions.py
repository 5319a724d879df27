"""Fitting a function from parameters to a model."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pseudo_likelihood import site_losses
from scipy import optimize, special

import mixedstate as ms
from mixedstate import inference, models

START = {"a": 0, "log_b": 0, "d": 0, "h": 0.1}


def isotropic(p):
    return models.MotionTexture(
        p["a"], jnp.exp(p["log_b"]), 0, [p["d"]] * 4, [p["h"]] * 4
    )


def isotropic_by_scipy(x):
    """(a, log b, d, h), with 0 ≤ 4h ≤ 0.999·b."""

    def loss(p):
        return site_losses([p[0], np.exp(p[1]), 0, *p[2:].tolist() * 4], x).mean()

    inside = {"type": "ineq", "fun": lambda p: 0.999 * np.exp(p[1]) - 4 * p[3]}
    start = np.array([0, 0, 0, 0.1])
    return optimize.minimize(
        loss, start, method="SLSQP", constraints=inside, tol=1e-13
    ).x


def in_order(mapping):
    return np.array([mapping[name] for name in START])


@pytest.fixture(scope="module")
def x(draw_texture):
    return draw_texture(1)[:40, :50]


def test_a_reparameterised_model(x):
    fitted = inference.fit(isotropic, x, init=START)
    assert fitted.converged
    np.testing.assert_allclose(
        in_order(fitted.params), isotropic_by_scipy(x), atol=5e-4
    )
    assert fitted.model.params["h_V"] == pytest.approx(fitted.params["h"])
    assert "log_b" in str(fitted)

    # The same model in terms of b gives the error of log b by the delta method.
    terms = [
        ms.SiteTerm("a", "s"),
        ms.SiteTerm("b", "-x^2"),
        ms.EdgeTerm("d", ("s", "s")),
        ms.EdgeTerm("h", ("x", "x")),
    ]
    linear = inference.fit(
        ms.AutoModel(fitted.model.family, fitted.model.graph, terms), x
    )
    expected = np.array(list(linear.stderr.values())) / [1, linear.params["b"], 1, 1]
    np.testing.assert_allclose(in_order(fitted.stderr), expected, rtol=5e-3)
    assert fitted.aic == pytest.approx(linear.aic, abs=0.05)


def test_the_built_model_stays_integrable():
    noise = np.random.default_rng(0).normal(size=(40, 50))
    smooth = np.cumsum(np.cumsum(noise, axis=0), axis=1) / 10
    smooth[np.abs(smooth) < 0.2] = 0
    fitted = inference.fit(isotropic, smooth, init=START)
    assert fitted.converged
    assert fitted.model.integrability()
    assert set(fitted.constrained) == {"log_b", "h"}
    errors = (in_order(fitted.params) - isotropic_by_scipy(smooth)) / in_order(
        fitted.stderr
    )
    assert np.abs(errors).max() < 0.1


def test_the_gradient_equals_differences(x):
    def log_b(scale, start):
        return inference.fit(isotropic, scale * x, init=start).params["log_b"]

    # Scaling the data by λ divides b by λ².
    assert jax.jit(jax.grad(log_b))(1.5, START) == pytest.approx(-2 / 1.5, rel=2e-3)


def test_an_optimiser_is_given_the_pytree(x):
    frozen_d = optax.selective_transform(
        optax.adam(0.05), freeze_mask={name: name == "d" for name in START}
    )
    fitted = inference.fit(isotropic, x, init=START, optimizer=frozen_d, max_steps=200)
    assert fitted.params["d"] == 0
    assert fitted.params["h"] > 0.1
    assert not fitted.converged


@pytest.mark.parametrize(
    ("width", "optimizer", "steps"),
    [(6, None, 100), (48, optax.adam(0.02), 600)],
    ids=["small", "large"],
)
def test_a_network_supplies_alpha(width, optimizer, steps, key):
    place = jnp.linspace(-2, 2, 300)[:, None]
    truth = 2 * np.sin(2 * np.asarray(place[:, 0]))
    y = np.random.default_rng(0).random((40, 300)) < special.expit(truth)

    def build(network):
        alpha = ms.SiteTerm("a", "x", jax.vmap(network)(place), shared=False)
        return ms.AutoModel(ms.Bernoulli(), ms.Lattice([1]), [alpha])

    network = eqx.nn.MLP(1, "scalar", width, 1, jnp.tanh, key=key)
    fitted = inference.fit(build, y, init=network, optimizer=optimizer, max_steps=steps)
    found = jax.vmap(fitted.params)(place)
    np.testing.assert_allclose(fitted.model.params["a"], found, atol=1e-5)
    # A site's own frequency would have a standard error of 0.3 to 0.5.
    assert np.sqrt(np.mean((np.asarray(found) - truth) ** 2)) < 0.15


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (isotropic, {}, "init="),
        (models.MotionTexture(), {"init": START}, "with_params"),
        (lambda p: p, {"init": START}, "must return an AutoModel"),
        (isotropic, {"init": START, "engine": inference.Exact()}, "Exact.* cannot fit"),
    ],
)
def test_bad_requests_name_the_cause(x, build, options, message):
    with pytest.raises(ms.ModelError, match=message):
        inference.fit(build, x, **options)
