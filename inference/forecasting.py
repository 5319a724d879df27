"""The verb that draws what comes next."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, Real

from mixedstate.arrays import AnyArray, Data, Host, Numeric, Shape, unchecked_copy
from mixedstate.errors import DataError, ModelError
from mixedstate.fields import alignment_of, check_fields
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.inference.sampling.records import Forward, Record, steps_of
from mixedstate.inference.sampling.run import require_at_least
from mixedstate.inference.structure import require_auto_model
from mixedstate.inference.tracing import on_host
from mixedstate.model import AutoModel
from mixedstate.names import axis_names
from mixedstate.noise import key_words
from mixedstate.terms import SiteTerm

# A record that is drawn from nothing first runs for this many steps, to forget that.
_WARM_UP = 100
# Gaps in the last fields are drawn from a run over this many earlier ones.
_LEAD_IN = 30


def forecast(
    key: PRNGKeyArray,
    model: AutoModel,
    past: Data,
    *,
    steps: int | None = None,
    draws: int = 100,
    sweeps: Numeric | None = None,
) -> Real[Host, "draws ..."]:
    """Draw the fields that follow a record, under a model with lagged terms.

    Args:
        key: A JAX random key.
        model: A model with all its values set. Covariates that vary in time are those
            of the steps to come, as from `model.with_covariates(future)`.
        past: The record so far, with time along its first axis, or its last field.
            Gaps are drawn given the fields up to them.
        steps: How many fields to draw: by default one, or one for each covariate row.
        draws: How many independent futures.
        sweeps: The Gibbs sweeps at each step. By default, as many as converge.

    Returns:
        An array of shape (draws, steps, *sites). If `past` is labelled, each draw has
        its order of axes and of sites.

    Example:
        >>> import jax
        >>> import mixedstate as ms
        >>> from mixedstate import inference
        >>> terms = [ms.SiteTerm("persistence", "x", 50.0, lag=ms.Lag("x"))]
        >>> model = ms.AutoModel(ms.Bernoulli(), ms.Graph.complete(2), terms)
        >>> key = jax.random.key(0)
        >>> inference.forecast(key, model, [1, 1], steps=3, draws=1, sweeps=1).tolist()
        [[[1, 1], [1, 1], [1, 1]]]
    """
    require_auto_model(model, "forecast")
    if not model.lags:
        raise ModelError(
            "a forecast needs a lagged term, such as SiteTerm(..., lag=Lag('s'))"
        )
    require_at_least(1, draws, "draws")
    require_at_least(1, 1 if steps is None else steps, "steps")
    _require_future_covariates(model, past)
    engine = Gibbs()
    with on_host(engine, (key, model, past)):
        # The covariates are the future's, so the past need not suit them.
        timeless = unchecked_copy(model, terms=())
        known = _last_fields(model, timeless, past)
        future = Record.unknown(model, known.free.shape[1:], steps_of(model, steps))
        forward = Forward(model, draws, engine)
        drawn = forward.run(key_words(key), known.then(future), sweeps)
        fields = np.asarray(
            model.family.output(jnp.asarray(drawn[:, len(known.free) :]))
        )
    return alignment_of(timeless, past).undo(fields)


def _require_future_covariates(model: AutoModel, past: Data) -> None:
    """Raise if the covariates still carry the labels of the record itself."""
    for term in model.terms:
        names = term.labels.of_weight if isinstance(term, SiteTerm) else ()
        times = names[0] if len(names) > model.ndim else None
        if times is None or times.is_numbering:
            continue
        if any(own and times.texts[0] in own.texts for own in axis_names(past)):
            raise DataError(
                f"the covariate of term {term.name!r} starts at {times[0]}, which is "
                "in the past; pass model.with_covariates(future)"
            )


def _last_fields(model: AutoModel, timeless: AutoModel, past: Data) -> Record:
    """The end of a record. Its steps take the covariates of the first step to come."""
    fields = check_fields(timeless, past)
    model.resolve_shape(fields.shape)
    memory = max(lag.steps for lag in model.lags)
    if len(fields.batch) > 1 or len(fields.values) < memory:
        raise DataError(
            f"the past must be one record of {memory} or more fields, but its leading "
            f"axes are {fields.batch}"
        )
    gaps = np.zeros((len(fields.values), *fields.shape), bool)
    if fields.missing is not None:
        gaps = np.asarray(fields.missing)
    length = memory + _LEAD_IN if gaps[-memory:].any() else memory
    values = np.asarray(fields.values[-length:])
    return Record(values, gaps[-length:], np.zeros(len(values), int))


def sample_record(
    key: PRNGKeyArray,
    model: AutoModel,
    sites: Shape,
    chains: int | None,
    options: dict[str, Any],
) -> Real[AnyArray, "..."]:
    """`sample` under lagged terms, where draws follow one another in time."""
    engine = options["engine"] or Gibbs()
    has_start = not isinstance(options["init"], str) or options["clamp"] is not None
    is_plain = options["atom_share"] is None and options["thin"] == 1
    if has_start or not is_plain or not isinstance(engine, Gibbs):
        raise ModelError(
            "a model with lagged terms is drawn by Gibbs, and takes no init, clamp, "
            "thin or atom_share; to go on from some fields, use forecast"
        )
    draws = options["draws"]
    require_at_least(1, 1 if draws is None else draws, "draws")
    with on_host(engine, (key, model)):
        steps = np.pad(steps_of(model, draws), (_WARM_UP, 0))
        forward = Forward(model, chains or 1, engine)
        record = Record.unknown(model, sites, steps)
        drawn = forward.run(key_words(key), record, options["sweeps"])
        fields = model.family.output(jnp.asarray(drawn[:, _WARM_UP:]))
    if draws is None and not model.replicates:
        fields = fields[:, 0]
    return fields[0] if chains is None else fields
