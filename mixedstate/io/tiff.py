"""TIFF stacks as ImageJ shows them, and TIFF files that hold fields."""

import contextlib
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mixedstate import limits
from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.io.picking import Pick, picked

SUFFIXES = (".tif", ".tiff")

# tifffile's letters for the rows, columns and colours of a picture, and for other axes.
_PICTURE = "YXS"
_AXES = {"C": "channel", "E": "channel", "Z": "depth", "R": "position", "M": "position"}
_GEOGRAPHIC_TAGS = (
    "GeoKeyDirectoryTag",
    "ModelPixelScaleTag",
    "ModelTransformationTag",
    "GDAL_NODATA",
)
# For each value of the orientation tag: whether to transpose, then the axes to flip.
_ORIENTATIONS = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


def is_located(file: Path) -> bool:
    """Whether a file has the tags of a geographic raster."""
    with _opened(file) as tiff:
        return any(name in tiff.pages.first.tags for name in _GEOGRAPHIC_TAGS)


def is_raster(file: Path) -> bool:
    """Whether a file holds a field: it is on a map, or is one plane of floats."""
    with _opened(file) as tiff:
        page = tiff.pages.first
        is_plane = (
            page.dtype.kind == "f" and page.ndim == 2 and not tiff.pages.is_multipage
        )
    return bool(is_plane) or is_located(file)


def read_values(file: Path) -> Host:
    """The numbers of a file that is on no map."""
    with _opened(file) as tiff:
        series = tiff.series[0]
        limits.require(math.prod(series.shape), limits.SITES, "values in an array")
        values = np.asarray(series.asarray())
        if "S" in series.axes:
            return np.moveaxis(values, series.axes.index("S"), 0)
        return values


def read_pictures(file: Path, pick: Pick) -> Iterator[Host]:
    """Each picture in time, upright, with any colours along its last axis."""
    with _opened(file) as tiff:
        first = tiff.pages.first
        limits.require_frame(first.imagewidth, first.imagelength)
        size = (first.imagelength, first.imagewidth)
        stacks = [own for own in tiff.series if not _is_preview(own.keyframe, size)]
        if tiff.is_ome:
            stacks = stacks[picked("position", len(stacks), pick)]
        for series in stacks:
            for picture in _pictures_of(tiff, series, pick):
                yield _as_shown(picture, series.keyframe, tiff.is_imagej)


def _is_preview(page: Any, size: tuple[int, int]) -> bool:
    """A thumbnail may lack the flag of one, but is then at most half as large."""
    is_small = 2 * page.imagelength <= size[0] and 2 * page.imagewidth <= size[1]
    return bool(page.is_reduced or page.is_mask or is_small)


def _pictures_of(tiff: Any, series: Any, pick: Pick) -> Iterator[Host]:
    lengths = dict(zip(series.axes, series.shape))
    stack = [
        (axis, n) for axis, n in zip(series.axes, series.shape) if axis not in _PICTURE
    ]
    names = [_AXES.get(axis) for axis, _ in stack]
    if tiff.is_imagej and list(lengths)[:1] == ["Z"] and len(stack) == 1:
        # ImageJ calls the pages of any plain stack slices. Depths have a spacing.
        is_deep = "spacing" in tiff.imagej_metadata
        names = ["depth" if is_deep else None]
    numbers = np.arange(math.prod(n for _, n in stack)).reshape([n for _, n in stack])
    index = [
        slice(None) if name is None else picked(name, n, pick)
        for name, (_, n) in zip(names, stack)
    ]
    numbers = np.asarray(numbers[tuple(index)])
    if np.squeeze(numbers).ndim > 1:
        raise DataError(
            f"the stack has the axes {dict(stack)}; "
            "save one channel and plane over time"
        )

    shape = series.keyframe.shape
    if len(series.pages) < math.prod(n for _, n in stack):
        # ImageJ lists only the first page of a long stack.
        planes = series.asarray(out="memmap").reshape(-1, *shape)
        yield from (planes[number] for number in numbers.ravel())
        return
    for number in numbers.ravel().tolist():
        page = series.pages[number]
        if page is None:
            raise DataError(f"damaged or truncated: page {number} is missing")
        yield page.asarray()


def _as_shown(picture: Host, page: Any, is_imagej: bool) -> Host:
    import tifffile

    if page.axes.startswith("S"):
        picture = np.moveaxis(picture, 0, -1)
    kinds = tifffile.PHOTOMETRIC
    # ImageJ's colours only tint the values, and a Boolean array is what was saved.
    if page.photometric == kinds.PALETTE and not is_imagej:
        picture = np.take(page.colormap.T, picture.astype(int), axis=0)
    elif page.photometric == kinds.MINISWHITE and picture.dtype.kind == "u":
        picture = picture.dtype.type(2**page.bitspersample - 1) - picture
    elif page.photometric == kinds.MINISWHITE and picture.dtype.kind in "if":
        picture = -1 - picture
    elif page.photometric == kinds.SEPARATED:
        inks = 1 - picture[..., :4] / np.iinfo(picture.dtype).max
        picture = inks[..., :3] * inks[..., 3:]
    transposed, flipped = _ORIENTATIONS.get(
        page.tags.valueof("Orientation"), (False, ())
    )
    return np.flip(picture.swapaxes(0, 1) if transposed else picture, flipped)


class _LoggedErrors(logging.Filter):
    """A filter that silences a logger, and remembers its first error."""

    first: str | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR and not self.first:
            self.first = record.getMessage()
        return False


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    """Watch tifffile's log, the only place where it reports a broken chain of pages."""
    import tifffile

    errors = _LoggedErrors()
    logger = logging.getLogger("tifffile")
    logger.addFilter(errors)
    try:
        with tifffile.TiffFile(file) as tiff:
            yield tiff
    finally:
        logger.removeFilter(errors)
    if errors.first is not None:
        raise DataError(f"damaged or truncated: {errors.first}")
