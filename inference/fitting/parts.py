"""Data that comes in parts: large fields, streams, and the shares of several devices.

The host adds up the parts' sums, which it gets from the same compiled kernels as a fit
that is compiled whole.
"""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array

from mixedstate.arrays import Count, Host, detached
from mixedstate.errors import DataError
from mixedstate.inference.fitting.tiles import AbstractTiles, Kernel, Thinning

STREAM_PARTS = 32
"""The most parts of a stream that are kept in memory, at about 2¹⁷ sites each."""
_MOST_THREADS = 16

Item = TypeVar("Item")


class EvenSample(Generic[Item]):
    """Every `stride`-th item of a stream. The stride doubles as the stream grows."""

    def __init__(self, capacity: int | None) -> None:
        self.items: list[Item] = []
        self.stride = 1
        self._capacity = capacity
        self._seen = 0

    def add(self, item: Item) -> None:
        """Take in the stream's next item."""
        if self._seen % self.stride == 0:
            self.items.append(item)
        self._seen += 1
        if self._capacity is not None and len(self.items) > self._capacity:
            self.items = self.items[::2]
            self.stride *= 2


class _Part(NamedTuple):
    """Some tiles. They are `foreign` if another process holds their device."""

    tiles: AbstractTiles
    n_tiles: int
    foreign: bool


class Parts:
    """Sums over tiles that are read in batches.

    Args:
        read: Returns the batches each time that it is called.
        stream: Whether to keep only a sample, and read the rest again for each pass.
        devices: If given, the parts are dealt out among these.
    """

    def __init__(
        self,
        read: Callable[[], Iterable[Sequence[AbstractTiles]]],
        stream: bool = False,
        devices: Sequence[jax.Device] = (),
    ) -> None:
        self._read = read
        self._devices = devices
        self._sample = EvenSample[_Part](STREAM_PARTS if stream else None)
        self._has_been_read = False

    @property
    def n_tiles(self) -> int:
        """About how many tiles there are, once they have been read."""
        return self._sample.stride * sum(part.n_tiles for part in self._sample.items)

    @property
    def least_stride(self) -> int:
        """The densest sample of the tiles that needs no reading."""
        return self._sample.stride

    def summed(self, kernel: Kernel, stride: Count | None, *arguments: object) -> Host:
        """A kernel's total over every `stride`-th tile, or over all of them."""
        if stride is not None:
            stride = int(stride)
        if stride is not None and stride > 1:
            within_sample = stride // self._sample.stride
            return self._sum(kernel, self._sample.items, within_sample, arguments)
        totals = [
            self._sum(kernel, batch, stride, arguments) for batch in self._batches()
        ]
        if not totals:
            raise DataError("there are no fields to fit")
        return np.asarray(np.sum(totals, axis=0))

    def _batches(self) -> Iterator[list[_Part]]:
        if self._has_been_read and self._sample.stride == 1:
            yield self._sample.items
            return
        devices = itertools.cycle(self._devices or [None])
        for batch in self._read():
            parts = [_placed(tiles, next(devices)) for tiles in batch]
            if not self._has_been_read:
                for part in parts:
                    self._sample.add(part)
            yield parts
        self._has_been_read = True

    def _sum(
        self,
        kernel: Kernel,
        parts: list[_Part],
        stride: int | None,
        arguments: tuple[object, ...],
    ) -> Host:
        kernel = _on_one_core(kernel)
        arguments = detached(arguments)
        calls = []
        tiles_before = 0
        for part in parts:
            thinning = None
            first = 0
            if stride is not None:
                # The count runs on through the parts, so that the sample is even.
                first = (stride // 2 - tiles_before) % stride
                thinning = Thinning(np.int32(first), np.int32(stride))
            tiles_before += part.n_tiles
            if first < part.n_tiles and not part.foreign:
                calls.append(
                    functools.partial(kernel, part.tiles, thinning, *arguments)
                )
        if calls:
            total = np.sum(in_parallel(calls), axis=0)
        else:
            with jax.enable_x64(True):
                shape = jax.eval_shape(kernel, parts[0].tiles, thinning, *arguments)
            total = np.zeros(shape.shape)
        if any(d.process_index != jax.process_index() for d in self._devices):
            return _over_processes(total)
        return np.asarray(total)


@functools.cache
def _on_one_core(kernel: Kernel) -> Kernel:
    """The kernel without XLA's own threads, which would compete with `in_parallel`."""
    options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return jax.jit(kernel, compiler_options=options)


def _placed(tiles: AbstractTiles, device: jax.Device | None) -> _Part:
    """The tiles on their device, unless that is another process's."""
    n_tiles = int(tiles.n_tiles)
    if device is not None and device.process_index != jax.process_index():
        return _Part(tiles, n_tiles, foreign=True)
    with jax.enable_x64(True):
        return _Part(jax.device_put(tiles, device), n_tiles, foreign=False)


def _over_processes(total: Host) -> Host:
    from jax.experimental import multihost_utils

    with jax.enable_x64(True):
        return np.asarray(multihost_utils.process_allgather(total).sum(axis=0))


def n_threads() -> int:
    """How many cores a fit uses."""
    if hasattr(os, "sched_getaffinity"):
        return min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    return min(os.cpu_count() or 1, _MOST_THREADS)


def in_parallel(calls: Sequence[Callable[[], Array]]) -> list[Host]:
    """The results of compiled calls, made with float64 enabled.

    XLA runs a small tile on one core, so on the CPU threads fill the others.
    """
    if jax.default_backend() != "cpu" or len(calls) == 1:
        with jax.enable_x64(True):
            started = [call() for call in calls]
            return [np.asarray(result) for result in started]

    waiting = iter(enumerate(calls))
    results = {}

    def work() -> None:
        with jax.enable_x64(True):
            for number, call in waiting:
                results[number] = np.asarray(call())

    helpers = [_pool().submit(work) for _ in range(min(n_threads(), len(calls)) - 1)]
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return [results[number] for number in range(len(calls))]


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(n_threads() - 1, 1), "mixedstate")
