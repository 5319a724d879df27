"""Simulation that holds some statistics at given values.

A fit to real data often lies just off a phase transition, or at the edge of
integrability. Left alone it then simulates to nearly all atoms or none, or to values
far too large. Here a controller shifts the α of those statistics until they stay where
the data has them.
"""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mixedstate.arrays import AnyArray, Numeric, cast, is_traced
from mixedstate.errors import DataError, ModelError
from mixedstate.families.base import AbstractFamily
from mixedstate.families.mixed import MixedState
from mixedstate.inference.sampling.chains import AbstractChains
from mixedstate.inference.sampling.gibbs import Gibbs, GibbsChains
from mixedstate.inference.structure import tilted
from mixedstate.model import AutoModel
from mixedstate.noise import Words
from mixedstate.target import Target

LEAST_HELD_SITES = 256
"""A smaller field varies too much by nature to be held to the data's mean."""


@dataclasses.dataclass(frozen=True)
class Steering:
    """The proportional–integral controller that holds a statistic.

    After each sweep, a Newton step gives the shift in its α that would cancel the
    deficit: deficit / (changes / 2 + damping). Here `changes` sums the squared change
    of the statistic at each site, and half of it estimates what a unit shift adds.

    Args:
        sweeps: How many sweeps run if the verb is given no number.
        proportional_gain: The share of the step that acts on the next sweep alone.
        integral_gain: The share that is kept for all later sweeps.
        damping: It keeps the step small when few sites change.
        max_step: The largest step in either direction.
    """

    sweeps: int = 1000
    proportional_gain: float = 0.4
    integral_gain: float = 0.1
    damping: float = 2.0
    max_step: float = 3.0


def check_atom_share(family: AbstractFamily, share: Numeric) -> None:
    """Raise unless the share can be held."""
    if not isinstance(family, MixedState):
        raise ModelError("atom_share needs a MixedState family")
    if not is_traced(share) and not 0 < share < 1:
        raise DataError(
            f"the share of atoms must lie strictly between 0 and 1, not {share}"
        )


class Goal(eqx.Module):
    """Which statistics are steered, and where to.

    Attributes:
        held: The positions of those that stay at their target.
        bounded: Those that may not fall below it. They are ones such as −x², so that
            values cannot grow too large. Forcing them up would only make a few blobs.
        pooled: Whether the target is for the mean over all chains, and not for each.
    """

    target: Target
    held: tuple[int, ...] = eqx.field(static=True)
    bounded: tuple[int, ...] = eqx.field(static=True, default=())
    pooled: bool = eqx.field(static=True, default=False)
    steering: Steering = eqx.field(static=True, default=Steering())

    @classmethod
    def of_atom_share(
        cls, family: AbstractFamily, share: Numeric, steering: Steering
    ) -> "Goal":
        """Hold the share of sites on atoms, and nothing else."""
        check_atom_share(family, share)
        means = (1 - share) * np.ones(len(family.names))
        return cls(Target(means), (family.index("s"),), steering=steering)

    def start(
        self,
        engine: Gibbs,
        model: AutoModel,
        fields: Float[AnyArray, "chains *field"],
        free: Bool[AnyArray, "#chains *sites"] | None,
    ) -> AbstractChains:
        """Steered chains that begin at `fields`."""
        gibbs = engine.start(model, fields, free)
        goal = cast(self, engine.dtype)
        statistics = _statistics(gibbs.model, gibbs.fields())
        totals = goal.totals(statistics)
        control = _Control(statistics, jnp.zeros_like(totals), jnp.zeros_like(totals))
        if self.target.taper is not None:  # It must act from the first sweep on.
            control = control.after(goal, gibbs.model, gibbs.fields())
        if self.pooled:
            return PooledChains(
                gibbs.model, gibbs.fields(), free, goal, control, engine
            )
        return HeldChains(gibbs, goal, control)

    def totals(self, per_site: Float[Array, "statistics chains sites"]) -> Array:
        """Sums over each group of sites that has a target of its own."""
        if not self.pooled:
            return per_site.sum(2)
        if self.target.by_site:
            return per_site.sum(1)
        return per_site.sum((1, 2))[:, None]

    @property
    def shifted(self) -> tuple[int, ...]:
        """The positions of all the statistics whose α moves."""
        if self.target.taper is None:
            return self.held + self.bounded
        return tuple(range(len(self.target.means)))


