"""Segmenting clips and motion maps into dynamic textures."""

import functools
import pickle
import sys

import jax
import numpy as np
import pytest
from media import write_video
from reference import ROWS, published

import mixedstate as ms
from mixedstate import cli, inference, io, models
from mixedstate.models import motion_texture as mt

pytestmark = pytest.mark.usefixtures("optimised")

SCENE, TRUTH = mt.render_scene(frames=8)
STEAM, _ = mt.render_scene(("still", "steam"), 4)
DISC = np.hypot(*(np.indices((128, 128)) - 64)) < 40
CHANNELS = {channel.name: channel for channel in mt.SegmentationSettings().channels}
ONLY_FLOW = mt.SegmentationSettings(channels=(CHANNELS["normal"],))


def wrong(labels, truth):
    """The share of wrong labels among two classes, under the better of their orders."""
    return min(np.mean(labels != truth), np.mean(labels == truth))


@pytest.mark.parametrize(
    "engine", [None, inference.BeliefPropagation(20)], ids=["cut", "beliefs"]
)
def test_a_moving_boundary_is_followed(engine):
    labels = mt.segment(SCENE, 2, engine=engine).labels
    assert np.mean(labels != TRUTH) < 0.05
    assert np.mean(labels[-1] != TRUTH[-1]) < 0.6 * np.mean(labels[-1] != TRUTH[0])
    streamed = mt.segment(iter(SCENE), 2, engine=engine).labels
    np.testing.assert_array_equal(labels, streamed)


def test_the_count_is_chosen_and_still_background_is_a_class():
    assert mt.segment(SCENE[:4]).n_textures == 2
    assert mt.segment(mt.render("waves", 4)).n_textures == 1
    found = mt.segment(STEAM)
    assert found.still.tolist() == [True, False]
    assert found.to_table().columns["note"] == ["still", ""]
    disc = mt.fit_clip(STEAM, mask=TRUTH[1])
    # Taking in the background would raise each d by half.
    for name in ("b", "d_H", "d_V"):
        assert found.models[1].params[name] == pytest.approx(disc.params[name], rel=0.2)


def test_a_still_opening_belongs_to_the_still_class():
    clip = np.concatenate([STEAM[:1], STEAM[:1], STEAM])
    steam = mt.fit_clip(STEAM, mask=TRUTH[1]).model
    labels = mt.segment(clip, models=[steam, None]).labels
    assert (labels[0] == 1).all()
    assert np.mean(labels[-1] == TRUTH[2]) < 0.1


def test_repeats_do_not_make_a_region_still():
    moving = np.arange(100.0).reshape(1, 10, 10) >= 85
    motion = np.concatenate([moving, 0 * moving]).astype(float)
    found = mt.Segmentation(np.zeros(motion.shape, int), motion, 1)
    assert found.to_table().columns["zeros"] == [0.85]
    assert not found.still.any()


def test_repeats_and_a_still_opening_are_carried():
    order = [0, 0, 0, 1, 1, 1, 1, 2, 3]
    labels = mt.segment(SCENE[order], 2).labels
    assert not labels[:2].any()
    assert np.mean(labels[2:] != TRUTH[order[2:-1]]) < 0.08


def test_a_step_unpacks_into_three_and_carries_its_motion_map():
    measurement = mt.Measurement(window=5)
    (step,) = mt.segment_pairs(SCENE[:2], 2, measurement=measurement)
    pair, labels, count = step
    assert (pair.frame, labels.shape, count) == (0, TRUTH[0].shape, 2)
    (flow,) = mt.normal_flow(SCENE[:2], measurement)
    np.testing.assert_array_equal(step.motion, flow)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(step)).motion, flow)


def test_the_measurement_and_the_settings_act_on_the_default_method():
    assert wrong(mt.segment(STEAM, 2, preset=ONLY_FLOW).labels, TRUTH[:3]) < 0.1
    blind = mt.Measurement(dead_band=1e3)
    assert not mt.segment(STEAM, 2, preset=ONLY_FLOW, measurement=blind).labels.any()
    # The other channels still see the motion.
    assert (
        np.mean(mt.segment(SCENE[:4], 2, measurement=blind).labels != TRUTH[:3]) < 0.1
    )


def test_the_template_is_the_model_of_the_normal_flow():
    # The default channel, declared afresh as a model of the untransformed flow.
    family = ms.MixedState(ms.Transformed(ms.Gaussian(), ms.Asinh(0.1)))
    lattice = ms.Lattice.within(1.5, reflect=True)
    terms = [t for t in ms.default_terms(family, lattice) if "[s,s]" not in t.name]
    declared = mt.segment(SCENE[:4], 2, template=ms.AutoModel(family, lattice, terms))
    assert np.mean(declared.labels != mt.segment(SCENE[:4], 2).labels) < 0.001


