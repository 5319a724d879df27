"""The passes of sequential tree-reweighted message passing (Kolmogorov 2006).

Each edge holds one message, which points at the end that a pass will reach first. A
site's belief b is its unary plus the messages of all its edges. In turn, each site
gives the share γ of its belief to every edge ahead, whose message then turns around:

    m(y) ← max over x of [γ·b(x) − m(x) + table(x, y)] − δ,

where δ sets the peak of the message to zero. That only moves terms about within the log
density, which can therefore never exceed Σ δ + Σ (1 − γ · edges ahead) · max b.
"""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mixedstate.arrays import AnyArray, Host
from mixedstate.inference.factors import Factors
from mixedstate.inference.labels.wavefront import EdgeBlocks, edge_blocks

# A band is worth its unrolled code up to this many diagonals.
_MOST_DIAGONALS = 33
# Up to this many labels, a loop over them is unrolled.
_UNROLLED_LABELS = 16


class _Band(eqx.Module):
    """A shared table that equals its least entry outside a few diagonals.

    Attributes:
        floor: That least entry.
        diagonals: Entry [d, y] is table[y + d − reach, y], or the floor past the
            border.
    """

    floor: Float[AnyArray, ""]
    diagonals: Float[AnyArray, "diagonals labels"]

    @classmethod
    def of(cls, table: Float[Host, "labels labels"], reach: int) -> "_Band":
        floor = table.min()
        padded = np.pad(table, [(reach, reach), (0, 0)], constant_values=floor)
        diagonals = [padded.diagonal(-d) for d in range(2 * reach + 1)]
        return cls(np.array(floor, np.float32), np.array(diagonals, np.float32))

    def send(self, cavity: Array, block: EdgeBlocks) -> Float[Array, "places labels"]:
        n_diagonals, n_labels = self.diagonals.shape
        reach = n_diagonals // 2
        scale = block.scale[:, None]
        padded = jnp.pad(cavity, [(0, 0), (reach, reach)], constant_values=-jnp.inf)
        message = cavity.max(1, keepdims=True) + scale * self.floor
        for d in range(n_diagonals):
            through = padded[:, d : d + n_labels] + scale * self.diagonals[d][None]
            message = jnp.maximum(message, through)
        return message


class _Dense(eqx.Module):
    """Any tables, with axes (table, sender's label, receiver's label)."""

    entries: Float[AnyArray, "tables labels labels"]

    def send(self, cavity: Array, block: EdgeBlocks) -> Float[Array, "places labels"]:
        tables = self.entries if len(self.entries) == 1 else self.entries[block.which]
        scale = block.scale[:, None]

        def include(label: Array, message: Array) -> Array:
            through = cavity[:, label, None] + scale * tables[:, label]
            return jnp.maximum(message, through)

        nothing = jnp.full_like(cavity, -jnp.inf)
        message: Array = lax.fori_loop(
            0, cavity.shape[1], include, nothing, unroll=_UNROLLED_LABELS
        )
        return message


class Passes(NamedTuple):
    """Where a backward pass ended. Arrays over the sites include the spare one.

    Attributes:
        peaks: The δ of each edge.
        kept: What each site's own share of its belief adds to the bound.
        shortfalls: How far each label's belief lies below the best at its site.
        labels: The labelling that the messages point to.
    """

    messages: Float[Array, "blocks places labels"]
    peaks: Float[Array, "blocks places"]
    kept: Float[Array, " sites"]
    shortfalls: Float[Array, "labels sites"]
    labels: Int[Array, " sites"]

    def lower_bound(self, factors: Factors) -> float:
        """No labelling has less energy."""
        # The network took each unary's peak out, so it returns here.
        parts = [self.peaks, self.kept, factors.unary.max(1)]
        return -float(sum(np.asarray(part).sum(dtype=float) for part in parts))


