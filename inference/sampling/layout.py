"""How a Gibbs sampler holds fields in memory, and how it redraws one colour."""

import abc
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt32

from mixedstate.arrays import AnyArray, Numeric, Shape
from mixedstate.families.base import AbstractFamily
from mixedstate.inference.sampling.links import Link
from mixedstate.natural import add_by_label, apply
from mixedstate.noise import Noise, Words

# XLA vectorises along the last axis. The chains go there if they fill a vector
# register, unless the last axis of the sites is many times longer.
_FEWEST_LANES = 8
_LONG_ROW_RATIO = 16


class Placement(NamedTuple):
    """Where one device's part lies within a larger run.

    Its sites then get the random numbers that they would get on a single device.

    Attributes:
        first_chain: The number of its first chain.
        first_row: The number of its first row, which is negative within a halo.
        total_rows: How many rows the whole lattice has, if it is split by rows.
    """

    first_chain: Numeric = 0
    first_row: Numeric = 0
    total_rows: int | None = None


class SweepOptions(NamedTuple):
    """How one sweep differs from a plain Gibbs sweep of the model.

    Attributes:
        coupling_scale: A factor on each chain's β, like an inverse temperature.
        alpha_shifts: What is added to each chain's α, for some of the statistics.
        relaxation: The strength of over-relaxation.
        placement: Where the layout lies within the whole run.
    """

    coupling_scale: Array | None
    alpha_shifts: dict[int, Array]
    relaxation: float
    placement: Placement


class AbstractLayout(eqx.Module):
    """A model's parameters, and a batch of fields, arranged colour by colour.

    Fields have axes (groups, *sites, lanes, *event). The chains lie along the lanes
    when there are enough of them to fill a vector register, and along the groups
    otherwise. The other of those two axes has length one.
    """

    # To a type checker these are read-only, so that a field or a property may serve.
    if TYPE_CHECKING:

        @property
        def family(self) -> AbstractFamily: ...

        @property
        def shape(self) -> Shape: ...

        @property
        def table_rows(self) -> Array | None: ...

    else:
        family: eqx.AbstractVar[AbstractFamily]
        shape: eqx.AbstractVar[Shape]
        table_rows: eqx.AbstractVar[Array | None]

    @abc.abstractmethod
    def read(self) -> Float[Array, "groups ..."]:
        """The fields, with their sites in the usual order."""

    @abc.abstractmethod
    def sweep(self, seed: Words, options: SweepOptions) -> "AbstractLayout":
        """Redraw each colour in turn."""

    def neighbour_sums(
        self, neighbours: Iterable[tuple[Link, Array]]
    ) -> dict[int, Numeric]:
        """Σⱼ βᵢⱼ S(xⱼ) by statistic, from the link and value of each neighbour j."""
        sums: dict[int, Numeric] = {}
        looked_up = []
        for (beta, lookup), values in neighbours:
            if beta:
                sums = apply(beta, self.family.site_statistics(values), sums)
            if lookup is not None:
                assert self.table_rows is not None
                looked_up.append(lookup.log_potentials(self.table_rows, values))
        if looked_up:
            add_by_label(sums, jnp.unstack(jnp.asarray(sum(looked_up)), axis=-1))
        return sums

    def redraw(
        self,
        noise: Noise,
        alpha: dict[int, Numeric],
        neighbour_sums: dict[int, Numeric],
        options: SweepOptions,
        old: Float[Array, "groups *rest"],
        free: Bool[Array, "#groups ..."] | None,
    ) -> Float[Array, "groups *rest"]:
        """New values for the free sites of one colour, from θᵢ = αᵢ + Σⱼ βᵢⱼ S(xⱼ)."""
        family = self.family
        theta = []
        for u in range(len(family.names)):
            component = alpha.get(u, jnp.zeros((), old.dtype))
            if u in neighbour_sums:
                coupled = neighbour_sums[u]
                if options.coupling_scale is not None:
                    coupled = options.coupling_scale * coupled
                component = component + coupled
            theta.append(component)
        for u, shift in options.alpha_shifts.items():
            theta[u] += shift

        if options.relaxation:
            _, new = family.relax(noise, tuple(theta), old, options.relaxation)
        else:
            new = family.sample(noise, tuple(theta))
        new = new.astype(old.dtype)
        if free is None:
            return new
        return jnp.where(family.per_event(free), new, old)


def to_lanes(
    array: Shaped[AnyArray, "chains ..."], sites: Shape, n_chains: int
) -> Shaped[Array, "groups ..."]:
    """From axes (chains, *sites, ...) to (groups, *sites, lanes, ...).

    An array that all `n_chains` chains share may have a first axis of length one.
    """
    if n_chains >= _FEWEST_LANES and sites[-1] < _LONG_ROW_RATIO * n_chains:
        return jnp.moveaxis(array, 0, len(sites))[None]
    return jnp.expand_dims(array, 1 + len(sites))


def from_lanes(
    array: Shaped[Array, "groups ..."], sites: Shape
) -> Shaped[Array, "chains ..."]:
    """The inverse of `to_lanes`."""
    lanes_second = jnp.moveaxis(array, 1 + len(sites), 1)
    return lanes_second.reshape(-1, *lanes_second.shape[2:])


def site_numbers(
    shape: Shape,
    indices: Sequence[Int[Array, " _"]],
    extent: Shape,
    first_chain: Numeric,
) -> UInt32[Array, "groups *sites lanes"]:
    """Each site's number in the whole run, which picks its random numbers.

    Args:
        shape: The shape (groups, *sites, lanes) of a block of sites.
        indices: For each axis of the sites, where the block lies along it.
        extent: The shape of a whole field.
        first_chain: The number of the block's first chain.
    """
    n_axes = len(indices)
    chains = numbered((shape[0], *[1] * n_axes, shape[-1]))
    chains += jnp.asarray(first_chain).astype(jnp.uint32)
    numbers: Array = chains * jnp.uint32(math.prod(extent))
    for axis, index in enumerate(indices):
        stride = jnp.uint32(math.prod(extent[axis + 1 :]))
        steps = index.astype(jnp.uint32) * stride
        numbers += steps.reshape(along_axis(1 + axis, len(shape)))
    return numbers


def numbered(shape: Shape) -> UInt32[Array, "..."]:
    """The entries' row-major numbers, built from iotas so that XLA can fuse them."""
    numbers = jnp.uint32(0)
    for axis in range(len(shape)):
        stride = jnp.uint32(math.prod(shape[axis + 1 :]))
        numbers += lax.broadcasted_iota(jnp.uint32, shape, axis) * stride
    return jnp.asarray(numbers)


def along_axis(axis: int, ndim: int) -> Shape:
    """The shape that lays a vector along one of `ndim` axes."""
    shape = [1] * ndim
    shape[axis] = -1
    return tuple(shape)