class _Control(NamedTuple):
    """The state of the controller.

    Attributes:
        statistics: Those of the fields after the last sweep.
        integral: The lasting part of the shift in α, for each group of sites.
        shift: The whole shift for the next sweep.
    """

    statistics: Float[Array, "statistics chains sites"]
    integral: Float[Array, "statistics groups"]
    shift: Float[Array, "statistics groups"]

    def after(self, goal: Goal, model: AutoModel, fields: Array) -> "_Control":
        """The state once a sweep has led to these fields."""
        steering = goal.steering
        statistics = _statistics(model, fields)
        means = jnp.asarray(goal.target.means).reshape(len(statistics), -1)
        # Absent sites have statistics of zero, and do not count.
        exists = jnp.ones_like(statistics[:1])
        if model.graph.mask is not None:
            exists *= jnp.reshape(model.graph.mask, (1, 1, -1)).astype(exists.dtype)
        counts = goal.totals(exists)
        deficit = means * counts - goal.totals(statistics)

        positions = np.arange(len(statistics))[:, None]
        is_bounded = np.isin(positions, goal.bounded)
        unit = jnp.where(is_bounded, jnp.abs(means) + 1e-12, 1)
        changes = goal.totals((statistics - self.statistics) ** 2) / unit / unit
        step = deficit / unit / (changes / 2 + steering.damping)
        step = jnp.clip(step, -steering.max_step, steering.max_step) / unit
        step = jnp.where(is_bounded | np.isin(positions, goal.held), step, 0)

        least = jnp.where(is_bounded, 0, -jnp.inf).astype(step.dtype)
        integral = jnp.maximum(self.integral + steering.integral_gain * step, least)
        shift = jnp.maximum(integral + steering.proportional_gain * step, least)
        if goal.target.taper is not None:
            shift += goal.target.taper @ (deficit / jnp.maximum(counts, 1))
        return _Control(statistics, integral, shift)


def _statistics(
    model: AutoModel, fields: Float[Array, "chains *field"]
) -> Float[Array, "statistics chains sites"]:
    statistics = model.family.site_statistics(fields)
    return jnp.stack(statistics).reshape(len(statistics), len(fields), -1)


class HeldChains(AbstractChains):
    """Gibbs chains that are each steered on their own.

    On a large field, that samples the model given the held statistics.
    """

    gibbs: GibbsChains
    goal: Goal
    control: _Control

    @property
    def model(self) -> AutoModel:
        return self.gibbs.model

    def fields(self) -> Float[Array, "chains *field"]:
        return self.gibbs.fields()

    def sweep(self, seed: Words) -> "HeldChains":
        shifts = {u: self.control.shift[u] for u in self.goal.shifted}
        gibbs = self.gibbs.sweep(seed, alpha_shifts=shifts)
        control = self.control.after(self.goal, self.model, gibbs.fields())
        return HeldChains(gibbs, self.goal, control)


class PooledChains(AbstractChains):
    """Chains that share one shift, so that each can vary as days of rain do."""

    model: AutoModel
    values: Float[Array, "chains *field"]
    free: Bool[AnyArray, "#chains *sites"] | None
    goal: Goal
    control: _Control
    engine: Gibbs

    def fields(self) -> Float[Array, "chains *field"]:
        return self.values

    def sweep(self, seed: Words) -> "PooledChains":
        shift = self.control.shift.reshape(self.goal.target.means.shape)
        gibbs = self.engine.start(tilted(self.model, shift), self.values, self.free)
        values = gibbs.sweep(seed).fields()
        control = self.control.after(self.goal, self.model, values)
        return dataclasses.replace(self, values=values, control=control)
