"""Where a table starts in a grid of cells, as in a text file or a sheet, and its names.

The rows below a header, checked one at a time: those of a sheet, and irregular text.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from lit_linreg.engine.tables.readers.chunk import (
    Chunk,
    EmptyFileError,
    Layout,
    cell_text,
    header_key,
    name_list,
    tidy,
)
from lit_linreg.errors import InputError, Note, counted

TOP_LINES = 200  # the header is looked for among these
MAX_HEADER_LINES = 4  # of names that are wrapped in their cells
SPACES = " "  # as a separator, any run of spaces and tabs
COMMENT = re.compile(r"\s*#(?:[\s#]|$)")
NUMERIC = re.compile(r"[-+]?(?=.*\d)[\d.,]+([eE][-+]?\d+)?")
_NOT_A_NAME = re.compile(r"\W*(\d.*)?|n/?an?|null|none", re.IGNORECASE)


class Line(NamedTuple):
    """A row of the grid."""

    number: int  # where it starts, as an editor counts
    cells: list[Any]
    texts: Sequence[str] = ()  # in a text file, the lines that it was parsed from

    @property
    def end(self) -> int:
        return self.number + max(len(self.texts), 1) - 1

    @property
    def looks_like_comment(self) -> bool:
        """`#N/A` and `#1` start rows of data, so a # alone is not enough."""
        if not self.texts:
            return False
        lone_cell = len(self.cells) == 1 and self.texts[0].startswith("#")
        return lone_cell or bool(COMMENT.match(self.texts[0]))


@dataclass(frozen=True)
class HeaderGuess:
    """A guess at where the table starts."""

    names: list[str]
    header: Line | None  # None where the names are those of --data.columns
    above: int  # lines above the data
    rows: list[Line]  # the first rows of data
    found: int  # how many of the expected names it has
    problem: str = ""  # why the file cannot be read this way
    passed_over: int = 0  # titles and headers above the data, where --data.columns has the names

    @property
    def agreement(self) -> float:
        """The share of the rows that are as wide as the header."""
        alike = sum(len(row.cells) == len(self.names) for row in self.rows)
        return alike / len(self.rows) if self.rows else 1


def is_blank(cells: Sequence[Any]) -> bool:
    return all(isinstance(cell, str) and not cell.strip() for cell in cells)


def find_top(
    lines: Iterable[Line], layout: Layout, separator: str | None = None
) -> HeaderGuess | None:
    filled = [
        line._replace(cells=[tidy(cell_text(cell)) for cell in line.cells])
        for line in lines
        if not is_blank(line.cells)
    ]
    if not filled:
        return None
    uncommented = [line for line in filled if not line.looks_like_comment] or filled
    usual = Counter(len(line.cells) for line in uncommented).most_common(1)[0][0]
    own = _own_header(filled, usual, layout, separator)
    if layout.columns is None:
        return own
    given = [tidy(name) for name in name_list(layout.columns)]
    if layout.skip_rows is not None:
        top = _named_by_option(uncommented, given, layout)
        return replace(top, passed_over=layout.skip_rows if layout.for_model else 0)
    own_keys = list(map(header_key, own.names))
    needed = name_list(layout.expected, own.names) if layout.for_model else given
    moved = [
        name
        for place, name in enumerate(given)
        if header_key(name) in own_keys and own_keys[place : place + 1] != [header_key(name)]
    ]
    if own.found and moved and not layout.for_model and not _has_number(own.names):
        problem = (
            f"has '{moved[0]}' in another place on line {own.above} than --data.columns has. To "
            "choose columns, use --data.features; to rename them, add --data.skip_rows "
            f"{own.above}."
        )
        return replace(own, problem=problem)
    if own.found and set(map(header_key, needed)) <= set(own_keys):
        return own
    return _named_by_option(uncommented, given, layout)


def _words(names: list[str]) -> int:
    return sum(bool(name) and not NUMERIC.fullmatch(name) for name in names)


def _has_number(cells: list[str]) -> bool:
    return any(map(NUMERIC.fullmatch, cells))


