"""Sparse graphs as equal blocks of one colour, each with a table of its neighbours.

The graph's `Schedule` cuts the colours into blocks of one size, so a single compiled
loop serves any number of colours. Fields are stored block after block, one site to a
cell. A rectangular table holds the first few neighbours of each site, and the further
neighbours of sites of high degree spill into a list.
"""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mixedstate.arrays import Numeric, Shape, Tree
from mixedstate.families.base import AbstractFamily
from mixedstate.graphs.graph import Graph
from mixedstate.graphs.schedule import Schedule
from mixedstate.inference.sampling.layout import (
    AbstractLayout,
    SweepOptions,
    site_numbers,
)
from mixedstate.inference.sampling.links import EdgeLinks, Link, links_of
from mixedstate.natural import Matrix, NaturalParameters, accumulate
from mixedstate.noise import Noise, Words


class _Neighbours(NamedTuple):
    """The cells that hold some neighbours, and the coupling toward each."""

    cells: Array
    link: Link


class _BlockInputs(NamedTuple):
    """What the update of a block reads. Arrays have a first axis of blocks.

    A parameter that all sites share stays a scalar.

    Attributes:
        alpha: α by statistic, with axes (blocks, groups, cells, lanes).
        free: Which cells may change, or None if all may.
        table: The first neighbours of each cell, with axes (blocks, width, cells).
        spill: The other neighbours, with axes (blocks, entries).
        spill_owners: The cell within the block to which each spilled entry belongs.
    """

    alpha: dict[int, Numeric]
    free: Array | None
    table: _Neighbours
    spill: _Neighbours
    spill_owners: Array


class Blocks(AbstractLayout):
    """A graph's fields and parameters, in the order of its blocks.

    Attributes:
        state: The value in each cell. The last cell is vacant, and stands for the
            neighbours that a site of low degree lacks.
        cell_of_site: The cell that holds each site.
        inputs: What each block's update reads.
        table_rows: The rows of any tables of labels.
    """

    family: AbstractFamily
    shape: Shape = eqx.field(static=True)
    state: Float[Array, "groups cells lanes *event"]
    cell_of_site: Int[Array, " sites"]
    inputs: _BlockInputs
    table_rows: Array | None

    @classmethod
    def of(
        cls,
        family: AbstractFamily,
        graph: Graph,
        natural: NaturalParameters,
        symmetric: bool,
        fields: Float[Array, "groups sites lanes *event"],
        free: Bool[Array, "#groups sites #lanes"] | None,
    ) -> "Blocks":
        """Lay out some fields. `symmetric` says that β equals its transpose."""
        schedule: Schedule = jax.tree.map(jnp.asarray, graph.schedule)
        n_sites = graph.n_sites
        n_edges = len(graph.heads)
        (edge_links,), table_rows = links_of(natural)

        # Blocks are padded to their common size with the site number `n_sites`.
        blocks = jnp.asarray(schedule.blocks)
        site_of_cell = blocks.ravel()
        vacant_cell = len(site_of_cell)
        cells = jnp.arange(vacant_cell, dtype=jnp.int32)
        cell_of_site = jnp.zeros(n_sites + 1, jnp.int32).at[site_of_cell].set(cells)

        def neighbours(entries: Array) -> _Neighbours:
            if not entries.size:
                return _Neighbours(entries, Link({}))
            found = cell_of_site[schedule.others[entries]]
            numbers = jnp.asarray(schedule.links[entries])
            return _Neighbours(
                jnp.where(entries < 0, vacant_cell, found),
                _on_entries(edge_links, symmetric, n_edges, numbers),
            )

        # Padding repeats the last site's α, so that it draws valid values. Nothing
        # reads them.
        real_sites = jnp.minimum(blocks, n_sites - 1)

        def by_block(in_lanes: Array) -> Array:
            return in_lanes[:, real_sites].swapaxes(0, 1) if in_lanes.ndim else in_lanes

        inputs = _BlockInputs(
            alpha=jax.tree.map(by_block, natural.alpha),
            free=jax.tree.map(by_block, free),
            table=neighbours(_table_entries(schedule, n_edges)),
            spill=neighbours(jnp.asarray(schedule.spill)),
            spill_owners=jnp.asarray(schedule.spill_lanes),
        )
        order = jnp.append(site_of_cell, n_sites)
        state = jnp.take(fields, order, axis=1, fill_value=family.vacant)
        return cls(
            family, graph.shape, state, cell_of_site[:n_sites], inputs, table_rows
        )

    def read(self) -> Float[Array, "groups sites lanes *event"]:
        return _gather(self.state, self.cell_of_site)

    def sweep(self, seed: Words, options: SweepOptions) -> "Blocks":
        n_blocks, _, block_size = self.inputs.table.cells.shape

        def update(block: Array, state: Array) -> Array:
            inputs = _index_arrays(self.inputs, block)
            first_cell = block * block_size
            old = lax.dynamic_slice_in_dim(state, first_cell, block_size, axis=1)
            numbers = site_numbers(
                old.shape[:3],
                [first_cell + lax.iota(jnp.int32, block_size)],
                (n_blocks * block_size,),
                options.placement.first_chain,
            )
            sums = self._block_sums(inputs, state, numbers.shape)
            noise = Noise(seed, numbers, old.dtype)
            new = self.redraw(noise, inputs.alpha, sums, options, old, inputs.free)
            # The barrier keeps the draw out of the in-place write, where it is slower.
            new = lax.optimization_barrier(new)
            return lax.dynamic_update_slice_in_dim(state, new, first_cell, axis=1)

        state = lax.fori_loop(0, n_blocks, update, self.state)
        return dataclasses.replace(self, state=state)

    def _block_sums(
        self, inputs: _BlockInputs, state: Array, shape: Shape
    ) -> dict[int, Numeric]:
        """Σⱼ βᵢⱼ S(xⱼ) for one block, whose shape is (groups, cells, lanes)."""
        table = inputs.table
        # The barrier has the values gathered once, and not once for each statistic.
        values = lax.optimization_barrier(_gather(state, table.cells))
        sums = self.neighbour_sums(
            (_along_cells(_index_arrays(table.link, slot)), values[:, slot])
            for slot in range(len(table.cells))
        )
        spill = inputs.spill
        if spill.cells.size:
            spilled = (_along_cells(spill.link), _gather(state, spill.cells))
            for u, products in self.neighbour_sums([spilled]).items():
                owners = jnp.zeros(shape, state.dtype).at[:, inputs.spill_owners]
                accumulate(sums, u, owners.add(products, mode="promise_in_bounds"))
        return sums


