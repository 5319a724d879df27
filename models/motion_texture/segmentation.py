"""Splitting video, or motion maps, into regions of one texture each."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mixedstate import inference
from mixedstate.arrays import Data, Host, as_numbers, first_index
from mixedstate.errors import DataError
from mixedstate.inference.assignment import LabelEngine
from mixedstate.io.frames import FrameSource, read_frames
from mixedstate.model import AutoModel
from mixedstate.models.labelling import check_count, is_published
from mixedstate.models.motion_texture import cells, regions, tracking
from mixedstate.models.motion_texture.channels import APPEARANCE
from mixedstate.models.motion_texture.examples import Examples
from mixedstate.models.motion_texture.known import KnownModels
from mixedstate.models.motion_texture.measurement import MeasuredPair, Measurement
from mixedstate.models.motion_texture.model import MotionTexture
from mixedstate.models.motion_texture.observer import Observation, Observer
from mixedstate.models.motion_texture.pixel_classes import lattice_of
from mixedstate.models.motion_texture.settings import Energy, SegmentationSettings
from mixedstate.models.video.framing import checked_mask
from mixedstate.models.video.pairs import Pair, pairs_of
from mixedstate.table import Table, Tabular
from mixedstate.threads import prefetched, with_one_blas_thread

STILL = 0.9
"""A region is still background if at least this share of its normal flow is zero."""


class _Labels(NamedTuple):
    pair: Pair
    labels: Int[Host, "rows cols"]
    n_textures: int


class Segmented(_Labels):
    """One pair's labels. It unpacks into `pair`, `labels` and `n_textures`."""

    _measured: MeasuredPair | None = None

    @classmethod
    def of(cls, labelled: tracking.Labelled) -> "Segmented":
        """The result for a pair, which shares the motion map if that was measured."""
        segmented = cls(labelled.source.pair, labelled.labels, labelled.n_classes)
        segmented._measured = labelled.source
        return segmented

    @property
    def motion(self) -> Float[Host, "rows cols"]:
        """The pair's motion map. It is measured at most once, and only if needed."""
        if self._measured is None:
            self._measured = MeasuredPair(self.pair, Measurement())
        return self._measured.flow


@dataclasses.dataclass(frozen=True)
class RegionTotals:
    """How many pixels each class has, and how many of those do not move."""

    sizes: Int[Host, " classes"]
    zeros: Int[Host, " classes"]

    @classmethod
    def of(cls, labels: Host, motion: Host, count: int) -> "RegionTotals":
        """The totals of labels, and of motion maps on the same axes.

        A map that is all zeros comes from a repeated frame, and does not count.
        """
        counted = motion.any((-2, -1), keepdims=True) & (labels >= 0)
        sizes = np.bincount(labels[counted], minlength=count)
        zeros = np.bincount(labels[counted & (motion == 0)], minlength=count)
        return cls(sizes, zeros)

    def __add__(self, other: "RegionTotals") -> "RegionTotals":
        return RegionTotals(self.sizes + other.sizes, self.zeros + other.zeros)

    def first(self, count: int) -> "RegionTotals":
        """The totals of that many classes."""
        return RegionTotals(self.sizes[:count], self.zeros[:count])

    @property
    def share_of_zeros(self) -> Float[Host, " classes"]:
        """The share of each class's pixels that do not move; 0 for an empty class."""
        return np.asarray(self.zeros / np.maximum(self.sizes, 1))

    @property
    def still(self) -> Bool[Host, " classes"]:
        """Which classes are static background."""
        return self.share_of_zeros >= STILL

    def to_table(self) -> Table:
        """One row for each class."""
        columns = {
            "label": list(range(len(self.sizes))),
            "share": (self.sizes / self.sizes.sum()).tolist(),
            "zeros": self.share_of_zeros.tolist(),
            "note": np.where(self.still, "still", "").tolist(),
        }
        return Table(columns, "Textures")


@dataclasses.dataclass(frozen=True, repr=False)
class Segmentation(Tabular):
    """The regions of each pair.

    Attributes:
        labels: Axes (pair, row, col). A moving class follows its region through the
            clip, also when the texture there changes. A still class stays still.
        motion: The motion maps, on the same axes.
        n_textures: How many classes there are, counting any that are empty.
    """

    labels: Int[Host, "pairs rows cols"]
    motion: Float[Host, "pairs rows cols"]
    n_textures: int

    @property
    def still(self) -> Bool[Host, " classes"]:
        """Which classes are static background."""
        return RegionTotals.of(self.labels, self.motion, self.n_textures).still

    @functools.cached_property
    def models(self) -> list[AutoModel | None]:
        """Each region's motion-texture model over all pairs; None if nothing moves."""
        return region_models(lambda: zip(self.motion, self.labels), self.n_textures)

    def to_table(self) -> Table:
        """One row for each class."""
        return RegionTotals.of(self.labels, self.motion, self.n_textures).to_table()


