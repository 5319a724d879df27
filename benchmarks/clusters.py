"""Motion clusters on real and synthetic frames."""

import numpy as np
from baselines.vision import dis_flow, horn_schunck, mixture_labels
from scores import best_overlap, percent_wrong
from timing import first_and_warm, warm

from mixedstate.models import motion_clusters

SCENES = [motion_clusters.crossing_figures(seed=seed) for seed in range(5)]


def accuracy(data):
    """DAVIS with 2 clusters, Middlebury with 8, and five scenes of figures that cross at ±3 pixels."""
    davis = np.load(data / "cases" / "davis.npz")
    middlebury = [
        np.load(path) for path in sorted((data / "cases").glob("middlebury_*.npz"))
    ]

    def ours(preset):
        def method(frames, count):
            layers = motion_clusters.segment(frames, count, preset=preset)
            return layers.labels[0], layers.flow[0]

        return method

    methods = {"default": ours("default"), "published": ours("published")}
    methods["DIS with a Gaussian mixture"] = lambda frames, count: (
        mixture_labels(flow := dis_flow(frames), count),
        flow,
    )
    for name, method in methods.items():
        crossing = [(*method(frames, 3), truth[0]) for frames, truth in SCENES]
        yield {
            "method": name,
            "DAVIS overlap": np.mean(
                [
                    best_overlap(method(frames, 2)[0], mask)
                    for frames, mask in zip(davis["frames"], davis["mask"])
                ]
            ),
            "Middlebury error, px": np.mean(
                [
                    np.nanmean(
                        np.linalg.norm(
                            method(case["frames"], 8)[1] - case["flow"], axis=-1
                        )
                    )
                    for case in middlebury
                ]
            ),
            "figures, % wrong": np.mean(
                [percent_wrong(labels, truth) for labels, _, truth in crossing]
            ),
            "worst velocity error, px": max(
                float(np.abs(np.median(flow[truth == k], axis=0) - (u, 0)).max())
                for _, flow, truth in crossing
                for k, u in enumerate((0, 3, -3))
            ),
        }


def ablation():
    """Figure 3 of Rennie (2005), and its baseline, on the crossing figures. Motions start at ±2 pixels."""
    variants = {
        "gradient term alone": {"coherence": False, "smoothness": False},
        "with coherence": {"smoothness": False},
        "with uniform smoothness": {"contrast": None},
        "with contrast-dependent smoothness": {},
    }
    for name, settings in variants.items():
        method = motion_clusters.Published(
            velocities=((0, 0), (2, 0), (-2, 0)), **settings
        )
        yield {
            "variant": name,
            "% wrong": np.mean(
                [
                    percent_wrong(
                        motion_clusters.segment(frames, preset=method).labels, truth
                    )
                    for frames, truth in SCENES
                ]
            ),
        }
    errors = [
        percent_wrong(mixture_labels(horn_schunck(frames), 3), truth[0])
        for frames, truth in SCENES
    ]
    yield {
        "variant": "Horn–Schunck flow, then a Gaussian mixture",
        "% wrong": np.mean(errors),
    }


def speed(data):
    """Milliseconds for a 427×240 pair with 2 clusters, averaged over the DAVIS pairs."""
    pairs = np.load(data / "cases" / "davis.npz")["frames"]
    first = first_and_warm(lambda: motion_clusters.segment(pairs[0], 2), 0)[0]
    ours = (
        warm(lambda: [motion_clusters.segment(pair, 2) for pair in pairs])
        * 1e3
        / len(pairs)
    )
    theirs = (
        warm(lambda: [mixture_labels(dis_flow(pair), 2) for pair in pairs])
        * 1e3
        / len(pairs)
    )
    yield {
        "first": 1e3 * first,
        "ours": ours,
        "DIS with a Gaussian mixture": theirs,
        "ratio": ours / theirs,
    }
