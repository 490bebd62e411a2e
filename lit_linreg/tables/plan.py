"""The plan for a table: which column plays which part, and how each is read."""

from dataclasses import dataclass, field
from pathlib import Path

from lit_linreg.errors import InputError, Note, listing
from lit_linreg.tables.cells.profile import Profile
from lit_linreg.tables.cells.reading import Reading
from lit_linreg.tables.columns import profile_columns, readable, readings
from lit_linreg.tables.formats.source import Source
from lit_linreg.tables.formulas.filter import Filter, refuse_absent_labels
from lit_linreg.tables.identifiers import names_rows
from lit_linreg.tables.names import unnamed
from lit_linreg.tables.notation import declared_missing, reading_notes
from lit_linreg.tables.roles import ColumnSpec, Missing, Roles, assign_roles
from lit_linreg.terms.formula import Formula
from lit_linreg.terms.language.drafting import draft_formula
from lit_linreg.terms.schema import Kind, Notation, check_size


@dataclass
class Plan:
    source: Source
    features: list[Reading]
    targets: list[Reading]
    weight: Reading | None
    clusters: list[Reading]
    absorbed: list[Reading]
    missing: Missing
    notes: list[Note] = field(default_factory=list)
    unasked: set[str] = field(default_factory=set)  # features that no option names
    parses_text: bool = False  # into numbers or dates, again on every pass
    formula: Formula | None = None  # with it, `targets` are the columns that its targets read
    where: Filter | None = None
    split_by: Reading | None = None

    @property
    def readings(self) -> list[Reading]:
        """Of the columns that make the model, once each. The targets come first."""
        filtered = [] if self.where is None else self.where.readings
        every = [*self.targets, *filter(None, [self.weight]), *self.features, *filtered]
        return list({each.name: each for each in every}.values())

    @property
    def names(self) -> list[str]:
        every = [*self.readings, *self.clusters, *self.absorbed]
        return list(dict.fromkeys(each.name for each in every))

    @property
    def deciding(self) -> list[Reading]:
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
    as_ids = {name: Reading(name, "label", Notation(na_values=na_values[name])) for name in ids}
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
