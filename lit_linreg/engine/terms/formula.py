"""A compiled formula: plain values that define the model's terms, and that a checkpoint stores.

The right side of a formula is a sum of *products*, and a product multiplies one or more *factors*.
`area * district` has the factors `area` and `district`, and the products `area`, `district` and
`area:district`. A factor is an expression together with a rule that expands its value into one or
more columns. A product has one term for each combination of its factors' columns. The exception is
a *cross* of several categorical factors in a wide formula: see `combinations.py`.

`language.compile_formula` makes a draft from the user's text. `tables.learn_factors` then fills in
the fields that depend on the training rows, such as levels and knots, which are empty in the draft.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.array_types import Floats, Indices
from lit_linreg.engine.linalg.rows import MAX_DENSE_TERMS
from lit_linreg.engine.terms.combinations import Combinations, digits_of
from lit_linreg.engine.terms.tensor_expressions import (
    FORMAT_3_OPERATIONS,
    MILLISECONDS_A_DAY,
    TESTS,
    WEEKDAYS,
    Expression,
    Test,
    columns_always_needed,
    columns_in,
    lists_to_tuples,
    walk,
)
from lit_linreg.engine.terms.term_names import NameRun, TermNames
from lit_linreg.errors import InputError, Note, listing

MAX_WIDE_TERMS = 10_000_000
MISSING_LEVEL = ""  # An empty cell in a column of labels is a level of its own.
UNSEEN = -1  # The code of a level or an id that is not known.
# These cells are missing in a column of numbers or dates. Among labels, only the empty one is.
MISSING_WORDS = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-", ".")

_FIELDS_SINCE_FORMAT_3 = (
    "absorbed_margins",
    "combinations",
    "indicators",
    "instrumented",
    "instruments",
)

# Python's datetime covers the years 1 to 9999. These are its limits in days since 1970.
_FIRST_DAY = -719_162
_LAST_DAY = 2_932_896


@dataclass(frozen=True)
class Formula:
    """The targets and the terms of a model.

    Attributes:
        text: The formula as the user typed it.
        targets: The quantities on the left side.
        factors: Each distinct factor on the right side.
        products: The names of each product's factors. The products are in the order of the terms.
        bias: Whether the model has a bias (an intercept).
        every_level: Whether every level has a term, with no reference level, as under a penalty.
            The `indicators` still drop theirs.
        means: The weighted training mean of each numeric or date column on the right side, by name.
        absorbed_margins: Parts of products that the fixed effects stand for, as the effects of
            `unit` stand for `treat` in `treat:C(year, 2003) | unit`. Each counts as an earlier
            product, so the rest of its product drops a reference level.
        combinations: For each of the `crosses`, the combinations that the training rows have. They
            are learned only if the formula is wide with `every_level`, and are used only then.
        indicators: The calls of fixest's `i`, which say for themselves which levels have terms.
        instrumented: Those of the `products` that are instrumented. They follow the controls.
        instruments: Those of the `products` that are instruments. They come last, and only while a
            table is read for a fit: see `without_instruments`.
    """

    text: str
    targets: tuple["Target", ...]
    factors: tuple["Factor", ...]
    products: tuple[tuple[str, ...], ...]
    bias: bool
    every_level: bool = False
    means: dict[str, float] = field(default_factory=dict)
    absorbed_margins: tuple[tuple[str, ...], ...] = ()
    combinations: dict[str, Combinations] = field(default_factory=dict)
    indicators: tuple["Indicators", ...] = ()
    instrumented: tuple[tuple[str, ...], ...] = ()
    instruments: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Formula":
        """Rebuild a formula from the result of `to_dict`, which may have been JSON."""
        combinations = saved.get("combinations", {})
        parsed = {
            "targets": tuple(map(_target_from_dict, saved["targets"])),
            "factors": tuple(map(_factor_from_dict, saved["factors"])),
            "products": lists_to_tuples(saved["products"]),
            "absorbed_margins": lists_to_tuples(saved.get("absorbed_margins", ())),
            "instrumented": lists_to_tuples(saved.get("instrumented", ())),
            "instruments": lists_to_tuples(saved.get("instruments", ())),
            "indicators": tuple(map(_indicators_from_dict, saved.get("indicators", ()))),
            "combinations": {
                name: Combinations.from_text(text) for name, text in combinations.items()
            },
        }
        return cls(**saved | parsed)

    def to_dict(self) -> dict[str, Any]:
        """Return the formula as plain values."""
        saved = fields_of(self) | {
            "targets": tuple(map(asdict, self.targets)),
            "factors": tuple(map(fields_of, self.factors)),
            "combinations": {name: each.to_text() for name, each in self.combinations.items()},
            "indicators": tuple(map(asdict, self.indicators)),
        }
        for name in _FIELDS_SINCE_FORMAT_3:
            if not saved[name]:
                del saved[name]
        return saved

    @cached_property
    def width(self) -> int:
        """The number of terms."""
        return sum(self.widths.values())

    @cached_property
    def is_wide(self) -> bool:
        """Whether there are too many terms for a fit to keep a (terms, terms) matrix.

        This counts every combination of a cross, whether or not the training rows have it.
        """
        return sum(self.full_widths.values()) > MAX_DENSE_TERMS

    @cached_property
    def terms(self) -> Sequence[str]:
        """The name of each term, such as `area:district[North]`. It is a list unless `is_wide`."""
        names = TermNames([NameRun(each.width, each.names_of) for each in self.product_terms])
        return names if self.is_wide else list(names)

    @cached_property
    def recipes(self) -> list[dict[str, int]]:
        """For each term, the columns that it multiplies, as {factor's name: column's index}."""
        return [
            dict(zip(product, indices, strict=True))
            for product in self.product_indices
            for indices in zip(*(columns.tolist() for columns in product.values()), strict=True)
        ]

    @property
    def product_indices(self) -> list[dict[str, Tensor]]:
        """The `recipes` as arrays: for each product and factor, each term's column (terms,)."""
        products = (each.columns_of(range(each.width)) for each in self.product_terms)
        return [{name: torch.from_numpy(each[name]) for name in each} for each in products]

    @cached_property
    def widths(self) -> dict[str, int]:
        """The number of terms in each product, by the product's name."""
        if not self.combinations:
            return self.full_widths
        return {
            ":".join(product): terms.width
            for product, terms in zip(self.products, self.product_terms, strict=True)
        }

    @cached_property
    def full_widths(self) -> dict[str, int]:
        """What the `widths` would be if every combination of a cross had a term.

        The terms are counted without being listed, because a careless formula can make billions.
        """
        return {
            ":".join(product): math.prod(len(each.column_indices) for each in coded)
            for product, coded in zip(self.products, self.coded_products, strict=True)
        }

    @cached_property
    def product_terms(self) -> list["ProductTerms"]:
        """The terms of each product."""
        combinations = self.combinations if self.every_level else {}
        return [
            ProductTerms(coded, combinations.get(_joined_names(_categorical(coded))))
            for coded in self.coded_products
        ]

    @property
    def crosses(self) -> dict[str, list["Levels"]]:
        """The categorical factors of each product that has several, by a name such as `ad:site`."""
        categorical = map(_categorical, self.coded_products)
        return {_joined_names(factors): factors for factors in categorical if len(factors) > 1}

    @cached_property
    def coded_products(self) -> list[tuple["CodedFactor", ...]]:
        """The factors of each product, each marked with whether it drops its reference level.

        This is R's rule for treatment contrasts. A categorical factor drops its reference level if
        the rest of the product is empty or is part of an earlier product, because the bias or that
        product then stands for the level. With no bias, the first categorical factor of the formula
        keeps every level in any case. With `every_level`, no factor drops one. None of this applies
        to the levels of `indicators`. Instruments are coded as in the first stage, which has no
        instrumented terms.
        """
        if not self.instruments:
            return self._coded(self.products)
        first_stage = [each for each in self.products if each not in self.instrumented]
        count = len(self.instruments)
        return self._coded(self.products[:-count]) + self._coded(first_stage)[-count:]

    def _coded(self, products: Sequence[tuple[str, ...]]) -> list[tuple["CodedFactor", ...]]:
        factors = {factor.name: factor for factor in self.factors}
        earlier: list[frozenset[Hashable]] = [frozenset(), *map(frozenset, self.absorbed_margins)]
        needs_constant = not self.bias
        coded_products = []
        for product in products:
            parts = self._parts_of(product)
            calls = {each.factors[-1]: each for each in self._indicators_of(product)}
            coded = []
            for name in product:
                factor = factors[name]
                if name in calls:
                    drops_reference = calls[name].drops_reference
                elif not isinstance(factor, Levels) or self.every_level:
                    drops_reference = False
                elif needs_constant:
                    drops_reference = False
                    needs_constant = False
                else:
                    rest = parts - {name}
                    drops_reference = any(rest <= each for each in earlier)
                coded.append(CodedFactor(factor, drops_reference))
            coded_products.append(tuple(coded))
            earlier.append(parts)
        return coded_products

    def _indicators_of(self, product: tuple[str, ...]) -> list["Indicators"]:
        return [each for each in self.indicators if each.product == product]

    def _parts_of(self, product: tuple[str, ...]) -> frozenset[Hashable]:
        """Return a product as R's rule sees it: its factors, with a call of `i` counted as one."""
        calls = self._indicators_of(product)
        names = set(product).difference(*(each.factors for each in calls))
        return frozenset([*names, *((each.factors, each.drops_reference) for each in calls)])

    @property
    def columns(self) -> list[str]:
        """The names of the table's columns that the right side reads."""
        return list(dict.fromkeys(name for each in self.factors for name in columns_in(each.value)))

    @property
    def levels(self) -> dict[str, "Levels"]:
        """The categorical factors, by name."""
        return {factor.name: factor for factor in self.factors if isinstance(factor, Levels)}

    @cached_property
    def computed_levels(self) -> list["Levels"]:
        """The factors whose levels are computed from numbers or dates, such as `C(year)`."""
        return [factor for factor in self.levels.values() if factor.holds != "label"]

    @cached_property
    def tests(self) -> list[Test]:
        """The outermost tests in the numeric factors, such as the one in `I(x * (age > 40))`."""
        values = [factor.value for factor in self.factors if not isinstance(factor, Levels)]
        parts = [part for value in values for part in walk(value, leaves=TESTS)]
        return list(dict.fromkeys(part for part in parts if part[0] in TESTS))

    @property
    def expressions(self) -> list[Expression]:
        """The expression of each target and of each factor."""
        return [*(each.value for each in self.targets), *(each.value for each in self.factors)]

    @cached_property
    def optional_columns(self) -> set[str]:
        """The columns that only `is.na` reads, so that a row can be used without their values."""
        read = {name for each in self.expressions for name in columns_in(each)}
        needed = {name for each in self.expressions for name in columns_in(each, leaves=["is.na"])}
        return read - needed

    @cached_property
    def conditional_columns(self) -> set[str]:
        """The columns that only some rows need, depending on the branch of `ifelse` they take."""
        read = {name for each in self.expressions for name in columns_in(each, leaves=["is.na"])}
        return read.difference(*map(columns_always_needed, self.expressions))

    def may_lack(self, column: str) -> bool:
        """Return whether a row can be used without this column's value, at least on some branch."""
        return column in self.optional_columns or column in self.conditional_columns

    @property
    def needs_format_3(self) -> bool:
        """Whether the formula has an operation or a long whole number that format 2 lacks."""
        parts = [part for each in self.expressions for part in walk(each)]
        numbers = [operand for part in parts for operand in part[1:]]
        has_long_number = any(isinstance(number, int) for number in numbers)
        has_long_ids = any(factor.has_long_ids for factor in self.computed_levels)
        has_new_operation = any(part[0] in FORMAT_3_OPERATIONS for part in parts)
        return has_long_number or has_long_ids or has_new_operation

    @property
    def reference_levels(self) -> dict[str, str]:
        """The reference level of each categorical factor that drops it in some product."""
        return {
            factor.name: level_name(factor.reference or MISSING_LEVEL)
            for coded in self.coded_products
            for factor, drops_reference in coded
            if drops_reference and isinstance(factor, Levels)
        }

    def without(self, columns: Collection[str]) -> "Formula":
        """Return a copy without the factors and products that read any of these columns."""
        kept = [each for each in self.factors if set(columns).isdisjoint(columns_in(each.value))]
        names = {factor.name for factor in kept}
        products = tuple(product for product in self.products if names.issuperset(product))
        return replace(self, factors=tuple(kept), products=products)

    def without_instruments(self) -> "Formula":
        """Return the model's own formula, whose terms are the controls and the instrumented."""
        products = tuple(each for each in self.products if each not in self.instruments)
        names = {name for product in products for name in product}
        factors = tuple(factor for factor in self.factors if factor.name in names)
        return replace(self, factors=factors, products=products, instruments=())

    def check_size(self, allows_wide: bool) -> None:
        """Raise InputError if the formula's products make no terms, or too many.

        The limit is `MAX_WIDE_TERMS` if the objective `allows_wide`, or else `MAX_DENSE_TERMS`.
        """
        if self.products and self.width == 0:
            raise InputError(
                "--data.formula makes no terms: each of its columns of labels has only one level."
            )
        if self.is_wide and not allows_wide:
            raise InputError(
                f"--data.formula makes {sum(self.full_widths.values()):,} terms, but an ordinary "
                f"(dense) fit allows at most {MAX_DENSE_TERMS:,}. The most terms come from "
                f"{list_widest(self.full_widths)}. To fit them all, use --model.ridge auto, with "
                "the squared loss and no lasso. Or absorb columns with many levels: put them after "
                "|, or in --data.absorb."
            )
        for call in self.indicators if self.is_wide else ():
            if call.drops_reference and len(self.levels.keys() & call.product) > 1:
                raise InputError(
                    f"--data.formula makes over {MAX_DENSE_TERMS:,} terms, and such a fit cannot "
                    f"leave a reference level out of the interaction {':'.join(call.product)}. "
                    "Remove ref= from its i(...)."
                )
        if self.width > MAX_WIDE_TERMS:
            raise InputError(
                f"--data.formula makes at least {self.width:,} terms, but a fit allows at most "
                f"{MAX_WIDE_TERMS:,}. The most terms come from {list_widest(self.widths)}."
            )

    def notes(self) -> list[Note]:
        """Return a note if R's rule drops a reference level that no earlier term stands for.

        With a number x and labels a and b, `x:b + a:b` is an example. R drops the reference level
        of a because b is part of `x:b`, although `x:b` holds b only multiplied by a number.
        """
        categorical = frozenset(self.levels)
        earlier: list[frozenset[Hashable]] = [frozenset(), *map(frozenset, self.absorbed_margins)]
        missing_margins = {}
        for product, coded in zip(self.products, self.coded_products, strict=True):
            parts = self._parts_of(product)
            dropping = [each.factor.name for each in coded if each.drops_reference]
            for factor in (name for name in dropping if name in parts):
                rest = parts - {factor}
                if not any(rest <= each and each - rest <= categorical for each in earlier):
                    margin = ":".join(name for name in product if name != factor)
                    missing_margins[":".join(product)] = margin
            earlier.append(parts)
        if not missing_margins:
            return []
        message = (
            f"The formula may be missing a term: as in R, {listing(missing_margins)} has no term "
            "for its reference level, and no other term represents that level. Unless you intend "
            f"this, add {listing(missing_margins.values())} to the formula."
        )
        return [Note("margin_missing", message)]


