"""Segmentation, recognition and change detection on real video."""

import itertools
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
from baselines.vision import flow_kmeans, flow_kmeans_by_pair, lbp_top
from matplotlib.figure import Figure
from scores import best_overlap, percent_wrong
from subjects import KEY, ROWS
from threadpoolctl import threadpool_limits
from timing import warm

import mixedstate as ms
from mixedstate import inference, io, models
from mixedstate.models import motion_texture as mt

PRESETS = ("default", "published")


def our_labels(frames, count, preset):
    return mt.segment(frames, count, preset=preset).labels


def mean_percent_wrong(method, case):
    """A method's mean error over the clips of a case, given each number of textures."""
    wrong = []
    for frames, truth in zip(case["frames"], case["labels"]):
        count = int(truth.max()) + 1
        wrong.append(percent_wrong(method(frames, count), truth))
    return np.mean(wrong)


def segmentation(data):
    """Percent of wrong pixels, and the overlap with the pond's water."""
    names = ("textures_2", "textures_3", "textures_moving")
    cases = {name: np.load(data / "cases" / f"{name}.npz") for name in names}
    pond = np.asarray(io.read_frames(data / "video/pond/pond_016_grayscale.avi"))
    # The mask is four times as large as the frames.
    water = io.read_mask(data / "video/pond/pond_016_mask.png")[2::4, 2::4]
    methods = {
        "default": partial(our_labels, preset="default"),
        "published": partial(our_labels, preset="published"),
        "flow + k-means": flow_kmeans_by_pair,
    }
    for method_name, method in methods.items():
        row = {"method": method_name}
        for case_name, case in cases.items():
            row[case_name] = mean_percent_wrong(method, case)
        overlaps = [best_overlap(labels, water) for labels in method(pond, 2)]
        row["pond"] = np.mean(overlaps)
        yield row


def plain_gaussian():
    """The motion texture without its atom, and so without the terms a and d."""
    mixed = models.MotionTexture()
    terms = [term for term in mixed.terms if term.name.startswith(("b", "c", "h"))]
    return ms.AutoModel(ms.Gaussian(), mixed.graph, terms)


def simulated():
    """Percent wrong for a disc of one published texture within another.

    Each pair is tried both ways round, with its parameters unknown. The last column is
    the paper's ablation: the default with a plain Gaussian field.
    """
    rows, cols = np.indices((128, 128))
    disc = np.hypot(rows - 64, cols - 64) < 40
    fields = {}
    for seed, (name, values) in enumerate(ROWS.items()):
        model = models.MotionTexture(*values)
        fields[name] = inference.sample(jax.random.key(seed), model, disc.shape)
    variants = {
        "default": {},
        "published": {"preset": "published"},
        "published, true log Z": {"preset": mt.Energy("joint", 0.4, 20)},
        "plain Gaussian": {"template": plain_gaussian()},
    }

    def errors(pairs):
        maps = []
        for first, second in pairs:
            maps.append(np.where(disc, fields[first], fields[second]))
            maps.append(np.where(disc, fields[second], fields[first]))
        row = {}
        for variant, options in variants.items():
            found = [mt.segment_fields(x, 2, **options).labels[0] for x in maps]
            row[variant] = np.mean([percent_wrong(labels, disc) for labels in found])
        return row

    for pair in (
        ("Grass", "Leaves"),
        ("Ocean", "Steam"),
        ("Front tree", "Back tree"),
        ("Steam", "Back tree"),
    ):
        yield {"pair": " / ".join(pair), **errors([pair])}
    yield {"pair": "all 15 pairs", **errors(itertools.combinations(ROWS, 2))}


def our_classes(train, classes, test, preset):
    return mt.Recognizer(preset).fit(train, classes).predict(test)


def nearest_classes(train, classes, test):
    """The class of the training descriptor that is nearest in the L1 norm."""
    distances = np.abs(np.array(test)[:, None] - train).sum(axis=-1)
    return np.asarray(classes)[distances.argmin(axis=1)]


def percent_identified(classify, train, test):
    """How many test clips are traced to their source. Each source has four, in turn."""
    sources = np.arange(len(train))
    answers = classify(train, sources, test)
    return 100 * np.mean(answers == np.repeat(sources, 4))


def percent_classified(classify, descriptors, classes, scenes):
    """How many clips get their class, when each scene in turn is left out."""
    right = []
    for scene in np.unique(scenes):
        held_out = scenes == scene
        train = list(itertools.compress(descriptors, ~held_out))
        test = list(itertools.compress(descriptors, held_out))
        answers = classify(train, classes[~held_out], test)
        right.extend(answers == classes[held_out])
    return 100 * np.mean(right)


