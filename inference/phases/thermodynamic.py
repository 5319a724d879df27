"""log Z by thermodynamic integration, along one path to each phase."""

import dataclasses
import itertools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from mixedstate import limits
from mixedstate.arrays import Shape, default_key
from mixedstate.errors import ConvergenceError, DataError
from mixedstate.families.mixed import MixedState
from mixedstate.inference.budget import Budget
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.phases import gaussian, paths
from mixedstate.inference.phases.branches import Branch
from mixedstate.inference.phases.groups import Group, clusters, telling_statistics
from mixedstate.inference.phases.paths import Path, Visit
from mixedstate.inference.phases.weighing import Phases
from mixedstate.inference.progress import Progress
from mixedstate.inference.results import Estimate
from mixedstate.inference.sampling.burn_in import require_finite
from mixedstate.inference.sampling.chains import Sampler
from mixedstate.inference.sampling.clusters import SwendsenWang, cost_of_a_sweep
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.inference.sampling.opposites import opposite_values, uniform_fields
from mixedstate.inference.structure import softened
from mixedstate.inference.tracing import on_host
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold, generator, key_words

_CHAINS = Budget(sites=2**16, least=4, most=32)

_FEWEST_SWEEPS = 5
# The first chains, which find the phases, run twice as long as this many nodes do.
_PROBING = 3
# The pilot run uses this many nodes. It leaves out a phase that surely weighs less than
# `NEGLIGIBLE`. Of the paths to one phase it keeps the most precise, and any whose result
# is more than `_CONFLICT` errors from that one's.
_PILOT_NODES = 15
NEGLIGIBLE = 1e-6
_CONFLICT = 3.0
# The most places, among those where the first chains settle, that get a path.
_MOST_PATHS = 20
# A phase that only one of those chains found may weigh this much. Beyond it, others like
# it have probably been missed (Good and Turing's rule).
_MOST_WEIGHT_SEEN_ONCE = 0.05
# Two phases differ at a site if a mean indicator does by this much. Those sites count as
# one patch if so much of them is connected.
_FROZEN_APART = 0.8
_ONE_PATCH = 0.9


@dataclasses.dataclass(frozen=True)
class ThermodynamicIntegration:
    """Integrates d log Z along a path to each phase, and adds up the phases.

    Chains from opposite starts find the phases. Each path leads from independent sites
    that resemble one of them, or from a Gaussian field with no atoms, to the model, and
    back. The standard error covers the Monte Carlo error, the quadrature's, and the gap
    between the way out and the way back.

    Args:
        nodes: The number of positions on a path, less than a power of two by one.
        sweeps: About how many sweeps run at each. By default `updates` decides.
        updates: The site updates that all the paths share. Raise it for a smaller error.
        most_sweeps: The most sweeps at a position that those updates may buy.
        chains: How many independent chains follow each path: 4 to 32 by default.
        sampler: By default `Gibbs()`, and `SwendsenWang()` where that cannot settle.

    Raises:
        ConvergenceError: If the chains freeze in more states than can be weighed.
    """

    nodes: int = 31
    sweeps: int | None = None
    updates: int = 2**28
    most_sweeps: int = 160
    chains: Budget = _CHAINS
    sampler: Sampler | None = None
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def __post_init__(self) -> None:
        if self.nodes < 3 or self.chains.least < 4:
            raise DataError(f"need nodes ≥ 3 and at least 4 chains: {self}")

    def log_partition(
        self, model: AutoModel, shape: Shape, key: PRNGKeyArray | None = None
    ) -> Estimate:
        """The estimate."""
        with on_host(self, (model, key)):
            seed = key_words(default_key(key))
            if not isinstance(model.family, MixedState):
                plain = gaussian.without_atoms(model, shape, generator(seed), 0)
                if plain is not None:
                    return Estimate(plain.log_partition)
            return self.phases(model, shape, seed).log_partition()

    def phases(self, model: AutoModel, shape: Shape, seed: Words) -> Phases:
        """The phases that may matter, each with its part of Z and some of its fields."""
        n_sites = math.prod(shape) * self.chains.count(shape)
        limits.require(n_sites, limits.SITES, "sites in all chains")
        model = softened(model, shape)
        samplers: list[Sampler] = [self.sampler or Gibbs()]
        if self.sampler is None and SwendsenWang.helps(model):
            samplers.append(SwendsenWang())
        for sampler in samplers:
            phases = _Search(self, sampler, model, shape, seed).run()
            if phases is not None:
                return phases
        raise ConvergenceError(
            "the chains freeze in many different states, which cannot all be weighed: "
            "the couplings are strong, and frustrated or uneven. MeanField gives a lower "
            "bound on log Z, and sample(sweeps=...) gives what a fixed run does."
        )


