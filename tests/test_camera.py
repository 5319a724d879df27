"""The camera's motion and exposure are measured, and removed."""

import numpy as np
import pytest
from scipy import ndimage

from mixedstate import io
from mixedstate.models import motion_texture as mt
from mixedstate.models.video import camera
from mixedstate.models.video.pairs import pairs_of

SCENE, DISC = mt.render_scene(("still", "steam"), 8)


def shaken(frames, offsets):
    moved = [ndimage.shift(np.float32(f), o) for f, o in zip(frames, offsets)]
    return np.array(moved)[:, 4:-4, 4:-4]


@pytest.mark.parametrize("shift", [(0.3, -0.6), (-1.5, 2.7)])
def test_registration_follows_the_rigid_part(shift):
    first, second = shaken(SCENE[:2], [(0, 0), shift]) / 50 - 2
    found = camera.register(first, 1.05 * second + 0.1)
    assert found.shift == pytest.approx(shift, abs=0.05)
    assert found.gain == pytest.approx(0.05, abs=0.01)
    assert found.offset == pytest.approx(0.1, abs=0.01)


def test_a_steady_clip_is_left_as_it_is():
    for pair in pairs_of(io.read_frames(SCENE), stabilise=True):
        np.testing.assert_array_equal(pair.second, SCENE[pair.frame + 1])


def test_a_shaken_background_is_still():
    offsets = np.random.default_rng(0).uniform(-1.5, 1.5, (len(SCENE), 2))
    clip = shaken(SCENE, offsets)
    background = DISC[:, 4:-4, 4:-4] == 0
    found = mt.segment(clip, 2)
    assert np.mean(found.labels == background) < 0.1
    assert np.mean(found.motion[background] == 0) > 0.8
    unstabilised = mt.segment(clip, 2, stabilise=False)
    assert np.mean(unstabilised.motion[background] == 0) < 0.2


def test_a_saturated_pixel_changes_no_motion_elsewhere():
    clean = np.uint16(mt.render("waves", 2, (64, 80)))
    spoiled = clean.copy()
    spoiled[:, 0, 0] = 65535
    ours, expected = (mt.normal_flow(clip)[:, 4:] for clip in (spoiled, clean))
    assert np.mean(np.isclose(ours, expected, rtol=0.01)) > 0.99


def test_flicker_is_no_motion():
    gains = 1 + 0.03 * (-1) ** np.arange(len(SCENE))
    found = mt.segment(SCENE * gains[:, None, None], 2)
    assert np.mean(found.motion[DISC == 0] == 0) > 0.9


@pytest.mark.parametrize(
    ("task", "delay"),
    [(mt.motion_maps, 5), (lambda clip: mt.segment_pairs(clip, 2), 8), (mt.watch, 15)],
)
def test_a_live_task_answers_within_its_stated_delay(task, delay):
    frames = iter(mt.render("waves", 30, (64, 80)))
    next(task(frames))
    assert len(list(frames)) == 30 - 2 - delay
