"""Merged cells in a sheet, and in a CSV file that was saved from one."""

import openpyxl

from tests.tables.reading import SIDES, WITH_DUMMY, read, refusal, same, text_of, written


def sheet(frame, *merged):
    """Write a workbook with a title, the header in row 2 from column B, and these merged ranges."""
    book = openpyxl.Workbook()
    for row in [["", "Yields"], ["", *frame], *(["", *row] for row in frame.to_numpy().tolist())]:
        book.active.append([cell or None for cell in row])
    for cells in ("B1:E1", *merged):
        book.active.merge_cells(cells)
    book.save("t.xlsx")
    return "t.xlsx"


def test_merged_cells_count_in_each_row():
    frame = SIDES.assign(a=[5.5] * 4 + list(SIDES.a[4:]))
    found = same(read(sheet(frame, "D3:D12", "D13:D26", "B3:B6")), WITH_DUMMY.assign(a=frame.a))
    assert "D13" in found.notes["merged_cells"]
    assert "B9 is merged across columns" in refusal(sheet(SIDES, "B9:C9"))


def test_labels_written_once_draw_a_note():
    frame = SIDES.assign(g=SIDES.g.mask(SIDES.g.duplicated()))
    assert "copy it into those rows" in read(written(text_of(frame))).notes["merged_cells"]
