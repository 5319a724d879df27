"""The pseudo-likelihood fit of the motion texture, on good data and bad."""

import itertools

import numpy as np
import optax
import pytest
from pseudo_likelihood import by_scipy, site_losses
from reference import PHI_A, compilations, texture, vector

import mixedstate as ms
from mixedstate import inference, models
from mixedstate.inference.fitting import parts

# Each other structure costs seconds of compilation, so most tests fit this one.
TEMPLATE = models.MotionTexture()
TRUTH = texture(PHI_A)


@pytest.fixture(scope="module")
def x(draw_texture):
    return draw_texture(1)


def central_differences(function, at, step):
    """The derivative along each parameter, on a new last axis."""
    slopes = []
    for move in step * np.eye(len(at)):
        slopes.append((function(at + move) - function(at - move)) / (2 * step))
    return np.stack(slopes, axis=-1)


def sandwich(phi, x, periodic):
    """The standard errors from H⁻¹JH⁻¹, and tr(H⁻¹J), by finite differences."""

    def scores_at(point):
        return central_differences(lambda p: site_losses(p, x, periodic), point, 1e-4)

    hessian = central_differences(scores_at, phi, 1e-3).sum(axis=(0, 1))
    scores = scores_at(phi)
    if not periodic:
        scores = np.pad(scores, ((1, 1), (1, 1), (0, 0)))

    # A site's score is correlated only with its own and its eight neighbours'.
    shifts = itertools.product((-1, 0, 1), repeat=2)
    nearby = sum(np.roll(scores, shift, (0, 1)) for shift in shifts)
    score_covariance = np.einsum("ija,ijb->ab", scores, nearby)
    half = np.linalg.solve(hessian, score_covariance)
    covariance = half @ np.linalg.inv(hessian)
    return np.sqrt(np.diag(covariance)), np.trace(half)


@pytest.mark.parametrize("periodic", [False, True])
def test_estimates_and_errors_match_direct_formulas(x, periodic):
    phi = by_scipy(x, periodic)
    log_likelihood = -site_losses(phi, x, periodic).sum()
    stderr, effective_parameters = sandwich(phi, x, periodic)

    fitted = inference.fit(models.MotionTexture(periodic=periodic), x)
    np.testing.assert_allclose(vector(fitted.params), phi, atol=5e-4)
    assert fitted.log_likelihood == pytest.approx(log_likelihood, abs=0.02)
    np.testing.assert_allclose(vector(fitted.stderr), stderr, rtol=5e-3)
    assert fitted.effective_parameters == pytest.approx(effective_parameters, rel=5e-3)


def test_intervals_cover(key, depth):
    truth = texture(PHI_A, periodic=True)
    template = texture([None] * 11, periodic=True)
    fields = inference.sample(key, truth, (48, 48), sweeps=60, chains=150 * depth)
    covered = []
    for field in np.asarray(fields):
        fitted = inference.fit(template, field)
        errors = np.abs(vector(fitted.params) - PHI_A)
        covered.append(errors < 1.96 * vector(fitted.stderr))
    # Of 1,650 intervals, the share that cover has a standard error of about 0.006.
    assert 0.92 <= np.mean(covered) <= 0.97


def test_the_constrained_optimum_is_found():
    noise = np.random.default_rng(0).normal(size=(40, 40))
    smooth = np.cumsum(noise, axis=1) / 3
    smooth[np.abs(smooth) < 0.2] = 0
    # Each odd row opposes the row above, which calls for a negative h_V.
    smooth[::2] *= -1
    smooth[1::2] = 0.5 * smooth[1::2] - 0.5 * smooth[::2]

    fitted = inference.fit(TEMPLATE, smooth)
    np.testing.assert_allclose(vector(fitted.params), by_scipy(smooth), atol=5e-3)
    assert fitted.params["h_V"] == 0
    assert "h_V" in fitted.constrained
    assert fitted.model.integrability()


