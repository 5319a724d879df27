"""One attempt to find the phases of a model and weigh them, with one sampler."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mixedstate.arrays import Host, Shape
from mixedstate.families.mixed import MixedState
from mixedstate.inference.phases import gaussian, paths
from mixedstate.inference.phases.branches import Branch
from mixedstate.inference.phases.groups import Group, clusters, telling_statistics
from mixedstate.inference.phases.paths import Path, Visit
from mixedstate.inference.phases.weighing import Phase, Phases
from mixedstate.inference.progress import Progress
from mixedstate.inference.sampling.burn_in import require_finite
from mixedstate.inference.sampling.chains import Sampler, advance
from mixedstate.inference.sampling.clusters import SwendsenWang
from mixedstate.inference.sampling.opposites import opposite_values, uniform_fields
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold, generator

_FEWEST_SWEEPS = 5
# The first chains, which find the phases, run twice as long as this many nodes do.
_PROBING = 3
# A chain that ends alone gets this many cluster moves, and then a second look.
_CLUSTER_MOVES = 32
# The pilot run uses this many nodes. It leaves out a phase that surely weighs less than
# `_NEGLIGIBLE`. Of the paths to one phase it keeps the most precise, and any whose
# result is more than `_CONFLICT` errors from that one's.
_PILOT_NODES = 15
_NEGLIGIBLE = 1e-6
_CONFLICT = 3.0
# Places that just one chain found suggest others that none did (Good and Turing's
# rule). There may be this many of them at first, and in the end they may weigh this
# much.
_MOST_PLACES_SEEN_ONCE = 10
_MOST_WEIGHT_SEEN_ONCE = 0.05
# Two phases differ at a site if a mean indicator does by this much. Those sites count
# as one patch if so much of them is connected.
_FROZEN_APART = 0.8
_ONE_PATCH = 0.9


class TooManyPhases(Exception):
    """There seem to be more phases than the chains found."""


class Effort(NamedTuple):
    """How much a search simulates.

    Attributes:
        n_nodes: The positions on a path.
        n_chains: The chains that follow it.
        sweeps: The sweeps at each position, given how many paths there are.
    """

    n_nodes: int
    n_chains: int
    sweeps: Callable[[int], int]


class _Candidate(NamedTuple):
    """A path, and how many of the first chains found the place that it leads to."""

    path: Path
    n_finders: int


class Search:
    """Finds where chains from opposite starts settle, and follows a path to each."""

    def __init__(
        self,
        model: AutoModel,
        shape: Shape,
        sampler: Sampler,
        effort: Effort,
        seed: Words,
    ) -> None:
        self._model = model
        self._on_device = jax.device_put(model)
        self._shape = shape
        self._sampler = sampler
        self._effort = effort
        self._seed = seed
        self._streams = itertools.count()
        self._telling = telling_statistics(model)
        self._progress = Progress("Weighing the phases")

    def run(self, only_weights: bool) -> Phases:
        """The phases that may matter.

        Args:
            only_weights: Whether to stop as soon as one phase surely has all the
                weight.
        """
        candidates = self._find_candidates()
        if len(candidates) > 1:
            sweeps = self._effort.sweeps(len(candidates)) // 4
            pilot = self._follow(candidates, _PILOT_NODES, sweeps)
            if _differ_in_patches(self._model, self._shape, pilot):
                raise TooManyPhases
            pilot = pilot.heavier_than(_NEGLIGIBLE)
            candidates = _worth_following(candidates, pilot)
            if only_weights and len(candidates) == 1 and candidates[0].n_finders > 1:
                return pilot

        sweeps = self._effort.sweeps(len(candidates))
        phases = self._follow(candidates, self._effort.n_nodes, sweeps)
        seen_once = [_count_finders(candidates, phase) == 1 for phase in phases.phases]
        if phases.weights[seen_once].sum() > _MOST_WEIGHT_SEEN_ONCE:
            raise TooManyPhases
        return phases.heavier_than(_NEGLIGIBLE)

    def _find_candidates(self) -> list[_Candidate]:
        model = self._model
        n_chains = self._effort.n_chains
        groups, ends = self._probe(self._opposite_fields())
        places = clusters(groups, self._telling)
        strays = [members[0] for members in places if len(members) == 1]
        if strays and SwendsenWang.helps(model):
            # Walls between domains can outlast the probe, and would pass for phases.
            ends[strays] = self._after_cluster_moves(ends)[strays]
            groups, ends = self._probe(ends)
            places = clusters(groups, self._telling)
        if sum(len(members) == 1 for members in places) > _MOST_PLACES_SEEN_ONCE:
            raise TooManyPhases

        candidates = []
        for members in sorted(places, key=len, reverse=True):
            means = Group.pooled([groups[c] for c in members]).means
            fields = jnp.asarray(ends[np.resize(members, n_chains)])
            path = Path.toward(model, means, fields)
            candidates.append(_Candidate(path, len(members)))
        if isinstance(model.family, MixedState):
            rng = generator(self._next_seed())
            dense = gaussian.without_atoms(model, self._shape, rng, n_chains)
            if dense is not None:
                candidates.append(
                    _Candidate(Path.from_gaussian(model, dense), n_chains)
                )
        return candidates

    def _opposite_fields(self) -> Float[Host, "chains ..."]:
        """Whole batches of chains, which try each of the opposite starts twice."""
        n_chains = self._effort.n_chains
        starts = opposite_values(self._model, self._shape)
        n_batches = math.ceil(2 * len(starts) / n_chains)
        values = np.resize(starts, n_batches * n_chains)
        seed = self._next_seed()
        dtype = self._sampler.dtype
        return np.asarray(uniform_fields(seed, self._model, values, self._shape, dtype))

    def _probe(
        self, starts: Float[Host, "chains ..."]
    ) -> tuple[list[Group], Float[Host, "chains ..."]]:
        """What a chain from each start does once it has settled, and where it ends."""
        n_chains = self._effort.n_chains
        sweeps = _PROBING * max(self._effort.sweeps(1), _FEWEST_SWEEPS)
        groups = []
        ends = []
        for batch in np.split(starts, len(starts) // n_chains):
            path = Path.staying(self._model, self._shape, jnp.asarray(batch))
            settled = self._visit(path, 1.0, sweeps).fields
            seen = self._visit(path._replace(fields=settled), 1.0, sweeps)
            groups += [Group.of(seen, slice(c, c + 1)) for c in range(n_chains)]
            ends.append(seen.fields)
        return groups, np.concatenate(ends)

    def _after_cluster_moves(
        self, fields: Float[Host, "chains ..."]
    ) -> Float[Host, "chains ..."]:
        chains = SwendsenWang().start(self._on_device, fields, None)
        _, moved = advance(chains, self._next_seed(), _CLUSTER_MOVES)
        return np.asarray(moved)

    def _follow(
        self, candidates: list[_Candidate], n_nodes: int, sweeps: int
    ) -> Phases:
        branches: list[Branch] = []

        def visit(path: Path, position: float, times: int) -> Visit:
            number = len(branches) + 1
            self._progress.report(
                f"path {number} of {len(candidates)}, at {position:.0%}"
            )
            return self._visit(path, position, times * max(sweeps, _FEWEST_SWEEPS))

        for candidate in candidates:
            branches.append(Branch.along(candidate.path, n_nodes, visit))
        return Phases.of(branches, self._telling)

    def _visit(self, path: Path, position: float, sweeps: int) -> Visit:
        seed = self._next_seed()
        seen = paths.visit(self._sampler, self._on_device, path, position, sweeps, seed)
        require_finite(seen.slopes)
        return seen

    def _next_seed(self) -> Words:
        return fold(self._seed, next(self._streams))


def _count_finders(candidates: list[_Candidate], phase: Phase) -> int:
    return sum(candidates[k].n_finders for k in phase.branches)


def _worth_following(candidates: list[_Candidate], pilot: Phases) -> list[_Candidate]:
    chosen = []
    for phase in pilot.phases:
        best = min(phase.branches.values(), key=lambda found: float(found.stderr))
        for k, estimate in phase.branches.items():
            allowed = _CONFLICT * math.hypot(estimate.stderr, best.stderr)
            if estimate is best or abs(float(estimate) - float(best)) > allowed:
                n_finders = _count_finders(candidates, phase)
                chosen.append(_Candidate(candidates[k].path, n_finders))
    return chosen


def _differ_in_patches(model: AutoModel, shape: Shape, phases: Phases) -> bool:
    """Whether two phases differ in separate patches, which could be mixed at will.

    Only uneven terms or edges can pin such patches in place.
    """
    graph = model.graph
    if model.homogeneous and graph.shape is None:
        return False
    from scipy.sparse import csgraph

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
