import pickle

import jax
import numpy as np
import pytest
from media import write_video
from reference import ROWS, published
from scipy import ndimage
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import mixedstate as ms
from mixedstate import inference, models
from mixedstate.models import motion_texture as mt
from mixedstate.testing import claims

KINDS = ["waves", "leaves", "steam"]
SCENE, TRUTH = mt.render_scene(frames=8)
DISC = np.hypot(*(np.indices((128, 128)) - 64)) < 40


def wrong(labels, truth):
    return min(np.mean(labels != truth), np.mean(labels == truth))


def small(kind, frames=3, seed=0):
    return mt.render(kind, frames, (64, 80), seed=seed)


def test_normal_flow_follows_its_formula():
    frames = small("steam", 2).astype(float)
    down, right = np.gradient(frames.mean(0))
    change, squared = frames[1] - frames[0], down**2 + right**2

    def window(image):
        return ndimage.convolve(image, np.ones((5, 5)))

    expected = (
        -(window(change * right) * right + window(change * down) * down)
        / window(squared)
        / np.sqrt(squared + 1e-30)
    )
    found = mt.normal_flow(
        frames, mt.Measurement(window=5, dead_band=0, significance=0, floor=0)
    )[0]
    np.testing.assert_allclose(found[3:-3, 3:-3], expected[3:-3, 3:-3], atol=1e-3)
    assert claims.check_normal_flow().rows()


def test_a_ramp_that_slides_has_its_speed():
    ramp = np.tile(np.arange(300.0), (300, 1))
    flow = mt.normal_flow(np.array([np.sin(ramp / 4), np.sin((ramp - 0.5) / 4)]))[0]
    assert np.median(flow * np.sign(np.cos((ramp - 0.25) / 4))) == pytest.approx(
        0.5, rel=0.02
    )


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
    pooled, direct = (
        mt.fit_clip(clip),
        inference.fit(models.MotionTexture(), mt.normal_flow(clip)),
    )
    assert pooled.params == pytest.approx(direct.params, abs=1e-3)
    assert pooled.params["h_H"] > pooled.params["h_V"]  # its patches are wide
    pairs = list(mt.fit_pairs(clip[[0, 1, 1, 2]]))
    assert [pair.fit is None for pair in pairs] == [False, True, False]
    assert pairs[2].fit.params == pytest.approx(mt.fit_clip(clip[1:3]).params, abs=1e-2)


@pytest.mark.parametrize(
    "engine", [None, inference.BeliefPropagation(20)], ids=["cut", "beliefs"]
)
def test_a_moving_boundary_is_followed(engine):
    found = mt.segment(SCENE, 2, engine=engine)
    assert np.mean(found.labels != TRUTH) < 0.05
    assert np.mean(found.labels[-1] != TRUTH[-1]) < 0.6 * np.mean(
        found.labels[-1] != TRUTH[0]
    )
    np.testing.assert_array_equal(
        found.labels, mt.segment(iter(SCENE), 2, engine=engine).labels
    )


def test_the_count_is_chosen_and_still_background_is_a_class():
    assert mt.segment(SCENE[:4]).n_textures == 2
    assert mt.segment(mt.render("waves", 4)).n_textures == 1
    frames = mt.render_scene(("still", "steam"), 4)[0]
    found, disc = mt.segment(frames), mt.fit_clip(frames, mask=TRUTH[1])
    assert found.still.tolist() == [True, False]
    for name in (
        "b",
        "d_H",
        "d_V",
    ):  # taking in the background would raise each d by half
        assert found.models[1].params[name] == pytest.approx(disc.params[name], rel=0.2)


def test_repeats_and_a_still_opening_are_carried():
    order = [0, 0, 0, 1, 1, 1, 1, 2, 3]
    labels = mt.segment(SCENE[order], 2).labels
    assert not labels[:2].any()
    assert np.mean(labels[2:] != TRUTH[order[2:-1]]) < 0.08


def pasted(inside, outside):
    fields = [
        inference.sample(
            jax.random.key(k), published(ROWS[name].phi), DISC.shape, sweeps=500
        )
        for k, name in enumerate((inside, outside))
    ]
    return np.where(DISC, *fields)


@pytest.mark.parametrize(
    "pair",
    [
        ("Ocean", "Steam"),
        ("Front tree", "Back tree"),
        ("Steam", "Back tree"),
        ("Leaves", "Grass"),
    ],
)
def test_simulated_pairs_with_unknown_parameters(pair):
    assert wrong(mt.segment_fields(pasted(*pair), 2).labels[0], DISC) < 0.03


def test_the_true_partition_function_mends_the_published_energy():
    x, known = (
        pasted("Ocean", "Steam"),
        [published(ROWS[name].phi, periodic=False) for name in ("Steam", "Ocean")],
    )
    errors = {
        form: np.mean(
            mt.segment_fields(x, models=known, preset=mt.Energy(form, 0.4)).labels
            != DISC
        )
        for form in ("conditional", "joint", "published")
    }
    assert (
        max(errors["conditional"], errors["joint"]) < 0.025 < 0.25 < errors["published"]
    )


