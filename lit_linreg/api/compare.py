"""`compare`: runs side by side. It imports neither torch nor Lightning."""

import csv
import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lit_linreg.engine.files import spreadsheet_text, write_text
from lit_linreg.engine.report.compare.runs import Run, gather_runs
from lit_linreg.engine.report.compare.table import Line, columns_of, comparison_lines, doubts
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
    number,
)
from lit_linreg.errors import FitWarning, InputError, counted

if TYPE_CHECKING:
    import pandas as pd

MAX_PRINTED_TERMS = 60


def compare(*runs: Any) -> "Comparison":
    """Set runs side by side. Issues a `FitWarning` if their scores do not compare.

    Args:
        runs: Runs' folders, folders of runs, fitted models or their `results`; or one list of
            these; or one dict of them, whose keys are the headings.
    """
    comparison = Comparison(gather_runs(runs))
    for message in comparison.warnings:
        warnings.warn(message, FitWarning, stacklevel=2)
    return comparison


class Comparison:
    """Print it for the table, or `save` it."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        columns = columns_of(runs)
        self._headings = [column.heading for column in columns]
        self._lines = comparison_lines(columns)
        self.warnings = doubts(runs)

    def __repr__(self) -> str:
        return as_text(self._sections(MAX_PRINTED_TERMS))

    def _repr_html_(self) -> str:
        return as_html(self._sections(MAX_PRINTED_TERMS))

    def to_frame(self) -> "pd.DataFrame":
        """A column for each run, at full precision. The index is each row's part and name."""
        import pandas as pd  # slow to import, and needed only here

        labels = [(line.part, line.name) for line in self._lines]
        index = pd.MultiIndex.from_tuples(labels, names=["part", "name"])
        return pd.DataFrame([line.cells for line in self._lines], index, self._headings, object)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table as Markdown (.md), LaTeX (.tex), CSV or HTML, by the suffix."""
        file = self._free(path)
        match file.suffix.lower():
            case ".md":
                text = as_markdown(self._sections())
            case ".tex":
                text = as_latex(self._sections())
            case ".html" | ".htm":
                text = html_page("Runs side by side", as_html(self._sections()))
            case ".csv":
                text = self._csv()
            case _:
                raise InputError(
                    f"The table is written as .md, .tex, .csv or .html, not as {path}."
                )
        write_text(file, text)

    def save_figure(self, path: str | os.PathLike[str]) -> None:
        """Draw each run's gap by epoch, as PNG, PDF or SVG."""
        from lit_linreg.engine.report.compare.figure import (
            save_overlay,  # matplotlib is slow to import
        )

        save_overlay(self._runs, self._free(path))

    def _free(self, path: str | os.PathLike[str]) -> Path:
        file = Path(path).expanduser()
        if is_run_file(file.resolve()) or any(run.needs(file) for run in self._runs):
            raise InputError(
                f"{path} would overwrite a run's own file or its data. Choose another name."
            )
        return file

    def _sections(self, most_terms: int | None = None) -> list[Section]:
        terms = [line.name for line in self._lines if line.part == "coefficient"]
        hidden = set(terms[most_terms:] if most_terms else [])
        blank = [""] * (1 + len(self._headings))
        rows: list[list[str]] = []
        last_part = "target"
        for line in self._lines:
            part = "coefficient" if line.part == "se" else line.part
            if part == "coefficient" and line.name in hidden:
                continue
            if part != last_part:
                rows.append(blank)
            last_part = part
            rows.append(["" if line.part == "se" else line.name, *_cell_texts(line)])
        remarks: Section = []
        if any(line.part == "se" for line in self._lines):
            remarks.append(Paragraph("Standard errors are in brackets."))
        if hidden:
            remarks.append(Paragraph(f"{counted(len(hidden), 'more term')} only in a saved table."))
        remarks += [Paragraph(f"Warning: {message}", warning=True) for message in self.warnings]
        return [[Grid(["", *self._headings], rows)], remarks]

    def _csv(self) -> str:
        rows: list[list[Any]] = [["part", "name", *self._headings]]
        rows += [[line.part, line.name, *line.cells] for line in self._lines]
        rows += [["warning", message, *[None] * len(self._headings)] for message in self.warnings]
        text = io.StringIO()
        csv.writer(text).writerows(
            [spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row]
            for row in rows
        )
        return text.getvalue()


def _cell_texts(line: Line) -> list[str]:
    def text(cell: Any) -> str:
        if cell is None or isinstance(cell, str):
            return cell or ""
        if isinstance(cell, int):
            return f"{cell:,}"
        if line.part == "se":
            return f"({number(cell, 3)})"
        if line.name.endswith("R2") and line.part == "score" and abs(cell) < 1e4:
            return f"{cell:z.4f}"
        return number(cell, 3 if line.part == "fit" else 5)

    return [text(cell) for cell in line.cells]
