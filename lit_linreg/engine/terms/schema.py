"""The schema: which columns a model takes, how their cells are read, and which terms they make.

A schema is learned from the training rows and saved in the checkpoint, so that new rows are encoded
exactly as the training rows were. Its classes are stored by the names of their fields.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, Literal

from lit_linreg.engine.linalg.rows import MAX_DENSE_TERMS
from lit_linreg.engine.terms.classes import Classes
from lit_linreg.engine.terms.formula import (
    MAX_WIDE_TERMS,
    Factor,
    Formula,
    Levels,
    Number,
    Original,
    Target,
    Vector,
    fields_of,
    list_widest,
    without_learned_numbers,
)
from lit_linreg.engine.terms.language.compile_formula import parse_where
from lit_linreg.engine.terms.tensor_expressions import FORMAT_3_OPERATIONS, columns_in
from lit_linreg.engine.terms.timeline import Timeline
from lit_linreg.errors import InputError, listing

ColumnKind = Literal["number", "date", "label"]
Mark = Literal[".", ","]  # the decimal mark
# The columns whose ids together make a row's group: one column, or the parts of a^b.
Grouping = tuple[str, ...]

MAX_TERMS = MAX_DENSE_TERMS
# A fit keeps a dozen arrays of targets x terms, which take 800 MB each at this size.
MAX_WEIGHTS = 100_000_000


@dataclass(frozen=True)
class Notation:
    """How the training file wrote the cells of a column, so that later files are read the same way.

    Attributes:
        decimal: The decimal mark, or None if the file did not show which one it uses.
        unit: A currency symbol, or "%" for percentages, which are read as fractions.
        na_values: Cells that mean "missing", in addition to the usual ones.
    """

    decimal: Mark | None = None
    unit: str = ""
    na_values: tuple[str, ...] = ()


@dataclass(frozen=True)
class Column:
    """A column of the table that the model reads, and what the training rows showed about it.

    Attributes:
        name: The column's name in the training table.
        kind: Whether the column holds numbers, dates or labels.
        fill: The value that replaces a missing number or date, or None if nothing replaces it.
        day_first: Whether the training file put the day first in dates such as 03/04/2024.
        levels: The distinct labels, sorted, with the level of empty cells last.
        shares: Each level's fraction of the training rows, by sample weight. A level that those
            rows lack is encoded as these fractions, so it is predicted at the average effect.
        reference: Whether the first level is the reference level, which has no term. A formula
            ignores this field and decides for each of its products.
        width: For a wide array or column of vectors, the number of its entries, and else 1. Up to
            `MAX_TERMS` entries are separate columns instead.
        entry_name: For such a column, the `Vector.entry_name` of its terms, such as `x{}`.
    """

    name: str
    kind: ColumnKind = "number"
    fill: float | None = None
    day_first: bool | None = None
    levels: tuple[str, ...] = ()
    shares: tuple[float, ...] = ()
    reference: bool = True
    width: int = 1
    entry_name: str = ""

    def as_factor(self) -> Factor:
        """Return the factor that this column's bare name would be in a formula."""
        value = ("column", self.name)
        if self.entry_name:
            return Vector(self.name, value, width=self.width, entry_name=self.entry_name)
        if self.kind != "label":
            return Number(self.name, value)
        return Levels(
            name=self.name,
            value=value,
            holds="label",
            reference=self.levels[0] if self.levels else None,
            levels=self.levels,
            shares=self.shares,
        )


