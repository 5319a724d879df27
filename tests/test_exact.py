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
from scipy import integrate, optimize, special

import mixedstate as ms
from mixedstate import inference, models
from mixedstate.inference.exact import supports, table
from mixedstate.inference.restriction import Restriction

ENGINE = inference.Exact()
CASES = pytest.mark.parametrize("case", EXACT.values(), ids=EXACT)


@CASES
def test_the_reference_table(case):
    assert not jax.config.jax_enable_x64
    assert inference.log_partition(
        case.model, case.shape, engine=ENGINE
    ).value == pytest.approx(case.log_z, abs=1e-10)
    np.testing.assert_allclose(
        vector(ENGINE.moments(case.model, case.shape)), case.moments, atol=1e-10, rtol=0
    )
    zero = inference.marginals(case.model, case.shape, engine=ENGINE).probabilities[
        0, 0, 0
    ]
    assert zero == pytest.approx(case.first_zero, abs=1e-10)


def test_independent_draws(key):
    case = EXACT["A free"]
    x = inference.sample(key, case.model, case.shape, draws=20_000, engine=ENGINE)
    assert x.dtype == np.float64
    assert within(vector(case.model.statistics(x)), case.moments)


def test_quadrature_and_supports_agree_with_cross_terms():
    terms = [ms.SiteTerm(u, u, v) for u, v in (("s", -0.3), ("-x^2", 1.2), ("x", 0.4))]
    pairs = {("s", "x"): 0.5, ("-x^2", "s"): 0.3, ("x", "x"): -0.6, ("s", "s"): 0.2}
    model = ms.AutoModel(
        ms.MixedState(ms.Gaussian()),
        ms.Graph.from_edges([[0, 1], [2, 1], [0, 2]]),
        [*terms, ms.EdgeTerm("e", pairs, 1.0)],
    )
    law = Restriction.whole(model, (3,))
    for ours, theirs in zip(supports.solve(law)[:4], table.solve(law)[:4]):
        np.testing.assert_allclose(ours, theirs, atol=1e-7)


def test_quadrature_matches_scipy_on_two_gamma_sites():
    model = ms.AutoModel(ms.MixedState(ms.Gamma()), ms.Lattice([1]))
    model = model.with_params(dict(zip(model.params, (0.2, 1.5, 2.0, 0.4, -0.7))))
    one = np.exp(0.2) * special.gamma(2) / 1.5**2
    both = (
        np.exp(0.8)
        * integrate.quad(
            lambda x: x * np.exp(-1.5 * x) / (1.5 + 0.7 * x) ** 2, 0, np.inf
        )[0]
    )
    assert inference.log_partition(model, (2,), engine=ENGINE).value == pytest.approx(
        np.log(1 + 2 * one + both), abs=1e-8
    )


def test_labels_match_brute_force():
    unary = np.random.default_rng(0).normal(size=(1, 4, 3))
    states = np.array(list(itertools.product(range(3), repeat=4)))
    scores = unary[0, range(4), states].sum(1) + 0.7 * (np.diff(states) == 0).sum(1)
    field = models.Potts(unary, 0.7)
    assert inference.log_partition(field, engine=ENGINE).value == pytest.approx(
        special.logsumexp(scores), abs=1e-12
    )
    np.testing.assert_array_equal(
        inference.mode(field, engine=ENGINE).state[0], states[scores.argmax()]
    )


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
        z = (
            1
            + 2 * np.exp(a) * np.sqrt(np.pi / b)
            + np.exp(2 * a) * 2 * np.pi / np.sqrt(4 * b * b - h * h)
        )
        return (
            len(x) * np.log(z)
            - a * (x != 0).sum()
            + b * (x**2).sum()
            - h * x.prod(1).sum()
        )

    best, fitted = (
        optimize.minimize(loss, [0, 1, 0.5], method="Nelder-Mead", tol=1e-9),
        inference.fit(truth, x, engine=ENGINE),
    )
    np.testing.assert_allclose(list(fitted.params.values()), best.x, atol=1e-4)
    assert fitted.log_likelihood == pytest.approx(-best.fun, abs=1e-4)


