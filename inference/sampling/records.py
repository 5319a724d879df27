"""Running a model with lagged terms forward in time.

Each field is drawn given the earlier ones, by Gibbs sweeps that start from the last.
Time is taken in stretches, so one compilation serves a record of any length.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer

from mixedstate import lags, limits
from mixedstate.arrays import AnyArray, Count, Host, Numeric, Shape, unchecked_copy
from mixedstate.covariates import at_every_site
from mixedstate.errors import ConvergenceError, ModelError
from mixedstate.fields import Fields
from mixedstate.inference.progress import Progress
from mixedstate.inference.restriction import existing
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.inference.sampling.replicated import probed_sweeps
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold

# A stretch has at most this many steps, and this many sites over all its chains.
_STRETCH_STEPS = 128
_STRETCH_SITES = 2**22
# The sweeps of the trial run, which supplies typical pasts.
_TRIAL_SWEEPS = 16
_TRIAL_STREAM = np.uint32(0xFFFFFFFC)


class Record(NamedTuple):
    """The steps of a run.

    Attributes:
        values: The fields, as far as they are known.
        free: The sites to draw.
        replicates: The number of the replicate whose covariates each step has.
    """

    values: Float[AnyArray, "steps ..."]
    free: Bool[AnyArray, "steps *sites"]
    replicates: Integer[AnyArray, " steps"]

    @classmethod
    def unknown(
        cls, model: AutoModel, sites: Shape, replicates: Integer[Host, " steps"]
    ) -> "Record":
        """Steps at which every site is drawn."""
        shape = (len(replicates), *sites)
        values = np.broadcast_to(model.family.vacant, shape + model.family.event_shape)
        return cls(values, np.broadcast_to(True, shape), replicates)

    def then(self, later: "Record") -> "Record":
        """These steps, followed by others."""
        return Record(*map(np.concatenate, zip(self, later)))


def steps_of(model: AutoModel, asked: int | None) -> Integer[Host, " steps"]:
    """The replicate of each step to come. Covariates that vary in time set how many."""
    if not model.replicates:
        return np.zeros(asked or 1, int)
    if len(model.replicates) > 1:
        raise ModelError(
            f"the covariates are for several records, of shape {model.replicates}; "
            "give the model those of one with with_covariates"
        )
    (length,) = model.replicates
    if asked not in (None, length):
        raise ModelError(
            f"the covariates are for {length:,} steps, and not {asked:,}; give the "
            "model those of the steps to come with with_covariates"
        )
    return np.arange(length)


@dataclasses.dataclass(frozen=True)
class Forward:
    """Some chains of a model, which begin after a past of vacant fields."""

    model: AutoModel
    n_chains: int
    engine: Gibbs

    def run(
        self, seed: Words, record: Record, sweeps: Numeric | None
    ) -> Float[Host, "chains steps ..."]:
        """The record with its free sites drawn. By default, sweeps run to converge."""
        sites = record.free.shape[1:]
        n_values = self.n_chains * record.free.size
        limits.require(n_values, limits.SITES, "sites in all chains and steps")
        self.model.require_integrable(sites)
        if sweeps is None:
            sweeps = self._settling_sweeps(fold(seed, _TRIAL_STREAM), record)
        return self._run(seed, record, sweeps, self._stretch_length(record))

    def _stretch_length(self, record: Record) -> int:
        affordable = _STRETCH_SITES // (self.n_chains * record.free[0].size)
        return max(min(_STRETCH_STEPS, affordable, len(record.free)), 1)

    def _run(
        self, seed: Words, record: Record, sweeps: Numeric, length: int
    ) -> Float[Host, "chains steps ..."]:
        model = self.model
        sites = record.free.shape[1:]
        memory = max(lag.steps for lag in model.lags)
        shape = (memory, self.n_chains, *record.values.shape[1:])
        history = jnp.full(shape, model.family.vacant, self.engine.dtype)
        on_device = jax.device_put(model)
        progress = Progress("Running forward")
        n_steps = len(record.free)
        stretches = []
        for first in range(0, n_steps, length):
            # The last stretch repeats its last step, to keep its shape.
            steps = np.arange(first, first + length)
            stretch = Record(*(part.take(steps, 0, mode="clip") for part in record))
            has_work = stretch.free.reshape(length, -1).any(axis=1) & (steps < n_steps)
            each = np.where(has_work, sweeps, 0)
            history, fields = _stretch(
                self.engine, on_device, history, stretch, fold(seed, first), each
            )
            stretches.append(np.asarray(fields))
            if not np.isfinite(stretches[-1][:, :, existing(model, sites)]).all():
                raise ConvergenceError(
                    "the record ran off to infinity: the lagged terms amplify each "
                    "field more than the model damps it. Lag an indicator such as 's' "
                    "in place of a value, or fit with MaximumLikelihood"
                )
            progress.report(f"step {first:,} of {n_steps:,}")
        return np.concatenate(stretches)[:n_steps].swapaxes(0, 1)

    def _settling_sweeps(self, seed: Words, record: Record) -> int:
        """What a step needs to forget the last one, after the pasts of a trial run."""
        length = self._stretch_length(record)
        memory = max(lag.steps for lag in self.model.lags)
        start = Record(*(part[: max(length, memory + 1)] for part in record))
        trial = self._run(seed, start, _TRIAL_SWEEPS, length)[0]
        spread = np.linspace(0, math.prod(self.model.replicates) - 1, len(trial))
        model = self.model.of_replicates(spread.astype(int)).given_past(trial)
        sweeps = probed_sweeps(seed, model, record.free.shape[1:], self.engine)
        if sweeps is None:
            raise ConvergenceError(
                "after some pasts the field has several phases, between which its "
                "chains do not move. Pass sweeps= to take what a fixed run gives."
            )
        return sweeps


@jax.jit
def _stretch(
    engine: Gibbs,
    model: AutoModel,
    history: Float[Array, "memory chains *field"],
    record: Record,
    seed: Words,
    sweeps: Integer[Array, " steps"],
) -> tuple[Float[Array, "memory chains *field"], Float[Array, "steps chains *field"]]:
    family = model.family

    def step(history: Array, number: Array) -> tuple[Array, Array]:
        values, free, replicate = (part[number] for part in record)
        given_past = at_step(model, replicate, history)
        known = values[None].astype(history.dtype)
        start = jnp.where(family.per_event(free[None]), history[-1], known)
        chains = engine.start(given_past, start, free[None])
        fields = chains.advance(fold(seed, number), sweeps[number]).fields()
        return jnp.concatenate([history[1:], fields[None]]), fields

    return jax.lax.scan(step, history, jnp.arange(len(sweeps)))


def at_step(
    model: AutoModel, replicate: Count, history: Float[Array, "memory chains *field"]
) -> AutoModel:
    """The law of each chain's next field, with the covariates of some replicate."""
    sites = history.shape[2 : 2 + model.ndim]
    exists = jnp.ones((history.shape[1], *sites), bool)
    if model.graph.mask is not None:
        exists &= model.graph.mask[None]
    pasts = {}
    for lag in model.lags:
        earlier = history[-lag.steps]
        pasts[lag], _ = lags.read(lag, model.family, model.graph, earlier, exists)
    terms = lags.bound(model.of_replicates(replicate).terms, pasts)
    return unchecked_copy(model, terms=at_every_site(terms, sites))


def filled_forward(
    seed: Words, model: AutoModel, fields: Fields, draws: int, sweeps: Numeric | None
) -> Float[Host, "draws replicates ..."]:
    """Records with each gap drawn given its own field and the earlier ones."""
    assert fields.missing is not None
    length = fields.batch[-1] if fields.batch else 1
    own = np.arange(math.prod(model.replicates)).reshape(model.replicates)
    numbers = np.broadcast_to(own, fields.batch).ravel()
    whole = Record(np.asarray(fields.values), np.asarray(fields.missing), numbers)
    forward = Forward(model, draws, Gibbs())
    records = []
    for first in range(0, len(numbers), length):
        record = Record(*(part[first : first + length] for part in whole))
        records.append(forward.run(fold(seed, first), record, sweeps))
    return np.concatenate(records, axis=1)