def test_a_template_that_least_squares_cannot_serve_is_fitted():
    template = models.MotionTexture()
    assert not inference.LeastSquares.serves(template)
    found = mt.segment(SCENE[:4], template=template)
    assert np.mean(found.labels != TRUTH[:3]) < 0.06
    assert mt.segment(mt.render("waves", 4), template=template).n_textures == 1

    # If all classes must share their values but one, the flow cannot tell them apart.
    shared = mt.fit_clip(SCENE[:3]).params
    del shared["c"]
    rigid = mt.segment(SCENE[:3], 2, preset=ONLY_FLOW, template=template.fix(shared))
    assert wrong(rigid.labels, TRUTH[:2]) > 0.15


@pytest.fixture(scope="module")
def known():
    """Models of leaves, of waves and of a still scene, from other clips."""
    clips = [mt.render(kind, 3, seed=7) for kind in ("leaves", "waves")]
    return [*(mt.fit_clip(clip).model for clip in clips), None]


def test_known_models_name_the_regions(known):
    found = mt.segment(SCENE[:5], models=known)
    assert found.n_textures == 3
    assert np.mean(found.labels != 1 - TRUTH[:4]) < 0.06
    assert not (found.labels == 2).any()
    swapped = mt.segment(SCENE[:5], models=[known[1], known[0]])
    assert np.mean(swapped.labels != TRUTH[:4]) < 0.06


def test_a_known_class_may_fill_the_clip_or_come_later(known):
    parts = [mt.render("leaves", 7), mt.render("waves", 7), SCENE]
    labels = mt.segment(np.concatenate(parts), models=known).labels
    assert (labels[:6] == 0).all()
    assert (labels[9:13] == 1).all()
    assert np.mean(labels[17:] != 1 - TRUTH[3:]) < 0.08


@pytest.mark.parametrize("preset", ["default", mt.Energy()], ids=["cells", "pixels"])
def test_a_known_class_may_be_still(known, preset):
    frames, _ = mt.render_scene(("still", "waves"), 4)
    found = mt.segment(frames, models=[None, known[1]], preset=preset)
    assert np.mean(found.labels != TRUTH[:3]) < 0.06


def test_the_command_takes_models_a_template_and_a_dead_band(
    known, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.runtime, "set_up", lambda: None)
    write_video("scene.mp4", SCENE[:4])
    template = models.MotionTexture().fix(d_H=0, d_V=0, d_D=0, d_AD=0)
    for name, model in {"0": known[0], "1": known[1], "t": template}.items():
        io.save(f"{name}.json", model)
    options = "--model 0.json --model 1.json --template t.json --dead-band 0.08"
    monkeypatch.setattr(sys, "argv", f"mixedstate segment scene.mp4 {options}".split())
    with pytest.raises(SystemExit) as end:
        cli.main()
    assert end.value.code == 0

    measurement = mt.Measurement(dead_band=0.08)
    direct = mt.segment(
        "scene.mp4", models=known[:2], template=template, measurement=measurement
    )
    np.testing.assert_array_equal(
        io.read_labels("segments/labels_00002.png"), direct.labels[2]
    )
    assert np.mean(direct.labels != 1 - TRUTH[:3]) < 0.1
    assert io.load_measurement("segments/region_0.json")["dead_band"] == 0.08


@functools.cache
def pasted(inside, outside):
    """A disc of one published texture within another."""
    fields = []
    for seed, name in enumerate((inside, outside)):
        model = published(ROWS[name].phi)
        fields.append(
            inference.sample(jax.random.key(seed), model, DISC.shape, sweeps=500)
        )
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


def test_a_region_of_zeros_is_a_still_class():
    x = np.random.default_rng(0).normal(size=DISC.shape) * DISC
    found = mt.segment_fields(x, 2)
    assert wrong(found.labels[0], DISC) < 0.002
    background = found.labels[0, 0, 0]
    assert found.still[background]
    assert found.models[background] is None


def test_the_true_partition_function_mends_the_published_energy():
    x = pasted("Ocean", "Steam")
    known = [published(ROWS[name].phi, periodic=False) for name in ("Steam", "Ocean")]

    def error(form):
        found = mt.segment_fields(x, models=known, preset=mt.Energy(form, 0.4))
        return np.mean(found.labels != DISC)

    assert error("conditional") < 0.025
    assert error("joint") < 0.025
    assert error("published") > 0.25


def test_the_published_start():
    x = pasted("Front tree", "Back tree")
    found = mt.segment_fields(x, 2, preset=mt.Energy("conditional", 0.6, block=20))
    assert wrong(found.labels, DISC) < 0.03
    assert mt.segment(SCENE[:3], 2, preset="published").labels.shape == TRUTH[:2].shape


