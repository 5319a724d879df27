"""Recognising dynamic textures, as scikit-learn estimators."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.io.files import PathLike, read_document, write_document
from mixedstate.io.frames import Frames, FrameSource, read_frames
from mixedstate.models.labelling import check_preset
from mixedstate.models.motion_texture import descriptors
from mixedstate.models.motion_texture.fitting import (
    fit_clip,
    require_same_settings,
    settings_of,
)
from mixedstate.models.motion_texture.measurement import Measurement
from mixedstate.models.motion_texture.metric import Metric, Observed
from mixedstate.models.video.pairs import pairs_of
from mixedstate.table import Table

VERSION = 1
_REACH = 0.7  # of the distance from a class to its nearest rival, beyond which a clip is a stranger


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
        return cls(
            Observed(np.array(record["vector"]), np.array(record["spread"])),
            record["measurement"],
        )


class MotionDescriptor(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Turns clips of any size and length into vectors of equal length.

    Args:
        preset: "default" gives 315 numbers: the fitted parameters of nine views of the motion at three
            scales. "published" gives the 11 parameters, then their simulated statistics per site.
        downscale: Reduce frames this many times first.
        seed: For the simulation.
    """

    def __init__(
        self, preset: str = "default", downscale: int = 1, seed: int = 0
    ) -> None:
        self.preset, self.downscale, self.seed = preset, downscale, seed

    def fit(self, clips: Iterable[FrameSource], y: object = None) -> Self:
        """There is nothing to learn."""
        return self

    def transform(self, clips: Iterable[FrameSource]) -> Host:
        """One row for each clip."""
        return np.array(
            [self.describe(clip).observed.vector for clip in _listed(clips)]
        )

    def describe(
        self, clip: "FrameSource | Described", mask: Host | None = None
    ) -> Described:
        """Measure one clip, or the part of it where `mask` is true."""
        if isinstance(clip, Described):
            return clip
        frames = read_frames(clip, downscale=self.downscale)
        if check_preset(self.preset):
            vector = descriptors.describe_model(
                fit_clip(frames, mask=mask).model, self.seed
            )
            return Described(
                Observed(vector, np.zeros((1, 1))), settings_of(frames, Measurement())
            )
        return Described(
            _observe(frames, mask),
            {"downscale": frames.downscale, "stride": frames.numbers.step},
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = tags.input_tags.two_d_array = False
        return tags


def _observe(frames: Frames, mask: Host | None) -> Observed:
    count, total, products, regions = 0, np.zeros(()), np.zeros(()), None
    for pair in pairs_of(frames):
        if not (pair.repeated or pair.uneven):
            if mask is not None and (
                np.shape(mask) != pair.first.shape or not np.any(mask)
            ):
                raise DataError(
                    f"{frames.name}: the mask must have shape {pair.first.shape} and not be empty"
                )
            regions = regions or descriptors.quadrants(
                np.ones(pair.first.shape, bool)
                if mask is None
                else np.asarray(mask, bool)
            )
            rows = descriptors.describe(pair, regions)
            count, total, products = (
                count + 1,
                total + rows,
                products + np.outer(rows[-1], rows[-1]),
            )
    if not count:
        raise DataError(
            f"{frames.name}: nothing moves in this clip, so it has no texture to recognise"
        )
    vector, offsets = total[-1] / count, (total[:-1] - total[-1]) / count
    return Observed.of(
        vector,
        offsets.T @ offsets / len(offsets)
        + products / count
        - np.outer(vector, vector),
    )


def _listed(clips: Any) -> Iterable[Any]:
    if (
        isinstance(clips, str | os.PathLike | Frames | Described)
        or getattr(clips, "ndim", None) == 3
    ):
        raise DataError("this takes a list of clips; put a single clip in brackets")
    return clips  # type: ignore[no-any-return]


class Recognizer(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Names the dynamic texture in a clip. It learns from as little as one pair of frames for each class.

    Args:
        preset: "default" compares descriptors under a learned distance. "published" takes the nearest
            11-parameter model by simulated symmetrised Kullback–Leibler divergence.
        unknown: What `predict` answers for a clip that is far from every class. With None, it always
            gives the nearest class.
        tolerance: Multiplies the distance beyond which a clip is unknown.
        shrinkage: From above 0 to 1: how far the learned correlations are shrunk toward none.
        downscale: Reduce frames this many times first.
        seed: For the published preset's simulations.

    Example:
        >>> from mixedstate.models import motion_texture as mt
        >>> kinds = ["waves", "leaves", "steam"]
        >>> recognizer = mt.Recognizer().fit([mt.render(kind, frames=2) for kind in kinds], kinds)
        >>> recognizer.predict([mt.render("steam", seed=1)]).tolist()
        ['steam']
    """

    def __init__(
        self,
        preset: str = "default",
        unknown: Any = None,
        tolerance: float = 1.0,
        shrinkage: float = 0.5,
        downscale: int = 1,
        seed: int = 0,
    ) -> None:
        self.preset, self.unknown, self.tolerance = preset, unknown, tolerance
        self.shrinkage, self.downscale, self.seed = shrinkage, downscale, seed

    @property
    def descriptor(self) -> MotionDescriptor:
        """The transformer that measures clips as this recogniser does."""
        return MotionDescriptor(self.preset, self.downscale, self.seed)

    def fit(self, clips: Iterable["FrameSource | Described"], y: Sequence[Any]) -> Self:
        """Learn from clips, which may differ in size and length, and the class of each."""
        if not 0 < self.shrinkage <= 1:
            raise DataError(
                f"shrinkage must be above 0 and at most 1, not {self.shrinkage}"
            )
        vectors, scatter, settings = list[Host](), np.zeros(()), None
        for observed, own in map(self.descriptor.describe, _listed(clips)):
            require_same_settings(
                settings := settings or own, own, "the training clips"
            )
            vectors, scatter = (
                [*vectors, observed.vector],
                scatter + observed.spread.T @ observed.spread,
            )
        if not vectors or np.shape(y) != (len(vectors),):
            raise DataError(
                f"need one class name for each of one or more clips, not {np.size(y)} for {len(vectors)}"
            )
        self.classes_, numbers = np.unique(np.asarray(y), return_inverse=True)
        self.settings_ = dict(settings or {})
        self.examples_ = [
            np.array(vectors)[numbers == k] for k in range(len(self.classes_))
        ]
        published = check_preset(self.preset)
        self.metric_ = (
            None
            if published
            else Metric.learn(
                np.array(vectors), numbers, scatter / len(vectors), self.shrinkage
            )
        )
        self.threshold_ = self._calibrate()
        return self

    def _distances(self, vector: Host, examples: Sequence[Host]) -> Host:
        if self.metric_ is None:
            return np.array(
                [
                    descriptors.model_divergence(clips, vector).min()
                    for clips in examples
                ]
            )
        return np.asarray(self.metric_.to_classes(vector, examples))

    def _calibrate(self) -> float:
        """A distance that most clips of a known class stay within, and most others exceed."""
        own, rivals = [], []
        for k, clips in enumerate(self.examples_):
            for n in range(min(len(clips), 20)):
                others = [*self.examples_[:k], *self.examples_[k + 1 :]]
                rivals += [self._distances(clips[n], others).min()] if others else []
                own += (
                    [self._distances(clips[n], [np.delete(clips, n, 0)])[0]]
                    if len(clips) > 1
                    else []
                )
        return float(
            max(
                _REACH * np.median(rivals) if rivals else 1.0,
                1.2 * np.quantile(own, 0.9) if own else 0.0,
            )
        )

    def distances(self, clips: Iterable["FrameSource | Described"]) -> Host:
        """From each clip, by row, to each of `classes_`."""
        check_is_fitted(self)
        rows = []
        for observed, settings in map(self.descriptor.describe, _listed(clips)):
            require_same_settings(
                self.settings_, settings, "the recogniser and the clip"
            )
            rows.append(self._distances(observed.vector, self.examples_))
        return np.reshape(rows, (-1, len(self.classes_)))

    def is_known(self, distances: Host) -> Host:
        """Whether the nearest class in each row of distances is near enough to be believed."""
        return np.asarray(distances.min(-1) <= self.tolerance * self.threshold_)

    def predict(self, clips: Iterable["FrameSource | Described"]) -> Host:
        """The nearest class of each clip, or `unknown`."""
        distances = self.distances(clips)
        nearest = self.classes_[distances.argmin(1)]
        if self.unknown is None:
            return np.asarray(nearest)
        alike = isinstance(self.unknown, str) == (nearest.dtype.kind == "U")
        answers = nearest if alike else nearest.astype(object)
        return np.asarray(np.where(self.is_known(distances), answers, self.unknown))

    def rank(self, clip: "FrameSource | Described") -> Table:
        """Every class, nearest first."""
        (distances,) = self.distances([clip])
        order = np.argsort(distances)
        notes = (
            []
            if self.is_known(distances)
            else ["None of these is near enough to be believed."]
        )
        return Table(
            {
                "class": self.classes_[order].tolist(),
                "distance": distances[order].tolist(),
            },
            notes=notes,
        )

    def plot_confusion(
        self, clips: Iterable[FrameSource], y: Sequence[Any], ax: Any = None
    ) -> Any:
        """Draw how often each true class is given each answer."""
        from sklearn.metrics import ConfusionMatrixDisplay

        truth, answers = (
            [str(name).replace("$", r"\$") for name in names]
            for names in (y, self.predict(clips))
        )
        return ConfusionMatrixDisplay.from_predictions(
            truth, answers, ax=ax, cmap="Blues", colorbar=False, xticks_rotation=45
        ).ax_

    def to_record(self) -> dict[str, Any]:
        """Everything that was learned, as plain data."""
        check_is_fitted(self)
        return {
            "parameters": self.get_params(),
            "measurement": self.settings_,
            "threshold": self.threshold_,
            "classes": [
                {"name": name, "examples": clips}
                for name, clips in zip(self.classes_.tolist(), self.examples_)
            ],
            "metric": None if self.metric_ is None else self.metric_._asdict(),
        }

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the recogniser, with its measurement settings, as versioned JSON."""
        write_document(path, "recognizer", VERSION, self.to_record(), overwrite)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` wrote."""
        with read_document(path, "recognizer", VERSION) as document:
            self, metric = cls(**document["parameters"]), document["metric"]
            self.classes_ = np.array([entry["name"] for entry in document["classes"]])
            self.examples_ = [
                np.array(entry["examples"], float) for entry in document["classes"]
            ]
            self.settings_, self.threshold_ = (
                dict(document["measurement"]),
                float(document["threshold"]),
            )
            self.metric_ = (
                None
                if check_preset(self.preset)
                else Metric(np.array(metric["whitening"], float), int(metric["power"]))
            )
            probe = np.zeros(22 if self.metric_ is None else descriptors.LENGTH)
            if not np.isfinite(self._distances(probe, self.examples_).max()):
                raise DataError(
                    "the recogniser file is damaged: it holds values that are not numbers"
                )
            return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        return tags
