"""Lattices as de-interleaved colour planes, so that every neighbour is a contiguous slice."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from mixedstate.arrays import Numeric, Shape, materialised
from mixedstate.families.base import AbstractFamily
from mixedstate.graphs.base import Offset
from mixedstate.graphs.lattice import Lattice, as_slices, opposite
from mixedstate.inference.sampling.layout import (
    AbstractLayout,
    Adjustment,
    site_numbers,
)
from mixedstate.noise import Words
from mixedstate.terms import Matrix, NaturalParameters, transposed

Block = tuple[range, ...]


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Where sites lie: site i is in plane i mod period, at index i // period within a halo."""

    shape: Shape
    period: Shape
    reach: Shape
    periodic: bool
    blocks: tuple[Block, ...]
    directions: tuple[Offset, ...]

    @classmethod
    def of(cls, lattice: Lattice, shape: Shape) -> "Geometry":
        """The geometry of a lattice of this shape."""
        directions = tuple(
            e for offset in lattice.offsets for e in (offset, opposite(offset))
        )
        blocks = tuple(lattice.colour_blocks(shape))
        return cls(
            shape,
            lattice.period(shape),
            lattice.reach,
            lattice.periodic,
            blocks,
            directions,
        )

    @property
    def halo(self) -> Shape:
        """The width of each plane's border."""
        return tuple(-(-r // p) for r, p in zip(self.reach, self.period))

    @property
    def cells(self) -> Shape:
        """The shape of a plane without its border."""
        return tuple(-(-n // p) for n, p in zip(self.shape, self.period))

    @property
    def residues(self) -> list[Offset]:
        """The key of each plane."""
        return list(itertools.product(*map(range, self.period)))

    def locate(
        self, block: Block, shift: Offset | None = None
    ) -> tuple[Offset, tuple[slice, ...]]:
        """The plane, and the index into it, of a block of sites after a shift."""
        starts = [run.start + e for run, e in zip(block, shift or (0,) * len(block))]
        first = [start // p + h for start, p, h in zip(starts, self.period, self.halo)]
        index = (slice(i, i + len(run)) for i, run in zip(first, block))
        return tuple(start % p for start, p in zip(starts, self.period)), (
            slice(None),
            *index,
        )

    def images(self, block: Block) -> Iterator[tuple[tuple[slice, ...], Block]]:
        """The parts of a block that a torus repeats in the halos, and the sites where they reappear."""
        axes = []
        for run, n, r in zip(block, self.shape, self.reach):
            options = [(slice(None), run)]
            if self.periodic:
                low, high = (
                    sum(i < r for i in run[:r]),
                    len(run) - sum(i >= n - r for i in run[-r or len(run) :]),
                )
                for part, shift in ((slice(0, low), n), (slice(high, None), -n)):
                    if piece := run[part]:
                        options.append(
                            (
                                part,
                                range(
                                    piece.start + shift, piece.stop + shift, run.step
                                ),
                            )
                        )
            axes.append(options)
        for combination in itertools.islice(itertools.product(*axes), 1, None):
            yield (
                (slice(None), *(part for part, _ in combination)),
                tuple(run for _, run in combination),
            )


class Planes(AbstractLayout):
    """A lattice's fields and parameters. A parameter that varies is a list with a piece for each colour."""

    family: AbstractFamily
    geometry: Geometry = eqx.field(static=True)
    planes: dict[Offset, Array]
    alpha: dict[int, Numeric]
    beta: list[Matrix]
    free: list[Array | None]

    @classmethod
    def of(
        cls,
        family: AbstractFamily,
        lattice: Lattice,
        shape: Shape,
        natural: NaturalParameters,
        fields: Array,
        free: Array | None,
    ) -> "Planes":
        """Lay out fields and free sites that have axes (groups, *sites, lanes, ...)."""
        geometry = Geometry.of(lattice, shape)

        def cut(array: Array) -> list[Array]:
            return [
                array[as_slices(block)][None, ..., None] for block in geometry.blocks
            ]

        alpha = {u: cut(a) if a.ndim else a for u, a in natural.alpha.items()}
        beta = [
            {
                uv: list(zip(cut(b), cut(lattice.shift(b, opposite(e)))))
                if b.ndim
                else b
                for uv, b in matrix.items()
            }
            for matrix, e in zip(natural.beta, lattice.offsets)
        ]
        frees = [
            None if free is None else free[(slice(None), *as_slices(block))]
            for block in geometry.blocks
        ]
        return cls(family, geometry, {}, alpha, beta, frees).written(fields)

    def _parameters(self, colour: int) -> tuple[dict[int, Numeric], list[Matrix]]:
        """A colour's α, and its β toward each direction."""
        alpha = {
            u: a[colour] if isinstance(a, list) else a for u, a in self.alpha.items()
        }
        beta = []
        for matrix in self.beta:
            leaving, arriving = (
                {
                    uv: b[colour][side] if isinstance(b, list) else b
                    for uv, b in matrix.items()
                }
                for side in (0, 1)
            )
            beta += [leaving, transposed(arriving)]
        return alpha, beta

    @property
    def shape(self) -> Shape:
        return self.geometry.shape

    def written(self, fields: Array) -> Self:
        g, rest = self.geometry, [(0, 0)] * (fields.ndim - 1 - len(self.shape))
        borders = [
            (h * p, (m + h) * p - n)
            for n, m, p, h in zip(g.shape, g.cells, g.period, g.halo)
        ]
        widths = [(0, 0), *borders, *rest]
        padded = (
            jnp.pad(fields, widths, "wrap")
            if g.periodic
            else jnp.pad(fields, widths, constant_values=self.family.vacant)
        )
        planes = {
            r: padded[(slice(None), *(slice(i, None, p) for i, p in zip(r, g.period)))]
            for r in g.residues
        }
        return dataclasses.replace(self, planes=planes)

    def read(self) -> Array:
        g = self.geometry
        inside = (slice(None), *(slice(h, h + m) for h, m in zip(g.halo, g.cells)))
        parts: Sequence[Array] = [self.planes[r][inside] for r in g.residues]
        for axis, p in reversed(list(enumerate(g.period, 1))):
            stacks = [
                jnp.stack(parts[i : i + p], axis + 1) for i in range(0, len(parts), p)
            ]
            parts = [lax.collapse(stack, axis, axis + 2) for stack in stacks]
        return parts[0][(slice(None), *map(slice, g.shape))]

    def sweep(self, seed: Words, adjustment: Adjustment) -> Self:
        g, planes = self.geometry, dict(self.planes)

        def take(block: Block, shift: Offset | None = None) -> Array:
            residue, index = g.locate(block, shift)
            return lax.slice(planes[residue], *_corners(planes[residue], index))

        def put(block: Block, values: Array) -> None:
            residue, index = g.locate(block)
            planes[residue] = lax.dynamic_update_slice(
                planes[residue], values, _corners(planes[residue], index)[0]
            )

        place = adjustment.place
        extent = (place.rows or g.shape[0], *g.shape[1:])

        def draw(colour: int) -> Array:
            block, (alpha, beta) = g.blocks[colour], self._parameters(colour)
            old, lines = (
                take(block),
                [run.start + run.step * lax.iota(jnp.int32, len(run)) for run in block],
            )
            lines[0] = (
                lines[0] if place.rows is None else (lines[0] + place.row) % place.rows
            )
            numbers = site_numbers(
                old.shape[: len(block) + 2], lines, extent, place.chain
            )
            pull = self.pull(
                (matrix, take(block, e)) for matrix, e in zip(beta, g.directions)
            )
            return self.redraw(
                seed, numbers, alpha, pull, adjustment, old, self.free[colour]
            )

        for colour, block in enumerate(g.blocks):
            # Fused into the in-place write, the draw would run on one core.
            new = materialised(functools.partial(draw, colour), seed[0])
            put(block, new)
            for part, image in g.images(block):
                put(image, new[part])
        return dataclasses.replace(self, planes=planes)


def _corners(array: Array, index: tuple[slice, ...]) -> tuple[Shape, Shape]:
    whole = (slice(None),) * (array.ndim - len(index))
    starts, stops, _ = zip(
        *(part.indices(n) for part, n in zip(index + whole, array.shape))
    )
    return starts, stops
