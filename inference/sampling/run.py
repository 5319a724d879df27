"""One call of a sampler: its checked arguments, its start and its schedule."""

import dataclasses
import functools
import math
import operator
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mixedstate import limits
from mixedstate.arrays import (
    Numeric,
    Shape,
    as_float,
    detached,
    is_traced,
    materialised,
)
from mixedstate.errors import DataError, ModelError
from mixedstate.fields import as_mask, check_fields
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.sampling.burn_in import converge, require_finite
from mixedstate.inference.sampling.chains import (
    AbstractChains,
    Observer,
    Sampler,
    whole_fields,
)
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.inference.sampling.held import HELD_SWEEPS, HeldChains, check_share
from mixedstate.inference.sampling.starts import STARTS, Start, initial_fields
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold, key_words


class Trace(NamedTuple):
    """What `trace` saw.

    Attributes:
        values: The observations, with axes (chain, draw, ...) as ArviZ expects, or (chain, ...) if averaged.
        state: The last field of each chain, from which another call can go on.
        sweeps: How many sweeps each chain ran.
    """

    values: Any
    state: Array
    sweeps: int


class Run(eqx.Module):
    """The arguments of `sample`, checked. Chains start from `given`, or else as `kind` says."""

    key: Array
    model: AutoModel
    given: Numeric
    free: Numeric
    atom_share: Numeric
    engine: Sampler = eqx.field(static=True)
    batch: Shape = eqx.field(static=True)
    shape: Shape = eqx.field(static=True)
    kind: Start = eqx.field(static=True, default="half")

    @classmethod
    def of(
        cls,
        key: Array,
        model: AutoModel,
        shape: Sequence[int] | None,
        chains: int | None = None,
        init: Numeric | Start = "half",
        clamp: Numeric = None,
        engine: Sampler | None = None,
        atom_share: Numeric = None,
    ) -> "Run":
        """Validate what `sample` takes."""
        if not isinstance(key, jax.Array) or not isinstance(model, AutoModel):
            raise ModelError(
                "the first two arguments are a key from jax.random.key, then an AutoModel"
            )
        batch: Shape = () if chains is None else (at_least(1, chains, "chains"),)
        if isinstance(init, str):
            if init not in STARTS or clamp is not None:
                raise DataError(
                    f"init must be a field, or one of {STARTS} when no site is clamped"
                )
            given, sites = None, model.resolve_shape(shape)
        else:
            (given, own, sites), init = _given_start(model, init), "half"
            if (shape is not None and tuple(shape) != sites) or (
                batch and own not in ((), batch)
            ):
                raise DataError(
                    f"init has shape {(*own, *sites)}, which is not that of the chains and sites"
                )
            batch = batch or own
        limits.require(math.prod((*batch, *sites)), limits.SITES, "sites in all chains")
        model.require_integrable(sites)
        if clamp is not None and not is_traced(clamp):
            clamp = as_mask(
                clamp,
                (*batch, *sites) if np.ndim(clamp) > len(sites) else sites,
                "clamp",
            )
        free = None if clamp is None else ~clamp.reshape(-1, *sites)
        engine = engine or Gibbs()
        if atom_share is not None:
            check_share(model, engine, atom_share)
            init = (
                "continuous" if init == "half" else init
            )  # bands would outlive the run
        return cls(
            key,
            model,
            given,
            free,
            atom_share,
            engine,
            batch,
            sites,
            typing.cast(Start, init),
        )

    def begin(self) -> tuple[AbstractChains, Words]:
        """The chains at their start, and the seed to run them with."""
        seed, shape = key_words(self.key), (math.prod(self.batch), *self.shape)
        if self.given is None:
            draw = functools.partial(
                initial_fields,
                fold(seed, 0),
                self.model,
                shape,
                self.kind,
                self.engine.dtype,
            )
            fields = materialised(draw, seed[0])
        else:
            fields = jnp.broadcast_to(
                self.given, (*shape, *self.model.family.event_shape)
            )
        chains = self.engine.start(self.model, fields, self.free)
        return chains if self.atom_share is None else HeldChains.of(
            chains, self.atom_share
        ), fold(seed, 1)

    def observe(
        self,
        sweeps: int | None,
        draws: int,
        thin: int,
        observe: Observer,
        average: bool = False,
    ) -> Trace:
        """Burn in for some sweeps, or until converged, and then record."""
        plan = _Plan(at_least(1, draws, "draws"), observe, average, self.batch)
        at_least(1, thin, "thin")
        if sweeps is None and self.atom_share is not None:
            sweeps = HELD_SWEEPS
        if self.engine.guarantee is Guarantee.EXACT:
            done = 1
            with jax.enable_x64(self.engine.dtype == "float64"):
                seen, state, check = jax.tree.map(
                    np.array, plan.follow(*detached(self).begin(), done, thin)
                )
        elif sweeps is not None:
            done = at_least(0, sweeps, "sweeps")
            seen, state, check = _fixed_run(self, plan, done, thin)
        elif is_traced(self):
            raise ModelError(
                "under jit or vmap the sampler cannot test for convergence: pass sweeps="
            )
        else:
            chains, seed = _begin(self)
            chains, done = converge(chains, fold(seed, np.uint32(0xFFFFFFFE)))
            seen, state, check = _follow(plan, chains, seed, 0, thin)
        if not is_traced(check):
            require_finite(check)
        return Trace(seen, state, done + (draws - 1) * thin)


@dataclasses.dataclass(frozen=True)
class _Plan:
    draws: int
    observe: Observer
    average: bool
    batch: Shape

    def follow(
        self, chains: AbstractChains, seed: Words, burn: Numeric, thin: Numeric
    ) -> tuple[Any, Array, Array]:
        """The observations, the last fields, and a number that is finite if those are."""
        chains, seen = chains.record(
            seed,
            burn,
            thin,
            draws=self.draws,
            observe=self.observe,
            average=self.average,
        )
        model, fields = chains.model, chains.fields()
        check = (
            fields * 0
            if model.graph.mask is None
            else jnp.where(model.family.per_event(model.graph.mask), fields * 0, 0)
        )
        return (
            seen,
            whole_fields(model, fields).reshape(*self.batch, *fields.shape[1:]),
            check.sum(),
        )


def _whole_run(
    run: Run, plan: _Plan, burn: Numeric, thin: Numeric
) -> tuple[Any, Array, Array]:
    return plan.follow(*run.begin(), burn, thin)


_begin = jax.jit(Run.begin)
_follow = jax.jit(_Plan.follow, static_argnums=0)
_fixed_run = jax.jit(_whole_run, static_argnums=1)


def at_least(least: int, count: Numeric, name: str) -> Any:
    """A count, checked unless it is traced."""
    if not is_traced(count) and operator.index(count) < least:
        raise DataError(f"{name} must be at least {least}, not {count}")
    return count


def _given_start(model: AutoModel, init: Numeric) -> tuple[Numeric, Shape, Shape]:
    if is_traced((init, model.graph)):
        init = as_float(init)
        last = init.ndim - len(model.family.event_shape)
        first = last - model.graph.ndim
        return (
            init.reshape(-1, *init.shape[first:]),
            init.shape[:first],
            init.shape[first:last],
        )
    fields = check_fields(model, init)
    if fields.missing is not None:
        raise DataError(
            "init has missing values; to draw them given the rest, use impute"
        )
    return fields.values, fields.batch, fields.shape
