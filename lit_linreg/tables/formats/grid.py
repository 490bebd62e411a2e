"""A table inside a grid of cells, as in a text file or a sheet: its header, and its rows."""

import datetime
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa

from lit_linreg.errors import InputError, counted
from lit_linreg.tables.formats.part import Chunk, Layout, Part
from lit_linreg.tables.names import Header, fold, name_list, tidy

Line = tuple[int, list[Any]]  # its number, and its cells
TOP_LINES = 200  # the header is looked for among these
CHUNK_CELLS = 2**19  # Python strings are large
_NUMERIC = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Top:
    """A guess at where the table starts."""

    line: int
    names: list[str]
    found: int  # how many of the expected names it has
    agreement: float  # the share of the later lines that are as wide


def cell_text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16:
        return str(int(cell))
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell)


def _blank(cells: list[Any]) -> bool:
    return all(isinstance(cell, str) and not cell.strip() for cell in cells)


def _words(names: list[str]) -> int:
    return sum(bool(name) and not _NUMERIC.fullmatch(name) for name in names)


def find_top(lines: Iterable[Line], layout: Layout) -> Top | None:
    """The line with the expected names; if there is none, the first that is as wide as most."""
    filled = [(n, [tidy(cell_text(c)) for c in cells]) for n, cells in lines if not _blank(cells)]
    if not filled:
        return None
    usual = Counter(len(cells) for _, cells in filled).most_common(1)[0][0]
    most = max(sum(map(bool, cells)) for _, cells in filled)

    def found(cells: list[str]) -> int:
        wanted = set(map(fold, name_list(layout.expected, cells)))
        wordy = _words(cells) or not any(map(_NUMERIC.fullmatch, wanted)) or cells is filled[0][1]
        return len(wanted & set(map(fold, cells))) if wordy else 0

    def merit(place: int) -> tuple[int, ...]:
        cells = filled[place][1]
        full = 2 * sum(map(bool, cells)) > most  # a title fills few cells
        return (found(cells), len(cells) == usual, full, _words(cells) if found(cells) else 0)

    place = max(range(len(filled)), key=merit)
    (line, names), below = filled[place], filled[place + 1 :]
    alike = sum(len(cells) == len(names) for _, cells in below)
    return Top(line, names, found(names), alike / len(below) if below else 1)


def grid_part(
    file: str,
    lines: Callable[[], Iterator[Line]],
    top: Top | None,
    layout: Layout,
    separator: str | None = None,
) -> Part:
    if top is None:
        raise InputError(f"{file} is empty.")
    names, start = top.names, top.line
    if not top.found and layout.columns is not None:
        given, start = [tidy(name) for name in name_list(layout.columns)], top.line - 1
        if len(given) > len(names) or any(names[len(given) :]):
            raise InputError(
                f"{file} has {counted(len(names), 'column')}, but --data.columns names "
                f"{len(given)}."
            )
        names = given
    elif not top.found and 2 * _words(names) <= sum(map(bool, names)):
        raise InputError(
            f"{file} seems to have no header: line {top.line} holds data ({', '.join(names[:4])}"
            f"...). Name its {counted(len(names), 'column')} in order with --data.columns a,b,c."
        )
    elif separator not in (",", None) and _row_names_only(lines(), start, len(names)):
        names = ["", *names]

    def read(places: dict[str, int], _: Callable[[], bool]) -> Iterator[Chunk]:
        rows, first = _data_rows(file, lines(), start, names, layout), 0
        while batch := list(islice(rows, max(64, CHUNK_CELLS // len(names)))):
            numbers, cells = zip(*batch, strict=True)
            columns = list(zip(*cells, strict=False))
            arrays = {name: _array(columns[place]) for name, place in places.items()}
            yield Chunk(file, first, len(batch), arrays, numbers)
            first += len(batch)

    return Part(Header(file, names), read, separator=separator)


def _row_names_only(lines: Iterator[Line], start: int, width: int) -> bool:
    """R's write.table numbers the rows, and gives that column no header cell."""
    rows = [cells for line, cells in islice(lines, TOP_LINES) if line > start and cells]
    numbered = all(len(c) == width + 1 and c[0] == str(n + 1) for n, c in enumerate(rows))
    return numbered and any(cells[-1] for cells in rows)


def _data_rows(
    file: str, lines: Iterator[Line], start: int, names: list[str], layout: Layout
) -> Iterator[Line]:
    width = len(names)
    named = max((place + 1 for place, name in enumerate(names) if name), default=width)
    empty: list[int] = []  # held back: at the end of the file they are not rows
    for line, cells in lines:
        if line <= start:
            continue
        if _blank(cells):
            if layout.keep_empty_rows and (len(cells) >= width or width == 1):
                empty.append(line)
            continue
        if len(cells) != width:
            if len(cells) < named or not _blank(cells[width:]):
                raise InputError(
                    f"{file}, line {line}: {counted(len(cells), 'cell')} where the header has "
                    f"{width} ('{str(cells[0])[:40]}'...). Remove the line if it is not data, "
                    "put quotes around cells that hold the separator, or set --data.separator."
                )
            cells = [*cells, *[""] * width][:width]
        if empty:
            yield from ((number, [""] * width) for number in empty)
            empty = []
        yield line, cells


def _array(cells: Sequence[Any]) -> pa.Array:
    try:
        return pa.array(cells, pa.string())
    except pa.ArrowException:  # a sheet's cells have types
        if all(type(cell) in (int, float) or cell == "" for cell in cells):
            return pa.array([None if cell == "" else float(cell) for cell in cells], pa.float64())
        return pa.array([cell_text(cell) for cell in cells], pa.string())
