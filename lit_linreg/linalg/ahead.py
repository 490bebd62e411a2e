"""Making the next blocks on another core while this one is in use."""

import contextvars
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")
DEPTH = 2


def read_ahead(items: Iterable[T]) -> Iterator[T]:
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
