"""A model's α and β, as a family sees them when it states its conditions."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from mixedstate.arrays import (
    AnyArray,
    Numeric,
    Shape,
    add_batch_axes,
    is_traced,
    namespace,
)
from mixedstate.errors import ModelError
from mixedstate.graphs.base import AbstractGraph
from mixedstate.graphs.lattice import Lattice
from mixedstate.integrability import spectrum
from mixedstate.integrability.condition import Condition

PerSite = Float[AnyArray, " #sites"]
"""A value at each site, or a single one if it is the same everywhere."""
PerEdge = Float[AnyArray, "classes #edges"]
"""A value on each edge of each class, or a single one for each class."""


class Contribution(NamedTuple):
    """What one term adds to α or to β.

    Attributes:
        name: The term's name.
        coefficients: The factor on each statistic, or on each pair of them.
        classes: The classes of edges that it acts on, or None if it acts on sites.
        strength: Its value times its weight. On sites it has axes (*replicates, sites).
        sign: 1 if the strength is never negative, −1 if it is never positive, and 0
            if neither is known.
    """

    name: str
    coefficients: Mapping[str | tuple[str, str], float]
    classes: tuple[int, ...] | None
    strength: AnyArray
    sign: int


@dataclasses.dataclass(frozen=True)
class Couplings:
    """α at every site and β on every edge, with the usual conditions on them.

    A condition involves only the terms that it reads. Where those are the same
    throughout a lattice, it has one entry, and holds at every size.

    Attributes:
        continuous: The names of the family's statistics that are not indicators.
        indicators: The names of the others.
        graph: The model's graph.
        contributions: One for each term.
        shape: The shape of the sites, if it is known.
        finite: Judge a lattice of this shape alone, and not one of any size.
        margin: The share of each strict bound that the caller will hold back.
        feedback: If a record must also not grow without end, how strongly each
            statistic's past acts on it.
    """

    continuous: tuple[str, ...]
    indicators: tuple[str, ...]
    graph: AbstractGraph
    contributions: tuple[Contribution, ...]
    shape: Shape | None
    finite: bool = False
    margin: float = 0.0
    feedback: Mapping[str, Numeric] = dataclasses.field(default_factory=dict)

    def coupled(self, u: str, v: str) -> bool:
        """Whether any term joins u at an edge's head to v at its tail."""
        return any((u, v) in part.coefficients for part in self.contributions)

    def switched(self, u: str) -> bool:
        """Whether a neighbour's indicator acts on the parameter of u."""
        return any(self.coupled(u, v) or self.coupled(v, u) for v in self.indicators)

    def alpha(self, u: str) -> PerSite:
        """The α of a statistic at every site: its least, if replicates differ."""
        total = self._by_replicate(u)
        least: PerSite = total[0] if len(total) == 1 else total.min(axis=0)
        return least

    def _by_replicate(self, u: str) -> Float[AnyArray, "#replicates #sites"]:
        total: AnyArray = self._xp.zeros(1)
        for part in self.contributions:
            if u in part.coefficients:
                own = part.coefficients[u] * part.strength
                total = add_batch_axes(total, own) + add_batch_axes(own, total)
        return total.reshape(-1, total.shape[-1])

    def beta(self, u: str, v: str, ignoring: tuple[str, ...] = ()) -> PerEdge:
        """The coupling of u at the head with v at the tail of every edge.

        The terms named in `ignoring` count only where they are negative.
        """
        xp = self._xp
        by_class = [xp.zeros(1)] * self._n_classes
        for part in self.contributions:
            if part.classes is None or (u, v) not in part.coefficients:
                continue
            strength = part.strength
            if part.name in ignoring:
                strength = xp.minimum(strength, 0)
            if strength.ndim == 0:
                strength = xp.broadcast_to(strength, (len(part.classes), 1))
            rows = part.coefficients[u, v] * strength.reshape(len(part.classes), -1)
            for row, k in enumerate(part.classes):
                by_class[k] = by_class[k] + rows[row]
        beta: PerEdge = xp.stack(xp.broadcast_arrays(*by_class))
        if beta.shape[1] > 1:
            beta = xp.where(self.edges.exist, beta, 0)
        return beta

    @functools.cached_property
    def edges(self) -> spectrum.EdgeList:
        """The edges of a field of this shape."""
        assert self.shape is not None
        return spectrum.EdgeList.of(self.graph, self.shape)

    def is_stationary(self, *values: AnyArray) -> bool:
        """Whether these values are the same throughout a lattice of any size."""
        uniform = all(value.shape[-1] == 1 for value in values)
        return uniform and isinstance(self.graph, Lattice) and not self.finite

    def around(self, to_heads: PerEdge, to_tails: PerEdge) -> PerSite:
        """The sum at each site of what its edges send it."""
        if self.is_stationary(to_heads, to_tails):
            return (to_heads + to_tails).sum(0)
        assert self.shape is not None
        xp = namespace(to_heads, to_tails, self.edges)
        sent = xp.stack(xp.broadcast_arrays(to_heads, to_tails))
        sent = xp.where(self.edges.exist[None], sent, 0).ravel()
        sites = xp.stack([self.edges.heads, self.edges.tails]).ravel()
        if xp is np:
            return np.bincount(sites, sent, math.prod(self.shape)).astype(float)
        return jax.ops.segment_sum(sent, sites, math.prod(self.shape))

    def worst(
        self, u: str, bonus: PerEdge | None = None, ignoring: tuple[str, ...] = ()
    ) -> PerSite:
        """The least that the parameter of u can be, whichever neighbours are atoms.

        `bonus` is added for each edge whose other end is continuous.
        """
        if bonus is None and not self.switched(u):
            return self.alpha(u)
        xp = self._xp
        # A neighbour on the reference atom adds nothing.
        to_heads = to_tails = xp.zeros((self._n_classes, 1))
        for v in self.indicators:
            extra: Numeric = bonus if v == "s" and bonus is not None else 0.0
            to_heads = xp.minimum(to_heads, self.beta(u, v, ignoring) + extra)
            to_tails = xp.minimum(to_tails, self.beta(v, u, ignoring) + extra)
        return self.alpha(u) + self.around(to_heads, to_tails)

    def positive(self, *names: str) -> list[Condition]:
        """These statistics have positive parameters, whichever neighbours are atoms."""
        return [
            Condition(
                f"the parameter of {u!r} must be positive, whichever neighbours are "
                "on atoms",
                bound=self.worst(u),
                load=0.0,
                linear=not self.switched(u),
                entries="sites",
            )
            for u in names
        ]

    def negative(self, u: str) -> list[Condition]:
        """The parameter of u is negative, whichever neighbours are atoms."""
        opposite = tuple(
            part._replace(strength=-part.strength, sign=-part.sign)
            for part in self.contributions
        )
        (condition,) = dataclasses.replace(self, contributions=opposite).positive(u)
        text = condition.description.replace("be positive", "be negative")
        return [dataclasses.replace(condition, description=text)]

    def repulsive(
        self, *names: str, free: Sequence[tuple[str, str]] = ()
    ) -> list[Condition]:
        """Couplings among these statistics are ≤ 0, and other continuous ones are 0.

        If the named statistics all have one sign, which never changes, such couplings
        only lower the density. The pairs in `free` are left unrestricted.
        """
        conditions = []
        for u, v in itertools.product(self.continuous, repeat=2):
            if (u, v) not in free:
                conditions += self._zero(u, v, or_less=u in names and v in names)
        return conditions

    def gaussian(
        self, *, square: str, value: str, positive: bool = False
    ) -> list[Condition]:
        """For statistics −y² and y: the precision is definite on every support.

        Args:
            square: The name of −y².
            value: The name of y.
            positive: Whether y > 0, so that negative couplings do no harm.
        """
        if value in self.feedback:
            steady = self._with_feedback(square, value)
            return steady.gaussian(square=square, value=value, positive=positive)
        signs = self.repulsive(square, free=[(value, value)])
        dominant = self._dominance(square, value, positive)
        if self._dominance_is_enough(dominant, square, value):
            return [*signs, dominant]

        # Squared differences of positive weight only lower the density.
        harmless = tuple(
            part.name
            for part in self.contributions
            if _is_squared_difference(part, square, value)
        )
        definite = self._definite(
            [[self.worst(square, ignoring=harmless)]],
            [[self.beta(value, value, harmless)]],
        )
        square_is_coupled = any(
            square in pair
            for part in self.contributions
            if part.classes is not None and part.name not in harmless
            for pair in part.coefficients
        )
        # Where dominance reaches further than definiteness, either is sufficient.
        if square_is_coupled:
            return [*signs, dataclasses.replace(dominant, unless=definite)]
        if positive or harmless:
            return [*signs, dataclasses.replace(definite, unless=dominant)]
        return [*signs, definite]

    def two_sided(self, *, square: str, value: str, size: str) -> list[Condition]:
        """For statistics −y², y and |y|: the square outweighs both kinds of coupling.

        Since y and |y| have one length, it is enough that the largest eigenvalues of
        the two couplings add up to less than the diagonal.
        """
        signs = self.repulsive(square, free=[(value, value), (size, size)])
        diagonal = self.worst(square)
        of_values = self.beta(value, value)
        of_sizes = self.beta(size, size)
        if self.is_stationary(diagonal, of_values, of_sizes):
            definite = self._definite([[diagonal]], [[of_values]])
            _, loads = self._definite([[diagonal]], [[of_sizes]]).sides()
            load = definite.load + self._xp.maximum(loads.max(), 0)
            return [*signs, dataclasses.replace(definite, load=load)]
        per_edge = (self._xp.abs(of_values) + self._xp.maximum(of_sizes, 0)) / 2
        dominant = Condition(
            f"the parameter of {square!r} must exceed half the summed couplings of "
            f"{value!r} and of {size!r} around a site",
            bound=diagonal,
            load=self.around(per_edge, per_edge),
            entries="sites",
        )
        return [*signs, dominant]

    def vector_gaussian(
        self, *, squares: Mapping[tuple[int, int], str], values: Sequence[str]
    ) -> list[Condition]:
        """For statistics −yᵢyⱼ and yᵢ: the block precision is positive definite.

        Args:
            squares: The name of −yᵢyⱼ, for each i ≤ j.
            values: The name of each yᵢ.
        """
        conditions = self.repulsive(free=list(itertools.product(values, values)))
        for square, flag in itertools.product(squares.values(), self.indicators):
            conditions += self._zero(square, flag) + self._zero(flag, square)

        def entry(i: int, j: int) -> AnyArray:
            if i == j:
                return self.alpha(squares[i, i])
            product = squares[min(i, j), max(i, j)]
            if len(self._by_replicate(product)) > 1:
                raise ModelError(
                    f"the parameter of {product!r} cannot vary by replicate"
                )
            return self.alpha(product) / 2

        axes = range(len(values))
        diagonal = [[entry(i, j) for j in axes] for i in axes]
        couplings = [[self.beta(u, v) for v in values] for u in values]
        return [*conditions, self._definite(diagonal, couplings)]

    @functools.cached_property
    def _xp(self) -> ModuleType:
        return namespace([part.strength for part in self.contributions])

    @functools.cached_property
    def _n_classes(self) -> int:
        return len(self.graph.classes)

    def _with_feedback(self, square: str, value: str) -> "Couplings":
        """With precision Q and lags Lₖ, a steady record needs Q − ΣLₖ definite."""
        total = self._xp.maximum(self.feedback[value], 0)
        part = Contribution(
            "feedback", {square: -0.5}, None, self._xp.reshape(total, -1), 1
        )
        contributions = (*self.contributions, part)
        return dataclasses.replace(self, contributions=contributions, feedback={})

    def _is_attractive(self, u: str) -> bool:
        """Whether the coupling of u with itself is known never to be negative."""
        return all(
            part.coefficients[u, u] * part.sign > 0
            for part in self.contributions
            if (u, u) in part.coefficients
        )

    def _dominance(self, square: str, value: str, positive: bool) -> Condition:
        """The precision matrix is diagonally dominant on every support."""
        xp = self._xp
        coupling = self.beta(value, value)
        attractive = self._is_attractive(value)
        if attractive:
            per_edge = coupling / 2
        elif positive:
            per_edge = xp.maximum(coupling, 0) / 2
        else:
            per_edge = xp.abs(coupling) / 2

        diagonal = self.alpha(square)
        if self.switched(square):
            load = diagonal - self.worst(square, bonus=-per_edge)
        else:
            load = self.around(per_edge, per_edge)
        return Condition(
            f"the parameter of {square!r} must exceed half the summed couplings of "
            f"{value!r} around a site",
            bound=diagonal,
            load=load,
            linear=attractive and not self.switched(square),
            entries="sites",
        )

    def _dominance_is_enough(
        self, dominant: Condition, square: str, value: str
    ) -> bool:
        """Whether the spectrum of the precision matrix has nothing to add."""
        if not self.coupled(value, value):
            return True
        # With equal sites and attractive couplings, dominance is also necessary.
        uniform = self.is_stationary(self.alpha(square), self.beta(value, value))
        if uniform and dominant.linear:
            return True
        if is_traced((dominant.bound, dominant.load)):
            return False
        return not dominant.violated(self.margin).any()

    def _definite(
        self, diagonal: list[list[AnyArray]], couplings: list[list[AnyArray]]
    ) -> Condition:
        """The precision matrix with these blocks is positive definite."""
        form = spectrum.QuadraticForm.of(diagonal, couplings)
        if self.is_stationary(form.diagonal, form.couplings):
            assert isinstance(self.graph, Lattice)
            bound, load = spectrum.on_waves(form, self.graph, self.margin)
        elif self.finite and spectrum.suits_torus(form, self.graph, self.shape):
            assert isinstance(self.graph, Lattice)
            bound, load = spectrum.on_waves(form, self.graph, self.margin, self.shape)
        else:
            assert self.shape is not None
            n_sites = math.prod(self.shape)
            bound, load = spectrum.on_eigenvectors(
                form, self.edges, n_sites, self.margin
            )
        return Condition(
            "the precision matrix must be positive definite: its diagonal must "
            "outweigh its couplings",
            bound,
            load,
        )

    def _zero(self, u: str, v: str, or_less: bool = False) -> list[Condition]:
        """The coupling of u with v is zero, or at most zero."""
        if not self.coupled(u, v):
            return []
        beta = self.beta(u, v)
        required = "at most 0" if or_less else "0"
        condition = functools.partial(
            Condition,
            f"the coupling of {u!r} with {v!r} must be {required}",
            strict=False,
            linear=True,
            entries="edges",
        )
        if or_less:
            return [condition(0.0, beta)]
        return [condition(0.0, beta), condition(beta, 0.0)]


def _is_squared_difference(part: Contribution, square: str, value: str) -> bool:
    """Whether a term multiplies −(yᵢ − yⱼ)² between continuous sites."""
    factor = part.coefficients.get((square, "s"), 0.0)
    expanded = {
        (square, "s"): factor,
        ("s", square): factor,
        (value, value): 2 * factor,
    }
    return factor > 0 and part.coefficients == expanded
