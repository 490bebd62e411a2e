"""A chunk of a table, as expressions read it.

--data.where: which rows are fitted and scored.

Refusing a row on which a formula has no value, by the cell that is to blame.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_linreg.engine.linalg.arrays import LARGEST, as_tensor
from lit_linreg.engine.tables.cells.parser import ColumnParser, Floats
from lit_linreg.engine.tables.cells.profile import Profile
from lit_linreg.engine.tables.readers.chunk import Chunk
from lit_linreg.engine.terms.expressions import Expression, columns_in, evaluate, walk
from lit_linreg.engine.terms.formula import MISSING_LEVEL
from lit_linreg.engine.terms.language.arithmetic import condition
from lit_linreg.engine.terms.language.syntax import Node
from lit_linreg.engine.terms.learn import level_hint, meaning
from lit_linreg.engine.terms.schema import MAX_TERMS
from lit_linreg.errors import InputError


class ChunkCells:
    """The `chosen` rows, or else all. A column is parsed when it is first asked for."""

    device = torch.device("cpu")

    def __init__(
        self,
        readings: Iterable[ColumnParser],
        chunk: Chunk,
        chosen: NDArray[np.int64] | None = None,
        fills: Mapping[str, float] | None = None,
    ) -> None:
        self.chunk = chunk
        self.chosen = np.arange(chunk.size) if chosen is None else chosen
        self._takes_all = chosen is None or np.array_equal(chosen, np.arange(chunk.size))
        self._readings = {each.name: each for each in readings}
        self._fills = fills or {}
        self._parsed: dict[str, Tensor] = {}

    def value(self, expression: Expression) -> Floats:
        return evaluate(expression, self).expand(len(self.chosen)).numpy()

    def numbers(self, column: str) -> Tensor:
        if column not in self._parsed:
            values = self._readings[column].values(self.chunk)
            if not self._takes_all:
                values = values[self.chosen]
            if column in self._fills:
                values = np.where(np.isnan(values), self._fills[column], values)
            self._parsed[column] = as_tensor(values)
        return self._parsed[column]

    def among(self, column: str, levels: Sequence[str]) -> Tensor:
        labels = self._readings[column].labels(self.chunk)
        wanted = set(map(meaning, levels))
        matches = np.array([meaning(name) in wanted for name in labels.names])
        return torch.from_numpy(matches[labels.places[self.chosen]])


@dataclass(frozen=True)
class Filter:
    text: str
    condition: Expression
    readings: list[ColumnParser]

    @classmethod
    def of(cls, tree: Node, readings: Mapping[str, ColumnParser]) -> "Filter":
        own = [readings[name] for name in tree.names()]
        return cls(tree.text.typed, condition(tree, {each.name: each.kind for each in own}), own)

    def verdicts(self, chunk: Chunk) -> Floats:
        """For each row: 0 if it is false, NaN if a missing value leaves it open, else true."""
        cells = ChunkCells(self.readings, chunk)
        for name in self._flags:
            values = cells.value(("column", name))
            if len(others := np.flatnonzero((values != 0) & (values != 1) & ~np.isnan(values))):
                why = f"is neither true nor false, so --data.where has to compare it: {name} > 0."
                raise chunk.refuse(name, int(others[0]), why)
        return cells.value(self.condition)

    @cached_property
    def _flags(self) -> list[str]:
        """The columns that stand by themselves for true or false."""
        logic = (part for part in walk(self.condition) if part[0] in ("and", "or", "not"))
        conditions = [self.condition, *(operand for part in logic for operand in part[1:])]
        return [each[1] for each in conditions if isinstance(each, tuple) and each[0] == "column"]


def refuse_absent_labels(
    expression: Expression, profiles: Mapping[str, Profile], flag: str
) -> None:
    """A misspelt label would pass in silence: sex != 'Male' is true of every row."""
    for _, column, *labels in (part for part in walk(expression) if part[0] == "is"):
        present = sorted(profiles[column].labels)
        known = {MISSING_LEVEL, *map(meaning, present)}
        absent = [label for label in labels if meaning(label) not in known]
        if absent and len(present) <= MAX_TERMS:  # past that, a profile no longer lists them
            raise InputError(
                f"{flag}: {column} is never '{absent[0]}'.{level_hint(absent[0], present)}"
            )


def defined_values(name: str, expression: Expression, cells: ChunkCells, filtered: bool) -> Floats:
    """Of rows that miss no value. `filtered` is whether --data.where applies to this command."""
    values = cells.value(expression)
    if not len(values) or (values.min() >= -LARGEST and values.max() <= LARGEST):  # false with NaN
        return values
    row = int(np.argmin(np.abs(values) <= LARGEST))
    fault = next(part for part in walk(expression) if not abs(cells.value(part)[row]) <= LARGEST)
    column = (columns_in(fault[-1]) or columns_in(fault) or columns_in(expression))[0]
    operand = float(cells.value(fault[-1])[row])
    what, test = _trouble(fault[0], operand)
    remedy = "Correct the cell, or empty it to leave the row without a prediction."
    if filtered:
        remedy = "Leave such rows out with --data.where"
        if test and fault[-1] == ("column", column):
            typed = column if re.fullmatch(r"[^\W\d][\w.]*", column) else f"`{column}`"
            remedy += f" '{typed} {test}'"
        remedy += ", or use log1p where there are zeros." if fault[0] == "log" else "."
    why = f"makes the formula's {name} {what}. {remedy}"
    raise cells.chunk.refuse(column, int(cells.chosen[row]), why)


def _trouble(operation: str, operand: float) -> tuple[str, str]:
    """What went wrong, and what the last operand has to be."""
    if operation == "log":
        return f"take the logarithm of {operand:g}, which is not positive", "> 0"
    if operation == "log1p":
        return f"take the logarithm of {1 + operand:g}, which is not positive", "> -1"
    if operation == "sqrt":
        return f"take the square root of {operand:g}", ">= 0"
    if operation == "/" and operand == 0:
        return "divide by zero", "!= 0"
    return f"undefined, or beyond {LARGEST:g} in size", ""
