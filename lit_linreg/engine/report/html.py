"""report.html: one file to hand over. The point comes first, and the details follow.

What a fit comes to, in words for a reader who is no statistician.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lit_linreg import __version__
from lit_linreg.engine.files import write_text
from lit_linreg.engine.report.coefficients import coefficient_section
from lit_linreg.engine.report.markup import (
    Grid,
    Paragraph,
    Section,
    as_html,
    escaped,
    html_page,
    number,
)
from lit_linreg.engine.report.summary import (
    note_paragraphs,
    opening,
    ran_on,
    score_section,
    verdict,
)
from lit_linreg.engine.stats.metrics import Metrics, QuantileMetrics
from lit_linreg.engine.terms.expressions import columns_in
from lit_linreg.engine.terms.formula import Levels, Number
from lit_linreg.engine.terms.schema import MAX_TERMS, Schema
from lit_linreg.errors import counted, listing

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

MAX_EFFECTS = 3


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


def judged(results: Results, target: int) -> Judged:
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


def accuracy(results: Results, score: Judged) -> str:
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


def largest_effects(results: Results, schema: Schema) -> list[str]:
    """Of the first target, by standardised coefficient, among those that are clearly not zero."""
    if results.converged is False or not _terms_stand_alone(schema):
        return []
    weight, p_values = results.analytic.weight[0], results.analytic.weight_p
    sizes = np.abs(weight) * results.traces.x_spread
    if p_values is not None:
        sizes = np.where(p_values[0] < 0.05, sizes, 0)
    groups = {place: name for name, places in schema.groups.items() for place in places}
    sentences = []
    for place in np.argsort(-sizes, kind="stable")[:MAX_EFFECTS].tolist():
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


def _change(amount: float, results: Results, schema: Schema) -> str:
    target, original = schema.targets[0], schema.originals[0]
    direction = "higher" if amount > 0 else "lower"
    subject = "" if results.quantile is None else "that level of "
    if original is not None and not original.shift and abs(amount) < 5:
        return (
            f"{subject}{original.name} is {direction} by {rounded(abs(100 * math.expm1(amount)))}%"
        )
    return f"{subject}{target} is {direction} by {rounded(abs(amount))}"


MAX_TARGETS = 10
MAX_WARNINGS = 3  # on the first screen
CAPTIONS = {
    "fit": "The data, and what the model makes of them.",
    "predictions": "The predictions beside the true values.",
    "coefficients": "The terms' effects, on one scale so that they can be compared.",
    "predicted_vs_actual": "Each dot is a row. The nearer to the line, the better predicted.",
    "residuals": "What the model missed. A bend or a funnel is a pattern that it has not caught.",
    "qq": "The misses against a normal distribution. Dots off the line at the ends are outliers.",
    "influence": "The rows that pull hardest on the fit, by their place in the table.",
    "gap": "How far SGD was from the exact answer after each epoch.",
    "ridge_path": "How the coefficients shrink as the penalty grows.",
    "lasso_path": "How the coefficients shrink, and drop out, as the penalty grows.",
    "loss_contours": "SGD's path down the loss.",
}


def write_report(folder: Path, results: Results, schema: Schema) -> None:
    """It embeds the run's figures/, so write those first."""
    figures = {file.stem: file for file in sorted(folder.glob("figures/*.png"))}
    order = [name for name in dict.fromkeys([*CAPTIONS, *figures]) if name in figures]
    source = PureWindowsPath(results.data).name  # which splits at either kind of slash
    targets = zip(results.traces.originals, results.targets, strict=True)
    title = f"A linear model of {listing((original or name for original, name in targets), 3)}"
    body = [
        f"<h1>{escaped(title)}</h1>",
        f'<p class="quiet">{escaped(_subtitle(source, results, schema))}</p>',
        *_point(results, schema),
        _figures(figures[name] for name in order[:2]),
        "<h2>What was fitted</h2>",
        as_html([opening(results), note_paragraphs(results.notes), _method(results)]),
        "<h2>Scores</h2>",
        '<p class="quiet">MAE is the average miss, and RMSE counts large misses for more. R2 is '
        "the share of the variation that is explained.</p>",
        *_for_each_target(results, [score_section(results, at) for at in _shown(results)]),
        "<h2>More figures</h2>",
        _figures(figures[name] for name in order[2:]),
        "<h2>Coefficients</h2>",
        *_for_each_target(
            results, [coefficient_section(results, at, MAX_TERMS) for at in _shown(results)]
        ),
        f'<p class="quiet">Made by lit-linreg {escaped(__version__)}.</p>',
    ]
    write_text(folder / "report.html", html_page(f"{title}, from {source}", "\n".join(body)))


