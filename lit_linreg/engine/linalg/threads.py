"""Making the next blocks on another core while this one is in use.

Work on several cores, for Arrow's kernels, which release the interpreter's lock.
"""

import contextvars
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")
DEPTH = 2


def prefetch(items: Iterable[T]) -> Iterator[T]:
    """The same items, made by another thread. They must not need a collective."""
    boxed = ([item] for item in items)
    context = contextvars.copy_context()  # which holds the progress bars

    def fetch() -> list[T]:
        return context.run(lambda: next(boxed, []))

    with ThreadPoolExecutor(1) as pool:
        coming = deque(pool.submit(fetch) for _ in range(DEPTH))
        try:
            while box := coming.popleft().result():
                coming.append(pool.submit(fetch))
                yield box[0]
        finally:
            pool.submit(boxed.close)


@contextmanager
def half_the_threads() -> Iterator[None]:
    """For two threads that both use torch, whose workers spin when they outnumber the cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // 2))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


R = TypeVar("R")
MAX_WORKERS = 8  # each holds a block in memory, and one thread must take all of their results


def map_ahead(work: Callable[[T], R], items: Iterable[T], cores: int) -> Iterator[tuple[T, R]]:
    """Each item with its result, in order. Only a few items are in memory at a time."""
    workers = min(cores, MAX_WORKERS)
    running: deque[tuple[T, Future[R]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            running.append((item, pool.submit(work, item)))
            if len(running) > workers:
                oldest, future = running.popleft()
                yield oldest, future.result()
        for item, future in running:
            yield item, future.result()