def _own_header(
    filled: list[Line], usual: int, layout: Layout, separator: str | None
) -> HeaderGuess:
    """The line with the expected names; if there is none, the first that is as wide as most."""

    def found(line: Line) -> int:
        wanted = set(map(header_key, name_list(layout.expected, line.cells)))
        could_be_data = not _words(line.cells) and line.number != filled[0].number
        if could_be_data and any(map(NUMERIC.fullmatch, wanted)):
            return 0
        return len(wanted & set(map(header_key, line.cells)))

    lines = []
    for line, following in zip(filled, [*filled[1:], None], strict=True):
        if not line.looks_like_comment or (len(line.cells) == usual and separator != SPACES):
            lines.append(line)
        elif following is None or not following.looks_like_comment:  # where NumPy has its header
            bare = line._replace(cells=line.cells[-usual:])
            if len(line.cells) - usual in (0, 1) and separator == SPACES and found(bare):
                lines.append(bare)
    lines = lines or filled
    most = max(sum(map(bool, line.cells)) for line in lines)

    def merit(line: Line) -> tuple[int, ...]:
        names = found(line)
        full = 2 * sum(map(bool, line.cells)) > most  # a title fills few cells
        return (names, len(line.cells) == usual, full, _words(line.cells) if names else 0)

    header = max(lines, key=merit) if layout.skip_rows is None else lines[0]
    rows = [line for line in lines if line.number > header.number]
    names = list(header.cells)
    if rows and re.fullmatch(r"# \S+", names[0]) and not _words(rows[0].cells):
        names[0] = names[0].removeprefix("# ")
    if _has_row_names(rows, len(names), separator):
        names.insert(0, "")
    top = HeaderGuess(names, header, header.end, rows, found(header))
    quoted = [line for line in lines if len(line.texts) > 1 and line.number <= header.number]
    if quoted and not top.found and len(quoted[0].texts) > MAX_HEADER_LINES:
        problem = (
            f"has a quote on line {quoted[0].number} that is not closed there, and may hide the "
            "header. Remove it, or pass over the lines above the header with --data.skip_rows."
        )
        return replace(top, problem=problem)
    if top.found or 2 * _words(names) > sum(map(bool, names)):
        return top
    problem = (
        f"seems to have no header: line {header.number} holds data ({', '.join(names[:4])}...). "
        f"Name its {counted(len(names), 'column')} in order with --data.columns a,b,c."
    )
    if layout.skip_rows is not None:
        problem += " Or check --data.skip_rows, which counts the lines above the header."
    return replace(top, problem=problem)


def _has_row_names(rows: list[Line], width: int, separator: str | None) -> bool:
    """R's write.table starts each row with its name, and gives that column no header cell."""
    if separator is None or any(len(row.cells) != width + 1 for row in rows):
        return False
    firsts = [row.cells[0] for row in rows]
    if len(set(firsts)) < len(firsts) or not any(row.cells[-1] for row in rows):
        return False
    if all(row.texts[0].startswith('"') for row in rows):
        return True
    if separator == ",":  # a comma inside a number makes such rows too
        return False
    numbered = firsts == [str(number + 1) for number in range(len(rows))]
    return numbered or _words(firsts) == len(firsts)


def _named_by_option(lines: list[Line], names: list[str], layout: Layout) -> HeaderGuess:
    """The data start at the first line that fits the names and is no title or header."""

    def fits(line: Line) -> bool:
        return len(line.cells) >= len(names) and not any(line.cells[len(names) :])

    def is_title(line: Line) -> bool:
        return 2 * sum(map(bool, line.cells)) <= len(names) and not _has_number(line.cells)

    if 2 * sum(map(fits, lines)) < len(lines):
        usual = Counter(len(line.cells) for line in lines).most_common(1)[0][0]
        problem = f"has {counted(usual, 'column')}, but --data.columns names {len(names)}."
        return HeaderGuess(lines[-1].cells, None, 0, lines, found=0, problem=problem)
    rows = lines
    if layout.skip_rows is None:
        start = next((n for n, line in enumerate(lines) if fits(line) and not is_title(line)), 0)
        rows = lines[start:]
        if len(rows) > 1 and _is_header(rows[0].cells, rows[1].cells):
            rows = rows[1:]
    return HeaderGuess(
        names, None, rows[0].number - 1, rows, found=1, passed_over=len(lines) - len(rows)
    )


def _is_header(cells: list[str], below: list[str]) -> bool:
    """Whether there are only names here, and one stands above a number."""
    names = [cell for cell in cells if cell]
    above_number = any(cell and NUMERIC.fullmatch(n) for cell, n in zip(cells, below, strict=False))
    return above_number and not any(map(_NOT_A_NAME.fullmatch, names))


CHUNK_CELLS = 2**19  # Python strings are large
ESCAPE_ADVICE = "If a backslash escapes a quote here, say so with --data.escape '\\'."
_NO_WORD = re.compile(r"[\W\d_]*(e[-+]?\d+)?|na|nan|n/a|null|none", re.IGNORECASE)


def checked_top(file: str, top: HeaderGuess | None) -> HeaderGuess:
    if top is None:
        raise EmptyFileError(f"{file} is empty.")
    if top.problem:
        raise InputError(f"{file} {top.problem}")
    return top


def top_notes(file: str, top: HeaderGuess) -> list[Note]:
    if not top.passed_over:
        return []
    message = (
        f"The data of {file} are taken to start on line {top.above + 1}, below a title or header; "
        "--data.skip_rows overrides that."
    )
    return [Note("lines_skipped", message)]