@dataclass(frozen=True)
class Schema:
    """Everything that is needed to turn the rows of a table into a model's terms and targets.

    Attributes:
        columns: The columns that the terms are made from.
        targets: The names of the targets. Without a formula or classes, each target is a column.
        sample_weight: The column that holds the rows' weights, or their expression as it was typed.
        cluster: The column that standard errors are clustered by, or two joined by a comma.
        notations: How cells were written, by the name of a column, a target or the weight. Two
            schemas are compared without it, because the same values make the same model however
            they are written.
        formula: The formula that the user gave, or None if they only chose columns. To get at
            terms or levels in both cases, use `effective_formula`.
        where: The filter on the rows that are fitted and scored, as the user typed it.
        other_columns: The columns that a formula's targets, the filter and an expression of weights
            read, a column of classes, and the absorbed columns that hold dates. Some may be in
            `columns` too. Their `levels` are only those that an expression names, and any others of
            the same value, such as 07 beside 7.
        absorbed: The columns whose levels have fixed effects in place of terms, or pairs as `a^b`.
        separator: The separator of the training files, if they are text and all have the same one.
        is_exact: Whether tests and levels are decided as `decisions.py` describes. A model that was
            saved without this field decided them on float64 values. It still does, because its
            weights were fitted to those decisions.
        classes: The classes of the target's column, if it holds classes. The `targets` are then
            their indicators, while a user's formula has the column itself as its one target.
        pairs: The columns of each of the `absorbed` that combines two or more.
        computes_weight: Whether `sample_weight` is an expression.
        timeline: How the rows are placed in time, if the fit had `--data.time`.
        with_instruments: For a model that was fitted with instruments, the schema by which its
            table was read. That has their columns and terms too, and finds the fit's rows again.
    """

    columns: tuple[Column, ...]
    targets: tuple[str, ...]
    sample_weight: str | None = None
    cluster: str | None = None
    notations: dict[str, Notation] = field(default_factory=dict, compare=False)
    formula: Formula | None = None
    where: str | None = None
    other_columns: tuple[Column, ...] = ()
    absorbed: tuple[str, ...] = ()
    separator: str | None = field(default=None, compare=False)
    is_exact: bool = field(default=True, compare=False)
    classes: Classes | None = None
    pairs: tuple[Grouping, ...] = ()
    computes_weight: bool = False
    timeline: Timeline | None = None
    with_instruments: "Schema | None" = None

    @classmethod
    def numbered(cls, features: int, targets: int) -> "Schema":
        """Return the schema of arrays without names: x0, x1, ... and y0, y1, ..., or a lone x or y.

        Raise InputError if there are no features, or too many features or targets for any fit.
        """
        check_size({"x": features}, allows_wide=True)
        if targets > MAX_TERMS:
            raise InputError(
                f"There are {targets:,} targets, but a fit allows at most {MAX_TERMS:,}."
            )
        columns = [Column("x", width=features, entry_name="x{}")]
        if features <= MAX_TERMS:
            columns = list(map(Column, numbered("x", features)))
        return cls(columns=tuple(columns), targets=tuple(numbered("y", targets)))

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Schema":
        """Rebuild a schema from `to_dict`'s result, which may be older or have been JSON."""
        notations = {
            name: Notation(**{**each, "na_values": tuple(each["na_values"])})
            for name, each in saved.get("notations", {}).items()
        }
        parsed: dict[str, Any] = {
            "columns": tuple(map(_column_from_dict, saved["columns"])),
            "other_columns": tuple(map(_column_from_dict, saved.get("other_columns", ()))),
            "absorbed": tuple(saved.get("absorbed", ())),
            "pairs": tuple(map(tuple, saved.get("pairs", ()))),
            "targets": tuple(saved["targets"]),
            "notations": notations,
            "formula": Formula.from_dict(saved["formula"]) if saved.get("formula") else None,
            "classes": Classes.from_dict(saved["classes"]) if "classes" in saved else None,
            "timeline": Timeline.from_dict(saved["timeline"]) if "timeline" in saved else None,
        }
        if "with_instruments" in saved:
            parsed["with_instruments"] = cls.from_dict(saved["with_instruments"])
        return cls(**saved | parsed)

    def to_dict(self) -> dict[str, Any]:
        """Return the schema as plain values, for a checkpoint or a cache."""
        saved = asdict(replace(self, columns=(), formula=None, with_instruments=None))
        saved |= {
            "columns": tuple(map(fields_of, self.columns)),
            "formula": None if self.formula is None else self.formula.to_dict(),
            "with_instruments": self.with_instruments and self.with_instruments.to_dict(),
        }
        for column in [*saved["columns"], *saved["other_columns"]]:
            if not column["entry_name"]:  # Format 2 has no such fields.
                del column["width"], column["entry_name"]
        for name in ("classes", "pairs", "computes_weight", "timeline", "with_instruments"):
            if not saved[name]:  # Nor these.
                del saved[name]
        return saved

    def with_classes(self, classes: Classes) -> "Schema":
        """Return a copy whose targets are the indicators of these classes."""
        return replace(self, targets=classes.targets, classes=classes)

    def without_instruments(self) -> "Schema":
        """Return the model's own schema, which lacks the columns that only instruments read."""
        if self.formula is None or not self.formula.instruments:
            return self
        formula = self.formula.without_instruments()
        read = set(formula.columns)
        columns = tuple(column for column in self.columns if column.name in read)
        return replace(self, columns=columns, formula=formula, with_instruments=self)

    @cached_property
    def effective_formula(self) -> Formula:
        """The formula that defines the terms: the user's, or else `targets ~ a + b + ...`.

        The second kind is the sum of the columns. It is never stored, and its text is empty.
        """
        if self.formula is not None:
            return self.formula
        # `for_model` records the model's coding in the columns' `reference` fields. This reads it
        # back: only the first column of labels lacks a reference if there is no bias, and all of
        # them lack it under a penalty.
        has_reference = [column.reference for column in self.labels]
        return Formula(
            text="",
            targets=tuple(Target(name, ("column", name)) for name in self.targets),
            factors=tuple(column.as_factor() for column in self.columns),
            products=tuple((column.name,) for column in self.columns),
            bias=all(has_reference),
            every_level=not any(has_reference),
        )

    @property
    def terms(self) -> Sequence[str]:
        """The name of each term, in the order of the design matrix's columns."""
        if self._columns_are_terms:
            return [column.name for column in self.columns]
        terms = self.effective_formula.terms
        return terms if self.is_wide else list(terms)

    @property
    def width(self) -> int:
        """The number of terms."""
        return len(self.columns) if self._columns_are_terms else self.effective_formula.width

    @property
    def is_wide(self) -> bool:
        """Whether there are too many terms for a fit to keep a (terms, terms) matrix."""
        return self.width > MAX_TERMS if self._columns_are_terms else self.effective_formula.is_wide

    @cached_property
    def _columns_are_terms(self) -> bool:
        """Whether each column is one term, which spares `solve` a formula of thousands."""
        has_other = any(column.kind == "label" or column.entry_name for column in self.columns)
        return self.formula is None and not has_other

    @property
    def groups(self) -> dict[str, range]:
        """The indices of the terms that each column, or each product of a formula, makes."""
        widths = self.effective_formula.widths
        ends = accumulate(widths.values())
        return {
            name: range(end - widths[name], end) for name, end in zip(widths, ends, strict=True)
        }

    @property
    def labels(self) -> list[Column]:
        """The columns that hold labels."""
        return [column for column in self.columns if column.kind == "label"]

    @property
    def fills(self) -> dict[str, float]:
        """The value that replaces a missing number or date, for each column that has one."""
        return {column.name: column.fill for column in self.columns if column.fill is not None}

    @property
    def reference_levels(self) -> dict[str, str]:
        """The reference level of each categorical factor that has one, by the factor's name."""
        return self.effective_formula.reference_levels

    @property
    def target_columns(self) -> list[str]:
        """The names of the table's columns that the targets are computed from."""
        if self.classes is not None:
            return [self.classes.name]
        targets = self.effective_formula.targets
        return list(dict.fromkeys(name for each in targets for name in columns_in(each.value)))

    @property
    def absorbed_groupings(self) -> list[Grouping]:
        """The columns of each of the `absorbed`."""
        pairs = {grouping_name(pair): pair for pair in self.pairs}
        return [pairs.get(name, (name,)) for name in self.absorbed]

    @property
    def absorbed_columns(self) -> list[str]:
        """The names of the table's columns that the fixed effects are looked up by."""
        return list(dict.fromkeys(chain(*self.absorbed_groupings)))

    @property
    def originals(self) -> list[Original | None]:
        """For each target, the quantity that it is the logarithm of, or None if it is not a log."""
        if self.classes is not None:
            return [None] * len(self.targets)
        return [target.original for target in self.effective_formula.targets]

    @property
    def only_column(self) -> Column | None:
        """The model's one column, if it holds numbers or dates and none is absorbed, or else None.

        A model with such a column can be drawn as a curve, unless a row can do without its value.
        """
        has_only_numbers = not self.labels and not self.absorbed and not self.is_wide
        formula = self.formula
        is_optional = formula is not None and any(map(formula.may_lack, formula.columns))
        is_curve = len(self.columns) == 1 and has_only_numbers and not is_optional
        return self.columns[0] if is_curve else None

    @property
    def is_formula_of_one_column(self) -> bool:
        """Whether the user's formula computes every term from `only_column`, as `poly(x, 3)` does.

        Such a model is drawn against the column, and not against a term, unless it has instruments.
        """
        has_own_formula = self.formula is not None and not self.formula.instrumented
        return has_own_formula and self.only_column is not None

    @property
    def needs_format_3(self) -> bool:
        """Whether a checkpoint with this schema would be beyond a reader of format 2."""
        formula = self.formula
        if self.is_wide or self.classes is not None or self.pairs or self.computes_weight:
            return True
        if formula is not None and (formula.needs_format_3 or formula.absorbed_margins):
            return True
        if self.timeline is not None or (formula is not None and formula.indicators):
            return True
        if formula is not None and formula.instrumented:
            return True
        if self.where is None:
            return False
        return any(node.calls(*FORMAT_3_OPERATIONS) for node in parse_where(self.where).walk())

    @property
    def allows_bias(self) -> bool:
        """Whether the model may have a bias. A formula with `0 +` or `- 1` rules it out."""
        return self.formula is None or self.formula.bias

    def stored_columns(self, names: list[str]) -> list[str]:
        """Return the columns that a file needs for these of the model, which may be lags."""
        return names if self.timeline is None else self.timeline.unshifted(names)

    def notation(self, name: str) -> Notation:
        """Return how the training file wrote this column, or the default notation."""
        return self.notations.get(name, Notation())

    def check_order(self, names: Sequence[str]) -> None:
        """Raise InputError if an array's column names differ from the model's terms.

        Arrays are matched to terms by position. The check is skipped if the array or the model has
        no names of its own.
        """
        if not names:
            return
        unnamed = [numbered("x", self.width)]
        if names not in unnamed and self.terms not in unnamed and names != self.terms:
            raise InputError(
                f"The model needs the terms {listing(self.terms)}, in that order, but x has "
                f"{listing(names)}. A Table matches columns by name."
            )

    def unlearned(self) -> "Schema":
        """Return a copy without what was learned from the rows, apart from the number of levels.

        A column's `fill` becomes 0 if it has one. Use the copy to compare two schemas of the same
        rows, because the last digits of means and bases depend on the processor, and the spelling
        of a level on the format of the file.
        """
        columns = tuple(
            replace(
                each,
                levels=("",) * len(each.levels),
                shares=(),
                fill=None if each.fill is None else 0.0,
            )
            for each in self.columns
        )
        formula = self.formula
        if formula is not None:
            factors = tuple(map(without_learned_numbers, formula.factors))
            formula = replace(formula, factors=factors, means={}, combinations={})
        return replace(
            self,
            columns=columns,
            formula=formula,
            other_columns=(),
            with_instruments=self.with_instruments and self.with_instruments.unlearned(),
        )

    def for_model(self, bias: bool, ridge: bool, allows_wide: bool = False) -> "Schema":
        """Return a copy whose labels have the reference levels that suit a model.

        With `ridge`, which stands for any penalty, every level keeps a term, except a reference
        that `i` names. Without `bias`, every level of the first categorical factor does. Raise
        InputError if that makes too many terms, or none. `allows_wide` is the model's
        `Objective.allows_wide`.
        """
        if self.formula is not None:
            formula = replace(self.formula, bias=bias and self.formula.bias, every_level=ridge)
            if not formula.is_wide:
                formula = replace(formula, combinations={})
            self._refuse_wide_with_effects(formula)
            formula.check_size(allows_wide)
            return replace(self, formula=formula)
        labels = [column.name for column in self.labels]
        with_every_level = set()
        if ridge:
            with_every_level = set(labels)
        elif not bias:
            with_every_level = set(labels[:1])
        columns = tuple(
            replace(each, reference=each.name not in with_every_level) for each in self.columns
        )
        schema = replace(self, columns=columns)
        self._refuse_wide_with_effects(schema.effective_formula)
        check_size(schema.effective_formula.widths, allows_wide)
        return schema

    def _refuse_wide_with_effects(self, formula: Formula) -> None:
        if self.absorbed and formula.is_wide:
            raise InputError(
                f"There are {sum(formula.full_widths.values()):,} terms besides the absorbed "
                f"effects, but an ordinary (dense) fit allows at most {MAX_TERMS:,}. The most "
                f"terms come from {list_widest(formula.full_widths)}. Name columns with many "
                f"levels in --data.absorb too, or fit {listing(self.absorbed)} as labels with "
                "--model.ridge auto."
            )


