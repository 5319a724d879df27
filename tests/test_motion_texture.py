"""Measuring motion, fitting clips, and what all the texture tasks refuse."""

import numpy as np
import pytest
from scipy import ndimage

import mixedstate as ms
from mixedstate import inference, models
from mixedstate.models import motion_texture as mt
from mixedstate.testing import claims


def small(kind, frames=3, seed=0):
    return mt.render(kind, frames, (64, 80), seed=seed)


def test_normal_flow_follows_its_formula():
    frames = small("steam", 2).astype(float)
    down, right = np.gradient(frames.mean(0))
    change = frames[1] - frames[0]
    squared = down**2 + right**2

    def window(image):
        return ndimage.convolve(image, np.ones((5, 5)))

    along_gradient = window(change * right) * right + window(change * down) * down
    expected = -along_gradient / window(squared) / np.sqrt(squared + 1e-30)
    exact = mt.Measurement(window=5, dead_band=0, significance=0, floor=0)
    (found,) = mt.normal_flow(frames, exact)
    np.testing.assert_allclose(found[3:-3, 3:-3], expected[3:-3, 3:-3], atol=1e-3)
    assert claims.check_normal_flow().rows()


def test_a_ramp_that_slides_has_its_speed():
    ramp = np.tile(np.arange(300.0), (300, 1))
    (flow,) = mt.normal_flow(np.array([np.sin(ramp / 4), np.sin((ramp - 0.5) / 4)]))
    uphill = np.sign(np.cos((ramp - 0.25) / 4))
    assert np.median(flow * uphill) == pytest.approx(0.5, rel=0.02)


@pytest.mark.parametrize("noise", [0, 0.5, 2, 5])
def test_noise_alone_gives_zeros(noise):
    assert (mt.normal_flow(mt.render("still", 3, noise=noise)) == 0).mean() > 0.98
    assert (mt.normal_flow(mt.render("steam", 3, noise=noise)) == 0).mean() < 0.6


def test_the_stored_type_makes_no_difference():
    clip = small("leaves", 4)
    flow = mt.normal_flow(clip)
    for copy in (
        np.float32(clip / 255),
        clip.astype(np.uint16) * 2 + 40_000,
        clip * 1e-3 + 1e6,
        iter(clip),
        np.repeat(clip[..., None], 3, -1),
    ):
        assert np.mean(np.abs(mt.normal_flow(copy) - flow) > 1e-3) < 2e-4


def test_a_clip_is_fitted_pooled_or_by_pair():
    clip = small("waves", 4)
    pooled = mt.fit_clip(clip)
    direct = inference.fit(models.MotionTexture(), mt.normal_flow(clip))
    assert pooled.params == pytest.approx(direct.params, abs=1e-3)
    assert pooled.params["h_H"] > pooled.params["h_V"]  # its patches are wide
    pairs = list(mt.fit_pairs(clip[[0, 1, 1, 2]]))
    assert [pair.fit is None for pair in pairs] == [False, True, False]
    assert pairs[2].fit.params == pytest.approx(mt.fit_clip(clip[1:3]).params, abs=1e-2)


def train(clip):
    return mt.Recognizer().fit([clip], ["a"])


@pytest.mark.parametrize("task", [mt.fit_clip, mt.segment, mt.detect_changes, train])
@pytest.mark.parametrize(
    ("copies", "message"), [(1, "at least two frames"), (9, "nothing moves")]
)
def test_clips_without_motion_get_a_message(task, copies, message):
    with pytest.raises(ms.DataError, match=message):
        task(np.repeat(small("waves", 1), copies, axis=0))
