"""One run of stochastic approximation, from the quick fit to the averaged steps."""

import contextlib
import dataclasses
import math

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from mixedstate import limits
from mixedstate.arrays import Count, Host
from mixedstate.errors import ConvergenceError
from mixedstate.fields import Fields
from mixedstate.inference.fitting import cold_start, host, incomplete, robust
from mixedstate.inference.fitting.blocks import Blocks
from mixedstate.inference.fitting.estimate import Estimator
from mixedstate.inference.fitting.host import FieldReader, HostFit, Template
from mixedstate.inference.fitting.loss import Scores
from mixedstate.inference.fitting.projection import Point
from mixedstate.inference.fitting.report import fit_of
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.robust import RunScores
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.fitting.simulated import (
    APPROXIMATION,
    SimulatedLoss,
    flat_statistics,
)
from mixedstate.inference.fitting.solver import Evaluation, Outcome
from mixedstate.inference.fitting.tapered import TaperedLoss, has_tiles, tapered_target
from mixedstate.inference.fitting.targets import target_of
from mixedstate.inference.progress import Progress
from mixedstate.model import AutoModel
from mixedstate.noise import generator, key_words
from mixedstate.target import Target

_COMPLETING_SWEEPS = 100
_LEAST_INFORMATION = 1e-3  # as a share of the pseudo-likelihood's


