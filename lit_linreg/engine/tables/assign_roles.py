"""Giving each column of a table its role, by looking at the header and not at the cells.

For a new fit the user's options decide. For a fitted model its schema decides.
"""

import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from itertools import chain

from lit_linreg.engine.tables.infer_types import is_readable
from lit_linreg.engine.tables.readers.header import Header, Names, name_key
from lit_linreg.engine.tables.readers.source import Source
from lit_linreg.engine.tables.roles import ID_ROLES, VALUE_ROLES, ColumnSpec, Role
from lit_linreg.engine.terms.language.compile_formula import parse_formula, parse_where
from lit_linreg.engine.terms.language.formula_parser import Node, Text, parse
from lit_linreg.engine.terms.language.lags import expand_lags
from lit_linreg.engine.terms.language.other_notations import advice_for_name
from lit_linreg.engine.terms.schema import ColumnKind, Grouping, Schema, check_size, grouping_name
from lit_linreg.engine.terms.tensor_expressions import COMPARISONS
from lit_linreg.engine.terms.timeline import Lag, Timeline
from lit_linreg.errors import InputError, counted, listing

ColumnsByRole = dict[Role, list[str]]

# Text with one of these signs is meant as an expression, unless a column has that name.
_EXPRESSION_SIGNS = re.compile(r"[-+*/^(<>=`]")


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """The columns of each role, and what is known about them before any cell is read.

    Attributes:
        columns: The names of the columns of every role. A column can have several roles.
        groupings: For the roles `CLUSTER` and `ABSORB`, how their columns are combined into groups.
        labels: The columns to read as labels, whatever their cells look like.
        where: The syntax tree of the filter, if there is one.
        is_new_filter: Whether the filter's labels have yet to be checked for misspellings. Those
            of a fitted model's own filter were checked by its fit.
        weight: The syntax tree of the sample weights, if they are an expression.
        formula: The syntax tree of a new fit's formula, if there is one.
        named_features: The features of a new fit that the user has named one by one.
        dot_features: The features that the `.` in a new fit's formula stands for.
        known_kinds: The kinds of the columns that a fitted model already knows.
        keep: The columns to copy into the predictions.
        lags: The shifted columns among `columns`. The source knows each by its name, as an alias of
            the column that it is shifted from.
    """

    columns: ColumnsByRole
    groupings: Mapping[Role, Sequence[Grouping]]
    labels: Sequence[str]
    where: Node | None
    is_new_filter: bool = True
    weight: Node | None = None
    formula: Node | None = None
    named_features: Sequence[str] = ()
    dot_features: Sequence[str] = ()
    known_kinds: Mapping[str, ColumnKind] = field(default_factory=dict)
    keep: Sequence[str] = ()
    lags: Sequence[Lag] = ()

    @property
    def value_columns(self) -> list[str]:
        """The columns that are read as numbers, dates or labels, with the features first."""
        return self._columns_of([Role.FEATURE, *VALUE_ROLES])

    @property
    def id_columns(self) -> list[str]:
        """The columns that are read as group ids."""
        return self._columns_of(ID_ROLES)

    def _columns_of(self, roles: Iterable[Role]) -> list[str]:
        return _unique(name for role in roles for name in self.columns[role])


