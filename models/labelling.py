"""What the segmentation tasks share: checks of options, and stable label numbers."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Int

from mixedstate import inference, limits
from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.inference.assignment import best_labels as best_labels
from mixedstate.inference.assignment import one_hot as one_hot
from mixedstate.model import AutoModel

PRESETS = ("default", "published")


def check_preset(preset: object) -> bool:
    """Whether the published method is asked for."""
    if preset not in PRESETS:
        raise DataError(f"preset must be one of {PRESETS}, not {preset!r}")
    return preset == "published"


def check_count(count: object, name: str) -> int | None:
    """A number of labels, or None for "auto"."""
    if count == "auto":
        return None
    if not isinstance(count, int | np.integer) or count < 1:
        raise DataError(
            f"{name} must be a whole number from 1 up, or 'auto', not {count!r}"
        )
    limits.require(int(count), limits.REGIONS, name)
    return int(count)


@dataclasses.dataclass
class Labeller:
    """Runs any label engine again and again, each time from where it last ended."""

    engine: Any
    state: Any = None

    @classmethod
    def from_labels(cls, engine: Any, labels: Host | None) -> "Labeller":
        """Start from these labels, if the engine is one that can."""
        return cls(engine, None if _gives_marginals(engine) else labels)

    def __call__(self, field: AutoModel) -> Host:
        """Probabilities with axes (label, rows, cols); 0 or 1 from a `mode` engine."""
        if _gives_marginals(self.engine):
            beliefs = inference.marginals(field, engine=self.engine, init=self.state)
            self.state = beliefs.state
            return np.moveaxis(np.asarray(beliefs.probabilities, np.float32), -1, 0)
        self.state = np.asarray(
            inference.mode(field, engine=self.engine, init=self.state).state
        )
        return one_hot(self.state, len(field.family.names))


def _gives_marginals(engine: Any) -> bool:
    return hasattr(engine, "marginals") or hasattr(engine, "start")


def matching_order(
    previous: Int[Host, "*sites"], labels: Int[Host, "*sites"], count: int
) -> Int[Host, " labels"]:
    """For each previous label, the new one that continues it. Sites of −1 are ignored.

    The labels are paired so as to overlap most, by the Hungarian method.
    """
    from scipy.optimize import linear_sum_assignment

    labelled = (previous >= 0) & (labels >= 0)
    pairs = previous[labelled] * count + labels[labelled]
    overlap = np.bincount(pairs, minlength=count**2).reshape(count, count)
    # Half a site breaks ties, so that a label with no overlap keeps its number.
    _, order = linear_sum_assignment(overlap + 0.5 * np.eye(count), maximize=True)
    return np.asarray(order)
