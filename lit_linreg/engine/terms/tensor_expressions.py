"""Expressions such as `log(x) > 2`, held as plain values and evaluated on tensors.

An expression is a constant or a nested tuple, so a checkpoint can store it and no code is ever run:

    ("column", name)          the values of a numeric or date column
    ("is", name, *levels)     whether a column of labels has one of these levels
    (operation, *operands)    an entry of `_OPERATIONS` or `_ASSOCIATIVE`, applied to expressions

True is 1 and false is 0. A missing or undefined number is NaN, and so is a result that depends on
it. As in R, `false and NaN` is false, `true or NaN` is true, `NaN ^ 0` is 1, and `1 / 0` is
infinite. A missing label is a level of its own, so "is" never gives NaN.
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
    """Gives `evaluate` the values of the columns that an expression reads, for some rows."""

    @property
    def device(self) -> torch.device: ...

    def numbers(self, column: str) -> Tensor:
        """Return a column's values as float64, shaped (rows,). A date is days since 1970."""

    def among(self, column: str, levels: Sequence[str]) -> Tensor:
        """Return whether each row's label is one of `levels`, as booleans shaped (rows,)."""


def evaluate(expression: Expression, cells: Cells) -> Tensor:
    """Return the expression's float64 values, shaped (rows,), or a scalar if it reads no column."""
    if not isinstance(expression, tuple):
        return torch.full((), expression, dtype=torch.float64, device=cells.device)
    operation, *operands = expression
    if operation == "column":
        return cells.numbers(operands[0])
    if operation == "is":
        return cells.among(operands[0], operands[1:]).double()
    if operation == "^" and not isinstance(operands[1], tuple):
        # Given a Python number as the exponent, torch computes a square as a plain product.
        return evaluate(operands[0], cells).pow(operands[1])
    if operation in _ASSOCIATIVE:
        # Operands are evaluated one at a time, so a long sum needs no more memory than a short one.
        return reduce(_ASSOCIATIVE[operation], (evaluate(each, cells) for each in operands))
    return _OPERATIONS[operation](*(evaluate(each, cells) for each in operands))


def walk(expression: Expression) -> Iterator[tuple[Any, ...]]:
    """Yield the expression and every tuple inside it, each one after its operands."""
    if isinstance(expression, tuple):
        for operand in expression[1:]:
            yield from walk(operand)
        yield expression


def columns_in(expression: Expression) -> list[str]:
    """Return the names of the columns that the expression reads, in order and without repeats."""
    return list(dict.fromkeys(part[1] for part in walk(expression) if part[0] in ("column", "is")))


def lists_to_tuples(saved: Any) -> Any:
    """Turn nested lists, as JSON gives them, into nested tuples."""
    return tuple(map(lists_to_tuples, saved)) if isinstance(saved, list | tuple) else saved


def _log(values: Tensor) -> Tensor:
    """Return the logarithm, with NaN in place of -inf so that log(0) counts as undefined."""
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
    """Divide whole numbers that are held as floats, and round down.

    A GPU multiplies by 1 / divisor, which can leave an exact multiple just below the right answer.
    Adding a half first prevents that.
    """
    return ((values + 0.5) / divisor).floor()


def _milliseconds(days: Tensor) -> Tensor:
    """Convert days to whole milliseconds.

    The result is rounded, because a time such as 5:00 is not exact as a fraction of a day, and
    could otherwise fall in the hour before.
    """
    return (days * MILLISECONDS_A_DAY).round()


def _whole_days(days: Tensor) -> Tensor:
    return _floor_divide(_milliseconds(days), MILLISECONDS_A_DAY)


def _months(days: Tensor) -> Tensor:
    """Convert days since 1970 to whole months since January of the Gregorian year 0."""
    # Years are counted from March, so that a leap day is the last day of its year. Four centuries
    # have 146,097 days, four years have 1,461, and five months from March have 153.
    since_march = _whole_days(days) + 719_468
    centuries = _floor_divide(4 * since_march + 3, 146_097)
    in_century = since_march - _floor_divide(146_097 * centuries, 4)
    years = _floor_divide(4 * in_century + 3, 1461)
    in_year = in_century - _floor_divide(1461 * years, 4)
    return 1200 * centuries + 12 * years + _floor_divide(5 * in_year + 2, 153) + 2


# These operations take any number of operands.
_ASSOCIATIVE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "+": torch.add,
    "and": _and,
    "or": _or,
}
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
    "weekday": lambda days: (_whole_days(days) + 3) % 7,  # an index into WEEKDAYS
    "hour": lambda days: _floor_divide(_milliseconds(days), 3_600_000) % 24,
}
