"""report.html: a self-contained page about a fit, to hand to someone who did not run it.

The first screen says in plain language how good the model is and what matters most. The scores,
the figures and the coefficients follow.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from lit_linreg import __version__
from lit_linreg.engine.files import write_text
from lit_linreg.engine.report.coefficients import coefficient_section
from lit_linreg.engine.report.markup import Grid, Paragraph, Section, escape_html, note_paragraphs
from lit_linreg.engine.report.page import element, html_page, page_sections
from lit_linreg.engine.report.plain_language import (
    Accuracy,
    accuracy_of,
    describe_accuracy,
    describe_classification,
    describe_dropped_terms,
    describe_largest_effects,
    describe_why_no_effects,
    rounded,
)
from lit_linreg.engine.report.summary import (
    accuracy_section,
    convergence_sentence,
    data_section,
    hardware_sentence,
    in_files,
    score_section,
)
from lit_linreg.engine.terms.schema import MAX_TERMS, Schema
from lit_linreg.errors import counted, listing

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

MAX_TARGETS = 10
MAX_WIDE_LINES = 100
MAX_FIRST_SCREEN_WARNINGS = 3
# The figures appear in this order, and the first two that exist come before the details.
CAPTIONS = {
    "fit": "The data, and the model that was fitted to them.",
    "predictions": "The predictions, compared with the true values.",
    "coefficients": "The effect of each term, on one scale so that you can compare them.",
    "predicted_vs_actual": "Each dot is a row. The nearer to the line, the better its prediction.",
    "residuals": (
        "The residuals are the true values minus the fitted values. A curve or a funnel shape "
        "shows a pattern that the model does not describe."
    ),
    "qq": (
        "The residuals, compared with a normal distribution. Dots far from the line at either end "
        "are outliers."
    ),
    "influence": "The rows with the most influence on the fit, labelled with their row numbers.",
    "gap": "How far SGD was from the exact (analytic) solution after each epoch.",
    "ridge_path": "The coefficients shrink as the penalty, alpha, grows.",
    "lasso_path": "The coefficients shrink to zero, one by one, as the penalty, alpha, grows.",
    "loss_contours": "The path that SGD took towards the lowest loss.",
}
# For a target log(y), these figures show the logarithm. The figures of the predictions show y.
FIGURES_OF_LOGARITHM = ("coefficients", "residuals", "ridge_path", "lasso_path")
SCORES_INTRODUCTION = (
    "MAE is the average size of the errors. RMSE is similar, but gives more weight to large "
    "errors. R2 is the share of the variation that the model explains."
)


def write_report(folder: Path, results: Results, schema: Schema) -> None:
    """Write report.html into `folder`. It embeds the images in figures/, so write those first."""
    files = {file.stem: file for file in sorted(folder.glob("figures/*.png"))}
    figures = [files[name] for name in dict.fromkeys([*CAPTIONS, *files]) if name in files]
    source = PureWindowsPath(results.data).name  # This class splits at either kind of slash.
    target_names = [
        original or name
        for original, name in zip(results.traces.originals, results.targets, strict=True)
    ]
    if schema.classes is not None:
        target_names = [schema.classes.name]
    title = f"A linear model of {listing(target_names, 3)}"
    targets = _shown_targets(results)
    scores = [_scores(results, target) for target in targets]
    max_lines = MAX_WIDE_LINES if schema.is_wide else MAX_TERMS
    coefficients = [_coefficients(results, each, max_lines) for each in targets]
    about_run = [data_section(results), note_paragraphs(results.notes), _run_section(results)]
    body = [
        element("h1", title),
        element("p", _subtitle(source, results, schema), style="quiet"),
        *_first_screen(results, schema),
        _embedded_figures(figures[:2], results),
        element("h2", "What was fitted"),
        page_sections(about_run),
        element("h2", "Scores"),
        element("p", SCORES_INTRODUCTION, style="intro"),
        *_under_target_headings(results, scores),
        element("h2", "More figures") if figures[2:] else "",
        _embedded_figures(figures[2:], results),
        element("h2", "Coefficients"),
        *_under_target_headings(results, coefficients),
        element("footer", f"Made by lit-linreg {__version__}."),
    ]
    write_text(folder / "report.html", html_page(f"{title}, from {source}", body))


def _scores(results: Results, target: int) -> Section:
    """Return a target's scores. Each heading stands alone, because the table may be split."""
    grid, *rest = score_section(results, target)
    assert isinstance(grid, Grid)
    original = results.traces.originals[target]
    if original is None:
        return [grid, *rest]
    header = [*grid.header[:-2], *(f"{original}: {name}" for name in grid.header[-2:])]
    units = (
        f'The scores marked "{original}:" are in the units of {original}. The others are those of '
        f"{results.targets[target]}."
    )
    return [replace(grid, header=header), Paragraph(units), *rest]


def _coefficients(results: Results, target: int, max_lines: int) -> Section:
    """Return a target's coefficients. Each heading stands alone, because the table may be split."""
    full_table = in_files(results).coefficients
    grid, *rest = coefficient_section(results, target, full_table, max_lines)
    assert isinstance(grid, Grid)
    header = [grid.header[0], *("95% to" if each == "to" else each for each in grid.header[1:])]
    dropped = describe_dropped_terms(results, target, full_table)
    return [replace(grid, header=header), *([Paragraph(dropped)] if dropped else []), *rest]


