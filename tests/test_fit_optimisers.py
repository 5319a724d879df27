"""Any optax optimiser in place of Newton's method."""

import jax
import numpy as np
import optax
import pytest
from pseudo_likelihood import by_scipy
from reference import unchecked_annotations, vector

import mixedstate as ms
from mixedstate import inference, models

TEMPLATE = models.MotionTexture()
OPTIMISERS = {
    "newton": inference.newton(),
    "chained newton": optax.chain(inference.newton(), optax.scale(0.5)),
    "adam": optax.adam(0.05),
    "lbfgs": optax.lbfgs(),
    "warm-up": optax.adam(optax.warmup_constant_schedule(0, 0.05, 50)),
    "rprop": optax.rprop(0.05),
    "accumulated": optax.MultiSteps(optax.adam(0.05), 4),
    "polyak": optax.polyak_sgd(),
    "signs": optax.lion(0.05),
    "lookahead": optax.lookahead(optax.adam(0.05), 5, 0.5),
}


@pytest.fixture(scope="module")
def x(draw_texture):
    """A field whose fit has some h on its bound."""
    return draw_texture(1)[:30, :40] * np.where(np.arange(40) % 2, 1, -1)


@pytest.mark.parametrize("name", OPTIMISERS)
def test_every_optimiser_reaches_the_constrained_optimum(x, name):
    # A stream is fitted on the host, which compiles no loop for each optimiser.
    fitted = inference.fit(
        TEMPLATE, inference.Stream(lambda: [x]), optimizer=OPTIMISERS[name]
    )
    assert fitted.converged
    assert "h_H" in fitted.constrained
    np.testing.assert_allclose(vector(fitted.params), by_scipy(x), atol=1e-3)


def test_an_optimiser_is_compiled_into_the_loop(x):
    fit = jax.jit(lambda x: inference.fit(TEMPLATE, x, optimizer=OPTIMISERS["lbfgs"]))
    fitted = fit(x)
    assert fitted.converged
    np.testing.assert_allclose(vector(fitted.params), by_scipy(x), atol=1e-3)


def test_an_optimiser_that_does_not_move_has_not_converged(x):
    stream = inference.Stream(lambda: [x])
    fitted = inference.fit(TEMPLATE, stream, optimizer=optax.sgd(0.0), max_steps=30)
    assert fitted.status is inference.Status.STOPPED
    assert fitted.steps == 30
    assert fitted.params["d_H"] == 0


@pytest.mark.parametrize(
    ("name", "part"), [("polyak", "polyak"), ("lbfgs", "linesearch")]
)
def test_a_simulated_likelihood_refuses_what_needs_the_loss(x, name, part):
    engine = inference.MaximumLikelihood()
    with pytest.raises(ms.ModelError, match=f"{part}.*MaximumLikelihood"):
        inference.fit(TEMPLATE, x, engine=engine, optimizer=OPTIMISERS[name])


def test_a_simulated_likelihood_takes_other_optimisers(key):
    terms = [ms.SiteTerm("a", "x", -1.0), ms.EdgeTerm("d", ("x", "x"), 1.0)]
    model = ms.AutoModel(ms.Bernoulli(), ms.Graph.from_edges([[0, 1], [1, 2]]), terms)
    x = inference.sample(key, model, chains=1500, engine=inference.Exact())
    x[::2, 0] = x[::2, 2]  # under a wrong model, pseudo-likelihood aims elsewhere
    exact = inference.fit(model, x, engine=inference.Exact())
    engine = inference.MaximumLikelihood()
    moved = inference.fit(model, x, engine=engine, optimizer=optax.adam(0.01))
    assert moved.converged
    for name, error in exact.stderr.items():
        assert moved.params[name] == pytest.approx(exact.params[name], abs=0.3 * error)


def test_a_function_that_makes_an_optimiser_is_refused(x):
    with unchecked_annotations(), pytest.raises(ms.ModelError, match="optax optimiser"):
        inference.fit(TEMPLATE, x, optimizer=optax.adam)
