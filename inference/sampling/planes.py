"""Lattices as colour planes, in which every neighbour is a contiguous slice."""

import dataclasses
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

from mixedstate.arrays import AnyArray, Numeric, Shape, materialised
from mixedstate.families.base import AbstractFamily
from mixedstate.graphs.base import Offset
from mixedstate.graphs.lattice import Lattice, as_slices, opposite
from mixedstate.inference.sampling.geometry import Block, Geometry, shifted
from mixedstate.inference.sampling.layout import (
    AbstractLayout,
    Placement,
    SweepOptions,
    site_numbers,
)
from mixedstate.inference.sampling.links import Link, links_of
from mixedstate.natural import NaturalParameters
from mixedstate.noise import Noise, Words


class _Parameters(NamedTuple):
    """The parameters of one colour. One that all its sites share stays a scalar.

    Attributes:
        alpha: α by statistic.
        links: The coupling toward each of the geometry's directions.
    """

    alpha: dict[int, Numeric]
    links: list[Link]


class Planes(AbstractLayout):
    """A lattice's fields and parameters, stored as its `Geometry` describes.

    Attributes:
        planes: The values of the sites of each residue, with their halo.
        parameters: Those of each colour.
        table_rows: The rows of any tables of labels.
        free: For each colour, which sites may change, or None if all may.
    """

    family: AbstractFamily
    geometry: Geometry = eqx.field(static=True)
    planes: dict[Offset, Array]
    parameters: list[_Parameters]
    table_rows: Array | None
    free: list[Array] | None

    @classmethod
    def of(
        cls,
        family: AbstractFamily,
        lattice: Lattice,
        shape: Shape,
        natural: NaturalParameters,
        fields: Float[Array, "groups ..."],
        free: Bool[Array, "#groups ..."] | None,
    ) -> "Planes":
        """Lay out fields, free sites and α with axes (groups, *sites, lanes, ...)."""
        geometry = Geometry.of(lattice, shape)
        colours = [as_slices(block) for block in geometry.blocks]

        def at_tails(offset: Offset, parameter: Numeric) -> Numeric:
            # An edge's value is stored at its head, one offset behind its tail.
            if isinstance(parameter, AnyArray) and parameter.ndim:
                return lattice.shift(parameter, opposite(offset))
            return parameter

        edge_links, table_rows = links_of(natural)
        links = []
        for (from_head, from_tail), offset in zip(edge_links, lattice.offsets):
            arriving = jax.tree.map(functools.partial(at_tails, offset), from_tail)
            links += [from_head, arriving]
        parameters = [_of_colour(sites, natural.alpha, links) for sites in colours]

        free_by_colour = None
        if free is not None:
            free_by_colour = [free[:, *sites] for sites in colours]
        planes = _split_into_planes(geometry, fields, family.vacant)
        return cls(family, geometry, planes, parameters, table_rows, free_by_colour)

    @property
    def shape(self) -> Shape:
        return self.geometry.shape

    def read(self) -> Float[Array, "groups ..."]:
        geometry = self.geometry
        interior = [
            slice(halo, halo + side)
            for halo, side in zip(geometry.halo, geometry.interior)
        ]
        parts = [self.planes[residue][:, *interior] for residue in geometry.residues]
        # Residues are in row-major order, so planes that follow one another interleave
        # along the last axis. Each pass merges one axis, until one array is left.
        for axis in range(len(geometry.shape), 0, -1):
            period = geometry.period[axis - 1]
            merged = []
            for first in range(0, len(parts), period):
                stack = jnp.stack(parts[first : first + period], axis + 1)
                merged.append(lax.collapse(stack, axis, axis + 2))
            parts = merged
        (whole,) = parts
        return whole[:, *map(slice, geometry.shape)]

    def sweep(self, seed: Words, options: SweepOptions) -> "Planes":
        geometry = self.geometry
        planes = dict(self.planes)

        def take(block: Block) -> Array:
            residue, corner = geometry.locate(block)
            plane = planes[residue]
            trailing = plane.shape[1 + len(block) :]
            start = (0, *corner, *[0] * len(trailing))
            size = (len(plane), *map(len, block), *trailing)
            return lax.slice(plane, start, [i + n for i, n in zip(start, size)])

        def put(block: Block, values: Array) -> None:
            residue, corner = geometry.locate(block)
            start = (0, *corner, *[0] * (values.ndim - 1 - len(block)))
            planes[residue] = lax.dynamic_update_slice(planes[residue], values, start)

        def draw(colour: int) -> Array:
            block = geometry.blocks[colour]
            old = take(block)
            numbers = self._site_numbers(block, old.shape, options.placement)
            alpha, links = self.parameters[colour]
            sums = self.neighbour_sums(
                (link, take(shifted(block, direction)))
                for link, direction in zip(links, geometry.directions)
            )
            free = None if self.free is None else self.free[colour]
            noise = Noise(seed, numbers, old.dtype)
            return self.redraw(noise, alpha, sums, options, old, free)

        for colour, block in enumerate(geometry.blocks):
            # Fused into the in-place write, the draw would run on one core.
            new = materialised(functools.partial(draw, colour), seed[0])
            put(block, new)
            for part, destination in geometry.halo_copies(block):
                put(destination, new[part])
        return dataclasses.replace(self, planes=planes)

    def _site_numbers(
        self, block: Block, values_shape: Shape, placement: Placement
    ) -> UInt32[Array, "groups *sites lanes"]:
        """The numbers of a block's sites within the whole run."""
        indices = [
            run.start + run.step * lax.iota(jnp.int32, len(run)) for run in block
        ]
        extent = self.shape
        if placement.total_rows is not None:
            indices[0] = (indices[0] + placement.first_row) % placement.total_rows
            extent = (placement.total_rows, *extent[1:])
        without_event = values_shape[: len(block) + 2]
        return site_numbers(without_event, indices, extent, placement.first_chain)


def _of_colour(
    sites: tuple[slice, ...], alpha: dict[int, Numeric], links: list[Link]
) -> _Parameters:
    """The parameters of some sites, with axes (groups, *sites, lanes)."""

    def piece(parameter: Numeric) -> Numeric:
        if not jnp.ndim(parameter):
            return parameter
        in_lanes = jnp.asarray(parameter)
        if in_lanes.ndim == len(sites):  # a coupling, which all chains share
            in_lanes = in_lanes[None, ..., None]
        return in_lanes[:, *sites]

    parameters: _Parameters = jax.tree.map(piece, _Parameters(alpha, links))
    return parameters


def _split_into_planes(
    geometry: Geometry, fields: Float[Array, "groups ..."], vacant: float
) -> dict[Offset, Array]:
    """Pad the fields with their halos, and separate the sites of each residue."""
    n_trailing = fields.ndim - 1 - len(geometry.shape)
    widths = [(0, 0), *geometry.padding, *[(0, 0)] * n_trailing]
    if geometry.periodic:
        padded = jnp.pad(fields, widths, "wrap")
    else:
        padded = jnp.pad(fields, widths, constant_values=vacant)
    planes = {}
    for residue in geometry.residues:
        sites = [slice(i, None, step) for i, step in zip(residue, geometry.period)]
        planes[residue] = padded[:, *sites]
    return planes
