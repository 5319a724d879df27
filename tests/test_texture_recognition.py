"""Recognising dynamic textures, and finding where they change."""

import pickle

import numpy as np
import pytest
from media import write_video
from scipy import ndimage
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import mixedstate as ms
from mixedstate.models import motion_texture as mt

pytestmark = pytest.mark.usefixtures("optimised")

KINDS = ["waves", "leaves", "steam"]


def small(kind, frames=3, seed=0):
    return mt.render(kind, frames, (64, 80), seed=seed)


@pytest.fixture(scope="module")
def recognizer():
    return mt.Recognizer().fit([mt.render(kind, 2) for kind in KINDS], KINDS)


def test_recognition_from_one_pair_ignores_size_contrast_and_brightness(recognizer):
    clips = [mt.render(kind, 4, (90, 100), seed=3) for kind in KINDS]
    dimmed = [np.uint8(clip * 0.5 + 40) for clip in clips]
    assert recognizer.predict(dimmed).tolist() == KINDS
    ranking = recognizer.rank(dimmed[1]).columns
    assert ranking["class"][0] == "leaves"
    assert ranking["distance"] == sorted(ranking["distance"])


def test_a_stranger_is_none_of_these():
    names = ["waves", "steam"]
    recognizer = mt.Recognizer(unknown="?").fit([mt.render(n, 3) for n in names], names)
    answers = recognizer.predict([mt.render(kind, 3, seed=1) for kind in KINDS])
    assert answers.tolist() == ["waves", "?", "steam"]


def test_a_far_clip_is_known_if_one_class_stands_out(recognizer):
    far = 3 * recognizer.threshold_
    distances = far * np.array([[1, 1.5, 2], [1, 1.1, 2]])
    assert recognizer.is_known(distances).tolist() == [True, False]


def test_held_out_clips_show_a_wrong_label():
    kinds = ["waves"] * 4 + ["steam"] * 4 + ["leaves"]
    clips = [small(kind, seed=seed) for seed, kind in enumerate(kinds)]
    table = mt.held_out(mt.Recognizer(), clips, ["steam", *kinds[1:]])
    assert table.title == "7 of 8 held-out clips get their class"
    assert table.columns["right"] == [None, 4, 3]
    assert table.columns["mistaken for"] == ["", "waves (1)", ""]


def test_the_estimators_follow_scikit_learn(recognizer, tmp_path):
    clips = [small(kind, 2, seed) for seed in (1, 2) for kind in KINDS]
    distances = recognizer.distances(clips)
    recognizer.save(tmp_path / "r.json")
    loaded = mt.Recognizer.load(tmp_path / "r.json")
    np.testing.assert_array_equal(loaded.distances(clips), distances)
    unpickled = pickle.loads(pickle.dumps(recognizer))
    np.testing.assert_array_equal(unpickled.distances(clips), distances)
    assert not hasattr(clone(recognizer), "classes_")

    search = GridSearchCV(mt.Recognizer(), {"shrinkage": [0.3, 0.9]}, cv=2)
    assert search.fit(clips, KINDS * 2).best_score_ == 1
    pipeline = make_pipeline(mt.MotionDescriptor(), LogisticRegression())
    assert pipeline.fit(clips[:3], KINDS).score(clips[3:], KINDS) == 1


def test_bad_requests(recognizer):
    clip = small("waves")
    with pytest.raises(ms.DataError, match="downscale 1 against 2"):
        recognizer.predict([mt.MotionDescriptor(downscale=2).describe(clip)])
    with pytest.raises(ms.DataError, match="list of clips"):
        recognizer.predict(clip)
    with pytest.raises(ms.DataError, match=r"fewest_pairs must be .* from 2 to 3"):
        mt.ChangeSettings(window=3)


