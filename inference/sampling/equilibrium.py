"""Bringing chains to the law of the whole model, over all its phases.

Chains from opposite starts that meet have found the only phase. Otherwise a stronger
sampler is tried, and failing that the phases are weighed, and each gets its own chains.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from mixedstate.arrays import AnyArray, Host, Shape, to_host
from mixedstate.errors import ConvergenceError
from mixedstate.families.base import AbstractFamily
from mixedstate.inference.budget import Budget
from mixedstate.inference.phases.groups import nearer, telling_statistics
from mixedstate.inference.phases.thermodynamic import ThermodynamicIntegration
from mixedstate.inference.phases.weighing import Phases
from mixedstate.inference.runaway import require_no_runaway
from mixedstate.inference.sampling.burn_in import BurnIn, Round, still_drifting
from mixedstate.inference.sampling.chains import (
    AbstractChains,
    Observer,
    Sampler,
    statistic_totals,
)
from mixedstate.inference.sampling.clusters import SwendsenWang, cost_of_a_sweep
from mixedstate.inference.sampling.gibbs import OVER_RELAXED, Gibbs
from mixedstate.inference.sampling.layout import numbered
from mixedstate.inference.sampling.opposites import (
    fewest_starts,
    opposite_values,
    uniform_fields,
)
from mixedstate.inference.structure import couples_only_indicators, forbids_pairs
from mixedstate.inference.support import off_atoms
from mixedstate.model import AutoModel
from mixedstate.noise import Noise, Words, fold

# A small field gets more chains than were asked for, since they cost next to nothing.
_SPARE_CHAINS = Budget(sites=2**12, least=1, most=16)
# Between cluster moves, continuous values get this many over-relaxed sweeps.
_SWEEPS_BETWEEN_MOVES = 32
# Draws carry no error, so they are refused if a phase's weight is less sure than this.
_MOST_WEIGHT_ERROR = 0.1
# Crossings between phases count as rare if this share of the chains stay in theirs.
_LEAST_STAYING = 0.6


class Equilibrium(NamedTuple):
    """Converged chains in each phase that matters.

    Attributes:
        sampler: The engine that got them there.
        fields: For each phase, the field of each chain.
        sweeps: How many sweeps those chains ran.
        phases: Their weights, if there are several.
    """

    model: AutoModel
    sampler: Sampler
    fields: list[Float[Array, "chains ..."]]
    sweeps: int
    phases: Phases | None = None

    def chains(self, seed: Words) -> AbstractChains:
        """Chains whose every draw is in a phase chosen by its weight."""
        by_phase = [self.sampler.start(self.model, x, None) for x in self.fields]
        if self.phases is None:
            return by_phase[0]
        error = self.phases.plausible_weights(256).std(0).max()
        if error > _MOST_WEIGHT_ERROR:
            raise ConvergenceError(
                f"the model has {len(by_phase)} phases, and their weights of "
                f"{self.phases.weights.round(2).tolist()} are known only to ± "
                f"{error:.2f}. Pass init= to stay in one, or sweeps= for a fixed run."
            )
        weights = jnp.asarray(self.phases.weights, jnp.float32)
        return MixtureChains.of(seed, by_phase, weights, len(self.fields[0]))

    def draw(self, seed: Words) -> Float[Array, "chains ..."]:
        """One field for each chain."""
        if self.phases is None:
            return self.fields[0]
        return self.chains(seed).fields()

    def averages(self, seed: Words, observe: Observer, draws: int, thin: int) -> PyTree:
        """Independent estimates of a mean, along a first axis, in float64.

        Their scatter also carries the doubt about the phases' weights.
        """
        if isinstance(self.sampler, SwendsenWang):
            # Its draws cost more, and are nearer to independent.
            draws = math.ceil(draws * thin / self.sampler.sweeps)
            thin = 1
        by_phase = []
        for k, fields in enumerate(self.fields):
            chains, means = self.sampler.start(self.model, fields, None).record(
                fold(seed, k), thin, thin, draws=draws, observe=observe, average=True
            )
            kept = self._chains_that_stayed(k, chains)
            by_phase.append(
                jax.tree.map(lambda m, kept=kept: to_host(m).astype(float)[kept], means)
            )
        if self.phases is None:
            return by_phase[0]

        count = len(self.fields[0])
        plausible = self.phases.plausible_weights(count)
        # The error of a mean is the scatter of its replicates over √count.
        weights = self.phases.weights + math.sqrt(count) * (
            plausible - plausible.mean(0)
        )

        def mixed(*means: Host) -> Host:
            return np.asarray(np.einsum("ck,kc...->c...", weights, np.stack(means)))

        return jax.tree.map(mixed, *by_phase)

    def _chains_that_stayed(
        self, k: int, chains: AbstractChains
    ) -> Int[Host, " chains"]:
        """The chains that ended in phase k, repeated to make up their number.

        Crossings in the two directions cancel on average. But if they are rare, a run
        may see only one direction, and its scatter would not show that error.
        """
        stayed = np.ones(len(self.fields[k]), bool)
        if self.phases is not None:
            totals = to_host(_totals(chains))
            telling = telling_statistics(self.model)
            own = self.phases.phases[k]
            for other in self.phases.phases:
                stayed &= nearer(totals, own.arrival, other.arrival, telling)
        if stayed.mean() < _LEAST_STAYING:
            return np.arange(len(stayed))
        return np.resize(np.flatnonzero(stayed), len(stayed))


def equilibrate(
    seed: Words,
    model: AutoModel,
    shape: Shape,
    n_chains: int,
    engine: Sampler | None,
    rule: BurnIn,
) -> Equilibrium:
    """So many converged chains in each phase, from `engine` or the default ones."""
    require_no_runaway(model, shape)
    starts = opposite_values(model, shape)
    wanted = max(fewest_starts(model, starts), _SPARE_CHAINS.count(shape))
    # A multiple of the chains that were asked for can be shared among the same devices.
    n_probes = n_chains * math.ceil(wanted / n_chains)
    samplers = [engine] if engine is not None else _default_samplers(model)
    values = np.resize(starts, n_probes)
    fields = uniform_fields(fold(seed, 0), model, values, shape, samplers[0].dtype)

    sweeps = 0
    for stage, sampler in enumerate(samplers):
        most_sweeps = rule.most_sweeps(math.prod(shape)) // cost_of_a_sweep(sampler)
        if sampler is not samplers[-1]:
            most_sweeps = min(most_sweeps, rule.patience * 8**stage)
        chains = sampler.start(model, fields, None)
        thin = 1 if isinstance(sampler, SwendsenWang) else 2
        rounds = rule.rounds(chains, fold(seed, 1 + stage), most_sweeps, thin)
        last, is_split = _until_converged_or_split(rounds)
        sweeps += last.sweeps
        if last.has_converged:
            _require_allowed(model, last.fields)
            return Equilibrium(model, sampler, [last.fields[:n_chains]], sweeps)
        if is_split and not couples_only_indicators(model):
            break  # No sampler here can carry continuous values between phases.
        fields = last.fields
    if not telling_statistics(model).any():
        raise still_drifting(sweeps)

    seed = fold(seed, 1 + len(samplers))
    # Chains that cross between phases only rarely are never stationary, and are weighed
    # too. Where cluster moves could have helped, they have been tried already.
    integration = ThermodynamicIntegration(sampler=Gibbs())
    phases = integration.phases(model, shape, fold(seed, 0), only_weights=True)
    ends = [
        _within_phase(fold(seed, k), model, phase.fields, n_probes, sampler, rule)
        for k, phase in enumerate(phases.phases, 1)
    ]
    by_phase = [end.fields[:n_chains] for end in ends]
    if len(ends) > 1:
        return Equilibrium(model, sampler, by_phase, ends[0].sweeps, phases)
    if not ends[0].has_converged:
        raise still_drifting(sweeps + ends[0].sweeps)
    return Equilibrium(model, sampler, by_phase, ends[0].sweeps)


def _default_samplers(model: AutoModel) -> list[Sampler]:
    """The samplers to try in turn, from the cheapest to the strongest."""
    samplers: list[Sampler] = [Gibbs()]
    clusters = SwendsenWang()
    if not couples_only_indicators(model):
        clusters = SwendsenWang(Gibbs(), _SWEEPS_BETWEEN_MOVES)
        if _can_relax(model.family):
            samplers.append(OVER_RELAXED)
            clusters = dataclasses.replace(clusters, gibbs=OVER_RELAXED)
    if SwendsenWang.helps(model):
        samplers.append(clusters)
    return samplers


def _can_relax(family: AbstractFamily) -> bool:
    return type(off_atoms(family)).relax is not AbstractFamily.relax


def _until_converged_or_split(rounds: Iterator[Round]) -> tuple[Round, bool]:
    """The last round, and whether its chains have come to rest in different places."""
    was_apart = False
    for last in rounds:
        if last.has_converged:
            break
        if last.is_stationary and was_apart:
            return last, True
        # One such round may be chance.
        was_apart = last.is_stationary
    return last, False


def _within_phase(
    seed: Words,
    model: AutoModel,
    fields: Float[AnyArray, "few ..."],
    n_chains: int,
    sampler: Sampler,
    rule: BurnIn,
) -> Round:
    """Chains that start from copies of a phase's fields, once they are independent.

    Chains may cross to another phase meanwhile. That keeps the law of the mixture, so
    it does no harm, but it looks like slow mixing, and the run is not held up by it.
    """
    copies = jnp.asarray(fields)[np.arange(n_chains) % len(fields)]
    chains = sampler.start(model, copies, None)
    most_sweeps = min(16 * rule.patience, rule.max_sweeps) // cost_of_a_sweep(sampler)
    for last in rule.rounds(chains, seed, most_sweeps):
        if last.has_converged:
            break
    _require_allowed(model, last.fields)
    return last


def _require_allowed(model: AutoModel, fields: Float[Array, "chains *field"]) -> None:
    if forbids_pairs(model) and not np.isfinite(to_host(_energy(model, fields))).all():
        raise ConvergenceError(
            "the sampler found no labelling without a forbidden pair; there may be "
            "none. Pass one as init=."
        )


_energy = jax.jit(AutoModel.energy)


@jax.jit
def _totals(chains: AbstractChains) -> Float[Array, "chains statistics"]:
    return statistic_totals(chains.model, chains.fields())


class MixtureChains(AbstractChains):
    """Chains that run in every phase at once, and show one that is drawn by its weight.

    Attributes:
        shown: The phase that each chain shows until the next sweep.
    """

    by_phase: list[AbstractChains]
    weights: Float[Array, " phases"]
    shown: Int[Array, " chains"]

    @classmethod
    def of(
        cls,
        seed: Words,
        by_phase: list[AbstractChains],
        weights: Float[Array, " phases"],
        n_chains: int,
    ) -> "MixtureChains":
        """The mixture, with a phase drawn for each chain."""
        levels = Noise(seed, numbered((n_chains,)), weights.dtype).uniform()
        shown = jnp.searchsorted(jnp.cumsum(weights)[:-1], levels)
        return cls(by_phase, weights, shown)

    @property
    def model(self) -> AutoModel:
        return self.by_phase[0].model

    def fields(self) -> Float[Array, "chains *field"]:
        stack = jnp.stack([chains.fields() for chains in self.by_phase])
        return stack[self.shown, jnp.arange(len(self.shown))]

    def sweep(self, seed: Words) -> "MixtureChains":
        swept = [chains.sweep(fold(seed, k)) for k, chains in enumerate(self.by_phase)]
        return self.of(fold(seed, len(swept)), swept, self.weights, len(self.shown))
