"""The best labelling that tree-reweighted messages find, with a lower bound."""

import dataclasses
from typing import ClassVar

import numpy as np
from jaxtyping import Int, PRNGKeyArray, Real

from mixedstate.arrays import AnyArray, Host, Shape
from mixedstate.errors import DataError
from mixedstate.inference.factors import Factors
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.labels.field import finite_family
from mixedstate.inference.labels.moves import expand_within
from mixedstate.inference.labels.reweighted_passes import Network, Passes
from mixedstate.inference.labels.wavefront import levels_of
from mixedstate.inference.progress import Progress
from mixedstate.inference.restriction import Restriction, existing, on_all_sites
from mixedstate.inference.results import Mode
from mixedstate.inference.structure import softened
from mixedstate.inference.tracing import on_host
from mixedstate.model import AutoModel

# The level of belief that admits a candidate is estimated on about this many sites.
_SAMPLED_SITES = 4096


@dataclasses.dataclass(frozen=True)
class TreeReweighted:
    """Sequential tree-reweighted message passing (TRW-S), with a lower bound.

    It takes any couplings. The bound is close for those of stereo, denoising and
    segmentation, and loose for frustrated ones. A message costs O(labels · band) for a
    shared table that is constant outside a band around its diagonal, as Potts and
    truncated distances are, and O(labels²) otherwise. It runs on the host, outside
    `jit`.

    Args:
        iterations: The most pairs of a forward and a backward pass.
        tolerance: Stop once the gap to the bound is this share of the energy. Here the
            energy counts from where it would be if every site and edge had its way.
        first_check: How many iterations pass before the first labelling.
        candidates: Expansion moves improve each labelling. They offer a site only the
            labels of high belief, and this many on average. With 0 there are none.
        patience: Also stop when, at its present rate, the gap would take more than this
            many iterations to close.
        least_iterations: That rule applies only after so many.
    """

    iterations: int = 500
    tolerance: float | int = 1e-3
    first_check: int = 4
    candidates: float | int = 3
    patience: int = 200
    least_iterations: int = 16
    guarantee: ClassVar[Guarantee] = Guarantee.EXACT_ON_TREES

    def __post_init__(self) -> None:
        if self.iterations < 1 or self.first_check < 1 or self.tolerance < 0:
            raise DataError(
                f"need iterations ≥ 1, first_check ≥ 1 and tolerance ≥ 0: {self}"
            )

    def mode(
        self,
        model: AutoModel,
        shape: Shape,
        key: PRNGKeyArray | None = None,
        init: Real[AnyArray, "*sites"] | None = None,
    ) -> Mode:
        """The best labelling that the messages point to, or `init` if better."""
        finite_family(model)
        with on_host(self, (model, init)):
            law = Restriction.whole(model, shape)
            factors = Factors.of_labels(law)
            start = factors.unary.argmax(1)
            if init is not None:
                given = np.asarray(init, int)[existing(model, shape)]
                start = np.where(given < 0, start, given)
            relaxed = factors
            soft = softened(model, shape)
            if soft is not model:
                relaxed = Factors.of_labels(Restriction.whole(soft, shape))
            network = Network.of(relaxed, levels_of(model, factors, law.coordinates))
            result = self._iterate(network, relaxed, start)
        best = np.asarray(result.state)
        labels = on_all_sites(model, shape, best, -1.0).astype(np.int32)
        # A penalty in place of −∞ only lowers energies, so the bound stands.
        energy = -factors.log_density(best)
        return dataclasses.replace(result, state=labels, energy=energy)

    def _iterate(
        self, network: Network, factors: Factors, start: Int[Host, " sites"]
    ) -> Mode:
        """The result, with the existing sites along one axis."""
        progress = Progress("Passing messages")
        least = factors.least_energy()
        best = start
        energy = -factors.log_density(start)
        bound = least
        messages = network.no_messages()
        done = 0
        converged = False
        while done < self.iterations and not converged:
            # Each labelling comes half as many iterations later again as the last.
            count = min(max(done // 2, self.first_check), self.iterations - done)
            passes = network.advance(messages, count)
            messages = passes.messages
            done += count
            labels = self._improved(factors, passes)
            reached = -factors.log_density(labels)

            previous_gap = energy - bound
            bound = max(bound, passes.lower_bound(factors))
            if reached < energy:
                best = labels
                energy = reached
            gap = energy - bound
            has_stalled = (previous_gap - gap) * self.patience < gap * count
            is_close = gap <= self.tolerance * (energy - least)
            converged = bool(
                is_close or (has_stalled and done >= self.least_iterations)
            )
            progress.report(f"energy {energy:.7g}, lower bound {bound:.7g}")
        # Rounding may put the bound a little above an optimal energy.
        return Mode(best, energy, min(bound, energy), converged=converged, steps=done)

    def _improved(self, factors: Factors, passes: Passes) -> Int[Host, " sites"]:
        """The decoded labels, after expansions among those of high belief."""
        labels = np.asarray(passes.labels)[:-1]
        if not self.candidates:
            return labels
        shortfalls = np.asarray(passes.shortfalls)[:, :-1]
        share = min(self.candidates / len(shortfalls), 1)
        sample = shortfalls[:, :: max(len(labels) // _SAMPLED_SITES, 1)]
        return expand_within(factors, labels, shortfalls <= np.quantile(sample, share))
