"""A Gaussian-type lattice model, read as a linear regression at each site.

Off the atoms, a site's value y has the density exp(−b·y² + θ·y) given its neighbours.
θ is linear in the parameters, so each term that acts on θ supplies one regressor.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mixedstate.arrays import AnyArray, Shape, detached, namespace
from mixedstate.errors import ModelError
from mixedstate.families.gaussian import Gaussian
from mixedstate.families.log_normal import LogNormal
from mixedstate.families.mixed import MixedState
from mixedstate.graphs.base import Offset
from mixedstate.graphs.lattice import Lattice, opposite
from mixedstate.model import AutoModel
from mixedstate.terms import EdgeTerm, SiteTerm, Term

Result = TypeVar("Result")
Covariates = Mapping[str, AnyArray]
"""Arrays that take the place of the weights of the terms with these names."""


def cached_by_model(
    function: Callable[[AutoModel], Result],
) -> Callable[[AutoModel], Result]:
    """Remember a function of a model, which is immutable, for as long as it exists.

    Reading a model's terms again for each frame of a video would take longer than
    solving for them. A model holds arrays, so it has no hash and its `id` is the key.
    """
    results: dict[int, Result] = {}

    @functools.wraps(function)
    def cached(model: AutoModel) -> Result:
        if id(model) not in results:
            results[id(model)] = function(model)
            weakref.finalize(model, results.pop, id(model), None)
        return results[id(model)]

    return cached


class Neighbour(NamedTuple):
    """One summand of an edge term's regressor: a statistic at an offset from the site.

    Attributes:
        statistic: The name of the neighbour's statistic.
        offset: Where the neighbour is.
        factor: Its coefficient in the term.
        edge_class: The row of the term's weights that belongs to the edge.
        is_head: Whether the edge starts at the neighbour, which then holds its weight.
    """

    statistic: str
    offset: Offset
    factor: float
    edge_class: int
    is_head: bool


class Regressor(NamedTuple):
    """What a term multiplies: a sum over neighbours, or `factor` times a covariate."""

    name: str
    weight: AnyArray | None
    neighbours: tuple[Neighbour, ...] = ()
    factor: float = 1.0


class Layout(NamedTuple):
    """All that a model's regression depends on, as plain data that is quick to read.

    Attributes:
        value: The statistic in which the family is Gaussian.
        square: The statistic that is minus its square.
        law: The family of the values that are not atoms.
        mixed: The family with its atoms, or None if it has none.
        regressors: One for each edge term or covariate that acts on the value.
        lattice: The lattice.
        reach: How far an edge extends along each axis.
        padding: The lattice's boundary, as a mode of `numpy.pad`.
        mask: Which sites exist, or None if all do.
    """

    value: str
    square: str
    law: Any
    mixed: MixedState | None
    regressors: tuple[Regressor, ...]
    lattice: Lattice
    reach: tuple[int, ...]
    padding: str
    mask: AnyArray | None

    @property
    def ndim(self) -> int:
        """The number of axes of the sites."""
        return len(self.reach)


@cached_by_model
def layout_of(model: AutoModel) -> Layout:
    """The layout of a model, or a `ModelError` that says why it has none."""
    lattice = model.graph
    if not isinstance(lattice, Lattice):
        raise ModelError("moments and least squares need a model on a Lattice")
    law = model.family
    mixed = None
    if isinstance(law, MixedState):
        mixed = law
        law = law.continuous
    squares = law.squares()
    if len(squares) != 1 or law.event_shape:
        raise ModelError(
            "moments and least squares need a family that is Gaussian in one "
            "statistic, such as Gaussian or LogNormal, with or without atoms, and "
            f"{type(law).__name__} is not"
        )
    ((square, (value, _)),) = squares.items()

    regressors = []
    for term in model.terms:
        if value not in statistics_in(term):
            continue
        if not term.shared:
            raise ModelError(
                f"term {term.name!r} has a value for each site or edge, so it is not "
                "one regressor; moments and least squares need shared terms"
            )
        if isinstance(term, EdgeTerm):
            neighbours = _neighbours(term, lattice, value)
            regressors.append(Regressor(term.name, term.weight, neighbours))
        elif term.weight is not None:
            factor = dict(term.statistics)[value]
            regressors.append(Regressor(term.name, term.weight, factor=factor))

    padding = "constant"
    if lattice.periodic:
        padding = "wrap"
    elif lattice.reflect:
        padding = "reflect"
    return Layout(
        value=value,
        square=square,
        law=law,
        mixed=mixed,
        regressors=tuple(regressors),
        lattice=lattice,
        reach=lattice.reach,
        padding=padding,
        mask=lattice.mask,
    )


def statistics_in(term: Term) -> set[str]:
    """The names of the statistics that a term multiplies."""
    if isinstance(term, SiteTerm):
        return {name for name, _ in term.statistics}
    return {name for pair, _ in term.statistics for name in pair}


def _neighbours(term: EdgeTerm, lattice: Lattice, value: str) -> tuple[Neighbour, ...]:
    """A site is the head of one edge of each class, and the tail of another."""
    neighbours = []
    for k, offset in enumerate(term.offsets or lattice.offsets):
        for (head, tail), factor in term.statistics:
            if head == value:
                neighbours.append(Neighbour(tail, offset, factor, k, is_head=False))
            if tail == value:
                behind = opposite(offset)
                neighbours.append(Neighbour(head, behind, factor, k, is_head=True))
    return tuple(neighbours)


def variables(
    layout: Layout,
    x: AnyArray,
    covariates: Covariates | None = None,
    *,
    present: AnyArray | None = None,
    on_atoms: bool = False,
) -> AnyArray:
    """z = (value, 1, regressors) at every site, along a new first axis.

    z is zero on the atoms, and at the sites that are masked or not `present`. With
    `on_atoms`, only its first two entries are, and the regressors stay.
    """
    covariates = covariates or {}
    unknown = covariates.keys() - {regressor.name for regressor in layout.regressors}
    if unknown:
        raise ModelError(f"the model has no regressor named {min(unknown)!r}")
    field = _Field(layout, x, present)
    columns = [field.value, field.one]
    for regressor in layout.regressors:
        weight = covariates.get(regressor.name, regressor.weight)
        columns.append(field.column(regressor, weight))
    z: AnyArray = field.xp.asarray(columns)
    if field.counted is not None and not on_atoms:
        z *= field.one[None]
    return z


class _Field:
    """The statistics of some data, from which the regressors are made.

    Attributes:
        counted: The sites that exist and are not on an atom, or None if all are.
        one: The same as 1 and 0.
        value: The value at those sites, and 0 at the others.
    """

    def __init__(self, layout: Layout, x: AnyArray, present: AnyArray | None) -> None:
        self.xp: ModuleType = namespace(x)
        self._layout = layout
        self._shape: Shape = x.shape
        self._exists = self._both(layout.mask, present)
        self._padded: dict[str, AnyArray] = {}
        self.counted = self._exists
        if layout.mixed is not None:
            # Through the class, since making a module's bound method is slow.
            self._at_atoms = MixedState.at_atoms(layout.mixed, x)
            off_atoms = ~functools.reduce(operator.or_, self._at_atoms)
            self.counted = self._both(self._exists, off_atoms)

        if self.counted is None:
            self.one: AnyArray = self.xp.ones_like(x)
            self.value: AnyArray = _gaussian_value(layout, x)
        else:
            self.one = self.counted.astype(x.dtype)
            self.value = _gaussian_value(layout, x, self.counted)

    def _both(self, first: Any, second: Any) -> Any:
        """Where two masks are both true. None stands for one that is always true."""
        masks = [mask for mask in (first, second) if mask is not None]
        if not masks:
            return None
        return functools.reduce(operator.and_, map(self._at_every_site, masks))

    def _at_every_site(self, array: AnyArray) -> AnyArray:
        if array.shape == self._shape:
            return array
        broadcast: AnyArray = self.xp.broadcast_to(array, self._shape)
        return broadcast

    def column(self, regressor: Regressor, weight: AnyArray | None) -> AnyArray:
        """One regressor at every site."""
        if weight is not None:
            weight = self.xp.asarray(weight, self.one.dtype)
            if not regressor.neighbours:
                return self._at_every_site(scaled(weight, regressor.factor))
        summands: list[AnyArray] = []
        for neighbour in regressor.neighbours:
            summand = scaled(self._shifted(neighbour), neighbour.factor)
            if weight is not None:
                on_edges = weight[neighbour.edge_class]
                if neighbour.is_head:
                    on_edges = self._layout.lattice.shift(on_edges, neighbour.offset)
                summand = summand * self._at_every_site(on_edges)
            summands.append(summand)
        return functools.reduce(operator.add, summands)

    def _shifted(self, neighbour: Neighbour) -> AnyArray:
        """The neighbour's statistic at every site, as a view of a padded array.

        Padding once is several times faster than `Lattice.shift` along every offset.
        """
        reach = self._layout.reach
        name = neighbour.statistic
        if name not in self._padded:
            batch = [(0, 0)] * (len(self._shape) - len(reach))
            widths = batch + [(width, width) for width in reach]
            statistic = self._statistic(name)
            self._padded[name] = self.xp.pad(statistic, widths, self._layout.padding)
        window = []
        for width, step, n in zip(reach, neighbour.offset, self._shape[-len(reach) :]):
            window.append(slice(width + step, width + step + n))
        index: tuple[Any, ...] = (..., *window)
        return self._padded[name][index]

    def _statistic(self, name: str) -> AnyArray:
        """A statistic of the family at every site, and 0 at those that do not exist."""
        if name == self._layout.value:
            return self.value
        if name == self._layout.square:
            return -self.value * self.value
        if name == "s":
            return self.one
        assert self._layout.mixed is not None
        # The first atom is the reference, which has no indicator.
        at_atom = self._at_atoms[1 + self._layout.mixed.indicators.index(name)]
        indicator: AnyArray = self._both(self._exists, at_atom).astype(self.one.dtype)
        return indicator


def scaled(array: Any, factor: float) -> Any:
    """The product, without a pass over the array in the usual case of 1."""
    if factor == 1:
        return array
    return factor * array


def _gaussian_value(
    layout: Layout, x: AnyArray, counted: AnyArray | None = None
) -> Any:
    """The statistic in which the family is Gaussian; zero where it is not counted."""
    xp = namespace(x)
    law = layout.law
    if isinstance(law, Gaussian):
        value = x
    else:
        if counted is not None:
            # An atom may lie outside the support, where the statistic is NaN.
            x = xp.where(counted, x, law.interior)
        if isinstance(law, LogNormal):
            value = xp.log(x)
        elif xp is np:
            # A transform is a JAX function, which must keep the data's precision.
            with jax.enable_x64(x.dtype == np.float64):
                statistics = law.statistics(jnp.asarray(detached(x)))
                value = np.asarray(statistics[law.index(layout.value)])
        else:
            value = law.statistics(x)[law.index(layout.value)]
    if counted is None:
        return value
    return xp.where(counted, value, 0)
