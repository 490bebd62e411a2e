"""What every format provides.

Column names, as users type them and as files spell them.
"""

import datetime
import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import pyarrow as pa

from lit_linreg.errors import InputError, Note, listing

Names = str | int | Sequence[str | int] | None
_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|rownames")


def tidy(text: str) -> str:
    """Without the differences that cannot be seen: outer and no-break spaces, Unicode forms."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip(" \t\r\n\0\ufeff\u200b")


def fold(name: str) -> str:
    return re.sub(r"[\s_]+", " ", tidy(name).casefold())


def header_key(name: str) -> str:
    """Folded, and without the # that NumPy puts before a header."""
    return re.sub(r"^# ?(?=\S)", "", fold(name))


def unnamed(name: str) -> bool:
    """The row index that R or pandas saved, or a column with no header."""
    return bool(_UNNAMED.fullmatch(name))


def name_list(names: Names, header: Sequence[str] = ()) -> list[str]:
    """`a`, `a,b`, `[a,b]` or a list. A name in `header` is whole, commas and brackets included."""
    if names is None:
        return []
    if isinstance(names, pd.Series) and pd.api.types.is_numeric_dtype(names):
        raise InputError("A table's options take the names of its columns, and not their values.")
    if not isinstance(names, str | int) and len(names) == 1:
        (names,) = names
    if isinstance(names, str | int):
        text = str(names).strip()
        if fold(text) in map(fold, header):
            return [text]
        inside = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        return [name.strip().strip("'\"") for name in inside.split(",") if name.strip()]
    return [str(name) for name in names]


class Header:
    """A file's column names. The exact spelling wins; failing that, case and spaces are ignored."""

    def __init__(
        self,
        file: str,
        names: Sequence[str],
        on_request: Collection[str] = (),
        lists: Mapping[str, list[str]] | None = None,
    ) -> None:
        self.file = file
        self.names = list(names)
        self.on_request = set(on_request)  # not features unless named, as a frame's index
        self.lists = dict(lists or {})  # the columns that each column of lists is spread over
        self._folded: dict[str, list[int]] = defaultdict(list)
        for place, name in enumerate(names):
            self._folded[header_key(name)].append(place)

    def matches(self, name: str) -> list[int]:
        alike = self._folded.get(header_key(name), [])
        exact = [place for place in alike if self.names[place] == tidy(name)]
        folded = [place for place in alike if fold(self.names[place]) == fold(name)]
        return exact or folded or alike

    def listed(self, names: Names) -> list[str]:
        """The names in an option. A column of lists stands for all of its entries."""
        lists = {fold(name): entries for name, entries in self.lists.items()}
        given = name_list(names, [*self.names, *self.lists])
        return [entry for name in given for entry in lists.get(fold(name), [name])]

    def places(self, name: str, purpose: str) -> list[int]:
        """Where `name` is, at least once. `purpose` says who asks, for the error."""
        if found := self.matches(name):
            return found
        near = difflib.get_close_matches(fold(name), list(self._folded), n=1)
        hint = f" Did you mean '{self.names[self._folded[near[0]][0]]}'?" if near else ""
        if len(self.names) == 1:
            hint += " It has one column only: see --data.separator."
        raise InputError(
            f"{self.file} has no column '{name}' ({purpose}).{hint} "
            f"Its columns: {listing(filter(None, self.names), 20)}."
        )

    def place(self, name: str, purpose: str) -> int:
        found = self.places(name, purpose)
        if len(found) > 1:
            raise InputError(
                f"{self.file}: the header '{name}' is repeated, in columns "
                f"{listing(str(place + 1) for place in found)}. Rename or delete all but one."
            )
        return found[0]

    def spelling(self, name: str, purpose: str) -> str:
        return self.names[self.place(name, purpose)]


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