def roles_for_fit(source: Source, spec: ColumnSpec, allows_wide: bool) -> Assignment:
    """Assign the roles that the user's options ask for, and refuse those that clash.

    Names are returned as the file spells them. Unless the user lists the features or gives a
    formula, they are the columns that are not dropped and have no other role. A column that the
    filter, an expression of weights or a split by time reads stays a feature.
    """
    header = source.header
    labels = _find_columns(header, spec.categorical, "--data.categorical")
    columns: ColumnsByRole = {role: [] for role in Role}
    weight = _weight_expression(source, spec.names[Role.WEIGHT])
    if weight is None:
        columns[Role.WEIGHT] = _find_columns(header, spec.names[Role.WEIGHT], Role.WEIGHT.flag)
    elif weight.kind == "name":  # A name in backticks is still just a column.
        columns[Role.WEIGHT] = weight.names()
        weight = None
    for role in (Role.SPLIT_GROUP, Role.SPLIT_TIME, Role.TIME, Role.UNIT):
        columns[role] = _find_columns(header, spec.names.get(role), role.flag)
    dropped = _dropped_columns(header, spec.drop)
    formula = None
    lags: list[Lag] = []
    if spec.formula is not None:
        formula = _with_file_spelling(parse_formula(spec.formula), source)
        _refuse_dropped_names(formula, dropped)
        formula, lags = expand_lags(formula)
    groupings = _find_groupings(header, spec, formula)
    columns |= {role: _unique(chain(*groupings[role])) for role in groupings}
    _refuse_too_many_columns({**columns, **groupings})
    _add_aliases(source, lags)

    dot_features = []
    if formula is None:
        for role in (Role.TARGET, Role.FEATURE):
            columns[role] = _find_columns(header, spec.names[role], role.flag)
        _refuse_clashes(columns, has_formula=False)
        named = columns[Role.FEATURE]
        candidates = named or _remaining_columns(source, columns, labels)
        features = [name for name in candidates if name not in dropped]
    else:
        left, right, *_ = formula.parts
        columns[Role.TARGET] = left.names()
        columns[Role.FEATURE] = right.names()
        _refuse_clashes(columns, has_formula=True)
        named = columns[Role.FEATURE]
        if any(node.kind == "." for node in formula.walk()):
            remaining = _remaining_columns(source, columns, labels)
            dot_features = [name for name in remaining if name not in dropped]
        features = _unique([*named, *dot_features])

    for name in features:
        header.position(name, "which other files of the table have")
    if formula is None or features:  # The formula y ~ 1 has none.
        check_size(dict.fromkeys(features, 1), allows_wide)
    columns[Role.FEATURE] = features

    where = None
    if spec.where:
        where, filter_lags = expand_lags(_with_file_spelling(parse_where(spec.where), source))
        _add_aliases(source, filter_lags)
        lags = list(dict.fromkeys([*lags, *filter_lags]))
        columns[Role.FILTER] = where.names()
    if weight is not None:
        columns[Role.WEIGHT_INPUT] = weight.names()
    return Assignment(
        columns=columns,
        groupings=groupings,
        labels=[*labels, *(lag.name for lag in lags if lag.column in labels)],
        where=where,
        weight=weight,
        formula=formula,
        named_features=named,
        dot_features=dot_features,
        lags=lags,
    )


