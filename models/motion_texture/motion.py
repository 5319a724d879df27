"""Fields that describe one pair's motion. None depends on the unit of grey levels."""

import functools
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float

from mixedstate.arrays import Host
from mixedstate.models.motion_texture.measurement import Measurement, window_sums

Image: TypeAlias = Float[Host, "rows cols"]

# These constants define the descriptors, so saved recognisers depend on all of them.
# One grey level of a typical picture, as a share of its contrast.
_GREY_LEVEL = 0.02
# asinh(v / scale) is linear below the scale and logarithmic above it, which draws in
# heavy tails. The scales of flow are in pixels a frame.
_DIFFERENCE_SCALE = 4 * _GREY_LEVEL
_NORMAL_FLOW_SCALE = 0.1
_LOCAL_FLOW_SCALE = 0.2
# Passes of `smoothed`, for local sizes and for the window of the local flow.
_SIZE_PASSES = 3
_FLOW_PASSES = 2
# Faint motion helps to tell textures apart, so this keeps more than a fit's map does.
_FINE_MEASUREMENT = Measurement(dead_band=0.02, significance=0)

# The share of the summed differences that each pair hands on to the next.
_RETENTION = 0.9
# A steady drift sums to about this many times one difference. More is a trail.
_LONGEST_SUM = 5
# Between these sizes of lasting change, a still scene passes into a moving one.
_FAINTEST = _GREY_LEVEL / 4
_CLEAREST = 3 * _GREY_LEVEL
# Once it is blurred, white noise stays below this share of its standard deviation.
_BLURRED_NOISE = 0.6

EARLIER = ("earlier", "earlier above", "earlier below", "earlier left", "earlier right")
"""The names of the covariates that come from the pair before."""


def smoothed(image: Image, passes: int) -> Image:
    """Repeated 3×3 means: nearly a Gaussian of variance ⅔ a pass."""
    total = _mirrored(image, passes)
    for _ in range(passes):
        total = window_sums(total, 3)
    return np.asarray(total * np.float32(9.0**-passes))


def _mirrored(image: Image, width: int) -> Host:
    """`np.pad(image, width, "symmetric")`, without its overhead on small images."""
    tall = np.concatenate([image[:width][::-1], image, image[::-1][:width]])
    return np.concatenate([tall[:, :width][:, ::-1], tall, tall[:, ::-1][:, :width]], 1)


class _LocalFlow(NamedTuple):
    """The flow at each pixel, and the mean squared difference that it explains."""

    right: Host
    down: Host
    explained: Host


class Past(NamedTuple):
    """What a pair hands on: its pattern, and a fading sum of the differences."""

    pattern: Host
    summed: Host


