"""Drawing missing values."""

import functools
import math
import typing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mixedstate import limits
from mixedstate.arrays import (
    Data,
    Host,
    Numeric,
    SameArray,
    as_float,
    as_numbers,
    is_traced,
    namespace,
)
from mixedstate.control import is_being_staged
from mixedstate.errors import ModelError
from mixedstate.families.mixed import MixedState
from mixedstate.fields import (
    Fields,
    alignment_of,
    check_fields,
    for_each_replicate,
    in_site_order,
)
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.restriction import Restriction
from mixedstate.inference.sampling.burn_in import require_finite, sweeps_needed
from mixedstate.inference.sampling.chains import Sampler, advance, whole_fields
from mixedstate.inference.sampling.conditional import draw_gaps
from mixedstate.inference.sampling.gaps import GapBurnIn
from mixedstate.inference.sampling.gibbs import OVER_RELAXED
from mixedstate.inference.sampling.pathwise import refuse_biased_derivative
from mixedstate.inference.sampling.records import filled_forward
from mixedstate.inference.sampling.run import Run, begin, require_at_least
from mixedstate.inference.sampling.starts import initial_fields
from mixedstate.inference.tracing import host_error, on_host
from mixedstate.latent.field import LatentField
from mixedstate.model import AutoModel
from mixedstate.names import is_data_array
from mixedstate.noise import fold, key_words


def impute(
    key: PRNGKeyArray,
    model: AutoModel | LatentField,
    x: Data,
    *,
    draws: int = 1,
    sweeps: Numeric | None = None,
    mask: Data | None = None,
    engine: Sampler | None = None,
    burn_in: GapBurnIn | None = None,
) -> Any:
    """Draw the missing sites given the rest.

    An ordinary call simulates only the missing sites, so its cost follows their number.
    A latent field needs no sweeps and no engine, and runs outside `jit`. Under lagged
    terms, each gap is drawn given its own field and the earlier ones, outside `jit`.

    With `sweeps=`, this also runs under `jit` and `vmap`, where the key, the model, the
    data with its gaps and the mask may all be traced. It then sweeps the whole field
    with the observed sites clamped. Those draws have the same law, but they are not the
    ones that an ordinary call makes from the same key. A traced value outside the
    support makes every gap NaN. Derivatives are as in `sample`.

    Args:
        key: A JAX random key.
        model: A model with all its values set.
        x: Data in which NaN or a masked entry is missing. Leading axes are replicates.
        draws: How many completions, each from its own chain.
        sweeps: Run exactly this many. By default, run until converged, which cannot be
            done under `jit`.
        mask: True at the sites that exist. The others are returned as they came.
        engine: `Gibbs(relaxation=0.9)` by default. Without `sweeps`, a few missing
            sites are drawn exactly, and a gap with several phases has them weighed.
        burn_in: The test of convergence when there is no `sweeps`. It is `GapBurnIn()`
            by default.

    Returns:
        An array of shape (draws, *x.shape) in which observed values are unchanged. It
        is a JAX array under a transformation, and otherwise a NumPy array, or for a
        `DataArray` one with the same coordinates and a leading dimension "draw".
    """
    require_at_least(1, draws, "draws")
    if isinstance(model, LatentField):
        from mixedstate.inference.latent import verbs

        verbs.refuse(sweeps=sweeps, engine=engine, burn_in=burn_in)
        with on_host(model, key):
            filled = verbs.impute(key, model, x, mask, draws)
    elif is_traced((key, model, x, mask, sweeps)) or is_being_staged():
        sampler = engine or OVER_RELAXED
        return _impute_traced(key, model, x, mask, draws, sweeps, sampler)
    else:
        filled = _impute_on_host(key, model, x, mask, draws, sweeps, engine, burn_in)

    if is_data_array(x):
        return typing.cast(Any, x).expand_dims(draw=draws).copy(data=filled)
    return filled


def _impute_on_host(
    key: PRNGKeyArray,
    model: AutoModel,
    x: Data,
    mask: Data | None,
    draws: int,
    sweeps: Numeric | None,
    engine: Sampler | None,
    burn_in: GapBurnIn | None,
) -> Float[Host, "draws ..."]:
    sampler = engine or OVER_RELAXED
    data = in_site_order(model, x)
    fields = check_fields(model, data, mask)
    limits.require(draws * data.size, limits.VALUES, "values in all draws")
    law = _law_of(model, fields)

    filled = np.repeat(data.reshape(1, *fields.values.shape), draws, axis=0)
    if fields.missing is not None:
        if model.lags:
            records = filled_forward(key_words(key), model, fields, draws, sweeps)
            drawn = records[:, fields.missing]
        elif sampler.guarantee is Guarantee.EXACT:
            drawn = _draw_exactly(key, law, fields, draws, sampler)
        else:
            values = np.asarray(fields.values)
            gaps = Restriction.of(law, values, np.asarray(fields.missing))
            if sweeps is None:
                rule = burn_in or GapBurnIn()
                drawn = draw_gaps(key_words(key), gaps, draws, engine, rule)
            else:
                drawn = _run_on_gaps(key, gaps.model(), draws, sweeps, sampler)
        filled[:, fields.missing] = _with_exact_atoms(model, drawn, filled.dtype)
    return alignment_of(model, x).undo(filled.reshape(draws, *data.shape))


