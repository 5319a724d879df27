"""Gibbs sampling on several devices."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from mixedstate.arrays import Numeric
from mixedstate.errors import DataError, ModelError
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.sampling.chains import AbstractChains
from mixedstate.inference.sampling.gibbs import Gibbs, GibbsChains
from mixedstate.inference.sampling.layout import Place
from mixedstate.inference.sampling.planes import Planes
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold

_AXIS = "shards"


@dataclasses.dataclass(frozen=True)
class Sharded:
    """Runs a Gibbs engine across a mesh. The draws equal one device's, up to rounding.

    Args:
        mesh: The devices, which may belong to several processes.
        over: "chains" gives each device some of the chains. "rows" gives each a slab of a lattice, with
            a halo that is exchanged once a sweep. By default, chains if they divide evenly.
        gibbs: The engine that each device runs.
    """

    mesh: Mesh
    over: Literal["chains", "rows"] | None = None
    gibbs: Gibbs = dataclasses.field(default_factory=Gibbs)
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    @property
    def dtype(self) -> str:
        """The precision."""
        return self.gibbs.dtype

    def start(
        self, model: AutoModel, fields: Array, free: Array | None
    ) -> "ShardedChains":
        """Chains that begin at `fields` and change only where `free` is true."""
        if self.over not in ("chains", "rows", None):
            raise DataError(f"over must be 'chains' or 'rows', not {self.over!r}")
        mesh, count = Mesh(self.mesh.devices.ravel(), (_AXIS,)), self.mesh.size
        by_rows = self.over == "rows" or (
            self.over is None
            and len(fields) % count
            and isinstance(model.graph, Lattice)
        )
        if by_rows:
            return _by_rows(self.gibbs, mesh, model, fields, free)
        extra = -len(fields) % count
        per_chain = free is not None and len(free) > 1

        def padded(array: Array) -> Array:
            return jnp.concatenate([array, jnp.repeat(array[:1], extra, axis=0)])

        specs = (
            PartitionSpec(),
            PartitionSpec(_AXIS),
            PartitionSpec(_AXIS if per_chain else None),
        )
        arguments = (
            model,
            padded(fields),
            padded(free) if free is not None and per_chain else free,
        )
        local = _each(mesh, lambda *local: _stacked(self.gibbs.start(*local)), specs)(
            *arguments
        )
        return ShardedChains(
            model, local, mesh, len(fields), (len(fields) + extra) // count, None
        )


class ShardedChains(AbstractChains):
    """Each device's own chains, stacked. Each holds `share` of the `total` chains, or of the rows if `halo` is set."""

    model: AutoModel
    local: GibbsChains
    mesh: Mesh = eqx.field(static=True)
    total: int = eqx.field(static=True)
    share: int = eqx.field(static=True)
    halo: int | None = eqx.field(static=True)

    def fields(self) -> Array:
        axis, skip = int(self.halo is not None), self.halo or 0

        def own(stacked: GibbsChains) -> Array:
            return lax.slice_in_dim(
                _unstacked(stacked).fields(), skip, skip + self.share, axis=axis
            )

        whole = _each(
            self.mesh, own, PartitionSpec(_AXIS), PartitionSpec(*[None] * axis, _AXIS)
        )(self.local)
        return lax.slice_in_dim(whole, 0, self.total, axis=axis)

    def sweep(self, seed: Words) -> Self:
        return self.advance(seed, 1)

    def advance(self, seed: Words, sweeps: Numeric) -> Self:
        def run(stacked: GibbsChains, seed: Words, sweeps: Array) -> GibbsChains:
            first = lax.axis_index(_AXIS) * self.share
            place = (
                Place(first)
                if self.halo is None
                else Place(0, first - self.halo, self.total)
            )

            def sweep(i: Array, chains: GibbsChains) -> GibbsChains:
                return self._exchanged(chains.sweep(fold(seed, i), place=place))

            return _stacked(lax.fori_loop(0, sweeps, sweep, _unstacked(stacked)))

        specs = PartitionSpec(_AXIS), PartitionSpec(), PartitionSpec()
        return dataclasses.replace(
            self,
            local=_each(self.mesh, run, specs)(self.local, seed, jnp.asarray(sweeps)),
        )

    def _exchanged(self, chains: GibbsChains) -> GibbsChains:
        """Refresh the halos. A sweep spoils them from the outside in, but stops short of a slab's own rows."""
        if not self.halo:
            return chains
        layout = chains.layout
        assert isinstance(layout, Planes)
        border, width = layout.geometry.halo[0], self.halo // layout.geometry.period[0]

        def refresh(plane: Array) -> Array:
            end = plane.shape[1] - border
            above, below = _from_neighbours(
                plane[:, border + width : end - width], 1, width
            )
            if (
                not layout.geometry.periodic
            ):  # beyond a free boundary the halo is absent, and stays so
                above = jnp.where(
                    lax.axis_index(_AXIS) == 0, plane[:, border : border + width], above
                )
                below = jnp.where(
                    lax.axis_index(_AXIS) == self.mesh.size - 1,
                    plane[:, end - width : end],
                    below,
                )
            return (
                plane.at[:, border : border + width]
                .set(above)
                .at[:, end - width : end]
                .set(below)
            )

        return dataclasses.replace(
            chains,
            layout=dataclasses.replace(
                layout, planes=jax.tree.map(refresh, layout.planes)
            ),
        )


