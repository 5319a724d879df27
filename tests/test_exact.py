import itertools

import jax
import numpy as np
import pytest
from reference import (
    DIVERGENCE_AB,
    EXACT,
    PHI_A,
    PHI_B,
    ROWS,
    published,
    texture,
    vector,
    within,
)
from scipy import integrate, optimize, special, stats

import mixedstate as ms
from mixedstate import inference, models
from mixedstate.inference.exact import quadrature, supports
from mixedstate.inference.restriction import Restriction

pytestmark = pytest.mark.usefixtures("optimised")

ENGINE = inference.Exact()
CASES = pytest.mark.parametrize("case", EXACT.values(), ids=EXACT)


@CASES
def test_the_reference_table(case):
    assert not jax.config.jax_enable_x64
    log_z = inference.log_partition(case.model, case.shape, engine=ENGINE)
    assert log_z.value == pytest.approx(case.log_z, abs=1e-10)
    moments = vector(ENGINE.moments(case.model, case.shape))
    np.testing.assert_allclose(moments, case.moments, atol=1e-10, rtol=0)
    laws = inference.marginals(case.model, case.shape, engine=ENGINE)
    assert laws.probabilities[0, 0, 0] == pytest.approx(case.first_zero, abs=1e-10)


def test_independent_draws(key):
    case = EXACT["A free"]
    x = inference.sample(key, case.model, case.shape, draws=20_000, engine=ENGINE)
    assert x.dtype == np.float64
    assert within(vector(case.model.statistics(x)), case.moments)


def test_quadrature_and_supports_agree_with_cross_terms():
    pairs = {("s", "x"): 0.5, ("-x^2", "s"): 0.3, ("x", "x"): -0.6, ("s", "s"): 0.2}
    terms = [
        ms.SiteTerm("a", "s", -0.3),
        ms.SiteTerm("b", "-x^2", 1.2),
        ms.SiteTerm("c", "x", 0.4),
        ms.EdgeTerm("e", pairs, 1.0),
    ]
    triangle = ms.Graph.from_edges([[0, 1], [2, 1], [0, 2]])
    model = ms.AutoModel(ms.MixedState(ms.Gaussian()), triangle, terms)
    law = Restriction.whole(model, (3,))
    closed_form = supports.BySupports(law)
    by_nodes = quadrature.solve(law)
    for name in ("log_partition", "means", "products", "probabilities"):
        found = getattr(by_nodes, name)
        np.testing.assert_allclose(found, getattr(closed_form, name), atol=1e-7)


def test_quadrature_matches_scipy_on_two_gamma_sites():
    model = ms.AutoModel(ms.MixedState(ms.Gamma()), ms.Lattice([1]))
    model = model.with_params(dict(zip(model.params, (0.2, 1.5, 2.0, 0.4, -0.7))))

    def with_the_second_integrated(x):
        return x * np.exp(-1.5 * x) / (1.5 + 0.7 * x) ** 2

    one = np.exp(0.2) * special.gamma(2) / 1.5**2
    integral, _ = integrate.quad(with_the_second_integrated, 0, np.inf)
    both = np.exp(0.8) * integral
    log_z = inference.log_partition(model, (2,), engine=ENGINE)
    assert log_z.value == pytest.approx(np.log(1 + 2 * one + both), abs=1e-8)


def test_labels_match_brute_force():
    unary = np.random.default_rng(0).normal(size=(1, 4, 3))
    states = np.array(list(itertools.product(range(3), repeat=4)))
    scores = unary[0, range(4), states].sum(1) + 0.7 * (np.diff(states) == 0).sum(1)
    field = models.Potts(unary, 0.7)
    log_z = inference.log_partition(field, engine=ENGINE)
    assert log_z.value == pytest.approx(special.logsumexp(scores), abs=1e-12)
    best = inference.mode(field, engine=ENGINE)
    np.testing.assert_array_equal(best.state[0], states[scores.argmax()])


def test_the_exact_fit_maximises_the_likelihood(key):
    terms = [
        ms.SiteTerm("a", "s", 0.0),
        ms.SiteTerm("b", "-x^2", 1.0),
        ms.EdgeTerm("h", ("x", "x"), 0.5),
    ]
    truth = ms.AutoModel(ms.MixedState(ms.Gaussian()), ms.Lattice([1]), terms)
    x = inference.sample(key, truth, (2,), chains=500, engine=ENGINE)

    def loss(p):
        a, b, h = p
        one = np.exp(a) * np.sqrt(np.pi / b)
        both = np.exp(2 * a) * 2 * np.pi / np.sqrt(4 * b * b - h * h)
        log_density = a * (x != 0).sum() - b * (x**2).sum() + h * x.prod(1).sum()
        return len(x) * np.log(1 + 2 * one + both) - log_density

    best = optimize.minimize(loss, [0, 1, 0.5], method="Nelder-Mead", tol=1e-9)
    fitted = inference.fit(truth, x, engine=ENGINE)
    np.testing.assert_allclose(list(fitted.params.values()), best.x, atol=1e-4)
    assert fitted.log_likelihood == pytest.approx(-best.fun, abs=1e-4)


