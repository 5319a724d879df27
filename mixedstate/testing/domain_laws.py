"""The laws on what a family claims of its extent: its support, and its conditions."""

import bisect
import itertools
import math

import numpy as np
from jaxtyping import Float
from scipy import special

from mixedstate.arrays import Host
from mixedstate.families.base import AbstractContinuous, AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.graphs.graph import Graph
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.exact.nodes import nodes_of
from mixedstate.inference.restriction import (
    Restriction,
    host_log_base_measure,
    host_statistics,
)
from mixedstate.inference.runaway import runaway
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm, SiteTerm, Term
from mixedstate.testing.family_case import FamilyCase
from mixedstate.testing.laws import Broken, NotApplicable

_PAIR = Graph.from_edges([[0, 1]])
_TORUS = Lattice([(0, 1), (1, 0)], periodic=True)
_TORUS_SHAPE = (4, 4)
_TRIALS = 8
"""How many couplings, each of one pair of statistics and one sign, an example tries."""
_STRENGTHS = 4 * 0.8 ** np.arange(40)
"""The couplings on offer, in units of the statistics' own sizes."""
_POINTS = 101
_RIM_EXCESS = 20.0
"""A density has no finite integral if it is this many nats higher at the rim."""

_GREAT = 2.0**30
"""A distance beyond the rim at which any bounded support has ended."""

_FAR_FACTORS = (1e-1, 1e-2, 1e-3, 1e1, 1e2, 1e3)
"""A parameter is moved by these factors, to drive the mass toward an end."""
_LEAST_MASS = 0.99


def conditions(case: FamilyCase) -> None:
    """Try the strongest couplings that the family still calls integrable."""
    family = case.family
    if isinstance(family, AbstractFinite):
        raise NotApplicable
    pairs = [
        pair
        for pair in itertools.combinations_with_replacement(family.names, 2)
        if not set(pair) <= set(family.indicators)
    ]
    on_torus = _uncoupled(case, pairs)
    if not on_torus.integrability(_TORUS_SHAPE).known:
        raise NotApplicable
    sizes = _sizes(case)

    trials = list(itertools.product(pairs, (1, -1)))
    order = np.random.default_rng(case.seed).permutation(len(trials))
    for (u, v), sign in (trials[k] for k in order[:_TRIALS]):
        values = sign * _STRENGTHS / (sizes[u] * sizes[v])
        checks = [(on_torus, _TORUS_SHAPE, runaway), (on_torus.on(_PAIR), (2,), _rim)]
        for model, shape, evidence_against in checks:
            name = f"{u} with {v}"
            value = _strongest_allowed(model, shape, name, values)
            evidence = evidence_against(model.with_params({name: value}), shape)
            if evidence is not None:
                raise Broken(
                    f"On {model.graph}, the conditions allow a coupling of {value:.4g} "
                    f"of {u!r} with {v!r}. Yet {evidence}."
                )


def _uncoupled(case: FamilyCase, pairs: list[tuple[str, str]]) -> AutoModel:
    """Sites with the case's θ, and a coupling of zero for each pair."""
    terms: list[Term] = []
    for name, value in zip(case.family.names, case.theta):
        terms.append(SiteTerm(name, name, value))
    for u, v in pairs:
        terms.append(EdgeTerm(f"{u} with {v}", {(u, v): 1, (v, u): 1}, 0.0))
    return AutoModel(case.family, _TORUS, terms)


def _sizes(case: FamilyCase) -> dict[str, float]:
    """The root mean square of each statistic off the atoms."""
    sizes = dict.fromkeys(case.family.names, 1.0)
    continuous = case.without_atoms()
    _, mean, covariance = map(np.asarray, continuous.moments())
    roots = np.sqrt(mean**2 + covariance.diagonal())
    return sizes | dict(zip(continuous.family.names, roots))


def _strongest_allowed(
    model: AutoModel, shape: tuple[int, ...], name: str, values: Float[Host, " values"]
) -> float:
    """The first of some shrinking couplings that is called integrable, or else zero."""

    def is_allowed(value: float) -> bool:
        return bool(model.with_params({name: value}).integrability(shape))

    first = bisect.bisect_left(values.tolist(), True, key=is_allowed)
    return float(values[first]) if first < len(values) else 0.0


def _rim(model: AutoModel, shape: tuple[int, ...]) -> str | None:
    """Evidence from a quadrature rule for two sites, if their density grows outward."""
    law = Restriction.whole(model, shape)
    family = law.family
    if family.event_shape:
        return None
    case = FamilyCase(family, tuple(law.alpha[0].tolist()), 0)
    nodes = nodes_of(family, case.window(_POINTS), _POINTS)
    unary = nodes.log_weights + nodes.statistics @ law.alpha[0]
    (beta,) = law.matrices()
    joint = unary[:, None] + unary[None] + nodes.statistics @ beta @ nodes.statistics.T

    points = nodes.values[nodes.n_atoms :]
    ends = [nodes.n_atoms, len(unary) - 1]
    # A rim counts only where the support goes on without end beyond it.
    beyond = np.array([points[0] - _GREAT, points[-1] + _GREAT])
    rim = np.compress(np.asarray(family.contains(beyond)), ends)
    if not len(rim):
        return None
    inner = np.setdiff1d(np.arange(len(unary)), rim)
    if joint[rim].max() < joint[np.ix_(inner, inner)].max() + _RIM_EXCESS:
        return None
    return "the joint density of two sites keeps growing toward the rim of a quadrature"


def support(case: FamilyCase) -> None:
    """Move each parameter far, and see that Ψ counts no mass beyond a finite end."""
    case = case.without_atoms()
    family = case.family
    if not isinstance(family, AbstractContinuous) or family.event_shape:
        raise NotApplicable
    ends = [end for end in family.support if math.isfinite(end)]
    # The density can go on only past an end at which its formula is finite.
    if not any(_is_regular(family, end) for end in ends):
        raise NotApplicable
    for theta in _far_parameters(family, np.array(case.theta)):
        far = case._replace(theta=tuple(theta.tolist()))
        log_normalizer = float(far.moments().log_normalizer)
        _, log_masses = far.quadrature()
        total = special.logsumexp(log_masses)
        mass = np.exp(total - log_normalizer)
        if not mass < _LEAST_MASS or log_masses.max() > total + math.log(0.01):
            continue  # The mass is all there, or the rule is too coarse to say.
        lower, upper = family.support
        raise Broken(
            f"At θ = {np.round(theta, 6).tolist()}, the support ({lower:g}, {upper:g}) "
            f"holds only {mass:.3g} of the mass that the log-normaliser counts.",
        )


def _is_regular(family: AbstractFamily, value: float) -> bool:
    """Whether the density's formula is finite at a value, and so goes on past it."""
    at = np.array([value], float)
    parts = [*host_statistics(family, at)[0], *host_log_base_measure(family, at)]
    return bool(np.isfinite(parts).all())


def _far_parameters(family: AbstractFamily, theta: Float[Host, " size"]) -> list[Host]:
    """Copies of θ with one entry far away: rescaled if positive, and else shifted."""
    moved = []
    for (u, name), factor in itertools.product(enumerate(family.names), _FAR_FACTORS):
        far = theta.copy()
        if name in family.positive:
            far[u] *= factor
        else:
            far[u] += factor if factor > 1 else -1 / factor
        moved.append(far)
    return moved