def _shown(results: Results) -> range:
    return range(min(MAX_TARGETS, len(results.targets)))


def _subtitle(source: str, results: Results, schema: Schema) -> str:
    rows = counted(results.rows["train"], "row")
    where = "" if schema.where is None else f" where {schema.where}"
    columns = listing(results.columns, 6)
    effects = (
        f", with an effect for each {' and '.join(results.absorbed)}" if results.absorbed else ""
    )
    return f"Fitted on {rows} of {source}{where}, from {columns}{effects}."


def _point(results: Results, schema: Schema) -> list[str]:
    """The first screen: how good the model is, what to beware of, and what matters most."""
    several = len(results.targets) > 1
    parts = [f'<p class="lead">{escaped(accuracy(results, judged(results, 0)))}</p>']
    parts.append(_every_target(results) if several else _cards(results))
    warnings = [note for note in results.notes if note.serious]
    parts.append(as_html([note_paragraphs(warnings[:MAX_WARNINGS])]))
    if (more := len(results.notes) - len(warnings[:MAX_WARNINGS])) > 0:
        parts.append(f'<p class="quiet">Further down: {counted(more, "note")} on this fit.</p>')
    if effects := largest_effects(results, schema):
        items = "".join(f"<li>{escaped(effect)}</li>" for effect in effects)
        parts += [
            f"<h3>What matters most, other things being equal</h3><ul>{items}</ul>",
            '<p class="quiet">These are associations in the data, and need not be causes.</p>',
        ]
    return parts


def _headlines(score: Judged) -> dict[str, str]:
    if score.below is not None:
        return {
            "were below it": f"{score.below:.0%}",
            "less loss than one level": f"{score.removed}%",
        }
    return {
        "average miss": rounded(score.error),
        "of the variation explained (R2)": _explained(score.r2),
    }


def _cards(results: Results) -> str:
    score = judged(results, 0)
    cards = _headlines(score) | {
        "rows held out to check it": f"{score.rows if score.held_out else 0:,}"
    }
    boxes = "".join(f"<div><b>{value}</b>{name}</div>" for name, value in cards.items())
    return f'<div class="cards">{boxes}</div>'


def _explained(r2: float) -> str:
    if math.isnan(r2):
        return "-"
    return "none" if r2 <= 0 else f"{math.floor(round(100 * r2, 7))}%"


def _every_target(results: Results) -> str:
    scores = [judged(results, target) for target in _shown(results)]
    rows = [[score.target, *_headlines(score).values()] for score in scores]
    return as_html([[Grid(["", *_headlines(scores[0])], rows)]])


def _method(results: Results) -> Section:
    lines = [] if results.converged is False else [verdict(results)]  # else it is among the notes
    if results.ran_on is not None:
        lines.append(ran_on(results.ran_on))
    return [Paragraph(line) for line in lines]


def _for_each_target(results: Results, sections: list[Section]) -> list[str]:
    parts = []
    for target, section in zip(results.targets, sections, strict=False):
        if len(results.targets) > 1:
            parts.append(f"<h3>{escaped(target)}</h3>")
        parts.append(as_html([section]))
    if (more := len(results.targets) - len(sections)) > 0:
        parts.append(f"<p>... and {counted(more, 'more target')}, in results.json.</p>")
    return parts


def _figures(files: Iterable[Path]) -> str:
    figures = []
    for file in files:
        caption = CAPTIONS.get(file.stem, "")
        image = base64.b64encode(file.read_bytes()).decode()
        figures.append(
            f'<figure><img alt="{escaped(file.stem)}" src="data:image/png;base64,{image}">'
            f"<figcaption>{escaped(caption)}</figcaption></figure>"
        )
    return f'<div class="figures">{"".join(figures)}</div>'
