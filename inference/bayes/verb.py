"""The verb that draws a model's parameters."""

import dataclasses
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from mixedstate import limits
from mixedstate.arrays import Data, Host, Observations
from mixedstate.errors import ModelError
from mixedstate.fields import Fields, check_fields
from mixedstate.inference.bayes.adjusted import AdjustedPseudoLikelihood, Draws
from mixedstate.inference.bayes.prior import LogPrior
from mixedstate.inference.diagnostics import diagnose
from mixedstate.inference.fitting import tables
from mixedstate.inference.fitting.coordinates import FreeTerms
from mixedstate.inference.fitting.lagged import as_regression
from mixedstate.inference.fitting.targets import calibrated
from mixedstate.inference.guarantee import Engine
from mixedstate.inference.sampling.run import require_at_least
from mixedstate.inference.status import Status
from mixedstate.inference.structure import require_auto_model
from mixedstate.inference.tracing import on_host
from mixedstate.model import AutoModel
from mixedstate.table import Column, Table, Tabular, describe

_MOST_PARAMETERS = 512
_MOST_VALUES = 2**27
# Chains count as mixed below this R-hat, and with this effective sample size.
_LARGEST_R_HAT = 1.05
_LEAST_ESS = 100


@runtime_checkable
class PosteriorSampler(Engine, Protocol):
    """An engine for `posterior`."""

    def posterior(
        self,
        key: PRNGKeyArray,
        model: AutoModel,
        fields: Fields,
        log_prior: LogPrior | None,
        chains: int,
        draws: int,
    ) -> Draws:
        """Draw the free terms of a model, given checked data."""


@dataclasses.dataclass(frozen=True, repr=False)
class Posterior(Tabular):
    """Draws of a model's free terms. Printing it gives a table.

    Attributes:
        draws: Those of each term, with axes (chain, draw, ...) as ArviZ takes them.
        model: The model at the posterior mean.
        diagnostics: The R-hat and the effective sample size of each term.
        status: "stopped" if the chains or the simulations behind them did not settle.
            Otherwise it is "approximate", or for `Exchange` "converged".
    """

    draws: dict[str, Float[Host, "chains draws ..."]]
    model: AutoModel
    diagnostics: Table
    status: Status

    def model_at(self, chain: int, draw: int) -> AutoModel:
        """The model at one draw, as a posterior predictive check needs it."""
        return self.model.with_params(
            {name: values[chain, draw] for name, values in self.draws.items()}
        )

    def to_table(self) -> Table:
        """One row for each free term."""
        pooled = [d.reshape(-1, *d.shape[2:]) for d in self.draws.values()]
        columns: dict[str, Column] = {
            "parameter": list(self.draws),
            "mean": [describe(d.mean(axis=0)) for d in pooled],
            "sd": [describe(d.std(axis=0)) for d in pooled],
            "2.5%": [describe(np.quantile(d, 0.025, axis=0)) for d in pooled],
            "97.5%": [describe(np.quantile(d, 0.975, axis=0)) for d in pooled],
            "r_hat": self.diagnostics.columns["r_hat"],
            "ess": self.diagnostics.columns["ess"],
        }
        title = f"{self.model.name}: posterior, {len(pooled[0]):,} draws, {self.status}"
        return Table(columns, title)


def posterior(
    key: PRNGKeyArray,
    model: AutoModel,
    x: Observations,
    *,
    prior: LogPrior | None = None,
    engine: PosteriorSampler | None = None,
    chains: int = 4,
    draws: int = 1000,
    mask: Data | None = None,
) -> Posterior:
    """Draw the terms of a model that are not fixed, from their posterior.

    Every draw obeys the terms' bounds and makes the model integrable. Unlike the errors
    of `fit`, a posterior trusts the model.

    Args:
        key: A JAX random key.
        model: The model.
        x: The data. Leading axes are replicates, and NaN is missing.
        prior: A JAX function from the free terms' values, by name, to their log
            density. The default is the weak prior of a fit, which is all but flat.
        engine: `AdjustedPseudoLikelihood()` by default, or `Exchange()`.
        chains: How many chains.
        draws: How many draws each keeps, after its warm-up.
        mask: True at the sites that exist.
    """
    require_auto_model(model, "posterior")
    require_at_least(1, chains, "chains")
    require_at_least(4, draws, "draws")
    engine = engine or AdjustedPseudoLikelihood()
    if not hasattr(engine, "posterior"):
        raise ModelError(f"{type(engine).__name__} does not draw a posterior")
    if prior is not None and not callable(prior):
        raise ModelError("prior= is a function from the parameters to a log density")

    with on_host(engine, (key, model, x, mask)):
        model = calibrated(model, x)
        products = tables.as_products(model) if tables.has_table(model) else model
        past_key, key = jax.random.split(key)
        fields = check_fields(model, x, mask)
        regression, fields = as_regression(products, fields, past_key)
        free = FreeTerms.of(regression, fields.shape)
        limits.require(free.size, _MOST_PARAMETERS, "parameters for a posterior")
        limits.require(chains * draws * free.size, _MOST_VALUES, "values in all draws")
        found = engine.posterior(key, regression, fields, prior, chains, draws)

    coordinates = found.prior.region.coordinates
    flat = np.asarray(coordinates.values(found.points.reshape(-1, free.size).T)).T
    by_term: dict[str, Any] = {
        term.name: flat[:, free.slices[term.name]].reshape(chains, draws, *term.shape)
        for term in free.terms
    }
    means = {name: values.mean(axis=(0, 1)) for name, values in by_term.items()}
    diagnostics = diagnose(by_term)
    status = found.status if _has_mixed(diagnostics) else Status.STOPPED
    return Posterior(by_term, model.with_params(means), diagnostics, status)


def _has_mixed(diagnostics: Table) -> bool:
    return all(
        (row["r_hat"] or 1) < _LARGEST_R_HAT and (row["ess"] or 0) > _LEAST_ESS
        for row in diagnostics.rows()
    )
