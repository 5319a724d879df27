"""The video tasks on whole scenes, as cameras give them."""

from itertools import compress

import footage
import numpy as np
import pandas as pd
from baselines.vision import activity_threshold, flow_kmeans_by_pair
from scipy import ndimage
from scores import best_overlap

from mixedstate import io
from mixedstate.models import motion_clusters
from mixedstate.models import motion_texture as mt


def frames_of(path, **options):
    return np.asarray(io.read_frames(path, **options))


def crowds(data):
    """A crowd starts to run between the frames `first` and `last`."""
    folder = data / "natural" / "events"
    events = pd.read_table(folder / "events.tsv").dropna()
    for name, first, last in events.itertuples(index=False):
        found = mt.detect_changes(folder / name).frames
        yield {"clip": name, "first": int(first), "last": int(last), "changes": found}


def disturbed(frames):
    """A clip as it is, and with each disturbance from its middle on."""
    onset = len(frames) // 2
    return {
        "as it is": frames,
        "ramp": footage.ramped(frames, onset),
        "flicker": footage.flickering(frames, onset),
        "shake": footage.moved(frames, footage.shake(len(frames), 0.7, onset)),
        "noise": footage.noisy(frames, onset),
    }


def steady(data):
    """How many changes are reported in scenes that have none."""
    paths = sorted((data / "natural" / "events").glob("steady_*"))
    paths += sorted((data / "video" / "dyntex").iterdir())
    paths += [
        data / "video/pond/pond_016_grayscale.avi",
        data / "video/other/waterfall.mpg",
    ]
    for path in paths:
        clips = disturbed(frames_of(path, stop=80))
        counts = {k: len(mt.detect_changes(clip).frames) for k, clip in clips.items()}
        yield {"clip": path.name} | counts


def scenes(data):
    """The overlap of the better of two regions with a model-labelled mask."""
    for path in sorted((data / "natural" / "scenes").glob("*.mp4")):
        frames = frames_of(path)
        mask = io.read_mask(path.with_suffix(".png"))
        row = {"scene": path.stem}
        for name, offsets in {
            "steady": None,
            "shaken": footage.shake(len(frames), 1.5),
            "panning": footage.pan(len(frames), 2.7),
        }.items():
            clip = frames
            masks = [mask] * len(frames)
            if offsets is not None:
                clip = footage.moved(frames, offsets)
                masks = footage.moved(255 * np.uint8(masks), offsets) > 127
            labels = mt.segment(clip, 2).labels
            row[name] = np.mean(list(map(best_overlap, labels, masks)))
        boxes = [central_box(~mask), central_box(mask)]
        labels = mt.segment(frames, examples=boxes).labels
        row["from boxes"] = np.mean([best_overlap(own, mask) for own in labels])
        labels = flow_kmeans_by_pair(frames, 2)
        row["flow + k-means"] = np.mean([best_overlap(own, mask) for own in labels])
        row["threshold"] = best_overlap(activity_threshold(frames), mask)
        yield row


def central_box(region, side=32):
    """A square around the pixel that lies deepest within a region."""
    depths = ndimage.distance_transform_cdt(np.pad(region, 1))[1:-1, 1:-1]
    row, col = np.unravel_index(depths.argmax(), depths.shape)
    half = min(side // 2, depths.max() - 1)
    return (col - half, row - half, 2 * half, 2 * half)


def tracks(masks, least_area=150):
    """Each object's pixels in each frame, followed by their overlap."""
    found = []
    for t, mask in enumerate(masks):
        parts, count = ndimage.label(mask)
        unclaimed = [track for track in found if t - 1 in track]
        for part in (parts == k for k in range(1, count + 1)):
            if part.sum() < least_area:
                continue
            overlaps = [(track[t - 1] & part).sum() for track in unclaimed]
            if max(overlaps, default=0) > 0:
                unclaimed.pop(np.argmax(overlaps))[t] = part
            else:
                found.append({t: part})
    return found


def highway(data):
    """How many cars have most of their pixels in one and the same layer throughout."""
    masks = np.load(data / "natural" / "highway_masks.npz")["moving"][:-1]
    cars = [track for track in tracks(masks) if len(track) >= 10]
    for count in ("auto", 3, 4, 6):
        labels = motion_clusters.segment(data / "natural/highway.mp4", count).labels
        background = np.bincount(labels.ravel()).argmax()
        layers = [
            [np.bincount(labels[t][part]).argmax() for t, part in car.items()]
            for car in cars
        ]
        yield {
            "clusters": count,
            "cars": len(cars),
            "keep a layer": sum(
                background not in own and len(set(own)) == 1 for own in layers
            ),
            "changes": sum(np.count_nonzero(np.diff(own)) for own in layers),
        }


def recognition(data):
    """Percent of `classes` that get their class, when "unknown" is an answer too."""
    labelled = np.load(data / "cases" / "classes.npz")
    classes = labelled["label"]
    clips = [labelled[f"clip_{n:02}"] for n in range(len(classes))]
    described = list(map(mt.MotionDescriptor().describe, clips))
    counts = {"forced": 0, "kept": 0}
    for scene in np.unique(labelled["scene"]):
        hidden = labelled["scene"] == scene
        trained = mt.Recognizer().fit(compress(described, ~hidden), classes[~hidden])
        distances = trained.distances(compress(described, hidden))
        is_right = trained.classes_[distances.argmin(1)] == classes[hidden]
        counts["forced"] += is_right.sum()
        counts["kept"] += (is_right & trained.is_known(distances)).sum()
    kept = 100 * counts["kept"] / counts["forced"]
    yield {"clips": "new scenes, of the right forced choices", "percent": kept}

    trained = mt.Recognizer(unknown="?").fit(described, classes)
    variants = {
        "shaken by 1 px": [
            footage.moved(clip, footage.shake(len(clip), 1, seed=seed))
            for seed, clip in enumerate(clips)
        ],
        "at CRF 32": [footage.compressed(clip, 32) for clip in clips],
        "at half size": list(map(footage.halved, clips)),
    }
    for name, own in variants.items():
        yield {"clips": name, "percent": 100 * np.mean(trained.predict(own) == classes)}

    paths = [*(data / "natural/events").glob("crowd_*"), data / "natural/highway.mp4"]
    objects = [frames_of(path, stop=8) for path in paths]
    objects += list(np.load(data / "cases" / "davis.npz")["frames"])
    rejected = 100 * np.mean(trained.predict(objects) == "?")
    yield {"clips": "no texture, rejected", "percent": rejected}
