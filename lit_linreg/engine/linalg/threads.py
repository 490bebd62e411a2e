"""Working ahead on other threads, and limiting the threads that torch and BLAS start.

Threads help here because Arrow, NumPy and torch release Python's global interpreter lock while
they compute. Results always come back in the order of the input, so no answer depends on timing,
and only a few items are in progress at once, so memory stays bounded.
"""

import contextvars
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice, repeat
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")

PREFETCH_DEPTH = 2
# More workers gain nothing: each holds an item in memory, and one thread takes all their results.
MAX_WORKERS = 8


def map_on_threads(work: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """Yield `work(item)` for each item, in order, computing up to `workers` of them at once.

    Unlike `Executor.map`, this takes only a few items from `items` ahead of the consumer. A lone
    item is not worth starting a thread for.
    """
    remaining = iter(items)
    leading = deque(islice(remaining, 2))
    if len(leading) < 2:
        yield from map(work, leading)
        return
    # Popping the leading items lets their memory go as soon as they have been worked on.
    popped = (leading.popleft() for _ in range(len(leading)))
    with ThreadPoolExecutor(workers) as pool:
        yield from _run_ahead(pool, work, chain(popped, remaining), depth=workers)


def map_ahead(work: Callable[[T], R], items: Iterable[T], cores: int) -> Iterator[tuple[T, R]]:
    """Yield `(item, work(item))` for each item, in order, using up to `cores` threads."""
    return map_on_threads(lambda item: (item, work(item)), items, workers=min(cores, MAX_WORKERS))


def prefetch(items: Iterable[T]) -> Iterator[T]:
    """Yield the same items, while a background thread produces the next few.

    Producing an item must not involve a collective operation among ranks, because its order
    relative to those of the main thread would not be defined.
    """
    # Each item travels in a list of one, so that an empty list can mark the end.
    boxed = ([item] for item in items)
    context = contextvars.copy_context()  # The progress bars live in a context variable.

    def fetch(_: None) -> list[T]:
        return context.run(lambda: next(boxed, []))

    with ThreadPoolExecutor(1) as pool:
        try:
            for box in _run_ahead(pool, fetch, repeat(None), depth=PREFETCH_DEPTH):
                if not box:
                    break
                yield box[0]
        finally:
            pool.submit(boxed.close)


def _run_ahead(
    pool: ThreadPoolExecutor, work: Callable[[T], R], items: Iterable[T], depth: int
) -> Iterator[R]:
    """Yield `work(item)` for each item, in order, with `depth` later items already submitted."""
    running: deque[Future[R]] = deque()
    for item in items:
        running.append(pool.submit(work, item))
        if len(running) > depth:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


@contextmanager
def half_the_threads() -> Iterator[None]:
    """Halve torch's thread count, for a time in which two Python threads both use torch.

    torch's workers spin while they wait, which wastes time when they outnumber the cores.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // 2))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """Limit BLAS, which computes NumPy's matrix products, to `count` threads.

    One thread is fastest for many small products, because more would spend longer waiting for
    torch's threads than working.
    """
    with _thread_pools().limit(limits=count, user_api="blas"):
        yield


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Keep torch's work on the calling thread, without affecting any other Python thread.

    Some operations wake torch's workers even for a tiny matrix. That takes milliseconds if BLAS's
    own workers are still spinning on the other cores.
    """
    torch.get_num_threads()  # A thread's first call sets its count, which would undo the limit.
    with _thread_pools().select(user_api="openmp").limit(limits=1):
        yield


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
