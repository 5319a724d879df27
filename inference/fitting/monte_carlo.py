"""Full and block-conditional likelihoods, by stochastic approximation."""

import dataclasses
import math
from typing import ClassVar

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from mixedstate import limits
from mixedstate.arrays import Host, default_key
from mixedstate.errors import DataError, ModelError
from mixedstate.fields import Fields
from mixedstate.inference.fitting import blocks, host, incomplete
from mixedstate.inference.fitting.host import FieldReader, HostFit, Template
from mixedstate.inference.fitting.loss import Scores
from mixedstate.inference.fitting.report import fit_of, require_success
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.fitting.simulated import APPROXIMATION, SimulatedLoss
from mixedstate.inference.fitting.solver import Outcome
from mixedstate.inference.guarantee import Guarantee
from mixedstate.model import AutoModel
from mixedstate.noise import key_words

_COMPLETING_SWEEPS = 100
_LEAST_INFORMATION = 1e-3  # as a share of the pseudo-likelihood's


@dataclasses.dataclass(frozen=True)
class MaximumLikelihood:
    """Monte Carlo maximum likelihood, started from the pseudo-likelihood fit.

    It takes 300 steps by default. Standard errors include the Monte Carlo error.

    Args:
        sweeps: Gibbs sweeps between steps.
    """

    sweeps: int = 10
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def fit(
        self,
        model: AutoModel,
        fields: Fields,
        settings: Settings,
        key: PRNGKeyArray | None,
    ) -> Fit:
        """Fit checked data."""
        _require_simulable(self, model, fields, settings)
        run = _Run(model, fields, settings, self.sweeps, default_key(key))
        return run.fit(blocks.whole(model, fields), "Monte Carlo likelihood")


@dataclasses.dataclass(frozen=True)
class BlockLikelihood:
    """Maximises the probability of blocks of sites given their rims.

    Where the model is only roughly true, this fits the scale of the blocks, and so
    fills gaps of that size better than pseudo-likelihood does. A field no larger than
    a block gets the full likelihood. It takes 300 steps by default.

    Args:
        sites: The number of sites in a block.
        blocks: The most blocks that are taken from a lattice.
        sweeps: Gibbs sweeps between steps.
    """

    sites: int = 256
    blocks: int = 256
    sweeps: int = 20
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def fit(
        self,
        model: AutoModel,
        fields: Fields,
        settings: Settings,
        key: PRNGKeyArray | None,
    ) -> Fit:
        """Fit checked data."""
        if min(self.sites, self.blocks, self.sweeps) < 1:
            raise DataError(f"the settings of {self} must be at least 1")
        _require_simulable(self, model, fields, settings)
        key = default_key(key)
        rng = np.random.default_rng([int(word) for word in key_words(key)])
        chosen = blocks.cut(model, fields, self.sites, self.blocks, rng)
        run = _Run(model, fields, settings, self.sweeps, key)
        return run.fit(chosen, "block likelihood")


def _require_simulable(
    engine: object, model: AutoModel, fields: Fields, settings: Settings
) -> None:
    name = type(engine).__name__
    model.graph.require_joint(name)
    if fields.weights is not None:
        raise ModelError(f"{name} cannot weight single sites; use mask=")
    settings.require_no_loss_needed(name)


@dataclasses.dataclass(frozen=True)
class _Run:
    model: AutoModel
    fields: Fields
    settings: Settings
    sweeps: int
    key: PRNGKeyArray

    def fit(self, chosen: blocks.Blocks, method: str) -> Fit:
        """Take every step, and average the later ones (Polyak and Ruppert)."""
        template = Template.of(self.model, self.fields.shape)
        what = "parameters for a Monte Carlo fit"
        limits.require(template.free.size, APPROXIMATION.most_parameters, what)
        pseudo = self._pseudo_fit(template)
        require_success(self.model, template.free, pseudo.solution)
        estimator = dataclasses.replace(pseudo.estimator, margin=APPROXIMATION.margin)

        n_sites = int((chosen.free & ~chosen.missing).sum())
        share_of_sites = n_sites / pseudo.solution.summary.sites
        pseudo_hessian = share_of_sites * pseudo.optimum.hessian
        steps = self.settings.max_steps or APPROXIMATION.steps
        steps = max(steps, 2 * APPROXIMATION.batches)
        loss = SimulatedLoss(
            estimator.coordinates,
            chosen,
            pseudo_hessian,
            self.sweeps,
            key_words(self.key),
            burn_in=int(APPROXIMATION.burn_in * steps) + 1,
        )
        problem = dataclasses.replace(
            estimator.problem(loss.evaluate),
            optimiser=self.settings.optimiser(APPROXIMATION.rate, noisy=True),
            count=n_sites,
        )
        start = pseudo.optimum._replace(constraint_state=estimator.region.first_rows())
        end = problem.follow(start, steps)

        path = np.array(loss.path)
        point = path.mean(axis=0)
        batches = np.array_split(path - point, APPROXIMATION.batches)
        batch_means = np.array([batch.mean(axis=0) for batch in batches])
        information = loss.information + _LEAST_INFORMATION * pseudo_hessian
        information += np.diag(estimator.penalty.precision(end.use_prior))
        gradient = loss.scores.sum(axis=0)
        gradient += estimator.penalty.gradient(point, end.use_prior)
        remaining = problem.remaining(
            information, gradient, point, end.constraint_state
        )
        settled = _has_settled(batch_means, np.asarray(remaining), information)
        optimum = end._replace(
            point=point,
            hessian=information,
            outcome=Outcome.CONVERGED if settled else Outcome.OUT_OF_STEPS,
        )

        scores = Scores()
        if len(chosen.values) >= APPROXIMATION.blocks_per_parameter * len(point):
            # A sandwich of the blocks' own scores also holds if the model is wrong.
            scores = Scores(root=loss.scores.T)
        n_batches = len(batch_means)
        error = batch_means.T / math.sqrt(n_batches * (n_batches - 1))
        solution = estimator.solution(optimum, scores, simulation_error=error)
        solution = solution._replace(summary=solution.summary._replace(sites=n_sites))
        return fit_of(self.model, template.free, solution, method)

    def _pseudo_fit(self, template: Template) -> HostFit:
        """The fit to start from. Scattered gaps are filled for it, once."""
        fields = self.fields
        settings = Settings(ridge=self.settings.ridge)
        if fields.missing is not None and incomplete.is_scattered(self.model, fields):
            rough = incomplete.fit(self.model, fields, settings, self.key, "float32")
            drawn = incomplete.redraw(
                rough.model,
                fields.values,
                fields.missing,
                key_words(self.key),
                _COMPLETING_SWEEPS,
            )
            fields = incomplete.completed(fields, drawn)
        return host.solve(template, FieldReader.of(fields), settings, "float32")


def _has_settled(
    batch_means: Float[Host, "batches parameters"],
    remaining: Float[Host, " parameters"],
    information: Float[Host, "parameters parameters"],
) -> bool:
    """Whether the run has stopped drifting, and has stopped at the optimum.

    The difference between its two halves, and the Newton step that remains at its mean,
    must both be within the sampling error and the run's own noise. All three are
    squared lengths in the metric of the information.
    """
    first_half, second_half = np.array_split(batch_means, 2)
    drift = first_half.mean(axis=0) - second_half.mean(axis=0)
    jumps = np.diff(batch_means, axis=0)
    noise = np.sum(jumps @ information * jumps) / len(jumps)
    allowed = 2 * len(drift) + 3 * noise
    return all(move @ information @ move < allowed for move in (drift, remaining))
