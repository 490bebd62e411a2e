"""Factors: what a formula's terms are products of. Each is an expression and a way to spread it
over columns. A factor is drafted from the text, and its last fields are then learned from the
training rows.
"""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, Literal

from lit_linreg.terms.expressions import (
    MILLISECONDS_A_DAY,
    WEEKDAYS,
    Expression,
    columns_in,
    from_json,
)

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
