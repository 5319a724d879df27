"""Normal flow: the motion map that the model describes."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from mixedstate.arrays import Host, Shape
from mixedstate.errors import DataError
from mixedstate.io.frames import FrameSource, read_frames
from mixedstate.models.video.pairs import Pair, Scale, pairs_of

_FLAT = 1e-4  # a gradient below this share of the contrast is rounding error
_MOST_NOISE = 0.25  # of the contrast; a larger estimate is fine texture in motion
_BAND_PIXELS = 2**15


@dataclasses.dataclass(frozen=True)
class Measurement:
    """How motion is measured. Fits can be compared only at equal settings.

    Attributes:
        window: The odd side of the square over which flow is averaged.
        dead_band: Speeds below this, in pixels a frame, are exactly zero.
        significance: So are speeds below this many times the error that the pair's noise causes.
        floor: Gradients weaker than this share of the pair's contrast count as this strong.
    """

    window: int = 3
    dead_band: float = 0.05
    significance: float = 3.0
    floor: float = 0.02

    def __post_init__(self) -> None:
        if self.window not in range(1, 100, 2):
            raise DataError(
                f"the window must be odd and from 1 to 99, not {self.window}"
            )
        if not all(
            0 <= value < math.inf
            for value in (self.dead_band, self.significance, self.floor)
        ):
            raise DataError(
                f"the dead band, significance and floor cannot be negative: {self}"
            )

    def __call__(self, pair: Pair) -> Host:
        """The motion map of one pair."""
        scale = pair.scale()
        noise = noise_level(pair.first, pair.second, scale)

        def rows(at: slice) -> tuple[Host, Host]:
            first, second = scale(pair.first[at]), scale(pair.second[at])
            return first + second, second - first

        return self.flow(rows, pair.first.shape, noise)

    def flow(
        self, rows: Callable[[slice], tuple[Host, Host]], shape: Shape, noise: float
    ) -> Host:
        """The motion map, given the sum and the difference of two standardised frames for any run of rows."""
        flow, border = np.empty(shape, np.float32), self.window // 2 + 1
        band = max(
            _BAND_PIXELS // shape[1], 4 * self.window
        )  # rows at a time, to stay in the cache
        for top in range(0, shape[0], band):
            start, stop = top - border, min(top + band, shape[0]) + border
            widths = (max(-start, 0), max(stop - shape[0], 0)), (border, border)
            total, change = (
                np.pad(part, widths, "edge")
                for part in rows(slice(max(start, 0), stop))
            )
            flow[top : top + band] = self._band(total, change[1:-1, 1:-1], noise)
        return flow

    def _band(self, total: Host, change: Host, noise: float) -> Host:
        gx, gy = total[1:-1, 2:] - total[1:-1, :-2], total[2:, 1:-1] - total[:-2, 1:-1]
        gx *= 0.25
        gy *= 0.25
        squared = gx * gx + gy * gy
        own = (slice(self.window // 2, -(self.window // 2) or None),) * 2
        energy, slope = window_sums(squared, self.window), np.sqrt(squared[own])
        push = (
            window_sums(change * gx, self.window) * gx[own]
            + window_sums(change * gy, self.window) * gy[own]
        )
        push /= -np.maximum(slope, _FLAT)
        speed = push / np.maximum(energy, max(self.floor * self.window, _FLAT) ** 2)
        moving = (np.abs(speed) >= self.dead_band) & (slope > _FLAT)
        moving &= push * push > (self.significance * noise) ** 2 * energy
        return np.asarray(speed * moving + 0.0)


def window_sums(values: Host, window: int) -> Host:
    """The sum over each full window. Running sums would leave rounding error where the sum is zero."""
    for _ in range(2):
        length = len(values) - window + 1
        values = sum(
            (values[k : k + length] for k in range(1, window)), values[:length]
        ).T
    return values


def noise_level(first: Host, second: Host, scale: Scale) -> float:
    """The standard deviation of the noise in the difference of two frames, once they are standardised.

    It comes from the finest diagonal detail in the quietest blocks, where motion adds least, and is
    never below the rounding of the grey levels. Flat blocks, such as black bars, are left out.
    """
    side = 16 if min(first.shape) >= 48 else 4
    rows, cols = (n // side for n in first.shape)
    step = max(rows * cols // 300, 1)
    scenes, blocks = (
        scale(
            frame[: rows * side, : cols * side].reshape(rows, side, cols, side)[::step]
        )
        for frame in (first, second)
    )
    blocks -= scenes
    sizes = np.abs(blocks)
    rounding = float(
        np.where(sizes > _FLAT / 10, sizes, np.inf).min(initial=np.inf)
    ) / math.sqrt(6)
    detail = blocks[:, 1::2] - blocks[:, ::2]
    power = ((detail[..., 1::2] - detail[..., ::2]) ** 2).sum(1).mean(-1) / (2 * side)
    if not power.all():
        power = power[
            (power > 0) | (np.ptp(scenes[:, ::3, :, ::3], axis=(1, 3)) > _FLAT)
        ]
    measured = (
        math.sqrt(np.sort(power, axis=None)[power.size // 5]) if power.size else 0.0
    )
    return min(max(measured, rounding if rounding < math.inf else 0.0), _MOST_NOISE)


def motion_maps(
    frames: FrameSource, measurement: Measurement | None = None
) -> Iterator[Host]:
    """The normal flow of each pair in turn, in constant memory."""
    return map(measurement or Measurement(), pairs_of(read_frames(frames)))


def normal_flow(frames: FrameSource, measurement: Measurement | None = None) -> Host:
    """The signed speed along the intensity gradient, exactly zero where nothing measurably moves.

    Thresholds follow each pair's own contrast and noise, so the type and range of the grey levels
    make no difference.

    Args:
        frames: An array (time, rows, cols), a path, or an iterable of frames.
        measurement: The settings.

    Returns:
        An array (pairs, rows, cols), in pixels a frame.
    """
    return np.stack(list(motion_maps(frames, measurement)))
