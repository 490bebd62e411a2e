"""A formula as it is stored: its factors, their products, and R's coding of labels in them.

Factors: what a formula's terms are products of. Each is an expression and a way to spread it
over columns. A factor is drafted from the text, and its last fields are then learned from the
training rows.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lit_linreg.engine.terms.expressions import (
    MILLISECONDS_A_DAY,
    WEEKDAYS,
    Expression,
    columns_in,
    from_json,
)
from lit_linreg.errors import InputError, Note, listing

MISSING_LEVEL = ""


def level_name(level: str) -> str:
    return "(missing)" if level == MISSING_LEVEL else level


@dataclass(frozen=True)
class Number:
    """One column: the value itself."""

    name: str
    value: Expression
    kind: Literal["number"] = "number"


@dataclass(frozen=True)
class Levels:
    """A column for each level: 1 where the value is that level, and else 0."""

    name: str
    value: Expression
    holds: str  # label, for a column of labels; else what the value is: number, date, weekday
    reference: str | None = None  # the level that the others are set against; by default the first
    levels: tuple[str, ...] = ()
    shares: tuple[float, ...] = ()  # of the training weight; an unseen level is encoded as these
    numbers: tuple[float, ...] = ()  # each level's value, ascending, unless it holds labels
    kind: Literal["levels"] = "levels"

    @property
    def column(self) -> str:
        """The column of labels, where it holds labels."""
        return columns_in(self.value)[0]

    def level_of(self, number: float) -> str:
        if self.holds == "weekday":
            return WEEKDAYS[int(number)]
        if self.holds == "date" and -719_162 <= number < 2_932_896:  # the years 1 to 9999
            since = timedelta(milliseconds=round(number * MILLISECONDS_A_DAY))
            return str(datetime(1970, 1, 1) + since).removesuffix(" 00:00:00")
        return repr(number + 0.0).removesuffix(".0")  # adding 0 turns -0 into 0


@dataclass(frozen=True)
class Polynomial:
    """R's poly: p[1] to p[degree], orthonormal over the training rows; or plain powers if `raw`.

    p[-1] = 0, p[0] = 1 / scales[0], and
    p[k + 1] = ((value - centres[k]) p[k] - scales[k] p[k - 1]) / scales[k + 1].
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
    """R's ns: a basis of the natural cubic splines, which go on straight past the outer knots.

    With i the number of knots at or below the value, and t its distance past knots[max(i - 1, 0)],
    column j is the sum over k of pieces[i][k][j] t^k.
    """

    name: str
    value: Expression
    df: int
    knots: tuple[float, ...] = ()
    pieces: tuple[tuple[tuple[float, ...], ...], ...] = ()  # (knots + 1, 4, df)
    kind: Literal["ns"] = "ns"


Factor = Number | Levels | Polynomial | Spline


def column_name(factor: Factor, place: int) -> str:
    if isinstance(factor, Number):
        return factor.name
    if isinstance(factor, Levels):
        return f"{factor.name}[{level_name(factor.levels[place])}]"
    return f"{factor.name}[{place + 1}]"


def unlearned(factor: Factor) -> Factor:
    """Without the numbers that were worked out from the training rows."""
    if isinstance(factor, Levels):
        return replace(factor, shares=())
    if isinstance(factor, Polynomial):
        return replace(factor, centres=(), scales=())
    if isinstance(factor, Spline):
        return replace(factor, knots=(), pieces=())
    return factor


def factor_from_dict(saved: dict[str, Any]) -> Factor:
    classes: dict[str, type[Factor]]
    classes = {"number": Number, "levels": Levels, "poly": Polynomial, "ns": Spline}
    return classes[saved["kind"]](**{key: from_json(value) for key, value in saved.items()})


@dataclass(frozen=True)
class Original:
    """The y of a target that is log(y + shift)."""

    name: str
    shift: float

    def undo(self, logged: Tensor, smearing: Tensor | float = 1.0) -> Tensor:
        """In y's units. For a mean, `smearing` is Duan's factor: the mean of exp(residual)."""
        return logged.exp() * smearing - self.shift


def in_own_units(
    originals: Sequence[Original | None], logs: Tensor, smearing: Tensor | None = None
) -> Tensor:
    """Each target of `logs` (..., targets) undone, or NaN where it is not a logarithm."""
    values = torch.full_like(logs, torch.nan)
    for target, original in enumerate(originals):
        if original is not None:
            factor = 1.0 if smearing is None else smearing[..., target]
            values[..., target] = original.undo(logs[..., target], factor)
    return values


@dataclass(frozen=True)
class Target:
    name: str
    value: Expression
    original: Original | None = None


class Coded(NamedTuple):
    """A factor as one product uses it."""

    factor: Factor
    without_reference: bool = False

    @property
    def places(self) -> list[int]:
        """Which of the factor's columns are used."""
        factor = self.factor
        if isinstance(factor, Number):
            return [0]
        if not isinstance(factor, Levels):
            return list(range(factor.degree if isinstance(factor, Polynomial) else factor.df))
        left_out = factor.reference if self.without_reference else None
        return [place for place, level in enumerate(factor.levels) if level != left_out]


