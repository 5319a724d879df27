"""One call of a sampler: its checked arguments, its start and its schedule."""

import dataclasses
import functools
import math
import operator
import typing
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Real

from mixedstate import limits
from mixedstate.arrays import (
    AnyArray,
    Data,
    Host,
    Numeric,
    Shape,
    as_float,
    cast,
    detached,
    is_traced,
    materialised,
)
from mixedstate.compilation import jit_wide
from mixedstate.control import is_being_staged
from mixedstate.errors import DataError, ModelError
from mixedstate.fields import as_mask, check_fields, per_site_option
from mixedstate.inference.exact.engine import INSTANT, Exact
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.restriction import Restriction, existing
from mixedstate.inference.sampling.burn_in import BurnIn, require_finite, sweeps_needed
from mixedstate.inference.sampling.chains import (
    AbstractChains,
    Observer,
    Sampler,
    whole_fields,
)
from mixedstate.inference.sampling.conditional import draw_gaps
from mixedstate.inference.sampling.equilibrium import equilibrate
from mixedstate.inference.sampling.gaps import GapBurnIn
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.inference.sampling.held import Goal
from mixedstate.inference.sampling.pathwise import refuse_biased_derivative
from mixedstate.inference.sampling.starts import STARTS, Start, initial_fields
from mixedstate.inference.tracing import on_host
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold, key_words

# Draw number k folds k into the seed. The burn-in folds a number that no draw reaches.
_BURN_IN_STREAM = np.uint32(0xFFFFFFFE)


class Trace(NamedTuple):
    """What `trace` recorded.

    Attributes:
        values: The observations, with axes (chain, draw, ...) as ArviZ expects, or
            (chain, ...) if they were averaged.
        state: The last field of each chain, from which another call can go on.
        sweeps: How many sweeps each chain ran.
    """

    values: PyTree
    state: AnyArray
    sweeps: Numeric


