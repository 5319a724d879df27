"""What a graph is: who neighbours whom."""

import abc
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Integer

from mixedstate.arrays import AnyArray, Host, SameArray, Shape

Offset: TypeAlias = tuple[int, ...]
SparseArray: TypeAlias = Any
"""A SciPy sparse array. SciPy has no types, and is imported only when it is needed."""


class Edges(NamedTuple):
    """The edges of one class, with sites numbered in row-major order.

    Attributes:
        heads: The site at which each edge starts.
        tails: The site at which it ends.
        slots: Where it stands in a flattened per-edge array of its class.
    """

    heads: Integer[Host, " edges"]
    tails: Integer[Host, " edges"]
    slots: Integer[Host, " edges"]


class AbstractGraph(eqx.Module):
    """Sites joined by oriented edges, each counted once and grouped in classes.

    Sites are the trailing axes of an array, and any leading axes are a batch.

    Attributes:
        mask: Which sites exist, or None if all do.
    """

    mask: eqx.AbstractVar[Bool[AnyArray, "*sites"] | None]

    @property
    @abc.abstractmethod
    def ndim(self) -> int:
        """The number of array axes that index sites."""

    @property
    @abc.abstractmethod
    def classes(self) -> tuple[str, ...]:
        """A label for each class of edges."""

    @property
    @abc.abstractmethod
    def shape(self) -> Shape | None:
        """The shape of a field, or None if the graph fits any."""

    def site_name(self, site: int) -> str:
        """How a message refers to the site that has this row-major number."""
        return str(site)

    @abc.abstractmethod
    def check_shape(self, shape: Shape) -> None:
        """Raise unless a field on this graph can have the shape."""

    def require_joint(self, purpose: str) -> None:
        """Raise if the graph defines only conditionals, and no joint law.

        Args:
            purpose: What needs the joint law, as the subject of the message.
        """

    def without_reflection(self) -> "AbstractGraph":
        """The graph with free borders in place of reflecting ones, if it has those."""
        return self

    @abc.abstractmethod
    def select(self, offsets: Sequence[Offset] | None) -> tuple[int, ...]:
        """The edge classes that have the given offsets, or all of them for None."""

    @abc.abstractmethod
    def ends(self, k: int, values: SameArray) -> tuple[SameArray, SameArray]:
        """Per-site values at the head and at the tail of each edge of class k."""

    @abc.abstractmethod
    def collect(self, k: int, to_heads: AnyArray, to_tails: AnyArray) -> AnyArray:
        """The sum at each site of what the edges of class k send to their two ends."""

    @abc.abstractmethod
    def edges(self, k: int, shape: Shape) -> Edges:
        """The edges of class k that join existing sites."""

    def adjacency(self, shape: Shape) -> SparseArray:
        """The symmetric matrix of the edges."""
        from scipy import sparse

        edges = [self.edges(k, shape) for k in range(len(self.classes))]
        heads = np.concatenate([part.heads for part in edges])
        tails = np.concatenate([part.tails for part in edges])
        rows = np.concatenate([heads, tails])
        columns = np.concatenate([tails, heads])
        ones = np.ones(len(rows), np.float32)
        n_sites = math.prod(shape)
        return sparse.coo_array((ones, (rows, columns)), shape=(n_sites, n_sites))

    def neighbour_sums(self, values: AnyArray) -> AnyArray:
        """The sum of the values at each site's neighbours."""
        sums = []
        for k in range(len(self.classes)):
            at_heads, at_tails = self.ends(k, values)
            sums.append(self.collect(k, at_tails, at_heads))
        total: AnyArray = functools.reduce(operator.add, sums)
        return total

    @abc.abstractmethod
    def edge_shape(self, n_classes: int, shape: Shape) -> Shape:
        """The shape of a per-edge array over that many classes."""

    @abc.abstractmethod
    def split(self, per_edge: SameArray) -> Sequence[SameArray]:
        """The part of a per-edge array that belongs to each of its classes."""

    @abc.abstractmethod
    def join(self, parts: Sequence[SameArray]) -> SameArray:
        """The inverse of `split`, for parts that may have leading batch axes."""

    @abc.abstractmethod
    def colours(self, shape: Shape) -> tuple[Integer[AnyArray, "*sites"], int]:
        """A colour for each site that no neighbour shares, and how many there are."""

    def colouring(self, shape: Shape | None = None) -> Integer[Host, "*sites"]:
        """The colour of each site, as a NumPy array."""
        colours, _ = self.colours(shape or self.shape or ())
        return np.asarray(colours)
