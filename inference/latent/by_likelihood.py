"""Fitting a latent field by the likelihood of many small sets of sites."""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixedstate.arrays import AnyArray, Host
from mixedstate.errors import DataError
from mixedstate.inference.fitting import robust
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.guarantee import Guarantee
from mixedstate.inference.latent import drawing, propagation, stations
from mixedstate.inference.latent.coordinates import PRIOR_SD, KernelCoordinates
from mixedstate.inference.latent.covariances import among_places
from mixedstate.inference.latent.estimate import Optimum, fit_of
from mixedstate.inference.latent.propagation import Evidence
from mixedstate.inference.latent.readings import Readings
from mixedstate.inference.latent.sets import Selection, select
from mixedstate.latent.field import INTERCEPT, LatentField
from mixedstate.latent.marginal import FAR

METHOD = "likelihood of small sets"

_STEPS = 60
# No coordinate moves further than this in a step.
_LONGEST_MOVE = 1.0
# The fit has converged when a step promises less than this many nats for each set.
_TOLERANCE = 3e-3
# So many simulated fields give the error of the coefficients.
_SIMULATIONS = 32


@dataclasses.dataclass(frozen=True)
class LatentLikelihood:
    """Fits a latent field by the likelihood of small sets of sites.

    A set is a compact patch and ever more scattered sites around it, so that it sees
    every scale. Expectation propagation deals with the atoms and the rounding. The fit
    serves both gaps and simulation, and takes stations and covariates.

    Args:
        components: How many the kernel has.
        sets: How many sets.
        sites: The number of sites in each.
    """

    components: int = 3
    sets: int = 576
    sites: int = 48
    guarantee: ClassVar[Guarantee] = Guarantee.CONSISTENT

    def __post_init__(self) -> None:
        if min(self.components, self.sets, self.sites - 1) < 1:
            raise DataError(f"need a component, a set, and two sites in it: {self}")

    def fit_latent(
        self,
        model: LatentField,
        readings: Readings,
        max_steps: int | None,
        rng: np.random.Generator,
    ) -> Fit[LatentField]:
        """Fisher scoring, with a pass of propagation at each step."""
        chosen = select(model, readings, self.sets, self.sites, rng)
        if model.coordinates is None:
            coordinates = KernelCoordinates.on_lattice(self.components, readings.shape)
        else:
            n_axes = model.coordinates.shape[1]
            coordinates = KernelCoordinates(self.components, n_axes, math.inf)
        sets, form = _gathered(model, readings, chosen, coordinates)
        start = form.start(chosen.spacing, chosen.extent)
        optimum, last = _maximise(form, sets, start, max_steps or _STEPS)

        scores = np.reshape(last.scores, (-1, len(start)))
        runs = robust.run_at(chosen.positions(readings), len(readings.values))
        blocks = robust.summed(scores, np.asarray(runs), np.ones(len(runs))).in_blocks()
        scatter = np.asarray(blocks.widening() * blocks.root())
        optimum = optimum._replace(scatter=scatter)
        n_sites = chosen.n_observed(readings.values)
        fitted = fit_of(model, form, optimum, METHOD, n_sites)
        if model.covariates:
            simulated = _simulated_scores(fitted.model, readings, chosen, last, rng)
            simulated = np.pad(simulated, [(len(start) - len(simulated), 0), (0, 0)])
            optimum = optimum._replace(scatter=np.hstack([scatter, simulated]))
            fitted = fit_of(model, form, optimum, METHOD, n_sites)
        if stations.has_long_record(model, readings):
            return fitted.replace(model=stations.refined(fitted.model, readings, rng))
        return fitted


class _Sets(NamedTuple):
    """The sets' data. The sets of one pattern have the same lags among their sites."""

    places: Float[Array, "patterns sites axes"]
    lower: Float[Array, "patterns sets sites"]
    upper: Float[Array, "patterns sets sites"]
    design: Float[Array, "patterns sets sites columns"]


