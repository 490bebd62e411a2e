"""The interface that the reader of every file format implements, and the options it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from lit_linreg.engine.tables.readers.chunk import Chunk
from lit_linreg.engine.tables.readers.header import Header, Names
from lit_linreg.errors import InputError, Note

# Called once before each piece of a file, this returns whether the piece is this rank's to read.
IsMyTurn = Callable[[], bool]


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
        columns: The names of all the columns in order, for a file that has no header.
        separator: The separator of a text file. If it is None, it is detected.
        encoding: The encoding of a text file.
        sheet: The sheet of a workbook. If it is None, the one with the expected names is read.
        skip_rows: The number of lines above the header. If it is None, the header is searched for.
        escape: The character that escapes a quote or a separator in a text file.
        numbers: Columns to read as codes, where a Stata, SPSS or SAS file also has their labels.
        labels: Columns to read as labels in such a file, even if some codes have no label.
        for_model: Whether the table is read for a fitted model. Only the `expected` columns are
            needed then, and `columns` and `skip_rows` may describe the training file instead.
        keep_empty_rows: Whether a row of empty cells counts as a row, so that predictions line up
            with the input.
    """

    expected: Names = None
    columns: Names = None
    separator: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    skip_rows: int | None = None
    escape: str | None = None
    numbers: Names = None
    labels: Names = None
    for_model: bool = False
    keep_empty_rows: bool = False

    def __post_init__(self) -> None:
        if self.skip_rows is not None and self.skip_rows < 0:
            raise InputError(f"--data.skip_rows cannot be negative, as {self.skip_rows} is.")
        if self.escape is not None and len(self.escape) != 1:
            raise InputError("--data.escape takes one character, such as a backslash.")


class EmptyFileError(InputError):
    """A file does not even have a header. If the table has other files, this one is skipped."""
