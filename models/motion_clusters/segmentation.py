"""Motion clusters of a pair of frames, or of a whole clip."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from mixedstate import limits
from mixedstate.arrays import Data, Host, Shape
from mixedstate.errors import DataError
from mixedstate.inference.assignment import LabelEngine, best_labels
from mixedstate.io.frames import FrameSource, read_frames
from mixedstate.models.labelling import check_count, is_published, matching_order
from mixedstate.models.motion_clusters import affine, layers
from mixedstate.models.motion_clusters.affine import MotionEstimate
from mixedstate.models.motion_clusters.continuity import Past
from mixedstate.models.motion_clusters.published import Published
from mixedstate.models.motion_clusters.settings import AffineLayers
from mixedstate.models.video.framing import checked_mask
from mixedstate.models.video.pairs import Pair, Scale, pairs_of
from mixedstate.table import Table, Tabular

# A smaller frame, once halved, is narrower than a block of the matching.
SMALLEST_SIDE = 8
# The standard deviation to which frames are scaled: about that of 8-bit video. The
# settings of both methods are in these grey levels.
_CONTRAST = 50
# A weight that every pixel has, which puts an empty cluster's centre at the frame's.
_LEAST_WEIGHT = 1e-12
# What the layers share, such as the frames and their flow, takes the memory of so many.
_SHARED_LAYERS = 6


@dataclasses.dataclass(frozen=True, repr=False)
class Layers(Tabular):
    """The clusters of one or more pairs of frames.

    Attributes:
        labels: The cluster of each pixel of each pair's first frame.
        probabilities: The probability of each cluster there.
        motions: A cluster's flow is its matrix times (1, col, row).
        flow: The motion of each pixel: to the right, then down, in pixels.
    """

    labels: Int[Host, "pairs rows cols"]
    probabilities: Float[Host, "pairs rows cols clusters"]
    motions: Float[Host, "pairs clusters 2 3"]
    flow: Float[Host, "pairs rows cols 2"]

    @property
    def n_clusters(self) -> int:
        """How many clusters there are, counting any that are empty."""
        return int(self.motions.shape[1])

    @property
    def velocities(self) -> Float[Host, "pairs clusters 2"]:
        """Each cluster's motion at its own centre of mass."""
        weights = self.probabilities + _LEAST_WEIGHT
        _, rows, cols, _ = weights.shape
        totals = weights.sum((1, 2))
        centre_row = np.arange(rows) @ weights.sum(2) / totals
        centre_col = np.arange(cols) @ weights.sum(1) / totals
        centres = np.stack([np.ones_like(centre_row), centre_col, centre_row], -1)
        return np.asarray(np.einsum("pkab,pkb->pka", self.motions, centres))

    def to_table(self) -> Table:
        """One row for each pair and cluster."""
        pairs, clusters = np.indices(self.motions.shape[:2]).reshape(2, -1).tolist()
        shares = [float(np.mean(self.labels[p] == k)) for p, k in zip(pairs, clusters)]
        right, down = self.velocities.reshape(-1, 2).T.round(3).tolist()
        columns = {
            "pair": pairs,
            "cluster": clusters,
            "share": shares,
            "right": right,
            "down": down,
        }
        return Table(columns, "Motion clusters")


def segment(
    frames: FrameSource,
    n_clusters: int | str = "auto",
    *,
    preset: str | AffineLayers | Published = "default",
    mask: Data | None = None,
    engine: LabelEngine | None = None,
    seed: int = 0,
) -> Layers:
    """Split each pair of frames into layers that move as one.

    Args:
        frames: An array (time, rows, cols), a path, or an iterable of frames.
        n_clusters: How many, or "auto" to choose, and to add one for a new motion.
            Clusters beyond the scene's distinct motions stay empty.
        preset: "default" or "published"; or, for either with other settings, an
            `AffineLayers` or a `Published`.
        mask: True at the pixels to use, for the default method. The rest get label −1.
        engine: Any engine of `inference.marginals` or `inference.mode`, for the E-step.
        seed: The same seed gives the same result.

    Example:
        >>> from mixedstate.models import motion_clusters
        >>> frames, truth = motion_clusters.crossing_figures()
        >>> layers = motion_clusters.segment(frames)
        >>> sorted(round(right) for right, down in layers.velocities[0].tolist())
        [-3, 0, 3]
    """
    parts = list(
        stream(frames, n_clusters, preset=preset, mask=mask, engine=engine, seed=seed)
    )
    return _concatenated(parts)


