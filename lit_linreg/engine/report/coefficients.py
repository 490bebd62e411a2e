"""The summary's table of coefficients, and the lines of statistics under it.

A model can have thousands of terms, and the table has room for a few dozen. The longest factors
(the terms that encode one column of labels) are first collapsed into one line each, and then only
the largest of the other terms are shown. A wide fit can have millions of terms, nearly all in long
factors, so its table has the largest terms of any factor. Arguments named `target` and `term` are
indices into `results.targets` and `results.terms`.
"""

from __future__ import annotations

import math
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.report.markup import Grid, Paragraph, Section, number, p_value
from lit_linreg.engine.solvers.losses import HUBER_THRESHOLD
from lit_linreg.engine.stats.records import BIAS, STATISTICS, FTest, HuberMetrics, Scored
from lit_linreg.errors import counted, listing

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

MAX_LINES = 30
# A wide fit's summary shows this many terms, and its results.json names as many.
LARGEST_TERMS = 20
# With more weights than this, a wide fit has them in coefficients.parquet, and in no text file.
MAX_LISTED_WEIGHTS = 100_000
# This many one-hot columns, such as state_AL, state_AK and so on, are treated as one factor.
MIN_ONE_HOT_COLUMNS = 5
INFERENCE_HEADINGS = ["std error", "t", "p", "95% from", "to"]


def coefficient_section(results: Results, target: int, full_table: str, max_lines: int) -> Section:
    """Return one target's table of coefficients, its fit statistics and the user's F tests.

    The terms take at most `max_lines` rows of the table. If that hides some, the reader is sent to
    `full_table`, which names a place that has them all.
    """
    make_grid = _largest_terms_grid if results.traces.is_wide else _coefficient_grid
    section: Section = [make_grid(results, target, full_table, max_lines)]
    lines = [_objective_sentences(results, target)]
    if results.analytic.standard_errors is not None and not _is_exact_fit(results, target):
        lines.append(_standard_error_sentences(results, target))
        lines.append(_goodness_of_fit_sentences(results, target))
    section += [Paragraph(" ".join(sentences)) for sentences in lines if sentences]
    section += _instrument_paragraphs(results, target)
    for test in results.analytic.tests:
        if test.factor is None and not math.isnan(test.f[target]):
            outcome = _f_test_text(results, test, target)
            section.append(Paragraph(f"Test of {test.hypothesis}: {outcome}."))
    return section


def lists_weights(results: Results) -> bool:
    """Return whether a run's text files list the terms and their weights.

    If they do not, coefficients.parquet has them.
    """
    return not results.traces.is_wide or results.analytic.weight.size <= MAX_LISTED_WEIGHTS


def collapsed_factors(results: Results, max_lines: int) -> dict[str, range]:
    """Return the factors to show as one line each, with the indices of their terms.

    The longest factors are taken first, until all the terms fit in `max_lines` or none is left.
    """
    factors = results.traces.groups | _one_hot_factors(results)
    collapsed = {}
    lines = len(results.terms)
    for name, terms in sorted(factors.items(), key=lambda factor: -len(factor[1])):
        if lines <= max_lines or len(terms) < 2:
            break
        collapsed[name] = terms
        lines -= len(terms) - 1
    return collapsed


def ranked_terms(results: Results, target: int, collapsed: dict[str, range]) -> NDArray[np.intp]:
    """Return the terms' indices, largest standardised weight first and collapsed factors last."""
    is_collapsed = np.zeros(len(results.terms), dtype=bool)
    for terms in collapsed.values():
        is_collapsed[terms] = True
    return np.lexsort((-np.abs(standardised_weights(results, target)), is_collapsed))


def standardised_weights(results: Results, target: int) -> Floats:
    """Return each analytic weight times its term's standard deviation, so that sizes compare."""
    weights: Floats = results.analytic.weight[target] * results.traces.x_spread
    return weights


