"""Overlapping the reading of a stream with the work on it."""

import contextlib
import functools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")


def prefetched(items: Iterator[Item], depth: int = 2) -> Iterator[Item]:
    """The same items, computed up to `depth` ahead on another thread."""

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


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """For work on many small matrices.

    BLAS's threads gain nothing there, and as they spin while they wait for each other,
    a busy machine makes them dozens of times slower.
    """
    with _thread_pools().limit(limits=1, user_api="blas"):
        yield


@functools.cache
def _thread_pools() -> Any:
    # JAX calls SciPy's LAPACK, which can be found only once it is loaded.
    import scipy.linalg  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
