"""report.html: a self-contained page about a fit, to hand to someone who did not run it.

The first screen says in plain language how good the model is and what matters most. The scores,
the figures and the coefficients follow.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from lit_linreg import __version__
from lit_linreg.engine.files import write_text
from lit_linreg.engine.report.coefficients import coefficient_section
from lit_linreg.engine.report.markup import (
    Grid,
    Paragraph,
    Section,
    as_html,
    escape_html,
    html_page,
    note_paragraphs,
)
from lit_linreg.engine.report.plain_language import (
    Accuracy,
    accuracy_of,
    describe_accuracy,
    describe_classification,
    describe_largest_effects,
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
    scores = [score_section(results, target) for target in targets]
    full_table = in_files(results).coefficients
    max_lines = MAX_WIDE_LINES if schema.is_wide else MAX_TERMS
    coefficients = [coefficient_section(results, each, full_table, max_lines) for each in targets]
    body = [
        f"<h1>{escape_html(title)}</h1>",
        f'<p class="quiet">{escape_html(_subtitle(source, results, schema))}</p>',
        *_first_screen(results, schema),
        _embedded_figures(figures[:2]),
        "<h2>What was fitted</h2>",
        as_html([data_section(results), note_paragraphs(results.notes), _run_section(results)]),
        "<h2>Scores</h2>",
        '<p class="quiet">MAE is the average miss, and RMSE counts large misses for more. R2 is '
        "the share of the variation that is explained.</p>",
        *_under_target_headings(results, scores),
        "<h2>More figures</h2>",
        _embedded_figures(figures[2:]),
        "<h2>Coefficients</h2>",
        *_under_target_headings(results, coefficients),
        f'<p class="quiet">Made by lit-linreg {escape_html(__version__)}.</p>',
    ]
    write_text(folder / "report.html", html_page(f"{title}, from {source}", "\n".join(body)))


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
        headline = as_html([accuracy_section(results)])
    parts = [
        f'<p class="lead">{escape_html(lead)}</p>',
        headline,
        as_html([note_paragraphs(warnings)]),
    ]
    other_notes = len(results.notes) - len(warnings)
    if other_notes:
        notes = counted(other_notes, "note")
        parts.append(f'<p class="quiet">Further down: {notes} on this fit.</p>')
    effects = describe_largest_effects(results, schema)
    if effects:
        items = "".join(f"<li>{escape_html(effect)}</li>" for effect in effects)
        parts += [
            f"<h3>What matters most, other things being equal</h3><ul>{items}</ul>",
            '<p class="quiet">These are associations in the data, and need not be causes.</p>',
        ]
    return parts


def _headline_cards(accuracy: Accuracy) -> str:
    held_out_rows = accuracy.rows if accuracy.held_out else 0
    cards = _headline_numbers(accuracy) | {"rows held out to check it": f"{held_out_rows:,}"}
    boxes = "".join(f"<div><b>{value}</b>{caption}</div>" for caption, value in cards.items())
    return f'<div class="cards">{boxes}</div>'


def _headline_table(results: Results) -> str:
    accuracies = [accuracy_of(results, target) for target in _shown_targets(results)]
    header = ["", *_headline_numbers(accuracies[0])]
    rows = [[each.target, *_headline_numbers(each).values()] for each in accuracies]
    return as_html([[Grid(header, rows)]])


def _headline_numbers(accuracy: Accuracy) -> dict[str, str]:
    """Return the two numbers that sum up one target, formatted and keyed by their captions."""
    if accuracy.share_below is not None:
        return {
            "were below it": f"{accuracy.share_below:.0%}",
            "less loss than one level": f"{accuracy.percent_improvement}%",
        }
    return {
        "average miss": rounded(accuracy.error),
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
            parts.append(f"<h3>{escape_html(target)}</h3>")
        parts.append(as_html([section]))
    omitted = len(results.targets) - len(sections)
    if omitted:
        parts.append(f"<p>... and {counted(omitted, 'more target')}, in results.json.</p>")
    return parts


def _embedded_figures(files: Iterable[Path]) -> str:
    figures = []
    for file in files:
        caption = CAPTIONS.get(file.stem, "")
        image = base64.b64encode(file.read_bytes()).decode()
        figures.append(
            f'<figure><img alt="{escape_html(file.stem)}" src="data:image/png;base64,{image}">'
            f"<figcaption>{escape_html(caption)}</figcaption></figure>"
        )
    return f'<div class="figures">{"".join(figures)}</div>'
