"""Evaluating the expressions of a formula or of `--data.where` on a chunk of a table.

`engine/terms/` does the arithmetic. This module feeds it the parsed cells, and traces a result that
cannot be used back to the cell that caused it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Floats, Indices, Integers, Mask
from lit_linreg.engine.linalg.conversion import LARGEST
from lit_linreg.engine.tables.cells.column_parser import ColumnParser
from lit_linreg.engine.tables.cells.labels import LevelCodes
from lit_linreg.engine.tables.readers.chunk import Chunk
from lit_linreg.engine.terms.decisions import Evaluator
from lit_linreg.engine.terms.formula import Levels
from lit_linreg.engine.terms.language.formula_parser import quoted_name
from lit_linreg.engine.terms.tensor_expressions import Expression, columns_in, walk


class ChunkCells:
    """Some rows of a chunk, as their parsers read them. It implements the `Columns` protocol.

    Args:
        parsers: The parsers of the columns that the expressions may read.
        levels: The levels of each column of labels that they compare with a label.
        chunk: The raw cells.
        positions: The positions of the rows in the chunk. By default, all of its rows.
    """

    def __init__(
        self,
        parsers: Iterable[ColumnParser],
        levels: Mapping[str, LevelCodes],
        chunk: Chunk,
        positions: Indices | None = None,
    ) -> None:
        every_row = np.arange(chunk.size)
        self.chunk = chunk
        self.positions = every_row if positions is None else positions
        self._has_every_row = positions is None or np.array_equal(positions, every_row)
        self._parsers = {parser.name: parser for parser in parsers}
        self._levels = levels
        self._exact_values: dict[str, NDArray[Any]] = {}

    @property
    def size(self) -> int:
        return len(self.positions)

    def values(self, column: str) -> Floats:
        return self._own_rows(self._parsers[column].values(self.chunk))

    def exact_values(self, column: str) -> NDArray[Any]:
        if column not in self._exact_values:
            values = self._parsers[column].exact_values(self.chunk)
            self._exact_values[column] = self._own_rows(values)
        return self._exact_values[column]

    def is_missing(self, column: str) -> Mask:
        return self._own_rows(self._parsers[column].is_missing(self.chunk))

    def among(self, column: str, labels: Sequence[str]) -> Mask:
        levels = self._levels[column]
        wanted = [code for label in labels for code in levels.codes_of(label)]
        return np.isin(self.level_codes(column), wanted)

    def level_codes(self, column: str) -> NDArray[np.int32]:
        """Return the code of each row's level in a column of labels, or `UNSEEN`."""
        return self._own_rows(self._levels[column].encode(self._parsers[column].labels(self.chunk)))

    def _own_rows(self, values: NDArray[Any]) -> NDArray[Any]:
        return values if self._has_every_row else values[self.positions]


@dataclass(frozen=True)
class Filter:
    """The condition of `--data.where`, which selects the rows to fit and to score.

    Attributes:
        text: The condition as the user typed it.
        condition: The compiled condition.
        parsers: The parsers of the columns that the condition reads.
        levels: For each column that it compares with labels, the levels that matter to that.
    """

    text: str
    condition: Expression
    parsers: list[ColumnParser]
    levels: Mapping[str, LevelCodes]

    def evaluate(self, chunk: Chunk) -> Floats:
        """Return the condition's value in each row of the chunk.

        Zero means false, and NaN means that a missing value leaves the condition undecided. Any
        other value means true. A column that stands alone as a condition is refused if it holds a
        number other than 0 or 1.
        """
        evaluator = Evaluator(ChunkCells(self.parsers, self.levels, chunk))
        for name in self._boolean_columns:
            values = evaluator.evaluate(("column", name))
            not_boolean = np.flatnonzero((values != 0) & (values != 1) & ~np.isnan(values))
            if len(not_boolean):
                why = (
                    "is neither true nor false. In --data.where, compare the column with a value, "
                    f"as in {name} > 0."
                )
                raise chunk.cell_error(name, int(not_boolean[0]), why)
        return evaluator.evaluate(self.condition)

    @cached_property
    def _boolean_columns(self) -> list[str]:
        """The columns that are used as conditions themselves, like `sold` in `sold and age < 9`."""
        conditions = [self.condition]
        for operation, *operands in walk(self.condition):
            if operation in ("and", "or", "not"):
                conditions += operands
        names = [each[1] for each in conditions if isinstance(each, tuple) and each[0] == "column"]
        return list(dict.fromkeys(names))


