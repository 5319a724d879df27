"""Learning which edges exist, along a group-lasso path."""

import dataclasses
import math
from typing import Any

import numpy as np
from scipy import linalg

from mixedstate import limits
from mixedstate.arrays import Host, Numeric
from mixedstate.errors import ModelError
from mixedstate.fields import check_fields
from mixedstate.graphs.graph import Graph
from mixedstate.inference.fitting.estimate import Estimator
from mixedstate.inference.fitting.fit import fit
from mixedstate.inference.fitting.optimise import Evaluation, minimise, newton
from mixedstate.inference.fitting.quadratic import DENSE_PARAMETERS, Curvature
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.stored import StoredDesign
from mixedstate.model import AutoModel
from mixedstate.table import Table, Tabular
from mixedstate.terms import EdgeTerm

_PATIENCE = 3


@dataclasses.dataclass(frozen=True, repr=False)
class EdgePath(Tabular):
    """The edges kept at each penalty, and the best choice among them.

    Attributes:
        penalties: In decreasing order, in standard deviations of an edge's score.
        kept: For each penalty, which candidate edges are not zero.
        criteria: The composite BIC of each choice after refitting. Lower is better.
        fit: The chosen edges, refitted with no penalty. `fit.model.graph.pairs` lists them.
    """

    penalties: Host
    kept: Host
    criteria: Host
    fit: Fit

    @property
    def edges(self) -> Host:
        """The chosen pairs of sites."""
        assert isinstance(self.fit.model.graph, Graph)
        return self.fit.model.graph.pairs

    def to_table(self) -> Table:
        """One row for each penalty."""
        chosen = [
            "chosen" if k == self.criteria.argmin() else ""
            for k in range(len(self.criteria))
        ]
        columns = {
            "penalty": self.penalties,
            "edges": self.kept.sum(1),
            "BIC": self.criteria,
        }
        return Table(
            {
                **{name: column.tolist() for name, column in columns.items()},
                "note": chosen,
            }
        )


def select_edges(model: AutoModel, x: Numeric, *, steps: int = 24) -> EdgePath:
    """Choose among a graph's edges by penalised pseudo-likelihood.

    The per-edge values of each edge form one group, so an edge is kept or dropped whole. The path stops
    once the criterion has risen three times in a row. Bounds and integrability apply to the final refit.

    Args:
        model: A model on a `Graph` of candidates, such as `Graph.complete(n)`, with per-edge terms.
        x: Replicates, with the sites along the last axis.
        steps: The number of penalties.
    """
    fields, graph = check_fields(model, x), model.graph
    grouped = [
        t.name
        for t in model.terms
        if isinstance(t, EdgeTerm) and not t.shared and not t.fixed
    ]
    if not isinstance(graph, Graph) or not grouped or not len(graph.heads):
        raise ModelError(
            "select_edges needs a Graph and per-edge terms: default_terms(family, graph, shared=False)"
        )
    limits.require(
        len(grouped) * len(graph.heads),
        DENSE_PARAMETERS,
        "per-edge parameters to select among",
    )
    design = StoredDesign(model, fields, "float32")
    coordinates = design.coordinates
    limits.require(
        len(coordinates.scale), DENSE_PARAMETERS, "parameters for selecting edges"
    )
    lasso = _GroupLasso(
        np.column_stack(
            [np.arange(len(coordinates.scale))[coordinates.columns[n]] for n in grouped]
        ),
        len(coordinates.scale),
    )
    smooth = Estimator(coordinates, 0.0).problem(design.evaluate, "float32")

    def solve(point: Host) -> Any:
        def objective(at: Host) -> Evaluation:
            here = smooth(at)
            return here._replace(value=(here.value or 0.0) + lasso.penalty(at))

        problem = dataclasses.replace(
            smooth,
            objective=objective,
            region=lasso,
            precision=0 * smooth.precision,
            _last=None,
        )
        return minimise(problem, point, newton(), 20, 0.02)

    null = solve(coordinates.start)
    largest = lasso.standardise(null.evaluation)
    point, kept, criteria = null.point, [], []
    penalties = np.geomspace(max(largest, 2.0), 1.0, steps)
    for lasso.weight in penalties * 1.001:
        point = solve(point).point
        kept.append(point[lasso.groups].any(1))
        # Pseudo-likelihood sees each edge from both ends, so each of its parameters counts twice.
        price = (
            2
            * kept[-1].sum()
            * len(grouped)
            * math.log(max(len(fields.values), graph.n_sites))
        )
        criteria.append(2 * lasso.refitted_value(smooth(point), kept[-1]) + price)
        if (
            len(criteria) > _PATIENCE
            and (np.diff(criteria[-_PATIENCE - 1 :]) > 0).all()
        ):
            break
    chosen = kept[int(np.argmin(criteria))]
    return EdgePath(
        penalties[: len(kept)],
        np.array(kept),
        np.array(criteria),
        fit(_keeping(model, graph, chosen), x),
    )


