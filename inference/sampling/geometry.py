"""Where each site of a lattice lies among its colour planes.

A lattice's colouring repeats with some period along each axis. Site i is stored in the
plane of its residue, i mod period, at the index i // period. The sites of one colour
are then a contiguous slice of one plane, and so are their neighbours in any direction.

Each plane has a halo, which holds vacant values at a free boundary and copies of the
opposite side on a torus. Planes have a leading axis of groups before those of sites.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from mixedstate.arrays import Shape
from mixedstate.graphs.base import Offset
from mixedstate.graphs.lattice import Lattice, opposite

Block = tuple[range, ...]
"""Some sites of one colour, as a range along each axis."""


class Location(NamedTuple):
    """Where a block is stored: its plane, and its first index along each site axis."""

    residue: Offset
    corner: Shape


class _Segment(NamedTuple):
    """A part of a block along one axis, and the sites to which it is copied."""

    part: slice
    destination: range


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The static description of a lattice's planes.

    Attributes:
        shape: The shape of the sites.
        period: The period of the colouring along each axis.
        reach: How far an edge extends along each axis.
        periodic: Whether the lattice is a torus.
        blocks: The sites of each colour.
        directions: Each of the lattice's offsets, followed by its opposite.
    """

    shape: Shape
    period: Shape
    reach: Shape
    periodic: bool
    blocks: tuple[Block, ...]
    directions: tuple[Offset, ...]

    @classmethod
    def of(cls, lattice: Lattice, shape: Shape) -> "Geometry":
        """The geometry of a lattice of this shape."""
        directions = []
        for offset in lattice.offsets:
            directions += [offset, opposite(offset)]
        return cls(
            shape=shape,
            period=lattice.period(shape),
            reach=lattice.reach,
            periodic=lattice.periodic,
            blocks=tuple(lattice.colour_blocks(shape)),
            directions=tuple(directions),
        )

    @property
    def halo(self) -> Shape:
        """The width of a plane's halo along each axis."""
        return tuple(math.ceil(r / p) for r, p in zip(self.reach, self.period))

    @property
    def interior(self) -> Shape:
        """The shape of a plane without its halo."""
        return tuple(math.ceil(n / p) for n, p in zip(self.shape, self.period))

    @property
    def residues(self) -> list[Offset]:
        """The residue of each plane, in row-major order."""
        return list(itertools.product(*map(range, self.period)))

    @property
    def padding(self) -> list[tuple[int, int]]:
        """How many sites to add at each end of each axis, to fill every plane."""
        widths = []
        for side, interior, period, halo in zip(
            self.shape, self.interior, self.period, self.halo
        ):
            before = halo * period
            after = (interior + halo) * period - side
            widths.append((before, after))
        return widths

    def locate(self, block: Block) -> Location:
        """Where a block is stored. It may reach into the halo."""
        residue = []
        corner = []
        for run, period, halo in zip(block, self.period, self.halo):
            residue.append(run.start % period)
            corner.append(run.start // period + halo)
        return Location(tuple(residue), tuple(corner))

    def halo_copies(self, block: Block) -> Iterator[tuple[tuple[slice, ...], Block]]:
        """The parts of a block that a torus repeats in its halos.

        Yields:
            The index of a part within the block's values, and the sites of its copy.
        """
        if not self.periodic:
            return
        per_axis = map(_segments, block, self.shape, self.reach)
        combinations = itertools.product(*per_axis)
        next(combinations)  # The first is the block itself.
        for segments in combinations:
            parts, destination = zip(*segments)
            yield (slice(None), *parts), destination


def shifted(block: Block, offset: Offset) -> Block:
    """The sites i + offset, for i in a block."""
    return tuple(map(_shifted_run, block, offset))


def _shifted_run(run: range, distance: int) -> range:
    return range(run.start + distance, run.stop + distance, run.step)


def _segments(run: range, side: int, reach: int) -> list[_Segment]:
    """A whole run, then its ends that lie within reach of either seam of a torus."""
    n_near_start = len(range(run.start, min(run.stop, reach), run.step))
    n_before_end = len(range(run.start, min(run.stop, side - reach), run.step))
    near_start = slice(0, n_near_start)
    near_end = slice(n_before_end, None)
    segments = [_Segment(slice(None), run)]
    if run[near_start]:
        segments.append(_Segment(near_start, _shifted_run(run[near_start], side)))
    if run[near_end]:
        segments.append(_Segment(near_end, _shifted_run(run[near_end], -side)))
    return segments
