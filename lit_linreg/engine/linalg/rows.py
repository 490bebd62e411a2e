"""`Batch` and `Rows`: the form in which the solvers and the statistics see any data.

Whether the data is an array, a file larger than memory or a user's loader, it arrives as `Rows`,
which can be read from start to end any number of times, one `Batch` at a time. One such reading is
called a pass, and a batch within a pass is called a block.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_linreg.engine.linalg.products import keep_transpose, linear
from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.sparse import entries_of, is_sparse, join_rows, take_rows

EPSILON = torch.finfo(torch.float64).eps
# Up to this many terms, a fit keeps several (terms, terms) matrices, of 200 MB each at this size.
# A fit with more is *wide*. It only ever multiplies the rows by vectors, and they may be sparse.
MAX_DENSE_TERMS = 5000
WIDE_BLOCK_ENTRIES = 2**23  # A block of wide rows stores about this many values.
MAX_HELD_ENTRIES = 2**26  # `Rows.held` keeps this many values: 800 MB, or twice that with X'.
MIN_BLOCK_ROWS = 2048  # Shorter blocks are joined, because matrix products on them are slow.
CACHED_ENTRIES = 2**17  # This many float64 values (1 MB) fit in the processor's cache.


class Unseen(NamedTuple):
    """The terms of some sparse rows whose levels the training rows lack, as `amounts @ shares`.

    Such a level takes its column's average effect. A dense x has every level's share of the
    training rows in its place. That would fill in a sparse x, so it is kept apart, in two factors.

    Attributes:
        amounts: How much (n, u) each row takes of each average. For a plain column of labels, that
            is 1 if the row's level is unseen, and else 0.
        shares: The terms that each average is over, with their shares, as a sparse (u, p).
    """

    amounts: Tensor
    shares: Tensor

    def effects(self, weight: Tensor) -> Tensor:
        """Return what these terms add to the predictions (n, k), given the weights (k, p)."""
        return self.amounts @ linear(self.shares, weight)


class Batch(NamedTuple):
    """Some rows of encoded data: what a DataModule yields, and what a pass is made of.

    All the tensors have the same n rows. Every field after `y` is None unless the data has it.

    Attributes:
        x: The terms, which are the inputs of the linear layer, shaped (n, p), in float64. In a
            wide fit it may be a sparse CSR tensor, which `products.py` multiplies.
        y: The targets, shaped (n, k), in float64.
        weight: Each row's positive weight in the loss, shaped (n,). None means that all are 1.
        cluster: Each row's group for clustered standard errors, as a code from 0. It is shaped
            (n,), or (n, 2) for two-way clustering.
        row: Each row's position in the input, not counting dropped or excluded rows, shaped (n,).
        column: The raw values (n,) of the input column, if a formula reads only one column.
        levels: Each row's level code in each absorbed column, shaped (n, absorbed columns). It is
            present until the fixed effects have been subtracted.
        offset: What the fixed effects have subtracted from `y`, shaped (n, k).
        unseen: What a sparse `x` leaves out for levels that the training rows lack.
        period: Each row's period under `--data.time`, counted from 0, as int64 (n,). A gap in time
            is a number that is skipped.
        unit: The code from 0 of the series that each row belongs to, as int64 (n,). It comes with
            `period`, and no two rows have the same values of both.
    """

    x: Tensor
    y: Tensor
    weight: Tensor | None = None
    cluster: Tensor | None = None
    row: Tensor | None = None
    column: Tensor | None = None
    levels: Tensor | None = None
    offset: Tensor | None = None
    unseen: Unseen | None = None
    period: Tensor | None = None
    unit: Tensor | None = None

    def apply(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Return a batch in which `change` has been applied to every tensor that has its rows."""
        parts: list[Any] = [change(part) if isinstance(part, Tensor) else part for part in self]
        batch = Batch(*parts)
        if self.unseen is None:
            return batch
        return batch._replace(unseen=self.unseen._replace(amounts=change(self.unseen.amounts)))

    def take(self, rows: slice | Tensor) -> "Batch":
        """Return the rows that a slice, a boolean mask or a tensor of indices selects."""
        return self.apply(lambda part: select_rows(part, rows))

    def pieces(self) -> Iterator["Batch"]:
        """Yield the batch in slices whose temporary results fit in the processor's cache.

        A sparse batch, or one on a GPU, is yielded whole.
        """
        step = len(self.x) + 1
        if self.x.is_cpu and not is_sparse(self.x):
            fewest = 256 if self.x.shape[1] <= MAX_DENSE_TERMS else 16
            step = max(fewest, CACHED_ENTRIES // max(self.x.shape[1], 1))
        return (self.take(slice(start, start + step)) for start in range(0, len(self.x), step))

    def weighted(self, values: Tensor) -> Tensor:
        """Return `values` (n, any) with each row multiplied by that row's sample weight."""
        return values if self.weight is None else values * self.weight[:, None]


@dataclass(frozen=True)
class Rows:
    """A data set that can be read again and again, in blocks, without being held in memory.

    Each iteration is one pass. It cuts and joins the batches of `read` into blocks of an efficient
    size, except that sparse batches come as they are. With several ranks, a pass gives only this
    rank's share of the rows, which may be empty, so a sum over all the rows is written like this:

        total = rows.zeros(rows.terms)
        for block in rows:
            total += block.x.sum(0)
        total = rows.ranks.sum(total)

    Attributes:
        read: A function that starts a new pass and returns its batches, which may have any size.
        terms: The number p of columns in `Batch.x`.
        targets: The number k of columns in `Batch.y`.
        ranks: The processes that share the rows, and the device that the batches are on.
        sample: A batch of rows from all parts of the data, if a pass may give them sorted.
    """

    read: Callable[[], Iterable[Batch]]
    terms: int
    targets: int
    ranks: Ranks = field(default_factory=Ranks)
    sample: Batch | None = None

    def __iter__(self) -> Iterator[Batch]:
        most = block_rows(self.terms)
        waiting: list[Batch] = []
        waiting_rows = 0
        for batch in self.read():
            if is_sparse(batch.x):
                yield from [batch] if len(batch.x) else []
                continue
            for start in range(0, len(batch.x), most):
                waiting.append(batch.take(slice(start, start + most)))
                waiting_rows += len(waiting[-1].x)
                if waiting_rows >= min(most, MIN_BLOCK_ROWS):
                    yield join(waiting)
                    waiting = []
                    waiting_rows = 0
        if waiting:
            yield join(waiting)

    def pieces(self) -> Iterator[Batch]:
        """Make one pass in the cache-sized slices of `Batch.pieces`, for element-wise work."""
        return (piece for block in self for piece in block.pieces())

    def map(
        self, change: Callable[[Batch], Batch], terms: int, targets: int | None = None
    ) -> "Rows":
        """Return the rows that `change` makes of these, which have this many terms and targets."""
        return Rows(
            read=lambda: map(change, self.read()),
            terms=terms,
            targets=self.targets if targets is None else targets,
            ranks=self.ranks,
            sample=None if self.sample is None else change(self.sample),
        )

    def held(self) -> "Rows":
        """Return the same rows, whose blocks stay in memory after the first pass if they fit.

        That saves making them again for each of many passes. Rows that do not fit are streamed.
        """
        return replace(self, read=_Holder(self))

    def zeros(self, *shape: int) -> Tensor:
        """Return float64 zeros on the rows' device, to accumulate a sum in."""
        return zeros(*shape, device=self.ranks.device)


class _Holder:
    """Starts a pass over some rows, or replays the first whole pass if that was small enough."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._blocks: list[Batch] | None = None

    def __call__(self) -> Iterable[Batch]:
        return self._read_and_keep() if self._blocks is None else self._blocks

    def _read_and_keep(self) -> Iterator[Batch]:
        blocks = []
        entries = 0
        for block in self._rows:
            entries += entries_of(block.x)
            blocks.append(block)
            if entries > MAX_HELD_ENTRIES:
                blocks.clear()
            yield block
        if entries <= MAX_HELD_ENTRIES:
            self._blocks = blocks
            for block in blocks:
                keep_transpose(block.x)


def block_rows(width: int) -> int:
    """Return how many rows of `width` columns to put in one block.

    A block takes about 16 MB, or more if it would be too short for an efficient matrix product.
    """
    if width > MAX_DENSE_TERMS:
        return max(1, WIDE_BLOCK_ENTRIES // width)
    return max(2 * MIN_BLOCK_ROWS, 2**21 // max(width, 1))


def sparse_block_rows(entries_per_row: float) -> int:
    """Return how many sparse rows to put in one block, given their mean number of entries."""
    return max(1, int(WIDE_BLOCK_ENTRIES / max(entries_per_row, 8)))


def join(blocks: list[Batch]) -> Batch:
    """Concatenate batches that have the same fields. A single batch is not copied."""
    if len(blocks) == 1:
        return blocks[0]
    parts: list[Any] = [
        None if same[0] is None else _join(same) for same in zip(*blocks, strict=True)
    ]
    return Batch(*parts)


def zeros(*shape: int, device: torch.device | None = None) -> Tensor:
    """Return a float64 tensor of zeros."""
    return torch.zeros(shape, dtype=torch.float64, device=device)


def select_rows(part: Tensor, rows: slice | Tensor) -> Tensor:
    """Return the rows that a slice, a mask or indices select, in the layout of `part`."""
    if is_sparse(part):
        return take_rows(part, rows)
    if not isinstance(rows, Tensor) or rows.dtype != torch.int64:
        return part[rows]
    rows = rows.to(part.device)
    is_column_major = part.ndim == 2 and part.stride(0) == 1 and part.shape[1] > 1
    if is_column_major:
        # Data from files is stored by column. Gathering it row by row takes six times as long.
        return part.T.gather(1, rows.expand(part.shape[1], -1)).T
    return part.index_select(0, rows)


def _join(parts: tuple[Tensor, ...]) -> Tensor:
    return join_rows(parts) if is_sparse(parts[0]) else torch.cat(parts)
