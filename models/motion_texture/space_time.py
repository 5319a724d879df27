"""Segmentation, change detection and recognition together (section 10.8 of Crivelli et al. 2013)."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.io.frames import Frames, FrameSource, read_frames
from mixedstate.models.motion_texture.changes import Changes, Detector, Reading
from mixedstate.models.motion_texture.channels import smoothed
from mixedstate.models.motion_texture.segmentation import Segmented, segment_pairs
from mixedstate.table import Table, Tabular

if TYPE_CHECKING:
    from mixedstate.models.motion_texture.recognizer import Recognizer

_FEWEST_PIXELS = 400


class Episode(NamedTuple):
    """A stretch of frames, from `start` to `end` inclusive, in which a region holds one texture."""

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
        return Table(
            {
                name: [getattr(episode, name) for episode in self.episodes]
                for name in Episode._fields
            },
            "Regions over time",
        )


def follow_regions(
    frames: FrameSource,
    n_textures: int | Literal["auto"] = "auto",
    *,
    recognizer: "Recognizer | None" = None,
    preset: str = "default",
    engine: Any = None,
    seed: int = 0,
) -> History:
    """Segment a clip, find the changes within each region, and name what it holds between them.

    Args:
        frames: An array (time, rows, cols), a path, or an iterable of frames.
        n_textures: How many regions, or "auto".
        recognizer: A trained recogniser. Each episode gets the name that most of its pairs are given.
        preset: As for `segment` and `detect_changes`.
        engine: As for `segment`.
        seed: The same seed gives the same result.
    """
    clip = read_frames(frames)
    return history_of(
        clip,
        segment_pairs(clip, n_textures, preset=preset, engine=engine, seed=seed),
        recognizer,
        preset,
        seed,
    )


def history_of(
    clip: Frames,
    steps: Iterable[Segmented],
    recognizer: "Recognizer | None",
    preset: str,
    seed: int,
) -> History:
    """The history of regions that are already being segmented."""
    detectors: dict[int, Detector] = collections.defaultdict(
        lambda: Detector(preset, seed=seed)
    )
    readings: dict[int, list[Reading]] = collections.defaultdict(list)
    names: dict[tuple[int, int], Any] = {}
    for pair, labels, count in steps:
        for label in range(count):
            interior = (
                smoothed((labels == label).astype(np.float32), 3) > 0.95
            )  # a border belongs to neither texture
            if interior.sum() >= _FEWEST_PIXELS:
                readings[label] += detectors[label].update(pair, interior)
                if recognizer is not None and not pair.repeated:
                    names[label, pair.frame + pair.step] = _name(
                        recognizer, clip, pair[:2], interior
                    )
    changes = {
        label: Changes(readings[label] + detectors[label].finish())
        for label in sorted(detectors)
    }
    episodes = []
    for label, found in changes.items():
        if found.readings:
            starts = [found.readings[0].frame - clip.numbers.step, *found.frames]
            for start, end in zip(
                starts,
                [
                    *(frame - clip.numbers.step for frame in found.frames),
                    found.readings[-1].frame,
                ],
            ):
                votes = collections.Counter(
                    names[label, t]
                    for t in range(start + 1, end + 1)
                    if (label, t) in names
                )
                episodes.append(
                    Episode(
                        label, start, end, votes.most_common(1)[0][0] if votes else None
                    )
                )
    return History(changes, episodes)


def _name(
    recognizer: "Recognizer", clip: Frames, frames: tuple[Host, ...], region: Host
) -> Any:
    measured = dataclasses.replace(
        clip, source=lambda: ((None, frame) for frame in frames)
    )
    try:
        described = recognizer.descriptor.set_params(downscale=1).describe(
            measured, region
        )
    except DataError:  # nothing moves there
        return None
    return recognizer.predict([described]).tolist()[0]
