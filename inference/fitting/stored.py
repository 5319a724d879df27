"""Any graph and any terms: each site's features are computed once and stored."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from mixedstate import limits
from mixedstate.arrays import Components, Host
from mixedstate.families.base import AbstractFamily
from mixedstate.fields import Fields
from mixedstate.inference.fitting.coordinates import Coordinates, Summary, summarise
from mixedstate.inference.fitting.design import (
    WORKERS,
    AbstractDesign,
    columns_of,
    in_parallel,
)
from mixedstate.inference.fitting.optimise import Evaluation
from mixedstate.inference.fitting.quadratic import DENSE_PARAMETERS
from mixedstate.inference.fitting.regression import Tile, unpack
from mixedstate.model import AutoModel
from mixedstate.terms import SiteTerm, Term

_TILE = 4096
_FEATURES = 2**31
_CLUSTERS = 256


class _Column(NamedTuple):
    """A feature with axes (site, replicate), and the entry of the vector that it multiplies at each site."""

    feature: Host
    entries: Host | int


class StoredDesign(AbstractDesign):
    """Each site's regression on its neighbours.

    With per-site or per-edge values every site has its own coefficients, so its Hessian is a small
    block and the whole Hessian is sparse. With shared values, sites are pooled into tiles.

    Args:
        model: The model.
        fields: The data. A missing site, and each of its neighbours, is left out.
        dtype: The precision.
    """

    def __init__(self, model: AutoModel, fields: Fields, dtype: str) -> None:
        self.dtype, self._model, family = dtype, model, model.family
        self._n, self._replicates = n, replicates = (
            math.prod(fields.shape),
            len(fields.values),
        )
        self._edges = [
            model.graph.edges(k, fields.shape) for k in range(len(model.graph.classes))
        ]
        self._adjacency = model.graph.adjacency(fields.shape)
        values = (
            fields.values.reshape(replicates, n, *family.event_shape)
            .swapaxes(0, 1)
            .astype(dtype)
        )
        used = fields.observed.reshape(replicates, n).T
        if fields.missing is not None:
            used = used & (
                self._adjacency
                @ fields.missing.reshape(replicates, n).T.astype(np.float32)
                == 0
            )
        totals = np.asarray(summarise(family, values, used), np.float64)
        coordinates = Coordinates(model, fields.shape, Summary.of(totals))
        self.coordinates, self._size = coordinates, len(coordinates.scale)
        self._local = not all(term.shared for term in coordinates.free)
        statistics = dict(
            zip(family.names, map(np.asarray, _statistics(family, values)))
        )
        plan = [
            (u, column)
            for u, term in columns_of(model)
            for column in self._columns(u, term, statistics)
        ]
        self._components = tuple(u for u, _ in plan)
        rows = (
            [c.feature for _, c in plan]
            + [s / g for s, g in zip(statistics.values(), coordinates.gain)]
            + [used]
        )
        self._data = self._tiled(rows)
        tiles = sum(map(len, self._data))
        entries = np.stack(
            [np.broadcast_to(c.entries, n if self._local else 1) for _, c in plan],
            axis=1,
        )
        self._entries = np.resize(entries, (tiles, len(plan)))

    def _columns(
        self, u: int, term: Term, statistics: dict[str, Host]
    ) -> list[_Column]:
        """The columns through which a term acts on θᵤ. Fixed terms point past the end of the vector."""
        coordinates, name, n = self.coordinates, self._model.family.names[u], self._n
        first = self._size if term.fixed else coordinates.columns[term.name].start
        factor = (
            term.strength if term.fixed else 1.0 if term.weight is None else term.weight
        )
        factor = (
            factor
            * coordinates.gain[u]
            / (1.0 if term.fixed else coordinates.term_scale[term.name])
        )
        shared = term.shared or term.fixed
        if isinstance(term, SiteTerm):
            feature = np.reshape(dict(term.statistics)[name] * factor, (-1, 1))
            return [_Column(feature, first if shared else first + np.arange(n))]
        classes = [self._edges[k] for k in self._model.graph.select(term.offsets)]
        heads, tails = (
            np.concatenate([edges[end] for edges in classes]) for end in (0, 1)
        )
        slots = np.tile(
            np.concatenate([edges.slots + k * n for k, edges in enumerate(classes)]), 2
        )
        # What a site sends along an edge: rows 0 to n − 1 from its tail, and the next n from its head.
        sent = np.zeros((2, n, self._replicates), self.dtype)
        for pair, c in term.statistics:
            for end in (0, 1):
                if pair[end] == name:
                    sent[end] += c * statistics[pair[1 - end]]
        both = sent.reshape(2 * n, -1)
        sites, sources = (
            np.concatenate([heads, tails]),
            np.concatenate([tails, n + heads]),
        )
        weights = (
            np.ravel(factor)[slots] if np.ndim(factor) else np.full(len(slots), factor)
        ).astype(self.dtype)
        if shared:
            return [
                _Column(
                    sparse.coo_array((weights, (sites, sources)), shape=(n, 2 * n))
                    @ both,
                    first,
                )
            ]
        order = np.argsort(sites, kind="stable")
        ranks = np.arange(len(order)) - np.searchsorted(sites[order], sites[order])
        width = int(ranks.max(initial=-1)) + 1
        limits.require(
            width * n * self._replicates,
            _FEATURES // 8,
            "sites × replicates × largest degree",
        )
        source, weight, entry = (
            np.zeros((width, n), int),
            np.zeros((width, n), self.dtype),
            np.full((width, n), self._size),
        )
        at = ranks, sites[order]
        source[at], weight[at], entry[at] = (
            sources[order],
            weights[order],
            first + slots[order],
        )
        return [
            _Column(w[:, None] * both[j], e) for j, w, e in zip(source, weight, entry)
        ]

    def _tiled(self, rows: list[Host]) -> list[Array]:
        """Chunks with axes (tile, row, site). A tile is one site's replicates if the terms are local."""
        cells = self._n * self._replicates
        limits.require(cells * len(rows), _FEATURES, "stored features")
        length = (
            self._replicates
            if self._local
            else min(_TILE, 2 ** math.ceil(math.log2(cells)))
        )
        chunks = WORKERS if cells > 4 * _TILE else 1
        tiles = -(-cells // (length * chunks)) * chunks
        data = np.zeros((tiles, len(rows), length), self.dtype)
        line = np.zeros(tiles * length, self.dtype)
        for k, row in enumerate(rows):
            line[:cells].reshape(self._n, -1)[:] = row
            data[:, k] = line.reshape(tiles, length)
        return [jax.device_put(chunk) for chunk in np.split(data, chunks)]

    def _run(self, kernel: Any, point: Host) -> Host:
        coefficients = np.split(
            np.append(point, 1.0)[self._entries].astype(self.dtype), len(self._data)
        )
        run = functools.partial(
            kernel, self._model.family, self._components, self.shift
        )
        return np.concatenate(
            in_parallel(lambda pair: run(*pair), zip(self._data, coefficients))
        )

    def evaluate(self, point: Host) -> Evaluation:
        packed, entries, size = (
            self._run(_derivatives, point),
            self._entries,
            self._size + 1,
        )
        if not self._local:
            packed, entries = packed.sum(0, keepdims=True), entries[:1]
        value, gradient, blocks = unpack(packed, self._components)
        gradient = np.bincount(entries.ravel(), gradient.ravel(), size)[:-1]
        rows, columns = (
            np.broadcast_to(e, blocks.shape).ravel()
            for e in (entries[:, :, None], entries[:, None])
        )
        hessian = sparse.coo_array(
            (blocks.ravel(), (rows, columns)), shape=(size, size)
        )
        hessian = hessian.toarray() if size <= DENSE_PARAMETERS else hessian.tocsr()
        return Evaluation(float(value.sum()), gradient, hessian[:-1, :-1])

    def score_covariance(self, point: Host) -> tuple[Host, bool]:
        n, replicates, size = self._n, self._replicates, self._size + 1
        scores = self._run(_scores, point)
        if self._local:
            # Sum over nearly independent clusters: replicates, cut into runs of sites if they are few.
            groups, runs = (
                min(replicates, 4 * _CLUSTERS),
                min(-(-_CLUSTERS // replicates), -(-n // 1024)),
            )
            scores = np.add.reduceat(
                scores[:n], np.arange(groups) * replicates // groups, axis=2
            )
            rows = self._entries[:n] * runs + (np.arange(n) * runs // n)[:, None]
            gather = sparse.coo_array(
                (np.ones(rows.size), (rows.ravel(), np.arange(rows.size))),
                (size * runs, rows.size),
            )
            return (gather @ scores.reshape(rows.size, groups)).reshape(size, -1)[
                :-1
            ], True
        links = np.eye(size)[self._entries[0], :-1]
        scores = (
            scores.transpose(0, 2, 1).reshape(-1, len(links))[: n * replicates] @ links
        )
        around = (self._adjacency @ scores.reshape(n, -1)).reshape(scores.shape)
        return scores.T @ (scores + around), False


@jax.jit
def _statistics(family: AbstractFamily, values: Array) -> Components:
    return family.site_statistics(values)


def _over_tiles(method: Any) -> Any:
    @functools.partial(jax.jit, static_argnums=1)
    def kernel(
        family: AbstractFamily,
        components: tuple[int, ...],
        shift: Components,
        data: Array,
        coefficients: Array,
    ) -> Array:
        def one(pair: tuple[Array, Array]) -> Array:
            rows, count = pair[0], len(components)
            tile = Tile(
                family,
                components,
                list(rows[:count]),
                tuple(rows[count:-1]),
                rows[-1] > 0,
            )
            return jnp.asarray(method(tile, pair[1], shift))

        together = (
            _TILE // data.shape[-1] if jax.default_backend() == "cpu" else len(data)
        )
        return jnp.asarray(
            lax.map(
                one,
                (data, coefficients),
                batch_size=min(together, len(data)) if together > 1 else None,
            )
        )

    return kernel


_derivatives, _scores = _over_tiles(Tile.derivatives), _over_tiles(Tile.scores)
