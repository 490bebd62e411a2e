"""What the user is told about a table: its provenance, and notes on its rows and on its split."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Floats, Indices
from lit_linreg.engine.tables.cells.suspects import id_notes, summary_labels
from lit_linreg.engine.tables.given_splits import pooled_notes
from lit_linreg.engine.tables.plan import Plan
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.tables.roles import Role
from lit_linreg.engine.tables.scan import ScannedTable
from lit_linreg.engine.tables.split import Partition
from lit_linreg.engine.terms.formula import MISSING_WORDS
from lit_linreg.engine.terms.language.formula_parser import where_without
from lit_linreg.engine.terms.schema import Grouping
from lit_linreg.engine.terms.tensor_expressions import columns_in
from lit_linreg.errors import Note, counted, listing

# Dates run backwards if the correlation of their ranks with the row numbers is below this.
BACKWARDS_CORRELATION = -0.7
SAMPLED_DATES = 10_000
# The other words are common as real labels: no garage, a negative test, or the name Nat.
_MISSING_LABELS = set(MISSING_WORDS) - {"", "none", "-", "nat"}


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
        clusters=[len(table.groups[name].ids) for name in plan.clusters],
        periods=table.periods,
        checksum=table.checksum,
        notes=[
            *plan.notes,
            *([] if plan.panel is None else plan.panel.notes),
            *partition.notes,
            *_row_notes(table),
            *_suspicious_value_notes(table),
            *later_notes,
        ],
        masks=list(table.masks.values()),
        held_out=partition.checksum,
    )


def leakage_notes(table: ScannedTable, partition: Partition) -> list[Note]:
    """Return a note for each way in which this partition of a table leaks.

    A split leaks if the training rows carry information about the held-out rows, which flatters the
    scores. Four cases are detected: files that were already split and are read as one table, a
    random split that separates the rows of a cluster, a random split beside a lag of the target,
    and an ordered split of a table that is sorted from the latest date to the earliest. Only the
    first cluster column is checked, and not if it is absorbed, alone or in a pair.
    """
    plan = table.plan
    files = [mask.file for mask in table.masks.values() if mask.used]
    if plan.source.is_numpy:  # These are named with their targets, as in "x.npy with y.npy".
        files = [file.partition(" with ")[0] for file in files]
    notes = pooled_notes(files)
    # An absorbed group has to be on both sides, so that it can be scored with its own effect.
    if plan.clusters and not _is_absorbed(plan.groupings[Role.CLUSTER][0], plan):
        clusters = table.groups[plan.clusters[0]]
        pieces = (
            (row, clusters.encode(chunk, positions))
            for chunk, positions, row in table.read(plan.groupings[Role.CLUSTER][0], "Splitting")
        )
        notes += cluster_notes(partition, len(clusters.ids), pieces)
    return notes + _lagged_target_notes(plan, partition) + _backwards_notes(table, partition)


def cluster_notes(
    partition: Partition, clusters: int, pieces: Iterable[tuple[Indices, NDArray[Any]]]
) -> list[Note]:
    """Return a note if a random split puts rows of one cluster into different splits or folds.

    Args:
        partition: The partition of the rows.
        clusters: The number of clusters.
        pieces: Pairs of row numbers and those rows' clusters, numbered from 0. They are read only
            until one divided cluster is found.
    """
    split = partition.split
    if split.order != "random" or not split.holds_out or clusters in (0, partition.rows):
        return []
    side_of_cluster = np.full(clusters, -1)
    for row, codes in pieces:
        side = _sides(partition, row)
        is_new = side_of_cluster[codes] < 0
        side_of_cluster[codes[is_new]] = side[is_new]
        if (side_of_cluster[codes] != side).any():
            message = (
                "The scores may be too optimistic, because the random split puts rows of the same "
                "cluster among both the training and the held-out rows. To score on new clusters, "
                "use --data.split group with --data.split_by."
            )
            return [Note("cluster_on_both_sides", message)]
    return []


def _is_absorbed(columns: Grouping, plan: Plan) -> bool:
    return any(set(columns) <= set(grouping) for grouping in plan.groupings[Role.ABSORB])


def _row_notes(table: ScannedTable) -> list[Note]:
    """Return notes on the rows that were left out, and on the missing values that were filled."""
    plan = table.plan
    counts = table.counts
    notes = []
    if counts.undecided:
        message = (
            f"--data.where leaves out {counted(counts.excluded, 'row')}. In {counts.undecided:,} "
            "of them, a value that the condition needs is missing or undefined."
        )
        notes.append(Note("where_undecided", message))

    required = plan.required
    if table.dropped:
        rows = f"{counted(table.dropped, 'row')} with missing values"
        columns = table.list_dropping_columns()
        details = f"{rows}: {columns}.{table.absent_lag_advice}"
        if plan.targets:
            notes.append(Note("rows_dropped", f"Dropped {details}"))
        else:
            notes.append(Note("rows_not_predicted", f"There is no prediction for {details}"))

    filled = table.list_missing(each for each in plan.needed_numbers if each not in required)
    if filled:
        notes.append(
            Note("values_filled", f"Missing values were filled with the training mean: {filled}.")
        )
    if plan.weight is not None and counts.no_weight and not plan.targets:
        message = (
            f"There can be no prediction interval for {counted(counts.no_weight, 'row')} in which "
            f"the weight {plan.weight.name} is missing, negative or infinite."
        )
        notes.append(Note("no_weights", message))
    if counts.zero_weight:
        message = f"Left out {counted(counts.zero_weight, 'row')} with a sample weight of 0."
        notes.append(Note("zero_weights", message))
    return notes


def _suspicious_value_notes(table: ScannedTable) -> list[Note]:
    """Return notes on cells and columns that may not mean what they are taken to mean."""
    group_notes = [note for groups in table.id_columns.values() for note in groups.notes]
    id_like = [name for name, column in table.columns.items() if column.looks_like_id]
    return [
        *group_notes,
        *_absorbed_number_notes(table),
        *_missing_code_notes(table),
        *_missing_label_notes(table),
        *_subtotal_notes(table),
        *_time_zone_notes(table),
        *id_notes(id_like),
    ]


def _absorbed_number_notes(table: ScannedTable) -> list[Note]:
    """Return a warning for each absorbed column of a new fit that seems not to hold groups.

    In R's ivreg, instruments come after the |, and the exogenous terms are named there again.
    """
    plan = table.plan
    if not plan.for_fit:
        return []
    in_terms = {parser.name for parser in plan.features}
    if plan.formula is not None:
        # A column that is crossed with another is there for the product, as in treat * C(year).
        columns = {factor.name: columns_in(factor.value) for factor in plan.formula.factors}
        for product in plan.formula.products:
            crossed = {name for factor in product for name in columns[factor]}
            if len(crossed) > 1:
                in_terms -= crossed
    notes = []
    for parser in plan.parsers[Role.ABSORB]:
        groups = table.id_columns[parser.name]
        if fractions := groups.fractions:
            doubt = f"it holds fractions, such as {fractions[0]}"
        elif parser.name in in_terms and parser.name in plan.absorbed:
            doubt = "it is also a term, and those effects leave that term nothing to explain"
        else:
            continue
        message = (
            f"{parser.name} may be absorbed by mistake: each of its "
            f"{counted(len(groups.ids), 'value')} gets a fixed effect, but {doubt}. Absorb only "
            "columns that identify groups. Unlike in R's ivreg, the names after | in a formula are "
            "not instruments. Write instruments like y ~ x | e ~ z."
        )
        notes.append(Note("absorbed_numbers", message))
    return notes


def _missing_label_notes(table: ScannedTable) -> list[Note]:
    """Return notes on labels such as NA, which are used as levels but probably mean "missing"."""
    target_names = {parser.name for parser in table.plan.targets}
    in_targets: dict[tuple[str, str], str] = {}
    elsewhere: dict[tuple[str, str], str] = {}
    for name, label_rows in table.counts.labels.items():
        found = in_targets if name in target_names else elsewhere
        for label, rows in label_rows.items():
            if label.lower() in _MISSING_LABELS:
                found[name, label] = f"{label} in {name} ({counted(rows, 'row')})"

    notes = []
    if in_targets:
        name, label = next(iter(in_targets))
        place = "The target" if table.plan.has_classes else "A column of the target's condition"
        message = (
            f"{place} contains a label that looks like a missing value, but is treated as an "
            f"ordinary label: {listing(in_targets.values(), 4)}. If it means missing, drop those "
            f'rows with --data.na_values "{name}={label}".'
        )
        notes.append(Note("target_named_missing", message))
    if elsewhere and table.plan.for_fit:
        name, label = next(iter(elsewhere))
        message = (
            "A label that looks like a missing value is treated as an ordinary label: "
            f"{listing(elsewhere.values(), 4)}. If it means missing, leave its rows out with "
            f"{where_without(name, [label])}, or declare it with --data.na_values."
        )
        notes.append(Note("label_named_missing", message))
    return notes


def _subtotal_notes(table: ScannedTable) -> list[Note]:
    """Return a warning for each feature of a new fit whose labels seem to mark rows of totals."""
    plan = table.plan
    if not plan.for_fit:
        return []
    notes = []
    for parser in plan.features:
        label_rows = table.counts.labels.get(parser.name, Counter())
        if labels := summary_labels(label_rows):
            found = (f"{label} ({counted(label_rows[label], 'row')})" for label in labels)
            joined = "" if plan.where is None else " Join that to your own condition with 'and'."
            message = (
                f"Rows that look like totals or averages are used as data: in {parser.name}, "
                f"{listing(found, 4)}. If they summarise other rows, leave them out with "
                f"{where_without(parser.name, labels)}.{joined}"
            )
            notes.append(Note("subtotal_rows", message))
    return notes


def _time_zone_notes(table: ScannedTable) -> list[Note]:
    """Return a warning if the filter or the formula reads local times by the clock of UTC."""
    names = sorted(name for name, column in table.columns.items() if column.has_utc_offset)
    if not names:
        return []
    message = (
        f"The dates and hours of {listing(names)} are in UTC, not local time, because the times "
        "have a time zone offset. To use local time, write them without an offset."
    )
    return [Note("calendar_in_utc", message)]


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
        f"A number that may be a code for a missing value is used as a real value: {places}. It "
        "repeats, and lies far from the other values. If it means missing, declare it with "
        f"--data.na_values {codes[0]}, or with COLUMN=VALUE for one column."
    )
    return [Note("suspect_code", message)]


def _sides(partition: Partition, row: Indices) -> Indices:
    """Return a number for each row that is equal only for rows of the same split and fold."""
    side = np.zeros_like(row)
    for number, (name, indices) in enumerate(partition.members(row).items()):
        side[indices] = number
        if name == "train" and partition.split.folds:
            side[indices] = len(partition.spans) + partition.part_of(row[indices])
    return side


def _lagged_target_notes(plan: Plan, partition: Partition) -> list[Note]:
    """Return a note if a random split puts held-out targets among the training rows' features."""
    if plan.panel is None or partition.split.order != "random" or not partition.split.holds_out:
        return []
    timeline = plan.panel.timeline
    features = {parser.name for parser in plan.features}
    targets = timeline.unshifted(parser.name for parser in plan.targets)
    if not any(lag.name in features and lag.column in targets for lag in timeline.lags):
        return []
    message = (
        "The scores may be too optimistic: a lag of the target is among the terms, so the random "
        "split lets the model train on the held-out rows' targets. To score on later periods, use "
        f'--data.split time with --data.split_by "{timeline.time}".'
    )
    return [Note("lagged_target_split", message)]