def test_changes_are_found_at_their_frames():
    slow = small("steam", 50)
    clip = np.concatenate([small("leaves", 14), slow[:14], slow[16::3]])
    assert mt.detect_changes(clip).frames == [14, 28]
    comes_to_rest = np.concatenate([slow[:12], np.repeat(slow[11:12], 20, axis=0)])
    assert mt.detect_changes(comes_to_rest).frames == [12]
    assert mt.detect_changes(clip[:28], preset="published").frames == [14]


def test_a_gradual_change_is_found_and_placed():
    # On the right, the waves speed up from 1 frame a step to 5.
    waves = mt.render("waves", 240, (64, 128))
    speeds = np.r_[np.ones(40), np.linspace(1, 5, 25), np.full(10, 5)]
    clip = waves[np.cumsum(speeds).round().astype(int)]
    clip[..., :64] = clip[0, :, :64]
    found = mt.detect_changes(clip)
    assert len(found.frames) == 1
    assert 45 < found.frames[0] < 70
    assert found.boxes[0].left >= 48


@pytest.mark.parametrize("disturbance", ["ramp", "flicker", "shake", "noise"])
def test_the_camera_raises_no_alarm(disturbance):
    rng = np.random.default_rng(0)
    clip = mt.render("leaves", 50, (96, 96)) * 0.8
    clip[:, :48] = clip[0, :48]
    for t, frame in enumerate(clip[30:]):
        frame[:] = {
            "ramp": frame * (1 - t / 80),
            "flicker": frame * rng.normal(1, 0.02),
            "shake": ndimage.shift(frame, rng.uniform(-0.7, 0.7, 2), mode="nearest"),
            "noise": rng.normal(frame, 3),
        }[disturbance]
    assert mt.detect_changes(clip.round()).frames == []


def test_settings_vary_the_detector():
    # Three pairs before the cut are too few for the default.
    clip = np.concatenate([small("leaves", 4), small("steam", 4)])
    assert mt.detect_changes(clip).frames == []
    brief = mt.ChangeSettings(window=3, fewest_pairs=3)
    assert mt.detect_changes(clip, preset=brief).frames == [4]


def test_repeats_and_key_frames_are_not_changes(tmp_path):
    order = [*range(15), *np.repeat(range(15, 30), 2), *range(30, 40)]
    clip = small("waves", 40)[order]
    path = write_video(tmp_path / "a.mp4", clip, options={"crf": "20", "g": "12"})
    found = mt.detect_changes(path)
    assert found.frames == []
    assert found.readings[-1].time == pytest.approx(54 / 25)


def test_regions_are_named_through_a_change(recognizer):
    _, discs = mt.render_scene(frames=8)
    inside = np.concatenate([mt.render("leaves", 12), mt.render("steam", 12, seed=1)])
    clip = np.where(discs[0], inside, mt.render("waves", 24))
    history = mt.follow_regions(clip, 2, recognizer=recognizer)
    assert history.episodes == [
        (0, 0, 23, "waves"),
        (1, 0, 11, "leaves"),
        (1, 12, 23, "steam"),
    ]


def test_the_descriptor_names_its_columns():
    clip = small("waves")
    table = mt.MotionDescriptor().set_output(transform="pandas").fit_transform([clip])
    assert table.columns.is_unique
    np.testing.assert_array_equal(table, mt.MotionDescriptor().transform([clip]))
    # A share of zeros is stored doubled, and only shares are sure to lie in this range.
    shares = table.filter(like="zeros").to_numpy()
    assert shares.size == 9
    assert ((shares >= 0) & (shares <= 2)).all()


@pytest.mark.parametrize("kinds", [KINDS, KINDS[:2]])
def test_the_decision_function_agrees_with_the_prediction(kinds):
    described = [mt.MotionDescriptor().describe(small(kind)) for kind in kinds]
    recognizer = mt.Recognizer().fit(described, kinds)
    scores = recognizer.decision_function(described)
    chosen = scores.argmax(1) if len(kinds) > 2 else (scores > 0).astype(int)
    assert recognizer.classes_[chosen].tolist() == kinds
