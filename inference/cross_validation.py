"""Judging a model on parts of the map that it was not fitted to."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer, PRNGKeyArray

from mixedstate.arrays import Data, Host, Observations, Shape, default_key, detached
from mixedstate.errors import DataError, ModelError
from mixedstate.families.mixed import MixedState
from mixedstate.fields import check_fields, for_each_replicate, per_site_option
from mixedstate.graphs.graph import Graph
from mixedstate.inference import site_laws
from mixedstate.inference.fitting.fit import fit
from mixedstate.inference.progress import Progress
from mixedstate.inference.replicates import standard_error
from mixedstate.inference.results import Estimate
from mixedstate.inference.sampling.impute import impute
from mixedstate.inference.sampling.run import require_at_least
from mixedstate.inference.structure import acting_edge_terms, require_auto_model
from mixedstate.model import AutoModel
from mixedstate.table import Column, Table, Tabular


@dataclasses.dataclass(frozen=True, repr=False)
class CrossValidation(Tabular):
    """How well each block was predicted from the rest.

    Attributes:
        blocks: The block of each site, in the order of the graph.
        names: The blocks that hold observed sites.
        counts: How many each of them holds, over all replicates.
        log_scores: The mean log probability of those values. Higher is better.
        brier_scores: The mean squared error of the probability of an atom, if the
            family has any. Lower is better.
    """

    blocks: Host
    names: list[Any]
    counts: Integer[Host, " blocks"]
    log_scores: Float[Host, " blocks"]
    brier_scores: Float[Host, " blocks"] | None

    @property
    def log_score(self) -> Estimate:
        """The mean over all sites, with its error from the scatter between blocks."""
        return self._pooled(self.log_scores)

    @property
    def brier_score(self) -> Estimate | None:
        """The same for the Brier score."""
        return None if self.brier_scores is None else self._pooled(self.brier_scores)

    def _pooled(self, scores: Float[Host, " blocks"]) -> Estimate:
        mean = np.average(scores, weights=self.counts)
        weighted = (scores - mean) * self.counts / self.counts.mean()
        return Estimate(float(mean), float(standard_error(weighted)))

    def to_table(self) -> Table:
        """One row for each block."""
        columns: dict[str, Column] = {
            "block": self.names,
            "sites": self.counts.tolist(),
            "log score": self.log_scores.tolist(),
        }
        if self.brier_scores is not None:
            columns["Brier score"] = self.brier_scores.tolist()
        total = self.log_score
        title = f"Held-out log score {total.value:.4g} ± {total.stderr:.2g}"
        return Table(columns, title)


def cross_validate(
    model: AutoModel,
    x: Observations,
    *,
    blocks: int | Data = 5,
    draws: int = 200,
    key: PRNGKeyArray | None = None,
    **options: Any,
) -> CrossValidation:
    """Hide each block of sites in turn, fit the rest, and predict the block from it.

    Each hidden value is scored by its law given only the sites outside its block. So
    models with and without edges can be compared, block by block.

    Args:
        model: A model whose free terms are shared among the sites.
        x: The data. A block is hidden in all replicates.
        blocks: How many compact blocks of equal size, or a label for each site.
        draws: How many completions of a block its predictions average.
        key: A random key for them.
        options: Passed on to `fit`.
    """
    require_auto_model(model, "cross_validate")
    require_at_least(1, draws, "draws")
    for term in model.terms:
        if not term.shared and not term.fixed:
            raise ModelError(
                f"term {term.name!r} has a value for each site or edge, which a hidden "
                "block could not be given; score later replicates with log_score"
            )
    mask = options.pop("mask", None)
    model, fields = for_each_replicate(model, check_fields(model, x, mask))
    seen = np.asarray(fields.observed)
    used = np.asarray(seen.any(axis=0))
    labels = _labels(model, blocks, used)
    names = np.unique(labels[used])
    if len(names) < 2:
        raise DataError("cross-validation needs observed sites in two blocks or more")

    values = np.asarray(fields.values, float)
    gaps = np.zeros_like(seen) if fields.missing is None else np.asarray(fields.missing)
    progress = Progress("Cross-validating")
    rows = []
    for number, name in enumerate(names):
        progress.report(f"block {number + 1} of {len(names)}")
        fit_key, fill_key = jax.random.split(
            jax.random.fold_in(default_key(key), number)
        )
        hidden = model.family.per_event(gaps | (labels == name))
        rest = np.where(hidden, np.nan, values)
        fitted = fit(model, rest, mask=fields.present, key=fit_key, **options).model
        count = draws if acting_edge_terms(fitted) else 1
        filled = impute(fill_key, fitted, rest, draws=count, mask=fields.present)
        law = fitted.explicit(fields.shape, fields.present)
        if fields.present is not None:
            present = model.family.per_event(np.asarray(fields.present))
            filled = np.where(present, filled, values)
        with jax.enable_x64(True):
            scores = np.asarray(_scores(detached(law), values, filled))
        scored = seen & (labels == name)
        rows.append([scored.sum(), *scores[:, scored].mean(axis=1)])

    counts, log_scores, brier_scores = np.array(rows).T
    return CrossValidation(
        labels,
        names.tolist(),
        counts.astype(int),
        log_scores,
        brier_scores if isinstance(model.family, MixedState) else None,
    )


@jax.jit
def _scores(
    model: AutoModel, values: Array, filled: Float[Array, "draws ..."]
) -> Float[Array, "2 ..."]:
    """Each site's log score and Brier score, under its law averaged over the draws."""
    family = model.family
    natural = model.natural_parameters()
    shape = values.shape[: values.ndim - len(family.event_shape)]

    def add(totals: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], None]:
        log_total, atom_total = totals
        found = natural.conditional(model.graph, family.site_statistics(x))
        theta = tuple(
            jnp.broadcast_to(found.get(u, 0.0), shape) for u in range(len(family.names))
        )
        log_total = jnp.logaddexp(log_total, family.log_prob(values, theta))
        return (log_total, atom_total + site_laws.atoms_of(family, theta)[0]), None

    start = (jnp.full(shape, -jnp.inf, float), jnp.zeros(shape))
    (log_total, atom_total), _ = jax.lax.scan(add, start, filled)
    is_atom = family.is_atom(values) if isinstance(family, MixedState) else False
    error = atom_total / len(filled) - jnp.asarray(is_atom, float)
    return jnp.stack([log_total - math.log(len(filled)), error**2])


