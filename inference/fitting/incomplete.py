"""Pseudo-likelihood with scattered gaps, by stochastic EM."""

import jax
import numpy as np
from jax import Array

from mixedstate.arrays import Host, default_key, detached
from mixedstate.fields import Fields
from mixedstate.inference.fitting.estimate import Estimator
from mixedstate.inference.fitting.optimise import minimise
from mixedstate.inference.fitting.pseudo import TOLERANCE, design_of
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.sampling.gibbs import OVER_RELAXED
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold, key_words

_LOSS = 0.1
_SWEEPS = 8
_FIRST_ROUND, _LAST_ROUND = 6, 192


def scattered(model: AutoModel, fields: Fields) -> bool:
    """Whether more than a tenth of the observed sites have a missing neighbour."""
    assert fields.missing is not None
    missing, observed = (
        flags.reshape(len(flags), -1).T for flags in (fields.missing, fields.observed)
    )
    touched = model.graph.adjacency(fields.shape) @ missing.astype(np.float32) > 0
    return bool((touched & observed).sum() > _LOSS * observed.sum())


@jax.jit
def redraw(
    model: AutoModel, values: Array, free: Array, seed: Words, sweeps: Array
) -> Array:
    """The fields after some Gibbs sweeps over their free sites."""
    return OVER_RELAXED.start(model, values, free).advance(seed, sweeps).fields()


def fit(
    model: AutoModel, fields: Fields, settings: Settings, key: Array | None, dtype: str
) -> Fit:
    """Alternate between drawing the gaps and a step on the pseudo-likelihood of the observed sites.

    Completed data follows the model, so the score keeps a mean of zero. Rounds double in length until
    two agree, and the last is averaged. The scatter within it is the variance that the gaps add.
    """
    seed, gaps = key_words(default_key(key)), fields.missing
    assert gaps is not None
    completed = fields._replace(missing=None, imputed=gaps)
    with jax.enable_x64(dtype == "float64"):
        coordinates = design_of(model, completed, dtype).coordinates
        estimator = Estimator(coordinates, settings.ridge)
        point, values = estimator.feasible(coordinates.start), fields.values
        steps, length, previous, inner = (
            0,
            _FIRST_ROUND,
            None,
            2 if settings.optimizer is None else 50,
        )
        while True:
            path = []
            for _ in range(length):
                values = redraw(
                    detached(coordinates.model_at(point)),
                    values,
                    gaps,
                    fold(seed, steps),
                    _SWEEPS,
                )
                observed = np.where(model.family.per_event(gaps), values, fields.values)
                design = design_of(model, completed._replace(values=observed), dtype)
                problem = estimator.problem(design.evaluate, dtype)
                solution = minimise(
                    problem,
                    point,
                    settings.optimiser(),
                    inner if steps else settings.steps,
                    3 * TOLERANCE,
                )
                point, steps = solution.point, steps + 1
                path.append(point)
            mean = np.mean(path, axis=0)
            settled = previous is not None and _agree(
                mean - previous, np.array(path) - mean, solution.curvature.matrix
            )
            if (
                settled
                or length >= _LAST_ROUND
                or steps >= (settings.max_steps or np.inf)
            ):
                break
            previous, length = mean, length if previous is None else 2 * length
        solution = solution._replace(point=mean, converged=settled, steps=steps)
        scatter = (np.array(path) - mean).T * np.sqrt((1 + 1 / length) / (length - 1))
        return estimator.report(
            solution,
            "pseudo-likelihood with imputation",
            design.score_covariance(point),
            extra=scatter,
        )


def _agree(change: Host, scatter: Host, hessian: Host) -> bool:
    """Whether the change between rounds is within the sampling error, and the path is not trending."""
    spread = np.sum(scatter.T * (hessian @ scatter.T)) / len(scatter)
    jumps = np.diff(scatter, axis=0)
    noise = np.sum(jumps.T * (hessian @ jumps.T)) / (2 * len(jumps))
    return bool(change @ (hessian @ change) < len(change) + 2 * min(spread, 4 * noise))
