"""Describing a scanned table to the user: its provenance, and notes on what became of its rows."""

from collections import defaultdict
from collections.abc import Sequence

from lit_linreg.engine.tables.cells.ids import id_notes
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.tables.scan import ScannedTable
from lit_linreg.engine.tables.split import Partition
from lit_linreg.errors import Note, counted, listing


def describe_table(
    table: ScannedTable, partition: Partition, later_notes: Sequence[Note]
) -> Provenance:
    """Return the provenance of a table's rows.

    Its notes are those on the columns, the split's keys and the rows, followed by `later_notes`.
    """
    plan = table.plan
    return Provenance(
        name=plan.source.name,
        rows=table.used,
        dropped=table.dropped + table.counts.zero_weight,
        excluded=table.counts.excluded,
        clusters=[len(table.groups[parser.name].ids) for parser in plan.clusters],
        checksum=table.checksum,
        notes=[
            *plan.notes,
            *partition.notes,
            *_row_notes(table),
            *_suspicious_value_notes(table),
            *later_notes,
        ],
        stretches=list(table.masks.values()),
        held_out=partition.checksum,
    )


def _row_notes(table: ScannedTable) -> list[Note]:
    """Return notes on the rows that were left out, and on the gaps that were filled."""
    plan = table.plan
    counts = table.counts
    notes = []
    if counts.undecided:
        message = (
            f"--data.where leaves out {counted(counts.excluded, 'row')}, among them "
            f"{counts.undecided:,} for which a value that it needs is missing or undefined."
        )
        notes.append(Note("where_undecided", message))

    required = plan.required
    if table.dropped:
        rows = f"{counted(table.dropped, 'row')} with missing values"
        gaps = table.list_missing(required)
        if plan.targets:
            notes.append(Note("rows_dropped", f"Dropped {rows}: {gaps}."))
        else:
            notes.append(Note("rows_not_predicted", f"No prediction for {rows}: {gaps}."))

    required_names = {parser.name for parser in required}
    filled = table.list_missing(each for each in plan.features if each.name not in required_names)
    if filled:
        notes.append(Note("values_filled", f"Filled with the training mean: {filled}."))
    if counts.zero_weight:
        message = f"Left out {counted(counts.zero_weight, 'row')} of weight 0."
        notes.append(Note("zero_weights", message))
    return notes


def _suspicious_value_notes(table: ScannedTable) -> list[Note]:
    """Return notes on doubtful group ids, undeclared missing codes and ids among the features."""
    group_notes = [note for groups in table.groups.values() for note in groups.notes]
    id_like = [name for name, column in table.columns.items() if column.looks_like_id]
    return [*group_notes, *_missing_code_notes(table), *id_notes(id_like)]


def _missing_code_notes(table: ScannedTable) -> list[Note]:
    """Return a note if a value such as -200 or 9999 seems to stand for "missing"."""
    columns_by_code: dict[str, list[str]] = defaultdict(list)
    for name, column in table.columns.items():
        for code, rows in column.extremes.suspects().items():
            columns_by_code[code].append(f"{name} ({counted(rows, 'row')})")
    if not columns_by_code:
        return []
    codes = list(columns_by_code)[:4]
    places = "; ".join(f"{code} in {listing(columns_by_code[code], 4)}" for code in codes)
    message = (
        f"Used as a value, but it repeats far outside the others: {places}. If it stands for "
        f"missing, say so with --data.na_values {codes[0]}, or with COLUMN=VALUE for one column."
    )
    return [Note("suspect_code", message)]