def _by_rows(
    gibbs: Gibbs, mesh: Mesh, model: AutoModel, fields: Array, free: Array | None
) -> ShardedChains:
    if not isinstance(lattice := model.graph, Lattice):
        raise ModelError(
            "only a lattice can be sharded by rows; shard a Graph by chains"
        )
    shape = fields.shape[1 : 1 + lattice.ndim]
    rows, unit = (
        shape[0],
        math.lcm(*range(1, lattice.reach[0] + 2)),
    )  # slabs must start on the same colour
    share = -(-rows // (mesh.size * unit)) * unit
    halo = -(-len(lattice.colour_blocks(shape)) * lattice.reach[0] // unit) * unit
    if share < halo or (lattice.periodic and share * mesh.size != rows):
        need = f"at least {halo * mesh.size}" + (
            f", in a multiple of {unit * mesh.size}" if lattice.periodic else ""
        )
        raise DataError(
            f"to share this lattice among {mesh.size} devices its rows must be {need}, not {rows}"
        )
    # Every array with sites, and which of its axes is the rows.
    leaves, structure = jax.tree.flatten((model, fields, free))
    axes = [
        jnp.ndim(leaf) - lattice.ndim if jnp.ndim(leaf) else None
        for leaf in jax.tree.leaves(model)
    ]
    axes += [1] * (len(leaves) - len(axes))

    def extended(leaf: Array, axis: int) -> Array:
        return jnp.pad(
            leaf,
            [
                (0, share * mesh.size - rows if a == axis else 0)
                for a in range(leaf.ndim)
            ],
            "edge",
        )

    def start(*local: Array) -> GibbsChains:
        slabs = [
            leaf if axis is None else _with_halo(leaf, axis, halo)
            for leaf, axis in zip(local, axes)
        ]
        own_model, own_fields, own_free = jax.tree.unflatten(structure, slabs)
        if not lattice.periodic:
            row = lax.axis_index(_AXIS) * share - halo + jnp.arange(share + 2 * halo)
            exists = jnp.broadcast_to(
                ((row >= 0) & (row < rows)).reshape(-1, *[1] * (lattice.ndim - 1)),
                (len(row), *shape[1:]),
            )
            mask = (
                exists
                if own_model.graph.mask is None
                else exists & own_model.graph.mask
            )
            own_model = own_model.on(Lattice(lattice.offsets, mask=mask))
        return _stacked(gibbs.start(own_model, own_fields, own_free))

    specs = tuple(
        PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, _AXIS)
        for axis in axes
    )
    local = _each(mesh, start, specs)(
        *(
            leaf if axis is None else extended(leaf, axis)
            for leaf, axis in zip(leaves, axes)
        )
    )
    return ShardedChains(model, local, mesh, rows, share, halo)


def _from_neighbours(own: Array, axis: int, width: int) -> tuple[Array, Array]:
    """The last rows of the slab above, and the first of the slab below, around a ring."""
    count, n = lax.axis_size(_AXIS), own.shape[axis]
    edges = (
        (lax.slice_in_dim(own, n - width, n, axis=axis), 1),
        (lax.slice_in_dim(own, 0, width, axis=axis), -1),
    )
    above, below = (
        lax.ppermute(rows, _AXIS, [(d, (d + step) % count) for d in range(count)])
        for rows, step in edges
    )
    return above, below


def _with_halo(own: Array, axis: int, width: int) -> Array:
    above, below = _from_neighbours(own, axis, width)
    return jnp.concatenate([above, own, below], axis)


def _each(
    mesh: Mesh, function: Callable[..., Any], inputs: Any, outputs: Any = None
) -> Callable[..., Any]:
    return jax.shard_map(
        function,
        mesh=mesh,
        in_specs=inputs,
        out_specs=outputs or PartitionSpec(_AXIS),
        check_vma=False,
    )


def _stacked(chains: GibbsChains) -> GibbsChains:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], chains)  # type: ignore[no-any-return]


def _unstacked(stacked: GibbsChains) -> GibbsChains:
    return jax.tree.map(lambda leaf: leaf[0], stacked)  # type: ignore[no-any-return]