def test_an_eager_fit_takes_an_optimiser(x):
    """Its loop has float64 parameters and float32 sites, unlike one under jit."""
    mirrored = x * np.where(np.arange(70) % 2, 1, -1)  # which puts some h on its bound
    fitted = inference.fit(TEMPLATE, mirrored, optimizer=optax.lbfgs())
    assert fitted.converged
    np.testing.assert_allclose(vector(fitted.params), by_scipy(mirrored), atol=1e-3)


def test_fixed_terms_keep_their_values(x):
    fitted = inference.fit(TEMPLATE.fix(c=0.0, h_H=1.4), x)
    assert fitted.params["c"] == 0
    assert fitted.params["h_H"] == 1.4
    assert "c" not in fitted.stderr
    assert fitted.model.integrability()


def test_the_ridge_shrinks_couplings(x):
    plain = inference.fit(TEMPLATE, x)
    shrunk = inference.fit(TEMPLATE, x, ridge=1e5)
    assert abs(shrunk.params["d_H"]) < 0.02 < plain.params["d_H"]


def test_a_fit_that_is_cut_short_has_not_converged(x):
    assert not inference.fit(TEMPLATE, x, max_steps=1).converged


def test_weights_multiply_the_site_losses(x):
    weights = np.random.default_rng(0).exponential(size=x.shape)
    weights[20:30, 20:40] = 0  # These sites still serve as neighbours.
    phi = by_scipy(x, weights=weights)
    log_likelihood = -np.sum(weights * site_losses(phi, x))

    fitted = inference.fit(TEMPLATE, x, weights=weights)
    np.testing.assert_allclose(vector(fitted.params), phi, atol=5e-4)
    assert fitted.log_likelihood == pytest.approx(log_likelihood, abs=0.02)


def test_integer_weights_count_replicates(x):
    fields = x.reshape(2, 30, 70)
    counts = np.array([3, 1])
    weights = np.broadcast_to(counts[:, None, None], fields.shape)
    weighted = inference.fit(TEMPLATE, fields, weights=weights)
    repeated = inference.fit(TEMPLATE, np.repeat(fields, counts, axis=0))
    np.testing.assert_allclose(
        vector(weighted.params), vector(repeated.params), atol=1e-4
    )
    assert weighted.log_likelihood == pytest.approx(repeated.log_likelihood, abs=0.02)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([[1, 1], [-2, 1]], r"not negative, but there is -2.0 at index \(1, 0\)"),
        ([[1, np.nan], [1, 1]], r"finite .* nan at index \(0, 1\)"),
        ([[1, 1], [1, np.inf]], r"finite .* inf at index \(1, 1\)"),
        (np.ones((2, 3)), r"weights .* shape \(2, 3\)"),
        ([["a", "b"], ["c", "d"]], "weights must be an array of real numbers"),
        (np.zeros((2, 2)), "no site can be used"),
    ],
    ids=["negative", "NaN", "infinite", "shape", "text", "all zero"],
)
def test_bad_weights_name_the_cause(weights, message):
    with pytest.raises(ms.DataError, match=message):
        inference.fit(TEMPLATE, [[0, 1.5], [0.5, 0]], weights=weights)


def test_a_reflecting_lattice_sees_mirror_images(x):
    # The padding holds the mirror images, which serve only as neighbours.
    padded = np.pad(x, 1, "reflect")
    inside = np.pad(np.ones(x.shape), 1)
    phi = by_scipy(padded, weights=inside)
    log_likelihood = -np.sum(inside * site_losses(phi, padded))

    mirror = ms.Lattice(TEMPLATE.graph.offsets, reflect=True)
    fitted = inference.fit(TEMPLATE.on(mirror), x)
    np.testing.assert_allclose(vector(fitted.params), phi, atol=5e-4)
    assert fitted.log_likelihood == pytest.approx(log_likelihood, abs=0.02)


