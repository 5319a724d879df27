"""The pseudo-likelihood of a model that some function builds from parameters.

The design is the Jacobian of the conditionals in those parameters, and is applied one
column at a time by differentiation. The model's bounds and its integrability condition
are no longer linear, so a steep penalty holds them in place of exact constraints.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mixedstate.arrays import AnyArray, Components, cast
from mixedstate.inference.fitting.coordinates import Coordinates
from mixedstate.inference.fitting.design import linear_term
from mixedstate.inference.fitting.region import MARGIN
from mixedstate.inference.fitting.robust import RunScores
from mixedstate.inference.fitting.stored import Sites, sums_by_run, with_neighbours
from mixedstate.model import AutoModel
from mixedstate.terms import Term
from mixedstate.verdict import conditions_of, couplings_of

# The penalty begins one margin inside the region, and is this steep for each site. Data
# that pushes with up to four nats a site then stops within the margin.
_STIFFNESS = 4 / MARGIN
_BATCH_SITES = 2**20  # as many columns go together as make up this many sites

Flat = Float[Array, " parameters"]
Matrix = Float[Array, "parameters parameters"]


@dataclasses.dataclass(frozen=True)
class ParametricLoss:
    """The loss of `build(parameters)` on some sites, for flat parameters."""

    build: Callable[[Flat], AutoModel]
    sites: Sites

    @property
    def count(self) -> Array:
        """The weighted number of sites."""
        return jnp.sum(self.sites.weights).astype(float)

    def natural_parameters(self, parameters: Flat) -> Components:
        """θ at every site."""
        model = self.build(parameters)
        values = jnp.asarray(self.sites.values)
        weights = jnp.asarray(self.sites.weights)
        explicit = model.explicit(weights.shape[1:], self.sites.present)
        natural = cast(explicit.natural_parameters(), values.dtype)
        theta = natural.conditional(model.graph, model.family.site_statistics(values))
        # A site that does not count may have any θ, and must not spoil a gradient.
        return tuple(
            jnp.where(weights != 0, theta.get(u, 0.0), typical).astype(values.dtype)
            for u, typical in enumerate(model.family.typical())
        )

    def site_losses(self, parameters: Flat) -> Float[Array, "replicates *sites"]:
        """The weighted negative log probability of each site, given its neighbours."""
        family = self.build(parameters).family
        values = jnp.asarray(self.sites.values)
        weights = jnp.asarray(self.sites.weights)
        theta = self.natural_parameters(parameters)
        linear = linear_term(theta, family.site_statistics(values))
        losses = family.log_normalizer(theta) - linear - family.log_base_measure(values)
        return jnp.where(weights != 0, losses, 0) * weights

    def data_loss(self, parameters: Flat) -> Array:
        """The negative log pseudo-likelihood."""
        return self.site_losses(parameters).sum(dtype=float)

    def total(self, parameters: Flat) -> Array:
        """That, and the penalty for leaving the region."""
        excess = self.excess(parameters)
        penalty = _STIFFNESS * self.count * (excess @ excess) / 2
        return self.data_loss(parameters) + penalty

    def information(self, parameters: Flat, with_penalty: bool = True) -> Matrix:
        """The Gauss–Newton matrix Σ Xᵀ Cov[S] X, which is never indefinite."""
        family = self.build(parameters).family
        theta, design = jax.linearize(self.natural_parameters, parameters)
        design_transposed = jax.linear_transpose(design, parameters)
        fisher = family.fisher(theta)
        weights = self.sites.weights

        def column(direction: Flat) -> Flat:
            change = design(direction)
            response = [sum(f * c for f, c in zip(row, change)) for row in fisher]
            found: Flat = design_transposed(tuple(weights * r for r in response))[0]
            return found

        matrix = self._each_column(column, parameters)
        if with_penalty:
            slopes = jax.jacfwd(self.excess)(parameters)
            matrix += _STIFFNESS * self.count * slopes.T @ slopes
        return matrix

    def score_covariance(self, parameters: Flat) -> Matrix:
        """J = Σᵢ uᵢ(uᵢ + Σⱼ uⱼ)ᵀ over each site's neighbours j."""
        graph = self.build(parameters).graph
        _, scores = jax.linearize(self.site_losses, parameters)
        scores_transposed = jax.linear_transpose(scores, parameters)

        def column(direction: Flat) -> Flat:
            around = with_neighbours(graph, scores(direction))
            found: Flat = scores_transposed(around)[0]
            return found

        return self._each_column(column, parameters)

    def run_scores(self, parameters: Flat) -> list[RunScores]:
        """The gradient within each run of sites, for each way of cutting them."""
        _, scores = jax.linearize(self.site_losses, parameters)
        partitions = self.sites.partitions

        def totals(per_site: AnyArray) -> list[Array]:
            rows = jnp.asarray(per_site)[..., None]
            return [sums_by_run(partition, rows)[:, 0] for partition in partitions]

        identity = jnp.eye(len(parameters), dtype=parameters.dtype)
        by_parameter = jax.lax.map(lambda move: totals(scores(move)), identity)
        weights = totals(self.sites.weights)
        return [RunScores(s.T, w) for s, w in zip(by_parameter, weights)]

    def excess(self, parameters: Flat) -> Float[Array, " constraints"]:
        """How far the model is past each constraint's margin; zero if within it."""
        model = self.build(parameters)
        sizes = self._statistic_sizes(model)
        parts = [jnp.zeros(0)]
        for term in model.terms:
            parts += _past_bounds(term, sizes)
        shape = self.sites.weights.shape[1:]
        graph = model.graph.without_reflection()
        joint = couplings_of(
            model.family, graph, cast(model.terms, float), shape, MARGIN, model.centred
        )
        for condition in conditions_of(model.family, joint)[0]:
            if condition.strict:
                # A bound that is not positive makes the loss itself infinite.
                bound, load = condition.sides()
                share = load / jnp.where(bound > 0, bound, 1) - (1 - MARGIN)
                parts.append(jnp.where(condition.violated(MARGIN), share, 0))
        excess = jnp.concatenate([part.ravel().astype(float) for part in parts])
        return jnp.where(excess > 0, excess, 0)

    def is_valid(self, parameters: Flat) -> Array:
        """Whether the model obeys its bounds and its integrability condition."""
        model = cast(self.build(parameters), float)
        valid = jnp.asarray(True)
        for term in model.terms:
            lower, upper = term.bounds
            value = jnp.asarray(term.value)
            valid &= jnp.all((value >= lower) & (value <= upper))
        shape = self.sites.weights.shape[1:]
        graph = model.graph.without_reflection()
        joint = couplings_of(
            model.family, graph, model.terms, shape, centred=model.centred
        )
        for condition in conditions_of(model.family, joint)[0]:
            valid &= ~condition.violated().any()
        return valid

    def _statistic_sizes(self, model: AutoModel) -> dict[str, Array]:
        """The mean magnitude of each statistic where it is not zero."""
        values = jnp.asarray(self.sites.values)
        weights = jnp.asarray(self.sites.weights)
        sizes = {}
        for name, s in zip(model.family.names, model.family.site_statistics(values)):
            counted = jnp.where(s != 0, weights, 0)
            mean = jnp.sum(counted * abs(s)) / jnp.maximum(counted.sum(), 1e-30)
            sizes[name] = jax.lax.stop_gradient(mean).astype(float)
        return sizes

    def _each_column(self, column: Callable[[Flat], Flat], like: Flat) -> Matrix:
        together = min(max(_BATCH_SITES // self.sites.weights.size, 1), len(like))
        identity = jnp.eye(len(like), dtype=like.dtype)
        matrix: Matrix = jax.lax.map(column, identity, batch_size=together)
        return (matrix + matrix.T) / 2


def of_points(
    model: AutoModel, coordinates: Coordinates, sites: Sites
) -> ParametricLoss:
    """The loss of a model's own free terms, as a function of a fit's point."""

    def build(point: Flat) -> AutoModel:
        return model.holding(coordinates.free.unflatten(coordinates.values(point)))

    return ParametricLoss(build, sites)


def _past_bounds(term: Term, sizes: dict[str, Array]) -> list[Array]:
    """How far a value is past each finite bound's margin, in standardised units."""
    # A table of labels has no statistics to name, and is of about unit size.
    used, factor = term.statistics[0] if term.statistics else ((), 1.0)
    names = [used] if isinstance(used, str) else used
    size = jnp.asarray(abs(factor))
    for name in names:
        size *= sizes[name]
    if term.weight is not None:
        size *= jnp.sqrt(jnp.mean(jnp.asarray(term.weight, float) ** 2))
    value = jnp.asarray(term.value, float)
    lower, upper = term.bounds
    distances = []
    if math.isfinite(lower):
        distances.append(value - lower)
    if math.isfinite(upper):
        distances.append(upper - value)
    return [MARGIN - size * distance for distance in distances]