@dataclass(frozen=True)
class Indicators:
    """A call of fixest's `i` within one product, such as `i(year, treat, ref=2003)`.

    Attributes:
        product: The names of all the product's factors.
        factors: Those that the call stands for: its number, if it has one, and then its levels.
        drops_reference: Whether the call names a reference level. If so, that level has no term in
            this product, whatever the rest of the model. If not, every level has one.
    """

    product: tuple[str, ...]
    factors: tuple[str, ...]
    drops_reference: bool


@dataclass(frozen=True)
class Number:
    """A numeric factor. It has one column, which is the value of its expression."""

    name: str
    value: Expression
    kind: Literal["number"] = "number"


@dataclass(frozen=True)
class Levels:
    """A categorical factor. It has a dummy column for each level: 1 in that level's rows, else 0.

    Attributes:
        name: The name that the factor's terms start with.
        value: The expression whose distinct values are the levels.
        holds: "label" if `value` is a column of labels. Otherwise it is the type of the computed
            value: "number", "date" or "weekday".
        reference: The level that the others are compared with. By default it is the first.
        levels: The names of the levels in the training rows.
        shares: Each level's fraction of the training rows, by sample weight. A level that those
            rows lack is encoded as these fractions, so it is predicted at the average effect.
        numbers: The value of each level, ascending. It is empty for a column of labels. A whole
            number that a float could not hold exactly is an int.
    """

    name: str
    value: Expression
    holds: str
    reference: str | None = None
    levels: tuple[str, ...] = ()
    shares: tuple[float, ...] = ()
    numbers: tuple[float, ...] = ()
    kind: Literal["levels"] = "levels"

    @property
    def column(self) -> str:
        """The name of the column of labels, or of the first column that a computed value reads."""
        return columns_in(self.value)[0]

    @cached_property
    def number_array(self) -> Floats:
        """The `numbers` as float64, which is exact unless `has_long_ids`."""
        return np.array(self.numbers, np.float64)

    @cached_property
    def has_long_ids(self) -> bool:
        """Whether one of the `numbers` is a whole number that a float could not hold exactly."""
        return int in set(map(type, self.numbers))

    @cached_property
    def code_by_number(self) -> dict[float, int]:
        """The index of each of the `numbers`."""
        return {number: code for code, number in enumerate(self.numbers)}

    def level_of(self, number: float) -> str:
        """Return the name of the level that has this value, such as "6", "Mon" or "2024-01-31"."""
        if self.holds == "weekday":
            return WEEKDAYS[int(number)]
        if self.holds == "date" and _FIRST_DAY <= number < _LAST_DAY:
            since_1970 = timedelta(milliseconds=round(number * MILLISECONDS_A_DAY))
            return str(datetime(1970, 1, 1) + since_1970).removesuffix(" 00:00:00")
        return repr(number + 0).removesuffix(".0")  # Adding 0 turns -0.0 into 0.0.


