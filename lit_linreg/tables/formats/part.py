"""What every format provides."""

import datetime
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from lit_linreg.errors import InputError, Note
from lit_linreg.tables.names import Header, Names

CHUNK_CELLS = 2**21


class EmptyFileError(InputError):
    """There is not even a header. Among other files, such a one is passed over."""


class CellError(InputError):
    """A cell cannot be used."""

    row = 0  # in its chunk


def chunk_rows(width: int) -> int:
    return min(2**18, max(1024, CHUNK_CELLS // max(width, 1)))


def cell_text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16:
        return str(int(cell))
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell)


@dataclass(frozen=True)
class Layout:
    """What the user has said about how the files are laid out."""

    expected: Names = None  # names that show where the header is
    columns: Names = None
    separator: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    skip_rows: int | None = None
    escape: str | None = None
    numbers: Names = None  # where a file has both codes and their labels, these take the codes
    labels: Names = None  # and these take the labels
    for_model: bool = False  # `expected` is all that is needed, and `columns` may be the fit's
    keep_empty_rows: bool = False

    def __post_init__(self) -> None:
        if self.skip_rows is not None and self.skip_rows < 0:
            raise InputError(f"--data.skip_rows cannot be negative, as {self.skip_rows} is.")
        if self.escape is not None and len(self.escape) != 1:
            raise InputError("--data.escape takes one character, such as a backslash.")


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file."""

    file: str
    first: int  # how many data rows of the file come before
    size: int
    columns: dict[str, pa.Array]
    lines: Sequence[int] | None = None  # in the file or sheet, as an editor counts

    def where(self, row: int) -> str:
        line = "" if self.lines is None else f" (line {self.lines[row]})"
        return f"data row {self.first + row + 1}{line}"

    def refuse(self, name: str, row: int, why: str) -> CellError:
        cell = self.columns[name][row].as_py()
        shown = "" if cell is None else cell_text(cell)[:60]
        error = CellError(f"{self.file}, column '{name}', {self.where(row)}: '{shown}' {why}")
        error.row = row
        return error


# Takes the places of the columns by name, and a test of whether the next piece of the file is
# this rank's to read.
Read = Callable[[dict[str, int], Callable[[], bool]], Iterator[Chunk]]


@dataclass(frozen=True)
class Part:
    """One file of a table."""

    header: Header
    read: Read
    types: Sequence[pa.DataType] | None = None  # None where every cell must be parsed
    rows: int | None = None
    separator: str | None = None
    notes: list[Note] = field(default_factory=list)
