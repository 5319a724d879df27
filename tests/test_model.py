import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from reference import PHI_A, ROWS, published, texture, vector

import mixedstate as ms
from mixedstate import models, testing
from mixedstate.testing import claims, strategies

GAUSSIAN = ms.MixedState(ms.Gaussian())
STEPS = ((0, 1), (1, 0), (1, 1), (1, -1))
SQUARED_DIFFERENCE = {("-x^2", "s"): 1, ("s", "-x^2"): 1, ("x", "x"): 2}
RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 5)) * (RNG.random((4, 5)) < 0.6)
RING = ms.Graph.from_edges([[0, 1], [2, 1], [2, 3], [3, 0], [0, 2]], 5)
LOPSIDED = [
    ms.SiteTerm("a", "s"),
    ms.SiteTerm("b", "-x^2"),
    ms.EdgeTerm("e", ("s", "x")),
    ms.EdgeTerm("h", ("x", "x")),
]


def neighbours_of_x(i, j):
    """X at an offset from each site, with zeros beyond the border."""
    return np.roll(np.pad(X, 1), (-i, -j), (0, 1))[1:-1, 1:-1]


def test_statistics_and_conditionals_match_loops_over_sites():
    model = texture(PHI_A)
    statistics = [(X != 0).sum(), -(X**2).sum(), X.sum()]
    linear = PHI_A[2]
    for (i, j), h in zip(STEPS, PHI_A[4::2]):
        ahead = neighbours_of_x(i, j)
        behind = neighbours_of_x(-i, -j)
        statistics += [((X != 0) & (ahead != 0)).sum(), (X * ahead).sum()]
        linear = linear + h * (ahead + behind)
    np.testing.assert_allclose(vector(model.statistics(X)), statistics, rtol=1e-5)
    np.testing.assert_allclose(model.energy(X), -np.dot(PHI_A, statistics), rtol=1e-5)
    np.testing.assert_allclose(model.conditionals(X)[2], linear, atol=1e-6)


def test_absent_sites_count_as_zero_and_missing_ones_as_unknown():
    model = texture(PHI_A)
    mask = RNG.random(X.shape) < 0.7
    gappy = np.where(mask, X, np.nan)
    masked = model.on(ms.Lattice(STEPS, mask=mask))
    np.testing.assert_allclose(masked.energy(gappy), model.energy(X * mask), rtol=1e-6)
    assert np.isnan(model.energy(gappy))


def test_a_model_goes_through_jit_vmap_and_grad():
    def log_density(phi):
        return published(phi, periodic=False).log_density(X)

    phis = jnp.array([PHI_A, ROWS["Steam"].phi])
    gradients = jax.jit(jax.vmap(jax.grad(log_density)))(phis)
    statistics = vector(texture(PHI_A).statistics(X))
    np.testing.assert_allclose(gradients, [statistics, statistics], rtol=1e-5)
    assert published(PHI_A).params["c"] == 0.3  # float64, not rounded to float32


def test_new_values_reach_only_the_named_terms():
    weight = np.arange(5.0)
    terms = [ms.SiteTerm("w", "x", 1.0, weight=weight), *LOPSIDED]
    model = ms.AutoModel(GAUSSIAN, RING, terms, name="ring")
    expected = {"w": 1.0, "a": None, "b": 2.0, "e": None, "h": 3.0}
    for copy in (model.with_params(b=2, h=3), model.holding({"b": 2, "h": 3})):
        assert copy.params == expected
        assert copy.name == "ring"
        np.testing.assert_array_equal(copy.terms[0].weight, weight)
    assert model.params["b"] is None


SMOOTHING = ms.EdgeTerm("q", SQUARED_DIFFERENCE, shared=False, bounds=(0, np.inf))
TORUS = ms.Lattice([(0, 1), (1, 1)], periodic=True)
CHECKED = {
    "motion texture": models.MotionTexture(),
    "gamma": ms.AutoModel(ms.MixedState(ms.Gamma()), ms.Lattice([(0, 1), (1, 0)])),
    "graph": ms.AutoModel(GAUSSIAN, RING, [*LOPSIDED, SMOOTHING]),
    "vectors": ms.AutoModel(ms.MixedState(ms.VectorGaussian()), ms.Lattice([1])),
    "labels": ms.AutoModel(ms.Categorical(3), TORUS),
}


@pytest.mark.parametrize("model", CHECKED.values(), ids=CHECKED)
def test_models_obey_the_laws(model, depth):
    report = testing.check_model(model, examples=3 * depth)
    assert sum(result.startswith("held") for result in report.columns["result"]) >= 9


