"""Work on several cores, for Arrow's kernels, which release the interpreter's lock."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

T = TypeVar("T")
R = TypeVar("R")
MOST_WORKERS = 8  # each holds a block in memory, and one thread must take all of their results


def map_ahead(work: Callable[[T], R], items: Iterable[T]) -> Iterator[tuple[T, R]]:
    """Each item with its result, in order. Only a few items are in memory at a time."""
    workers = min(pa.cpu_count(), MOST_WORKERS)
    running: deque[tuple[T, Future[R]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            running.append((item, pool.submit(work, item)))
            if len(running) > workers:
                oldest, future = running.popleft()
                yield oldest, future.result()
        for item, future in running:
            yield item, future.result()