class Run:
    """A fit by simulation. The pseudo-likelihood fit sets its units.

    Attributes:
        pseudo_model: The model of that fit.
        pseudo_optimum: Where its solver ended.
        target: The data's mean statistics.
    """

    def __init__(
        self, model: AutoModel, fields: Fields, settings: Settings, key: PRNGKeyArray
    ) -> None:
        self._model = model
        self._fields = fields
        self._settings = settings
        self._key = key
        self._template = Template.of(model, fields.shape)
        free = self._template.free
        what = "parameters for a Monte Carlo fit"
        limits.require(free.size, APPROXIMATION.most_parameters, what)
        self._pseudo = self._pseudo_fit(self._template)
        self.pseudo_model = fit_of(model, free, self._pseudo.solution, "").model
        self.pseudo_optimum = self._pseudo.optimum
        self.target = Target(target_of(model, fields).pooled_means)

        steps = settings.max_steps or APPROXIMATION.steps
        self._steps = max(steps, 2 * APPROXIMATION.batches)
        self._burn_in = int(APPROXIMATION.burn_in * self._steps) + 1

    def holds_by_itself(self, model: AutoModel) -> bool:
        """Whether a model comes to the data's statistics from a cold start."""
        key = jax.random.key(generator(key_words(self._key)).integers(2**31))
        return cold_start.holds_by_itself(key, model, self._fields.shape, self.target)

    def plain(self, chosen: Blocks, sweeps: int, method: str) -> Fit:
        """Maximise the likelihood of blocks, with chains that start at the data."""
        loss = self.simulated_loss(chosen, sweeps)
        return self._fit(self.estimator(integrable=True), loss, chosen.n_scored, method)

    def simulated_loss(self, chosen: Blocks, sweeps: int) -> SimulatedLoss:
        """The likelihood of blocks, in the units of the quick fit."""
        return SimulatedLoss(
            self._pseudo.estimator.coordinates,
            chosen,
            self._pseudo_hessian(chosen.n_scored),
            sweeps,
            key_words(self._key),
            self._burn_in,
        )

    def tapered(self, sweeps: int) -> Fit:
        """Maximise the tapered likelihood.

        A taper on the size of the values lets a poor model match it with a few blobs.
        If so, only the indicators are tapered, and the model must stay integrable.
        """
        if has_tiles(self._model, self._fields):
            with contextlib.suppress(ConvergenceError):
                fitted, loss = self._tapered(sweeps, only_indicators=False)
                if not loss.has_condensed():
                    return fitted
        fitted, _ = self._tapered(sweeps, only_indicators=True)
        return fitted

    def _tapered(self, sweeps: int, only_indicators: bool) -> tuple[Fit, TaperedLoss]:
        n_sites = int(self._fields.observed.sum())
        estimator = self.estimator(integrable=only_indicators)
        means = np.asarray(self.target.means)
        target = tapered_target(self._model, self._fields, means, only_indicators)
        loss = TaperedLoss(
            estimator.coordinates,
            self._model,
            self._fields,
            target,
            self._pseudo_hessian(n_sites),
            sweeps,
            key_words(self._key),
            self._burn_in,
        )
        method = "tapered Monte Carlo likelihood"
        fitted = self._fit(estimator, loss, n_sites, method)
        return fitted.replace(target=target), loss

    def estimator(self, integrable: bool) -> Estimator:
        """The units of the quick fit, with the region of a fit by simulation."""
        return dataclasses.replace(
            self._pseudo.estimator,
            margin=APPROXIMATION.margin,
            integrable=integrable,
            settings=dataclasses.replace(self._settings, optimizer=None),
        )

    def _pseudo_hessian(self, n_sites: int) -> Float[Host, "parameters parameters"]:
        share = n_sites / self._pseudo.solution.summary.sites
        return np.asarray(share * self._pseudo.optimum.hessian)

    def _fit(
        self,
        estimator: Estimator,
        loss: SimulatedLoss | TaperedLoss,
        n_sites: int,
        method: str,
    ) -> Fit:
        """Take every step, and average the later ones (Polyak and Ruppert)."""
        progress = Progress("Fitting by simulation")

        def evaluate(point: Point, stride: Count) -> Evaluation:
            progress.report(f"step {loss.averages.calls} of {self._steps}")
            return loss.evaluate(point, stride)

        problem = dataclasses.replace(
            estimator.problem(evaluate),
            optimiser=self._settings.optimiser(APPROXIMATION.rate, noisy=True),
            count=n_sites,
        )
        rows = estimator.region.first_rows()
        before = self.pseudo_optimum._replace(constraint_state=rows)
        end = problem.follow(before, self._steps)

        averages = loss.averages
        path = np.array(averages.path)
        point = path.mean(axis=0)
        batches = np.array_split(path - point, APPROXIMATION.batches)
        batch_means = np.array([batch.mean(axis=0) for batch in batches])
        information = averages.information + np.diag(
            estimator.penalty.precision(end.use_prior)
        )
        information += _LEAST_INFORMATION * self._pseudo_hessian(n_sites)
        gradient = averages.scores.sum(axis=0)
        gradient += estimator.penalty.gradient(point, end.use_prior)
        remaining = problem.remaining(
            information, gradient, point, end.constraint_state
        )
        # A taper leaves directions along which the point may drift to no effect.
        may_drift = isinstance(loss, TaperedLoss)
        settled = _has_settled(
            batch_means, np.asarray(remaining), information, may_drift
        )
        optimum = end._replace(
            point=point,
            hessian=information,
            outcome=Outcome.CONVERGED if settled else Outcome.OUT_OF_STEPS,
        )

        scores = Scores(runs=(self._run_scores(estimator, loss, point),))
        many_blocks = len(averages.scores) >= APPROXIMATION.blocks_per_parameter * len(
            point
        )
        if many_blocks and self._settings.errors != "model":
            scores = scores._replace(root=averages.scores.T)
        n_batches = len(batch_means)
        error = batch_means.T / math.sqrt(n_batches * (n_batches - 1))
        solution = estimator.solution(optimum, scores, simulation_error=error)
        fitted = fit_of(self._model, self._template.free, solution, method)
        return fitted.replace(n_sites=n_sites)

    def _run_scores(
        self, estimator: Estimator, loss: SimulatedLoss | TaperedLoss, point: Point
    ) -> RunScores:
        """The scores in runs of the blocks, or of a few whole fields in bands."""
        fields = self._fields
        scores = loss.averages.scores
        is_whole = loss.chains.shape[1:] == fields.values.shape[1:]
        if (
            not is_whole
            or fields.groups is not None
            or len(scores) >= robust.LEAST_REPLICATES
        ):
            return robust.by_replicate(scores, fields, is_whole)

        coordinates = estimator.coordinates
        values = coordinates.free.unflatten(coordinates.rounded_values(point))
        fitted = self._model.holding(values)

        def statistics(values: jax.Array | Host, seen: Host) -> Host:
            numbers = np.arange(len(scores)).repeat(len(values) // len(scores))
            model = fitted.of_replicates(numbers)
            return flat_statistics(model, coordinates, values, seen)

        copies = max(len(loss.chains) // len(scores), 1)
        chains = loss.chains[np.arange(copies * len(scores)) % len(loss.chains)]
        bands = np.floor(robust.BLOCKS * robust.places_of(self._model, fields))
        sums = []
        weights = []
        for band in range(robust.BLOCKS):
            seen = np.asarray(fields.observed) & (bands == band)
            expected = statistics(chains, seen.repeat(copies, axis=0)).sum(0) / copies
            sums.append(expected - statistics(np.asarray(fields.values), seen).sum(0))
            weights.append(seen.sum())
        # The chains' own noise is in these differences too.
        return RunScores(
            np.array(sums) / math.sqrt(1 + 1 / copies), np.array(weights, float)
        )

    def _pseudo_fit(self, template: Template) -> HostFit:
        """The fit to start from. Scattered gaps are filled for it, once."""
        fields = self._fields._replace(groups=None)
        settings = Settings(ridge=self._settings.ridge)
        if fields.missing is not None and incomplete.is_scattered(self._model, fields):
            rough = incomplete.fit(self._model, fields, settings, self._key, "float32")
            drawn = incomplete.redraw(
                rough.model,
                fields.values,
                fields.missing,
                key_words(self._key),
                _COMPLETING_SWEEPS,
                fields.present,
            )
            fields = incomplete.completed(fields, drawn)
        return host.solve(template, FieldReader.of(fields), settings, "float32")


def _has_settled(
    batch_means: Float[Host, "batches parameters"],
    remaining: Float[Host, " parameters"],
    information: Float[Host, "parameters parameters"],
    may_drift: bool,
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
    moves = [remaining] if may_drift else [remaining, drift]
    return all(move @ information @ move < allowed for move in moves)
