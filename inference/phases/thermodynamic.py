"""log Z by thermodynamic integration, along one path to each phase."""

import contextlib
import dataclasses
import math
from typing import ClassVar

from jaxtyping import PRNGKeyArray

from mixedstate import limits
from mixedstate.arrays import Shape, default_key
from mixedstate.errors import ConvergenceError, DataError
from mixedstate.families.mixed import MixedState
from mixedstate.inference.budget import Budget
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.phases import gaussian
from mixedstate.inference.phases.branches import Branch
from mixedstate.inference.phases.search import Effort, Search, TooManyPhases
from mixedstate.inference.phases.weighing import Phases
from mixedstate.inference.results import Estimate
from mixedstate.inference.sampling.chains import Sampler
from mixedstate.inference.sampling.clusters import SwendsenWang, cost_of_a_sweep
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.inference.structure import softened
from mixedstate.inference.tracing import on_host
from mixedstate.model import AutoModel
from mixedstate.noise import Words, generator, key_words

_CHAINS = Budget(sites=2**16, least=4, most=32)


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
        updates: The site updates that all the paths share. Raise it for a smaller
            error.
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

    def phases(
        self, model: AutoModel, shape: Shape, seed: Words, *, only_weights: bool = False
    ) -> Phases:
        """The phases that may matter, each with its part of Z and some of its fields.

        With `only_weights`, a phase that surely has all the weight is measured roughly.
        """
        model = softened(model, shape)
        samplers: list[Sampler] = [self.sampler or Gibbs()]
        if self.sampler is None and SwendsenWang.helps(model):
            samplers.append(SwendsenWang())
        for sampler in samplers:
            search = Search(model, shape, sampler, self._effort(shape, sampler), seed)
            with contextlib.suppress(TooManyPhases):
                return search.run(only_weights)
        raise ConvergenceError(
            "the chains freeze in many different states, which cannot all be weighed: "
            "the couplings are strong, and frustrated or uneven. MeanField gives a "
            "lower bound on log Z, and sample(sweeps=...) gives what a fixed run does."
        )

    def _effort(self, shape: Shape, sampler: Sampler) -> Effort:
        n_nodes = 2 * (self.nodes // 2) + 1
        # A power of two fills the vector registers.
        n_chains = 1 << (self.chains.count(shape).bit_length() - 1)
        n_sites = n_chains * math.prod(shape)
        limits.require(n_sites, limits.SITES, "sites in all chains")

        def sweeps(n_paths: int) -> int:
            if self.sweeps is not None:
                return self.sweeps
            n_visits = n_paths * Branch.count_visits(n_nodes)
            affordable = min(self.updates // (n_visits * n_sites), self.most_sweeps)
            return affordable // cost_of_a_sweep(sampler)

        return Effort(n_nodes, n_chains, sweeps)
