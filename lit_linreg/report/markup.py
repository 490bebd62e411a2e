"""Paragraphs and tables as Markdown or LaTeX. Their content is never read as markup."""

import re
from collections.abc import Iterable

from lit_linreg.errors import printable
from lit_linreg.report.layout import Grid, Section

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
