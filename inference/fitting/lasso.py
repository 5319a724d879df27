"""A group lasso over the edges of a graph, as the solver's constraints."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Integer
from scipy import linalg

from mixedstate.arrays import AnyArray, Host
from mixedstate.inference.fitting.curvature import Curvature, curvature_of
from mixedstate.inference.fitting.solver import Evaluation, Step, rounding_of

_ROUNDING = rounding_of("float32")
_LEAST_INFORMATION = 1e-6  # of an edge, both absolute and as a share of its own
_NEARLY_ON = 0.9  # an edge whose score is this share of the weight joins a step
_PROXIMAL_STEPS = 2000
_PROXIMAL_TOLERANCE = 1e-3


@dataclasses.dataclass(frozen=True)
class GroupLasso:
    """The penalty weight · Σₑ ‖Rₑ vₑ‖, where vₑ holds the values of edge e.

    Attributes:
        groups: The entries of the point that belong to each edge.
        others: The entries that are not penalised.
        roots: Each Rₑ, a root of the covariance of the edge's score.
        weight: In standard deviations of such a score. If infinite, all edges are off.
    """

    groups: Integer[Host, "edges values"]
    others: Integer[Host, " others"]
    roots: Float[Host, "edges values values"]
    weight: float = np.inf

    @classmethod
    def of(cls, groups: Integer[Host, "edges values"], size: int) -> "GroupLasso":
        """A penalty that holds every edge at zero, on a point with `size` entries."""
        n_edges, n_values = groups.shape
        roots = np.tile(np.eye(n_values), (n_edges, 1, 1))
        return cls(groups, np.setdiff1d(np.arange(size), groups), roots)

    def standardised(
        self, hessian: Float[Host, "parameters parameters"]
    ) -> "GroupLasso":
        """The penalty in the metric of the Hessian at the model with no edges."""
        groups = self.groups
        # The information about each edge that is left once the other values are fitted.
        cross = hessian[self.others][:, groups]
        explained = _part(hessian, self.others).solve(cross.reshape(len(cross), -1))
        own = hessian[groups[:, :, None], groups[:, None]]
        own -= np.einsum("oea,oeb->eab", cross, explained.reshape(cross.shape))
        floors = _LEAST_INFORMATION * (np.trace(own, axis1=1, axis2=2) + 1)
        own += floors[:, None, None] * np.eye(groups.shape[1])
        # An edge counts at both of its ends, which doubles its score's variance.
        return dataclasses.replace(self, roots=np.linalg.cholesky(2 * own).mT)

    def score_sizes(self, gradient: AnyArray) -> Float[Host, " edges"]:
        """The length of each edge's standardised score."""
        scores = np.linalg.solve(self.roots.mT, gradient[self.groups][..., None])
        return np.asarray(np.linalg.norm(scores[..., 0], axis=1))

    def is_on(self, point: AnyArray) -> Bool[Host, " edges"]:
        """Which edges are not zero."""
        return np.asarray(point[self.groups].any(axis=1))

    def value(self, point: AnyArray) -> float:
        """The penalty."""
        if not self.is_on(point).any():
            return 0.0
        standardised = np.einsum("eab,eb->ea", self.roots, point[self.groups])
        return float(self.weight * np.linalg.norm(standardised, axis=1).sum())

    def refitted_loss(self, loss: Evaluation, kept: Bool[Host, " edges"]) -> float:
        """The loss after one Newton step without the penalty, on the kept edges."""
        entries = np.concatenate([self.others, self.groups[kept].ravel()])
        gradient = loss.gradient[entries]
        gain = gradient @ _part(loss.hessian, entries).solve(gradient) / 2
        return float(loss.value - gain)

    def step(
        self,
        curvature: Curvature,
        gradient: AnyArray,
        point: AnyArray,
        constraint_state: None,
    ) -> Step:
        """The proximal Newton step, over the edges that are on or nearly so."""
        hessian = curvature.matrix
        nearly_on = self.score_sizes(gradient) > _NEARLY_ON * self.weight
        working = self.is_on(point) | nearly_on
        edges = self.groups[working].ravel()
        of_others = _part(hessian, self.others)
        cross = hessian[np.ix_(self.others, edges)]

        move = np.zeros(len(point))
        if working.any():
            # Eliminate the other values, and standardise each edge's.
            reduced = hessian[np.ix_(edges, edges)] - cross.T @ of_others.solve(cross)
            slope = gradient[edges] - cross.T @ of_others.solve(gradient[self.others])
            roots = self.roots[working]
            inverse = linalg.block_diag(*np.linalg.inv(roots))
            start = np.einsum("eab,eb->ea", roots, point[self.groups[working]])
            end = _proximal_minimum(
                inverse.T @ reduced @ inverse, inverse.T @ slope, start, self.weight
            )
            move[edges] = inverse @ end.ravel() - point[edges]
        move[self.others] = -of_others.solve(
            gradient[self.others] + cross @ move[edges]
        )
        return Step(move)


def _part(hessian: Host, entries: Host) -> Curvature:
    return curvature_of(hessian[np.ix_(entries, entries)], _ROUNDING)


def _proximal_minimum(
    hessian: Host, slope: Host, start: Float[Host, "edges values"], weight: float
) -> Float[Host, "edges values"]:
    """Minimise a quadratic around `start` plus weight · Σ‖row‖, by restarted FISTA."""
    rate = 1 / np.abs(hessian).sum(axis=1).max()
    current = ahead = start
    momentum = 0
    for _ in range(_PROXIMAL_STEPS):
        gradient = slope + hessian @ (ahead - start).ravel()
        trial = ahead - rate * gradient.reshape(start.shape)
        lengths = np.maximum(np.linalg.norm(trial, axis=1, keepdims=True), 1e-300)
        trial *= np.maximum(1 - rate * weight / lengths, 0)
        if np.abs(trial - ahead).max() < _PROXIMAL_TOLERANCE * rate:
            break
        overshot = np.sum((ahead - trial) * (trial - current)) > 0
        momentum = 0 if overshot else momentum + 1
        ahead = trial + momentum / (momentum + 3) * (trial - current)
        current = trial
    return np.asarray(trial)
