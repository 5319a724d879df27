"""Measuring each pair of a clip in every channel of a segmentation."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.fields import check_fields
from mixedstate.inference.fitting.least_squares import LeastSquares
from mixedstate.inference.fitting.moments import Moments
from mixedstate.model import AutoModel
from mixedstate.models.motion_texture.channels import NORMAL, Channel
from mixedstate.models.motion_texture.evidence import Evidence, Grid
from mixedstate.models.motion_texture.known import KnownModels
from mixedstate.models.motion_texture.measurement import MeasuredPair, noise_level
from mixedstate.models.motion_texture.motion import Motion, Past
from mixedstate.models.motion_texture.settings import SegmentationSettings
from mixedstate.models.video.camera import resampled


class Observation(NamedTuple):
    """A pair and its evidence. A repeated frame gives none."""

    source: MeasuredPair
    evidence: Evidence | None


class Observer:
    """Turns each pair of a clip in turn into evidence.

    Args:
        settings: They hold the channels and the size of the cells.
        known: The known classes, which score each pair's motion map.
        template: The model of the normal flow, in place of its channel's own.
        shares_flow: Whether that channel takes the pair's motion map, in place of a
            finer one of its own.
        mask: True at the pixels that count.
    """

    def __init__(
        self,
        settings: SegmentationSettings,
        known: KnownModels | None = None,
        template: AutoModel | None = None,
        shares_flow: bool = False,
        mask: Host | None = None,
    ) -> None:
        self._settings = settings
        self._template = template
        self._shares_flow = shares_flow
        self._channels = settings.channels
        if template is not None:
            self._channels = _with_template(settings.channels, template)
        self._by_moments = {c for c in self._channels if LeastSquares.serves(c.model)}
        self._known = known
        self._mask = mask
        self._grid: Grid | None = None
        self._past: Past | None = None

    def __call__(self, source: MeasuredPair) -> Observation:
        """The evidence of the next pair."""
        if source.pair.repeated:
            return Observation(source, None)
        pair = source.pair
        if self._grid is None:
            self._grid = Grid.on(pair.first.shape, self._settings, self._mask)
        grid = self._grid
        scale = pair.scale()
        noise = noise_level(pair.first, pair.second, scale)
        flow = source.flow if self._shares_flow else None
        motion = Motion(scale(pair.first), scale(pair.second), self._past, flow, noise)
        self._past = motion.as_past()
        if pair.removed is not None:
            # The next pair lies where the camera has moved to.
            self._past = Past(*(resampled(part, -pair.removed) for part in self._past))
        if self._template is not None:
            check_fields(self._template, motion.normal_flow)

        moments = {}
        fields = {}
        for channel in self._channels:
            covariates = channel.covariates(motion) if channel.covariates else {}
            if covariates is None:
                continue
            field = channel.measure(motion)
            if channel in self._by_moments:
                moments[channel] = Moments.by_cell(
                    channel.model, field, grid.side, covariates=covariates
                )
            else:
                fields[channel] = field
        known_scores = None
        if self._known is not None:
            known_scores = self._known.scores(source.flow, grid)
        (moving,) = grid.means(motion.moving[None].astype(np.float32))
        evidence = Evidence(grid, moments, moving, fields, known_scores)
        return Observation(source, evidence.within_mask())


def _with_template(
    channels: Sequence[Channel], template: AutoModel
) -> tuple[Channel, ...]:
    """The channels, with the template as the model of the untransformed normal flow."""
    names = [channel.name for channel in channels]
    if NORMAL not in names:
        raise DataError(f"a template needs a channel named {NORMAL!r}, among {names}")
    at = names.index(NORMAL)
    normal = Channel(NORMAL, attrgetter("normal_flow"), template, channels[at].weight)
    return (*channels[:at], normal, *channels[at + 1 :])