def test_the_gaussian_ablation():
    # The two regions have equal second moments, and differ in their share of zeros.
    rng = np.random.default_rng(0)
    values = rng.normal(size=DISC.shape)
    inside = (rng.random(DISC.shape) < 0.6) / np.sqrt(0.6)
    outside = rng.random(DISC.shape) < 0.98
    x = values * np.where(DISC, inside, outside)
    mixed = models.MotionTexture()
    gaussian_terms = [term for term in mixed.terms if term.name[0] in "bch"]
    plain = ms.AutoModel(ms.Gaussian(), mixed.graph, gaussian_terms)
    assert wrong(mt.segment_fields(x, 2, template=mixed).labels, DISC) < 0.02
    assert wrong(mt.segment_fields(x, 2, template=plain).labels, DISC) > 0.1


POSITIVE = ms.AutoModel(ms.MixedState(ms.LogNormal()), ms.Lattice.within(1))
ON_A_LINE = ms.AutoModel(ms.Gaussian(), ms.Lattice([1]))


@pytest.mark.parametrize(
    ("frames", "options", "message"),
    [
        (SCENE[:, :10, :10], {"n_textures": 2}, "too small"),
        (SCENE[:, :18, :18], {"n_textures": 2, "preset": "published"}, "than 2 blocks"),
        (SCENE, {"n_textures": 0}, "n_textures"),
        (SCENE, {"n_textures": 2, "preset": "paper"}, "preset"),
        (SCENE, {"models": [None, None]}, "all still"),
        (SCENE, {"examples": [(0, 0, 9, 9)]}, "1 has none"),
        (SCENE, {"examples": [(0, 0, 9, 9), (5, 5, 9, 9)]}, "overlaps"),
        (SCENE, {"examples": [(0, 0, 9, 9), (500, 5, 9, 9)]}, "does not lie within"),
        (SCENE, {"mask": np.ones((5, 5))}, "mask must have shape"),
        (SCENE, {"template": POSITIVE}, "outside the support"),
    ],
)
def test_bad_requests(frames, options, message):
    with pytest.raises(ms.DataError, match=message):
        mt.segment(frames, **options)


def test_bad_models_and_settings():
    with pytest.raises(ms.ModelError, match="2-D lattice"):
        mt.segment(SCENE, template=ON_A_LINE)
    with pytest.raises(ms.ModelError, match="no value for a"):
        mt.segment(SCENE, models=[models.MotionTexture()])
    with pytest.raises(ms.DataError, match="memory must be a number from 0 to 1"):
        mt.SegmentationSettings(memory=2.0)
    with pytest.raises(ms.DataError, match="opening_pairs must be a whole number"):
        mt.SegmentationSettings(opening_pairs=0)


def with_noise(frames, sd):
    noise = np.random.default_rng(0).normal(size=frames.shape)
    return np.rint(frames + sd * noise)


@pytest.mark.parametrize("count", ["auto", 2])
def test_a_noisy_still_scene_is_one_class_until_something_moves(count):
    opening = np.repeat(STEAM[:1], 8, axis=0)
    frames, truth = mt.render_scene(("still", "steam"), 8)
    clip = np.concatenate([opening, frames])
    # Noise grows with the light, as a sensor's does.
    found = mt.segment(with_noise(clip, np.sqrt(clip) / 6), count)
    assert found.n_textures == 2
    assert not found.labels[:8].any()
    assert np.mean(found.labels[-3:] != truth[-3:]) < 0.06


def test_a_texture_that_appears_later_gets_a_class_of_its_own():
    clip = mt.render("waves", 24)
    disc = np.hypot(*(np.indices(clip.shape[1:]) - 60)) < 36
    assert mt.segment(clip).n_textures == 1
    clip[8:, disc] = mt.render("leaves", 16, seed=1)[:, disc]
    labels = mt.segment(clip).labels
    assert not labels[:7].any()
    assert np.mean(labels[-1] != disc) < disc.mean() / 3


def test_examples_decide_which_class_is_which():
    row, col = np.argwhere(TRUTH[0]).mean(0).astype(int)
    boxes = [(col - 8, row - 8, 16, 16), (0, 0, 20, 20)]
    labels = mt.segment(SCENE[:5], examples=boxes).labels
    assert np.mean(labels != 1 - TRUTH[:4]) < 0.05

    scribbles = np.full(TRUTH[0].shape, -1)
    scribbles[4, 4:60] = 0
    scribbles[row, col - 12 : col + 12] = 1
    labels = mt.segment(SCENE[:5], examples=scribbles).labels
    assert np.mean(labels != TRUTH[:4]) < 0.05


def test_nothing_outside_a_mask_is_labelled_or_takes_a_class():
    clip = SCENE[:5].copy()
    clip[:, :, :32] = mt.render("steam", 5)[:, :, :32]
    clip[:, :40, :32] = 100
    mask = np.indices(TRUTH[0].shape)[1] >= 40
    labels = mt.segment(clip, 2, mask=mask).labels
    assert (labels[:, ~mask] == -1).all()
    assert wrong(labels[:, mask], TRUTH[:4][:, mask]) < 0.06
