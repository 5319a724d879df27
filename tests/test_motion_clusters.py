import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import mixedstate as ms
from mixedstate import inference
from mixedstate.models import motion_clusters as mc
from mixedstate.models.labelling import matching_order
from mixedstate.models.motion_clusters.least_squares import Regression

FRAMES, TRUTH = mc.crossing_figures(5)
VELOCITIES = np.array([[0, 0], [3, 0], [-3, 0]])


def scored(layers, truth=TRUTH):
    """The share of wrong pixels after relabelling, and the true layers' velocities."""
    truth = truth[: len(layers.labels)]
    order = matching_order(truth, layers.labels, layers.n_clusters)
    return np.mean(order[truth] != layers.labels), layers.velocities[:, order[:3]]


@pytest.mark.parametrize(
    ("engine", "most_error"),
    [(None, 0.02), (inference.GraphCut(), 0.02), (inference.MeanField(30), 0.06)],
    ids=["beliefs", "cut", "mean field"],
)
def test_layers_are_found_with_no_hints(engine, most_error):
    layers = mc.segment(FRAMES[:2], 3, engine=engine)
    error, velocities = scored(layers)
    assert error < most_error
    assert np.abs(velocities - VELOCITIES).max() < 0.05
    assert np.median(np.abs(layers.flow - VELOCITIES[TRUTH[:1]])) < 0.05
    np.testing.assert_allclose(layers.probabilities.sum(-1), 1, atol=1e-5)


def test_a_clip_keeps_its_identities_through_a_repeat():
    layers = mc.segment(FRAMES[[0, 1, 1, 2, 3]], 3)
    error, velocities = scored(layers, TRUTH[[0, 1, 1, 2]])
    assert error < 0.03
    expected = np.array([VELOCITIES, 0 * VELOCITIES, VELOCITIES, VELOCITIES])
    assert np.abs(velocities - expected).max() < 0.05


@pytest.mark.parametrize(
    "change",
    [lambda f: f / 255, lambda f: np.array([f[0], 0.7 * f[1] + 30])],
    ids=["0 to 1", "exposure"],
)
def test_scale_and_exposure_do_not_matter(change):
    assert scored(mc.segment(change(FRAMES[:2]), 3))[0] < 0.02


def test_a_large_affine_motion():
    rng = np.random.default_rng(0)
    shape = (120, 160)
    scene = sum(
        s * ndimage.gaussian_filter(rng.normal(size=(200, 260)), s) for s in (1.5, 5)
    )
    motion = np.array([[30, 0.01, -0.02], [-12, 0.02, 0.01]])
    rows, cols = np.indices(shape)
    flow = np.einsum("ab,bij->aij", motion, [np.ones(shape), cols, rows])
    first = ndimage.map_coordinates(scene, [rows + 40 + flow[1], cols + 40 + flow[0]])
    second = ndimage.map_coordinates(scene, [rows + 40, cols + 40])
    layers = mc.segment(np.array([first, second]))
    assert layers.n_clusters == 1
    np.testing.assert_allclose(layers.motions[0, 0], motion, atol=0.05, rtol=0)
    assert np.abs(layers.flow[0] - np.moveaxis(flow, 0, -1)).mean() < 0.1


def test_the_count_is_chosen_and_spare_clusters_stay_empty():
    assert mc.segment(FRAMES[:2]).n_clusters == 3
    assert scored(mc.segment(FRAMES[:2], 8))[0] < 0.03


@pytest.mark.parametrize("preset", ["default", "published"])
@pytest.mark.parametrize(
    "frames", [FRAMES[[0, 0]], np.full_like(FRAMES[:2], 7)], ids=["identical", "flat"]
)
def test_nothing_moving_gives_no_flow(frames, preset):
    layers = mc.segment(frames, 3, preset=preset)
    assert np.abs(layers.flow).max() < 0.01
    assert np.isfinite(layers.probabilities).all()
    if preset == "default":
        assert not layers.labels.any()


