"""A recogniser's training clips, and the distances to their classes."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from mixedstate.arrays import Host
from mixedstate.models.motion_texture.descriptors import model_divergence
from mixedstate.models.motion_texture.metric import Metric
from mixedstate.models.motion_texture.settings import RECOGNITION

# Their median and quantile need no more clips than this, however many there are.
_MOST_CALIBRATION_CLIPS = 400


class Gallery:
    """The descriptors of each class, whitened once.

    The distance to a class is a blend of those to its mean and to its nearest clip.

    Args:
        examples: The descriptors of each class.
        metric: None stands for the published divergence, to the nearest clip alone.
    """

    def __init__(self, examples: Sequence[Host], metric: Metric | None) -> None:
        self._metric = metric
        self._sizes = np.array([len(clips) for clips in examples])
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._points = self._whitened(np.concatenate(examples))
        self._means = np.add.reduceat(self._points, self._starts) / self._sizes[:, None]

    def distances(
        self, vectors: Float[Host, "clips features"]
    ) -> Float[Host, "clips classes"]:
        """From some descriptors to each class."""
        points = self._whitened(vectors)
        to_clips = self._between(points, self._points)
        return self._blended(to_clips, self._between(points, self._means))

    def threshold(self) -> float:
        """A distance that most clips of known classes are within, and others beyond."""
        classes = np.repeat(np.arange(len(self._sizes)), self._sizes)
        ranks = np.arange(len(classes)) - self._starts[classes]
        chosen = np.flatnonzero(ranks < RECOGNITION.calibration_clips)
        chosen = chosen[:: math.ceil(len(chosen) / _MOST_CALIBRATION_CLIPS)]
        is_own = classes[chosen, None] == np.arange(len(self._sizes))
        distances = self._held_out_distances(chosen, classes[chosen])

        # With a single class, the unit of the whitened distance has to serve.
        threshold = 1.0
        if len(self._sizes) > 1:
            to_rivals = np.where(is_own, np.inf, distances).min(1)
            threshold = RECOGNITION.rival_share * float(np.median(to_rivals))
        to_own = distances[is_own & (self._sizes > 1)]
        if to_own.size:
            usual = float(np.quantile(to_own, RECOGNITION.own_quantile))
            threshold = max(threshold, RECOGNITION.own_margin * usual)
        return threshold

    def _held_out_distances(
        self, clips: Int[Host, " clips"], classes: Int[Host, " clips"]
    ) -> Float[Host, "clips classes"]:
        """From training clips to each class, each left out of its own."""
        rows = np.arange(len(clips))
        to_clips = self._between(self._points[clips], self._points)
        to_clips[rows, clips] = np.inf
        # The mean of the other n − 1 clips is n / (n − 1) times as far as that of all.
        to_means = self._between(self._points[clips], self._means)
        sizes = self._sizes[classes]
        to_means[rows, classes] *= sizes / np.maximum(sizes - 1, 1)
        return self._blended(to_clips, to_means)

    def _blended(self, to_clips: Host, to_means: Host) -> Host:
        to_nearest: Host = np.minimum.reduceat(to_clips, self._starts, axis=1)
        if self._metric is None:
            return to_nearest
        share = RECOGNITION.nearest_share
        return np.asarray((1 - share) * to_means + share * to_nearest)

    def _whitened(self, vectors: Host) -> Host:
        if self._metric is None:
            return vectors
        return np.asarray(vectors @ self._metric.whitening)

    def _between(self, first: Host, second: Host) -> Host:
        if self._metric is not None:
            return self._metric.between(first, second)
        return np.array([model_divergence(second, vector) for vector in first])