class Run(eqx.Module):
    """The arguments of `sample`, checked.

    Attributes:
        batch: The leading axes of the result, over which the chains are spread.
        shape: The shape of the sites.
        given: The fields at which the chains begin, if the caller gave some.
        start: Where they begin otherwise.
        free: Which sites may change, or None if all may.
        is_default: Whether the engine may give way to one that suits the model better.
        goal: The statistics to hold, if any.
    """

    key: Array
    model: AutoModel
    engine: Sampler = eqx.field(static=True)
    batch: Shape = eqx.field(static=True)
    shape: Shape = eqx.field(static=True)
    given: Real[AnyArray, "#chains *field"] | None = None
    start: Start = eqx.field(static=True, default="half")
    free: Bool[AnyArray, "#chains *sites"] | None = None
    is_default: bool = eqx.field(static=True, default=False)
    goal: Goal | None = None

    @classmethod
    def of(
        cls,
        key: PRNGKeyArray,
        model: AutoModel,
        shape: Sequence[int] | None,
        *,
        chains: int | None,
        init: Data | Start,
        clamp: Data | None,
        engine: Sampler | None,
        tapered: bool = False,
    ) -> "Run":
        """Validate the verbs' arguments. A `tapered` model need not be integrable."""
        if not isinstance(key, jax.Array) or not isinstance(model, AutoModel):
            raise ModelError(
                "the first two arguments are a key from jax.random.key, then an "
                "AutoModel"
            )
        batch: Shape = ()
        if chains is not None:
            require_at_least(1, chains, "chains")
            batch = (chains,)

        given = None
        start: Start = "half"
        if isinstance(init, str):
            if init not in STARTS or clamp is not None:
                raise DataError(
                    f"init must be a field, or one of {STARTS} when no site is clamped"
                )
            start = init
            sites = model.resolve_shape(shape)
        else:
            given, batch, sites = _check_init(model, init, batch, shape)
        limits.require(math.prod((*batch, *sites)), limits.SITES, "sites in all chains")
        if not tapered:
            model.require_integrable(sites)
        model = model.explicit(sites)

        free = None
        if clamp is not None:
            free = ~_check_clamp(per_site_option(model, clamp, "clamp"), batch, sites)
        is_default = engine is None
        engine = engine or Gibbs()
        return cls(key, model, engine, batch, sites, given, start, free, is_default)

    @property
    def looks_for_phases(self) -> bool:
        """Whether a run until convergence covers all phases, or just its start's."""
        if self.engine.guarantee is Guarantee.EXACT:
            return False
        if is_traced(self) or is_being_staged():
            return False
        return self.given is None and self.start == "half"

    def steered(self, goal: Goal) -> "Run":
        """The same run with some statistics held."""
        if not isinstance(self.engine, Gibbs):
            raise ModelError("only the Gibbs engine can hold a field's statistics")
        start = self.start
        if start == "half":
            start = "continuous"  # With the share held, the bands would never go.
        return dataclasses.replace(self, start=start, goal=goal)

    def begin(self) -> tuple[AbstractChains, Words]:
        """The chains at their start, and the seed to run them with."""
        seed = key_words(self.key)
        shape = (math.prod(self.batch), *self.shape)
        if self.given is None:
            draw = functools.partial(
                initial_fields,
                fold(seed, 0),
                self.model,
                shape,
                self.start,
                self.engine.dtype,
            )
            fields = materialised(draw, seed[0])
        else:
            event_shape = self.model.family.event_shape
            fields = jnp.broadcast_to(self.given, (*shape, *event_shape))
        if self.goal is None:
            chains = self.engine.start(self.model, fields, self.free)
        else:
            assert isinstance(self.engine, Gibbs)
            chains = self.goal.start(self.engine, self.model, fields, self.free)
        return chains, fold(seed, 1)

    def fields(
        self,
        draws: int | None,
        thin: Numeric,
        sweeps: Numeric | None,
        burn_in: BurnIn | None = None,
    ) -> Real[AnyArray, "..."]:
        """The last field of each chain, or so many draws of it along a further axis."""
        if draws is None:
            return self.trace(None, thin=thin, sweeps=sweeps, burn_in=burn_in).state
        recorded: AnyArray = self.trace(
            whole_fields, draws=draws, thin=thin, sweeps=sweeps, burn_in=burn_in
        ).values
        return recorded if self.batch else recorded[0]

    def trace(
        self,
        observe: Observer | None,
        *,
        draws: int = 1,
        thin: Numeric = 1,
        average: bool = False,
        sweeps: Numeric | None = None,
        burn_in: BurnIn | None = None,
    ) -> Trace:
        """Burn in for some sweeps, or else until converged, and then record.

        With no observer, only the last fields are kept.
        """
        require_at_least(1, draws, "draws")
        require_at_least(1, thin, "thin")
        kept = 0 if average or observe is None else self._size_of(observe)
        # The draws' own numbers are an array too.
        limits.require(int(draws) * (kept + 1), limits.VALUES, "values in all draws")
        recorder = _Recorder(draws, observe, average, self.batch)
        run = refuse_biased_derivative(self, self.model.family, self.engine)
        if sweeps is None and self.goal is not None:
            sweeps = self.goal.steering.sweeps

        if self.engine.guarantee is Guarantee.EXACT:
            sweeps = 1
            recording = _record_exact_draws(run, recorder, thin)
        elif sweeps is not None:
            require_at_least(0, sweeps, "sweeps")
            recording = _begin_and_record(run, recorder, sweeps, thin)
        elif is_traced(run) or is_being_staged():
            raise sweeps_needed()
        else:
            recording, sweeps = self._converge_and_record(
                recorder, thin, burn_in or BurnIn()
            )

        if not is_traced(recording.zero_if_finite):
            require_finite(recording.zero_if_finite)
        total_sweeps = sweeps + (draws - 1) * thin
        return Trace(recording.values, recording.state, total_sweeps)

    def _size_of(self, observe: Observer) -> int:
        """How many values one observation of all the chains holds."""
        shape = (math.prod(self.batch), *self.shape, *self.model.family.event_shape)
        if observe is whole_fields:
            return math.prod(shape)
        fields = jax.ShapeDtypeStruct(shape, jnp.float32)
        observed = jax.eval_shape(observe, cast(self.model, jnp.float32), fields)
        return sum(leaf.size for leaf in jax.tree.leaves(observed))

    def _converge_and_record(
        self, recorder: "_Recorder", thin: Numeric, rule: BurnIn
    ) -> tuple["_Recording", int]:
        """The recording, and the sweeps before its first draw."""
        model = self.model
        seed = key_words(self.key)
        engine = None if self.is_default else self.engine
        sweeps = 0
        if self.free is not None:
            fields = self._draw_free_sites(fold(seed, 0), engine)
            chains = self.engine.start(model, fields, self.free)
        elif not self.looks_for_phases:
            chains, _ = begin(self)
            last = rule.run(chains, fold(seed, _BURN_IN_STREAM), math.prod(self.shape))
            chains = last.chains
            sweeps = last.sweeps
        elif self.is_default and Exact.is_cheap(model, self.shape, INSTANT):
            exact = dataclasses.replace(self, engine=Exact())
            recording = _record_exact_draws(exact, recorder, thin)
            return cast(jax.device_put(recording), self.engine.dtype), sweeps
        else:
            n_chains = math.prod(self.batch)
            settled = equilibrate(
                fold(seed, 0), model, self.shape, n_chains, engine, rule
            )
            sweeps = settled.sweeps
            if recorder.observe is None:
                drawn = settled.draw(fold(seed, _BURN_IN_STREAM))
                return _finish(recorder, model, drawn, None), sweeps
            chains = settled.chains(fold(seed, _BURN_IN_STREAM))
        return _record(recorder, chains, fold(seed, 1), 0, thin), sweeps

    def _draw_free_sites(
        self, seed: Words, engine: Sampler | None
    ) -> Float[Host, "chains *field"]:
        """The given fields, with their free sites drawn from their conditional law."""
        assert self.given is not None
        assert self.free is not None
        n_chains = math.prod(self.batch)
        # Chains that are clamped alike share one law.
        n_laws = max(len(self.given), len(self.free))
        given = np.broadcast_to(self.given, (n_laws, *self.given.shape[1:]))
        free = np.broadcast_to(self.free, (n_laws, *self.shape))
        free = free & existing(self.model, self.shape)
        fields = np.repeat(given[None], n_chains // n_laws, axis=0).astype(float)
        if free.any():
            law = Restriction.of(self.model, given, free)
            fields[:, free] = draw_gaps(seed, law, len(fields), engine, GapBurnIn())
        return fields.reshape(n_chains, *given.shape[1:])


class _Recording(NamedTuple):
    """The observations, the last fields, and a number that is NaN if they overflowed.

    The host can read that one number without copying the fields from the device.
    """

    values: PyTree
    state: AnyArray
    zero_if_finite: AnyArray


@dataclasses.dataclass(frozen=True)
class _Recorder:
    """What to keep from a run. It is static, and the numbers of sweeps are not."""

    draws: int
    observe: Observer | None
    average: bool
    batch: Shape

    def record(
        self, chains: AbstractChains, seed: Words, burn: Numeric, thin: Numeric
    ) -> _Recording:
        chains, values = chains.record(
            seed,
            burn,
            thin,
            draws=self.draws,
            observe=self.observe or _nothing,
            average=self.average,
        )
        return self.finish(chains.model, chains.fields(), values)

    def finish(
        self, model: AutoModel, fields: Float[Array, "chains *field"], values: PyTree
    ) -> _Recording:
        zeros = fields * 0
        if model.graph.mask is not None:
            # The vacant value at an absent site may itself be NaN.
            exists = model.family.per_event(model.graph.mask[None])
            zeros = jnp.where(exists, zeros, 0)
        state = whole_fields(model, fields).reshape(*self.batch, *fields.shape[1:])
        return _Recording(values, state, zeros.sum())


def _nothing(model: AutoModel, fields: Array) -> None:
    """The observer for a run of which only the last fields are wanted."""


begin = jax.jit(Run.begin)
"""`Run.begin`, compiled."""

_record = jit_wide(_Recorder.record, static_argnums=0)
_finish = jax.jit(_Recorder.finish, static_argnums=0)


@functools.partial(jit_wide, static_argnames="recorder")
def _begin_and_record(
    run: Run, recorder: _Recorder, burn: Array, thin: Array
) -> _Recording:
    chains, seed = run.begin()
    return recorder.record(chains, seed, burn, thin)


def _record_exact_draws(run: Run, recorder: _Recorder, thin: Numeric) -> _Recording:
    """Independent draws, as NumPy arrays so that they keep the engine's precision."""
    with on_host(run.engine, run), jax.enable_x64(run.engine.dtype == "float64"):
        chains, seed = detached(run).begin()
        recording = recorder.record(chains, seed, 1, thin)
        on_the_host: _Recording = jax.tree.map(np.array, recording)
    return on_the_host


def require_at_least(least: int, count: Numeric, name: str) -> None:
    """Raise if a count is too small. A traced count is not checked."""
    if is_traced(count):
        return
    if operator.index(typing.cast(int, count)) < least:
        raise DataError(f"{name} must be at least {least}, not {count}")


def _check_init(
    model: AutoModel, init: Data, batch: Shape, shape: Sequence[int] | None
) -> tuple[AnyArray, Shape, Shape]:
    """The starting fields along one axis, the batch of chains, and the sites' shape."""
    fields = check_fields(model, init)
    values = fields.values
    if is_traced((init, model.graph, model.family)):
        # A traced gap cannot be refused, so it stays NaN and is not made vacant.
        values = as_float(init).reshape(values.shape)
    elif fields.missing is not None:
        raise DataError(
            "init has missing values; to draw them given the rest, use impute"
        )

    wrong_sites = shape is not None and tuple(shape) != fields.shape
    wrong_batch = batch != () and fields.batch not in ((), batch)
    if wrong_sites or wrong_batch:
        raise DataError(
            f"init has shape {(*fields.batch, *fields.shape)}, which is not that of "
            "the chains and sites"
        )
    return values, batch or fields.batch, fields.shape


def _check_clamp(
    clamp: Data, batch: Shape, sites: Shape
) -> Bool[AnyArray, "chains *sites"]:
    """The clamped sites of each chain, or one set of them that all chains share."""
    if is_traced(clamp):
        return jnp.asarray(clamp, bool).reshape(-1, *sites)
    expected = sites
    if np.ndim(clamp) > len(sites):
        expected = (*batch, *sites)
    return as_mask(clamp, expected, "clamp").reshape(-1, *sites)
