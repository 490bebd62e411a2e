"""Checking the rows below a header one at a time, and collecting them into chunks.

Every row of a sheet comes through here, and so does text that is too irregular for Arrow's parser.
The checks catch mistakes that would otherwise lose rows or shift cells without a sign.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from lit_linreg.engine.tables.readers.chunk import Chunk, cell_text
from lit_linreg.engine.tables.readers.find_header import (
    NUMERIC,
    SPACES,
    GridRow,
    HeaderGuess,
    is_blank,
)
from lit_linreg.engine.tables.readers.reader import Layout
from lit_linreg.errors import InputError, counted

# The cells of one chunk. There are fewer than in other chunks, because Python's strings are large.
GRID_CHUNK_CELLS = 2**19

_NUMBER_OR_MISSING = re.compile(r"[\W\d_]*(e[-+]?\d+)?|na|nan|n/a|null|none", re.IGNORECASE)


class DataRows:
    """The state of one pass over the data rows of a text file or a sheet.

    Args:
        file: What messages call the file.
        guess: The file's header and its first rows of data.
        layout: The options for reading the file.
        positions: For each column to keep, its key in the chunks and its index in the header.
        separator: The separator of a text file, or None for a sheet.

    Attributes:
        width: The number of cells in the header.
        named_width: The number of cells up to the header's last name. Empty cells may follow it.
        pending_empty_lines: With `layout.keep_empty_rows`, the lines of the empty rows since the
            last row of data. They become rows if more data follow, and are otherwise dropped.
    """

    def __init__(
        self,
        file: str,
        guess: HeaderGuess,
        layout: Layout,
        positions: Mapping[str, int],
        separator: str | None,
    ) -> None:
        self._file = file
        self._layout = layout
        self._positions = positions
        self._separator = separator
        self._rows_so_far = 0
        self.width = len(guess.names)
        self.named_width = _last_filled(guess.names) or self.width
        self.pending_empty_lines: list[int] = []
        self._numeric_positions = _mostly_numeric_positions(guess.rows, self.named_width)
        if guess.header is not None:
            self.check_quotes(guess.header, is_header=True)

    def chunks(self, grid: Iterable[GridRow]) -> Iterator[Chunk]:
        """Check the next rows of the file, skip blank rows and comments, and yield the rest."""
        rows = self._checked_rows(grid)
        while batch := list(islice(rows, max(64, GRID_CHUNK_CELLS // self.width))):
            columns = list(zip(*(row.cells for row in batch), strict=False))
            arrays = {name: _to_array(columns[at]) for name, at in self._positions.items()}
            yield self.next_chunk(arrays, lines=[row.line for row in batch])

    def next_chunk(self, columns: dict[str, pa.Array], lines: Sequence[int]) -> Chunk:
        """Return `columns` as the file's next chunk. `lines` has the line number of each row."""
        chunk = Chunk(
            self._file, first=self._rows_so_far, size=len(lines), columns=columns, lines=lines
        )
        self._rows_so_far += len(lines)
        return chunk

    def check_quotes(self, row: GridRow, is_header: bool = False) -> None:
        """Raise if a stray quote seems to have joined several rows of the file into `row`.

        A quoted cell may span lines. But if two of those lines look like complete rows by
        themselves, with numbers in the numeric columns, then a quote was left open.
        """
        if len(row.texts) < 2:
            return
        first, *later = map(self._split_ignoring_open_quote, row.texts)
        # On the first line, the cell with the open quote may hold separators. The line is therefore
        # compared with the columns from its start and also from its end.
        first_is_row = len(first) >= self.named_width and (
            self._has_numbers_in_place(first)
            or self._has_numbers_in_place(first[-self.named_width :])
        )
        later_rows = sum(
            self._has_numbers_in_place(cells)
            for cells in later
            if len(cells) >= self.named_width and is_blank(cells[self.width :])
        )
        if (is_header or first_is_row) + later_rows > 1:
            raise self.open_quote_error(row)

    def open_quote_error(self, row: GridRow) -> InputError:
        """Return the error that says that a quote in `row` is never closed."""
        advice = 'Close or remove it; inside quotes, a quote is written "".'
        return self._error(row, f"a quote is not closed. {advice}")

    def _checked_rows(self, grid: Iterable[GridRow]) -> Iterator[GridRow]:
        """Yield the rows of data, each padded or cut to the width of the header."""
        empty_cells = [""] * self.width
        for row in grid:
            cells = row.cells
            if is_blank(cells):
                # ",," is a row of empty cells. A blank line is one only in a table of one column.
                if self._layout.keep_empty_rows and (len(cells) >= self.width or self.width == 1):
                    self.pending_empty_lines.append(row.line)
                continue
            if row.looks_like_comment and (len(cells) != self.width or self._separator == SPACES):
                continue
            self.check_quotes(row)
            if len(cells) != self.named_width:
                self._check_width(row)
            if len(cells) != self.width:
                row = row._replace(cells=[*cells, *empty_cells][: self.width])
            yield from (GridRow(line, empty_cells) for line in self.pending_empty_lines)
            self.pending_empty_lines = []
            yield row

    def _check_width(self, row: GridRow) -> None:
        """Raise if a row lacks a cell for a named column, or has data beyond the named columns."""
        cells = row.cells
        if len(cells) < self.named_width or not is_blank(cells[self.width :]):
            found = len(cells)
            expected = self.width
        elif self._separator is not None and self._is_shifted_right(cells):
            found = _last_filled([cell.strip() for cell in cells])
            expected = self.named_width
        else:
            return
        raise self._error(
            row,
            f"{counted(found, 'cell')} where the header has {expected} "
            f"('{str(cells[0])[:40]}'...). Remove the line if it is not data, put quotes around "
            "cells that hold the separator, or set --data.separator or --data.columns.",
        )

    def _is_shifted_right(self, cells: list[str]) -> bool:
        """Return whether an extra separator seems to have pushed data past the last named column.

        The header has empty cells there, under which a remark in the margin is harmless. The cell
        is taken for data if it is a number, or if a number has moved into a last column of words.
        """
        last_named = cells[self.named_width - 1].strip()
        beyond = cells[self.named_width].strip()
        last_column_has_words = self.named_width - 1 not in self._numeric_positions
        number_among_words = last_column_has_words and NUMERIC.fullmatch(last_named)
        return bool(beyond and (NUMERIC.fullmatch(beyond) or number_among_words))

    def _split_ignoring_open_quote(self, text: str) -> list[str]:
        """Split one line into cells, taking a quote that is not closed on it for plain text."""
        separator = "\\s" if self._separator == SPACES else re.escape(self._separator or "")
        quoted_cell = rf'(?<![^{separator}])"((?:[^"]|"")*+)"(?![^{separator}\r\n])'
        # A properly quoted cell loses its separators. "?" keeps an empty one from vanishing.
        text = re.sub(quoted_cell, lambda cell: re.sub(separator, "", cell[1]) or "?", text)
        return text.split(None if self._separator == SPACES else self._separator)

    def _has_numbers_in_place(self, cells: list[str]) -> bool:
        """Return whether the cell of every numeric column holds a number or is missing."""
        return all(
            _NUMBER_OR_MISSING.fullmatch(cells[position].strip(' "\r\n'))
            for position in self._numeric_positions
        )

    def _error(self, row: GridRow, why: str) -> InputError:
        if self._layout.escape is None and row.texts and '\\"' in row.texts[0]:
            why += " If a backslash escapes a quote here, say so with --data.escape '\\'."
        return InputError(f"{self._file}, line {row.line}: {why}")


def _last_filled(cells: Sequence[str]) -> int:
    """Return the number of cells up to and including the last one that is not empty."""
    return max((position + 1 for position, cell in enumerate(cells) if cell), default=0)


def _mostly_numeric_positions(rows: list[GridRow], width: int) -> list[int]:
    """Return which of the first `width` columns hold a number in most of the complete rows."""
    complete = [row.cells for row in rows if len(row.cells) >= width]
    columns = list(zip(*complete, strict=False))[:width]
    return [
        position
        for position, column in enumerate(columns)
        if 2 * sum(bool(NUMERIC.fullmatch(cell)) for cell in column) > len(column)
    ]


def _to_array(cells: Sequence[Any]) -> pa.Array:
    """Return a column as text, or as float64 if it is a sheet's column of nothing but numbers."""
    try:
        return pa.array(cells, pa.string())
    except pa.ArrowException:  # Some cells of a sheet are not text.
        if all(type(cell) in (int, float) or cell == "" for cell in cells):
            return pa.array([None if cell == "" else float(cell) for cell in cells], pa.float64())
        return pa.array([cell_text(cell) for cell in cells], pa.string())
