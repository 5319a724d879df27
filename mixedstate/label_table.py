"""Couplings between labels that are held as one array."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mixedstate.arrays import AnyArray, Numeric, add_batch_axes, namespace

# Up to this many labels, a sum over them is unrolled, which XLA fuses best.
_FEW_LABELS = 4


class LabelTable(NamedTuple):
    """The log potential scale · entries[head's label, tail's label] of some edges.

    The two factors stay apart, because their product would need a table on every edge.

    Attributes:
        entries: One table that all the edges share, or one for each.
        scale: A number, or one for each edge.
    """

    entries: Float[AnyArray, "*edges labels labels"]
    scale: Numeric

    @property
    def is_shared(self) -> bool:
        """Whether one table serves all the edges."""
        return self.entries.ndim == 2

    def transposed(self) -> "LabelTable":
        """The table as the tail of an edge sees it."""
        return LabelTable(self.entries.swapaxes(-1, -2), self.scale)

    def dense(self) -> Float[AnyArray, "*edges labels labels"]:
        """The product, which has axes of edges unless both factors are shared."""
        scale = self.scale
        if isinstance(scale, AnyArray) and scale.ndim:
            scale = scale[..., None, None]
        return scaled(add_batch_axes(self.entries, scale), scale)

    def plus(self, other: "LabelTable") -> "LabelTable":
        """The sum of two log potentials on the same edges."""
        first = self.dense()
        second = other.dense()
        total = add_batch_axes(first, second) + add_batch_axes(second, first)
        return LabelTable(total, 1.0)

    def apply(self, at_tails: Sequence[AnyArray]) -> list[Float[Array, "*edges"]]:
        """The log potential of each label at the heads.

        Args:
            at_tails: The indicator of each label at the tails, or its probability.
                These may have leading batch axes.
        """
        shares = jnp.stack(at_tails)
        forbidden = jnp.isneginf(self.entries)

        def product(table: Array) -> Array:
            floats = table.astype(shares.dtype)
            if self.is_shared and len(shares) > _FEW_LABELS:
                return jnp.tensordot(floats, shares, 1, precision="highest")
            # These axes are (head's label, tail's label, *batch, *edges).
            labels_first = jnp.moveaxis(floats, (-2, -1), (0, 1))
            batch_axes = range(2, 3 + shares.ndim - floats.ndim)
            aligned = jnp.expand_dims(labels_first, batch_axes)
            if len(shares) > _FEW_LABELS:
                return jnp.sum(aligned * shares[None], axis=1)
            parts = [aligned[:, v] * share[None] for v, share in enumerate(shares)]
            return jnp.asarray(functools.reduce(jnp.add, parts))

        # −∞ · 0 must count as zero, so the forbidden pairs are found apart.
        finite_part = product(jnp.where(forbidden, 0, self.entries))
        potentials = jnp.where(product(forbidden) > 0, -jnp.inf, finite_part)
        scale = add_batch_axes(jnp.asarray(self.scale, shares.dtype), potentials)
        return list(jnp.asarray(scaled(potentials, scale)))

    def on_edges(
        self, at_heads: Sequence[AnyArray], at_tails: Sequence[AnyArray]
    ) -> Float[Array, "*edges"]:
        """The log potential of each edge, given the indicators at both its ends."""
        shares = jnp.stack(at_heads)
        potentials = jnp.stack(self.apply(at_tails))
        return jnp.sum(shares * jnp.where(shares == 0, 0, potentials), axis=0)


def scaled(entries: AnyArray, scale: Numeric) -> AnyArray:
    """scale · entries, in which −∞ stays −∞ unless the scale is zero."""
    xp = namespace(entries, scale)
    forbidden = xp.isneginf(entries)
    product = scale * xp.where(forbidden, 0, entries)
    result: AnyArray = xp.where(forbidden & (scale != 0), -xp.inf, product)
    return result
