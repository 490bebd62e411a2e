"""`compare`: a table of several runs side by side. It imports neither torch nor Lightning."""

import io
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lit_linreg.engine.files import CsvWriter, write_text
from lit_linreg.engine.locations import Location, locate
from lit_linreg.engine.report.comparison import (
    STAR_LEVELS,
    Line,
    all_terms,
    comparison_lines,
    comparison_notes,
    comparison_warnings,
    run_columns,
    save_gap_curves,
)
from lit_linreg.engine.report.finished_runs import FinishedRun, gather_runs
from lit_linreg.engine.report.folder import is_run_file
from lit_linreg.engine.report.markup import (
    Grid,
    Paragraph,
    Section,
    as_html,
    as_latex,
    as_markdown,
    as_text,
    note_paragraphs,
    number,
)
from lit_linreg.engine.report.page import element, html_page, page_sections
from lit_linreg.engine.report.term_patterns import matching_terms
from lit_linreg.errors import FitWarning, InputError, counted, python_errors

if TYPE_CHECKING:
    import pandas as pd

MAX_PRINTED_TERMS = 60
UNDERSTATED_MARK = "!"
# `to_frame` and the CSV have these rows. A formatted table says the same under the coefficients.
_UNSHOWN_LINES = (("fit", "absorbed"), ("fit", "standard errors"))

# One regular expression, or several of which any may match.
Patterns = str | Sequence[str] | None


def compare(
    *runs: Any, keep: Patterns = None, drop: Patterns = None, stars: bool = False
) -> "Comparison":
    """Return a table of the runs' coefficients, their scores, and the options that differ.

    A `FitWarning` is issued if the scores are not comparable, for instance because the runs were
    tested on different rows.

    Args:
        runs: Each is a run's folder, a folder of runs, a fitted model or a model's `results`. A
            folder may be a URL or a glob. You can also pass one list of these, or one dict whose
            keys become the headings.
        keep: A regular expression, or a list of them. Only the terms that have a match are shown.
        drop: The same, for terms to leave out.
        stars: Whether to mark the coefficients whose p-values are below 0.1, 0.05 and 0.01.
    """
    finished = gather_runs(runs)
    with python_errors():
        comparison = Comparison(finished, keep=keep, drop=drop, stars=stars)
    for message in comparison.warnings:
        warnings.warn(message, FitWarning, stacklevel=2)
    return comparison


