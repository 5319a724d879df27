"""A synthetic scene with known layers."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from scipy import ndimage

from mixedstate.arrays import Host, Shape


class _Figure(NamedTuple):
    """A walking figure, whose start is a share of the frame's width."""

    brightness: float
    start: float
    direction: int


_FIGURES = (
    _Figure(brightness=80.0, start=0.3, direction=1),
    _Figure(brightness=175.0, start=0.7, direction=-1),
)
_BACKGROUND_BRIGHTNESS = 128.0
# Every texture is white noise, blurred over this many pixels and scaled to this
# standard deviation.
_TEXTURE_BLUR = 2.0
_TEXTURE_CONTRAST = 22

# A figure is an ellipse under a circle. Lengths are shares of the frame's height.
_BODY_ROW = 0.6
_BODY_HALF_WIDTH = 0.17
_BODY_HALF_HEIGHT = 0.3
_HEAD_ROW = 0.22
_HEAD_RADIUS = 0.1


def crossing_figures(
    frames: int = 2,
    shape: Shape = (120, 160),
    *,
    speed: float = 3.0,
    noise: float = 1.0,
    seed: int = 0,
) -> tuple[UInt8[Host, "frames rows cols"], Int[Host, "pairs rows cols"]]:
    """Two textured figures that walk toward each other over a still background.

    Args:
        frames: The length of the clip.
        shape: The rows and columns of a frame.
        speed: How far each figure moves between frames, in pixels.
        noise: The standard deviation of the noise, in grey levels.
        seed: The same seed gives the same clip.

    Returns:
        The clip, and each pair's labels: 0 is still, 1 moves right and 2 moves left.
    """
    rng = np.random.default_rng(seed)
    background = _texture(rng, shape, _BACKGROUND_BRIGHTNESS)
    clip = np.repeat(background[None], frames, axis=0)
    labels = np.zeros(clip.shape, np.int32)

    for label, figure in enumerate(_FIGURES, start=1):
        texture = _texture(rng, shape, figure.brightness)
        for t in range(frames):
            travelled = figure.direction * speed * t
            covered = _silhouette(shape, figure.start * shape[1] + travelled)
            moved = ndimage.shift(texture, (0, travelled), mode="grid-wrap")
            clip[t, covered] = moved[covered]
            labels[t, covered] = label

    noisy = np.rint(clip + rng.normal(0, noise, clip.shape))
    return np.clip(noisy, 0, 255).astype(np.uint8), labels[:-1]


def _texture(
    rng: np.random.Generator, shape: Shape, brightness: float
) -> Float[Host, "rows cols"]:
    white = rng.standard_normal(shape)
    pattern = ndimage.gaussian_filter(white, _TEXTURE_BLUR, mode="wrap")
    return np.asarray(brightness + _TEXTURE_CONTRAST * pattern / pattern.std())


def _silhouette(shape: Shape, column: float) -> Bool[Host, "rows cols"]:
    """The pixels of a figure that stands at that column."""
    rows, cols = np.indices(shape)
    x = (cols - column) / shape[0]
    y = rows / shape[0]
    body = np.hypot(x / _BODY_HALF_WIDTH, (y - _BODY_ROW) / _BODY_HALF_HEIGHT) < 1
    head = np.hypot(x, y - _HEAD_ROW) < _HEAD_RADIUS
    return np.asarray(body | head)
