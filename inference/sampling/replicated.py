"""Drawing a field for each replicate of a model's covariates."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, Real

from mixedstate import limits
from mixedstate.arrays import AnyArray, Data, Shape, is_traced, namespace
from mixedstate.control import is_being_staged
from mixedstate.errors import DataError
from mixedstate.fields import in_site_order, per_site_option
from mixedstate.inference.progress import Progress
from mixedstate.inference.restriction import Restriction, existing
from mixedstate.inference.sampling.burn_in import sweeps_needed
from mixedstate.inference.sampling.chains import Sampler
from mixedstate.inference.sampling.conditional import settling_sweeps
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold, key_words

PROBED_REPLICATES = 16
"""So many stand for all, in finding how long chains take to forget their start."""

_PROBE_STREAM = np.uint32(0xFFFFFFFD)

Draw = Callable[..., Real[AnyArray, "..."]]
"""`sample`, for a model that has no replicates or one for each chain."""


def probed_sweeps(
    seed: Words, model: AutoModel, sites: Shape, engine: Sampler
) -> int | None:
    """The sweeps that settle an even spread of the replicates, if any number does."""
    count = math.prod(model.replicates)
    numbers = np.linspace(0, count - 1, min(count, PROBED_REPLICATES)).astype(int)
    free = np.broadcast_to(existing(model, sites), (len(numbers), *sites))
    law = Restriction.of(model.of_replicates(numbers), None, free)
    return settling_sweeps(fold(seed, _PROBE_STREAM), law, engine)


def sample_replicates(
    draw: Draw,
    key: PRNGKeyArray,
    model: AutoModel,
    sites: Shape,
    chains: int | None,
    options: dict[str, Any],
) -> Real[AnyArray, "..."]:
    """Fields with axes ([chains], [draws], *replicates, *sites).

    Gibbs runs all the replicates as one batch. Any other engine takes them one by one.
    So does the default if they are few or have several phases, which it then weighs.
    """
    count = math.prod(model.replicates)
    copies = chains or 1
    limits.require(
        copies * count * math.prod(sites), limits.SITES, "sites in all chains"
    )
    options = options | _for_each_chain(model, sites, copies, options)
    engine = options["engine"] or Gibbs()
    is_batched = isinstance(engine, Gibbs)
    if is_batched and options["sweeps"] is None and options["atom_share"] is None:
        if is_traced((key, model)) or is_being_staged():
            raise sweeps_needed()
        model.require_integrable(sites)
        sweeps = None
        if count > PROBED_REPLICATES:
            sweeps = probed_sweeps(key_words(key), model, sites, engine)
        is_batched = sweeps is not None
        # Twice as many allow for replicates that are slower than those probed.
        options["sweeps"] = sweeps and 2 * sweeps

    if is_batched:
        of_chains = model.of_replicates(np.arange(count).repeat(copies))
        drawn = draw(key, of_chains, sites, chains=count * copies, **options)
        drawn = drawn.reshape(count, copies, *drawn.shape[1:])
    else:
        drawn = _one_by_one(draw, key, model, sites, copies, options)

    n_leading = 1 if options["draws"] is None else 2
    drawn = namespace(drawn).moveaxis(drawn, 0, n_leading)
    shape = (*drawn.shape[:n_leading], *model.replicates, *drawn.shape[n_leading + 1 :])
    fields: AnyArray = drawn.reshape(shape[1:] if chains is None else shape)
    return fields


def _for_each_chain(
    model: AutoModel, sites: Shape, copies: int, options: dict[str, Any]
) -> dict[str, AnyArray]:
    """Any starting fields and clamps, for each copy of each replicate in turn."""

    def flattened(array: Data, name: str, field: Shape) -> AnyArray:
        xp = jnp if is_traced(array) else np
        whole = (copies, *model.replicates, *field)
        try:
            spread = xp.broadcast_to(xp.asarray(array), whole)
        except ValueError as error:
            raise DataError(
                f"{name} has shape {np.shape(array)}, which is not that of the chains, "
                f"replicates and sites, {whole}"
            ) from error
        flat: AnyArray = spread.reshape(copies, -1, *field).swapaxes(0, 1)
        return flat.reshape(-1, *field)

    arrays = {}
    init = options["init"]
    if not isinstance(init, str):
        values = init if is_traced(init) else in_site_order(model, init)
        arrays["init"] = flattened(values, "init", sites + model.family.event_shape)
    if options["clamp"] is not None:
        clamp = per_site_option(model, options["clamp"], "clamp")
        arrays["clamp"] = flattened(clamp, "clamp", sites)
    return arrays


def _one_by_one(
    draw: Draw,
    key: PRNGKeyArray,
    model: AutoModel,
    sites: Shape,
    copies: int,
    options: dict[str, Any],
) -> Real[AnyArray, "replicates copies ..."]:
    count = math.prod(model.replicates)
    progress = Progress("Drawing replicates")
    fields = []
    for number, own_key in enumerate(jax.random.split(key, count)):
        own = dict(options)
        for name in ("init", "clamp"):
            if isinstance(own[name], AnyArray):
                own[name] = own[name][number * copies : (number + 1) * copies]
        one = model.of_replicates(number)
        fields.append(draw(own_key, one, sites, chains=copies, **own))
        progress.report(f"{number + 1:,} of {count:,}")
    stacked: AnyArray = namespace(fields).stack(fields)
    return stacked