@pytest.mark.parametrize(
    ("model", "shape", "limit"),
    [
        (texture(PHI_A), (4000, 4000), 16),
        (
            ms.AutoModel(
                ms.Exponential(), ms.Lattice([1]), [ms.SiteTerm("r", "-x", 1.0)]
            ),
            (4,),
            3,
        ),
    ],
)
def test_large_problems_are_refused_with_the_limit(model, shape, limit):
    with pytest.raises(ms.LimitError, match=f"limit of {limit}$"):
        inference.log_partition(model, shape, engine=ENGINE)


@pytest.mark.parametrize(
    "engine", [inference.ClampedSite(), inference.ThermodynamicIntegration()], ids=repr
)
def test_simulated_log_partitions(engine):
    case = EXACT["A free"]
    found = inference.log_partition(case.model, case.shape, engine=engine)
    assert abs(found.value - case.log_z) < 4 * found.stderr < 0.03


@pytest.mark.parametrize(
    "engine",
    [inference.ClampedSite(400, 32), inference.ThermodynamicIntegration(15, 128)],
    ids=repr,
)
def test_log_partitions_of_the_six_textures(engine):
    for row in ROWS.values():
        found = inference.log_partition(published(row.phi), (32, 32), engine=engine)
        assert found.value / 1024 == pytest.approx(
            row.log_z_per_site, abs=0.003 + 4 * found.stderr / 1024
        )
        assert found.stderr / 1024 < 0.01


def test_the_clamped_window_counts_free_boundaries():
    terms = [
        ms.SiteTerm("a", "s", -1.0),
        ms.SiteTerm("b", "-x^2", np.pi),
        ms.EdgeTerm("d", ("s", "s"), 1.5),
    ]
    chain, step = (
        ms.AutoModel(ms.MixedState(ms.Gaussian()), ms.Lattice([1]), terms),
        np.array([[1, np.exp(-1)], [1, np.exp(0.5)]]),
    )
    top = np.abs(np.linalg.eigvals(step)).max()
    exact = 600 * np.log(top) + np.log(np.linalg.matrix_power(step / top, 600)[0].sum())
    found = inference.log_partition(chain, (600,))
    assert abs(found.value - exact) < 4 * found.stderr < 2


def test_divergence(key):
    first, second = texture(PHI_A), texture(PHI_B)
    assert 9 * inference.divergence(
        key, first, second, (3, 3), engine=ENGINE
    ).value == pytest.approx(DIVERGENCE_AB, abs=1e-10)
    found = inference.divergence(key, first, second, (3, 3))
    assert abs(found.value - DIVERGENCE_AB / 9) < 4 * found.stderr < 0.01


def test_a_matrix_takes_one_simulation_for_each_model(key):
    calls = []

    class Counting:
        def mean_statistics(self, *arguments):
            calls.append(arguments)
            return ENGINE.mean_statistics(*arguments)

    fewer = ms.AutoModel(
        texture(PHI_A).family, texture(PHI_A).graph, texture(PHI_A).terms[:3]
    )
    group = [texture(PHI_A), texture(PHI_B), fewer, texture((*PHI_A[:3], *[0] * 8))]
    matrix = inference.divergence_matrix(key, group, (3, 3), engine=Counting()).value
    assert len(calls) == 4
    assert matrix[0, 1] == pytest.approx(DIVERGENCE_AB / 9)
    assert matrix[2, 3] == pytest.approx(0, abs=1e-12)


def test_the_single_site_divergence_matches_quadrature():
    first, second = (
        ms.MixedGaussianLaw(0.3, 0.5, 1.2),
        ms.MixedGaussianLaw(0.6, -1.0, 0.7),
    )

    def log_density(law, x):
        return np.log((1 - law.rho) / law.sd / np.sqrt(2 * np.pi)) - (
            x - law.mean
        ) ** 2 / (2 * law.sd**2)

    moving = integrate.quad(
        lambda x: (
            np.exp(log_density(first, x))
            * (log_density(first, x) - log_density(second, x))
        ),
        -15,
        15,
    )[0]
    assert first.kl(second) == pytest.approx(0.3 * np.log(0.5) + moving)
    generic = inference.site_divergence(
        ms.MixedState(ms.Gaussian()), first.natural(), second.natural()
    )
    assert generic == pytest.approx(first.divergence(second), rel=1e-5)
