"""Dividing rows into training, validation and test rows, and the training rows into folds.

A `Split` holds the user's options, and a `Partition` is those options applied to particular rows.
The random and the ordered split need only the number of rows. The splits by group and by time need
a key for each row, and are made in `split_by.py`.

A partition also gives each row its *place* in the store. The store holds the training rows first,
in shuffled order, then the validation rows and then the test rows. A *span* is the range of places
that one of those three takes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
import xxhash
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Indices
from lit_linreg.engine.linalg.folds import DEFAULT_FOLDS
from lit_linreg.errors import InputError, Note, counted

Order = Literal["random", "ordered", "group", "time"]
SplitName = Literal["train", "val", "test"]

MAX_FOLDS = 10_000
SHUFFLE_ROUNDS = 4
# Long arrays are processed this many entries at a time, to keep the temporaries small.
BLOCK_LENGTH = 2**20

# The values in `KeyedPartition.codes`. A training row has TRAIN plus the number of its
# cross-validation part.
TEST = 0
VAL = 1
TRAIN = 2


@dataclass(frozen=True)
class Split:
    """The options that say how to split the rows. Checkpoints store them by field name.

    Attributes:
        test_fraction: The share of the rows held out to score the fit.
        val_fraction: The share of the rows held out for validation.
        order: Which rows are held out: random ones, the last ones, whole groups or the latest ones.
        seed: The seed of the random choices and of the shuffle.
        folds: The number of cross-validation folds, or 0 for none. Comparisons ignore it, because
            it does not change which rows are held out.
    """

    test_fraction: float
    val_fraction: float
    order: Order
    seed: int
    folds: int = field(default=0, compare=False)

    def __post_init__(self) -> None:
        fractions = (self.test_fraction, self.val_fraction)
        if not (min(fractions) >= 0 and sum(fractions) < 1):
            raise InputError(
                "--data.test_fraction and --data.val_fraction must be at least 0, and together "
                f"less than 1, not {fractions[0]} and {fractions[1]}."
            )
        if self.order not in get_args(Order) or self.seed < 0:
            raise InputError(
                "--data.split must be random, ordered, group or time, and --data.seed must be 0 or "
                "more."
            )
        is_whole = isinstance(self.folds, int | np.integer)
        if not is_whole or not (self.folds == 0 or 2 <= self.folds <= MAX_FOLDS):
            raise InputError(
                f"--data.folds must be 0, or from 2 to {MAX_FOLDS:,}, not {self.folds!r}."
            )

    @property
    def is_keyed(self) -> bool:
        """Whether the split needs a key for each row, which is its group or its time."""
        return self.order in ("group", "time")

    @property
    def holds_out(self) -> bool:
        """Whether any rows are held out, for testing, validation or cross-validation."""
        return bool(self.test_fraction or self.val_fraction or self.folds)

    def spans(self, rows: int) -> dict[SplitName, range]:
        """Divide `range(rows)` into training, validation and test ranges, by the fractions.

        The held-out counts are rounded up, and `InputError` is raised if no training row is left. A
        split by group or time only comes near these sizes, because it keeps equal keys together.
        """
        # Rounding to six decimals first keeps a product like 7.000000000000001 from becoming 8.
        test = math.ceil(round(rows * self.test_fraction, 6))
        val = math.ceil(round(rows * self.val_fraction, 6))
        train = rows - test - val
        if train < 1:
            raise InputError(
                f"With {counted(rows, 'row')}, none is left to train on. Lower "
                "--data.test_fraction and --data.val_fraction."
            )
        return _consecutive_spans(train=train, val=val, test=test)


@dataclass(frozen=True)
class Partition(ABC):
    """The split, the fold and the place in the store of every used row.

    Methods take an array `row` of row numbers, which count the used rows from 0 in the order of
    the input. A table can therefore be split one chunk at a time.

    For cross-validation the training rows are divided into *parts*. Each fold is scored on one
    part. A split by time has one part more than it has folds, as the earliest part only trains.

    Attributes:
        split: The options.
        rows: The number of used rows.
        notes: What to tell the user about the column of keys, if there is one.
    """

    split: Split
    rows: int
    notes: Sequence[Note] = field(default=(), kw_only=True)

    @property
    @abstractmethod
    def spans(self) -> dict[SplitName, range]:
        """The places in the store of the training, validation and test rows."""

    @property
    @abstractmethod
    def parts(self) -> int:
        """The number of parts into which cross-validation divides the training rows.

        Without `--data.folds` there are still parts, with which a penalty's alpha can be chosen.
        """

    @property
    @abstractmethod
    def checksum(self) -> str:
        """A checksum of which rows are held out, or "" if `split` and `rows` determine that."""

    @abstractmethod
    def members(self, row: Indices) -> dict[SplitName, Indices]:
        """Return the indices into `row` of each split's rows.

        A split is omitted only if it has no rows in the whole partition.
        """

    @abstractmethod
    def part_of(self, row: Indices) -> Indices:
        """Return the cross-validation part, from 0, of each of these training rows."""

    @abstractmethod
    def placer(self) -> Callable[[Indices], Indices]:
        """Return a function from row numbers to places in the store.

        The function may keep count, so it must be given every row once, in the order of the input.
        """

    @abstractmethod
    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays that a cache must keep for `restore_partition`, by name."""

    def within(self, row: Indices, spans: Sequence[range]) -> list[Indices]:
        """Return the indices into `row` of the rows of each span.

        `spans` holds either some of the ranges in `self.spans`, or one range of all the rows.
        """
        if len(spans[0]) == self.rows:
            return [np.arange(len(row))]
        by_span = {self.spans[name]: indices for name, indices in self.members(row).items()}
        return [by_span.get(span, row[:0]) for span in spans]


