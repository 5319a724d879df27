"""Simulating a fit, so that its fields have the statistics of its data."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, Real

from mixedstate.arrays import AnyArray, Data, Numeric, Shape, namespace
from mixedstate.errors import ModelError
from mixedstate.inference.sampling.calibration import (
    is_held_whole,
    nearest_records,
    shifted_to,
)
from mixedstate.inference.sampling.chains import Sampler
from mixedstate.inference.sampling.held import (
    LEAST_HELD_SITES,
    Goal,
    Steering,
    check_atom_share,
)
from mixedstate.inference.sampling.run import Run
from mixedstate.inference.sampling.sample import sample
from mixedstate.inference.sampling.starts import Start
from mixedstate.inference.structure import on_a_torus
from mixedstate.latent.field import LatentField
from mixedstate.model import AutoModel
from mixedstate.target import Target

# Small fields are held only on average, over at least this many chains.
_POOLED_CHAINS = 512


def simulate(
    key: PRNGKeyArray,
    model: AutoModel | LatentField,
    shape: Sequence[int] | None = None,
    *,
    target: Target | None,
    covariates: Any = None,
    sweeps: Numeric | None = None,
    chains: int | None = None,
    draws: int | None = None,
    thin: Numeric = 1,
    init: Data | Start = "half",
    clamp: Data | None = None,
    atom_share: Numeric | None = None,
    engine: Sampler | None = None,
    steering: Steering | None = None,
) -> Real[AnyArray, "..."]:
    """Draw fields that have the data's share of atoms, and are no larger than it.

    This is `Fit.simulate`, and takes the arguments of `sample`. An auto-model runs for
    1000 sweeps by default, while `Steering` holds each field to the target. Fields of
    under 256 sites, and gauges, are held only on average. The fields of a latent field
    differ as the data's replicates do, and together have the data's histogram.

    If covariates or lags make the replicates differ, α gets the one shift that brings
    all the fit's own replicates to the target together, and the model is then sampled.
    For gauges and small fields under those same covariates, the result is the nearest
    to the target of eight such records.

    Args:
        covariates: Others to simulate for, as `AutoModel.with_covariates` takes them.
        target: The `target` of a fit, or what `io.load_target` reads. With None, an
            auto-model is drawn as `sample` draws it.
    """
    if isinstance(model, LatentField):
        from mixedstate.inference.latent import verbs

        verbs.refuse_chain(init, sweeps, clamp, atom_share, engine)
        verbs.refuse(covariates=covariates)
        is_large = math.prod(model.resolve_shape(shape)) >= LEAST_HELD_SITES
        return verbs.sample(key, model, shape, chains, draws, hold=is_large)

    draw = functools.partial(
        sample,
        sweeps=sweeps,
        draws=draws,
        thin=thin,
        init=init,
        clamp=clamp,
        engine=engine,
    )
    if target is None:
        if covariates is not None:
            model = model.with_covariates(covariates)
        return draw(
            key, model, shape, chains=chains, atom_share=atom_share, steering=steering
        )

    if covariates is not None or model.lags or model.replicates:
        key, shift_key = jax.random.split(key)
        own = model.resolve_shape(shape)
        goal = goal_of(model, own, target, atom_share, steering)
        model = shifted_to(shift_key, model, own, goal)
        if covariates is not None:
            return draw(key, model.with_covariates(covariates), shape, chains=chains)
        if draws is None and isinstance(init, str) and is_held_whole(model, own, goal):
            return nearest_records(
                functools.partial(draw, key, model, own), model, goal, chains
            )
        return draw(key, model, shape, chains=chains)

    is_tapered = target.taper is not None
    sites = None
    if is_tapered and isinstance(init, str):
        sites = model.resolve_shape(shape)
        model, shape = on_a_torus(model, sites)
    run = Run.of(
        key,
        model,
        shape,
        chains=chains,
        init=init,
        clamp=clamp,
        engine=engine,
        tapered=is_tapered,
    )
    goal = goal_of(model, run.shape, target, atom_share, steering or Steering())
    run = run.steered(goal)
    if sites is not None and not goal.pooled:
        event = (slice(None),) * len(model.family.event_shape)
        window: Any = (..., *map(slice, sites), *event)
        return run.fields(draws, thin, sweeps)[window]
    if not goal.pooled or run.given is not None:
        return run.fields(draws, thin, sweeps)
    pool = dataclasses.replace(run, batch=(max(chains or 1, _POOLED_CHAINS),))
    fields = pool.fields(draws, thin, sweeps)
    return fields[0] if chains is None else fields[:chains]


def goal_of(
    model: AutoModel,
    shape: Shape,
    target: Target,
    atom_share: Numeric | None = None,
    steering: Steering | None = None,
) -> Goal:
    """Hold every indicator, and bound every statistic that sets the size of values."""
    family = model.family
    if np.shape(target.means) not in [
        (len(family.names), *sites) for sites in ((), shape)
    ]:
        raise ModelError(
            f"the target has shape {np.shape(target.means)}, which does not suit the "
            f"statistics {family.names} on sites of shape {shape}"
        )
    if atom_share is not None:
        check_atom_share(family, atom_share)
        target = _with_atom_share(model, target, atom_share)
    return Goal(
        target,
        held=tuple(map(family.index, family.indicators)),
        bounded=tuple(map(family.index, family.positive)),
        pooled=target.by_site or math.prod(shape) < LEAST_HELD_SITES,
        steering=steering or Steering(),
    )


def _with_atom_share(model: AutoModel, target: Target, share: Numeric) -> Target:
    """The target with another share of atoms, and the same values off them."""
    means = target.means
    s = model.family.index("s")
    off_atoms = means[s].mean()
    # The statistics before s are the indicators of the other atoms.
    is_atom = (np.arange(len(means)) < s).reshape(-1, *[1] * (means.ndim - 1))
    factors = namespace(means, share).where(
        is_atom, share / (1 - off_atoms + 1e-12), (1 - share) / off_atoms
    )
    return Target(factors * means, target.taper)
