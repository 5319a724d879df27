"""Overlapping the reading of a stream with the work on it, and holding BLAS back."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")


def prefetched(items: Iterator[Item], depth: int = 2) -> Iterator[Item]:
    """The same items, computed up to `depth` ahead on another thread."""
    items = with_one_blas_thread(items)

    def read() -> Item:
        return next(items)

    with ThreadPoolExecutor(1) as reader:
        ahead = deque(reader.submit(read) for _ in range(depth))
        while True:
            try:
                item = ahead.popleft().result()
            except StopIteration:
                return
            ahead.append(reader.submit(read))
            yield item


def with_one_blas_thread(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, each computed under `one_blas_thread`, but not used under it."""
    while True:
        with one_blas_thread():
            try:
                item = next(items)
            except StopIteration:
                return
        yield item


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """For work on many small matrices.

    BLAS's threads gain nothing there, and as they spin while they wait for each other,
    a busy machine makes them dozens of times slower.
    """
    _LIMIT.take()
    try:
        yield
    finally:
        _LIMIT.release()


class _SharedLimit:
    """The limit is the whole process's, so the last of its holders lifts it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._limiter: Any = None

    def take(self) -> None:
        with self._lock:
            if not self._holders:
                self._limiter = _thread_pools().limit(limits=1, user_api="blas")
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._limiter.restore_original_limits()


_LIMIT = _SharedLimit()


@functools.cache
def _thread_pools() -> Any:
    # JAX calls SciPy's LAPACK, which can be found only once it is loaded.
    import scipy.linalg  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
