"""The account of a table's rows that goes with them to the model."""

from lit_linreg.errors import Note
from lit_linreg.tables.encoding import Surveyed, level_notes
from lit_linreg.tables.formula_passes import FormulaPasses
from lit_linreg.tables.row_notes import row_notes
from lit_linreg.terms.provenance import Provenance
from lit_linreg.terms.schema import Schema


def checked_provenance(table: Surveyed, schema: Schema) -> Provenance:
    """Of rows for a fitted model."""
    notes, passes = row_notes(table.plan, table.found), None
    if schema.formula is not None:
        passes = FormulaPasses(table, schema, schema.formula)
        passes.check()
    return provenance_of(table, schema, notes, passes)


def provenance_of(
    table: Surveyed, schema: Schema, notes: list[Note], passes: FormulaPasses | None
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
