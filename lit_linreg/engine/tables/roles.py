"""The table of the roles that a column can have, such as target, weight or cluster.

Everything that treats the roles alike is derived from this table: finding the named columns in the
header, refusing roles that clash, choosing the default features, parsing and checking the cells,
and the command line's lists of options.

To add a role, add a member to `Role` and an argument to `Table`. The code that uses the columns
then finds them in `Plan.parsers`.
"""

from dataclasses import dataclass
from enum import Enum, unique
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class RoleRules:
    """How the columns of one role are named, checked and read.

    Attributes:
        option: The argument of `Table` that names the columns.
        read_as: `inferred` lets the cells decide between numbers, dates and labels. `number`
            forces numbers. `id` reads group ids, of which there may be millions.
        max_columns: How many columns the option may name, or None for any number.
        stays_a_feature: Whether such a column is still a feature when no option lists the features.
        clashes_with: The options that may not name the same column.
        clashes_without_formula: The options that may name the same column only in a formula, as in
            `I(price / area) ~ area`.
        allows_missing_id: Whether rows with no id form a group of their own, and are not refused.
        only_splits: Whether the column serves only to split the rows. Such a column is not encoded,
            and is no part of the data's checksum.
        settled_by_fit: Whether the commands that use a fitted model refuse a new value for the
            option.
    """

    option: str
    read_as: Literal["inferred", "number", "id"]
    max_columns: Literal[1, 2] | None = None
    stays_a_feature: bool = False
    clashes_with: tuple[str, ...] = ()
    clashes_without_formula: tuple[str, ...] = ()
    allows_missing_id: bool = False
    only_splits: bool = False
    settled_by_fit: bool = True


@unique
class Role(Enum):
    """What a column is used for. Columns are checked in the order of these members."""

    TARGET = RoleRules(
        option="target",
        read_as="inferred",  # A formula may compute its target from labels or dates.
        clashes_with=("sample_weight", "cluster", "absorb"),
        clashes_without_formula=("features", "categorical"),
        settled_by_fit=False,  # For .npy features, the option names the file of the targets.
    )
    WEIGHT = RoleRules(
        option="sample_weight",
        read_as="number",
        max_columns=1,
        clashes_with=("cluster",),
        clashes_without_formula=("features",),
    )
    FEATURE = RoleRules(option="features", read_as="inferred", stays_a_feature=True)
    FILTER = RoleRules(
        option="where",
        read_as="inferred",
        stays_a_feature=True,
        settled_by_fit=False,
    )
    # A cluster column may also be named as a feature, which fits an effect for each cluster.
    CLUSTER = RoleRules(option="cluster", read_as="id", max_columns=2)
    SPLIT_GROUP = RoleRules(
        option="split_by",
        read_as="id",
        max_columns=1,
        only_splits=True,
        settled_by_fit=False,
    )
    SPLIT_TIME = RoleRules(
        option="split_by",
        read_as="inferred",
        max_columns=1,
        stays_a_feature=True,
        only_splits=True,
        settled_by_fit=False,
    )
    ABSORB = RoleRules(option="absorb", read_as="id", allows_missing_id=True)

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

# The options of `Table` that take a list of column names. The filter takes a condition.
NAME_LIST_OPTIONS = (
    *(r.rules.option for r in Role if r.rules.max_columns != 1 and r is not Role.FILTER),
    *_MODIFIERS,
)

# The options about columns that `test`, `validate` and `predict` cannot change.
OPTIONS_SETTLED_BY_FIT = (
    *(role.rules.option for role in Role if role.rules.settled_by_fit),
    *_MODIFIERS,
    "formula",
)
