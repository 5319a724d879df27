"""Segmentation, change detection and recognition together.

This follows section 10.8 of Crivelli et al. (2013).
"""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from mixedstate.arrays import Data, Host
from mixedstate.errors import DataError
from mixedstate.inference.assignment import LabelEngine
from mixedstate.io.frames import Frames, FrameSource, read_frames
from mixedstate.models.motion_texture.changes import Detector
from mixedstate.models.motion_texture.examples import Examples
from mixedstate.models.motion_texture.motion import smoothed
from mixedstate.models.motion_texture.readings import Changes, Reading, table_of
from mixedstate.models.motion_texture.segmentation import Segmented, segment_pairs
from mixedstate.models.video.pairs import Pair
from mixedstate.table import Table, Tabular

if TYPE_CHECKING:
    from mixedstate.models.motion_texture.recognizer import Recognizer
else:
    # scikit-learn is slow to import, and most calls pass no recogniser.
    Recognizer = Any

# A smaller region has too few sites at the descriptors' coarsest scale.
_FEWEST_PIXELS = 400


class Episode(NamedTuple):
    """Frames, from `start` to `end` inclusive, in which a region holds one texture."""

    region: int
    start: int
    end: int
    name: Any


@dataclasses.dataclass(frozen=True, repr=False)
class History(Tabular):
    """What happened in each region: its readings, and its episodes between changes."""

    changes: dict[int, Changes]
    episodes: list[Episode]

    def to_table(self) -> Table:
        """One row for each episode."""
        return table_of(self.episodes, Episode._fields, "Regions over time")


def follow_regions(
    frames: FrameSource,
    n_textures: int | str = "auto",
    *,
    recognizer: Recognizer | None = None,
    preset: str = "default",
    examples: Examples | None = None,
    mask: Data | None = None,
    stabilise: bool = True,
    engine: LabelEngine | None = None,
    seed: int = 0,
) -> History:
    """Segment a clip, find the changes in each region, and name what lies between them.

    Args:
        frames: An array (time, rows, cols), a path, or an iterable of frames.
        n_textures: How many regions, or "auto".
        recognizer: A trained recogniser. Each episode gets the name that most of its
            pairs are given.
        preset: "default" or "published", as for `segment` and `detect_changes`.
        examples: As for `segment`.
        mask: As for `segment`.
        stabilise: As for `segment`.
        engine: As for `segment`.
        seed: The same seed gives the same result.
    """
    clip = read_frames(frames)
    steps = segment_pairs(
        clip,
        n_textures,
        preset=preset,
        examples=examples,
        mask=mask,
        stabilise=stabilise,
        engine=engine,
        seed=seed,
    )
    return history_of(clip, steps, recognizer, preset, seed)


@dataclasses.dataclass
class _Track:
    """What is known so far of one region: its readings, and its name in each frame."""

    detector: Detector
    readings: list[Reading] = dataclasses.field(default_factory=list)
    names: dict[int, Any] = dataclasses.field(default_factory=dict)


def history_of(
    clip: Frames,
    steps: Iterable[Segmented],
    recognizer: Recognizer | None,
    preset: str,
    seed: int,
) -> History:
    """The history of regions that are already being segmented."""
    tracks: dict[int, _Track] = {}
    for pair, labels, count in steps:
        for label in range(count):
            interior = _interior(labels == label)
            if interior.sum() < _FEWEST_PIXELS:
                continue
            if label not in tracks:
                tracks[label] = _Track(Detector(preset, seed=seed))
            track = tracks[label]
            track.readings += track.detector.update(pair, interior)
            if recognizer is not None and not pair.repeated:
                name = _name(recognizer, clip, pair, interior)
                track.names[pair.frame + pair.step] = name

    changes = {}
    episodes = []
    for label, track in sorted(tracks.items()):
        changes[label] = Changes(track.readings + track.detector.finish())
        episodes += _episodes(label, changes[label], track.names, clip.numbers.step)
    return History(changes, episodes)


def _interior(region: Bool[Host, "rows cols"]) -> Bool[Host, "rows cols"]:
    """A region without about two pixels of its border, which shows both textures."""
    return smoothed(region.astype(np.float32), 3) > 0.95


def _episodes(
    label: int, changes: Changes, names: Mapping[int, Any], step: int
) -> list[Episode]:
    """The stretches between a region's changes, each with its most frequent name."""
    if not changes.readings:
        return []
    starts = [changes.readings[0].frame - step, *changes.frames]
    ends = [frame - step for frame in changes.frames] + [changes.readings[-1].frame]
    episodes = []
    for start, end in zip(starts, ends):
        frames = range(start + 1, end + 1)
        votes = collections.Counter(names[frame] for frame in frames if frame in names)
        name = max(votes, key=votes.__getitem__, default=None)
        episodes.append(Episode(label, start, end, name))
    return episodes


def _name(recognizer: Recognizer, clip: Frames, pair: Pair, region: Host) -> Any:
    """What the recogniser calls a region of a pair, or None if nothing moves there."""
    # The pair keeps the clip's format, from which the recogniser brings it to its own.
    times = (None, None) if pair.interval is None else (0.0, pair.interval)
    two_frames = dataclasses.replace(
        clip,
        source=lambda: zip(times, (pair.first, pair.second)),
        repeatable=True,
        numbers=clip.numbers[:2],
    )
    try:
        described = recognizer.describe(two_frames, region)
    except DataError:
        return None
    return recognizer.predict([described]).tolist()[0]