def roles_for_model(
    source: Source, spec: ColumnSpec, schema: Schema, *, scored: bool, held_out: bool, keep: Names
) -> Assignment:
    """Assign the roles that the columns had in a model's fit, except that of a cluster column.

    A table that lacks a needed column is refused, but the sample weights may be absent. Columns
    that the model knows are returned in the model's spelling.

    Args:
        source: The table to score or predict.
        spec: The user's options.
        schema: The fitted model's schema.
        scored: Whether the rows are to be scored. Only then are the targets and the filter needed.
        held_out: Whether the fit's held-out rows must be found again, which needs `split_by`.
        keep: The columns to copy into the predictions.
    """
    header = source.header
    _refuse_other_vector_length(source, spec, schema, scored)
    kept = [header.spelling(name, "--keep") for name in header.expand(keep)]

    columns: ColumnsByRole = {role: [] for role in Role}
    columns[Role.FEATURE] = [column.name for column in schema.columns]
    columns[Role.ABSORB] = schema.absorbed_columns
    if scored:
        columns[Role.TARGET] = schema.target_columns
    model_lags = () if schema.timeline is None else schema.timeline.lags
    read = {*columns[Role.FEATURE], *columns[Role.TARGET]}
    lags = [lag for lag in model_lags if lag.name in read]
    _add_aliases(source, lags)
    _require_model_columns(header, columns)
    if schema.sample_weight and not schema.computes_weight and header.matches(schema.sample_weight):
        columns[Role.WEIGHT] = [schema.sample_weight]

    trained = {column.name: column.kind for column in (*schema.other_columns, *schema.columns)}
    kinds: dict[str, ColumnKind] = {}
    for role in (Role.FEATURE, Role.TARGET, Role.WEIGHT):
        kinds |= {name: trained.get(name, "number") for name in columns[role]}
    known_names = schema.stored_columns([*trained, *kinds])

    weight = None
    if schema.sample_weight and schema.computes_weight:
        tree = _parse_weight(schema.sample_weight)
        if all(map(header.matches, tree.names())):
            weight = _with_model_spelling(_with_file_spelling(tree, source), header, known_names)
            columns[Role.WEIGHT_INPUT] = weight.names()

    where = None
    where_text = schema.where if spec.where is None else spec.where
    if scored and where_text:
        where = _with_file_spelling(parse_where(where_text), source)
        where = _with_model_spelling(where, header, [*known_names, *schema.absorbed_columns])
        where, filter_lags = expand_lags(where)
        _add_aliases(source, filter_lags)
        lags = list(dict.fromkeys([*lags, *filter_lags]))
        columns[Role.FILTER] = where.names()
    # The fit dropped any row without a period, so finding its held-out rows needs the times too.
    if lags or (held_out and schema.timeline is not None):
        columns |= _timeline_columns(header, schema.timeline)
    for role in (Role.SPLIT_GROUP, Role.SPLIT_TIME):
        if held_out and spec.given(role):
            columns[role] = [_find_split_column(header, str(spec.names[role]), known_names)]
    for role in VALUE_ROLES:
        kinds |= {name: trained[name] for name in columns[role] if name in trained}

    return Assignment(
        columns=columns,
        groupings={Role.CLUSTER: [], Role.ABSORB: schema.absorbed_groupings},
        labels=[name for name, kind in kinds.items() if kind == "label"],
        where=where,
        is_new_filter=spec.where not in (None, schema.where),
        weight=weight,
        known_kinds=kinds,
        keep=kept,
        lags=lags,
    )


def refuse_misused_vectors(
    source: Source, roles: Assignment, spec: ColumnSpec, na_values: Mapping[str, Sequence[str]]
) -> None:
    """Refuse any use of a column of wide vectors other than as a plain feature."""
    uses = [(role.flag, names) for role, names in roles.columns.items() if role != Role.FEATURE]
    uses.append(("--data.categorical", list(roles.labels)))
    uses.append(("--keep", list(roles.keep)))
    uses.append(("--data.na_values", [name for name, cells in na_values.items() if cells]))
    if roles.formula is not None:
        uses.append(("--data.formula", roles.columns[Role.FEATURE]))
    if spec.missing == "mean":
        uses.append(("--data.missing mean", roles.columns[Role.FEATURE]))
    for flag, names in uses:
        for name in names:
            if vector := source.vector(name):
                raise InputError(
                    f"{source.name}, column '{name}' holds vectors of {vector.width:,} entries, "
                    f"which {flag} cannot use. Use the column as a plain feature, or leave it out "
                    "with --data.drop."
                )


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _find_columns(header: Header, names: Names, flag: str) -> list[str]:
    """Return the file's spelling of each column that an option names."""
    return _unique(header.spelling(name, flag) for name in header.expand(names))


def _add_aliases(source: Source, lags: Iterable[Lag]) -> None:
    """Let each lag be read as its column is, so that the plan finds out how to parse its cells."""
    for lag in lags:
        source.header.position(lag.column, "the model needs its lag")
        source.add_alias(lag.name, lag.column)


def _timeline_columns(header: Header, timeline: Timeline | None) -> ColumnsByRole:
    """Return a model's columns of times and units, and refuse a table that lacks one."""
    if timeline is None:
        raise InputError(
            "--data.where cannot use lags, because the model was fitted without --data.time."
        )
    for name in timeline.columns:
        header.position(name, "the model needs it to place the rows in time")
    return {Role.TIME: [timeline.time], Role.UNIT: [] if timeline.unit is None else [timeline.unit]}


