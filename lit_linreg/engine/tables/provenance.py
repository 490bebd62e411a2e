"""The record of where a data set's rows came from, and of which of them are used.

It lets a checkpoint recognise its data, and lets a message name a row as the user would find it.
The cache stores `RowMask` and `Provenance` by the names of their fields.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lit_linreg.engine.tables.split import SplitName
from lit_linreg.errors import Note


@dataclass(frozen=True)
class RowMask:
    """A run of consecutive rows of the input, and which of them are used, that is, not left out.

    Attributes:
        file: The name of the file that holds the rows.
        first: The number of data rows that precede them in that file.
        size: The number of rows in the run.
        used: The number of those rows that are used.
        bits: One bit for each row, in hexadecimal, or "" if every row is used.
    """

    file: str
    first: int
    size: int
    used: int
    bits: str = ""

    @classmethod
    def of(cls, file: str, first: int, used: NDArray[np.bool_]) -> Self:
        """Build the mask from a boolean array that is true for each used row."""
        bits = "" if used.all() else np.packbits(used).tobytes().hex()
        return cls(file=file, first=first, size=len(used), used=int(used.sum()), bits=bits)

    def positions(self) -> NDArray[np.int64]:
        """Return the positions of the used rows within the run, counted from 0."""
        if not self.bits:
            return np.arange(self.size)
        return np.flatnonzero(np.unpackbits(np.frombuffer(bytes.fromhex(self.bits), np.uint8)))


@dataclass(frozen=True)
class Provenance:
    """Where a data set's rows came from, and what became of them.

    Attributes:
        name: The name of the data in messages and reports.
        rows: The number of used rows, over all splits.
        dropped: The number of rows left out for a missing value or a weight of zero.
        clusters: The number of cluster codes in each cluster column.
        checksum: A checksum of the values.
        notes: What to tell the user about the data.
        excluded: The number of rows that fail `--data.where`. They do not count as dropped.
        masks: The masks of the whole input, in order. If there are none, every row is used.
        held_out: Under a split by group or time, a checksum of which rows are held out.
        recipe: For synthetic rows, a checksum of the generator's inputs. It identifies the rows in
            place of `checksum`, because different CPUs round them differently.
        given: The provenance of the validation or test rows that have a table of their own. Their
            notes and their counts of rows left out are included in the fields above.
        periods: The number of distinct periods among the used rows, or 0 without `--data.time`.
    """

    name: str
    rows: int = 0
    dropped: int = 0
    clusters: list[int] = field(default_factory=list)
    checksum: str = ""
    notes: list[Note] = field(default_factory=list)
    excluded: int = 0
    masks: list[RowMask] = field(default_factory=list)
    held_out: str = ""
    recipe: str = ""
    given: "dict[SplitName, Provenance]" = field(default_factory=dict)
    periods: int = 0

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """Rebuild a provenance from the result of `dataclasses.asdict`."""
        notes = [Note(**note) for note in saved["notes"]]
        masks = [RowMask(**mask) for mask in saved["masks"]]
        return cls(**{**saved, "notes": notes, "masks": masks})

    def input_rows(self, row: NDArray[np.int64]) -> NDArray[np.int64]:
        """Convert numbers among the used rows, from 0, to numbers among the input's rows, from 1.

        If the input has several files, the count runs on from one file to the next.
        """
        if not self.masks:
            return row + 1
        mask_of_row = np.searchsorted(self._used_before, row, side="right") - 1
        numbers = np.empty_like(row)
        for index in np.unique(mask_of_row):
            in_mask = mask_of_row == index
            positions = self.masks[index].positions()[row[in_mask] - self._used_before[index]]
            numbers[in_mask] = self._rows_before[index] + positions + 1
        return numbers

    def describe_row(self, row: int) -> str:
        """Name a used row for a message: `row 17`, or with several files, `b.csv, row 3`."""
        number = int(self.input_rows(np.array([row]))[0])
        if len({mask.file for mask in self.masks}) < 2:
            return f"row {number}"
        index = int(np.searchsorted(self._rows_before, number)) - 1
        mask = self.masks[index]
        return f"{mask.file}, row {mask.first + number - self._rows_before[index]}"

    @cached_property
    def _rows_before(self) -> NDArray[np.int64]:
        """The number of input rows that precede each mask."""
        return np.cumsum([0, *(mask.size for mask in self.masks)])

    @cached_property
    def _used_before(self) -> NDArray[np.int64]:
        """The number of used rows that precede each mask."""
        return np.cumsum([0, *(mask.used for mask in self.masks)])
