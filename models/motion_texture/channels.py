"""Several mixed-state views of one pair's motion. None depends on brightness or on overall contrast."""

import functools
from typing import NamedTuple

import numpy as np

from mixedstate.arrays import Host
from mixedstate.graphs.base import Offset
from mixedstate.models.motion_texture.measurement import Measurement, window_sums
from mixedstate.models.motion_texture.model import DIRECTIONS

NEAR = tuple(DIRECTIONS.values())
CROSS = (*NEAR, (0, 2), (2, 0))
WIDE = (*CROSS, (1, 2), (2, 1), (1, -2), (2, -1), (2, 2), (2, -2))
_LEVEL = 0.02  # one grey level of a typical picture, as a share of its contrast
_FLOW = Measurement(dead_band=0.02, significance=0)


class Channel(NamedTuple):
    """A field, and what its conditional mean is regressed on: neighbours and covariates."""

    values: Host
    offsets: tuple[Offset, ...] = ()
    covariates: tuple[Host, ...] = ()
    has_atom: bool = True


def smoothed(image: Host, passes: int) -> Host:
    """Repeated 3×3 means: nearly a Gaussian of variance ⅔ a pass."""
    image = np.pad(image, passes, "symmetric")
    for _ in range(passes):
        image = window_sums(image, 3)
    return np.asarray(image * np.float32(9.0**-passes))


class Motion:
    """The channels of two standardised frames. Each is computed when first asked for."""

    def __init__(self, first: Host, second: Host) -> None:
        self._total, self._change = first + second, second - first
        padded = np.pad(self._total, 1, "edge")
        self._slopes = (
            (padded[1:-1, 2:] - padded[1:-1, :-2]) / 4,
            (padded[2:, 1:-1] - padded[:-2, 1:-1]) / 4,
        )

    @functools.cached_property
    def _amplitude(self) -> Host:
        return np.asarray(np.sqrt(smoothed(self._change**2, 3) + _LEVEL**2))

    @functools.cached_property
    def _steepness(self) -> Host:
        return np.asarray(
            np.sqrt(
                smoothed(self._slopes[0] ** 2 + self._slopes[1] ** 2, 3) + _LEVEL**2
            )
        )

    @functools.cached_property
    def _local_flow(self) -> tuple[Host, Host, Host]:
        (gx, gy), change = self._slopes, self._change
        xx, xy, yy, bx, by = (
            smoothed(product, 2)
            for product in (gx * gx, gx * gy, gy * gy, gx * change, gy * change)
        )
        xx, yy = xx + 2 * _LEVEL**2, yy + 2 * _LEVEL**2
        determinant = np.maximum(xx * yy - xy * xy, _LEVEL**4)
        right, down = (
            (xy * by - yy * bx) / determinant,
            (xy * bx - xx * by) / determinant,
        )
        return right, down, -(right * bx + down * by)

    @property
    def pattern(self) -> Channel:
        """The frame difference over its local size. Textures vary in strength far more than in this."""
        return Channel(self._change / self._amplitude, CROSS)

    @property
    def difference(self) -> Channel:
        """The frame difference, with its heavy tails drawn in."""
        return Channel(np.arcsinh(self._change / (4 * _LEVEL)), NEAR)

    @property
    def normal(self) -> Channel:
        """Normal flow, likewise."""
        return Channel(
            np.arcsinh(
                10
                * _FLOW.flow(
                    lambda at: (self._total[at], self._change[at]),
                    self._total.shape,
                    0.0,
                )
            ),
            NEAR,
        )

    @property
    def right(self) -> Channel:
        """Local flow to the right."""
        return Channel(np.arcsinh(5 * self._local_flow[0]), NEAR, has_atom=False)

    @property
    def down(self) -> Channel:
        """Local flow downward."""
        return Channel(np.arcsinh(5 * self._local_flow[1]), NEAR, has_atom=False)

    @property
    def coherence(self) -> Channel:
        """The share of the difference that local flow explains."""
        return Channel(self._local_flow[2] / self._amplitude**2, has_atom=False)

    @property
    def strength(self) -> Channel:
        """The log of the difference's local size."""
        return Channel(np.log(self._amplitude / _LEVEL), CROSS, has_atom=False)

    @property
    def speed(self) -> Channel:
        """The same relative to the local gradient."""
        return Channel(np.log(self._amplitude / self._steepness), CROSS, has_atom=False)

    @property
    def bursts(self) -> Channel:
        """The magnitude of the pattern."""
        return Channel(np.abs(self._change) / self._amplitude, NEAR, has_atom=False)