def recognition(data):
    """Percent right. Dimmed clips have half the contrast and are 40 levels brighter."""
    identification = np.load(data / "cases" / "identification.npz")
    train_clips = identification["train"]
    test_clips = identification["test"].reshape(-1, *train_clips.shape[1:])
    dimmed_clips = np.uint8(np.rint(test_clips / 2 + 40))

    labelled = np.load(data / "cases" / "classes.npz")
    classes = labelled["label"]
    scenes = labelled["scene"]
    labelled_clips = [labelled[f"clip_{n:02}"] for n in range(len(classes))]

    # A method is a function that describes a clip, and one that classifies descriptors.
    methods = {}
    for preset in PRESETS:
        descriptor = mt.MotionDescriptor(preset)
        methods[preset] = (descriptor.describe, partial(our_classes, preset=preset))
    methods["LBP-TOP"] = (lbp_top, nearest_classes)

    for name, (describe, classify) in methods.items():
        train = [describe(clip) for clip in train_clips]
        test = [describe(clip) for clip in test_clips]
        dimmed = [describe(clip) for clip in dimmed_clips]
        descriptors = [describe(clip) for clip in labelled_clips]
        yield {
            "method": name,
            "identification": percent_identified(classify, train, test),
            "dimmed": percent_identified(classify, train, dimmed),
            "classes": percent_classified(classify, descriptors, classes, scenes),
        }


def is_right(found, kind, true_frame):
    """Whether the frames found are exactly a clip's changes, to within two frames."""
    if kind == "none":
        return len(found) == 0
    return len(found) == 1 and abs(found[0] - true_frame) <= 2


def changes(data):
    """Percent of clips with exactly the right answer, to within two frames."""
    case = np.load(data / "cases" / "changes.npz")
    for preset in PRESETS:
        right = {"none": [], "cut": [], "speed": []}
        for frames, kind, true_frame in zip(case["frames"], case["kind"], case["at"]):
            found = mt.detect_changes(frames, preset=preset).frames
            right[kind].append(is_right(found, kind, true_frame))
        percents = {kind: 100 * np.mean(answers) for kind, answers in right.items()}
        yield {"method": preset, **percents}


def stability(data):
    """Figure 5 of Crivelli et al. (2013).

    Each of 40 pairs' models is compared with the first of its own clip and of another.
    The table holds median divergences per site; the curves are saved as
    build/stability.png.
    """
    n_pairs = 40
    fitted = []
    # Where each clip's models start in that list.
    start = {}
    for name in ("seawave", "straw"):
        start[name] = len(fitted)
        frames = io.read_frames(data / f"video/dyntex/{name}.avi", stop=n_pairs + 1)
        fitted += [pair.fit.model for pair in mt.fit_pairs(frames)]
    engine = inference.Simulation(sweeps=300)
    matrix = inference.divergence_matrix(KEY, fitted, (64, 64), engine=engine).value

    figure = Figure((9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    later_pairs = np.arange(1, n_pairs)
    for name, other, ax in (("seawave", "straw", left), ("straw", "seawave", right)):
        columns = start[name] + later_pairs
        from_own = matrix[start[name], columns]
        from_other = matrix[start[other], columns]
        ax.plot(later_pairs, from_own, "-", label=f"from {name}")
        ax.plot(later_pairs, from_other, "--", label=f"from {other}")
        ax.set(title=name, xlabel="pair", ylabel="divergence per site")
        ax.legend(frameon=False)
        yield {
            "clip": name,
            "from its own": np.median(from_own),
            "from the other": np.median(from_other),
            "% nearer its own": 100 * np.mean(from_own < from_other),
        }
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/stability.png", dpi=90)


def speed(data):
    """Milliseconds a pair for two textures in 320×240 video, after the first pair."""
    frames = np.asarray(io.read_frames(data / "video/other/waterfall.mpg", stop=80))

    def seconds_a_pair():
        steps = mt.segment_pairs(frames, 2)
        next(steps)
        began = time.perf_counter()
        n_pairs = sum(1 for _ in steps)
        return (time.perf_counter() - began) / n_pairs

    def ten_baseline_pairs():
        return [flow_kmeans(frames[t : t + 2], 2) for t in range(10)]

    # The first pass compiles.
    seconds_a_pair()
    ours = seconds_a_pair()
    theirs = warm(ten_baseline_pairs) / 10
    yield {
        "ours": 1e3 * ours,
        "flow + k-means": 1e3 * theirs,
        "pairs a second": 1 / ours,
    }


def busy_machine():
    """Seconds to segment a small clip while other processes fill every core."""
    frames, _ = mt.render_scene()
    segment = partial(mt.segment, frames)
    segment()
    spin = [sys.executable, "-c", "while True: pass"]
    others = [subprocess.Popen(spin) for _ in range(os.cpu_count())]
    try:
        default = warm(segment, 10)
        with threadpool_limits(1, "blas"):
            one_thread = warm(segment, 10)
    finally:
        for other in others:
            other.kill()
    yield {"default": default, "one BLAS thread": one_thread, "×": default / one_thread}


def many_clips():
    """Seconds to train a recogniser on measured clips, and to name 50."""
    rng = np.random.default_rng(0)
    example = mt.MotionDescriptor().describe(mt.render("waves", frames=3))

    for count in (50, 500, 5000):
        classes = np.arange(count) % 10
        vectors = rng.normal(
            classes[:, None], size=(count, len(example.observed.vector))
        )
        clips = [
            example._replace(observed=example.observed._replace(vector=vector))
            for vector in vectors
        ]
        train = partial(mt.Recognizer().fit, clips, classes)
        yield {
            "clips": count,
            "train": warm(train),
            "name 50": warm(partial(train().predict, clips[:50])),
        }
