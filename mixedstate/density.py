"""The conditionals, potentials and statistics of a field, behind `AutoModel`.

A result that depends on a missing site is NaN. It is computed as if that site were
vacant, and the NaN is put in last: a NaN that went through a product would reach the
gradient of every parameter, even where the result is then left out of a sum.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mixedstate.arrays import add_batch_axes, cast
from mixedstate.errors import ModelError
from mixedstate.families.base import AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.graphs.base import AbstractGraph
from mixedstate.natural import NaturalParameters, tables_by_class
from mixedstate.terms import EdgeTerm, SiteTerm, Term


class FilledField(NamedTuple):
    """A field in which absent and missing sites hold the family's vacant value.

    Attributes:
        values: The field, with axes (*batch, *sites, *event).
        missing: Which sites exist and are unobserved, with axes (*batch, *sites).
    """

    values: Float[Array, "..."]
    missing: Bool[Array, "..."]

    @classmethod
    def of(
        cls, x: Float[Array, "..."], family: AbstractFamily, graph: AbstractGraph
    ) -> "FilledField":
        """Fill the sites that are NaN, or outside the graph's mask."""
        missing = jnp.isnan(x).any(family.event_axes)
        unused = missing
        if graph.mask is not None:
            exists = add_batch_axes(graph.mask, missing)
            unused = missing | ~exists
            missing = missing & exists
        return cls(jnp.where(family.per_event(unused), family.vacant, x), missing)


def conditionals(
    field: FilledField,
    natural: NaturalParameters,
    family: AbstractFamily,
    graph: AbstractGraph,
) -> tuple[Float[Array, "*sites"], ...]:
    """θ at every site. A component that is coupled to a missing neighbour is NaN."""
    dtype = field.values.dtype
    statistics = family.site_statistics(field.values)
    theta = cast(natural, dtype).conditional(graph, statistics)

    unknown = _coupled_to_missing(field.missing, natural, graph)
    components = []
    for u in range(len(statistics)):
        component = jnp.asarray(theta.get(u, 0.0), dtype)
        if u in unknown:
            component = jnp.where(unknown[u], jnp.nan, component)
        components.append(jnp.broadcast_to(component, field.missing.shape))
    return tuple(components)


def _coupled_to_missing(
    missing: Bool[Array, "*sites"], natural: NaturalParameters, graph: AbstractGraph
) -> dict[int, Bool[Array, "*sites"]]:
    """For each component of θ that β touches, where it depends on a missing site."""
    coupled: dict[int, Array] = {}
    for k, matrix in enumerate(natural.beta):
        at_heads, at_tails = graph.ends(k, missing.astype(jnp.int32))
        beside_missing = jnp.asarray(graph.collect(k, at_tails, at_heads)) > 0
        touched = set().union(*matrix)
        if k in natural.tables:
            touched = set(range(natural.tables[k].entries.shape[-1]))
        for u in touched:
            coupled[u] = coupled.get(u, False) | beside_missing
    return coupled


def conditional_log_prob(
    field: FilledField,
    theta: Sequence[Float[Array, "*sites"]],
    family: AbstractFamily,
    graph: AbstractGraph,
) -> Float[Array, "*sites"]:
    """log p(xᵢ | θᵢ), which is NaN at a missing site and wherever θᵢ is NaN."""
    unknown = functools.reduce(jnp.logical_or, map(jnp.isnan, theta), field.missing)
    unused = unknown
    if graph.mask is not None:
        unused = unknown | ~add_batch_axes(graph.mask, unknown)
    harmless = []
    for name, component in zip(family.names, theta):
        valid = float(name in family.positive)
        known = jnp.where(jnp.isnan(component), valid, component)
        # θ may still be invalid at a site that lacks some of its neighbours. Cutting
        # its gradient there, and not its value, lets a constant stay a constant.
        harmless.append(jnp.where(unused, lax.stop_gradient(known), known))
    log_prob = family.log_prob(field.values, tuple(harmless))
    return _zero_if_absent(jnp.where(unknown, jnp.nan, log_prob), graph)


