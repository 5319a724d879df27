"""Growing regions from a user's examples of each class."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from jaxtyping import Float, Int

from mixedstate import limits
from mixedstate.arrays import Data, Host, Shape
from mixedstate.errors import DataError
from mixedstate.inference.assignment import best_labels, one_hot
from mixedstate.inference.mixtures import alternate
from mixedstate.io.frames import Rectangle, crop
from mixedstate.models.motion_texture import cells
from mixedstate.models.motion_texture.cell_classes import CellClasses
from mixedstate.models.motion_texture.evidence import Evidence

Examples: TypeAlias = Data | Sequence[Rectangle | Data]
"""A picture of labels with −1 elsewhere; or a box or a Boolean mask for each class."""

# No evidence outweighs this many nats, so a cell of an example keeps its label.
_CERTAIN = 1e4


def as_scribbles(examples: Examples, shape: Shape) -> Int[Host, "rows cols"]:
    """The examples as a picture of labels, with −1 where there is none."""
    if getattr(examples, "shape", None) == shape:
        scribbles = np.asarray(examples)
        if scribbles.dtype.kind != "i" or scribbles.min() < -1:
            raise DataError(
                "scribbles are signed integers: the labels from 0, and −1 elsewhere"
            )
        count = int(scribbles.max()) + 1
        limits.require(count, limits.REGIONS, "classes of examples")
    else:
        count = len(examples)  # type: ignore[arg-type]
        scribbles = np.full(shape, -1)
        for label, example in enumerate(examples):  # type: ignore[arg-type]
            region = _region_of(np.asarray(example), shape, f"example {label}")
            limits.require(label + 1, limits.REGIONS, "classes of examples")
            if (scribbles[region] >= 0).any():
                raise DataError(f"example {label} overlaps an earlier one")
            scribbles[region] = label
    absent = np.setdiff1d(np.arange(max(count, 2)), scribbles)
    if absent.size:
        raise DataError(
            f"two or more classes need an example each, but {absent[0]} has none"
        )
    return scribbles


def _region_of(example: Host, shape: Shape, name: str) -> Host:
    if example.shape == shape and example.dtype == bool:
        return example
    if example.shape != (4,) or example.dtype.kind not in "iu":
        raise DataError(
            f"{name} must be a box (left, top, width, height) or a Boolean mask, "
            f"or else the examples one picture of labels; frames have shape {shape}"
        )
    region = np.zeros(shape, bool)
    crop(region, tuple(example.tolist()), name)[:] = True
    return region


@dataclasses.dataclass(frozen=True, eq=False)
class _Anchored:
    """Classes that keep their examples, and learn a fixed share from them.

    Attributes:
        examples: The share of each cell that is an example of each class.
    """

    classes: CellClasses
    examples: Float[Host, "classes rows cols"]

    @property
    def n_classes(self) -> int:
        return self.classes.n_classes

    def refitted(
        self, evidence: Evidence, weights: Float[Host, "classes rows cols"]
    ) -> "_Anchored":
        share = self.classes.settings.example_share
        sizes = weights.sum((1, 2), keepdims=True)
        examples = self.examples * sizes / self.examples.sum((1, 2), keepdims=True)
        blend = (1 - share) * weights + share * examples
        return _Anchored(self.classes.refitted(evidence, blend), self.examples)

    def log_scores(self, evidence: Evidence) -> Float[Host, "classes rows cols"]:
        is_barred = self.examples < self.examples.max(0)
        scores = self.classes.log_scores(evidence)
        return np.asarray(scores - np.float32(_CERTAIN) * is_barred)


def grown(
    scribbles: Int[Host, "_ _"], evidence: Evidence, search: cells.Search
) -> Int[Host, "rows cols"]:
    """The labels of all cells, from examples of each class."""
    settings = search.settings
    count = int(scribbles.max()) + 1
    examples = evidence.grid.means(one_hot(scribbles, count) * (scribbles >= 0))
    examples = examples.reshape(count, *evidence.grid.shape)
    if not examples.any((1, 2)).all():
        raise DataError("an example lies wholly within the frame's last few pixels")

    classes = _Anchored(CellClasses(count, settings), examples)
    members = examples
    for _ in range(settings.start_rounds):
        classes = classes.refitted(evidence, members)
        scores = classes.classes.log_scores(evidence)
        labels = best_labels(cells.blurred(scores, settings.start_blur))
        members = np.maximum(one_hot(labels, count), examples)
    mixture = alternate(
        classes,
        evidence,
        coupling=classes.classes.coupling(evidence),
        engine=search.engine,
        rounds=settings.finishing_rounds,
        init=members,
    )
    return mixture.labels
