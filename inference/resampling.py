"""Standard errors and intervals from refits to other data sets."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from mixedstate.arrays import Host, Numeric, Observations, Shape, as_numbers
from mixedstate.errors import ConvergenceError, DataError, MixedStateError, ModelError
from mixedstate.fields import check_fields, in_site_order
from mixedstate.inference.assessment import simulated_data
from mixedstate.inference.fitting import robust
from mixedstate.inference.fitting.cold_start import holds_by_itself
from mixedstate.inference.fitting.fit import fit
from mixedstate.inference.fitting.least_squares import LeastSquares
from mixedstate.inference.fitting.pseudo import PseudoLikelihood
from mixedstate.inference.fitting.result import Model
from mixedstate.inference.fitting.targets import target_of
from mixedstate.inference.progress import Progress
from mixedstate.latent.field import LatentField
from mixedstate.model import AutoModel
from mixedstate.noise import generator, key_words
from mixedstate.table import Table, Tabular, describe
from mixedstate.target import Target

# The data is cut into at most this many blocks.
_BLOCKS = 12

_Options = dict[str, Any]


@dataclasses.dataclass(frozen=True, repr=False)
class Bootstrap(Tabular):
    """Estimates from resampled or simulated data sets.

    Attributes:
        samples: The estimates of each free term, along a first axis.
        failures: How many more refits failed, or did not converge. They are left out.
    """

    samples: dict[str, Float[Host, "samples ..."]]
    failures: int = 0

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
        count = len(next(iter(self.samples.values())))
        return Table(columns, f"{count} refits; {self.failures} more failed")


def bootstrap(
    key: PRNGKeyArray,
    model: Model,
    x: Observations,
    *,
    samples: int = 100,
    simulate: bool = False,
    sweeps: int | None = None,
    **options: Any,
) -> Bootstrap:
    """Refit a model to data sets like `x`. Unlike the sandwich, this holds at a bound.

    By default the data sets are resampled from up to 12 blocks of `x`: runs of whole
    replicates, so the model may be wrong. They are bands of space if there are fewer
    than 4 replicates, or if these share a covariate on 64 sites or more.

    Args:
        key: A JAX random key.
        model: The fitted model.
        x: The data that it was fitted to.
        samples: How many data sets.
        simulate: Draw them from the model, with the shape and the gaps of `x`. A model
            that would drift away from the data's statistics is held to them.
        sweeps: The length of each simulation; it implies `simulate`. By default, run
            until converged.
        options: Passed on to `fit`.

    Raises:
        ConvergenceError: As soon as most of the refits are sure to have failed.
    """
    if samples < 2:
        raise DataError(f"samples must be at least 2, not {samples}")
    if isinstance(model, AutoModel):
        x = in_site_order(model, x)
    data_sets: Iterator[tuple[Observations, _Options]]
    if simulate or sweeps is not None:
        target = _target_if_needed(jax.random.fold_in(key, 2 * samples), model, x)
        simulated = simulated_data(key, model, x, samples, sweeps, target)
        data_sets = ((data, options) for data in simulated)
    else:
        data_sets = _resampled(
            generator(key_words(jax.random.fold_in(key, samples))),
            model,
            x,
            samples,
            options,
        )

    progress = Progress("Refitting")
    estimates = []
    failures = 0
    for k, (data, own_options) in enumerate(data_sets):
        try:
            refitted = fit(model, data, key=jax.random.fold_in(key, k), **own_options)
            if not refitted.converged:
                raise ConvergenceError(f"the fit {refitted.status}")
            estimates.append({name: refitted.params[name] for name in refitted.stderr})
        except MixedStateError as error:
            failures += 1
            if failures > min(samples // 2, samples - 2):
                raise ConvergenceError(
                    f"{failures} of the first {k + 1} refits failed, the last because "
                    f"{error}"
                ) from error
        progress.report(f"{k + 1} of {samples}")
    by_term = {name: np.array([e[name] for e in estimates]) for name in estimates[0]}
    return Bootstrap(by_term, failures)


def _target_if_needed(
    key: PRNGKeyArray, model: AutoModel | LatentField, x: Observations
) -> Target | None:
    """The data's statistics, if the model would not come to them by itself."""
    if isinstance(model, LatentField) or model.lags or model.replicates:
        return None
    fields = check_fields(model, x)
    target = target_of(model, fields)
    if holds_by_itself(key, model, fields.shape, target):
        return None
    return target


