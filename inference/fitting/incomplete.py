"""Pseudo-likelihood with scattered gaps, by stochastic EM.

The fit alternates between drawing the gaps and a step on the pseudo-likelihood of the
observed sites. Completed data follows the model, so the score keeps a mean of zero.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mixedstate.arrays import AnyArray, Count, Host, default_key, detached
from mixedstate.fields import Fields, beside
from mixedstate.inference.fitting import host
from mixedstate.inference.fitting.host import FieldReader, Template
from mixedstate.inference.fitting.report import fit_of, require_success
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.fitting.solver import Outcome
from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold, key_words

METHOD = "pseudo-likelihood with imputation"


@dataclasses.dataclass(frozen=True)
class Imputation:
    """The tuned constants of stochastic EM.

    Attributes:
        scattered: The share of the observed sites that have a missing neighbour,
            beyond which gaps are imputed by default.
        sweeps: The Gibbs sweeps over the gaps in each iteration.
        relaxation: That of the sampler. The slow modes of a gap are smooth.
        newton_steps: The steps of Newton's method in each iteration.
        other_steps: The same for any other optimiser.
        tolerance: The relative size of a step that ends an iteration early.
        first_round: The iterations in each of the first two rounds.
        last_round: The most in any round.
    """

    scattered: float = 0.1
    sweeps: int = 8
    relaxation: float = 0.9
    newton_steps: int = 2
    other_steps: int = 50
    tolerance: float = 1e-2
    first_round: int = 6
    last_round: int = 192


IMPUTATION = Imputation()


def is_scattered(model: AutoModel, fields: Fields) -> bool:
    """Whether leaving out the neighbours of missing sites would lose too many."""
    assert fields.missing is not None
    lost = beside(model.graph, fields.missing) & fields.observed
    return bool(lost.sum() > IMPUTATION.scattered * fields.observed.sum())


@jax.jit
def redraw(
    model: AutoModel,
    values: Array,
    free: Array,
    seed: Words,
    sweeps: Count,
    present: Array | None = None,
) -> Array:
    """The fields after some Gibbs sweeps over their free sites."""
    model = model.explicit(free.shape[1:], present)
    if math.isnan(model.family.vacant):
        # An over-relaxed move needs a value to start from.
        fresh = Gibbs().start(model, values, free).sweep(fold(seed, sweeps)).fields()
        values = jnp.where(jnp.isnan(values), fresh, values)
    chains = Gibbs(relaxation=IMPUTATION.relaxation).start(model, values, free)
    return chains.advance(seed, sweeps).fields()


def completed(fields: Fields, drawn: Array) -> Fields:
    """The fields with drawn values in their gaps, which then serve as neighbours."""
    gaps = fields.missing
    assert gaps is not None
    event_axes = tuple(range(gaps.ndim, fields.values.ndim))
    values = np.where(np.expand_dims(gaps, event_axes), drawn, fields.values)
    return _with_gaps_unscored(fields)._replace(values=values)


def _with_gaps_unscored(fields: Fields) -> Fields:
    unscored = fields.missing
    assert unscored is not None
    if fields.unscored is not None:
        unscored = fields.unscored | unscored
    return fields._replace(missing=None, unscored=unscored)


def fit(
    model: AutoModel,
    fields: Fields,
    settings: Settings,
    key: PRNGKeyArray | None,
    dtype: str,
) -> Fit:
    """Run rounds of doubling length until two agree, and average the last.

    The scatter within that round is the variance that the gaps add.
    """
    model.graph.require_joint("imputing gaps")
    template = Template.of(model, fields.shape)
    seed = key_words(default_key(key))
    chain = _Chain(model, template, fields, settings, seed, dtype)
    max_steps = settings.max_steps or np.inf
    length = IMPUTATION.first_round
    previous = chain.run(length).mean(axis=0)
    while True:
        path = chain.run(length)
        mean = path.mean(axis=0)
        settled = _rounds_agree(mean - previous, path - mean, chain.optimum.hessian)
        if settled or length >= IMPUTATION.last_round or chain.steps >= max_steps:
            break
        previous = mean
        length *= 2

    outcome = Outcome.CONVERGED if settled else Outcome.OUT_OF_STEPS
    optimum = chain.optimum._replace(point=mean, outcome=outcome, steps=chain.steps)
    scores = chain.loss.scores(chain.optimum.point)
    # Rubin's rule: the variance between imputations, and that of their mean.
    scatter = (path - mean).T * np.sqrt((1 + 1 / length) / (length - 1))
    solution = chain.estimator.solution(optimum, scores, simulation_error=scatter)
    return fit_of(model, template.free, solution, METHOD)


class _Chain:
    """The Markov chain of the gaps and the estimate."""

    def __init__(
        self,
        model: AutoModel,
        template: Template,
        fields: Fields,
        settings: Settings,
        seed: Words,
        dtype: str,
    ) -> None:
        self._model = model
        self._template = template
        self._fields = fields
        self._seed = seed
        self.steps = 0

        # The units, and whether a prior is needed, come from a first completion that is
        # drawn with the sites independent.
        observed = FieldReader.of(_with_gaps_unscored(fields))
        independent = host.independent_values(template, observed)
        self._values = self._redrawn(independent, fields.values)
        data = FieldReader.of(completed(fields, self._values))
        first = host.solve(template, data, Settings(ridge=settings.ridge), dtype)
        require_success(model, template.free, first.solution)
        self.estimator = dataclasses.replace(first.estimator, settings=settings)
        self.optimum = first.optimum

    def run(self, iterations: int) -> Float[Host, "iterations parameters"]:
        """The estimate after each of some iterations."""
        return np.array([self._iterate() for _ in range(iterations)])

    def _iterate(self) -> Host:
        self.steps += 1
        estimator = self.estimator
        values = estimator.coordinates.rounded_values(self.optimum.point)
        self._values = self._redrawn(values, self._values)
        data = FieldReader.of(completed(self._fields, self._values))
        self.loss = host.loss_of(
            self._template, data, estimator.dtype, estimator.standardised
        )

        steps = IMPUTATION.other_steps
        if estimator.settings.optimizer is None:
            steps = IMPUTATION.newton_steps
        with np.errstate(all="ignore"):
            self.optimum = estimator.problem(self.loss.evaluate).run(
                self.optimum, 1, steps, IMPUTATION.tolerance, self.optimum.use_prior
            )
        return np.asarray(self.optimum.point)

    def _redrawn(self, values: AnyArray, fields: AnyArray) -> Array:
        model = self._model.holding(self._template.free.unflatten(values))
        seed = fold(self._seed, self.steps)
        gaps = self._fields.missing
        drawn: Array = redraw(
            detached(model), fields, gaps, seed, IMPUTATION.sweeps, self._fields.present
        )
        return drawn


def _rounds_agree(change: Host, scatter: Host, hessian: Any) -> bool:
    """Whether two rounds' means differ by no more than the sampling error and noise.

    Lengths are squared, in the Hessian's metric. The noise is the scatter about the
    round's mean, unless successive jumps show that most of it is a trend.
    """

    def mean_square(rows: Host) -> float:
        return float(np.sum(rows.T * (hessian @ rows.T)) / len(rows))

    from_jumps = mean_square(np.diff(scatter, axis=0)) / 2
    noise = min(mean_square(scatter), 4 * from_jumps)
    return mean_square(change[None]) < len(change) + 2 * noise
