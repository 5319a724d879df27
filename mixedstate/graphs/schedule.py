"""The order in which a sparse graph's sites are updated."""

from typing import Any

import equinox as eqx
import numpy as np

from mixedstate.arrays import Host, Numeric

_LARGEST_BLOCK = 2**13
_BATCHES = 24
_PALETTE = 31
_SPILL_COST = 8  # of a scattered neighbour, relative to one in the table


class Schedule(eqx.Module):
    """A colouring cut into equal blocks, so that one compiled loop serves any number of colours.

    Attributes:
        starts: Where each site's entries begin in `others` and `links` (compressed sparse rows).
        others: The neighbour of each entry.
        links: The edge of each entry: e if the site is its head, and e + the number of edges if its tail.
        colours: The colour of each site.
        blocks: Sites of one colour in each row, padded with the number of sites.
        spill: For each block, the entries of sites that have more than `width` neighbours, padded with −1.
        spill_lanes: The position in its block of each spilled entry's site.
        width: How many neighbours of each site are held in a rectangular table.
    """

    starts: Numeric
    others: Numeric
    links: Numeric
    colours: Numeric
    blocks: Numeric
    spill: Numeric
    spill_lanes: Numeric
    width: int = eqx.field(static=True)
    n_colours: int = eqx.field(static=True)

    @classmethod
    def of(cls, heads: Host, tails: Host, n: int) -> "Schedule":
        """The schedule of a graph on n sites."""
        from scipy import sparse

        ends = np.concatenate([tails, heads]), np.concatenate([heads, tails])
        links = np.roll(np.arange(2 * len(heads), dtype=np.int32), len(heads))
        matrix = sparse.csr_array((links, ends), shape=(n, n))
        colours = _colour(matrix)
        blocks = _blocks(colours)
        degrees = np.append(np.diff(matrix.indptr), 0)
        beyond = n - np.cumsum(np.bincount(degrees[:-1]))
        width = int(np.argmax(beyond * _SPILL_COST <= n))
        extra = np.maximum(degrees[blocks] - width, 0)
        cells = np.repeat(np.arange(extra.size), extra.ravel())
        entries = matrix.indptr[blocks.ravel()[cells]] + width + _ranks(extra.ravel())
        counts = extra.sum(1)
        spill, lanes = np.full((2, len(blocks), counts.max()), -1, np.int32)
        at = cells // blocks.shape[1], _ranks(counts)
        spill[at], lanes[at] = entries, cells % blocks.shape[1]
        return cls(
            matrix.indptr,
            matrix.indices,
            matrix.data,
            colours,
            blocks,
            spill,
            np.maximum(lanes, 0),
            width,
            int(colours.max()) + 1,
        )


def _ranks(counts: Host) -> Host:
    """0, 1, … up to each count in turn."""
    return np.asarray(
        np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    )


def _colour(matrix: Any) -> Host:
    """Greedy colouring, a random batch of sites at a time; neighbours that clash try again later."""
    n = matrix.shape[0]
    colours = np.zeros(n, np.int32)
    batch_of = np.random.default_rng(0).integers(_BATCHES, size=n, dtype=np.uint8)
    connected = np.diff(matrix.indptr) > 0
    pattern = type(matrix)(
        (np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), shape=(n, n)
    )
    pending, first = np.flatnonzero(connected), 0
    while len(pending):  # each round hands out as many colours as a word has bits
        bits, later = np.zeros(n, np.uint32), []
        while len(pending):
            order = pending[np.argsort(batch_of[pending], kind="stable")]
            outcomes = [
                _claim(pattern, batch, bits)
                for batch in np.array_split(order, _BATCHES)
                if len(batch)
            ]
            pending = np.concatenate([clashed for clashed, _ in outcomes])
            later += [full for _, full in outcomes]
        done = np.flatnonzero(bits)
        colours[done] = first + np.bitwise_count(bits[done] - 1).astype(np.int32)
        pending, first = np.concatenate(later), first + _PALETTE
    return colours


def _claim(pattern: Any, batch: Host, bits: Host) -> tuple[Host, Host]:
    """Give each site its lowest free colour. Returns those that must retry, and those with none free."""
    rows = pattern[batch]
    busy = np.uint32(1 << _PALETTE)
    bits[batch] = busy
    seen = bits.take(rows.indices)
    taken = np.bitwise_or.reduceat(seen, rows.indptr[:-1])
    lowest = ~taken & (taken + np.uint32(1)) & ~busy
    bits[batch] = lowest
    inside = np.flatnonzero(seen == busy)
    sites, others = (
        batch[np.searchsorted(rows.indptr, inside, "right") - 1],
        rows.indices[inside],
    )
    clashed = np.unique(
        sites[(bits[sites] == bits[others]) & (sites > others) & (bits[sites] > 0)]
    )
    bits[clashed] = 0
    return clashed, batch[lowest == 0]


def _blocks(colours: Host) -> Host:
    n, counts = len(colours), np.bincount(colours)
    size = int(
        np.clip(
            2 ** np.floor(np.log2(max(n / (2 * len(counts)), 1))), 1, _LARGEST_BLOCK
        )
    )
    rows = -(-counts // size)
    blocks = np.full(rows.sum() * size, n, np.int32)
    order = np.argsort(colours.astype(np.min_scalar_type(len(counts))), kind="stable")
    blocks[np.repeat((np.cumsum(rows) - rows) * size, counts) + _ranks(counts)] = order
    return blocks.reshape(-1, size)
