"""Splitting video, or motion maps, into regions of one texture each."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from mixedstate import inference
from mixedstate.arrays import Host, Numeric, first_index
from mixedstate.errors import DataError
from mixedstate.fields import as_numbers
from mixedstate.io.frames import FrameSource, read_frames
from mixedstate.model import AutoModel
from mixedstate.models.labelling import check_count, check_preset
from mixedstate.models.motion_texture import regions, tracking
from mixedstate.models.motion_texture.measurement import Measurement
from mixedstate.models.motion_texture.model import MotionTexture
from mixedstate.models.motion_texture.regions import Energy
from mixedstate.models.video.pairs import Pair, pairs_of
from mixedstate.table import Table, Tabular

STILL = 0.9
"""A region counts as still background if at least this share of its normal flow is zero."""


class Segmented(NamedTuple):
    """One pair's labels."""

    pair: Pair
    labels: Host
    n_textures: int


@dataclasses.dataclass(frozen=True, repr=False)
class Segmentation(Tabular):
    """The regions of each pair.

    Attributes:
        labels: Axes (pair, row, col). A label means the same texture throughout.
        motion: The motion maps, on the same axes.
        n_textures: How many classes there are, counting any that are empty.
    """

    labels: Host
    motion: Host
    n_textures: int

    @property
    def still(self) -> Host:
        """Which classes are static background."""
        sizes, zeros = region_totals(self.labels, self.motion, self.n_textures)
        return np.asarray(zeros >= STILL * np.maximum(sizes, 1))

    @functools.cached_property
    def models(self) -> list[AutoModel | None]:
        """The motion-texture model of each region over all pairs; None where nothing moves."""
        return region_models(lambda: zip(self.motion, self.labels), self.n_textures)

    def to_table(self) -> Table:
        """One row for each class."""
        return region_table(*region_totals(self.labels, self.motion, self.n_textures))


def region_totals(labels: Host, motion: Host, count: int) -> list[Host]:
    """Each class's count of pixels, and of those that do not move."""
    return [
        np.bincount(labels.ravel(), weights, count)
        for weights in (None, motion.ravel() == 0)
    ]


def region_table(sizes: Host, zeros: Host) -> Table:
    """A summary of `region_totals`."""
    zeros = zeros / np.maximum(sizes, 1)
    columns = {
        "label": list(range(len(sizes))),
        "share": (sizes / sizes.sum()).tolist(),
        "zeros": zeros.tolist(),
    }
    return Table(
        {**columns, "note": ["still" if share >= STILL else "" for share in zeros]},
        "Textures",
    )


def region_models(
    source: Callable[[], Iterable[tuple[Host, Host]]], count: int
) -> list[AutoModel | None]:
    """A model for each label, from a source of (motion map, labels) that can be read again."""

    def model(label: int) -> AutoModel | None:
        def maps() -> Iterator[Host]:
            return (
                np.where(labels == label, motion, np.nan)
                for motion, labels in source()
                if motion.any()
            )

        try:
            return inference.fit(MotionTexture(), inference.Stream(maps)).model
        except DataError:  # the region is empty, or all zeros
            return None

    return [model(label) for label in range(count)]


