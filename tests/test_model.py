import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from reference import PHI_A, ROWS, published, texture, vector

import mixedstate as ms
from mixedstate import models, testing
from mixedstate.testing import claims, strategies

GAUSSIAN, STEPS = ms.MixedState(ms.Gaussian()), ((0, 1), (1, 0), (1, 1), (1, -1))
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


def test_statistics_and_conditionals_match_loops_over_sites():
    model, padded = texture(PHI_A), np.pad(X, 1)
    shifted = {
        sign: [
            np.roll(padded, (-sign * i, -sign * j), (0, 1))[1:-1, 1:-1]
            for i, j in STEPS
        ]
        for sign in (1, -1)
    }
    expected = [(X != 0).sum(), -(X**2).sum(), X.sum()]
    expected += [
        total
        for y in shifted[1]
        for total in (((X != 0) & (y != 0)).sum(), (X * y).sum())
    ]
    np.testing.assert_allclose(vector(model.statistics(X)), expected, rtol=1e-5)
    np.testing.assert_allclose(model.energy(X), -np.dot(PHI_A, expected), rtol=1e-5)
    linear = PHI_A[2] + sum(
        h * (y + z) for h, y, z in zip(PHI_A[4::2], shifted[1], shifted[-1])
    )
    np.testing.assert_allclose(model.conditionals(X)[2], linear, atol=1e-6)


def test_absent_sites_count_as_zero_and_missing_ones_as_unknown():
    mask = RNG.random(X.shape) < 0.7
    masked = texture(PHI_A).on(ms.Lattice(STEPS, mask=mask))
    np.testing.assert_allclose(
        masked.energy(np.where(mask, X, np.nan)),
        texture(PHI_A).energy(X * mask),
        rtol=1e-6,
    )
    assert np.isnan(texture(PHI_A).energy(np.where(mask, X, np.nan)))


def test_a_model_goes_through_jit_vmap_and_grad():
    def log_density(phi):
        return published(phi, periodic=False).log_density(X)

    phis = jnp.array([PHI_A, ROWS["Steam"].phi])
    gradients = jax.jit(jax.vmap(jax.grad(log_density)))(phis)
    np.testing.assert_allclose(
        gradients, np.tile(vector(texture(PHI_A).statistics(X)), (2, 1)), rtol=1e-5
    )
    assert published(PHI_A).params["c"] == 0.3  # float64, not rounded to float32


@pytest.mark.parametrize(
    "model",
    [
        models.MotionTexture(),
        ms.AutoModel(ms.MixedState(ms.Gamma()), ms.Lattice([(0, 1), (1, 0)])),
        ms.AutoModel(
            GAUSSIAN,
            RING,
            [
                *LOPSIDED,
                ms.EdgeTerm("q", SQUARED_DIFFERENCE, shared=False, bounds=(0, np.inf)),
            ],
        ),
        ms.AutoModel(ms.MixedState(ms.VectorGaussian()), ms.Lattice([1])),
        ms.AutoModel(ms.Categorical(3), ms.Lattice([(0, 1), (1, 1)], periodic=True)),
    ],
    ids=["motion texture", "gamma", "graph", "vectors", "labels"],
)
def test_models_obey_the_laws(model, depth):
    report = testing.check_model(model, examples=3 * depth)
    assert sum(result.startswith("held") for result in report.columns["result"]) >= 9


@settings(max_examples=settings.default.max_examples // 2)
@given(strategies.models())
def test_generated_models_are_valid_and_consistent(model):
    assert model.integrability()
    testing.check_model(
        model, examples=1, only=["ratios", "transpose", "colour", "saving"]
    )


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
    assert all(
        row["result"].startswith("held") for row in check(examples=8 * depth).rows()
    )


def test_conditionals_give_back_the_motion_texture():
    a, b, c = PHI_A[:3]

    def conditional(near):
        sides = [(near[i, j], near[-i, -j]) for i, j in STEPS]
        moving = a + sum(
            d * (1.0 * (y != 0) + (z != 0)) for d, (y, z) in zip(PHI_A[3::2], sides)
        )
        return moving, b, c + sum(h * (y + z) for h, (y, z) in zip(PHI_A[4::2], sides))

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
        assert bool(
            texture((0, threshold * factor, 0, *(0, h) * 4), periodic).integrability(
                shape
            )
        ) == (factor > 1)


def test_a_positive_spectrum_does_not_excuse_a_signed_squared_difference():
    lags = [
        ms.EdgeTerm(
            f"q{lag}", SQUARED_DIFFERENCE, q, offsets=[lag], bounds=(min(q, 0), 9)
        )
        for lag, q in ((1, 1.0), (2, -0.2))
    ]
    chain = ms.AutoModel(
        GAUSSIAN, ms.Lattice([1, 2]), [ms.SiteTerm("b", "-x^2", 0.01), *lags]
    )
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
    assert verdict if failure is None else failure in repr(verdict)


def test_a_family_with_no_condition_is_never_called_integrable():
    class Silent(ms.Gaussian):
        def conditions(self, joint):
            return None

    verdict = ms.AutoModel(
        Silent(), ms.Lattice([1]), [ms.SiteTerm("b", "-x^2", 1.0)]
    ).integrability()
    assert not verdict
    assert "no integrability condition is known" in repr(verdict)


def test_default_terms_tie_and_cross():
    lattice = ms.Lattice.within(1.5)
    names = [
        term.name
        for term in ms.default_terms(GAUSSIAN, lattice, isotropic=True, cross=True)
    ]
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
        (lambda: models.MotionTexture(a=1).energy(X), "no value for b, c"),
    ],
)
def test_ill_formed_models_are_refused(build, message):
    with pytest.raises(ms.ModelError, match=message):
        build()
