"""Which split and which fold each used row is in, and where it stands in the store."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from lit_linreg.errors import InputError, counted
from lit_linreg.linalg.folds import DEFAULT_FOLDS
from lit_linreg.tables.split import Indices, Name, Split, shuffled, spans_of

# What `Segments.keyed` holds for a row. A training row has TRAIN plus the number of its part.
TEST, VAL, TRAIN = 0, 1, 2
STEP = 2**20  # rows at a time, so that no temporary is as long as the table


@dataclass(frozen=True)
class Segments:
    """Folds are made of parts of the training rows: one part each, and one more under `time`."""

    split: Split
    rows: int
    keyed: NDArray[Any] | None = None  # for each row, under a split by group or time

    @cached_property
    def spans(self) -> dict[Name, range]:
        if self.keyed is None:
            return self.split.spans(self.rows)
        test, val, *parts = self._counts
        return spans_of(train=sum(parts), val=val, test=test)

    @cached_property
    def parts(self) -> int:
        if self.keyed is not None:
            return len(self._counts) - TRAIN
        train = len(self.spans["train"])
        if self.split.folds > train:
            raise InputError(
                f"--data.folds {self.split.folds} needs as many training rows, and there are only "
                f"{counted(train, 'row')}."
            )
        return self.split.folds or min(DEFAULT_FOLDS, train)

    @cached_property
    def checksum(self) -> str:
        """Of which rows are held out, where that depends on more than their number."""
        if self.keyed is None:
            return ""
        digest = xxhash.xxh3_64()
        for start in range(0, self.rows, STEP):
            digest.update(np.minimum(self.keyed[start : start + STEP], TRAIN).astype(np.uint8).data)
        return digest.hexdigest()

    def members(self, row: Indices) -> dict[Name, Indices]:
        """Which of these rows are in each split that has any rows at all."""
        if self.keyed is None:
            return self.split.members(row, self.rows)
        codes = np.minimum(self.keyed[row], TRAIN)
        named: dict[Name, int] = {"train": TRAIN, "val": VAL, "test": TEST}
        return {n: np.flatnonzero(codes == code) for n, code in named.items() if self.spans[n]}

    def within(self, row: Indices, spans: Sequence[range]) -> list[Indices]:
        """Which of these rows are in each of `spans`: those of splits, or that of every row."""
        if len(spans[0]) == self.rows:
            return [np.arange(len(row))]
        members = self.members(row)
        by_span = {self.spans[name]: chosen for name, chosen in members.items()}
        return [by_span.get(span, row[:0]) for span in spans]

    def part_of(self, row: Indices) -> Indices:
        """Of training rows. Parts are sized as by scikit-learn's KFold."""
        if self.keyed is not None:
            return np.asarray(self.keyed[row], dtype=np.int64) - TRAIN
        place = row if self.split.order == "ordered" else self.split.places(row, self.rows)
        size, longer = divmod(len(self.spans["train"]), self.parts)
        return np.maximum(place // (size + 1), (place - longer) // size)

    def placer(self) -> Callable[[Indices], Indices]:
        """Gives the places in the store of all the rows, which it must get in their order."""
        if self.keyed is None:
            return lambda row: self.split.places(row, self.rows)
        placed = dict.fromkeys(self.spans, 0)

        def places(row: Indices) -> Indices:
            found = np.empty_like(row)
            for name, chosen in self.members(row).items():
                span = self.spans[name]
                within = placed[name] + np.arange(len(chosen))
                found[chosen] = span.start + shuffled(within, len(span), self.split.seed)
                placed[name] += len(chosen)
            return found

        return places

    @cached_property
    def _counts(self) -> list[int]:
        assert self.keyed is not None
        length = int(self.keyed.max()) + 1
        pieces = (self.keyed[start : start + STEP] for start in range(0, self.rows, STEP))
        counts: list[int] = np.sum([np.bincount(p, minlength=length) for p in pieces], 0).tolist()
        return counts
