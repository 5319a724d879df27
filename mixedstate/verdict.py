"""Whether a model's joint density can be normalised."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from mixedstate import centring
from mixedstate.arrays import AnyArray, Shape, namespace, shape_of
from mixedstate.families.base import AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.graphs.base import AbstractGraph
from mixedstate.graphs.lattice import Lattice
from mixedstate.integrability import Condition, Contribution, Couplings, spectrum
from mixedstate.integrability.eigenvectors import DENSE_SITES
from mixedstate.terms import EdgeTerm, Term, terms_holding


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
            reasons = "; ".join(self.failures)
            return f"not integrable by its family's conditions: {reasons}"
        if self.known:
            return "integrable"
        return "unchecked: no integrability condition is known for this family"


def couplings_of(
    family: AbstractFamily,
    graph: AbstractGraph,
    terms: Sequence[Term],
    shape: Shape | None,
    margin: float = 0.0,
    centred: bool = False,
) -> Couplings:
    """What a family's `conditions` takes, from terms whose values may be traced."""
    if shape is None and (centred or any(shape_of(term.weight) for term in terms)):
        shape = small_shape(graph, terms)
    if centred:
        assert shape is not None
        terms = (*terms, *centring.correction(tuple(terms), family, graph, shape))
    continuous = tuple(u for u in family.names if u not in family.indicators)
    select = graph.select  # Equinox builds a bound method anew at each lookup
    contributions = tuple(_contribution(term, select, shape) for term in terms)
    return Couplings(
        continuous, tuple(family.indicators), graph, contributions, shape, margin=margin
    )


def small_shape(graph: AbstractGraph, terms: Sequence[Term]) -> Shape:
    """A lattice with every kind of site: inner ones, and those on the borders."""
    assert isinstance(graph, Lattice)
    of_covariates = [shape_of(term.weight)[-graph.ndim :] for term in terms]
    fixed = np.broadcast_shapes((1,) * graph.ndim, *of_covariates)
    return tuple(n if n > 1 else 2 * r + 2 for n, r in zip(fixed, graph.reach))


def _by_site(strength: AnyArray, shape: Shape | None) -> AnyArray:
    """A site term's strength with axes (*replicates, sites), or one for all sites."""
    if shape is None:
        return strength.reshape(-1)
    replicates = strength.shape[: -len(shape)]
    if math.prod(strength.shape[-len(shape) :]) > 1:
        strength = namespace(strength).broadcast_to(strength, (*replicates, *shape))
    return strength.reshape(*replicates, -1)


def _contribution(
    term: Term, select: Callable[..., tuple[int, ...]], shape: Shape | None
) -> Contribution:
    strength = term.strength
    if isinstance(strength, jax.Array):
        strength = strength.astype(float)
    else:
        strength = np.asarray(strength, float)
    if not isinstance(strength, jax.core.Tracer):
        lower = strength.min(initial=0)
        upper = strength.max(initial=0)
    elif term.weight is None:
        lower, upper = term.bounds
    else:
        lower, upper = -math.inf, math.inf

    sign = 0
    if lower >= 0:
        sign = 1
    elif upper <= 0:
        sign = -1
    classes = None
    if isinstance(term, EdgeTerm):
        classes = select(term.offsets)
    else:
        strength = _by_site(strength, shape)
    return Contribution(term.name, dict(term.statistics), classes, strength, sign)


def conditions_of(
    family: AbstractFamily, joint: Couplings
) -> tuple[list[Condition], bool]:
    """The conditions to hold a model to, and whether they make it integrable.

    A family that states none gets those that keep its conditionals valid.
    """
    stated = family.conditions(joint)
    if stated is None:
        return joint.positive(*family.positive), False
    return stated, True


def check_integrability(
    family: AbstractFamily,
    graph: AbstractGraph,
    terms: Sequence[Term],
    shape: Shape | None,
    centred: bool = False,
) -> Integrability:
    """Apply the family's conditions for every size and, if they fail, for this one."""
    if isinstance(family, AbstractFinite):
        return Integrability(known=True)
    values = {term.name: np.asarray(term.value, float) for term in terms}
    concrete = terms_holding(tuple(terms), values)
    acting = [term for term in concrete if np.count_nonzero(term.strength)]
    graph = graph.without_reflection()
    joint = couplings_of(family, graph, acting, shape, centred=centred)
    if centred and any(np.isnan(part.strength).any() for part in joint.contributions):
        failure = "the site terms of a centred model must give a law by themselves"
        return Integrability(known=True, failures=(failure,))
    verdict = _judge(family, joint)
    if verdict.failures and _size_matters(graph, shape):
        return _judge(family, dataclasses.replace(joint, finite=True))
    return verdict


def _size_matters(graph: AbstractGraph, shape: Shape | None) -> bool:
    """Whether a lattice is small enough to be integrable where a large one is not."""
    if not isinstance(graph, Lattice) or shape is None:
        return False
    if graph.periodic and graph.mask is None:
        return math.prod(shape) <= spectrum.TORUS_SITES
    return math.prod(shape) <= DENSE_SITES


def _judge(family: AbstractFamily, joint: Couplings) -> Integrability:
    conditions, known = conditions_of(family, joint)
    failures = []
    for condition in conditions:
        failing = condition.violated()
        if failing.any():
            failures.append(_describe(joint, condition, int(np.argmax(failing))))
    return Integrability(known, tuple(failures))


def _describe(joint: Couplings, condition: Condition, entry: int) -> str:
    """A failed condition, with its two sides and the place where it fails."""
    bound, load = condition.sides()
    place = ""
    if condition.entries == "sites" and len(bound) > 1:
        place = f", at site {joint.graph.site_name(entry)}"
    if condition.entries == "edges" and len(bound) > len(joint.graph.classes):
        head = joint.graph.site_name(int(joint.edges.heads.ravel()[entry]))
        tail = joint.graph.site_name(int(joint.edges.tails.ravel()[entry]))
        place = f", on the edge from site {head} to {tail}"
    figures = f"{bound[entry]:.6g} against {load[entry]:.6g}"
    return f"{condition.description} ({figures}{place})"
