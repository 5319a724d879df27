"""Ways to get a list of terms without writing each one."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixedstate.arrays import Host, Numeric
from mixedstate.errors import ModelError
from mixedstate.families.base import REAL_LINE, AbstractFamily, StatisticPair
from mixedstate.families.categorical import Categorical
from mixedstate.graphs.base import AbstractGraph, Offset
from mixedstate.graphs.lattice import Lattice, opposite
from mixedstate.noise import Noise
from mixedstate.terms import EdgeTerm, SiteTerm, Term

Conditional: TypeAlias = Callable[[Mapping[Offset, Array]], Sequence[Numeric]]
"""A site's natural parameters, given the values of its neighbour at each offset."""

_PROBES_PER_UNKNOWN = 50
"""Random neighbourhoods for each coefficient that a conditional is solved for."""
_PROBED_UNITS = (0.03, 30)
"""The range of their sizes, which is wide so that a slight curvature shows."""
_TOLERANCE = 1e-7
"""The relative misfit, or asymmetry, that is put down to rounding."""
_NEGLIGIBLE = 1e-11
"""A coefficient this much smaller than its equation's largest counts as zero."""
_TINY = 1e-300
"""Added to a scale that may be zero."""


def default_terms(
    family: AbstractFamily,
    graph: AbstractGraph,
    *,
    isotropic: bool = False,
    cross: bool = False,
    shared: bool = True,
) -> list[Term]:
    """A term `alpha[u]` for each statistic, and `beta[u,v]` for each safe coupling.

    Args:
        family: The law of one site, which says what couplings are safe.
        graph: On a lattice each offset gets its own couplings, with names such as
            `beta[s,s](0,1)`.
        isotropic: Tie the couplings of offsets that have the same length.
        cross: Also couple each indicator with each continuous statistic whose
            parameter is free in sign, or with every one if none is.
        shared: False gives each site and edge its own values.
    """
    couplings = dict(family.couplings())
    if cross:
        couplings |= dict.fromkeys(_cross_pairs(family), REAL_LINE)
    groups: Mapping[str, list[Offset] | None] = {"": None}
    if isinstance(graph, Lattice) and shared:
        tied = _tied_offsets(graph, isotropic)
        if len(tied) > 1:
            groups = tied

    terms: list[Term] = []
    for u in _identifiable(family):
        terms.append(SiteTerm(f"alpha[{u}]", u, shared=shared))
    for label, offsets in groups.items():
        for (u, v), bounds in couplings.items():
            name = f"beta[{u},{v}]{label}"
            symmetric = {(u, v): 1.0, (v, u): 1.0}
            terms.append(
                EdgeTerm(name, symmetric, offsets=offsets, bounds=bounds, shared=shared)
            )
    return terms


def _identifiable(family: AbstractFamily) -> tuple[str, ...]:
    """The statistics that need an α. One-hot ones sum to 1, so the first does not."""
    if isinstance(family, Categorical):
        return family.names[1:]
    return family.names


def _cross_pairs(family: AbstractFamily) -> list[StatisticPair]:
    continuous = [name for name in family.names if name not in family.indicators]
    signed = [name for name in continuous if name not in family.positive]
    return list(itertools.product(family.indicators, signed or continuous))


def _tied_offsets(lattice: Lattice, isotropic: bool) -> dict[str, list[Offset]]:
    """The offsets that share their couplings, by the label that ends those names."""
    groups: dict[str, list[Offset]] = {}
    for offset, label in zip(lattice.offsets, lattice.classes):
        if isotropic:
            label = f"(r²={np.dot(offset, offset)})"
        groups.setdefault(label, []).append(offset)
    return groups


def terms_from_conditionals(
    family: AbstractFamily, graph: AbstractGraph, conditional: Conditional
) -> list[Term]:
    """Recover α and β from a site's natural parameters, or say why no joint has them.

    Conditionals of one exponential family have a pairwise joint exactly when θ is
    affine in the neighbours' statistics, with matrices that are transposes of each
    other along each edge. Both are tested on random neighbourhoods.
    """
    if not isinstance(graph, Lattice):
        raise ModelError(
            "from_conditionals needs a Lattice; on a Graph, declare the terms"
        )
    directions = []
    for offset in graph.offsets:
        directions += [offset, opposite(offset)]
    statistics, theta = _probe(family, directions, conditional)
    if isinstance(family, Categorical):
        # Measuring against the first label removes the redundancy.
        theta = theta - theta[:, :1]
        statistics[..., 0] = 0

    solution = _affine_fit(family, statistics, theta)
    scales = np.abs(solution).max(0) + _TINY
    solution[np.abs(solution) < _NEGLIGIBLE * scales] = 0
    alpha = solution[0]
    size = len(family.names)
    # The axes are (offset, direction, the neighbour's statistic, the site's parameter).
    slopes = solution[1:].reshape(-1, 2, size, size)

    terms: list[Term] = []
    for u in _identifiable(family):
        terms.append(SiteTerm(f"alpha[{u}]", u, alpha[family.index(u)]))
    for offset, label, (ahead, behind) in zip(graph.offsets, graph.classes, slopes):
        beta = ahead.T
        _check_transposes(family, offset, beta, behind, scales)
        for i, j in np.argwhere(beta):
            u = family.names[i]
            v = family.names[j]
            name = f"beta[{u},{v}]{label}"
            terms.append(EdgeTerm(name, (u, v), beta[i, j], offsets=[offset]))
    return terms