@dataclass(frozen=True)
class Polynomial:
    """A factor like R's `poly`, whose columns are polynomials of degree 1 to `degree` in a value.

    If `raw` is true, they are plain powers. Otherwise they are orthonormal over the training rows,
    and follow from a three-term recurrence that starts with p[-1] = 0 and p[0] = 1 / scales[0]:

        p[k + 1] = ((value - centres[k]) p[k] - scales[k] p[k - 1]) / scales[k + 1]
    """

    name: str
    value: Expression
    degree: int
    raw: bool = False
    centres: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    kind: Literal["poly"] = "poly"


@dataclass(frozen=True)
class Spline:
    """A factor like R's `ns`, whose `df` columns are a basis of natural cubic splines.

    Each column is a cubic between two knots, and a straight line beyond the outer knots. Let i be
    the number of knots at or below the value, and t = value - knots[max(i - 1, 0)]. Column j is
    then the sum over k of pieces[i][k][j] t^k.
    """

    name: str
    value: Expression
    df: int
    knots: tuple[float, ...] = ()
    pieces: tuple[tuple[tuple[float, ...], ...], ...] = ()  # (knots + 1, 4, df)
    kind: Literal["ns"] = "ns"


@dataclass(frozen=True)
class Vector:
    """A factor whose `width` columns are the entries of one wide array or column of vectors.

    `entry_name` is the pattern of their names, in which the last {} stands for the index.
    """

    name: str
    value: Expression
    width: int
    entry_name: str
    kind: Literal["vector"] = "vector"


