"""The plan for a table that a fitted model is to score or predict."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lit_linreg.errors import InputError, Note, listing
from lit_linreg.tables.cells.reading import Reading
from lit_linreg.tables.columns import profile_columns, readings
from lit_linreg.tables.formats.part import Layout
from lit_linreg.tables.formats.source import Source
from lit_linreg.tables.formulas.filter import Filter, refuse_absent_labels
from lit_linreg.tables.formulas.names import as_spelled
from lit_linreg.tables.names import Header
from lit_linreg.tables.notation import declared_missing, difference_notes
from lit_linreg.tables.plan import Plan
from lit_linreg.tables.roles import ColumnSpec
from lit_linreg.terms.language.drafting import parse_where
from lit_linreg.terms.language.tree import Node
from lit_linreg.terms.schema import Kind, Notation, Schema


def model_layout(layout: Layout, spec: ColumnSpec, schema: Schema, scored: bool) -> Layout:
    """What the model says about a file's header, and about its coded columns."""
    targets = schema.target_columns if scored else []
    numbers = [column.name for column in schema.columns if column.kind != "label"]
    labels = [
        each.name for each in (*schema.columns, *schema.other_columns) if each.kind == "label"
    ]
    numbers += [name for name in targets if name not in labels]
    return replace(
        layout,
        expected=[*(column.name for column in schema.columns), *schema.absorbed, *targets],
        numbers=[*numbers, *filter(None, [schema.sample_weight]), *spec.times],
        labels=labels,
        for_model=True,
        keep_empty_rows=not scored,
    )


def check_vectors(source: Source, spec: ColumnSpec, schema: Schema, scored: bool) -> None:
    """Extra columns are ignored, but longer vectors than the model's are other vectors."""
    if any(each is not None for each in (spec.features, spec.drop, schema.formula)):
        return
    width = len(schema.columns) + (len(schema.targets) if scored else 0)
    if source.is_numpy and any(len(part.header.names) != width for part in source.parts):
        raise InputError(
            f"{source.name} does not have the {len(schema.columns):,} features of the model."
        )
    needed = {column.name for column in schema.columns}
    for name, entries in source.header.lists.items():
        if entries[0] in needed and entries[-1] not in needed:
            raise InputError(
                f"{source.name}: the lists in '{name}' have {len(entries):,} entries, but the "
                f"model takes {len(needed.intersection(entries)):,}."
            )


def plan_use(
    source: Source,
    spec: ColumnSpec,
    scratch: Path,
    schema: Schema,
    scored: bool,
    keep: Sequence[str] = (),
    split_by: str | None = None,
) -> Plan:
    """For a fitted model: its schema decides. Only rows to be `scored` need targets.

    `split_by` is given where the fit's held-out rows are to be found again.
    """
    header, weight = source.header, schema.sample_weight
    kinds: dict[str, Kind] = {column.name: column.kind for column in schema.columns}
    targets = schema.target_columns if scored else []
    if len(absent := [name for name in kinds if not header.matches(name)]) > 1:
        header.place(absent[0], f"the model needs it, and {listing(absent[1:])}")
    for name in [*kinds, *schema.absorbed]:
        header.place(name, "the model needs it")
    for name in targets:
        header.place(name, "the target, needed to score")
    weights = [weight] if weight is not None and header.matches(weight) else []
    known: dict[str, Kind] = {column.name: column.kind for column in schema.other_columns} | kinds
    kinds |= {name: known.get(name, "number") for name in [*targets, *weights]}
    where = (
        _filter_tree(source, spec, schema, [*known, *kinds, *schema.absorbed]) if scored else None
    )
    filtered = [] if where is None else where.names()
    keys = [] if split_by is None else [_as_known(header, split_by, [*known, *kinds])]
    groups, times = ([], keys) if spec.by_time else (keys, [])
    kinds |= {name: known[name] for name in [*filtered, *times] if name in known}
    new = [name for name in [*filtered, *times] if name not in kinds]  # their cells tell
    ids = [*groups, *schema.absorbed]
    declared = declared_missing(spec.na_values, header, [*kinds, *new, *ids], strict=False)
    na_values = {
        name: tuple(dict.fromkeys([*schema.notation(name).na_values, *values]))
        for name, values in declared.items()
    }
    # A filter that is not the fit's has its labels checked, which takes their profiles.
    checked = filtered if spec.where not in (None, schema.where) else []
    marks = {spec.locale.decimal, *(each.decimal for each in schema.notations.values())}
    profiles = profile_columns(
        source,
        {
            name: na_values[name]
            for name in [*kinds, *new]
            if kinds.get(name) != "label" or name in checked
        },
        labels=[name for name in kinds if kinds[name] == "label"],
        verbatim=[*(name for name in kinds if kinds[name] != "number"), *keep, *ids],
        expect_comma="," in marks,
        scratch=scratch,
    )
    kinds |= {name: profiles[name].kind for name in new}
    read = readings(source, profiles, kinds, na_values, spec.locale, trained=schema)
    as_ids = {name: Reading(name, "label", Notation(na_values=na_values[name])) for name in ids}
    plan = Plan(
        source,
        features=[read[column.name] for column in schema.columns],
        targets=[read[name] for name in targets],
        weight=next((read[name] for name in weights), None),
        clusters=[],
        absorbed=[as_ids[name] for name in schema.absorbed],
        missing="mean" if any(each.fill is not None for each in schema.columns) else spec.missing,
        notes=list(source.notes),
        formula=schema.formula,
        where=None if where is None else Filter.of(where, read),
    )
    for name in times:
        plan.split_by = read[name]
    for name in groups:
        plan.split_by = as_ids[name]
    if plan.where is not None and checked:
        refuse_absent_labels(plan.where.condition, profiles, "--data.where")
    if weight is not None and not weights:
        message = f"There is no column '{weight}', so every row counts as having weight 1."
        plan.notes.append(Note("no_weights", message))
    plan.notes += difference_notes(plan.readings, profiles, schema, spec.locale)
    return plan


def _as_known(header: Header, name: str, known: list[str]) -> str:
    """The column of --data.split_by, in the model's spelling if it has one."""
    place = header.place(name, "--data.split_by")
    return next((each for each in known if place in header.matches(each)), header.names[place])


def _filter_tree(source: Source, spec: ColumnSpec, schema: Schema, known: list[str]) -> Node | None:
    """The fit's filter, unless another is given. Columns that the model knows keep its spelling."""
    text = schema.where if spec.where is None else spec.where
    if not text:
        return None
    header = source.header
    own = {header.names[place]: name for name in known for place in header.matches(name)}
    tree = as_spelled(parse_where(text), source)
    return tree.respelled(lambda node: own.get(node.value, node.value))
