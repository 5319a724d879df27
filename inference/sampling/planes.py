"""Lattices as colour planes, in which every neighbour is a contiguous slice."""

import dataclasses
import functools
from typing import NamedTuple

import equinox as eqx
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
from mixedstate.noise import Noise, Words
from mixedstate.terms import Matrix, NaturalParameters, transposed

ByColour = Numeric | list[Array]
"""A parameter: one scalar if all sites share it, or else a piece for each colour."""


class _EdgeClass(NamedTuple):
    """The β of the edges of one offset that leave each site, and that arrive there."""

    leaving: dict[tuple[int, int], ByColour]
    arriving: dict[tuple[int, int], ByColour]


class Planes(AbstractLayout):
    """A lattice's fields and parameters, stored as its `Geometry` describes.

    Attributes:
        planes: The values of the sites of each residue, with their halo.
        alpha: α by statistic.
        beta: β for each of the lattice's offsets.
        free: For each colour, which sites may change, or None if all may.
    """

    family: AbstractFamily
    geometry: Geometry = eqx.field(static=True)
    planes: dict[Offset, Array]
    alpha: dict[int, ByColour]
    beta: list[_EdgeClass]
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
        """Lay out fields and free sites that have axes (groups, *sites, lanes, ...)."""
        geometry = Geometry.of(lattice, shape)
        colours = [as_slices(block) for block in geometry.blocks]

        def by_colour(parameter: Numeric) -> ByColour:
            if not jnp.ndim(parameter):
                return parameter
            per_site = jnp.asarray(parameter)
            return [per_site[sites][None, ..., None] for sites in colours]

        alpha = {u: by_colour(value) for u, value in natural.alpha.items()}
        beta = []
        for matrix, offset in zip(natural.beta, lattice.offsets):
            edges = _EdgeClass({}, {})
            for uv, value in matrix.items():
                edges.leaving[uv] = by_colour(value)
                # An edge's value is stored at its head, one offset behind its tail.
                if isinstance(value, AnyArray) and value.ndim:
                    value = lattice.shift(value, opposite(offset))
                edges.arriving[uv] = by_colour(value)
            beta.append(edges)

        free_by_colour = None
        if free is not None:
            free_by_colour = [free[:, *sites] for sites in colours]
        planes = _split_into_planes(geometry, fields, family.vacant)
        return cls(family, geometry, planes, alpha, beta, free_by_colour)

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
            sums = self.neighbour_sums(
                (beta, take(shifted(block, direction)))
                for beta, direction in zip(self._beta(colour), geometry.directions)
            )
            alpha = {u: _piece(value, colour) for u, value in self.alpha.items()}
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

    def _beta(self, colour: int) -> list[Matrix]:
        """The β of one colour's sites toward each of the geometry's directions."""
        matrices = []
        for edges in self.beta:
            leaving = {uv: _piece(b, colour) for uv, b in edges.leaving.items()}
            arriving = {uv: _piece(b, colour) for uv, b in edges.arriving.items()}
            matrices += [leaving, transposed(arriving)]
        return matrices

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


def _piece(parameter: ByColour, colour: int) -> Numeric:
    if isinstance(parameter, list):
        return parameter[colour]
    return parameter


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
