"""The gradient of a tapered likelihood (Fellows and Handcock 2017).

The taper adds −(N/2)(t̄ − m)ᵀΛ(t̄ − m) to the log density, where t̄ is a field's mean of
the site statistics and m the data's. It has no slope at the data, so the estimate still
matches the data's statistics. But it makes Z finite, and leaves the model one phase.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mixedstate.arrays import AnyArray, Count, Host
from mixedstate.fields import Fields
from mixedstate.inference.budget import Budget
from mixedstate.inference.fitting.coordinates import Coordinates
from mixedstate.inference.fitting.projection import Point
from mixedstate.inference.fitting.simulated import (
    APPROXIMATION,
    Averages,
    flat_statistics,
    observed_statistics,
    safe_curvature,
)
from mixedstate.inference.fitting.solver import Evaluation
from mixedstate.inference.fitting.stencil import suits_stencil
from mixedstate.inference.restriction import host_statistics
from mixedstate.inference.sampling.burn_in import require_finite
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.inference.sampling.held import Goal
from mixedstate.inference.sampling.starts import initial_fields
from mixedstate.inference.structure import on_a_torus
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold
from mixedstate.target import Target

# Λ is this multiple of the inverse covariance of the statistics over sites, which is
# taken from about so many sites.
_STRENGTH = 0.3
_SAMPLED_SITES = 2**16
_CHAINS = Budget(sites=2**17, least=2, most=256)
# The curvature comes from tiles of about this many sites.
_TILE_SITES = 256
_MOST_TILED_SITES = 2**19
# Chains have condensed if a statistic varies this many times more between their tiles.
_CONDENSED = 4.0


def has_tiles(model: AutoModel, fields: Fields) -> bool:
    """Whether the model is stationary, and has several tiles for each parameter."""
    n_tiles = fields.observed.sum() / _TILE_SITES
    return suits_stencil(model) and bool(n_tiles > 2 * len(model.terms))


def tapered_target(
    model: AutoModel, fields: Fields, means: Host, only_indicators: bool
) -> Target:
    """The data's mean statistics, with Λ."""
    values = np.asarray(fields.values)[np.asarray(fields.observed)]
    stride = max(len(values) // _SAMPLED_SITES, 1)
    statistics = host_statistics(model.family, values[::stride])
    sizes = np.sqrt(np.mean(statistics**2, axis=0)) + 1e-300
    covariance = np.atleast_2d(np.cov(statistics / sizes, rowvar=False))
    if only_indicators:
        is_indicator = np.isin(model.family.names, model.family.indicators)
        covariance *= np.outer(is_indicator, is_indicator)
    # The indicators of labels add up to one, so the matrix may be singular.
    inverse = np.linalg.pinv(covariance, 1e-6, hermitian=True)
    return Target(means, _STRENGTH * inverse / np.outer(sizes, sizes))


class TaperedLoss:
    """As `SimulatedLoss`, but from tapered chains that start cold, and not at the data.

    The chains are whole fields, and are read where the data was observed.
    """

    def __init__(
        self,
        coordinates: Coordinates,
        model: AutoModel,
        fields: Fields,
        target: Target,
        pseudo_hessian: Float[Host, "parameters parameters"],
        sweeps: int,
        seed: Words,
        burn_in: int,
    ) -> None:
        self._coordinates = coordinates
        self._model = model
        self._goal = Goal(target, held=())
        self._pseudo_hessian = pseudo_hessian
        self._sweeps = sweeps
        self._seed = seed
        self._seen = np.asarray(fields.observed)
        self._observed = flat_statistics(model, coordinates, fields.values, self._seen)
        self._covariance = np.zeros_like(pseudo_hessian)
        self._of_tiles = None
        if has_tiles(model, fields):
            self._of_tiles = self._covariance_per_site(fields.values, self._seen)
        self.averages = Averages(burn_in)

        self._simulated, sides = on_a_torus(model, fields.shape)
        shape = (_CHAINS.count(sides), *sides)
        independent = self._model_at(coordinates.start)
        self._state = initial_fields(seed, independent, shape, "continuous", "float32")

    @property
    def chains(self) -> Float[Array, "chains *field"]:
        """The chains' fields, in the data's shape."""
        return jnp.asarray(self._state)[:, *map(slice, self._seen.shape[1:])]

    def _model_at(self, point: Point) -> AutoModel:
        values = self._coordinates.rounded_values(point)
        return self._simulated.holding(self._coordinates.free.unflatten(values))

    def evaluate(self, point: Point, stride: Count = 1) -> Evaluation:
        """The gradient at a point, and a curvature that keeps the next step safe."""
        calls = self.averages.calls
        seed = fold(self._seed, calls + 1)
        model = self._model_at(point)
        self._state = _advance(model, self._goal, self._state, seed, self._sweeps)

        # The chains take the replicates' gaps in turn.
        n_chains = len(self.chains)
        turns = (calls * n_chains + np.arange(n_chains)) % len(self._seen)
        simulated = self._statistics(self.chains, self._seen[turns])
        require_finite(simulated)
        shares = self._seen.reshape(len(self._seen), -1).mean(axis=1)
        expected = simulated.sum(axis=0) / max(shares[turns].sum(), 1e-12)
        scores = np.outer(shares, expected) - self._observed

        if self._of_tiles is None:
            covariance = shares.sum() * np.atleast_2d(np.cov(simulated, rowvar=False))
            span = min(calls + 1, APPROXIMATION.memory)
            self._covariance += (covariance - self._covariance) / span
        else:
            # The chains' own tiles would let a blob that once forms hide its gradient.
            covariance = self._covariance = self._seen.sum() * self._of_tiles
        self.averages.add(point, covariance, scores)
        hessian = self._covariance + APPROXIMATION.pseudo_share * self._pseudo_hessian
        gradient = scores.sum(axis=0)
        n_tiles = self._seen.sum() / _TILE_SITES
        return Evaluation(0.0, gradient, safe_curvature(hessian, gradient, n_tiles))

    def has_condensed(self) -> bool:
        """Whether the chains match the statistics by a few blobs, unlike the data."""
        assert self._of_tiles is not None
        seen = np.ones(self.chains.shape[: self._seen.ndim], bool)
        of_chains = self._covariance_per_site(self.chains, seen)
        return bool(
            (of_chains.diagonal() > _CONDENSED * self._of_tiles.diagonal()).any()
        )

    def _covariance_per_site(
        self, fields: AnyArray, seen: Bool[Host, "fields *sites"]
    ) -> Float[Host, "parameters parameters"]:
        """Cov[T] over the number of sites, from the scatter between tiles."""
        most = max(_MOST_TILED_SITES // seen[0].size, 1)
        some = np.unique(np.linspace(0, len(seen) - 1, most).astype(int))
        by_term, counts = jax.device_get(
            _by_tile(self._model, fields[some], seen[some])
        )
        flat = self._coordinates.free.flatten(by_term, counts.shape)
        totals = np.asarray(self._coordinates.normals(flat))
        deviations = totals - np.outer(counts, totals.sum(axis=0)) / counts.sum()
        return np.asarray(deviations.T @ deviations / counts.sum())

    def _statistics(self, fields: Array, seen: Host | None) -> Host:
        return flat_statistics(self._model, self._coordinates, fields, seen)


@jax.jit
def _advance(
    model: AutoModel, goal: Goal, fields: Array, seed: Words, sweeps: Array
) -> Array:
    return goal.start(Gibbs(), model, fields, None).advance(seed, sweeps).fields()


@jax.jit
def _by_tile(
    model: AutoModel, fields: Array, seen: Bool[Array, "fields *sites"]
) -> tuple[dict[str, Float[Array, " tiles"]], Float[Array, " tiles"]]:
    """Each term's statistic in each tile, and the tiles' numbers of sites.

    An edge counts in the tile of its head, so that none is lost between tiles.
    """
    side = round(_TILE_SITES ** (1 / model.graph.ndim))
    window = (1, *[side] * model.graph.ndim)

    def tiled(per_site: Array) -> Array:
        # The term of an edge has an axis for its offsets.
        summed = per_site.reshape(len(seen), -1, *seen.shape[1:]).sum(axis=1)
        sums: Array = jax.lax.reduce_window(
            summed, 0.0, jax.lax.add, window, window, "SAME"
        )
        return sums.ravel()

    terms = [
        term.replace(shared=False, value=None) for term in model.terms if not term.fixed
    ]
    local = observed_statistics(
        AutoModel(model.family, model.graph, terms), fields, seen
    )
    return jax.tree.map(tiled, local), tiled(seen.astype(fields.dtype))