def _keeping(model: AutoModel, graph: Graph, edges: Host) -> AutoModel:
    def cut(array: Numeric) -> Numeric:
        return array[edges] if np.ndim(array) else array

    terms = [
        t.replace(value=cut(t.value), weight=cut(t.weight))
        if isinstance(t, EdgeTerm)
        else t
        for t in model.terms
    ]
    return AutoModel(
        model.family,
        Graph.from_edges(graph.pairs[edges], graph.n_sites),
        terms,
        name=model.name,
    )


class _GroupLasso:
    """The penalty weight·Σ‖Rₑ vₑ‖ and its proximal Newton step, where Rₑ whitens an edge's score."""

    def __init__(self, groups: Host, size: int) -> None:
        self.groups, self.weight = groups, math.inf
        self._rest = np.setdiff1d(np.arange(size), groups)
        self._roots = np.tile(np.eye(groups.shape[1]), (len(groups), 1, 1))

    def standardise(self, null: Evaluation) -> float:
        """Set the metric at the model with no edges. Returns the least weight that keeps it so."""
        cross = null.hessian[self._rest][:, self.groups]
        explained = Curvature(null.hessian[np.ix_(self._rest, self._rest)]).solve(
            cross.reshape(len(cross), -1)
        )
        blocks = null.hessian[self.groups[:, :, None], self.groups[:, None]]
        blocks = blocks - np.einsum(
            "rea,reb->eab", cross, explained.reshape(cross.shape)
        )
        blocks += (
            1e-6 * np.trace(blocks, axis1=1, axis2=2)[:, None, None] + 1e-6
        ) * np.eye(blocks.shape[1])
        self._roots = np.linalg.cholesky(2 * blocks).swapaxes(1, 2)
        return float(self._pulls(null.gradient).max())

    def _pulls(self, gradient: Host) -> Host:
        white = np.linalg.solve(
            self._roots.swapaxes(1, 2), gradient[self.groups][..., None]
        )
        return np.asarray(np.linalg.norm(white[..., 0], axis=1))

    def penalty(self, point: Host) -> float:
        norms = np.linalg.norm(
            np.einsum("eab,eb->ea", self._roots, point[self.groups]), axis=1
        )
        return float(self.weight * norms.sum()) if norms.any() else 0.0

    def refitted_value(self, here: Evaluation, kept: Host) -> float:
        """The loss after one unpenalised Newton step on the kept edges."""
        free = np.concatenate([self._rest, self.groups[kept].ravel()])
        gradient = here.gradient[free]
        return float(
            (here.value or 0.0)
            - 0.5
            * gradient
            @ Curvature(here.hessian[np.ix_(free, free)]).solve(gradient)
        )

    def step(self, curvature: Curvature, gradient: Host, point: Host) -> Host:
        """Minimise the quadratic model plus the penalty, over the edges that are on or pull hard enough."""
        working = point[self.groups].any(1) | (
            self._pulls(gradient) > 0.9 * self.weight
        )
        rest, edges, hessian = (
            self._rest,
            self.groups[working].ravel(),
            curvature.matrix,
        )
        sites, cross = (
            Curvature(hessian[np.ix_(rest, rest)]),
            hessian[np.ix_(rest, edges)],
        )
        move = np.zeros(len(point))
        if working.any():
            colour = linalg.block_diag(*np.linalg.inv(self._roots[working]))
            reduced = (
                colour.T
                @ (hessian[np.ix_(edges, edges)] - cross.T @ sites.solve(cross))
                @ colour
            )
            slope = colour.T @ (gradient[edges] - cross.T @ sites.solve(gradient[rest]))
            start = np.einsum(
                "eab,eb->ea", self._roots[working], point[self.groups[working]]
            )
            move[edges] = (
                colour @ _shrink(reduced, slope, start, self.weight).ravel()
                - point[edges]
            )
        move[rest] = -sites.solve(gradient[rest] + cross @ move[edges])
        return move


def _shrink(hessian: Host, slope: Host, start: Host, weight: float) -> Host:
    """Accelerated proximal gradient on a quadratic around `start`, plus weight·Σ‖row‖."""
    rate = 1 / np.abs(hessian).sum(1).max()
    current, ahead, momentum = start, start, 0
    for _ in range(2000):
        trial = ahead - rate * (slope + hessian @ (ahead - start).ravel()).reshape(
            start.shape
        )
        norms = np.linalg.norm(trial, axis=1, keepdims=True)
        trial *= np.maximum(1 - rate * weight / np.maximum(norms, 1e-300), 0)
        if np.abs(trial - ahead).max() < 1e-3 * rate:
            break
        momentum = (
            0 if np.sum((ahead - trial) * (trial - current)) > 0 else momentum + 1
        )
        current, ahead = trial, trial + momentum / (momentum + 3) * (trial - current)
    return np.asarray(trial)