class Body:
    """One pass over the rows of a file, which makes chunks of the columns at `places`."""

    def __init__(
        self,
        file: str,
        top: HeaderGuess,
        layout: Layout,
        places: dict[str, int],
        separator: str | None,
    ) -> None:
        self._file = file
        self._layout = layout
        self._places = places
        self._separator = separator  # None for a sheet
        self.width = len(top.names)
        self.named = max((n + 1 for n, name in enumerate(top.names) if name), default=self.width)
        self._rows_made = 0
        self.held_back: list[int] = []  # empty rows, which at the end of the file are not rows
        rows = [row.cells for row in top.rows if len(row.cells) >= self.named]
        self._numeric = [
            place
            for place, column in enumerate(list(zip(*rows, strict=False))[: self.named])
            if 2 * sum(bool(NUMERIC.fullmatch(cell)) for cell in column) > len(column)
        ]
        if top.header is not None:
            self.refuse_swallowed_rows(top.header, is_header=True)

    def chunk(self, columns: dict[str, pa.Array], lines: Sequence[int]) -> Chunk:
        chunk = Chunk(self._file, self._rows_made, len(lines), columns, lines)
        self._rows_made += len(lines)
        return chunk

    def chunks(self, lines: Iterable[Line]) -> Iterator[Chunk]:
        rows = self._data_rows(lines)
        while batch := list(islice(rows, max(64, CHUNK_CELLS // self.width))):
            columns = list(zip(*(row.cells for row in batch), strict=False))
            arrays = {name: _array(columns[place]) for name, place in self._places.items()}
            yield self.chunk(arrays, [row.number for row in batch])

    def refuse_swallowed_rows(self, line: Line, is_header: bool = False) -> None:
        """A cell may span lines, but no two of those lines may look like rows by themselves."""
        if len(line.texts) < 2:
            return
        first, *later = map(self._pieces, line.texts)
        # In the first line, separators may follow the quote that was left open.
        starts_as_row = len(first) >= self.named and (
            self._has_its_numbers(first) or self._has_its_numbers(first[-self.named :])
        )
        whole = [each for each in later if len(each) >= self.named and is_blank(each[self.width :])]
        if (is_header or starts_as_row) + sum(map(self._has_its_numbers, whole)) > 1:
            raise self.open_quote(line)

    def open_quote(self, line: Line) -> InputError:
        advice = 'Close or remove it; inside quotes, a quote is written "".'
        return self._refusal(line, f"a quote is not closed. {advice}")

    def _pieces(self, text: str) -> list[str]:
        """The cells of one line, if a quote that is not closed on it is taken for text."""
        separator = "\\s" if self._separator == SPACES else re.escape(self._separator or "")
        closed = rf'(?<![^{separator}])"((?:[^"]|"")*+)"(?![^{separator}\r\n])'
        text = re.sub(closed, lambda cell: re.sub(separator, "", cell[1]) or "?", text)
        return text.split(None if self._separator == SPACES else self._separator)

    def _has_its_numbers(self, pieces: list[str]) -> bool:
        return all(_NO_WORD.fullmatch(pieces[place].strip(' "\r\n')) for place in self._numeric)

    def _data_rows(self, lines: Iterable[Line]) -> Iterator[Line]:
        empty_row = [""] * self.width
        for line in lines:
            cells = line.cells
            if is_blank(cells):
                if self._layout.keep_empty_rows and (len(cells) >= self.width or self.width == 1):
                    self.held_back.append(line.number)
                continue
            if line.looks_like_comment and (len(cells) != self.width or self._separator == SPACES):
                continue
            self.refuse_swallowed_rows(line)
            if len(cells) != self.named:
                self._check_width(line)
            if len(cells) != self.width:
                line = line._replace(cells=[*cells, *empty_row][: self.width])
            yield from (Line(number, empty_row) for number in self.held_back)
            self.held_back = []
            yield line

    def _check_width(self, line: Line) -> None:
        cells = line.cells
        if len(cells) < self.named or not is_blank(cells[self.width :]):
            width = self.width
        elif self._separator is not None and self._is_pushed_past_header(cells):
            width = self.named
            cells = cells[: max(n + 1 for n, cell in enumerate(cells) if cell.strip())]
        else:
            return
        raise self._refusal(
            line,
            f"{counted(len(cells), 'cell')} where the header has {width} "
            f"('{str(cells[0])[:40]}'...). Remove the line if it is not data, put quotes around "
            "cells that hold the separator, or set --data.separator or --data.columns.",
        )

    def _is_pushed_past_header(self, cells: list[str]) -> bool:
        """Whether a cell under the header's padding is data, and not a remark in the margin."""
        last, beyond = (cell.strip() for cell in cells[self.named - 1 : self.named + 1])
        number_among_words = self.named - 1 not in self._numeric and NUMERIC.fullmatch(last)
        return bool(beyond and (NUMERIC.fullmatch(beyond) or number_among_words))

    def _refusal(self, line: Line, why: str) -> InputError:
        if self._layout.escape is None and any('\\"' in text for text in line.texts[:1]):
            why += f" {ESCAPE_ADVICE}"
        return InputError(f"{self._file}, line {line.number}: {why}")


def _array(cells: Sequence[Any]) -> pa.Array:
    try:
        return pa.array(cells, pa.string())
    except pa.ArrowException:  # a sheet's cells have types
        if all(type(cell) in (int, float) or cell == "" for cell in cells):
            return pa.array([None if cell == "" else float(cell) for cell in cells], pa.float64())
        return pa.array([cell_text(cell) for cell in cells], pa.string())
