"""Paragraphs and tables, set as plain text or as HTML. Their content is never read as markup."""

import html
import math
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

from rich.cells import cell_len

from lit_linreg.errors import printable

WIDTH = 100


@dataclass(frozen=True)
class Paragraph:
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Grid:
    """A table. A row with fewer cells than the header ends in a remark that spans the rest."""

    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # these come first, and the rest are numbers


Section = list[Paragraph | Grid]


def number(value: float, digits: int) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e9 else f"{value:z.{digits}g}"


def p_value(value: float) -> str:
    """Float64 cannot hold the smallest, and they are not zero."""
    return "<1e-300" if value < 1e-300 else number(value, 2)


def as_text(sections: Iterable[Section]) -> str:
    """With a blank line between sections."""
    return "\n\n".join("\n".join(text_lines(section)) for section in sections if section)


def text_lines(section: Section) -> list[str]:
    lines = []
    for part in section:
        lines += _aligned(part) if isinstance(part, Grid) else _wrapped(part.text)
    return lines


def _aligned(grid: Grid) -> list[str]:
    rows = [[printable(cell) for cell in row] for row in [grid.header, *grid.rows]]
    widths = [0] * len(grid.header)
    for row in rows:
        measured = row if len(row) == len(widths) else row[:-1]
        for place, cell in enumerate(measured):
            widths[place] = max(widths[place], cell_len(cell))
    lines = []
    for row in rows:
        cells = []
        for place, cell in enumerate(row):
            padding = " " * (widths[place] - cell_len(cell))
            is_text = place < grid.text_columns or _is_remark(grid, row, place)
            cells.append(cell + padding if is_text else padding + cell)
        lines.append("  ".join(cells).rstrip())
    return lines


def _is_remark(grid: Grid, row: list[str], place: int) -> bool:
    return place == len(row) - 1 and len(row) < len(grid.header)


def _wrapped(text: str) -> list[str]:
    """A flag stays on one line with its value, ready to be copied."""
    wrapper = textwrap.TextWrapper(
        WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    glued = re.sub(r"(--[\w.]+) ", "\\1\0", printable(text))
    return [line.replace("\0", " ") for line in wrapper.wrap(glued)]


def as_html(sections: Iterable[Section]) -> str:
    """A fragment. Notebooks leave the classes named here out of their search for $mathematics$."""
    parts = [part for section in sections for part in section]
    body = [_html_table(part) if isinstance(part, Grid) else _html_text(part) for part in parts]
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *body, "</div>"])


def escaped(text: str) -> str:
    return html.escape(printable(text))


def _html_text(paragraph: Paragraph) -> str:
    if paragraph.warning:
        return f'<p class="warning"><strong>{escaped(paragraph.text)}</strong></p>'
    return f"<p>{escaped(paragraph.text)}</p>"


def _html_table(grid: Grid) -> str:
    def line(row: list[str], tag: str) -> str:
        cells = []
        for place, cell in enumerate(row):
            remark = _is_remark(grid, row, place)
            side = "left" if remark or place < grid.text_columns else "right"
            span = f' colspan="{len(grid.header) - place}"' if remark else ""
            cells.append(f'<{tag}{span} style="text-align:{side}">{escaped(cell)}</{tag}>')
        return f"<tr>{''.join(cells)}</tr>"

    head = f"<thead>{line(grid.header, 'th')}</thead>"
    body = "\n".join(line(row, "td") for row in grid.rows)
    return f'<div style="overflow-x:auto"><table>{head}<tbody>\n{body}\n</tbody></table></div>'
