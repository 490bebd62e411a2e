"""`compare`: a table of several runs side by side. It imports neither torch nor Lightning."""

import io
import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lit_linreg.engine.files import CsvWriter, write_text
from lit_linreg.engine.locations import Location, locate
from lit_linreg.engine.report.comparison import (
    Line,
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
    html_page,
    note_paragraphs,
    number,
)
from lit_linreg.errors import FitWarning, InputError, counted

if TYPE_CHECKING:
    import pandas as pd

MAX_PRINTED_TERMS = 60
UNDERSTATED_MARK = "!"


def compare(*runs: Any) -> "Comparison":
    """Return a table of the runs' coefficients, their scores, and the options that differ.

    A `FitWarning` is issued if the scores are not comparable, for instance because the runs were
    tested on different rows.

    Args:
        runs: Each is a run's folder, a folder of runs, a fitted model or a model's `results`. A
            folder may be a URL or a glob. You can also pass one list of these, or one dict whose
            keys become the headings.
    """
    comparison = Comparison(gather_runs(runs))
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

    def __init__(self, runs: Sequence[FinishedRun]) -> None:
        self._runs = runs
        columns = run_columns(runs)
        self._headings = [column.heading for column in columns]
        self._lines = comparison_lines(columns)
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
                text = html_page("Runs side by side", as_html(self._sections()))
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
        previous_part = "target"
        for line in self._lines:
            part = "coefficient" if line.part == "se" else line.part
            if part == "coefficient" and line.name in hidden:
                continue
            if part != previous_part:
                rows.append([""] * len(header))
            previous_part = part
            name = "" if line.part == "se" else line.name
            rows.append([name, *_format_cells(line)])

        remarks: Section = []
        if any(line.part == "se" for line in self._lines):
            remarks.append(Paragraph("Standard errors are in brackets."))
        if any(line.understated for line in self._lines):
            remarks.append(Paragraph(f"An error marked {UNDERSTATED_MARK} may be far too small."))
        if hidden:
            remarks.append(Paragraph(f"{counted(len(hidden), 'more term')} only in a saved table."))
        return [[Grid(header, rows)], remarks + self.caveats()]

    def _csv_text(self) -> str:
        text = io.StringIO()
        writer = CsvWriter(text)
        no_cells = [None] * len(self._headings)
        writer.write_rows([["part", "name", *self._headings]])
        writer.write_rows([line.part, line.name, *line.cells] for line in self._lines)
        writer.write_rows(["warning", message, *no_cells] for message in self.warnings)
        writer.write_rows(["note", note.message, *no_cells] for note in self.notes)
        return text.getvalue()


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