@dataclass(frozen=True)
class Formula:
    text: str
    targets: tuple[Target, ...]
    factors: tuple[Factor, ...]
    products: tuple[tuple[str, ...], ...]  # each is the names of its factors
    bias: bool
    every_level: bool = False  # no level is a reference, as under a penalty
    means: dict[str, float] = field(default_factory=dict)  # of the columns, in the training rows

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Formula":
        parsed = {
            "targets": tuple(map(_target_from_dict, saved["targets"])),
            "factors": tuple(map(factor_from_dict, saved["factors"])),
            "products": from_json(saved["products"]),
        }
        return cls(**saved | parsed)

    @cached_property
    def coded(self) -> list[tuple[Coded, ...]]:
        """Each product, with R's rule for which labels lose their reference level.

        They lose it where the rest of the product is part of an earlier one, or is nothing: the
        earlier product, or the bias, then stands for that level. With no bias, the very first
        labels keep it in any case.
        """
        factors = {factor.name: factor for factor in self.factors}
        earlier: list[frozenset[str]] = [frozenset()]
        needs_constant = not self.bias
        found = []
        for product in self.products:
            parts = []
            for factor in (factors[name] for name in product):
                loses = isinstance(factor, Levels) and not self.every_level
                if loses:
                    rest = frozenset(product) - {factor.name}
                    loses = any(map(rest.issubset, earlier))
                if needs_constant and isinstance(factor, Levels):
                    loses = needs_constant = False
                parts.append(Coded(factor, loses))
            found.append(tuple(parts))
            earlier.append(frozenset(product))
        return found

    @cached_property
    def widths(self) -> dict[str, int]:
        """How many terms each product has. Known before they are named, as they may be billions."""
        return {
            ":".join(product): math.prod(len(part.places) for part in parts)
            for product, parts in zip(self.products, self.coded, strict=True)
        }

    @cached_property
    def recipes(self) -> list[dict[str, int]]:
        """For each term, which column of which factors it is the product of.

        Within a product, the first factor's columns change fastest, as in R.
        """
        return [
            dict(zip(product, reversed(places), strict=True))
            for product, parts in zip(self.products, self.coded, strict=True)
            for places in itertools.product(*(part.places for part in reversed(parts)))
        ]

    @cached_property
    def terms(self) -> list[str]:
        factors = {factor.name: factor for factor in self.factors}
        return [
            ":".join(column_name(factors[name], place) for name, place in recipe.items())
            for recipe in self.recipes
        ]

    @property
    def columns(self) -> list[str]:
        """Those that the terms are made from."""
        return list(dict.fromkeys(name for each in self.factors for name in columns_in(each.value)))

    @property
    def levels(self) -> dict[str, Levels]:
        """The factors that are labels, by name."""
        return {factor.name: factor for factor in self.factors if isinstance(factor, Levels)}

    def without(self, columns: Collection[str]) -> "Formula":
        """Less the products that read any of these columns."""
        kept = [each for each in self.factors if set(columns).isdisjoint(columns_in(each.value))]
        names = {factor.name for factor in kept}
        products = tuple(product for product in self.products if names.issuperset(product))
        return replace(self, factors=tuple(kept), products=products)

    def check_size(self, most: int) -> None:
        widths = self.widths
        total = sum(widths.values())
        if total == 0:
            raise InputError("--data.formula makes no terms: its labels have only one level each.")
        if total > most:
            widest = (
                f"{name} ({widths[name]:,})" for name in sorted(widths, key=lambda n: -widths[n])
            )
            raise InputError(
                f"--data.formula makes {total:,} terms, and a dense solve takes at most {most:,}. "
                f"The widest: {listing(widest, 5)}. Labels of many levels can be absorbed: "
                "put them after |, or in --data.absorb."
            )

    def notes(self) -> list[Note]:
        """Where R's rule leaves out a level that no earlier term stands for.

        In x:b + a:b it takes b for present, though x:b holds b only multiplied by a number.
        """
        earlier: list[frozenset[str]] = [frozenset()]
        labels, lacking = frozenset(self.levels), {}
        for product, parts in zip(self.products, self.coded, strict=True):
            for factor in (part.factor for part in parts if part.without_reference):
                rest = frozenset(product) - {factor.name}
                if not any(rest <= each and each - rest <= labels for each in earlier):
                    lacking[":".join(product)] = ":".join(name for name in product if name in rest)
            earlier.append(frozenset(product))
        if not lacking:
            return []
        message = (
            f"As in R, {listing(lacking)} has no term for its reference level, though nothing else "
            f"stands for it. Unless that is meant, add {listing(lacking.values())} to the formula."
        )
        return [Note("margin_missing", message)]

    @property
    def reference_levels(self) -> dict[str, str]:
        return {
            factor.name: level_name(factor.reference or MISSING_LEVEL)
            for parts in self.coded
            for factor, without_reference in parts
            if without_reference and isinstance(factor, Levels)
        }


def _target_from_dict(saved: dict[str, Any]) -> Target:
    original = saved["original"] and Original(**saved["original"])
    return Target(saved["name"], from_json(saved["value"]), original)
