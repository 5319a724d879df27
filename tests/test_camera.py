"""The camera's motion and exposure are measured, and removed."""

import numpy as np
import pytest
from scipy import ndimage

from mixedstate import io
from mixedstate.models import motion_texture as mt
from mixedstate.models.video import camera
from mixedstate.models.video.framing import scene_of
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


def test_a_fit_leaves_out_the_shake():
    offsets = np.random.default_rng(0).uniform(-1.5, 1.5, (len(SCENE), 2))
    clip = shaken(SCENE, offsets)
    steady = shaken(SCENE, 0 * offsets)
    ours, raw, expected = (
        mt.fit_clip(frames, stabilise=stabilise).params["a"]
        for frames, stabilise in [(clip, True), (clip, False), (steady, False)]
    )
    assert abs(ours - expected) < abs(raw - expected) / 2


@pytest.mark.parametrize("bars", [(9, 0), (0, 12), (9, 12)])
def test_black_bars_are_no_part_of_the_scene(bars):
    clip = mt.render("waves", 3, (64, 80)) // 2 + 60
    barred = np.pad(clip, [(0, 0), (bars[0], bars[0]), (bars[1], bars[1])])
    assert mt.fit_clip(iter(barred)).params == pytest.approx(
        mt.fit_clip(clip).params, abs=1e-4
    )
    np.testing.assert_array_equal(*mt.MotionDescriptor().transform([barred, clip]))


def test_a_night_sky_is_no_bar():
    frames = np.where(DISC, SCENE[:-1], 0)
    scene, _ = scene_of(io.read_frames(frames), None, cut_bars=True)
    assert np.asarray(scene).shape == frames.shape


def test_a_stretch_at_half_the_frame_rate_has_the_speeds_of_the_rest():
    times = np.r_[0:12, 12:40:2]
    _, cols = np.indices((30, 30))
    # Too small to stabilise, so the drift of 0.2 pixels in a unit of time stays.
    frames = [np.sin((cols - 0.2 * t) / 4) for t in times]
    clip = io.Frames("drift", lambda: zip(times / 25, frames))
    speeds = np.median(np.abs(mt.normal_flow(clip, stabilise=True)), (1, 2))
    assert speeds[-1] == pytest.approx(speeds[0], rel=0.03)
    as_shot = np.median(np.abs(mt.normal_flow(clip)), (1, 2))
    assert as_shot[-1] == pytest.approx(2 * speeds[0], rel=0.03)


def test_a_recogniser_brings_a_clip_to_its_size():
    kinds = ["leaves", "waves"]
    clips = [mt.render(kind, 3, (64, 80)) for kind in kinds]
    recognizer = mt.Recognizer().fit(clips, kinds)
    enlarged = clips[1].repeat(3, axis=1).repeat(3, axis=2)
    assert recognizer.distances([enlarged])[0, 1] < 1e-3
    # A cutting of the same proportions is not stretched.
    cutting = clips[1][:, :48, :60]
    as_it_is = mt.MotionDescriptor().describe(cutting)
    np.testing.assert_array_equal(*recognizer.distances([cutting, as_it_is]))


def test_a_quiet_place_that_starts_to_stir_is_a_change():
    clip = mt.render("waves", 95, (128, 128))
    clip[:, :64] = clip[0, :64]
    ramp = np.clip((np.arange(95) - 45) / 10, 0, 1)[:, None, None]
    place = np.s_[:, 4:40, 50:86]
    clip[place] = (1 - ramp) * clip[place] + ramp * mt.render("leaves", 95)[place]
    # With steps ruled out, only the test of local events can find it.
    found = mt.detect_changes(clip, preset=mt.ChangeSettings(threshold=1e3))
    ((left, top, width, height),) = found.boxes
    assert 45 < found.frames[0] < 90
    assert left <= 68 <= left + width <= 100
    assert top <= 22 <= top + height <= 50
