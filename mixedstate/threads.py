"""Overlapping the reading of a stream with the work on it."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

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
