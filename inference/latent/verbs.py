"""What the verbs do for a latent field."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from mixedstate import limits
from mixedstate.arrays import AnyArray, Data, Host, as_numbers, first_index
from mixedstate.errors import DataError, ModelError
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.guarantee import Engine
from mixedstate.inference.latent import drawing, stations
from mixedstate.inference.latent.filling import draw_residuals
from mixedstate.inference.latent.readings import Readings
from mixedstate.latent.field import LatentField
from mixedstate.latent.marginal import Intervals
from mixedstate.noise import generator, key_words
from mixedstate.threads import one_blas_thread

# Data counts as signed if each side of the first atom has this share of the other
# values.
_SIGNED_SHARE = 0.05
# Fewer readings than this say too little about a marginal and a kernel.
_LEAST_READINGS = 10


@runtime_checkable
class LatentFitter(Engine, Protocol):
    """An engine for the `fit` of a latent field."""

    def fit_latent(
        self,
        model: LatentField,
        readings: Readings,
        max_steps: int | None,
        rng: np.random.Generator,
    ) -> Fit[LatentField]:
        """Estimate all but the marginal, which is set."""


@one_blas_thread()
def fit(
    model: LatentField,
    x: Data,
    mask: Data | None,
    engine: Engine | None,
    settings: Settings,
    key: PRNGKeyArray,
) -> Fit[LatentField]:
    """The marginal comes from the values alone, and the rest from an engine."""
    if settings != Settings(max_steps=settings.max_steps):
        raise ModelError("a latent field takes no optimizer, ridge or errors")
    readings = _with_covariates_only(model, Readings.of(model, x, mask))
    n_read = np.isfinite(readings.values).sum()
    if n_read < _LEAST_READINGS:
        raise DataError(f"{n_read} readings are too few to fit a latent field")
    model = model.replace(
        marginal=stations.marginal_of(model, readings), station_covariance=None
    )
    engine = engine or _default_engine(model, readings)
    if not isinstance(engine, LatentFitter):
        raise ModelError(
            f"{type(engine).__name__} does not fit a latent field; LatentLikelihood "
            "and LatentCorrelations do"
        )
    return engine.fit_latent(
        model, readings, settings.max_steps, generator(key_words(key))
    )


def _default_engine(model: LatentField, readings: Readings) -> LatentFitter:
    """Only the fit by correlations lets the amplitude vary, as that of motion does."""
    if model.is_stationary and model.atoms:
        values = readings.values
        atom = values.dtype.type(model.atoms[0])
        sides = [np.count_nonzero(values < atom), np.count_nonzero(values > atom)]
        if min(sides) > _SIGNED_SHARE * sum(sides) and (values == atom).any():
            from mixedstate.inference.latent.by_correlations import LatentCorrelations

            return LatentCorrelations()
    from mixedstate.inference.latent.by_likelihood import LatentLikelihood

    return LatentLikelihood()


def _with_covariates_only(model: LatentField, readings: Readings) -> Readings:
    """The readings, less those at sites where a covariate is missing."""
    values = readings.values
    for covariate in model.covariates.values():
        values = np.where(np.isfinite(readings.spread(covariate)), values, np.nan)
    return readings._replace(values=values)


def refuse(**options: object) -> None:
    """Raise if any of these options of Markov chains is given."""
    given = [name for name, value in options.items() if value is not None]
    if given:
        raise ModelError(
            f"a latent field is drawn without Markov chains, so it takes no {given[0]}"
        )


def refuse_chain(
    init: object, sweeps: object, clamp: object, atom_share: object, engine: object
) -> None:
    """The same for `sample` and `simulate`, whose `init` may name a start."""
    refuse(sweeps=sweeps, clamp=clamp, atom_share=atom_share, engine=engine)
    refuse(init=None if isinstance(init, str) else init)


def sample(
    key: PRNGKeyArray,
    model: LatentField,
    shape: Sequence[int] | None,
    chains: int | None,
    draws: int | None,
    hold: bool,
) -> Float[AnyArray, "..."]:
    """Exact and independent draws."""
    batch = tuple(count for count in (chains, draws) if count is not None)
    if min(batch, default=1) < 1:
        raise DataError(f"chains and draws must be at least 1, not {min(batch)}")
    return drawing.draw(key, model, model.resolve_shape(shape), batch, hold)


def impute(
    key: PRNGKeyArray, model: LatentField, x: Data, mask: Data | None, draws: int
) -> Float[Host, "draws ..."]:
    """The data, with its missing sites drawn."""
    marginal, _ = model.parts()
    readings = Readings.of(model, x, mask)
    data = as_numbers(x)
    limits.require(draws * data.size, limits.VALUES, "values in all draws")
    filled = np.repeat(data.reshape(1, *readings.values.shape), draws, axis=0)
    missing = readings.missing
    if not missing.any():
        return filled.reshape(draws, *data.shape)

    mean = readings.spread(model.mean())
    unknown = missing & ~np.isfinite(mean)
    if unknown.any():
        raise DataError(
            "a covariate is missing at a site that is to be filled, at index "
            f"{first_index(unknown.reshape(data.shape))}"
        )
    lower, upper = readings.intervals(model)
    allowed = Intervals(lower - mean, upper - mean)
    rng = generator(key_words(key))
    scores = draw_residuals(rng, model, readings.shape, allowed, missing, draws).T
    scores += mean[missing]
    _, sites = np.nonzero(missing)
    filled[:, missing] = marginal.quantile(scores, sites)
    return filled.reshape(draws, *data.shape)