Factor = Number | Levels | Polynomial | Spline | Vector


class CodedFactor(NamedTuple):
    """A factor within one product, and whether that product drops the factor's reference level."""

    factor: Factor
    drops_reference: bool = False

    @property
    def column_indices(self) -> Sequence[int]:
        """The indices of the factor's columns that the product uses."""
        factor = self.factor
        if isinstance(factor, Number):
            return [0]
        if isinstance(factor, Vector):
            return range(factor.width)
        if isinstance(factor, Polynomial):
            return list(range(factor.degree))
        if isinstance(factor, Spline):
            return list(range(factor.df))
        if not self.drops_reference:
            return range(len(factor.levels))
        return [index for index, level in enumerate(factor.levels) if level != factor.reference]


class ProductTerms:
    """The terms of one product. Its first factor's columns change fastest among them, as in R.

    Given `combinations`, the categorical factors count as one factor, which stands in the place of
    the first of them and has a column for each combination.

    Attributes:
        factors: The product's factors.
        categorical: Those of them that are categorical.
        combinations: The combinations of their levels that have terms, or None if all do.
        dropped_level: The index of the reference level that a lone categorical factor drops, or
            None if there is no such level.
        width: The number of terms.
    """

    def __init__(self, coded: Sequence[CodedFactor], combinations: Combinations | None) -> None:
        self.factors = [each.factor for each in coded]
        self.categorical = _categorical(coded)
        self.combinations = combinations
        self.dropped_level: int | None = None
        if len(self.categorical) == 1 and any(each.drops_reference for each in coded):
            (factor,) = self.categorical
            if factor.levels:  # A draft has none.
                self.dropped_level = factor.levels.index(factor.reference)
        # The digits of a term's index select one entry along each of these axes.
        self._axes = {each.factor.name: each.column_indices for each in coded}
        if combinations is not None:
            self._axes[self.categorical[0].name] = range(len(combinations))
            for factor in self.categorical[1:]:
                del self._axes[factor.name]
        self._lengths = list(map(len, self._axes.values()))
        self.width = math.prod(self._lengths)

    @property
    def level_counts(self) -> list[int]:
        """The number of levels in each categorical factor."""
        return [len(factor.levels) for factor in self.categorical]

    def columns_of(self, terms: range) -> dict[str, Indices]:
        """Return, by each factor's name, the index (terms,) of its column in each of some terms."""
        places = digits_of(np.arange(terms.start, terms.stop), self._lengths)
        columns = {
            name: place if isinstance(indices, range) else np.array(indices, np.int64)[place]
            for (name, indices), place in zip(self._axes.items(), places, strict=True)
        }
        if self.combinations is not None:
            names = [factor.name for factor in self.categorical]
            keys = self.combinations.keys[columns[names[0]]]
            columns.update(zip(names, digits_of(keys, self.level_counts), strict=True))
        return {factor.name: columns[factor.name] for factor in self.factors}

    def names_of(self, terms: range) -> list[str]:
        """Return the names of some terms, given their indices within the product."""
        if len(self.factors) == 1:  # A table of thousands of plain columns needs no arrays.
            (factor,) = self.factors
            indices = self._axes[factor.name][terms.start : terms.stop]
            return [_column_name(factor, index) for index in indices]
        by_factor = [
            [_column_name(factor, index) for index in columns.tolist()]
            for factor, columns in zip(self.factors, self.columns_of(terms).values(), strict=True)
        ]
        return list(map(":".join, zip(*by_factor, strict=True)))


