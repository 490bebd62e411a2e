"""The schema: which columns a model takes, and how they become terms.

Filling missing numbers, or not, whatever the fit did.
"""

from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal

from lit_linreg.engine.terms.expressions import columns_in
from lit_linreg.engine.terms.formula import Formula, Original, level_name, unlearned
from lit_linreg.errors import InputError, listing

Kind = Literal["number", "date", "label"]
Mark = Literal[".", ","]
MAX_TERMS = 5000  # a dense solve holds several p x p matrices, of 200 MB each at this size


@dataclass(frozen=True)
class Notation:
    """How the training file wrote the cells of a column, so that later files are read alike."""

    decimal: Mark | None = None  # None where the file did not show it
    unit: str = ""  # a currency symbol, or % for percentages, which are read as fractions
    na_values: tuple[str, ...] = ()  # further cells that mean missing


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind = "number"
    fill: float | None = None  # stands in for a missing number or date
    day_first: bool | None = None  # how the training file wrote dates such as 03/04/2024
    levels: tuple[str, ...] = ()  # sorted, with the missing level last
    shares: tuple[float, ...] = ()  # of the training weight; an unseen level is encoded as these
    reference: bool = True  # the first level has no term

    @property
    def terms(self) -> list[str]:
        if self.kind != "label":
            return [self.name]
        return [f"{self.name}[{level_name(level)}]" for level in self.levels[self.reference :]]


@dataclass(frozen=True)
class Schema:
    """Without a formula, each column makes its own terms, and each target is a column."""

    columns: tuple[Column, ...]
    targets: tuple[str, ...]
    sample_weight: str | None = None
    cluster: str | None = None
    # By the name of a column, target or weight. The same values in another spelling make the
    # same model, so this is not compared.
    notations: dict[str, Notation] = field(default_factory=dict, compare=False)
    formula: Formula | None = None
    where: str | None = None  # the filter on the rows that are fitted and scored, as it was typed
    # What a formula's targets and the filter read, besides the columns above.
    other_columns: tuple[Column, ...] = ()
    absorbed: tuple[str, ...] = ()  # columns whose levels have effects, and no terms

    @classmethod
    def numbered(cls, features: int, targets: int) -> "Schema":
        """For arrays, whose columns have no names."""
        check_size({"x": features, "y": targets if targets > MAX_TERMS else 0})
        return cls(tuple(map(Column, numbered("x", features))), tuple(numbered("y", targets)))

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Schema":
        notations = {
            name: Notation(**{**each, "na_values": tuple(each["na_values"])})
            for name, each in saved.get("notations", {}).items()
        }
        parsed: dict[str, Any] = {
            "columns": tuple(map(_column_from_dict, saved["columns"])),
            "other_columns": tuple(map(_column_from_dict, saved.get("other_columns", ()))),
            "absorbed": tuple(saved.get("absorbed", ())),
            "targets": tuple(saved["targets"]),
            "notations": notations,
            "formula": Formula.from_dict(saved["formula"]) if saved.get("formula") else None,
        }
        return cls(**saved | parsed)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def notation(self, name: str) -> Notation:
        return self.notations.get(name, Notation())

    @property
    def terms(self) -> list[str]:
        if self.formula is not None:
            return list(self.formula.terms)
        return [term for column in self.columns for term in column.terms]

    @property
    def widths(self) -> dict[str, int]:
        """How many terms each column has, or each product of a formula."""
        if self.formula is not None:
            return self.formula.widths
        return {column.name: len(column.terms) for column in self.columns}

    @property
    def groups(self) -> dict[str, range]:
        """The places among the terms of each column's, or each product's."""
        widths = self.widths
        ends = accumulate(widths.values())
        return {
            name: range(end - widths[name], end) for name, end in zip(widths, ends, strict=True)
        }

    @property
    def target_columns(self) -> list[str]:
        if self.formula is None:
            return list(self.targets)
        read = (name for target in self.formula.targets for name in columns_in(target.value))
        return list(dict.fromkeys(read))

    @property
    def only_column(self) -> Column | None:
        """The column of numbers or dates that the whole model is a curve of, if there is one."""
        is_curve = len(self.columns) == 1 and not self.labels and not self.absorbed
        return self.columns[0] if is_curve else None

    @property
    def originals(self) -> list[Original | None]:
        """For each target that is a logarithm, what it is the logarithm of."""
        if self.formula is None:
            return [None] * len(self.targets)
        return [target.original for target in self.formula.targets]

    @property
    def allows_bias(self) -> bool:
        """False for a formula with 0 + or - 1."""
        return self.formula is None or self.formula.bias

    @property
    def labels(self) -> list[Column]:
        return [column for column in self.columns if column.kind == "label"]

    @property
    def reference_levels(self) -> dict[str, str]:
        if self.formula is not None:
            return self.formula.reference_levels
        return {each.name: level_name(each.levels[0]) for each in self.labels if each.reference}

    def check_order(self, names: list[str]) -> None:
        """Arrays go by position. Where both they and the model have names, those must agree."""
        unnamed: list[list[str]] = [[], numbered("x", len(self.terms))]
        if names not in unnamed and self.terms not in unnamed and names != self.terms:
            raise InputError(
                f"The model takes the terms {listing(self.terms)}, in that order, but x has "
                f"{listing(names)}. A Table matches columns by name."
            )

    def unlearned(self) -> "Schema":
        """Without what was worked out from the rows, whose last digits depend on the processor."""
        columns = tuple(
            replace(each, shares=(), fill=None if each.fill is None else 0.0)
            for each in self.columns
        )
        formula = self.formula
        if formula is not None:
            formula = replace(formula, factors=tuple(map(unlearned, formula.factors)), means={})
        return replace(self, columns=columns, formula=formula)

    def for_model(self, bias: bool, ridge: bool) -> "Schema":
        """`ridge`, or any penalty, keeps every level. With no bias, so do the first labels."""
        if self.formula is not None:
            formula = replace(self.formula, bias=bias and self.formula.bias, every_level=ridge)
            formula.check_size(MAX_TERMS)
            return replace(self, formula=formula)
        labels = [column.name for column in self.labels]
        whole = set()  # the columns with a term for every level
        if ridge:
            whole = set(labels)
        elif not bias:
            whole = set(labels[:1])
        columns = tuple(replace(each, reference=each.name not in whole) for each in self.columns)
        check_size({column.name: len(column.terms) for column in columns})
        return replace(self, columns=columns)


