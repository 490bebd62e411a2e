"""Expressions as plain values, and their value on a batch of rows.

An expression is a number or a tuple: ("column", name), ("is", name, *levels) for a column of
labels, or one of `_OPERATIONS` followed by its operands. True is 1 and false is 0. What is missing
or undefined is NaN, and so is all that depends on it, but false and NaN is false, as in R and SQL.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, Protocol

import torch
from torch import Tensor

Expression = float | tuple[Any, ...]
CALENDAR = ("year", "month", "weekday", "hour")
WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
MILLISECONDS_A_DAY = 86_400_000


class Cells(Protocol):
    """Some rows of the columns that an expression reads."""

    @property
    def device(self) -> torch.device: ...

    def numbers(self, column: str) -> Tensor:
        """(rows,) float64. A date is days since 1970."""

    def among(self, column: str, levels: Sequence[str]) -> Tensor:
        """(rows,) bool: whether the label is one of these."""


def evaluate(expression: Expression, cells: Cells) -> Tensor:
    """(rows,) float64, or a scalar if it reads no column."""
    if not isinstance(expression, tuple):
        return torch.full((), expression, dtype=torch.float64, device=cells.device)
    operation, *operands = expression
    if operation == "column":
        return cells.numbers(operands[0])
    if operation == "is":
        return cells.among(operands[0], operands[1:]).double()
    if operation == "^" and not isinstance(operands[1], tuple):  # squares are then mere products
        return evaluate(operands[0], cells).pow(operands[1])
    if operation in _SERIES:  # one operand at a time, however many there are
        return reduce(_SERIES[operation], (evaluate(each, cells) for each in operands))
    return _OPERATIONS[operation](*(evaluate(each, cells) for each in operands))


def walk(expression: Expression) -> Iterator[tuple[Any, ...]]:
    """Every operation in it, each after its operands."""
    if isinstance(expression, tuple):
        for operand in expression[1:]:
            yield from walk(operand)
        yield expression


def columns_in(expression: Expression) -> list[str]:
    return list(dict.fromkeys(part[1] for part in walk(expression) if part[0] in ("column", "is")))


def from_json(saved: Any) -> Any:
    """With tuples again where JSON had lists."""
    return tuple(map(from_json, saved)) if isinstance(saved, list | tuple) else saved


def _log(values: Tensor) -> Tensor:
    return values.log().nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.nan)


def _log1p(values: Tensor) -> Tensor:
    return values.log1p().nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.nan)


def _compare(test: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor) -> Tensor:
    return test(left, right).double().masked_fill(left.isnan() | right.isnan(), torch.nan)


def _in(values: Tensor, *choices: Tensor) -> Tensor:
    found = reduce(torch.logical_or, (values == choice for choice in choices))
    return found.double().masked_fill(values.isnan(), torch.nan)


def _not(values: Tensor) -> Tensor:
    return (values == 0).double().masked_fill(values.isnan(), torch.nan)


def _and(left: Tensor, right: Tensor) -> Tensor:
    false = (left == 0) | (right == 0)
    return (~false).double().masked_fill(~false & (left.isnan() | right.isnan()), torch.nan)


def _or(left: Tensor, right: Tensor) -> Tensor:
    return _not(_and(_not(left), _not(right)))


def _floor_divide(values: Tensor, divisor: int) -> Tensor:
    """Of whole numbers. The half keeps a GPU, which multiplies by 1 / divisor, off the edges."""
    return ((values + 0.5) / divisor).floor()


def _milliseconds(days: Tensor) -> Tensor:
    """Rounded, since five o'clock as a fraction of a day can fall a hair short of it."""
    return (days * MILLISECONDS_A_DAY).round()


def _whole_days(days: Tensor) -> Tensor:
    return _floor_divide(_milliseconds(days), MILLISECONDS_A_DAY)


def _months(days: Tensor) -> Tensor:
    """Whole months since January of the year 0, in the Gregorian calendar."""
    since_march = _whole_days(days) + 719_468  # counted from March, a leap day ends its year
    centuries = _floor_divide(4 * since_march + 3, 146_097)
    in_century = since_march - _floor_divide(146_097 * centuries, 4)
    years = _floor_divide(4 * in_century + 3, 1461)
    in_year = in_century - _floor_divide(1461 * years, 4)
    return 1200 * centuries + 12 * years + _floor_divide(5 * in_year + 2, 153) + 2


_SERIES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"+": torch.add, "and": _and, "or": _or}
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "-": torch.neg,
    "*": torch.mul,
    "/": torch.div,
    "^": torch.pow,
    "log": _log,
    "log1p": _log1p,
    "exp": torch.exp,
    "sqrt": torch.sqrt,
    "abs": torch.abs,
    "==": partial(_compare, torch.eq),
    "!=": partial(_compare, torch.ne),
    "<": partial(_compare, torch.lt),
    "<=": partial(_compare, torch.le),
    ">": partial(_compare, torch.gt),
    ">=": partial(_compare, torch.ge),
    "in": _in,
    "not": _not,
    "year": lambda days: _floor_divide(_months(days), 12),
    "month": lambda days: _months(days) % 12 + 1,
    "weekday": lambda days: (_whole_days(days) + 3) % 7,  # a place in WEEKDAYS
    "hour": lambda days: _floor_divide(_milliseconds(days), 3_600_000) % 24,
}
