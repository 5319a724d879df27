"""Regular lattices of any dimension."""

import itertools
import math
import operator
from collections.abc import Sequence

import equinox as eqx
import numpy as np

from mixedstate.arrays import AnyArray, Data, Numeric, Shape, is_traced, namespace
from mixedstate.errors import DataError, ModelError
from mixedstate.graphs.base import AbstractGraph, Edges, Offset


class Lattice(AbstractGraph):
    """A grid in which site i neighbours i ± e for every offset e.

    Args:
        offsets: One vector for each class of edges; its opposite is implied.
        periodic: Whether edges wrap around. Otherwise those that leave the grid are dropped.
        reflect: Whether a site near the border sees mirror images of the sites inside,
            as image filters do. That defines conditionals but no joint law, so such a
            model can be fitted and scored, and not sampled.
        mask: True where a site exists. It fixes the shape of the field.

    Example:
        >>> import mixedstate as ms
        >>> ms.Lattice(offsets=[(0, 1), (1, 0)]).colouring((2, 3)).tolist()
        [[0, 1, 0], [2, 3, 2]]
    """

    offsets: tuple[Offset, ...] = eqx.field(static=True)
    periodic: bool = eqx.field(static=True)
    reflect: bool = eqx.field(static=True)
    mask: AnyArray | None

    def __init__(
        self,
        offsets: Sequence[Sequence[int] | int],
        *,
        periodic: bool = False,
        reflect: bool = False,
        mask: Data | None = None,
    ) -> None:
        self.offsets = tuple(as_offset(offset) for offset in offsets)
        self.periodic = bool(periodic)
        self.reflect = bool(reflect)
        self.mask = mask if mask is None or is_traced(mask) else np.asarray(mask, bool)

    def __check_init__(self) -> None:
        if len({len(offset) for offset in self.offsets}) != 1:
            raise ModelError(
                f"a lattice needs one or more offsets of equal length, not {self.offsets}"
            )
        if self.periodic and self.reflect:
            raise ModelError("a lattice either wraps around or reflects, not both")
        if self.mask is not None:
            self.require_joint("a mask")
        for k, offset in enumerate(self.offsets):
            if not any(offset):
                raise ModelError(
                    f"offset {offset} would make each site its own neighbour"
                )
            if offset in self.offsets[:k] or opposite(offset) in self.offsets[:k]:
                raise ModelError(
                    f"offset {offset} repeats an earlier one; each offset implies its opposite"
                )
        if self.mask is not None and self.mask.ndim != self.ndim:
            raise ModelError(
                f"the mask has shape {self.mask.shape}, but the lattice has {self.ndim} axes"
            )

    @classmethod
    def within(
        cls,
        radius: float,
        *,
        ndim: int = 2,
        periodic: bool = False,
        reflect: bool = False,
        mask: Data | None = None,
    ) -> "Lattice":
        """Join sites up to a Euclidean distance: in 2-D, 1 gives 4 neighbours, 1.5 gives 8, 2.9 gives 24."""
        box = itertools.product(range(-int(radius), int(radius) + 1), repeat=ndim)
        offsets = [e for e in box if e > opposite(e) and math.hypot(*e) <= radius]
        return cls(
            sorted(offsets, key=lambda e: math.hypot(*e)),
            periodic=periodic,
            reflect=reflect,
            mask=mask,
        )

    @property
    def ndim(self) -> int:
        return len(self.offsets[0])

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(f"({','.join(map(str, offset))})" for offset in self.offsets)

    @property
    def shape(self) -> Shape | None:
        return None if self.mask is None else self.mask.shape

    @property
    def reach(self) -> tuple[int, ...]:
        """How far an edge extends along each axis."""
        return tuple(max(map(abs, steps)) for steps in zip(*self.offsets))

    def require_joint(self, purpose: str) -> None:
        if self.reflect:
            raise ModelError(
                f"{purpose} needs a joint law, but a reflecting lattice defines only "
                "conditionals; use model.on(Lattice(offsets))"
            )

    def without_reflection(self) -> "Lattice":
        if self.reflect:
            return Lattice(self.offsets)
        return self

    def select(self, offsets: Sequence[Offset] | None) -> tuple[int, ...]:
        for offset in offsets or ():
            if offset not in self.offsets:
                raise ModelError(
                    f"offset {offset} is not among the lattice's {list(self.offsets)}"
                )
        return tuple(
            map(self.offsets.index, self.offsets if offsets is None else offsets)
        )

    def shift(self, values: Numeric, offset: Offset, fill: float = 0) -> Numeric:
        """The value at i + offset for every site i; `fill` beyond a free boundary."""
        xp = namespace(values)
        if self.periodic:
            return xp.roll(values, opposite(offset), tuple(range(-self.ndim, 0)))
        batch = [(0, 0)] * (values.ndim - self.ndim)
        widths = batch + [(max(-e, 0), max(e, 0)) for e in offset]
        if self.reflect:
            padded = xp.pad(values, widths, "reflect")
        else:
            padded = xp.pad(values, widths, constant_values=fill)
        sides = values.shape[-self.ndim :]
        return padded[
            (..., *(slice(max(e, 0), max(e, 0) + n) for e, n in zip(offset, sides)))
        ]

    def ends(self, k: int, values: Numeric) -> tuple[Numeric, Numeric]:
        return values, self.shift(values, self.offsets[k])

    def collect(self, k: int, to_heads: Numeric, to_tails: Numeric) -> Numeric:
        return to_heads + self.shift(to_tails, opposite(self.offsets[k]))

    def edges(self, k: int, shape: Shape) -> Edges:
        self.require_joint("a list of edges")
        numbers = np.arange(1, math.prod(shape) + 1).reshape(shape)
        if self.mask is not None:
            numbers = numbers * np.asarray(self.mask)
        heads, tails = (end.ravel() for end in self.ends(k, numbers))
        slots = np.flatnonzero((heads > 0) & (tails > 0))
        return Edges(slots, tails[slots] - 1, slots)

    def edge_shape(self, n_classes: int, shape: Shape) -> Shape:
        return (n_classes, *shape)

    def split(self, per_edge: Numeric) -> Sequence[Numeric]:
        return list(per_edge)

    def join(self, parts: Sequence[Numeric]) -> Numeric:
        return namespace(parts).stack(parts, axis=-1 - self.ndim)

    def period(self, shape: Shape) -> tuple[int, ...]:
        """The smallest cell that colours the lattice when repeated, apart from a torus's seams."""

        def proper(cell: tuple[int, ...]) -> bool:
            closes = not self.periodic or all(
                n % p == 0 or p > r for n, p, r in zip(shape, cell, self.reach)
            )
            return closes and all(
                any(map(operator.mod, offset, cell)) for offset in self.offsets
            )

        cells = itertools.product(*(range(1, r + 2) for r in self.reach))
        return next(filter(proper, sorted(cells, key=math.prod)))

    def colour_blocks(self, shape: Shape) -> list[tuple[range, ...]]:
        """The sites of each colour, as a range along every axis.

        Where the period does not divide a side of a torus, the leftover rows get colours of their own.
        """
        self.require_joint("a colouring")
        axes = []
        for n, p in zip(shape, self.period(shape)):
            seam = n - n % p if self.periodic else n
            runs = [range(r, seam, p) for r in range(p)] + [
                range(i, i + 1, p) for i in range(seam, n)
            ]
            axes.append([run for run in runs if run])
        return list(itertools.product(*axes))

    def colours(self, shape: Shape) -> tuple[Numeric, int]:
        self.check_shape(shape)
        colours, blocks = np.zeros(shape, np.int16), self.colour_blocks(shape)
        for colour, block in enumerate(blocks):
            colours[as_slices(block)] = colour
        return colours, len(blocks)

    def check_shape(self, shape: Shape) -> None:
        if len(shape) != self.ndim or min(shape) < 1:
            raise DataError(
                f"the lattice has {self.ndim} non-empty axes, so a field cannot have shape {shape}"
            )
        if self.shape not in (None, shape):
            raise DataError(
                f"the field has shape {shape}, but the lattice's mask has shape {self.shape}"
            )
        if self.reflect and any(map(operator.le, shape, self.reach)):
            raise ModelError(
                f"a reflecting lattice needs sides longer than {self.reach}, "
                f"not {shape}; use model.on(Lattice(offsets))"
            )
        smallest = tuple(2 * r + 1 for r in self.reach)
        if self.periodic and any(map(operator.lt, shape, smallest)):
            raise DataError(
                f"a periodic lattice needs sides of at least {smallest}, not {shape}"
            )

    def __repr__(self) -> str:
        kind = (
            "periodic" if self.periodic else "reflecting" if self.reflect else "free"
        ) + ("" if self.mask is None else ", masked")
        return f"Lattice({self.ndim}-D, {2 * len(self.offsets)} neighbours, {kind})"


def as_offset(offset: Sequence[int] | int) -> Offset:
    """An offset as a tuple of Python integers."""
    steps = np.atleast_1d(offset)
    if steps.ndim != 1 or steps.dtype.kind not in "iu":
        raise ModelError(f"an offset is a sequence of whole numbers, not {offset!r}")
    return tuple(steps.tolist())


def opposite(offset: Offset) -> Offset:
    """The offset that points the other way."""
    return tuple(-e for e in offset)


def as_slices(block: Sequence[range]) -> tuple[slice, ...]:
    """The index that picks a block of sites out of a field."""
    return tuple(slice(run.start, run.stop, run.step) for run in block)
