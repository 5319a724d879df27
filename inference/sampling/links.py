"""The coupling toward a neighbour, as the site that is being redrawn sees it."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mixedstate.arrays import Numeric
from mixedstate.label_table import scaled
from mixedstate.natural import Matrix, NaturalParameters, transposed

# Stands for the −∞ of a forbidden pair, so that a site whose every label is forbidden
# takes one that breaks the fewest rules.
_FORBIDDEN = -1e9


class Lookup(NamedTuple):
    """Where a table's log potentials lie among the rows of all the tables.

    Attributes:
        first_row: The row for a neighbour with the label 0. The other labels follow.
        scale: The factor on that row.
    """

    first_row: Numeric
    scale: Numeric

    def log_potentials(
        self, rows: Float[Array, "rows labels"], neighbours: Float[Array, "*sites"]
    ) -> Float[Array, "*sites labels"]:
        """The log potential of each label. An absent neighbour, of −1, gives zeros."""
        labels = jnp.maximum(neighbours, 0).astype(jnp.int32)
        entries = rows.at[self.first_row + labels].get(mode="promise_in_bounds")
        scale = jnp.where(neighbours < 0, 0, self.scale)
        return jnp.maximum(scaled(entries, scale[..., None]), _FORBIDDEN)


class Link(NamedTuple):
    """β and any table. Each leaf is a scalar, or has one entry for each edge."""

    beta: Matrix
    lookup: Lookup | None = None


class EdgeLinks(NamedTuple):
    """One class of edges, as each end sees it."""

    from_head: Link
    from_tail: Link


def links_of(
    natural: NaturalParameters,
) -> tuple[list[EdgeLinks], Float[Array, "rows labels"] | None]:
    """The links of each class of edges, and the rows of all the tables, if any."""
    links = []
    parts: list[Array] = []

    def add_rows(entries: Array, scale: Numeric) -> Lookup:
        *edges, n_labels, _ = entries.shape
        numbers = jnp.arange(math.prod(edges), dtype=jnp.int32).reshape(edges)
        first_row = sum(map(len, parts)) + n_labels * numbers
        parts.append(entries.reshape(-1, n_labels))
        return Lookup(first_row, jnp.asarray(scale, entries.dtype))

    for k, matrix in enumerate(natural.beta):
        from_head = from_tail = None
        if k in natural.tables:
            entries, scale = natural.tables[k]
            # A row is picked by the neighbour's label, and runs over the site's own.
            from_head = add_rows(jnp.swapaxes(entries, -1, -2), scale)
            from_tail = add_rows(jnp.asarray(entries), scale)
        links.append(
            EdgeLinks(Link(matrix, from_head), Link(transposed(matrix), from_tail))
        )
    return links, jnp.concatenate(parts) if parts else None