WAITS = ms.AutoModel(
    ms.Exponential(),
    ms.Lattice([1]),
    [ms.SiteTerm("r", "-x", 1.0), ms.EdgeTerm("e", ("-x", "-x"), -0.5)],
)


@pytest.mark.parametrize(
    ("model", "shape", "limit"), [(texture(PHI_A), (4000, 4000), 16), (WAITS, (4,), 3)]
)
def test_large_problems_are_refused_with_the_limit(model, shape, limit):
    with pytest.raises(ms.LimitError, match=f"limit of {limit}$"):
        inference.log_partition(model, shape, engine=ENGINE)


@pytest.mark.parametrize(
    "engine",
    [inference.ClampedSite(), inference.ThermodynamicIntegration()],
    ids=["clamped site", "thermodynamic"],
)
def test_simulated_log_partitions(engine):
    case = EXACT["A free"]
    found = inference.log_partition(case.model, case.shape, engine=engine)
    assert abs(found.value - case.log_z) < 4 * found.stderr < 0.03


@pytest.mark.parametrize(
    "engine",
    [inference.ClampedSite(400, 32), inference.ThermodynamicIntegration(15, 20)],
    ids=["clamped site", "thermodynamic"],
)
def test_log_partitions_of_the_six_textures(engine):
    for row in ROWS.values():
        found = inference.log_partition(published(row.phi), (32, 32), engine=engine)
        stderr = found.stderr / 1024
        expected = pytest.approx(row.log_z_per_site, abs=0.003 + 4 * stderr)
        assert found.value / 1024 == expected
        assert stderr < 0.01


def test_the_clamped_window_counts_free_boundaries():
    terms = [
        ms.SiteTerm("a", "s", -1.0),
        ms.SiteTerm("b", "-x^2", np.pi),
        ms.EdgeTerm("d", ("s", "s"), 1.5),
    ]
    chain = ms.AutoModel(ms.MixedState(ms.Gaussian()), ms.Lattice([1]), terms)
    transfer = np.array([[1, np.exp(-1)], [1, np.exp(0.5)]])
    top = np.abs(np.linalg.eigvals(transfer)).max()
    scaled_power = np.linalg.matrix_power(transfer / top, 600)
    exact = 600 * np.log(top) + np.log(scaled_power[0].sum())
    found = inference.log_partition(chain, (600,), engine=inference.ClampedSite())
    assert abs(found.value - exact) < 4 * found.stderr < 2


def test_divergence(key):
    first = texture(PHI_A)
    second = texture(PHI_B)
    exact = inference.divergence(key, first, second, (3, 3), engine=ENGINE)
    assert 9 * exact.value == pytest.approx(DIVERGENCE_AB, abs=1e-10)
    found = inference.divergence(
        key, first, second, (3, 3), engine=inference.Simulation()
    )
    assert abs(found.value - DIVERGENCE_AB / 9) < 4 * found.stderr < 0.01


def test_a_matrix_takes_one_simulation_for_each_model(key):
    calls = []

    class Counting:
        def mean_statistics(self, *arguments):
            calls.append(arguments)
            return ENGINE.mean_statistics(*arguments)

    full = texture(PHI_A)
    fewer_terms = ms.AutoModel(full.family, full.graph, full.terms[:3])
    zero_couplings = texture((*PHI_A[:3], *[0] * 8))
    group = [full, texture(PHI_B), fewer_terms, zero_couplings]
    matrix = inference.divergence_matrix(key, group, (3, 3), engine=Counting()).value
    assert len(calls) == 4
    assert matrix[0, 1] == pytest.approx(DIVERGENCE_AB / 9)
    assert matrix[2, 3] == pytest.approx(0, abs=1e-12)


def test_the_single_site_divergence_matches_quadrature():
    first = ms.MixedGaussianLaw(0.3, 0.5, 1.2)
    second = ms.MixedGaussianLaw(0.6, -1.0, 0.7)

    def log_density(law, x):
        return np.log(1 - law.rho) + stats.norm.logpdf(x, law.mean, law.sd)

    def integrand(x):
        log_ratio = log_density(first, x) - log_density(second, x)
        return np.exp(log_density(first, x)) * log_ratio

    moving, _ = integrate.quad(integrand, -15, 15)
    assert first.kl(second) == pytest.approx(0.3 * np.log(0.5) + moving)
    generic = inference.site_divergence(
        ms.MixedState(ms.Gaussian()), first.natural(), second.natural()
    )
    assert generic == pytest.approx(first.divergence(second), rel=1e-5)
