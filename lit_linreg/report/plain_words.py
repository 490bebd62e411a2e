"""What a fit comes to, in words for a reader who is no statistician."""

import math
from typing import NamedTuple

import numpy as np

from lit_linreg.errors import counted
from lit_linreg.report.layout import number
from lit_linreg.stats.findings import Findings
from lit_linreg.stats.scores import Metrics, QuantileMetrics
from lit_linreg.terms.expressions import columns_in
from lit_linreg.terms.factors import Levels, Number
from lit_linreg.terms.schema import Schema

MOST_EFFECTS = 3


class Judged(NamedTuple):
    """A target's scores, on the rows that say most about new ones."""

    target: str  # for a logarithm, the column itself, in whose units the errors then are
    rows: int
    held_out: bool
    error: float  # mean absolute; for a quantile, the pinball loss
    error_of_constant: float  # of the best single prediction for all the training rows
    r2: float
    below: float | None  # for a quantile, the share of the rows that are below their prediction
    cv_error: float | None  # mean absolute, where there are folds

    @property
    def removed(self) -> int:
        """The percentage of the constant's error that the model is free of."""
        if not self.error < self.error_of_constant:
            return 0
        return math.floor(100 * (1 - self.error / self.error_of_constant))


def judged(results: Findings, target: int) -> Judged:
    served, original = results.sgd or results.analytic, results.traces.originals[target]
    split = next(name for name in ("test", "val", "train") if results.rows[name])
    scores: Metrics = getattr(served, split)
    baseline: Metrics = getattr(results.baseline, split)
    errors, below = (scores.mae, baseline.mae), None
    if isinstance(scores, QuantileMetrics) and isinstance(baseline, QuantileMetrics):
        errors, below = (scores.pinball, baseline.pinball), float(scores.below[target])
    elif original is not None and served.original_units and results.baseline.original_units:
        scores = served.original_units[split]
        errors = (scores.mae, results.baseline.original_units[split].mae)
    return Judged(
        target=original or results.targets[target],
        rows=results.rows[split],
        held_out=split != "train",
        error=float(errors[0][target]),
        error_of_constant=float(errors[1][target]),
        r2=float(scores.r2[target]),
        below=below,
        cv_error=None if results.cv is None or original else float(results.cv.mae[target]),
    )


def rounded(value: float) -> str:
    """To three digits, with thousands marked."""
    return f"{float(f'{value:.3g}'):,.0f}" if 100 <= abs(value) < 1e15 else number(value, 3)


def accuracy(results: Findings, score: Judged) -> str:
    rows = counted(score.rows, "row")
    where = (
        f"On {rows} that the fit never saw" if score.held_out else f"On the {rows} it was fitted to"
    )
    if results.quantile is not None:
        sentences = [
            f"The model predicts a quantile: a level that {score.target} stays below in "
            f"{100 * results.quantile:g}% of the rows.",
            f"{where}, {score.below:.0%} were below it.",
            f"Its loss is {score.removed}% less than that of one level for all rows.",
        ]
    else:
        sentences = [
            f"{where}, the model misses {score.target} by {rounded(score.error)} on average.",
            _against_guessing(score, "the average" if results.loss == "mse" else "a typical value"),
        ]
    if not score.held_out and score.cv_error is not None and results.quantile is None:
        error = rounded(score.cv_error)
        sentences.append(f"Checked on rows that were left out in turn, it misses by {error}.")
    elif not score.held_out:
        sentences.append("No rows were held out, and on new rows it will tend to do worse.")
    return " ".join(sentences)


def _against_guessing(score: Judged, guess: str) -> str:
    guessing = f"Always guessing {guess} misses by {rounded(score.error_of_constant)}"
    if not score.removed:
        return f"{guessing}, so the model is no better than that."
    sentence = f"{guessing}, so the model removes {score.removed}% of that error."
    if score.r2 < 0:
        sentence += " Even so, it does worse than knowing these rows' own average would."
    return sentence


def largest_effects(results: Findings, schema: Schema) -> list[str]:
    """Of the first target, by standardised coefficient, among those that are clearly not zero."""
    if results.converged is False or not _terms_stand_alone(schema):
        return []
    weight, p_values = results.analytic.weight[0], results.analytic.weight_p
    sizes = np.abs(weight) * results.traces.x_spread
    if p_values is not None:
        sizes = np.where(p_values[0] < 0.05, sizes, 0)
    groups = {place: name for name, places in schema.groups.items() for place in places}
    sentences = []
    for place in np.argsort(-sizes, kind="stable")[:MOST_EFFECTS].tolist():
        term, group = results.terms[place], groups[place]
        if not sizes[place] > 0:
            break
        if logged := [name for name in results.columns if term == f"log({name})"]:
            change = _change(float(weight[place]) * math.log(1.1), results, schema)
            sentences.append(f"Where {logged[0]} is higher by 10%, {change}.")
        elif term == group:
            step = _step(results.traces.x_mean[place], results.traces.x_spread[place])
            is_date = results.columns.get(term) == "date"
            moved = f"later by {rounded(step)} days" if is_date else f"higher by {rounded(step)}"
            change = _change(float(weight[place]) * step, results, schema)
            sentences.append(f"Where {term} is {moved}, {change}.")
        elif group in results.reference_levels:
            level = term.removeprefix(f"{group}[").removesuffix("]")
            change = _change(float(weight[place]), results, schema)
            reference = results.reference_levels[group]
            sentences.append(f"Where {group} is {level} and not {reference}, {change}.")
        else:  # with no reference level, a level's coefficient is no difference
            return []
    return sentences


def _terms_stand_alone(schema: Schema) -> bool:
    """A power or a product cannot change while the other terms stay as they are."""
    if schema.formula is None:
        return True
    factors = schema.formula.factors
    columns = [name for factor in factors for name in columns_in(factor.value)]
    plain = all(isinstance(factor, Number | Levels) for factor in factors)
    single = all(len(product) == 1 for product in schema.formula.products)
    return plain and single and len(set(columns)) == len(columns)


def _step(mean: float, spread: float) -> float:
    """A round change of about a term's usual size."""
    if math.isclose(spread**2, mean * (1 - mean)):  # as for a term of 0 and 1
        return 1.0
    return float(10.0 ** math.floor(math.log10(4 * spread)))


def _change(amount: float, results: Findings, schema: Schema) -> str:
    target, original = schema.targets[0], schema.originals[0]
    direction = "higher" if amount > 0 else "lower"
    subject = "" if results.quantile is None else "that level of "
    if original is not None and not original.shift and abs(amount) < 5:
        return (
            f"{subject}{original.name} is {direction} by {rounded(abs(100 * math.expm1(amount)))}%"
        )
    return f"{subject}{target} is {direction} by {rounded(abs(amount))}"
