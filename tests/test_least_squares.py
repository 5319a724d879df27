import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import ndimage

import mixedstate as ms
from mixedstate import inference, models, testing
from mixedstate.inference import LeastSquares, Moments

OFFSETS = [(0, 1), (1, 0), (1, -2)]
ENGINE = LeastSquares()


def declared(family, *more, **boundary):
    """A model with the constant terms of its family, and a coupling for each offset."""
    ((square, (value, _)),) = family.squares().items()
    terms = [ms.SiteTerm("b", square), ms.SiteTerm("c", value)]
    if isinstance(family, ms.MixedState):
        terms.append(ms.SiteTerm("a", "s"))
    for k, offset in enumerate(OFFSETS):
        terms.append(ms.EdgeTerm(f"h{k}", (value, value), offsets=[offset]))
    return ms.AutoModel(family, ms.Lattice(OFFSETS, **boundary), [*terms, *more])


PLAIN = declared(ms.Gaussian())
MIXED = declared(ms.MixedState(ms.Gaussian()))


def field(shape=(40, 48), zeros=0.0, seed=0):
    rng = np.random.default_rng(seed)
    smooth = ndimage.gaussian_filter(rng.normal(size=shape), 0.45, axes=(-2, -1))
    return (smooth + 0.3) * (rng.random(shape) >= zeros)


def design(x, mode="constant"):
    """The constant and the neighbours' sums, by SciPy's filters."""
    columns = [np.ones_like(x)]
    for down, right in OFFSETS:
        kernel = np.zeros((5, 5))
        kernel[2 + down, 2 + right] = kernel[2 - down, 2 - right] = 1
        columns.append(ndimage.correlate(x, kernel, mode=mode))
    return np.array(columns)


def solved(x, columns, weights):
    """b, c and the other slopes, by NumPy's least squares."""
    root = np.sqrt(weights.ravel().astype(float))
    matrix = columns.reshape(len(columns), -1).T * root[:, None]
    slopes, (squares,), *_ = np.linalg.lstsq(matrix, x.ravel() * root)
    variance = squares / weights.sum()
    return [0.5 / variance, *(slopes / variance)]


def estimates(params):
    return [value for name, value in params.items() if name != "a"]


@pytest.mark.parametrize(
    ("boundary", "mode"),
    [({}, "constant"), ({"periodic": True}, "wrap"), ({"reflect": True}, "mirror")],
)
def test_moments_are_weighted_sums_off_the_atom(boundary, mode):
    x = field(zeros=0.3)
    weights = np.random.default_rng(1).random(x.shape)
    z = np.array([x, *design(x, mode)]) * (x != 0)
    model = declared(ms.MixedState(ms.Gaussian()), **boundary)
    moments = Moments.of(model, x, weights)
    expected = np.einsum("aij,bij,ij->ab", z, z, weights)
    np.testing.assert_allclose(moments.products, expected, rtol=1e-10)
    assert moments.sites == pytest.approx(weights.sum())


def test_regressors_are_the_slopes_of_the_conditionals():
    rng = np.random.default_rng(0)
    x = np.float32(field((9, 10), zeros=0.3))
    terms = [
        ms.SiteTerm("u", {"x": 2.0, "s": 1.0}, 0, weight=rng.normal(size=x.shape)),
        ms.EdgeTerm("v", ("x", "x"), 0, weight=rng.normal(size=(3, *x.shape))),
        ms.EdgeTerm("w", {("x", "s"): 0.5}, 0, offsets=OFFSETS[1:]),
    ]
    mask = rng.random(x.shape) < 0.8
    model = ms.AutoModel(MIXED.family, ms.Lattice(OFFSETS, mask=mask), terms)
    slopes = [model.with_params({name: 1}).conditionals(x)[2] for name in "uvw"]
    z = np.array([x, np.ones_like(x), *slopes]) * (x != 0) * mask
    moments = Moments.of(model, x)
    expected = np.einsum("aij,bij->ab", z, z)
    np.testing.assert_allclose(moments.products, expected, rtol=1e-4, atol=1e-4)
    assert moments.sites == mask.sum()
    assert Moments.by_cell(model, x, 3).sites.sum() == mask[:, :9].sum()


def test_cells_regions_and_blends_agree_with_weights():
    x = field((18, 23), zeros=0.3)
    numbers = np.full(x.shape, -1)
    numbers[:16, :20] = np.kron(np.arange(20).reshape(4, 5), np.ones((4, 4)))
    members = np.equal.outer(np.arange(20), numbers)
    expected = Moments.of(MIXED, x, members)
    cells = Moments.by_cell(MIXED, x, 4)
    regions = Moments.by_region(MIXED, x, [np.flatnonzero(m) for m in members])
    shares = np.linspace(0, 1, 20)
    for found, wanted in [
        (cells, expected),
        (regions, expected),
        (cells.pooled(), Moments.of(MIXED, x, numbers >= 0)),
        (cells.pooled(shares), Moments.of(MIXED, x, np.tensordot(shares, members, 1))),
        (cells[0] + cells[1], Moments.of(MIXED, x, members[0] | members[1])),
        (cells[0].blended(cells[1], 0.25), cells[:2].pooled([0.75, 0.25])),
    ]:
        np.testing.assert_allclose(found.products, wanted.products, atol=1e-10)
        np.testing.assert_allclose(found.sites, wanted.sites)


