"""A chunk of raw rows, as every reader yields them, and the error that points at one cell."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from lit_linreg.errors import InputError

# The number of cells that a chunk of a typed file aims for.
CHUNK_CELLS = 2**21


class CellError(InputError):
    """A cell cannot be used. `row` is the index of its row in its chunk."""

    row = 0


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
    """

    file: str
    first: int
    size: int
    columns: dict[str, pa.Array]
    lines: Sequence[int] | None = None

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


def chunk_rows(width: int) -> int:
    """Return how many rows a chunk should have if each row has `width` cells."""
    return min(2**18, max(1024, CHUNK_CELLS // max(width, 1)))


def cell_text(cell: Any) -> str:
    """Return a cell as text. A whole float loses its ".0", and a date is written in ISO 8601."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16:
        return str(int(cell))
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell)


# SHIM: use readers/header.py (fold is name_key, unnamed is is_unnamed) and readers/reader.py
def __getattr__(name: str) -> Any:
    import importlib

    if name.startswith("__"):
        raise AttributeError(name)
    home = importlib.import_module(f"{__package__}.{'reader' if name == 'Layout' else 'header'}")
    return getattr(home, {"fold": "name_key", "unnamed": "is_unnamed"}.get(name, name))
