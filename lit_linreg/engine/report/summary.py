"""The summary of a fit: what the command prints at the end, and what `print(results)` shows.

The summary is a list of sections (see markup.py), so it can be rendered as text or as HTML.
Arguments named `target` are indices into `results.targets`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.report.coefficients import (
    LARGEST_TERMS,
    MAX_LINES,
    coefficient_section,
    lists_weights,
    wide_solver_sentence,
)
from lit_linreg.engine.report.folder import COEFFICIENTS_CSV, COEFFICIENTS_PARQUET, RESULTS
from lit_linreg.engine.report.markup import (
    Grid,
    Paragraph,
    Section,
    as_html,
    as_text,
    note_paragraphs,
    number,
    text_lines,
)
from lit_linreg.engine.report.results_fields import headline_split
from lit_linreg.engine.solvers.losses import LOSSES
from lit_linreg.engine.stats.records import ClassMetrics, CrossValidation, Metrics, RanOn
from lit_linreg.engine.terms.formula import list_widest
from lit_linreg.errors import Note, counted, listing

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

# With more targets than this, each gets one row of scores instead of tables of its own.
MAX_DETAILED_TARGETS = 3
MAX_TARGET_ROWS = 40
MAX_LISTED_COLUMNS = 14

# The scores of `Loss.metric_names` that get a column, where they take the place of the MSE.
_LOSS_HEADINGS = {"huber": "Huber loss", "pinball": "pinball", "below": "below"}
_HEADINGS = {"mse": "MSE", "rmse": "RMSE", "mae": "MAE", "r2": "R2", **_LOSS_HEADINGS}
_COMMON_METRICS = ("rmse", "mae", "r2")
_COLUMN_KINDS = {
    "number": "Numeric columns",
    "date": "Date columns, as days since 1970",
    "label": "Categorical columns",
}
_FOLD_KINDS = {
    "random": "random folds",
    "ordered": "folds of consecutive rows",
    "group": "folds of whole groups",
    "time": "folds in time, each predicted from earlier rows",
}


class FullResults(NamedTuple):
    """The names of the places in which a reader finds what the summary has no room for."""

    coefficients: str
    everything: str


IN_MEMORY = FullResults(coefficients="results.to_frame()", everything="results.to_dict()")


class Summary(str):
    """The summary as text, which a terminal shows without quotes, and a notebook as HTML."""

    html: str

    @classmethod
    def of(cls, results: Results) -> Summary:
        """Return the summary of a fit."""
        sections = summary_sections(results)
        text = cls(as_text(sections))
        text.html = as_html(sections)
        return text

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def in_files(results: Results) -> FullResults:
    """Return the names of the files in which a saved run has its full results."""
    coefficients = COEFFICIENTS_CSV if lists_weights(results) else COEFFICIENTS_PARQUET
    return FullResults(coefficients=coefficients, everything=RESULTS)


def summary(results: Results, saved: bool = False) -> str:
    """Return the summary of a fit as plain text. It refers to a run's files only if `saved`."""
    return as_text(summary_sections(results, in_files(results) if saved else IN_MEMORY))


def summary_sections(results: Results, full: FullResults = IN_MEMORY) -> list[Section]:
    """Return the summary's sections: the data, the coefficients, the scores and the notes."""
    sections = [data_section(results)]
    if len(results.targets) > MAX_DETAILED_TARGETS:
        sections.append(_many_targets_section(results, full))
    else:
        max_lines = LARGEST_TERMS if results.traces.is_wide else MAX_LINES
        for target in range(len(results.targets)):
            sections.append(coefficient_section(results, target, full.coefficients, max_lines))
            if not results.has_classes:
                sections.append(score_section(results, target))
    if results.has_classes:
        sections.append(accuracy_section(results))
    # The note that SGD has not converged is held back for the last line.
    closing = note_paragraphs(note for note in results.notes if note.code != "not_converged")
    if results.ran_on is not None:
        closing.append(Paragraph(hardware_sentence(results.ran_on)))
    closing.append(Paragraph(convergence_sentence(results), warning=results.converged is False))
    return [*sections, closing]


