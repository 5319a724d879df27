"""Positive definiteness of a Gaussian precision matrix, as linear conditions on its entries."""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from mixedstate.arrays import Host
from mixedstate.graphs.lattice import Lattice
from mixedstate.integrability.linear import Condition, Linear

if TYPE_CHECKING:
    from mixedstate.integrability.couplings import Couplings

DENSE_SITES = 1500
_DIRECTIONS = 12
_GRID_POINTS = 2**12

Blocks = list[list[Linear]]


def positive_definite(
    joint: "Couplings", diagonal: Blocks, couplings: Blocks
) -> Condition:
    """Σᵢ yᵢᵀ Bᵢ yᵢ > Σᵢⱼ yᵢᵀ Hᵢⱼ yⱼ along the directions y in which that is closest to failing.

    Args:
        joint: The model.
        diagonal: Entry [a][b] of the symmetric matrix B at every site.
        couplings: Entry [a][b] of H on every edge.
    """
    b = (1 - joint.slack) * np.array(
        [[entry.value for entry in row] for row in diagonal]
    )
    h = np.array([[entry.value for entry in row] for row in couplings])
    at_sites, at_tails = (_waves if joint.stationary else _eigenvectors)(joint, b, h)
    at_heads = at_sites[..., joint.heads]
    bound = load = diagonal[0][0].mixed(np.zeros((len(at_sites), len(joint.sites))))
    for i, j in itertools.product(range(len(b)), repeat=2):
        bound = bound + diagonal[i][j].mixed(
            (at_sites[:, i].conj() * at_sites[:, j]).real
        )
        load = load + couplings[i][j].mixed(
            (at_heads[:, i].conj() * at_tails[:, j]).real
        )
    text = "the precision matrix must be positive definite: its diagonal must outweigh its couplings"
    return Condition(text, bound, load)


def _waves(joint: "Couplings", b: Host, h: Host) -> tuple[Host, Host]:
    """The worst plane waves: among a torus's own frequencies, or else among all."""
    lattice = joint.graph
    assert isinstance(lattice, Lattice)
    offsets = np.array(lattice.offsets)

    def lowest(frequencies: Host) -> tuple[Host, Host]:
        wave = np.einsum("abk,...k->...ab", h, np.exp(1j * frequencies @ offsets.T))
        symbol = b[..., 0] - (wave + wave.conj().swapaxes(-1, -2)) / 2
        if len(b) == 1:
            return symbol[..., 0, 0].real, np.ones_like(symbol[..., 0])
        values, vectors = np.linalg.eigh(symbol)
        return values[..., 0], vectors[..., 0]

    def grid(axes: list[Host]) -> Host:
        return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(
            -1, len(axes)
        )

    torus = (
        lattice.periodic and joint.shape is not None and np.prod(joint.shape) <= 2**16
    )
    fine = max(int(_GRID_POINTS ** (1 / lattice.ndim)) // 4, 8)
    sides = np.array(
        joint.shape if torus else [max(fine, 8 * r) if r else 1 for r in lattice.reach]
    )
    frequencies = grid([2 * np.pi * np.arange(n) / n for n in sides])
    values = lowest(frequencies)[0].reshape(sides)
    dips = [
        values <= np.roll(values, step, axis)
        for axis in range(values.ndim)
        for step in (1, -1)
    ]
    order = np.argsort(np.where(np.all(dips, axis=0), values, np.inf), axis=None)
    frequencies = frequencies[order[:_DIRECTIONS]]
    if not torus:  # close in on each dip
        stencil = grid([np.linspace(-1, 1, 5)] * lattice.ndim) * 2 * np.pi / sides
        for level in range(9):
            candidates = frequencies[:, None] + stencil / 3**level
            frequencies = candidates[
                np.arange(len(candidates)), lowest(candidates)[0].argmin(1)
            ]
    vectors = lowest(frequencies)[1][..., None]
    return vectors, vectors * np.exp(1j * frequencies @ offsets.T)[:, None]


def _eigenvectors(joint: "Couplings", b: Host, h: Host) -> tuple[Host, Host]:
    """The eigenvectors of the explicit matrix that have the least eigenvalues."""
    from scipy import linalg, sparse
    from scipy.sparse.linalg import eigsh

    size, n = len(b), len(joint.sites)

    def block(i: int, j: int) -> sparse.sparray:
        edges = sparse.coo_array((h[i, j], (joint.heads, joint.tails)), shape=(n, n))
        return sparse.diags_array(b[i, j]) - edges

    form = sparse.block_array([[block(i, j) for j in range(size)] for i in range(size)])
    # Equal diagonal entries make the answer independent of each site's unit.
    scale = sparse.diags_array(1 / np.sqrt(np.maximum(np.abs(form.diagonal()), 1e-300)))
    form = scale @ (form + form.T) @ scale
    if n <= DENSE_SITES:
        vectors = linalg.eigh(
            form.toarray(), subset_by_index=(0, min(_DIRECTIONS, n * size) - 1)
        )[1]
    else:
        start = np.random.default_rng(0).uniform(size=n * size)
        vectors = eigsh(form, k=1, which="SA", tol=1e-5, v0=start)[1]
    vectors = scale @ vectors
    at_sites = (vectors / np.linalg.norm(vectors, axis=0)).T.reshape(-1, size, n)
    return at_sites, at_sites[..., joint.tails]
