"""The plan for reading a table: the columns of each role, and a parser for each column.

Planning takes the roles from `assign_roles.py`, profiles the cells to learn how numbers and dates
are written, and builds the parsers. `_Planner` does this for a new fit and for a fitted model
alike. A new fit also chooses its features from the profiles.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from lit_linreg.engine.tables.assign_roles import (
    Assignment,
    refuse_misused_vectors,
    roles_for_fit,
    roles_for_model,
)
from lit_linreg.engine.tables.cells.column_parser import ColumnParser
from lit_linreg.engine.tables.cells.labels import LevelCodes, label_value
from lit_linreg.engine.tables.cells.profile import Profile
from lit_linreg.engine.tables.cells.suspects import is_id_or_free_text
from lit_linreg.engine.tables.chunk_expressions import Branches, Filter
from lit_linreg.engine.tables.class_target import find_class_target, numeric_target_notes
from lit_linreg.engine.tables.compile_for_table import TableCompiler, kind_for_uses
from lit_linreg.engine.tables.infer_types import (
    column_parsers,
    difference_notes,
    is_readable,
    na_values_by_column,
    parsing_notes,
    profile_columns,
)
from lit_linreg.engine.tables.panel import Panel
from lit_linreg.engine.tables.readers.chunk import Layout
from lit_linreg.engine.tables.readers.header import Names, WideVector, is_unnamed
from lit_linreg.engine.tables.readers.source import Source
from lit_linreg.engine.tables.roles import ID_ROLES, VALUE_ROLES, ColumnSpec, Missing, Role
from lit_linreg.engine.tables.sample_weights import SampleWeight
from lit_linreg.engine.terms.formula import MAX_WIDE_TERMS, Formula
from lit_linreg.engine.terms.language.compile_formula import draft_formula
from lit_linreg.engine.terms.language.uses import uses_in
from lit_linreg.engine.terms.schema import (
    MAX_TERMS,
    ColumnKind,
    Grouping,
    Notation,
    Schema,
    check_size,
    grouping_name,
)
from lit_linreg.engine.terms.tensor_expressions import (
    CALENDAR,
    COMPARISONS,
    Expression,
    columns_in,
    walk,
)
from lit_linreg.errors import InputError, Note, listing

_TIME_WITHOUT_OFFSET = re.compile(r"\d{4}-\d\d-\d\d(?:[T ][\d:.]+)?['\"\u2019\u201d]")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How to read a table: which columns have which role, and how their cells are parsed.

    Attributes:
        source: The open table.
        parsers: A parser for each column of every role. With a formula, the targets and the
            features are the columns that the formula's two sides read.
        groupings: For the roles `CLUSTER` and `ABSORB`, how their columns are combined into groups.
        for_fit: Whether the table is read for a new fit, and not for a fitted model.
        allows_wide: Whether the model may have more terms than a dense solve takes.
        missing: What to do with a row in which a numeric feature is missing.
        where: The filter of `--data.where`, if there is one.
        weight: The sample weights, if there are any.
        formula: The formula, if there is one. That of a new fit has yet to learn from the rows.
        target_levels: The levels that matter to a target such as `I(sold == 'yes')`, by column.
        branch_levels: The levels that decide which branch of an `ifelse` a row takes, by column.
        panel: The unit and the period of every row, if the rows have to be placed in time.
        has_classes: Whether the one target is a column of classes.
        labels: For a new fit, the labels in all the rows of each column, as far as they are known.
        default_features: The features of a new fit that no option names.
        keep: The columns to copy into the predictions.
        parses_text: Whether every pass has to parse text into numbers or dates again.
        notes: What to tell the user about the choice of the columns and how they are read.
    """

    source: Source
    parsers: Mapping[Role, list[ColumnParser]]
    groupings: Mapping[Role, Sequence[Grouping]]
    for_fit: bool
    allows_wide: bool = False
    missing: Missing
    where: Filter | None
    weight: SampleWeight | None
    formula: Formula | None
    target_levels: Mapping[str, LevelCodes]
    branch_levels: Mapping[str, LevelCodes] = field(default_factory=dict)
    panel: Panel | None = None
    has_classes: bool = False
    labels: Mapping[str, Collection[str]] = field(default_factory=dict)
    default_features: frozenset[str] = frozenset()
    keep: Sequence[str] = ()
    parses_text: bool = False
    notes: Sequence[Note] = ()

    @property
    def features(self) -> list[ColumnParser]:
        return self.parsers[Role.FEATURE]

    @property
    def targets(self) -> list[ColumnParser]:
        """The target columns. Rows that are only to be predicted have none."""
        return self.parsers[Role.TARGET]

    @property
    def class_target(self) -> ColumnParser | None:
        """The target's column, if the plan reads one that holds classes."""
        return self.targets[0] if self.has_classes else None

    @property
    def clusters(self) -> list[str]:
        """The names of the groupings that standard errors are clustered by."""
        return list(map(grouping_name, self.groupings[Role.CLUSTER]))

    @property
    def absorbed(self) -> list[str]:
        """The names of the groupings that have fixed effects."""
        return list(map(grouping_name, self.groupings[Role.ABSORB]))

    @property
    def absorbed_pairs(self) -> list[Grouping]:
        """The absorbed groupings of several columns. A row that lacks one of them is unusable."""
        return [grouping for grouping in self.groupings[Role.ABSORB] if len(grouping) > 1]

    @property
    def weight_parsers(self) -> list[ColumnParser]:
        """The column of the sample weights, or the columns that they are computed from."""
        return [*self.parsers[Role.WEIGHT], *self.parsers[Role.WEIGHT_INPUT]]

    @property
    def value_parsers(self) -> list[ColumnParser]:
        """One parser for each column that encoding reads, other than as ids. Targets come first."""
        return self._parsers_of(VALUE_ROLES)

    @property
    def names(self) -> list[str]:
        """The columns that a pass must read to encode the rows."""
        return [parser.name for parser in self._parsers_of([*VALUE_ROLES, *ID_ROLES])]

    @property
    def selectors(self) -> list[ColumnParser]:
        """The columns whose values can leave a row out: the weights' and the filter's."""
        return [*self.weight_parsers, *self.parsers[Role.FILTER]]

    @property
    def required(self) -> list[ColumnParser]:
        """The columns in which a missing value makes a row unusable, with the features last.

        A missing label is a level of its own, so features that are labels are not required. Nor is
        a column that only `is.na` reads. Those of the `branches` are required only in some rows.
        """
        targets = [parser for parser in self.targets if parser.name not in self.optional_columns]
        features = [] if self.missing == "mean" else self.needed_numbers
        return [*targets, *self.parsers[Role.WEIGHT], *features]

    @property
    def needed_numbers(self) -> list[ColumnParser]:
        """The features of numbers or dates whose missing values drop a row, or are filled in."""
        numbers = [parser for parser in self.features if parser.kind != "label"]
        return [parser for parser in numbers if parser.name not in self.optional_columns]

    @property
    def vectors(self) -> list[WideVector]:
        """How each feature that holds wide vectors is stored."""
        return [parser.vector for parser in self.features if parser.vector is not None]

    @property
    def sparse_entries(self) -> float | None:
        """About how many entries an encoded row has, or None unless a vector makes it sparse."""
        if not any(vector.is_sparse for vector in self.vectors):
            return None
        return len(self.features) + sum(vector.entries for vector in self.vectors)

    @property
    def optional_columns(self) -> set[str]:
        """The columns that the formula reads only with `is.na`."""
        return set() if self.formula is None else self.formula.optional_columns

    @cached_property
    def branches(self) -> Branches:
        """Tells which rows need the required columns that only the formula's `ifelse` reads."""
        if self.formula is None or not self.formula.conditional_columns:
            return Branches()
        expressions = [each.value for each in self.formula.targets] if self.targets else []
        if self.missing != "mean":
            expressions += [each.value for each in self.formula.factors]
        numbers = {parser.name for parser in self.required if parser.kind != "label"}
        weights = {parser.name for parser in self.parsers[Role.WEIGHT]}
        columns = (numbers - weights) & self.formula.conditional_columns
        expressions = [each for each in expressions if not columns.isdisjoint(columns_in(each))]
        read = {name for each in expressions for name in columns_in(each)}
        return Branches(
            columns=sorted(columns),
            expressions=expressions,
            parsers=[parser for parser in self.value_parsers if parser.name in read],
            levels=self.branch_levels,
        )

    @cached_property
    def clock_columns(self) -> list[str]:
        """The columns of times whose zone matters to the filter, the weights or the formula."""
        sources: list[tuple[str, Sequence[Expression]]] = []
        if self.where is not None:
            sources.append((self.where.text, [self.where.condition]))
        if self.weight is not None and self.weight.expression is not None:
            sources.append((self.weight.name, [self.weight.expression]))
        if self.formula is not None:
            sources.append((self.formula.text, self.formula.expressions))
        read = {name for text, expressions in sources for name in _read_by_clock(text, expressions)}
        dates = [parser.name for parser in self.value_parsers if parser.kind == "date"]
        return [name for name in dates if name in read]

    def max_labels(self, column: str) -> int:
        """Return how many of a column's distinct labels or values are worth telling apart."""
        may_be_wide = self.allows_wide and any(each.name == column for each in self.features)
        return 2 * (MAX_WIDE_TERMS if may_be_wide else MAX_TERMS)

    def _parsers_of(self, roles: Sequence[Role]) -> list[ColumnParser]:
        by_name = {
            parser.name: parser
            for role in roles
            if not role.rules.is_read_apart
            for parser in self.parsers[role]
        }
        return list(by_name.values())


