"""Synthetic dynamic textures, for demonstrations and tests."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8
from scipy import ndimage

from mixedstate.arrays import Host, Shape
from mixedstate.errors import DataError


class _Motion(NamedTuple):
    """How a kind of texture moves.

    Attributes:
        patch: The rows and columns of the patches that move together.
        memory: How many frames a patch keeps its motion.
        sway: The speeds downward and to the right, in pixels a frame.
        rest: The higher this is, the more of the frame is still.
    """

    patch: tuple[float, float]
    memory: float
    sway: tuple[float, float]
    rest: float


MOTIONS = {
    "waves": _Motion((3.0, 12.0), 1.2, (1.2, 0.1), -2.5),
    "leaves": _Motion((1.5, 1.5), 1.0, (0.4, 0.6), -0.3),
    "steam": _Motion((9.0, 5.0), 3.0, (0.3, 1.6), -2.5),
    "still": _Motion((1.0, 1.0), 1.0, (0.0, 0.0), 0.0),
}


def render(
    kind: str,
    frames: int = 12,
    shape: Shape = (120, 160),
    *,
    noise: float | int = 1.0,
    seed: int = 0,
) -> UInt8[Host, "frames rows cols"]:
    """A random pattern that moves as "waves", "leaves" or "steam", or is "still".

    Every kind looks the same in a single frame, so only motion tells them apart.
    """
    if kind not in MOTIONS:
        raise DataError(f"unknown motion {kind!r}; choose from {list(MOTIONS)}")
    motion = MOTIONS[kind]
    rng = np.random.default_rng(seed)

    def smooth_noise(size: Shape, widths: Sequence[float]) -> Host:
        white = rng.standard_normal(size, np.float32)
        field = ndimage.gaussian_filter(white, widths, mode="wrap")
        return np.asarray(field / field.std())

    # Mid grey, with fine and coarse detail.
    pattern = 128 + 30 * smooth_noise(shape, (1.6, 1.6))
    pattern += 15 * smooth_noise(shape, (6.0, 6.0))

    # The noise wraps around, so spare frames keep the clip's end unlike its start.
    size = (frames + 8, *shape)
    activity = np.clip(2 * (smooth_noise(size, (1.5, 2.0, 2.0)) - motion.rest), 0, 1)
    shifts = []
    for sway in motion.sway:
        # Smooth noise changes by about 1 / (√2 · its width) a frame.
        amplitude = sway * 1.4 * motion.memory
        wander = smooth_noise(size, (motion.memory, *motion.patch))
        shifts.append(amplitude * wander * activity)

    clip = []
    for shift in np.stack(shifts, axis=1)[:frames]:
        points = np.indices(shape) + shift
        clip.append(ndimage.map_coordinates(pattern, points, order=3, mode="reflect"))
    noisy = clip + rng.normal(0, noise, (frames, *shape))
    return np.asarray(np.rint(noisy).clip(0, 255), np.uint8)


def render_scene(
    kinds: Sequence[str] = ("waves", "leaves"),
    frames: int = 12,
    shape: Shape = (120, 160),
    *,
    seed: int = 0,
) -> tuple[UInt8[Host, "frames rows cols"], Int[Host, "pairs rows cols"]]:
    """A disc of the second texture that drifts across the first.

    Returns:
        The clip, and the true labels of each pair.
    """
    height, width = shape
    speed = min(width * 0.3 / frames, 2.0)
    centres = width * 0.35 + np.arange(frames) * speed
    rows, cols = np.indices(shape)
    distances = np.hypot(rows - height / 2, cols - centres[:, None, None])
    discs = distances < 0.33 * min(shape)

    outer_kind, inner_kind = kinds
    outside = render(outer_kind, frames, shape, seed=seed)
    inside = render(inner_kind, frames, shape, seed=seed)
    return np.where(discs, inside, outside), discs[:-1].astype(np.int32)
