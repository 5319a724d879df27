"""A distance between descriptors, learned from how much they vary within a class."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mixedstate.arrays import Host
from mixedstate.models.motion_texture.settings import RECOGNITION

# Rounding keeps the saved files small.
_SPREAD_DECIMALS = 5
_WHITENING_DECIMALS = 4


class Observed(NamedTuple):
    """A clip's descriptor, and how it varies over the clip's quadrants and pairs.

    Attributes:
        vector: The descriptor.
        spread: The principal directions of the variation, each scaled by its standard
            deviation, so that spreadᵀ·spread is close to the covariance.
    """

    vector: Host
    spread: Host

    @classmethod
    def of(
        cls,
        vector: Float[Host, " features"],
        covariance: Float[Host, "features features"],
    ) -> "Observed":
        """From the whole covariance."""
        variances, axes = np.linalg.eigh(covariance)
        root = axes * np.sqrt(np.maximum(variances, 0))
        largest = root.T[-RECOGNITION.directions :]
        return cls(vector, np.round(largest, _SPREAD_DECIMALS).copy())


class Metric(NamedTuple):
    """Whitening, then a mean of absolute or squared differences.

    Attributes:
        whitening: Descriptors are multiplied by this.
        power: 2 once some class has several clips. With one clip each, the variation
            between clips is only a guess, and 1 forgives the few entries that stray.
    """

    whitening: Host
    power: int

    @classmethod
    def learn(
        cls,
        vectors: Float[Host, "clips features"],
        classes: Int[Host, " clips"],
        scatter: Float[Host, "features features"],
        shrinkage: float | int,
    ) -> "Metric":
        """From each clip's vector and class, and the mean scatter within clips."""
        class_means = [vectors[classes == k].mean(0) for k in range(classes.max() + 1)]
        offsets = vectors - np.array(class_means)[classes]
        within = scatter + RECOGNITION.clip_weight * offsets.T @ offsets / len(vectors)
        variances = within.diagonal() + RECOGNITION.overall_share * vectors.var(0)
        scale = np.sqrt(variances + RECOGNITION.variance_floor)

        # The inverse square root of the correlations, shrunk toward the identity.
        shrunk = (1 - shrinkage) * within / scale / scale[:, None]
        shrunk += shrinkage * np.eye(len(scale))
        eigenvalues, axes = np.linalg.eigh(shrunk)
        whitening = (axes / np.sqrt(eigenvalues)) @ axes.T / scale[:, None]

        several_clips = len(set(classes)) < len(classes)
        power = 2 if several_clips else 1
        return cls(np.round(whitening, _WHITENING_DECIMALS), power)

    def between(
        self, first: Float[Host, "rows features"], second: Float[Host, "cols features"]
    ) -> Float[Host, "rows cols"]:
        """The distance between each two descriptors, which are already whitened."""
        from scipy.spatial.distance import cdist

        norms = cdist(first, second, "minkowski", p=self.power)
        return np.asarray(norms / first.shape[1] ** (1 / self.power))
