"""A Gaussian-type lattice model, read as a linear regression at each site.

Off the atoms, a site's value y has the density exp(−b·y² + θ·y) given its neighbours.
θ is linear in the parameters, so each term that acts on θ supplies one regressor.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float

from mixedstate.arrays import AnyArray, detached, namespace
from mixedstate.errors import ModelError
from mixedstate.families.base import AbstractFamily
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


def cached_by_structure(
    function: Callable[[AutoModel], Result],
) -> Callable[[AutoModel], Result]:
    """Remember a function of a model that depends on none of its arrays.

    Reading the terms again for every frame would take longer than solving for them.
    """

    @functools.lru_cache(maxsize=128)
    def of_structure(structure: Any) -> Result:
        return function(jax.tree.unflatten(structure, [0.0] * structure.num_leaves))

    @functools.wraps(function)
    def of_model(model: AutoModel) -> Result:
        return of_structure(jax.tree.structure(model))

    return of_model


class Layout(NamedTuple):
    """Which statistics and terms of a model make its regression.

    Attributes:
        value: The statistic in which the family is Gaussian.
        square: The statistic that is minus its square.
        slopes: The positions in `model.terms` of the terms that have a regressor. A
            site term with no covariate has none of its own: it uses the constant 1.
    """

    value: str
    square: str
    slopes: tuple[int, ...]


@cached_by_structure
def layout_of(model: AutoModel) -> Layout:
    """The layout of a model, or a `ModelError` that says why it has none."""
    if not isinstance(model.graph, Lattice):
        raise ModelError("moments and least squares need a model on a Lattice")
    squares = model.family.squares()
    if len(squares) != 1 or model.family.event_shape:
        raise ModelError(
            "moments and least squares need a family that is Gaussian in one "
            "statistic, such as Gaussian or LogNormal, with or without atoms, and "
            f"{type(_continuous(model.family)).__name__} is not"
        )
    ((square, (value, _)),) = squares.items()
    slopes = []
    for position, term in enumerate(model.terms):
        if value not in statistics_in(term):
            continue
        if not term.shared:
            raise ModelError(
                f"term {term.name!r} has a value for each site or edge, so it is not "
                "one regressor; moments and least squares need shared terms"
            )
        if isinstance(term, EdgeTerm) or term.weight is not None:
            slopes.append(position)
    return Layout(value, square, tuple(slopes))


def statistics_in(term: Term) -> set[str]:
    """The names of the statistics that a term multiplies."""
    if isinstance(term, SiteTerm):
        return {name for name, _ in term.statistics}
    return {name for pair, _ in term.statistics for name in pair}


def variables(
    model: AutoModel,
    x: Float[AnyArray, "..."],
    covariates: Covariates | None = None,
    present: Bool[AnyArray, "..."] | None = None,
    on_atoms: bool = False,
) -> Float[AnyArray, "z ..."]:
    """z = (value, 1, regressors) at every site, along a new first axis.

    z is zero on the atoms, and at the sites that are masked or not `present`. With
    `on_atoms`, only its first two entries are, and the regressors stay.
    """
    layout = layout_of(model)
    lattice = model.graph
    assert isinstance(lattice, Lattice)
    covariates = covariates or {}
    if unknown := covariates.keys() - {model.terms[k].name for k in layout.slopes}:
        raise ModelError(f"the model has no regressor named {min(unknown)!r}")

    xp = namespace(x)
    off_atoms = None
    if isinstance(model.family, MixedState):
        off_atoms = ~MixedState.is_atom(model.family, x)
    exists = _all_of(x.shape, lattice.mask, present)
    counted = _all_of(x.shape, exists, off_atoms)
    value = _gaussian_value(model.family, layout.value, x, counted)

    @functools.cache
    def statistic(name: str) -> AnyArray:
        if name == layout.value:
            return value
        if name == layout.square:
            return -value * value
        flags = _all_of(x.shape, exists, _indicator(model.family, name, x))
        return xp.asarray(flags, value.dtype)

    @functools.cache
    def padded(name: str) -> AnyArray:
        return _padded(lattice, statistic(name))

    def regressor(term: Term) -> AnyArray:
        weight = covariates.get(term.name, term.weight)
        if weight is not None:
            weight = xp.asarray(weight, value.dtype)
        if isinstance(term, SiteTerm):
            coefficient = dict(term.statistics)[layout.value]
            return xp.broadcast_to(_scaled(weight, coefficient), x.shape)
        parts = []
        for k, offset in enumerate(term.offsets or lattice.offsets):
            for (head, tail), coefficient in term.statistics:
                # A site is the head of one edge of each class, and the tail of another.
                if head == layout.value:
                    ahead = _window(padded(tail), offset, x.shape)
                    if weight is not None:
                        ahead = ahead * xp.broadcast_to(weight[k], x.shape)
                    parts.append(_scaled(ahead, coefficient))
                if tail == layout.value:
                    behind = _window(padded(head), opposite(offset), x.shape)
                    if weight is not None:
                        arriving = lattice.shift(weight[k], opposite(offset))
                        behind = behind * xp.broadcast_to(arriving, x.shape)
                    parts.append(_scaled(behind, coefficient))
        return functools.reduce(operator.add, parts)

    regressors = [regressor(model.terms[k]) for k in layout.slopes]
    one = xp.ones_like(value) if counted is None else counted.astype(value.dtype)
    z = xp.asarray([value, one, *regressors])
    if counted is not None and not on_atoms:
        z *= one[None]
    return z


def _scaled(array: AnyArray, coefficient: float) -> AnyArray:
    """The product, without a pass over the array in the usual case of 1."""
    if coefficient == 1:
        return array
    return coefficient * array


def _all_of(shape: tuple[int, ...], *masks: AnyArray | None) -> AnyArray | None:
    """Where every mask is true. None stands for a mask that is true everywhere."""
    given = [mask for mask in masks if mask is not None]
    if not given:
        return None
    xp = namespace(given)
    return functools.reduce(operator.and_, [xp.broadcast_to(m, shape) for m in given])


def _indicator(family: AbstractFamily, name: str, x: AnyArray) -> AnyArray:
    """Where the indicator statistic of that name is 1."""
    assert isinstance(family, MixedState)
    if name == "s":
        return ~family.is_atom(x)
    return family.at_atoms(x)[1 + family.indicators.index(name)]


def _continuous(family: AbstractFamily) -> Any:
    """The law of the values that are not atoms."""
    if isinstance(family, MixedState):
        return family.continuous
    return family


def _gaussian_value(
    family: AbstractFamily, name: str, x: AnyArray, counted: AnyArray | None
) -> AnyArray:
    """The statistic in which the family is Gaussian; zero where it is not counted."""
    xp = namespace(x)
    law = _continuous(family)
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
                value = np.asarray(law.statistics(detached(x))[law.index(name)])
        else:
            value = law.statistics(x)[law.index(name)]
    if counted is None:
        return value
    return xp.where(counted, value, 0)


def _padded(lattice: Lattice, values: AnyArray) -> AnyArray:
    """The values with what lies beyond the boundary, as far as any edge reaches.

    Padding once is several times faster than `Lattice.shift` along every offset.
    """
    mode = "constant"
    if lattice.periodic:
        mode = "wrap"
    elif lattice.reflect:
        mode = "reflect"
    batch = [(0, 0)] * (values.ndim - lattice.ndim)
    borders = [(reach, reach) for reach in lattice.reach]
    return namespace(values).pad(values, batch + borders, mode)


def _window(padded: AnyArray, offset: Offset, shape: tuple[int, ...]) -> AnyArray:
    """The value at i + offset for every site i, as a view of the padded values."""
    slices = []
    for axis in range(-len(offset), 0):
        start = (padded.shape[axis] - shape[axis]) // 2 + offset[axis]
        slices.append(slice(start, start + shape[axis]))
    return padded[(..., *slices)]
