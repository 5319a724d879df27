"""What a graph is: who neighbours whom."""

import abc
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
import numpy as np

from mixedstate.arrays import AnyArray, Host, Numeric, Shape

Offset = tuple[int, ...]


class Edges(NamedTuple):
    """The edges of one class, with sites numbered in row-major order."""

    heads: Host
    tails: Host
    slots: Host
    """Where each edge stands in a flattened per-edge array of its class."""


class AbstractGraph(eqx.Module):
    """Sites joined by oriented edges, each counted once and grouped in classes.

    Sites are the trailing axes of an array; any leading axes are a batch.

    Attributes:
        ndim: The number of array axes that index sites.
        classes: A label for each class of edges.
        shape: The shape of a field, or None if the graph fits any.
        mask: Which sites exist, or None if all do.
    """

    if (
        TYPE_CHECKING
    ):  # read-only, so that a field, a constant or a property may supply each

        @property
        def ndim(self) -> int: ...

        @property
        def classes(self) -> tuple[str, ...]: ...

        @property
        def shape(self) -> Shape | None: ...

        @property
        def mask(self) -> AnyArray | None: ...

    else:
        ndim: eqx.AbstractVar[int]
        classes: eqx.AbstractVar[tuple[str, ...]]
        shape: eqx.AbstractVar[Shape | None]
        mask: eqx.AbstractVar[Numeric]

    def require_joint(self, purpose: str) -> None:
        """Raise if the graph defines conditionals only, and so cannot serve."""

    def without_reflection(self) -> "AbstractGraph":
        """The graph with free borders in place of reflecting ones, if it has those."""
        return self

    @abc.abstractmethod
    def select(self, offsets: Sequence[Offset] | None) -> tuple[int, ...]:
        """The edge classes that have the given offsets; all of them for None."""

    @abc.abstractmethod
    def ends(self, k: int, values: Numeric) -> tuple[Numeric, Numeric]:
        """Per-site values at the head and at the tail of each edge of class k."""

    @abc.abstractmethod
    def collect(self, k: int, to_heads: Numeric, to_tails: Numeric) -> Numeric:
        """The sum at each site of what the edges of class k send to their two ends."""

    @abc.abstractmethod
    def edges(self, k: int, shape: Shape) -> Edges:
        """The edges of class k that join existing sites."""

    def adjacency(self, shape: Shape) -> Any:
        """The symmetric matrix of the edges, as a SciPy sparse array."""
        from scipy import sparse

        edges = [self.edges(k, shape) for k in range(len(self.classes))]
        heads = np.concatenate([part.heads for part in edges])
        tails = np.concatenate([part.tails for part in edges])
        rows = np.concatenate([heads, tails])
        columns = np.concatenate([tails, heads])
        ones = np.ones(len(rows), np.float32)
        n_sites = math.prod(shape)
        return sparse.coo_array((ones, (rows, columns)), shape=(n_sites, n_sites))

    @abc.abstractmethod
    def edge_shape(self, n_classes: int, shape: Shape) -> Shape:
        """The shape of a per-edge array over that many classes."""

    @abc.abstractmethod
    def split(self, per_edge: Numeric) -> Sequence[Numeric]:
        """The part of a per-edge array that belongs to each of its classes."""

    @abc.abstractmethod
    def join(self, parts: Sequence[Numeric]) -> Numeric:
        """The inverse of `split`, for parts that may have leading batch axes."""

    @abc.abstractmethod
    def colours(self, shape: Shape) -> tuple[Numeric, int]:
        """A colour for each site, such that no neighbours share one, and the number of colours."""

    def colouring(self, shape: Shape | None = None) -> Host:
        """The colours as a NumPy array."""
        return np.asarray(self.colours(shape or self.shape or ())[0])

    @abc.abstractmethod
    def check_shape(self, shape: Shape) -> None:
        """Raise unless a field on this graph can have the shape."""
