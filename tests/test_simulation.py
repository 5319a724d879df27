"""Simulating fits to data that their models describe only roughly."""

import functools

import jax
import numpy as np
import pytest
from reference import PHI_A, texture
from scipy import ndimage, stats

import mixedstate as ms
from mixedstate import inference, io, models, plot, testing

pytestmark = pytest.mark.usefixtures("optimised")

SHAPE = (64, 64)
SCORES = ms.MixedState(ms.Transformed(ms.TwoSidedGaussian(), ms.NormalScore()))


@functools.cache
def waves(seed=0, width=1.0):
    """Smooth and heavy-tailed motion maps, with a dead band."""
    noise = np.random.default_rng(seed).normal(size=(8, *SHAPE))
    smooth = ndimage.gaussian_filter(noise, (0, 0.6 * width, width))
    speeds = np.sinh(smooth / smooth.std())
    return np.where(np.abs(speeds) < 0.3, 0, speeds).astype(np.float32)


@functools.cache
def fit_to_waves():
    return inference.fit(models.MotionTexture(), waves())


def test_a_fit_is_held_where_its_model_would_drift(key):
    patchy = waves() * (ndimage.gaussian_filter(waves(1), (0, 4, 4)) > -0.1)
    fitted = inference.fit(models.MotionTexture(), patchy)
    share = np.mean(patchy == 0)
    alone = inference.sample(key, fitted.model, SHAPE, sweeps=1000, chains=4)
    assert abs(np.mean(alone == 0) - share) > 0.1

    held = np.asarray(fitted.simulate(jax.random.key(1), SHAPE, chains=4))
    np.testing.assert_allclose((held == 0).mean((1, 2)), share, atol=0.03)
    wetter = fitted.simulate(jax.random.key(2), SHAPE, chains=4, atom_share=0.1)
    assert np.mean(wetter == 0) == pytest.approx(0.1, abs=0.03)


def test_values_never_run_away(key):
    """Left alone, this model's values have a mean of c / 2(b − Σh) = 25."""
    model = models.MotionTexture(a=3, b=2, c=0.1, d=(0,) * 4, h=(0.4995,) * 4)
    target = ms.Target(np.array([0.95, -1.0, 0.0]))
    x = inference.simulate(key, model, SHAPE, target=target, chains=4)
    assert np.mean(np.square(x)) < 1.2


def test_gauges_are_held_on_average_and_their_days_still_vary(key):
    rng = np.random.default_rng(0)
    scores = 0.9 * rng.normal(size=(1500, 1)) + 0.44 * rng.normal(size=(1500, 5))
    rain = np.maximum(scores - np.linspace(0, 0.8, 5), 0) ** 4
    fitted = inference.fit(models.Rainfall(ms.Graph.complete(5)), rain)
    days = np.asarray(fitted.simulate(key, chains=2000))
    np.testing.assert_allclose((days == 0).mean(0), (rain == 0).mean(0), atol=0.05)
    assert days.mean() < 1.3 * rain.mean()
    all_dry = [np.mean(~x.any(1)) for x in (days, rain)]
    assert all_dry[0] == pytest.approx(all_dry[1], abs=0.1)


def test_a_saved_fit_simulates_as_the_fit_does(key, tmp_path):
    path = tmp_path / "fit.json"
    io.save(path, fit_to_waves())
    target = io.load_target(path)
    np.testing.assert_allclose(target.means[0], np.mean(waves() != 0), rtol=1e-5)
    again = inference.simulate(key, io.load(path), SHAPE, target=target, chains=4)
    direct = fit_to_waves().simulate(jax.random.key(0), SHAPE, chains=4)
    np.testing.assert_array_equal(again, direct)


def test_a_true_model_needs_no_taper(key):
    truth = texture(PHI_A)
    x = inference.sample(key, truth, (32, 32), sweeps=100, chains=2)
    fitted = inference.fit(
        truth, x, engine=inference.MaximumLikelihood(), max_steps=100
    )
    assert (fitted.method, fitted.target.taper) == ("Monte Carlo likelihood", None)
    for name, value in truth.params.items():
        assert abs(fitted.params[name] - value) < 4.5 * fitted.stderr[name]


