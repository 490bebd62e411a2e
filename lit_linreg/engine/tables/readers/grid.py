"""Finding a table in a grid of cells, which is what a text file or a sheet holds.

Titles and comments may stand above the header, and rows need not all have the same width.
`guess_header` finds the header. `DataRows` then checks the rows below it one at a time, to catch
mistakes that would otherwise lose rows or shift cells without a sign. Every row of a sheet is
checked in that way, and so is text that is too irregular for Arrow's parser.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from lit_linreg.engine.tables.readers.chunk import Chunk, EmptyFileError, Layout, cell_text
from lit_linreg.engine.tables.readers.header import header_key, name_list, tidy
from lit_linreg.errors import InputError, Note, counted

# The header is searched for in this many lines at the top of a file.
SEARCH_LINES = 200
# Names that wrap inside their cells can make a header this many lines tall.
MAX_HEADER_LINES = 4
# As a separator, this stands for any run of spaces and tabs.
SPACES = " "

COMMENT = re.compile(r"\s*#(?:[\s#]|$)")
NUMERIC = re.compile(r"[-+]?(?=.*\d)[\d.,]+([eE][-+]?\d+)?")
_NOT_A_NAME = re.compile(r"\W*(\d.*)?|n/?an?|null|none", re.IGNORECASE)

# The cells of one chunk. There are fewer than in other chunks, because Python's strings are large.
GRID_CHUNK_CELLS = 2**19

_NUMBER_OR_MISSING = re.compile(r"[\W\d_]*(e[-+]?\d+)?|na|nan|n/a|null|none", re.IGNORECASE)


class GridRow(NamedTuple):
    """A row of a text file or a sheet. It may be data, a header, a title or a comment.

    Attributes:
        line: The line on which the row starts, counted from 1 as an editor does.
        cells: The row's cells. In a sheet they may be numbers or dates as well as text.
        texts: The lines of text that the row was parsed from. A sheet has none.
    """

    line: int
    cells: list[Any]
    texts: Sequence[str] = ()

    @property
    def last_line(self) -> int:
        """The line on which the row ends. It is later than `line` if a quoted cell spans lines."""
        return self.line + max(len(self.texts), 1) - 1

    @property
    def looks_like_comment(self) -> bool:
        """Whether the row is text that starts with "# " or "##", or is one cell starting with #.

        A leading # is not enough, because rows of data may start with `#N/A` or `#1`.
        """
        if not self.texts:
            return False
        is_lone_cell = len(self.cells) == 1 and self.texts[0].startswith("#")
        return is_lone_cell or bool(COMMENT.match(self.texts[0]))


@dataclass(frozen=True)
class HeaderGuess:
    """A guess at a grid's column names and at the line where its data start.

    Attributes:
        names: The column names.
        header: The row that the names came from, or None if they came from --data.columns.
        lines_above: The number of lines above the data, including the header.
        rows: The first rows of data.
        names_found: How many of the expected names the header has. It is 1 for --data.columns.
        problem: Why the file cannot be read this way, as the rest of a sentence that starts with
            the file's name. It is empty if there is no problem.
        rows_skipped: The number of rows above the data that were ignored, if --data.columns gives
            the names and the user did not ask to skip them. The user is told if there are any.
    """

    names: list[str]
    header: GridRow | None
    lines_above: int
    rows: list[GridRow]
    names_found: int
    problem: str = ""
    rows_skipped: int = 0

    @property
    def agreement(self) -> float:
        """The fraction of the first data rows that have as many cells as the header."""
        agreeing = sum(len(row.cells) == len(self.names) for row in self.rows)
        return agreeing / len(self.rows) if self.rows else 1

    def notes(self, file: str) -> list[Note]:
        """Return a note that says where the data start, if any rows above them were ignored."""
        if not self.rows_skipped:
            return []
        message = (
            f"The data rows of {file} are read from line {self.lines_above + 1}, because the lines "
            "above look like a title or header. To change that, use --data.skip_rows."
        )
        return [Note("lines_skipped", message)]


def guess_header(
    grid: Iterable[GridRow], layout: Layout, separator: str | None = None
) -> HeaderGuess | None:
    """Return the best guess at the header in a grid's first rows, or None if they are all blank.

    A guess that cannot be used carries a `problem` and does not raise, so that the caller can
    compare the guesses of several separators or sheets. `separator` is None for a sheet.
    """
    rows = [
        row._replace(cells=[tidy(cell_text(cell)) for cell in row.cells])
        for row in grid
        if not is_blank(row.cells)
    ]
    if not rows:
        return None
    uncommented = [row for row in rows if not row.looks_like_comment] or rows
    from_file = _header_from_file(rows, _usual_width(uncommented), layout, separator)
    if layout.columns is None:
        return from_file

    given = [tidy(name) for name in name_list(layout.columns)]
    if layout.skip_rows is not None:
        guess = _header_from_option(uncommented, given, layout)
        # A model's --data.skip_rows may come from its training file, so the user is told of it.
        return replace(guess, rows_skipped=layout.skip_rows if layout.for_model else 0)

    # The file may have a header of its own although --data.columns was given.
    file_keys = list(map(header_key, from_file.names))
    needed = name_list(layout.expected, from_file.names) if layout.for_model else given
    moved = [
        name
        for position, name in enumerate(given)
        if header_key(name) in file_keys
        and file_keys[position : position + 1] != [header_key(name)]
    ]
    has_header = from_file.names_found > 0
    if has_header and moved and not layout.for_model and not _has_number(from_file.names):
        problem = (
            f"has '{moved[0]}' on line {from_file.lines_above}, but at a different position than "
            "in --data.columns. To choose columns, use --data.features. To rename them, add "
            f"--data.skip_rows {from_file.lines_above}."
        )
        return replace(from_file, problem=problem)
    if has_header and set(map(header_key, needed)) <= set(file_keys):
        return from_file
    return _header_from_option(uncommented, given, layout)


def accepted(file: str, guess: HeaderGuess | None) -> HeaderGuess:
    """Return `guess` if `file` can be read with it. Otherwise raise the reason as an error."""
    if guess is None:
        raise EmptyFileError(f"{file} is empty.")
    if guess.problem:
        raise InputError(f"{file} {guess.problem}")
    return guess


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
        """Check the next rows of the file, and yield them as chunks.

        Comments and blank rows are skipped, but `layout.keep_empty_rows` keeps rows of empty cells.
        """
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
        """Raise if a row lacks a cell for a named column, or has data beyond the header's cells.

        Under empty cells at the end of the header, data are refused only if they seem shifted.
        """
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


def is_blank(cells: Sequence[Any]) -> bool:
    """Return whether every cell is empty or holds only whitespace."""
    return all(isinstance(cell, str) and not cell.strip() for cell in cells)


def _header_from_file(
    rows: list[GridRow], usual_width: int, layout: Layout, separator: str | None
) -> HeaderGuess:
    """Guess that the header is the row with the most expected names.

    If no row has any, it is the first row that has the usual width and is not a title. With
    --data.skip_rows, it is simply the first row that is not a comment.
    """

    def names_found(row: GridRow) -> int:
        wanted = set(map(header_key, name_list(layout.expected, row.cells)))
        # A name such as "1" may well occur in a row of data by chance.
        could_be_data = not _count_words(row.cells) and row.line != rows[0].line
        if could_be_data and any(map(NUMERIC.fullmatch, wanted)):
            return 0
        return len(wanted & set(map(header_key, row.cells)))

    candidates = []
    for row, following in zip(rows, [*rows[1:], None], strict=True):
        if not row.looks_like_comment or (len(row.cells) == usual_width and separator != SPACES):
            candidates.append(row)
        elif separator == SPACES and (following is None or not following.looks_like_comment):
            # `numpy.savetxt` writes its header as the last comment above the data: "# a b y".
            without_hash = row._replace(cells=row.cells[-usual_width:])
            if len(row.cells) - usual_width in (0, 1) and names_found(without_hash):
                candidates.append(without_hash)
    candidates = candidates or rows
    most_filled = max(_count_filled(row.cells) for row in candidates)

    def plausibility(row: GridRow) -> tuple[int, ...]:
        found = names_found(row)
        is_fuller_than_a_title = 2 * _count_filled(row.cells) > most_filled
        words = _count_words(row.cells) if found else 0
        return (found, len(row.cells) == usual_width, is_fuller_than_a_title, words)

    header = max(candidates, key=plausibility) if layout.skip_rows is None else candidates[0]
    data = [row for row in candidates if row.line > header.line]
    names = list(header.cells)
    if data and re.fullmatch(r"# \S+", names[0]) and not _count_words(data[0].cells):
        names[0] = names[0].removeprefix("# ")
    if _has_row_names(data, len(names), separator):
        names.insert(0, "")
    found = names_found(header)
    return HeaderGuess(
        names=names,
        header=header,
        lines_above=header.last_line,
        rows=data,
        names_found=found,
        problem="" if found else _header_problem(header, names, candidates, layout),
    )


def _header_problem(header: GridRow, names: list[str], rows: list[GridRow], layout: Layout) -> str:
    """Return why a row that has none of the expected names cannot be the header, or else ""."""
    multiline = [row for row in rows if len(row.texts) > 1 and row.line <= header.line]
    if multiline and len(multiline[0].texts) > MAX_HEADER_LINES:
        return (
            f"has a quote on line {multiline[0].line} that is not closed there, and may hide the "
            "header. Remove it, or skip the lines above the header with --data.skip_rows."
        )
    if 2 * _count_words(names) > _count_filled(names):
        return ""
    problem = (
        f"seems to have no header: line {header.line} holds data ({', '.join(names[:4])}...). "
        f"Name its {counted(len(names), 'column')} in order with --data.columns a,b,c."
    )
    if layout.skip_rows is not None:
        problem += " Or check --data.skip_rows, which counts the lines above the header."
    return problem


def _has_row_names(rows: list[GridRow], header_width: int, separator: str | None) -> bool:
    """Return whether each row starts with a row name that has no cell in the header.

    R's `write.table` writes files like that.
    """
    if separator is None or any(len(row.cells) != header_width + 1 for row in rows):
        return False
    firsts = [row.cells[0] for row in rows]
    if len(set(firsts)) < len(firsts) or not any(row.cells[-1] for row in rows):
        return False
    if all(row.texts[0].startswith('"') for row in rows):
        return True
    if separator == ",":
        # An unquoted comma inside a number also gives a row one cell too many.
        return False
    is_numbered = firsts == [str(number + 1) for number in range(len(rows))]
    return is_numbered or _count_words(firsts) == len(firsts)


def _header_from_option(rows: list[GridRow], names: list[str], layout: Layout) -> HeaderGuess:
    """Use the `names` of --data.columns, and guess where the data start.

    They start at the first row that has a cell for each name and is neither a title nor a header.
    With --data.skip_rows, they start at the first of `rows`.
    """

    def fits(row: GridRow) -> bool:
        return len(row.cells) >= len(names) and not any(row.cells[len(names) :])

    def is_title(row: GridRow) -> bool:
        return 2 * _count_filled(row.cells) <= len(names) and not _has_number(row.cells)

    if 2 * sum(map(fits, rows)) < len(rows):
        found = counted(_usual_width(rows), "column")
        return HeaderGuess(
            names=rows[-1].cells,
            header=None,
            lines_above=0,
            rows=rows,
            names_found=0,
            problem=f"has {found}, but --data.columns names {len(names)}.",
        )
    data = rows
    if layout.skip_rows is None:
        start = next((at for at, row in enumerate(rows) if fits(row) and not is_title(row)), 0)
        data = rows[start:]
        if len(data) > 1 and _looks_like_header(data[0].cells, below=data[1].cells):
            data = data[1:]
    return HeaderGuess(
        names=names,
        header=None,
        lines_above=data[0].line - 1,
        rows=data,
        names_found=1,
        rows_skipped=len(rows) - len(data),
    )


def _looks_like_header(cells: list[str], below: list[str]) -> bool:
    """Return whether all the filled cells could be names, and one of them is above a number."""
    names = [cell for cell in cells if cell]
    pairs = zip(cells, below, strict=False)
    is_above_number = any(upper and NUMERIC.fullmatch(lower) for upper, lower in pairs)
    return is_above_number and not any(map(_NOT_A_NAME.fullmatch, names))


def _usual_width(rows: list[GridRow]) -> int:
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0]


def _count_filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _count_words(cells: list[str]) -> int:
    """Return how many cells are neither empty nor a number."""
    return sum(bool(cell) and not NUMERIC.fullmatch(cell) for cell in cells)


def _has_number(cells: list[str]) -> bool:
    return any(map(NUMERIC.fullmatch, cells))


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
    """Return a column as text, unless it is a sheet's column of only numbers or only durations."""
    try:
        return pa.array(cells, pa.string())
    except pa.ArrowException:  # Some cells of a sheet are not text.
        if all(type(cell) in (int, float) or cell == "" for cell in cells):
            return pa.array([None if cell == "" else float(cell) for cell in cells], pa.float64())
        if all(isinstance(cell, timedelta) or cell == "" for cell in cells):
            return pa.array([None if cell == "" else cell for cell in cells], pa.duration("us"))
        # Among other cells, a duration is written as the number of days that the sheet stores.
        days = (cell / timedelta(days=1) if isinstance(cell, timedelta) else cell for cell in cells)
        return pa.array([cell_text(cell) for cell in days], pa.string())
