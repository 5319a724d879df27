"""The verbs that draw fields."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import PRNGKeyArray, Real

from mixedstate.arrays import AnyArray, Data, Numeric
from mixedstate.fields import check_fields
from mixedstate.inference.forecasting import sample_record
from mixedstate.inference.sampling.burn_in import BurnIn
from mixedstate.inference.sampling.chains import (
    Observer,
    Sampler,
    sufficient_statistics,
)
from mixedstate.inference.sampling.held import Goal, Steering
from mixedstate.inference.sampling.replicated import sample_replicates
from mixedstate.inference.sampling.run import Run, Trace, require_at_least
from mixedstate.inference.sampling.starts import Start
from mixedstate.inference.structure import require_one_field
from mixedstate.latent.field import LatentField
from mixedstate.model import AutoModel


def sample(
    key: PRNGKeyArray,
    model: AutoModel | LatentField,
    shape: Sequence[int] | None = None,
    *,
    sweeps: Numeric | None = None,
    chains: int | None = None,
    draws: int | None = None,
    thin: Numeric = 1,
    init: Data | Start = "half",
    clamp: Data | None = None,
    atom_share: Numeric | None = None,
    engine: Sampler | None = None,
    burn_in: BurnIn | None = None,
    steering: Steering | None = None,
) -> Real[AnyArray, "..."]:
    """Draw fields from a model.

    By default the draws follow the whole law. Chains run from opposite starts until
    they agree. If they settle in different phases, each draw takes one by its weight.
    A model that was fitted to real data may then look nothing like it; `Fit.simulate`
    holds it to the data's statistics. A latent field is drawn exactly, with no sweeps.

    With `sweeps=`, this runs under `jit` and `vmap`. Gibbs draws that are continuous in
    the parameters, such as a plain Gaussian's, also have a derivative in forward mode.
    Differentiating any other draw raises a `ModelError`, because the result would miss
    its jumps between atoms or labels, its rejections and its swaps.

    Args:
        key: A JAX random key.
        model: A model with all its values set.
        shape: The shape of the sites, unless the model or `init` fixes it.
        sweeps: Run exactly this many sweeps before the first draw. By default, run
            until converged, which cannot be done under `jit`.
        chains: Run this many independent chains, along a leading axis.
        draws: Keep this many fields of each chain, along the next axis.
        thin: The number of sweeps between draws.
        init: A starting field, one for each chain, or "atoms", "continuous" or "half".
            The last is bands of both for a fixed run, and otherwise stands for opposite
            starts. From any other start, and with no clamp, chains stay in its phase.
        clamp: True at the sites that keep their value in `init`.
        atom_share: Hold the share of sites on atoms near this value. Patches keep
            growing as such a run goes on, so `sweeps` (by default 1000) sets their
            size.
        engine: By default `Gibbs()`. Without `sweeps`, a very small model is drawn
            exactly, and one that mixes slowly gets over-relaxation or `SwendsenWang`.
        burn_in: The test of convergence when there is no `sweeps`. It is `BurnIn()` by
            default.
        steering: How `atom_share` is held. It is `Steering()` by default.

    Returns:
        An array of shape ([chains], [draws], *shape). Covariates that vary by replicate
        put their axes before the sites'. Under lagged terms, those replicates or else
        the draws follow one another in time.

    Raises:
        ConvergenceError: If the chains do not settle, or their phases cannot be
            weighed.

    Example:
        >>> import jax
        >>> from mixedstate import inference, models
        >>> model = models.MotionTexture(a=0, b=2, c=0, d=(0.2,) * 4, h=(0.3,) * 4)
        >>> inference.sample(jax.random.key(0), model, (16, 24), chains=3).shape
        (3, 16, 24)
    """
    if isinstance(model, LatentField):
        from mixedstate.inference.latent import verbs

        verbs.refuse_chain(init, sweeps, clamp, atom_share, engine)
        return verbs.sample(key, model, shape, chains, draws, hold=False)

    options: dict[str, Any] = {
        "sweeps": sweeps,
        "draws": draws,
        "thin": thin,
        "init": init,
        "clamp": clamp,
        "atom_share": atom_share,
        "engine": engine,
        "burn_in": burn_in,
        "steering": steering,
    }
    if not isinstance(model, AutoModel) or not (model.lags or model.replicates):
        return _draw(key, model, shape, chains=chains, **options)

    if shape is None and not isinstance(init, str) and model.shape is None:
        shape = check_fields(model.of_replicates(0), init).shape
    sites = model.resolve_shape(shape)
    require_at_least(1, 1 if chains is None else chains, "chains")
    if model.lags:
        return sample_record(key, model, sites, chains, options)
    return sample_replicates(_draw, key, model, sites, chains, options)


def _draw(
    key: PRNGKeyArray,
    model: AutoModel,
    shape: Sequence[int] | None,
    *,
    sweeps: Numeric | None,
    chains: int | None,
    draws: int | None,
    thin: Numeric,
    init: Data | Start,
    clamp: Data | None,
    atom_share: Numeric | None,
    engine: Sampler | None,
    burn_in: BurnIn | None,
    steering: Steering | None,
) -> Real[AnyArray, "..."]:
    run = Run.of(
        key, model, shape, chains=chains, init=init, clamp=clamp, engine=engine
    )
    if atom_share is not None:
        goal = Goal.of_atom_share(model.family, atom_share, steering or Steering())
        run = run.steered(goal)
    return run.fields(draws, thin, sweeps, burn_in)


def trace(
    key: PRNGKeyArray,
    model: AutoModel,
    shape: Sequence[int] | None = None,
    *,
    draws: int,
    observe: Observer = sufficient_statistics,
    average: bool = False,
    sweeps: Numeric | None = None,
    chains: int | None = None,
    thin: Numeric = 1,
    init: Data | Start = "half",
    clamp: Data | None = None,
    engine: Sampler | None = None,
    burn_in: BurnIn | None = None,
) -> Trace:
    """Run chains as `sample` does, but keep statistics in place of fields.

    The other arguments, and what can be traced or differentiated, are as in `sample`.

    Args:
        draws: How many times each chain is observed.
        observe: A function of the model and a batch of fields. By default it gives each
            term's statistic.
        average: Keep only the running mean over the draws, in constant memory.
    """
    if isinstance(model, AutoModel | LatentField):
        require_one_field(model, "trace")
    run = Run.of(
        key, model, shape, chains=chains, init=init, clamp=clamp, engine=engine
    )
    return run.trace(
        observe, draws=draws, thin=thin, average=average, sweeps=sweeps, burn_in=burn_in
    )
