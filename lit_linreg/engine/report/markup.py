"""Paragraphs and tables, and their rendering as plain text, HTML, Markdown or LaTeX.

A document is a list of sections, and a section is a list of `Paragraph`s and `Grid`s. Their content
includes users' column names and labels, so every renderer escapes it.
"""

import html
import math
import re
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rich.cells import cell_len

from lit_linreg.errors import Note, printable

TEXT_WIDTH = 100


@dataclass(frozen=True)
class Paragraph:
    """A paragraph of plain text. In HTML, a warning is highlighted."""

    text: str
    warning: bool = False


@dataclass(frozen=True)
class Grid:
    """A table whose cells are already formatted as text.

    Attributes:
        header: The columns' headings.
        rows: The cells. In a row that is shorter than the header, the last cell is a remark that
            spans the remaining columns.
        text_columns: How many of the leading columns are aligned left. The others hold numbers,
            and are aligned right.
    """

    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1


Section = list[Paragraph | Grid]


def number(value: float, digits: int) -> str:
    """Format a number to `digits` significant digits, and NaN as "-".

    A number below 1e9 with more whole digits than that is written in full, without an exponent.
    """
    if math.isnan(value):
        return "-"
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e9 else f"{value:z.{digits}g}"


def p_value(value: float) -> str:
    """Format a p-value to two digits. One below 1e-300 is shown as "<1e-300", and never as 0."""
    return "<1e-300" if value < 1e-300 else number(value, 2)


def note_paragraphs(notes: Iterable[Note]) -> Section:
    """Return a paragraph for each note, starting with "Warning:" or "Note:"."""
    return [
        Paragraph(f"{'Warning' if note.serious else 'Note'}: {note.message}", warning=note.serious)
        for note in notes
    ]


def _render(
    sections: Iterable[Section], paragraph: Callable[[Paragraph], str], grid: Callable[[Grid], str]
) -> list[str]:
    parts = [part for section in sections for part in section]
    return [grid(part) if isinstance(part, Grid) else paragraph(part) for part in parts]


def _is_remark(grid: Grid, row: list[str], column: int) -> bool:
    return column == len(row) - 1 and len(row) < len(grid.header)


def _is_aligned_left(grid: Grid, row: list[str], column: int) -> bool:
    return column < grid.text_columns or _is_remark(grid, row, column)


# Plain text


def as_text(sections: Iterable[Section]) -> str:
    """Render sections for a terminal, with a blank line between them."""
    return "\n\n".join("\n".join(text_lines(section)) for section in sections if section)


def text_lines(section: Section) -> list[str]:
    """Render one section as lines, with its paragraphs wrapped and its tables aligned."""
    lines = []
    for part in section:
        lines += _aligned_lines(part) if isinstance(part, Grid) else _wrapped_lines(part.text)
    return lines


def _aligned_lines(grid: Grid) -> list[str]:
    """Pad the cells by their width on a terminal, where an East Asian character counts double."""
    rows = [[printable(cell) for cell in row] for row in [grid.header, *grid.rows]]
    widths = [0] * len(grid.header)
    for row in rows:
        without_remark = row if len(row) == len(widths) else row[:-1]
        for column, cell in enumerate(without_remark):
            widths[column] = max(widths[column], cell_len(cell))
    lines = []
    for row in rows:
        cells = []
        for column, cell in enumerate(row):
            padding = " " * (widths[column] - cell_len(cell))
            cells.append(cell + padding if _is_aligned_left(grid, row, column) else padding + cell)
        lines.append("  ".join(cells).rstrip())
    return lines


def _wrapped_lines(text: str) -> list[str]:
    """Wrap text, but keep each flag on one line with its value so that it can be copied."""
    wrapper = textwrap.TextWrapper(
        TEXT_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    # While the text is wrapped, a null character stands in for the space after a flag.
    unbreakable = re.sub(r"(--[\w.]+) ", "\\1\0", printable(text))
    return [line.replace("\0", " ") for line in wrapper.wrap(unbreakable)]


# Markdown

_MARKDOWN_ESCAPES = {sign: f"\\{sign}" for sign in "\\`*_[]|~$"} | {"&": "&amp;", "<": "&lt;"}


def as_markdown(sections: Iterable[Section]) -> str:
    """Render sections as Markdown, with pipe tables."""
    blocks = _render(sections, lambda paragraph: _escape_markdown(paragraph.text), _markdown_table)
    return "\n\n".join(blocks) + "\n"


def _escape_markdown(text: str) -> str:
    return printable(text).translate(str.maketrans(_MARKDOWN_ESCAPES))


def _markdown_table(grid: Grid) -> str:
    header = [_escape_markdown(cell) for cell in grid.header]
    alignment = [":--" if column < grid.text_columns else "--:" for column in range(len(header))]
    rows = [[_escape_markdown(cell) for cell in row] for row in grid.rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, alignment, *rows])


# LaTeX

_LATEX_ESCAPES = {sign: f"\\{sign}" for sign in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    # At the start of a row, these two would be read as part of the \\ that ends the row above.
    "[": "{[}",
    "*": "{*}",
}


def as_latex(sections: Iterable[Section]) -> str:
    r"""Render sections as a LaTeX fragment for `\input`. It needs no packages."""
    blocks = _render(sections, lambda paragraph: _escape_latex(paragraph.text), _latex_table)
    return "\n\n".join(blocks) + "\n"


def _escape_latex(text: str) -> str:
    escaped = printable(text).translate(str.maketrans(_LATEX_ESCAPES))
    return re.sub(r"-(?=-)", "-{}", escaped)  # LaTeX would join a flag's two hyphens into a dash.


def _latex_table(grid: Grid) -> str:
    """Return a `tabular`, in which a row of empty cells becomes a horizontal rule."""

    def line(row: list[str]) -> str:
        if not any(row):
            return r"\hline"
        return " & ".join(map(_escape_latex, row)) + r" \\"

    alignment = "l" * grid.text_columns + "r" * (len(grid.header) - grid.text_columns)
    body = [r"\hline", line(grid.header), r"\hline", *map(line, grid.rows), r"\hline"]
    return "\n".join([rf"\begin{{tabular}}{{{alignment}}}", *body, r"\end{tabular}"])


# HTML


def as_html(sections: Iterable[Section]) -> str:
    """Render sections as an HTML fragment for a notebook. page.py renders them for a whole page."""
    body = _render(sections, _html_paragraph, _html_table)
    # These classes stop a notebook from typesetting the text between two $ signs as mathematics.
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *body, "</div>"])


def escape_html(text: str) -> str:
    """Return text that is safe inside an HTML element or attribute."""
    return html.escape(printable(text))


def _html_paragraph(paragraph: Paragraph) -> str:
    if paragraph.warning:
        return f'<p class="warning"><strong>{escape_html(paragraph.text)}</strong></p>'
    return f"<p>{escape_html(paragraph.text)}</p>"


def _html_table(grid: Grid) -> str:
    def line(row: list[str], tag: str) -> str:
        cells = []
        for column, cell in enumerate(row):
            side = "left" if _is_aligned_left(grid, row, column) else "right"
            is_remark = _is_remark(grid, row, column)
            span = f' colspan="{len(grid.header) - column}"' if is_remark else ""
            cells.append(f'<{tag}{span} style="text-align:{side}">{escape_html(cell)}</{tag}>')
        return f"<tr>{''.join(cells)}</tr>"

    head = f"<thead>{line(grid.header, 'th')}</thead>"
    body = "\n".join(line(row, "td") for row in grid.rows)
    return f'<div style="overflow-x:auto"><table>{head}<tbody>\n{body}\n</tbody></table></div>'
