"""Full and block-conditional likelihoods, by stochastic approximation on persistent chains."""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mixedstate import limits
from mixedstate.arrays import Host, default_key
from mixedstate.errors import DataError
from mixedstate.fields import Fields
from mixedstate.inference.fitting import blocks, incomplete
from mixedstate.inference.fitting.coordinates import Coordinates
from mixedstate.inference.fitting.estimate import Estimator
from mixedstate.inference.fitting.optimise import Evaluation, minimise
from mixedstate.inference.fitting.pseudo import design_of, solve
from mixedstate.inference.fitting.quadratic import Curvature
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.settings import Settings
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.sampling.burn_in import require_finite
from mixedstate.model import AutoModel
from mixedstate.noise import Words, fold, key_words

_PARAMETERS = 2000
_STEPS = 300
_RATE = 0.25
_BATCHES = 8
_MARGIN = 1e-5  # a margin pulls values toward the mean, which a likelihood of many sites can see


@dataclasses.dataclass(frozen=True)
class MaximumLikelihood:
    """Monte Carlo maximum likelihood, started from the pseudo-likelihood fit. It takes 300 steps by default.

    Standard errors include the Monte Carlo error.

    Args:
        sweeps: Gibbs sweeps between steps.
    """

    sweeps: int = 10
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def fit(
        self, model: AutoModel, fields: Fields, settings: Settings, key: Array | None
    ) -> Fit:
        """Fit checked data."""
        units = blocks.whole(model, fields)
        return _fit(
            model,
            fields,
            units,
            self.sweeps,
            settings,
            default_key(key),
            "Monte Carlo likelihood",
        )


