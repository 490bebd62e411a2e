"""The folds of a cross-validation: which rows are in each, and the moments of each.

The training rows are divided into disjoint parts. A fold holds out one part for scoring and trains
on others. `FoldAssignment` says which part a row is in. `measure_folds` sums every part in one
pass and merges those sums into `FoldMoments`, so more folds take no more passes.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor

from lit_linreg.engine.linalg.gram import ShiftedGram, block_grams, rough_mean
from lit_linreg.engine.linalg.moments import (
    QR_ROWS,
    FactorSums,
    GramSums,
    Moments,
    PartialMoments,
    UnusableRowsError,
    measure_moments,
)
from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.rows import Batch, Rows, join

Sums = TypeVar("Sums", bound=PartialMoments)

DEFAULT_FOLDS = 5  # An alpha is chosen on this many folds if the user has asked for none.
MAX_ENTRIES = 2**28  # The matrices of all the parts may take 2 GB together.
MAX_WAITING_ENTRIES = 2**24  # Short blocks that wait to be joined may take 128 MB together.


@dataclass(frozen=True)
class FoldAssignment:
    """The rule that assigns each training row to one of the parts that folds are made of.

    Attributes:
        parts: The number of parts.
        part_of: A function from row numbers (`Batch.row`) to part numbers, both on the CPU.
        order: The kind of split that the parts follow, such as "random" or "time".
        asked: Whether the user asked for cross-validation. If not, the folds only choose an alpha.
    """

    parts: int
    part_of: Callable[[Tensor], Tensor]
    order: str
    asked: bool

    @property
    def forward(self) -> bool:
        """Whether each fold trains only on earlier parts, as a time series requires."""
        return self.order == "time"

    def blocks_by_part(self, rows: Rows) -> Iterator[tuple[int, Batch]]:
        """Make one pass over `rows`, yielding (part, block) for blocks that lie in one part."""
        for block in rows:
            assert block.row is not None
            part = self.part_of(block.row.cpu())
            # Random folds are contiguous in the shuffled store, so their blocks need no sorting.
            by_part = None
            if (part.diff() < 0).any():
                by_part = torch.from_numpy(part.to(torch.int16).numpy().argsort(kind="stable"))
                part = part[by_part]
                by_part = by_part.to(block.x.device)
            present, sizes = part.unique_consecutive(return_counts=True)
            start = 0
            for number, size in zip(present.tolist(), sizes.tolist(), strict=True):
                run = slice(start, start + size)
                yield number, block.take(run if by_part is None else by_part[run])
                start += size

    def rows_in(self, rows: Rows, parts: list[int]) -> Rows:
        """Return those of `rows` that lie in the given parts."""
        wanted = set(parts)

        def read() -> Iterator[Batch]:
            return (block for part, block in self.blocks_by_part(rows) if part in wanted)

        return replace(rows, read=read)


@dataclass(frozen=True)
class FoldMoments:
    """The moments from which every fold of a cross-validation can be fitted and scored.

    Attributes:
        parts: The moments of each part of the training rows.
        forward: Whether each fold trains only on earlier parts, as a time series requires.
        training: The moments of each fold's training rows, in the order of `splits`. It is empty
            for `interleaved` folds.
        whole: The moments of all the parts together. It is None for `interleaved` folds, and
            unless the parts were summed as Gram matrices that keep enough digits.
        recoded: The moments to score a part on in place of its own, by the part's number. A part
            has them if it holds a level that its fold's training rows lack.
    """

    parts: list[Moments]
    forward: bool = False
    training: list[Moments] = field(default_factory=list)
    whole: Moments | None = None
    recoded: dict[int, Moments] = field(default_factory=dict)

    @classmethod
    def interleaved(cls, rows: Rows, count: int) -> "FoldMoments":
        """Measure `count` parts, with row i in part i mod `count`. Every rank must call this.

        This is for rows with no `FoldAssignment`: a user's loader, or the arrays of `solve`. Each
        part is measured in passes of its own, and an empty part is left out.
        """
        parts = []
        for part in range(count):
            part_rows = replace(rows, read=partial(_interleaved_blocks, rows, count, part))
            try:
                parts.append(measure_moments(part_rows))
            except UnusableRowsError:
                continue
        return cls(parts)

    def moments_to_score(self, part: int) -> Moments:
        """Return the moments on which the fold that holds out `part` is scored."""
        return self.recoded.get(part, self.parts[part])

    def splits(self) -> list[tuple[list[int], int]]:
        """Return, for each fold, the parts that it trains on and the part that it is scored on."""
        parts = range(len(self.parts))
        if self.forward:
            return [(list(range(held_out)), held_out) for held_out in parts[1:]]
        return [([part for part in parts if part != held_out], held_out) for held_out in parts]


def measure_folds(rows: Rows, assignment: FoldAssignment, careful: bool) -> FoldMoments:
    """Compute the moments of every part and of every fold's training rows.

    One pass sums a Gram matrix for each part. If that would cost any fold too many digits, a
    second pass uses QR. With `careful`, QR is used from the start. Every rank must call this.
    """
    by_grams = None if careful else _folds_by_grams(rows, assignment)
    return by_grams or _folds_by_qr(rows, assignment)


def _folds_by_grams(rows: Rows, assignment: FoldAssignment) -> FoldMoments | None:
    """Measure the folds by Gram matrices, or return None if any fold would lose too many digits."""
    parts = _merge_across_ranks(_sum_grams(rows, assignment), assignment.parts, rows.ranks)
    training = []
    for sums in _training_sums(parts, assignment.forward):
        moments = sums.accurate_moments(rows.terms)
        if moments is None:
            return None
        training.append(moments)
    return FoldMoments(
        parts=[part.moments(rows.terms) for part in parts],
        forward=assignment.forward,
        training=training,
        whole=reduce(_merge, parts).accurate_moments(rows.terms),
    )


def _folds_by_qr(rows: Rows, assignment: FoldAssignment) -> FoldMoments:
    parts = _merge_across_ranks(_sum_factors(rows, assignment), assignment.parts, rows.ranks)
    return FoldMoments(
        parts=[part.moments(rows.terms) for part in parts],
        forward=assignment.forward,
        training=[sums.moments(rows.terms) for sums in _training_sums(parts, assignment.forward)],
    )


def _sum_grams(rows: Rows, assignment: FoldAssignment) -> dict[int, GramSums]:
    """Return the Gram sums of this rank's rows by part, each shifted by its first block's mean."""
    shifts: dict[int, Tensor] = {}
    parts_in_progress: deque[int] = deque()  # `block_grams` takes blocks ahead of its results.

    def shifted_blocks() -> Iterator[tuple[Batch, Tensor]]:
        for part, block in _join_short_blocks(assignment.blocks_by_part(rows)):
            if part not in shifts:
                shifts[part] = rough_mean(block)
            parts_in_progress.append(part)
            yield block, shifts[part]

    counts: dict[int, int] = {}
    matrices: dict[int, Tensor] = {}
    for size, matrix in block_grams(shifted_blocks(), rows):
        part = parts_in_progress.popleft()
        if part in matrices:
            counts[part] += size
            matrices[part] += matrix
        else:
            counts[part] = size
            matrices[part] = matrix
    return {
        part: GramSums.of(ShiftedGram(rows=counts[part], shift=shifts[part], matrix=matrix))
        for part, matrix in matrices.items()
    }


def _join_short_blocks(blocks: Iterator[tuple[int, Batch]]) -> Iterator[tuple[int, Batch]]:
    """Join each part's blocks until they are as tall as wide, and so worth a Gram matrix.

    Shorter blocks are yielded at the end, and when more than `MAX_WAITING_ENTRIES` values wait.
    """
    waiting: dict[int, list[Batch]] = {}
    waiting_entries = 0
    for part, block in blocks:
        waiting.setdefault(part, []).append(block)
        waiting_entries += block.x.numel()
        is_tall = sum(len(each.x) for each in waiting[part]) >= block.x.shape[1]
        if is_tall or waiting_entries > MAX_WAITING_ENTRIES:
            joined = join(waiting.pop(part))
            waiting_entries -= joined.x.numel()
            yield part, joined
    for part, left_over in waiting.items():
        yield part, join(left_over)


def _sum_factors(rows: Rows, assignment: FoldAssignment) -> dict[int, FactorSums]:
    """Factor this rank's rows of each part by QR."""
    totals: dict[int, FactorSums] = {}
    for part, block in assignment.blocks_by_part(rows):
        for start in range(0, len(block.x), QR_ROWS):
            sums = FactorSums.of(block.take(slice(start, start + QR_ROWS)))
            totals[part] = totals[part].merge(sums) if part in totals else sums
    return totals