def _weight_expression(source: Source, option: Names) -> Node | None:
    """Return the syntax tree of `--data.sample_weight`, or None if it is meant as a column."""
    if not isinstance(option, str) or not _EXPRESSION_SIGNS.search(option):
        return None
    if all(map(source.header.matches, source.header.expand(option))):
        return None
    tree = _parse_weight(option)
    if not tree.names():
        raise tree.mistake(
            "this expression uses no column, so every row would have the same weight."
        )
    return _with_file_spelling(tree, source)


def _parse_weight(typed: str) -> Node:
    tree = parse(Text(typed, Role.WEIGHT.flag))
    for node in tree.walk():
        if node.calls("lag", "diff"):
            raise node.mistake("a weight cannot use lags. Add the weight to the table as a column.")
    return tree


def _find_groupings(
    header: Header, spec: ColumnSpec, formula: Node | None
) -> dict[Role, list[Grouping]]:
    """Return the groupings to cluster by and to absorb. Those after a formula's | come first."""
    found: dict[Role, list[Grouping]] = {Role.CLUSTER: [], Role.ABSORB: []}
    if formula is not None:
        found[Role.ABSORB] = [tuple(effect.names()) for effect in formula.parts[2:]]
    for role, groupings in found.items():
        names = header.expand(spec.names[role])
        groupings += [_find_grouping(header, name, role.flag) for name in names]

    # Since b^a has the same groups as a^b, both go by the first of them.
    first: dict[frozenset[str], Grouping] = {}
    for grouping in [*found[Role.ABSORB], *found[Role.CLUSTER]]:
        first.setdefault(frozenset(grouping), grouping)
    columns = set(chain(*first))
    for grouping in first.values():
        if len(grouping) > 1 and grouping_name(grouping) in columns:
            raise InputError(
                f"{grouping_name(grouping)} names both a column and a pair of columns among the "
                "effects and the clusters. Rename the column."
            )
    return {
        role: list(dict.fromkeys(first[frozenset(each)] for each in groupings))
        for role, groupings in found.items()
    }


def _find_grouping(header: Header, name: str, flag: str) -> Grouping:
    """Return the column with this name if there is one, or else the columns of `a^b` or `a:b`."""
    parts = [part.strip() for part in re.split(r"[\^:]", name)]
    if header.matches(name) or not all(parts):
        parts = [name]
    return tuple(_unique(header.spelling(part, flag) for part in parts))


def _dropped_columns(header: Header, drop: Names) -> set[str]:
    """Return the columns of `--data.drop`. Unlike other options, it may name a repeated header."""
    return {
        header.names[place]
        for name in header.expand(drop)
        for place in header.positions(name, "--data.drop")
    }


def _remaining_columns(source: Source, columns: ColumnsByRole, labels: list[str]) -> list[str]:
    """Return the columns that no role takes away from the features.

    A column that is read only on request, such as a frame's index, is among them if
    `--data.categorical` names it.
    """
    taken = {name for role in Role if not role.rules.stays_a_feature for name in columns[role]}
    requested = [name for name in labels if name in source.header.on_request]
    return [name for name in [*source.default_columns(), *requested] if name not in taken]


def _refuse_too_many_columns(columns: Mapping[Role, Sized]) -> None:
    for role in Role:
        if role.rules.max_columns == 1 and len(columns[role]) > 1:
            raise InputError(f"{role.flag} takes one column.")
        if role.rules.max_columns == 2 and len(columns[role]) > 2:
            raise InputError(f"{role.flag} takes one column or two.")


def _refuse_clashes(columns: ColumnsByRole, *, has_formula: bool) -> None:
    """Refuse a column that is named by two options which exclude each other."""
    named_by: dict[str, set[str]] = {}
    for role in Role:
        named_by.setdefault(role.rules.option, set()).update(columns[role])
    for role in Role:
        rivals = role.rules.clashes_with
        if not has_formula:
            rivals += role.rules.clashes_without_formula
        for name in columns[role]:
            for rival in rivals:
                if name in named_by[rival]:
                    raise InputError(
                        f"Column '{name}' cannot be used for both {role.flag} and --data.{rival}. "
                        "Use it for only one of them."
                    )


def _refuse_dropped_names(formula: Node, dropped: set[str]) -> None:
    for node in formula.walk():
        if node.kind == "name" and node.value in dropped:
            raise node.mistake("this column is left out by --data.drop.")