def _resampled(
    rng: np.random.Generator,
    model: AutoModel | LatentField,
    x: Observations,
    samples: int,
    options: _Options,
) -> Iterator[tuple[Observations, _Options]]:
    """Weights that count each block as often as it was drawn.

    A site of weight zero still serves as a neighbour, so no seams are made.
    """
    engine = options.get("engine") or PseudoLikelihood()
    takes_weights = isinstance(engine, PseudoLikelihood | LeastSquares)
    if isinstance(model, LatentField) or not takes_weights:
        yield from _resampled_replicates(rng, model, x, samples, options)
        return
    fields = check_fields(model, x, options.get("mask"), options.get("weights"))
    usable = np.asarray(fields.conditional_weights(model.graph), float)
    partitions = robust.partitions_of(model, fields)
    partition = partitions[-1] if _needs_bands(model, fields.shape) else partitions[0]
    runs = np.broadcast_to(partition.labels, usable.shape)
    blocks = _blocks(np.bincount(runs.ravel(), usable.ravel()))
    given = 1.0 if fields.weights is None else fields.weights
    for _ in range(samples):
        weights = (given * _counts(rng, blocks)[runs]).astype(np.float32)
        yield x, options | {"weights": weights.reshape(*fields.batch, *fields.shape)}


def _needs_bands(model: AutoModel, sites: Shape) -> bool:
    """Whether all replicates share a covariate, on enough sites to cut into bands."""
    weights = [term.weight for term in model.terms if term.weight is not None]
    is_shared = any(weight.ndim <= model.ndim for weight in weights)
    return is_shared and math.prod(sites) >= robust.RUNS


def _resampled_replicates(
    rng: np.random.Generator,
    model: AutoModel | LatentField,
    x: Observations,
    samples: int,
    options: _Options,
) -> Iterator[tuple[Observations, _Options]]:
    """For fits that take no weights: whole replicates, repeated as they were drawn."""
    data = as_numbers(x)
    if isinstance(model, LatentField):
        n_axes = model.ndim
        varies = len(model.shape_of_mean) > n_axes
    else:
        n_axes = model.graph.ndim + len(model.family.event_shape)
        has_masks = np.ndim(options.get("mask", 0)) > model.graph.ndim
        varies = has_masks or bool(model.lags or model.replicates)
    replicates = data.reshape(-1, *data.shape[-n_axes:])
    if len(replicates) < robust.LEAST_REPLICATES or varies:
        raise ModelError(
            f"this fit can resample only whole replicates: {robust.LEAST_REPLICATES} "
            "or more, which share their mask and covariates. Pass simulate=True"
        )
    blocks = _blocks(np.ones(len(replicates)))
    for _ in range(samples):
        yield replicates.repeat(_counts(rng, blocks), axis=0), options


def _blocks(weights: Float[Host, " runs"]) -> Host:
    """The block of each run, numbered without gaps. Empty runs join a neighbour."""
    blocks = np.asarray(robust.block_of_runs(weights, _BLOCKS))
    used = np.unique(blocks[weights > 0])
    if len(used) < 2:
        raise DataError("the data is too small to cut into blocks; pass simulate=True")
    return np.asarray(np.minimum(np.searchsorted(used, blocks), len(used) - 1))


def _counts(rng: np.random.Generator, blocks: Host) -> Host:
    """How often each run's block is drawn.

    Drawing one fewer than there are blocks gives the right variance (Rao and Wu 1988).
    """
    n_blocks = blocks.max() + 1
    drawn = rng.integers(n_blocks, size=n_blocks - 1)
    return np.asarray(np.bincount(drawn, minlength=n_blocks)[blocks])
