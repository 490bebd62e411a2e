"""What the data layer hands to the model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lit_linreg.errors import InputError, Note
from lit_linreg.linalg.effects.absorption import Absorption
from lit_linreg.linalg.effects.counting import Counts
from lit_linreg.linalg.folding import MOST_ENTRIES, Folding, measure_folds
from lit_linreg.linalg.folds import DEFAULT_FOLDS, Folds
from lit_linreg.linalg.moments import Moments, UnusableRowsError, is_small, measure_moments
from lit_linreg.linalg.rows import Block, Rows
from lit_linreg.terms.effects import Effects
from lit_linreg.terms.ids import Ids
from lit_linreg.terms.schema import Schema

Members = dict[str, slice | Tensor]  # the rows of a block that belong to each split


@dataclass(frozen=True)
class Stretch:
    """Consecutive rows of the input, and which of them are used."""

    file: str
    first: int  # how many data rows of the file come before
    size: int
    used: int
    bits: str = ""  # one for each row, in hexadecimal; empty where every row is used

    @classmethod
    def of(cls, file: str, first: int, used: NDArray[np.bool_]) -> "Stretch":
        bits = "" if used.all() else np.packbits(used).tobytes().hex()
        return cls(file, first, len(used), int(used.sum()), bits)

    def places(self) -> NDArray[np.int64]:
        """Of the used rows, from 0."""
        if not self.bits:
            return np.arange(self.size)
        return np.flatnonzero(np.unpackbits(np.frombuffer(bytes.fromhex(self.bits), np.uint8)))


@dataclass(frozen=True)
class Provenance:
    """Where the rows came from, and what became of them."""

    name: str
    rows: int = 0  # used, over all splits
    dropped: int = 0
    cluster_codes: int = 0
    checksum: str = ""
    notes: list[Note] = field(default_factory=list)
    excluded: int = 0  # by --data.where; they are not among the dropped
    stretches: list[Stretch] = field(default_factory=list)  # of the whole input, in order
    held_out: str = ""  # a checksum of which rows are, under a split by group or time
    second_cluster_codes: int = 0  # for two-way clusters

    @property
    def clusters(self) -> list[int]:
        """The number of codes for each way of clustering."""
        return [codes for codes in (self.cluster_codes, self.second_cluster_codes) if codes]

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Provenance":
        notes = [Note(**note) for note in saved["notes"]]
        stretches = [Stretch(**each) for each in saved.get("stretches", [])]
        return cls(**{**saved, "notes": notes, "stretches": stretches})

    def input_rows(self, row: NDArray[np.int64]) -> NDArray[np.int64]:
        """From places among the used rows, to the input's data rows: from 1, over all files."""
        if not self.stretches:
            return row + 1
        rows_before, used_before = self._starts
        inside = np.searchsorted(used_before, row, side="right") - 1
        found = np.empty_like(row)
        for place in np.unique(inside):
            chosen = inside == place
            within = self.stretches[place].places()[row[chosen] - used_before[place]]
            found[chosen] = rows_before[place] + within + 1
        return found

    def describe_row(self, row: int) -> str:
        """A used row as people find it: `row 17`, or among several files, `b.csv, row 3`."""
        number = int(self.input_rows(np.array([row]))[0])
        if len({each.file for each in self.stretches}) < 2:
            return f"row {number}"
        rows_before, _ = self._starts
        place = int(np.searchsorted(rows_before, number)) - 1
        stretch = self.stretches[place]
        return f"{stretch.file}, row {stretch.first + number - rows_before[place]}"

    @cached_property
    def _starts(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """How many rows come before each stretch, and how many used ones."""
        sizes = np.cumsum([0, *(each.size for each in self.stretches)])
        return sizes, np.cumsum([0, *(each.used for each in self.stretches)])


@dataclass(frozen=True)
class Absorbed:
    absorption: Absorption
    ids: list[Ids]  # for each column, those that have training rows


@dataclass(frozen=True)
class Prepared:
    """Data ready to fit."""

    schema: Schema
    provenance: Provenance
    train: Rows
    val: Rows | None
    test: Rows | None
    sizes: dict[str, int]  # rows in each split, over all ranks
    batch_size: int  # over all ranks
    steps: int  # in an epoch
    batch_rows: float  # in a typical batch, which the loss is divided by
    mixed: Callable[[], Iterable[tuple[Block, Members]]] | None = None  # all splits in one pass
    folding: Folding | None = None  # None for a user's loader
    absorbed: Absorbed | None = None  # all the rows are then what its effects leave of them

    def by_split(self) -> Iterable[tuple[Block, Members]]:
        """Every row once. A stream is read once, and not again for each split."""
        if self.mixed is not None:
            return self.mixed()
        splits = {"train": self.train, "val": self.val, "test": self.test}
        return ((block, {n: slice(None)}) for n, rows in splits.items() if rows for block in rows)

    @property
    def effect_counts(self) -> Counts | None:
        return None if self.absorbed is None else self.absorbed.absorption.counts

    def effects(self, weight: Tensor) -> Effects | None:
        """The best absorbed effects beside these weights (targets, terms)."""
        if self.absorbed is None:
            return None
        return Effects(
            self.schema.absorbed, self.absorbed.ids, self.absorbed.absorption.effects(weight)
        )

    @property
    def has_folds(self) -> bool:
        """Whether the user asked for them."""
        return self.folding is not None and self.folding.asked

    def folds(self) -> Folds:
        """Those that were asked for, or else a few of the same split. Every rank must call this."""
        return self._folds

    @cached_property
    def _folds(self) -> Folds:
        if self.folding is None:
            return Folds.interleaved(self.train, DEFAULT_FOLDS)
        parts = self.folding.parts
        if parts * (self.train.terms + self.train.targets) ** 2 > MOST_ENTRIES:
            raise InputError(
                f"The sums of {parts:,} folds of {self.train.terms:,} terms would take over 2 GB. "
                "Lower --data.folds."
            )
        return measure_folds(self.train, self.folding, careful=self._is_small)

    @property
    def _is_small(self) -> bool:
        return is_small(self.sizes["train"], self.train.terms + self.train.targets)

    @cached_property
    def moments(self) -> Moments:
        if self.absorbed is not None:
            return self.absorbed.absorption.moments
        if self.has_folds and not self._is_small and self._folds.whole is not None:
            return self._folds.whole  # which spares a pass
        try:
            return measure_moments(self.train)
        except UnusableRowsError as error:
            raise InputError(f"{self.provenance.name} cannot be fitted: {error}.") from None
