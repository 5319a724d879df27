"""Judging a fitted model."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mixedstate.arrays import Data, Host, Numeric, detached
from mixedstate.errors import DataError, ModelError
from mixedstate.families.mixed import MixedState
from mixedstate.fields import Fields, check_fields
from mixedstate.inference.budget import Budget
from mixedstate.inference.fitting.fit import fit
from mixedstate.inference.results import Estimate
from mixedstate.inference.sampling.sample import sample
from mixedstate.model import AutoModel
from mixedstate.table import Table, Tabular, describe

# Work is done on about this many sites at a time, which bounds the memory.
_BATCH_SITES = 2**22

# The number of Gauss–Legendre nodes that integrate a density over one bin.
_BIN_NODES = 16

# A statistic that never varies in simulation is given this spread, so that z is finite.
_SMALLEST_SPREAD = 1e-12


@dataclasses.dataclass(frozen=True, repr=False)
class Bootstrap(Tabular):
    """Estimates from data sets that were simulated from a model.

    Attributes:
        samples: The estimates of each free term, along a first axis.
    """

    samples: dict[str, Float[Host, "samples ..."]]

    @property
    def stderr(self) -> dict[str, Numeric]:
        """The standard deviation of each parameter."""
        return {name: values.std(0, ddof=1) for name, values in self.samples.items()}

    def interval(self, level: float = 0.95) -> dict[str, Float[Host, "2 ..."]]:
        """The percentile interval of each parameter."""
        ends = [(1 - level) / 2, (1 + level) / 2]
        return {
            name: np.quantile(values, ends, axis=0)
            for name, values in self.samples.items()
        }

    def to_table(self) -> Table:
        """One row for each free term."""
        intervals = self.interval().values()
        columns: dict[str, Any] = {
            "parameter": list(self.samples),
            "std. error": [describe(stderr) for stderr in self.stderr.values()],
            "2.5%": [describe(lower) for lower, _ in intervals],
            "97.5%": [describe(upper) for _, upper in intervals],
        }
        return Table(columns)


def bootstrap(
    key: PRNGKeyArray,
    model: AutoModel,
    x: Data,
    *,
    samples: int = 100,
    sweeps: int | None = None,
    **options: Any,
) -> Bootstrap:
    """The parametric bootstrap: simulate data sets like `x`, and refit each.

    The data sets have the shape and the gaps of `x`. Unlike sandwich errors, the result
    also holds at a bound.

    Args:
        key: A JAX random key.
        model: The fitted model.
        x: The data that it was fitted to.
        samples: How many data sets.
        sweeps: The length of each simulation. By default, run until converged.
        options: Passed on to `fit`.
    """
    estimates = []
    for k, data in enumerate(_simulated_data(key, model, x, samples, sweeps)):
        refitted = fit(model, data, key=jax.random.fold_in(key, k), **options)
        estimates.append(refitted.params)

    by_term = {}
    for term in model.terms:
        if not term.fixed:
            by_term[term.name] = np.array([params[term.name] for params in estimates])
    return Bootstrap(by_term)


def simulation_check(
    key: PRNGKeyArray,
    model: AutoModel,
    x: Data,
    *,
    samples: int = 100,
    sweeps: int | None = None,
) -> Table:
    """Compare each term's statistic in the data with its spread in simulations.

    A pseudo-likelihood fit need not reproduce these, so a large z shows what simulation
    will get wrong. The column p is a two-sided Monte Carlo p-value. Missing sites are
    left out of both the data and the simulations. The arguments are as in `bootstrap`.
    """

    def totals(data: Data) -> list[float]:
        fields = check_fields(model, data)
        statistics = _observed_statistics(model, fields.values, fields.observed)
        return [float(np.sum(statistics[name], dtype=float)) for name in model.params]

    observed = np.array(totals(x))
    data_sets = _simulated_data(key, model, x, samples, sweeps)
    simulated = np.array([totals(data) for data in data_sets])

    mean = simulated.mean(0)
    spread = simulated.std(0, ddof=1)
    z = (observed - mean) / np.maximum(spread, _SMALLEST_SPREAD)
    n_below = (simulated <= observed).sum(0)
    n_above = (simulated >= observed).sum(0)
    one_sided = (np.minimum(n_below, n_above) + 1) / (samples + 1)
    columns: dict[str, Any] = {
        "term": list(model.params),
        "data": observed.tolist(),
        "simulated": mean.tolist(),
        "sd": spread.tolist(),
        "z": z.tolist(),
        "p": np.minimum(2 * one_sided, 1).tolist(),
    }
    return Table(columns)


@jax.jit
def _observed_statistics(
    model: AutoModel,
    values: Float[Array, "replicates *field"],
    observed: Bool[Array, "replicates *sites"],
) -> dict[str, Array]:
    """Each term's statistic over the observed sites and the edges between them."""
    statistics = model.family.site_statistics(values)
    return model.statistics_of(tuple(jnp.where(observed, s, 0) for s in statistics))