def _labels(model: AutoModel, blocks: int | Data, used: Host) -> Host:
    import pandas

    shape: Shape = used.shape
    if np.ndim(blocks):
        labels = np.asarray(per_site_option(model, blocks, "the blocks"))
        if labels.shape != shape:
            raise DataError(
                f"the blocks have shape {labels.shape}, but the sites have {shape}"
            )
        if pandas.isna(labels).any():
            raise DataError("the blocks must give a label to every site, but lack some")
        return labels
    count = int(np.asarray(blocks))
    if not 2 <= count <= used.sum():
        raise DataError(
            f"there can be 2 to {used.sum():,} blocks, one for each site, not {count}"
        )
    labels = np.full(math.prod(shape), -1)
    for number, sites in enumerate(
        _bisected(model, shape, np.flatnonzero(used), count)
    ):
        labels[sites] = number
    return labels.reshape(shape)


def _bisected(
    model: AutoModel, shape: Shape, sites: Integer[Host, " sites"], count: int
) -> list[Host]:
    """Some sites in so many blocks, by cutting across their longest extent."""
    if count == 1:
        return [sites]
    if isinstance(model.graph, Graph):
        order = np.argsort(_along_graph(model.graph, sites), stable=True)
    else:
        coordinates = np.array(np.unravel_index(sites, shape))
        order = np.argsort(
            coordinates[np.ptp(coordinates, axis=1).argmax()], stable=True
        )
    n_first = count // 2
    first, second = np.split(sites[order], [len(sites) * n_first // count])
    return [
        *_bisected(model, shape, first, n_first),
        *_bisected(model, shape, second, count - n_first),
    ]


def _along_graph(graph: Graph, sites: Integer[Host, " sites"]) -> Float[Host, " sites"]:
    """How much nearer each site is to one end of their span than to the other."""
    from scipy.sparse.csgraph import shortest_path

    adjacency = graph.adjacency(graph.shape).tocsr()

    def steps_from(position: np.integer | int) -> Host:
        steps = shortest_path(adjacency, unweighted=True, indices=sites[position])[
            sites
        ]
        # Islands count as further away than any site that can be reached.
        return np.asarray(np.minimum(steps, graph.n_sites))

    from_one_end = steps_from(steps_from(0).argmax())
    return np.asarray(from_one_end - steps_from(from_one_end.argmax()))