def plan_for_fit(
    source: Source, spec: ColumnSpec, scratch: Path, allows_wide: bool = False
) -> Plan:
    """Plan how to read a table for a new fit, from the user's options and the table's cells.

    Columns of lists or binary data are left out of the features, with a note. So are columns that
    look like ids or free text, unless an option names them. A text file is parsed here, into a
    temporary copy that `source` keeps. What does not fit in memory goes to the folder `scratch`.
    `allows_wide` is the model's `Objective.allows_wide`.
    """
    roles = roles_for_fit(source, spec, allows_wide)
    candidates = roles.columns[Role.FEATURE]
    nested = [name for name in candidates if not all(map(is_readable, source.types(name)))]
    features = [name for name in candidates if name not in nested]

    planner = _Planner(source, spec, trained=None)
    profiles = planner.profile(_with_features(roles, features), scratch)

    named = {*roles.named_features, *roles.labels}
    id_like = [n for n in features if n not in named and is_id_or_free_text(source, profiles[n])]
    if features and id_like == features:
        raise InputError(
            f"No features are left in {source.name}: {listing(id_like)} look like ids or free "
            f"text. To include one, name it in --data.categorical or {_features_flag(roles)}."
        )
    features = [name for name in features if name not in id_like]

    kinds = _infer_kinds(source, roles, profiles)
    class_target = find_class_target(source, roles, profiles, kinds)
    if class_target is not None:
        kinds[class_target] = "label"
    elif roles.formula is None:
        kinds |= _numeric_targets(source, roles, profiles)
    formula = None
    if roles.formula is not None:
        dot_features = [name for name in roles.dot_features if name in features]
        formula = draft_formula(roles.formula, kinds, dot_features, class_target)
        features = formula.columns
    terms = {name: _count_terms(source, kinds[name], profiles[name]) for name in features}
    if formula is None or terms:  # The formula y ~ 1 has none.
        check_size(terms, allows_wide)

    roles = _with_features(roles, features)
    plan = planner.plan(roles, {name: kinds[name] for name in roles.value_columns}, formula)
    notes = [
        *source.notes,
        *_left_out_notes(roles, id_like=id_like, nested=nested),
        *parsing_notes(plan.value_parsers, profiles),
        *_unnamed_column_notes(source, roles),
        *numeric_target_notes(roles, kinds),
    ]
    labels = {name: profiles[name].labels for name in features if kinds[name] == "label"}
    return replace(
        plan,
        allows_wide=allows_wide,
        has_classes=class_target is not None,
        labels=labels,
        default_features=frozenset(features) - named,
        notes=notes,
    )