def fields_of(record: Any) -> dict[str, Any]:
    """Return a dataclass's fields by name. `asdict` would copy each of millions of levels."""
    return {each.name: getattr(record, each.name) for each in fields(record)}


def level_name(level: str) -> str:
    """Return a level as it is shown to the user, with "(missing)" for the level of empty cells."""
    return "(missing)" if level == MISSING_LEVEL else level


def without_learned_numbers(factor: Factor) -> Factor:
    """Return the factor without its polynomial recurrence or spline basis, or with bare levels.

    Of levels, only their number remains.
    """
    if isinstance(factor, Levels):
        return replace(
            factor, levels=("",) * len(factor.levels), shares=(), numbers=(), reference=""
        )
    if isinstance(factor, Polynomial):
        return replace(factor, centres=(), scales=())
    if isinstance(factor, Spline):
        return replace(factor, knots=(), pieces=())
    return factor


@dataclass(frozen=True)
class Target:
    """One quantity on a formula's left side. `original` is set if the quantity is a logarithm."""

    name: str
    value: Expression
    original: "Original | None" = None


@dataclass(frozen=True)
class Original:
    """The quantity y behind a target that is log(y + shift). It converts predictions back to y."""

    name: str
    shift: float

    def undo(self, logged: Tensor, smearing: Tensor | float = 1.0) -> Tensor:
        """Convert values of log(y + shift) to values of y.

        To predict the mean of y, pass Duan's smearing factor, which is the mean of exp(residual).
        """
        return logged.exp() * smearing - self.shift


