"""The order in which a sparse graph's sites are updated."""

import equinox as eqx
import numpy as np
from jaxtyping import Integer, UInt32

from mixedstate.arrays import AnyArray, Host
from mixedstate.graphs.base import SparseArray

_LARGEST_BLOCK = 2**13
"""The most sites that are updated together, which bounds a step's working memory."""
_SPILL_COST = 8
"""The cost of a scattered neighbour, relative to one in the rectangular table."""
_N_BATCHES = 24
"""Sites choose colours in this many batches, so that few neighbours choose at once."""
_PALETTE = 31
"""The colours that are offered at a time: one for each bit of a word, but the last."""
_CHOOSING = np.uint32(1 << _PALETTE)
"""The last bit marks a site of the batch that is choosing."""


class Schedule(eqx.Module):
    """A colouring cut into equal blocks, so that one compiled loop serves any graph.

    Each edge is listed as two entries, one for either end, in compressed sparse rows.
    The first `width` entries of every site are read as a rectangular table. The rest
    are said to spill, and are scattered one by one.

    Attributes:
        starts: Where each site's entries begin in `others` and `links`.
        others: The neighbour of each entry.
        links: The edge of each entry: e if the site is the head of edge e, and e plus
            the number of edges if it is the tail.
        colours: The colour of each site.
        blocks: Sites of one colour in each row, padded with the number of sites.
        spill: The entries that spill from each block, padded with −1.
        spill_lanes: The position in its block of each spilled entry's site.
        width: How many neighbours of each site the table holds.
        n_colours: The number of colours.
    """

    starts: Integer[AnyArray, " sites_and_end"]
    others: Integer[AnyArray, " entries"]
    links: Integer[AnyArray, " entries"]
    colours: Integer[AnyArray, " sites"]
    blocks: Integer[AnyArray, "blocks lanes"]
    spill: Integer[AnyArray, "blocks spilled"]
    spill_lanes: Integer[AnyArray, "blocks spilled"]
    width: int = eqx.field(static=True)
    n_colours: int = eqx.field(static=True)

    @classmethod
    def of(
        cls, heads: Integer[Host, " edges"], tails: Integer[Host, " edges"], n: int
    ) -> "Schedule":
        """The schedule of a graph on n sites."""
        from scipy import sparse

        # With the tails' entries first, the edges of an upper triangle give rows that
        # are already sorted.
        sites = np.concatenate([tails, heads])
        others = np.concatenate([heads, tails])
        links = np.roll(np.arange(2 * len(heads), dtype=np.int32), len(heads))
        matrix = sparse.csr_array((links, (sites, others)), shape=(n, n))

        colours = _colour(matrix)
        blocks = _blocks(colours)
        width = _table_width(np.diff(matrix.indptr))
        spill, spill_lanes = _spill(matrix.indptr, blocks, width)
        return cls(
            starts=matrix.indptr,
            others=matrix.indices,
            links=matrix.data,
            colours=colours,
            blocks=blocks,
            spill=spill,
            spill_lanes=spill_lanes,
            width=width,
            n_colours=int(colours.max()) + 1,
        )


def _ranks(counts: Integer[Host, " groups"]) -> Integer[Host, " members"]:
    """The position of each member within its group: (2, 3) gives 0, 1, 0, 1, 2."""
    starts = np.cumsum(counts) - counts
    ranks: Host = np.arange(counts.sum()) - np.repeat(starts, counts)
    return ranks


def _table_width(degrees: Integer[Host, " sites"]) -> int:
    """The width at which one more column would cost more than the spill it saves."""
    n_sites = len(degrees)
    n_wider = n_sites - np.cumsum(np.bincount(degrees))
    return int(np.argmax(n_wider * _SPILL_COST <= n_sites))


def _spill(
    starts: Integer[Host, " sites_and_end"],
    blocks: Integer[Host, "blocks lanes"],
    width: int,
) -> tuple[Integer[Host, "blocks spilled"], Integer[Host, "blocks spilled"]]:
    """For each block, the entries that its table leaves out, and their sites' lanes."""
    n_blocks, n_lanes = blocks.shape
    # The site that pads the blocks has no neighbours.
    degrees = np.append(np.diff(starts), 0)
    n_spilled = np.maximum(degrees[blocks] - width, 0)

    # These hold one item for each spilled entry. A cell is a place in `blocks`.
    cells = np.repeat(np.arange(blocks.size), n_spilled.ravel())
    entries = starts[blocks.ravel()[cells]] + width + _ranks(n_spilled.ravel())
    rows, lanes = np.divmod(cells, n_lanes)
    per_block = n_spilled.sum(1)
    columns = _ranks(per_block)

    spill = np.full((n_blocks, per_block.max()), -1, np.int32)
    spill[rows, columns] = entries
    spill_lanes = np.zeros_like(spill)
    spill_lanes[rows, columns] = lanes
    return spill, spill_lanes


