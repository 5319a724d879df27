"""Synthetic dynamic textures, for demonstrations and tests."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from mixedstate.arrays import Host, Shape
from mixedstate.errors import DataError


class _Motion(NamedTuple):
    patch: tuple[
        float, float
    ]  # the size of the patches that move together: rows, then columns
    memory: float  # how many frames a patch keeps its motion
    sway: tuple[float, float]  # pixels a frame: down, then right
    rest: float  # the higher, the more of the frame is still


MOTIONS = {
    "waves": _Motion((3, 12), 1.2, (1.2, 0.1), -2.5),
    "leaves": _Motion((1.5, 1.5), 1.0, (0.4, 0.6), -0.3),
    "steam": _Motion((9, 5), 3.0, (0.3, 1.6), -2.5),
    "still": _Motion((1, 1), 1.0, (0.0, 0.0), 0.0),
}


def render(
    kind: str,
    frames: int = 12,
    shape: Shape = (120, 160),
    *,
    noise: float = 1.0,
    seed: int = 0,
) -> Host:
    """A uint8 clip of a random pattern that moves as "waves", "leaves" or "steam", or is "still".

    Every kind looks the same in a single frame, so only motion tells them apart.
    """
    if kind not in MOTIONS:
        raise DataError(f"unknown motion {kind!r}; choose from {list(MOTIONS)}")
    motion, rng = MOTIONS[kind], np.random.default_rng(seed)

    def smooth(size: Shape, widths: Sequence[float]) -> Host:
        field = ndimage.gaussian_filter(
            rng.standard_normal(size, np.float32), widths, mode="wrap"
        )
        return np.asarray(field / field.std())

    pattern = 128 + 30 * smooth(shape, (1.6, 1.6)) + 15 * smooth(shape, (6, 6))
    size, widths = (frames + 8, *shape), (motion.memory, *motion.patch)
    active = np.clip(2 * (smooth(size, (1.5, 2, 2)) - motion.rest), 0, 1)
    shifts = np.stack(
        [
            sway * 1.4 * motion.memory * smooth(size, widths) * active
            for sway in motion.sway
        ],
        axis=1,
    )
    clip = [
        ndimage.map_coordinates(
            pattern, np.indices(shape) + shift, order=3, mode="reflect"
        )
        for shift in shifts[:frames]
    ]
    return np.asarray(
        np.clip(np.rint(clip + rng.normal(0, noise, (frames, *shape))), 0, 255),
        np.uint8,
    )


def render_scene(
    kinds: tuple[str, str] = ("waves", "leaves"),
    frames: int = 12,
    shape: Shape = (120, 160),
    *,
    seed: int = 0,
) -> tuple[Host, Host]:
    """A disc of the second texture that drifts across the first: the clip, and each pair's true labels."""
    rows, cols = np.indices(shape)
    centres = shape[1] * 0.35 + np.arange(frames) * min(shape[1] * 0.3 / frames, 2.0)
    discs = np.hypot(rows - shape[0] / 2, cols - centres[:, None, None]) < 0.33 * min(
        shape
    )
    outside, inside = (render(kind, frames, shape, seed=seed) for kind in kinds)
    return np.where(discs, inside, outside), discs[:-1].astype(np.int32)