def _shown_targets(results: Results) -> range:
    return range(min(MAX_TARGETS, len(results.targets)))


def _subtitle(source: str, results: Results, schema: Schema) -> str:
    rows = counted(results.rows["train"], "row")
    where = "" if schema.where is None else f" where {schema.where}"
    columns = f", from {listing(results.columns, 6)}" if results.columns else ""
    absorbed = " and ".join(results.absorbed)
    effects = f", with an effect for each {absorbed}" if results.absorbed else ""
    return f"Fitted on {rows} of {source}{where}{columns}{effects}."


def _first_screen(results: Results, schema: Schema) -> list[str]:
    """Return the HTML that says how good the model is, what to beware of, and what matters most."""
    warnings = [note for note in results.notes if note.serious][:MAX_FIRST_SCREEN_WARNINGS]
    if schema.classes is None:
        accuracy = accuracy_of(results, target=0)
        lead = describe_accuracy(results, accuracy)
        headline = (
            _headline_table(results) if len(results.targets) > 1 else _headline_cards(accuracy)
        )
    else:
        lead = describe_classification(results, schema.classes.name)
        headline = page_sections([accuracy_section(results)])
    parts = [element("p", lead, style="lead"), headline, page_sections([note_paragraphs(warnings)])]
    other_notes = len(results.notes) - len(warnings)
    if other_notes:
        pointer = f"You will find {counted(other_notes, 'note')} on this fit further down."
        parts.append(element("p", pointer, style="quiet"))
    return [*parts, *_largest_effects(results, schema)]


def _largest_effects(results: Results, schema: Schema) -> list[str]:
    """Return the HTML of the list of the largest effects, or of the reason why there is none."""
    if not results.terms:
        return []
    effects = describe_largest_effects(results, schema)
    if not effects:
        return [element("p", describe_why_no_effects(results, schema), style="quiet")]
    caution = "These are associations in the data. They do not prove cause and effect."
    if results.lasso.any() or results.ridge.any():
        caution += " The model's penalty shrinks the effects towards zero."
    return [
        element("h3", "What matters most, if everything else stays the same"),
        f"<ul>{''.join(element('li', effect) for effect in effects)}</ul>",
        element("p", caution, style="quiet"),
    ]


def _headline_cards(accuracy: Accuracy) -> str:
    held_out_rows = accuracy.rows if accuracy.held_out else 0
    cards = _headline_numbers(accuracy) | {"rows held out to test it": f"{held_out_rows:,}"}
    boxes = "".join(
        f"<div>{element('b', value)}{caption}</div>" for caption, value in cards.items()
    )
    return f'<div class="cards">{boxes}</div>'


def _headline_table(results: Results) -> str:
    accuracies = [accuracy_of(results, target) for target in _shown_targets(results)]
    header = ["", *_headline_numbers(accuracies[0])]
    rows = [[each.target, *_headline_numbers(each).values()] for each in accuracies]
    return page_sections([[Grid(header, rows)]])


def _headline_numbers(accuracy: Accuracy) -> dict[str, str]:
    """Return the two numbers that sum up one target, formatted and keyed by their captions."""
    if accuracy.share_below is not None:
        return {
            "of the rows were below it": f"{accuracy.share_below:.0%}",
            "less loss than a constant": f"{accuracy.percent_improvement}%",
        }
    return {
        "average error": rounded(accuracy.error),
        "of the variation explained (R2)": _r2_as_percent(accuracy.r2),
    }


def _r2_as_percent(r2: float) -> str:
    """Round down, so that only a fit that is perfect up to rounding error is shown as 100%."""
    if math.isnan(r2):
        return "-"
    return "none" if r2 <= 0 else f"{math.floor(round(100 * r2, 7))}%"


def _run_section(results: Results) -> Section:
    section: Section = []
    if results.converged is not False:  # A failure to converge is already among the notes.
        section.append(Paragraph(convergence_sentence(results)))
    if results.ran_on is not None:
        section.append(Paragraph(hardware_sentence(results.ran_on)))
    return section


def _under_target_headings(results: Results, sections: list[Section]) -> list[str]:
    """Render a section for each of the first targets, and say how many targets are left out."""
    parts = []
    for target, section in zip(results.targets, sections, strict=False):
        if len(results.targets) > 1:
            parts.append(element("h3", target))
        parts.append(page_sections([section]))
    omitted = len(results.targets) - len(sections)
    if omitted:
        parts.append(element("p", f"results.json has {counted(omitted, 'more target')}."))
    return parts


def _embedded_figures(files: Iterable[Path], results: Results) -> str:
    original = results.traces.originals[0]
    figures = []
    for file in files:
        caption = CAPTIONS.get(file.stem, "")
        if original is not None and file.stem in FIGURES_OF_LOGARITHM:
            caption += f" This figure is in the units of {results.targets[0]}, not of {original}."
        image = base64.b64encode(file.read_bytes()).decode()
        figures.append(
            f'<figure><img alt="{escape_html(file.stem)}" src="data:image/png;base64,{image}">'
            f"{element('figcaption', caption)}</figure>"
        )
    return f'<div class="figures">{"".join(figures)}</div>'