@dataclasses.dataclass(frozen=True)
class BlockLikelihood:
    """Maximises the probability of blocks of sites given their rims. It takes 300 steps by default.

    Where the model is only roughly true, this fits the scale of the blocks, and so fills gaps of that
    size better than pseudo-likelihood does. A field no larger than a block gets the full likelihood.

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
        self, model: AutoModel, fields: Fields, settings: Settings, key: Array | None
    ) -> Fit:
        """Fit checked data."""
        if min(self.sites, self.blocks, self.sweeps) < 1:
            raise DataError(f"the settings of {self} must be at least 1")
        key = default_key(key)
        rng = np.random.default_rng([int(word) for word in key_words(key)])
        units = blocks.cut(model, fields, self.sites, self.blocks, rng)
        return _fit(
            model, fields, units, self.sweeps, settings, key, "block likelihood"
        )


def _fit(
    model: AutoModel,
    fields: Fields,
    units: blocks.Units,
    sweeps: int,
    settings: Settings,
    key: Array,
    method: str,
) -> Fit:
    if fields.missing is not None and incomplete.scattered(model, fields):
        model = incomplete.fit(
            model, fields, Settings(ridge=settings.ridge), key, "float32"
        ).model
        filled = incomplete.redraw(
            model, fields.values, fields.missing, key_words(key), 100
        )
        fields = fields._replace(
            values=np.asarray(filled), missing=None, imputed=fields.missing
        )
    design = design_of(model, fields, "float32")
    coordinates, used = design.coordinates, int((units.free & ~units.missing).sum())
    limits.require(
        len(coordinates.scale), _PARAMETERS, "parameters for a Monte Carlo fit"
    )
    pseudo = solve(design, Settings(ridge=settings.ridge))[1]
    steps = max(settings.max_steps or _STEPS, 2 * _BATCHES)
    floor = pseudo.curvature.matrix * used / coordinates.summary.sites
    objective = _Objective(
        coordinates, units, floor, sweeps, key_words(key), steps // 3
    )
    estimator = Estimator(coordinates, settings.ridge, margin=_MARGIN)
    problem = estimator.problem(objective, "float32", used)
    solution = minimise(
        problem, pseudo.point, settings.optimiser(_RATE), steps, 0.0, steps // 3
    )
    assert solution.path is not None
    means = (
        np.array([part.mean(0) for part in np.array_split(solution.path, _BATCHES)])
        - solution.point
    )
    information = objective.information + 1e-3 * floor + np.diag(estimator.precision)
    # The run has settled if its two halves differ by no more than the sampling error or its own noise.
    drift = means[: _BATCHES // 2].mean(0) - means[_BATCHES // 2 :].mean(0)
    jumps = np.diff(means, axis=0)
    settled = drift @ information @ drift < 2 * len(drift) + 3 * np.sum(
        jumps @ information * jumps
    ) / len(jumps)
    solution = solution._replace(
        curvature=Curvature(information), converged=bool(settled)
    )
    # With enough units their own scores give a sandwich, which also holds if the model is wrong.
    scores = (objective.scores.T, True) if len(units.values) >= 4 * len(drift) else None
    fit = estimator.report(
        solution, method, scores, extra=means.T / math.sqrt(_BATCHES * (_BATCHES - 1))
    )
    return dataclasses.replace(fit, n_sites=used)


class _Objective:
    """Each call moves the chains on, and estimates the gradient and a safe curvature from them.

    Attributes:
        information: The mean covariance of the statistics, after the burn-in.
        scores: The mean gradient of each unit, after the burn-in.
    """

    def __init__(
        self,
        coordinates: Coordinates,
        units: blocks.Units,
        floor: Host,
        sweeps: int,
        seed: Words,
        burn: int,
    ) -> None:
        self._coordinates, self._units, self._floor = coordinates, units, floor
        self._sweeps, self._seed, self._burn, self._calls = sweeps, seed, burn, 0
        self._copies = int(
            np.clip(min(2**17 // units.free.size, 1024 // len(units.free)), 2, 64)
        )
        self._data = jnp.asarray(units.values, jnp.float32)
        self._chains, self._free = (
            jnp.repeat(a, self._copies, axis=0) for a in (self._data, units.free)
        )
        self._observed = self._statistics(units.model, self._data)
        self._recent, self.information = np.zeros((2, *floor.shape))
        self.scores = np.zeros_like(self._observed)

    def _statistics(self, model: AutoModel, fields: Array) -> Host:
        return (
            self._coordinates.flatten(_statistics(model, fields), (len(fields),))
            / self._coordinates.scale
        )

    def __call__(self, point: Host) -> Evaluation:
        units, coordinates = self._units, self._coordinates
        model, seed = (
            units.model.with_unchecked(
                coordinates.unflatten(coordinates.values(point))
            ),
            fold(self._seed, self._calls),
        )
        hidden = 0.0
        if units.missing.any():
            before = self._observed
            self._data = incomplete.redraw(
                model,
                self._data,
                units.missing,
                fold(seed, 0),
                self._sweeps * (1 if self._calls else 10),
            )
            self._observed = self._statistics(model, self._data)
            hidden = (
                (before - self._observed).T @ (before - self._observed) / 2
            )  # information lost in the gaps
            rims = jnp.repeat(self._data, self._copies, axis=0)
            self._chains = jnp.where(
                model.family.per_event(self._free) & (self._calls > 0),
                self._chains,
                rims,
            )
        self._chains = incomplete.redraw(
            model, self._chains, self._free, fold(seed, 1), self._sweeps
        )
        simulated = self._statistics(model, self._chains).reshape(
            len(units.values), self._copies, -1
        )
        require_finite(simulated)
        scores = simulated.mean(1) - self._observed
        scatter = (simulated - simulated.mean(1, keepdims=True)).reshape(-1, len(point))
        covariance = scatter.T @ scatter / (self._copies - 1)
        self._calls += 1
        self._recent += (covariance - self._recent) / min(self._calls, 10)
        if (kept := self._calls - self._burn) > 0:
            self.information += (covariance - hidden - self.information) / kept
            self.scores += (scores - self.scores) / kept
        gradient, hessian = scores.sum(0), self._recent + 0.5 * self._floor
        # The chains lag behind the parameters, so no step may move a unit by more than its own spread.
        reach = math.sqrt(
            max(gradient @ Curvature(hessian).solve(gradient), 0)
            / max(len(scores), len(point))
        )
        return Evaluation(None, gradient, hessian * max(1.0, reach))


_statistics = jax.jit(AutoModel.statistics)
