"""Which part of a clip to use, as one value that can be applied to many files."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mixedstate.arrays import Host, Numeric, Shape
from mixedstate.errors import DataError
from mixedstate.io import images
from mixedstate.io.fields import read_field
from mixedstate.io.files import PathLike
from mixedstate.io.frames import (
    ARRAYS,
    Frames,
    FrameSource,
    Region,
    natural_order,
    read_frames,
    reduce,
    stills_among,
)


@dataclasses.dataclass(frozen=True)
class Selection:
    """The options of `read_frames`, and the path of a mask that is bright where pixels are to be used.

    `variable` names the array to read from a file that holds several.
    """

    downscale: int = 1
    roi: Region | None = None
    start: int = 0
    stop: int | None = None
    stride: int = 1
    mask: str | None = None
    variable: str | None = None

    def frames(self, source: FrameSource) -> Frames:
        """The chosen frames."""
        return read_frames(
            self._opened(source),
            downscale=self.downscale,
            roi=self.roi,
            start=self.start,
            stop=self.stop,
            stride=self.stride,
        )

    def _opened(self, source: FrameSource) -> FrameSource:
        if self.variable is None or not isinstance(source, str | os.PathLike):
            return source
        return dataclasses.replace(
            read_frames(read_field(source, self.variable)), name=os.fspath(source)
        )

    def region(self, source: FrameSource) -> Host | None:
        """The mask, cut and reduced as the frames are. Its own size may be any multiple of theirs."""
        return (
            None
            if self.mask is None
            else self._region(
                self.mask, next(iter(read_frames(self._opened(source)))).shape
            )
        )

    def fields(self, array: Numeric, name: str) -> tuple[Host, Host | None]:
        """The chosen part of fields with axes ([time], row, col), and the mask."""
        values = np.asarray(array)
        if self == Selection(variable=self.variable):
            return values, None
        if self.downscale > 1 or values.ndim not in (2, 3):
            raise DataError(
                f"{name}: only 2-D fields can be cut, and none reduced, as averaging would lose the atoms"
            )
        chosen = (
            values[self.start : self.stop : self.stride]
            if values.ndim == 3
            else values[None]
        )
        cut = np.array([reduce(field, self.roi, 1, name) for field in chosen])
        return cut if values.ndim == 3 else cut[
            0
        ], None if self.mask is None else self._region(self.mask, values.shape[-2:])

    def _region(self, path: str, shape: Shape) -> Host:
        mask = images.read_mask(path)
        factor = max(mask.shape[0] // shape[0], 1)
        if mask.shape != (factor * shape[0], factor * shape[1]):
            raise DataError(
                f"{path}: the mask has shape {mask.shape}, but the frames have shape {shape}"
            )
        region = (
            reduce(
                reduce(mask.astype(np.uint8), None, factor, path),
                self.roi,
                self.downscale,
                path,
            )
            > 0.5
        )
        if not region.any():
            raise DataError(f"{path}: the mask selects no pixel")
        return region


def as_clips(paths: Sequence[PathLike]) -> list[str | list[str]]:
    """Each path as a clip, unless all are single stills: those are the frames of one clip.

    More than two stills are put in natural order, because a shell lists 10 before 2.
    """
    names = [os.fspath(path) for path in paths]

    def still(name: str) -> bool:
        pictures = Path(name).suffix.lower() in images.STILLS and Path(name).is_file()
        try:
            return (
                pictures
                and len(list(itertools.islice(images.read_pictures(name), 2))) == 1
            )
        except DataError:  # it is reported when its turn comes
            return Path(name).suffix.lower() not in images.TIFF

    if len(names) > 1 and all(map(still, names)):
        return [
            names
            if len(names) == 2
            else list(map(str, stills_among(map(Path, names), names[0])))
        ]
    return list(names)


def labelled_clips(folder: PathLike) -> dict[str, str]:
    """The class of each clip in a folder that has one subfolder for each class.

    A class holds videos, stacks or folders of frames, or is itself one folder of frames.
    """

    def visible(parent: Path) -> list[Path]:
        return sorted(
            (p for p in parent.iterdir() if not p.name.startswith((".", "__MACOSX"))),
            key=natural_order,
        )

    if not Path(folder).is_dir():
        raise DataError(f"{folder}: no such folder")
    found: dict[str, str] = {}
    for kind in filter(Path.is_dir, visible(Path(folder))):
        entries = visible(kind)
        clips = [p for p in entries if p.is_dir() or p.suffix.lower() in _CLIPS]
        stills = [p for p in entries if p.suffix.lower() in images.STILLS]
        stacks = [p for p in stills if p.suffix.lower() in images.TIFF]
        if not clips and len(stills) > 1 and isinstance(as_clips(stills[:2])[0], list):
            clips, stacks = [kind], []
        if not clips + stacks:
            raise DataError(f"{kind}: the class folder holds no clip")
        found |= dict.fromkeys(map(str, clips + stacks), kind.name)
    if not found:
        raise DataError(f"{folder}: needs one subfolder of clips for each class")
    return found


_CLIPS = (
    *(
        ".mp4",
        ".m4v",
        ".mov",
        ".avi",
        ".mkv",
        ".webm",
        ".mpg",
        ".mpeg",
        ".ts",
        ".mts",
        ".m2ts",
        ".vob",
    ),
    *(
        ".gif",
        ".flv",
        ".wmv",
        ".ogv",
        ".mxf",
        ".dv",
        ".3gp",
        ".y4m",
        ".h264",
        ".hevc",
        ".ivf",
    ),
    *ARRAYS,
)
