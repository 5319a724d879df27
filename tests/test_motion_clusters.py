import numpy as np
import pytest
from scipy import ndimage

import mixedstate as ms
from mixedstate import inference
from mixedstate.models import motion_clusters as mc
from mixedstate.models.labelling import matching_order

FRAMES, TRUTH = mc.crossing_figures(5)
VELOCITIES = np.array([[0, 0], [3, 0], [-3, 0]])


def scored(layers, truth=TRUTH):
    """The share of wrong pixels under one relabelling, and the true clusters' velocities."""
    truth = truth[: len(layers.labels)]
    order = matching_order(truth, layers.labels, layers.n_clusters)
    return np.mean(order[truth] != layers.labels), layers.velocities[:, order[:3]]


@pytest.mark.parametrize(
    "engine",
    [None, inference.GraphCut(), inference.MeanField(30)],
    ids=["beliefs", "cut", "mean field"],
)
def test_layers_are_found_with_no_hints(engine):
    layers = mc.segment(FRAMES[:2], 3, engine=engine)
    error, velocities = scored(layers)
    assert error < (0.06 if isinstance(engine, inference.MeanField) else 0.02)
    assert np.abs(velocities - VELOCITIES).max() < 0.05
    assert np.median(np.abs(layers.flow - VELOCITIES[TRUTH[:1]])) < 0.05
    np.testing.assert_allclose(layers.probabilities.sum(-1), 1, atol=1e-5)


def test_a_clip_keeps_its_identities_through_a_repeat():
    layers = mc.segment(FRAMES[[0, 1, 1, 2, 3]], 3)
    error, velocities = scored(layers, TRUTH[[0, 1, 1, 2]])
    assert error < 0.03
    assert (
        np.abs(velocities - VELOCITIES * np.array([1, 0, 1, 1])[:, None, None]).max()
        < 0.05
    )


@pytest.mark.parametrize(
    "change",
    [lambda f: f / 255, lambda f: np.array([f[0], 0.7 * f[1] + 30])],
    ids=["0 to 1", "exposure"],
)
def test_scale_and_exposure_do_not_matter(change):
    assert scored(mc.segment(change(FRAMES[:2]), 3))[0] < 0.02


def test_a_large_affine_motion():
    rng, shape = np.random.default_rng(0), (120, 160)
    scene = sum(
        s * ndimage.gaussian_filter(rng.normal(size=(200, 260)), s) for s in (1.5, 5)
    )
    motion = np.array([[30, 0.01, -0.02], [-12, 0.02, 0.01]])
    rows, cols = np.indices(shape)
    flow = np.einsum("ab,bij->aij", motion, [np.ones(shape), cols, rows])
    frames = [
        ndimage.map_coordinates(
            scene, [rows + 40 + k * flow[1], cols + 40 + k * flow[0]]
        )
        for k in (1, 0)
    ]
    layers = mc.segment(np.array(frames))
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
    assert preset == "published" or not layers.labels.any()


def test_each_kind_of_message_helps_the_published_method():
    start = ((0, 0), (2, 0), (-2, 0))
    variants = [{"coherence": False, "smoothness": False}, {"smoothness": False}, {}]
    errors = [
        scored(mc.segment(FRAMES[:2], preset=mc.Published(velocities=start, **v)))[0]
        for v in variants
    ]
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < 0.15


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
