"""Excel and OpenDocument workbooks."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from python_calamine import CalamineSheet, CalamineWorkbook

from lit_linreg.errors import InputError, listing
from lit_linreg.tables.formats.grid import TOP_LINES, Line, find_top, grid_part
from lit_linreg.tables.formats.part import Layout, Part
from lit_linreg.tables.names import fold


def workbook_part(path: Path, layout: Layout) -> Part:
    """The sheet that was named, or else the one that has the expected columns."""
    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
    names = book.sheet_names
    if layout.sheet is not None:
        names = [name for name in names if fold(name) == fold(layout.sheet)]
        if not names:
            raise InputError(
                f"{path} has no sheet '{layout.sheet}' (--data.sheet). "
                f"Its sheets: {listing(book.sheet_names)}."
            )
    sheets = {name: book.get_sheet_by_name(name) for name in names}
    tops = {name: find_top(islice(_lines(s), TOP_LINES), layout) for name, s in sheets.items()}
    merits = {name: (top.found, len(top.names) > 1) for name, top in tops.items() if top}
    best = [name for name in merits if merits[name] == max(merits.values())] or names
    if len(best) > 1 and merits and merits[best[0]][0]:
        raise InputError(
            f"{path}: several sheets have these columns ({listing(best)}). "
            "Choose one with --data.sheet."
        )
    file_name = f"{path}, sheet '{best[0]}'" if len(book.sheet_names) > 1 else str(path)
    return grid_part(file_name, partial(_lines, sheets[best[0]]), tops[best[0]], layout)


def _lines(sheet: CalamineSheet) -> Iterator[Line]:
    return enumerate(sheet.iter_rows() if sheet.height else [], start=1)
