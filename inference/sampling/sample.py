"""The verbs that draw fields."""

from collections.abc import Sequence

from jax import Array

from mixedstate.arrays import Numeric
from mixedstate.inference.sampling.chains import (
    Observer,
    Sampler,
    sufficient_statistics,
    whole_fields,
)
from mixedstate.inference.sampling.run import Run, Trace
from mixedstate.inference.sampling.starts import Start
from mixedstate.model import AutoModel


def sample(
    key: Array,
    model: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    sweeps: int | None = None,
    chains: int | None = None,
    draws: int | None = None,
    thin: int = 1,
    init: Numeric | Start = "half",
    clamp: Numeric = None,
    atom_share: float | None = None,
    engine: Sampler | None = None,
) -> Array:
    """Draw fields from a model.

    Args:
        key: A JAX random key.
        model: A model with all its values set.
        shape: The shape of the sites, unless the model or `init` fixes it.
        sweeps: Run exactly this many sweeps before the first draw. By default, run until converged,
            which cannot be done under `jit`.
        chains: Run this many independent chains, along a leading axis.
        draws: Keep this many fields of each chain, along the next axis.
        thin: The number of sweeps between draws.
        init: A starting field, one for each chain, or "atoms", "continuous" or "half". From half atoms
            and half continuous values, a model that has two phases ends in the stable one.
        clamp: True at the sites that keep their value in `init`.
        atom_share: Hold the share of sites on atoms near this value. Fits to real data often lie just
            off a phase transition, and left alone simulate to nearly all atoms or none. Patches keep
            growing as such a run goes on, so `sweeps` (by default 1000) sets their size.
        engine: `Gibbs()` by default.

    Returns:
        An array of shape ([chains], [draws], *shape).

    Example:
        >>> import jax
        >>> from mixedstate import inference, models
        >>> model = models.MotionTexture(a=0, b=2, c=0, d=(0.2,) * 4, h=(0.3,) * 4)
        >>> inference.sample(jax.random.key(0), model, (16, 24), chains=3).shape
        (3, 16, 24)
    """
    run = Run.of(key, model, shape, chains, init, clamp, engine, atom_share)
    if draws is None:
        return run.observe(sweeps, 1, thin, _nothing).state
    fields: Array = run.observe(sweeps, draws, thin, whole_fields).values
    return fields if run.batch else fields[0]


def trace(
    key: Array,
    model: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    draws: int,
    observe: Observer = sufficient_statistics,
    average: bool = False,
    sweeps: int | None = None,
    chains: int | None = None,
    thin: int = 1,
    init: Numeric | Start = "half",
    clamp: Numeric = None,
    engine: Sampler | None = None,
) -> Trace:
    """Run chains as `sample` does, but keep statistics in place of fields.

    Args:
        observe: A function of the model and a batch of fields; by default each term's statistic.
        average: Keep only the running mean over the draws, in constant memory.
    """
    return Run.of(key, model, shape, chains, init, clamp, engine).observe(
        sweeps, draws, thin, observe, average
    )


def _nothing(model: AutoModel, fields: Array) -> None:
    return None
