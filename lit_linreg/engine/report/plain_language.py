"""Sentences about a fit for a reader who is not a statistician. They open report.html."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lit_linreg.engine.report.coefficients import largest_terms, standardised_weights
from lit_linreg.engine.report.markup import number
from lit_linreg.engine.solvers.losses import LOSSES
from lit_linreg.engine.stats.records import Metrics, QuantileMetrics
from lit_linreg.engine.terms.formula import Levels, Number, Vector
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.engine.terms.tensor_expressions import columns_in
from lit_linreg.errors import counted

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

MAX_EFFECTS = 3
SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class Accuracy:
    """How well the saved model predicts one target, on held-out rows if there are any.

    Attributes:
        target: The target's name. For a target log(y) it is y, and the scores are those of y too.
        rows: The number of rows that were scored.
        held_out: Whether those were test or validation rows, and not training rows.
        error: The mean absolute error or, for quantile regression, the mean pinball loss.
        baseline_error: The same error for the best constant prediction of the training rows.
        r2: The R2 on the scored rows.
        share_below: For quantile regression, the share of the rows below their prediction.
        cv_error: The cross-validated mean absolute error. It is None without folds, and for log(y).
    """

    target: str
    rows: int
    held_out: bool
    error: float
    baseline_error: float
    r2: float
    share_below: float | None
    cv_error: float | None

    @property
    def percent_improvement(self) -> int:
        """How much smaller the error is than the baseline's, in whole percent, and at least 0."""
        if not self.error < self.baseline_error:
            return 0
        return math.floor(100 * (1 - self.error / self.baseline_error))


def accuracy_of(results: Results, target: int) -> Accuracy:
    """Return one target's accuracy on the test rows, or else the validation or training rows."""
    saved = results.sgd or results.analytic
    original = results.traces.originals[target]
    split = next(name for name in ("test", "val", "train") if results.rows[name])
    scores: Metrics = getattr(saved, split)
    baseline: Metrics = getattr(results.baseline, split)
    if original is not None and saved.original_units and results.baseline.original_units:
        scores = saved.original_units[split]
        baseline = results.baseline.original_units[split]
    if isinstance(scores, QuantileMetrics) and isinstance(baseline, QuantileMetrics):
        error = scores.pinball
        baseline_error = baseline.pinball
        share_below = float(scores.below[target])
    else:
        error = scores.mae
        baseline_error = baseline.mae
        share_below = None
    return Accuracy(
        target=original or results.targets[target],
        rows=results.rows[split],
        held_out=split != "train",
        error=float(error[target]),
        baseline_error=float(baseline_error[target]),
        r2=float(scores.r2[target]),
        share_below=share_below,
        cv_error=None if results.cv is None or original else float(results.cv.mae[target]),
    )


def describe_accuracy(results: Results, accuracy: Accuracy) -> str:
    """Return a short paragraph on the model's typical error, and how it compares with guessing."""
    rows = counted(accuracy.rows, "row")
    if accuracy.held_out:
        on_rows = f"On {rows} that the fit never saw"
    else:
        on_rows = f"On the {rows} it was fitted to"
    if results.quantile is not None:
        sentences = [
            f"The model predicts a quantile: a level that {accuracy.target} stays below in "
            f"{100 * results.quantile:g}% of the rows.",
            f"{on_rows}, {accuracy.share_below:.0%} were below it.",
            f"Its loss is {accuracy.percent_improvement}% less than that of one level for all "
            "rows.",
        ]
    else:
        error = rounded(accuracy.error)
        guess = "the average" if LOSSES[results.loss].is_quadratic else "a typical value"
        sentences = [
            f"{on_rows}, the model misses {accuracy.target} by {error} on average.",
            _compare_with_guessing(accuracy, guess),
        ]
    if not accuracy.held_out and accuracy.cv_error is not None and results.quantile is None:
        error = rounded(accuracy.cv_error)
        sentences.append(f"Checked on rows that were left out in turn, it misses by {error}.")
    elif not accuracy.held_out:
        sentences.append("No rows were held out, and on new rows it will tend to do worse.")
    return " ".join(sentences)


