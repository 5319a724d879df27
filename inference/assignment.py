"""The assignment of sites to classes: the E-step of a mixture, by any label engine."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from mixedstate.arrays import Host
from mixedstate.inference.labels.verbs import Marginaliser, Maximiser, marginals, mode
from mixedstate.inference.results import Marginals, Mode
from mixedstate.inference.sampling.chains import Sampler
from mixedstate.model import AutoModel

LabelEngine: TypeAlias = Maximiser | Marginaliser | Sampler
"""Any engine of `mode` or of `marginals`."""


def is_soft(engine: LabelEngine) -> bool:
    """Whether an engine gives probabilities. One that can also give a mode does."""
    return hasattr(engine, "marginals") or hasattr(engine, "start")


@dataclasses.dataclass(frozen=True, eq=False)
class Assignment:
    """An engine's answer for a field of labels. Each form is computed on first use."""

    field: AutoModel
    result: Marginals | Mode

    @classmethod
    def of(
        cls, field: AutoModel, engine: LabelEngine, state: Any, key: PRNGKeyArray | None
    ) -> "Assignment":
        """Run an engine, from the state in which it last ended if there is one."""
        verb: Any = marginals if is_soft(engine) else mode
        return cls(field, verb(field, engine=engine, init=state, key=key))

    @property
    def is_soft(self) -> bool:
        """Whether the engine gave probabilities."""
        return isinstance(self.result, Marginals)

    @functools.cached_property
    def weights(self) -> Float[Host, "classes *sites"]:
        """The probability of each class; 0 or 1 for a mode, and 0 at absent sites."""
        if isinstance(self.result, Mode):
            return one_hot(self.labels, len(self.field.family.names))
        probabilities = np.asarray(self.result.probabilities, np.float32)
        return np.moveaxis(probabilities, -1, 0)

    @functools.cached_property
    def labels(self) -> Int[Host, "*sites"]:
        """The mode, or each site's most probable class; −1 at absent sites."""
        if isinstance(self.result, Mode):
            return np.asarray(self.result.state)
        labels = best_labels(self.weights)
        if self.field.graph.mask is None:
            return labels
        return np.where(self.field.graph.mask, labels, np.int32(-1))

    @functools.cached_property
    def energy(self) -> float:
        """The negative log density of the labels in the field, up to log Z."""
        if isinstance(self.result, Mode):
            return float(self.result.energy)
        return float(self.field.energy(self.labels))


def one_hot(labels: Int[Host, "*sites"], count: int) -> Float[Host, "classes *sites"]:
    """Weights of 1 for each site's label and 0 for the others; all 0 where it is −1."""
    return np.asarray(np.equal.outer(np.arange(count), labels), np.float32)


def best_labels(
    scores: Float[Host, "classes *sites"] | Sequence[Float[Host, "*sites"]],
) -> Int[Host, "*sites"]:
    """The argmax over a short first axis, which NumPy's own computes slowly."""
    top = scores[0]
    labels = np.zeros(top.shape, np.int32)
    for label in range(1, len(scores)):
        labels = np.where(scores[label] > top, np.int32(label), labels)
        top = np.maximum(top, scores[label])
    return labels
