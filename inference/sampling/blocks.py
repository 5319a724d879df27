"""Sparse graphs as equal blocks of one colour, each with a table of its neighbours."""

import dataclasses
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from mixedstate.arrays import Numeric, Shape
from mixedstate.families.base import AbstractFamily
from mixedstate.graphs.graph import Graph
from mixedstate.inference.sampling.layout import (
    AbstractLayout,
    Adjustment,
    site_numbers,
)
from mixedstate.noise import Words
from mixedstate.terms import Matrix, NaturalParameters, accumulate


class _Rows(eqx.Module):
    """Everything that the update of each block reads, stacked along the first axis."""

    alpha: dict[int, Numeric]
    free: Array | None
    neighbours: Array
    beta: Matrix
    spilled: Array
    spilled_beta: Matrix
    spilled_lanes: Array


class Blocks(AbstractLayout):
    """A graph's fields in block order, followed by one vacant cell that stands for no neighbour."""

    family: AbstractFamily
    shape: Shape = eqx.field(static=True)
    state: Array
    sites: Array
    positions: Array
    rows: _Rows

    @classmethod
    def of(
        cls,
        family: AbstractFamily,
        graph: Graph,
        natural: NaturalParameters,
        symmetric: bool,
        fields: Array,
        free: Array | None,
    ) -> "Blocks":
        """Lay out fields and free sites that have axes (groups, sites, lanes, ...)."""
        plan = jax.tree.map(jnp.asarray, graph.schedule)
        n, edges, blocks = graph.n_sites, len(graph.heads), plan.blocks
        sites = blocks.ravel()
        positions = (
            jnp.zeros(n + 1, jnp.int32)
            .at[sites]
            .set(jnp.arange(len(sites), dtype=jnp.int32))
        )
        starts = jnp.append(plan.starts, 2 * edges)
        entries = starts[blocks][:, None] + jnp.arange(plan.width)[:, None]
        entries = jnp.where(entries < starts[blocks + 1][:, None], entries, -1)

        def table(entries: Array) -> tuple[Array, Matrix]:
            if not entries.size:
                return entries, {}
            neighbours = jnp.where(
                entries < 0, len(sites), positions[plan.others[entries]]
            )
            (matrix,) = natural.beta
            links, beta = plan.links[entries], {}
            for u, v in sorted(matrix.keys() | {(v, u) for u, v in matrix}):
                sides = matrix.get((u, v), 0), matrix.get((v, u), 0)
                if symmetric and not jnp.ndim(sides[0]):
                    beta[u, v] = sides[0]
                else:
                    beta[u, v] = jnp.concatenate(
                        [jnp.broadcast_to(side, edges) for side in sides]
                    )[links]
            return neighbours, beta

        # Padding cells repeat the last site's α, so that what they draw is valid; nothing reads them.
        last = jnp.minimum(blocks, n - 1)
        alpha = {u: a[last] if a.ndim else a for u, a in natural.alpha.items()}
        frees = None if free is None else free[:, last].swapaxes(0, 1)
        rows = _Rows(
            alpha, frees, *table(entries), *table(plan.spill), plan.spill_lanes
        )
        return cls(family, graph.shape, fields, sites, positions[:n], rows).written(
            fields
        )

    def written(self, fields: Array) -> Self:
        order = jnp.append(self.sites, self.shape[0])
        return dataclasses.replace(
            self, state=jnp.take(fields, order, axis=1, fill_value=self.family.vacant)
        )

    def read(self) -> Array:
        return _gather(self.state, self.positions)

    def sweep(self, seed: Words, adjustment: Adjustment) -> Self:
        count, _, size = self.rows.neighbours.shape

        def spread(tree: Numeric, slot: int | slice = slice(None)) -> Numeric:
            return jax.tree.map(lambda a: a[slot][None, :, None] if a.ndim else a, tree)

        def draw(b: Array, state: Array) -> Array:
            row: _Rows = jax.tree.map(lambda a: a[b] if a.ndim else a, self.rows)
            old = lax.dynamic_slice_in_dim(state, b * size, size, axis=1)
            cells = b * size + lax.iota(jnp.int32, size)
            numbers = site_numbers(
                old.shape[:3], [cells], (count * size,), adjustment.place.chain
            )
            around = lax.optimization_barrier(_gather(state, row.neighbours))
            pull = self.pull(
                (spread(row.beta, k), around[:, k]) for k in range(len(row.neighbours))
            )
            if row.spilled.size:
                for u, part in self.pull(
                    [(spread(row.spilled_beta), _gather(state, row.spilled))]
                ).items():
                    total = jnp.zeros(numbers.shape, state.dtype)
                    accumulate(
                        pull,
                        u,
                        total.at[:, row.spilled_lanes].add(
                            part, mode="promise_in_bounds"
                        ),
                    )
            return self.redraw(
                seed, numbers, spread(row.alpha), pull, adjustment, old, row.free
            )

        def update(b: Array, state: Array) -> Array:
            new = lax.optimization_barrier(draw(b, state))
            return lax.dynamic_update_slice_in_dim(state, new, b * size, axis=1)

        return dataclasses.replace(
            self, state=lax.fori_loop(0, count, update, self.state)
        )


def _gather(state: Array, cells: Array) -> Array:
    return state.at[:, cells].get(mode="promise_in_bounds", wrap_negative_indices=False)
