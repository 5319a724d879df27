"""The video tasks as jobs for `io.process`: each maps a path to plain data."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.io.files import PathLike, to_json
from mixedstate.io.frames import Frames, FrameSource
from mixedstate.io.saved import load_measurement
from mixedstate.io.selection import Selection
from mixedstate.models.motion_texture.changes import watch
from mixedstate.models.motion_texture.comparability import measurement_in, settings_of
from mixedstate.models.motion_texture.fitting import fit_clip, fit_pairs
from mixedstate.models.motion_texture.measurement import Measurement
from mixedstate.models.motion_texture.readings import Changes, Reading
from mixedstate.models.motion_texture.settings import ChangeSettings
from mixedstate.models.video.format import Format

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
    """Fits the motion-texture model, pooled or to each pair.

    With `format`, every clip is first brought to that size and frame rate.
    """

    measurement: Measurement = dataclasses.field(default_factory=Measurement)
    per_frame: bool = False
    stabilise: bool = True
    format: Format | None = None

    def measuring_like(self, model: PathLike) -> "FitJob":
        """The job whose fits can be compared with a saved model."""
        saved = load_measurement(model)
        if saved is None or "downscale" not in saved:
            raise DataError(f"{model}: this does not record how a video was measured")
        return dataclasses.replace(
            self,
            measurement=measurement_in(saved),
            stabilise=self.stabilise and saved.get("stabilise", True),
            format=Format.from_record(saved),
        )

    def inputs(self, path: FrameSource) -> tuple[Frames, Host | None]:
        """The frames of a clip as they are to be fitted, and their mask."""
        frames = self.selection.frames(path)
        mask = self.selection.region(path)
        if self.format is None:
            return frames, mask
        return self.format.applied_to(frames), self.format.resized_mask(mask, frames)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that `fit_clip` and its like take from the job."""
        return {"measurement": self.measurement, "stabilise": self.stabilise}

    def settings(self, frames: Frames) -> dict[str, Any]:
        """What is saved with a fit to those frames."""
        return settings_of(frames, self.measurement, self.stabilise)

    def __call__(self, path: FrameSource) -> dict[str, Any]:
        frames, mask = self.inputs(path)
        fits: dict[str, Any]
        if self.per_frame:
            pairs = fit_pairs(frames, mask=mask, **self.options)
            fits = {"pairs": [pair.to_record() for pair in pairs]}
        else:
            fits = fit_clip(frames, mask=mask, **self.options).to_record()
        return {**fits, "measurement": self.settings(frames)}


@dataclasses.dataclass(frozen=True)
class ChangesJob(Job):
    """Finds the frames at which the texture changes."""

    preset: str | ChangeSettings = "default"
    sensitivity: float | int = 1.0
    seed: int = 0
    stabilise: bool = True

    def readings(self, frames: Frames, mask: Host | None) -> Iterator[Reading]:
        """Those of some frames, as they come."""
        return watch(
            frames,
            preset=self.preset,
            mask=mask,
            sensitivity=self.sensitivity,
            stabilise=self.stabilise,
            seed=self.seed,
        )

    def __call__(self, path: FrameSource) -> dict[str, Any]:
        frames = self.selection.frames(path)
        readings = self.readings(frames, self.selection.region(path))
        return Changes([each for each in readings if each.change]).to_record()


@dataclasses.dataclass(frozen=True)
class DescribeJob(Job):
    """Measures a clip for training. `Described.from_record` reads its record."""

    preset: str = "default"
    seed: int = 0
    stabilise: bool = True

    def __call__(self, path: FrameSource) -> dict[str, Any]:
        from mixedstate.models.motion_texture.transformer import MotionDescriptor

        frames = self.selection.frames(path)
        mask = self.selection.region(path)
        descriptor = MotionDescriptor(
            self.preset, seed=self.seed, stabilise=self.stabilise
        )
        return descriptor.describe(frames, mask).to_record()


class RecognizeJob:
    """Ranks a recogniser's classes for a clip.

    The selected frames are brought to the size and rate of its training clips. With
    `choose`, the answer is always a class.
    """

    def __init__(
        self,
        recognizer: Recognizer,
        selection: Selection | None = None,
        *,
        choose: bool = False,
    ) -> None:
        self._recognizer = recognizer
        self._choose = choose
        self._selection = selection or Selection()
        self.other_inputs = Job(self._selection).other_inputs
        # The job's repr identifies its results, so it depends on all that was learned.
        learned = to_json(recognizer.to_record())
        self._digest = hashlib.sha256(learned.encode()).hexdigest()

    def __call__(self, path: FrameSource) -> dict[str, Any]:
        frames = self._selection.frames(path)
        described = self._recognizer.describe(frames, self._selection.region(path))
        (distances,) = self._recognizer.distances([described])
        names = self._recognizer.classes_.tolist()
        order = np.argsort(distances)
        ranking = [{"class": names[k], "distance": distances[k]} for k in order]
        if self._choose or self._recognizer.is_known(distances):
            return {"class": names[order[0]], "ranking": ranking}
        return {"class": None, "ranking": ranking}

    def __repr__(self) -> str:
        return f"RecognizeJob({self._digest}, {self._selection}, choose={self._choose})"
