"""The video tasks as jobs for `io.process`: each maps a path to plain data."""

import dataclasses
import hashlib
from typing import TYPE_CHECKING, Any

import numpy as np

from mixedstate.io.files import to_json
from mixedstate.io.frames import FrameSource
from mixedstate.io.selection import Selection
from mixedstate.models.motion_texture.changes import detect_changes
from mixedstate.models.motion_texture.fitting import fit_clip, fit_pairs, settings_of
from mixedstate.models.motion_texture.measurement import Measurement

if TYPE_CHECKING:
    from mixedstate.models.motion_texture.recognizer import Recognizer


@dataclasses.dataclass(frozen=True)
class Job:
    """What all jobs have: the part of each clip to use."""

    selection: Selection = dataclasses.field(default_factory=Selection)

    @property
    def other_inputs(self) -> list[str]:
        """The files, besides the clip, on which a result depends."""
        return [self.selection.mask] if self.selection.mask else []


@dataclasses.dataclass(frozen=True)
class FitJob(Job):
    """Fits the motion-texture model, pooled or to each pair."""

    measurement: Measurement = dataclasses.field(default_factory=Measurement)
    per_frame: bool = False

    def __call__(self, path: FrameSource) -> dict[str, Any]:
        frames, mask = self.selection.frames(path), self.selection.region(path)
        if self.per_frame:
            fits = {
                "pairs": [
                    pair.to_record()
                    for pair in fit_pairs(
                        frames, mask=mask, measurement=self.measurement
                    )
                ]
            }
        else:
            fits = fit_clip(frames, mask=mask, measurement=self.measurement).to_record()
        return {**fits, "measurement": settings_of(frames, self.measurement)}


@dataclasses.dataclass(frozen=True)
class ChangesJob(Job):
    """Finds the frames at which the texture changes."""

    preset: str = "default"
    sensitivity: float = 1.0
    seed: int = 0

    def __call__(self, path: FrameSource) -> dict[str, Any]:
        frames, mask = self.selection.frames(path), self.selection.region(path)
        found = detect_changes(
            frames,
            preset=self.preset,
            mask=mask,
            sensitivity=self.sensitivity,
            seed=self.seed,
        )
        return {"frames": found.frames, "times": found.times}


@dataclasses.dataclass(frozen=True)
class DescribeJob(Job):
    """Measures a clip for training. `Described.from_record` turns the record into what `fit` takes."""

    preset: str = "default"
    seed: int = 0

    def __call__(self, path: FrameSource) -> dict[str, Any]:
        from mixedstate.models.motion_texture.recognizer import MotionDescriptor

        descriptor = MotionDescriptor(self.preset, seed=self.seed)
        return descriptor.describe(
            self.selection.frames(path), self.selection.region(path)
        ).to_record()


class RecognizeJob:
    """Ranks a recogniser's classes for a clip. The selection alone decides how frames are reduced."""

    def __init__(
        self, recognizer: "Recognizer", selection: Selection | None = None
    ) -> None:
        self._recognizer = recognizer
        selection = selection or Selection(
            **{key: recognizer.settings_[key] for key in ("downscale", "stride")}
        )
        self._describe = DescribeJob(selection, recognizer.preset, recognizer.seed)
        self.other_inputs = self._describe.other_inputs
        self._digest = hashlib.sha256(
            to_json(recognizer.to_record()).encode()
        ).hexdigest()

    def __call__(self, path: FrameSource) -> dict[str, Any]:
        from mixedstate.models.motion_texture.recognizer import Described

        (distances,) = self._recognizer.distances(
            [Described.from_record(self._describe(path))]
        )
        ranking = [
            {"class": self._recognizer.classes_.tolist()[k], "distance": distances[k]}
            for k in np.argsort(distances)
        ]
        return {
            "class": ranking[0]["class"]
            if self._recognizer.is_known(distances)
            else None,
            "ranking": ranking,
        }

    def __repr__(self) -> str:
        return f"RecognizeJob({self._digest}, {self._describe})"
