"""Judging a fitted model."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mixedstate.arrays import Host, Numeric, detached
from mixedstate.errors import DataError, ModelError
from mixedstate.families.mixed import MixedState
from mixedstate.fields import check_fields
from mixedstate.inference.fitting.fit import fit
from mixedstate.inference.results import Estimate
from mixedstate.inference.sampling.sample import sample
from mixedstate.model import AutoModel
from mixedstate.table import Table, Tabular, describe

_BATCH_SITES = 2**22


@dataclasses.dataclass(frozen=True, repr=False)
class Bootstrap(Tabular):
    """Estimates from data sets simulated from a model. `samples` holds them along a first axis."""

    samples: dict[str, Host]

    @property
    def stderr(self) -> dict[str, Any]:
        """The standard deviation of each parameter."""
        return {name: values.std(0, ddof=1) for name, values in self.samples.items()}

    def interval(self, level: float = 0.95) -> dict[str, Host]:
        """The percentile interval of each parameter."""
        return {
            name: np.quantile(v, [(1 - level) / 2, (1 + level) / 2], axis=0)
            for name, v in self.samples.items()
        }

    def to_table(self) -> Table:
        """One row for each free term."""
        intervals = self.interval().values()
        columns = {
            "std. error": self.stderr.values(),
            "2.5%": [i[0] for i in intervals],
            "97.5%": [i[1] for i in intervals],
        }
        return Table(
            {
                "parameter": list(self.samples),
                **{k: list(map(describe, v)) for k, v in columns.items()},
            }
        )


def bootstrap(
    key: Array,
    model: AutoModel,
    x: Numeric,
    *,
    samples: int = 100,
    sweeps: int | None = None,
    **options: Any,
) -> Bootstrap:
    """The parametric bootstrap: simulate data sets with the shape and gaps of `x`, and refit each.

    Unlike sandwich errors, it also holds at a bound.

    Args:
        key: A JAX random key.
        model: The fitted model.
        x: The data that it was fitted to.
        samples: How many data sets.
        sweeps: For each simulation; by default, until converged.
        options: Passed on to `fit`.
    """
    estimates = [
        fit(model, data, key=jax.random.fold_in(key, k), **options).params
        for k, data in enumerate(_replicas(key, model, x, samples, sweeps))
    ]
    return Bootstrap(
        {
            t.name: np.array([params[t.name] for params in estimates])
            for t in model.terms
            if not t.fixed
        }
    )


def simulation_check(
    key: Array,
    model: AutoModel,
    x: Numeric,
    *,
    samples: int = 100,
    sweeps: int | None = None,
) -> Table:
    """Compare each term's statistic in the data with its spread in simulations from the model.

    A pseudo-likelihood fit need not reproduce these, so a large z shows what simulation will get wrong.
    Missing sites are left out of both.
    """

    def totals(data: Numeric) -> list[float]:
        fields = check_fields(model, data)
        statistics = _statistics(model, fields.values, fields.observed)
        return [
            float(np.sum(statistics[term.name], dtype=float)) for term in model.terms
        ]

    observed, simulated = (
        np.array(totals(x)),
        np.array([totals(data) for data in _replicas(key, model, x, samples, sweeps)]),
    )
    mean, spread = simulated.mean(0), simulated.std(0, ddof=1)
    tail = np.minimum((simulated <= observed).sum(0), (simulated >= observed).sum(0))
    columns = {"data": observed, "simulated": mean, "sd": spread}
    columns |= {
        "z": (observed - mean) / np.maximum(spread, 1e-12),
        "p": np.minimum(2 * (tail + 1) / (samples + 1), 1),
    }
    return Table(
        {
            "term": list(model.params),
            **{name: values.tolist() for name, values in columns.items()},
        }
    )


@jax.jit
def _statistics(model: AutoModel, values: Array, observed: Array) -> dict[str, Array]:
    return model.statistics_of(
        tuple(jnp.where(observed, s, 0) for s in model.family.site_statistics(values))
    )


def _replicas(
    key: Array, model: AutoModel, x: Numeric, samples: int, sweeps: int | None
) -> Iterator[Host]:
    if samples < 2:
        raise DataError(f"samples must be at least 2, not {samples}")
    fields = check_fields(model, x)
    count = len(fields.values)
    together = int(
        np.clip(_BATCH_SITES // (count * math.prod(fields.shape)), 1, samples)
    )
    for first in range(0, samples, together):
        drawn = sample(
            jax.random.fold_in(key, samples + first),
            model,
            fields.shape,
            sweeps=sweeps,
            chains=together * count,
        )
        for data in np.asarray(drawn, np.float32).reshape(
            together, *fields.values.shape
        )[: samples - first]:
            if fields.missing is not None:
                data = np.where(model.family.per_event(fields.missing), np.nan, data)
            yield data.reshape(np.shape(x))


def log_score(
    model: AutoModel, x: Numeric, *, resolution: float | None = None
) -> Estimate:
    """The mean log probability of a held-out site given its neighbours. Higher is better.

    Sites with a missing neighbour are left out. The standard error treats replicates, or else runs of
    sites, as independent.

    Args:
        model: A model with all its values set.
        x: Data that it was not fitted to.
        resolution: The step to which values were rounded. Each is then scored by the probability of its
            bin, so that ties cannot reward a spike in the density.
    """
    fields = check_fields(model, x)
    if resolution is not None and (
        model.family.event_shape
        or not isinstance(model.family, MixedState)
        or resolution <= 0
    ):
        raise ModelError(
            "a resolution is a positive number, for a MixedState family of scalars"
        )
    values = (
        fields.values
        if fields.missing is None
        else np.where(model.family.per_event(fields.missing), np.nan, fields.values)
    )
    with jax.enable_x64(True):
        scores = np.concatenate(
            [
                _scores(detached(model), part.astype(float), resolution)
                for part in np.array_split(values, -(-values.size // _BATCH_SITES))
                if len(part)
            ]
        )
    kept = scores[fields.observed & ~np.isnan(scores)]
    if not len(kept):
        raise DataError(
            "no site can be scored: each one is missing, or next to a missing one"
        )
    means = [
        run.mean()
        for run in np.array_split(
            kept, min(len(values) if len(values) >= 20 else 20, len(kept))
        )
    ]
    return Estimate(
        float(kept.mean()), float(np.std(means) / math.sqrt(max(len(means) - 1, 1)))
    )


@jax.jit
def _scores(model: AutoModel, x: Array, resolution: Array | None) -> Array:
    family = model.family
    if resolution is None:
        return model.conditional_log_prob(x)
    assert isinstance(family, MixedState)
    theta, (lower, upper) = model.conditionals(x), family.continuous.support
    low, high = (
        jnp.clip(x - resolution / 2, lower, upper),
        jnp.clip(x + resolution / 2, lower, upper),
    )
    total = jnp.where(family.is_atom(x), family.log_prob(x, theta), -jnp.inf)
    for node, weight in zip(*np.polynomial.legendre.leggauss(16)):
        share = (
            node + 1
        ) / 2  # squared, which tames a density that is infinite at the bin's lower end
        density = family.log_prob(low + (high - low) * share**2, theta)
        total = jnp.logaddexp(
            total,
            jnp.where(
                high > low, density + jnp.log((high - low) * share * weight), -jnp.inf
            ),
        )
    return jnp.where(jnp.isnan(x + sum(theta)), jnp.nan, total)
