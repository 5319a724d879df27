"""Still images, image stacks and per-frame outputs."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Integer, Shaped, UInt8

from mixedstate import limits
from mixedstate.arrays import AnyArray, Data, Host
from mixedstate.errors import DataError
from mixedstate.io import tiff
from mixedstate.io.files import PathLike, atomic, local_file, reading
from mixedstate.io.picking import Pick

STILLS = (
    ".png",
    ".jpg",
    ".jpeg",
    ".bmp",
    ".pgm",
    ".ppm",
    ".pbm",
    ".webp",
    *tiff.SUFFIXES,
)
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
"""The colour of each label in turn, from Okabe and Ito's set for colour blindness."""

# The weights of red, green and blue in ITU-R BT.601.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_PNG_DEPTH_OFFSET = 24
# The number with which a Middlebury `.flo` file begins.
_FLO_TAG = 202021.25
# On scales of 0 to 255: the least opacity and chroma of a stroke, and a step of hue.
_LEAST_OPACITY = 128
_LEAST_CHROMA = 64
_HUE_STEP = 8
# A hue with less than this share of the commonest one's pixels is no stroke.
_RARE_HUE = 0.02


def to_grey(picture: Shaped[Host, "rows cols *channels"]) -> Shaped[Host, "rows cols"]:
    """The luma of a picture with up to 4 channels, in the picture's own dtype.

    Transparent parts are black.
    """
    if picture.ndim == 2:
        return picture
    channels = picture.shape[-1]
    grey = picture[..., 0]
    if channels >= 3:
        grey = picture[..., :3] @ _LUMA
    if channels in (2, 4):
        alpha = picture[..., -1].astype(np.float32)
        # A constant alpha channel, even one of zeros, is only padding.
        if np.ptp(alpha) > 0:
            grey = grey * (alpha / alpha.max())
    if picture.dtype.kind in "iu":
        grey = np.rint(grey)
    return grey.astype(picture.dtype)


def read_pictures(
    path: PathLike, pick: Pick | None = None
) -> Iterator[Shaped[Host, "rows cols"]]:
    """Yield each picture of a still or a stack, in grey."""
    file = local_file(path)
    with reading(path, "an image"):
        if file.suffix.lower() in tiff.SUFFIXES:
            yield from map(to_grey, tiff.read_pictures(file, pick or {}))
        else:
            yield from _read_with_pillow(file)


def _read_with_pillow(file: Path) -> Iterator[Host]:
    from PIL import Image, ImageOps, ImageSequence

    # Our own limit on a frame's size takes the place of Pillow's warning.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        image = Image.open(file, formats=["PNG", "JPEG", "BMP", "PPM", "WEBP", "TIFF"])
    with image:
        limits.require_frame(image.width, image.height)
        if image.format == "PNG" and _is_deep_colour(file):
            # Pillow would keep only 8 of the 16 bits.
            import imagecodecs

            yield to_grey(imagecodecs.png_decode(file.read_bytes()))
            return
        pages: Iterable[Image.Image] = [image]
        # In MPO, a camera's kind of JPEG, any further picture is only a preview.
        if image.format != "MPO":
            pages = ImageSequence.Iterator(image)
        for page in pages:
            upright = ImageOps.exif_transpose(page)
            is_grey = upright.mode in ("L", "F") or upright.mode.startswith("I")
            if not is_grey:
                upright = upright.convert("RGBA")
            yield to_grey(np.asarray(upright))


def _is_deep_colour(png: Path) -> bool:
    """Whether the header gives 16 bits, and more than one channel."""
    with png.open("rb") as content:
        content.seek(_PNG_DEPTH_OFFSET)
        bits, colour_type = content.read(2)
    return bits == 16 and colour_type != 0


def read_mask(path: PathLike) -> Bool[Host, "*sites"]:
    """Read a mask: true where an image is bright, or a `.npy` array is not zero."""
    if str(path).lower().endswith(".npy"):
        with reading(path, "an array"):
            array = np.load(local_file(path), allow_pickle=False)
            return np.asarray(array != 0)
    picture = next(read_pictures(path))
    return np.asarray(picture > picture.max() / 2)


def read_scribbles(path: PathLike) -> list[Bool[Host, "rows cols"]]:
    """Read a mask for each colour of strokes, in the order of the rainbow from red.

    Grey, black, white and transparent pixels are no strokes, so they may be drawn on a
    grey copy of the frame.
    """
    from PIL import Image
    from scipy import ndimage

    with reading(path, "a picture"), Image.open(local_file(path)) as image:
        colours = image.convert("RGBA")
    hue, saturation, value = np.moveaxis(np.asarray(colours.convert("HSV"), int), -1, 0)
    is_opaque = np.asarray(colours)[..., 3] >= _LEAST_OPACITY
    is_stroke = is_opaque & (saturation * value > 255 * _LEAST_CHROMA)

    # Red lies on both sides of 0, so the circle is cut between magenta and red.
    bins = (hue + 2 * _HUE_STEP) % 256 // _HUE_STEP
    counts = np.bincount(bins[is_stroke], minlength=256 // _HUE_STEP)
    # Where strokes meet, or a codec has blurred them, a few pixels have other hues.
    classes, count = ndimage.label(counts > _RARE_HUE * counts.max())
    if count < 2:
        raise DataError(f"{path}: this needs strokes in two or more bright colours")
    return [is_stroke & (classes[bins] == k) for k in range(1, count + 1)]


def overlay(
    frame: Shaped[AnyArray, "rows cols"],
    labels: Integer[AnyArray, "rows cols"],
    opacity: float = 0.4,
) -> UInt8[Host, "rows cols 3"]:
    """An RGB picture of a frame tinted by its labels. Negative labels are left grey."""
    darkest = float(frame.min())
    span = float(frame.max()) - darkest
    if span == 0:
        span = 1.0
    stretched = (frame.astype(np.float32) - darkest) * (255 / span)
    grey = stretched[..., None]
    tinted = (1 - opacity) * grey + opacity * COLOURS[labels % len(COLOURS)]
    return np.where(labels[..., None] < 0, grey, tinted).astype(np.uint8)


def write_labels(path: PathLike, labels: Data, *, overwrite: bool = False) -> None:
    """Write labels of shape (rows, cols) as a palette PNG.

    The image shows colours, and its pixel values are the labels, with 255 for none.
    """
    from PIL import Image

    image = Image.fromarray(np.asarray(labels).astype(np.uint8))
    black = bytes(3)
    image.putpalette(np.resize(COLOURS, (255, 3)).tobytes() + black)
    with atomic(path, overwrite) as temporary:
        # One is written for every frame, so speed matters more than size.
        image.save(temporary, "PNG", compress_level=1)


def read_labels(path: PathLike) -> Integer[Host, "rows cols"]:
    """Read the labels that `write_labels` wrote."""
    from PIL import Image

    with reading(path, "a label image"):
        file = local_file(path)
        with Image.open(file, formats=["PNG"]) as image:
            return np.asarray(image)


def write_flo(
    path: PathLike, flow: Shaped[AnyArray, "rows cols 2"], *, overwrite: bool = False
) -> None:
    """Write flow in the Middlebury `.flo` format."""
    rows, cols = flow.shape[:2]
    tag = np.array(_FLO_TAG, "<f4").tobytes()
    size = np.array([cols, rows], "<i4").tobytes()
    with atomic(path, overwrite) as temporary:
        temporary.write_bytes(tag + size + np.asarray(flow, "<f4").tobytes())