class Network(NamedTuple):
    """A label problem, ready for passes. Its last site is a spare one, for padding.

    Attributes:
        unary: Each site's log potentials, less their peak.
        share: γ, which is one over the larger of its counts of edges ahead and behind.
        kept: The share of its belief that a site keeps in a backward pass.
        tables: The tables, with the earlier end's label first.
        forward: Those tables in the form that sends from an edge's earlier end.
        backward: The same from its later end.
    """

    unary: Float[Array, "sites labels"]
    share: Float[Array, " sites"]
    kept: Float[Array, " sites"]
    blocks: EdgeBlocks
    tables: Float[Array, "tables labels labels"]
    forward: _Band | _Dense
    backward: _Band | _Dense

    @classmethod
    def of(cls, factors: Factors, levels: Int[Host, " sites"]) -> "Network":
        """The network of factors that forbid nothing."""
        n_sites, n_labels = factors.unary.shape
        blocks, tables = edge_blocks(factors, levels)
        ahead = np.bincount(np.ravel(blocks.earlier), minlength=n_sites + 1)
        behind = np.bincount(np.ravel(blocks.later), minlength=n_sites + 1)
        share = 1 / np.maximum(np.maximum(ahead, behind), 1)
        unary = np.zeros((n_sites + 1, n_labels), np.float32)
        unary[:-1] = factors.unary - factors.unary.max(1, keepdims=True)
        attractive = bool((blocks.scale >= 0).all())
        return cls(
            unary=jnp.asarray(unary),
            share=jnp.asarray(share.astype(np.float32)),
            kept=jnp.asarray((1 - share * behind).astype(np.float32)),
            blocks=jax.device_put(blocks),
            tables=jnp.asarray(tables.astype(np.float32)),
            forward=_sender(tables, attractive),
            backward=_sender(tables.swapaxes(1, 2), attractive),
        )

    def no_messages(self) -> Float[Array, "blocks places labels"]:
        """Messages that favour no label."""
        shape = (*self.blocks.earlier.shape, self.unary.shape[1])
        return jnp.asarray(np.zeros(shape, np.float32))

    def advance(self, messages: Array, iterations: int) -> Passes:
        """Run pairs of a forward and a backward pass. The old messages are used up."""
        passes: Passes = _advance(self, messages, iterations)
        return passes


def _sender(
    tables: Float[Host, "tables labels labels"], scales_are_positive: bool
) -> _Band | _Dense:
    """The cheapest form of some tables."""
    if len(tables) == 1 and scales_are_positive:
        (table,) = tables
        senders, receivers = np.nonzero(table > table.min())
        reach = int(np.abs(senders - receivers).max(initial=0))
        if 2 * reach + 1 <= min(len(table), _MOST_DIAGONALS):
            return _Band.of(table, reach)
    return _Dense(tables.astype(np.float32))


@functools.partial(jax.jit, donate_argnames="messages")
def _advance(
    network: Network, messages: Float[Array, "blocks places labels"], count: Array
) -> Passes:
    def iteration(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        messages, _, _ = _pass(network, state[0], backward=False)
        return _pass(network, messages, backward=True)

    peaks = jnp.zeros(messages.shape[:2], messages.dtype)
    start = (messages, peaks, network.unary)
    messages, peaks, beliefs = lax.fori_loop(0, count, iteration, start)
    best = beliefs.max(1)
    shortfalls = best[None] - beliefs.T
    labels = _decode(network, messages)
    return Passes(messages, peaks, network.kept * best, shortfalls, labels)


def _with_messages(network: Network, messages: Array, at: AnyArray) -> Array:
    """The unaries, plus the message of each edge at the given end."""
    return network.unary.at[at].add(messages, mode="promise_in_bounds")


def _pass(
    network: Network, messages: Float[Array, "blocks places labels"], backward: bool
) -> tuple[Array, Float[Array, "blocks places"], Float[Array, "sites labels"]]:
    """Turn every message around. Also returns each δ, and the beliefs."""
    blocks = network.blocks
    tables = network.forward
    if backward:
        blocks = blocks._replace(earlier=blocks.later, later=blocks.earlier)
        tables = network.backward

    def send(
        beliefs: Array, inputs: tuple[EdgeBlocks, Array]
    ) -> tuple[Array, tuple[Array, Array]]:
        block, old = inputs
        share = _rows(network.share, block.earlier)[:, None]
        new = tables.send(share * _rows(beliefs, block.earlier) - old, block)
        peak = new.max(1)
        new = new - peak[:, None]
        return beliefs.at[block.later].add(new, mode="promise_in_bounds"), (new, peak)

    beliefs = _with_messages(network, messages, blocks.earlier)
    peaks: Array
    beliefs, (messages, peaks) = lax.scan(
        send, beliefs, (blocks, messages), reverse=backward
    )
    return messages, peaks, beliefs


def _decode(
    network: Network, messages: Float[Array, "blocks places labels"]
) -> Int[Array, " sites"]:
    """Each site's best label, given those behind it and the messages from ahead."""

    def commit(scores: Array, block: EdgeBlocks) -> tuple[Array, None]:
        labels = _rows(scores, block.earlier).argmax(1)
        rows = block.scale[:, None] * network.tables[block.which, labels]
        return scores.at[block.later].add(rows, mode="promise_in_bounds"), None

    scores = _with_messages(network, messages, network.blocks.earlier)
    scores, _ = lax.scan(commit, scores, network.blocks)
    return scores.argmax(1)


def _rows(array: Array, sites: AnyArray) -> Array:
    return array.at[sites].get(mode="promise_in_bounds", wrap_negative_indices=False)
