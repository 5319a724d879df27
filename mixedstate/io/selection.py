"""Which files are clips, and which part of each clip to use."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool

from mixedstate.arrays import Data, Host, Shape
from mixedstate.errors import DataError
from mixedstate.io import images, tiff
from mixedstate.io.fields import holds_fields, read_field
from mixedstate.io.files import VIDEOS, PathLike
from mixedstate.io.frames import (
    ARRAYS,
    Frames,
    FrameSource,
    Rectangle,
    block_means,
    crop,
    read_frames,
)
from mixedstate.io.picking import Pick
from mixedstate.io.stills import natural_order, stills_among

Clip: TypeAlias = str | list[str]
"""The path of a clip, or the paths of the stills that are its frames."""


@dataclasses.dataclass(frozen=True)
class Selection:
    """A part of a clip, as one value that can be applied to many files.

    Attributes:
        downscale: Average blocks of this many pixels each way.
        roi: Keep only (left, top, width, height), in pixels before downscaling.
        start: The first frame to keep.
        stop: The frame to stop before.
        stride: Keep every this many frames.
        mask: The path of a picture that is bright where pixels are to be used.
        variable: Which array to read from a file that holds several.
        pick: Which channel, depth or position of a stack; see `read_frames`.
    """

    downscale: int = 1
    roi: Rectangle | None = None
    start: int = 0
    stop: int | None = None
    stride: int = 1
    mask: str | None = None
    variable: str | None = None
    pick: Pick | None = None

    def frames(self, source: FrameSource) -> Frames:
        """The chosen frames."""
        return read_frames(
            self._with_variable(source),
            downscale=self.downscale,
            roi=self.roi,
            start=self.start,
            stop=self.stop,
            stride=self.stride,
            pick=self.pick,
        )

    def region(self, source: FrameSource) -> Bool[Host, "rows cols"] | None:
        """The mask, cut and reduced as the frames are.

        The mask's own size may be any multiple of theirs.
        """
        if self.mask is None:
            return None
        return self._read_mask(self.mask, self.whole_shape(source))

    def whole_shape(self, source: FrameSource) -> Shape:
        """That of the frames before they are cut or reduced."""
        whole_frames = read_frames(self._with_variable(source), pick=self.pick)
        shape: Shape = next(iter(whole_frames)).shape
        return shape

    def fields(
        self, array: Data, name: str
    ) -> tuple[Host, Bool[Host, "rows cols"] | None]:
        """The chosen part of fields with axes ([time], rows, cols), and the mask.

        Args:
            array: The fields.
            name: Where they come from, for messages.
        """
        values = np.asarray(array)
        selects_everything = self == Selection(variable=self.variable)
        if selects_everything:
            return values, None
        if self.downscale > 1 or values.ndim not in (2, 3):
            raise DataError(
                f"{name}: only 2-D fields can be cut, and none reduced, "
                "as averaging would lose the atoms"
            )

        if values.ndim == 2:
            chosen = np.array(crop(values, self.roi, name), order="C")
        else:
            in_range = values[self.start : self.stop : self.stride]
            chosen = np.array([crop(field, self.roi, name) for field in in_range])
        if self.mask is None:
            return chosen, None
        return chosen, self._read_mask(self.mask, values.shape[-2:])

    def _with_variable(self, source: FrameSource) -> FrameSource:
        """The frames of the chosen array, or the source itself if none is chosen."""
        if self.variable is None or not isinstance(source, str | os.PathLike):
            return source
        frames = read_frames(read_field(source, self.variable, missing=()))
        return dataclasses.replace(frames, name=os.fspath(source))

    def coverage(self, mask: Host, frame_shape: Shape, path: str) -> Host:
        """The share of each chosen pixel that a mask of the whole frame covers."""
        rows, cols = frame_shape
        factor = max(mask.shape[0] // rows, 1)
        if mask.shape != (factor * rows, factor * cols):
            raise DataError(
                f"{path}: the mask has shape {mask.shape}, "
                f"but the frames have shape {frame_shape}"
            )
        coverage = block_means(mask.astype(np.uint8), factor, path)
        coverage = crop(coverage, self.roi, path)
        return block_means(coverage, self.downscale, path)

    def _read_mask(self, path: str, frame_shape: Shape) -> Bool[Host, "rows cols"]:
        selected = self.coverage(images.read_mask(path), frame_shape, path) > 0.5
        if not selected.any():
            raise DataError(f"{path}: the mask selects no pixel")
        return selected


def as_clips(paths: Sequence[PathLike], pick: Pick | None = None) -> list[Clip]:
    """Take each path as a clip, unless all are single stills, which make one clip.

    More than two stills are put in natural order, because a shell lists 10 before 2.
    """
    names = [os.fspath(path) for path in paths]
    if len(names) < 2 or not all(_is_single_still(name) for name in names):
        return list(names)
    if len(names) == 2:
        return [names]
    stills = stills_among(map(Path, names), names[0], pick)
    return [[str(path) for path in stills]]


def _is_single_still(path: PathLike) -> bool:
    """Whether a file holds one picture, as opposed to a stack or a video."""
    suffix = Path(path).suffix.lower()
    if suffix not in images.STILLS or not Path(path).is_file():
        return False
    try:
        if holds_fields(path):
            return False
        first_two = list(itertools.islice(images.read_pictures(path), 2))
    except DataError:
        # The damage is reported when the file is read. Until then, go by its suffix.
        return suffix not in tiff.SUFFIXES
    return len(first_two) == 1


def labelled_clips(folder: PathLike) -> dict[str, str]:
    """The class of each clip in a folder that has one subfolder for each class.

    A class holds videos, stacks or folders of frames, or is one folder of frames.
    """
    if not Path(folder).is_dir():
        raise DataError(f"{folder}: no such folder")
    classes = {}
    for subfolder in _visible_entries(Path(folder)):
        if subfolder.is_dir():
            for clip in _clips_of_class(subfolder):
                classes[str(clip)] = subfolder.name
    if not classes:
        raise DataError(f"{folder}: needs one subfolder of clips for each class")
    return classes


def _clips_of_class(folder: Path) -> list[Path]:
    entries = _visible_entries(folder)
    clips = [
        path
        for path in entries
        if path.is_dir() or path.suffix.lower() in VIDEOS + ARRAYS
    ]
    pictures = [path for path in entries if path.suffix.lower() in images.STILLS]
    if not clips and len(pictures) > 1 and all(map(_is_single_still, pictures[:2])):
        # The folder is itself one clip, and the pictures are its frames.
        return [folder]

    stacks = [path for path in pictures if path.suffix.lower() in tiff.SUFFIXES]
    if not clips and not stacks:
        raise DataError(f"{folder}: the class folder holds no clip")
    return clips + stacks


def _visible_entries(folder: Path) -> list[Path]:
    hidden = (".", "__MACOSX")
    entries = [path for path in folder.iterdir() if not path.name.startswith(hidden)]
    return sorted(entries, key=natural_order)