def test_a_missing_value_is_not_a_zero(x):
    holed = x.copy()
    holed[20:30, 20:40] = np.nan
    masked = np.ma.masked_array(np.nan_to_num(holed, nan=9), np.isnan(holed))
    phi = by_scipy(holed)
    for data in (holed, masked):
        fitted = inference.fit(TEMPLATE, data)
        np.testing.assert_allclose(vector(fitted.params), phi, atol=5e-4)


def test_sites_outside_the_mask_are_absent(x):
    region = np.pad(np.ones((40, 50), bool), 10)
    masked = inference.fit(TEMPLATE, np.where(region, x, np.inf), mask=region)
    cropped = inference.fit(TEMPLATE, x[10:-10, 10:-10])
    np.testing.assert_allclose(vector(masked.params), vector(cropped.params), atol=1e-4)


def test_scattered_gaps_are_imputed(key):
    x = np.array(inference.sample(key, TRUTH, (120, 120), sweeps=60))
    x[np.random.default_rng(0).random(x.shape) < 0.3] = np.nan
    without_imputing = inference.PseudoLikelihood(impute=False)
    dropped = inference.fit(TEMPLATE, x, engine=without_imputing)

    fitted = inference.fit(TEMPLATE, x)
    stderr = vector(fitted.stderr)
    assert fitted.n_sites == np.isfinite(x).sum()
    assert (np.abs(vector(fitted.params) - PHI_A) < 4 * stderr).all()
    assert (stderr < 0.6 * vector(dropped.stderr)).all()


def test_replicates_lists_and_streams_agree(key, monkeypatch):
    fields = np.asarray(inference.sample(key, TRUTH, (200, 200), sweeps=20, chains=6))
    stacked = inference.fit(TEMPLATE, fields.reshape(2, 3, 200, 200))

    # With so few parts in memory, the stream is read again for each pass.
    monkeypatch.setattr(parts, "STREAM_PARTS", 2)
    streamed = inference.fit(TEMPLATE, inference.Stream(lambda: iter(fields)))
    np.testing.assert_allclose(
        vector(streamed.params), vector(stacked.params), atol=1e-4
    )
    np.testing.assert_allclose(
        vector(streamed.stderr), vector(stacked.stderr), rtol=2e-3
    )

    listed = inference.fit(TEMPLATE, [fields[0], fields[1, :50]])
    assert listed.n_sites == 250 * 200


def test_other_sizes_share_one_compilation(x):
    inference.fit(TEMPLATE, x)
    larger = np.tile(x, (4, 3))[1:]
    with compilations() as seen:
        inference.fit(TEMPLATE, larger)
    assert not seen


def test_ordinary_data_determines_every_term(x):
    assert not inference.fit(TEMPLATE, x).undetermined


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
    assert np.isfinite(vector(fitted.params)).all()
    assert np.isfinite(vector(fitted.stderr)).all()

    drawn = inference.sample(key, fitted.model, (60, 70), sweeps=20)
    assert np.isfinite(drawn).all()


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


@pytest.mark.parametrize("side", [5, 7, 30])
def test_the_scale_of_the_weights_changes_no_standard_error(x, side):
    """On the smaller crops, a multiple of the Hessian stands in for J."""
    crop = x[:side, :side]
    errors = []
    for weight in (1.0, 4.0):
        fitted = inference.fit(TEMPLATE, crop, weights=np.full(crop.shape, weight))
        errors.append(fitted.stderr["b"])
    assert errors[1] == pytest.approx(errors[0], rel=0.05)


def test_data_with_no_atoms_is_pointed_out(draw_texture):
    with pytest.warns(UserWarning, match="no value is exactly 0"):
        inference.fit(models.MotionTexture(), draw_texture(0) + 1e-3)


def test_masks_survive_in_a_list_of_masked_arrays(draw_texture):
    x = draw_texture(0)
    x[10:30, 10:30] = np.nan
    masked = np.ma.array(np.nan_to_num(x, nan=99), mask=np.isnan(x))
    expected = inference.fit(models.MotionTexture(), [x]).params
    assert inference.fit(models.MotionTexture(), [masked]).params == expected
