"""A self-contained HTML page on which every number can be read, on a phone, a screen or paper.

The page has no script, so it cannot measure the screen. Instead, a table that is too wide is split
into several tables, which each repeat the rows' names. It is split twice, once for a phone and once
for a larger screen or A4 paper, and the style sheet shows the version that fits. Widths are counted
in digits, and the tables' font shrinks until that many digits fit on the screen.
"""

import re
import unicodedata
from collections.abc import Iterable

from rich.cells import cell_len

from lit_linreg.engine.report.markup import Grid, Paragraph, Section, escape_html
from lit_linreg.errors import printable

PHONE_WIDTH = 44
PAPER_WIDTH = 94
CELL_PADDING = 1.5
# A digit is at most this share of the font's size wide, in the usual fonts of every system.
DIGIT_EM = 0.65
# Text may wrap, but a column leaves at least this much room for it.
TEXT_WIDTH = 12
NAME_WIDTH = {PHONE_WIDTH: 12, PAPER_WIDTH: 24}
# A longer run of digits is an identifier, and may wrap.
LONGEST_NUMBER = 20

# This matches a number inside text, but not the digits of a name such as x12.
_NUMBER = re.compile(r"((?<![^\W_])-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?%?)")
# This matches a cell that is only a number, with any brackets, stars or mark.
_NUMBER_CELL = re.compile(rf"[-+<!().,%*e\d ]{{1,{LONGEST_NUMBER}}}")


def html_page(title: str, body: Iterable[str]) -> str:
    """Return a whole page. `title` is plain text, and the parts of `body` are already HTML.

    The page's content security policy forbids any script, and any request to the network.
    """
    return "\n".join(
        [
            "<!doctype html>",
            '<html lang="en">',
            '<head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_SECURITY_POLICY}">',
            f"<title>{escape_html(title)}</title>",
            f"<style>{_STYLE}</style></head>",
            "<body>",
            *body,
            "</body></html>\n",
        ]
    )


def element(tag: str, text: str, style: str = "") -> str:
    """Return an element of plain `text`, with `style` as its class. No number in it can wrap."""
    attribute = f' class="{style}"' if style else ""
    html = _with_whole_numbers(text)
    if any(unicodedata.bidirectional(character) in ("R", "AL") for character in text):
        # A browser would swap two Hebrew or Arabic names that have only a comma between them.
        html = html.replace(", ", ",&lrm; ")
    return f"<{tag}{attribute}>{html}</{tag}>"


def page_sections(sections: Iterable[Section]) -> str:
    """Render sections as HTML for `html_page`."""
    parts = (part for section in sections for part in section)
    return "\n".join(_grid(each) if isinstance(each, Grid) else _paragraph(each) for each in parts)


def _with_whole_numbers(text: str) -> str:
    """Escape text, and keep each number on one line. A browser would break 1e-28 at its hyphen."""
    html = []
    for index, piece in enumerate(_NUMBER.split(printable(text))):
        is_number = index % 2 == 1 and 1 < len(piece) <= LONGEST_NUMBER
        html.append(f'<span class="whole">{piece}</span>' if is_number else escape_html(piece))
    # A browser would also break a flag between its two hyphens.
    return re.sub(r"--[a-z]", r'<span class="whole">\g<0></span>', "".join(html))


def _paragraph(paragraph: Paragraph) -> str:
    return element("p", paragraph.text, style="warning" if paragraph.warning else "")


def _grid(grid: Grid) -> str:
    """Return a grid's tables for paper and, unless they also fit a phone, those for a phone."""
    paper = _tables(grid, PAPER_WIDTH)
    phone = _tables(grid, PHONE_WIDTH)
    if paper == phone:
        return paper
    return f'<div class="paper">{paper}</div>\n<div class="phone" hidden>{phone}</div>'


def _tables(grid: Grid, page_width: int) -> str:
    """Return the fewest tables that hold a grid's columns, with none wider than `page_width`."""
    widths = [_column_width(grid, column, page_width) for column in range(len(grid.header))]
    names = list(range(grid.text_columns))
    room = page_width - sum(widths[column] + CELL_PADDING for column in names)
    needs = {column: widths[column] + CELL_PADDING for column in range(len(names), len(widths))}
    blocks = _fill_blocks(needs, room)
    # The same number of narrower blocks is more even: two and two columns, and not three and one.
    while room > 0 and len(narrower := _fill_blocks(needs, room - 1)) == len(blocks):
        blocks = narrower
        room -= 1
    return "\n".join(_table(grid, [*names, *block], widths) for block in blocks)


def _fill_blocks(needs: dict[int, float], room: float) -> list[list[int]]:
    """Group consecutive columns so that the widths in `needs` of each group fit in `room`."""
    blocks: list[list[int]] = [[]]
    for column, need in needs.items():
        if blocks[-1] and sum(needs[each] for each in blocks[-1]) + need > room:
            blocks.append([])
        blocks[-1].append(column)
    return blocks


def _column_width(grid: Grid, column: int, page_width: int) -> int:
    """Return the least width at which a column shows its numbers whole, and its text legibly."""
    is_name = column < grid.text_columns
    text_width = NAME_WIDTH[page_width] if is_name else TEXT_WIDTH
    if grid.text_columns > 1:  # The columns of names share the room.
        text_width = text_width * 2 // 3
    cells = [row[column] for row in grid.rows if column < len(row) and not _has_remark(grid, row)]
    width = 0
    for cell in [*grid.header[column].split(), *cells]:
        numbers = [cell] if _NUMBER_CELL.fullmatch(cell) else _NUMBER.findall(cell)
        lengths = [len(each) for each in numbers if len(each) <= LONGEST_NUMBER]
        width = max(width, min(cell_len(cell), text_width), *lengths)
    return width


