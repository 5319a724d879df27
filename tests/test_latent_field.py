"""The latent field, against closed forms and SciPy."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest
from reference import unchecked_annotations, within
from scipy import ndimage, stats

import mixedstate as ms
from mixedstate import inference, io, models, plot, testing

pytestmark = pytest.mark.usefixtures("optimised")

DATA = Path(__file__).parent / "data"
KERNEL = ms.Kernel([0.95], [[3.0, 7.0]], [1.5], [[0.5]], nugget=0.05, reach=64)
LEVELS = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
PLAIN = models.LatentField((), marginal=ms.Marginal.of(LEVELS, ()), kernel=KERNEL)
RAIN = models.LatentField(
    marginal=ms.Marginal.of(np.round(np.maximum(LEVELS, 0) ** 2, 1)), kernel=KERNEL
)


def covariance(first, second):
    """`KERNEL` between two lists of sites, from its formula."""
    i, j = np.moveaxis(np.asarray(first)[:, None] - np.asarray(second), -1, 0)
    r = np.hypot(i / 3, (j + 0.5 * i) / 7)
    share = np.hypot(i, j) / 64
    taper = np.maximum(1 - share, 0) ** 4 * (1 + 4 * share)
    return taper * (0.95 * np.exp(-(r**1.5)) + 0.05 * (r == 0))


@functools.cache
def showers():
    return np.asarray(inference.sample(jax.random.key(1), RAIN, (64, 64), chains=12))


@functools.cache
def fit_to_showers():
    return inference.fit(models.LatentField(), showers())


def test_the_marginal_keeps_atoms_holes_and_steps():
    values = np.where(np.abs(LEVELS) < 0.3, 0, LEVELS)
    values = np.minimum(values, 1.0)
    marginal = ms.Marginal.of(values, atoms=(0.0, 1.0))
    drawn = marginal.quantile(LEVELS)
    assert np.mean(drawn == 0) == pytest.approx(2 * stats.norm.cdf(0.3) - 1, abs=1e-4)
    assert np.mean(drawn == 1) == pytest.approx(stats.norm.sf(1), abs=1e-4)
    assert np.mean((drawn != 0) & (np.abs(drawn) < 0.3)) < 1e-3
    # The tail goes beyond the data, but not beyond an atom that bounds it.
    lowest, highest = marginal.quantile(np.array([-5.5, 5.5]))
    assert (lowest < values.min(), highest) == (True, 1.0)
    assert RAIN.marginal.resolution == 0.1


def test_draws_have_the_kernels_covariance(key):
    x = np.asarray(inference.sample(key, PLAIN, (9, 12), chains=2000))
    sites = np.argwhere(np.ones((9, 12)))
    products = x.reshape(2000, -1) * x[:, 4, 5, None]
    assert within(products, covariance(sites, [(4, 5)])[:, 0])


def test_draws_run_under_jit(key):
    draw = jax.jit(lambda key: inference.sample(key, RAIN, (9, 12)))
    assert within(
        np.mean(jax.vmap(draw)(jax.random.split(key, 200)) == 0, (1, 2)), 0.588
    )


def test_a_gap_gets_the_kriging_mean(key):
    x = np.array(inference.sample(key, PLAIN, (12, 12)), float)
    gap = np.zeros(x.shape, bool)
    gap[4:8, 3:9] = True
    filled = inference.impute(
        jax.random.key(1), PLAIN, np.where(gap, np.nan, x), draws=4000
    )

    seen = np.argwhere(~gap)
    between = covariance(np.argwhere(gap), seen)
    expected = between @ np.linalg.solve(covariance(seen, seen), x[~gap])
    assert within(filled[:, gap], expected)
    np.testing.assert_array_equal(filled[0, ~gap], x[~gap])


def test_a_large_gap_is_drawn_in_pieces_without_seams(key):
    x = np.full((48, 48), np.nan)
    filled = inference.impute(key, PLAIN, x, draws=600)
    for lag in [(1, 0), (0, 1), (2, 4)]:
        products = filled[:, 20] * np.roll(filled, np.negative(lag), (1, 2))[:, 20]
        assert within(products[:, :40], covariance([lag], [(0, 0)])[0, 0])


def test_dry_readings_count_as_intervals(key):
    """Given a dry neighbour, the chance of being dry is a ratio of normal integrals."""
    x = np.tile([0.0, np.nan], (3000, 1, 1))
    filled = inference.impute(key, RAIN, x)[0, :, 0, 1]
    threshold = stats.norm.ppf(np.mean(RAIN.marginal.quantile(LEVELS) == 0))
    pair = covariance([(0, 0), (0, 1)], [(0, 0), (0, 1)])
    both = stats.multivariate_normal(cov=pair).cdf([threshold, threshold])
    # Propagation replaces the cut law by a normal one, which costs about a hundredth.
    assert np.mean(filled == 0) == pytest.approx(
        both / stats.norm.cdf(threshold), abs=0.04
    )


def test_the_likelihood_recovers_the_correlations():
    fitted = fit_to_showers()
    lags = np.array([(1, 0), (0, 1), (1, 1), (1, -1), (0, 4), (3, 0)])
    expected = covariance(lags, [(0, 0)])[:, 0]
    assert fitted.converged
    np.testing.assert_allclose(1 - fitted.model.kernel(lags), 1 - expected, rtol=0.12)


def test_signed_data_gets_a_varying_amplitude(key):
    amplitude = ms.Amplitude(0.8, ms.Kernel([1.0], [[8.0, 8.0]], [2.0], reach=64))
    marginal = ms.Marginal.of(np.where(np.abs(LEVELS) < 0.3, 0, LEVELS))
    truth = models.LatentField(marginal=marginal, kernel=KERNEL, amplitude=amplitude)
    x = np.asarray(inference.sample(key, truth, (64, 64), chains=24))
    fitted = inference.fit(models.LatentField(), x)
    sigma = fitted.params["amplitude.sigma"]
    assert abs(sigma - 0.8) < 4 * fitted.stderr["amplitude.sigma"] < 0.8

    check = inference.simulation_check(jax.random.key(1), fitted, x, samples=20)
    assert np.abs(check.columns["z"]).max() < 4
    without = fitted.model.replace(amplitude=None)
    check = inference.simulation_check(jax.random.key(1), without, x, samples=20)
    assert np.abs(check.columns["z"]).max() > 8


def test_a_single_simulation_has_the_datas_share_of_atoms():
    fitted = fit_to_showers()
    for seed in range(5):
        field = fitted.simulate(jax.random.key(seed), (24, 24))
        assert np.mean(field == 0) == pytest.approx(np.mean(showers() == 0), abs=0.01)


def test_a_covariate_shifts_the_mean(key):
    rng = np.random.default_rng(0)
    covariates = {
        "cause": 100 + 5 * rng.normal(size=(6, 48, 48)),
        "unrelated": ndimage.gaussian_filter(rng.normal(size=(48, 48)), 6),
    }
    # t has the variance 0.64 + 0.36, so it is the normal score of x.
    t = 0.8 * inference.sample(key, PLAIN, (48, 48), chains=6)
    x = np.maximum(np.asarray(t) + 0.12 * (covariates["cause"] - 100), 0)
    fitted = inference.fit(models.LatentField(covariates=covariates), x)
    assert abs(fitted.params["cause"] - 0.12) < 4 * fitted.stderr["cause"] < 0.04
    assert abs(fitted.params["unrelated"]) < 3 * fitted.stderr["unrelated"]

    wet = fitted.model.with_covariates(cause=np.full((48, 48), 130.0))
    assert np.mean(inference.sample(jax.random.key(1), wet) == 0) < 0.01


def test_a_long_record_teaches_each_stations_law_and_each_pairs_correlation(key):
    rng = np.random.default_rng(0)
    places = rng.uniform(0, 10, (8, 2))
    correlation = np.exp(-np.linalg.norm(places[:, None] - places, axis=2) / 10)
    t = rng.multivariate_normal(np.zeros(8), correlation, 3000)
    t[:, 0] = rng.normal(size=3000)  # This gauge has nothing to do with its neighbours.
    thresholds = np.linspace(-0.5, 0.8, 8)
    x = np.maximum(t - thresholds, 0) ** 2
    x[rng.random(x.shape) < 0.2] = np.nan

    fitted = inference.fit(models.LatentField(coordinates=places), x)
    found = fitted.model.station_covariance
    assert np.abs(found[0, 1:]).max() < 0.1
    assert np.abs(found - correlation)[1:, 1:].max() < 0.07
    days = fitted.simulate(key, chains=4000)
    np.testing.assert_allclose(
        (days == 0).mean(0), stats.norm.cdf(thresholds), atol=0.05
    )


def test_the_log_score_is_that_of_each_site_given_the_others(key):
    x = np.array(inference.sample(key, PLAIN, (14, 14), chains=8), float).reshape(8, -1)
    sites = np.argwhere(np.ones((14, 14)))
    precision = np.linalg.inv(covariance(sites, sites))
    spread = precision.diagonal() ** -0.5
    expected = stats.norm.logpdf(x @ precision * spread**2, scale=spread).mean()
    found = inference.log_score(PLAIN, x.reshape(8, 14, 14))
    assert found.value == pytest.approx(expected, abs=0.01)


def test_a_station_that_is_always_dry_stays_dry(key):
    rng = np.random.default_rng(0)
    x = np.maximum(rng.normal(size=(400, 8)) + rng.normal(size=(400, 1)), 0)
    x[:, 0] = 0
    fitted = inference.fit(models.LatentField(coordinates=rng.random((8, 2))), x)
    days = fitted.simulate(key, chains=400)
    assert not days[:, 0].any()
    assert days[:, 1:].any(axis=0).all()


@pytest.mark.parametrize("offset", [1e3, 1e9])
def test_an_offset_changes_neither_scores_nor_draws(offset, key):
    marginal = ms.Marginal(PLAIN.marginal.scores, PLAIN.marginal.values + offset)
    shifted = models.LatentField((), marginal=marginal, kernel=KERNEL)
    x = np.array(inference.sample(key, PLAIN, (14, 14), chains=8), float)
    drawn = np.array(inference.sample(key, shifted, (14, 14), chains=8), float)
    np.testing.assert_allclose(drawn - offset, x, atol=1e-3)
    expected = inference.log_score(PLAIN, x).value
    found = inference.log_score(shifted, x + offset).value
    assert found == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    "model",
    [
        models.LatentField(),
        models.LatentField(
            (0.0, 1.0),
            coordinates=np.random.default_rng(0).normal(size=(9, 2)),
            covariates={"height": np.arange(9.0)},
        ),
    ],
    ids=["lattice", "stations"],
)
def test_latent_fields_obey_the_laws(model, depth):
    report = testing.check_model(model, examples=depth)
    assert all(row["result"].startswith("held") for row in report.rows())


def test_a_saved_latent_field_keeps_opening(key):
    loaded = io.load(DATA / "latent-v2.json")
    lags = [(0, 0), (1, 2)]
    np.testing.assert_allclose(
        loaded.kernel(lags), covariance(lags, [(0, 0)])[:, 0], 1e-5
    )
    np.testing.assert_array_equal(
        loaded.marginal.quantile(np.array([-1.0, 1.0])), [0, 2]
    )


def test_the_histogram_of_a_fit_follows_the_data():
    ax = plot.histogram(showers(), fit_to_showers().model)
    (bars,) = ax.patches
    np.testing.assert_allclose(
        ax.lines[0].get_ydata(), bars.get_data().values, atol=0.01
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda key: inference.sample(key, models.LatentField(), (4, 4)), "fit it"),
        (lambda key: inference.sample(key, RAIN, (4, 4), sweeps=3), "takes no sweeps"),
        (lambda key: inference.sample(key, RAIN, (4,)), "need 2 axes"),
        (lambda key: inference.impute(key, RAIN, [[-1, np.nan]]), "ends at the atom 0"),
        (lambda key: inference.fit(RAIN, np.zeros((9, 9))), "all 0"),
        (lambda key: inference.fit(RAIN, np.eye(2)), "too few"),
        (lambda key: inference.fit(RAIN, [np.eye(8), np.eye(9)]), "one shape"),
        (lambda key: inference.fit(RAIN, np.eye(9), errors=3), "not 3"),
        (lambda key: inference.fit(RAIN, np.full((9, 9), np.inf)), "infinite"),
        (
            lambda key: inference.fit(RAIN, showers(), engine=inference.Exact()),
            "does not fit a latent field",
        ),
        (
            lambda key: inference.fit(
                models.LatentField(covariates={"a": np.ones((3, 64, 64))}), showers()
            ),
            "the covariate 'a' has shape",
        ),
        (lambda key: ms.Kernel([1.0], [[1.0, 1.0]], [2.5]), "up to 2"),
    ],
)
def test_bad_requests_name_the_cause(call, message, key):
    with pytest.raises(ms.MixedStateError, match=message):
        call(key)


def test_verbs_that_need_a_density_say_so():
    with (
        unchecked_annotations(),
        pytest.raises(ms.ModelError, match="needs an AutoModel"),
    ):
        inference.log_partition(RAIN, (4, 4))