def in_original_units(
    originals: Sequence[Original | None], logs: Tensor, smearing: Tensor | None = None
) -> Tensor:
    """Convert each logarithmic target in `logs` (..., targets) back to its original units.

    A target that is not a logarithm, and so has None in `originals`, becomes NaN. `smearing`
    (..., targets) holds Duan's smearing factors; see `Original.undo`.
    """
    values = torch.full_like(logs, torch.nan)
    for target, original in enumerate(originals):
        if original is not None:
            factor = 1.0 if smearing is None else smearing[..., target]
            values[..., target] = original.undo(logs[..., target], factor)
    return values


def _categorical(product: Sequence[CodedFactor]) -> list[Levels]:
    return [each.factor for each in product if isinstance(each.factor, Levels)]


def _joined_names(factors: Sequence[Factor]) -> str:
    return ":".join(factor.name for factor in factors)


def _column_name(factor: Factor, index: int) -> str:
    if isinstance(factor, Number):
        return factor.name
    if isinstance(factor, Vector):
        before, _, after = factor.entry_name.rpartition("{}")
        return f"{before}{index}{after}"
    if isinstance(factor, Levels):
        return f"{factor.name}[{level_name(factor.levels[index])}]"
    return f"{factor.name}[{index + 1}]"


def _factor_from_dict(saved: dict[str, Any]) -> Factor:
    classes: dict[str, type[Factor]]
    classes = {
        "number": Number,
        "levels": Levels,
        "poly": Polynomial,
        "ns": Spline,
        "vector": Vector,
    }
    return classes[saved["kind"]](**{key: lists_to_tuples(value) for key, value in saved.items()})


def _indicators_from_dict(saved: dict[str, Any]) -> Indicators:
    return Indicators(**{key: lists_to_tuples(value) for key, value in saved.items()})


def _target_from_dict(saved: dict[str, Any]) -> Target:
    original = Original(**saved["original"]) if saved["original"] else None
    return Target(saved["name"], lists_to_tuples(saved["value"]), original)


def list_widest(widths: dict[str, int]) -> str:
    """List the names that make the most terms, with their counts: `town (900), month (11)`."""
    widest_first = sorted(widths, key=lambda name: -widths[name])
    return listing((f"{name} ({widths[name]:,})" for name in widest_first), 5)
