"""How a sampler holds fields in memory."""

import abc
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from mixedstate.arrays import Numeric, Shape
from mixedstate.families.base import AbstractFamily
from mixedstate.noise import Noise, Words
from mixedstate.terms import Matrix, apply

_LANES_FROM = 8


class Place(NamedTuple):
    """Where a layout lies within a larger run, so that its sites get the random numbers they would there.

    Attributes:
        chain: The number of its first chain.
        row: That of its first row, which may be negative.
        rows: How many rows the whole lattice has, if more.
    """

    chain: Numeric = 0
    row: Numeric = 0
    rows: int | None = None


class Adjustment(NamedTuple):
    """Changes to one sweep.

    Attributes:
        heat: Multiplies each chain's couplings.
        tilt: Is added to each chain's α of `s`.
        relaxation: How far values overshoot.
        place: Where the layout lies.
    """

    heat: Array | None = None
    tilt: Array | None = None
    relaxation: float = 0.0
    place: Place = Place()


class AbstractLayout(eqx.Module):
    """A model's parameters, and a batch of fields, arranged colour by colour.

    Fields have axes (groups, *sites, lanes, *event). The chains lie along the lanes when there are
    enough of them to fill a vector register, and along the groups otherwise.
    """

    if (
        TYPE_CHECKING
    ):  # read-only, so that a field, a constant or a property may supply each

        @property
        def family(self) -> AbstractFamily: ...

        @property
        def shape(self) -> Shape: ...

    else:
        family: eqx.AbstractVar[AbstractFamily]
        shape: eqx.AbstractVar[Shape]

    @abc.abstractmethod
    def read(self) -> Array:
        """The fields, with axes (groups, *sites, lanes, *event)."""

    @abc.abstractmethod
    def written(self, fields: Array) -> Self:
        """The same layout holding other fields."""

    @abc.abstractmethod
    def sweep(self, seed: Words, adjustment: Adjustment) -> Self:
        """Redraw each colour in turn."""

    def redraw(
        self,
        seed: Words,
        numbers: Array,
        alpha: dict[int, Numeric],
        pull: dict[int, Numeric],
        adjustment: Adjustment,
        old: Array,
        free: Array | None,
    ) -> Array:
        """New values for sites of one colour, from their α and the pull of their neighbours."""
        family, dtype = self.family, old.dtype
        (heat, tilt, relaxation, _), theta = adjustment, []
        for u in range(len(family.names)):
            own = alpha.get(u, jnp.zeros((), dtype))
            theta.append(
                own + (pull[u] if heat is None else heat * pull[u])
                if u in pull
                else own
            )
        if tilt is not None:
            theta[family.index("s")] += tilt
        noise = Noise(seed, numbers, dtype)
        new = (
            family.relax(noise, tuple(theta), old, relaxation)[1]
            if relaxation
            else family.sample(noise, tuple(theta))
        )
        new = new.astype(dtype)
        return new if free is None else jnp.where(family.per_event(free), new, old)

    def pull(self, neighbours: Iterable[tuple[Matrix, Array]]) -> dict[int, Numeric]:
        """Σⱼ βᵢⱼ S(xⱼ)."""
        total: dict[int, Numeric] = {}
        for matrix, values in neighbours:
            if matrix:
                total = apply(matrix, self.family.site_statistics(values), total)
        return total


def to_lanes(array: Any, sites: Shape, chains: int) -> Array:
    """From axes (chain, *sites, ...) to (groups, *sites, lanes, ...); a chain axis of length 1 stays so."""
    if chains >= _LANES_FROM and sites[-1] < 16 * chains:
        return jnp.moveaxis(array, 0, len(sites))[None]
    return jnp.expand_dims(array, 1 + len(sites))


def from_lanes(array: Array, sites: Shape) -> Array:
    """The inverse of `to_lanes`."""
    moved = jnp.moveaxis(array, 1 + len(sites), 1)
    return moved.reshape(-1, *moved.shape[2:])


def site_numbers(
    shape: Shape, lines: Sequence[Array], extent: Shape, first_chain: Numeric
) -> Array:
    """Each site's number in the whole run, with axes (groups, *sites, lanes), from its index along each axis."""
    chains = numbered((shape[0], *[1] * len(lines), shape[-1])) + jnp.asarray(
        first_chain
    ).astype(jnp.uint32)
    numbers: Array = chains * jnp.uint32(math.prod(extent))
    for axis, line in enumerate(lines):
        along = line.astype(jnp.uint32) * jnp.uint32(math.prod(extent[axis + 1 :]))
        numbers += along.reshape(-1, *[1] * (len(lines) - axis))
    return numbers


def numbered(shape: Shape) -> Array:
    """A different number for each entry, built from iotas so that it fuses with its consumer."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    steps = (
        lax.broadcasted_iota(jnp.uint32, shape, axis) * jnp.uint32(s)
        for axis, s in enumerate(strides)
    )
    return jnp.asarray(sum(steps, jnp.uint32(0)))