def test_each_kind_of_message_helps_the_published_method():
    def error(**settings):
        preset = mc.Published(velocities=((0, 0), (2, 0), (-2, 0)), **settings)
        return scored(mc.segment(FRAMES[:2], preset=preset))[0]

    gradient_alone = error(coherence=False, smoothness=False)
    with_coherence = error(smoothness=False)
    with_all = error()
    assert gradient_alone > with_coherence > with_all
    assert with_all < 0.15


def test_settings_reach_the_default_method():
    preset = mc.AffineLayers(polishing=mc.Polishing(steps=0))
    layers = mc.segment(FRAMES[:2], 3, preset=preset)
    # With no polishing, each pixel's flow is that of its layer's motion.
    rows, cols = np.indices(FRAMES.shape[1:])
    places = np.stack([np.ones_like(rows), cols, rows], -1)
    motions = layers.motions[0, layers.labels[0]]
    expected = np.einsum("ijab,ijb->ija", motions, places)
    np.testing.assert_allclose(layers.flow[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (mc.AffineLayers, {"rounds": 0}, "rounds must be above 0"),
        (mc.AffineLayers, {"noise_variance": np.nan}, "must be finite"),
        (mc.AffineLayers, {"most_clusters": 1000}, "past the limit"),
        (mc.Matching, {"window": 4}, "window must be odd"),
        (mc.Proposals, {"error_cap": -1.0}, "not negative"),
    ],
)
def test_bad_settings_name_the_field(kind, settings, message):
    with pytest.raises(ms.MixedStateError, match=message):
        kind(**settings)


@pytest.mark.parametrize("target_sets", [1, 4], ids=["shared", "own"])
def test_weighted_least_squares_matches_an_augmented_system(target_sets):
    rng = np.random.default_rng(0)
    regressors = rng.normal(size=(3, 20))
    targets = rng.normal(size=(target_sets, 2, 20))
    weights = rng.random((4, 20))
    ridge = 5 * rng.random((4, 3))
    centre = rng.normal(size=(4, 2, 3))
    regression = Regression.on(jnp.asarray(regressors))
    fitted = regression.fit(*map(jnp.asarray, (targets, weights, ridge, centre)))

    # The penalty is one more observation of each coefficient.
    design = np.vstack([regressors.T, np.eye(3)])
    for k in range(4):
        observed = np.vstack([targets[k % target_sets].T, centre[k].T])
        roots = np.sqrt(np.concatenate([weights[k], ridge[k]]))[:, None]
        expected = np.linalg.lstsq(roots * design, roots * observed)[0]
        np.testing.assert_allclose(fitted[k], expected.T, atol=1e-5)


@pytest.mark.parametrize(
    ("frames", "options", "message"),
    [
        ([FRAMES[0], FRAMES[1, :50]], {}, "size changes"),
        (FRAMES[:, :4, :4], {}, "too small"),
        (FRAMES, {"n_clusters": 1000}, "past the limit"),
        (FRAMES, {"preset": "published"}, "give n_clusters"),
    ],
)
def test_bad_requests_name_the_cause(frames, options, message):
    with pytest.raises(ms.MixedStateError, match=message):
        mc.segment(frames, **options)


def test_an_object_that_starts_to_move_gets_a_layer_and_the_other_keeps_its_own():
    frames, truth = mc.crossing_figures(6, speed=2.0)
    # The figure on the right stands still for the first two pairs.
    frames[:2, :, 80:] = frames[2, :, 80:]
    labels = mc.segment(frames).labels
    assert labels[0].max() == 1
    for t in (0, 2, 4):
        assert np.mean(labels[t][truth[t] == 1] == 1) > 0.85
    assert np.mean(labels[4][truth[4] == 2] == 2) > 0.85


def test_an_object_outside_the_mask_takes_no_layer():
    frames, truth = mc.crossing_figures()
    mask = np.indices(truth[0].shape)[1] < 80
    layers = mc.segment(frames, 2, mask=mask)
    assert (layers.labels[0, ~mask] == -1).all()
    assert np.mean((layers.labels != truth)[0, mask]) < 0.05
    assert layers.velocities[0, 1] == pytest.approx([3, 0], abs=0.1)
