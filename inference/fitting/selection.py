"""Learning which edges exist, along a group-lasso path."""

import dataclasses
import math
from collections.abc import Hashable

import numpy as np
from jaxtyping import Bool, Float, Integer

from mixedstate import limits
from mixedstate.arrays import Host, Numeric, Observations
from mixedstate.errors import DataError, ModelError
from mixedstate.fields import Fields, check_fields, for_each_replicate
from mixedstate.graphs.graph import Graph
from mixedstate.inference.fitting import host, tables
from mixedstate.inference.fitting.curvature import DENSE_PARAMETERS
from mixedstate.inference.fitting.estimate import penalty_of
from mixedstate.inference.fitting.fit import fit
from mixedstate.inference.fitting.lasso import GroupLasso
from mixedstate.inference.fitting.loss import Loss
from mixedstate.inference.fitting.optimisers import newton
from mixedstate.inference.fitting.places import undetermined_notes
from mixedstate.inference.fitting.projection import Point
from mixedstate.inference.fitting.result import Fit
from mixedstate.inference.fitting.solver import Evaluation, Problem, minimise
from mixedstate.model import AutoModel
from mixedstate.names import listed
from mixedstate.table import Table, Tabular
from mixedstate.terms import EdgeTerm


@dataclasses.dataclass(frozen=True)
class PathSettings:
    """The tuned constants of the path. Penalties are in deviations of an edge's score.

    Attributes:
        least_penalty: Where the path ends.
        least_first_penalty: It starts at the largest score, or else at this.
        patience: It stops once the criterion has risen this many times in a row.
        newton_steps: The most steps at each penalty.
        tolerance: The relative size of the last of them.
    """

    least_penalty: float = 1.0
    least_first_penalty: float = 2.0
    patience: int = 3
    newton_steps: int = 20
    tolerance: float = 0.02


_PATH = PathSettings()


@dataclasses.dataclass(frozen=True, repr=False)
class EdgePath(Tabular):
    """The edges kept at each penalty, and the best choice among them.

    Attributes:
        penalties: In decreasing order, in standard deviations of an edge's score.
        kept: For each penalty, which candidate edges are not zero.
        criteria: The composite BIC of each choice after refitting. Lower is better.
        fit: The chosen edges, refitted with no penalty.
    """

    penalties: Float[Host, " penalties"]
    kept: Bool[Host, "penalties edges"]
    criteria: Float[Host, " penalties"]
    fit: Fit

    @property
    def edges(self) -> Integer[Host, "chosen 2"]:
        """The chosen pairs of sites."""
        assert isinstance(self.fit.model.graph, Graph)
        return self.fit.model.graph.pairs

    @property
    def named_edges(self) -> list[tuple[Hashable, Hashable]]:
        """The same by the sites' names. `fit.by_edge()` also has their values."""
        assert isinstance(self.fit.model.graph, Graph)
        return self.fit.model.graph.named_pairs

    def to_table(self) -> Table:
        """One row for each penalty."""
        notes = [""] * len(self.criteria)
        notes[self.criteria.argmin()] = "chosen"
        return Table(
            {
                "penalty": self.penalties.tolist(),
                "edges": self.kept.sum(axis=1).tolist(),
                "BIC": self.criteria.tolist(),
                "note": notes,
            },
            notes=[
                f"chosen edges: {listed(self.named_edges) or 'none'}",
                *undetermined_notes(self.fit.model, self.fit.undetermined_entries),
            ],
        )