def _table_entries(
    schedule: Schedule, n_edges: int
) -> Int[Array, "blocks width cells"]:
    """The schedule's entries for each cell's first neighbours, padded with −1."""
    starts = jnp.append(schedule.starts, 2 * n_edges)
    first = starts[schedule.blocks][:, None]
    end = starts[schedule.blocks + 1][:, None]
    entries = first + jnp.arange(schedule.width, dtype=first.dtype)[None, :, None]
    return jnp.where(entries < end, entries, -1)


def _on_entries(
    links: EdgeLinks, symmetric: bool, n_edges: int, numbers: Int[Array, "..."]
) -> Link:
    """The link that each of the schedule's entries sees, given `Schedule.links`."""
    from_head, from_tail = links

    def gathered(at_heads: Numeric, at_tails: Numeric) -> Array:
        # Number e is edge e seen from its head, and e + n_edges from its tail.
        ends = [jnp.broadcast_to(end, n_edges) for end in (at_heads, at_tails)]
        return jnp.concatenate(ends)[numbers]

    beta: Matrix = {}
    for uv in sorted(from_head.beta.keys() | from_tail.beta.keys()):
        beta[uv] = from_head.beta.get(uv, 0)
        if not symmetric or jnp.ndim(beta[uv]):
            beta[uv] = gathered(beta[uv], from_tail.beta.get(uv, 0))
    return Link(beta, jax.tree.map(gathered, from_head.lookup, from_tail.lookup))


def _index_arrays(tree: Tree, index: Array | int | tuple[slice | None, ...]) -> Tree:
    """Index every array in a tree, and leave the scalars, which all sites share."""
    indexed: Tree = jax.tree.map(lambda leaf: leaf[index] if leaf.ndim else leaf, tree)
    return indexed


def _along_cells(tree: Tree) -> Tree:
    """Give vectors over cells the axes (groups, cells, lanes)."""
    return _index_arrays(tree, (None, slice(None), None))


def _gather(state: Array, cells: Int[Array, "..."]) -> Array:
    return state.at[:, cells].get(mode="promise_in_bounds", wrap_negative_indices=False)
