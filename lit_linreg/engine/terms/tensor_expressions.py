"""Expressions such as `log(x) > 2`, held as plain values and evaluated on tensors.

An expression is a constant or a nested tuple, so a checkpoint can store it and no code is ever run:

    ("column", name)          the values of a numeric or date column
    (operation, *operands)    an entry of `_OPERATIONS` or `_ASSOCIATIVE`, applied to expressions
    (comparison, *operands)   an entry of `COMPARISONS`, or "in" with a value and its choices
    ("is", name, *levels)     whether a column of labels has one of these levels
    ("is.na", operand)        whether a value is missing or undefined

The last three kinds are *tests*. This module does the arithmetic, and `decisions.py` the tests.

True is 1 and false is 0. A missing or undefined number is NaN, and so is a result that depends on
it. As in R, `false and NaN` is false, `true or NaN` is true, `NaN ^ 0` is 1, and `1 / 0` is
infinite. "ifelse" depends only on its condition and on the branch that is taken. A missing label
is a level of its own, so "is" never gives NaN.
"""

from collections.abc import Callable, Collection, Iterator
from functools import reduce
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

# A constant is a float, or an int if it is a whole number that a float could not hold exactly.
Expression = float | tuple[Any, ...]
Test = tuple[Any, ...]

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
TESTS = (*COMPARISONS, "in", "is", "is.na")
CALENDAR = ("year", "month", "weekday", "hour")
FORMAT_3_OPERATIONS = ("is.na", "ifelse", "asinh")  # A reader of format 2 does not know these.
WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
MILLISECONDS_A_DAY = 86_400_000
# From here on, float64 cannot hold every whole number, so neighbouring ids can round to one float.
LONG_INTEGER = 2**53


class Cells(Protocol):
    """Gives `evaluate` the columns and the results of the tests in an expression, for some rows."""

    @property
    def device(self) -> torch.device: ...

    def numbers(self, column: str) -> Tensor:
        """Return a column's values as float64, shaped (rows,). A date is days since 1970."""

    def truth(self, test: Test) -> Tensor:
        """Return the result of a test as 1, 0 or NaN, in float64 and shaped (rows,)."""


def evaluate(expression: Expression, cells: Cells) -> Tensor:
    """Return the expression's float64 values, shaped (rows,), or a scalar if it reads no column."""
    if not isinstance(expression, tuple):
        return torch.full((), float(expression), dtype=torch.float64, device=cells.device)
    operation, *operands = expression
    if operation == "column":
        return cells.numbers(operands[0])
    if operation in TESTS:
        return cells.truth(expression)
    if operation == "^" and operands[1] in (2, 3):
        # Given a Python number as the exponent, torch computes these as plain products.
        return evaluate(operands[0], cells).pow(operands[1])
    if operation in _ASSOCIATIVE:
        # Operands are evaluated one at a time, so a long sum needs no more memory than a short one.
        return reduce(_ASSOCIATIVE[operation], (evaluate(each, cells) for each in operands))
    return _OPERATIONS[operation](*(evaluate(each, cells) for each in operands))


def walk(expression: Expression, leaves: Collection[str] = ()) -> Iterator[tuple[Any, ...]]:
    """Yield the expression and every tuple inside it, each one after its operands.

    The operands of the operations in `leaves` are left out.
    """
    if not isinstance(expression, tuple):
        return
    if expression[0] not in leaves:
        for operand in expression[1:]:
            yield from walk(operand, leaves)
    yield expression


def columns_in(expression: Expression, leaves: Collection[str] = ()) -> list[str]:
    """Return the names of the columns that the expression reads, in order and without repeats.

    Columns that are read only inside the operations in `leaves` are left out.
    """
    parts = walk(expression, leaves)
    return list(dict.fromkeys(part[1] for part in parts if part[0] in ("column", "is")))


def columns_always_needed(expression: Expression) -> set[str]:
    """Return the columns without whose values no row can be used, whichever branches it takes."""
    leaves = ["is.na", "ifelse"]
    needed = set(columns_in(expression, leaves))
    for part in walk(expression, leaves):
        if part[0] == "ifelse":  # One operand of "and" or "or" can decide a test by itself.
            needed.update(columns_in(part[1], [*leaves, "and", "or"]))
    return needed


def lists_to_tuples(saved: Any) -> Any:
    """Turn nested lists, as JSON gives them, into nested tuples."""
    if not isinstance(saved, list | tuple):
        return saved
    is_flat = set(map(type, saved)).isdisjoint([list, tuple])  # There may be millions of levels.
    return tuple(saved if is_flat else map(lists_to_tuples, saved))


def _ifelse(truth: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    return torch.where(truth != 0, yes, no).masked_fill(truth.isnan(), torch.nan)


def _log(values: Tensor) -> Tensor:
    """Return the logarithm, with NaN in place of -inf so that log(0) counts as undefined."""
    return values.log().nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.nan)


def _log1p(values: Tensor) -> Tensor:
    return values.log1p().nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.nan)


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    """Raise to a power, with a result that does not depend on the row's position in the tensor.

    On a CPU, torch rounds the last few entries of a tensor differently from the rest, and NumPy
    does not.
    """
    if base.device.type != "cpu":
        return base.pow(exponent)
    with np.errstate(all="ignore"):
        return torch.as_tensor(np.power(base.numpy(), exponent.numpy()))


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
    "^": _power,
    "log": _log,
    "log1p": _log1p,
    "exp": torch.exp,
    "sqrt": torch.sqrt,
    "abs": torch.abs,
    "asinh": torch.asinh,
    "ifelse": _ifelse,
    "not": _not,
    "year": lambda days: _floor_divide(_months(days), 12),
    "month": lambda days: _months(days) % 12 + 1,
    "weekday": lambda days: (_whole_days(days) + 3) % 7,  # an index into WEEKDAYS
    "hour": lambda days: _floor_divide(_milliseconds(days), 3_600_000) % 24,
}
