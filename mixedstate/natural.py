"""The linear map from a model's terms to its natural parameters α and β."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mixedstate.arrays import AnyArray, Numeric, add_batch_axes, namespace
from mixedstate.families.base import AbstractFamily
from mixedstate.graphs.base import AbstractGraph
from mixedstate.label_table import LabelTable
from mixedstate.terms import EdgeTerm, SiteTerm, Term

Matrix: TypeAlias = dict[tuple[int, int], Numeric]
"""The entries of a β that are not structurally zero."""

Key = TypeVar("Key")


class NaturalParameters(eqx.Module):
    """α and β, with only the entries that some term touches.

    Attributes:
        alpha: For each statistic's index, a scalar or one value per site.
        beta: For each edge class, a mapping from (u, v) to a scalar or one value per
            edge. It multiplies statistic u at the edge's head and v at its tail.
        tables: The part of β that is held as a table, for each class that has one.
    """

    alpha: dict[int, Numeric]
    beta: tuple[Matrix, ...]
    tables: dict[int, LabelTable] = eqx.field(default_factory=dict)

    @classmethod
    def of(
        cls, terms: Iterable[Term], family: AbstractFamily, graph: AbstractGraph
    ) -> "NaturalParameters":
        """Add up the terms."""
        alpha: dict[int, Numeric] = {}
        beta: tuple[Matrix, ...] = tuple({} for _ in graph.classes)
        tables: dict[int, LabelTable] = {}
        # Looking up a method of an Equinox module is slow, so it is done once.
        index = family.index
        select = graph.select
        # Concrete values are float64 and traced ones may be float32. A sum of both
        # takes the wider type, and its user casts it to the precision of the field.
        with jax.numpy_dtype_promotion("standard"):
            for term in terms:
                if isinstance(term, SiteTerm):
                    _add_site_term(alpha, term, index)
                elif term.table is not None:
                    _add_table(tables, term, graph)
                else:
                    matrices = [beta[k] for k in select(term.offsets)]
                    _add_edge_term(matrices, term, index, graph)
        return cls(alpha, beta, tables)

    def conditional(
        self, graph: AbstractGraph, statistics: Sequence[AnyArray]
    ) -> dict[int, Numeric]:
        """θᵢ = αᵢ + Σⱼ βᵢⱼ S(xⱼ) at every site, without its structural zeros."""
        theta = dict(self.alpha)
        ends = graph.ends
        collect = graph.collect
        for k, matrix in enumerate(self.beta):
            heads, tails = zip(*(ends(k, s) for s in statistics))
            to_heads: dict[int, Any] = apply(matrix, tails)
            to_tails: dict[int, Any] = apply(transposed(matrix), heads)
            if k in self.tables:
                add_by_label(to_heads, self.tables[k].apply(tails))
                add_by_label(to_tails, self.tables[k].transposed().apply(heads))
            if to_heads.keys() != to_tails.keys():
                # An asymmetric β sends some components in one direction only.
                zeros = namespace(heads).zeros_like(heads[0])
                to_heads = dict.fromkeys(to_tails, zeros) | to_heads
                to_tails = dict.fromkeys(to_heads, zeros) | to_tails
            for u in sorted(to_heads):
                accumulate(theta, u, collect(k, to_heads[u], to_tails[u]))
        return theta

    def on_edges(
        self, k: int, at_heads: Sequence[AnyArray], at_tails: Sequence[AnyArray]
    ) -> Float[Array, "*edges"]:
        """S(xᵢ)ᵀ βᵢⱼ S(xⱼ) on the edges of class k, from S at their ends."""
        total = jnp.zeros_like(at_heads[0])
        for u, from_tail in apply(self.beta[k], at_tails).items():
            total += at_heads[u] * from_tail
        if k in self.tables:
            total += self.tables[k].on_edges(at_heads, at_tails)
        return total


def transposed(matrix: Matrix) -> Matrix:
    """β as the tail of an edge sees it."""
    return {(v, u): value for (u, v), value in matrix.items()}


def apply(
    matrix: Matrix,
    statistics: Sequence[Numeric],
    onto: Mapping[int, Numeric] | None = None,
) -> dict[int, Numeric]:
    """The product β·S, added to `onto`. The statistics may have leading batch axes."""
    total = dict(onto or {})
    for (u, v), value in matrix.items():
        accumulate(total, u, add_batch_axes(value, statistics[v]) * statistics[v])
    return total


def accumulate(totals: dict[Key, Numeric], key: Key, value: Numeric) -> None:
    """Add to an entry that is zero until it is first set. Either may be a batch."""
    if key in totals:
        total = totals[key]
        totals[key] = add_batch_axes(total, value) + add_batch_axes(value, total)
    else:
        totals[key] = value


def add_by_label(totals: dict[int, Numeric], values: Sequence[Numeric]) -> None:
    """Add one value to the entry of each label."""
    for label, value in enumerate(values):
        accumulate(totals, label, value)


def tables_by_class(
    term: EdgeTerm, scale: Numeric, graph: AbstractGraph
) -> dict[int, LabelTable]:
    """A term's table, times a scale, on each class of edges that it covers."""
    assert term.table is not None
    classes = graph.select(term.offsets)
    entries: Sequence[AnyArray] = [term.table] * len(classes)
    if term.table.ndim > 2:
        entries = graph.split(term.table)
    scales = _by_class(scale, len(classes), graph)
    return dict(zip(classes, map(LabelTable, entries, scales)))


def _add_table(
    tables: dict[int, LabelTable], term: EdgeTerm, graph: AbstractGraph
) -> None:
    for k, table in tables_by_class(term, term.strength, graph).items():
        if k in tables:
            table = tables[k].plus(table)
        tables[k] = table


def _by_class(
    strength: Numeric, n_classes: int, graph: AbstractGraph
) -> Sequence[Numeric]:
    """The part of a number, or of a per-edge array, that belongs to each class."""
    if isinstance(strength, AnyArray) and strength.ndim > 0:
        return graph.split(strength)
    return [strength] * n_classes


def _add_site_term(
    alpha: dict[int, Numeric], term: SiteTerm, index: Callable[[str], int]
) -> None:
    strength = term.strength
    for u, coefficient in term.statistics:
        accumulate(alpha, index(u), _scaled(strength, coefficient))


def _add_edge_term(
    matrices: Sequence[Matrix],
    term: EdgeTerm,
    index: Callable[[str], int],
    graph: AbstractGraph,
) -> None:
    """Add a term to the β of each edge class that it covers."""
    parts = _by_class(term.strength, len(matrices), graph)
    for matrix, part in zip(matrices, parts):
        for (u, v), coefficient in term.statistics:
            accumulate(matrix, (index(u), index(v)), _scaled(part, coefficient))


def _scaled(value: Numeric, coefficient: float) -> Numeric:
    """The product, without copying an array whose coefficient is one."""
    if coefficient == 1:
        return value
    return coefficient * value