def data_section(results: Results) -> Section:
    """Return the opening lines, which say what was fitted and how each column was read."""
    rows = ", ".join(f"{count:,} {split}" for split, count in results.rows.items() if count)
    terms = counted(len(results.terms), "term")
    targets = listing(results.targets)
    lines = [f"{results.data}: predicting {targets} from {terms}. Rows: {rows}."]
    if results.val_data is not None:
        lines.append(f"Validation rows: {results.val_data}.")
    if results.test_data is not None:
        lines.append(f"Test rows: {results.test_data}.")
    if results.formula is not None:
        lines.append(f"Formula: {results.formula}")
    if results.where is not None:
        lines.append(f"Row filter: {results.where}")

    references = results.reference_levels

    def with_reference(name: str) -> str:
        return f"{name} (reference: {references[name]})" if name in references else name

    for kind, title in _COLUMN_KINDS.items():
        names = [name for name, read_as in results.columns.items() if read_as == kind]
        if kind == "label":
            names = [with_reference(name) for name in names]
        if names:
            lines.append(f"{title}: {listing(names, MAX_LISTED_COLUMNS)}.")
    made = [with_reference(name) for name in references if results.columns.get(name) != "label"]
    if made:
        lines.append(f"Categories made by the formula: {listing(made, MAX_LISTED_COLUMNS)}.")
    if results.traces.is_wide and len(results.traces.groups) > 1:
        widths = {name: len(terms) for name, terms in results.traces.groups.items()}
        lines.append(f"Largest groups of terms: {list_widest(widths)}.")
    if results.absorbed:
        shown = [f"{name} ({counted(count, 'level')})" for name, count in results.absorbed.items()]
        lines.append(f"Absorbed fixed effects: {listing(shown)}.")
    return [Paragraph(line) for line in lines]


def score_section(results: Results, target: int) -> Section:
    """Return one target's table of scores, with a line on the folds if it was cross-validated."""
    section: Section = [_score_grid(results, target)]
    if results.cv is not None:
        section.append(_folds_paragraph(results.cv, target))
    return section


def accuracy_section(results: Results) -> Section:
    """Return the share of each split's rows whose class each solver predicts correctly."""
    splits = [split for split in ("train", "val", "test") if results.rows[split]]
    solvers = {
        "SGD": results.sgd,
        "analytic": results.analytic,
        "most common class": results.baseline,
    }
    header = ["accuracy", *splits]
    rows = {
        solver: [_percent(getattr(scored, split).accuracy) for split in splits]
        for solver, scored in solvers.items()
        if scored is not None
    }
    folds: Section = []
    if results.cv is not None and isinstance(results.cv.metrics, ClassMetrics):
        header.append("cv")
        for solver, cells in rows.items():
            cells.append(_percent(results.cv.metrics.accuracy) if solver == "analytic" else "")
        if len(results.targets) <= MAX_DETAILED_TARGETS:  # Otherwise it is under their scores.
            folds.append(_folds_paragraph(results.cv, target=None))
    return [Grid(header, [[solver, *cells] for solver, cells in rows.items()]), *folds]


def scores_table(heading: str, targets: Sequence[str], metrics: Metrics) -> str:
    """Return the table that `validate` and `test` print: a row of scores for each target."""
    names = _metric_names(metrics)
    header = [heading, *(_HEADINGS[name] for name in names)]
    rows = [[name, *_cells(metrics, names, target)] for target, name in enumerate(targets)]
    section: Section = [Grid(header, rows)]
    if isinstance(metrics, ClassMetrics):
        section.append(Paragraph(f"Accuracy: {_percent(metrics.accuracy)}."))
    return as_text([section])


def note_lines(notes: Iterable[Note]) -> list[str]:
    """Return notes as wrapped lines for a terminal."""
    return text_lines(note_paragraphs(notes))


def hardware_sentence(ran_on: RanOn) -> str:
    """Return a sentence that says which devices the fit ran on, and how fast."""
    counts = Counter(rank.device for rank in ran_on.ranks)
    devices = [name if count == 1 else f"{count} x {name}" for name, count in counts.items()]
    place = listing(devices, 4)
    if len(ran_on.ranks) > 1:
        hosts = counted(len({rank.host for rank in ran_on.ranks}), "host")
        strategy = ", ".join(filter(None, [ran_on.strategy, ran_on.backend]))
        place = f"{len(ran_on.ranks)} ranks ({strategy}) on {hosts}: {place},"
    speed = f"{ran_on.rows_per_second:,.0f} rows a second"
    return f"Ran on {place} in {number(ran_on.seconds, 2)} s, at {speed}."


def convergence_sentence(results: Results) -> str:
    """Return the summary's last line, which says whether SGD reached the analytic solution."""
    if results.sgd is None:
        return "Solved analytically; SGD was not run."
    if not results.converged:
        note = next(note for note in results.notes if note.code == "not_converged")
        return f"Warning: {note.message}"
    return (
        f"SGD converged to the analytic solution in {counted(results.sgd.epochs, 'epoch')}: "
        f"gap {results.gap:.1e}, coefficient gap {results.coefficient_gap:.1e}."
    )


