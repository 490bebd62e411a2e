"""The summary as plain text. Nothing here is read as markup."""

import math
import re
import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from lit_linreg.errors import Note, counted, listing, printable
from lit_linreg.stats.findings import BIAS, Findings, Metrics

WIDTH = 100
MOST_TERMS = 30
MOST_TARGETS = 3


def summary(results: Findings) -> str:
    lines = _wrapped(_opening(results))
    for place in range(min(MOST_TARGETS, len(results.targets))):
        lines += ["", *_coefficients(results, place), *_wrapped(_fit_statistics(results, place))]
        lines += ["", *_metrics(results, place)]
    if (more := len(results.targets) - MOST_TARGETS) > 0:
        lines += ["", f"... and {counted(more, 'more target')}, in results.json."]
    lines += ["", *note_lines(n for n in results.notes if n.code != "not_converged")]
    return "\n".join([*lines, *_wrapped([verdict(results)])])


def verdict(results: Findings) -> str:
    if results.sgd is None:
        return "Solved analytically; SGD was not run."
    if not results.converged:
        return "Warning: " + next(n.message for n in results.notes if n.code == "not_converged")
    return (
        f"SGD converged to the analytic solution in {counted(results.sgd.epochs, 'epoch')}: "
        f"gap {results.gap:.1e}, coefficient gap {results.coefficient_gap:.1e}."
    )


def note_lines(notes: Iterable[Note]) -> list[str]:
    return _wrapped(f"{'Warning' if n.serious else 'Note'}: {n.message}" for n in notes)


def scores_table(heading: str, targets: Sequence[str], metrics: Metrics) -> str:
    rows = [[name, *_metric_cells(metrics, place)] for place, name in enumerate(targets)]
    return "\n".join(_table([[heading, "MSE", "RMSE", "MAE", "R2"], *rows], left=1))


def _opening(results: Findings) -> list[str]:
    rows = ", ".join(f"{count:,} {name}" for name, count in results.rows.items() if count)
    terms = counted(len(results.terms), "term")
    lines = [f"{results.data}: {listing(results.targets)} from {terms}. Rows: {rows}."]
    for kind, title in {
        "number": "Numbers",
        "date": "Dates, as days since 1970",
        "label": "Labels",
    }.items():
        names = [name for name, read_as in results.columns.items() if read_as == kind]
        levels = results.reference_levels
        if names:
            shown = (f"{n} (against {levels[n]})" if n in levels else n for n in names)
            lines.append(f"{title}: {listing(shown, 14)}.")
    return lines


def _coefficients(results: Findings, place: int) -> list[str]:
    frame, size = results.to_frame(), len(results.terms) + results.has_bias
    frame = frame.iloc[place * size : (place + 1) * size]
    columns = {"sgd": "SGD"} if results.sgd else {}
    columns["analytic"] = "analytic"
    if results.analytic.weight_se is not None:
        columns |= {"se": "std error", "t": "t", "p": "p", "lower": "95% from", "upper": "to"}
    digits = {"sgd": 6, "analytic": 6, "t": 3, "p": 2}
    rows = [["term" if len(results.targets) == 1 else results.targets[place], *columns.values()]]
    is_level = ~frame.term.isin([BIAS, *results.columns])  # these must not crowd out the others
    shown = is_level.sort_values(kind="stable").index[: MOST_TERMS + 1].sort_values()
    for row in frame.loc[shown].to_dict("records"):
        cells = [_number(row[name], digits.get(name, 4)) for name in columns]
        aliased = row["term"] != BIAS and row["term"] in results.aliased
        rows.append([row["term"] + " (aliased)" * aliased, *cells])
    more = len(frame) - MOST_TERMS - 1
    return _table(rows, left=1) + [f"... and {more:,} more, in coefficients.csv."] * (more > 0)


def _fit_statistics(results: Findings, place: int) -> list[str]:
    fit = results.analytic
    if results.ridge.any():
        return [f"Ridge alpha {results.ridge[place]:.4g}."]
    if fit.residual_sd is None or fit.adjusted_r2 is None or fit.f_statistic is None:
        return []
    assert fit.f_p is not None
    kind = f"{fit.clusters:,} clusters" if fit.clusters else fit.standard_errors
    unit = "" if (results.traces.train.weight == 1).all() else " at weight 1"
    return [
        f"Errors: {kind}. Residual sd {_number(fit.residual_sd[place], 4)}{unit} on "
        f"{fit.degrees_of_freedom:,} df, adjusted R2 {_number(fit.adjusted_r2[place], 4)}, "
        f"F {_number(fit.f_statistic[place], 4)} (p {_number(fit.f_p[place], 2)})."
    ]


def _metrics(results: Findings, place: int) -> list[str]:
    rows = [["", "", "MSE", "RMSE", "MAE", "R2"]]
    solvers = {
        "SGD": results.sgd,
        "analytic": results.analytic,
        "predict the mean": results.baseline,
    }
    for split in ("train", "val", "test"):
        scored = [(n, getattr(s, split)) for n, s in solvers.items() if getattr(s, split, None)]
        for line, (name, metrics) in enumerate(scored):
            rows.append([split * (line == 0), name, *_metric_cells(metrics, place)])
    return _table(rows, left=2)


def _metric_cells(metrics: Metrics, place: int) -> list[str]:
    r2 = float(metrics.r2[place])
    errors = [_number(values[place], 6) for values in (metrics.mse, metrics.rmse, metrics.mae)]
    return [*errors, f"{r2:z.4f}" if abs(r2) < 1e4 else _number(r2, 4)]


def _number(value: float, digits: int) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:.0f}" if 10**digits <= abs(value) < 1e9 else f"{value:z.{digits}g}"


def _table(rows: list[list[str]], left: int) -> list[str]:
    """The first `left` columns are text, and the rest numbers."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [
            c + g if i < left else g + c for i, (c, g) in enumerate(zip(row, gaps, strict=True))
        ]
        lines.append("  ".join(cells).rstrip())
    return lines


def _wrapped(paragraphs: Iterable[str]) -> list[str]:
    """A flag stays on one line with its value, ready to be copied."""
    wrapper = textwrap.TextWrapper(
        WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    glued = (re.sub(r"(--[\w.]+) ", "\\1\0", printable(text)) for text in paragraphs)
    return [line.replace("\0", " ") for text in glued for line in wrapper.wrap(text)]
