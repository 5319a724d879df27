"""Lagged terms as ordinary covariates, read from a record of fields."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mixedstate.arrays import AnyArray, Numeric, detached, is_traced
from mixedstate.errors import DataError
from mixedstate.families.base import AbstractFamily
from mixedstate.graphs.base import AbstractGraph
from mixedstate.natural import accumulate
from mixedstate.terms import Lag, SiteTerm, Term

Record = Float[Array, "..."]
"""One number at each site of some fields, with axes (*records, time, *sites)."""


def lags_of(terms: Sequence[Term]) -> tuple[Lag, ...]:
    """The distinct lags of some terms."""
    lags = [term.lag for term in terms if isinstance(term, SiteTerm)]
    return tuple(lag for lag in dict.fromkeys(lags) if lag is not None)


def bound(terms: Sequence[Term], pasts: Mapping[Lag, AnyArray]) -> tuple[Term, ...]:
    """The terms with these values of their lags."""
    return tuple(
        term.given_past(pasts[term.lag])
        if isinstance(term, SiteTerm) and term.lag is not None
        else term
        for term in terms
    )


def read(
    lag: Lag,
    family: AbstractFamily,
    graph: AbstractGraph,
    values: Float[AnyArray, "..."],
    seen: Bool[AnyArray, "..."],
) -> tuple[Record, Bool[Array, "..."]]:
    """What a lag takes from some fields, and where that is known."""
    statistic = family.site_statistics(jnp.asarray(values))[family.index(lag.statistic)]
    statistic = jnp.where(seen, statistic, 0)
    if not lag.neighbours:
        return statistic, jnp.asarray(seen)

    counts = graph.neighbour_sums(jnp.asarray(seen, statistic.dtype))
    exists = jnp.ones(seen.shape[-graph.ndim :], statistic.dtype)
    if graph.mask is not None:
        exists = jnp.where(graph.mask, exists, 0)
    is_isolated = jnp.broadcast_to(graph.neighbour_sums(exists) == 0, counts.shape)
    means = graph.neighbour_sums(statistic) / jnp.maximum(counts, 1)
    return jnp.asarray(means), jnp.asarray((counts > 0) | is_isolated)


def pasts_of(
    lags: Sequence[Lag],
    family: AbstractFamily,
    graph: AbstractGraph,
    values: Float[AnyArray, "..."],
    seen: Bool[AnyArray, "..."],
) -> tuple[dict[Lag, AnyArray], Bool[AnyArray, "..."]]:
    """The value of each lag throughout a record, and where any of them is unknown.

    It is unknown at the start and after a gap. The site's mean then stands in for it.
    """
    time = seen.ndim - graph.ndim - 1
    length = seen.shape[time] if time >= 0 else 1
    longest = max(lag.steps for lag in lags)
    if length <= longest:
        raise DataError(
            f"the model looks {longest} fields back, so it needs a record of more than "
            f"that, with time along the axis before the sites; the data has {length}"
        )

    if is_traced((family, graph, values, seen)):
        by_lag, unknown = _pasts(tuple(lags), family, graph, values, seen)
    else:
        # Concrete covariates are NumPy arrays in float64.
        with jax.core.eval_context(), jax.enable_x64(True):
            arguments = detached((family, graph, np.asarray(values, float), seen))
            by_lag, unknown = jax.device_get(_pasts(tuple(lags), *arguments))
    return dict(zip(lags, by_lag)), unknown


@jax.jit(static_argnums=0)
def _pasts(
    lags: tuple[Lag, ...],
    family: AbstractFamily,
    graph: AbstractGraph,
    values: Array,
    seen: Array,
) -> tuple[list[Record], Bool[Array, "..."]]:
    time = seen.ndim - graph.ndim - 1

    def delayed(record: Array, steps: int) -> Array:
        widths = [(0, 0)] * record.ndim
        widths[time] = (steps, 0)
        return jax.lax.slice_in_dim(jnp.pad(record, widths), 0, -steps, axis=time)

    pasts = []
    unknown = jnp.zeros(seen.shape, bool)
    for lag in lags:
        readings, known = read(lag, family, graph, values, seen)
        count = known.sum(time, readings.dtype, keepdims=True)
        mean = readings.sum(time, keepdims=True) / jnp.maximum(count, 1)
        was_known = delayed(known, lag.steps)
        pasts.append(jnp.where(was_known, delayed(readings, lag.steps), mean))
        unknown |= ~was_known
    return pasts, unknown


def feedback(terms: Sequence[Term]) -> dict[str, Numeric]:
    """How strongly each statistic's past acts on it, summed over the lags."""
    totals: dict[str, Numeric] = {}
    for term in terms:
        if isinstance(term, SiteTerm) and term.labels.past and term.value is not None:
            name = term.labels.past.statistic
            accumulate(totals, name, dict(term.statistics).get(name, 0.0) * term.value)
    return totals
