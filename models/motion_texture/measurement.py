"""Normal flow: the motion map that the model describes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float

from mixedstate.arrays import Host, Shape
from mixedstate.errors import DataError
from mixedstate.io.frames import FrameSource, read_frames
from mixedstate.models.video.pairs import Pair, Scale, pairs_of

# A gradient below this share of the contrast is rounding error.
_FLAT = 1e-4
# An estimate of the noise above this share of the contrast is fine texture in motion.
_MOST_NOISE = 0.25
# The flow is computed on bands of about this many pixels, which stay in the cache.
_BAND_PIXELS = 2**15
# The noise is read from about this many blocks, at the end of their quietest fifth.
_NOISE_BLOCKS = 300
_QUIET_FRACTION = 5


@dataclasses.dataclass(frozen=True)
class Measurement:
    """How motion is measured. Fits can be compared only at equal settings.

    Attributes:
        window: The odd side of the square over which flow is averaged.
        dead_band: Speeds below this, in pixels a frame, are exactly zero.
        significance: So are speeds below this many times the error that the pair's
            noise causes.
        floor: Gradients weaker than this share of the pair's contrast count as this
            strong.
    """

    window: int = 3
    dead_band: float | int = 0.05
    significance: float | int = 3.0
    floor: float | int = 0.02

    def __post_init__(self) -> None:
        if self.window not in range(1, 100, 2):
            raise DataError(
                f"the window must be odd and from 1 to 99, not {self.window}"
            )
        thresholds = (self.dead_band, self.significance, self.floor)
        if not all(0 <= value < math.inf for value in thresholds):
            raise DataError(
                f"the dead band, significance and floor cannot be negative: {self}"
            )

    def __call__(self, pair: Pair) -> Float[Host, "rows cols"]:
        """The motion map of one pair."""
        scale = pair.scale()
        noise = noise_level(pair.first, pair.second, scale)

        def rows(at: slice) -> tuple[Host, Host]:
            first = scale(pair.first[at])
            second = scale(pair.second[at])
            return first + second, second - first

        return self.flow(rows, pair.first.shape, noise)

    def flow(
        self, rows: Callable[[slice], tuple[Host, Host]], shape: Shape, noise: float
    ) -> Float[Host, "rows cols"]:
        """The motion map of two standardised frames.

        Args:
            rows: Gives the sum and the difference of the frames on any run of rows.
            shape: The shape of a frame.
            noise: The standard deviation of the noise in the difference.
        """
        height, width = shape
        flow = np.empty(shape, np.float32)
        # The window needs half its side beyond a pixel, and the gradient one more.
        border = self.window // 2 + 1
        band = max(_BAND_PIXELS // width, 4 * self.window)
        for top in range(0, height, band):
            start = top - border
            stop = min(top + band, height) + border
            total, change = rows(slice(max(start, 0), stop))
            beyond = (max(-start, 0), max(stop - height, 0)), (border, border)
            total = np.pad(total, beyond, "edge")
            change = np.pad(change, beyond, "edge")
            flow[top : top + band] = self._band(total, change[1:-1, 1:-1], noise)
        return flow

    def _band(self, total: Host, change: Host, noise: float) -> Host:
        """V·∇I/‖∇I‖, where V = −Σ Iₜ∇I / max(Σ‖∇I‖², η²) over each window."""
        # Central differences of the mean frame, which is half of the total.
        gx = total[1:-1, 2:] - total[1:-1, :-2]
        gy = total[2:, 1:-1] - total[:-2, 1:-1]
        gx *= 0.25
        gy *= 0.25
        squared = gx * gx + gy * gy
        energy = window_sums(squared, self.window)

        half = self.window // 2
        centres = np.s_[half : half + energy.shape[0], half : half + energy.shape[1]]
        slope = np.sqrt(squared[centres])
        numerator = window_sums(change * gx, self.window) * gx[centres]
        numerator += window_sums(change * gy, self.window) * gy[centres]
        numerator /= -np.maximum(slope, _FLAT)
        least_energy = max(self.floor * self.window, _FLAT) ** 2
        speed = numerator / np.maximum(energy, least_energy)

        moving = (np.abs(speed) >= self.dead_band) & (slope > _FLAT)
        # Noise alone gives the numerator a variance of at most noise² · energy.
        moving &= numerator * numerator > (self.significance * noise) ** 2 * energy
        # Adding zero turns −0 into 0.
        return np.asarray(speed * moving + 0.0)


@dataclasses.dataclass(frozen=True, eq=False)
class MeasuredPair:
    """A pair whose motion map is measured once, when it is first needed."""

    pair: Pair
    measurement: Measurement

    @functools.cached_property
    def flow(self) -> Float[Host, "rows cols"]:
        """The motion map."""
        return self.measurement(self.pair)


def window_sums(values: Float[Host, "_ _"], window: int) -> Float[Host, "_ _"]:
    """The sum over each full square window.

    Running sums would leave rounding error where the sum is exactly zero.
    """
    if window == 1:
        return values
    # Each pass sums down the columns and transposes, so two passes cover both axes.
    for _ in range(2):
        length = len(values) - window + 1
        total = values[:length] + values[1 : 1 + length]
        for shift in range(2, window):
            total += values[shift : shift + length]
        values = total.T
    return values


def noise_level(first: Host, second: Host, scale: Scale) -> float:
    """The standard deviation of the noise in the difference of standardised frames.

    It comes from the finest diagonal detail in the quietest blocks, where motion adds
    least, and is never below the rounding of the grey levels. Flat blocks, such as
    black bars, are left out.
    """
    side = 16 if min(first.shape) >= 48 else 4
    scene = scale(_some_blocks(first, side))
    change = scale(_some_blocks(second, side))
    change -= scene

    # The smallest change is one grey level, and rounding a frame has variance 1/12.
    sizes = np.abs(change)
    grey_level = float(np.where(sizes > _FLAT / 10, sizes, np.inf).min(initial=np.inf))
    noise = 0.0
    if grey_level < math.inf:
        noise = grey_level / math.sqrt(6)

    # The diagonal Haar coefficient of each 2×2 square, whose variance is the noise's.
    down = change[:, 1::2] - change[:, ::2]
    diagonal = down[..., 1::2] - down[..., ::2]
    power = (diagonal**2).sum(1).mean(-1) / (2 * side)
    if not power.all():
        textured = np.ptp(scene[:, ::3, :, ::3], axis=(1, 3)) > _FLAT
        power = power[(power > 0) | textured]
    if power.size:
        quiet = np.sort(power, axis=None)[power.size // _QUIET_FRACTION]
        noise = max(noise, math.sqrt(quiet))
    return min(noise, _MOST_NOISE)


def _some_blocks(frame: Host, side: int) -> Host:
    """Evenly spaced rows of square blocks, with axes (block, row, block, col)."""
    rows = frame.shape[0] // side
    cols = frame.shape[1] // side
    blocks = frame[: rows * side, : cols * side].reshape(rows, side, cols, side)
    return blocks[:: max(rows * cols // _NOISE_BLOCKS, 1)]


def motion_maps(
    frames: FrameSource,
    measurement: Measurement | None = None,
    *,
    stabilise: bool = False,
) -> Iterator[Float[Host, "rows cols"]]:
    """The normal flow of each pair in turn, in constant memory."""
    clip = read_frames(frames)
    maps = map(measurement or Measurement(), pairs_of(clip, stabilise=stabilise))
    usable = clip.within(None)
    if usable is None:
        return maps
    return (np.where(usable, flow, np.float32(np.nan)) for flow in maps)


def normal_flow(
    frames: FrameSource,
    measurement: Measurement | None = None,
    *,
    stabilise: bool = False,
) -> Float[Host, "pairs rows cols"]:
    """The signed speed along the intensity gradient, in pixels a frame.

    It is exactly zero where nothing measurably moves, and NaN at masked pixels.
    Thresholds follow each pair's own
    contrast and noise, so the type and range of the grey levels make no difference.

    Args:
        frames: An array (time, rows, cols), a path, or an iterable of frames.
        measurement: The settings.
        stabilise: Remove the camera's part first, as the tasks do by default.
    """
    return np.stack(list(motion_maps(frames, measurement, stabilise=stabilise)))