class _Search:
    """One attempt to find and weigh the phases, with one sampler."""

    def __init__(
        self,
        settings: ThermodynamicIntegration,
        sampler: Sampler,
        model: AutoModel,
        shape: Shape,
        seed: Words,
    ) -> None:
        self._settings = settings
        self._sampler = sampler
        self._model = model
        self._on_device = jax.device_put(model)
        self._shape = shape
        self._seed = seed
        self._streams = itertools.count()
        # A power of two fills the vector registers.
        self._n_chains = 1 << (settings.chains.count(shape).bit_length() - 1)
        self._n_nodes = 2 * (settings.nodes // 2) + 1
        self._telling = telling_statistics(model)
        self._progress = Progress("Weighing the phases")

    def run(self) -> Phases | None:
        """The phases, or None if there seem to be more than were found."""
        candidates, n_finders = self._find_paths()
        if len(candidates) > 1:
            sweeps = max(self._sweeps(len(candidates)) // 4, _FEWEST_SWEEPS)
            pilot = self._follow(candidates, _PILOT_NODES, sweeps)
            if _differ_in_patches(self._model, self._shape, pilot):
                return None
            chosen = []
            finders = []
            for phase in pilot.heavier_than(NEGLIGIBLE).phases:
                estimates = phase.branches
                best = min(estimates.values(), key=lambda estimate: estimate.stderr)
                for k, estimate in estimates.items():
                    allowed = _CONFLICT * math.hypot(estimate.stderr, best.stderr)
                    if estimate is best or abs(estimate.value - best.value) > allowed:
                        chosen.append(candidates[k])
                        finders.append(sum(n_finders[j] for j in estimates))
            candidates = chosen
            n_finders = finders

        phases = self._follow(candidates, self._n_nodes, self._sweeps(len(candidates)))
        seen_once = [sum(n_finders[k] for k in p.branches) == 1 for p in phases.phases]
        if phases.weights[seen_once].sum() > _MOST_WEIGHT_SEEN_ONCE:
            return None
        return phases.heavier_than(NEGLIGIBLE)

    def _find_paths(self) -> tuple[list[Path], list[int]]:
        """A path to each place where chains from opposite starts settle.

        Returns:
            The paths, and how many chains found the end of each.
        """
        model = self._model
        starts = opposite_values(model, self._shape)
        # Every start is tried at least twice.
        n_batches = math.ceil(2 * len(starts) / self._n_chains)
        batches = np.resize(starts, (n_batches, self._n_chains))
        sweeps = self._sweeps(1) * _PROBING
        groups: list[Group] = []
        ends = []
        for values in batches:
            dtype = self._sampler.dtype
            fields = uniform_fields(
                self._next_seed(), model, values, self._shape, dtype
            )
            for _ in range(2):
                path = Path.staying(model, self._shape, fields)
                seen = self._visit(path, 1.0, sweeps)
                fields = seen.fields
            require_finite(seen.totals)
            groups += [Group.of(seen, slice(c, c + 1)) for c in range(self._n_chains)]
            ends += list(np.asarray(fields))

        found = []
        n_finders = []
        places = sorted(clusters(groups, self._telling), key=len, reverse=True)
        for members in places[:_MOST_PATHS]:
            means = Group.pooled([groups[c] for c in members]).means
            fields = jnp.asarray(
                np.stack([ends[c] for c in np.resize(members, self._n_chains)])
            )
            found.append(Path.toward(model, means, fields))
            n_finders.append(len(members))

        if isinstance(model.family, MixedState):
            rng = generator(self._next_seed())
            dense = gaussian.without_atoms(model, self._shape, rng, self._n_chains)
            if dense is not None:
                found.append(Path.from_gaussian(model, dense))
                n_finders.append(self._n_chains)
        return found, n_finders

    def _follow(self, candidates: list[Path], n_nodes: int, sweeps: int) -> Phases:
        branches = []
        for number, path in enumerate(candidates, 1):

            def visit(
                path: Path, position: float, times: int, n: int = number
            ) -> Visit:
                self._progress.report(
                    f"path {n} of {len(candidates)}, at {position:.0%}"
                )
                return self._visit(path, position, times * sweeps)

            branch = Branch.along(path, n_nodes, visit)
            require_finite(branch.slopes)
            branches.append(branch)
        return Phases.of(branches, self._telling)

    def _visit(self, path: Path, position: float, sweeps: int) -> Visit:
        seed = self._next_seed()
        return paths.visit(self._sampler, self._on_device, path, position, sweeps, seed)

    def _sweeps(self, n_paths: int) -> int:
        """The sweeps at each position that the budget allows, if so many paths share it."""
        settings = self._settings
        if settings.sweeps is not None:
            return settings.sweeps
        n_visits = n_paths * Branch.count_visits(self._n_nodes)
        n_sites = self._n_chains * math.prod(self._shape)
        sweeps = min(settings.updates // (n_visits * n_sites), settings.most_sweeps)
        return max(sweeps // cost_of_a_sweep(self._sampler), _FEWEST_SWEEPS)

    def _next_seed(self) -> Words:
        return fold(self._seed, next(self._streams))


def _differ_in_patches(model: AutoModel, shape: Shape, phases: Phases) -> bool:
    """Whether two phases differ in separate patches, which could be mixed at will.

    Only uneven terms or edges can pin such patches in place.
    """
    from scipy.sparse import csgraph

    graph = model.graph
    if model.homogeneous and graph.shape is None:
        return False
    indicators = np.isin(model.family.names, model.family.indicators)
    heaviest, *others = phases.phases
    for other in others:
        gaps = np.abs(heaviest.arrival.means - other.arrival.means)[indicators]
        sites = np.flatnonzero((gaps > _FROZEN_APART).any(0))
        if len(sites):
            among = graph.adjacency(shape).tocsr()[sites][:, sites]
            _, patches = csgraph.connected_components(among)
            if np.bincount(patches).max() < _ONE_PATCH * len(sites):
                return True
    return False
