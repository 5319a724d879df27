"""Recognising dynamic textures, as a scikit-learn classifier."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from mixedstate.arrays import Data, Host
from mixedstate.errors import DataError
from mixedstate.io.files import PathLike, read_document, write_document
from mixedstate.io.frames import FrameSource, read_frames
from mixedstate.models.labelling import is_published
from mixedstate.models.motion_texture import descriptors
from mixedstate.models.motion_texture.comparability import require_same_settings
from mixedstate.models.motion_texture.gallery import Gallery
from mixedstate.models.motion_texture.metric import Metric
from mixedstate.models.motion_texture.settings import RECOGNITION
from mixedstate.models.motion_texture.transformer import (
    Clips,
    Described,
    MotionDescriptor,
    listed,
)
from mixedstate.models.video.format import Format
from mixedstate.table import Table
from mixedstate.threads import one_blas_thread

VERSION = 2

# A picture below this share of the training clips' size is a smaller one.
_SMALLER = 0.9


class Recognizer(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Names the dynamic texture in a clip. One pair of frames a class can train it.

    Args:
        preset: "default" compares descriptors under a learned distance. "published"
            takes the nearest 11-parameter model by simulated symmetrised
            Kullback–Leibler divergence.
        unknown: What `predict` answers for a clip that is far from every class. With
            None, it always gives the nearest class.
        tolerance: Above 1, fewer clips are unknown. It multiplies the distance within
            which a clip is known, and divides the log of the ratio by which a class
            must stand out.
        shrinkage: From above 0 to 1: how far the learned correlations are shrunk toward
            none.
        downscale: Reduce frames this many times first.
        seed: For the published preset's simulations.
        stabilise: As for `fit_clip`.

    Example:
        >>> from mixedstate.models import motion_texture as mt
        >>> kinds = ["waves", "leaves", "steam"]
        >>> clips = [mt.render(kind, frames=2) for kind in kinds]
        >>> recognizer = mt.Recognizer().fit(clips, kinds)
        >>> recognizer.predict([mt.render("steam", seed=1)]).tolist()
        ['steam']
    """

    def __init__(
        self,
        preset: str = "default",
        unknown: Any = None,
        tolerance: float | int = 1.0,
        shrinkage: float | int = 0.5,
        downscale: int = 1,
        seed: int = 0,
        stabilise: bool = True,
    ) -> None:
        self.preset = preset
        self.unknown = unknown
        self.tolerance = tolerance
        self.shrinkage = shrinkage
        self.downscale = downscale
        self.seed = seed
        self.stabilise = stabilise

    @property
    def descriptor(self) -> MotionDescriptor:
        """The transformer that measures clips as this recogniser does."""
        return MotionDescriptor(self.preset, self.downscale, self.seed, self.stabilise)

    @one_blas_thread()
    def fit(self, clips: Clips, y: Data) -> "Recognizer":
        """Learn from clips, which may differ in size and length, and their classes."""
        if not 0 < self.shrinkage <= 1:
            raise DataError(
                f"shrinkage must be above 0 and at most 1, not {self.shrinkage}"
            )
        rows: list[Host] = []
        scatter = np.zeros(())
        settings: list[dict[str, Any]] = []
        for observed, own_settings in map(self.descriptor.describe, listed(clips)):
            settings.append(own_settings)
            require_same_settings(settings[0], own_settings, "the training clips")
            rows.append(observed.vector)
            scatter = scatter + observed.spread.T @ observed.spread
        if not rows or np.shape(y) != (len(rows),):
            raise DataError(
                "need one class name for each of one or more clips, "
                f"not {np.size(y)} for {len(rows)}"
            )

        vectors = np.array(rows)
        shared = Format.shared_by([Format.from_record(own) for own in settings])
        self.settings_ = settings[0] | shared.to_record()
        self.classes_, numbers = np.unique(np.asarray(y), return_inverse=True)
        self.examples_ = [vectors[numbers == k] for k in range(len(self.classes_))]
        self.metric_: Metric | None = None
        if not is_published(self.preset):
            mean_scatter = scatter / len(vectors)
            self.metric_ = Metric.learn(vectors, numbers, mean_scatter, self.shrinkage)
        self.gallery_ = Gallery(self.examples_, self.metric_)
        self.threshold_ = self.gallery_.threshold()
        return self

    def describe(
        self, clip: FrameSource | Described, mask: Data | None = None
    ) -> Described:
        """Measure a clip, or a masked part, at the size and rate of the training clips.

        A smaller picture of their proportions may be a reduced copy or a cutting. It
        is measured as both, and the one that is nearer to some class stands.
        """
        check_is_fitted(self)
        if isinstance(clip, Described):
            what = "the recogniser and the clip"
            require_same_settings(self.settings_, clip.settings, what)
            return clip
        frames = read_frames(clip)
        trained = Format.from_record(self.settings_)
        formats = [trained]
        size = Format.of(frames).size
        reduction = None if size is None else trained.reduction_of(size)
        if reduction and reduction < _SMALLER * trained.downscale / frames.downscale:
            formats.append(dataclasses.replace(trained, size=None))

        descriptor = self.descriptor.set_params(downscale=1)
        candidates = []
        for target in formats:
            region = target.resized_mask(mask, frames)
            own = descriptor.describe(target.applied_to(frames), region)
            candidates.append(Described(own.observed, self.settings_))
        return min(candidates, key=lambda own: self.distances([own]).min())

    def distances(self, clips: Clips) -> Float[Host, "clips classes"]:
        """The distance from each clip to each of `classes_`."""
        check_is_fitted(self)
        vectors = [self.describe(clip).observed.vector for clip in listed(clips)]
        if not vectors:
            return np.empty((0, len(self.classes_)))
        return self.gallery_.distances(np.array(vectors))

    def decision_function(self, clips: Clips) -> Float[Host, "clips ..."]:
        """Minus the distances; or with two classes, how much nearer the second is."""
        scores = -self.distances(clips)
        if len(self.classes_) == 2:
            return np.asarray(scores[:, 1] - scores[:, 0])
        return scores

    def is_known(
        self, distances: Float[Host, "*clips classes"]
    ) -> Bool[Host, "*clips"]:
        """Whether the nearest class in each row is near, or stands out from the rest.

        The distance was learned from the training clips, so a new scene of a known
        class is far from them all. It is still much nearer to one than to the others.
        """
        ranked = np.sort(distances)
        is_near = ranked[..., 0] <= self.tolerance * self.threshold_
        if self.metric_ is None or len(self.classes_) == 1 or self.tolerance <= 0:
            return np.asarray(is_near)
        ratio = RECOGNITION.lone_ratio
        rivals = ranked[..., 1]
        if any(len(clips) > 1 for clips in self.examples_):
            ratio = RECOGNITION.contrast_ratio
            rivals = ranked[..., 1 : 1 + RECOGNITION.rivals].mean(-1)
        stands_out = ranked[..., 0] <= ratio ** (1 / self.tolerance) * rivals
        return np.asarray(is_near | stands_out)

    def predict(self, clips: Clips) -> Host:
        """The nearest class of each clip, or `unknown`."""
        distances = self.distances(clips)
        nearest = self.classes_[distances.argmin(1)]
        if self.unknown is None:
            return np.asarray(nearest)
        if isinstance(self.unknown, str) != (nearest.dtype.kind == "U"):
            # NumPy would turn the numbers among mixed answers into strings.
            nearest = nearest.astype(object)
        return np.asarray(np.where(self.is_known(distances), nearest, self.unknown))

    def rank(self, clip: FrameSource | Described) -> Table:
        """Every class, nearest first."""
        (distances,) = self.distances([clip])
        order = np.argsort(distances)
        columns = {
            "class": self.classes_[order].tolist(),
            "distance": distances[order].tolist(),
        }
        if self.is_known(distances):
            return Table(columns)
        return Table(columns, notes=["None of these is near enough to be believed."])

    def plot_confusion(self, clips: Clips, y: Iterable[Any], ax: Any = None) -> Any:
        """Draw how often each true class is given each answer."""
        from sklearn.metrics import ConfusionMatrixDisplay

        def as_text(names: Iterable[Any]) -> list[str]:
            # Matplotlib reads text between dollar signs as a formula.
            return [str(name).replace("$", r"\$") for name in names]

        display = ConfusionMatrixDisplay.from_predictions(
            as_text(y),
            as_text(self.predict(clips)),
            ax=ax,
            cmap="Blues",
            colorbar=False,
            xticks_rotation=45,
        )
        return display.ax_

    def to_record(self) -> dict[str, Any]:
        """Everything that was learned, as plain data."""
        check_is_fitted(self)
        classes = [
            {"name": name, "examples": clips}
            for name, clips in zip(self.classes_.tolist(), self.examples_)
        ]
        return {
            "parameters": self.get_params(),
            "measurement": self.settings_,
            "threshold": self.threshold_,
            "classes": classes,
            "metric": None if self.metric_ is None else self.metric_._asdict(),
        }

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the recogniser, with its measurement settings, as versioned JSON."""
        write_document(path, "recognizer", VERSION, self.to_record(), overwrite)

    @classmethod
    def load(cls, path: PathLike) -> "Recognizer":
        """Read what `save` wrote."""
        with read_document(path, "recognizer", VERSION) as document:
            # Version 1 measured every clip as it was.
            self = cls(**{"stabilise": False, **document["parameters"]})
            classes = document["classes"]
            self.classes_ = np.array([entry["name"] for entry in classes])
            self.examples_ = [np.array(entry["examples"], float) for entry in classes]
            self.settings_ = dict(document["measurement"])
            self.threshold_ = float(document["threshold"])
            metric = document["metric"]
            if is_published(self.preset):
                self.metric_ = None
                length = descriptors.PUBLISHED_LENGTH
            else:
                whitening = np.array(metric["whitening"], float)
                self.metric_ = Metric(whitening, int(metric["power"]))
                length = descriptors.LENGTH

            # One trial distance checks the shapes and the values of all the arrays.
            self.gallery_ = Gallery(self.examples_, self.metric_)
            if not np.isfinite(self.gallery_.distances(np.zeros((1, length)))).all():
                raise DataError(
                    "the recogniser file is damaged: "
                    "it holds values that are not numbers"
                )
            return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        return tags