def region_models(
    source: Callable[[], Iterable[tuple[Host, Host]]], count: int
) -> list[AutoModel | None]:
    """A model for each label, from a source of (motion map, labels) that can repeat."""

    def maps(label: int) -> Iterator[Host]:
        for motion, labels in source():
            if motion.any():
                yield np.where(labels == label, motion, np.nan)

    def model(label: int) -> AutoModel | None:
        stream = inference.Stream(functools.partial(maps, label))
        try:
            return inference.fit(MotionTexture(), stream).model
        except DataError:
            # The region is empty, or all zeros.
            return None

    return [model(label) for label in range(count)]


def segment(
    frames: FrameSource,
    n_textures: int | str = "auto",
    *,
    preset: str | SegmentationSettings | Energy = "default",
    examples: Examples | None = None,
    mask: Data | None = None,
    models: Sequence[AutoModel | None] | None = None,
    template: AutoModel | None = None,
    measurement: Measurement | None = None,
    stabilise: bool = True,
    engine: LabelEngine | None = None,
    seed: int = 0,
) -> Segmentation:
    """Label every pixel of every pair with a dynamic texture, from motion alone.

    By default, a class is a small auto-model for each of `channels.SEGMENTATION`, which
    `inference.LeastSquares` fits within `inference.alternate`. The result's `models`
    are motion-texture models that are fitted to the regions afterwards.

    Args:
        frames: An array (time, rows, cols), a path, or an iterable of frames.
        n_textures: How many, counting still background. "auto" decides on the first
            few pairs, and adds a class for any texture that appears later.
        preset: "default", or any `SegmentationSettings`, labels small cells from
            several views of the motion and from earlier pairs. "published", or any
            `Energy`, labels pixels from the normal flow of each pair alone.
        examples: A box (left, top, width, height) or a Boolean mask for each class, on
            the first frames; or scribbles, as a picture of labels with −1 elsewhere.
            Label k then means example k, and the classes' appearance counts too.
        mask: True at the pixels to label. The rest get −1.
        models: Known classes, as models of the normal flow, such as those of `fit_clip`
            or of an earlier `Segmentation`. None stands for a still class. Label k then
            means `models[k]`, and a known class may be absent from the clip.
        template: The unfitted model of a class's normal flow, on any 2-D lattice.
        measurement: How normal flow is measured. Without it, `models` and the result's
            maps use `Measurement()`, while the default preset's own channel keeps the
            faint motion which that drops. So passing `Measurement()` can change labels.
        stabilise: Remove the camera's shake or pan, and changes of its exposure.
        engine: Any engine of `inference.mode` or `inference.marginals`; `GraphCut()` by
            default.
        seed: The same seed gives the same result.

    Example:
        >>> from mixedstate.models import motion_texture
        >>> frames, truth = motion_texture.render_scene()
        >>> labels = motion_texture.segment(frames, n_textures=2).labels
        >>> bool((labels != truth).mean() < 0.1)
        True
    """
    steps = segment_pairs(
        frames,
        n_textures,
        preset=preset,
        examples=examples,
        mask=mask,
        models=models,
        template=template,
        measurement=measurement,
        stabilise=stabilise,
        engine=engine,
        seed=seed,
    )
    labels = []
    motion = []
    count = 1
    for step in steps:
        labels.append(step.labels)
        motion.append(step.motion)
        count = max(count, step.n_textures)
    return Segmentation(np.stack(labels), np.stack(motion), count)