def segment(
    frames: FrameSource,
    n_textures: int | Literal["auto"] = "auto",
    *,
    preset: str | Energy = "default",
    models: Sequence[AutoModel] | None = None,
    template: AutoModel | None = None,
    measurement: Measurement | None = None,
    engine: Any = None,
    seed: int = 0,
) -> Segmentation:
    """Label every pixel of every pair with a dynamic texture, from motion alone.

    Args:
        frames: An array (time, rows, cols), a path, or an iterable of frames.
        n_textures: How many, counting still background, or "auto".
        preset: "default" uses several views of the motion and evidence from earlier pairs. "published",
            or any `Energy`, uses the normal flow of each pair alone, as do `models` and `template`.
        models: The classes' models, if they are known.
        template: The unfitted model of a class, in place of `MotionTexture()`.
        measurement: How normal flow is measured.
        engine: Any engine of `inference.mode` or `inference.marginals`; `GraphCut()` by default.
        seed: The same seed gives the same result.

    Example:
        >>> from mixedstate.models import motion_texture
        >>> frames, truth = motion_texture.render_scene()
        >>> labels = motion_texture.segment(frames, n_textures=2).labels
        >>> bool((labels != truth).mean() < 0.1)
        True
    """
    measure = measurement or Measurement()
    steps = segment_pairs(
        frames,
        n_textures,
        preset=preset,
        models=models,
        template=template,
        measurement=measure,
        engine=engine,
        seed=seed,
    )
    labels, motion, counts = zip(
        *((step.labels, measure(step.pair), step.n_textures) for step in steps)
    )
    return Segmentation(np.stack(labels), np.stack(motion), max(counts))


def segment_pairs(
    frames: FrameSource,
    n_textures: int | Literal["auto"] = "auto",
    *,
    preset: str | Energy = "default",
    models: Sequence[AutoModel] | None = None,
    template: AutoModel | None = None,
    measurement: Measurement | None = None,
    engine: Any = None,
    seed: int = 0,
) -> Iterator[Segmented]:
    """`segment`, a pair at a time in constant memory."""
    clip, count, energy = (
        read_frames(frames),
        _count(n_textures, models),
        _energy(preset),
    )
    if preset == "default" and models is None and template is None:
        steps = tracking.follow(pairs_of(clip), count, engine, seed)
    else:
        measure, (pairs, again) = (
            measurement or Measurement(),
            itertools.tee(pairs_of(clip)),
        )
        maps = (measure(pair) * (not pair.repeated) for pair in again)
        labelled = regions.follow(
            maps, count, models, template or MotionTexture(), energy, engine, seed
        )
        steps = ((pair, *result) for pair, result in zip(pairs, labelled))
    moved = False
    for step in itertools.starmap(Segmented, steps):
        moved = moved or not step.pair.repeated
        yield step
    if not moved:
        raise DataError(
            f"{clip.name}: nothing moves in this clip, so it has no textures to tell apart"
        )


def segment_fields(
    fields: Numeric,
    n_textures: int | Literal["auto"] = "auto",
    *,
    preset: str | Energy = "default",
    models: Sequence[AutoModel] | None = None,
    template: AutoModel | None = None,
    engine: Any = None,
    seed: int = 0,
) -> Segmentation:
    """`segment` for motion maps that are already measured, with axes (pair, row, col) or (row, col).

    The labels always have the axis of pairs.
    """
    maps = as_numbers(fields, "the motion maps").astype(np.float32)
    maps = maps[None] if maps.ndim == 2 else maps
    if maps.ndim != 3 or not maps.size:
        raise DataError(
            f"motion maps have axes (pair, row, col), so shape {maps.shape} will not do"
        )
    if not (finite := np.isfinite(maps)).all():
        raise DataError(
            f"the motion maps are NaN or infinite at {first_index(~finite)}"
        )
    if not maps.any():
        raise DataError(
            "the motion maps are all zeros, so they have no textures to tell apart"
        )
    steps = regions.follow(
        maps,
        _count(n_textures, models),
        models,
        template or MotionTexture(),
        _energy(preset),
        engine,
        seed,
    )
    labels, counts = zip(*steps)
    return Segmentation(np.stack(labels), maps, max(counts))


def _energy(preset: str | Energy) -> Energy:
    return (
        preset
        if isinstance(preset, Energy)
        else regions.PUBLISHED
        if check_preset(preset)
        else Energy()
    )


def _count(n_textures: int | str, models: Sequence[AutoModel] | None) -> int | None:
    count = check_count(n_textures, "n_textures")
    if models is None:
        return count
    if not models or count not in (None, len(models)):
        raise DataError(
            f"{len(models)} models were given for n_textures={n_textures!r}"
        )
    for model in models:
        model.require_values()
    return len(models)
