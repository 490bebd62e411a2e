"""Where a fit's rows came from, so that one of them can be named as its user knows it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_linreg.errors import Note


@dataclass(frozen=True)
class RowMask:
    """Consecutive rows of the input, and which of them are used."""

    file: str
    first: int  # how many data rows of the file come before
    size: int
    used: int
    bits: str = ""  # one for each row, in hexadecimal; empty where every row is used

    @classmethod
    def of(cls, file: str, first: int, used: NDArray[np.bool_]) -> "RowMask":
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
    clusters: list[int] = field(default_factory=list)  # the codes of each way of clustering
    checksum: str = ""
    notes: list[Note] = field(default_factory=list)
    excluded: int = 0  # by --data.where; they are not among the dropped
    stretches: list[RowMask] = field(default_factory=list)  # of the whole input, in order
    held_out: str = ""  # a checksum of which rows are, under a split by group or time
    recipe: str = ""  # of computed rows, which processors round differently: their inputs' checksum

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Provenance":
        notes = [Note(**note) for note in saved["notes"]]
        stretches = [RowMask(**each) for each in saved["stretches"]]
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
