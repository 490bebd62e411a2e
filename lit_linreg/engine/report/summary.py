"""What the summary says, for a terminal and for a notebook alike.

What the summary says of cross-validation.

What the commands print.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lit_linreg.engine.report.coefficients import coefficient_section
from lit_linreg.engine.report.markup import Grid, Paragraph, Section, as_text, number, text_lines
from lit_linreg.engine.stats.metrics import CrossValidation, HuberMetrics, Metrics, QuantileMetrics
from lit_linreg.engine.stats.records import RanOn
from lit_linreg.errors import Note, counted, listing

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

_KINDS = {
    "random": "random folds",
    "ordered": "folds of consecutive rows",
    "group": "folds of whole groups",
    "time": "folds in time, each trained on its past",
}


def folds_paragraph(cv: CrossValidation, target: int | None) -> Paragraph:
    """How the folds were made, and how far one target's scores spread over them."""
    text = f"cv: {cv.folds:,} {_KINDS[cv.split]}."
    if target is not None:
        errors = np.array([fold.rmse[target] for fold in cv.per_fold])
        text += f" RMSE by fold: {_spread(errors)}."
        r2 = np.array([fold.r2[target] for fold in cv.per_fold])
        if not np.isnan(r2).any():
            text += f" R2: {_spread(r2)}."
    if cv.optimistic:
        text += " These scores are optimistic, since the same folds chose alpha."
    return Paragraph(text)


def _spread(values: np.ndarray) -> str:
    ends = f"{number(values.min(), 3)} to {number(values.max(), 3)}"
    return f"{ends}, sd {number(values.std(ddof=1), 2)}"


MAX_TARGETS = 3  # more than this get a row each, in place of their tables
MAX_TARGET_ROWS = 40
METRICS = ["MSE", "RMSE", "MAE", "R2"]
KINDS = {"number": "Numbers", "date": "Dates, as days since 1970", "label": "Labels"}


def summary_sections(results: Results) -> list[Section]:
    sections = [opening(results)]
    if len(results.targets) > MAX_TARGETS:
        sections.append(target_section(results))
    else:
        for target in range(len(results.targets)):
            sections += [coefficient_section(results, target), score_section(results, target)]
    closing = note_paragraphs(note for note in results.notes if note.code != "not_converged")
    if results.ran_on is not None:
        closing.append(Paragraph(ran_on(results.ran_on)))
    closing.append(Paragraph(verdict(results), warning=results.converged is False))
    return [*sections, closing]


def opening(results: Results) -> Section:
    rows = ", ".join(f"{count:,} {name}" for name, count in results.rows.items() if count)
    terms = counted(len(results.terms), "term")
    lines = [f"{results.data}: {listing(results.targets)} from {terms}. Rows: {rows}."]
    if results.formula is not None:
        lines.append(f"Formula: {results.formula}")
    if results.where is not None:
        lines.append(f"Where: {results.where}")
    levels = results.reference_levels
    for kind, title in KINDS.items():
        names = [name for name, read_as in results.columns.items() if read_as == kind]
        against = levels if kind == "label" else {}
        shown = [f"{name} (against {against[name]})" if name in against else name for name in names]
        if shown:
            lines.append(f"{title}: {listing(shown, 14)}.")
    if made := [name for name in levels if results.columns.get(name) != "label"]:
        shown = [f"{name} (against {levels[name]})" for name in made]
        lines.append(f"Labels made by the formula: {listing(shown, 14)}.")
    if results.absorbed:
        shown = [f"{name} ({counted(count, 'level')})" for name, count in results.absorbed.items()]
        lines.append(f"Absorbed: {listing(shown)}.")
    return [Paragraph(line) for line in lines]


def score_section(results: Results, target: int) -> Section:
    folds = [] if results.cv is None else [folds_paragraph(results.cv, target)]
    return [scores(results, target), *folds]


def scores(results: Results, target: int) -> Grid:
    solvers = {
        "SGD": results.sgd,
        "analytic": results.analytic,
        "predict the mean" if results.loss == "mse" else "best constant": results.baseline,
    }
    header = ["", "", *metric_names(results.analytic.train)]
    original = results.traces.originals[target]
    if original is not None:
        header += [f"{original}: RMSE", "MAE", "R2"]
    rows = []
    for split in ("train", "val", "test"):
        heading = split
        for name, scored in solvers.items():
            if scored is None or (metrics := getattr(scored, split)) is None:
                continue
            cells = metric_cells(metrics, target)
            if original is not None and (own := (scored.original_units or {}).get(split)):
                cells += metric_cells(own, target)[1:]
            rows.append([heading, name, *cells])
            heading = ""
    if results.cv is not None:
        cells = ["cv", "analytic", *metric_cells(results.cv.metrics, target)]
        rows.append([*cells, *[""] * (len(header) - len(cells))])
    return Grid(header, rows, text_columns=2)


