"""Keeping each object in its layer from one pair of frames to the next."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mixedstate.arrays import AnyArray, Host
from mixedstate.inference.assignment import one_hot
from mixedstate.models.motion_clusters.layer_classes import LayerClasses, Level


class Past(NamedTuple):
    """What a pair hands on to the next.

    Attributes:
        motions: Those of its clusters.
        labels: Its labels, moved along their flow, with −1 where nothing lands.
    """

    motions: Float[AnyArray, "clusters 2 3"]
    labels: Int[AnyArray, "rows cols"]

    @classmethod
    def of(
        cls,
        motions: Float[Host, "clusters 2 3"],
        labels: Int[Host, "rows cols"],
        flow: Float[Host, "rows cols 2"],
    ) -> "Past":
        """From a pair's result."""
        rows, cols = np.indices(labels.shape)
        height, width = labels.shape
        new_rows = np.clip(np.rint(rows + flow[..., 1]), 0, height - 1).astype(int)
        new_cols = np.clip(np.rint(cols + flow[..., 0]), 0, width - 1).astype(int)
        carried: Host = np.full_like(labels, -1)
        carried[new_rows, new_cols] = labels
        # Objects pass in front of the background.
        in_front = labels != _background(labels)
        carried[new_rows[in_front], new_cols[in_front]] = labels[in_front]
        return cls(motions, carried)

    def with_a_spare(self, most: int) -> "Past":
        """With an empty cluster for a new object to take, if there is room for one."""
        count = len(self.motions)
        sizes = np.bincount(np.ravel(self.labels) + 1, minlength=count + 1)[1:]
        if count >= most or not sizes.all():
            return self
        motions = np.pad(self.motions, [(0, 1), (0, 0), (0, 0)])
        return Past(motions, self.labels)


def _background(labels: Int[Host, "rows cols"]) -> int:
    """The largest cluster."""
    return int(np.bincount(labels[labels >= 0], minlength=1).argmax())


def continuing(
    past: Past, layers: LayerClasses, level: Level
) -> tuple[LayerClasses, Bool[Host, " layers"]]:
    """The layers with a memory of those that they continue, and which continue none.

    An object is free to come out of the background. A flat patch, which any motion
    explains, must be as free to return to it, or objects would leave trails.
    """
    from scipy.optimize import linear_sum_assignment

    settings = layers.settings
    labels = np.asarray(past.labels)[:: level.stride, :: level.stride]
    members = one_hot(labels, len(layers.motions))
    scores = np.asarray(layers.log_scores(level))
    fits = np.tensordot(scores, members, ((1, 2), (1, 2)))
    _, continued = linear_sum_assignment(fits, maximize=True)
    is_new = members.sum((1, 2))[continued] == 0

    background = _background(labels)
    members[background] = 0
    own = members[continued]
    in_another = members.sum(0) - own
    in_another[(continued == background) | is_new] = 0
    edges = settings.flow_variance * np.square(level.slopes).sum(0)
    has_detail = edges / (edges + settings.noise_variance)
    memory = settings.memory * has_detail * own - settings.switch_cost * in_another
    return dataclasses.replace(layers, memory=memory), is_new
