"""Lattices with shared terms: features are formed tile by tile from the flattened field.

In a flattened, padded field every neighbour lies at a constant distance. Those distances are
arguments, so one compilation serves fields of every size.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from mixedstate.arrays import Components, Host, Numeric
from mixedstate.errors import DataError
from mixedstate.fields import Fields
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.fitting.coordinates import Coordinates, Summary, summarise
from mixedstate.inference.fitting.design import (
    WORKERS,
    AbstractDesign,
    columns_of,
    in_parallel,
)
from mixedstate.inference.fitting.optimise import Evaluation
from mixedstate.inference.fitting.regression import Tile, unpack
from mixedstate.model import AutoModel
from mixedstate.terms import NaturalParameters, apply, transposed

_UNUSED, _IMAGE, _USED = (
    0,
    1,
    2,
)  # an image is the copy, in a torus's padding, of a site that is used
_STREAM_SITES = 2**22
_PILOT_SITES = 2**15


class Segment(eqx.Module):
    """A stretch of a flattened field, with `margin` entries before it and twice that after."""

    values: Numeric
    roles: Numeric
    distances: Numeric
    margin: int = eqx.field(static=True)
    tile: int = eqx.field(static=True)


class _Job(NamedTuple):
    """Some tiles of one segment. It is `foreign` if another process holds the segment's device."""

    segment: Segment
    tiles: range
    reach: int
    foreign: bool

    def bounds(self) -> Host:
        return np.array([self.tiles.start, self.tiles.step, len(self.tiles)], np.int32)