def test_numpy_data_compiles_nothing(caplog):
    with jax.log_compiles():
        for family in (ms.Gaussian(), ms.MixedState(ms.LogNormal())):
            model = declared(family)
            fitted = ENGINE.solve(model, Moments.by_cell(model, np.abs(field()), 8))
            assert all(type(value) is np.ndarray for value in fitted.params.values())
    assert not caplog.records


def test_the_same_code_runs_under_jit_and_vmap():
    x = field((3, 24, 24), zeros=0.3)

    def by_cell(one):
        cells = Moments.by_cell(MIXED, one, 8)
        return ENGINE.solve(MIXED, cells.blended(cells, 0.5).pooled(np.ones(9))).params

    def whole(one):
        return ENGINE.solve(MIXED, Moments.of(MIXED, one, np.ones((24, 24)))).params

    def by_region(one):
        halves = Moments.by_region(MIXED, one, [np.arange(288), slice(288, None)])
        return ENGINE.solve(MIXED, halves.pooled()).params

    expected = ENGINE.solve(MIXED, Moments.of(MIXED, x)).params
    for function in (by_cell, whole, by_region):
        found = jax.jit(jax.vmap(function))(jnp.asarray(x))
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, rtol=1e-3, atol=1e-3)


def test_a_plain_gaussian_agrees_with_least_squares_and_pseudo_likelihood():
    x = field()
    covariate = np.random.default_rng(1).normal(size=x.shape)
    model = declared(ms.Gaussian(), ms.SiteTerm("k", "x", weight=covariate))
    fitted = inference.fit(model, x, engine=ENGINE)
    assert fitted.method == "least squares"
    expected = solved(x, np.array([*design(x), covariate]), np.ones(x.shape))
    np.testing.assert_allclose(estimates(fitted.params), expected, rtol=1e-8)
    pseudo = inference.fit(model, x)
    for name, error in pseudo.stderr.items():
        assert abs(fitted.params[name] - pseudo.params[name]) < 0.01 * error
        assert fitted.stderr[name] == pytest.approx(error, rel=0.01)


@pytest.mark.parametrize(
    ("family", "inverse"),
    [
        (ms.Gaussian(), lambda y: y),
        (ms.LogNormal(), np.exp),
        (ms.Transformed(ms.Gaussian(), ms.Asinh(2.0)), lambda y: 2 * np.sinh(y)),
    ],
    ids=["plain", "log", "asinh"],
)
def test_the_law_off_the_atom_is_a_regression_and_the_atom_has_its_share(
    family, inverse
):
    y = field(zeros=0.3)
    x = np.where(y == 0, 0, inverse(y))
    fitted = inference.fit(declared(ms.MixedState(family)), x, engine=ENGINE)
    assert fitted.method == "least squares"
    expected = solved(y, design(y), y != 0)
    np.testing.assert_allclose(estimates(fitted.params), expected, rtol=1e-8)
    model = fitted.model
    on_atom, _ = model.family.probabilities(model.conditionals(x))
    assert float(on_atom.mean()) == pytest.approx(np.mean(x == 0), abs=1e-4)


def test_solving_gives_independent_sites_their_share_of_zeros():
    x = field(zeros=0.3)
    model = ms.AutoModel(MIXED.family, MIXED.graph, MIXED.terms[:3])
    found = ENGINE.solve(model, Moments.of(model, x)).params
    assert found == pytest.approx(inference.fit(model, x).params, abs=2e-3)


def test_absent_and_missing_sites_and_terms_fixed_at_zero():
    x = field()
    mask = np.ones(x.shape, bool)
    mask[:10] = False
    gap = np.zeros(x.shape)
    gap[20, 20] = 1
    used = mask & (gap + design(gap)[1:].sum(0) == 0)
    data = np.where(gap, np.nan, x)
    fitted = inference.fit(PLAIN.fix(h1=0), data, mask=mask, engine=ENGINE)
    expected = solved(x, design(x * mask)[[0, 1, 3]], used)
    found = [fitted.params[name] for name in ("b", "c", "h0", "h2")]
    np.testing.assert_allclose(found, expected, rtol=1e-8)
    assert fitted.n_sites == used.sum()


def test_weights_are_honoured():
    x = field()
    weights = np.random.default_rng(1).random(x.shape) ** 2
    fitted = inference.fit(PLAIN, x, weights=weights, engine=ENGINE)
    expected = solved(x, design(x), weights)
    np.testing.assert_allclose(estimates(fitted.params), expected, rtol=1e-6)
    pseudo = inference.fit(PLAIN, x, weights=weights)
    assert fitted.stderr == pytest.approx(pseudo.stderr, rel=0.01)


