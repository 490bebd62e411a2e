"""The one shuffle, and the split that follows from it.

Which split and which fold each used row is in, and where it stands in the store.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
import xxhash
from numpy.typing import NDArray

from lit_linreg.engine.linalg.folds import DEFAULT_FOLDS
from lit_linreg.errors import InputError, counted

Order = Literal["random", "ordered", "group", "time"]
Name = Literal["train", "val", "test"]
Indices = NDArray[np.int64]
ROUNDS = 4
MAX_FOLDS = 10_000


@dataclass(frozen=True)
class Split:
    """The store holds the training rows first, then the validation rows, then the test rows."""

    test_fraction: float
    val_fraction: float
    order: Order
    seed: int
    folds: int = field(default=0, compare=False)  # they do not change which rows are held out

    def __post_init__(self) -> None:
        fractions = (self.test_fraction, self.val_fraction)
        if not (min(fractions) >= 0 and sum(fractions) < 1):
            raise InputError(
                "--data.test_fraction and --data.val_fraction must be at least 0, and together "
                f"less than 1, not {fractions[0]} and {fractions[1]}."
            )
        if self.order not in get_args(Order) or self.seed < 0:
            raise InputError(
                "--data.split is random, ordered, group or time, and --data.seed is from 0 up."
            )
        is_whole = isinstance(self.folds, int | np.integer)
        if not is_whole or not (self.folds == 0 or 2 <= self.folds <= MAX_FOLDS):
            raise InputError(f"--data.folds is 0, or from 2 to {MAX_FOLDS:,}, not {self.folds!r}.")

    @property
    def is_keyed(self) -> bool:
        """Whether a row's side depends on its value in a column."""
        return self.order in ("group", "time")

    @property
    def holds_out(self) -> bool:
        return bool(self.test_fraction or self.val_fraction or self.folds)

    def check_key(self, given: bool) -> None:
        if self.is_keyed and not given:
            raise InputError(f"--data.split {self.order} needs its column, in --data.split_by.")
        if given and not self.is_keyed:
            raise InputError("--data.split_by goes with --data.split group or --data.split time.")
        if given and not self.holds_out:
            raise InputError(
                f"--data.split {self.order} has nothing to split. Set --data.test_fraction or "
                "--data.folds."
            )

    def spans(self, rows: int) -> dict[Name, range]:
        test, val = (math.ceil(round(rows * f, 6)) for f in (self.test_fraction, self.val_fraction))
        train = rows - test - val
        if train < 1:
            raise InputError(
                f"With {counted(rows, 'row')}, none is left to train on. Lower "
                "--data.test_fraction and --data.val_fraction."
            )
        return spans_of(train, val, test)

    def places(self, row: Indices, rows: int) -> Indices:
        """Where these rows of the input, out of `rows`, stand in the store, if there is no key."""
        if self.order == "random":
            return shuffled(row, rows, self.seed)
        train, places = len(self.spans(rows)["train"]), row.copy()
        places[row < train] = shuffled(row[row < train], train, self.seed)
        return places

    def members(self, row: Indices, rows: int) -> dict[Name, Indices]:
        """Which of these rows are in each split that has any rows at all."""
        spans = {name: span for name, span in self.spans(rows).items() if span}
        if len(spans) == 1:
            return {"train": np.arange(len(row))}
        places = self.places(row, rows) if self.order == "random" else row
        return {
            name: np.flatnonzero((places >= span.start) & (places < span.stop))
            for name, span in spans.items()
        }


def spans_of(train: int, val: int, test: int) -> dict[Name, range]:
    return {
        "train": range(train),
        "val": range(train, train + val),
        "test": range(train + val, train + val + test),
    }


def shuffled(row: Indices, rows: int, seed: int) -> Indices:
    """A seeded permutation of range(rows) that needs no table, so any stretch can be had alone.

    An odd multiple and a folding of the high bits each permute the integers of some width.
    Values that land past the end go round again.
    """
    bits = max(4, (rows - 1).bit_length())
    word = np.uint32 if bits <= 32 else np.uint64  # the same low bits, in half the time
    mask, half = word(2**bits - 1), word(bits // 2)
    keys = np.random.SeedSequence(seed).generate_state(2 * ROUNDS, np.uint64).astype(word)

    def mixed(values: NDArray[Any]) -> NDArray[Any]:
        for factor, term in keys.reshape(ROUNDS, 2):
            values *= factor | word(1)
            values += term
            values &= mask
            values ^= values >> half
        return values

    places = mixed(row.astype(word))
    outside = np.flatnonzero(places >= rows)
    while len(outside):
        places[outside] = again = mixed(places[outside])
        outside = outside[again >= rows]
    return places.astype(np.int64)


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