def with_fills(schema: Schema, trained_on: dict[str, Any]) -> Schema:
    """Return a schema that replaces each missing number or date with the column's training mean.

    This lets a fitted model fill missing values even if its fit did not. The means come from the
    user's formula if there is one, and else from `trained_on`, the model's record of its rows.
    """
    if schema.with_instruments is not None:
        return with_fills(schema.with_instruments, trained_on).without_instruments()
    unfilled = [
        each.name
        for each in schema.columns
        if each.kind != "label" and each.fill is None and not each.entry_name
    ]
    if not unfilled:
        return schema
    if schema.formula is not None:
        means = schema.formula.means
    elif "column_means" in trained_on:
        means = trained_on["column_means"]
    elif "means" in trained_on:
        means = dict(zip(schema.terms, trained_on["means"], strict=True))
    else:
        raise InputError(
            "--data.missing mean needs the means of the training rows, which this state dict "
            "lacks. Load the model from its checkpoint."
        )
    columns = [
        replace(each, fill=means[each.name]) if each.name in unfilled else each
        for each in schema.columns
    ]
    return replace(schema, columns=tuple(columns))


def without_fills(schema: Schema) -> Schema:
    """Return a schema that leaves missing values missing, even if the fit filled them."""
    if schema.with_instruments is not None:
        return without_fills(schema.with_instruments).without_instruments()
    return replace(schema, columns=tuple(replace(each, fill=None) for each in schema.columns))


