"""Motion clusters of a pair of frames, or of a whole clip."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import jax
import numpy as np

from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.io.frames import FrameSource, read_frames
from mixedstate.models.labelling import (
    best_labels,
    check_count,
    check_preset,
    matching_order,
)
from mixedstate.models.motion_clusters import affine, layers
from mixedstate.models.motion_clusters.published import Published
from mixedstate.models.video.pairs import Pair, Scale, pairs_of
from mixedstate.table import Table, Tabular

SMALLEST_SIDE = 8


@dataclasses.dataclass(frozen=True, repr=False)
class Layers(Tabular):
    """The clusters of one or more pairs. Labels describe the pixels of each pair's first frame.

    Attributes:
        labels: Axes (pair, row, col).
        probabilities: Axes (pair, row, col, cluster).
        motions: Axes (pair, cluster, 2, 3): a cluster's flow is this matrix times (1, col, row).
        flow: Axes (pair, row, col, 2): to the right, then down, in pixels.
    """

    labels: Host
    probabilities: Host
    motions: Host
    flow: Host

    @property
    def n_clusters(self) -> int:
        """How many clusters there are, counting any that are empty."""
        return int(self.motions.shape[1])

    @property
    def velocities(self) -> Host:
        """Each cluster's motion at its own centre, with axes (pair, cluster, 2)."""
        weights = self.probabilities + 1e-12
        rows, cols = (
            np.arange(n) @ weights.sum(axis) / weights.sum((1, 2))
            for n, axis in zip(weights.shape[1:3], (2, 1))
        )
        return np.asarray(
            np.einsum(
                "pkab,pkb->pka",
                self.motions,
                np.stack([np.ones_like(rows), cols, rows], -1),
            )
        )

    def to_table(self) -> Table:
        """One row for each pair and cluster."""
        pairs, clusters = np.indices(self.motions.shape[:2]).reshape(2, -1).tolist()
        shares = [float(np.mean(self.labels[p] == k)) for p, k in zip(pairs, clusters)]
        right, down = self.velocities.reshape(-1, 2).T.round(3).tolist()
        return Table(
            {
                "pair": pairs,
                "cluster": clusters,
                "share": shares,
                "right": right,
                "down": down,
            },
            "Motion clusters",
        )


def segment(
    frames: FrameSource,
    n_clusters: int | Literal["auto"] = "auto",
    *,
    preset: str | Published = "default",
    engine: Any = None,
    seed: int = 0,
) -> Layers:
    """Split each pair of frames into layers that move as one.

    Args:
        frames: An array (time, rows, cols), a path, or an iterable of frames.
        n_clusters: How many, or "auto" to choose on the first pair that moves. Clusters beyond the
            scene's distinct motions stay empty.
        preset: "default", "published", or a `Published` with other settings.
        engine: Any engine of `inference.marginals` or `inference.mode`, for the E-step.
        seed: The same seed gives the same result.

    Example:
        >>> from mixedstate.models import motion_clusters
        >>> frames, truth = motion_clusters.crossing_figures()
        >>> layers = motion_clusters.segment(frames)
        >>> sorted(round(right) for right, down in layers.velocities[0].tolist())
        [-3, 0, 3]
    """
    parts = list(stream(frames, n_clusters, preset=preset, engine=engine, seed=seed))
    count = parts[-1].n_clusters

    def widened(array: Host, axis: int) -> Host:
        return np.pad(
            array,
            [(0, count - n if a == axis else 0) for a, n in enumerate(array.shape)],
        )

    columns = [
        (p.labels, widened(p.probabilities, 3), widened(p.motions, 1), p.flow)
        for p in parts
    ]
    return parts[0] if len(parts) == 1 else Layers(*map(np.concatenate, zip(*columns)))


def stream(
    frames: FrameSource,
    n_clusters: int | Literal["auto"] = "auto",
    *,
    preset: str | Published = "default",
    engine: Any = None,
    seed: int = 0,
) -> Iterator[Layers]:
    """`segment`, a pair at a time in constant memory. Each starts from the last, and identities hold."""
    method = (
        preset
        if isinstance(preset, Published)
        else Published()
        if check_preset(preset)
        else None
    )
    count, clip = check_count(n_clusters, "n_clusters"), read_frames(frames)
    if method is not None:
        if count is None and method.velocities is None:
            raise DataError(
                "the published method cannot choose the number of clusters; give n_clusters"
            )
        count = count or len(method.velocities or ())
        if method.velocities is not None and np.shape(method.velocities) != (count, 2):
            raise DataError(
                f"velocities needs one (right, down) for each of the {count} clusters"
            )
    last: Layers | None = None
    motions: Host | None = None
    for pair in pairs_of(clip):
        shape, key = pair.first.shape, jax.random.key(seed)
        if min(shape) < SMALLEST_SIDE:
            raise DataError(
                f"{clip.name}: frames of shape {shape} are too small; sides need {SMALLEST_SIDE} pixels"
            )
        if (
            last is not None and pair.repeated
        ):  # no evidence: the layers stay where they were
            yield Layers(
                last.labels, last.probabilities, 0 * last.motions, 0 * last.flow
            )
            continue
        if method is None:
            motions, beliefs, flow = layers.estimate(
                *_levels(pair, each=True), count, engine, key, motions
            )
        else:
            motions, beliefs = method.estimate(
                *_levels(pair, each=False), count or 0, engine, key, motions
            )
            flow = motions[best_labels(beliefs), :, 0]
        labels = best_labels(beliefs)
        if last is not None and last.n_clusters == len(motions):
            order = matching_order(_carried(last), labels, len(motions))
        else:
            order = np.argsort(
                -np.bincount(labels.ravel(), minlength=len(motions)), kind="stable"
            )
        if method is not None and last is None:
            order = np.arange(len(motions))  # that of the starting velocities
        motions, labels = motions[order], np.argsort(order).astype(np.int32)[labels]
        last = Layers(
            labels[None],
            np.moveaxis(beliefs[order], 0, -1)[None],
            affine.in_pixels(motions, shape)[None],
            flow[None],
        )
        yield last
        if count is None:  # a still opening does not settle the number
            count, motions = (
                (len(motions), motions) if len(motions) > 1 else (None, None)
            )


def _levels(pair: Pair, each: bool) -> tuple[Host, Host]:
    """The frames with a standard deviation of 50 grey levels; `each` on its own undoes a change of exposure."""
    if not each and pair.first.dtype == np.uint8:
        return pair.first.astype(np.float32), pair.second.astype(np.float32)
    first, second = (
        50 * (Scale.of(frame) if each else pair.scale())(frame) for frame in pair[:2]
    )
    return first, second


def _carried(last: Layers) -> Host:
    """The last labels moved along their flow; −1 where nothing lands."""
    labels, flow = last.labels[0], last.flow[0]
    rows, cols = (
        np.clip(np.rint(index + flow[..., 1 - a]), 0, n - 1).astype(int)
        for a, (index, n) in enumerate(zip(np.indices(labels.shape), labels.shape))
    )
    carried: Host = np.full_like(labels, -1)
    carried[rows, cols] = labels
    return carried
