"""Sentences about a fit for a reader who is not a statistician. They open report.html."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.report.coefficients import largest_terms
from lit_linreg.engine.report.markup import number
from lit_linreg.engine.report.results_fields import headline_split
from lit_linreg.engine.solvers.losses import LOSSES
from lit_linreg.engine.stats.records import Metrics, QuantileMetrics
from lit_linreg.engine.terms.formula import Levels, Number, Vector
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.engine.terms.tensor_expressions import columns_in
from lit_linreg.errors import counted, listing

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

MAX_EFFECTS = 3
MAX_DROPPED_TERMS = 100
SIGNIFICANCE_LEVEL = 0.05
NOTHING_HELD_OUT = "No rows were held out, so expect the model to do worse on new rows."
WEIGHTED = "In these scores, each row counts as much as its sample weight."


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
    split = headline_split(results.rows)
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
    on_rows = _on_rows(accuracy.rows, held_out=accuracy.held_out)
    if results.quantile is not None:
        guessing = "predicting the same value for every row"
        comparison = f"Its loss is {accuracy.percent_improvement}% less than that of {guessing}."
        if accuracy.percent_improvement == 0:
            comparison = f"The model is no better than {guessing}."
        sentences = [
            f"The model predicts a quantile: a value that {accuracy.target} stays below in "
            f"{100 * results.quantile:g}% of the rows.",
            f"{on_rows}, {accuracy.share_below:.0%} were below it.",
            comparison,
        ]
    else:
        error = rounded(accuracy.error)
        guess = "the average" if LOSSES[results.loss].is_quadratic else "a typical value"
        sentences = [
            f"{on_rows}, its predictions of {accuracy.target} have an average error of {error}.",
            _compare_with_guessing(accuracy, guess),
        ]
    if results.traces.is_weighted:
        sentences.append(WEIGHTED)
    if not accuracy.held_out and accuracy.cv_error is not None and results.quantile is None:
        error = rounded(accuracy.cv_error)
        sentences.append(f"In cross-validation, which tests on unseen rows, the error is {error}.")
    elif not accuracy.held_out:
        sentences.append(NOTHING_HELD_OUT)
    return " ".join(sentences)


def describe_classification(results: Results, name: str) -> str:
    """Return a short paragraph on how often the model predicts the class in column `name`."""
    saved = results.sgd or results.analytic
    split = headline_split(results.rows)
    on_rows = _on_rows(results.rows[split], held_out=split != "train")
    sentences = [
        f"{on_rows}, it predicts {name}, which has {len(results.targets):,} classes, with an "
        f"accuracy of {getattr(saved, split).accuracy:.1%}.",
        "Always guessing the most common class has an accuracy of "
        f"{getattr(results.baseline, split).accuracy:.1%}.",
    ]
    if results.traces.is_weighted:
        sentences.append(WEIGHTED)
    if split == "train":
        sentences.append(NOTHING_HELD_OUT)
    return " ".join(sentences)


def describe_largest_effects(results: Results, schema: Schema) -> list[str]:
    """Return a sentence for each of up to three terms with the largest effect on the first target.

    Terms are ranked by standardised weight. If there are p-values, a term needs one below 0.05.
    If the list is empty, `describe_why_no_effects` gives the reason.
    """
    if _obstacle_to_effects(results, schema):
        return []
    weights, references = _weights_against_references(results, schema)
    sizes = np.abs(weights * results.traces.x_spread)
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
        elif group in references:
            step = 1.0
            condition = f"{group} is {_level_of(name, group)} instead of {references[group]}"
        else:
            step = _round_step(results.traces.x_mean[term], results.traces.x_spread[term])
            if results.columns.get(name) == "date":
                condition = f"{name} is later by {rounded(step)} days"
            else:
                condition = f"{name} is higher by {rounded(step)}"
        change = float(weights[term]) * step
        sentences.append(f"When {condition}, {_describe_change(change, results, schema)}.")
    return sentences


def describe_why_no_effects(results: Results, schema: Schema) -> str:
    """Return the sentence that stands in for an empty list of `describe_largest_effects`."""
    reason = _obstacle_to_effects(results, schema) or _why_no_term_qualifies(results)
    return f"This report does not list the largest effects, because {reason}."


def describe_dropped_terms(results: Results, target: int, full_table: str) -> str:
    """Name the terms that a lasso set to zero, which the table leaves out. Without any, return "".

    `full_table` names the file that has every term.
    """
    if not results.lasso.any():
        return ""
    is_dropped = results.analytic.weight[target] == 0
    if results.sgd is not None:
        is_dropped &= results.sgd.weight[target] == 0
    names = [results.terms[term] for term in np.flatnonzero(is_dropped).tolist()]
    if not names:
        return ""
    return (
        f"The table leaves out {counted(len(names), 'term')} that the lasso set to zero: "
        f"{listing(names, MAX_DROPPED_TERMS)}. Every term is in {full_table}."
    )


def _obstacle_to_effects(results: Results, schema: Schema) -> str:
    """Return why a weight cannot be read as the effect of one column, or "" if it can."""
    if results.converged is False:
        return "SGD has not converged"
    if not _terms_can_vary_alone(schema):
        return (
            "some terms cannot change while the others stay the same, as with powers, splines and "
            "interactions"
        )
    if results.analytic.weight_p is not None and _factors_without_reference(results, schema):
        # The p-values then compare each level with zero, and not with another level.
        return "a column of labels has no reference level to compare its other levels with"
    return ""


def _why_no_term_qualifies(results: Results) -> str:
    """Return why no term has an effect to list. This is only known of the first target."""
    p_values = results.analytic.weight_p
    if p_values is None:
        reason = "all are zero"
    elif np.isnan(p_values[0]).all():  # An exact fit has none, however large its effects are.
        reason = "it chooses them by their p-values, and this fit has none"
    else:
        reason = f"no term has a p-value below {SIGNIFICANCE_LEVEL}"
    return f"{reason} for {results.targets[0]}" if len(results.targets) > 1 else reason


def _factors_without_reference(results: Results, schema: Schema) -> dict[str, range]:
    """Return the terms of each column of labels that has a term for every one of its levels."""
    return {
        group: terms
        for group, terms in results.traces.groups.items()
        if terms and group in schema.effective_formula.levels
        if group not in results.reference_levels
    }


def _weights_against_references(results: Results, schema: Schema) -> tuple[Floats, dict[str, str]]:
    """Return the first target's weights, and the level that each column of labels is measured from.

    A fit with a penalty has no reference level. Its levels are measured from the most common one,
    because only the differences between levels have a meaning.
    """
    weights = results.analytic.weight[0].copy()
    references = dict(results.reference_levels)
    for group, terms in _factors_without_reference(results, schema).items():
        levels = slice(terms.start, terms.stop)
        commonest = terms[int(results.traces.x_mean[levels].argmax())]
        weights[levels] -= weights[commonest]
        references[group] = _level_of(results.terms[commonest], group)
    return weights, references


def _level_of(term: str, group: str) -> str:
    return term.removeprefix(f"{group}[").removesuffix("]")


def _on_rows(count: int, held_out: bool) -> str:
    rows = counted(count, "row")
    if held_out:
        return f"On {rows} that the model was not trained on"
    return f"On the {rows} that the model was trained on"


def rounded(value: float) -> str:
    """Format a number to three significant digits, with commas between the thousands."""
    if 100 <= abs(value) < 1e15:
        three_digits = float(f"{value:.3g}")
        return f"{three_digits:,.0f}"
    return number(value, 3)


def _compare_with_guessing(accuracy: Accuracy, guess: str) -> str:
    guessing = f"Always guessing {guess} gives an error of {rounded(accuracy.baseline_error)}"
    if accuracy.percent_improvement == 0:
        return f"{guessing}, so the model is no better than that."
    sentence = f"{guessing}, so the model removes {accuracy.percent_improvement}% of that error."
    if accuracy.r2 < 0:
        sentence += " Even so, the average of these particular rows would fit them better (R2 < 0)."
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
    prefix = "" if results.quantile is None else "that quantile of "
    if schema.classes is not None:
        prefix = "the model's score for "
    if original is not None and not original.shift and abs(change) < 5:
        percent = abs(100 * math.expm1(change))
        return f"{prefix}{original.name} is {direction} by {rounded(percent)}%"
    return f"{prefix}{schema.targets[0]} is {direction} by {rounded(abs(change))}"
