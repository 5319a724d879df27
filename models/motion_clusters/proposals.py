"""The motions that EM starts from, chosen among many local fits to the matches."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from mixedstate.arrays import Shape
from mixedstate.models.motion_clusters import affine
from mixedstate.models.motion_clusters.continuity import Past
from mixedstate.models.motion_clusters.least_squares import Regression
from mixedstate.models.motion_clusters.matching import MATCH_STRIDE, Matches
from mixedstate.models.motion_clusters.settings import Proposals

# The precision that holds a motion where it is when no match supports it.
_ANCHOR = 1e-5
# A weight that every match has, so that places can be drawn even in a flat frame.
_LEAST_CONFIDENCE = 1e-6

Motions = Float[Array, "motions 2 3"]


@functools.partial(jax.jit, static_argnames=("shape", "count", "settings"))
def propose(
    matches: Matches,
    shape: Shape,
    count: int,
    key: PRNGKeyArray,
    previous: Past | None,
    settings: Proposals,
) -> Motions:
    """`count` motions that together explain the matches in a frame of this shape.

    The previous pair's motions, refitted, are kept unless a fresh choice is clearly
    better.
    """
    points = _Points(matches, shape, settings)
    candidates = _candidates(points, key, settings)
    costs = points.costs(candidates)
    fresh = points.fitted_jointly(candidates[_choose(costs, count, settings.passes)])
    if previous is None:
        return fresh

    labels = jnp.asarray(previous.labels)[:: points.stride, :: points.stride].ravel()
    members = jax.nn.one_hot(labels, count, dtype=jnp.float32, axis=0)
    carried = points.fitted_jointly(jnp.asarray(previous.motions), members)
    # The first empty cluster starts again from what the others leave unexplained.
    is_empty = members.sum(1) == 0
    left = jnp.where(is_empty[:, None], jnp.inf, points.costs(carried)).min(0)
    newcomer = candidates[jnp.minimum(costs, left[None]).sum(1).argmin()]
    is_spare = is_empty & (jnp.arange(count) == is_empty.argmax())
    carried = jnp.where(is_spare[:, None, None], newcomer[None], carried)

    allowance = settings.keep_ratio * points.total_cost(fresh)
    return jnp.where(points.total_cost(carried) < allowance, carried, fresh)


class _Points:
    """The matches on a thinned grid, flattened, and the fits of motions to them."""

    def __init__(self, matches: Matches, shape: Shape, settings: Proposals) -> None:
        stride = max(round((matches.confidence.size / settings.points) ** 0.5), 1)
        self.settings = settings
        self.stride = MATCH_STRIDE * stride
        self.unit = affine.unit(shape)
        self.basis = affine.basis(shape, self.stride).reshape(3, -1)
        self.flow = matches.flow[:, ::stride, ::stride].reshape(2, -1)
        self.confidence = matches.confidence[::stride, ::stride].ravel()

    def squared_errors(self, motions: Motions) -> Float[Array, "motions points"]:
        """The squared distance from each motion's flow to each match."""
        errors = affine.flows(motions, self.basis) - self.flow[None]
        return errors[:, 0] ** 2 + errors[:, 1] ** 2

    def costs(self, motions: Motions) -> Float[Array, "motions points"]:
        """What each match costs under each motion."""
        settings = self.settings
        strain = jnp.linalg.norm(motions[:, :, 1:], axis=(1, 2))[:, None] / self.unit
        squares = self.squared_errors(motions) + (settings.strain_length * strain) ** 2
        squares = jnp.minimum(squares, settings.error_cap**2)
        errors = jnp.sqrt(squares + settings.error_floor**2)
        return self.confidence[None] * (squares + settings.linear_cost * errors)

    def total_cost(self, motions: Motions) -> Float[Array, ""]:
        """The cost of all matches, each under its best motion."""
        return self.costs(motions).min(0).sum()

    def refitted(
        self, motions: Motions, weights: Float[Array, "motions points"], scale: float
    ) -> Motions:
        """One step of iteratively reweighted least squares, with the Cauchy loss."""
        outlyingness = 1 + self.squared_errors(motions) / scale**2
        weights = weights * self.confidence[None] / outlyingness

        # The slopes are drawn toward 0, and all coefficients faintly toward their
        # present values. The two penalties add up to one, with a centre between theirs.
        is_slope = jnp.array([[0, 1, 1]], jnp.float32)
        total = weights.sum(1, keepdims=True)
        ridge = self.settings.strain_ridge * total * is_slope + _ANCHOR
        centre = motions * (_ANCHOR / ridge)[:, None]
        return Regression.on(self.basis).fit(self.flow[None], weights, ridge, centre)

    def fitted_jointly(
        self, motions: Motions, members: Float[Array, "motions points"] | None = None
    ) -> Motions:
        """As in k-means, give each match to its nearest motion and refit, in turn.

        A match leaves the layer that it is a member of only for a far nearer motion.
        """
        handicaps = jnp.ones((1, 1), jnp.float32)
        if members is not None:
            handicaps -= self.settings.loyalty * members

        def step(_: Array, motions: Motions) -> Motions:
            nearest = (handicaps * self.squared_errors(motions)).argmin(0)
            members = jax.nn.one_hot(nearest, len(motions), dtype=jnp.float32, axis=0)
            return self.refitted(motions, members, self.settings.joint_scale)

        fitted: Array = lax.fori_loop(0, self.settings.joint_steps, step, motions)
        return fitted


def _candidates(points: _Points, key: PRNGKeyArray, settings: Proposals) -> Motions:
    """At many random places, an affine fit to the matches nearby, and a shift."""
    place_key, radius_key = jax.random.split(key)
    count = settings.candidates
    chances = points.confidence + _LEAST_CONFIDENCE
    places = jax.random.choice(place_key, len(chances), (count,), p=chances)
    exponents = jax.random.uniform(radius_key, (count, 1), jnp.float32)
    radii = settings.least_radius * settings.radius_ratio**exponents

    _, x, y = points.basis
    squared_distances = (x[None] - x[places, None]) ** 2
    squared_distances += (y[None] - y[places, None]) ** 2
    nearness = jnp.exp(-squared_distances / (2 * radii**2))

    shifts = jnp.zeros((count, 2, 3), jnp.float32)
    shifts = shifts.at[:, :, 0].set(points.flow[:, places].T)

    def step(_: Array, motions: Motions) -> Motions:
        return points.refitted(motions, nearness, settings.local_scale)

    local_fits = lax.fori_loop(0, settings.local_steps, step, shifts)
    return jnp.concatenate([local_fits, shifts])


def _choose(
    costs: Float[Array, "candidates points"], count: int, passes: int
) -> Int[Array, " count"]:
    """The candidates that together cost least, by greedy choice and then exchange.

    Each turn gives one slot to the candidate that best complements the other slots.
    """
    slots = jnp.arange(count)

    def fill_slot(turn: Array, chosen: Array) -> Array:
        slot = turn % count
        # During the first pass, the later slots are still empty.
        is_other = (slots != slot) & (slots < turn)
        under_others = jnp.where(is_other[:, None], costs[chosen], jnp.inf).min(0)
        totals = jnp.minimum(costs, under_others[None]).sum(1)
        return chosen.at[slot].set(totals.argmin().astype(jnp.int32))

    empty = jnp.zeros(count, jnp.int32)
    chosen: Array = lax.fori_loop(0, passes * count, fill_slot, empty)
    return chosen
