"""Gibbs sampling on several devices, split by chains or by the rows of a lattice.

Each device holds ordinary Gibbs chains. Outside `shard_map`, their arrays are stacked
along a new first axis with one entry for each device.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Real

from mixedstate.arrays import AnyArray, Numeric, Shape
from mixedstate.errors import DataError, ModelError
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.sampling.chains import AbstractChains
from mixedstate.inference.sampling.gibbs import Gibbs, GibbsChains
from mixedstate.inference.sampling.layout import Placement, along_axis
from mixedstate.inference.sampling.planes import Planes
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold


class ShardedChains(AbstractChains):
    """Chains that are split among the devices of a mesh.

    Attributes:
        local: Each device's own chains, stacked.
        total: The number of chains, or of rows, that is split.
        per_device: How many of them each device owns. The last may own padding.
        halo: How many rows each device copies from either neighbour, or None if the
            split is by chains.
    """

    model: AutoModel
    local: GibbsChains
    mesh: Mesh = eqx.field(static=True)
    total: int = eqx.field(static=True)
    per_device: int = eqx.field(static=True)
    halo: int | None = eqx.field(static=True)

    def fields(self) -> Float[Array, "chains *field"]:
        axis = 0 if self.halo is None else 1
        first = self.halo or 0

        def owned(stacked: GibbsChains) -> Array:
            fields = _unstacked(stacked).fields()
            return lax.slice_in_dim(fields, first, first + self.per_device, axis=axis)

        padded = _on_each_device(self.mesh, owned, [0], axis)(self.local)
        # Under explicit sharding, a split axis could not be cut, nor rolled later on.
        padded = _placed(self.mesh, padded, None)
        return lax.slice_in_dim(padded, 0, self.total, axis=axis)

    def sweep(self, seed: Words) -> "ShardedChains":
        return self.advance(seed, 1)

    def advance(self, seed: Words, sweeps: Numeric) -> "ShardedChains":
        def run(stacked: GibbsChains, seed: Words, sweeps: Array) -> GibbsChains:
            placement = self._placement()

            def one_sweep(i: Array, chains: GibbsChains) -> GibbsChains:
                swept = chains.sweep(fold(seed, i), placement=placement)
                return self._exchange_halos(swept)

            return _stacked(lax.fori_loop(0, sweeps, one_sweep, _unstacked(stacked)))

        run_everywhere = _on_each_device(self.mesh, run, [0, None, None])
        local = run_everywhere(self.local, seed, jnp.asarray(sweeps))
        return dataclasses.replace(self, local=local)

    def _placement(self) -> Placement:
        """Where the current device's part lies in the whole run."""
        first = lax.axis_index(_axes()) * self.per_device
        if self.halo is None:
            return Placement(first_chain=first)
        return Placement(first_row=first - self.halo, total_rows=self.total)

    def _exchange_halos(self, chains: GibbsChains) -> GibbsChains:
        """Copy each halo afresh from the device that owns its rows.

        A sweep spoils a halo from the outside in, and stops short of the owned rows.
        """
        if not self.halo:
            return chains
        layout = chains.layout
        assert isinstance(layout, Planes)
        geometry = layout.geometry
        # A plane's rows are its border, a halo, the owned rows, a halo and its border.
        border = geometry.halo[0]
        width = self.halo // geometry.period[0]

        def exchange(plane: Array) -> Array:
            end = plane.shape[1] - border
            top = slice(border, border + width)
            bottom = slice(end - width, end)
            owned = plane[:, top.stop : bottom.start]
            above, below = _rows_from_neighbours(owned, 1, width)
            if not geometry.periodic:
                # Beyond a free boundary the halo is absent, and stays so.
                device = lax.axis_index(_axes())
                above = jnp.where(device == 0, plane[:, top], above)
                below = jnp.where(device == self.mesh.size - 1, plane[:, bottom], below)
            return plane.at[:, top].set(above).at[:, bottom].set(below)

        planes = jax.tree.map(exchange, layout.planes)
        layout = dataclasses.replace(layout, planes=planes)
        return dataclasses.replace(chains, layout=layout)