class Motion:
    """The fields of two standardised frames. Each is computed when first asked for.

    Args:
        first: The first frame.
        second: The second frame.
        past: That of the pair before, if there is one.
        normal_flow: The pair's motion map, in place of a finely measured one.
        noise: The standard deviation of the noise in the frames' difference.
    """

    def __init__(
        self,
        first: Image,
        second: Image,
        past: Past | None = None,
        normal_flow: Image | None = None,
        noise: float = 0.0,
    ) -> None:
        self._total = first + second
        self._change = second - first
        self._past = past
        self._noise = noise
        self._given_flow = normal_flow
        # Central differences of the mean frame, which is half of the total.
        padded = _mirrored(self._total, 1)
        self._slope_right = (padded[1:-1, 2:] - padded[1:-1, :-2]) / 4
        self._slope_down = (padded[2:, 1:-1] - padded[:-2, 1:-1]) / 4

    @functools.cached_property
    def _amplitude(self) -> Image:
        """The local root mean square of the frame difference."""
        return _local_size(self._change**2)

    @functools.cached_property
    def _local_flow(self) -> _LocalFlow:
        """The Lucas–Kanade flow, with a ridge that keeps it small on flat patches."""
        gx = self._slope_right
        gy = self._slope_down
        ridge = 2 * _GREY_LEVEL**2
        xx = smoothed(gx * gx, _FLOW_PASSES) + ridge
        yy = smoothed(gy * gy, _FLOW_PASSES) + ridge
        xy = smoothed(gx * gy, _FLOW_PASSES)
        xt = smoothed(gx * self._change, _FLOW_PASSES)
        yt = smoothed(gy * self._change, _FLOW_PASSES)
        determinant = np.maximum(xx * yy - xy * xy, _GREY_LEVEL**4)
        right = (xy * yt - yy * xt) / determinant
        down = (xy * xt - xx * yt) / determinant
        return _LocalFlow(right, down, explained=-(right * xt + down * yt))

    @functools.cached_property
    def pattern(self) -> Image:
        """The frame difference over its local size.

        Across one texture this varies far less than the strength of the motion does.
        """
        return np.asarray(self._change / self._amplitude)

    @property
    def bursts(self) -> Image:
        """The magnitude of the pattern."""
        return np.asarray(np.abs(self.pattern))

    @property
    def difference(self) -> Image:
        """The frame difference, with its heavy tails drawn in."""
        return np.asarray(np.arcsinh(self._change / _DIFFERENCE_SCALE))

    @functools.cached_property
    def normal_flow(self) -> Image:
        """The motion map, in pixels a frame."""
        if self._given_flow is not None:
            return self._given_flow

        def rows(at: slice) -> tuple[Host, Host]:
            return self._total[at], self._change[at]

        return _FINE_MEASUREMENT.flow(rows, self._total.shape, noise=0.0)

    @property
    def normal(self) -> Image:
        """The normal flow, with its heavy tails drawn in."""
        return np.asarray(np.arcsinh(self.normal_flow * (1 / _NORMAL_FLOW_SCALE)))

    @functools.cached_property
    def right(self) -> Image:
        """The local flow to the right, with its heavy tails drawn in."""
        return np.asarray(np.arcsinh(self._local_flow.right * (1 / _LOCAL_FLOW_SCALE)))

    @functools.cached_property
    def down(self) -> Image:
        """The local flow downward, with its heavy tails drawn in."""
        return np.asarray(np.arcsinh(self._local_flow.down * (1 / _LOCAL_FLOW_SCALE)))

    @property
    def coherence(self) -> Image:
        """The share of the frame difference that the local flow explains."""
        return np.asarray(self._local_flow.explained / self._amplitude**2)

    @property
    def strength(self) -> Image:
        """The log of the frame difference's local size, in grey levels."""
        return np.asarray(np.log(self._amplitude / _GREY_LEVEL))

    @property
    def speed(self) -> Image:
        """The log of that size over the local size of the gradient."""
        return np.asarray(np.log(self._amplitude / self._steepness))

    @functools.cached_property
    def _steepness(self) -> Image:
        return _local_size(self._slope_right**2 + self._slope_down**2)

    @property
    def brightness(self) -> Image:
        """The mean of the two frames."""
        return np.asarray(self._total / 2)

    @property
    def detail(self) -> Image:
        """The log of the gradient's local size."""
        return np.asarray(np.log(self._steepness))

    @functools.cached_property
    def _blurred_change(self) -> Image:
        return smoothed(self._change, 1)

    @functools.cached_property
    def _summed(self) -> Image:
        """The recent differences. Noise cancels in their sum, and slow motion adds."""
        if self._past is None:
            return self._blurred_change
        return np.asarray(self._blurred_change + _RETENTION * self._past.summed)

    @functools.cached_property
    def _lasting_energy(self) -> Image:
        """The local mean square of that sum, where something still moves."""
        present = smoothed(self._blurred_change**2, _SIZE_PASSES)
        summed = smoothed(self._summed**2, _SIZE_PASSES)
        return np.asarray(np.minimum(summed, _LONGEST_SUM**2 * present))

    @property
    def lasting(self) -> Image:
        """The log size of the lasting change, which is alike for all clear motion."""
        floor = max(_FAINTEST, _BLURRED_NOISE * self._noise)
        energy = np.minimum(self._lasting_energy + floor**2, _CLEAREST**2)
        return np.asarray(np.log(energy / _CLEAREST**2) / 2)

    @property
    def moving(self) -> Bool[Host, "rows cols"]:
        """Where the lasting change is beyond both a grey level and the noise."""
        least = max(_GREY_LEVEL, _BLURRED_NOISE * self._noise)
        return self._lasting_energy > least**2

    def as_past(self) -> Past:
        """What the next pair needs of this one."""
        return Past(self.pattern, self._summed)

    @property
    def has_past(self) -> bool:
        """Whether a pair came before this one."""
        return self._past is not None

    @property
    def earlier(self) -> dict[str, Host] | None:
        """The pattern of the pair before, at each pixel and at its four neighbours.

        A regression on these shows how the pattern persists, and which way it drifts.
        """
        if self._past is None:
            return None
        padded = _mirrored(self._past.pattern, 1)
        above = padded[:-2, 1:-1]
        below = padded[2:, 1:-1]
        left = padded[1:-1, :-2]
        right = padded[1:-1, 2:]
        return dict(zip(EARLIER, (self._past.pattern, above, below, left, right)))


def _local_size(squares: Image) -> Image:
    """The root of a local mean of squares, and never less than one grey level."""
    return np.asarray(np.sqrt(smoothed(squares, _SIZE_PASSES) + _GREY_LEVEL**2))
