"""Regular lattices of any dimension."""

import itertools
import math
from collections.abc import Iterable, Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Integer

from mixedstate.arrays import (
    AnyArray,
    Data,
    Host,
    Numeric,
    SameArray,
    Shape,
    is_traced,
    namespace,
)
from mixedstate.errors import DataError, ModelError
from mixedstate.graphs.base import AbstractGraph, Edges, Offset


class Lattice(AbstractGraph):
    """A grid in which site i neighbours i ± e for every offset e.

    Args:
        offsets: One vector for each class of edges. Its opposite is implied.
        periodic: Whether edges wrap around. Otherwise those that leave the grid are
            dropped.
        reflect: Whether a site near the border sees mirror images of the sites inside,
            as with `np.pad(x, n, "reflect")`. That defines conditionals but no joint
            law, so such a model can be fitted and scored, but not sampled. It takes no
            mask, and no weight or value per edge.
        mask: True where a site exists. It fixes the shape of the field.

    Example:
        >>> import mixedstate as ms
        >>> ms.Lattice(offsets=[(0, 1), (1, 0)]).colouring((2, 3)).tolist()
        [[0, 1, 0], [2, 3, 2]]
    """

    offsets: tuple[Offset, ...] = eqx.field(static=True)
    periodic: bool = eqx.field(static=True)
    reflect: bool = eqx.field(static=True)
    mask: Bool[AnyArray, "*sites"] | None

    def __init__(
        self,
        offsets: Iterable[Data],
        *,
        periodic: bool = False,
        reflect: bool = False,
        mask: Data | None = None,
    ) -> None:
        self.offsets = tuple(as_offset(offset) for offset in offsets)
        self.periodic = bool(periodic)
        self.reflect = bool(reflect)
        if mask is None:
            self.mask = None
        elif is_traced(mask):
            self.mask = jnp.asarray(mask, bool)
        else:
            self.mask = np.asarray(mask, bool)

    def __check_init__(self) -> None:
        if len({len(offset) for offset in self.offsets}) != 1:
            raise ModelError(
                "a lattice needs one or more offsets of equal length, "
                f"not {self.offsets}"
            )
        if self.periodic and self.reflect:
            raise ModelError("a lattice either wraps around or reflects, not both")
        for k, offset in enumerate(self.offsets):
            if not any(offset):
                raise ModelError(
                    f"offset {offset} would make each site its own neighbour"
                )
            earlier = self.offsets[:k]
            if offset in earlier or opposite(offset) in earlier:
                raise ModelError(
                    f"offset {offset} repeats an earlier one; "
                    "each offset implies its opposite"
                )
        if self.mask is not None:
            self.require_joint("a mask")
            if self.mask.ndim != self.ndim:
                raise ModelError(
                    f"the mask has shape {self.mask.shape}, "
                    f"but the lattice has {self.ndim} axes"
                )

    @classmethod
    def within(
        cls,
        radius: float | int,
        *,
        ndim: int = 2,
        periodic: bool = False,
        reflect: bool = False,
        mask: Data | None = None,
    ) -> "Lattice":
        """Join the sites that are within a Euclidean distance of each other.

        In two dimensions a radius of 1 gives 4 neighbours, 1.5 gives 8, and 2.9 gives
        24. The other arguments are those of the constructor.
        """
        steps = range(-int(radius), int(radius) + 1)
        offsets = []
        for offset in itertools.product(steps, repeat=ndim):
            # Of an offset and its opposite, keep the one that points forwards.
            if offset > opposite(offset) and math.hypot(*offset) <= radius:
                offsets.append(offset)
        offsets.sort(key=lambda offset: math.hypot(*offset))
        return cls(offsets, periodic=periodic, reflect=reflect, mask=mask)

    @property
    def ndim(self) -> int:
        return len(self.offsets[0])

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(f"({','.join(map(str, offset))})" for offset in self.offsets)

    @property
    def shape(self) -> Shape | None:
        if self.mask is None:
            return None
        return self.mask.shape

    @property
    def reach(self) -> tuple[int, ...]:
        """How far an edge extends along each axis."""
        return tuple(max(map(abs, steps)) for steps in zip(*self.offsets))

    def check_shape(self, shape: Shape) -> None:
        if len(shape) != self.ndim or min(shape) < 1:
            raise DataError(
                f"the lattice has {self.ndim} non-empty axes, "
                f"so a field cannot have shape {shape}"
            )
        if self.shape not in (None, shape):
            raise DataError(
                f"the field has shape {shape}, "
                f"but the lattice's mask has shape {self.shape}"
            )
        if self.periodic:
            # On a smaller torus, a site would meet one neighbour from both sides.
            smallest = tuple(2 * reach + 1 for reach in self.reach)
            if any(side < least for side, least in zip(shape, smallest)):
                raise DataError(
                    f"a periodic lattice needs sides of at least {smallest}, "
                    f"not {shape}"
                )
        if self.reflect:
            smallest = tuple(reach + 1 for reach in self.reach)
            if any(side < least for side, least in zip(shape, smallest)):
                raise ModelError(
                    f"a reflecting lattice needs sides of at least {smallest}, "
                    f"not {shape}; use model.on(Lattice(offsets))"
                )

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
        own = self.offsets
        if offsets is None:
            return tuple(range(len(own)))
        for offset in offsets:
            if offset not in own:
                raise ModelError(
                    f"offset {offset} is not among the lattice's {list(own)}"
                )
        return tuple(own.index(offset) for offset in offsets)

    def shift(self, values: SameArray, offset: Offset, fill: Numeric = 0) -> SameArray:
        """The value at i + offset for every site i, or `fill` beyond a free border."""
        xp = namespace(values)
        if self.periodic:
            site_axes = tuple(range(-self.ndim, 0))
            rolled: SameArray = xp.roll(values, opposite(offset), site_axes)
            return rolled

        # Pad the side that the offset points to, and cut as much off the other.
        n_batch_axes = values.ndim - self.ndim
        widths = [(0, 0)] * n_batch_axes
        window = [slice(None)] * n_batch_axes
        for step, side in zip(offset, values.shape[-self.ndim :]):
            before = max(-step, 0)
            after = max(step, 0)
            widths.append((before, after))
            window.append(slice(after, after + side))
        padded: SameArray
        if self.reflect:
            padded = xp.pad(values, widths, "reflect")
        else:
            padded = xp.pad(values, widths, constant_values=fill)
        shifted: SameArray = padded[tuple(window)]
        return shifted

    def ends(self, k: int, values: SameArray) -> tuple[SameArray, SameArray]:
        # An edge is held at its head's position.
        return values, self.shift(values, self.offsets[k])

    def collect(self, k: int, to_heads: AnyArray, to_tails: AnyArray) -> AnyArray:
        return to_heads + self.shift(to_tails, opposite(self.offsets[k]))

    def edges(self, k: int, shape: Shape) -> Edges:
        self.require_joint("a list of edges")
        # Count sites from 1, so that 0 marks one that is absent or beyond the border.
        numbers: Host = np.arange(1, math.prod(shape) + 1).reshape(shape)
        if self.mask is not None:
            numbers = numbers * np.asarray(self.mask)
        at_heads, at_tails = self.ends(k, numbers)
        heads = np.flatnonzero((at_heads > 0) & (at_tails > 0))
        tails = at_tails.ravel()[heads] - 1
        return Edges(heads, tails, slots=heads)

    def edge_shape(self, n_classes: int, shape: Shape) -> Shape:
        return (n_classes, *shape)

    def split(self, per_edge: SameArray) -> Sequence[SameArray]:
        return list(per_edge)

    def join(self, parts: Sequence[SameArray]) -> SameArray:
        stacked: SameArray = namespace(parts).stack(parts, axis=-1 - self.ndim)
        return stacked

    def period(self, shape: Shape) -> tuple[int, ...]:
        """The smallest cell that colours the lattice when it is repeated.

        On a torus whose side it does not divide, it colours all but the last rows.
        """
        reaches = self.reach

        def separates(cell: tuple[int, ...], offset: Offset) -> bool:
            return any(step % length for step, length in zip(offset, cell))

        def is_proper(cell: tuple[int, ...]) -> bool:
            if self.periodic:
                for side, length, reach in zip(shape, cell, reaches):
                    # A cell shorter than an edge could clash across the seam.
                    if side % length and length <= reach:
                        return False
            return all(separates(cell, offset) for offset in self.offsets)

        # The largest candidate is longer than any edge, so it is always proper.
        cells = itertools.product(*(range(1, reach + 2) for reach in reaches))
        return next(filter(is_proper, sorted(cells, key=math.prod)))

    def colour_blocks(self, shape: Shape) -> list[tuple[range, ...]]:
        """The sites of each colour, as a range along every axis.

        Where the period does not divide a side of a torus, each leftover row gets
        colours of its own.
        """
        self.require_joint("a colouring")
        runs_by_axis = []
        for side, period in zip(shape, self.period(shape)):
            seam = side
            if self.periodic:
                seam -= side % period
            regular = [range(start, seam, period) for start in range(period)]
            leftover = [range(row, row + 1, period) for row in range(seam, side)]
            runs_by_axis.append([run for run in regular + leftover if run])
        return list(itertools.product(*runs_by_axis))

    def colours(self, shape: Shape) -> tuple[Integer[AnyArray, "*sites"], int]:
        self.check_shape(shape)
        blocks = self.colour_blocks(shape)
        colours = np.zeros(shape, np.int16)
        for colour, block in enumerate(blocks):
            colours[as_slices(block)] = colour
        return colours, len(blocks)

    def __repr__(self) -> str:
        if self.periodic:
            kind = "periodic"
        elif self.reflect:
            kind = "reflecting"
        else:
            kind = "free"
        if self.mask is not None:
            kind += ", masked"
        return f"Lattice({self.ndim}-D, {2 * len(self.offsets)} neighbours, {kind})"


def as_offset(offset: Data) -> Offset:
    """An offset as a tuple of Python integers."""
    steps = np.atleast_1d(offset)
    if steps.ndim != 1 or steps.dtype.kind not in "iu":
        raise ModelError(f"an offset is a sequence of whole numbers, not {offset!r}")
    return tuple(steps.tolist())


def opposite(offset: Offset) -> Offset:
    """The offset that points the other way."""
    return tuple(-step for step in offset)


def as_slices(block: Sequence[range]) -> tuple[slice, ...]:
    """The index that picks a block of sites out of a field."""
    return tuple(slice(run.start, run.stop, run.step) for run in block)