class Comparison:
    """The table that `compare` returns. Print it, `save` it, or convert it with `to_frame`.

    Attributes:
        warnings: The reasons, if any, why the runs' scores are not comparable.
        notes: What to know before reading the coefficients, each with a `code` and a `message`.
            They include the runs' own warnings, and their notes on standard errors.
    """

    def __init__(
        self,
        runs: Sequence[FinishedRun],
        keep: Patterns = None,
        drop: Patterns = None,
        stars: bool = False,
    ) -> None:
        if not isinstance(stars, bool):
            raise InputError(f"--stars must be true or false, not {stars!r}.")
        self._runs = runs
        columns = run_columns(runs)
        self._headings = [column.heading for column in columns]
        terms = all_terms(columns)
        kept = set(terms) if keep is None else matching_terms(terms, keep, flag="--keep")
        dropped = set() if drop is None else matching_terms(terms, drop, flag="--drop")
        shown = [term for term in terms if term in kept and term not in dropped]
        self._terms_left_out = len(terms) - len(shown)
        self._stars = stars
        self._lines = comparison_lines(columns, terms=shown, stars=stars)
        self.warnings = comparison_warnings(runs)
        self.notes = comparison_notes(runs)

    def __repr__(self) -> str:
        return as_text(self._sections(MAX_PRINTED_TERMS))

    def _repr_html_(self) -> str:
        return as_html(self._sections(MAX_PRINTED_TERMS))

    def to_frame(self) -> "pd.DataFrame":
        """Return the table at full precision, with a column for each target of each run.

        The index has two levels, `part` and `name`, as in `("score", "test RMSE")`.
        """
        import pandas as pd  # pandas is slow to import, and the command does not need it.

        labels = [(line.part, line.name) for line in self._lines]
        return pd.DataFrame(
            [line.cells for line in self._lines],
            index=pd.MultiIndex.from_tuples(labels, names=["part", "name"]),
            columns=self._headings,
            dtype=object,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole table in the format that the suffix names: .md, .tex, .csv or .html."""
        file = self._checked_output(path)
        match file.suffix.lower():
            case ".md":
                text = as_markdown(self._sections())
            case ".tex":
                text = as_latex(self._sections())
            case ".html" | ".htm":
                text = self._html_page()
            case ".csv":
                text = self._csv_text()
            case _:
                raise InputError(
                    f"The table is written as .md, .tex, .csv or .html, not as {path}."
                )
        write_text(file, text)

    def save_figure(self, path: str | os.PathLike[str]) -> None:
        """Plot each run's gap between SGD and the analytic solution, as .png, .pdf or .svg."""
        save_gap_curves(self._runs, self._checked_output(path))

    def caveats(self) -> Section:
        """Return the warnings and the notes as the paragraphs that are shown under the table."""
        paragraphs = [Paragraph(f"Warning: {message}", warning=True) for message in self.warnings]
        return [*paragraphs, *note_paragraphs(self.notes)]

    def _checked_output(self, path: str | os.PathLike[str]) -> Location:
        file = locate(path).expanduser()
        if is_run_file(file.resolve()) or any(run.depends_on(file.resolve()) for run in self._runs):
            raise InputError(
                f"{path} would overwrite a run's own file or its data. Choose another name."
            )
        return file

    def _sections(self, max_terms: int | None = None) -> list[Section]:
        """Return two sections: the formatted table, and the remarks that go below it.

        With `max_terms`, only that many terms have their coefficients shown.
        """
        terms = [line.name for line in self._lines if line.part == "coefficient"]
        hidden = set(terms[max_terms:] if max_terms else [])
        header = ["", *self._headings]
        rows: list[list[str]] = []
        stars = {line.name: line.cells for line in self._lines if line.part == "stars"}
        previous_part = "target"
        for line in self._lines:
            part = "coefficient" if line.part == "se" else line.part
            is_hidden = part == "coefficient" and line.name in hidden
            if is_hidden or part == "stars" or (part, line.name) in _UNSHOWN_LINES:
                continue
            if part != previous_part:
                rows.append([""] * len(header))
            previous_part = part
            name = "" if line.part == "se" else line.name
            cells = _format_cells(line)
            if self._stars and part == "coefficient":
                cells = _with_stars(cells, stars.get(name))
            rows.append([name, *cells])
        return [[Grid(header, rows)], self._remarks(hidden_terms=len(hidden)) + self.caveats()]

    def _remarks(self, hidden_terms: int) -> Section:
        """Return the paragraphs that explain the table's marks, and count the terms it lacks."""
        remarks: Section = []
        if any(line.part == "se" for line in self._lines):
            remarks.append(Paragraph("Standard errors are in brackets."))
        if any(line.understated for line in self._lines):
            remarks.append(Paragraph(f"An error marked {UNDERSTATED_MARK} may be far too small."))
        if self._stars:
            levels = enumerate(STAR_LEVELS, start=1)
            key = ", ".join(f"{'*' * count} p < {level}" for count, level in levels)
            remarks.append(Paragraph(f"Stars: {key}. A term with no standard error gets no stars."))
        if self._terms_left_out:
            remarks.append(Paragraph(f"Not shown: {counted(self._terms_left_out, 'term')}."))
        if hidden_terms:
            more = counted(hidden_terms, "more term")
            remarks.append(Paragraph(f"{more} only in a saved table."))
        return remarks

    def _html_page(self) -> str:
        title = f"A comparison of {counted(len(self._runs), 'run')}"
        introduction = (
            "Each column is one run, or one target of a run. The coefficients come first, then the "
            "scores, and then the options that differ. If the columns do not fit side by side, "
            "they continue in another table below."
        )
        body = [
            element("h1", title),
            element("p", introduction, style="intro"),
            page_sections(self._sections()),
        ]
        return html_page(title, body)

    def _csv_text(self) -> str:
        text = io.StringIO()
        writer = CsvWriter(text)
        no_cells = [None] * len(self._headings)
        writer.write_rows([["part", "name", *self._headings]])
        writer.write_rows([line.part, line.name, *line.cells] for line in self._lines)
        writer.write_rows(["warning", message, *no_cells] for message in self.warnings)
        writer.write_rows(["note", note.message, *no_cells] for note in self.notes)
        return text.getvalue()


def _with_stars(cells: list[str], stars: list[str | None] | None) -> list[str]:
    """Append each cell's stars, padded to one width so that the numbers stay aligned."""
    marks = stars or [None] * len(cells)
    return [
        cell and cell + (mark or "").ljust(len(STAR_LEVELS))
        for cell, mark in zip(cells, marks, strict=True)
    ]


def _format_cells(line: Line) -> list[str]:
    cells = [_format_cell(cell, line) for cell in line.cells]
    for index in line.understated:
        cells[index] = f"{UNDERSTATED_MARK} {cells[index]}"
    return cells


def _format_cell(cell: Any, line: Line) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    if isinstance(cell, int):
        return f"{cell:,}"
    if line.part == "se":
        return f"({number(cell, 3)})"
    if line.part == "score" and line.name.endswith("R2") and abs(cell) < 1e4:
        return f"{cell:z.4f}"
    return number(cell, 3 if line.part == "fit" else 5)