def site_potentials(
    field: FilledField,
    natural: NaturalParameters,
    family: AbstractFamily,
    graph: AbstractGraph,
) -> Float[Array, "*sites"]:
    """Vᵢ = −αᵢ·S(xᵢ) − log k(xᵢ), which is +∞ outside the support."""
    x = field.values
    statistics = family.site_statistics(x)
    log_density = jnp.zeros_like(statistics[0]) + family.log_base_measure(x)
    for u, alpha in cast(natural.alpha, x.dtype).items():
        coefficient = add_batch_axes(alpha, statistics[u])
        if isinstance(family, AbstractFinite):
            # A forbidden label has α = −∞, and −∞ · 0 must count as zero.
            coefficient = jnp.where(statistics[u] == 0, 0, coefficient)
        log_density += coefficient * statistics[u]
    keep = family.contains(x) | jnp.isnan(log_density)
    potentials = jnp.where(keep, -log_density, jnp.inf)
    return _zero_if_absent(jnp.where(field.missing, jnp.nan, potentials), graph)


def edge_potentials(
    field: FilledField,
    natural: NaturalParameters,
    family: AbstractFamily,
    graph: AbstractGraph,
) -> Float[Array, "*edges"]:
    """Vᵢⱼ = −S(xᵢ)ᵀ βᵢⱼ S(xⱼ), which is NaN if either end is missing."""
    statistics = family.site_statistics(field.values)
    ends = graph.ends
    by_class = []
    on_edges = cast(natural, field.values.dtype).on_edges
    for k in range(len(natural.beta)):
        heads, tails = zip(*(ends(k, s) for s in statistics))
        interaction = on_edges(k, heads, tails)
        unknown = jnp.logical_or(*ends(k, field.missing))
        by_class.append(jnp.where(unknown, jnp.nan, -interaction))
    return jnp.asarray(graph.join(by_class))


def term_statistic(
    term: Term, statistics: Mapping[str, Float[Array, "*sites"]], graph: AbstractGraph
) -> Float[Array, "..."]:
    """What a term's value multiplies: a total if it is shared, else an array."""
    any_statistic = next(iter(statistics.values()))
    batch = any_statistic.shape[: any_statistic.ndim - graph.ndim]
    if isinstance(term, SiteTerm):
        if term.lag is not None:
            raise ModelError(f"term {term.name!r} is lagged, so it needs whole records")
        local = jnp.asarray(sum(c * statistics[u] for u, c in term.statistics))
    elif term.table is not None:
        local = _table_entries(term, list(statistics.values()), graph)
    else:
        classes = graph.select(term.offsets)
        products = [_edge_products(term, k, statistics, graph) for k in classes]
        local = jnp.asarray(graph.join(products))
    if term.weight is not None:
        weight = jnp.asarray(term.weight, any_statistic.dtype)
        local = local * add_batch_axes(weight, local)
    if term.shared:
        return local.reshape(*batch, -1).sum(-1)
    return local


def _table_entries(
    term: EdgeTerm, indicators: Sequence[Array], graph: AbstractGraph
) -> Float[Array, "*edges"]:
    """table[xᵢ, xⱼ] on each edge. A forbidden pair counts as zero.

    No value acts on such a pair, so it is no part of the term's statistic.
    """
    by_class = []
    for k, table in tables_by_class(term, 1.0, graph).items():
        heads, tails = zip(*(graph.ends(k, s) for s in indicators))
        entries = table.on_edges(heads, tails)
        by_class.append(jnp.where(jnp.isneginf(entries), 0, entries))
    return jnp.asarray(graph.join(by_class))


def _edge_products(
    term: EdgeTerm, k: int, statistics: Mapping[str, Array], graph: AbstractGraph
) -> Float[Array, "*edges"]:
    """Σ c · Sᵤ(xᵢ) · Sᵥ(xⱼ) over the term's pairs, on each edge of class k."""
    products = []
    for (u, v), coefficient in term.statistics:
        at_heads, _ = graph.ends(k, statistics[u])
        _, at_tails = graph.ends(k, statistics[v])
        products.append(coefficient * at_heads * at_tails)
    return jnp.asarray(sum(products))


def _zero_if_absent(
    per_site: Float[Array, "*sites"], graph: AbstractGraph
) -> Float[Array, "*sites"]:
    if graph.mask is None:
        return per_site
    return jnp.where(graph.mask, per_site, 0)
