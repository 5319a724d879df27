import jax
import numpy as np
import optax
import pytest
from reference import PHI_A, compilations, texture, vector
from scipy import optimize, stats

import mixedstate as ms
from mixedstate import inference, models
from mixedstate.inference.fitting import parts

GAUSSIAN, TEMPLATE = ms.MixedState(ms.Gaussian()), models.MotionTexture()
STEPS = TEMPLATE.graph.offsets


@pytest.fixture(scope="module")
def x():
    return np.array(
        inference.sample(jax.random.key(1), texture(PHI_A), (60, 70), sweeps=60)
    )


def site_losses(phi, x, periodic=False):
    """The negative log pseudo-likelihood of each site, written out directly."""

    def around(field, step):
        field = field if periodic else np.pad(field, 1)
        total = np.roll(field, step, (0, 1)) + np.roll(field, np.negative(step), (0, 1))
        return total if periodic else total[1:-1, 1:-1]

    s = np.where(np.isnan(x), np.nan, x != 0)
    first = phi[0] + sum(d * around(s, step) for d, step in zip(phi[3::2], STEPS))
    third = phi[2] + sum(h * around(x, step) for h, step in zip(phi[4::2], STEPS))
    with np.errstate(invalid="ignore"):
        return (
            np.logaddexp(
                0, first + third**2 / (4 * phi[1]) + np.log(np.pi / phi[1]) / 2
            )
            - first * s
            + phi[1] * x**2
            - third * x
        )


def by_scipy(x, periodic=False):
    x, h = x.astype(float), np.isin(range(11), [4, 6, 8, 10])
    inside = optimize.LinearConstraint(0.999 * np.eye(11)[1] - h, 0)
    bounds = optimize.Bounds(np.where(h, 0, [-np.inf, 0.01, *[-np.inf] * 9]))
    result = optimize.minimize(
        lambda phi: np.nanmean(site_losses(phi, x, periodic)),
        np.eye(11)[1],
        method="SLSQP",
        bounds=bounds,
        constraints=inside,
        tol=1e-13,
        options={"maxiter": 500},
    )
    return result.x


@pytest.mark.parametrize("periodic", [False, True])
def test_estimates_and_errors_match_direct_formulas(x, periodic):
    fitted, phi = (
        inference.fit(models.MotionTexture(periodic=periodic), x),
        by_scipy(x, periodic),
    )
    np.testing.assert_allclose(vector(fitted.params), phi, atol=5e-4)
    assert fitted.log_likelihood == pytest.approx(
        -site_losses(phi, x, periodic).sum(), abs=0.02
    )

    def scores(at):
        return (
            np.stack(
                [
                    site_losses(at + e, x * 1.0, periodic)
                    - site_losses(at - e, x * 1.0, periodic)
                    for e in 1e-4 * np.eye(11)
                ],
                -1,
            )
            / 2e-4
        )

    hessian = np.array(
        [
            (scores(phi + e) - scores(phi - e)).sum((0, 1)) / 2e-3
            for e in 1e-3 * np.eye(11)
        ]
    )
    u = scores(phi) if periodic else np.pad(scores(phi), ((1, 1), (1, 1), (0, 0)))
    near = sum(np.roll(u, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1))
    half = np.linalg.solve(hessian, np.einsum("ija,ijb->ab", u, near))
    np.testing.assert_allclose(
        vector(fitted.stderr),
        np.sqrt(np.diag(half @ np.linalg.inv(hessian))),
        rtol=5e-3,
    )
    assert fitted.effective_parameters == pytest.approx(np.trace(half), rel=5e-3)


def test_intervals_cover(key):
    truth = texture(PHI_A, periodic=True)
    fits = [
        inference.fit(texture([None] * 11, periodic=True), f)
        for f in np.asarray(
            inference.sample(key, truth, (48, 48), sweeps=60, chains=400)
        )
    ]
    assert (
        0.92
        <= np.mean(
            [np.abs(vector(f.params) - PHI_A) < 1.96 * vector(f.stderr) for f in fits]
        )
        <= 0.97
    )


def test_the_constrained_optimum_is_found(key):
    smooth = np.cumsum(np.random.default_rng(0).normal(size=(40, 40)), axis=1) / 3
    smooth[np.abs(smooth) < 0.2] = 0
    smooth[::2] *= -1
    smooth[1::2] = 0.5 * smooth[1::2] - 0.5 * smooth[::2]
    fitted = inference.fit(TEMPLATE, smooth)
    np.testing.assert_allclose(vector(fitted.params), by_scipy(smooth), atol=5e-3)
    assert fitted.params["h_V"] == 0
    assert "h_V" in fitted.constrained
    assert fitted.model.integrability()


