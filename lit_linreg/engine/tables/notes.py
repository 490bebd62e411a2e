"""What is said of a surveyed table's rows: which were left out, and why.

The account of a table's rows that goes with them to the model.
"""

from collections import Counter, defaultdict

from lit_linreg.engine.tables.cells.heuristics import id_notes
from lit_linreg.engine.tables.encode import ScannedTable, level_notes
from lit_linreg.engine.tables.expressions import Filter
from lit_linreg.engine.tables.learn_formula import FormulaPasses
from lit_linreg.engine.tables.plan import Plan
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.tables.scan import Scan, required
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError, Note, counted, listing


def row_notes(plan: Plan, found: Scan) -> list[Note]:
    """Count what was dropped or filled, and refuse a table with too little left."""
    name, notes = plan.source.name, []
    needed = {each.name for each in required(plan)}
    missing = Counter({column: each.missing for column, each in found.columns.items()})
    counts = [(column, cells) for column, cells in missing.most_common() if cells]
    lost = listing(f"{column} ({cells:,})" for column, cells in counts if column in needed)
    fillable = {each.name for each in plan.features} - needed
    filled = listing(f"{column} ({cells:,})" for column, cells in counts if column in fillable)
    rows = found.rows - found.excluded
    dropped = rows - found.used - found.weightless
    if plan.where is not None:
        notes += _filter_notes(plan.where, found, name)
    if any(each.free for each in plan.features) and found.incomplete > found.used:
        raise InputError(
            f"{name}: {dropped:,} of {rows:,} rows would be dropped for missing values, in "
            f"{lost}. Fill them in with --data.missing mean, or leave columns out with --data.drop."
        )
    if plan.targets and not found.used:
        why = f": values are missing in {lost}" if lost else ""
        why = ": every weight is zero" if found.weightless == rows > 0 else why
        raise InputError(f"{name} has no usable data rows{why}.")
    if dropped and plan.targets:
        message = f"Dropped {counted(dropped, 'row')} with missing values: {lost}."
        notes.append(Note("rows_dropped", message))
    elif dropped:
        message = f"No prediction for {counted(dropped, 'row')} with missing values: {lost}."
        notes.append(Note("rows_not_predicted", message))
    if filled:
        notes.append(Note("values_filled", f"Filled with the training mean: {filled}."))
    if found.weightless:
        message = f"Left out {counted(found.weightless, 'row')} of weight 0."
        notes.append(Note("zero_weights", message))
    for groups in found.groups.values():
        notes += groups.notes
    ids = [column for column, each in found.columns.items() if each.like_an_id]
    return [*notes, *_suspect_notes(found), *id_notes(ids)]


def _filter_notes(where: Filter, found: Scan, table: str) -> list[Note]:
    if found.excluded == found.rows > 0:
        raise InputError(f"--data.where leaves no row of {table}: none has {where.text}.")
    if not found.undecided:
        return []
    message = (
        f"--data.where leaves out {counted(found.excluded, 'row')}, among them "
        f"{found.undecided:,} for which a value that it needs is missing or undefined."
    )
    return [Note("where_undecided", message)]


def _suspect_notes(found: Scan) -> list[Note]:
    columns: dict[str, list[str]] = defaultdict(list)  # by code
    for name, checked in found.columns.items():
        for code, rows in checked.extremes.suspects().items():
            columns[code].append(f"{name} ({counted(rows, 'row')})")
    if not columns:
        return []
    places = "; ".join(f"{code} in {listing(names, 4)}" for code, names in [*columns.items()][:4])
    message = (
        f"Used as a value, but it repeats far outside the others: {places}. If it stands for "
        f"missing, say so with --data.na_values {next(iter(columns))}, or with COLUMN=VALUE "
        "for one column."
    )
    return [Note("suspect_code", message)]


def checked_provenance(table: ScannedTable, schema: Schema) -> Provenance:
    """Of rows for a fitted model."""
    notes, passes = row_notes(table.plan, table.found), None
    if schema.formula is not None:
        passes = FormulaPasses(table, schema, schema.formula)
        passes.check()
    return provenance_of(table, schema, notes, passes)


def provenance_of(
    table: ScannedTable, schema: Schema, notes: list[Note], passes: FormulaPasses | None
) -> Provenance:
    plan, found = table.plan, table.found
    notes = [*plan.notes, *notes, *level_notes(schema, found, passes.unseen() if passes else {})]
    return Provenance(
        name=plan.source.name,
        rows=found.used,
        dropped=found.rows - found.used - found.excluded,
        excluded=found.excluded,
        clusters=[len(found.groups[each.name].ids) for each in plan.clusters],
        checksum=found.checksum,
        notes=notes if passes is None else [*notes, *passes.notes()],
        stretches=list(found.stretches.values()),
        held_out=table.segments.checksum,
    )