def plan_for_model(
    source: Source,
    spec: ColumnSpec,
    schema: Schema,
    scratch: Path,
    *,
    scored: bool,
    held_out: bool,
    keep: Names,
) -> Plan:
    """Plan how to read a table that a fitted model is to score or predict.

    Each column keeps the kind that it had in the fit. `roles_for_model` assigns the roles, and
    describes the keyword arguments. If the schema has means to fill in, they are used whatever
    `spec.missing` says. A large text file is parsed into a temporary copy in the folder `scratch`.
    """
    roles = roles_for_model(source, spec, schema, scored=scored, held_out=held_out, keep=keep)
    planner = _Planner(source, spec, trained=schema)
    profiles = planner.profile(roles, scratch)
    # A filter or a split by time may read a column that the model has never seen.
    new = [name for name in roles.value_columns if name not in roles.known_kinds]
    kinds = {**roles.known_kinds, **{name: profiles[name].kind for name in new}}
    kinds |= _kinds_by_role(source, roles, {name: profiles[name] for name in new})
    plan = planner.plan(roles, kinds, schema.formula)

    notes = list(source.notes)
    if schema.sample_weight is not None and plan.weight is None:
        lack = f"There is no column '{schema.sample_weight}'"
        if schema.computes_weight:
            lack = f"The table lacks a column that the weights {schema.sample_weight} need"
        notes.append(Note("no_weights", f"{lack}, so every row gets a weight of 1."))
    notes += difference_notes(plan.value_parsers, profiles, schema, spec.locale)
    has_means = any(column.fill is not None for column in schema.columns)
    return replace(
        plan,
        allows_wide=schema.is_wide,
        missing="mean" if has_means else spec.missing,
        has_classes=scored and schema.classes is not None,
        notes=notes,
    )