@dataclasses.dataclass(frozen=True)
class Sharded:
    """Runs a Gibbs engine across a mesh. The draws equal one device's, up to rounding.

    Args:
        mesh: The devices, which may belong to several processes.
        over: "chains" gives each device some of the chains. "rows" gives each a slab of
            a lattice, with a halo that is exchanged once a sweep. By default the chains
            are split if they divide evenly.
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
        self,
        model: AutoModel,
        fields: Real[AnyArray, "chains *field"],
        free: Bool[AnyArray, "#chains *sites"] | None,
    ) -> ShardedChains:
        """Chains that begin at `fields`, and change only where `free` is true."""
        if self.over not in ("chains", "rows", None):
            raise DataError(f"over must be 'chains' or 'rows', not {self.over!r}")
        mesh = self.mesh
        if jax.sharding.get_abstract_mesh().empty:
            # Outside `jax.set_mesh`, axes must be left to the compiler to place.
            mesh = Mesh(mesh.devices.ravel(), ("shards",))
        by_rows = self.over == "rows"
        if self.over is None:
            chains_divide = len(fields) % mesh.size == 0
            by_rows = isinstance(model.graph, Lattice) and not chains_divide
        if by_rows:
            return _split_rows(self.gibbs, mesh, model, fields, free)
        return _split_chains(self.gibbs, mesh, model, fields, free)


def _split_chains(
    gibbs: Gibbs, mesh: Mesh, model: AutoModel, fields: AnyArray, free: AnyArray | None
) -> ShardedChains:
    """Give each device as many chains, by padding with copies of the first."""
    n_chains = len(fields)
    per_device = math.ceil(n_chains / mesh.size)

    def padded(array: AnyArray) -> Array:
        copies = jnp.repeat(array[:1], per_device * mesh.size - n_chains, axis=0)
        return jnp.concatenate([array, copies])

    def start(model: AutoModel, fields: Array, free: Array | None) -> GibbsChains:
        return _stacked(gibbs.start(model, fields, free))

    free_axis = None
    if free is not None and len(free) > 1:
        free = padded(free)
        free_axis = 0
    start_everywhere = _on_each_device(mesh, start, [None, 0, free_axis])
    local = start_everywhere(model, padded(fields), free)
    return ShardedChains(model, local, mesh, n_chains, per_device, None)


def _split_rows(
    gibbs: Gibbs, mesh: Mesh, model: AutoModel, fields: AnyArray, free: AnyArray | None
) -> ShardedChains:
    """Give each device a slab of rows, with a halo above and below."""
    lattice = model.graph
    if not isinstance(lattice, Lattice):
        raise ModelError(
            "only a lattice can be sharded by rows; shard a Graph by chains"
        )
    shape = fields.shape[1 : 1 + lattice.ndim]
    n_rows = shape[0]
    per_device, halo = _slab_and_halo(lattice, shape, mesh.size)

    # A model's arrays end with the axes of the sites, and its scalars have no rows.
    # The fields and the free sites have their rows after the axis of chains.
    leaves, structure = jax.tree.flatten((model, fields, free))
    row_axes: list[int | None] = [1] * len(leaves)
    for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(model)):
        n_axes = jnp.ndim(leaf)
        if path[-1] == jax.tree_util.GetAttrKey("table"):
            n_axes -= 2  # Those of the labels come last.
        row_axes[i] = n_axes - lattice.ndim if n_axes else None

    def start(*owned: Array) -> GibbsChains:
        slabs = map(functools.partial(_with_halo, halo), owned, row_axes)
        slab_model, slab_fields, slab_free = jax.tree.unflatten(structure, slabs)
        if not lattice.periodic:
            # Rows of the halo or the padding that lie beyond the lattice are absent.
            first_row = lax.axis_index(_axes()) * per_device - halo
            rows = first_row + lax.iota(jnp.int32, per_device + 2 * halo)
            inside = ((rows >= 0) & (rows < n_rows)).reshape(along_axis(0, len(shape)))
            mask = jnp.broadcast_to(inside, (len(rows), *shape[1:]))
            if slab_model.graph.mask is not None:
                mask &= slab_model.graph.mask
            slab_model = slab_model.on(Lattice(lattice.offsets, mask=mask))
        return _stacked(gibbs.start(slab_model, slab_fields, slab_free))

    n_extra_rows = per_device * mesh.size - n_rows
    padded = map(functools.partial(_pad_rows, n_extra_rows), leaves, row_axes)
    local = _on_each_device(mesh, start, row_axes)(*padded)
    return ShardedChains(model, local, mesh, n_rows, per_device, halo)


def _slab_and_halo(lattice: Lattice, shape: Shape, n_devices: int) -> tuple[int, int]:
    """How many rows each device owns, and how many it copies from either neighbour."""
    n_rows = shape[0]
    reach = lattice.reach[0]
    # Both are multiples of every possible period, so all slabs start on one colour.
    unit = math.lcm(*range(1, reach + 2))
    per_device = unit * math.ceil(n_rows / (n_devices * unit))
    # The update of each colour carries stale values inward by one edge.
    n_colours = len(lattice.colour_blocks(shape))
    halo = unit * math.ceil(n_colours * reach / unit)

    needs_padding = per_device * n_devices != n_rows
    if per_device < halo or (lattice.periodic and needs_padding):
        need = f"at least {halo * n_devices}"
        if lattice.periodic:
            need += f", in a multiple of {unit * n_devices}"
        raise DataError(
            f"to share this lattice among {n_devices} devices its rows must be {need}, "
            f"not {n_rows}"
        )
    return per_device, halo


def _pad_rows(n_extra_rows: int, leaf: Numeric, axis: int | None) -> Numeric:
    """Repeat the last row of an array that has rows, so that all values stay valid."""
    if axis is None:
        return leaf
    widths = [(0, 0)] * jnp.ndim(leaf)
    widths[axis] = (0, n_extra_rows)
    return jnp.pad(leaf, widths, "edge")


def _with_halo(width: int, owned: Array, axis: int | None) -> Array:
    """Add the neighbouring devices' nearest rows to an array that has rows."""
    if axis is None:
        return owned
    above, below = _rows_from_neighbours(owned, axis, width)
    return jnp.concatenate([above, owned, below], axis)


