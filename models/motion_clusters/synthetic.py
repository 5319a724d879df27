"""A synthetic scene with known layers."""

import numpy as np
from scipy import ndimage

from mixedstate.arrays import Host, Shape


def crossing_figures(
    frames: int = 2,
    shape: Shape = (120, 160),
    *,
    speed: float = 3.0,
    noise: float = 1.0,
    seed: int = 0,
) -> tuple[Host, Host]:
    """Two textured figures that walk toward each other over a still background.

    Returns:
        The uint8 clip, and each pair's labels: 0 is still, 1 moves right at `speed`, and 2 moves left.
    """
    rng, (rows, cols) = np.random.default_rng(seed), np.indices(shape)

    def texture(brightness: float) -> Host:
        pattern = ndimage.gaussian_filter(rng.standard_normal(shape), 2.0, mode="wrap")
        return np.asarray(brightness + 22 * pattern / pattern.std())

    def figure(centre: float) -> Host:
        x, y = (cols - centre) / shape[0], rows / shape[0]
        return np.asarray(
            (np.hypot(x / 0.17, (y - 0.6) / 0.3) < 1) | (np.hypot(x, y - 0.22) < 0.1)
        )

    background, *coats = (texture(brightness) for brightness in (128, 80, 175))
    clip, labels = (
        np.repeat(background[None], frames, axis=0),
        np.zeros((frames, *shape), np.int32),
    )
    for t in range(frames):
        for label, (coat, start, sign) in enumerate(zip(coats, (0.3, 0.7), (1, -1)), 1):
            body = figure(start * shape[1] + sign * speed * t)
            clip[t][body], labels[t][body] = (
                ndimage.shift(coat, (0, sign * speed * t), mode="grid-wrap")[body],
                label,
            )
    return np.clip(np.rint(clip + rng.normal(0, noise, clip.shape)), 0, 255).astype(
        np.uint8
    ), labels[:-1]