def _merge_across_ranks(own: dict[int, Sums], parts: int, ranks: Ranks) -> list[Sums]:
    """Return each part's sums over all ranks. This rank's, `own`, is emptied to save memory."""
    merged = []
    for part in range(parts):
        shares = ranks.collect(own.pop(part, None))
        merged.append(reduce(_merge, [share for share in shares if share is not None]))
    return merged


def _training_sums(parts: list[Sums], forward: bool) -> Iterator[Sums]:
    """Yield the sums of each fold's training rows, from running sums taken from both ends.

    The held-out part is never subtracted from a total, so an outlier in it costs no digits.
    """
    prefixes = accumulate(parts[:-1], _merge)
    if forward or len(parts) < 2:
        yield from prefixes
        return
    suffixes = list(accumulate(reversed(parts[1:]), _merge))
    yield suffixes.pop()
    for prefix in prefixes:
        yield prefix.merge(suffixes.pop()) if suffixes else prefix


def _merge(first: Sums, second: Sums) -> Sums:
    return first.merge(second)


def _interleaved_blocks(rows: Rows, count: int, part: int) -> Iterator[Batch]:
    """Yield the rows whose number is `part` modulo `count`.

    Rows that have no `Batch.row` are numbered in the order in which this rank reads them.
    """
    seen = 0
    for block in rows:
        if block.row is None:
            yield block.take(slice((part - seen) % count, None, count))
        else:
            yield block.take(block.row % count == part)
        seen += len(block.x)
