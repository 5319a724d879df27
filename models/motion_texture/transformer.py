"""Describing whole clips, as a scikit-learn transformer."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin

from mixedstate.arrays import Data, Host
from mixedstate.errors import DataError
from mixedstate.io.frames import Frames, FrameSource, read_frames
from mixedstate.models.labelling import is_published
from mixedstate.models.motion_texture import descriptors
from mixedstate.models.motion_texture.comparability import settings_of
from mixedstate.models.motion_texture.fitting import fit_clip
from mixedstate.models.motion_texture.measurement import Measurement
from mixedstate.models.motion_texture.metric import Observed
from mixedstate.models.video.framing import checked_mask, scene_of
from mixedstate.models.video.pairs import pairs_of
from mixedstate.threads import one_blas_thread


class Described(NamedTuple):
    """A measured clip, which the estimators take in place of its frames."""

    observed: Observed
    settings: dict[str, Any]

    def to_record(self) -> dict[str, Any]:
        """As plain data."""
        return {**self.observed._asdict(), "measurement": self.settings}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Described":
        """The inverse of `to_record`."""
        observed = Observed(np.array(record["vector"]), np.array(record["spread"]))
        return cls(observed, record["measurement"])


Clips = Iterable[FrameSource | Described]
"""Clips of any sizes and lengths, each as frames or already described."""


class MotionDescriptor(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Turns clips of any size and length into vectors of equal length.

    Args:
        preset: "default" gives 315 numbers: the fitted parameters of nine views of the
            motion at three scales. "published" gives the 11 parameters, then their
            simulated statistics per site.
        downscale: Reduce frames this many times first.
        seed: For the simulation.
        stabilise: As for `fit_clip`.
    """

    def __init__(
        self,
        preset: str = "default",
        downscale: int = 1,
        seed: int = 0,
        stabilise: bool = True,
    ) -> None:
        self.preset = preset
        self.downscale = downscale
        self.seed = seed
        self.stabilise = stabilise

    def fit(self, clips: Clips, y: object = None) -> "MotionDescriptor":
        """There is nothing to learn."""
        return self

    def transform(self, clips: Clips) -> Any:
        """One row for each clip, in an array or whatever `set_output` chose."""
        vectors = [self.describe(clip).observed.vector for clip in listed(clips)]
        return np.array(vectors)

    def get_feature_names_out(self, input_features: object = None) -> Host:
        """The name of each column."""
        if is_published(self.preset):
            return np.array(descriptors.published_feature_names(), object)
        return np.array(descriptors.feature_names(), object)

    def describe(
        self, clip: FrameSource | Described, mask: Data | None = None
    ) -> Described:
        """Measure one clip, or the part of it where `mask` is true."""
        if isinstance(clip, Described):
            return clip
        frames = read_frames(clip, downscale=self.downscale)
        if is_published(self.preset):
            model = fit_clip(frames, mask=mask, stabilise=self.stabilise).model
            vector = descriptors.describe_model(model, self.seed)
            no_spread = np.zeros((1, 1))
            observed = Observed(vector, no_spread)
            settings = settings_of(frames, Measurement(), self.stabilise)
            return Described(observed, settings)
        observed = _observe(frames, mask, self.stabilise)
        return Described(observed, settings_of(frames, None, self.stabilise))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.two_d_array = False
        return tags


@one_blas_thread()
def _observe(frames: Frames, mask: Data | None, stabilise: bool) -> Observed:
    """A clip's mean descriptor, and its covariance over quadrants and over pairs."""
    frames, mask = scene_of(frames, mask, stabilise)
    quadrants = None
    count = 0
    totals = np.zeros(())
    products = np.zeros(())
    for pair in pairs_of(frames, stabilise=stabilise):
        if pair.repeated or pair.uneven:
            continue
        if quadrants is None:
            quadrants = descriptors.quadrants(checked_mask(mask, pair.first.shape))
        # A row for each quadrant, and a last one for the whole region.
        rows = descriptors.describe(pair, quadrants)
        count += 1
        totals = totals + rows
        products = products + np.outer(rows[-1], rows[-1])
    if count == 0:
        raise DataError(
            f"{frames.name}: nothing moves in this clip, "
            "so it has no texture to recognise"
        )
    vector = totals[-1] / count
    offsets = (totals[:-1] - totals[-1]) / count
    over_quadrants = offsets.T @ offsets / len(offsets)
    over_pairs = products / count - np.outer(vector, vector)
    return Observed.of(vector, over_quadrants + over_pairs)


def listed(clips: Clips) -> Clips:
    """The clips, unless they are really one clip, which is iterable too."""
    single = isinstance(clips, str | os.PathLike | Frames | Described)
    if single or getattr(clips, "ndim", None) == 3:
        raise DataError("this takes a list of clips; put a single clip in brackets")
    return clips
