"""Judging a fitted model."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mixedstate.arrays import Host, Observations, as_numbers, detached
from mixedstate.errors import DataError, ModelError
from mixedstate.families.mixed import MixedState
from mixedstate.fields import check_fields, for_each_replicate, in_site_order
from mixedstate.inference.budget import Budget
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.simulated import observed_statistics
from mixedstate.inference.latent.readings import Readings
from mixedstate.inference.results import Estimate
from mixedstate.inference.sampling.sample import sample
from mixedstate.inference.simulation import simulate
from mixedstate.inference.support import continuous_part, is_discrete
from mixedstate.latent.field import LatentField
from mixedstate.model import AutoModel
from mixedstate.table import Table
from mixedstate.target import Target

# Work is done on about this many sites at a time, which bounds the memory.
_BATCH_SITES = 2**22

# The number of Gauss–Legendre nodes that integrate a density over one bin.
_BIN_NODES = 16

# A statistic that never varies in simulation is given this spread, so that z is finite.
_SMALLEST_SPREAD = 1e-12


def simulation_check(
    key: PRNGKeyArray,
    model: AutoModel | LatentField | Fit[Any],
    x: Observations,
    *,
    samples: int = 100,
    sweeps: int | None = None,
) -> Table:
    """Compare the data's statistics with their spread in simulations.

    They are those of an auto-model's terms, or a latent field's shares, quantiles and
    correlations. A large z shows what simulation will get wrong. The column p is a
    two-sided Monte Carlo p-value. Missing sites are left out on both sides.

    Args:
        key: A JAX random key.
        model: A model, which is left alone; or a fit, which is held as by `simulate`.
        x: The data.
        samples: How many data sets are simulated.
        sweeps: The length of each simulation. By default, run until converged.
    """
    if samples < 2:
        raise DataError(f"samples must be at least 2, not {samples}")
    target = None
    if isinstance(model, Fit):
        target = model.target
        model = model.model
    if isinstance(model, AutoModel):
        x = in_site_order(model, x)
    observed_by_name = _summaries(model, x)
    observed = np.array(list(observed_by_name.values()))
    data_sets = simulated_data(key, model, x, samples, sweeps, target)
    simulated = np.array([list(_summaries(model, data).values()) for data in data_sets])

    mean = simulated.mean(0)
    spread = simulated.std(0, ddof=1)
    z = (observed - mean) / np.maximum(spread, _SMALLEST_SPREAD)
    n_below = (simulated <= observed).sum(0)
    n_above = (simulated >= observed).sum(0)
    one_sided = (np.minimum(n_below, n_above) + 1) / (samples + 1)
    columns: dict[str, Any] = {
        "term": list(observed_by_name),
        "data": observed.tolist(),
        "simulated": mean.tolist(),
        "sd": spread.tolist(),
        "z": z.tolist(),
        "p": np.minimum(2 * one_sided, 1).tolist(),
    }
    return Table(columns)


def _summaries(model: AutoModel | LatentField, x: Observations) -> dict[str, float]:
    if isinstance(model, LatentField):
        from mixedstate.inference.latent import assessment

        return assessment.summaries(model, as_numbers(x))
    model, fields = for_each_replicate(model, check_fields(model, x))
    statistics = observed_statistics(model, fields.values, fields.observed)
    return {name: float(np.sum(statistics[name], dtype=float)) for name in model.params}


def simulated_data(
    key: PRNGKeyArray,
    model: AutoModel | LatentField,
    x: Observations,
    samples: int,
    sweeps: int | None,
    target: Target | None = None,
) -> Iterator[Host]:
    """Data sets from the model, each with the shape and the gaps of `x`."""
    if isinstance(model, LatentField):
        data = as_numbers(x)
        shape = Readings.of(model, data).shape
        # Covariates may already give a draw the axes of some of the replicates.
        one_draw = np.broadcast_shapes(model.shape_of_mean, shape)
        draw = functools.partial(sample, sweeps=sweeps)
        dtype = None
    else:
        data = in_site_order(model, x)
        fields = check_fields(model, data)
        shape = fields.shape
        draw = functools.partial(simulate, target=target, sweeps=sweeps)
        replicates = model.replicates
        if model.lags and not replicates:
            replicates = fields.batch[-1:]
            draw = functools.partial(draw, draws=replicates[0])
        elif replicates and replicates != fields.batch[-len(replicates) :]:
            model, _ = for_each_replicate(model, fields)
            replicates = model.replicates
        one_draw = (*replicates, *shape, *model.family.event_shape)
        dtype = np.float32
    draws_in_a_set = data.size // math.prod(one_draw)
    batch_size = Budget(sites=_BATCH_SITES, least=1, most=samples).count(data.shape)
    for first in range(0, samples, batch_size):
        # `bootstrap` folds the numbers below `samples` into the key for its fits.
        batch_key = jax.random.fold_in(key, samples + first)
        drawn = draw(batch_key, model, shape, chains=batch_size * draws_in_a_set)
        batch = np.asarray(drawn, dtype).reshape(batch_size, *data.shape)
        for values in batch[: samples - first]:
            yield np.where(np.isnan(data), np.nan, values)


def log_score(
    model: AutoModel | LatentField,
    x: Observations,
    *,
    resolution: float | int | None = None,
    batches: int = 20,
) -> Estimate:
    """The mean log probability of a held-out site given its neighbours.

    Higher is better. An auto-model leaves out sites with a missing neighbour. A latent
    field scores a sample of up to 256 patches, each site given about 150 around it.

    Args:
        model: A model with all its values set.
        x: Observations that it was not fitted to.
        resolution: The step to which values were rounded. Each is then scored by the
            probability of its bin, so that ties cannot reward a spike in the density.
        batches: The standard error comes from the means of this many runs of sites.
    """
    if resolution is not None and resolution <= 0:
        raise ModelError(f"a resolution is a positive number, not {resolution}")
    step = None if resolution is None else float(resolution)
    if isinstance(model, LatentField):
        from mixedstate.inference.latent import assessment

        scores = assessment.site_scores(model, as_numbers(x), step)
    else:
        scores = _scores_of_usable_sites(model, x, step)
    means = [part.mean() for part in np.array_split(scores, min(batches, len(scores)))]
    stderr = np.std(means) / math.sqrt(max(len(means) - 1, 1))
    return Estimate(float(scores.mean()), float(stderr))


def _scores_of_usable_sites(
    model: AutoModel, x: Observations, resolution: float | None
) -> Float[Host, " sites"]:
    family = model.family
    model, fields = for_each_replicate(model, check_fields(model, x))
    has_bins = isinstance(family, MixedState) and not family.event_shape
    if resolution is not None and (not has_bins or is_discrete(family)):
        raise ModelError(
            "a resolution needs a MixedState family of scalars, not counts"
        )
    values = np.asarray(fields.values)
    if fields.missing is not None:
        values = np.where(family.per_event(fields.missing), np.nan, values)
    n_parts = min(math.ceil(values.size / _BATCH_SITES), len(values))
    with jax.enable_x64(True):
        parts = [
            _site_scores(
                detached(model.of_replicates(part)),
                values[part].astype(float),
                resolution,
            )
            for part in np.array_split(np.arange(len(values)), n_parts)
        ]
        all_scores = np.concatenate(parts)

    scores = all_scores[fields.observed & ~np.isnan(all_scores)]
    if not len(scores):
        raise DataError(
            "no site can be scored: each one is missing, or next to a missing one"
        )
    return np.asarray(scores)


@jax.jit
def _site_scores(
    model: AutoModel, x: Float[Array, "replicates *field"], resolution: Array | None
) -> Float[Array, "replicates *sites"]:
    """Each site's conditional log probability: NaN if it or a neighbour is missing."""
    if resolution is None:
        return model.conditional_log_prob(x)
    family = model.family
    assert isinstance(family, MixedState)
    theta = model.conditionals(x)
    lower, upper = continuous_part(family).support
    bin_start = jnp.clip(x - resolution / 2, lower, upper)
    bin_width = jnp.clip(x + resolution / 2, lower, upper) - bin_start

    # A bin holds the atom at its centre, if there is one, and some of the density.
    total = jnp.where(family.is_atom(x), family.log_prob(x, theta), -jnp.inf)
    nodes, weights = np.polynomial.legendre.leggauss(_BIN_NODES)
    for node, weight in zip(nodes.tolist(), weights.tolist()):
        # Integrating in u, at start + width · u², tames a density that is infinite at
        # the start of the bin.
        u = (node + 1) / 2
        log_density = family.log_prob(bin_start + bin_width * u**2, theta)
        log_mass = log_density + jnp.log(bin_width * u * weight)
        total = jnp.logaddexp(total, jnp.where(bin_width > 0, log_mass, -jnp.inf))
    return jnp.where(jnp.isnan(x + sum(theta)), jnp.nan, total)