def _colour(matrix: SparseArray) -> Integer[Host, " sites"]:
    """A greedy colouring, which offers one palette after another until all have one."""
    from scipy import sparse

    n_sites = matrix.shape[0]
    if n_sites > _PALETTE and matrix.nnz == n_sites * (n_sites - 1):
        # A complete graph needs a colour for each site, and so very many palettes.
        return np.arange(n_sites, dtype=np.int32)
    flags = np.ones(matrix.nnz, bool)
    pattern = sparse.csr_array((flags, matrix.indices, matrix.indptr), matrix.shape)
    rng = np.random.default_rng(0)
    batch_of = rng.integers(_N_BATCHES, size=n_sites, dtype=np.uint8)

    # Isolated sites keep the first colour.
    colours = np.zeros(n_sites, np.int32)
    pending = np.flatnonzero(np.diff(matrix.indptr) > 0)
    first_colour = 0
    while len(pending):
        bits, pending = _offer_palette(pattern, pending, batch_of)
        coloured = np.flatnonzero(bits)
        positions = np.bitwise_count(bits[coloured] - 1).astype(np.int32)
        colours[coloured] = first_colour + positions
        first_colour += _PALETTE
    return colours


def _offer_palette(
    pattern: SparseArray,
    pending: Integer[Host, " pending"],
    batch_of: Integer[Host, " sites"],
) -> tuple[UInt32[Host, " sites"], Integer[Host, " left"]]:
    """Colour the pending sites from one palette, a random batch at a time.

    Returns:
        Each site's colour as a single set bit, or zero if it got none; and the sites
        whose neighbours took the whole palette.
    """
    bits = np.zeros(len(batch_of), np.uint32)
    left_over = []
    while len(pending):
        order = pending[np.argsort(batch_of[pending], kind="stable")]
        retries = []
        for batch in np.array_split(order, _N_BATCHES):
            if len(batch):
                clashed, without_colour = _choose(pattern, batch, bits)
                retries.append(clashed)
                left_over.append(without_colour)
        pending = np.concatenate(retries)
    return bits, np.concatenate(left_over)


def _choose(
    pattern: SparseArray, batch: Integer[Host, " batch"], bits: UInt32[Host, " sites"]
) -> tuple[Integer[Host, " clashed"], Integer[Host, " left"]]:
    """Give each site of a batch its lowest free colour, by writing to `bits`.

    Returns:
        The sites that must choose again, and those that found no colour free.
    """
    rows = pattern[batch]
    bits[batch] = _CHOOSING
    seen = bits.take(rows.indices)
    taken = np.bitwise_or.reduceat(seen, rows.indptr[:-1])
    # Adding 1 carries up to the lowest bit that is clear.
    lowest_free = ~taken & (taken + np.uint32(1)) & ~_CHOOSING
    bits[batch] = lowest_free

    # Neighbours within the batch may have chosen alike. The later site gives way.
    within_batch = np.flatnonzero(seen == _CHOOSING)
    sites = batch[np.searchsorted(rows.indptr, within_batch, "right") - 1]
    others = rows.indices[within_batch]
    alike = (bits[sites] == bits[others]) & (bits[sites] > 0)
    clashed = np.unique(sites[alike & (sites > others)])
    bits[clashed] = 0
    return clashed, batch[lowest_free == 0]


def _blocks(colours: Integer[Host, " sites"]) -> Integer[Host, "blocks lanes"]:
    """The sites in rows of one colour each, padded with the number of sites."""
    n_sites = len(colours)
    counts = np.bincount(colours)
    # Rows of at most half a typical colour keep the padding below half the sites.
    half_a_colour = max(n_sites // (2 * len(counts)), 1)
    power_of_two = 1 << (half_a_colour.bit_length() - 1)
    n_lanes = min(power_of_two, _LARGEST_BLOCK)
    n_rows = (counts + n_lanes - 1) // n_lanes

    # NumPy sorts small integer types by radix, in linear time.
    small_colours = colours.astype(np.min_scalar_type(len(counts)))
    by_colour = np.argsort(small_colours, kind="stable")
    first_cells = (np.cumsum(n_rows) - n_rows) * n_lanes
    cells = np.full(n_rows.sum() * n_lanes, n_sites, np.int32)
    cells[np.repeat(first_cells, counts) + _ranks(counts)] = by_colour
    return cells.reshape(-1, n_lanes)
