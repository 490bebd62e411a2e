"""The plan for a table: which column plays which part, and how each is read.

The plan for a table that a fitted model is to score or predict.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lit_linreg.engine.tables.cells.heuristics import names_rows
from lit_linreg.engine.tables.cells.parser import ColumnParser
from lit_linreg.engine.tables.cells.profile import Profile
from lit_linreg.engine.tables.expressions import Filter, refuse_absent_labels
from lit_linreg.engine.tables.infer_types import (
    declared_missing,
    difference_notes,
    profile_columns,
    readable,
    reading_notes,
    readings,
)
from lit_linreg.engine.tables.readers.chunk import Header, Layout, unnamed
from lit_linreg.engine.tables.readers.source import Source
from lit_linreg.engine.tables.roles import ColumnSpec, Missing, Roles, as_spelled, assign_roles
from lit_linreg.engine.terms.formula import Formula
from lit_linreg.engine.terms.language.compile import draft_formula, parse_where
from lit_linreg.engine.terms.language.syntax import Node
from lit_linreg.engine.terms.schema import Kind, Notation, Schema, check_size
from lit_linreg.errors import InputError, Note, listing


@dataclass
class Plan:
    source: Source
    features: list[ColumnParser]
    targets: list[ColumnParser]
    weight: ColumnParser | None
    clusters: list[ColumnParser]
    absorbed: list[ColumnParser]
    missing: Missing
    notes: list[Note] = field(default_factory=list)
    unasked: set[str] = field(default_factory=set)  # features that no option names
    parses_text: bool = False  # into numbers or dates, again on every pass
    formula: Formula | None = None  # with it, `targets` are the columns that its targets read
    where: Filter | None = None
    split_by: ColumnParser | None = None

    @property
    def readings(self) -> list[ColumnParser]:
        """Of the columns that make the model, once each. The targets come first."""
        filtered = [] if self.where is None else self.where.readings
        every = [*self.targets, *filter(None, [self.weight]), *self.features, *filtered]
        return list({each.name: each for each in every}.values())

    @property
    def names(self) -> list[str]:
        every = [*self.readings, *self.clusters, *self.absorbed]
        return list(dict.fromkeys(each.name for each in every))

    @property
    def deciding(self) -> list[ColumnParser]:
        """The columns that can make a row count as absent."""
        return [*filter(None, [self.weight]), *([] if self.where is None else self.where.readings)]


def plan_fit(source: Source, spec: ColumnSpec, scratch: Path) -> Plan:
    """For a new model: the file and the flags decide."""
    roles = assign_roles(source, spec)
    nested = [name for name in roles.features if not all(map(readable, source.types(name)))]
    features = [name for name in roles.features if name not in nested]
    filtered = [] if roles.where is None else roles.where.names()
    profiled = [*features, *roles.targets, *roles.weight, *filtered, *roles.time]
    ids = [*roles.cluster, *roles.group, *roles.absorbed]
    used = [*profiled, *ids]
    na_values = declared_missing(spec.na_values, source.header, used, strict=True)
    profiles = profile_columns(
        source,
        {name: na_values[name] for name in profiled},
        labels=roles.labels,
        verbatim=ids,
        expect_comma=spec.locale.decimal == ",",
        scratch=scratch,
    )
    chosen = {*roles.named, *roles.labels}
    crowded = [n for n in features if n not in chosen and names_rows(source, profiles[n])]
    naming = "--data.features" if roles.formula is None else "--data.formula"
    if features and crowded == features:
        raise InputError(
            f"No features are left in {source.name}: {listing(crowded)} look like ids or free "
            f"text. To include one, name it in --data.categorical or {naming}."
        )
    features = [name for name in features if name not in crowded]
    kinds = _kinds(source, roles, profiles)
    formula = None
    if roles.formula is not None:
        others = [name for name in roles.others if name in features]
        formula = draft_formula(roles.formula, kinds, others)
        features = formula.columns
        for target in formula.targets:
            refuse_absent_labels(target.value, profiles, "--data.formula")
    widths = {name: len(profiles[name].labels) - 1 for name in features if kinds[name] == "label"}
    check_size({name: max(1, widths.get(name, 1)) for name in features})
    needed = [*features, *roles.targets, *roles.weight, *filtered, *roles.time]
    kinds = {name: kinds[name] for name in needed}
    read = readings(source, profiles, kinds, na_values, spec.locale, free=set(features))
    as_ids = {
        name: ColumnParser(name, "label", Notation(na_values=na_values[name])) for name in ids
    }
    keys = [*(as_ids[name] for name in roles.group), *(read[name] for name in roles.time)]
    plan = Plan(
        source,
        features=[read[name] for name in features],
        targets=[read[name] for name in roles.targets],
        weight=next((read[name] for name in roles.weight), None),
        clusters=[as_ids[name] for name in roles.cluster],
        absorbed=[as_ids[name] for name in roles.absorbed],
        missing=spec.missing,
        unasked=set(features) - chosen,
        parses_text=any(profiles[n].tally["text"] for n in read if read[n].kind != "label"),
        formula=formula,
        where=None if roles.where is None else Filter.of(roles.where, read),
        split_by=next(iter(keys), None),
    )
    if plan.where is not None:
        refuse_absent_labels(plan.where.condition, profiles, "--data.where")
    idle = [name for name in roles.labels if name not in kinds and name not in roles.absorbed]
    plan.notes = [
        *source.notes,
        *_left_out_notes(crowded, nested, idle, naming),
        *reading_notes(plan.readings, profiles),
    ]
    takes_all = bool(roles.others) or not roles.named
    if takes_all and any(map(unnamed, source.header.names[:-1])):
        plan.notes.append(Note("unnamed_column", "Ignored a column with no name, or a row index."))
    return plan


def _kinds(source: Source, roles: Roles, profiles: dict[str, Profile]) -> dict[str, Kind]:
    """What the cells show; but weights are numbers, and so are targets without a formula."""
    kinds = {name: profile.kind for name, profile in profiles.items()}
    for name in roles.targets if roles.formula is None else ():
        if not profiles[name].as_labels and not profiles[name].has_numbers:
            raise InputError(
                f"{source.name}, column '{name}' holds labels or dates, but --data.target must be "
                "a column of numbers."
            )
        kinds[name] = "number"
    return kinds | dict.fromkeys(roles.weight, "number")


def _left_out_notes(
    crowded: list[str], nested: list[str], idle: list[str], naming: str
) -> list[Note]:
    messages = []
    if crowded:
        messages.append(
            f"Left out as ids, free text or too many levels: {listing(crowded)}. To include one, "
            f"name it in --data.categorical or {naming}; for an effect of each of very many "
            "levels, in --data.absorb."
        )
    if nested:
        messages.append(
            "Left out, as they hold binary data, or lists that are not vectors of one length: "
            f"{listing(nested)}."
        )
    if idle:
        messages.append(
            f"Named in --data.categorical, but not among the features: {listing(idle)}. To fit "
            f"one, name it in {naming} too."
        )
    return [Note("columns_left_out", message) for message in messages]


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


def plan_for_model(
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
    as_ids = {
        name: ColumnParser(name, "label", Notation(na_values=na_values[name])) for name in ids
    }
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
