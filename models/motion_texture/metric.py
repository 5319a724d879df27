"""A distance between descriptors, learned from how much they vary within a class."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mixedstate.arrays import Host

_DIRECTIONS = 16
_CLIP_WEIGHT = (
    6.0  # of the scatter between clips of a class, against that within a clip
)


class Observed(NamedTuple):
    """A clip's descriptor, and the main directions in which it varies over the clip's quadrants and pairs."""

    vector: Host
    spread: Host

    @classmethod
    def of(cls, vector: Host, covariance: Host) -> "Observed":
        """From the whole covariance, of which `spread` is a short square root."""
        values, axes = np.linalg.eigh(covariance)
        return cls(
            vector,
            np.round(axes * np.sqrt(np.maximum(values, 0)), 5).T[-_DIRECTIONS:].copy(),
        )


class Metric(NamedTuple):
    """Whitening, then a mean of absolute or squared differences.

    Attributes:
        whitening: Descriptors are multiplied by this.
        power: 2 once some class has several clips. With one clip each, the variation between clips is
            only a guess, and 1 forgives the few entries that then stray.
    """

    whitening: Host
    power: int

    @classmethod
    def learn(
        cls, vectors: Host, classes: Host, scatter: Host, shrinkage: float
    ) -> "Metric":
        """From each clip's vector and class number, and the mean scatter within clips."""
        offsets = vectors - np.array([vectors[classes == k].mean(0) for k in classes])
        within = scatter + _CLIP_WEIGHT * offsets.T @ offsets / len(vectors)
        scale = np.sqrt(within.diagonal() + 0.1 * vectors.var(0) + 1e-5)
        values, axes = np.linalg.eigh(
            (1 - shrinkage) * within / scale / scale[:, None]
            + shrinkage * np.eye(len(scale))
        )
        whitening = (axes / np.sqrt(values)) @ axes.T / scale[:, None]
        return cls(
            np.round(whitening, 4), 2 if len(set(classes)) < len(classes) else 1
        )  # rounded for small files

    def to_classes(self, vector: Host, examples: Sequence[Host]) -> Host:
        """The distance to each class: mostly to its mean, and partly to its nearest clip."""

        def norm(differences: Host) -> Host:
            return np.asarray(
                np.mean(np.abs(differences @ self.whitening) ** self.power, axis=-1)
                ** (1 / self.power)
            )

        return np.array(
            [
                (2 * norm(clips.mean(0) - vector) + norm(clips - vector).min()) / 3
                for clips in examples
            ]
        )
