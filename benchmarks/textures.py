"""Segmentation, recognition and change detection on real video."""

import itertools
import time
from pathlib import Path

import jax
import numpy as np
from baselines.vision import flow_kmeans, lbp_top
from matplotlib.figure import Figure
from scores import best_overlap, percent_wrong
from subjects import KEY, ROWS
from timing import warm

import mixedstate as ms
from mixedstate import inference, io, models
from mixedstate.models import motion_texture as mt


def segmentation(data):
    """Percent of wrong pixels, and the overlap with the pond's water."""
    cases = {
        name: np.load(data / "cases" / f"textures_{name}.npz")
        for name in ("2", "3", "moving")
    }
    pond, water = (
        np.asarray(io.read_frames(data / "video/pond/pond_016_grayscale.avi")),
        io.read_mask(data / "video/pond/pond_016_mask.png")[2::4, 2::4],
    )
    methods = {
        preset: lambda frames, n, preset=preset: (
            mt.segment(frames, n, preset=preset).labels
        )
        for preset in ("default", "published")
    }
    methods["flow + k-means"] = lambda frames, n: np.array(
        [flow_kmeans(frames[t : t + 2], n) for t in range(len(frames) - 1)]
    )
    for name, method in methods.items():
        errors = {
            f"textures_{key}": np.mean(
                [
                    percent_wrong(method(frames, int(truth.max()) + 1), truth)
                    for frames, truth in zip(case["frames"], case["labels"])
                ]
            )
            for key, case in cases.items()
        }
        yield {
            "method": name,
            **errors,
            "pond": np.mean(
                [best_overlap(labels, water) for labels in method(pond, 2)]
            ),
        }


def simulated():
    """Percent wrong for a disc of one published texture within another, both ways round, parameters unknown.

    The last column is the paper's ablation: the default with a plain Gaussian field.
    """
    disc, mixed = np.hypot(*(np.indices((128, 128)) - 64)) < 40, models.MotionTexture()
    plain = ms.AutoModel(
        ms.Gaussian(),
        mixed.graph,
        [term for term in mixed.terms if term.name[0] in "bch"],
    )
    fields = {
        name: inference.sample(
            jax.random.key(n), models.MotionTexture(*row), disc.shape
        )
        for n, (name, row) in enumerate(ROWS.items())
    }
    variants = {
        "default": {},
        "published": {"preset": "published"},
        "published, true log Z": {"preset": mt.Energy("joint", 0.4, 20)},
        "plain Gaussian": {"template": plain},
    }

    def errors(pairs):
        maps = [
            np.where(disc, fields[a], fields[b])
            for pair in pairs
            for a, b in (pair, pair[::-1])
        ]
        return {
            name: np.mean(
                [
                    percent_wrong(mt.segment_fields(x, 2, **options).labels[0], disc)
                    for x in maps
                ]
            )
            for name, options in variants.items()
        }

    for pair in (
        ("Grass", "Leaves"),
        ("Ocean", "Steam"),
        ("Front tree", "Back tree"),
        ("Steam", "Back tree"),
    ):
        yield {"pair": " / ".join(pair), **errors([pair])}
    yield {"pair": "all 15 pairs", **errors(itertools.combinations(ROWS, 2))}


def recognition(data):
    """Percent right. The dimmed clips have half the contrast and are 40 levels brighter."""
    identification, classes = (
        np.load(data / "cases" / f"{name}.npz")
        for name in ("identification", "classes")
    )
    test = identification["test"].reshape(-1, *identification["train"].shape[1:])
    groups = [
        identification["train"],
        test,
        np.uint8(np.rint(test / 2 + 40)),
        [classes[f"clip_{n:02}"] for n in range(len(classes["label"]))],
    ]

    def ours(preset):
        return (
            mt.MotionDescriptor(preset).describe,
            lambda train, names, clips: (
                mt.Recognizer(preset).fit(train, names).predict(clips)
            ),
        )

    def nearest(train, names, clips):
        return np.asarray(names)[
            np.abs(np.array(clips)[:, None] - train).sum(-1).argmin(1)
        ]

    for name, (describe, classify) in {
        "default": ours("default"),
        "published": ours("published"),
        "LBP-TOP": (lbp_top, nearest),
    }.items():
        train, plain, dimmed, clips = (
            [describe(clip) for clip in group] for group in groups
        )
        sources, right = np.arange(len(train)), []
        for scene in np.unique(classes["scene"]):
            out = classes["scene"] == scene
            kept, held = (
                list(itertools.compress(clips, flags)) for flags in (~out, out)
            )
            right += list(
                classify(kept, classes["label"][~out], held) == classes["label"][out]
            )
        scores = [
            100 * np.mean(classify(train, sources, group) == np.repeat(sources, 4))
            for group in (plain, dimmed)
        ]
        yield {
            "method": name,
            "identification": scores[0],
            "dimmed": scores[1],
            "classes": 100 * np.mean(right),
        }


def changes(data):
    """Percent of clips with exactly the right answer, to within two frames."""
    case = np.load(data / "cases" / "changes.npz")
    for preset in ("default", "published"):
        found = [
            mt.detect_changes(frames, preset=preset).frames for frames in case["frames"]
        ]
        right = np.array(
            [
                not f if kind == "none" else len(f) == 1 and abs(f[0] - at) <= 2
                for f, kind, at in zip(found, case["kind"], case["at"])
            ]
        )
        yield {
            "method": preset,
            **{
                kind: 100 * right[case["kind"] == kind].mean()
                for kind in ("none", "cut", "speed")
            },
        }


def stability(data):
    """Figure 5 of Crivelli et al. (2013): each of 40 pairs' models against the first of its own clip and of another.

    The table holds median divergences per site; the curves are saved as build/stability.png.
    """
    names, figure = ("seawave", "straw"), Figure((9, 3.2), layout="constrained")
    clips = [
        [
            pair.fit.model
            for pair in mt.fit_pairs(
                io.read_frames(data / f"video/dyntex/{name}.avi", stop=41)
            )
        ]
        for name in names
    ]
    matrix = inference.divergence_matrix(
        KEY, clips[0] + clips[1], (64, 64), engine=inference.Simulation(sweeps=300)
    ).value
    for n, (name, ax) in enumerate(zip(names, figure.subplots(1, 2, sharey=True))):
        own, other = (matrix[40 * k, 40 * n + 1 : 40 * n + 40] for k in (n, 1 - n))
        ax.plot(range(1, 40), own, "-", label=f"from {name}")
        ax.plot(range(1, 40), other, "--", label=f"from {names[1 - n]}")
        ax.set(title=name, xlabel="pair", ylabel="divergence per site")
        ax.legend(frameon=False)
        yield {
            "clip": name,
            "from its own": np.median(own),
            "from the other": np.median(other),
            "% nearer its own": 100 * np.mean(own < other),
        }
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/stability.png", dpi=90)


def speed(data):
    """Milliseconds a pair for two textures in 320×240 video, after the first pair."""
    frames = np.asarray(io.read_frames(data / "video/other/waterfall.mpg", stop=80))

    def ours():
        steps = mt.segment_pairs(frames, 2)
        next(steps)
        began = time.perf_counter()
        return sum(1 for _ in steps), time.perf_counter() - began

    ours()
    pairs, spent = ours()
    theirs = warm(lambda: [flow_kmeans(frames[t : t + 2], 2) for t in range(10)]) / 10
    yield {
        "ours": 1e3 * spent / pairs,
        "flow + k-means": 1e3 * theirs,
        "pairs a second": pairs / spent,
    }
