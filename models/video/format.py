"""The size and the frame rate of a clip, and bringing another clip to them."""

import dataclasses
import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Shaped

from mixedstate.arrays import Data, Host
from mixedstate.io.frames import Frames, Timed, block_means, read_frames
from mixedstate.models.video.pairs import Pairing, usual_interval

# Sizes, rates and aspect ratios within this factor of each other are the same.
_SAME = 1.04
# Clips share a size or a rate if all are within this factor of their median.
_SHARED = 1.25


def _within(first: float | None, second: float | None, factor: float = _SAME) -> bool:
    if first is None or second is None:
        return False
    return 1 / factor < first / second < factor


@dataclasses.dataclass(frozen=True)
class Format:
    """The units of motion: what a pixel and a frame stand for.

    Attributes:
        downscale: How many times the frames were reduced.
        stride: How many frames of the source make one step.
        size: Their rows and columns, if they are known and show the whole picture.
        rate: The steps in a second, if the source has times.
    """

    downscale: int
    stride: int
    size: tuple[int, int] | None = None
    rate: float | None = None

    @classmethod
    def of(cls, frames: Frames) -> "Format":
        """That of a clip's start. One that can be read only once is left unread."""
        size = None
        rate = None
        if frames.repeatable:
            opening = list(itertools.islice(frames.timed(), Pairing.window + 2))
            times = [time for time, _ in opening if time is not None]
            intervals = [step for step in np.diff(times).tolist() if step > 0]
            if intervals:
                rate = round(1 / (usual_interval(intervals) * frames.time_scale), 3)
            if opening and not frames.cropped:
                size = opening[0][1].shape
        return cls(frames.downscale, frames.numbers.step, size, rate)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Format":
        """From saved settings, which need not have a size or a rate."""
        size = record.get("size")
        if size is not None:
            rows, cols = size
            size = (rows, cols)
        return cls(record["downscale"], record["stride"], size, record.get("rate"))

    def to_record(self) -> dict[str, Any]:
        """As plain data."""
        size = None if self.size is None else list(self.size)
        return {**dataclasses.asdict(self), "size": size}

    @classmethod
    def shared_by(cls, formats: Sequence["Format"]) -> "Format":
        """The first of several formats, with the size and the rate that all share."""
        sizes = sorted(own.size for own in formats if own.size is not None)
        size = None
        if len(sizes) == len(formats):
            middle = sizes[len(sizes) // 2]
            ratios = np.divide(sizes, middle)
            if np.abs(np.log(ratios)).max() < np.log(_SHARED):
                size = middle
        rates = [own.rate for own in formats if own.rate is not None]
        rate = statistics.median_low(rates) if rates else None
        if not all(_within(own.rate, rate, _SHARED) for own in formats):
            rate = None
        return dataclasses.replace(formats[0], size=size, rate=rate)

    def has_rate_of(self, other: "Format") -> bool:
        """Whether both rates are known, and the same."""
        return _within(self.rate, other.rate)

    def reduction_of(self, shape: tuple[int, ...]) -> float | None:
        """How many times larger a picture is, if it has these proportions."""
        if self.size is None:
            return None
        down, across = np.divide(shape, self.size).tolist()
        return float(across) if _within(down, across) else None

    def applied_to(self, frames: Frames) -> Frames:
        """A clip at this size and rate; or, where either is unknown, reduced alike."""
        own = Format.of(frames)
        steps = self.stride / own.stride
        if self.rate is not None and own.rate is not None:
            steps = 1.0 if self.has_rate_of(own) else own.rate / self.rate
        # Whole steps are made by skipping frames, and the rest by scaling the motion.
        stride = max(min(round(steps), len(frames.numbers) - 1), 1)
        kept = read_frames(frames, stride=stride)

        def source() -> Iterator[Timed]:
            return ((time, self.resized(frame, frames)) for time, frame in kept.timed())

        return dataclasses.replace(
            kept,
            source=source,
            downscale=self.downscale,
            masked=self.resized_mask(frames.masked, frames),
            time_scale=frames.time_scale * steps / stride,
        )

    def resized(
        self, picture: Shaped[Host, "_ _"], clip: Frames
    ) -> Shaped[Host, "rows cols"]:
        """A frame of a clip, or a picture of that shape, at this size."""
        reduction = None if clip.cropped else self.reduction_of(picture.shape)
        if reduction is None:
            reduction = self.downscale / clip.downscale
        side = max(round(reduction), 1)
        if _within(reduction, float(side)):
            return block_means(picture, side, clip.name)

        from PIL import Image

        rows, cols = (max(round(length / reduction), 1) for length in picture.shape)
        method = Image.Resampling.BOX if reduction > 1 else Image.Resampling.LANCZOS
        image = Image.fromarray(picture.astype(np.float32))
        return np.asarray(image.resize((cols, rows), method))

    def resized_mask(self, mask: Data | None, clip: Frames) -> Host | None:
        """The same for any mask."""
        if mask is None:
            return None
        return self.resized(np.asarray(mask, bool).astype(np.float32), clip) > 0.5
