"""Evaluating the expressions of a formula or of `--data.where` on a chunk of a table.

`engine/terms/` does the arithmetic. This module feeds it the parsed cells, and traces a result that
cannot be used back to the cell that caused it.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.linalg.conversion import LARGEST, as_tensor
from lit_linreg.engine.tables.cells.column_parser import ColumnParser
from lit_linreg.engine.tables.cells.profile import Profile
from lit_linreg.engine.tables.readers.chunk import Chunk
from lit_linreg.engine.terms.formula import MISSING_LEVEL
from lit_linreg.engine.terms.language.compile_expression import compile_condition
from lit_linreg.engine.terms.language.formula_parser import Node
from lit_linreg.engine.terms.learn_factors import canonical_label, level_hint
from lit_linreg.engine.terms.schema import MAX_TERMS
from lit_linreg.engine.terms.tensor_expressions import Expression, columns_in, evaluate, walk
from lit_linreg.errors import InputError


class ChunkCells:
    """Some rows of a chunk, on which expressions can be evaluated.

    A column is parsed when an expression first needs it.

    Args:
        parsers: The parsers of the columns that the expressions may read.
        chunk: The raw cells.
        positions: The positions of the rows in the chunk. By default, all of its rows.
        fills: For some columns, the value that replaces a missing number.
    """

    device = torch.device("cpu")

    def __init__(
        self,
        parsers: Iterable[ColumnParser],
        chunk: Chunk,
        positions: NDArray[np.int64] | None = None,
        fills: Mapping[str, float] | None = None,
    ) -> None:
        every_row = np.arange(chunk.size)
        self.chunk = chunk
        self.positions = every_row if positions is None else positions
        self._has_every_row = positions is None or np.array_equal(positions, every_row)
        self._parsers = {parser.name: parser for parser in parsers}
        self._fills = fills or {}
        self._parsed: dict[str, Tensor] = {}

    def evaluate(self, expression: Expression) -> Floats:
        """Return the value of the expression in each row, shaped (rows,)."""
        return evaluate(expression, self).expand(len(self.positions)).numpy()

    def numbers(self, column: str) -> Tensor:
        """Return a column of numbers or dates, shaped (rows,). An unfilled missing value is NaN."""
        if column not in self._parsed:
            values = self._parsers[column].values(self.chunk)
            if not self._has_every_row:
                values = values[self.positions]
            if column in self._fills:
                values = np.where(np.isnan(values), self._fills[column], values)
            self._parsed[column] = as_tensor(values)
        return self._parsed[column]

    def among(self, column: str, levels: Sequence[str]) -> Tensor:
        """Return whether each row's label is one of `levels`. The label 2 matches 2.0."""
        labels = self._parsers[column].labels(self.chunk)
        wanted = set(map(canonical_label, levels))
        matches = np.array([canonical_label(name) in wanted for name in labels.names])
        return torch.from_numpy(matches[labels.indices[self.positions]])


@dataclass(frozen=True)
class Filter:
    """The condition of `--data.where`, which selects the rows to fit and to score.

    Attributes:
        text: The condition as the user typed it.
        condition: The compiled condition.
        parsers: The parsers of the columns that the condition reads.
    """

    text: str
    condition: Expression
    parsers: list[ColumnParser]

    @classmethod
    def compile(cls, tree: Node, parsers: Mapping[str, ColumnParser]) -> Self:
        """Build the filter from its syntax tree, given the table's parsers by column name."""
        needed = [parsers[name] for name in tree.names()]
        kinds = {parser.name: parser.kind for parser in needed}
        return cls(text=tree.text.typed, condition=compile_condition(tree, kinds), parsers=needed)

    def evaluate(self, chunk: Chunk) -> Floats:
        """Return the condition's value in each row of the chunk.

        Zero means false, and NaN means that a missing value leaves the condition undecided. Any
        other value means true. A column that stands alone as a condition is refused if it holds a
        number other than 0 or 1.
        """
        cells = ChunkCells(self.parsers, chunk)
        for name in self._boolean_columns:
            values = cells.evaluate(("column", name))
            not_boolean = np.flatnonzero((values != 0) & (values != 1) & ~np.isnan(values))
            if len(not_boolean):
                why = f"is neither true nor false, so --data.where has to compare it: {name} > 0."
                raise chunk.cell_error(name, int(not_boolean[0]), why)
        return cells.evaluate(self.condition)

    @cached_property
    def _boolean_columns(self) -> list[str]:
        """The columns that are used as conditions themselves, like `sold` in `sold and age < 9`."""
        conditions = [self.condition]
        for operation, *operands in walk(self.condition):
            if operation in ("and", "or", "not"):
                conditions += operands
        return [each[1] for each in conditions if isinstance(each, tuple) and each[0] == "column"]


def refuse_absent_labels(
    expression: Expression, profiles: Mapping[str, Profile], flag: str
) -> None:
    """Refuse an expression that compares a column with a label which the column never holds.

    A misspelt label would otherwise go unnoticed: `sex != 'Male'` is true of every row if the file
    says `male`. A column with more than `MAX_TERMS` labels is not checked. `flag` is the option
    that the expression came from.
    """
    for operation, *operands in walk(expression):
        if operation != "is":
            continue
        column, *labels = operands
        present = sorted(profiles[column].labels)
        known = {MISSING_LEVEL, *map(canonical_label, present)}
        absent = [label for label in labels if canonical_label(label) not in known]
        # A profile stops collecting labels once it has more than MAX_TERMS of them.
        if absent and len(present) <= MAX_TERMS:
            raise InputError(
                f"{flag}: {column} is never '{absent[0]}'.{level_hint(absent[0], present)}"
            )


def evaluate_or_refuse(
    name: str, expression: Expression, cells: ChunkCells, *, can_filter: bool
) -> Floats:
    """Return the values of a formula's target or factor in these rows, shaped (rows,).

    The first row whose value is undefined, or beyond `LARGEST` in size, is refused. The error names
    the cell and the operation at fault, such as the logarithm of zero.

    Args:
        name: The target or factor, as the message should call it.
        expression: Its compiled expression.
        cells: The rows, in which no value may be missing.
        can_filter: Whether the command applies `--data.where`, so that the message can suggest it.
    """
    values = cells.evaluate(expression)
    if not len(values) or (values.min() >= -LARGEST and values.max() <= LARGEST):  # NaN fails this.
        return values
    row = int(np.argmin(np.abs(values) <= LARGEST))
    # Operands are walked before their operation, so this finds the innermost one that fails.
    failed = next(
        part for part in walk(expression) if not abs(cells.evaluate(part)[row]) <= LARGEST
    )
    operation = failed[0]
    operand = failed[-1]
    column = (columns_in(operand) or columns_in(failed) or columns_in(expression))[0]
    problem, requirement = _describe_failure(operation, float(cells.evaluate(operand)[row]))

    remedy = "Correct the cell, or empty it to leave the row without a prediction."
    if can_filter:
        remedy = "Leave such rows out with --data.where"
        if requirement and operand == ("column", column):
            typed = column if re.fullmatch(r"[^\W\d][\w.]*", column) else f"`{column}`"
            remedy += f" '{typed} {requirement}'"
        remedy += ", or use log1p where there are zeros." if operation == "log" else "."
    why = f"makes the formula's {name} {problem}. {remedy}"
    raise cells.chunk.cell_error(column, int(cells.positions[row]), why)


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
    return f"undefined, or beyond {LARGEST:g} in size", ""