@pytest.mark.parametrize(
    "optimizer", [optax.adam(0.05), optax.lbfgs()], ids=["adam", "lbfgs"]
)
def test_any_optax_optimiser_reaches_the_same_point(x, optimizer):
    mirrored = x * np.where(np.arange(70) % 2, 1, -1)  # which puts some h on its bound
    fitted = inference.fit(TEMPLATE, mirrored, optimizer=optimizer)
    assert fitted.converged
    np.testing.assert_allclose(vector(fitted.params), by_scipy(mirrored), atol=1e-3)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_change_of_units(x, unit):
    plain, scaled = (
        inference.fit(TEMPLATE, x),
        inference.fit(TEMPLATE, x * np.float32(unit)),
    )
    powers = unit ** np.array([0, 2, 1, *(0, 2) * 4])
    np.testing.assert_allclose(
        vector(scaled.params) * powers + np.eye(11)[0] * np.log(unit),
        vector(plain.params),
        atol=2e-4,
    )
    np.testing.assert_allclose(
        vector(scaled.stderr) * powers, vector(plain.stderr), rtol=1e-3
    )


def test_values_far_from_zero(x):
    independent = ms.AutoModel(GAUSSIAN, TEMPLATE.graph, TEMPLATE.terms[:3])
    far = np.where(x != 0, x + 500.0, 0)
    law = ms.MixedGaussianLaw.from_natural(
        tuple(inference.fit(independent, far).params.values())
    )
    np.testing.assert_allclose(
        law, [(x == 0).mean(), far[x != 0].mean(), far[x != 0].std()], rtol=2e-3
    )


def test_missing_is_never_zero_and_masked_is_absent(x):
    holed = x.copy()
    holed[20:30, 20:40] = np.nan
    for data in (
        holed,
        np.ma.masked_array(np.nan_to_num(holed, nan=9), np.isnan(holed)),
    ):
        np.testing.assert_allclose(
            vector(inference.fit(TEMPLATE, data).params), by_scipy(holed), atol=5e-4
        )
    region = np.pad(np.ones((40, 50), bool), 10)
    masked = inference.fit(TEMPLATE, np.where(region, x, np.inf), mask=region)
    np.testing.assert_allclose(
        vector(masked.params),
        vector(inference.fit(TEMPLATE, x[10:-10, 10:-10]).params),
        atol=1e-4,
    )


def test_scattered_gaps_are_imputed(key):
    x = np.array(inference.sample(key, texture(PHI_A), (120, 120), sweeps=60))
    x[np.random.default_rng(0).random(x.shape) < 0.3] = np.nan
    fitted, dropped = (
        inference.fit(TEMPLATE, x, engine=inference.PseudoLikelihood(impute))
        for impute in (None, False)
    )
    assert fitted.n_sites == np.isfinite(x).sum()
    assert (np.abs(vector(fitted.params) - PHI_A) < 4 * vector(fitted.stderr)).all()
    assert (vector(fitted.stderr) < 0.6 * vector(dropped.stderr)).all()


def test_replicates_lists_and_streams_agree(key, monkeypatch):
    fields = np.asarray(
        inference.sample(key, texture(PHI_A), (200, 200), sweeps=20, chains=6)
    )
    stacked = inference.fit(TEMPLATE, fields.reshape(2, 3, 200, 200))
    monkeypatch.setattr(
        parts, "STREAM_PARTS", 2
    )  # so that the stream is not kept whole
    streamed = inference.fit(TEMPLATE, inference.Stream(lambda: iter(fields)))
    np.testing.assert_allclose(
        vector(streamed.params), vector(stacked.params), atol=1e-4
    )
    np.testing.assert_allclose(
        vector(streamed.stderr), vector(stacked.stderr), rtol=2e-3
    )
    assert inference.fit(TEMPLATE, [fields[0], fields[1, :50]]).n_sites == 250 * 200


def test_other_sizes_share_one_compilation(x):
    inference.fit(TEMPLATE, x)
    with compilations() as seen:
        inference.fit(TEMPLATE, np.tile(x, (4, 3))[1:])
    assert not seen


@pytest.mark.parametrize(
    ("damage", "flagged"),
    [
        (lambda x: x + 0.01, "d_H"),
        (lambda x: np.where(np.arange(70) < 35, x + 0.01, 0), "a"),
        (lambda x: 1.0 * (x != 0), "b"),
        (lambda x: x[:1], "h_V"),
        (lambda x: np.array([[0, 1.5], [0, 0]]), "d_H"),
    ],
    ids=["no zeros", "separated", "constant", "one row", "tiny"],
)
def test_degenerate_data_gives_a_usable_model(x, damage, flagged, key):
    fitted = inference.fit(TEMPLATE, damage(x))
    assert flagged in fitted.undetermined
    assert "undetermined" in str(fitted)
    assert np.isfinite([vector(fitted.params), vector(fitted.stderr)]).all()
    assert np.isfinite(inference.sample(key, fitted.model, (60, 70), sweeps=20)).all()
    assert not inference.fit(TEMPLATE, x).undetermined


