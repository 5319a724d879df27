"""Whether a Gaussian precision matrix is positive definite.

It is, exactly when Σᵢ yᵢᵀ Bᵢ yᵢ > Σᵢⱼ yᵢᵀ Hᵢⱼ yⱼ for every field y. The functions here
find the few fields on which that comes closest to failing, and return both sides for
each. With those fields held constant, both sides are linear in B and H.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Inexact, Integer

from mixedstate import control
from mixedstate.arrays import AnyArray, Host, Numeric, Shape, is_traced, namespace
from mixedstate.graphs.base import AbstractGraph
from mixedstate.graphs.lattice import Lattice
from mixedstate.integrability.eigenvectors import (
    DENSE_SITES,
    Entries,
    least_eigenvectors,
)

TORUS_SITES = 2**16
"""The most sites of a torus whose own frequencies are listed."""
_TEST_FIELDS = 12
_GRID_POINTS = 2**12
_REFINEMENTS = 7  # each divides the spacing of the frequencies by three

Sides = tuple[Float[AnyArray, " fields"], Float[AnyArray, " fields"]]


class EdgeList(NamedTuple):
    """The sites at the ends of every edge, and which entries are edges at all."""

    heads: Integer[AnyArray, "classes edges"]
    tails: Integer[AnyArray, "classes edges"]
    exist: Bool[AnyArray, "classes edges"]

    @classmethod
    def of(cls, graph: AbstractGraph, shape: Shape) -> "EdgeList":
        """The edges of a graph, which may be traced."""
        xp = namespace(graph)
        # Sites count from 1, so that 0 stands for beyond the boundary, or absent.
        numbers = xp.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)
        if graph.mask is not None:
            numbers = xp.where(graph.mask, numbers, 0)
        ends = [graph.ends(k, numbers) for k in range(len(graph.classes))]
        heads = xp.stack([xp.ravel(head) for head, _ in ends])
        tails = xp.stack([xp.ravel(tail) for _, tail in ends])
        exist = (heads > 0) & (tails > 0)
        return cls(xp.maximum(heads - 1, 0), xp.maximum(tails - 1, 0), exist)


class QuadraticForm(NamedTuple):
    """The blocks B and H, for values that have `dim` coordinates."""

    diagonal: Float[AnyArray, "dim dim #sites"]
    couplings: Float[AnyArray, "dim dim classes #edges"]

    @classmethod
    def of(
        cls, diagonal: list[list[AnyArray]], couplings: list[list[AnyArray]]
    ) -> "QuadraticForm":
        """From each entry of the blocks."""
        return cls(_stacked(diagonal), _stacked(couplings))

    def tightened(self, margin: float) -> "QuadraticForm":
        """A constant copy whose diagonal has lost the share `margin`."""
        tight = QuadraticForm((1 - margin) * self.diagonal, self.couplings)
        return control.without_gradient(tight)


def _stacked(blocks: list[list[AnyArray]]) -> AnyArray:
    xp = namespace(blocks)
    entries = xp.broadcast_arrays(*(entry for row in blocks for entry in row))
    stacked: AnyArray = xp.stack(entries)
    return stacked.reshape(len(blocks), len(blocks), *entries[0].shape)


def suits_torus(form: QuadraticForm, graph: AbstractGraph, shape: Shape | None) -> bool:
    """Whether the form is the same throughout a torus, whose waves can be listed."""
    if not isinstance(graph, Lattice) or not graph.periodic or shape is None:
        return False
    uniform = form.diagonal.shape[-1] == form.couplings.shape[-1] == 1
    return uniform and graph.mask is None and math.prod(shape) <= TORUS_SITES


def on_waves(
    form: QuadraticForm, lattice: Lattice, margin: float, torus: Shape | None = None
) -> Sides:
    """Both sides on the worst plane waves: those of a torus, or else of any lattice."""
    xp = namespace(form)
    offsets = np.array(lattice.offsets, float)
    tight = form.tightened(margin)
    frequencies = _worst_frequencies(tight, lattice, torus)
    phases = frequencies @ offsets.T
    diagonal = form.diagonal[..., 0]
    couplings = form.couplings[..., 0]
    if len(diagonal) == 1:
        load = xp.cos(phases) @ couplings[0, 0]
        return xp.broadcast_to(diagonal[0, 0], load.shape), load

    vectors = xp.linalg.eigh(_symbol(tight, phases))[1][..., 0]
    products = vectors.conj()[:, :, None] * vectors[:, None, :]
    shifted = products[..., None] * _rotations(phases)[:, None, None]
    bound = xp.einsum("fab,ab->f", products.real, diagonal)
    load = xp.einsum("fabk,abk->f", shifted.real, couplings)
    return bound, load


def _rotations(phases: AnyArray) -> Inexact[AnyArray, "..."]:
    """exp(i·phase)."""
    complex_type = np.result_type(phases.dtype, np.complex64)
    rotations: AnyArray = namespace(phases).exp(1j * phases.astype(complex_type))
    return rotations


def _symbol(
    form: QuadraticForm, phases: Float[AnyArray, "waves classes"]
) -> Inexact[AnyArray, "waves dim dim"]:
    """The Hermitian matrix by which the form acts on each plane wave."""
    xp = namespace(form, phases)
    rotations = _rotations(xp.asarray(phases))
    couplings = form.couplings[..., 0].astype(rotations.dtype)
    pull = xp.einsum("abk,wk->wab", couplings, rotations)
    diagonal = form.diagonal[None, ..., 0].astype(rotations.dtype)
    symbol: AnyArray = diagonal - (pull + pull.conj().swapaxes(1, 2)) / 2
    return symbol


def _least_eigenvalue(
    form: QuadraticForm, phases: Float[AnyArray, "waves classes"]
) -> Float[AnyArray, " waves"]:
    if len(form.diagonal) == 1:
        # The cosines of a fixed grid are NumPy constants, even while tracing.
        cosines = namespace(phases).cos(phases)
        lowest = form.diagonal[0, 0, 0] - cosines @ form.couplings[0, 0, :, 0]
    else:
        lowest = namespace(form).linalg.eigvalsh(_symbol(form, phases))[:, 0]
    least: AnyArray = lowest
    return least


def _grid(axes: list[Host]) -> Float[Host, "points axes"]:
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    return points.reshape(-1, len(axes))


def _worst_frequencies(
    form: QuadraticForm, lattice: Lattice, torus: Shape | None
) -> Float[AnyArray, "fields axes"]:
    """The deepest local minima of the least eigenvalue over the frequencies."""
    xp = namespace(form)
    offsets = np.array(lattice.offsets, float)
    if torus is None:
        least_side = max(int(_GRID_POINTS ** (1 / lattice.ndim)) // 4, 8)
        sides = tuple(max(least_side, 8 * r) if r else 1 for r in lattice.reach)
    else:
        sides = torus
    grid = _grid([2 * np.pi * np.arange(n) / n for n in sides])
    count = min(_TEST_FIELDS, len(grid))

    def search() -> AnyArray:
        values = _least_eigenvalue(form, grid @ offsets.T).reshape(sides)
        is_minimum = xp.ones(sides, bool)
        for axis in range(lattice.ndim):
            is_minimum &= values <= xp.roll(values, 1, axis)
            is_minimum &= values <= xp.roll(values, -1, axis)
        depths = xp.where(is_minimum, values, np.inf).ravel()
        deepest: AnyArray
        if xp is np:
            deepest = np.argsort(depths)[:count]
        else:
            deepest = jax.lax.top_k(-depths, count)[1]
        frequencies: AnyArray = xp.asarray(grid)[deepest]
        if torus is not None:
            return frequencies
        return _refined(form, offsets, frequencies, 2 * np.pi / np.array(sides))

    if len(form.diagonal) > 1:
        return search()
    # A dominant diagonal is enough at every frequency, so any will do.
    dominant = form.diagonal.sum() > xp.abs(form.couplings).sum()
    return control.cond(dominant, lambda: xp.asarray(grid[:count]), search)


def _refined(
    form: QuadraticForm,
    offsets: Float[Host, "classes axes"],
    frequencies: Float[AnyArray, "fields axes"],
    spacing: Float[Host, " axes"],
) -> Float[AnyArray, "fields axes"]:
    """Close in on each minimum, by searching ever finer grids around it."""
    xp = namespace(form)
    around = xp.asarray(_grid([step * np.linspace(-1, 1, 5) for step in spacing]))

    def refine(
        _: Numeric, state: tuple[AnyArray, AnyArray]
    ) -> tuple[AnyArray, AnyArray]:
        centres, moves = state
        candidates = centres[:, None] + moves[None]
        phases = candidates.reshape(-1, len(spacing)) @ offsets.T
        values = _least_eigenvalue(form, phases).reshape(len(centres), -1)
        return centres + moves[values.argmin(1)], moves / 3

    return control.for_loop(_REFINEMENTS, refine, (frequencies, around))[0]


def on_eigenvectors(
    form: QuadraticForm, edges: EdgeList, n_sites: int, margin: float
) -> Sides:
    """Both sides on the eigenvectors of the whole matrix with the least eigenvalues."""
    xp = namespace(form, edges)
    dim = len(form.diagonal)
    form = QuadraticForm(
        xp.broadcast_to(form.diagonal, (dim, dim, n_sites)),
        xp.where(edges.exist[None, None], form.couplings, 0),
    )
    tight = form.tightened(margin)
    if is_traced((form, edges)):
        # SciPy finds them. Both sides are stationary at an eigenvector, so float32,
        # which a callback takes under either setting of x64, is precise enough.
        size = xp.abs(tight.diagonal).max()
        single = jax.tree.map(lambda block: (block / size).astype(np.float32), tight)
        fields = jax.pure_callback(
            lambda *arguments: _worst_fields(*arguments).astype(np.float32),
            jax.ShapeDtypeStruct((_n_fields(n_sites, dim), dim, n_sites), np.float32),
            single,
            edges,
            vmap_method="sequential",
        ).astype(form.diagonal.dtype)
    else:
        fields = _worst_fields(tight, edges)

    bound = xp.einsum("fai,abi,fbi->f", fields, form.diagonal, fields)
    at_heads = fields[:, :, edges.heads]
    at_tails = fields[:, :, edges.tails]
    load = xp.einsum("fake,abke,fbke->f", at_heads, form.couplings, at_tails)
    return bound, load


def _n_fields(n_sites: int, dim: int) -> int:
    """How many eigenvectors are tested: several only where they come at no cost."""
    if n_sites > DENSE_SITES:
        return 1
    return min(_TEST_FIELDS, n_sites * dim)


def _worst_fields(
    form: QuadraticForm, edges: EdgeList
) -> Float[Host, "fields dim sites"]:
    dim, _, n_sites = np.shape(form.diagonal)
    sites = np.arange(n_sites)
    heads = np.append(sites, np.asarray(edges.heads))
    tails = np.append(sites, np.asarray(edges.tails))
    couplings = np.asarray(form.couplings, float).reshape(dim, dim, -1)
    values = np.concatenate([np.asarray(form.diagonal, float), -couplings], axis=2)
    firsts = n_sites * np.arange(dim)
    rows = np.broadcast_to(firsts[:, None, None] + heads, values.shape)
    columns = np.broadcast_to(firsts[None, :, None] + tails, values.shape)
    symmetric = Entries(
        np.append(rows, columns),
        np.append(columns, rows),
        np.append(values, values),
        dim * n_sites,
    )
    vectors = least_eigenvectors(
        symmetric, _n_fields(n_sites, dim), n_sites <= DENSE_SITES
    )
    return vectors.T.reshape(-1, dim, n_sites)