def test_a_tapered_fit_matches_the_data_from_a_cold_start(key, tmp_path):
    model = ms.AutoModel(SCORES, ms.Lattice.within(1))
    fitted = inference.fit(
        model, waves(), engine=inference.MaximumLikelihood(taper=True), max_steps=120
    )
    assert "tapered" in fitted.method
    io.save(tmp_path / "fit.json", fitted)
    loaded = io.load(tmp_path / "fit.json")
    target = io.load_target(tmp_path / "fit.json")

    x = np.asarray(inference.simulate(key, loaded, SHAPE, target=target, chains=8))
    assert np.mean(x == 0) == pytest.approx(np.mean(waves() == 0), abs=0.02)
    assert np.mean((x != 0) & (np.abs(x) < 0.29)) < 0.01
    found, expected = jax.device_get([loaded.statistics(y) for y in (x, waves())])
    for name in ("alpha[-x^2]", "alpha[|x|]", "beta[x,x](0,1)", "beta[x,x](1,0)"):
        assert np.mean(found[name]) == pytest.approx(np.mean(expected[name]), rel=0.15)


def test_the_wide_texture_is_only_a_declaration():
    model = models.WideTexture()
    assert type(model) is ms.AutoModel
    assert (len(model.terms), len(model.graph.offsets)) == (4 + 4 * 12, 12)


def test_a_fit_on_normal_scores_reports_in_the_datas_units():
    model = ms.AutoModel(SCORES, ms.Lattice.within(1))
    fitted = inference.fit(model, waves())
    direct = np.asarray(fitted.model.conditional_log_prob(waves()), float).sum()
    assert fitted.log_likelihood == pytest.approx(direct, rel=1e-4)

    values = waves()[waves() != 0]
    scores = fitted.model.family.continuous.transform.forward(values)
    assert stats.kstest(np.asarray(scores), "norm").statistic < 0.015


def test_clamped_values_survive_the_normal_scores(key):
    model = inference.fit(ms.AutoModel(SCORES, ms.Lattice.within(1)), waves()).model
    clamp = np.arange(64 * 64).reshape(SHAPE) % 3 == 0
    x = inference.sample(key, model, init=waves()[0], clamp=clamp, sweeps=2)
    np.testing.assert_array_equal(np.asarray(x)[clamp], waves()[0][clamp])


def test_the_two_sided_family_obeys_the_laws(depth):
    assert testing.check_family(ms.TwoSidedGaussian(), examples=3 * depth).rows()


def test_fits_are_compared_where_their_data_lies(key):
    fits = [inference.fit(models.MotionTexture(), x) for x in (waves(1), waves(1, 0.6))]
    fits.append(fit_to_waves())
    found = inference.conditional_divergences(
        key, [fit.model for fit in fits], [fit.target for fit in fits], SHAPE
    )
    assert 0 < 20 * found.value[2, 0] < found.value[2, 1]


def test_the_conditional_divergence_of_independent_sites_has_a_closed_form(key):
    def normal(family, mean):
        terms = [ms.SiteTerm("b", "-x^2", 0.5), ms.SiteTerm("c", "x", mean)]
        return ms.AutoModel(family, ms.Lattice([1]), terms)

    # The second is the same law in another family, which takes the general route.
    for family in (ms.Gaussian(), ms.TwoSidedGaussian()):
        pair = [normal(ms.Gaussian(), 0.0), normal(family, 1.0)]
        found = inference.conditional_divergences(jax.random.key(0), pair, [None, None])
        assert abs(found.value[0, 1] - 0.5) <= 4 * found.stderr[0, 1] + 1e-5 < 0.1


def test_the_histogram_says_when_a_law_misses_the_dead_band():
    assert plot.histogram(waves()[0], fit_to_waves().model).texts
    follows = inference.fit(ms.AutoModel(SCORES, ms.Lattice.within(1)), waves()).model
    assert not plot.histogram(waves()[0], follows).texts
