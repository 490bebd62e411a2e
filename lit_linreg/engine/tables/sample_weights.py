"""The sample weights of a table: a column, an expression of its columns, or values beside a frame.

A column is the simplest expression, so `SampleWeight` serves for both. Values that are given beside
a frame are added to it as one more column.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from torch import Tensor

from lit_linreg.engine.array_types import Floats, Mask
from lit_linreg.engine.linalg.conversion import LARGEST
from lit_linreg.engine.locations import is_path
from lit_linreg.engine.tables.cells.column_parser import ColumnParser
from lit_linreg.engine.tables.cells.labels import LevelCodes
from lit_linreg.engine.tables.chunk_expressions import ChunkCells
from lit_linreg.engine.tables.readers.arrow import as_frame, to_arrow
from lit_linreg.engine.tables.readers.chunk import Chunk
from lit_linreg.engine.tables.readers.header import name_key
from lit_linreg.engine.terms.decisions import Evaluator
from lit_linreg.engine.terms.tensor_expressions import Expression
from lit_linreg.errors import InputError

# The name of the column that holds the values which are given beside a frame.
ADDED_COLUMN = "sample_weight"


@dataclass(frozen=True, kw_only=True)
class SampleWeight:
    """How to find the weight of each row.

    Attributes:
        name: The name of the column, or the expression as the user typed it.
        parsers: The parsers of the columns that are read.
        expression: The compiled expression, or None if the weights are a column as it stands.
        levels: For each column that the expression compares with labels, the levels that matter.
    """

    name: str
    parsers: list[ColumnParser]
    expression: Expression | None = None
    levels: Mapping[str, LevelCodes] = field(default_factory=dict)

    @classmethod
    def of_column(cls, parser: ColumnParser) -> Self:
        """Return the weights that a column of numbers holds."""
        return cls(name=parser.name, parsers=[parser])

    @property
    def is_computed(self) -> bool:
        """Whether the weights come from an expression."""
        return self.expression is not None

    def values(self, chunk: Chunk) -> Floats:
        """Return the weight of each of the chunk's rows, shaped (rows,), with NaN where missing."""
        if self.expression is None:
            return self.parsers[0].values(chunk)
        return Evaluator(ChunkCells(self.parsers, self.levels, chunk)).evaluate(self.expression)

    def usable_values(self, chunk: Chunk) -> Floats:
        """Return the `values`, with NaN for any that is negative, huge or infinite."""
        values = self.values(chunk)
        return np.where((values >= 0) & (values <= LARGEST), values, np.nan)

    def refuse_unusable(self, chunk: Chunk, selected: Mask) -> None:
        """Refuse the first selected row whose weight is unusable, unless a missing value is why."""
        values = self.values(chunk)
        is_unusable = selected & ~((values >= 0) & (values <= LARGEST))
        if not is_unusable.any():
            return
        for parser in self.parsers:
            is_unusable &= ~(np.isnan(values) & parser.is_missing(chunk))
        if is_unusable.any():
            row = int(is_unusable.argmax())
            why = (
                f"makes the weight {self.name} (--data.sample_weight) {_fault(values[row])}. "
                "Correct the cell, or leave such rows out with --data.where."
            )
            if len(self.parsers) > 1:
                why = f"with the rest of its row {why}"
            raise chunk.cell_error(self.parsers[0].name, row, why)


def holds_weights(option: object) -> bool:
    """Return whether the option `sample_weight` holds the weights themselves, and not a name."""
    if isinstance(option, Tensor):
        return True
    if isinstance(option, list | tuple):
        return len(option) > 1 and not isinstance(option[0], str)
    return np.asarray(option).size > 1


def with_weights(table: object, weights: Any) -> tuple[pd.DataFrame | pa.Table, str]:
    """Return a frame with `weights` among its columns, and the name of their column.

    A Series that is one of the frame's own columns stands for that column. Otherwise the result is
    a shallow copy of the frame. The weights are paired with the rows by position, so a Series is
    refused unless it has the frame's index.
    """
    if is_path(table):
        raise InputError(
            "--data.sample_weight takes one column or an expression. An array of weights works "
            "only with a data frame, in Python."
        )
    frame = as_frame(table)
    is_pandas = isinstance(frame, pd.DataFrame)
    column = _as_column(weights, index=frame.index if is_pandas else pd.RangeIndex(len(frame)))
    has_namesake = is_pandas and list(frame.columns).count(column.name) == 1
    if has_namesake and frame[column.name].equals(column):
        return frame, str(column.name)

    names = [*frame.columns, *frame.index.names] if is_pandas else frame.column_names
    name = ADDED_COLUMN
    while name_key(name) in {name_key(str(each)) for each in names}:
        name = f"({name})"
    if not isinstance(frame, pd.DataFrame):
        return frame.append_column(name, to_arrow(column)), name
    frame = frame.copy(deep=False)
    frame[name] = column.array
    return frame, name


def _as_column(weights: Any, index: "pd.Index[Any]") -> "pd.Series[Any]":
    """Return one weight for each label of `index`, as a Series."""
    if isinstance(weights, Tensor):
        weights = weights.detach().cpu().double().numpy()
    if np.shape(weights) not in ((len(index),), (len(index), 1)):
        raise InputError(
            f"sample_weight= needs one weight for each of the frame's {len(index):,} rows, but "
            f"has the shape {tuple(np.shape(weights))}."
        )
    if isinstance(weights, pd.DataFrame):
        weights = weights.iloc[:, 0]
    if not isinstance(weights, pd.Series):
        return pd.Series(np.asanyarray(weights).ravel())
    if not weights.index.equals(index):
        raise InputError(
            "The frame and sample_weight have different indexes. Pair them by the index with "
            "sample_weight.loc[frame.index], or by position with sample_weight.to_numpy()."
        )
    return weights


def _fault(weight: float) -> str:
    """Say why a value cannot be a weight."""
    if np.isnan(weight):
        return "undefined"
    if np.isinf(weight):
        return "infinite"
    return f"negative ({weight:g})" if weight < 0 else f"larger than {LARGEST:g} in absolute value"
