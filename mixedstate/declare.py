"""Ways to get a list of terms without writing each one."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mixedstate.arrays import Host, Numeric
from mixedstate.errors import ModelError
from mixedstate.families.base import REAL_LINE, AbstractFamily
from mixedstate.families.categorical import Categorical
from mixedstate.graphs.base import AbstractGraph, Offset
from mixedstate.graphs.lattice import Lattice, opposite
from mixedstate.noise import Noise
from mixedstate.terms import EdgeTerm, SiteTerm, Term

Conditional = Callable[[Mapping[Offset, Array]], Sequence[Numeric]]

_TOLERANCE = 1e-7


def default_terms(
    family: AbstractFamily,
    graph: AbstractGraph,
    *,
    isotropic: bool = False,
    cross: bool = False,
    shared: bool = True,
) -> list[Term]:
    """A term `alpha[u]` for each statistic, and `beta[u,v]` for each coupling that the family allows.

    Args:
        family: The law of one site.
        graph: On a lattice each offset gets its own couplings, named like `beta[s,s](0,1)`.
        isotropic: Tie the couplings of offsets that have the same length.
        cross: Also couple each indicator with each continuous statistic whose parameter is free in sign,
            or with every one if none is.
        shared: False gives each site and edge its own values.
    """
    couplings = {
        (u, v): ({(u, v): 1.0, (v, u): 1.0}, b)
        for (u, v), b in family.couplings().items()
    }
    if cross:
        continuous = [name for name in family.names if name not in family.indicators]
        signed = [
            name for name in continuous if name not in family.positive
        ] or continuous
        for u, v in itertools.product(family.indicators, signed):
            couplings[u, v] = ({(u, v): 1.0, (v, u): 1.0}, REAL_LINE)
    groups: dict[str, list[Offset] | None] = {"": None}
    if isinstance(graph, Lattice) and shared:
        tied = defaultdict(list)
        for offset, label in zip(graph.offsets, graph.classes):
            tied[f"(r²={np.dot(offset, offset)})" if isotropic else label].append(
                offset
            )
        groups = dict(tied) if len(tied) > 1 else groups
    # One-hot statistics sum to 1, so the first label's α is redundant.
    own = family.names[1:] if isinstance(family, Categorical) else family.names
    terms: list[Term] = [SiteTerm(f"alpha[{u}]", u, shared=shared) for u in own]
    for (label, offsets), ((u, v), (entries, bounds)) in itertools.product(
        groups.items(), couplings.items()
    ):
        terms.append(
            EdgeTerm(
                f"beta[{u},{v}]{label}",
                entries,
                offsets=offsets,
                bounds=bounds,
                shared=shared,
            )
        )
    return terms


def terms_from_conditionals(
    family: AbstractFamily,
    graph: Lattice,
    conditional: Callable[[Mapping[Offset, Array]], Sequence[Numeric]],
) -> list[Term]:
    """Recover α and β from a site's natural parameters, or say why no joint model has them.

    Conditionals of one exponential family have a pairwise joint exactly when θ is affine in the
    neighbours' statistics, with matrices that are transposes of each other along each edge. Both are
    tested on random neighbourhoods whose sizes range over several powers of ten.
    """
    if not isinstance(graph, Lattice):
        raise ModelError(
            "from_conditionals needs a Lattice; on a Graph, declare the terms"
        )
    directions = [e for offset in graph.offsets for e in (offset, opposite(offset))]
    size = len(family.names)
    statistics, theta = _probe(family, directions, conditional)
    one_hot = isinstance(family, Categorical)
    if one_hot:  # measure against the first label, which removes the redundancy
        theta, statistics = theta - theta[:, :1], statistics * (np.arange(size) > 0)
    design = np.column_stack([np.ones(len(theta)), statistics.reshape(len(theta), -1)])
    rows, columns = (
        1 / np.abs(design).max(1, keepdims=True),
        np.abs(theta).max(0) + 1e-300,
    )
    solution = np.linalg.lstsq(rows * design, rows * theta, rcond=None)[0]
    scale = np.abs(solution).max(0) + 1e-300
    misfit = np.abs(rows * (design @ solution - theta)).max(0) / np.minimum(
        scale, columns
    )
    if not (misfit < _TOLERANCE).all():
        raise ModelError(
            "no pairwise joint has these conditionals: the parameter of "
            f"{family.names[np.argmax(~(misfit < _TOLERANCE))]!r} is not an affine function of the "
            f"neighbours' statistics {list(family.names)}"
        )
    solution[np.abs(solution) < 1e-11 * scale] = 0
    alpha, blocks = solution[0], solution[1:].reshape(-1, 2, size, size)
    terms: list[Term] = [
        SiteTerm(f"alpha[{u}]", u, a)
        for u, a in list(zip(family.names, alpha))[one_hot:]
    ]
    for offset, label, (forward, backward) in zip(graph.offsets, graph.classes, blocks):
        beta = forward.T
        for (i, u), (j, v) in itertools.product(enumerate(family.names), repeat=2):
            if abs(beta[i, j] - backward[i, j]) > _TOLERANCE * max(scale[i], scale[j]):
                raise ModelError(
                    f"no joint has these conditionals: {v!r} at offset {offset} adds {beta[i, j]:.6g} to the "
                    f"parameter of {u!r}, so {u!r} at {opposite(offset)} must add the same to that of {v!r}, "
                    f"but it adds {backward[i, j]:.6g} (the two matrices must be transposes)"
                )
            if beta[i, j]:
                terms.append(
                    EdgeTerm(
                        f"beta[{u},{v}]{label}", (u, v), beta[i, j], offsets=[offset]
                    )
                )
    return terms


def _probe(
    family: AbstractFamily,
    directions: list[Offset],
    conditional: Callable[[Mapping[Offset, Array]], Sequence[Numeric]],
) -> tuple[Host, Host]:
    """Random neighbourhoods' statistics, and the natural parameters that they produce, in float64."""
    count = 50 * len(directions) * len(family.names)
    with jax.enable_x64(True):
        unit = np.geomspace(0.03, 30, count)[:, None]
        degrees = family.degrees or (0,) * len(family.names)
        shifts = (
            np.array([family.unit_shift(u) for u in np.log(unit[:, 0])])
            if family.degrees
            else 0 * unit
        )
        typical = (np.array(family.typical()) - shifts) / unit ** np.array(degrees)
        noise = Noise.from_key(jax.random.key(0), (len(directions), count), np.float64)
        values = family.sample(noise, tuple(jnp.asarray(typical.T[:, None])))
        with jax.numpy_dtype_promotion("standard"):
            theta = conditional(dict(zip(directions, values)))
        if len(theta) != len(family.names):
            raise ModelError(
                f"the conditional must return one parameter for each of {list(family.names)}"
            )
        statistics = np.stack(family.statistics(values), axis=-1).swapaxes(0, 1)
        return statistics, np.stack(
            [np.broadcast_to(t, count) for t in theta], axis=-1
        ).astype(np.float64)
