"""Still images, image stacks and per-frame outputs."""

import logging
import warnings
from collections.abc import Iterator

import numpy as np

from mixedstate import limits
from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.io.files import PathLike, atomic, local_file, reading

TIFF = (".tif", ".tiff")
STILLS = (".png", ".jpg", ".jpeg", ".bmp", ".pgm", ".ppm", ".pbm", ".webp", *TIFF)
COLOURS = np.array(
    [
        [230, 159, 0],
        [0, 114, 178],
        [0, 158, 115],
        [204, 121, 167],
        [240, 228, 66],
        [86, 180, 233],
        [213, 94, 0],
        [90, 90, 90],
    ],
    np.uint8,
)
"""The colour of each label in turn: Okabe and Ito's set, which colour-blind readers can tell apart."""
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_FLO_TAG = 202021.25


def to_grey(picture: Host) -> Host:
    """The luma of a picture with 1 to 4 channels last, in its own type. Transparency shows black."""
    if picture.ndim == 2:
        return picture
    channels, whole = picture.shape[-1], picture.dtype.kind in "iu"
    grey = picture[..., :3] @ _LUMA if channels >= 3 else picture[..., 0]
    if channels in (2, 4) and np.ptp(alpha := picture[..., -1].astype(np.float32)) > 0:
        grey = grey * (alpha / alpha.max())
    return np.asarray((np.rint(grey) if whole else grey).astype(picture.dtype))


def read_pictures(path: PathLike) -> Iterator[Host]:
    """Each grey picture of a still or a stack."""
    file = local_file(path)
    with reading(path, "an image"):
        yield from (_read_tiff if file.suffix.lower() in TIFF else _read_with_pillow)(
            file
        )


def _read_with_pillow(file: PathLike) -> Iterator[Host]:
    from PIL import Image, ImageOps, ImageSequence

    with warnings.catch_warnings(
        action="ignore", category=Image.DecompressionBombWarning
    ):
        image = Image.open(file, formats=["PNG", "JPEG", "BMP", "PPM", "WEBP", "TIFF"])
    with image:
        limits.require(
            image.width * image.height, limits.FRAME_PIXELS, "pixels in a frame"
        )
        # A camera's JPEG can hold a preview as a second picture.
        for page in [image] if image.format == "MPO" else ImageSequence.Iterator(image):
            upright = ImageOps.exif_transpose(page)
            plain = upright.mode in ("L", "F") or upright.mode.startswith("I")
            yield to_grey(np.asarray(upright if plain else upright.convert("RGBA")))


def _read_tiff(file: PathLike) -> Iterator[Host]:
    import tifffile

    complaints = _Complaints()
    logger = logging.getLogger("tifffile")
    logger.addFilter(complaints)
    try:
        with tifffile.TiffFile(file) as tiff:
            series, first = tiff.series[0], tiff.pages.first
            limits.require(
                first.imagewidth * first.imagelength,
                limits.FRAME_PIXELS,
                "pixels in a frame",
            )
            stacked = {
                axis: n
                for axis, n in zip(series.axes, series.shape)
                if axis not in "YXS" and n > 1
            }
            if len(stacked) > 1:
                raise DataError(
                    f"the stack has the axes {stacked}; save one channel and plane over time"
                )
            complaints.check()
            if (
                first.compression not in tifffile.TIFF.DECOMPRESSORS
                or first.photometric not in (1, 2)
            ):
                yield from _read_with_pillow(
                    file
                )  # it has LZW, JPEG and palettes built in
            elif (
                len(tiff.pages) == 1 and stacked
            ):  # ImageJ lists only the first page of a long stack
                yield from map(to_grey, series.asarray(out="memmap"))
            else:
                for page in tiff.pages:
                    picture = page.asarray()
                    yield to_grey(
                        np.moveaxis(picture, 0, -1)
                        if page.axes.startswith("S")
                        else picture
                    )
            complaints.check()
    finally:
        logger.removeFilter(complaints)


class _Complaints(logging.Filter):
    """tifffile only logs a broken chain of pages, and then reads the part before it."""

    first: str | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:
            self.first = self.first or record.getMessage()
        return False

    def check(self) -> None:
        if self.first is not None:
            raise DataError(f"damaged or truncated: {self.first}")


def read_mask(path: PathLike) -> Host:
    """True where an image is bright, or where a `.npy` array is not zero."""
    if str(path).lower().endswith(".npy"):
        with reading(path, "an array"):
            return np.asarray(np.load(local_file(path), allow_pickle=False) != 0)
    picture = next(read_pictures(path))
    return np.asarray(picture > picture.max() / 2)


def overlay(frame: Host, labels: Host, opacity: float = 0.4) -> Host:
    """An RGB picture of a frame tinted by its labels. Negative labels are left grey."""
    low, high = float(frame.min()), float(frame.max())
    grey = ((frame.astype(np.float32) - low) * (255 / (high - low or 1)))[..., None]
    tinted = (1 - opacity) * grey + opacity * COLOURS[labels % len(COLOURS)]
    return np.where(labels[..., None] < 0, grey, tinted).astype(np.uint8)


def write_labels(path: PathLike, labels: Host, *, overwrite: bool = False) -> None:
    """Write a palette PNG: it shows colours, and its pixel values are the labels (255 for none)."""
    from PIL import Image

    image = Image.fromarray(np.asarray(labels).astype(np.uint8))
    image.putpalette(np.resize(COLOURS, (255, 3)).tobytes() + bytes(3))
    with atomic(path, overwrite) as temporary:
        image.save(temporary, "PNG", compress_level=1)


def read_labels(path: PathLike) -> Host:
    """What `write_labels` wrote."""
    from PIL import Image

    with (
        reading(path, "a label image"),
        Image.open(local_file(path), formats=["PNG"]) as image,
    ):
        return np.asarray(image)


def write_flo(path: PathLike, flow: Host, *, overwrite: bool = False) -> None:
    """Write flow of shape (rows, cols, 2) in the Middlebury `.flo` format."""
    header = (
        np.array(_FLO_TAG, "<f4").tobytes()
        + np.array(flow.shape[1::-1], "<i4").tobytes()
    )
    with atomic(path, overwrite) as temporary:
        temporary.write_bytes(header + np.asarray(flow, "<f4").tobytes())
