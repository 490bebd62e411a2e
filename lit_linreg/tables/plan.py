"""The plan for a table: which column plays which part, and how each is read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lit_linreg.errors import InputError, Note, listing
from lit_linreg.tables.cells.dates import FIRST_YEAR, LAST_YEAR
from lit_linreg.tables.cells.reading import Reading
from lit_linreg.tables.columns import Locale, names_rows, profile_columns, readable, readings
from lit_linreg.tables.formats.source import Source
from lit_linreg.tables.names import Names, name_list, unnamed
from lit_linreg.terms.schema import Kind, Schema, check_size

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


@dataclass
class Plan:
    source: Source
    features: list[Reading]
    targets: list[Reading]
    weight: Reading | None
    cluster: str | None
    missing: Missing
    notes: list[Note] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        readings = [*self.features, *self.targets, *filter(None, [self.weight])]
        names = [*(each.name for each in readings), *filter(None, [self.cluster])]
        return list(dict.fromkeys(names))


def plan_fit(source: Source, spec: ColumnSpec, scratch: Path) -> Plan:
    """For a new model: the file and the flags decide."""
    header = source.header

    def spelled(names: Names, flag: str) -> list[str]:
        listed = (
            header.spelling(name, f"--data.{flag}") for name in name_list(names, header.names)
        )
        return list(dict.fromkeys(listed))

    targets, named = spelled(spec.target, "target"), spelled(spec.features, "features")
    labels = spelled(spec.categorical, "categorical")
    weight = spelled(spec.sample_weight, "sample_weight")
    cluster = spelled(spec.cluster, "cluster")
    if len(weight) > 1 or len(cluster) > 1:
        raise InputError("--data.sample_weight and --data.cluster each take one column.")
    dropped = {
        header.names[place]
        for name in name_list(spec.drop, header.names)
        for place in header.places(name, "--data.drop")
    }
    taken = [*targets, *weight, *(name for name in cluster if name not in named)]  # fixed effects
    parts = [*taken, *named, *(name for name in labels if name in targets)]
    if twice := [name for name in taken if parts.count(name) > 1]:
        raise InputError(f"Column '{twice[0]}' is given two parts to play; check the --data flags.")
    features = [n for n in named or source.every_name() if n not in dropped and n not in taken]
    for name in features:
        header.place(name, "which other files of the table have")
    check_size(dict.fromkeys(features, 1))
    nested = [name for name in features if not all(map(readable, source.types(name)))]
    features = [name for name in features if name not in nested]
    source.spool(list(dict.fromkeys([*features, *taken, *cluster])), scratch)
    profiles = profile_columns(source, [*features, *targets, *weight], labels)
    if wordy := [n for n in targets if not profiles[n].as_labels and not profiles[n].has_numbers]:
        raise InputError(
            f"{source.name}, column '{wordy[0]}' holds labels or dates, but --data.target must be "
            "a column of numbers."
        )
    kinds = {name: profiles[name].kind for name in features}
    crowded = [
        n for n in features if n not in {*named, *labels} and names_rows(source, profiles[n])
    ]
    kinds = {name: kind for name, kind in kinds.items() if name not in crowded}
    if features and not kinds:
        raise InputError(
            f"No features are left in {source.name}: {listing(crowded)} look like ids or free "
            "text. To include one, name it in --data.categorical or --data.features."
        )
    widths = {name: len(profiles[name].labels) - 1 for name in kinds if kinds[name] == "label"}
    check_size({name: max(1, widths.get(name, 1)) for name in kinds})
    numbers: dict[str, Kind] = dict.fromkeys([*targets, *weight], "number")
    read = readings(source, profiles, kinds | numbers, spec.locale, {}, free=set(kinds))
    plan = Plan(
        source,
        [read[name] for name in kinds],
        [read[name] for name in targets],
        next((read[name] for name in weight), None),
        next(iter(cluster), None),
        spec.missing,
    )
    if crowded:
        message = (
            f"Left out as ids, free text or too many levels: {listing(crowded)}. To include one, "
            "name it in --data.categorical or --data.features."
        )
        plan.notes.append(Note("columns_left_out", message))
    if nested:
        message = f"Left out, as they hold lists or binary data: {listing(nested)}."
        plan.notes.append(Note("columns_left_out", message))
    if short := [n for n in kinds if kinds[n] == "date" and profiles[n].tally["short year"]]:
        message = f"Two-digit years are read as {FIRST_YEAR} to {LAST_YEAR}: {listing(short)}."
        plan.notes.append(Note("century_assumed", message))
    if idle := [name for name in labels if name not in kinds]:
        message = (
            f"Named in --data.categorical, but not among the features: {listing(idle)}. To fit "
            "one, name it in --data.features too."
        )
        plan.notes.append(Note("columns_left_out", message))
    if not named and any(map(unnamed, header.names[:-1])):
        plan.notes.append(Note("unnamed_column", "Ignored a column with no name, or a row index."))
    return plan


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
    source.spool(list(dict.fromkeys([*kinds, *keep])), scratch)
    profiles = profile_columns(source, [name for name in kinds if kinds[name] != "label"], [])
    orders = {each.name: each.day_first for each in schema.columns if each.day_first is not None}
    read = readings(source, profiles, kinds, spec.locale, orders, free=set())
    plan = Plan(
        source,
        [read[column.name] for column in schema.columns],
        [read[name] for name in targets],
        next((read[name] for name in weights), None),
        None,
        "mean" if any(each.fill is not None for each in schema.columns) else spec.missing,
    )
    if weight is not None and not weights:
        message = f"There is no column '{weight}', so every row counts as having weight 1."
        plan.notes.append(Note("no_weights", message))
    doubtful = [
        n for n in orders if "order" in profiles[n].doubts and profiles[n].shown_order is None
    ]
    if doubtful and spec.locale.day_first is None:
        message = (
            f"Dates in {listing(doubtful)} do not show whether the day comes first, and are read "
            "as in the training file; --data.day_first overrides that."
        )
        plan.notes.append(Note("date_order_assumed", message))
    return plan