def _score_grid(results: Results, target: int) -> Grid:
    """Return a row for each split and solver. A log(y) target is also scored in the units of y."""
    baseline = "predict the mean" if LOSSES[results.loss].is_quadratic else "best constant"
    solvers = {"SGD": results.sgd, "analytic": results.analytic, baseline: results.baseline}
    names = _metric_names(results.analytic.train)
    header = ["", "", *(_HEADINGS[name] for name in names)]
    original = results.traces.originals[target]
    if original is not None:
        header += [f"{original}: RMSE", "MAE", "R2"]
    rows = []
    for split in ("train", "val", "test"):
        heading = split  # Only the first row of a split names it.
        for solver, scored in solvers.items():
            if scored is None or getattr(scored, split) is None:
                continue
            cells = _cells(getattr(scored, split), names, target)
            unlogged = (scored.original_units or {}).get(split)
            if original is not None and unlogged is not None:
                cells += _cells(unlogged, _COMMON_METRICS, target)
            rows.append([heading, solver, *cells])
            heading = ""
    if results.cv is not None:
        row = ["cv", "analytic", *_cells(results.cv.metrics, names, target)]
        rows.append(row + [""] * (len(header) - len(row)))
    return Grid(header, rows, text_columns=2)


def _many_targets_section(results: Results, full: FullResults) -> Section:
    """Return a row of scores for each of the first `MAX_TARGET_ROWS` targets, and no coefficients.

    The scores are those of the saved weights, on the test, validation or training rows, whichever
    is the first of these to exist.
    """
    saved = results.sgd or results.analytic
    split = headline_split(results.rows)
    metrics: Metrics = getattr(saved, split)
    targets = range(min(len(results.targets), MAX_TARGET_ROWS))

    def column(scores: Metrics, name: str) -> list[str]:
        return [_cell(scores, name, target) for target in targets]

    columns = {"target": results.targets[:MAX_TARGET_ROWS]}
    for name in _metric_names(metrics):
        columns[f"{split} {_HEADINGS[name]}"] = column(metrics, name)
    if split != "train":
        columns["train R2"] = column(saved.train, "r2")
    if results.cv is not None:
        columns["cv RMSE"] = column(results.cv, "rmse")
        columns["cv R2"] = column(results.cv, "r2")
    if results.ridge.any():
        columns["ridge alpha"] = [number(results.ridge[target], 4) for target in targets]
    if results.lasso.any():
        columns["lasso alpha"] = [number(results.lasso[target], 4) for target in targets]
        columns["terms kept"] = [f"{np.count_nonzero(saved.weight[each]):,}" for each in targets]
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    omitted = len(results.targets) - len(targets)
    if omitted:
        rows.append([f"... and {counted(omitted, 'more target')}, in {full.everything}."])

    sentences = []
    r2 = metrics.r2[~np.isnan(metrics.r2)]
    if len(r2):
        spread = f"median {np.median(r2):z.4f}, from {r2.min():z.4f} to {r2.max():z.4f}"
        sentences.append(f"R2 on the {split} rows: {spread}.")
    duality_gap = results.analytic.duality_gap
    if results.traces.is_wide and duality_gap is not None:
        sentences.append(wide_solver_sentence(results, duality_gap.max()))
    sentences.append(f"The coefficients are in {full.coefficients}.")
    if any(test.factor is None for test in results.analytic.tests):
        sentences.append(f"The tests are in {full.everything}.")
    section: Section = [Grid(list(columns), rows), Paragraph(" ".join(sentences))]
    if results.cv is not None:
        section.append(_folds_paragraph(results.cv, target=None))
    return section


def _folds_paragraph(cv: CrossValidation, target: int | None) -> Paragraph:
    """Say how the folds were made and, given a target, how its scores vary between them."""
    text = f"Cross-validation (cv): {cv.folds:,} {_FOLD_KINDS[cv.split]}."
    if target is not None:
        rmse = np.array([fold.rmse[target] for fold in cv.per_fold])
        text += f" RMSE by fold: {_range_and_sd(rmse)}."
        r2 = np.array([fold.r2[target] for fold in cv.per_fold])
        if not np.isnan(r2).any():
            text += f" R2: {_range_and_sd(r2)}."
    if cv.optimistic:
        text += " These scores are optimistic, since the same folds chose alpha."
    return Paragraph(text)


def _percent(share: float) -> str:
    return "-" if np.isnan(share) else f"{share:.2%}"


def _range_and_sd(values: Floats) -> str:
    extent = f"{number(values.min(), 3)} to {number(values.max(), 3)}"
    return f"{extent}, sd {number(values.std(ddof=1), 2)}"


def _metric_names(metrics: Metrics) -> list[str]:
    """Return the names of the scores to show.

    The scores of a Huber or quantile loss replace the MSE, since the RMSE is shown anyway.
    """
    of_loss = [name for name in _LOSS_HEADINGS if hasattr(metrics, name)]
    return [*(of_loss or ["mse"]), *_COMMON_METRICS]


def _cells(metrics: Metrics, names: Sequence[str], target: int) -> list[str]:
    return [_cell(metrics, name, target) for name in names]


def _cell(metrics: Metrics, name: str, target: int) -> str:
    value = float(getattr(metrics, name)[target])
    if name == "r2":
        return f"{value:z.4f}" if abs(value) < 1e4 else number(value, 4)
    if name == "below":
        return "-" if np.isnan(value) else f"{value:.1%}"
    return number(value, 6)
