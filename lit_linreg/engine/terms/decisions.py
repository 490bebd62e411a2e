"""Deciding whether a row passes a test such as `dose <= 0.2`, and which level of `C(x)` it has.

Arithmetic is not harmed by a change in a value's last digit, but a decision is: the row goes to
another level, or out of the fit. So decisions are made here alone, on the CPU and from the cells as
the table stores them. That holds for a filter, a formula's targets and its terms alike. For the
terms, the results are kept with the encoded rows, so no device ever decides for itself.

The rules give what the same table would give as a CSV file:

- A float32 or float16 stands for the shortest decimal that rounds to it. A constant that is
  compared with such a column is first rounded in the same way.
- Whole numbers of any length are compared exactly, as long as no arithmetic is done on them.
"""

import operator
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_linreg.engine.array_types import Floats, Mask
from lit_linreg.engine.linalg.conversion import as_tensor
from lit_linreg.engine.terms.formula import UNSEEN, Formula, Levels
from lit_linreg.engine.terms.tensor_expressions import Expression, Test, evaluate, walk

# The code of a test that a missing value leaves open. True is 1, and false is 0.
UNDECIDED = -1

# Processors differ in the last digits of these functions. A level that is computed with one of them
# is therefore recognised within this relative distance.
_INEXACT_OPERATIONS = ("^", "log", "log1p", "exp", "asinh")
LEVEL_TOLERANCE = 1e-14

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": operator.eq,
}


class Columns(Protocol):
    """The cells of some rows. Every array is shaped (rows,), and a missing number is NaN."""

    @property
    def size(self) -> int:
        """The number of rows."""

    def values(self, column: str) -> Floats:
        """Return a column as float64, for arithmetic. A date is days since 1970."""

    def exact_values(self, column: str) -> NDArray[Any]:
        """Return a column as floats of its own width, or as Python numbers if it has long ids."""

    def is_missing(self, column: str) -> Mask:
        """Return which cells of a column are missing, whether it holds numbers, dates or labels."""

    def among(self, column: str, labels: Sequence[str]) -> Mask:
        """Return which rows have one of these labels."""