def test_the_published_start_and_the_gaussian_ablation():
    x = pasted("Front tree", "Back tree")
    assert (
        wrong(
            mt.segment_fields(
                x, 2, preset=mt.Energy("conditional", 0.6, block=20)
            ).labels,
            DISC,
        )
        < 0.03
    )
    assert mt.segment(SCENE[:3], 2, preset="published").labels.shape == TRUTH[:2].shape
    # These two differ only in their share of zeros and their spread, and have equal second moments.
    rng, mixed = np.random.default_rng(0), models.MotionTexture()
    x = rng.normal(size=DISC.shape) * np.where(
        DISC,
        (rng.random(DISC.shape) < 0.6) / np.sqrt(0.6),
        rng.random(DISC.shape) < 0.98,
    )
    plain = ms.AutoModel(
        ms.Gaussian(),
        mixed.graph,
        [term for term in mixed.terms if term.name[0] in "bch"],
    )
    errors = [
        wrong(mt.segment_fields(x, 2, template=template).labels, DISC)
        for template in (mixed, plain)
    ]
    assert errors[0] < 0.02 < 0.1 < errors[1]


@pytest.fixture(scope="module")
def recognizer():
    return mt.Recognizer().fit([mt.render(kind, 2) for kind in KINDS], KINDS)


def test_recognition_from_one_pair_ignores_size_contrast_and_brightness(recognizer):
    clips = [
        np.uint8(mt.render(kind, 4, (90, 100), seed=3) * 0.5 + 40) for kind in KINDS
    ]
    assert recognizer.predict(clips).tolist() == KINDS
    ranking = recognizer.rank(clips[1]).columns
    assert ranking["class"][0] == "leaves"
    assert ranking["distance"] == sorted(ranking["distance"])


def test_a_stranger_is_none_of_these():
    recognizer = mt.Recognizer(unknown="?").fit(
        [mt.render(kind, 3) for kind in ("waves", "steam")], ["waves", "steam"]
    )
    assert recognizer.predict(
        [mt.render(kind, 3, seed=1) for kind in KINDS]
    ).tolist() == ["waves", "?", "steam"]


def test_the_estimators_follow_scikit_learn(recognizer, tmp_path):
    clips, names = (
        [small(kind, seed=seed) for seed in (1, 2) for kind in KINDS],
        KINDS * 2,
    )
    recognizer.save(tmp_path / "r.json")
    for copy in (
        pickle.loads(pickle.dumps(recognizer)),
        mt.Recognizer.load(tmp_path / "r.json"),
    ):
        np.testing.assert_array_equal(
            copy.distances(clips), recognizer.distances(clips)
        )
    assert not hasattr(clone(recognizer), "classes_")
    assert (
        GridSearchCV(mt.Recognizer(), {"shrinkage": [0.3, 0.9]}, cv=2)
        .fit(clips, names)
        .best_score_
        == 1
    )
    assert (
        make_pipeline(mt.MotionDescriptor(), LogisticRegression())
        .fit(clips[:3], KINDS)
        .score(clips[3:], KINDS)
        == 1
    )


def test_changes_are_found_at_their_frames():
    slow = mt.render("steam", 50, (64, 80))
    clip = np.concatenate([small("leaves", 14), slow[:14], slow[16::3]])
    assert mt.detect_changes(clip).frames == [14, 28]
    assert mt.detect_changes(
        np.concatenate([slow[:12], np.repeat(slow[11:12], 20, axis=0)])
    ).frames == [12]
    assert mt.detect_changes(clip[:28], preset="published").frames == [14]


def test_repeats_and_key_frames_are_not_changes(tmp_path):
    clip = small("waves", 40)[
        [*range(15), *np.repeat(range(15, 30), 2), *range(30, 40)]
    ]
    found = mt.detect_changes(
        write_video(tmp_path / "a.mp4", clip, options={"crf": "20", "g": "12"})
    )
    assert found.frames == []
    assert found.readings[-1].time == pytest.approx(54 / 25)


def test_regions_are_named_through_a_change(recognizer):
    inside = np.concatenate([mt.render("leaves", 12), mt.render("steam", 12, seed=1)])
    history = mt.follow_regions(
        np.where(TRUTH[0], inside, mt.render("waves", 24)), 2, recognizer=recognizer
    )
    assert history.episodes == [
        (0, 0, 23, "waves"),
        (1, 0, 11, "leaves"),
        (1, 12, 23, "steam"),
    ]


@pytest.mark.parametrize(
    "task",
    [
        mt.fit_clip,
        mt.segment,
        mt.detect_changes,
        lambda clip: mt.Recognizer().fit([clip], ["a"]),
    ],
    ids=["fit", "segment", "changes", "train"],
)
@pytest.mark.parametrize(
    ("clip", "message"),
    [(SCENE[:1], "at least two frames"), (SCENE[[0] * 9], "nothing moves")],
    ids=["single", "still"],
)
def test_clips_without_motion_get_a_message(task, clip, message):
    with pytest.raises(ms.DataError, match=message):
        task(clip)


def test_other_bad_requests(recognizer):
    for call, message in (
        (lambda: mt.segment(SCENE[:, :10, :10], 2), "too small"),
        (
            lambda: mt.segment(SCENE[:, :18, :18], 2, preset="published"),
            "smaller than 2 blocks",
        ),
        (lambda: mt.segment(SCENE, 0), "n_textures"),
        (lambda: mt.segment(SCENE, 2, preset="paper"), "preset"),
        (
            lambda: recognizer.predict([ms.io.read_frames(SCENE, downscale=2)]),
            "downscale 1 against 2",
        ),
        (lambda: recognizer.predict(SCENE), "list of clips"),
    ):
        with pytest.raises(ms.DataError, match=message):
            call()
