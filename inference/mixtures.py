"""Mixtures with hidden labels: score under each class, label, and refit in turn."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from mixedstate import limits
from mixedstate.arrays import AnyArray, Data, Host, as_numbers, default_key, first_index
from mixedstate.errors import DataError, ModelError
from mixedstate.graphs.base import AbstractGraph
from mixedstate.inference.assignment import Assignment, LabelEngine, is_soft, one_hot
from mixedstate.inference.labels.graph_cut import GraphCut
from mixedstate.inference.model_classes import ModelClasses
from mixedstate.inference.potts import Potts
from mixedstate.inference.status import Status
from mixedstate.table import Table, Tabular

__all__ = ["Classes", "Mixture", "ModelClasses", "alternate"]

# Soft weights never stop changing. They count as converged once a round moves none by
# more than this, which is well above the rounding error of the engines.
_WEIGHT_TOLERANCE = 1e-3

_Self = TypeVar("_Self")


@runtime_checkable
class Classes(Protocol):
    """The classes of a mixture: anything that can score sites and be refitted.

    To start from labels in which the last class may be empty, also give the classes an
    attribute `n_classes`. Without it, there are as many as the largest label implies.
    """

    def log_scores(self, data: Any) -> Float[AnyArray, "classes *sites"]:
        """The log likelihood of each site under each class. −∞ forbids a class."""

    def refitted(
        self: _Self, data: Any, weights: Float[Host, "classes *sites"]
    ) -> _Self:
        """New classes, each fitted to the data with its own weight for every site."""


ClassesT = TypeVar("ClassesT", bound=Classes)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Mixture(Tabular, Generic[ClassesT]):
    """What `alternate` found. Labels, energy and convergence are computed on first use.

    Attributes:
        classes: The classes after their last refit.
        rounds: How many rounds were run.
        refits_first: Whether each round began by refitting, and so ended by labelling.
    """

    classes: ClassesT
    rounds: int
    refits_first: bool
    _assignment: Assignment
    _earlier_weights: Host | None

    @property
    def labels(self) -> Int[Host, "*sites"]:
        """The class of each site, or its most probable one. Absent sites hold −1."""
        return self._assignment.labels

    @property
    def weights(self) -> Float[Host, "classes *sites"]:
        """The probability of each class, laid out as `refitted` takes it."""
        return self._assignment.weights

    @property
    def probabilities(self) -> Float[Host, "*sites classes"]:
        """The same with the classes last, as in `Marginals`. A mode's are 0 or 1."""
        return np.moveaxis(self.weights, 0, -1)

    @property
    def energy(self) -> float:
        """−Σᵢ scoreᵢ(labelᵢ) − Σᵢⱼ couplingᵢⱼ · [labelᵢ = labelⱼ], when labelled."""
        return self._assignment.energy

    @property
    def state(self) -> Any:
        """The state in which the label engine ended."""
        return self._assignment.result.state

    @functools.cached_property
    def converged(self) -> bool:
        """Whether the last round changed no label, and no probability by over 0.001."""
        if self._earlier_weights is None:
            return False
        change = np.abs(self.weights - self._earlier_weights).max()
        return bool(change <= _WEIGHT_TOLERANCE)

    @property
    def status(self) -> Status:
        """How the alternation ended."""
        return Status.CONVERGED if self.converged else Status.STOPPED

    def to_table(self) -> Table:
        """How many sites each class has, and its share of the weight."""
        count = len(self.weights)
        sizes = np.bincount(self.labels[self.labels >= 0], minlength=count)
        totals = self.weights.reshape(count, -1).sum(1, dtype=float)
        columns = {
            "class": list(range(count)),
            "sites": sizes.tolist(),
            "share": (totals / totals.sum()).tolist(),
        }
        ending = f"{self.status} in {self.rounds} rounds"
        return Table(columns, f"Mixture with energy {self.energy:.6g}, {ending}")


