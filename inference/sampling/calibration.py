"""The shift in α that brings a whole set of replicates to their data's statistics.

Where covariates or the past make replicates differ, no one of them can be held to the
data's mean. So the shift is found once, on the covariates of the fit, and then kept for
any others: a summer stays drier than the year.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer, PRNGKeyArray, Real

from mixedstate.arrays import AnyArray, Host, Shape, cast
from mixedstate.errors import ModelError
from mixedstate.inference.budget import Budget
from mixedstate.inference.restriction import host_statistics
from mixedstate.inference.sampling.burn_in import require_finite
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.inference.sampling.held import LEAST_HELD_SITES, Goal, PooledChains
from mixedstate.inference.sampling.records import at_step
from mixedstate.inference.sampling.starts import initial_fields
from mixedstate.inference.structure import tilted
from mixedstate.inference.tracing import on_host
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold, key_words

_CHAINS = Budget(sites=2**13, least=8, most=1024)
# Each chain passes through this many replicates, and the later half are averaged.
_STEPS = 48
# A model that comes this near by itself is left alone: in a share, and in a size.
_SHARE_TOLERANCE = 0.015
_SIZE_TOLERANCE = 0.1
# A record is held as a whole by taking the nearest of this many.
_CANDIDATES = 8


def shifted_to(
    key: PRNGKeyArray, model: AutoModel, sites: Shape, goal: Goal
) -> AutoModel:
    """The model with its α shifted, so that its replicates together reach a goal."""
    if goal.target.taper is not None:
        raise ModelError("a tapered fit can be simulated only for its own covariates")
    model.require_integrable(sites)
    with on_host(Gibbs(), (key, model, goal)):
        return tilted(model, _holding_shift(key_words(key), model, sites, goal))


def is_held_whole(model: AutoModel, sites: Shape, goal: Goal) -> bool:
    """Whether the replicates are too small to be held one by one, but not together."""
    is_long = math.prod((*model.replicates, *sites)) >= LEAST_HELD_SITES
    return bool(model.replicates) and is_long and goal.pooled


def nearest_records(
    draw: Callable[..., AnyArray], model: AutoModel, goal: Goal, chains: int | None
) -> Real[Host, "..."]:
    """For each chain, the one of a few records that comes nearest to the goal."""
    count = 1 if chains is None else chains
    records = np.asarray(draw(chains=_CANDIDATES * count))
    family = model.family
    flat = host_statistics(family, records.reshape(-1, *family.event_shape))
    means = flat.reshape(len(records), -1, len(family.names)).mean(axis=1)
    if model.graph.mask is not None:
        means /= np.mean(model.graph.mask)
    spreads = means.std(axis=0)
    errors = (means - goal.target.pooled_means) / np.where(spreads > 0, spreads, np.inf)
    best = np.sum(errors**2, axis=1).reshape(count, _CANDIDATES).argmin(axis=1)
    nearest = np.asarray(records[_CANDIDATES * np.arange(count) + best])
    return np.asarray(nearest[0]) if chains is None else nearest


def _holding_shift(
    seed: Words, model: AutoModel, sites: Shape, goal: Goal
) -> Float[Host, "statistics *sites"]:
    """What to add to each α so that the replicates together reach the goal."""
    count = math.prod(model.replicates)
    starts = np.linspace(0, count, _CHAINS.count(sites), endpoint=False).astype(int)
    replicates = (np.arange(_STEPS)[:, None] + starts) % count
    pooled = dataclasses.replace(goal, pooled=True)
    shape = goal.target.means.shape

    def later_means(is_steered: bool) -> list[Host]:
        by_step = _run(seed, model, pooled, replicates, is_steered, sites)
        return [np.asarray(part, float)[_STEPS // 2 :].mean(axis=0) for part in by_step]

    _, reached = later_means(is_steered=False)
    wanted = goal.target.pooled_means
    allowed = np.full(len(wanted), np.inf)
    allowed[list(goal.held)] = _SHARE_TOLERANCE
    allowed[list(goal.bounded)] = _SIZE_TOLERANCE * np.abs(wanted[list(goal.bounded)])
    if (np.abs(reached - wanted) <= allowed).all():
        return np.zeros(shape)
    shift, _ = later_means(is_steered=True)
    require_finite(shift)
    return shift.reshape(shape)


@jax.jit(static_argnums=5)
def _run(
    seed: Words,
    model: AutoModel,
    goal: Goal,
    replicates: Integer[Array, "steps chains"],
    is_steered: Array,
    sites: Shape,
) -> tuple[Float[Array, "steps statistics groups"], Float[Array, "steps statistics"]]:
    """The mean shift and the mean statistics, as chains pass through replicates."""
    engine = Gibbs()
    memory = max((lag.steps for lag in model.lags), default=1)
    shape = (replicates.shape[1], *sites)
    whole = (memory, *shape, *model.family.event_shape)
    history = jnp.full(whole, model.family.vacant, engine.dtype)
    first = at_step(model, replicates[0], history)
    fields = initial_fields(fold(seed, _STEPS), first, shape, "half", engine.dtype)
    chains = goal.start(engine, first, fields, None)
    assert isinstance(chains, PooledChains)
    mask = model.graph.mask
    n_sites = math.prod(sites) if mask is None else mask.sum(dtype=engine.dtype)
    sweeps = 2 * goal.steering.sweeps // _STEPS

    def sweep(chains: PooledChains, seed: Words) -> tuple[PooledChains, Array]:
        shift = jnp.where(is_steered, chains.control.shift, 0)
        control = chains.control._replace(shift=shift)
        return dataclasses.replace(chains, control=control).sweep(seed), shift

    def step(
        state: tuple[PooledChains, Array], number: Array
    ) -> tuple[tuple[PooledChains, Array], tuple[Array, Array]]:
        chains, history = state
        # The shift goes in before any centring, as it will when the model is sampled.
        now = cast(at_step(model, replicates[number], history), engine.dtype)
        chains = dataclasses.replace(chains, model=now)
        seeds = fold(fold(seed, number), jnp.arange(sweeps))
        chains, shifts = jax.lax.scan(sweep, chains, seeds)
        history = jnp.concatenate([history[1:], chains.fields()[None]])
        means = chains.control.statistics.sum(axis=2).mean(axis=1) / n_sites
        return (chains, history), (shifts.mean(axis=0), means)

    _, by_step = jax.lax.scan(step, (chains, history), jnp.arange(_STEPS))
    return by_step
