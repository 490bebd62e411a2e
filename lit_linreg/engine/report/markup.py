"""Paragraphs and tables, set as plain text or as HTML. Their content is never read as markup.

Paragraphs and tables as Markdown or LaTeX. Their content is never read as markup.

A whole HTML page in one file. It has no script, and its policy forbids any outside request.
"""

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


_MARKDOWN = {sign: f"\\{sign}" for sign in "\\`*_[]|~$"} | {"&": "&amp;", "<": "&lt;"}
_LATEX = {sign: f"\\{sign}" for sign in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # at the start of a row, these two would be read as part of the \\ before it
    "*": "{*}",
}


def as_markdown(sections: Iterable[Section]) -> str:
    parts = [part for section in sections for part in section]
    blocks = [_pipe_table(p) if isinstance(p, Grid) else _markdown(p.text) for p in parts]
    return "\n\n".join(blocks) + "\n"


def _markdown(text: str) -> str:
    return printable(text).translate(str.maketrans(_MARKDOWN))


def _pipe_table(grid: Grid) -> str:
    sides = [":--" if place < grid.text_columns else "--:" for place in range(len(grid.header))]
    header, *rows = ([_markdown(cell) for cell in row] for row in [grid.header, *grid.rows])
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, sides, *rows])


def as_latex(sections: Iterable[Section]) -> str:
    r"""A fragment to \input, which needs no package."""
    parts = [part for section in sections for part in section]
    blocks = [_tabular(p) if isinstance(p, Grid) else _latex(p.text) for p in parts]
    return "\n\n".join(blocks) + "\n"


def _latex(text: str) -> str:
    escaped = printable(text).translate(str.maketrans(_LATEX))
    return re.sub(r"-(?=-)", "-{}", escaped)  # a flag's two hyphens would become a dash


def _tabular(grid: Grid) -> str:
    def line(row: list[str]) -> str:
        return " & ".join(map(_latex, row)) + r" \\" if any(row) else r"\hline"

    sides = "l" * grid.text_columns + "r" * (len(grid.header) - grid.text_columns)
    body = [r"\hline", line(grid.header), r"\hline", *map(line, grid.rows), r"\hline"]
    return "\n".join([rf"\begin{{tabular}}{{{sides}}}", *body, r"\end{tabular}"])


POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 62rem;
  margin: 0 auto; padding: 1.5rem 1rem 3rem; overflow-wrap: break-word; }
h1 { font-size: 1.7rem; line-height: 1.25; margin: 0 0 .3rem; }
h2 { font-size: 1.2rem; margin: 2rem 0 .5rem; padding-top: .8rem; border-top: 1px solid #d5dae1; }
h3 { font-size: 1rem; margin: 1.3rem 0 .3rem; }
p, ul { margin: .5rem 0; }
.quiet, figcaption { color: #566170; font-size: .9rem; }
.lead { font-size: 1.15rem; }
.warning { background: #fff4e0; border-left: 4px solid #c77700; padding: .5rem .8rem; }
.warning strong { font-weight: 500; }
.cards { display: flex; flex-wrap: wrap; gap: .6rem; margin: 1rem 0; }
.cards div { flex: 1 1 6rem; border: 1px solid #d5dae1; border-radius: 6px; padding: .5rem .8rem; }
.cards b { display: block; font-size: 1.5rem; }
.figures { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(20rem, 100%), 1fr));
  gap: 1rem 1.5rem; }
figure { margin: 0; }
img { width: 100%; max-width: 800px; height: auto; }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums;
  margin: .5rem 0; }
th, td { padding: .15rem .6rem; vertical-align: top; }
th { border-bottom: 1px solid #1c2430; }
td[style*="right"] { white-space: nowrap; }
td:first-child { max-width: 22rem; }
tbody tr:nth-child(even) { background: #f3f5f8; }
@media print {
  body { font-size: 10pt; max-width: none; padding: 0; }
  div { overflow: visible !important; }
  table, .quiet, figcaption { font-size: 8.5pt; }
  tr, figure, .cards { break-inside: avoid; }
  h2, h3 { break-after: avoid; }
}
"""


def html_page(title: str, body: str) -> str:
    """`title` is text, and `body` is HTML."""
    return "\n".join(
        [
            "<!doctype html>",
            '<html lang="en">',
            '<head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
            f"<title>{escaped(title)}</title>",
            f"<style>{STYLE}</style></head>",
            f"<body>\n{body}\n</body></html>\n",
        ]
    )