def _probe(
    family: AbstractFamily, directions: list[Offset], conditional: Conditional
) -> tuple[Float[Host, "probes directions size"], Float[Host, "probes size"]]:
    """The statistics of random neighbourhoods, and the θ that each one gives."""
    n_probes = _PROBES_PER_UNKNOWN * len(directions) * len(family.names)
    with jax.enable_x64(True):
        laws = _laws_of_many_sizes(family, n_probes)
        shape = (len(directions), n_probes)
        noise = Noise.from_key(jax.random.key(0), shape, np.float64)
        values = family.sample(noise, tuple(jnp.asarray(laws.T[:, None])))
        # A conditional is a plain formula, such as 0.8 * (left != 0).
        with jax.numpy_dtype_promotion("standard"):
            theta = conditional(dict(zip(directions, values)))
        if len(theta) != len(family.names):
            raise ModelError(
                "the conditional must return one parameter for each of "
                f"{list(family.names)}"
            )
        statistics = np.stack(family.statistics(values), axis=-1).swapaxes(0, 1)
        columns = [np.broadcast_to(component, n_probes) for component in theta]
        return statistics, np.stack(columns, axis=-1).astype(np.float64)


def _laws_of_many_sizes(family: AbstractFamily, count: int) -> Float[Host, "laws size"]:
    """The typical θ in many units, if the family says how θ changes with the unit."""
    typical = np.tile(np.array(family.typical(), float), (count, 1))
    if not family.degrees:
        return typical
    units = np.geomspace(*_PROBED_UNITS, count)
    shifts = np.array([family.unit_shift(log_unit) for log_unit in np.log(units)])
    laws: Host = (typical - shifts) / units[:, None] ** np.array(family.degrees)
    return laws


def _affine_fit(
    family: AbstractFamily,
    statistics: Float[Host, "probes directions size"],
    theta: Float[Host, "probes size"],
) -> Float[Host, "coefficients size"]:
    """The intercept and slopes of θ in the statistics. Raises unless they fit."""
    n_probes = len(theta)
    design = np.column_stack([np.ones(n_probes), statistics.reshape(n_probes, -1)])
    # These weights give small neighbourhoods as much say as large ones.
    weights = 1 / np.abs(design).max(1, keepdims=True)
    solution: Host = np.linalg.lstsq(weights * design, weights * theta, rcond=None)[0]

    residuals = np.abs(weights * (design @ solution - theta)).max(0)
    scales = np.minimum(np.abs(solution).max(0), np.abs(theta).max(0)) + _TINY
    affine = residuals / scales < _TOLERANCE
    if not affine.all():
        raise ModelError(
            "no pairwise joint has these conditionals: the parameter of "
            f"{family.names[np.argmin(affine)]!r} is not an affine function of the "
            f"neighbours' statistics {list(family.names)}"
        )
    return solution


def _check_transposes(
    family: AbstractFamily,
    offset: Offset,
    at_head: Float[Host, "size size"],
    at_tail: Float[Host, "size size"],
    scales: Float[Host, " size"],
) -> None:
    """Raise unless the two ends of an edge imply the same β."""
    differs = np.abs(at_head - at_tail) > _TOLERANCE * np.maximum.outer(scales, scales)
    if not differs.any():
        return
    i, j = np.argwhere(differs)[0]
    u = family.names[i]
    v = family.names[j]
    raise ModelError(
        f"no joint has these conditionals: {v!r} at offset {offset} adds "
        f"{at_head[i, j]:.6g} to the parameter of {u!r}, so {u!r} at "
        f"{opposite(offset)} must add the same to that of {v!r}, but it adds "
        f"{at_tail[i, j]:.6g} (the two matrices must be transposes)"
    )
