"""Drawing a latent field at some sites, given the readings at others."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from mixedstate.arrays import AnyArray, Host, Shape, detached
from mixedstate.inference.latent.covariances import Covariance, covariance_of
from mixedstate.inference.latent.neighbourhoods import Neighbourhoods, Piece
from mixedstate.inference.latent.propagation import propagate
from mixedstate.inference.latent.readings import places_of
from mixedstate.inference.progress import Progress
from mixedstate.latent.field import LatentField
from mixedstate.latent.marginal import FAR, Intervals
from mixedstate.threads import one_blas_thread

# Pieces are solved in batches, whose matrices have about this many entries in all.
_BATCH_ENTRIES = 2**20
# Their sizes are rounded up to a multiple of this, so that few are ever compiled.
_SIZE_STEP = 32
_JITTER = 1e-8

Result = TypeVar("Result")


class Padded(NamedTuple):
    """A piece in arrays of a standard size. Padding has the site number −1.

    Attributes:
        lower, upper: What the readings allow at the known sites, less the mean.
        is_drawn: Which of those have no reading, and hold an earlier piece's draws.
    """

    targets: Int[AnyArray, "*pieces targets"]
    known: Int[AnyArray, "*pieces known"]
    lower: Float[AnyArray, "*pieces known"]
    upper: Float[AnyArray, "*pieces known"]
    is_drawn: Bool[AnyArray, "*pieces known"]


class _Law(NamedTuple):
    """targets = mean + gainᵀ·(the earlier draws) + factor·(standard normal noise)."""

    mean: Float[AnyArray, "*pieces targets"]
    gain: Float[AnyArray, "*pieces known targets"]
    factor: Float[AnyArray, "*pieces targets targets"]


@one_blas_thread()
def draw_residuals(
    rng: np.random.Generator,
    model: LatentField,
    shape: Shape,
    allowed: Intervals,
    wanted: Bool[Host, "replicates sites"],
    draws: int,
) -> Float[Host, "wanted draws"]:
    """Draws of t less its mean. `allowed` is less the mean too, and NaN if unseen."""
    geometry = Neighbourhoods(places_of(model, shape))
    seen = ~np.isnan(allowed.lower)
    pieces = [
        piece
        for replicate in np.flatnonzero(wanted.any(1)).tolist()
        for piece in geometry.pieces(replicate, wanted[replicate], seen[replicate])
    ]
    row_of = (np.cumsum(wanted) - 1).reshape(wanted.shape)
    residuals = np.zeros((wanted.sum(), draws))
    for piece, law in zip(pieces, solved(_laws, model, shape, allowed, pieces)):
        rows = row_of[piece.replicate]
        count = len(piece.targets)
        earlier = np.flatnonzero(~seen[piece.replicate, piece.known])
        drawn = law.factor[:count, :count] @ rng.standard_normal((count, draws))
        drawn += law.gain[earlier, :count].T @ residuals[rows[piece.known[earlier]]]
        residuals[rows[piece.targets]] = drawn + law.mean[:count, None]
    return residuals


def solved(
    solve: Callable[[Covariance, Host, Padded], Result],
    model: LatentField,
    shape: Shape,
    allowed: Intervals,
    pieces: Sequence[Piece],
) -> Iterator[Result]:
    """For each piece in turn, its row of what a compiled function gives for a batch."""
    n_targets = _rounded_up(max(len(piece.targets) for piece in pieces))
    n_known = _rounded_up(max(len(piece.known) for piece in pieces))
    size = max(_BATCH_ENTRIES // (n_targets + n_known) ** 2, 2)
    progress = Progress("Solving the gaps")
    with jax.enable_x64(True):
        covariance = covariance_of(detached(model))
    for first in range(0, len(pieces), size):
        batch = pieces[first : first + size]
        padded = _padded(batch, allowed, (size, n_targets), (size, n_known))
        with jax.enable_x64(True):
            found = jax.device_get(solve(covariance, np.array(shape), padded))
        for row in range(len(batch)):
            yield jax.tree.map(operator.itemgetter(row), found)
        progress.report(f"{first + len(batch):,} pieces of {len(pieces):,}")


def _rounded_up(count: int) -> int:
    return max(-(-count // _SIZE_STEP), 1) * _SIZE_STEP


def _padded(
    pieces: Sequence[Piece], allowed: Intervals, of_targets: Shape, of_known: Shape
) -> Padded:
    targets = np.full(of_targets, -1)
    known = np.full(of_known, -1)
    replicates = np.zeros((len(known), 1), int)
    for row, piece in enumerate(pieces):
        replicates[row] = piece.replicate
        targets[row, : len(piece.targets)] = piece.targets
        known[row, : len(piece.known)] = piece.known
    lower = allowed.lower[replicates, known]
    upper = allowed.upper[replicates, known]
    is_read = (known >= 0) & ~np.isnan(lower)
    return Padded(
        targets,
        known,
        np.where(is_read, lower, -FAR),
        np.where(is_read, upper, FAR),
        (known >= 0) & ~is_read,
    )


def matrix_of(covariance: Covariance, shape: Array, sites: Array) -> Array:
    """The covariance matrix, in which padding is independent of all else."""
    exists = sites >= 0
    matrix = covariance.among(jnp.maximum(sites, 0), shape)
    identity = jnp.eye(len(sites))
    return jnp.where(jnp.outer(exists, exists), matrix + _JITTER * identity, identity)


@jax.jit
def _laws(covariance: Covariance, shape: Array, pieces: Padded) -> _Law:
    def law_of(piece: Padded) -> _Law:
        targets, known, lower, upper, is_drawn = map(jnp.asarray, piece)
        n = len(known)
        matrix = matrix_of(covariance, shape, jnp.concatenate([known, targets]))
        evidence, _ = propagate(matrix[:n, :n], jnp.zeros(n), lower, upper)
        matrix *= evidence.scale

        noise = jnp.diag(jnp.where(is_drawn, 0, evidence.variances))
        factor = jnp.linalg.cholesky(matrix[:n, :n] + noise)
        whitened = solve_triangular(factor, matrix[:n, n:], lower=True)
        gain = solve_triangular(factor, whitened, lower=True, trans=1)
        return _Law(
            mean=jnp.where(is_drawn, 0, evidence.values) @ gain,
            gain=gain,
            factor=jnp.linalg.cholesky(matrix[n:, n:] - whitened.T @ whitened),
        )

    laws: _Law = jax.vmap(law_of)(pieces)
    return laws