def describe_classification(results: Results, name: str) -> str:
    """Return a short paragraph on how often the model predicts the class in column `name`."""
    saved = results.sgd or results.analytic
    split = next(each for each in ("test", "val", "train") if results.rows[each])
    rows = counted(results.rows[split], "row")
    on_rows = (
        f"On the {rows} it was fitted to"
        if split == "train"
        else f"On {rows} that the fit never saw"
    )
    sentences = [
        f"{on_rows}, the model picks the right {name} out of {len(results.targets):,} with an "
        f"accuracy of {getattr(saved, split).accuracy:.1%}.",
        "Always guessing the most common class scores "
        f"{getattr(results.baseline, split).accuracy:.1%}.",
    ]
    if split == "train":
        sentences.append("No rows were held out, and on new rows it will tend to do worse.")
    return " ".join(sentences)


def describe_largest_effects(results: Results, schema: Schema) -> list[str]:
    """Return a sentence for each of up to three terms with the largest effect on the first target.

    Terms are ranked by standardised weight. If there are p-values, a term needs one below 0.05.
    The list is empty if SGD has not converged, or if a weight cannot be read as the effect of
    changing one column while the others stay the same.
    """
    if results.converged is False or not _terms_can_vary_alone(schema):
        return []
    sizes = np.abs(standardised_weights(results, target=0))
    p_values = results.analytic.weight_p
    if p_values is not None:
        sizes = np.where(p_values[0] < SIGNIFICANCE_LEVEL, sizes, 0)
    logged_column_of = {f"log({name})": name for name in results.columns}
    sentences = []
    for term in largest_terms(sizes, MAX_EFFECTS).tolist():
        if not sizes[term] > 0:
            break
        name = results.terms[term]
        group = next(name for name, terms in results.traces.groups.items() if term in terms)
        if name in logged_column_of:
            step = math.log(1.1)
            condition = f"{logged_column_of[name]} is higher by 10%"
        elif group not in schema.effective_formula.levels:
            step = _round_step(results.traces.x_mean[term], results.traces.x_spread[term])
            if results.columns.get(name) == "date":
                condition = f"{name} is later by {rounded(step)} days"
            else:
                condition = f"{name} is higher by {rounded(step)}"
        elif group in results.reference_levels:
            step = 1.0
            level = name.removeprefix(f"{group}[").removesuffix("]")
            condition = f"{group} is {level} and not {results.reference_levels[group]}"
        else:  # Without a reference level, a level's weight is not a difference between levels.
            return []
        change = float(results.analytic.weight[0, term]) * step
        sentences.append(f"Where {condition}, {_describe_change(change, results, schema)}.")
    return sentences


def rounded(value: float) -> str:
    """Format a number to three significant digits, with commas between the thousands."""
    if 100 <= abs(value) < 1e15:
        three_digits = float(f"{value:.3g}")
        return f"{three_digits:,.0f}"
    return number(value, 3)


def _compare_with_guessing(accuracy: Accuracy, guess: str) -> str:
    guessing = f"Always guessing {guess} misses by {rounded(accuracy.baseline_error)}"
    if accuracy.percent_improvement == 0:
        return f"{guessing}, so the model is no better than that."
    sentence = f"{guessing}, so the model removes {accuracy.percent_improvement}% of that error."
    if accuracy.r2 < 0:
        sentence += " Even so, it does worse than knowing these rows' own average would."
    return sentence


def _terms_can_vary_alone(schema: Schema) -> bool:
    """Return False if the formula has an interaction, polynomial or spline, or repeats a column.

    A term such as x^2 or x*z cannot change while all the other terms stay the same.
    """
    formula = schema.effective_formula
    factors = formula.factors
    columns = [name for factor in factors for name in columns_in(factor.value)]
    has_no_basis = all(isinstance(factor, Number | Levels | Vector) for factor in factors)
    has_no_interaction = all(len(product) == 1 for product in formula.products)
    return has_no_basis and has_no_interaction and len(set(columns)) == len(columns)


def _round_step(mean: float, sd: float) -> float:
    """Return a power of ten near a term's standard deviation, or 1 for a term of 0s and 1s."""
    if math.isclose(sd**2, mean * (1 - mean)):
        return 1.0
    return float(10.0 ** math.floor(math.log10(4 * sd)))


def _describe_change(change: float, results: Results, schema: Schema) -> str:
    """Describe a change in the first target. A moderate one in log(y) becomes a percentage of y."""
    original = schema.originals[0]
    direction = "higher" if change > 0 else "lower"
    prefix = "" if results.quantile is None else "that level of "
    if original is not None and not original.shift and abs(change) < 5:
        percent = abs(100 * math.expm1(change))
        return f"{prefix}{original.name} is {direction} by {rounded(percent)}%"
    return f"{prefix}{schema.targets[0]} is {direction} by {rounded(abs(change))}"
