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
from mixedstate.models.motion_texture.settings import ChangeSettings

if TYPE_CHECKING:
    from mixedstate.models.motion_texture.recognizer import Recognizer
else:
    # scikit-learn is slow to import, so only the jobs that need it do so.
    Recognizer = Any


@dataclasses.dataclass(frozen=True)
class Job:
    """What all jobs have: the part of each clip to use."""

    selection: Selection = dataclasses.field(default_factory=Selection)

    @property
    def other_inputs(self) -> list[str]:
        """The files, besides the clip, on which a result depends."""
        if self.selection.mask:
            return [self.selection.mask]
        return []


@dataclasses.dataclass(frozen=True)
class FitJob(Job):
    """Fits the motion-texture model, pooled or to each pair."""

    measurement: Measurement = dataclasses.field(default_factory=Measurement)
    per_frame: bool = False

    def __call__(self, path: FrameSource) -> dict[str, Any]:
        frames = self.selection.frames(path)
        mask = self.selection.region(path)
        fits: dict[str, Any]
        if self.per_frame:
            pairs = fit_pairs(frames, mask=mask, measurement=self.measurement)
            fits = {"pairs": [pair.to_record() for pair in pairs]}
        else:
            fits = fit_clip(frames, mask=mask, measurement=self.measurement).to_record()
        return {**fits, "measurement": settings_of(frames, self.measurement)}


@dataclasses.dataclass(frozen=True)
class ChangesJob(Job):
    """Finds the frames at which the texture changes."""

    preset: str | ChangeSettings = "default"
    sensitivity: float | int = 1.0
    seed: int = 0

    def __call__(self, path: FrameSource) -> dict[str, Any]:
        frames = self.selection.frames(path)
        mask = self.selection.region(path)
        found = detect_changes(
            frames,
            preset=self.preset,
            mask=mask,
            sensitivity=self.sensitivity,
            seed=self.seed,
        )
        return found.to_record()


@dataclasses.dataclass(frozen=True)
class DescribeJob(Job):
    """Measures a clip for training. `Described.from_record` reads its record."""

    preset: str = "default"
    seed: int = 0

    def __call__(self, path: FrameSource) -> dict[str, Any]:
        from mixedstate.models.motion_texture.transformer import MotionDescriptor

        frames = self.selection.frames(path)
        mask = self.selection.region(path)
        descriptor = MotionDescriptor(self.preset, seed=self.seed)
        return descriptor.describe(frames, mask).to_record()


class RecognizeJob:
    """Ranks a recogniser's classes for a clip.

    The selection alone decides how frames are reduced. By default it is the one that
    the recogniser was trained with. With `choose`, the answer is always a class.
    """

    def __init__(
        self,
        recognizer: Recognizer,
        selection: Selection | None = None,
        *,
        choose: bool = False,
    ) -> None:
        if selection is None:
            trained = recognizer.settings_
            selection = Selection(
                downscale=trained["downscale"], stride=trained["stride"]
            )
        self._recognizer = recognizer
        self._choose = choose
        self._describe = DescribeJob(selection, recognizer.preset, recognizer.seed)
        self.other_inputs = self._describe.other_inputs
        # The job's repr identifies its results, so it depends on all that was learned.
        learned = to_json(recognizer.to_record())
        self._digest = hashlib.sha256(learned.encode()).hexdigest()

    def __call__(self, path: FrameSource) -> dict[str, Any]:
        from mixedstate.models.motion_texture.transformer import Described

        described = Described.from_record(self._describe(path))
        (distances,) = self._recognizer.distances([described])
        names = self._recognizer.classes_.tolist()
        order = np.argsort(distances)
        ranking = [{"class": names[k], "distance": distances[k]} for k in order]
        if self._choose or self._recognizer.is_known(distances):
            return {"class": names[order[0]], "ranking": ranking}
        return {"class": None, "ranking": ranking}

    def __repr__(self) -> str:
        return f"RecognizeJob({self._digest}, {self._describe}, choose={self._choose})"