def test_gradients_reach_a_covariate():
    x = np.float32(field((12, 12)))
    model = declared(ms.Gaussian(), ms.SiteTerm("k", "x", weight=np.ones(x.shape)))
    covariate = np.float32(field((12, 12), seed=1))

    def slope(scale):
        moments = Moments.of(model, x, covariates={"k": scale * covariate})
        return ENGINE.solve(model, moments).params["k"]

    # The coefficient is inversely proportional to the scale of its covariate.
    value, derivative = jax.jit(jax.value_and_grad(slope))(1.0)
    assert float(derivative) == pytest.approx(-float(value), rel=1e-3)


def test_standard_errors_match_the_scatter_of_estimates(key):
    truth = MIXED.with_params(a=-0.3, b=1, c=0.3, h0=0.45, h1=0.25, h2=-0.1)
    draws = inference.sample(key, truth, (40, 40), chains=200, sweeps=40)
    errors = []
    for x in np.asarray(draws):
        fitted = inference.fit(MIXED, x, engine=ENGINE)
        names = fitted.stderr
        errors.append([(fitted.params[n] - truth.params[n]) / names[n] for n in names])
    # Each is about standard normal. Without neighbours' covariance, h would have √2.
    assert np.abs(np.mean(errors, 0)).max() < 4 / np.sqrt(200)
    assert np.abs(np.std(errors, 0) - 1).max() < 4 / np.sqrt(400)


def test_the_engine_keeps_its_guarantee():
    model = ms.AutoModel(MIXED.family, ms.Lattice([(0, 1)]), MIXED.terms[:4])
    assert testing.check_engine(ENGINE, model, examples=2).rows()


def test_an_invalid_regression_is_handed_to_pseudo_likelihood():
    terms = [term.replace(bounds=(-1.0, 0.0)) for term in PLAIN.terms[2:]]
    bounded = ms.AutoModel(PLAIN.family, PLAIN.graph, [*PLAIN.terms[:2], *terms])
    smooth = ndimage.gaussian_filter(field(), 3)
    assert not ENGINE.solve(PLAIN, Moments.of(PLAIN, smooth)).integrability(
        smooth.shape
    )
    for model, x in [(bounded, field()), (PLAIN, smooth), (MIXED, field())]:
        fitted = inference.fit(model, x, engine=ENGINE)
        assert fitted.method == "pseudo-likelihood"
        assert fitted.constrained or fitted.undetermined
        assert fitted.model.integrability(x.shape)


def test_regions_with_no_data_give_finite_values():
    for x in (np.zeros((8, 8)), np.ones((8, 8))):
        for engine in (ENGINE, LeastSquares(1e-4, 1e-4)):
            fitted = engine.solve(MIXED, Moments.of(MIXED, x))
            assert np.isfinite(list(fitted.params.values())).all()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (models.MotionTexture(), "term 'd_H'"),
        (MIXED.fix(h0=0.1), "term 'h0' is fixed"),
        (ms.AutoModel(ms.Gamma(), PLAIN.graph), "Gamma is not"),
        (declared(ms.MixedState(ms.Gaussian(), (0, 1))), "several atoms"),
        (declared(ms.Gaussian(), ms.SiteTerm("k", "x", shared=False)), "term 'k'"),
        (declared(ms.Gaussian(), ms.SiteTerm("k", "x")), "term 'k'"),
        (ms.AutoModel(MIXED.family, MIXED.graph, PLAIN.terms), "term on 's'"),
    ],
)
def test_other_models_are_refused_by_name(model, message):
    assert not LeastSquares.serves(model)
    with pytest.raises(ms.ModelError, match=message):
        inference.fit(model, np.abs(field()), engine=ENGINE)


def test_other_bad_requests():
    x = field()
    with pytest.raises(ms.ModelError, match="no optimizer"):
        inference.fit(PLAIN, x, engine=ENGINE, optimizer=optax.sgd(0.1))
    with pytest.raises(ms.ModelError, match="LeastSquares runs on the host"):
        jax.jit(lambda data: inference.fit(PLAIN, data, engine=ENGINE).params)(x)
    with pytest.raises(ms.ModelError, match="no regressor named 'k'"):
        Moments.of(PLAIN, x, covariates={"k": x})
    with pytest.raises(ms.DataError, match="no cell of side 41"):
        Moments.by_cell(PLAIN, x, 41)
    with pytest.raises(ms.DataError, match="one field"):
        Moments.by_cell(PLAIN, x[None], 4)
    with pytest.raises(ms.DataError, match="of 5 variables"):
        ENGINE.solve(
            ms.AutoModel(PLAIN.family, ms.Lattice([(0, 1)])), Moments.of(PLAIN, x)
        )
