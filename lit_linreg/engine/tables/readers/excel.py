"""Reading one sheet of an Excel or OpenDocument workbook."""

from collections.abc import Iterator, Mapping
from typing import Any

from python_calamine import CalamineSheet, CalamineWorkbook

from lit_linreg.engine.tables.readers.chunk import Chunk, IsMyTurn, Layout, Reader
from lit_linreg.engine.tables.readers.grid import (
    SEARCH_LINES,
    DataRows,
    GridRow,
    HeaderGuess,
    accepted,
    guess_header,
    is_blank,
)
from lit_linreg.engine.tables.readers.header import Header, name_key
from lit_linreg.engine.tables.readers.paths import File
from lit_linreg.errors import InputError, Note, listing

# The cells of a sheet as a list of rows, starting at A1. An empty cell is "".
SheetCells = list[list[Any]]


class ExcelReader(Reader):
    """Reads the sheet that --data.sheet names, or else the sheet that has the expected columns.

    The whole sheet is held in memory.
    """

    def __init__(self, file: File, layout: Layout) -> None:
        with file.open() as stream:
            book = CalamineWorkbook.from_filelike(stream)
        sheet_name = _choose_sheet(file, book, layout)
        sheet = book.get_sheet_by_name(sheet_name)
        name = f"{file}, sheet '{sheet_name}'" if len(book.sheet_names) > 1 else str(file)
        cells = sheet.to_python(skip_empty_area=False)
        guess = accepted(name, _guess_sheet_header(sheet, layout))
        notes = guess.notes(name)
        if merged := _fill_merged_cells(name, sheet, cells, guess.lines_above):
            message = (
                "The value of a merged cell is used for every cell that it covers: "
                f"{listing(merged, 3)}."
            )
            notes.append(Note("merged_cells", message))
        super().__init__(Header(name, guess.names), notes=notes)
        self._layout = layout
        self._guess = guess
        self._grid_rows = _grid_rows(sheet, cells)[guess.lines_above :]

    def chunks(self, positions: Mapping[str, int], is_my_turn: IsMyTurn) -> Iterator[Chunk]:
        data_rows = DataRows(
            file=self.header.file,
            guess=self._guess,
            layout=self._layout,
            positions=positions,
            separator=None,
        )
        return data_rows.chunks(self._grid_rows)


def _choose_sheet(file: File, book: CalamineWorkbook, layout: Layout) -> str:
    """Return the name of the sheet to read. Raise if several have the expected columns."""
    names = book.sheet_names
    if layout.sheet is not None:
        names = [name for name in names if name_key(name) == name_key(layout.sheet)]
        if not names:
            raise InputError(
                f"{file} has no sheet '{layout.sheet}' (--data.sheet). "
                f"Its sheets: {listing(book.sheet_names)}."
            )
    if len(names) == 1:
        return names[0]
    # Sheets are ranked by the expected names that they have, then by having several columns.
    scores = {}
    for name in names:
        guess = _guess_sheet_header(book.get_sheet_by_name(name), layout)
        if guess is not None:
            scores[name] = (guess.names_found, len(guess.names) > 1)
    if not scores:
        return names[0]
    best_score = max(scores.values())
    best = [name for name, score in scores.items() if score == best_score]
    names_found, _ = best_score
    if len(best) > 1 and names_found:
        raise InputError(
            f"{file}: several sheets have these columns ({listing(best)}). "
            "Choose one with --data.sheet."
        )
    return best[0]


def _guess_sheet_header(sheet: CalamineSheet, layout: Layout) -> HeaderGuess | None:
    skipped = layout.skip_rows or 0
    cells = sheet.to_python(skip_empty_area=False, nrows=skipped + SEARCH_LINES)
    return guess_header(_grid_rows(sheet, cells)[skipped:], layout)


def _grid_rows(sheet: CalamineSheet, cells: SheetCells) -> list[GridRow]:
    """Number the rows from 1, and drop the empty columns to the left of the sheet's content."""
    margin = sheet.start[1] if sheet.start else 0
    return [GridRow(line, row[margin:]) for line, row in enumerate(cells, start=1)]


def _fill_merged_cells(
    file: str, sheet: CalamineSheet, cells: SheetCells, first_row: int
) -> list[str]:
    """Copy the value of each merged cell into the cells that it covers.

    Merges that start above `first_row` are left alone, and so are rows with nothing else in them.
    A value other than text that is merged across columns raises an `InputError`.

    `cells` is changed in place. Returns the addresses, such as "B7", of the merged cells whose
    copies changed anything.
    """
    filled = []
    for (top, left), (bottom, right) in sorted(sheet.merged_cell_ranges or []):
        if top < first_row or top >= len(cells) or is_blank(cells[top][left : left + 1]):
            continue
        value = cells[top][left]
        address = f"{_column_letters(left)}{top + 1}"
        covered = slice(left, right + 1)
        width = len(cells[top][covered])
        # A row with nothing else in it is a heading or the lower half of a tall row, and not data.
        rows = [
            row for row in cells[top : bottom + 1] if not is_blank([*row[:left], *row[right + 1 :]])
        ]
        if rows and width > 1 and not isinstance(value, str):
            raise InputError(
                f"{file}: the value in {address} is merged across columns, so it is not clear "
                "which column it belongs to. Unmerge the cells."
            )
        if any(row[covered] != [value] * width for row in rows):
            filled.append(address)
        for row in rows:
            row[covered] = [value] * width
    return filled


def _column_letters(position: int) -> str:
    """Return a spreadsheet's name for a column: "A" for 0, "Z" for 25 and "AA" for 26."""
    higher, last = divmod(position, 26)
    return (_column_letters(higher - 1) if higher else "") + chr(ord("A") + last)