def _with_exact_atoms(
    model: AutoModel, drawn: SameArray, dtype: DTypeLike
) -> SameArray:
    """Draws in the data's precision, in which an atom such as 0.1 has more digits."""
    widened = drawn.astype(dtype)
    family = model.family
    if isinstance(family, MixedState):
        for code, is_atom in zip(family.codes, family.at_atoms(drawn)):
            widened = namespace(drawn).where(family.per_event(is_atom), code, widened)
    return widened


def _law_of(model: AutoModel, fields: Fields) -> AutoModel:
    """The checked law of each field, given any earlier ones."""
    model, _ = for_each_replicate(model, fields)
    model.require_integrable(fields.shape)
    return model.explicit(fields.shape, fields.present)


def _draw_exactly(
    key: PRNGKeyArray, model: AutoModel, fields: Fields, draws: int, engine: Sampler
) -> Host:
    """Independent draws with axes (draws, missing sites, *event)."""
    # Each replicate is one chain, so the engine's limit on sites applies to each.
    batch = (len(fields.values),)
    run = Run(
        key, model, engine, batch, fields.shape, fields.values, free=fields.missing
    )
    by_replicate: Host = run.trace(whole_fields, draws=draws).values
    return by_replicate.swapaxes(0, 1)[:, fields.missing]


def _run_on_gaps(
    key: PRNGKeyArray, gaps: AutoModel, draws: int, sweeps: Numeric, engine: Sampler
) -> Float[Host, "draws missing *event"]:
    """So many sweeps of `gaps`, the conditional law of the missing sites."""
    assert gaps.shape is not None
    require_at_least(0, sweeps, "sweeps")
    # The gaps inherit integrability from the whole model, so this skips `Run.of`.
    chains, seed = begin(Run(key, gaps, engine, (draws,), gaps.shape))
    _, fields = advance(chains, seed, sweeps)
    require_finite(fields)
    return np.asarray(fields)


def _impute_traced(
    key: PRNGKeyArray,
    model: AutoModel,
    x: Data,
    mask: Data | None,
    draws: int,
    sweeps: Numeric | None,
    engine: Sampler,
) -> Float[Array, "draws ..."]:
    """Check whatever is concrete, and impute without knowing where the gaps are."""
    if engine.guarantee is Guarantee.EXACT:
        raise host_error(engine)
    if model.lags:
        raise ModelError("under jit, impute takes no lags; pass model.given_past(x)")
    data = as_float(x) if is_traced(x) else as_numbers(x)
    model, data = refuse_biased_derivative((model, data), model.family, engine)
    if sweeps is None:
        raise sweeps_needed()

    fields = check_fields(model, data, mask)
    require_at_least(0, sweeps, "sweeps")
    n_sites = draws * math.prod((*fields.batch, *fields.shape))
    limits.require(n_sites, limits.SITES, "sites in all chains")
    model = _law_of(model, fields)

    # Observed values are taken from the data, which may be more precise than a chain.
    replicates = jnp.asarray(data).reshape(1, *fields.values.shape)
    filled = jnp.repeat(replicates, draws, axis=0)
    if fields.missing is not None:
        drawn = _sweep_gaps(
            key, model, fields.values, fields.missing, sweeps, draws, engine
        )
        if fields.weights is not None:
            # `check_fields` marks traced data outside the support with weights of NaN.
            drawn = jnp.where(jnp.isnan(fields.weights).any(), jnp.nan, drawn)
        missing = model.family.per_event(fields.missing[None])
        drawn = _with_exact_atoms(model, drawn, filled.dtype)
        filled = jnp.where(missing, drawn, filled)
    return filled.reshape(draws, *data.shape)


@functools.partial(jax.jit, static_argnames=("draws", "engine"))
def _sweep_gaps(
    key: PRNGKeyArray,
    model: AutoModel,
    values: Float[Array, "replicates *field"],
    missing: Bool[Array, "replicates *sites"],
    sweeps: Array,
    draws: int,
    engine: Sampler,
) -> Float[Array, "draws replicates *field"]:
    """Run one chain for each draw and replicate, with all but its gaps clamped.

    Absent sites hold the vacant value, whose statistics are zero.
    """

    def for_each_draw(array: Array) -> Array:
        return jnp.tile(array, (draws, *[1] * (array.ndim - 1)))

    model = model.of_replicates(np.tile(np.arange(len(values)), draws))
    seed = key_words(key)
    free = for_each_draw(missing)
    guess = initial_fields(fold(seed, 0), model, free.shape, "half", engine.dtype)
    given = for_each_draw(values).astype(guess.dtype)
    start = jnp.where(model.family.per_event(free), guess, given)
    chains = engine.start(model, start, free).advance(fold(seed, 1), sweeps)
    return chains.fields().reshape(draws, *values.shape)
