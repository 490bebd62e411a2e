"""The roles that a column can have, and the user's options that assign them.

`Role` is the one table of roles. Everything that treats the roles alike is derived from it: finding
the named columns in the header, refusing roles that clash, choosing the default features, parsing
and checking the cells, and the command line's lists of options. To add a role, add a member to
`Role` and an argument to `Table`. The code that uses the columns finds them in `Plan.parsers`.

`ColumnSpec` holds the options, and the `check_` functions refuse those that contradict each other.
Nothing here reads a file. Mistakes that only the header can show are refused in `assign_roles.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, unique
from typing import Literal

from lit_linreg.engine.tables.infer_types import Locale, NaValues
from lit_linreg.engine.tables.readers.header import Names, name_list
from lit_linreg.engine.tables.split import Split
from lit_linreg.engine.terms.language.compile_formula import (
    has_instruments,
    parse_formula,
    parse_where,
)
from lit_linreg.engine.terms.language.lags import check_lags
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError

Missing = Literal["drop", "mean", "error"]


@dataclass(frozen=True, kw_only=True)
class RoleRules:
    """How the columns of one role are named, checked and read.

    Attributes:
        option: The argument of `Table` that names the columns.
        read_as: `inferred` lets the cells decide between numbers, dates and labels. `number`
            forces numbers. `id` reads group ids, of which there may be millions.
        max_columns: How many columns the option may name, or None for any number.
        takes_expression: Whether the option holds an expression, which reads the role's columns.
        stays_a_feature: Whether such a column is still a feature when no option lists the features.
        clashes_with: The options that may not name the same column.
        clashes_without_formula: The options that may name the same column only in a formula, as in
            `I(price / area) ~ area`.
        allows_missing_id: Whether a row may have no id without being refused.
        is_read_apart: Whether the column has passes of its own, to split the rows or to place them
            in time. Other passes do not read it, and it is no part of the data's checksum.
        settled_by_fit: Whether the commands that use a fitted model refuse a new value for the
            option.
    """

    option: str
    read_as: Literal["inferred", "number", "id"]
    max_columns: Literal[1, 2] | None = None
    takes_expression: bool = False
    stays_a_feature: bool = False
    clashes_with: tuple[str, ...] = ()
    clashes_without_formula: tuple[str, ...] = ()
    allows_missing_id: bool = False
    is_read_apart: bool = False
    settled_by_fit: bool = True


@unique
class Role(Enum):
    """What a column is used for. Columns are checked in the order of these members."""

    TARGET = RoleRules(
        option="target",
        read_as="inferred",  # A formula may compute its target from labels or dates.
        clashes_with=("sample_weight", "cluster", "absorb"),
        clashes_without_formula=("features",),
        settled_by_fit=False,  # For .npy features, the option names the file of the targets.
    )
    WEIGHT = RoleRules(
        option="sample_weight",
        read_as="number",
        max_columns=1,
        clashes_with=("cluster",),
        clashes_without_formula=("features",),
    )
    WEIGHT_INPUT = RoleRules(
        option="sample_weight",
        read_as="inferred",
        takes_expression=True,
        stays_a_feature=True,
    )
    FEATURE = RoleRules(option="features", read_as="inferred", stays_a_feature=True)
    FILTER = RoleRules(
        option="where",
        read_as="inferred",
        takes_expression=True,
        stays_a_feature=True,
        settled_by_fit=False,
    )
    # A cluster column may also be named as a feature, which fits an effect for each cluster.
    CLUSTER = RoleRules(option="cluster", read_as="id", max_columns=2)
    SPLIT_GROUP = RoleRules(
        option="split_by",
        read_as="id",
        max_columns=1,
        is_read_apart=True,
        settled_by_fit=False,
    )
    SPLIT_TIME = RoleRules(
        option="split_by",
        read_as="inferred",
        max_columns=1,
        stays_a_feature=True,
        is_read_apart=True,
        settled_by_fit=False,
    )
    ABSORB = RoleRules(option="absorb", read_as="id", allows_missing_id=True)
    TIME = RoleRules(
        option="time",
        read_as="inferred",
        max_columns=1,
        clashes_with=("unit",),
        is_read_apart=True,
    )
    UNIT = RoleRules(
        option="unit",
        read_as="id",
        max_columns=1,
        allows_missing_id=True,
        is_read_apart=True,
    )

    @property
    def rules(self) -> RoleRules:
        return self.value

    @property
    def flag(self) -> str:
        """The role's option as it is spelled on the command line."""
        return f"--data.{self.rules.option}"


ID_ROLES = tuple(role for role in Role if role.rules.read_as == "id")
VALUE_ROLES = tuple(role for role in Role if role not in ID_ROLES)

# These two options name columns, but give them no role.
_MODIFIERS = ("drop", "categorical")

# The options of `Table` that take a list of column names.
NAME_LIST_OPTIONS = (
    *(r.rules.option for r in Role if r.rules.max_columns != 1 and not r.rules.takes_expression),
    *_MODIFIERS,
)

