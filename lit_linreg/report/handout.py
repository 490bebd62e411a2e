"""report.html: one file to hand over. The point comes first, and the details follow."""

import base64
import math
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from lit_linreg import __version__
from lit_linreg.errors import counted, listing
from lit_linreg.report.coefficients import coefficient_section
from lit_linreg.report.files import write_text
from lit_linreg.report.layout import Grid, Paragraph, Section, as_html, escaped
from lit_linreg.report.page import html_page
from lit_linreg.report.plain_words import Judged, accuracy, judged, largest_effects, rounded
from lit_linreg.report.summary import note_paragraphs, opening, ran_on, score_section, verdict
from lit_linreg.stats.findings import Findings
from lit_linreg.terms.schema import MOST_TERMS, Schema

MOST_TARGETS = 10
MOST_WARNINGS = 3  # on the first screen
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


def write_report(folder: Path, results: Findings, schema: Schema) -> None:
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
            results, [coefficient_section(results, at, MOST_TERMS) for at in _shown(results)]
        ),
        f'<p class="quiet">Made by lit-linreg {escaped(__version__)}.</p>',
    ]
    write_text(folder / "report.html", html_page(f"{title}, from {source}", "\n".join(body)))


def _shown(results: Findings) -> range:
    return range(min(MOST_TARGETS, len(results.targets)))


def _subtitle(source: str, results: Findings, schema: Schema) -> str:
    rows = counted(results.rows["train"], "row")
    where = "" if schema.where is None else f" where {schema.where}"
    columns = listing(results.columns, 6)
    effects = (
        f", with an effect for each {' and '.join(results.absorbed)}" if results.absorbed else ""
    )
    return f"Fitted on {rows} of {source}{where}, from {columns}{effects}."


def _point(results: Findings, schema: Schema) -> list[str]:
    """The first screen: how good the model is, what to beware of, and what matters most."""
    several = len(results.targets) > 1
    parts = [f'<p class="lead">{escaped(accuracy(results, judged(results, 0)))}</p>']
    parts.append(_every_target(results) if several else _cards(results))
    warnings = [note for note in results.notes if note.serious]
    parts.append(as_html([note_paragraphs(warnings[:MOST_WARNINGS])]))
    if (more := len(results.notes) - len(warnings[:MOST_WARNINGS])) > 0:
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


def _cards(results: Findings) -> str:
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


def _every_target(results: Findings) -> str:
    scores = [judged(results, target) for target in _shown(results)]
    rows = [[score.target, *_headlines(score).values()] for score in scores]
    return as_html([[Grid(["", *_headlines(scores[0])], rows)]])


def _method(results: Findings) -> Section:
    lines = [] if results.converged is False else [verdict(results)]  # else it is among the notes
    if results.ran_on is not None:
        lines.append(ran_on(results.ran_on))
    return [Paragraph(line) for line in lines]


def _for_each_target(results: Findings, sections: list[Section]) -> list[str]:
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
