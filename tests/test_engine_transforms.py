"""Sampling, imputation and log Z under `jit`, `vmap` and differentiation."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import EXACT, PHI_A, texture, vector, within
from scipy import special

import mixedstate as ms
from mixedstate import inference, models
from mixedstate.inference.sampling.burn_in import BurnIn
from mixedstate.inference.sampling.gaps import GapBurnIn

BP = inference.BeliefPropagation
LINE = ms.Lattice([1])
PATH = ms.Graph.from_edges([[i, i + 1] for i in range(5)])
GAPPY = np.array([3, np.nan, np.nan, np.nan, -1, np.nan], np.float32)


def gaussian(graph=LINE, b=1.0, c=0.0, h=0.9):
    terms = [
        ms.SiteTerm("b", "-x^2", b),
        ms.SiteTerm("c", "x", c),
        ms.EdgeTerm("h", ("x", "x"), h),
    ]
    return ms.AutoModel(ms.Gaussian(), graph, terms)


def chain_covariance(n, h=0.9):
    """The covariance of `gaussian` on a chain of n sites."""
    neighbours = np.eye(n, k=1) + np.eye(n, k=-1)
    return np.linalg.inv(2 * np.eye(n) - h * neighbours)


def uncoupled(family):
    """Independent sites with typical parameters, each named after its statistic."""
    values = zip(family.names, family.typical())
    return ms.AutoModel(family, LINE, [ms.SiteTerm(u, u, v) for u, v in values])


@pytest.mark.parametrize("graph", [LINE, PATH], ids=["lattice", "graph"])
def test_traced_imputation_follows_the_gaussian_conditional(graph, key):
    def impute(key, model, x, mask):
        return inference.impute(key, model, x, draws=2000, sweeps=80, mask=mask)

    # In the second mask site 4 is absent, which cuts the chain there.
    masks = np.stack([np.ones(6, bool), np.arange(6) != 4])
    batched = jax.jit(jax.vmap(impute, in_axes=(0, None, 0, 0)))
    data = np.stack([GAPPY, GAPPY])
    drawn = batched(jax.random.split(key), gaussian(graph), data, masks)
    assert isinstance(drawn, jax.Array)
    assert drawn.shape == (2, 2000, 6)

    covariance = chain_covariance(3)
    for fields, right in zip(np.asarray(drawn), (-1, 0)):
        mean = covariance @ (0.9 * np.array([3, 0, right]))
        assert within(fields[:, 1:4], mean)
        assert within((fields[:, 1:4] - mean) ** 2, covariance.diagonal())
        assert within(fields[:, 5], 0.9 * right / 2)
        assert (fields[:, [0, 4]] == [3, -1]).all()


def test_traced_imputation_of_mixed_states_matches_the_oracle(key):
    exists = np.array([[True, True, False], [True, True, True]])
    model = texture(PHI_A)
    model = model.on(ms.Lattice(model.graph.offsets, mask=exists))
    first = [[0.5, np.nan, np.nan], [0, np.nan, 2]]
    second = [[np.nan, -1, 7], [0, 0, np.nan]]
    x = np.array([first, second], np.float32)
    impute = functools.partial(inference.impute, draws=4000)
    drawn = np.asarray(jax.jit(impute)(key, model, x, sweeps=40))
    exact = impute(jax.random.key(1), model, x, engine=inference.Exact())

    gaps = np.isnan(x) & exists
    np.testing.assert_array_equal(drawn[:, ~gaps], exact[:, ~gaps])
    assert within(drawn[:, gaps] - exact[:, gaps], 0)
    assert within(1.0 * (drawn[:, gaps] == 0) - (exact[:, gaps] == 0), 0)


def test_traced_data_outside_the_support_gives_no_imputation(key):
    impute = jax.jit(functools.partial(inference.impute, sweeps=2))
    model = uncoupled(ms.Exponential())
    assert np.isfinite(impute(key, model, np.abs(GAPPY))).all()
    np.testing.assert_array_equal(impute(key, model, GAPPY)[0], GAPPY)


POTTS = models.Potts(np.random.default_rng(0).normal(size=(1, 4, 3)), 0.7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, x: inference.impute(k, gaussian(), x), "pass sweeps="),
        (lambda k, x: inference.sample(k, gaussian(), (6,)), "pass sweeps="),
        (
            lambda k, x: inference.impute(k, gaussian(), x, engine=inference.Exact()),
            "Exact runs on the host",
        ),
        (
            lambda k, x: inference.impute(k, gaussian(), x, sweeps=1, mask=x[1:] > 0),
            "the mask has shape",
        ),
        (
            lambda k, x: inference.impute(k, texture(PHI_A), x, sweeps=1),
            "the data has shape",
        ),
        (
            lambda k, x: inference.impute(k, gaussian(h=3.0), x, sweeps=1),
            "not integrable",
        ),
        (
            lambda k, x: inference.mode(POTTS.with_params(coupling=x[0])),
            "TreeReweighted runs on the host",
        ),
        (
            lambda k, x: inference.log_partition(texture(PHI_A), (9, 9), key=k),
            "ThermodynamicIntegration runs on the host",
        ),
    ],
)
def test_bad_requests_under_jit_name_the_cause(call, message, key):
    with pytest.raises(ms.MixedStateError, match=message):
        jax.jit(call)(key, GAPPY)


def test_a_burn_in_is_refused_under_jit_even_on_constants(key):
    with pytest.raises(ms.ModelError, match="pass sweeps="):
        jax.jit(lambda: inference.impute(key, gaussian(), GAPPY))()


@pytest.mark.parametrize(
    "engine",
    [None, inference.ThermodynamicIntegration(7, 64), inference.Exact()],
    ids=["default", "thermodynamic", "exact"],
)
def test_the_gradient_of_log_z_is_the_mean_statistics(engine):
    case = EXACT["A free"]

    def log_z(params):
        model = case.model.with_params(params)
        return inference.log_partition(model, case.shape, engine=engine).value

    value, gradient = jax.value_and_grad(log_z)(case.model.params)
    assert value == pytest.approx(log_z(case.model.params), abs=1e-3)
    tolerance = 1e-5
    if engine != inference.Exact():
        chains = inference.Simulation().mean_statistics(
            case.model, case.shape, jax.random.key(1)
        )
        tolerance = 4.5 * vector(chains).std(0) / np.sqrt(len(chains["a"]))
    assert (np.abs(vector(gradient) - case.moments) < tolerance).all()


def ising(p):
    """A chain with shared, weighted, per-site and per-edge terms."""
    terms = [
        ms.SiteTerm("a", "x", p["a"], weight=p["covariate"]),
        ms.SiteTerm("own", "x", p["own"], shared=False),
        ms.EdgeTerm("b", ("x", "x"), p["b"], weight=p["edge weight"]),
        ms.EdgeTerm("each", ("x", "x"), p["each"], shared=False),
    ]
    return ms.AutoModel(ms.Bernoulli(), PATH, terms)


def enumerated_log_z(p):
    x = jnp.array(list(itertools.product([0.0, 1.0], repeat=6)))
    alpha = p["a"] * p["covariate"] + p["own"]
    beta = p["b"] * p["edge weight"] + p["each"]
    return jax.nn.logsumexp(x @ alpha + (x[:, 1:] * x[:, :-1]) @ beta)


def ising_values():
    rng = np.random.default_rng(0)
    sizes = {"a": (), "covariate": 6, "own": 6, "b": (), "edge weight": 5, "each": 5}
    return {name: jnp.asarray(rng.uniform(-1, 1, n)) for name, n in sizes.items()}


@pytest.mark.parametrize(
    ("engine", "tolerance"),
    [
        (inference.Exact(), 1e-5),
        (BP(), 1e-4),
        (BP(iterations=6, tolerance=0), 1e-4),
        # Each slope is a mean over 102,400 nearly independent draws of a statistic
        # whose standard deviation is below 1.
        (inference.ThermodynamicIntegration(3, 64), 4.5 / np.sqrt(102_400)),
    ],
    ids=["exact", "propagation", "fixed sweeps", "thermodynamic"],
)
def test_gradients_in_every_kind_of_value_and_covariate(engine, tolerance):
    def log_z(p):
        return inference.log_partition(ising(p), engine=engine).value

    found = jax.grad(log_z)(ising_values())
    for name, expected in jax.grad(enumerated_log_z)(ising_values()).items():
        np.testing.assert_allclose(found[name], expected, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("engine", [BP(), inference.MeanField()], ids=["BP", "MF"])
def test_approximations_give_their_own_gradient_under_jit_and_vmap(engine):
    unary = np.random.default_rng(0).normal(size=(3, 3, 3)).astype(np.float32)
    unary[1, 1, 0] = -np.inf

    def estimate(unary, coupling):
        return inference.log_partition(models.Potts(unary, coupling), engine=engine)

    gradient = jax.grad(lambda *args: estimate(*args).value, argnums=(0, 1))
    by_unary, by_coupling = jax.jit(gradient)(unary, 0.5)
    beliefs = inference.marginals(models.Potts(unary, 0.5), engine=engine)
    np.testing.assert_allclose(by_unary, beliefs.probabilities, atol=1e-4)

    either_side = jax.vmap(estimate, (None, 0))(unary, jnp.array([0.48, 0.52]))
    assert isinstance(either_side, inference.Estimate)
    below, above = either_side.value.tolist()
    assert float(by_coupling) == pytest.approx((above - below) / 0.04, abs=5e-3)


def potts_log_z(engine, coupling):
    model = POTTS.with_params(coupling=coupling)
    return inference.log_partition(model, engine=engine).value


@pytest.mark.parametrize(
    "engine", [inference.Exact(), BP(), inference.MeanField()], ids=["E", "BP", "MF"]
)
def test_a_second_derivative_of_log_z_is_refused(engine):
    log_z = functools.partial(potts_log_z, engine)
    for second in (jax.hessian(log_z), jax.grad(jax.jit(jax.grad(log_z)))):
        with pytest.raises(ms.ModelError, match="derivative"):
            second(0.7)


def test_fixed_sweeps_on_a_chain_have_the_variance_as_second_derivative():
    unary = np.stack([POTTS.params[f"unary[{k}]"][0] for k in range(3)], axis=1)
    states = np.array(list(itertools.product(range(3), repeat=4)))
    agreements = (np.diff(states) == 0).sum(1)
    law = special.softmax(unary[range(4), states].sum(1) + 0.7 * agreements)
    variance = law @ agreements**2 - (law @ agreements) ** 2
    log_z = functools.partial(potts_log_z, BP(iterations=4, tolerance=0))
    assert jax.jit(jax.hessian(log_z))(0.7) == pytest.approx(variance, abs=1e-4)


@pytest.mark.parametrize("engine", [None, inference.Exact()])
@pytest.mark.parametrize(
    "transform", [jax.jit, jax.vmap, lambda f: jax.jit(jax.vmap(jax.grad(f)))]
)
def test_engines_on_the_host_refuse_jit_and_vmap(engine, transform):
    def log_z(a):
        model = texture(PHI_A).with_params(a=a.sum())
        return inference.log_partition(model, (2, 2), engine=engine).value

    with pytest.raises(ms.ModelError, match="runs on the host"):
        transform(log_z)(jnp.zeros(2))


def test_a_constant_log_z_may_be_computed_under_jit():
    def shifted(y):
        return y + potts_log_z(inference.Exact(), 0.7)

    assert jax.jit(shifted)(1.0) == pytest.approx(shifted(1.0))


def test_a_differentiated_model_is_checked():
    def log_z(h):
        return inference.log_partition(gaussian(h=h), (6,)).value

    with pytest.raises(ms.NotIntegrableError):
        jax.grad(log_z)(3.0)


@pytest.mark.parametrize("verb", ["sample", "trace", "impute"])
@pytest.mark.parametrize(
    ("family", "engine"),
    [
        (ms.MixedState(ms.Gaussian()), None),
        (ms.Bernoulli(), None),
        (ms.Gamma(), None),
        (ms.PositiveGaussian(), inference.Gibbs(relaxation=0.5)),
        (ms.Gaussian(), inference.ParallelTempering(2)),
    ],
    ids=["atoms", "labels", "rejection", "rejected overshoot", "swaps"],
)
def test_draws_that_jump_refuse_a_derivative(verb, family, engine, key):
    def total(value):
        model = uncoupled(family).with_params({family.names[-1]: value})
        options = {"sweeps": 2, "draws": 2, "engine": engine}
        where = np.array([1, np.nan, 1]) if verb == "impute" else (3,)
        result = getattr(inference, verb)(key, model, where, **options)
        return jax.tree.leaves(result)[0].astype(float).sum()

    for derivative in (jax.grad(total), jax.jacfwd(total)):
        with pytest.raises(ms.ModelError, match="cannot be differentiated"):
            derivative(0.5)


def test_a_held_share_refuses_a_derivative_through_jit(key):
    @jax.jit
    def total(share):
        model = uncoupled(ms.MixedState(ms.Gaussian()))
        return inference.sample(key, model, (4,), sweeps=2, atom_share=share).sum()

    with pytest.raises(ms.ModelError, match="cannot be differentiated"):
        jax.grad(total)(0.5)


def test_draws_from_a_stopped_model_serve_another_gradient(key):
    def draw(c):
        model = uncoupled(ms.MixedState(ms.Gaussian())).with_params(x=c)
        return inference.sample(key, jax.lax.stop_gradient(model), (8,), sweeps=2)

    slope = jax.grad(lambda c: c * draw(c).sum())
    expected = float(draw(0.5).sum())
    assert expected != 0
    assert slope(0.5) == pytest.approx(expected, rel=1e-5)
    assert jax.jit(jax.vmap(slope))(jnp.array([0.5]))[0] == pytest.approx(expected)


def test_gaussian_draws_have_their_pathwise_derivative(key):
    def draw(c, h):
        model = gaussian(c=c, h=h)
        return inference.sample(key, model, (6,), sweeps=80, chains=2000)

    # The mean is c·Σ1. The covariance Σ changes with h by Σ A Σ, for the adjacency A.
    covariance = chain_covariance(6)
    adjacency = np.eye(6, k=1) + np.eye(6, k=-1)
    _, by_c = jax.jvp(draw, (0.0, 0.9), (1.0, 0.0))
    np.testing.assert_allclose(by_c[0], covariance.sum(1), rtol=1e-4)
    x, by_h = jax.jvp(draw, (0.0, 0.9), (0.0, 1.0))
    assert within(2 * x * by_h, np.diag(covariance @ adjacency @ covariance))


def test_gaussian_imputations_have_their_pathwise_derivative(key):
    def impute(first):
        x = jnp.asarray(GAPPY).at[0].set(first)
        return inference.impute(key, gaussian(), x, sweeps=200)[0]

    expected = [1, *(0.9 * chain_covariance(3)[0]), 0, 0]
    np.testing.assert_allclose(jax.jacfwd(impute)(3.0), expected, atol=1e-4)


def test_burn_in_rules_are_settings(key):
    slow = gaussian(h=0.9999)
    options = {"engine": inference.Gibbs(), "burn_in": BurnIn(max_sweeps=64)}
    with pytest.raises(ms.ConvergenceError, match="after 94 sweeps"):
        inference.sample(key, slow, (200,), chains=8, **options)
    options = {"engine": inference.Gibbs(), "burn_in": GapBurnIn(max_sweeps=16)}
    with pytest.raises(ms.ConvergenceError, match="after 16 sweeps"):
        inference.impute(key, slow, np.full(200, np.nan), **options)