def largest_terms(sizes: Floats, count: int) -> NDArray[np.intp]:
    """Return the indices of the `count` sizes furthest from zero, in that order.

    Equal sizes keep their own order. Only the chosen ones are sorted, since there may be millions.
    """
    sizes = np.abs(sizes)
    count = min(count, len(sizes))
    least = np.partition(sizes, -count)[-count] if count else np.inf
    larger = np.flatnonzero(sizes > least)
    equal = np.flatnonzero(sizes == least)[: count - len(larger)]
    return np.concatenate([larger[np.argsort(-sizes[larger], kind="stable")], equal])


def largest_terms_of_any_target(results: Results) -> list[str]:
    """Name the terms that move some target by the most of its own standard deviations."""
    sizes = np.zeros(len(results.terms))
    for target, target_sd in enumerate(results.baseline.train.rmse):
        if target_sd > 0:
            sizes = np.maximum(sizes, np.abs(standardised_weights(results, target)) / target_sd)
    return [results.terms[term] for term in largest_terms(sizes, LARGEST_TERMS).tolist()]


def wide_solver_sentence(results: Results, duality_gap: float) -> str:
    """Name the method that solved a wide fit, and the bound that it proved."""
    fit = results.analytic
    method = fit.method.replace("_", " ")
    passes = f", {fit.passes:,} passes" if fit.passes and fit.passes > 1 else ""
    return f"Analytic method: {method}{passes}. Duality gap: {duality_gap:.0e}."


def _one_hot_factors(results: Results) -> dict[str, range]:
    """Find factors that were one-hot encoded before the table was read.

    Such a factor is a run of at least `MIN_ONE_HOT_COLUMNS` adjacent 0/1 columns whose names share
    a prefix, and whose means add up to at most 1.
    """
    mean = results.traces.x_mean
    variance = results.traces.x_spread**2
    is_binary = np.abs(variance - mean * (1 - mean)) < 1e-9

    def prefix(term: int) -> str:
        name = results.terms[term]
        if not is_binary[term] or name not in results.columns:
            return ""
        return name.rpartition("_")[0] or name.rstrip("0123456789")

    factors = {}
    for name, group in groupby(range(len(results.terms)), prefix):
        terms = list(group)
        if name and len(terms) >= MIN_ONE_HOT_COLUMNS and mean[terms].sum() < 1 + 1e-9:
            factors[f"{name}*"] = range(terms[0], terms[-1] + 1)
    return factors


def _is_exact_fit(results: Results, target: int) -> bool:
    residual_sd = results.analytic.residual_sd
    return residual_sd is not None and bool(residual_sd[target] == 0)