def grouping_name(grouping: Grouping) -> str:
    """Return the name of a grouping: that of its column, or `a^b`."""
    return "^".join(grouping)


def numbered(stem: str, count: int) -> list[str]:
    """Return names for `count` unnamed columns: x0, x1, ... for the stem x, or just x for one."""
    return [stem] if count == 1 else [f"{stem}{index}" for index in range(count)]


def check_size(terms: dict[str, int], allows_wide: bool = False) -> None:
    """Raise InputError for no terms, or for too many. `terms` counts them by column.

    The limit is `MAX_WIDE_TERMS` if the objective `allows_wide`, and otherwise `MAX_TERMS`.
    """
    total = sum(terms.values())
    if total == 0:
        raise InputError("There are no features to fit on; see --data.features and --data.drop.")
    if total > MAX_WIDE_TERMS:
        raise InputError(
            f"The columns make at least {total:,} terms, but a fit allows at most "
            f"{MAX_WIDE_TERMS:,}. The most terms come from {list_widest(terms)}."
        )
    if total > MAX_TERMS and not allows_wide:
        raise InputError(
            f"The columns make at least {total:,} terms, but an ordinary (dense) fit allows at "
            f"most {MAX_TERMS:,}. The most terms come from {list_widest(terms)}. To fit them all, "
            "use --model.ridge auto, with the squared loss and no lasso. Or leave some out with "
            "--data.drop or --data.features, or name columns with many levels in --data.absorb."
        )


def check_weight_count(schema: Schema) -> None:
    """Raise InputError if the terms of all the targets together are more than `MAX_WEIGHTS`."""
    weights = schema.width * len(schema.targets)
    if weights > MAX_WEIGHTS:
        raise InputError(
            f"{schema.width:,} terms for each of {len(schema.targets):,} targets make {weights:,} "
            f"weights, but a fit allows at most {MAX_WEIGHTS:,}. Fit fewer targets at a time."
        )


def _column_from_dict(saved: dict[str, Any]) -> Column:
    return Column(**{**saved, "levels": tuple(saved["levels"]), "shares": tuple(saved["shares"])})
