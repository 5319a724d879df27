"""Labels, descriptors and fits, against what release 0.1.0 gave on the same inputs.

`data/release-0.1.0.npz` was written by running this file as a script at that release,
where `errors="model"` was the only kind and had no option.
"""

from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import mixedstate as ms
from mixedstate import inference, models
from mixedstate.models import motion_clusters
from mixedstate.models import motion_texture as mt

RECORD = Path(__file__).parent / "data" / "release-0.1.0.npz"
KINDS = ("waves", "leaves", "steam")


def clip(kind, frames=3, seed=0):
    return mt.render(kind, frames, (64, 80), seed=seed)


def showers(shape=(50, 60)):
    """A smooth field that is zero at about half of its sites."""
    noise = np.random.default_rng(0).normal(size=shape)
    cloud = ndimage.gaussian_filter(noise, 0.7)
    return np.maximum(cloud / cloud.std(), 0) ** 2


def estimates(fitted):
    """Each estimate in the first row, and its standard error in the second."""
    values = [np.ravel(fitted.params[name]) for name in fitted.stderr]
    errors = [np.ravel(error) for error in fitted.stderr.values()]
    return np.array([np.concatenate(values), np.concatenate(errors)])


def fit_waves():
    return estimates(mt.fit_clip(clip("waves"), errors="model"))


def fit_leaves():
    return estimates(mt.fit_clip(clip("leaves"), errors="model"))


def fit_rainfall():
    return estimates(inference.fit(models.Rainfall(), showers(), errors="model"))


def fit_gamma():
    model = ms.AutoModel(ms.MixedState(ms.Gamma()), ms.Lattice.within(1))
    return estimates(inference.fit(model, showers(), errors="model"))


def fit_gauges():
    line = ms.Graph.from_edges([[i, i + 1] for i in range(5)])
    return estimates(
        inference.fit(models.Rainfall(line), showers((800, 6)), errors="model")
    )


def describe_clips():
    return mt.MotionDescriptor().transform([clip(kind) for kind in KINDS])


def score_changes():
    frames = np.concatenate([clip("leaves", 12), clip("steam", 12)])
    return np.array([reading.score for reading in mt.detect_changes(frames).readings])


def label_textures():
    frames, _ = mt.render_scene(frames=8)
    return mt.segment(frames, 2).labels.astype(np.int8)


def label_layers():
    frames, _ = motion_clusters.crossing_figures(3)
    return motion_clusters.segment(frames, 3).labels.astype(np.int8)


FITS = [fit_waves, fit_leaves, fit_rainfall, fit_gamma, fit_gauges]
MEASURES = [describe_clips, score_changes]
LABELS = [label_textures, label_layers]


def released(task):
    return np.load(RECORD)[task.__name__]


@pytest.mark.parametrize("task", FITS)
def test_fits_are_unchanged(task):
    values, errors = task()
    old_values, old_errors = released(task)
    assert np.max(np.abs(values - old_values) / old_errors) < 0.1
    np.testing.assert_allclose(errors, old_errors, rtol=0.01)


@pytest.mark.parametrize("task", MEASURES)
def test_descriptors_are_unchanged(task):
    # The release's own results differ by 0.7% from one processor to another.
    np.testing.assert_allclose(task(), released(task), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("task", LABELS)
def test_labels_are_unchanged(task):
    assert np.mean(task() != released(task)) < 0.005


if __name__ == "__main__":
    results = {task.__name__: task() for task in FITS + MEASURES + LABELS}
    np.savez_compressed(RECORD, **results)
