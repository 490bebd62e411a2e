"""The table of coefficients, and the lines under it.

Which terms to show when there is no room for all. Long runs of levels give way first.
"""

from __future__ import annotations

import math
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from lit_linreg.engine.report.markup import Grid, Paragraph, Section, number, p_value
from lit_linreg.engine.solvers.objective import HUBER_THRESHOLD
from lit_linreg.engine.stats.metrics import Array, HuberMetrics, Scored
from lit_linreg.engine.stats.records import BIAS, STATISTICS, FTest
from lit_linreg.errors import counted

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

MIN_DUMMIES = 5  # columns such as state_AL, state_AK, ... then count as one factor


def folded_runs(results: Results, room: int) -> dict[str, range]:
    """The factors to fold into a line each, longest first, until the terms take `room` lines."""
    runs = results.traces.groups | _ready_made_dummies(results)
    folded, lines = {}, len(results.terms)
    for name, places in sorted(runs.items(), key=lambda run: -len(run[1])):
        if lines <= room or len(places) < 2:
            break
        folded[name] = places
        lines -= len(places) - 1
    return folded


def ranked_terms(results: Results, target: int, folded: dict[str, range]) -> NDArray[np.intp]:
    """All the terms by size, but with those of the folded runs after the others."""
    is_folded = np.zeros(len(results.terms), dtype=bool)
    for places in folded.values():
        is_folded[places] = True
    return np.lexsort((-np.abs(standardised_weights(results, target)), is_folded))


def standardised_weights(results: Results, target: int) -> Array:
    """Per standard deviation of each term, so that their sizes compare."""
    weights: Array = results.analytic.weight[target] * results.traces.x_spread
    return weights


def _ready_made_dummies(results: Results) -> dict[str, range]:
    """Neighbouring columns of 0 and 1 whose names share a stem, and whose shares add up to 1."""
    mean, spread = results.traces.x_mean, results.traces.x_spread
    binary = np.abs(spread**2 - mean * (1 - mean)) < 1e-9

    def stem(place: int) -> str:
        name = results.terms[place]
        if not binary[place] or name not in results.columns:
            return ""
        return name.rpartition("_")[0] or name.rstrip("0123456789")

    runs = {}
    for name, group in groupby(range(len(results.terms)), stem):
        places = list(group)
        if name and len(places) >= MIN_DUMMIES and mean[places].sum() < 1 + 1e-9:
            runs[f"{name}*"] = range(places[0], places[-1] + 1)
    return runs


MAX_LINES = 30
INFERENCE = ["std error", "t", "p", "95% from", "to"]


def coefficient_section(results: Results, target: int, room: int = MAX_LINES) -> Section:
    """The terms take at most `room` lines."""
    lines = _fit_statistics(results, target)
    for test in results.analytic.tests:
        if test.factor is None and (outcome := _outcome(results, test, target)):
            lines.append(f"Test of {test.hypothesis}: {outcome}.")
    return [_table(results, target, room), *map(Paragraph, lines)]


