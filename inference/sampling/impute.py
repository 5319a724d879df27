"""Drawing missing values."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mixedstate import limits
from mixedstate.arrays import Data, Host, Numeric, Shape, as_float, is_traced
from mixedstate.errors import DataError
from mixedstate.fields import Fields, as_numbers, check_fields
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.restriction import Restriction
from mixedstate.inference.sampling.burn_in import require_finite, sweeps_needed
from mixedstate.inference.sampling.chains import Sampler, whole_fields
from mixedstate.inference.sampling.gaps import GapBurnIn, advance
from mixedstate.inference.sampling.gibbs import OVER_RELAXED
from mixedstate.inference.sampling.pathwise import refuse_biased_derivative
from mixedstate.inference.sampling.run import Run, begin, require_at_least, split_axes
from mixedstate.inference.sampling.starts import initial_fields
from mixedstate.inference.tracing import host_error, is_compiling
from mixedstate.model import AutoModel
from mixedstate.noise import fold, key_words

# Only the gaps are simulated, so the result may be larger than any batch of chains.
_MOST_VALUES = 4 * limits.SITES


def impute(
    key: PRNGKeyArray,
    model: AutoModel,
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

    With `sweeps=`, this also runs under `jit` and `vmap`, where the key, the model, the
    data with its gaps and the mask may all be traced. It then sweeps the whole field
    with the observed sites clamped. Those draws have the same law, but they are not the
    ones that an ordinary call makes from the same key. Traced values are not validated,
    and derivatives are as in `sample`.

    Args:
        key: A JAX random key.
        model: A model with all its values set.
        x: Data in which NaN or a masked entry is missing. Leading axes are replicates.
        draws: How many completions, each from its own chain.
        sweeps: Run exactly this many. By default, run until converged, which cannot be
            done under `jit`.
        mask: True at the sites that exist. The others are returned as they came.
        engine: `Gibbs(relaxation=0.9)` by default.
        burn_in: The test of convergence when there is no `sweeps`. It is `GapBurnIn()`
            by default.

    Returns:
        An array of shape (draws, *x.shape) in which observed values are unchanged. It
        is a JAX array under a transformation, and otherwise a NumPy array, or for a
        `DataArray` one with the same coordinates and a leading dimension "draw".
    """
    if engine is None:
        engine = OVER_RELAXED
    if is_traced((key, model, x, mask, sweeps)) or is_compiling():
        return _impute_traced(key, model, x, mask, draws, sweeps, engine)

    fields = check_fields(model, x, mask)
    data = as_numbers(x)
    require_at_least(1, draws, "draws")
    limits.require(draws * data.size, _MOST_VALUES, "values in all draws")
    model.require_integrable(fields.shape)

    filled = np.repeat(data.reshape(1, *fields.values.shape), draws, axis=0)
    if fields.missing is not None:
        if engine.guarantee is Guarantee.EXACT:
            drawn = _draw_exactly(key, model, fields, draws, engine)
        else:
            gaps = Restriction.of(model, fields.values, fields.missing).model()
            drawn = _draw_gaps(key, gaps, draws, sweeps, engine, burn_in or GapBurnIn())
        filled[:, fields.missing] = drawn
    filled = filled.reshape(draws, *data.shape)

    # A DataArray is known by its methods, so that xarray need not be installed.
    if hasattr(x, "dims") and hasattr(x, "expand_dims"):
        return x.expand_dims(draw=draws).copy(data=filled)
    return filled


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


def _draw_gaps(
    key: PRNGKeyArray,
    gaps: AutoModel,
    draws: int,
    sweeps: Numeric | None,
    engine: Sampler,
    burn_in: GapBurnIn,
) -> Float[Host, "draws missing *event"]:
    """Draws from `gaps`, the conditional law of the missing sites."""
    assert gaps.shape is not None
    n_chains = draws
    if sweeps is None:
        n_chains = max(draws, burn_in.fewest_chains(math.prod(gaps.shape)))
    # The gaps inherit integrability from the whole model, so this skips `Run.of`.
    chains, seed = begin(Run(key, gaps, engine, (n_chains,), gaps.shape))
    if sweeps is None:
        fields = burn_in.run(chains, seed)
    else:
        require_at_least(0, sweeps, "sweeps")
        _, fields = advance(chains, seed, sweeps)
        require_finite(fields)
    return np.asarray(fields[:draws])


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
    if not is_traced(x):
        if not is_traced((model.family, model.graph, mask)):
            check_fields(model, x, mask)
        x = as_numbers(x)
    model, data = refuse_biased_derivative((model, as_float(x)), model.family, engine)
    if sweeps is None:
        raise sweeps_needed()

    require_at_least(1, draws, "draws")
    require_at_least(0, sweeps, "sweeps")
    batch, sites = split_axes(model, data.shape)
    if data.size == 0:
        raise DataError(f"the data is empty: its shape is {data.shape}")
    n_sites = draws * math.prod((*batch, *sites))
    limits.require(n_sites, limits.SITES, "sites in all chains")
    model.require_integrable(sites)

    exists = _existing_sites(model, mask, (*batch, *sites)).reshape(-1, *sites)
    replicates = data.reshape(-1, *data.shape[len(batch) :])
    filled: Array = _sweep_gaps(key, model, replicates, exists, sweeps, draws, engine)
    return filled.reshape(draws, *data.shape)


def _existing_sites(
    model: AutoModel, mask: Data | None, shape: Shape
) -> Bool[Array, "..."]:
    """Which sites lie inside both the graph's mask and the caller's."""
    exists = jnp.ones(shape, bool)
    for region in (model.graph.mask, mask):
        if region is None:
            continue
        if not is_traced(region):
            region = np.asarray(region, bool)
        flags = jnp.asarray(region, bool)
        if flags.shape != shape[len(shape) - flags.ndim :]:
            raise DataError(
                f"the mask has shape {flags.shape}, but the sites have shape {shape}"
            )
        exists &= jnp.broadcast_to(flags, shape)
    return exists


@functools.partial(jax.jit, static_argnames=("draws", "engine"))
def _sweep_gaps(
    key: PRNGKeyArray,
    model: AutoModel,
    data: Float[Array, "replicates *field"],
    exists: Bool[Array, "replicates *sites"],
    sweeps: Array,
    draws: int,
    engine: Sampler,
) -> Float[Array, "chains *field"]:
    """Run one chain for each draw and replicate, with all but its gaps clamped."""
    family = model.family
    seed = key_words(key)
    data = jnp.tile(data, (draws, *[1] * (data.ndim - 1)))
    exists = jnp.tile(exists, (draws, *[1] * (exists.ndim - 1)))
    missing = exists & jnp.isnan(data).any(family.event_axes)

    # An absent site is clamped at the vacant value, whose statistics are zero.
    clamped = jnp.where(family.per_event(exists), data, family.vacant)
    guess = initial_fields(fold(seed, 0), model, missing.shape, "half", engine.dtype)
    start = jnp.where(family.per_event(missing), guess, clamped.astype(guess.dtype))
    chains = engine.start(model, start, missing).advance(fold(seed, 1), sweeps)

    # Observed values are taken from the data, which may be the more precise.
    drawn = chains.fields().astype(data.dtype)
    return jnp.where(family.per_event(missing), drawn, data)
