"""What every format provides."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from lit_linreg.errors import InputError
from lit_linreg.tables.names import Header, Names

CHUNK_CELLS = 2**22


@dataclass(frozen=True)
class Layout:
    """What the user has said about how the files are laid out."""

    expected: Names = None  # names that show where the header is
    columns: Names = None
    separator: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    keep_empty_rows: bool = False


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

    def refuse(self, name: str, row: int, why: str) -> InputError:
        cell = self.columns[name][row].as_py()
        shown = "" if cell is None else str(cell)[:60]
        return InputError(f"{self.file}, column '{name}', {self.where(row)}: '{shown}' {why}")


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