@dataclass(frozen=True)
class PositionalPartition(Partition):
    """A random or ordered split. It stores no arrays, as a row's number determines its split."""

    @cached_property
    def spans(self) -> dict[SplitName, range]:
        return self.split.spans(self.rows)

    @cached_property
    def parts(self) -> int:
        train = len(self.spans["train"])
        if self.split.folds > train:
            raise InputError(
                f"--data.folds {self.split.folds} needs at least one training row for each fold, "
                f"but the training set has only {counted(train, 'row')}."
            )
        return self.split.folds or min(DEFAULT_FOLDS, train)

    @property
    def checksum(self) -> str:
        return ""

    def places(self, row: Indices) -> Indices:
        """Return the place of each row in the store.

        A random split shuffles all the rows. An ordered split shuffles only the training rows.
        """
        if self.split.order == "random":
            return shuffled(row, self.rows, self.split.seed)
        train = len(self.spans["train"])
        places = row.copy()
        places[row < train] = shuffled(row[row < train], train, self.split.seed)
        return places

    def members(self, row: Indices) -> dict[SplitName, Indices]:
        spans = {name: span for name, span in self.spans.items() if span}
        if len(spans) == 1:
            return {"train": np.arange(len(row))}
        places = self.places(row) if self.split.order == "random" else row
        return {
            name: np.flatnonzero((places >= span.start) & (places < span.stop))
            for name, span in spans.items()
        }

    def part_of(self, row: Indices) -> Indices:
        # The parts are consecutive runs of the input if the split is ordered, and else of the
        # store. As in scikit-learn's KFold, the first few are one row longer than the others.
        position = row if self.split.order == "ordered" else self.places(row)
        size, longer_parts = divmod(len(self.spans["train"]), self.parts)
        return np.maximum(position // (size + 1), (position - longer_parts) // size)

    def placer(self) -> Callable[[Indices], Indices]:
        return self.places

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        return {}


@dataclass(frozen=True)
class KeyedPartition(Partition):
    """A split by group or by time, which stores one small integer for each row.

    Attributes:
        codes: For each row, `TEST`, `VAL`, or `TRAIN` plus its cross-validation part.
    """

    codes: NDArray[Any]

    @cached_property
    def spans(self) -> dict[SplitName, range]:
        sizes = self._rows_by_code
        return _consecutive_spans(train=sum(sizes[TRAIN:]), val=sizes[VAL], test=sizes[TEST])

    @property
    def parts(self) -> int:
        return len(self._rows_by_code) - TRAIN

    @cached_property
    def checksum(self) -> str:
        digest = xxhash.xxh3_64()
        for block in self._code_blocks():
            digest.update(np.minimum(block, TRAIN).astype(np.uint8).data)
        return digest.hexdigest()

    def members(self, row: Indices) -> dict[SplitName, Indices]:
        codes = np.minimum(self.codes[row], TRAIN)
        code_of: dict[SplitName, int] = {"train": TRAIN, "val": VAL, "test": TEST}
        return {
            name: np.flatnonzero(codes == code)
            for name, code in code_of.items()
            if self.spans[name]
        }

    def part_of(self, row: Indices) -> Indices:
        return np.asarray(self.codes[row], dtype=np.int64) - TRAIN

    def placer(self) -> Callable[[Indices], Indices]:
        rows_placed = dict.fromkeys(self.spans, 0)

        def place(row: Indices) -> Indices:
            places = np.empty_like(row)
            for name, indices in self.members(row).items():
                span = self.spans[name]
                number_in_split = rows_placed[name] + np.arange(len(indices))
                places[indices] = span.start + shuffled(number_in_split, len(span), self.split.seed)
                rows_placed[name] += len(indices)
            return places

        return place

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        return {"keyed": self.codes}

    @cached_property
    def _rows_by_code(self) -> list[int]:
        length = int(self.codes.max()) + 1
        counts = [np.bincount(block, minlength=length) for block in self._code_blocks()]
        totals: list[int] = np.sum(counts, axis=0).tolist()
        return totals

    def _code_blocks(self) -> list[NDArray[Any]]:
        starts = range(0, self.rows, BLOCK_LENGTH)
        return [self.codes[start : start + BLOCK_LENGTH] for start in starts]


def restore_partition(split: Split, rows: int, arrays: Mapping[str, NDArray[Any]]) -> Partition:
    """Rebuild a partition from cached `arrays`, which include those of `Partition.to_arrays`."""
    if split.is_keyed:
        return KeyedPartition(split, rows, codes=arrays["keyed"])
    return PositionalPartition(split, rows)


def shuffled(row: Indices, rows: int, seed: int) -> Indices:
    """Return where a seeded permutation of `range(rows)` sends each entry of `row`.

    The permutation is computed and not stored, so any chunk of a table can be shuffled by itself.
    Each round multiplies by an odd number, adds a constant, and XORs the high bits into the low
    ones. All three steps permute the integers below a power of two. A value that lands at `rows` or
    beyond is permuted again until it is in range, which is known as cycle walking.

    A saved model finds its held-out rows through this permutation, so it must never change.
    """
    bits = max(4, (rows - 1).bit_length())
    word = np.uint32 if bits <= 32 else np.uint64  # uint32 gives the same bits in half the time.
    mask = word(2**bits - 1)
    shift = word(bits // 2)
    keys = np.random.SeedSequence(seed).generate_state(2 * SHUFFLE_ROUNDS, np.uint64).astype(word)

    def permute(values: NDArray[Any]) -> NDArray[Any]:
        for factor, constant in keys.reshape(SHUFFLE_ROUNDS, 2):
            values *= factor | word(1)
            values += constant
            values &= mask
            values ^= values >> shift
        return values

    places = permute(row.astype(word))
    outside = np.flatnonzero(places >= rows)
    while len(outside):
        next_places = permute(places[outside])
        places[outside] = next_places
        outside = outside[next_places >= rows]
    return places.astype(np.int64)


def _consecutive_spans(train: int, val: int, test: int) -> dict[SplitName, range]:
    return {
        "train": range(train),
        "val": range(train, train + val),
        "test": range(train + val, train + val + test),
    }
