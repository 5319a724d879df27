"""Whether a joint density can be normalised."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from mixedstate.arrays import Shape
from mixedstate.families.base import AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.graphs.base import AbstractGraph
from mixedstate.graphs.lattice import Lattice
from mixedstate.integrability.couplings import Couplings
from mixedstate.integrability.linear import Condition
from mixedstate.integrability.spectrum import DENSE_SITES
from mixedstate.terms import Term


@dataclasses.dataclass(frozen=True, repr=False)
class Integrability:
    """The outcome of a check. It is true only if the model is shown to be integrable.

    Attributes:
        known: Whether the family states a sufficient condition.
        failures: The conditions that fail, in words.
    """

    known: bool
    failures: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.known and not self.failures

    def __repr__(self) -> str:
        if self.failures:
            return "not integrable by its family's conditions: " + "; ".join(
                self.failures
            )
        return (
            "integrable"
            if self.known
            else "unchecked: no integrability condition is known for this family"
        )


def conditions_of(joint: Couplings) -> tuple[list[Condition], bool]:
    """The family's conditions and True, or else those that keep its conditionals valid and False."""
    stated = joint.family.conditions(joint)
    return (
        (joint.positive(*joint.family.positive), False)
        if stated is None
        else (stated, True)
    )


def check_integrability(
    family: AbstractFamily,
    graph: AbstractGraph,
    terms: Sequence[Term],
    shape: Shape | None,
) -> Integrability:
    """Apply the family's conditions, first for every size and then, if they fail, for this one."""
    if isinstance(family, AbstractFinite):
        return Integrability(known=True)
    terms = [term.with_unchecked(np.asarray(term.value, float)) for term in terms]
    uniform = isinstance(graph, Lattice) and all(
        t.weight is None and np.ndim(t.value) == 0 for t in terms
    )
    verdict = _judge(Couplings(family, graph, terms, None if uniform else shape))
    if verdict.failures and uniform and shape is not None:
        return _judge(
            Couplings(
                family, graph, terms, shape, explicit=math.prod(shape) <= DENSE_SITES
            )
        )
    return verdict


def _judge(joint: Couplings) -> Integrability:
    conditions, known = conditions_of(joint)
    failures = []
    for condition in conditions:
        if (bad := condition.violated()).any():
            row = int(np.argmax(bad))
            figures = f"{condition.bound.value[row]:.6g} against {condition.load.value[row]:.6g}"
            failures.append(
                f"{condition.description} ({figures}{_place(joint, condition, row)})"
            )
    return Integrability(known, tuple(failures))


def _place(joint: Couplings, condition: Condition, row: int) -> str:
    if joint.stationary or condition.description.startswith("the precision"):
        return ""
    if not condition.strict:
        return f", on the edge from site {joint.heads[row]} to {joint.tails[row]}"
    return f", at site {row}"
