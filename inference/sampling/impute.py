"""Drawing missing values."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mixedstate import limits
from mixedstate.arrays import Host, Numeric
from mixedstate.errors import ConvergenceError
from mixedstate.fields import as_numbers, check_fields
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.restriction import Restriction
from mixedstate.inference.sampling.burn_in import MOST_SWEEPS, require_finite
from mixedstate.inference.sampling.chains import AbstractChains, Sampler, whole_fields
from mixedstate.inference.sampling.gibbs import OVER_RELAXED
from mixedstate.inference.sampling.run import Run, at_least
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold

_LEAST_VALUES = 8192  # for the test of convergence to be steady


def impute(
    key: Array,
    model: AutoModel,
    x: Numeric,
    *,
    draws: int = 1,
    sweeps: int | None = None,
    mask: Numeric = None,
    engine: Sampler | None = None,
) -> Any:
    """Draw the missing sites given the rest. The cost follows the number of missing sites.

    Args:
        key: A JAX random key.
        model: A model with all its values set.
        x: Data in which NaN or a masked entry is missing. Leading axes are replicates.
        draws: How many completions, each from its own chain.
        sweeps: Run exactly this many; by default, until the chains have forgotten their start.
        mask: True at the sites that exist. The others are returned as they came.
        engine: `Gibbs(relaxation=0.9)` by default.

    Returns:
        A NumPy array of shape (draws, *x.shape) in which observed values are unchanged, or for a
        `DataArray`, one with the same coordinates and a leading dimension "draw".
    """
    fields, given = check_fields(model, x, mask), as_numbers(x)
    limits.require(
        at_least(1, draws, "draws") * given.size,
        4 * limits.SITES,
        "values in all draws",
    )
    model.require_integrable(fields.shape)
    filled = np.repeat(given[None], draws, axis=0)
    if (missing := fields.missing) is not None:
        engine, flat = (
            engine or OVER_RELAXED,
            filled.reshape(draws, *fields.values.shape),
        )
        if engine.guarantee is Guarantee.EXACT:
            run = Run(
                key,
                model,
                fields.values,
                missing,
                None,
                engine,
                (len(missing),),
                fields.shape,
            )
            flat[:, missing] = run.observe(
                None, draws, 1, whole_fields
            ).values.swapaxes(0, 1)[:, missing]
        else:
            gaps = Restriction.of(model, fields.values, missing).model()
            flat[:, missing] = _draw(key, gaps, draws, sweeps, engine)
    if hasattr(x, "dims") and hasattr(x, "expand_dims"):
        return x.expand_dims(draw=draws).copy(data=filled)
    return filled


def _draw(
    key: Array, gaps: AutoModel, draws: int, sweeps: int | None, engine: Sampler
) -> Host:
    assert gaps.shape is not None
    count = (
        draws
        if sweeps is not None
        else max(draws, 2, min(_LEAST_VALUES // gaps.shape[0], 1024))
    )
    # The gaps inherit integrability from the whole model, so the run is built without that check.
    chains, seed = _begin(
        Run(key, gaps, None, None, None, engine, (count,), gaps.shape)
    )
    if sweeps is not None:
        _, fields = _advance(chains, seed, at_least(0, sweeps, "sweeps"))
    else:
        done, (chains, earlier) = 16, _advance(chains, fold(seed, 0), 16)
        while True:
            chains, fields = _advance(chains, fold(seed, done), done)
            require_finite(fields)
            if _forgotten(gaps, earlier, fields):
                break
            if (done := 2 * done) > MOST_SWEEPS:
                raise ConvergenceError(
                    f"the gaps had not settled after {done:,} sweeps; pass sweeps="
                )
            earlier = fields
    require_finite(fields)
    return np.asarray(fields[:draws])


_begin = jax.jit(Run.begin)


@jax.jit
def _advance(
    chains: AbstractChains, seed: Words, sweeps: Array
) -> tuple[AbstractChains, Array]:
    chains = chains.advance(seed, sweeps)
    return chains, chains.fields()


@jax.jit
def _forgotten(model: AutoModel, earlier: Array, later: Array) -> Array:
    """Whether a chain is as far from its own past, and from another's, as from another's present."""
    verdicts = []
    for before, after in zip(*map(model.family.site_statistics, (earlier, later))):
        other = jnp.roll(after, 1, axis=0)
        own, across, present = (
            jnp.abs(a - b).sum()
            for a, b in ((before, after), (before, other), (after, other))
        )
        noise = 3 * jnp.sqrt(((before - after) ** 2 + (after - other) ** 2).sum())
        verdicts.append(
            (own >= 0.9 * across - noise)
            & (jnp.abs(across - present) <= 0.03 * present + noise)
        )
    return jnp.array(verdicts).all()