def select_edges(model: AutoModel, x: Observations, *, steps: int = 24) -> EdgePath:
    """Choose among a graph's edges by penalised pseudo-likelihood.

    The per-edge values of each edge form one group, so an edge is kept or dropped
    whole. The path stops once the criterion has risen three times in a row. Bounds and
    integrability apply to the final refit. A site whose value never changes gets no
    edges, and is named as undetermined.

    Args:
        model: A model with per-edge terms on a `Graph` of candidates, such as
            `Graph.complete(n)`.
        x: Replicates, with the sites along the last axis.
        steps: The number of penalties.
    """
    if tables.has_table(model):
        model = tables.as_products(model)
    graph = model.graph
    per_edge = [
        term.name
        for term in model.terms
        if isinstance(term, EdgeTerm) and not (term.shared or term.fixed)
    ]
    if not isinstance(graph, Graph) or not per_edge or not len(graph.heads):
        raise ModelError(
            "select_edges needs a Graph and per-edge terms: "
            "default_terms(family, graph, shared=False)"
        )
    # A site that never changes says nothing about its edges, or about its own values.
    fields = check_fields(model, x)
    varies = _varies(fields)
    usable = varies[graph.pairs].all(axis=1)
    if not usable.any():
        raise DataError("no edge joins two sites whose values both vary")
    candidates = _with_edges(model, graph, usable)
    regression, fields = for_each_replicate(candidates, fields)
    if not varies.all():
        fields = fields._replace(
            weights=np.broadcast_to(1.0 * varies, fields.observed.shape)
        )

    template = host.Template.of(regression, fields.shape)
    free = template.free
    limits.require(free.size, DENSE_PARAMETERS, "parameters for selecting edges")
    entries = np.arange(free.size)
    groups = np.column_stack([entries[free.slices[name]] for name in per_edge])
    loss = _SmoothLoss(host.loss_of(template, host.FieldReader.of(fields), "float32"))
    # Pseudo-likelihood sees each edge from both ends, so its values count twice.
    n_observations = max(len(fields.values), graph.n_sites)
    price_of_an_edge = 2 * len(per_edge) * math.log(n_observations)

    lasso = GroupLasso.of(groups, free.size)
    point = loss.minimum(lasso, loss.start)
    no_edges = loss.evaluate(point)
    lasso = lasso.standardised(no_edges.hessian)
    largest = max(lasso.score_sizes(no_edges.gradient).max(), _PATH.least_first_penalty)
    penalties = np.geomspace(largest, _PATH.least_penalty, steps)

    kept, criteria = [], []
    for penalty in penalties:
        # A hair more keeps every edge off at the first penalty, despite rounding.
        lasso = dataclasses.replace(lasso, weight=1.001 * penalty)
        point = loss.minimum(lasso, point)
        kept.append(lasso.is_on(point))
        deviance = 2 * lasso.refitted_loss(loss.evaluate(point), kept[-1])
        criteria.append(deviance + price_of_an_edge * kept[-1].sum())
        latest_changes = np.diff(criteria)[-_PATH.patience :]
        if (latest_changes > 0).sum() == _PATH.patience:
            break

    among_all = np.zeros((len(kept), len(usable)), bool)
    among_all[:, usable] = kept
    chosen = _with_edges(model, graph, among_all[int(np.argmin(criteria))])
    return EdgePath(
        penalties[: len(kept)], among_all, np.array(criteria), fit(chosen, x)
    )


def _varies(fields: Fields) -> Bool[Host, " sites"]:
    """Which sites take more than one value. With a single replicate, all may."""
    values = np.reshape(fields.values, (*fields.observed.shape, -1))
    seen = np.asarray(fields.observed)[..., None]
    highest = np.max(values, axis=0, where=seen, initial=-np.inf)
    lowest = np.min(values, axis=0, where=seen, initial=np.inf)
    return np.asarray((highest > lowest).any(axis=1) | (len(values) == 1))


@dataclasses.dataclass(frozen=True)
class _SmoothLoss:
    """The pseudo-likelihood under the weak prior, which keeps every point finite."""

    loss: Loss

    @property
    def start(self) -> Point:
        return self.loss.standardised.coordinates.start

    def evaluate(self, point: Point) -> Evaluation:
        penalty = penalty_of(self.loss.standardised.coordinates, ridge=0.0)
        return penalty.added_to(self.loss.evaluate(point), point, use_prior=True)

    def minimum(self, lasso: GroupLasso, start: Point) -> Point:
        """The minimum of this loss plus the lasso's penalty."""

        def objective(point: Point) -> Evaluation:
            smooth = self.evaluate(point)
            return smooth._replace(value=smooth.value + lasso.value(point))

        problem = Problem(
            objective,
            lasso,
            newton(),
            self.loss.standardised.summary.sites,
            self.loss.dtype,
            _PATH.newton_steps,
            _PATH.tolerance,
        )
        with np.errstate(all="ignore"):
            end = minimise(problem, start)
        # A whole proximal step, unlike a shortened one, leaves exact zeros.
        stepped = end.point + end.step.move
        with np.errstate(all="ignore"):
            has_law = np.isfinite(self.loss.evaluate(stepped).value)
        return stepped if has_law else end.point


def _with_edges(
    model: AutoModel, graph: Graph, kept: Bool[Host, " edges"]
) -> AutoModel:
    """The model on some of its edges."""

    def on_kept(array: Numeric | None) -> Numeric | None:
        if array is None or np.ndim(array) == 0:
            return array
        return np.compress(kept, array, axis=0)

    terms = []
    for term in model.terms:
        if isinstance(term, EdgeTerm):
            term = term.replace(value=on_kept(term.value), weight=on_kept(term.weight))
        terms.append(term)
    smaller = Graph.from_edges(graph.pairs[kept], graph.n_sites)
    return model.replace(graph=smaller.named(graph.ids), terms=terms)