@dataclass(frozen=True)
class Branches:
    """Tells which rows need a column that a formula reads only on some branches of `ifelse`.

    Attributes:
        columns: The names of such columns.
        expressions: The formula's targets and factors that read them.
        parsers: The parsers of the columns that those expressions read.
        levels: For each column that they compare with labels, the levels that matter to that.
    """

    columns: Sequence[str] = ()
    expressions: Sequence[Expression] = ()
    parsers: Sequence[ColumnParser] = ()
    levels: Mapping[str, LevelCodes] = field(default_factory=dict)

    def lacking(self, chunk: Chunk) -> dict[str, Mask]:
        """Return, for each of the `columns`, the rows that need its value and do not have it."""
        if not self.columns:
            return {}
        cells = ChunkCells(self.parsers, self.levels, chunk)
        evaluator = Evaluator(cells)
        every_row = np.ones(chunk.size, dtype=bool)
        needed = dict.fromkeys(self.columns, ~every_row)
        for expression in self.expressions:
            for name, rows in _rows_reading(expression, evaluator, among=every_row):
                if name in needed:
                    needed[name] = needed[name] | rows
        return {name: rows & cells.is_missing(name) for name, rows in needed.items()}


def _rows_reading(
    expression: Expression, evaluator: Evaluator, among: Mask
) -> Iterator[tuple[str, Mask]]:
    """Yield each column of an expression, with those of the rows `among` that depend on it.

    A row depends on the test of an `ifelse` only if that is undecided without the missing values.
    """
    if not isinstance(expression, tuple) or expression[0] in ("is", "is.na"):
        return
    operation, *operands = expression
    if operation == "column":
        yield operands[0], among
        return
    rows_by_operand = [among] * len(operands)
    if operation == "ifelse":
        truth = evaluator.evaluate(operands[0])
        rows_by_operand = [among & np.isnan(truth), among & (abs(truth) > 0), among & (truth == 0)]
    for operand, rows in zip(operands, rows_by_operand, strict=True):
        yield from _rows_reading(operand, evaluator, among=rows)


def factor_codes(factor: Levels, cells: ChunkCells, evaluator: Evaluator) -> Integers:
    """Return the code of each row's level in a learned factor, or `UNSEEN`, shaped (rows,)."""
    if factor.holds == "label":
        return cells.level_codes(factor.column).astype(np.int64)
    return evaluator.level_codes(factor)


def evaluate_or_refuse(
    name: str, expression: Expression, evaluator: Evaluator, cells: ChunkCells, *, can_filter: bool
) -> Floats:
    """Return the values of a formula's target or factor in these rows, shaped (rows,).

    The first row whose value is undefined, or beyond `LARGEST` in size, is refused. The error names
    the cell and the operation at fault, such as the logarithm of zero.

    Args:
        name: The target or factor, as the message should call it.
        expression: Its compiled expression.
        evaluator: The evaluator of `cells`.
        cells: The rows, in which no value that the expression needs may be missing.
        can_filter: Whether the command applies `--data.where`, so that the message can suggest it.
    """
    values = evaluator.evaluate(expression)
    if not len(values) or (values.min() >= -LARGEST and values.max() <= LARGEST):  # NaN fails this.
        return values
    row = int(np.argmin(np.abs(values) <= LARGEST))
    parts = _parts_taken(expression, evaluator, row)
    failed = next(part for part in parts if not abs(evaluator.evaluate(part)[row]) <= LARGEST)
    operation = failed[0]
    operand = failed[-1]
    column = (columns_in(operand) or columns_in(failed) or columns_in(expression))[0]
    problem, requirement = _describe_failure(operation, float(evaluator.evaluate(operand)[row]))

    remedy = "Correct the cell, or empty it to leave the row without a prediction."
    if can_filter:
        remedy = "Leave such rows out with --data.where"
        if requirement and operand == ("column", column):
            remedy += f" '{quoted_name(column)} {requirement}'"
        remedy += ", or use log1p where there are zeros." if operation == "log" else "."
    why = f"makes the formula's {name} {problem}. {remedy}"
    raise cells.chunk.cell_error(column, int(cells.positions[row]), why)


def _parts_taken(
    expression: Expression, evaluator: Evaluator, row: int
) -> Iterator[tuple[Any, ...]]:
    """Yield the parts of an expression that one row's value comes from, the innermost first."""
    if not isinstance(expression, tuple):
        return
    operation, *operands = expression
    if operation == "is.na":
        operands = []
    elif operation == "ifelse":
        test, yes, no = operands
        truth = evaluator.evaluate(test)[row]
        operands = [test if np.isnan(truth) else yes if truth else no]
    for operand in operands:
        yield from _parts_taken(operand, evaluator, row)
    yield expression


def _describe_failure(operation: str, operand: float) -> tuple[str, str]:
    """Return what went wrong in words, and the condition that the operand must meet, if known."""
    if operation == "log":
        return f"take the logarithm of {operand:g}, which is not positive", "> 0"
    if operation == "log1p":
        return f"take the logarithm of {1 + operand:g}, which is not positive", "> -1"
    if operation == "sqrt":
        return f"take the square root of {operand:g}", ">= 0"
    if operation == "/" and operand == 0:
        return "divide by zero", "!= 0"
    return f"undefined, or larger than {LARGEST:g} in absolute value", ""