def _column_from_dict(saved: dict[str, Any]) -> Column:
    return Column(**{**saved, "levels": tuple(saved["levels"]), "shares": tuple(saved["shares"])})


def numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{place}" for place in range(count)]


def check_size(terms: dict[str, int]) -> None:
    """Refuse more terms than a dense solve takes. `terms` has the count of each column."""
    total = sum(terms.values())
    if total == 0:
        raise InputError("There are no features to fit on; see --data.features and --data.drop.")
    if total > MAX_TERMS:
        widest = sorted(terms, key=lambda name: -terms[name])
        raise InputError(
            f"The columns make at least {total:,} terms, and a dense solve takes at most "
            f"{MAX_TERMS:,}. The widest: {listing((f'{n} ({terms[n]:,})' for n in widest), 5)}. "
            "Leave some out with --data.drop or --data.features, or give labels of many levels to "
            "--data.absorb."
        )


def with_fills(schema: Schema, trained_on: dict[str, Any]) -> Schema:
    """A missing number or date takes the mean of the training rows."""
    unfilled = [each.name for each in schema.columns if each.kind != "label" and each.fill is None]
    if not unfilled:
        return schema
    if schema.formula is None and "means" not in trained_on:
        raise InputError(
            "--data.missing mean needs the means of the training rows, which this state dict "
            "lacks. Load the model from its checkpoint."
        )
    if schema.formula is None:
        means = dict(zip(schema.terms, trained_on["means"], strict=True))
    else:
        means = schema.formula.means
    columns = [
        replace(each, fill=means[each.name]) if each.name in unfilled else each
        for each in schema.columns
    ]
    return replace(schema, columns=tuple(columns))


def without_fills(schema: Schema) -> Schema:
    return replace(schema, columns=tuple(replace(each, fill=None) for each in schema.columns))