def target_section(results: Results) -> Section:
    """A row for each target, as for a linear probe: the scores of the weights that were saved."""
    served = results.sgd or results.analytic
    split = "test" if served.test else "val" if served.val else "train"
    metrics = getattr(served, split)
    header = ["target", *(f"{split} {name}" for name in metric_names(metrics))]
    header += ["train R2"] if split != "train" else []
    header += ["cv RMSE", "cv R2"] if results.cv is not None else []
    header += ["ridge alpha"] if results.ridge.any() else []
    header += ["lasso alpha", "terms kept"] if results.lasso.any() else []
    rows = []
    for target, name in enumerate(results.targets[:MAX_TARGET_ROWS]):
        rows.append([name, *metric_cells(metrics, target)])
        if split != "train":
            rows[-1].append(metric_cells(served.train, target)[-1])
        if results.cv is not None:
            rows[-1] += metric_cells(results.cv, target)[1::2]
        if results.ridge.any():
            rows[-1].append(number(results.ridge[target], 4))
        if results.lasso.any():
            kept = np.count_nonzero(served.weight[target])
            rows[-1] += [number(results.lasso[target], 4), f"{kept:,}"]
    if (more := len(results.targets) - MAX_TARGET_ROWS) > 0:
        rows.append([f"... and {counted(more, 'more target')}, in results.json."])
    line = "The coefficients are in coefficients.csv."
    if len(r2 := metrics.r2[~np.isnan(metrics.r2)]):
        spread = f"median {np.median(r2):z.4f}, from {r2.min():z.4f} to {r2.max():z.4f}"
        line = f"R2 on the {split} rows: {spread}. {line}"
    if any(test.factor is None for test in results.analytic.tests):
        line += " The tests are in results.json."
    folds = [] if results.cv is None else [folds_paragraph(results.cv, None)]
    return [Grid(header, rows), Paragraph(line), *folds]


def metric_names(metrics: Metrics) -> list[str]:
    """A robust loss stands in for the MSE, whose root is there anyway."""
    if isinstance(metrics, QuantileMetrics):
        return ["pinball", "below", *METRICS[1:]]
    return ["Huber loss", *METRICS[1:]] if isinstance(metrics, HuberMetrics) else METRICS


def metric_cells(metrics: Metrics, target: int) -> list[str]:
    r2 = float(metrics.r2[target])
    errors = [number(values[target], 6) for values in (metrics.mse, metrics.rmse, metrics.mae)]
    if isinstance(metrics, QuantileMetrics):
        below = metrics.below[target]
        errors[:1] = [
            number(metrics.pinball[target], 6),
            "-" if np.isnan(below) else f"{below:.1%}",
        ]
    elif isinstance(metrics, HuberMetrics):
        errors[0] = number(metrics.huber[target], 6)
    return [*errors, f"{r2:z.4f}" if abs(r2) < 1e4 else number(r2, 4)]


def note_paragraphs(notes: Iterable[Note]) -> Section:
    return [
        Paragraph(f"{'Warning' if note.serious else 'Note'}: {note.message}", note.serious)
        for note in notes
    ]


def ran_on(run: RanOn) -> str:
    counts = Counter(rank.device for rank in run.ranks)
    place = listing((name if n == 1 else f"{n} x {name}" for name, n in counts.items()), 4)
    if len(run.ranks) > 1:
        hosts = counted(len({rank.host for rank in run.ranks}), "host")
        how = ", ".join(filter(None, [run.strategy, run.backend]))
        place = f"{len(run.ranks)} ranks ({how}) on {hosts}: {place},"
    speed = f"{run.rows_per_second:,.0f} rows a second"
    return f"Ran on {place} in {number(run.seconds, 2)} s, at {speed}."


def verdict(results: Results) -> str:
    if results.sgd is None:
        return "Solved analytically; SGD was not run."
    if not results.converged:
        return "Warning: " + next(n.message for n in results.notes if n.code == "not_converged")
    return (
        f"SGD converged to the analytic solution in {counted(results.sgd.epochs, 'epoch')}: "
        f"gap {results.gap:.1e}, coefficient gap {results.coefficient_gap:.1e}."
    )


def summary(results: Results) -> str:
    return as_text(summary_sections(results))


def note_lines(notes: Iterable[Note]) -> list[str]:
    return text_lines(note_paragraphs(notes))


def scores_table(heading: str, targets: Sequence[str], metrics: Metrics) -> str:
    rows = [[name, *metric_cells(metrics, target)] for target, name in enumerate(targets)]
    return as_text([[Grid([heading, *metric_names(metrics)], rows)]])
