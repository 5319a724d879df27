"""The gradient of a likelihood, estimated from persistent Markov chains."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mixedstate import centring
from mixedstate.arrays import AnyArray, Count, Host, Numeric, materialised
from mixedstate.compilation import jit_wide
from mixedstate.inference.fitting.blocks import Blocks
from mixedstate.inference.fitting.coordinates import Coordinates
from mixedstate.inference.fitting.curvature import curvature_of
from mixedstate.inference.fitting.incomplete import redraw
from mixedstate.inference.fitting.projection import Point
from mixedstate.inference.fitting.solver import Evaluation, rounding_of
from mixedstate.inference.sampling.burn_in import require_finite
from mixedstate.model import AutoModel
from mixedstate.natural import NaturalParameters
from mixedstate.noise import Words, fold
from mixedstate.terms import SiteTerm


@dataclasses.dataclass(frozen=True)
class Approximation:
    """The tuned constants of stochastic approximation.

    Attributes:
        steps: How many steps are taken by default.
        rate: The share of Newton's step that is taken.
        burn_in: The share of the steps that come before the averaging.
        batches: The averaged steps are cut into this many, for their standard error.
        margin: How far inside its integrability condition the fit stays. A margin pulls
            values toward their mean, which the likelihood of many sites can see.
        most_parameters: The limit on the number of parameters.
        simulated_sites: Blocks are copied until there are about this many sites,
        most_chains: or this many chains,
        copies: but each at least and at most this often.
        memory: The curvature averages the covariances of about this many steps.
        pseudo_share: The share of the pseudo-likelihood's Hessian that is added to it,
            so that a noisy covariance cannot cause a long step.
        first_imputation: Gaps get this many times more sweeps at the first step.
        blocks_per_parameter: With this many blocks, their own scores give a sandwich.
    """

    steps: int = 300
    rate: float = 0.25
    burn_in: float = 1 / 3
    batches: int = 8
    margin: float = 1e-5
    most_parameters: int = 2000
    simulated_sites: int = 2**17
    most_chains: int = 1024
    copies: tuple[int, int] = (2, 64)
    memory: int = 10
    pseudo_share: float = 0.5
    first_imputation: int = 10
    blocks_per_parameter: int = 4


APPROXIMATION = Approximation()


class Averages:
    """What the evaluations after a burn-in have found.

    Attributes:
        calls: How many evaluations there have been in all.
        path: The points that were evaluated.
        information: The mean Fisher information.
        scores: The mean gradient of each block.
    """

    def __init__(self, burn_in: int) -> None:
        self.calls = 0
        self.restart(burn_in)

    def restart(self, burn_in: int) -> None:
        """Forget what was found, and leave out so many more evaluations."""
        self._burn_in = self.calls + burn_in
        self.path: list[Point] = []
        self.information: Host = np.zeros(())
        self.scores: Host = np.zeros(())

    def add(self, point: Point, information: Host, scores: Host) -> None:
        """Take in one evaluation."""
        self.calls += 1
        if self.calls > self._burn_in:
            self.path.append(point)
            share = 1 / len(self.path)
            self.information = (1 - share) * self.information + share * information
            self.scores = (1 - share) * self.scores + share * scores


class SimulatedLoss:
    """Each evaluation moves the chains on, and estimates E[T] − T and Cov[T] from them.

    The loss itself is not known, and is given as zero.

    Args:
        coordinates: Those of the points.
        blocks: The data.
        pseudo_hessian: The Hessian of the pseudo-likelihood of as many sites.
        sweeps: The Gibbs sweeps between evaluations.
        seed: For the chains.
        burn_in: How many evaluations are left out of the `averages`.

    Attributes:
        data: The blocks' values, with their gaps as last drawn.
        chains: The simulated fields, `copies` for each block.
    """

    def __init__(
        self,
        coordinates: Coordinates,
        blocks: Blocks,
        pseudo_hessian: Float[Host, "parameters parameters"],
        sweeps: int,
        seed: Words,
        burn_in: int,
    ) -> None:
        self._coordinates = coordinates
        self._blocks = blocks
        self._pseudo_hessian = pseudo_hessian
        self._sweeps = sweeps
        self._seed = seed
        self.averages = Averages(burn_in)

        affordable = min(
            APPROXIMATION.simulated_sites // blocks.free.size,
            APPROXIMATION.most_chains // len(blocks.free),
        )
        self.copies = int(np.clip(affordable, *APPROXIMATION.copies))
        self.data = jnp.asarray(blocks.values, jnp.float32)
        self.chains = jnp.repeat(self.data, self.copies, axis=0)
        self._free = jnp.repeat(blocks.free, self.copies, axis=0)
        self._of_data = _Replicas.of(blocks, 1)
        self._of_chains = _Replicas.of(blocks, self.copies)
        self._observed: Host | None = None
        self._covariance = np.zeros_like(pseudo_hessian)

    def evaluate(self, point: Point, stride: Count = 1) -> Evaluation:
        """The gradient at a point, and a curvature that keeps the next step safe."""
        coordinates = self._coordinates
        values = coordinates.free.unflatten(coordinates.rounded_values(point))
        of_data = self._of_data.holding(values)
        of_chains = self._of_chains.holding(values)
        seed = fold(self._seed, self.averages.calls)
        # The statistics of a centred model depend on its values.
        if self._observed is None or of_data.model.centred:
            self._observed = of_data.statistics(coordinates, self.data)
        lost_in_gaps: Numeric = 0.0
        if self._blocks.missing.any():
            lost_in_gaps = self._impute(of_data, fold(seed, 0))
        self.chains = of_chains.redraw(
            self.chains, self._free, fold(seed, 1), self._sweeps
        )

        simulated = of_chains.statistics(coordinates, self.chains)
        require_finite(simulated)
        by_block = simulated.reshape(-1, self.copies, len(point))
        expected = by_block.mean(axis=1)
        scores = expected - self._observed
        deviations = (by_block - expected[:, None]).reshape(-1, len(point))
        covariance = deviations.T @ deviations / (self.copies - 1)
        self.averages.add(point, covariance - lost_in_gaps, scores)
        span = min(self.averages.calls, APPROXIMATION.memory)
        self._covariance += (covariance - self._covariance) / span
        gradient = scores.sum(axis=0)
        hessian = self._covariance + APPROXIMATION.pseudo_share * self._pseudo_hessian
        return Evaluation(0.0, gradient, safe_curvature(hessian, gradient, len(scores)))

    def _impute(self, replicas: "_Replicas", seed: Words) -> Host:
        """Redraw the gaps. Returns the information that is lost in them."""
        is_first = self.averages.calls == 0
        sweeps = self._sweeps
        if is_first:
            sweeps *= APPROXIMATION.first_imputation
        self.data = replicas.redraw(self.data, self._blocks.missing, seed, sweeps)
        before = self._observed
        assert before is not None
        self._observed = replicas.statistics(self._coordinates, self.data)

        # The chains take the new rims, and at first the new interiors too.
        copies = jnp.repeat(self.data, self.copies, axis=0)
        if not is_first:
            is_free = replicas.model.family.per_event(self._free)
            copies = jnp.where(is_free, self.chains, copies)
        self.chains = copies
        change = before - self._observed
        return np.asarray(change.T @ change / 2)


class _Replicas(NamedTuple):
    """The model of some copies of each block, and which of their sites exist."""

    model: AutoModel
    present: AnyArray | None

    @classmethod
    def of(cls, blocks: Blocks, copies: int) -> "_Replicas":
        numbers = np.arange(len(blocks.free)).repeat(copies)
        present = None if blocks.present is None else blocks.present[numbers]
        # The covariates move to the device once, and not at every step.
        replicas: _Replicas = jax.device_put(
            cls(blocks.model.of_replicates(numbers), present)
        )
        return replicas

    def holding(self, values: dict[str, AnyArray]) -> "_Replicas":
        return self._replace(model=self.model.holding(values))

    def redraw(self, fields: Array, free: AnyArray, seed: Words, sweeps: int) -> Array:
        drawn: Array = redraw(self.model, fields, free, seed, sweeps, self.present)
        return drawn

    def statistics(self, coordinates: Coordinates, fields: Array) -> Host:
        return flat_statistics(self.model, coordinates, fields, self.present)


def safe_curvature(hessian: Host, gradient: Host, n_blocks: Numeric) -> Host:
    """The chains lag, so no step may move a block by more than its own spread."""
    step = curvature_of(hessian, rounding_of("float64")).solve(gradient)
    allowed = max(float(n_blocks), len(gradient))
    excess = math.sqrt(max(float(gradient @ step), 0) / allowed)
    return np.asarray(hessian * max(1.0, excess))


def flat_statistics(
    model: AutoModel, coordinates: Coordinates, fields: AnyArray, seen: AnyArray | None
) -> Float[Host, "fields parameters"]:
    """The statistic of each field that each entry of the point multiplies."""
    by_term = jax.device_get(observed_statistics(model, fields, seen))
    flat = coordinates.free.flatten(by_term, (len(fields),))
    return np.asarray(coordinates.normals(flat))


@jit_wide
def observed_statistics(
    model: AutoModel,
    fields: Float[Array, "replicates *field"],
    seen: Bool[Array, "replicates *sites"] | None,
) -> dict[str, Array]:
    """Each term's statistic over the seen sites, and the edges between them.

    For a centred model it is the slope of the log density in the term's value.
    """

    def at_sites() -> tuple[Array, ...]:
        statistics = model.site_statistics(fields)
        if seen is None:
            return statistics
        return tuple(jnp.where(seen, s, 0) for s in statistics)

    statistics = materialised(at_sites, fields.ravel()[0])
    if not model.centred:
        return model.statistics_of(statistics)
    natural = NaturalParameters.of(model.terms, model.family, model.graph)
    for_sites, for_edges = centring.deviations(
        natural, model.family, model.graph, statistics, seen
    )
    of_sites = model.statistics_of(for_sites)
    of_edges = model.statistics_of(for_edges)
    return {
        term.name: (of_sites if isinstance(term, SiteTerm) else of_edges)[term.name]
        for term in model.terms
    }