def _rows_from_neighbours(owned: Array, axis: int, width: int) -> tuple[Array, Array]:
    """The last rows of the slab above and the first of the slab below, on a ring."""
    n_devices = lax.axis_size(_axes())
    n_rows = owned.shape[axis]
    first_rows = lax.slice_in_dim(owned, 0, width, axis=axis)
    last_rows = lax.slice_in_dim(owned, n_rows - width, n_rows, axis=axis)
    downward = [(device, (device + 1) % n_devices) for device in range(n_devices)]
    upward = [(device, (device - 1) % n_devices) for device in range(n_devices)]
    above = lax.ppermute(last_rows, _axes(), downward)
    below = lax.ppermute(first_rows, _axes(), upward)
    return above, below


def _axes() -> tuple[str, ...]:
    """Within `shard_map`, the mesh's axes, which count the devices as one."""
    return tuple(jax.sharding.get_abstract_mesh().axis_names)


def _split(mesh: Mesh, axis: int | None) -> PartitionSpec:
    """The partition of an array along one axis, or along none."""
    if axis is None:
        return PartitionSpec()
    return PartitionSpec(*[None] * axis, mesh.axis_names)


def _placed(mesh: Mesh, tree: Any, axis: int | None) -> Any:
    """Arrays split along an axis, if the mesh is one on which that must be stated."""
    if not mesh.explicit_axes:
        return tree
    return jax.sharding.reshard(tree, _split(mesh, axis))


def _on_each_device(
    mesh: Mesh,
    function: Callable[..., Any],
    in_axes: list[int | None],
    out_axis: int = 0,
) -> Callable[..., Any]:
    """Apply a function to each device's part, and join the results along an axis."""
    mapped = jax.shard_map(
        function,
        mesh=mesh,
        in_specs=tuple(_split(mesh, axis) for axis in in_axes),
        out_specs=_split(mesh, out_axis),
        check_vma=False,
    )

    def apply(*arguments: Any) -> Any:
        return mapped(*map(functools.partial(_placed, mesh), arguments, in_axes))

    return apply


def _stacked(chains: GibbsChains) -> GibbsChains:
    stacked: GibbsChains = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], chains)
    return stacked


def _unstacked(stacked: GibbsChains) -> GibbsChains:
    chains: GibbsChains = jax.tree.map(lambda leaf: leaf[0], stacked)
    return chains
