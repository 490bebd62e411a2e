"""The Gram matrix of the columns [x, y, 1], summed in one pass over the rows.

This is the fast way to the `Moments`, and it is where a large analytic fit spends its time. The
columns x and y are first shifted to near their means. Without the shift, a column with a large
offset, such as a date, would lose its digits when the matrix is centred.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.linalg.rows import Batch, Rows, block_rows
from lit_linreg.engine.linalg.threads import blas_threads, map_on_threads

SAMPLE_ROWS = 1024  # A shift is the mean of about this many rows.
MAX_ENTRIES_IN_PROGRESS = 2**27  # The threads' blocks and products take at most 1 GB together.


@dataclass(frozen=True)
class ShiftedGram:
    """The matrix A'A, where each row of A is sqrt(weight) * [x - shift, y - shift, 1].

    Here `weight` is the row's sample weight, and `rows` is the number of rows in A.

    The column of ones makes the last row of the matrix hold the weighted sums of the shifted
    columns, and its last entry the sum of the weights.
    """

    rows: int
    shift: Tensor  # (p + k,)
    matrix: Tensor  # (p + k + 1, p + k + 1)


def shifted_gram(rows: Rows, begun: Iterable[Batch] | None = None) -> ShiftedGram:
    """Sum the Gram matrix of all the rows in one pass. Every rank must call this.

    All blocks and ranks use the same shift, so their matrices are merged by plain addition.
    `begun` has all the blocks of a pass that the caller has started, to use in place of a new one.
    """
    blocks = iter(rows if begun is None else begun)
    first = next(blocks, None)
    shift = _common_shift(rows, first if rows.sample is None else rows.sample)
    matrix = rows.zeros(len(shift) + 1, len(shift) + 1)
    count = 0
    all_blocks = chain([] if first is None else [first], blocks)
    for size, part in block_grams(zip(all_blocks, repeat(shift.to(matrix.device))), rows):
        matrix += part
        count += size
    count = sum(rows.ranks.collect(count))
    return ShiftedGram(rows=count, shift=shift, matrix=rows.ranks.sum(matrix))


def block_grams(
    blocks: Iterable[tuple[Batch, Tensor]], source: Rows
) -> Iterator[tuple[int, Tensor]]:
    """Yield the row count and the shifted Gram matrix of each (block, shift) pair, in order.

    `source` is where the blocks come from. It gives the device and the number of columns, and is
    not read.
    """
    if source.ranks.device.type == "cpu":
        return _grams_on_threads(blocks, width=source.terms + source.targets)
    return _grams_on_device(blocks)


def augmented(block: Batch, shift: Tensor) -> Tensor:
    """Return the matrix sqrt(weight) * [x - shift, y - shift, 1], shaped (n, p + k + 1)."""
    columns = torch.cat([block.x, block.y, block.y.new_ones(len(block.y), 1)], dim=1)
    columns[:, :-1] -= shift
    return columns if block.weight is None else columns.mul_(block.weight.sqrt()[:, None])


def rough_mean(block: Batch) -> Tensor:
    """Return the unweighted mean (p + k,) of [x, y] over a sample of the block's rows.

    It is computed about the first row, so a constant column gets exactly its own value.
    """
    stride = max(1, len(block.x) // SAMPLE_ROWS)
    sample = block.take(slice(None, None, stride))
    values = torch.cat([sample.x, sample.y], dim=1)
    return values[0] + (values - values[0]).mean(0)


def _common_shift(rows: Rows, block: Batch | None) -> Tensor:
    """Average the rough means of one block from each rank. A rank may have no rows."""
    total = rows.zeros(rows.terms + rows.targets + 1)  # The last entry counts the ranks with rows.
    if block is not None and len(block.x):
        total[:-1] = rough_mean(block)
        total[-1] = 1
    total = rows.ranks.sum(total)
    return total[:-1] / total[-1].clamp(min=1)


def _grams_on_device(blocks: Iterable[tuple[Batch, Tensor]]) -> Iterator[tuple[int, Tensor]]:
    for block, shift in blocks:
        columns = augmented(block, shift)
        yield len(columns), columns.T @ columns


def _grams_on_threads(
    blocks: Iterable[tuple[Batch, Tensor]], width: int
) -> Iterator[tuple[int, Tensor]]:
    """Give each core a block of its own, because BLAS divides a tall, thin product poorly."""
    cores = torch.get_num_threads()
    entries_per_worker = width * (block_rows(width) + width)
    workers = max(1, min(cores, MAX_ENTRIES_IN_PROGRESS // entries_per_worker))
    with blas_threads(max(1, cores // workers)):
        yield from map_on_threads(lambda pair: _gram_by_numpy(*pair), blocks, workers)


@np.errstate(all="ignore")  # The caller checks that the sum is finite.
def _gram_by_numpy(block: Batch, shift: Tensor) -> tuple[int, Tensor]:
    """Return the block's row count and its shifted Gram matrix, computed on the CPU.

    NumPy notices that `a.T @ a` is symmetric and computes half of it, while torch computes all of
    it. A narrow block is taken in slices that stay in the processor's cache.
    """
    x = block.x.numpy()
    y = block.y.numpy()
    offsets = shift.numpy()
    n, p = x.shape
    k = y.shape[1]
    is_narrow = p <= 256
    is_row_major = x.strides[1] == x.itemsize
    step = max(1024 if is_row_major else 4096, 2**16 // max(p, 1)) if is_narrow else n

    x_buffer = np.empty_like(x[:step])
    y_buffer = np.ones((k + 1, min(n, step)))  # It holds [y, 1], transposed.
    x_shift = np.broadcast_to(offsets[:p], x_buffer.shape)
    if is_narrow and is_row_major:
        # With a full copy, NumPy subtracts in one long loop and not in a short one for each row.
        x_shift = x_shift.copy()

    gram = np.zeros((p + k + 1, p + k + 1))
    for start in range(0, n, step):
        rows = slice(start, start + step)
        size = min(step, n - start)
        xs = np.subtract(x[rows], x_shift[:size], out=x_buffer[:size])  # (size, p)
        ys = y_buffer[:, :size]  # (k + 1, size)
        np.subtract(y[rows].T, offsets[p:, None], out=ys[:k])
        if block.weight is not None:
            ys[k] = np.sqrt(block.weight.numpy()[rows])
            xs *= ys[k, :, None]
            ys[:k] *= ys[k]
        gram[:p, :p] += xs.T @ xs
        vectors = ys[:, None] if k < 4 else ys  # BLAS is faster with a few vectors one at a time.
        gram[p:, :p] += (vectors @ xs).reshape(k + 1, p)
        gram[p:, p:] += (vectors @ ys.T).reshape(k + 1, k + 1)
    gram[:p, p:] = gram[p:, :p].T
    return n, torch.from_numpy(gram)