@settings(max_examples=settings.default.max_examples // 2)
@given(strategies.models())
def test_generated_models_are_valid_and_consistent(model):
    assert model.integrability()
    laws = ["ratios", "transpose", "colour", "saving"]
    testing.check_model(model, examples=1, only=laws)


@pytest.mark.parametrize(
    "check",
    [
        claims.check_parameter_maps,
        claims.check_threshold,
        claims.check_divergence,
        claims.check_site_removal,
        claims.check_equivariance,
    ],
)
def test_the_papers_claims(check, depth):
    report = check(examples=8 * depth)
    assert all(result.startswith("held") for result in report.columns["result"])


def test_conditionals_give_back_the_motion_texture():
    def conditional(near):
        a, b, c = PHI_A[:3]
        for (i, j), d, h in zip(STEPS, PHI_A[3::2], PHI_A[4::2]):
            for neighbour in (near[i, j], near[-i, -j]):
                a = a + d * (neighbour != 0)
                c = c + h * neighbour
        return a, b, c

    built = ms.AutoModel.from_conditionals(GAUSSIAN, ms.Lattice(STEPS), conditional)
    np.testing.assert_allclose(list(built.params.values()), PHI_A, atol=1e-9)


@pytest.mark.parametrize(
    ("conditional", "message"),
    [
        (lambda near: (0, 1, 0.3 * near[(1,)]), "must be transposes"),
        (
            lambda near: (0, 1, 0.3 * (near[(1,)] != 0) + 0.3 * (near[(-1,)] != 0)),
            "must be transposes",
        ),
        (
            lambda near: (0, 1, jnp.tanh(near[(1,)] + near[(-1,)])),
            "'x' is not an affine function",
        ),
        (
            lambda near: (near[(1,)] * near[(-1,)], 1, 0),
            "'s' is not an affine function",
        ),
        (lambda near: (0, 1, 2 * (near[(1,)] + near[(-1,)])), "not integrable"),
    ],
)
def test_conditionals_without_a_joint_are_refused(conditional, message):
    with pytest.raises(ms.ModelError, match=message):
        ms.AutoModel.from_conditionals(GAUSSIAN, ms.Lattice([1]), conditional)


@pytest.mark.parametrize(
    ("h", "shape", "periodic", "threshold"),
    [
        (1, (3, 3), False, 2.4142),
        (1, (8, 8), False, 3.6454),
        (1, (60, 60), True, 4),
        (1, None, False, 4),
        (-1, None, False, 2),
    ],
)
def test_known_thresholds(h, shape, periodic, threshold):
    for factor in (0.999, 1.001):
        phi = (0, threshold * factor, 0, 0, h, 0, h, 0, h, 0, h)
        verdict = texture(phi, periodic).integrability(shape)
        assert bool(verdict) == (factor > 1)


def test_a_positive_spectrum_does_not_excuse_a_signed_squared_difference():
    terms = [
        ms.SiteTerm("b", "-x^2", 0.01),
        ms.EdgeTerm("q1", SQUARED_DIFFERENCE, 1.0, offsets=[1], bounds=(0, 9)),
        ms.EdgeTerm("q2", SQUARED_DIFFERENCE, -0.2, offsets=[2], bounds=(-0.2, 9)),
    ]
    chain = ms.AutoModel(GAUSSIAN, ms.Lattice([1, 2]), terms)
    assert not chain.integrability()
    assert chain.with_params(q2=0.2).integrability()


@pytest.mark.parametrize(
    ("law", "rate", "pair", "value", "failure"),
    [
        (
            ms.Exponential(),
            "-x",
            ("-x", "-x"),
            0.1,
            "coupling of '-x' with '-x' must be at most 0",
        ),
        (ms.Exponential(), "-x", ("-x", "s"), -1.1, "'-x' must be positive"),
        (ms.Exponential(), "-x", ("-x", "s"), -0.9, None),
        (
            ms.Gaussian(),
            "-x^2",
            ("-x^2", "x"),
            0.1,
            "coupling of '-x^2' with 'x' must be 0",
        ),
        (ms.Gaussian(), "-x^2", ("x", "x"), -5, "positive definite"),
        (ms.PositiveGaussian(), "-x^2", ("x", "x"), -5, None),
        (ms.TruncatedExponential(), "-x", ("-x", "-x"), 50, None),
    ],
)
def test_the_failing_condition_is_named(law, rate, pair, value, failure):
    terms = [ms.SiteTerm("rate", rate, 1.0), ms.EdgeTerm("edge", pair, value)]
    verdict = ms.AutoModel(ms.MixedState(law), ms.Lattice([1]), terms).integrability()
    if failure is None:
        assert verdict
    else:
        assert failure in repr(verdict)


def test_a_family_with_no_condition_is_never_called_integrable():
    class Silent(ms.Gaussian):
        def conditions(self, joint):
            return None

    terms = [ms.SiteTerm("b", "-x^2", 1.0)]
    verdict = ms.AutoModel(Silent(), ms.Lattice([1]), terms).integrability()
    assert not verdict
    assert "no integrability condition is known" in repr(verdict)


def test_default_terms_tie_and_cross():
    lattice = ms.Lattice.within(1.5)
    terms = ms.default_terms(GAUSSIAN, lattice, isotropic=True, cross=True)
    names = [term.name for term in terms]
    assert len(names) == 3 + 2 * 3
    assert "beta[s,x](r²=2)" in names


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: ms.AutoModel(GAUSSIAN, RING, [ms.SiteTerm("a", "y")]),
            "no statistic 'y'",
        ),
        (
            lambda: ms.AutoModel(
                GAUSSIAN, RING, [ms.SiteTerm("a", "s", weight=np.ones(4))]
            ),
            r"weight of term 'a' has shape \(4,\)",
        ),
        (
            lambda: ms.SiteTerm("a", "s", weight=[1, np.nan]),
            r"must be finite, but it is nan at \(1,\)",
        ),
        (lambda: ms.AutoModel(GAUSSIAN, RING, LOPSIDED * 2), "two terms"),
        (lambda: models.MotionTexture(h=(1, -1, 0, 0)), "'h_V' must lie in"),
        (lambda: models.MotionTexture(h=(1, 1)), "four values"),
        (lambda: models.MotionTexture().with_params(z=1), "no parameter 'z'"),
        (lambda: models.MotionTexture().with_params(h_V=-1), "'h_V' must lie in"),
        (lambda: models.MotionTexture().with_params(a=[1, 2]), "is shared"),
        (lambda: models.MotionTexture().with_params(a=-np.inf), "must be finite"),
        (lambda: models.MotionTexture(a=1).energy(X), "no value for b, c"),
    ],
)
def test_ill_formed_models_are_refused(build, message):
    with pytest.raises(ms.ModelError, match=message):
        build()