def _require_model_columns(header: Header, columns: ColumnsByRole) -> None:
    """Refuse a table that lacks a feature, an absorbed column or a target of the model."""
    absent = [name for name in columns[Role.FEATURE] if not header.matches(name)]
    if len(absent) > 1:
        header.position(absent[0], f"the model needs it, and also {listing(absent[1:])}")
    for name in [*columns[Role.FEATURE], *columns[Role.ABSORB]]:
        header.position(name, "the model needs it")
    for name in columns[Role.TARGET]:
        header.position(name, "it is the target, which scoring needs")


def _refuse_other_vector_length(
    source: Source, spec: ColumnSpec, schema: Schema, scored: bool
) -> None:
    """Refuse a .npy file or a column of lists whose vectors do not have the model's length.

    Extra columns are normally ignored, but a longer vector is most likely a different kind of
    vector. The check is skipped where the user may have chosen only some of the entries.
    """
    for column in schema.columns:
        vector = source.vector(column.name) if source.header.matches(column.name) else None
        if column.width != (1 if vector is None else vector.width):
            raise InputError(
                f"{source.name} does not have the {counted(column.width, 'value')} that the model "
                f"needs from '{column.name}' in each row."
            )
    if spec.given(Role.FEATURE) or spec.drop is not None or schema.formula is not None:
        return
    width = len(schema.columns) + (len(schema.target_columns) if scored else 0)
    if source.is_numpy and any(len(part.header.names) != width for part in source.readers):
        raise InputError(
            f"{source.name} does not have the {len(schema.columns):,} features of the model."
        )
    needed = {column.name for column in schema.columns}
    for name, entries in source.header.lists.items():
        if entries[0] in needed and entries[-1] not in needed:
            raise InputError(
                f"{source.name}: the lists in '{name}' have {len(entries):,} entries, but the "
                f"model needs {len(needed.intersection(entries)):,}."
            )


def _find_split_column(header: Header, name: str, known_names: list[str]) -> str:
    """Return the column of `--data.split_by`, in the model's spelling if the model knows it."""
    place = header.position(name, "--data.split_by")
    for known in known_names:
        if place in header.matches(known):
            return known
    return header.names[place]


def _with_model_spelling(tree: Node, header: Header, known_names: list[str]) -> Node:
    """Return the tree with the file's spellings replaced by the model's, where it has them."""
    spellings = {
        header.names[place]: name for name in known_names for place in header.matches(name)
    }
    return tree.respelled(lambda node: spellings.get(node.value, node.value))


def _with_file_spelling(tree: Node, source: Source) -> Node:
    """Return the tree of a formula or filter with each name spelled as in the file's header."""

    def spelling(node: Node) -> str:
        if node.value in source.header.aliases:  # A filter may name the formula's `lag(x,1)`.
            return node.value
        try:
            name = source.header.spelling(node.value, purpose="named here")
        except InputError as error:
            if advice := advice_for_name(node.value, source.header.matches):
                raise node.mistake(advice) from None
            raise node.mistake(f"{error}{_quoting_hint(node, tree, source.header)}") from None
        if not all(map(is_readable, source.types(name))):
            raise node.mistake("this column holds lists or binary data.")
        return name

    return tree.respelled(spelling)


def _quoting_hint(unknown: Node, tree: Node, header: Header) -> str:
    """Return advice for an unknown name that seems to lack backticks or quotes, or else ""."""
    typed_from_here = name_key(unknown.text.typed[unknown.start :])
    for column in header.names:
        if re.search(r"[^\w.]", column) and typed_from_here.startswith(name_key(column)):
            return f" Put a name that contains symbols in backticks: `{column}`."
    for node in tree.walk():
        takes_labels = node.kind in (*COMPARISONS, "in") or node.calls("C")
        is_reference = node.kind == "keyword" and node.value in ("ref", "reference")
        labels = node.parts[1:] if takes_labels else node.parts if is_reference else ()
        if any(part is unknown for part in labels):
            return f" If it is a label, put it in quotes: '{unknown.value}'."
    return ""
