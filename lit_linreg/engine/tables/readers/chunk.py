"""What every file format provides: a `Reader`, which yields the file's rows as `Chunk`s."""

from __future__ import annotations

import datetime
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from lit_linreg.engine.linalg.rows import WIDE_BLOCK_ENTRIES
from lit_linreg.engine.tables.readers.header import Header, Names
from lit_linreg.errors import InputError, Note

# Called once before each piece of a file, this returns whether this rank should read it.
# A piece is a Parquet row group, or else one chunk.
IsMyTurn = Callable[[], bool]

# A chunk is identified by its file and by the number of the file's data rows that precede it.
ChunkKey = tuple[str, int]

# The number of cells that a chunk aims for, in formats other than CSV and Excel.
CHUNK_CELLS = 2**21


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file, as Arrow arrays whose cells have not been checked.

    Attributes:
        file: What messages call the file.
        first: The number of data rows of the file that come before this chunk.
        size: The number of rows.
        columns: The cells of the requested columns, by name.
        lines: The line on which each row starts, counted from 1 as an editor or a spreadsheet does.
            It is None for formats that have no lines.
        codes: For the columns that a Stata or SPSS file shows as labels or as months, the numbers
            that it stores for them.
        vectors: The requested columns of wide vectors, which are not among `columns`. Each is a
            float64 NumPy array or SciPy CSR array (rows, width). A missing vector has a NaN.
    """

    file: str
    first: int
    size: int
    columns: dict[str, pa.Array]
    lines: Sequence[int] | None = None
    codes: Mapping[str, pa.Array] = field(default_factory=dict)
    vectors: Mapping[str, Any] = field(default_factory=dict)

    def renamed(self, column: str, name: str) -> Chunk:
        """Return the same rows with only this column, under another name."""
        codes = {name: self.codes[column]} if column in self.codes else {}
        return replace(self, columns={name: self.columns[column]}, codes=codes)

    def describe_row(self, row: int) -> str:
        """Return where a row of this chunk is in its file, such as "data row 7 (line 9)"."""
        line = "" if self.lines is None else f" (line {self.lines[row]})"
        return f"data row {self.first + row + 1}{line}"

    def cell_error(self, name: str, row: int, why: str) -> CellError:
        """Return an error that gives a cell's file, column, row and content, followed by `why`."""
        cell = self.columns[name][row].as_py()
        shown = "" if cell is None else cell_text(cell)[:60]
        place = f"{self.file}, column '{name}', {self.describe_row(row)}"
        error = CellError(f"{place}: '{shown}' {why}")
        error.row = row
        return error


class Reader(ABC):
    """One file of a table. Its header is read on construction, and its rows on each pass.

    Attributes:
        header: The file's name and its column names.
        types: The Arrow type of each column. None for CSV and Excel, which declare no types.
        rows: The number of data rows. None for CSV and Excel, where it takes a pass to know.
        separator: The separator of a text file that has more than one column, or else None.
        notes: What the user should know about how the file is read.
    """

    def __init__(
        self,
        header: Header,
        *,
        types: Sequence[pa.DataType] | None = None,
        rows: int | None = None,
        separator: str | None = None,
        notes: Sequence[Note] = (),
    ) -> None:
        self.header = header
        self.types = types
        self.rows = rows
        self.separator = separator
        self.notes = notes

    @abstractmethod
    def chunks(self, positions: Mapping[str, int], is_my_turn: IsMyTurn) -> Iterator[Chunk]:
        """Yield the file's rows in order, as chunks.

        Args:
            positions: For each column to read, its key in the chunks and its index in the header.
            is_my_turn: Tells which pieces of the file to read. The readers of CSV and Excel ignore
                it and read everything, because they cannot jump to a row.
        """


@dataclass(frozen=True)
class Layout:
    """What the options, or a fitted model, say about how a table's files are laid out.

    Attributes:
        expected: Column names that the header should have. They help to find it.
        named: Other columns that options name. A long list is expanded if they, or the `expected`
            ones, include an entry of it.
        columns: The names of all the columns in order, for a file that has no header.
        separator: The separator of a text file. If it is None, it is detected.
        encoding: The encoding of a text file.
        sheet: The sheet of a workbook. If it is None, the one with the expected names is read.
        skip_rows: The number of lines above the header. If it is None, the header is searched for.
        escape: The character that escapes a quote or a separator in a text file.
        labels: Columns to read as labels in a Stata or SPSS file, even if some values have none.
        undated: Columns of months or quarters in a Stata file to read as the counts that it stores,
            and not as dates.
        for_model: Whether the table is read for a fitted model. Only the `expected` columns are
            needed then, and `columns` and `skip_rows` may describe the training file instead.
        keep_empty_rows: Whether a row of empty cells counts as a row, so that predictions line up
            with the input.
    """

    expected: Names = None
    named: Sequence[str] = ()
    columns: Names = None
    separator: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    skip_rows: int | None = None
    escape: str | None = None
    labels: Names = None
    undated: Names = None
    for_model: bool = False
    keep_empty_rows: bool = False

    def __post_init__(self) -> None:
        if self.skip_rows is not None and self.skip_rows < 0:
            raise InputError(f"--data.skip_rows must be 0 or more, not {self.skip_rows}.")
        if self.escape is not None and len(self.escape) != 1:
            raise InputError("--data.escape takes one character, such as a backslash.")


class CellError(InputError):
    """A cell cannot be used. `row` is the index of its row in its chunk."""

    row = 0


class EmptyFileError(InputError):
    """A file does not even have a header. If the table has other files, this one is skipped."""


def chunk_rows(width: int) -> int:
    """Return how many rows a chunk should have if each row has `width` cells."""
    width = max(width, 1)
    fewest = max(1, min(1024, WIDE_BLOCK_ENTRIES // width))
    return min(2**18, max(fewest, CHUNK_CELLS // width))


def cell_text(cell: Any) -> str:
    """Return a cell as text. A whole float loses its ".0", and a date is written in ISO 8601."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16:
        return str(int(cell))
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell)
