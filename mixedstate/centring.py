"""Centred models: θᵢ = αᵢ + Σⱼ βᵢⱼ (S(xⱼ) − μⱼ), where μⱼ = ∇Ψ(αⱼ).

That is the ordinary model with αᵢ − Σⱼ βᵢⱼ μⱼ in place of αᵢ (Caragea and Kaiser 2009).
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from mixedstate.arrays import (
    AnyArray,
    Numeric,
    Shape,
    add_batch_axes,
    cast,
    detached,
    is_traced,
    shape_of,
)
from mixedstate.families.base import AbstractFamily
from mixedstate.graphs.base import AbstractGraph
from mixedstate.natural import NaturalParameters
from mixedstate.terms import SiteTerm, Term

PerSite = Float[Array, "..."]
Presence = Bool[AnyArray, "..."] | None


def correction(
    terms: tuple[Term, ...],
    family: AbstractFamily,
    graph: AbstractGraph,
    sites: Shape,
    present: Presence = None,
) -> tuple[SiteTerm, ...]:
    """Fixed terms that add −Σⱼ βᵢⱼ μⱼ to α. They are NaN where α has no law.

    The sum leaves out the sites that are not `present`.
    """
    if is_traced((terms, family, graph, present)):
        shifts = _shifts(terms, family, graph, present, sites)
    else:
        with jax.core.eval_context(), jax.enable_x64(True):
            arguments = detached((terms, family, graph, present))
            shifts = jax.device_get(_shifts(*arguments, sites))
    return tuple(
        SiteTerm(
            f"centring of {family.names[u]}", family.names[u], 1.0, fixed=True
        ).with_weight(shift)
        for u, shift in shifts.items()
    )


@jax.jit(static_argnums=4)
def _shifts(
    terms: tuple[Term, ...],
    family: AbstractFamily,
    graph: AbstractGraph,
    present: Presence,
    sites: Shape,
) -> dict[int, Numeric]:
    natural = cast(NaturalParameters.of(terms, family, graph), float)
    alpha = _alpha(natural, family, sites, present)
    has_law = jnp.isfinite(family.log_normalizer(alpha))
    means = [jnp.where(has_law, mean, np.nan) for mean in family.mean(alpha)]
    return _pull(natural, graph, _where_present([-m for m in means], graph, present))


def deviations(
    natural: NaturalParameters,
    family: AbstractFamily,
    graph: AbstractGraph,
    statistics: Sequence[PerSite],
    present: Presence = None,
) -> tuple[list[PerSite], list[PerSite]]:
    """What the site terms, and the edge terms, multiply in the log density's slope.

    With D = S − μ, edges multiply D, and sites Dᵢ − ∇²Ψ(αᵢ) Σⱼ βᵢⱼ Dⱼ. Both leave out
    constants, which cancel against the slope of log Z.
    """
    natural = cast(natural, statistics[0].dtype)
    alpha = _alpha(natural, family, statistics[0].shape, present, statistics[0].dtype)
    centred = [s - mean for s, mean in zip(statistics, family.mean(alpha))]
    centred = _where_present(centred, graph, present)
    pull = _pull(natural, graph, centred)
    for_sites = [
        own - sum(row[v] * pull[v] for v in pull)
        for own, row in zip(centred, family.fisher(alpha))
    ]
    return _where_present(for_sites, graph, present), centred


def _alpha(
    natural: NaturalParameters,
    family: AbstractFamily,
    shape: Shape,
    present: Presence,
    dtype: DTypeLike = float,
) -> tuple[PerSite, ...]:
    """Every component of α, at every site of every replicate."""
    components = [natural.alpha.get(u, 0.0) for u in range(len(family.names))]
    whole = np.broadcast_shapes(shape, shape_of(present), *map(np.shape, components))
    return tuple(jnp.broadcast_to(jnp.asarray(c, dtype), whole) for c in components)


def _where_present(
    arrays: Sequence[PerSite], graph: AbstractGraph, present: Presence
) -> list[PerSite]:
    kept = list(arrays)
    for flags in (graph.mask, present):
        if flags is not None:
            kept = [jnp.where(add_batch_axes(flags, a), a, 0) for a in kept]
    return kept


def _pull(
    natural: NaturalParameters, graph: AbstractGraph, values: Sequence[PerSite]
) -> dict[int, Numeric]:
    """Σⱼ βᵢⱼ valuesⱼ."""
    return NaturalParameters({}, natural.beta, natural.tables).conditional(
        graph, values
    )