def layout_for_model(layout: Layout, schema: Schema, *, scored: bool) -> Layout:
    """Return the layout with which to open a table that a fitted model is to score or predict.

    The model's columns help the reader to find the header, and tell it how to show a column of a
    Stata or SPSS file. Empty rows are kept unless the rows are to be `scored`, so that each row of
    the input gets a row in the predictions.
    """
    targets = schema.target_columns if scored else []
    known = (*schema.columns, *schema.other_columns)
    labels = [column.name for column in known if column.kind == "label"]
    # Stata's months stay counts where the model's levels are not dates.
    dates = [column.name for column in schema.other_columns if column.kind == "date"]
    undated = [name for name in schema.absorbed_columns if name not in dates]
    undated += [each.name for each in schema.labels if label_value(each.levels[0]) is not None]
    expected = [*(column.name for column in schema.columns), *schema.absorbed_columns, *targets]
    return replace(
        layout,
        expected=schema.stored_columns(expected),
        labels=schema.stored_columns(labels),
        undated=schema.stored_columns(undated),
        for_model=True,
        keep_empty_rows=not scored,
    )


class _Planner:
    """The two steps that every plan takes: `profile` the cells, and then `plan` the parsers.

    `trained` is the schema of the fitted model, or None for a new fit. Where the cells leave the
    notation of a column open, it is read as in the model's training file.
    """

    def __init__(self, source: Source, spec: ColumnSpec, trained: Schema | None) -> None:
        self._source = source
        self._spec = spec
        self._trained = trained
        self._for_fit = trained is None
        self._trained_notations = {} if trained is None else trained.notations
        self._na_values: dict[str, tuple[str, ...]] = {}
        self._profiles: dict[str, Profile] = {}

    def profile(self, roles: Assignment, scratch: Path) -> dict[str, Profile]:
        """Read the cells, and return the profile of each column that needs one."""
        known = roles.known_kinds
        names = list(dict.fromkeys([*known, *roles.value_columns]))
        self._na_values = self._missing_markers([*names, *roles.id_columns])
        refuse_misused_vectors(self._source, roles, self._spec, self._na_values)
        # A column that is known to hold labels needs a profile only if they are compared.
        comparing_roles = (Role.FILTER, Role.TARGET, Role.WEIGHT_INPUT)
        compared = [name for role in comparing_roles for name in roles.columns[role]]
        profiled = [name for name in names if known.get(name) != "label" or name in compared]
        not_numbers = [name for name, kind in known.items() if kind != "number"]
        trained_marks = [notation.decimal for notation in self._trained_notations.values()]
        self._profiles = profile_columns(
            self._source,
            {name: self._na_values[name] for name in profiled},
            labels=roles.labels,
            verbatim=[*not_numbers, *roles.keep, *roles.id_columns],
            expect_comma="," in [self._spec.locale.decimal, *trained_marks],
            scratch=scratch,
        )
        return self._profiles

    def plan(
        self, roles: Assignment, kinds: Mapping[str, ColumnKind], formula: Formula | None
    ) -> Plan:
        """Return a plan without notes, given the kind of each column that is read as values."""
        value_parsers = column_parsers(
            self._source,
            self._profiles,
            kinds,
            self._na_values,
            self._spec.locale,
            trained=self._trained,
            optional=set(roles.columns[Role.FEATURE]) if self._for_fit else (),
        )
        id_parsers = {
            name: ColumnParser(
                name,
                "label",
                Notation(na_values=self._na_values[name]),
                day_first=self._spec.locale.day_first,
            )
            for name in roles.id_columns
        }
        parsers = {}
        for role, names in roles.columns.items():
            by_name = id_parsers if role in ID_ROLES else value_parsers
            parsers[role] = [by_name[name] for name in names]

        panel = self._panel(parsers)
        if panel is not None:
            lagged = {lag: value_parsers[lag.name] for lag in roles.lags if lag.name in kinds}
            panel = panel.add_lags(self._source, lagged)

        compiler = TableCompiler(self._source, value_parsers, self._profiles, self._trained)
        targets = formula.targets if formula is not None and roles.columns[Role.TARGET] else ()
        target_levels = compiler.compared_levels(
            [target.value for target in targets], "--data.formula", is_new=self._for_fit
        )
        where = None
        if roles.where is not None:
            where = compiler.filter(roles.where, roles.id_columns, is_new=roles.is_new_filter)
        weight = next(map(SampleWeight.of_column, parsers[Role.WEIGHT]), None)
        if roles.weight is not None:
            weight = compiler.sample_weight(roles.weight, roles.id_columns)
        parsed = [name for name, kind in kinds.items() if kind != "label"]
        return Plan(
            source=self._source,
            parsers=parsers,
            groupings=roles.groupings,
            for_fit=self._for_fit,
            missing=self._spec.missing,
            where=where,
            weight=weight,
            formula=formula,
            target_levels=target_levels,
            branch_levels={**target_levels, **compiler.branch_levels(formula)},
            panel=panel,
            keep=roles.keep,
            parses_text=any(self._profiles[name].counts.text for name in parsed),
        )

    def _panel(self, parsers: Mapping[Role, list[ColumnParser]]) -> Panel | None:
        """Place the rows in time, if a column has that role. A fitted model keeps its own step."""
        if not parsers[Role.TIME]:
            return None
        timeline = None if self._trained is None else self._trained.timeline
        return Panel.read(
            self._source,
            time=parsers[Role.TIME][0],
            unit=next(iter(parsers[Role.UNIT]), None),
            step=None if timeline is None else timeline.step,
        )

    def _missing_markers(self, names: list[str]) -> dict[str, tuple[str, ...]]:
        """Return the cells that mean "missing" in each column: the fit's, and then the user's."""
        header = self._source.header
        declared = na_values_by_column(self._spec.na_values, header, names, strict=self._for_fit)
        markers = {}
        for name, values in declared.items():
            trained = self._trained_notations.get(name, Notation())
            markers[name] = tuple(dict.fromkeys([*trained.na_values, *values]))
        return markers


