"""The user's options about a table's columns, and the combinations of them that are refused.

Nothing here reads a file. Mistakes that only the header can show are refused in `assign_roles.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from lit_linreg.engine.tables.infer_types import Locale, NaValues
from lit_linreg.engine.tables.readers.header import Names, name_list
from lit_linreg.engine.tables.roles import Role
from lit_linreg.engine.tables.split import Split
from lit_linreg.engine.terms.language.compile import parse_formula, parse_where
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError

Missing = Literal["drop", "mean", "error"]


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
    def expected_names(self) -> Names:
        """Names that the header must contain, by which a reader can find the header's line."""
        if self.formula is None:
            return self.names[Role.TARGET]
        return parse_formula(self.formula).names()

    @property
    def time_columns(self) -> list[str]:
        """The column of a split by time, as a list with one name or none."""
        return [str(self.names[Role.SPLIT_TIME])] if self.given(Role.SPLIT_TIME) else []

    @property
    def numeric_columns(self) -> list[str]:
        """The columns that take the codes, where a Stata or SPSS file has both codes and labels."""
        if self.formula is None:
            names = name_list(self.names[Role.TARGET])
        else:
            target = parse_formula(self.formula).parts[0]
            compares_labels = any(node.kind == "text" for node in target.walk())
            names = [] if compares_labels else target.names()
        for role in Role:
            if role.rules.read_as == "number":
                names = [*names, *name_list(self.names[role])]
        return [*names, *self.time_columns]


def check_table_options(spec: ColumnSpec, split: Split) -> None:
    """Refuse options of a `Table` that are malformed or contradict each other."""
    split_by = spec.names.get(Role.SPLIT_TIME, spec.names.get(Role.SPLIT_GROUP))
    if not isinstance(split_by, str | int | None):
        raise InputError("--data.split_by takes the name of a column, not its values.")
    check_split_key(split, has_key=split_by is not None)

    if spec.missing not in ("drop", "mean", "error") or spec.locale.decimal not in (None, ".", ","):
        raise InputError("--data.missing is drop, mean or error, and --data.decimal is . or ,")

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
        parse_formula(spec.formula)
    if spec.where:
        parse_where(spec.where)

    if spec.absorbs and split.folds:
        raise InputError(
            "--data.folds does not go with absorbed effects, which every fold would have to "
            "learn anew. Hold rows out with --data.test_fraction."
        )


def check_split_key(split: Split, *, has_key: bool) -> None:
    """Refuse a split by group or time without `split_by`, and a `split_by` that has no effect."""
    if split.is_keyed and not has_key:
        raise InputError(f"--data.split {split.order} needs its column, in --data.split_by.")
    if has_key and not split.is_keyed:
        raise InputError("--data.split_by goes with --data.split group or --data.split time.")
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
            "The fit's held-out rows are known only under its own --data.where. To score all "
            "the rows of a table that meet another, name the table with --data.path."
        )