def _table(results: Results, target: int, room: int) -> Grid:
    fit = results.analytic
    exact = fit.residual_sd is not None and fit.residual_sd[target] == 0
    inferred = fit.weight_se is not None and not exact
    header = ["term" if len(results.targets) == 1 else results.targets[target]]
    header += ["SGD", "analytic"] if results.sgd else ["analytic"]
    header += INFERENCE if inferred else []

    folded = folded_runs(results, room)
    singles = ranked_terms(results, target, folded)
    if results.lasso.any():  # what it kept, level by level
        folded, singles = {}, singles[_kept(results, target)[singles]]
    single_terms = len(singles) - sum(map(len, folded.values()))
    shown = singles[: min(single_terms, max(room - len(folded), room // 2))]
    rows = {place: _row(results, target, place, inferred) for place in shown.tolist()}
    hidden = single_terms - len(shown)
    for count, (name, places) in enumerate(folded.items(), start=len(shown)):
        if count < room:
            rows[places.start] = _folded_row(results, target, name, places)
        else:
            hidden += len(places)

    table = [_row(results, target, None, inferred)] if results.has_bias else []
    table += [rows[place] for place in sorted(rows)]
    if hidden:
        table.append([f"... and {hidden:,} more, in coefficients.csv. The largest are shown."])
    elif folded:
        table.append(["Every term is in coefficients.csv."])
    return Grid(header, table)


def _kept(results: Results, target: int) -> NDArray[np.bool_]:
    """The terms that either solver gives a weight."""
    weights = [each.weight[target] for each in (results.sgd, results.analytic) if each is not None]
    kept: NDArray[np.bool_] = (np.array(weights) != 0).any(axis=0)
    return kept


def _row(results: Results, target: int, place: int | None, inferred: bool) -> list[str]:
    """Of the term at `place`, or of the bias."""

    def value(record: Scored, suffix: str = "") -> float:
        if place is None:
            return float(getattr(record, f"bias{suffix}")[target])
        return float(getattr(record, f"weight{suffix}")[target, place])

    name = BIAS if place is None else results.terms[place]
    if place is not None and name in results.aliased:
        name += " (aliased)"
    elif name in results.unidentified:
        name += " (not identified)"
    solvers = [each for each in (results.sgd, results.analytic) if each is not None]
    cells = [name, *(number(value(solver), 6) for solver in solvers)]
    if not inferred:
        return cells
    se, t, p, lower, upper = (value(results.analytic, f"_{each}") for each in STATISTICS)
    if math.isnan(t):  # a note says why
        return cells + ["-"] * len(INFERENCE)
    return [*cells, number(se, 4), number(t, 3), p_value(p), number(lower, 4), number(upper, 4)]


def _folded_row(results: Results, target: int, name: str, places: range) -> list[str]:
    remark = counted(len(places), "term")
    doubtful = {*results.aliased, *results.unidentified}
    if count := sum(results.terms[place] in doubtful for place in places):
        remark += f" ({'all' if count == len(places) else f'{count:,}'} not identified)"
    for test in results.analytic.tests:
        if test.factor == name and (outcome := _outcome(results, test, target)):
            remark += f": {outcome}"
    return [name, remark]


def _outcome(results: Results, test: FTest, target: int) -> str:
    """Nothing where there is no test."""
    fit = results.analytic
    if math.isnan(test.f[target]):
        return ""
    freedom = fit.degrees_of_freedom if fit.clusters is None else fit.clusters - 1
    f, p = number(test.f[target], 4), p_value(test.p[target])
    return f"F {f} on {test.df:,} and {freedom:,} df, p {p}"


def _fit_statistics(results: Results, target: int) -> list[str]:
    fit = results.analytic
    sentences = _objective(results, target)
    if fit.standard_errors is not None and (fit.residual_sd is None or fit.residual_sd[target] > 0):
        kind = f"{fit.clusters:,} clusters" if fit.clusters else fit.standard_errors
        sentences.append(f"Errors: {kind}.")
        facts = []
        if fit.residual_sd is not None and fit.adjusted_r2 is not None:
            unit = "" if (results.traces.train.weight == 1).all() else " at weight 1"
            sd = number(fit.residual_sd[target], 4)
            facts.append(f"Residual sd {sd}{unit} on {fit.degrees_of_freedom:,} df")
            facts.append(f"adjusted R2 {number(fit.adjusted_r2[target], 4)}")
        if fit.within_r2 is not None:
            facts.append(f"within R2 {number(fit.within_r2[target], 4)}")
        if fit.f_statistic is not None and fit.f_p is not None and not math.isnan(fit.f_p[target]):
            facts.append(f"F {number(fit.f_statistic[target], 4)} (p {p_value(fit.f_p[target])})")
        if facts:
            sentences.append(f"{', '.join(facts)}.")
    return [" ".join(sentences)] if sentences else []


def _objective(results: Results, target: int) -> list[str]:
    """What was minimised, unless it is plain least squares."""
    fit, sentences = results.analytic, []
    if results.lasso.any():
        kept = np.count_nonzero(fit.weight[target])
        terms = counted(len(results.terms), "term")
        sentences.append(f"Lasso alpha {results.lasso[target]:.4g} keeps {kept:,} of {terms}.")
    if results.ridge.any():
        sentences.append(f"Ridge alpha {results.ridge[target]:.4g}.")
    if results.quantile is not None:
        sentences.append(f"Quantile {results.quantile:g}.")
    if fit.scale is not None and isinstance(fit.train, HuberMetrics):
        sentences.append(
            f"Huber scale {number(fit.scale[target], 4)}: {fit.train.outliers[target]:,.0f} of "
            f"{results.rows['train']:,} rows lie beyond {HUBER_THRESHOLD} scales, and count as "
            "outliers."
        )
    if fit.duality_gap is not None:
        sentences.append(f"Duality gap {fit.duality_gap[target]:.0e}.")
    return sentences