def _coefficient_grid(results: Results, target: int, full_table: str, max_lines: int) -> Grid:
    with_inference = results.analytic.weight_se is not None and not _is_exact_fit(results, target)
    header = _header(results, target) + (INFERENCE_HEADINGS if with_inference else [])

    collapsed = collapsed_factors(results, max_lines)
    ranked = ranked_terms(results, target, collapsed)
    if results.lasso.any():  # Show the terms that the lasso kept, even single levels of a factor.
        collapsed = {}
        ranked = ranked[_has_nonzero_weight(results, target)[ranked]]
    single_terms = len(ranked) - sum(len(terms) for terms in collapsed.values())
    # Single terms get at least half of the lines, however many collapsed factors there are.
    lines_for_single_terms = max(max_lines - len(collapsed), max_lines // 2)
    shown = ranked[: min(single_terms, lines_for_single_terms)].tolist()
    row_at = {term: _term_row(results, target, term, with_inference) for term in shown}
    hidden = single_terms - len(shown)
    for line, (name, terms) in enumerate(collapsed.items(), start=len(shown)):
        if line < max_lines:
            row_at[terms.start] = _factor_row(results, target, name, terms)
        else:
            hidden += len(terms)

    rows = [_term_row(results, target, None, with_inference)] if results.has_bias else []
    rows += [row_at[term] for term in sorted(row_at)]
    if hidden:
        rows.append([f"... and {hidden:,} more, in {full_table}. The largest are shown."])
    elif collapsed:
        rows.append([f"Every term is in {full_table}."])
    return Grid(header, rows)


def _largest_terms_grid(results: Results, target: int, full_table: str, max_lines: int) -> Grid:
    """Return a wide fit's table: the terms with the largest standardised weights, in that order."""
    sizes = standardised_weights(results, target)
    shown = largest_terms(sizes, max_lines).tolist()
    rows = []
    if results.has_bias:
        rows.append([*_term_row(results, target, None, with_inference=False), ""])
    for term in shown:
        cells = _term_row(results, target, term, with_inference=False)
        rows.append([*cells, number(sizes[term], 3)])
    hidden = len(sizes) - len(shown)
    if hidden:
        rows.append([f"... and {hidden:,} more, in {full_table}. The largest per sd are shown."])
    return Grid([*_header(results, target), "per sd of term"], rows)


def _header(results: Results, target: int) -> list[str]:
    title = "term" if len(results.targets) == 1 else results.targets[target]
    return [title, "SGD", "analytic"] if results.sgd else [title, "analytic"]


def _solutions(results: Results) -> list[Scored]:
    return [results.analytic] if results.sgd is None else [results.sgd, results.analytic]


def _has_nonzero_weight(results: Results, target: int) -> NDArray[np.bool_]:
    """Return, for each term, whether SGD or the analytic solution gives it a weight."""
    weights = np.array([solution.weight[target] for solution in _solutions(results)])
    nonzero: NDArray[np.bool_] = (weights != 0).any(axis=0)
    return nonzero


def _term_row(results: Results, target: int, term: int | None, with_inference: bool) -> list[str]:
    """Return the table's row for one term, or for the bias if `term` is None."""

    def value(solution: Scored, suffix: str = "") -> float:
        if term is None:
            return float(getattr(solution, f"bias{suffix}")[target])
        return float(getattr(solution, f"weight{suffix}")[target, term])

    name = BIAS if term is None else results.terms[term]
    if term is not None and name in results.aliased:
        name += " (aliased)"
    elif name in results.unidentified:
        name += " (not identified)"
    cells = [name, *(number(value(solution), 6) for solution in _solutions(results))]
    if not with_inference:
        return cells
    se, t, p, lower, upper = (value(results.analytic, f"_{each}") for each in STATISTICS)
    if math.isnan(t):  # One of the notes explains why this term has no standard error.
        return cells + ["-"] * len(INFERENCE_HEADINGS)
    return [*cells, number(se, 4), number(t, 3), p_value(p), number(lower, 4), number(upper, 4)]


def _factor_row(results: Results, target: int, name: str, terms: range) -> list[str]:
    """Return the row for a collapsed factor: its number of terms, and their joint F test."""
    remark = counted(len(terms), "term")
    unidentified = {*results.aliased, *results.unidentified}
    count = sum(results.terms[term] in unidentified for term in terms)
    if count:
        how_many = "all" if count == len(terms) else f"{count:,}"
        remark += f" ({how_many} not identified)"
    for test in results.analytic.tests:
        if test.factor == name and not math.isnan(test.f[target]):
            remark += f": {_f_test_text(results, test, target)}"
    return [name, remark]


def _f_test_text(results: Results, test: FTest, target: int) -> str:
    fit = results.analytic
    denominator_df = fit.degrees_of_freedom if fit.clusters is None else fit.clusters - 1
    f = number(test.f[target], 4)
    return f"F = {f} on {test.df:,} and {denominator_df:,} df, {_p_text(test.p[target])}"


def _instrument_paragraphs(results: Results, target: int) -> list[Paragraph]:
    """Give the first stage's F for each instrumented term, and Sargan's test if there is one."""
    fit = results.analytic
    if fit.first_stage is None:
        return []
    stages = []
    for test in fit.first_stage:
        details = _p_text(test.p)
        if test.conditional_f is not None:
            details += f", conditional F {number(test.conditional_f, 4)}"
        outcome = "none" if math.isnan(test.f) else f"{number(test.f, 4)} ({details})"
        stages.append(f"{test.term} {outcome}")
    instruments = counted(fit.first_stage[0].df, "instrument")
    text = f"Two-stage least squares with {instruments}. First-stage F: {listing(stages)}."
    sargan = fit.sargan
    if sargan is not None and not math.isnan(sargan.p[target]):
        text += (
            f" Sargan's test that the instruments agree: {number(sargan.statistic[target], 4)} on "
            f"{sargan.df[target]:,.0f} df ({_p_text(sargan.p[target])})."
        )
    return [Paragraph(text)]


def _objective_sentences(results: Results, target: int) -> list[str]:
    """Describe the penalty and the loss. Plain least squares needs no description."""
    fit = results.analytic
    sentences = []
    if results.lasso.any():
        kept = np.count_nonzero(fit.weight[target])
        terms = counted(len(results.terms), "term")
        sentences.append(
            f"The lasso (alpha {results.lasso[target]:.4g}) keeps {kept:,} of {terms}."
        )
    if results.ridge.any():
        sentences.append(f"Ridge alpha: {results.ridge[target]:.4g}.")
    if results.quantile is not None:
        sentences.append(f"Quantile: {results.quantile:g}.")
    if fit.scale is not None and isinstance(fit.train, HuberMetrics):
        sentences.append(
            f"Huber scale: {number(fit.scale[target], 4)}. The fit treats "
            f"{fit.train.outliers[target]:,.0f} of {results.rows['train']:,} rows as outliers, "
            f"because their residuals exceed {HUBER_THRESHOLD} times the scale."
        )
    if fit.duality_gap is not None and results.traces.is_wide:
        sentences.append(wide_solver_sentence(results, fit.duality_gap[target]))
    elif fit.duality_gap is not None:
        sentences.append(f"Duality gap: {fit.duality_gap[target]:.0e}.")
    return sentences


def _standard_error_sentences(results: Results, target: int) -> list[str]:
    """Name the kind of standard errors, and give the residual standard deviation."""
    fit = results.analytic
    kind = f"clustered ({fit.clusters:,} clusters)" if fit.clusters else fit.standard_errors
    if fit.lags is not None:
        kind = f"{kind} ({counted(fit.lags, 'lag')})"
    sentences = [f"Standard errors: {kind}."]
    if fit.residual_sd is not None:
        unit = " at weight 1" if results.traces.is_weighted else ""
        sd = number(fit.residual_sd[target], 4)
        sentences.append(
            f"Residual standard deviation: {sd}{unit}. "
            f"Degrees of freedom: {fit.degrees_of_freedom:,}."
        )
    return sentences


def _goodness_of_fit_sentences(results: Results, target: int) -> list[str]:
    """Give the R2 values, the overall F test and the Durbin-Watson statistic, where they exist."""
    fit = results.analytic
    sentences = []
    if fit.adjusted_r2 is not None:
        sentences.append(f"Adjusted R2: {number(fit.adjusted_r2[target], 4)}.")
    if fit.within_r2 is not None:
        sentences.append(f"Within R2: {number(fit.within_r2[target], 4)}.")
    if fit.f_statistic is not None and fit.f_p is not None and not math.isnan(fit.f_p[target]):
        f = number(fit.f_statistic[target], 4)
        sentences.append(f"Test of all terms together: F = {f}, {_p_text(fit.f_p[target])}.")
    if fit.durbin_watson is not None and not math.isnan(fit.durbin_watson[target]):
        sentences.append(f"Durbin-Watson: {number(fit.durbin_watson[target], 3)}.")
    return sentences


def _p_text(p: float) -> str:
    """Return a p-value as a part of a sentence, such as "p = 0.03" or "p < 1e-300"."""
    shown = p_value(p)
    return f"p < {shown[1:]}" if shown.startswith("<") else f"p = {shown}"