def alternate(
    classes: ClassesT,
    data: Any,
    *,
    coupling: Data | Callable[[ClassesT, Any], Data] = 1.0,
    graph: AbstractGraph | None = None,
    engine: LabelEngine | None = None,
    rounds: int = 10,
    init: Data | Mixture[Any] | None = None,
    key: PRNGKeyArray | None = None,
) -> Mixture[ClassesT]:
    """Fit a mixture whose hidden labels form a Potts field.

    Each round labels the sites from their scores under the classes (the E-step) and
    refits the classes with those labels as weights (the M-step). With an engine of
    `marginals` this is EM; with an engine of `mode` it is classification EM.

    Args:
        classes: A `ModelClasses`, or your own `Classes`.
        data: Anything. It is passed to the classes as it is.
        coupling: What neighbours gain by agreeing, in any form that `models.Potts`
            takes, or a function of (classes, data) that returns it in every round.
        graph: The graph of the labels. By default it is that of the first model of a
            `ModelClasses`, and otherwise a lattice of nearest neighbours.
        engine: Any engine of `mode`, which gives weights of 0 or 1, or of `marginals`,
            which gives probabilities; one that serves both gives probabilities. It goes
            on in each round from where it ended. `GraphCut()` by default.
        rounds: The most rounds. Those of an engine of `mode` end early once the labels
            stop changing.
        init: Where to start, which also sets the order within a round. With None, a
            round labels and then refits. With labels (integers or Booleans; −1 is
            undecided) or weights (floats, with axes (class, *sites)), it refits and
            then labels. An earlier `Mixture` from the same engine goes on in its own
            order, so two calls do what one longer call would.
        key: A random key, for engines that draw.

    Example:
        >>> import jax
        >>> import numpy as np
        >>> from mixedstate import inference, models
        >>> calm = models.MotionTexture(a=0, b=8, c=0, d=(0,) * 4, h=(0,) * 4)
        >>> rough = calm.with_params(b=0.1)
        >>> left = inference.sample(jax.random.key(0), calm, (32, 32), sweeps=1)
        >>> right = inference.sample(jax.random.key(1), rough, (32, 32), sweeps=1)
        >>> x = np.hstack([left, right])
        >>> scribbles = np.full((32, 64), -1)
        >>> scribbles[:, :12] = 0
        >>> scribbles[:, -12:] = 1
        >>> classes = inference.ModelClasses([models.MotionTexture()] * 2)
        >>> mixture = inference.alternate(classes, x, init=scribbles)
        >>> mixture.labels[16, [24, 40]].tolist()
        [0, 1]
    """
    if not isinstance(classes, Classes):
        raise ModelError(
            "classes need the methods log_scores(data) and refitted(data, weights); "
            "for a list of models, pass ModelClasses(models)"
        )
    if not isinstance(rounds, int | np.integer) or rounds < 1:
        raise DataError(f"rounds must be a whole number from 1 up, not {rounds!r}")
    if engine is None:
        engine = GraphCut()
    if not any(hasattr(engine, method) for method in ("mode", "marginals", "start")):
        name = type(engine).__name__
        raise ModelError(f"{name} does not compute a mode or marginals")
    if graph is None and isinstance(classes, ModelClasses):
        graph = classes.graph
    if hasattr(engine, "start"):
        # A sampler must not meet the same noise in every round.
        key = default_key(key)

    weights, state, refits_first = _start(init, classes, engine)
    for done in range(1, rounds + 1):
        if refits_first:
            classes = _refitted(classes, data, weights)

        scores = _checked_scores(classes.log_scores(data), weights)
        strength = coupling(classes, data) if callable(coupling) else coupling
        field = Potts(np.moveaxis(scores, 0, -1), strength, graph=graph)
        round_key = None if key is None else jax.random.fold_in(key, done)
        assignment = Assignment.of(field, engine, state, round_key)
        earlier_weights = weights
        weights = assignment.weights
        state = assignment.result.state

        if not refits_first:
            classes = _refitted(classes, data, weights)
        if not is_soft(engine) and _unchanged(earlier_weights, weights):
            break
    return Mixture(classes, done, refits_first, assignment, earlier_weights)


class _Start(NamedTuple):
    """The first weights and engine's state, if there are any, and the order."""

    weights: Host | None
    state: Any
    refits_first: bool


def _start(
    init: Data | Mixture[Any] | None, classes: Classes, engine: LabelEngine
) -> _Start:
    """Check `init`, and tell labels from weights by their type."""
    if init is None:
        return _Start(None, None, refits_first=False)
    if isinstance(init, Mixture):
        if not is_soft(engine):
            return _Start(init.weights, init.labels, init.refits_first)
        # A mode's state is its labels, from which no engine of `marginals` can start.
        state = init.state if init._assignment.is_soft else None
        return _Start(init.weights, state, init.refits_first)

    given = np.asarray(init)
    if given.dtype.kind == "f":
        return _Start(_checked_weights(given), None, refits_first=True)
    if given.dtype.kind not in "biu" or given.ndim == 0 or given.size == 0:
        raise DataError("init must be an array of labels or of weights, or a Mixture")
    count = getattr(classes, "n_classes", int(given.max()) + 1)
    limits.require(count, limits.LABELS, "classes")
    if given.min() < -1 or not 0 <= given.max() < count:
        raise DataError(
            f"the labels in init must run from 0 to {max(count - 1, 0)}, "
            "with −1 at some undecided sites"
        )
    labels = given.astype(np.int32)
    state = None if is_soft(engine) else labels
    return _Start(one_hot(labels, count), state, refits_first=True)


def _checked_weights(weights: Host) -> Host:
    if weights.ndim < 2 or weights.size == 0:
        raise DataError(
            f"weights in init need axes (class, *sites), not shape {weights.shape}; "
            "labels must be integers"
        )
    # NaN fails both comparisons.
    if not (weights.min() >= 0 and weights.max() < np.inf):
        raise DataError("the weights in init must be finite and not negative")
    return weights.astype(np.float32, copy=False)


def _checked_scores(log_scores: Data, weights: Host | None) -> Host:
    """The scores as a NumPy array, which must have the shape of any weights so far."""
    scores = as_numbers(log_scores, "the result of log_scores")
    if scores.ndim < 2 or scores.size == 0:
        raise ModelError(
            f"log_scores must return axes (class, *sites), not shape {scores.shape}"
        )
    if weights is not None and scores.shape != weights.shape:
        raise DataError(
            f"log_scores returned shape {scores.shape}, but init or the last round "
            f"gave weights of shape {weights.shape}"
        )
    if not scores.max() < np.inf:
        label, *site = first_index(~(scores < np.inf))
        raise ModelError(
            f"log_scores returned {scores[label, *site]} for class {label} at site "
            f"{tuple(site)}; a score must be finite, or −inf to forbid the class"
        )
    return scores


def _refitted(classes: ClassesT, data: Any, weights: Host | None) -> ClassesT:
    assert weights is not None
    refitted = classes.refitted(data, weights)
    if not hasattr(refitted, "log_scores"):
        raise ModelError(
            f"refitted must return the new classes, not {type(refitted).__name__}"
        )
    return refitted


def _unchanged(earlier: Host | None, weights: Host) -> bool:
    return earlier is not None and np.array_equal(earlier, weights)