def _simulated_data(
    key: PRNGKeyArray, model: AutoModel, x: Data, samples: int, sweeps: int | None
) -> Iterator[Host]:
    """Data sets from the model, each with the shape and the gaps of `x`."""
    if samples < 2:
        raise DataError(f"samples must be at least 2, not {samples}")
    fields = check_fields(model, x)
    n_replicates = len(fields.values)
    budget = Budget(sites=_BATCH_SITES, least=1, most=samples)
    batch_size = budget.count((n_replicates, *fields.shape))
    for first in range(0, samples, batch_size):
        # `bootstrap` folds the numbers below `samples` into the key for its fits.
        batch_key = jax.random.fold_in(key, samples + first)
        n_chains = batch_size * n_replicates
        drawn = sample(batch_key, model, fields.shape, sweeps=sweeps, chains=n_chains)
        batch = np.asarray(drawn, np.float32).reshape(batch_size, *fields.values.shape)
        for values in batch[: samples - first]:
            yield _with_gaps(model, fields, values).reshape(np.shape(x))


def _with_gaps(model: AutoModel, fields: Fields, values: Host) -> Host:
    """The values, with NaN wherever `fields` has a missing site."""
    if fields.missing is None:
        return values
    return np.where(model.family.per_event(fields.missing), np.nan, values)


def log_score(
    model: AutoModel,
    x: Data,
    *,
    resolution: float | int | None = None,
    batches: int = 20,
) -> Estimate:
    """The mean log probability of a held-out site given its neighbours.

    Higher is better. Sites with a missing neighbour are left out.

    Args:
        model: A model with all its values set.
        x: Data that it was not fitted to.
        resolution: The step to which values were rounded. Each is then scored by the
            probability of its bin, so that ties cannot reward a spike in the density.
        batches: The standard error comes from the means of this many runs of sites,
            or of one run for each replicate if those are more.
    """
    family = model.family
    fields = check_fields(model, x)
    if resolution is not None:
        scalar_mixed_state = isinstance(family, MixedState) and not family.event_shape
        if not scalar_mixed_state or resolution <= 0:
            raise ModelError(
                "a resolution is a positive number, for a MixedState family of scalars"
            )
    values = _with_gaps(model, fields, np.asarray(fields.values))
    n_parts = min(math.ceil(values.size / _BATCH_SITES), len(values))
    with jax.enable_x64(True):
        parts = [
            _site_scores(detached(model), part.astype(float), resolution)
            for part in np.array_split(values, n_parts)
        ]
        all_scores = np.concatenate(parts)

    scores = all_scores[fields.observed & ~np.isnan(all_scores)]
    if not len(scores):
        raise DataError(
            "no site can be scored: each one is missing, or next to a missing one"
        )
    n_batches = min(max(len(values), batches), len(scores))
    batch_means = [batch.mean() for batch in np.array_split(scores, n_batches)]
    stderr = np.std(batch_means) / math.sqrt(max(n_batches - 1, 1))
    return Estimate(float(scores.mean()), float(stderr))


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
    lower, upper = family.continuous.support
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