class Evaluator:
    """Evaluates expressions on the cells of some rows. It implements the `Cells` protocol.

    Args:
        columns: The cells.
        fills: For some columns, the value that replaces a missing number, except inside `is.na`.
        is_deciding: Whether the results are only compared or taken as levels. Narrow floats are
            then read as their shortest decimals.
    """

    device = torch.device("cpu")

    def __init__(
        self, columns: Columns, fills: Mapping[str, float] | None = None, is_deciding: bool = False
    ) -> None:
        self._columns = columns
        self._fills = fills or {}
        self._is_deciding = is_deciding
        self._numbers: dict[str, Tensor] = {}
        self._inner_tests: dict[Test, NDArray[np.int8]] = {}

    def evaluate(self, expression: Expression) -> Floats:
        """Return the value of the expression in each row, shaped (rows,)."""
        return evaluate(expression, self).expand(self._columns.size).numpy()

    def codes(self, formula: Formula) -> list[NDArray[np.signedinteger[Any]]]:
        """Return each row's code for each of the formula's computed levels, and then its tests."""
        level_codes = [self.level_codes(factor) for factor in formula.computed_levels]
        return [*level_codes, *map(self._decide, formula.tests)]

    def level_values(self, factor: Levels) -> NDArray[Any]:
        """Return the values that tell the levels of a factor such as `C(x)` apart, (rows,)."""
        return shortest_decimals(self._exact(factor.value))

    def level_codes(self, factor: Levels) -> NDArray[np.int64]:
        """Return the index of each row's level in a learned factor, or `UNSEEN`, shaped (rows,)."""
        values = self.level_values(factor)
        if factor.has_long_ids or values.dtype == object:
            code_of = factor.code_by_number
            codes = np.array([code_of.get(value, UNSEEN) for value in values.tolist()], np.int64)
        else:
            codes = _nearest_level(factor.number_array, values, factor.value)
        is_unseen = codes == UNSEEN
        if is_unseen.any():
            # Either the cells or the levels may be float32 that was widened by a plain cast.
            with np.errstate(over="ignore"):
                widened = factor.number_array.astype(np.float32).astype(np.float64)
            unseen = self.evaluate(factor.value)[is_unseen]
            found = _nearest_level(widened, unseen, factor.value)
            codes[is_unseen] = np.where(unseen == np.round(unseen), UNSEEN, found)
        return codes

    def numbers(self, column: str) -> Tensor:
        if column not in self._numbers:
            if self._is_deciding:
                values = shortest_decimals(self._columns.exact_values(column))
            else:
                values = self._columns.values(column)
            filled = self._filled(column, values.astype(np.float64, copy=False))
            self._numbers[column] = as_tensor(filled)
        return self._numbers[column]

    def truth(self, test: Test) -> Tensor:
        codes = self._inner_tests.get(test)
        if codes is None:
            codes = self._decide(test)
        if self._is_deciding:
            # The chain a < b < c holds b twice, so the work would double with each nested chain.
            self._inner_tests[test] = codes
        return truth_of(torch.from_numpy(codes))

    def _decide(self, test: Test) -> NDArray[np.int8]:
        """Return 1, 0 or `UNDECIDED` for each row."""
        operation, subject, *others = test
        if operation == "is":
            return self._columns.among(subject, others).astype(np.int8)
        if operation == "is.na":
            return self._is_missing(subject).astype(np.int8)

        sides = [self._exact(each) if isinstance(each, tuple) else each for each in test[1:]]
        arrays = [side for side in sides if isinstance(side, np.ndarray)]
        if len(arrays) > 1:
            sides = [
                shortest_decimals(side) if isinstance(side, np.ndarray) else side for side in sides
            ]
        is_true = np.zeros(self._columns.size, dtype=bool)
        # NumPy rounds a constant to the width of the array that it is compared with.
        with np.errstate(all="ignore"):
            for other in sides[1:]:
                is_true |= _COMPARISONS[operation](sides[0], other)
        codes = is_true.astype(np.int8)
        for array in arrays[:1] if operation == "in" else arrays:
            codes[array != array] = UNDECIDED  # Only NaN != NaN.
        return codes

    def _exact(self, expression: Expression) -> NDArray[Any]:
        """Return a bare column as it is stored, and any other expression as float64."""
        if isinstance(expression, tuple) and expression[0] == "column":
            column = expression[1]
            return self._filled(column, self._columns.exact_values(column))
        return self._decider.evaluate(expression)

    def _is_missing(self, expression: Expression) -> Mask:
        if isinstance(expression, tuple) and expression[0] == "column":
            return self._columns.is_missing(expression[1])
        unfilled = Evaluator(self._columns, is_deciding=True) if self._fills else self._decider
        return np.isnan(unfilled.evaluate(expression))

    def _filled(self, column: str, values: NDArray[Any]) -> NDArray[Any]:
        if column not in self._fills:
            return values
        return np.where(values != values, self._fills[column], values)  # Only NaN != NaN.

    @cached_property
    def _decider(self) -> "Evaluator":
        """The evaluator for the arithmetic inside a test or a computed level."""
        if self._is_deciding:
            return self
        return Evaluator(self._columns, self._fills, is_deciding=True)


def truth_of(codes: Tensor) -> Tensor:
    """Convert the codes of a test to float64, with NaN where it is `UNDECIDED`."""
    return codes.double().masked_fill_(codes == UNDECIDED, torch.nan)


def shortest_decimals(values: NDArray[Any]) -> NDArray[Any]:
    """Widen float32 or float16 values to the decimals that they stand for, and leave others.

    A plain cast would turn 0.1 in float32 into 0.10000000149. Whole numbers keep every digit.
    """
    if values.dtype not in (np.float32, np.float16):
        return values
    # Arrow writes float32 far more quickly than NumPy does, but writes float16 with every digit.
    text = pa.array(values if values.dtype == np.float32 else values.astype(str)).cast(pa.string())
    decimals = text.cast(pa.float64()).to_numpy()
    return np.where(values == np.round(values), values, decimals)


def _nearest_level(levels: Floats, values: Floats, expression: Expression) -> NDArray[np.int64]:
    """Return the index of each value of `expression` in the ascending `levels`, or `UNSEEN`."""
    above = np.searchsorted(levels, values).clip(max=len(levels) - 1)
    if not any(part[0] in _INEXACT_OPERATIONS for part in walk(expression)):
        return np.where(levels[above] == values, above, UNSEEN)
    below = (above - 1).clip(min=0)
    nearest = np.where(abs(levels[below] - values) < abs(levels[above] - values), below, above)
    is_near = abs(levels[nearest] - values) <= LEVEL_TOLERANCE * abs(levels[nearest])
    return np.where(is_near, nearest, UNSEEN)