def stream(
    frames: FrameSource,
    n_clusters: int | str = "auto",
    *,
    preset: str | AffineLayers | Published = "default",
    mask: Data | None = None,
    engine: LabelEngine | None = None,
    seed: int = 0,
) -> Iterator[Layers]:
    """`segment`, a pair at a time and in constant memory.

    Each pair starts from the motions of the last, and clusters keep their numbers.
    """
    method = _method(preset)
    count = check_count(n_clusters, "n_clusters")
    clip = read_frames(frames)
    mask = clip.within(mask)
    if isinstance(method, Published):
        count = _published_count(method, count)
        if mask is not None:
            raise DataError("a mask needs the default method")

    last: Layers | None = None
    past: Past | None = None
    for pair in pairs_of(clip):
        shape = pair.first.shape
        if min(shape) < SMALLEST_SIDE:
            raise DataError(
                f"{clip.name}: frames of shape {shape} are too small; "
                f"sides need {SMALLEST_SIDE} pixels"
            )
        _check_memory(shape, method, count)
        if last is not None and pair.repeated:
            # A repeat is no evidence, so the layers stay where they were.
            yield dataclasses.replace(
                last, motions=0 * last.motions, flow=0 * last.flow
            )
            continue

        region = checked_mask(mask, shape)
        found = _estimate(method, pair, count, engine, seed, past, region)
        labels = np.where(region, best_labels(found.weights), np.int32(-1))
        order = _cluster_order(method, labels, len(found.motions), past)
        last = _renumbered(found, labels, order)
        yield last

        # While there is one cluster, the count is chosen afresh.
        if count is not None or last.n_clusters > 1:
            past = Past.of(found.motions[order], last.labels[0], last.flow[0])


def _method(preset: str | AffineLayers | Published) -> AffineLayers | Published:
    if isinstance(preset, AffineLayers | Published):
        return preset
    published = is_published(preset)
    if published:
        return Published()
    return AffineLayers()


def _check_memory(
    shape: Shape, method: AffineLayers | Published, count: int | None
) -> None:
    if count is None:
        assert isinstance(method, AffineLayers)
        count = method.most_clusters
    most_pixels = limits.LAYER_PIXELS // (count + _SHARED_LAYERS)
    what = f"pixels in a frame, for up to {count} layers,"
    limits.require(math.prod(shape), most_pixels, what)


def _published_count(method: Published, count: int | None) -> int:
    """The number of clusters: that which is given, or that of the velocities."""
    if method.velocities is None:
        if count is None:
            raise DataError(
                "the published method cannot choose the number of clusters; "
                "give n_clusters"
            )
        return count
    if count is None:
        count = len(method.velocities)
    if np.shape(method.velocities) != (count, 2):
        raise DataError(
            f"velocities needs one (right, down) for each of the {count} clusters"
        )
    return count


def _estimate(
    method: AffineLayers | Published,
    pair: Pair,
    count: int | None,
    engine: LabelEngine | None,
    seed: int,
    previous: Past | None,
    mask: Bool[Host, "rows cols"],
) -> MotionEstimate:
    """Run a method on one pair, in the grey levels that it expects."""
    key = jax.random.key(seed)
    if isinstance(method, AffineLayers):
        # Scaling each frame on its own undoes most of a change of exposure.
        first = _CONTRAST * Scale.of(pair.first)(pair.first)
        second = _CONTRAST * Scale.of(pair.second)(pair.second)
        return layers.estimate(
            method, first, second, count, engine, key, previous, mask
        )

    if pair.first.dtype == np.uint8:
        first = pair.first.astype(np.float32)
        second = pair.second.astype(np.float32)
    else:
        first, second = pair.standardised()
        first *= _CONTRAST
        second *= _CONTRAST
    assert count is not None
    motions = None if previous is None else np.asarray(previous.motions)
    return method.estimate(first, second, count, engine, key, motions)


def _cluster_order(
    method: AffineLayers | Published,
    labels: Int[Host, "rows cols"],
    count: int,
    past: Past | None,
) -> Int[Host, " clusters"]:
    """Which of the clusters that were found takes each number."""
    if past is not None:
        return matching_order(np.asarray(past.labels), labels, count)
    if isinstance(method, Published):
        return np.arange(count)  # The order of the starting velocities.
    sizes = np.bincount(labels[labels >= 0], minlength=count)
    return np.argsort(-sizes, kind="stable")


def _renumbered(
    found: MotionEstimate,
    labels: Int[Host, "rows cols"],
    order: Int[Host, " clusters"],
) -> Layers:
    """The result for one pair, with its clusters in that order."""
    new_numbers = np.argsort(order).astype(np.int32)
    inside = labels >= 0
    return Layers(
        labels=np.where(inside, new_numbers[labels], labels)[None],
        probabilities=np.moveaxis(found.weights[order] * inside, 0, -1)[None],
        motions=affine.in_pixels(found.motions[order], labels.shape)[None],
        flow=found.flow[None],
    )


def _concatenated(parts: Sequence[Layers]) -> Layers:
    """All pairs in one result. A cluster is empty until it appears."""
    if len(parts) == 1:
        return parts[0]
    count = parts[-1].n_clusters

    def padded(array: Host, cluster_axis: int) -> Host:
        widths = [(0, 0)] * array.ndim
        widths[cluster_axis] = (0, count - array.shape[cluster_axis])
        return np.pad(array, widths)

    return Layers(
        labels=np.concatenate([part.labels for part in parts]),
        probabilities=np.concatenate([padded(part.probabilities, 3) for part in parts]),
        motions=np.concatenate([padded(part.motions, 1) for part in parts]),
        flow=np.concatenate([part.flow for part in parts]),
    )
