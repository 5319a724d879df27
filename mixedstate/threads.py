"""Overlapping the reading of a stream with the work on it."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
_END: Any = object()


def prefetched(items: Iterator[Item], depth: int = 2) -> Iterator[Item]:
    """The same items, computed a few ahead on another thread."""
    with ThreadPoolExecutor(1) as reader:
        ahead = deque(reader.submit(next, items, _END) for _ in range(depth))
        while (item := ahead.popleft().result()) is not _END:
            ahead.append(reader.submit(next, items, _END))
            yield item