def _has_remark(grid: Grid, row: list[str]) -> bool:
    """Return whether a row has no numbers, but ends in a remark that spans their columns."""
    return len(row) < len(grid.header) and len(row) <= grid.text_columns + 1


def _table(grid: Grid, columns: list[int], widths: list[int]) -> str:
    """Return a table of some of a grid's `columns`, without the rows that have nothing in them.

    A row with no name, such as a standard error's, continues the row above. The two share a
    `tbody`, so that they have the same stripe and stay on the same page.
    """
    headings = "".join(
        f'<th{_alignment(grid, column)} style="min-width:{widths[column] * DIGIT_EM:.2f}em">'
        f"{_with_whole_numbers(grid.header[column])}</th>"
        for column in columns
    )
    groups: list[list[str]] = []
    for row in grid.rows:
        cells = _cells(grid, row, columns)
        if cells:
            if row[0] or not groups:
                groups.append([])
            groups[-1].append(f"<tr>{cells}</tr>" if any(row) else f'<tr class="gap">{cells}</tr>')
    bodies = "\n".join(f"<tbody>{''.join(group)}</tbody>" for group in groups)
    return f"<table><thead><tr>{headings}</tr></thead>\n{bodies}\n</table>"


def _cells(grid: Grid, row: list[str], columns: list[int]) -> str:
    """Return a row's cells in `columns`, or "" if all its values are in other columns."""
    if _has_remark(grid, row):
        *names, remark = map(_with_whole_numbers, row)
        cells = [f'<td class="name">{name}</td>' for name in names]
        cells.append(f'<td class="name" colspan="{len(columns) - len(names)}">{remark}</td>')
        return "".join(cells)
    texts = {column: row[column] if column < len(row) else "" for column in columns}
    has_value_here = any(texts[column] for column in columns[grid.text_columns :])
    if not has_value_here and any(row[grid.text_columns :]):
        return ""
    return "".join(_cell(grid, column, text) for column, text in texts.items())


def _cell(grid: Grid, column: int, text: str) -> str:
    if column >= grid.text_columns and _NUMBER_CELL.fullmatch(text):
        return f'<td class="whole">{escape_html(text)}</td>'
    html = _with_whole_numbers(text).replace("[", "<wbr>[")  # district[North] best breaks here.
    return f"<td{_alignment(grid, column)}>{html}</td>"


def _alignment(grid: Grid, column: int) -> str:
    return ' class="name"' if column < grid.text_columns else ""


_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = f"""
body {{ font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 62rem;
  margin: 0 auto; padding: 1.5rem 1rem 3rem; overflow-wrap: anywhere; }}
h1 {{ font-size: 1.7rem; line-height: 1.25; margin: 0 0 .3rem; }}
h2 {{ font-size: 1.2rem; margin: 2rem 0 .5rem; padding-top: .8rem; border-top: 1px solid #d5dae1; }}
h3 {{ font-size: 1rem; margin: 1.3rem 0 .3rem; }}
p, ul {{ margin: .5rem 0; }}
.quiet, .intro, figcaption, footer {{ color: #566170; font-size: .9rem; }}
.lead {{ font-size: 1.15rem; }}
.warning {{ background: #fff4e0; border-left: 4px solid #c77700; padding: .5rem .8rem;
  font-weight: 500; }}
.cards {{ display: flex; flex-wrap: wrap; gap: .6rem; margin: 1rem 0; }}
.cards div {{ flex: 1 1 6rem; border: 1px solid #d5dae1; border-radius: 6px; padding: .5rem .8rem;
  overflow-wrap: normal; }}
.cards b {{ display: block; font-size: 1.5rem; }}
.figures {{ display: grid; grid-template-columns: repeat(auto-fit, minmax(min(20rem, 100%), 1fr));
  gap: 1rem 1.5rem; }}
figure {{ margin: 0; }}
img {{ width: 100%; max-width: 800px; height: auto; }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .5rem 0 1rem;
  font-size: min(.9rem, (100vw - 3rem) / {DIGIT_EM * PAPER_WIDTH:.1f}); }}
th, td {{ padding: .15em {CELL_PADDING / 2 * DIGIT_EM:.2f}em; vertical-align: top;
  text-align: right; }}
th {{ border-bottom: 1px solid #1c2430; vertical-align: bottom; }}
.name {{ text-align: left; }}
.whole {{ white-space: nowrap; }}
tbody:nth-of-type(even) {{ background: #f3f5f8; }}
.gap td {{ border-bottom: 1px solid #9aa3af; }}
@media screen and (max-width: 46rem) {{
  .paper {{ display: none; }}
  .phone {{ display: block; }}
  table {{ font-size: min(.9rem, (100vw - 2rem) / {DIGIT_EM * PHONE_WIDTH:.1f}); }}
}}
@page {{ margin: 14mm; }}
@media print {{
  body {{ font-size: 10pt; max-width: none; padding: 0; print-color-adjust: exact; }}
  table, .quiet, .intro, figcaption, footer {{ font-size: 8.4pt; }}
  .figures {{ display: block; orphans: 1; widows: 1; }}
  figure {{ display: inline-block; width: 48%; margin: 0 1% .8rem; vertical-align: top; }}
  figure:only-child {{ width: 70%; }}
  tbody, .cards, .warning {{ break-inside: avoid; }}
  h1, h2, h3, .intro, thead {{ break-after: avoid; }}
  footer {{ break-before: avoid; }}
}}
"""