def _with_features(roles: Assignment, features: list[str]) -> Assignment:
    return replace(roles, columns=roles.columns | {Role.FEATURE: features})


def _features_flag(roles: Assignment) -> str:
    return "--data.features" if roles.formula is None else "--data.formula"


def _count_terms(source: Source, kind: ColumnKind, profile: Profile) -> int:
    """Estimate a feature's terms: one for each of its numbers, or one fewer than its levels."""
    if vector := source.vector(profile.name):
        return vector.width
    return max(1, len(profile.labels) - 1) if kind == "label" else 1


def _infer_kinds(
    source: Source, roles: Assignment, profiles: dict[str, Profile]
) -> dict[str, ColumnKind]:
    """Return the kind of each profiled column of a new fit.

    The cells decide, except that the sample weight is read as numbers.
    """
    kinds = {name: profile.kind for name, profile in profiles.items()}
    for role in Role:
        if role.rules.read_as == "number":
            kinds.update(dict.fromkeys(roles.columns[role], "number"))
    return kinds | _kinds_by_role(source, roles, profiles)


def _numeric_targets(
    source: Source, roles: Assignment, profiles: dict[str, Profile]
) -> dict[str, ColumnKind]:
    """Return the kinds of targets that hold no classes, and refuse one without any number."""
    for name in roles.columns[Role.TARGET]:
        profile = profiles[name]
        if not (profile.as_labels or profile.has_numbers or source.has_codes(name)):
            raise InputError(
                f"{source.name}, column '{name}' holds labels or dates that look like quantities, "
                "but --data.target must be a column of plain numbers (a unit belongs in the "
                "header). If its values are classes, name it in --data.categorical too."
            )
    return dict.fromkeys(roles.columns[Role.TARGET], "number")


