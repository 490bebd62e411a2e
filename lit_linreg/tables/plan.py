"""The plan for a table: which column plays which part, and how each is read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lit_linreg.errors import InputError, Note, listing
from lit_linreg.tables.cells.reading import Reading
from lit_linreg.tables.columns import profile_columns, readable, readings
from lit_linreg.tables.formats.source import Source
from lit_linreg.tables.identifiers import names_rows
from lit_linreg.tables.names import Header, Names, unnamed
from lit_linreg.tables.notation import (
    Locale,
    NaValues,
    declared_missing,
    difference_notes,
    reading_notes,
)
from lit_linreg.terms.schema import Kind, Notation, Schema, check_size

Missing = Literal["drop", "mean", "error"]


@dataclass(frozen=True)
class ColumnSpec:
    """What the user has said about the columns."""

    target: Names
    features: Names
    drop: Names
    categorical: Names
    sample_weight: str | None
    cluster: str | None
    missing: Missing
    locale: Locale
    na_values: NaValues


@dataclass
class Plan:
    source: Source
    features: list[Reading]
    targets: list[Reading]
    weight: Reading | None
    cluster: Reading | None
    missing: Missing
    notes: list[Note] = field(default_factory=list)
    unasked: set[str] = field(default_factory=set)  # features that no option names
    parses_text: bool = False  # into numbers or dates, again on every pass

    @property
    def readings(self) -> list[Reading]:
        """Of the columns that make the model. The targets come first."""
        return [*self.targets, *filter(None, [self.weight]), *self.features]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(each.name for each in [*self.readings, self.cluster] if each))


@dataclass(frozen=True)
class _Roles:
    """The columns that the options name, as the file spells them."""

    targets: list[str]
    named: list[str]  # as features
    labels: list[str]
    weight: list[str]
    cluster: list[str]
    features: list[str]  # those named, or else all that are left


def _roles(source: Source, spec: ColumnSpec) -> _Roles:
    header = source.header
    targets = _spelled(header, spec.target, "target")
    named = _spelled(header, spec.features, "features")
    labels = _spelled(header, spec.categorical, "categorical")
    weight = _spelled(header, spec.sample_weight, "sample_weight")
    cluster = _spelled(header, spec.cluster, "cluster")
    if len(weight) > 1 or len(cluster) > 1:
        raise InputError("--data.sample_weight and --data.cluster each take one column.")
    dropped = {
        header.names[place]
        for name in header.listed(spec.drop)
        for place in header.places(name, "--data.drop")
    }
    taken = [*targets, *weight, *(name for name in cluster if name not in named)]  # fixed effects
    parts = [*taken, *named, *(name for name in labels if name in targets)]
    if twice := [name for name in taken if parts.count(name) > 1]:
        raise InputError(f"Column '{twice[0]}' is given two parts to play; check the --data flags.")
    asked_for = [name for name in labels if name in header.on_request]
    candidates = named or [*source.every_name(), *asked_for]
    features = [name for name in candidates if name not in dropped and name not in taken]
    for name in features:
        header.place(name, "which other files of the table have")
    check_size(dict.fromkeys(features, 1))
    return _Roles(targets, named, labels, weight, cluster, features)


def _spelled(header: Header, names: Names, flag: str) -> list[str]:
    spellings = (header.spelling(name, f"--data.{flag}") for name in header.listed(names))
    return list(dict.fromkeys(spellings))


def plan_fit(source: Source, spec: ColumnSpec, scratch: Path) -> Plan:
    """For a new model: the file and the flags decide."""
    roles = _roles(source, spec)
    nested = [name for name in roles.features if not all(map(readable, source.types(name)))]
    features = [name for name in roles.features if name not in nested]
    numbers: dict[str, Kind] = dict.fromkeys([*roles.targets, *roles.weight], "number")
    used = [*features, *numbers, *roles.cluster]
    na_values = declared_missing(spec.na_values, source.header, used, strict=True)
    profiles = profile_columns(
        source,
        {name: na_values[name] for name in [*features, *numbers]},
        labels=roles.labels,
        verbatim=roles.cluster,
        expect_comma=spec.locale.decimal == ",",
        scratch=scratch,
    )
    for name in roles.targets:
        if not profiles[name].as_labels and not profiles[name].has_numbers:
            raise InputError(
                f"{source.name}, column '{name}' holds labels or dates, but --data.target must be "
                "a column of numbers."
            )
    chosen = {*roles.named, *roles.labels}
    crowded = [n for n in features if n not in chosen and names_rows(source, profiles[n])]
    kinds = {name: profiles[name].kind for name in features if name not in crowded}
    if features and not kinds:
        raise InputError(
            f"No features are left in {source.name}: {listing(crowded)} look like ids or free "
            "text. To include one, name it in --data.categorical or --data.features."
        )
    widths = {name: len(profiles[name].labels) - 1 for name in kinds if kinds[name] == "label"}
    check_size({name: max(1, widths.get(name, 1)) for name in kinds})
    read = readings(source, profiles, kinds | numbers, na_values, spec.locale, free=kinds)
    clusters = (Reading(n, "label", Notation(na_values=na_values[n])) for n in roles.cluster)
    plan = Plan(
        source,
        features=[read[name] for name in kinds],
        targets=[read[name] for name in roles.targets],
        weight=next((read[name] for name in roles.weight), None),
        cluster=next(clusters, None),
        missing=spec.missing,
        unasked=set(kinds) - chosen,
        parses_text=any(profiles[n].tally["text"] for n in read if read[n].kind != "label"),
    )
    idle = [name for name in roles.labels if name not in kinds]
    plan.notes = [
        *source.notes,
        *_left_out_notes(crowded, nested, idle),
        *reading_notes(plan.readings, profiles),
    ]
    if not roles.named and any(map(unnamed, source.header.names[:-1])):
        plan.notes.append(Note("unnamed_column", "Ignored a column with no name, or a row index."))
    return plan


def _left_out_notes(crowded: list[str], nested: list[str], idle: list[str]) -> list[Note]:
    messages = []
    if crowded:
        messages.append(
            f"Left out as ids, free text or too many levels: {listing(crowded)}. To include one, "
            "name it in --data.categorical or --data.features."
        )
    if nested:
        messages.append(
            "Left out, as they hold binary data, or lists that are not vectors of one length: "
            f"{listing(nested)}."
        )
    if idle:
        messages.append(
            f"Named in --data.categorical, but not among the features: {listing(idle)}. To fit "
            "one, name it in --data.features too."
        )
    return [Note("columns_left_out", message) for message in messages]


def plan_use(
    source: Source,
    spec: ColumnSpec,
    scratch: Path,
    schema: Schema,
    scored: bool,
    keep: Sequence[str] = (),
) -> Plan:
    """For a fitted model: its schema decides. Only rows to be `scored` need targets."""
    header, weight = source.header, schema.sample_weight
    kinds: dict[str, Kind] = {column.name: column.kind for column in schema.columns}
    targets = list(schema.targets) if scored else []
    if len(absent := [name for name in kinds if not header.matches(name)]) > 1:
        header.place(absent[0], f"the model needs it, and {listing(absent[1:])}")
    for name in [*kinds, *targets]:
        header.place(name, "the model needs it" if name in kinds else "the target, needed to score")
    weights = [weight] if weight is not None and header.matches(weight) else []
    kinds |= dict.fromkeys([*targets, *weights], "number")
    na_values = {
        name: tuple(dict.fromkeys([*schema.notation(name).na_values, *values]))
        for name, values in declared_missing(spec.na_values, header, [*kinds], strict=False).items()
    }
    marks = {spec.locale.decimal, *(each.decimal for each in schema.notations.values())}
    profiles = profile_columns(
        source,
        {name: na_values[name] for name in kinds if kinds[name] != "label"},
        labels=(),
        verbatim=[*(name for name in kinds if kinds[name] != "number"), *keep],
        expect_comma="," in marks,
        scratch=scratch,
    )
    read = readings(source, profiles, kinds, na_values, spec.locale, trained=schema)
    plan = Plan(
        source,
        features=[read[column.name] for column in schema.columns],
        targets=[read[name] for name in targets],
        weight=next((read[name] for name in weights), None),
        cluster=None,
        missing="mean" if any(each.fill is not None for each in schema.columns) else spec.missing,
        notes=list(source.notes),
    )
    if weight is not None and not weights:
        message = f"There is no column '{weight}', so every row counts as having weight 1."
        plan.notes.append(Note("no_weights", message))
    plan.notes += difference_notes(plan.readings, profiles, schema, spec.locale)
    return plan