class _Form(eqx.Module):
    """A point holds the kernel, and with covariates a log variance and coefficients.

    Attributes:
        names: The intercept and the covariates, or nothing if there are none.
        to_coefficients: Takes the coefficients of the standardised columns to theirs.
    """

    coordinates: KernelCoordinates
    names: tuple[str, ...] = eqx.field(static=True)
    to_coefficients: Float[AnyArray, "columns columns"]

    def start(self, spacing: float, extent: float) -> Float[Host, " size"]:
        more = np.zeros(len(self.names) + bool(self.names))
        return np.append(self.coordinates.start(spacing, extent), more)

    def slopes(self, point: Array) -> Float[Array, " columns"]:
        return point[len(point) - len(self.names) :]

    def model(self, template: LatentField, point: Array) -> LatentField:
        size = self.coordinates.size
        variance = jnp.exp(point[size]) if self.names else 1.0
        coefficients = self.to_coefficients @ self.slopes(point)
        return template.replace(
            kernel=self.coordinates.kernel(point[:size], variance),
            coefficients=dict(zip(self.names, coefficients)),
        )


def _gathered(
    model: LatentField,
    readings: Readings,
    chosen: Selection,
    coordinates: KernelCoordinates,
) -> tuple[_Sets, _Form]:
    """The readings and the standardised covariates of the sets."""
    marginal = model.marginal
    assert marginal is not None
    if marginal.by_station:
        lower, upper = map(chosen.of, marginal.intervals(readings.values))
    else:
        lower, upper = marginal.intervals(chosen.of(readings.values))
    is_read = np.isfinite(lower)

    names = (INTERCEPT, *model.covariates) if model.covariates else ()
    design = np.ones((*lower.shape, len(names)))
    to_coefficients = np.eye(len(names))
    for k, name in enumerate(names[1:], 1):
        column = chosen.of(readings.spread(model.covariates[name]))
        values = column[is_read]
        if not np.ptp(values):
            raise DataError(
                f"the covariate {name!r} does not vary, so it has no effect"
            )
        design[..., k] = np.where(is_read, column - values.mean(), 0) / values.std()
        to_coefficients[[0, k], k] = np.array([-values.mean(), 1]) / values.std()

    lower = np.where(is_read, lower, -FAR)
    upper = np.where(is_read, upper, FAR)
    with jax.enable_x64(True):
        sets = _Sets(*map(jnp.asarray, (chosen.places, lower, upper, design)))
    return sets, _Form(coordinates, names, to_coefficients)


class _Step(NamedTuple):
    """What a pass over the sets gives.

    Attributes:
        scores: The gradient of each set's log likelihood.
        information: The average of the observed and the expected information.
        loadings: P·X, by which a set's readings enter the coefficients' scores.
    """

    evidence: Evidence
    scores: Float[AnyArray, "patterns sets size"]
    information: Float[AnyArray, "... size size"]
    loadings: Float[AnyArray, "patterns sets sites columns"]


def _maximise(
    form: _Form, sets: _Sets, start: Float[Host, " size"], max_steps: int
) -> tuple[Optimum, _Step]:
    n_sets = math.prod(sets.lower.shape[:2])
    prior = np.eye(len(start)) / PRIOR_SD**2
    point = start
    rate = 1.0
    last_gain = math.inf
    with jax.enable_x64(True):
        evidence = _first_evidence(sets)
        for steps in range(1, max_steps + 1):
            last = _step(form, sets, point, evidence)
            evidence = last.evidence
            gradient = np.asarray(last.scores).sum((0, 1)) - prior @ (point - start)
            hessian = np.asarray(last.information) + prior
            move = _damped_move(hessian, gradient)
            gain = gradient @ move
            # A step that promises more than the last one shows that the last overshot.
            rate = rate / 2 if gain > last_gain else min(1.0, 1.25 * rate)
            last_gain = gain
            point = point + rate * move
            converged = bool(rate * gain < _TOLERANCE * n_sets)
            if converged and steps >= propagation.PASSES:
                break
        last = jax.device_get(last)
    return Optimum(point, hessian, np.zeros((len(point), 0)), steps, converged), last