def _kinds_by_role(
    source: Source, roles: Assignment, profiles: Mapping[str, Profile]
) -> dict[str, ColumnKind]:
    """Return the kinds of those profiled columns whose use overrules what their cells look like.

    A formula's use of a column holds in all of the formula, as in `school + I(school^2)`, but does
    not overrule `--data.categorical` for a feature. Times that have value labels go by their
    codes. Ids may mix numbers with words, so a filter reads such ids as labels.
    """
    uses = {} if roles.formula is None else uses_in(roles.formula)
    declared = set(roles.labels) - set(roles.columns[Role.TARGET])
    value_roles = (Role.FEATURE, Role.TARGET, Role.WEIGHT, Role.SPLIT_TIME, Role.TIME)
    only_ids = set(roles.id_columns).difference(*(roles.columns[role] for role in value_roles))
    kinds: dict[str, ColumnKind] = {}
    for name, profile in profiles.items():
        is_target = name in roles.columns[Role.TARGET] and "text" not in uses.get(name, ())
        is_time = name in [*roles.columns[Role.SPLIT_TIME], *roles.columns[Role.TIME]]
        if (is_target or is_time) and profile.kind == "label" and source.has_codes(name):
            kinds[name] = "number"
        elif name in uses and name not in declared:
            kinds[name] = kind_for_uses(source, name, uses[name]) or profile.kind
        elif name in only_ids and profile.has_words:
            kinds[name] = "label"
    return {name: kind for name, kind in kinds.items() if kind != profiles[name].kind}


def _read_by_clock(text: str, expressions: Sequence[Expression]) -> Iterator[str]:
    """Yield the columns whose calendar the expressions take, or which they compare with a constant.

    Comparisons count only if `text`, as the user typed it, has a time without an offset.
    """
    has_utc_time = bool(_TIME_WITHOUT_OFFSET.search(text))
    for expression in expressions:
        for operation, *operands in walk(expression):
            columns = [
                each[1] for each in operands if isinstance(each, tuple) and each[0] == "column"
            ]
            has_constant = not all(isinstance(each, tuple) for each in operands)
            if operation in CALENDAR:
                yield from columns_in(operands[0])
            elif operation in (*COMPARISONS, "in") and has_constant and has_utc_time:
                yield from columns


def _left_out_notes(roles: Assignment, id_like: list[str], nested: list[str]) -> list[Note]:
    """Return notes on the columns that the user may expect among the features, but are not."""
    flag = _features_flag(roles)
    used = {*roles.value_columns, *roles.columns[Role.ABSORB], *(lag.column for lag in roles.lags)}
    unused_labels = [name for name in roles.labels if name not in used]
    messages = []
    if id_like:
        messages.append(
            "These columns are left out, because they look like ids or free text, or have too many "
            f"levels: {listing(id_like)}. To include one, name it in --data.categorical or {flag}. "
            "For a fixed effect of each of very many levels, use --data.absorb."
        )
    if nested:
        messages.append(
            "These columns are left out, because they hold binary data, or lists that are not "
            f"vectors of one length: {listing(nested)}."
        )
    if unused_labels:
        messages.append(
            "These columns are named in --data.categorical, but are not among the features: "
            f"{listing(unused_labels)}. To fit one, name it in {flag} too."
        )
    return [Note("columns_left_out", message) for message in messages]


def _unnamed_column_notes(source: Source, roles: Assignment) -> list[Note]:
    """Return a note if a column would have been a feature but for its lack of a name.

    The last column is exempt, because a separator at the end of each line makes an empty one.
    """
    takes_all_columns = bool(roles.dot_features) or not roles.named_features
    if takes_all_columns and any(map(is_unnamed, source.header.names[:-1])):
        return [
            Note("unnamed_column", "A column is ignored, because it has no name or is a row index.")
        ]
    return []
