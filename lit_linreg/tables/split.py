"""The one shuffle, and the split that follows from it."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from lit_linreg.errors import InputError, counted

Order = Literal["random", "ordered", "group", "time"]
Name = Literal["train", "val", "test"]
Indices = NDArray[np.int64]
ROUNDS = 4
MOST_FOLDS = 10_000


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
        if not is_whole or not (self.folds == 0 or 2 <= self.folds <= MOST_FOLDS):
            raise InputError(f"--data.folds is 0, or from 2 to {MOST_FOLDS:,}, not {self.folds!r}.")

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