def _backwards_notes(table: ScannedTable, partition: Partition) -> list[Note]:
    """Return a note if an ordered split trains on the future, judging by a sample of the dates."""
    parsers = [parser for parser in table.plan.features if parser.kind == "date"]
    if not parsers or partition.split.order != "ordered" or not partition.split.holds_out:
        return []
    stride = max(1, partition.rows // SAMPLED_DATES)
    samples: dict[str, list[Floats]] = {parser.name: [] for parser in parsers}
    for chunk, positions, row in table.read(list(samples), "Splitting"):
        for parser in parsers:
            dates = parser.values(chunk)[positions]
            sampled = (row % stride == 0) & ~np.isnan(dates)
            samples[parser.name].append(np.stack([row[sampled], dates[sampled]]))

    backwards = []
    for name, pieces in samples.items():
        sampled_rows, sampled_dates = np.concatenate(pieces, axis=1)
        if _run_backwards(sampled_rows, sampled_dates):
            backwards.append(name)
    if not backwards:
        return []
    message = (
        "The model trains on later rows and is scored on earlier ones, because the split is "
        f"ordered and the dates in {listing(backwards)} run backwards. Use --data.split time with "
        f'--data.split_by "{backwards[0]}".'
    )
    return [Note("dates_run_backwards", message)]


def _run_backwards(row: Floats, dates: Floats) -> bool:
    if len(row) < 5 or dates.min() == dates.max():
        return False
    # Ranks are used so that one distant date cannot decide.
    date_ranks = np.searchsorted(np.sort(dates), dates)
    return bool(np.corrcoef(row, date_ranks)[0, 1] < BACKWARDS_CORRELATION)
