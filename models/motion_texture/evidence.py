"""What a pair shows in each cell of a grid: the moments of every channel."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from mixedstate.arrays import Host, Shape
from mixedstate.errors import DataError
from mixedstate.inference.fitting.moments import Moments, in_cells
from mixedstate.models.motion_texture.channels import Channel
from mixedstate.models.motion_texture.settings import SegmentationSettings
from mixedstate.models.video.framing import checked_mask

SMALLEST_SIDE = 16
# Cells shrink, if need be, so that there are this many along each side.
_FEWEST_CELLS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """Square cells on a frame. Pixels beyond the last whole cell belong to none.

    Attributes:
        frame: The shape of the frame.
        side: The side of a cell, in pixels.
        inside: Which cells are mostly within the user's mask. The rest show nothing.
    """

    frame: Shape
    side: int
    inside: Bool[Host, " cells"]

    @classmethod
    def on(
        cls, frame: Shape, settings: SegmentationSettings, mask: Host | None = None
    ) -> "Grid":
        """The grid for frames of a shape."""
        if min(frame) < SMALLEST_SIDE:
            raise DataError(
                f"frames of shape {frame} are too small to segment; "
                f"sides need {SMALLEST_SIDE} pixels"
            )
        affordable = math.ceil(math.sqrt(math.prod(frame) / settings.most_cells))
        side = max(settings.cell_side, affordable)
        side = min(side, min(frame) // _FEWEST_CELLS)
        region = checked_mask(mask, frame)
        inside = np.asarray(in_cells(region, side, 2)).mean(0) > 0.5
        if not inside.any():
            raise DataError(f"the mask covers no cell of {side}×{side} pixels")
        return cls(frame, side, inside)

    @property
    def shape(self) -> Shape:
        """The rows and columns of cells."""
        return tuple(length // self.side for length in self.frame)

    def means(self, images: Float[Host, "n rows cols"]) -> Float[Host, "n cells"]:
        """The mean of each image over each cell."""
        return np.asarray(in_cells(images, self.side, 2).mean(-2))

    def spread(self, values: Float[Host, "n cells"]) -> Float[Host, "n rows cols"]:
        """Each cell's value at all of its pixels, and zero beyond the cells."""
        blocks = values.reshape(-1, *self.shape)
        blocks = blocks.repeat(self.side, 1).repeat(self.side, 2)
        pixels = np.zeros((len(values), *self.frame), values.dtype)
        pixels[:, : blocks.shape[1], : blocks.shape[2]] = blocks
        return pixels


@dataclasses.dataclass(frozen=True, eq=False)
class Evidence:
    """What one pair, or a blend of several, shows in each cell.

    Attributes:
        grid: The cells.
        moments: For each channel that least squares can fit, the moments of each cell.
        moving: The share of each cell's pixels that move.
        fields: For each other channel, its field. A blend keeps that of one pair.
        known_scores: The mean score of a pixel of each cell under each known model.
    """

    grid: Grid
    moments: dict[Channel, Moments]
    moving: Float[Host, " cells"]
    fields: dict[Channel, Host] = dataclasses.field(default_factory=dict)
    known_scores: Float[Host, "models cells"] | None = None

    @property
    def weight(self) -> float:
        """The total weight of the channels."""
        return float(sum(channel.weight for channel in [*self.moments, *self.fields]))

    @property
    def total_weight(self) -> float:
        """That weight, summed over the cells."""
        return self.weight * int(self.grid.inside.sum())

    def within_mask(self) -> "Evidence":
        """This evidence, with none for the cells outside the mask."""
        inside = self.grid.inside
        if inside.all():
            return self
        moments = {
            channel: Moments(own.products * inside[:, None, None], own.sites * inside)
            for channel, own in self.moments.items()
        }
        known = None if self.known_scores is None else self.known_scores * inside
        return Evidence(self.grid, moments, self.moving * inside, self.fields, known)

    def blended(self, other: "Evidence", share: float | Host) -> "Evidence":
        """A weighted mean, with that share (or one for each cell) for `other`."""
        moments = {
            channel: own.blended(other.moments[channel], share)
            for channel, own in self.moments.items()
        }
        known = self.known_scores
        if known is not None:
            known = known + np.float32(share) * (other.known_scores - known)
        moving = self.moving + np.float32(share) * (other.moving - self.moving)
        return Evidence(self.grid, moments, moving, self.fields, known)

    def completed(self, other: "Evidence") -> "Evidence":
        """This evidence, with that of `other` for any channel that it lacks."""
        moments = other.moments | self.moments
        fields = other.fields | self.fields
        return dataclasses.replace(self, moments=moments, fields=fields)

    def only_moments(self) -> "Evidence":
        """The evidence of those channels that are quick to fit."""
        return Evidence(self.grid, self.moments, self.moving)

    def moving_shares(
        self, weights: Float[Host, "classes rows cols"]
    ) -> Float[Host, " classes"]:
        """The share of each class's pixels that move; 0 for an empty class."""
        members = weights.reshape(len(weights), -1) * self.grid.inside
        return np.asarray(members @ self.moving / np.maximum(members.sum(1), 1))


def mean_of(evidence: Sequence[Evidence]) -> Evidence:
    """The mean of several pairs' evidence."""
    mean = evidence[0]
    for count, more in enumerate(evidence[1:], start=2):
        mean = mean.blended(more, 1 / count)
    return mean
