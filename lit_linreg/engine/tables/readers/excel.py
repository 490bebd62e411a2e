"""Excel and OpenDocument workbooks."""

from collections.abc import Callable, Iterator
from typing import Any

from python_calamine import CalamineSheet, CalamineWorkbook

from lit_linreg.engine.tables.readers.chunk import Chunk, Header, Layout, Part, fold
from lit_linreg.engine.tables.readers.header import (
    TOP_LINES,
    Body,
    Line,
    checked_top,
    find_top,
    is_blank,
    top_notes,
)
from lit_linreg.engine.tables.readers.paths import File
from lit_linreg.errors import InputError, Note, listing

Cells = list[list[Any]]  # from A1, by row


def workbook_part(file: File, layout: Layout) -> Part:
    """The sheet that was named, or else the one that has the expected columns."""
    with file.open() as stream:
        book = CalamineWorkbook.from_filelike(stream)
    name = _choose_sheet(file, book, layout)
    sheet = book.get_sheet_by_name(name)
    place = f"{file}, sheet '{name}'" if len(book.sheet_names) > 1 else str(file)
    cells = sheet.to_python(skip_empty_area=False)
    top = checked_top(place, find_top(_first_lines(sheet, layout), layout))
    merged = _fill_merged(place, sheet, cells, top.above)
    lines = _lines(sheet, cells)[top.above :]

    def read(places: dict[str, int], _mine: Callable[[], bool]) -> Iterator[Chunk]:
        return Body(place, top, layout, places, separator=None).chunks(lines)

    notes = top_notes(place, top)
    if merged:
        message = f"A merged cell counts in each place that it covers: {listing(merged, 3)}."
        notes.append(Note("merged_cells", message))
    return Part(Header(place, top.names), read, notes=notes)


def _choose_sheet(file: File, book: CalamineWorkbook, layout: Layout) -> str:
    names = book.sheet_names
    if layout.sheet is not None:
        names = [name for name in names if fold(name) == fold(layout.sheet)]
        if not names:
            raise InputError(
                f"{file} has no sheet '{layout.sheet}' (--data.sheet). "
                f"Its sheets: {listing(book.sheet_names)}."
            )
    if len(names) == 1:
        return names[0]
    tops = {n: find_top(_first_lines(book.get_sheet_by_name(n), layout), layout) for n in names}
    merits = {name: (top.found, len(top.names) > 1) for name, top in tops.items() if top}
    best = [name for name in merits if merits[name] == max(merits.values())] or names
    if len(best) > 1 and merits and merits[best[0]][0]:
        raise InputError(
            f"{file}: several sheets have these columns ({listing(best)}). "
            "Choose one with --data.sheet."
        )
    return best[0]


def _first_lines(sheet: CalamineSheet, layout: Layout) -> list[Line]:
    skipped = layout.skip_rows or 0
    cells = sheet.to_python(skip_empty_area=False, nrows=skipped + TOP_LINES)
    return _lines(sheet, cells)[skipped:]


def _lines(sheet: CalamineSheet, cells: Cells) -> list[Line]:
    """Without the empty columns on the left."""
    margin = sheet.start[1] if sheet.start else 0
    return [Line(number, row[margin:]) for number, row in enumerate(cells, start=1)]


def _fill_merged(place: str, sheet: CalamineSheet, cells: Cells, above: int) -> list[str]:
    """Copy the value of each merged cell among the data to all of its places, and name those."""
    filled = []
    for (top, left), (bottom, right) in sorted(sheet.merged_cell_ranges or []):
        if top < above or top >= len(cells) or is_blank(cells[top][left : left + 1]):
            continue
        value, name = cells[top][left], f"{_column_letters(left)}{top + 1}"
        # A row with nothing else in it is a heading, or the lower half of a tall row.
        rows = [r for r in cells[top : bottom + 1] if not is_blank([*r[:left], *r[right + 1 :]])]
        width = len(cells[top][left : right + 1])
        if rows and width > 1 and not isinstance(value, str):
            raise InputError(
                f"{place}: the value in {name} is merged across columns, so it is not clear "
                "which it belongs to. Unmerge it."
            )
        if any(row[left : right + 1] != [value] * width for row in rows):
            filled.append(name)
        for row in rows:
            row[left : right + 1] = [value] * width
    return filled


def _column_letters(place: int) -> str:
    higher, last = divmod(place, 26)
    return (_column_letters(higher - 1) if higher else "") + chr(ord("A") + last)