# The options about columns that `test`, `validate` and `predict` cannot change.
OPTIONS_SETTLED_BY_FIT = (
    *dict.fromkeys(role.rules.option for role in Role if role.rules.settled_by_fit),
    *_MODIFIERS,
    "formula",
)


@dataclass(frozen=True, kw_only=True)
class ColumnSpec:
    """What the user has said about a table's columns, before it is matched with the header.

    `names` holds the value of each role's option, as it was typed. `locale` holds `decimal` and
    `day_first`. The other fields are the arguments of `Table` with the same names.
    """

    names: Mapping[Role, Names]
    drop: Names
    categorical: Names
    formula: str | None
    where: str | None
    missing: Missing
    locale: Locale
    na_values: NaValues

    def given(self, role: Role) -> bool:
        """Return whether the option of this role was set."""
        return self.names.get(role) is not None

    @property
    def has_target(self) -> bool:
        """Whether the options name a target column, by itself or in a formula."""
        return self.given(Role.TARGET) or self.formula is not None

    @property
    def absorbs(self) -> bool:
        """Whether any column is absorbed, by `--data.absorb` or after the `|` of a formula."""
        has_bar = self.formula is not None and len(parse_formula(self.formula).parts) > 2
        return has_bar or bool(name_list(self.names[Role.ABSORB]))

    @property
    def has_instruments(self) -> bool:
        """Whether the formula names instruments."""
        return self.formula is not None and has_instruments(parse_formula(self.formula))

    @property
    def expected_names(self) -> Names:
        """Names that the header must contain, by which a reader can find the header's line."""
        if self.formula is None:
            return self.names[Role.TARGET]
        return parse_formula(self.formula).names()


def check_table_options(spec: ColumnSpec, split: Split) -> None:
    """Refuse options of a `Table` that are malformed or contradict each other."""
    split_by = spec.names.get(Role.SPLIT_TIME, spec.names.get(Role.SPLIT_GROUP))
    if not isinstance(split_by, str | int | None):
        raise InputError("--data.split_by takes the name of a column, not its values.")
    check_split_key(split, has_key=split_by is not None)
    if spec.given(Role.UNIT) and not spec.given(Role.TIME):
        raise InputError("--data.unit also needs --data.time. Name the column of periods there.")

    if spec.missing not in ("drop", "mean", "error") or spec.locale.decimal not in (None, ".", ","):
        raise InputError(
            '--data.missing must be drop, mean or error, and --data.decimal must be "." or ",".'
        )

    for option, text in (("formula", spec.formula), ("where", spec.where)):
        if not isinstance(text, str | None):
            raise InputError(f"--data.{option} takes text, not {type(text).__name__}.")
    if spec.formula is not None and (spec.given(Role.TARGET) or spec.given(Role.FEATURE)):
        raise InputError(
            "--data.formula names the target and the features itself, so leave out "
            "--data.target and --data.features."
        )
    # Parsing refuses a syntax error before any file is read.
    if spec.formula is not None:
        check_lags(parse_formula(spec.formula), has_time=spec.given(Role.TIME))
    if spec.where:
        check_lags(parse_where(spec.where), has_time=spec.given(Role.TIME))

    if spec.has_instruments and split.folds:
        raise InputError(
            "--data.folds cannot be used with instruments, because every fold would need its own "
            "first stage. Hold rows out with --data.test_fraction instead."
        )
    if spec.absorbs and split.folds:
        raise InputError(
            "--data.folds cannot be used with absorbed effects, because every fold would need its "
            "own effects. Hold rows out with --data.test_fraction instead."
        )


def check_split_key(split: Split, *, has_key: bool) -> None:
    """Refuse a split by group or time without `split_by`, and a `split_by` that has no effect."""
    if split.is_keyed and not has_key:
        raise InputError(
            f"--data.split {split.order} needs a column to split by. Name it in --data.split_by."
        )
    if has_key and not split.is_keyed:
        raise InputError("--data.split_by needs --data.split group or --data.split time.")
    if has_key and not split.holds_out:
        raise InputError(
            f"--data.split {split.order} has nothing to split. Set --data.test_fraction or "
            "--data.folds."
        )


def check_fit_target(spec: ColumnSpec, *, has_target_files: bool) -> None:
    """Refuse to fit a table that has no target, either in a column or in .npy files."""
    if not spec.has_target and not has_target_files:
        raise InputError(
            "Name the column to predict with --data.target (for .npy, a file), or give "
            "--data.formula."
        )


def check_held_out_filter(spec: ColumnSpec, schema: Schema) -> None:
    """Refuse to look for a fit's held-out rows under a filter other than the fit's own."""
    if spec.where not in (None, schema.where or ""):
        raise InputError(
            "The fit's held-out rows cannot be found under a different --data.where. To score all "
            "the rows of a table that meet the new condition, name the table with --data.path."
        )