def _damped_move(hessian: Host, gradient: Host) -> Host:
    """Levenberg's step, with the least damping that keeps it short."""
    damping = 0.5
    while True:
        move = np.linalg.solve(hessian + damping * np.eye(len(gradient)), gradient)
        if not np.abs(move).max() > _LONGEST_MOVE:
            return np.asarray(move)
        damping *= 2


@jax.jit
def _first_evidence(sets: _Sets) -> Evidence:
    first = jax.vmap(jax.vmap(propagation.first_evidence))
    evidence: Evidence = first(jnp.zeros_like(sets.lower), sets.lower, sets.upper)
    return evidence


@jax.jit
def _step(form: _Form, sets: _Sets, point: Array, evidence: Evidence) -> _Step:
    n_kernel = len(point) - len(form.names)

    def of_pattern(arguments: tuple[_Sets, Evidence]) -> _Step:
        pattern, evidence = arguments

        def matrix(own: Array) -> tuple[Array, Array]:
            kernel = form.model(LatentField(), point.at[:n_kernel].set(own)).kernel
            assert kernel is not None
            covariance = among_places(kernel, pattern.places)
            return covariance, covariance

        slopes, covariance = jax.jacfwd(matrix, has_aux=True)(point[:n_kernel])

        def of_set(
            lower: Array, upper: Array, design: Array, evidence: Evidence
        ) -> _Step:
            mean = design @ form.slopes(point)
            evidence = evidence._replace(scale=jnp.ones(()))
            found = propagation.one_pass(covariance, mean, lower, upper, evidence)
            whitening = found.whitening
            a = found.weights
            precision = whitening.T @ whitening
            # The score of a parameter of K is ½ (aᵀ K′ a − tr P K′).
            pulls = jnp.einsum("ijk,j->ik", slopes, a)
            of_kernel = (a @ pulls - jnp.tensordot(precision, slopes, 2)) / 2
            information = jax.scipy.linalg.block_diag(
                pulls.T @ precision @ pulls / 2, design.T @ precision @ design
            )
            scores = jnp.append(of_kernel, a @ design)
            scores -= jax.grad(_of_centre)(point, form, lower[0], upper[0], design[0])
            return _Step(found.evidence, scores, information, precision @ design)

        found = jax.vmap(of_set)(pattern.lower, pattern.upper, pattern.design, evidence)
        return found._replace(information=found.information.sum(0))

    found: _Step = jax.lax.map(of_pattern, (sets, evidence))
    return found._replace(information=found.information.sum(0))


def _of_centre(
    point: Array, form: _Form, lower: Array, upper: Array, row: Array
) -> Float[Array, ""]:
    """The log likelihood of a set's centre on its own."""
    kernel = form.model(LatentField(), point).kernel
    assert kernel is not None
    law = propagation.Normal(row @ form.slopes(point), jnp.asarray(kernel.variance))
    return law.log_mass(lower, upper)


def _simulated_scores(
    model: LatentField,
    readings: Readings,
    chosen: Selection,
    last: _Step,
    rng: np.random.Generator,
) -> Float[Host, "columns simulations"]:
    """A root of the covariance of the coefficients' scores, from simulated fields.

    Every set spans its field, so blocks of sets cannot show the error in the effect of
    a smooth covariate. One that is the same in all replicates may meet a pattern that
    is too, so for its sake they all share a field.
    """
    key = jax.random.key(rng.integers(2**31))
    drawn = drawing.residuals(key, model, readings.shape, _SIMULATIONS)
    fields = np.reshape(drawn, (_SIMULATIONS, -1))
    own_field = (
        np.arange(_SIMULATIONS)[:, None, None, None] + chosen.replicates[..., None]
    )
    apart = fields[own_field % _SIMULATIONS, chosen.sites]
    together = fields[:, chosen.sites]
    is_fixed = [True] + [c.size <= fields.shape[1] for c in model.covariates.values()]
    scores = [
        np.tensordot(together if fixed else apart, last.loadings[..., k], 3)
        for k, fixed in enumerate(is_fixed)
    ]
    return np.asarray(np.array(scores) / math.sqrt(_SIMULATIONS))