class StencilDesign(AbstractDesign):
    """Fields on a lattice, for a model whose terms are shared and have no covariates.

    Args:
        model: The model.
        source: Returns the fields each time it is called.
        stream: Whether to read the source again for each pass, when it is too long to keep.
        dtype: The precision.
        devices: If given, segments are dealt out among these.
    """

    def __init__(
        self,
        model: AutoModel,
        source: Callable[[], Iterable[Fields]],
        stream: bool,
        dtype: str,
        devices: Sequence[Any] = (),
    ) -> None:
        assert isinstance(model.graph, Lattice)
        self.dtype, self._source, self._lattice, self._family = (
            dtype,
            source,
            model.graph,
            model.family,
        )
        self._devices = itertools.cycle(devices or [None])
        self._shared = any(
            device.process_index != jax.process_index() for device in devices
        )
        self._kept: list[_Job] = []
        totals, seen, every, shape = np.zeros(2 + len(model.family.names)), 0, 1, None
        for fields in source():
            shape, jobs = fields.shape, list(self._jobs(fields))
            totals += self._sum(lambda job: _summarise(model.family, job.segment), jobs)
            self._kept += jobs[-seen % every :: every]
            seen += len(jobs)
            while (
                stream
                and len(self._kept) > 1
                and sum(len(j.segment.roles) for j in self._kept) > _STREAM_SITES
            ):
                self._kept, every = self._kept[::2], 2 * every
        if shape is None:
            raise DataError("there are no fields to fit")
        self._whole = every == 1
        self.coordinates = coordinates = Coordinates(model, shape, Summary.of(totals))
        columns = columns_of(model)
        self._components = tuple(u for u, _ in columns)
        self._structure = _Structure.of(model)
        self._links = np.zeros((len(columns), len(coordinates.scale)))
        self._fixed = np.array([1.0 if term.fixed else 0.0 for _, term in columns])
        gains = []
        for k, (u, term) in enumerate(columns):
            gains.append(
                coordinates.gain[u]
                * (term.value if term.fixed else 1 / coordinates.term_scale[term.name])
            )
            if not term.fixed:
                self._links[k, coordinates.columns[term.name]] = 1
        self._constants = np.concatenate(
            [gains, 1 / coordinates.gain, coordinates.shift]
        )

    def _jobs(self, fields: Fields) -> Iterator[_Job]:
        values, roles, distances = _flatten(
            self._lattice, self._family.vacant, fields, self.dtype
        )
        reach = max(2 ** math.ceil(math.log2(np.abs(distances).max())), 512)
        tile, tiles = (2048, 32) if jax.default_backend() == "cpu" else (2**19, 1)
        margin = max(reach, 4096)
        length = max(tile * tiles, 8 * margin)
        for start in range(0, len(roles), length):
            window = [
                _window(a, start - margin, length + 3 * margin, fill)
                for a, fill in ((values, self._family.vacant), (roles, 0))
            ]
            device = next(self._devices)
            foreign = device is not None and device.process_index != jax.process_index()
            segment = Segment(window[0], window[1], distances, margin, tile)
            segment = segment if foreign else jax.device_put(segment, device)
            yield _Job(
                segment,
                range(-(-min(length, len(roles) - start) // tile)),
                reach,
                foreign,
            )

    def _sum(self, run: Callable[[_Job], Array], jobs: list[_Job]) -> Host:
        own = [job for job in jobs if not job.foreign]
        total = np.sum(in_parallel(run, own or jobs[:1]), axis=0) * bool(own)
        if self._shared:
            from jax.experimental import multihost_utils

            with jax.enable_x64(True):
                total = multihost_utils.process_allgather(total).sum(0)
        return np.asarray(total)

    def _batches(self) -> Iterator[list[_Job]]:
        return (
            iter([self._kept])
            if self._whole
            else (list(self._jobs(fields)) for fields in self._source())
        )

    def _arguments(self, point: Host) -> Host:
        return np.concatenate(
            [self._links @ point + self._fixed, self._constants]
        ).astype(self.dtype)

    def _evaluate(
        self, batches: Iterable[list[_Job]], weight: float, point: Host
    ) -> Evaluation:
        arguments = self._arguments(point)

        def run(job: _Job) -> Array:
            return _derivatives(self._structure, job.segment, job.bounds(), arguments)  # type: ignore[no-any-return]

        packed = weight * sum(self._sum(run, _shared_out(jobs)) for jobs in batches)
        value, gradient, hessian = unpack(np.asarray(packed), self._components)
        return Evaluation(
            float(value), gradient @ self._links, self._links.T @ hessian @ self._links
        )

    def evaluate(self, point: Host) -> Evaluation:
        return self._evaluate(self._batches(), 1.0, point)

    def pilots(self) -> list[tuple[Callable[[Host], Evaluation], float]]:
        tile, count = self._kept[0].segment.tile, self.coordinates.summary.sites
        kept = sum(len(job.tiles) for job in self._kept)
        wanted = [
            sites // tile
            for sites in (_PILOT_SITES, 16 * _PILOT_SITES)
            if 0 < 4 * (sites // tile) <= kept
        ]
        pilots: list[tuple[Callable[[Host], Evaluation], float]] = []
        for tiles in wanted + ([] if self._whole else [kept]):
            step = kept // tiles
            firsts = itertools.accumulate(
                (len(job.tiles) for job in self._kept), initial=step // 2
            )
            jobs = [
                job._replace(tiles=job.tiles[-first % step :: step])
                for job, first in zip(self._kept, firsts)
            ]
            jobs = [job for job in jobs if job.tiles]
            pilots.append(
                (
                    functools.partial(self._evaluate, [jobs], 1.0),
                    min(tiles * tile, count),
                )
            )
        return pilots

    def score_covariance(self, point: Host) -> tuple[Host, bool]:
        arguments = self._arguments(point)

        def run(job: _Job) -> Array:
            return _score_products(
                self._structure, job.reach, job.segment, len(job.tiles), arguments
            )  # type: ignore[no-any-return]

        half = (
            self._links.T
            @ sum(self._sum(run, jobs) for jobs in self._batches())
            @ self._links
        )
        return half + half.T, False


def _shared_out(jobs: list[_Job]) -> list[_Job]:
    """Split a lone job, so that a small field also uses several cores."""
    parts = min(WORKERS, len(jobs[0].tiles) // 4) if len(jobs) == 1 else 1
    return (
        jobs
        if parts < 2
        else [jobs[0]._replace(tiles=jobs[0].tiles[k::parts]) for k in range(parts)]
    )


def _flatten(
    lattice: Lattice, vacant: float, fields: Fields, dtype: str
) -> tuple[Host, Host, Host]:
    """Padded values and roles in one dimension, and the distance to each offset's neighbour."""
    used = fields.observed
    if fields.missing is not None:
        used = used.copy()
        for offset in lattice.offsets:
            used &= ~(
                lattice.shift(fields.missing, offset)
                | lattice.shift(fields.missing, tuple(-e for e in offset))
            )
    count, event = len(used), fields.values.shape[used.ndim :]
    if (
        lattice.periodic
    ):  # the score of a neighbour needs that neighbour's own neighbours
        widths = [(0, 0), *((2 * r, 2 * r) for r in lattice.reach)]
        values = np.pad(
            fields.values.astype(dtype, copy=False),
            widths + [(0, 0)] * len(event),
            "wrap",
        )
        roles = np.pad(used.view(np.uint8) * _IMAGE, widths, "wrap")
    else:
        widths = [(0, 0), *((0, r) for r in lattice.reach)]
        padded = (count, *(n + r for n, r in zip(fields.shape, lattice.reach)))
        values, roles = (
            np.full((*padded, *event), vacant, dtype),
            np.zeros(padded, np.uint8),
        )
    inside = tuple(
        slice(before, before + n) for (before, _), n in zip(widths, used.shape)
    )
    values[inside] = fields.values
    roles[inside] = (
        used.view(np.uint8) * _USED if any(used.strides) else _USED * int(used.flat[0])
    )
    distances = np.array(lattice.offsets) @ np.array(roles.strides[1:])
    return values.reshape(-1, *event), roles.ravel(), distances.astype(np.int32)


def _window(array: Host, start: int, length: int, fill: float) -> Host:
    if 0 <= start <= len(array) - length:
        return array[start : start + length]
    window = np.full((length, *array.shape[1:]), fill, array.dtype)
    part = array[max(start, 0) : start + length]
    window[max(-start, 0) :][: len(part)] = part
    return window


class _Structure:
    """A model without its values, which hashes quickly as the key of a compilation."""

    def __init__(self, model: AutoModel) -> None:
        self.model = model

    @staticmethod
    def of(model: AutoModel) -> "_Structure":
        assert isinstance(model.graph, Lattice)
        terms = tuple(term.with_unchecked(1.0) for term in model.terms)
        return _structure(model.family, model.graph.offsets, terms)

    def tile(
        self, segment: Segment, start: Array, length: int, least: int, arguments: Array
    ) -> tuple[Tile, Array, Components]:
        """The sites from `start` whose role is at least `least`, with their coefficients and shift."""
        model, columns = self.model, columns_of(self.model)
        n, size = len(columns), len(model.family.names)
        coefficients, gains, scales, shift = jnp.split(
            arguments, [n, 2 * n, 2 * n + size]
        )

        def statistics(distance: Numeric) -> Components:
            values = lax.dynamic_slice_in_dim(
                segment.values, start + distance, length, allow_negative_indices=False
            )
            return model.family.site_statistics(values)

        around = [
            (statistics(distance), statistics(-distance))
            for distance in segment.distances
        ]
        theta = {}
        for term in model.terms:
            natural = NaturalParameters.of([term], model.family, model.graph)
            theta[term.name] = natural.alpha
            for matrix, (ahead, behind) in zip(natural.beta, around):
                theta[term.name] = apply(
                    transposed(matrix), behind, apply(matrix, ahead, theta[term.name])
                )
        features = [
            gains[k] * theta[term.name][u] for k, (u, term) in enumerate(columns)
        ]
        own = tuple(s * scale for s, scale in zip(statistics(0), scales))
        used = (
            lax.dynamic_slice_in_dim(
                segment.roles, start, length, allow_negative_indices=False
            )
            >= least
        )
        return (
            Tile(model.family, [u for u, _ in columns], features, own, used),
            coefficients,
            tuple(shift),
        )


@functools.lru_cache(maxsize=256)
def _structure(family: Numeric, offsets: Numeric, terms: Numeric) -> _Structure:
    model = object.__new__(AutoModel)
    vars(model).update(family=family, graph=Lattice(offsets), terms=terms, name="")
    return _Structure(model)


@jax.jit
def _summarise(family: Numeric, segment: Segment) -> Array:
    own = slice(segment.margin, -2 * segment.margin)
    return summarise(family, segment.values[own], segment.roles[own] == _USED)  # type: ignore[no-any-return]


def _total(count: Numeric, part: Callable[[Array], Array]) -> Array:
    part = jax.jit(part)  # traced once for its shape and its body
    zero = jnp.zeros_like(jax.eval_shape(part, jnp.int32(0)))
    return lax.fori_loop(
        jnp.int32(0), jnp.int32(count), lambda i, total: total + part(i), zero
    )  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnums=0)
def _derivatives(
    structure: _Structure, segment: Segment, bounds: Array, arguments: Array
) -> Array:
    def part(i: Array) -> Array:
        start = segment.margin + (bounds[0] + i * bounds[1]) * segment.tile
        tile, coefficients, shift = structure.tile(
            segment, start, segment.tile, _USED, arguments
        )
        return tile.derivatives(coefficients, shift)

    return _total(bounds[2], part)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _score_products(
    structure: _Structure, reach: int, segment: Segment, tiles: Array, arguments: Array
) -> Array:
    """Σᵢ uᵢ (½uᵢ + Σ uⱼ)ᵀ over the neighbours j that come after i; J is this plus its transpose."""
    length = max(8 * reach, segment.tile)

    def part(i: Array) -> Array:
        start = segment.margin + i * length
        tile, coefficients, shift = structure.tile(
            segment, start, length + reach, _IMAGE, arguments
        )
        scores = jnp.stack(tile.scores(coefficients, shift))
        later = sum(
            lax.dynamic_slice_in_dim(
                scores, jnp.abs(distance), length, 1, allow_negative_indices=False
            )
            for distance in segment.distances
        )
        own = jnp.where(
            lax.dynamic_slice_in_dim(segment.roles, start, length) == _USED,
            scores[:, :length],
            0,
        )
        return jnp.matmul(
            own, (0.5 * scores[:, :length] + later).T, precision=lax.Precision.HIGHEST
        )

    return _total((tiles * segment.tile + length - 1) // length, part)