def test_fixed_terms_and_the_ridge(x):
    fitted = inference.fit(TEMPLATE.fix(c=0.0, h_H=1.4), x)
    assert (fitted.params["c"], fitted.params["h_H"], "c" in fitted.stderr) == (
        0,
        1.4,
        False,
    )
    assert fitted.model.integrability()
    assert (
        abs(inference.fit(TEMPLATE, x, ridge=1e5).params["d_H"])
        < 0.02
        < inference.fit(TEMPLATE, x).params["d_H"]
    )
    assert not inference.fit(TEMPLATE, x, max_steps=1).converged


def test_a_lattice_and_the_same_graph_give_one_fit(x):
    lattice = ms.Lattice([(0, 1), (1, 0)])
    graph = ms.Graph.from_edges(
        np.concatenate([np.column_stack(lattice.edges(k, x.shape)[:2]) for k in (0, 1)])
    )
    terms = [
        *TEMPLATE.terms[:3],
        ms.EdgeTerm("e", ("s", "x")),
        ms.EdgeTerm("h", ("x", "x")),
    ]
    first, second = (
        inference.fit(ms.AutoModel(GAUSSIAN, lattice, terms), x),
        inference.fit(ms.AutoModel(GAUSSIAN, graph, terms), x.ravel()),
    )
    for name in first.params:
        assert (first.params[name], first.stderr[name]) == pytest.approx(
            (second.params[name], second.stderr[name]), abs=1e-4
        )


def test_covariates_and_values_by_site_and_edge(key):
    rng, graph = (
        np.random.default_rng(0),
        ms.Graph.from_edges([[i, i + 1] for i in range(9)] + [[0, 5]], 11),
    )
    terms = [
        ms.SiteTerm("a", "s", rng.normal(size=11), shared=False),
        ms.SiteTerm("b", "-x^2", 1.5),
        ms.SiteTerm("height", "x", 0.7, weight=rng.normal(size=11)),
        ms.EdgeTerm("near", ("s", "s"), 0.8, weight=rng.random(10)),
        ms.EdgeTerm("h", ("x", "x"), rng.uniform(-0.8, 0.8, 10), shared=False),
    ]
    truth = ms.AutoModel(GAUSSIAN, graph, terms)
    fitted = inference.fit(
        truth.with_params(dict.fromkeys(truth.params)),
        inference.sample(key, truth, chains=3000, sweeps=50),
    )
    z = np.concatenate(
        [
            np.ravel((fitted.params[name] - value) / fitted.stderr[name])
            for name, value in truth.params.items()
        ]
    )
    assert 1e-3 < stats.chi2.sf(z @ z, len(z)) < 1 - 1e-3


@pytest.mark.parametrize(
    ("law", "values"),
    [
        (ms.MixedState(ms.Gamma()), (0.3, 2.0, 1.5, 0.5, -0.4)),
        (ms.MixedState(ms.Exponential()), (0.3, 2.0, 0.5, -0.4)),
        (
            ms.MixedState(ms.VectorGaussian()),
            (-1.0, 1.0, 0.4, 1.5, 0.2, 0.0, 0.5, 0.4, 0.1, -0.3),
        ),
        (ms.Categorical(3), (0.2, -0.3, 0.5, 1.0, 0.2)),
    ],
    ids=["gamma", "exponential", "vectors", "labels"],
)
def test_other_families_are_recovered(law, values, key):
    template = ms.AutoModel(law, ms.Lattice([1]))
    fitted = inference.fit(
        template,
        inference.sample(
            key,
            template.with_params(dict(zip(template.params, values, strict=True))),
            (20_000,),
            sweeps=40,
        ),
    )
    assert (
        np.abs(np.subtract(list(fitted.params.values()), values))
        < 4 * np.array(list(fitted.stderr.values()))
    ).all()
    assert max(fitted.stderr.values()) < 0.15


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (TEMPLATE, np.zeros((9, 9)), "all zeros"),
        (TEMPLATE, np.full((9, 9), np.nan), "no site can be used"),
        (TEMPLATE, [[1, 0], [2, np.inf]], r"infinite at index \(1, 1\)"),
        (TEMPLATE, np.ones(9), "sites take 2 axes"),
        (TEMPLATE, np.ones((0, 4)), "empty"),
        (TEMPLATE, [["a", "b"]], "real numbers"),
        (
            models.Rainfall(),
            [[1, 0], [-2, 0]],
            r"negative value -2.0 at index \(1, 0\)",
        ),
        (TEMPLATE.fix(b=1.0, h_H=2.0), np.eye(5), "integrable"),
    ],
)
def test_bad_data_names_the_cause(model, data, message):
    with pytest.raises(ms.MixedStateError, match=message):
        inference.fit(model, data)
