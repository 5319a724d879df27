"""Motion clusters on real and synthetic frames."""

from functools import partial

import numpy as np
from baselines.vision import dis_flow, horn_schunck, mixture_labels
from scores import best_overlap, percent_wrong
from timing import first_and_warm, warm

from mixedstate.models import motion_clusters

SCENES = [motion_clusters.crossing_figures(seed=seed) for seed in range(5)]
# The true velocity of each label in those scenes, as (right, down).
VELOCITIES = ((0, 0), (3, 0), (-3, 0))


def our_layers(frames, count, preset):
    """The labels and the flow of the first pair of frames."""
    layers = motion_clusters.segment(frames, count, preset=preset)
    return layers.labels[0], layers.flow[0]


def dis_layers(frames, count):
    """The same from the baseline, which clusters dense optical flow."""
    flow = dis_flow(frames)
    return mixture_labels(flow, count), flow


def davis_overlap(method, davis):
    overlaps = []
    for frames, mask in zip(davis["frames"], davis["mask"]):
        labels, _ = method(frames, 2)
        overlaps.append(best_overlap(labels, mask))
    return np.mean(overlaps)


def middlebury_error(method, cases):
    """The mean end-point error, over the pixels whose true flow is known."""
    errors = []
    for case in cases:
        _, flow = method(case["frames"], 8)
        distances = np.linalg.norm(flow - case["flow"], axis=-1)
        errors.append(np.nanmean(distances))
    return np.mean(errors)


def crossing_errors(method):
    """The mean percent of wrong labels, and the worst error of a figure's velocity."""
    wrong = []
    velocity_errors = []
    for frames, truth in SCENES:
        labels, flow = method(frames, 3)
        wrong.append(percent_wrong(labels, truth[0]))
        for label, velocity in enumerate(VELOCITIES):
            estimate = np.median(flow[truth[0] == label], axis=0)
            velocity_errors.append(float(np.abs(estimate - velocity).max()))
    return np.mean(wrong), max(velocity_errors)


def accuracy(data):
    """DAVIS with 2 clusters, Middlebury with 8, and five synthetic scenes.

    In those, two figures cross at ±3 pixels.
    """
    cases = data / "cases"
    davis = np.load(cases / "davis.npz")
    middlebury = [np.load(path) for path in sorted(cases.glob("middlebury_*.npz"))]
    methods = {
        "default": partial(our_layers, preset="default"),
        "published": partial(our_layers, preset="published"),
        "DIS with a Gaussian mixture": dis_layers,
    }
    for name, method in methods.items():
        wrong, velocity_error = crossing_errors(method)
        yield {
            "method": name,
            "DAVIS overlap": davis_overlap(method, davis),
            "Middlebury error, px": middlebury_error(method, middlebury),
            "figures, % wrong": wrong,
            "worst velocity error, px": velocity_error,
        }


def ablation():
    """Figure 3 of Rennie (2005), and its baseline, on the crossing figures.

    Motions start at ±2 pixels.
    """
    starts = ((0, 0), (2, 0), (-2, 0))
    variants = {
        "gradient term alone": {"coherence": False, "smoothness": False},
        "with coherence": {"smoothness": False},
        "with uniform smoothness": {"contrast": None},
        "with contrast-dependent smoothness": {},
    }
    for name, settings in variants.items():
        preset = motion_clusters.Published(velocities=starts, **settings)
        wrong = []
        for frames, truth in SCENES:
            labels = motion_clusters.segment(frames, preset=preset).labels
            wrong.append(percent_wrong(labels, truth))
        yield {"variant": name, "% wrong": np.mean(wrong)}

    wrong = []
    for frames, truth in SCENES:
        labels = mixture_labels(horn_schunck(frames), 3)
        wrong.append(percent_wrong(labels, truth[0]))
    yield {
        "variant": "Horn–Schunck flow, then a Gaussian mixture",
        "% wrong": np.mean(wrong),
    }


def speed(data):
    """Milliseconds for a 427×240 pair with 2 clusters, as a mean over DAVIS's pairs."""
    pairs = np.load(data / "cases" / "davis.npz")["frames"]

    def run_ours():
        return [motion_clusters.segment(pair, 2) for pair in pairs]

    def run_baseline():
        return [mixture_labels(dis_flow(pair), 2) for pair in pairs]

    first, _ = first_and_warm(partial(motion_clusters.segment, pairs[0], 2), 0)
    ours = 1e3 * warm(run_ours) / len(pairs)
    theirs = 1e3 * warm(run_baseline) / len(pairs)
    yield {
        "first": 1e3 * first,
        "ours": ours,
        "DIS with a Gaussian mixture": theirs,
        "ratio": ours / theirs,
    }
