"""What the commands print."""

from collections.abc import Iterable, Sequence

from lit_linreg.errors import Note
from lit_linreg.report.layout import Grid, as_text, text_lines
from lit_linreg.report.summary import metric_cells, metric_names, note_paragraphs, summary_sections
from lit_linreg.stats.findings import Findings
from lit_linreg.stats.scores import Metrics


def summary(results: Findings) -> str:
    return as_text(summary_sections(results))


def note_lines(notes: Iterable[Note]) -> list[str]:
    return text_lines(note_paragraphs(notes))


def scores_table(heading: str, targets: Sequence[str], metrics: Metrics) -> str:
    rows = [[name, *metric_cells(metrics, target)] for target, name in enumerate(targets)]
    return as_text([[Grid([heading, *metric_names(metrics)], rows)]])
