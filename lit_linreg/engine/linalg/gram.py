"""The fast pass: the weighted Gram matrix of the columns [x, y, 1], less a shift."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain, repeat

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from lit_linreg.engine.linalg.rows import Batch, Rows, block_rows

SAMPLE_ROWS = 1024
Gram = tuple[int, Tensor, Tensor]
Shifted = Iterable[tuple[Batch, Tensor]]


@dataclass(frozen=True)
class Summed:
    """A `Rows.read` whose Gram matrix is known. Rows derived from it have another, and lose it."""

    read: Callable[[], Iterable[Batch]]
    gram: Gram

    def __call__(self) -> Iterable[Batch]:
        return self.read()


def shifted_gram(rows: Rows) -> Gram:
    """The row count, a shift near the means (p + k,), and the Gram matrix about it.

    The shift is common to all blocks and ranks, so merging them is plain addition.
    """
    if isinstance(rows.read, Summed):
        return rows.read.gram
    blocks = iter(rows)
    first = next(blocks, None)
    shift = _rough_mean(rows, first)
    gram, count = rows.zeros(len(shift) + 1, len(shift) + 1), 0
    every = chain([] if first is None else [first], blocks)
    for size, part in block_grams(zip(every, repeat(shift.to(gram.device))), rows):
        gram += part
        count += size
    return sum(rows.ranks.collect(count)), shift, rows.ranks.sum(gram)


def block_grams(blocks: Shifted, like: Rows) -> Iterator[tuple[int, Tensor]]:
    """The size and the Gram matrix of each block about its shift, in order."""
    if like.ranks.device.type == "cpu":
        return _on_threads(blocks, width=like.terms + like.targets)
    return _on_device(blocks)


def augmented(block: Batch, shift: Tensor) -> Tensor:
    """sqrt(weight) * [x - shift, y - shift, 1], shaped (n, p + k + 1)."""
    columns = torch.cat([block.x, block.y, block.y.new_ones(len(block.y), 1)], dim=1)
    columns[:, :-1] -= shift
    return columns if block.weight is None else columns.mul_(block.weight.sqrt()[:, None])


def _rough_mean(rows: Rows, block: Batch | None) -> Tensor:
    total = rows.zeros(rows.terms + rows.targets + 1)
    if block is not None:
        sample = block.take(slice(None, None, max(1, len(block.x) // SAMPLE_ROWS)))
        values = torch.cat([sample.x, sample.y], dim=1)
        total[:-1] = values[0] + (values - values[0]).mean(0)  # exact for a constant column
        total[-1] = 1
    total = rows.ranks.sum(total)
    return total[:-1] / total[-1].clamp(min=1)


def _on_device(blocks: Shifted) -> Iterator[tuple[int, Tensor]]:
    for block, shift in blocks:
        columns = augmented(block, shift)
        yield len(columns), columns.T @ columns


def _on_threads(blocks: Shifted, width: int) -> Iterator[tuple[int, Tensor]]:
    """One block to a core: BLAS shares a tall, thin product among cores poorly.

    Results come back in order, so the sum does not depend on timing.
    """
    workers = max(1, min(torch.get_num_threads(), 2**27 // _block_entries(width)))
    running: deque[Future[tuple[int, Tensor]]] = deque()
    share = max(1, torch.get_num_threads() // workers)
    with _thread_pools().limit(limits=share, user_api="blas"), ThreadPoolExecutor(workers) as pool:
        for block, shift in blocks:
            running.append(pool.submit(_symmetric_product, block, shift))
            if len(running) > workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _block_entries(width: int) -> int:
    return width * (block_rows(width) + width)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """For many small NumPy products, whose threads would spend longer waiting for torch's."""
    with _thread_pools().limit(limits=1, user_api="blas"):
        yield


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@np.errstate(all="ignore")  # the caller checks that the sum is finite
def _symmetric_product(block: Batch, shift: Tensor) -> tuple[int, Tensor]:
    """NumPy computes half of a.T @ a where torch computes all. Slices stay in the cache."""
    x, y, centre = block.x.numpy(), block.y.numpy(), shift.numpy()
    (n, p), k = x.shape, y.shape[1]
    by_row = x.strides[1] == x.itemsize
    step = n if p > 256 else max(1024 if by_row else 4096, 2**16 // max(p, 1))
    left, right = np.empty_like(x[:step]), np.ones((k + 1, min(n, step)))
    x_shift = np.broadcast_to(centre[:p], left.shape)
    if p <= 256 and by_row:
        x_shift = x_shift.copy()  # one long loop in place of a short one for each row
    gram = np.zeros((p + k + 1, p + k + 1))
    for start in range(0, n, step):
        rows, size = slice(start, start + step), min(step, n - start)
        a, b = np.subtract(x[rows], x_shift[:size], out=left[:size]), right[:, :size]
        np.subtract(y[rows].T, centre[p:, None], out=b[:k])
        if block.weight is not None:
            b[k] = np.sqrt(block.weight.numpy()[rows])
            a *= b[k, :, None]
            b[:k] *= b[k]
        gram[:p, :p] += a.T @ a
        thin = b[:, None] if k < 4 else b  # BLAS is quicker with a few vectors one at a time
        gram[p:, :p] += (thin @ a).reshape(k + 1, p)
        gram[p:, p:] += (thin @ b.T).reshape(k + 1, k + 1)
    gram[:p, p:] = gram[p:, :p].T
    return n, torch.from_numpy(gram)