def segment_pairs(
    frames: FrameSource,
    n_textures: int | str = "auto",
    *,
    preset: str | SegmentationSettings | Energy = "default",
    examples: Examples | None = None,
    mask: Data | None = None,
    models: Sequence[AutoModel | None] | None = None,
    template: AutoModel | None = None,
    measurement: Measurement | None = None,
    stabilise: bool = True,
    engine: LabelEngine | None = None,
    seed: int = 0,
) -> Iterator[Segmented]:
    """`segment`, a pair at a time in constant memory."""
    clip = read_frames(frames)
    mask = clip.within(mask)
    count = _checked_count(n_textures, models, template)
    method = _method_of(preset, SegmentationSettings())
    if examples is not None and models is not None:
        raise DataError("give either examples or known models")
    region = None if mask is None else np.asarray(mask, bool)
    measure = measurement or Measurement()
    pairs = pairs_of(clip, stabilise=stabilise)
    sources = (MeasuredPair(pair, measure) for pair in pairs)
    if isinstance(method, Energy):
        if examples is not None or mask is not None:
            raise DataError("examples and masks need the default method")
        segmenter = regions.PixelSegmenter(
            count, models, template or MotionTexture(), method, engine, seed
        )
        steps = _pixel_by_pixel(sources, segmenter)
    else:
        known = None if models is None else KnownModels(models, method)
        if examples is not None:
            channels = (*method.channels, *APPEARANCE)
            method = dataclasses.replace(method, channels=channels)
        shares_flow = measurement is not None
        observe = Observer(method, known, template, shares_flow, region)
        search = cells.Search(method, engine, seed)
        observations: Iterator[Observation] = map(observe, sources)
        if clip.repeatable:  # a live source is read no further than the answer needs
            observations = prefetched(observations)
        steps = tracking.follow(observations, count, search, known, examples)

    moved = False
    for step in with_one_blas_thread(steps):
        moved |= not step.source.pair.repeated
        if region is not None:
            inside = checked_mask(region, step.labels.shape)
            step = step._replace(labels=np.where(inside, step.labels, np.int32(-1)))
        yield Segmented.of(step)
    if not moved:
        raise DataError(
            f"{clip.name}: nothing moves in this clip, "
            "so it has no textures to tell apart"
        )


def _pixel_by_pixel(
    sources: Iterable[MeasuredPair], segmenter: regions.PixelSegmenter
) -> Iterator[tracking.Labelled]:
    labels = None
    for source in sources:
        # A repeated frame keeps the labels, unless there are none yet.
        if not source.pair.repeated:
            labels = segmenter(source.flow)
        elif labels is None:
            labels = segmenter(np.zeros(source.pair.first.shape, np.float32))
        yield tracking.Labelled(source, labels, segmenter.n_classes)


def segment_fields(
    fields: Data,
    n_textures: int | str = "auto",
    *,
    preset: str | Energy = "default",
    models: Sequence[AutoModel | None] | None = None,
    template: AutoModel | None = None,
    engine: LabelEngine | None = None,
    seed: int = 0,
) -> Segmentation:
    """`segment` for motion maps, with axes (pair, row, col) or (row, col).

    Maps have no other channels, so they are always labelled pixel by pixel, with
    `Energy()` by default. The labels always have the axis of pairs.
    """
    maps = _checked_maps(fields)
    count = _checked_count(n_textures, models, template)
    energy = _method_of(preset, Energy())
    if not isinstance(energy, Energy):
        raise DataError("motion maps take an Energy as preset; they have no channels")
    segmenter = regions.PixelSegmenter(
        count, models, template or MotionTexture(), energy, engine, seed
    )
    labels = np.stack([segmenter(x) for x in maps])
    return Segmentation(labels, maps, segmenter.n_classes)


def _checked_maps(fields: Data) -> Float[Host, "pairs rows cols"]:
    maps = as_numbers(fields, "the motion maps").astype(np.float32)
    if maps.ndim == 2:
        maps = maps[None]
    if maps.ndim != 3 or not maps.size:
        raise DataError(
            f"motion maps have axes (pair, row, col), so shape {maps.shape} will not do"
        )
    finite = np.isfinite(maps)
    if not finite.all():
        raise DataError(
            f"the motion maps are NaN or infinite at {first_index(~finite)}"
        )
    if not maps.any():
        raise DataError(
            "the motion maps are all zeros, so they have no textures to tell apart"
        )
    return maps


def _method_of(
    preset: str | SegmentationSettings | Energy, default: SegmentationSettings | Energy
) -> SegmentationSettings | Energy:
    """The settings that a preset stands for."""
    if isinstance(preset, SegmentationSettings | Energy):
        return preset
    if is_published(preset):
        return regions.PUBLISHED
    return default


def _checked_count(
    n_textures: int | str,
    models: Sequence[AutoModel | None] | None,
    template: AutoModel | None,
) -> int | None:
    """The number of classes, or None for "auto", once their models are checked."""
    count = check_count(n_textures, "n_textures")
    if template is not None:
        lattice_of(template)
    if models is None:
        return count
    if not models or count not in (None, len(models)):
        raise DataError(
            f"{len(models)} models were given for n_textures={n_textures!r}"
        )
    moving = [model for model in models if model is not None]
    if not moving:
        raise DataError("the known classes are all still; at least one needs a model")
    for model in moving:
        lattice_of(model)
        model.require_values()
    return len(models)
