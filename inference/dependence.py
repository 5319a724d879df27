"""Testing whether neighbours depend on each other at all."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mixedstate import density
from mixedstate.arrays import (
    Data,
    Host,
    Observations,
    default_key,
    detached,
    unchecked_copy,
)
from mixedstate.errors import DataError, ModelError
from mixedstate.fields import check_fields, for_each_replicate
from mixedstate.inference.fitting.fit import fit
from mixedstate.inference.fitting.targets import calibrated
from mixedstate.inference.progress import Progress
from mixedstate.inference.sampling.run import require_at_least
from mixedstate.inference.sampling.sample import sample
from mixedstate.inference.structure import require_auto_model
from mixedstate.model import AutoModel
from mixedstate.table import Table, Tabular
from mixedstate.terms import EdgeTerm, SiteTerm

# With this many observed sites the statistic is close to χ², and nothing is simulated.
_MANY_SITES = 5000


@dataclasses.dataclass(frozen=True, repr=False)
class DependenceTest(Tabular):
    """The evidence against independent sites.

    Attributes:
        statistic: The score statistic of all the couplings together.
        degrees_of_freedom: How many distinct couplings there are.
        p: The probability of so large a statistic, if the sites are independent.
        z: Each coupling's own standardised score. It is positive for attraction.
    """

    statistic: float
    degrees_of_freedom: int
    p: float
    z: dict[str, float]

    def to_table(self) -> Table:
        """One row for each coupling."""
        title = (
            f"No spatial dependence: score statistic {self.statistic:.3g} on "
            f"{self.degrees_of_freedom} degrees of freedom, p = {self.p:.3g}"
        )
        return Table({"coupling": list(self.z), "z": list(self.z.values())}, title)


def dependence_test(
    model: AutoModel,
    x: Observations,
    *,
    mask: Data | None = None,
    samples: int = 199,
    key: PRNGKeyArray | None = None,
) -> DependenceTest:
    """Test that the sites are independent, given the model's covariates and lags.

    The model is fitted without its edge terms. Each of those then has a score: the sum
    over edges of the products of the residuals S − E[S], as in Moran's I. Scores are
    standardised by their scatter between edges, so the test does not need the family to
    have the right variance. A term with a value for each edge is tested as a shared
    one.

    Args:
        model: A model with edge terms. Their values play no part.
        x: The data. Leading axes are replicates, and NaN is missing.
        mask: True at the sites that exist.
        samples: Under 5,000 sites, p comes from refits to so many simulated data sets.
            Otherwise, and with 0, it comes from the χ² law.
        key: A random key for them.
    """
    from scipy import stats

    require_auto_model(model, "dependence_test")
    require_at_least(0, samples, "samples")
    model = calibrated(model, x)
    model, fields = for_each_replicate(model, check_fields(model, x, mask))
    couplings = tuple(term for term in model.terms if isinstance(term, EdgeTerm))
    if not couplings or any(term.table is not None for term in couplings):
        raise ModelError(
            "a test of dependence needs edge terms, written as pairs of statistics"
        )
    site_terms = tuple(term for term in model.terms if isinstance(term, SiteTerm))
    independent = unchecked_copy(model, terms=site_terms, centred=False)
    seen = np.asarray(fields.observed)

    def scores_of(values: Host) -> tuple[AutoModel, Host, Host]:
        """The fit without edges, its couplings' scores, and their covariance."""
        null = independent
        if not all(term.fixed for term in site_terms):
            null = fit(independent, values, mask=seen, errors="model").model
        with jax.enable_x64(True):
            arguments = detached((null, couplings, values.astype(float), seen))
            scores, covariance = jax.device_get(_scores(*arguments))
        return null, scores, covariance

    null, scores, covariance = scores_of(np.asarray(fields.values))
    statistic, rank = _statistic(scores, covariance)
    if not rank:
        raise DataError("no two neighbours are both observed, and vary")
    p = float(stats.chi2.sf(statistic, rank))
    if samples and seen.sum() < _MANY_SITES:
        others = []
        for values in _simulated(default_key(key), null, seen, samples):
            try:
                others.append(_statistic(*scores_of(values)[1:])[0])
            except DataError:  # such as a draw that is all atoms
                others.append(0.0)
        p = (1 + sum(other >= statistic for other in others)) / (1 + samples)

    z = scores / np.sqrt(np.maximum(covariance.diagonal(), np.finfo(float).tiny))
    names = [term.name for term in couplings]
    return DependenceTest(statistic, rank, p, dict(zip(names, z.tolist())))


def _statistic(scores: Host, covariance: Host) -> tuple[float, int]:
    """Uᵀ V⁻¹ U, and the rank of V."""
    spreads = np.sqrt(covariance.diagonal())
    varies = spreads > 0
    z = scores[varies] / spreads[varies]
    correlation = covariance[np.ix_(varies, varies)] / np.outer(
        spreads[varies], spreads[varies]
    )
    solved, _, rank, _ = np.linalg.lstsq(correlation, z, rcond=1e-10)
    return float(z @ solved), int(rank)


def _simulated(
    key: PRNGKeyArray, null: AutoModel, seen: Host, samples: int
) -> Iterator[Host]:
    """Data sets of independent sites, for which one sweep is an exact draw."""
    copies = 1 if null.replicates else len(seen)
    drawn = np.asarray(
        sample(key, null, seen.shape[1:], sweeps=1, chains=samples * copies)
    )
    progress = Progress("Refitting")
    by_sample = drawn.reshape(samples, *seen.shape, *null.family.event_shape)
    for number, values in enumerate(by_sample):
        progress.report(f"{number} of {samples}")
        yield values


@jax.jit
def _scores(
    null: AutoModel, couplings: tuple[EdgeTerm, ...], values: Array, seen: Array
) -> tuple[Float[Array, " couplings"], Float[Array, "couplings couplings"]]:
    """The scores of different edges are uncorrelated, so their squares add up."""
    family = null.family
    graph = null.graph.without_reflection()
    means = family.mean(null.conditionals(values))
    residuals = {
        name: jnp.where(seen, statistic - mean, 0)
        for name, statistic, mean in zip(
            family.names, family.site_statistics(values), means
        )
    }
    rows = []
    for term in couplings:
        classes = np.array(graph.select(term.offsets))
        on_edges = density.term_statistic(
            unchecked_copy(term, shared=False), residuals, graph
        )
        by_class = on_edges.reshape(len(values), len(classes), -1)
        whole = jnp.zeros((len(values), len(graph.classes), by_class.shape[-1]))
        rows.append(whole.at[:, classes].set(by_class).ravel())
    by_edge = jnp.stack(rows)
    return by_edge.sum(axis=1), by_edge @ by_edge.T
