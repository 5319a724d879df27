"""A model's α and β as a family sees them when it states its integrability conditions."""

import copy
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mixedstate.arrays import Host, Shape
from mixedstate.graphs.base import AbstractGraph, Edges
from mixedstate.graphs.lattice import Lattice
from mixedstate.integrability import spectrum
from mixedstate.integrability.linear import Condition, Linear

_DENSE_ENTRIES = 2**16


class Couplings:
    """α at every site and β on every edge, as linear functions of the free parameters.

    A lattice whose terms are all shared is reduced to one site with one loop for each offset, so what
    holds for it holds at every size.

    Args:
        family: The model's family.
        graph: Its graph.
        terms: Its terms.
        shape: The shape of the sites, if known.
        columns: For each free term, its position in `point`. Other terms are constants.
        explicit: List the sites of a lattice even when its terms are shared.
    """

    def __init__(
        self,
        family: Any,
        graph: AbstractGraph,
        terms: Sequence[Any],
        shape: Shape | None,
        columns: Mapping[str, slice] | None = None,
        *,
        explicit: bool = False,
    ) -> None:
        self.family, self.graph, self.terms, self.shape = family, graph, terms, shape
        self.continuous = tuple(
            name for name in family.names if name not in family.indicators
        )
        self._columns = columns or {}
        self.point = np.ones(
            1 + max((at.stop for at in self._columns.values()), default=0)
        )
        self.slack = 0.0
        uniform = all(
            np.ndim(t.value) == 0 and t.weight is None for t in terms
        ) and all(t.shared for t in terms if t.name in self._columns)
        self.stationary = isinstance(graph, Lattice) and uniform and not explicit
        if self.stationary:
            self.sites = np.zeros(1, int)
            self._edges = [Edges(self.sites, self.sites, self.sites)] * len(
                graph.classes
            )
        else:
            assert shape is not None
            self.sites = np.arange(math.prod(shape))
            self._edges = [graph.edges(k, shape) for k in range(len(graph.classes))]
        self.heads, self.tails = (
            np.concatenate([edges[end] for edges in self._edges]) for end in (0, 1)
        )
        self._cache: dict[object, Any] = {}
        self._coupled = {
            pair for t in terms if hasattr(t, "offsets") for pair, _ in t.statistics
        }

    def at(self, point: Host, slack: float) -> "Couplings":
        """The same structure at other free values, with strict bounds reduced by the share `slack`."""
        moved = copy.copy(self)
        moved.point, moved.slack = np.append(point, 1.0), slack
        return moved

    def coupled(self, u: str, v: str) -> bool:
        """Whether any term joins u at an edge's head to v at its tail."""
        return (u, v) in self._coupled

    def alpha(self, u: str) -> Linear:
        """The α of a statistic at every site."""
        return self._linear(u, len(self.sites), ())

    def beta(self, u: str, v: str, ignoring: tuple[str, ...] = ()) -> Linear:
        """The coupling of u at the head with v at the tail of every edge, without the named terms."""
        return self._linear((u, v), len(self.heads), ignoring)

    def around(self, to_heads: Linear, to_tails: Linear) -> Linear:
        """The sum at each site of what its edges send it."""
        if "ends" not in self._cache:
            edges = np.arange(len(self.heads))
            size = (len(self.sites), len(edges))
            self._cache["ends"] = [
                _matrix(np.ones(len(edges)), e, edges, size)
                for e in (self.heads, self.tails)
            ]
        heads, tails = self._cache["ends"]
        return to_heads.mixed(heads) + to_tails.mixed(tails)

    def worst(
        self, u: str, bonus: Linear | None = None, ignoring: tuple[str, ...] = ()
    ) -> Linear:
        """The least that the parameter of u can be, over every way of putting neighbours on atoms.

        `bonus` is added for each edge whose other end is continuous.
        """
        if bonus is None and not self.switched(u):
            return self.alpha(u)

        def least(forward: bool) -> Linear:
            pairs = {v: (u, v) if forward else (v, u) for v in self.family.indicators}
            options = {v: self.beta(*pair, ignoring) for v, pair in pairs.items()}
            if bonus is not None:
                options["s"] = options["s"] + bonus
            return functools.reduce(Linear.minimum, options.values()).negative_part()

        return self.alpha(u) + self.around(least(True), least(False))

    def switched(self, u: str) -> bool:
        """Whether a neighbour's indicator acts on the parameter of u."""
        return any(
            self.coupled(u, v) or self.coupled(v, u) for v in self.family.indicators
        )

    def positive(self, *names: str) -> list[Condition]:
        """The parameters of these statistics are positive, whichever neighbours are on atoms."""
        worst = {u: self.worst(u) for u in names}
        text = (
            "the parameter of {!r} must be positive, whichever neighbours are on atoms"
        )
        return [
            Condition(text.format(u), value, value * 0.0) for u, value in worst.items()
        ]

    def repulsive(
        self, *names: str, free: Sequence[tuple[str, str]] = ()
    ) -> list[Condition]:
        """Couplings among these statistics are ≤ 0, and other continuous couplings but `free` are 0.

        If the named statistics never change sign, and all have the same one, such couplings only lower
        the density.
        """
        pairs = (
            pair
            for pair in itertools.product(self.continuous, repeat=2)
            if pair not in free
        )
        return [
            c
            for u, v in pairs
            for c in self._zero(u, v, or_less=u in names and v in names)
        ]

    def gaussian(
        self, *, square: str, value: str, positive: bool = False
    ) -> list[Condition]:
        """The conditions for statistics −y² and y: the precision is positive definite on every support.

        Args:
            square: The name of −y².
            value: The name of y.
            positive: Whether y > 0, so that negative couplings do no harm.
        """
        signs = self.repulsive(square, free=[(value, value)])
        h = self.beta(value, value)
        load = (h * (h.value >= 0) if positive else h.magnitude()) * 0.5
        text = f"the parameter of {square!r} must exceed half the summed couplings of {value!r} around a site"
        if self.switched(square):
            dominant = Condition(
                text,
                self.alpha(square),
                self.alpha(square) - self.worst(square, load * -1.0),
            )
        else:
            dominant = Condition(text, self.alpha(square), self.around(load, load))
        # With equal sites and couplings that are all attractive, that simple bound is already sharp.
        sharp = self.stationary and self.shape is None and (h.value >= 0).all()
        if not dominant.violated(self.slack).any() or (
            sharp and not self.switched(square)
        ):
            return [*signs, dominant]
        # Non-negative squared differences only lower the density, so they can be left out.
        harmless = tuple(
            term.name for term in self.terms if _squared_difference(term, square, value)
        )
        diagonal = self.worst(square, ignoring=harmless)
        definite = spectrum.positive_definite(
            self, [[diagonal]], [[self.beta(value, value, harmless)]]
        )
        others = (
            t for t in self.terms if hasattr(t, "offsets") and t.name not in harmless
        )
        if definite.violated(self.slack).any() and any(
            square in p for t in others for p, _ in t.statistics
        ):
            return [*signs, dominant]
        return [*signs, definite]

    def vector_gaussian(
        self, *, squares: Mapping[tuple[int, int], str], values: Sequence[str]
    ) -> list[Condition]:
        """The conditions for statistics −yᵢyⱼ, named by `squares[i, j]` for i ≤ j, and yᵢ, named by `values`."""
        conditions = self.repulsive(free=list(itertools.product(values, values)))
        for square, flag in itertools.product(squares.values(), self.family.indicators):
            conditions += self._zero(square, flag) + self._zero(flag, square)
        size = range(len(values))
        diagonal = [
            [
                self.alpha(squares[min(i, j), max(i, j)]) * (1.0 if i == j else 0.5)
                for j in size
            ]
            for i in size
        ]
        couplings = [[self.beta(u, v) for v in values] for u in values]
        return [*conditions, spectrum.positive_definite(self, diagonal, couplings)]

    def _zero(self, u: str, v: str, or_less: bool = False) -> list[Condition]:
        if not self.coupled(u, v):
            return []
        beta, text = (
            self.beta(u, v),
            f"the coupling of {u!r} with {v!r} must be {'at most ' if or_less else ''}0",
        )
        sides = [(beta * 0.0, beta), (beta, beta * 0.0)]
        return [
            Condition(text, bound, load, strict=False)
            for bound, load in sides[: 2 - or_less]
        ]

    def _linear(
        self, key: str | tuple[str, str], rows: int, ignoring: tuple[str, ...]
    ) -> Linear:
        if (key, ignoring) not in self._cache:
            pieces = [(np.zeros(0), np.zeros(0, int), np.zeros(0, int))]
            for term in self.terms:
                for used, c in term.statistics:
                    if used == key and term.name not in ignoring:
                        pieces.append(self._entries(term, c))
            values, at_rows, at_columns = map(np.concatenate, zip(*pieces))
            size = (rows, len(self.point))
            dense = (
                len(self.point) * max(len(self.heads), len(self.sites))
                <= _DENSE_ENTRIES
                or size[1] <= 16
            )
            self._cache[key, ignoring] = _matrix(
                values, at_rows, at_columns, size, dense
            )
        return Linear(self._cache[key, ignoring], self.point)

    def _entries(self, term: Any, coefficient: float) -> tuple[Host, Host, Host]:
        """The values, rows and columns that a term adds to one entry of α or β."""
        if not hasattr(term, "offsets"):
            rows = slots = self.sites
        else:
            starts = list(
                itertools.accumulate(
                    (len(edges.slots) for edges in self._edges), initial=0
                )
            )
            classes = self.graph.select(term.offsets)
            stride = 0 if self.stationary else len(self.sites)
            rows = np.concatenate(
                [np.arange(starts[k], starts[k + 1]) for k in classes]
            )
            slots = np.concatenate(
                [self._edges[k].slots + n * stride for n, k in enumerate(classes)]
            )
        at = self._columns.get(term.name)
        factor = (
            term.strength if at is None else 1.0 if term.weight is None else term.weight
        )
        values = (
            np.ravel(factor)[slots] if np.ndim(factor) else np.full(len(rows), factor)
        )
        columns = np.full(len(rows), len(self.point) - 1 if at is None else at.start)
        return (
            coefficient * values.astype(float),
            rows,
            columns if at is None or term.shared else columns + slots,
        )


def _matrix(
    values: Host,
    rows: Host,
    columns: Host,
    size: tuple[int, int],
    dense: bool | None = None,
) -> Any:
    if size[0] * size[1] <= _DENSE_ENTRIES if dense is None else dense:
        return (
            np.bincount(rows * size[1] + columns, values, size[0] * size[1])
            .reshape(size)
            .astype(float)
        )
    from scipy import sparse

    return sparse.csr_array((values, (rows, columns)), shape=size)


def _squared_difference(term: Any, square: str, value: str) -> bool:
    """Whether a term is −(yᵢ − yⱼ)² between continuous sites, times something that is never negative."""
    entries = dict[Any, float](term.statistics)
    c = entries.get((square, "s"), 0.0)
    shaped = c > 0 and entries == {
        (square, "s"): c,
        ("s", square): c,
        (value, value): 2 * c,
    }
    signed = term.bounds[0] >= 0 or (term.fixed and np.all(term.value >= 0))
    return bool(shaped and signed and (term.weight is None or np.all(term.weight >= 0)))
