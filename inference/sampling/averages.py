"""Independent estimates of a mean under a model, for the verbs that state an error."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from mixedstate.arrays import AnyArray, Data, Numeric, Shape, to_host
from mixedstate.inference.sampling.burn_in import BurnIn
from mixedstate.inference.sampling.chains import Observer, Sampler, whole_fields
from mixedstate.inference.sampling.equilibrium import equilibrate
from mixedstate.inference.sampling.run import Run
from mixedstate.inference.sampling.starts import Start
from mixedstate.model import AutoModel
from mixedstate.noise import fold, key_words


class Averages(NamedTuple):
    """A mean for each chain, fields to go on from if any serve, and the sweeps run."""

    values: PyTree
    state: AnyArray | None
    sweeps: Numeric


def averages(
    key: PRNGKeyArray,
    model: AutoModel,
    shape: Shape,
    observe: Observer,
    *,
    chains: int,
    draws: int,
    thin: int = 1,
    sweeps: int | None = None,
    init: Data | Start = "half",
    engine: Sampler | None = None,
    burn_in: BurnIn | None = None,
) -> Averages:
    """`trace(average=True)` in float64, with the doubt about the phases' weights."""
    run = Run.of(key, model, shape, chains=chains, init=init, clamp=None, engine=engine)
    if sweeps is not None or not run.looks_for_phases:
        recorded = run.trace(
            observe,
            draws=draws,
            thin=thin,
            average=True,
            sweeps=sweeps,
            burn_in=burn_in,
        )
        values = jax.tree.map(lambda mean: to_host(mean).astype(float), recorded.values)
        return Averages(values, recorded.state, recorded.sweeps)

    seed = key_words(key)
    settled = equilibrate(
        fold(seed, 0), model, shape, chains, engine, burn_in or BurnIn()
    )
    values = settled.averages(fold(seed, 1), observe, draws, thin)
    # No one set of fields stands for several phases, so a later call must start afresh.
    state = None
    if settled.phases is None:
        state = whole_fields(model, jnp.asarray(settled.fields[0]))
    return Averages(values, state, settled.sweeps + draws * thin)
