"""The rows below a header, checked one at a time: those of a sheet, and irregular text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from lit_linreg.errors import InputError, Note, counted
from lit_linreg.tables.formats.header import NUMERIC, SPACES, Line, Top, is_blank
from lit_linreg.tables.formats.part import Chunk, EmptyFileError, Layout, cell_text

CHUNK_CELLS = 2**19  # Python strings are large
ESCAPE_ADVICE = "If a backslash escapes a quote here, say so with --data.escape '\\'."
_NO_WORD = re.compile(r"[\W\d_]*(e[-+]?\d+)?|na|nan|n/a|null|none", re.IGNORECASE)


def checked_top(file: str, top: Top | None) -> Top:
    if top is None:
        raise EmptyFileError(f"{file} is empty.")
    if top.problem:
        raise InputError(f"{file} {top.problem}")
    return top


def top_notes(file: str, top: Top) -> list[Note]:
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
        self, file: str, top: Top, layout: Layout, places: dict[str, int], separator: str | None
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
