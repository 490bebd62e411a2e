"""How one column is read, and the reading itself."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_linreg.engine.tables.cells.dates import days, is_date, parse_dates, unclear_century
from lit_linreg.engine.tables.cells.labels import Labels, is_text, number_codes, without_declared
from lit_linreg.engine.tables.cells.numbers import PERCENT, parse_numbers
from lit_linreg.engine.tables.readers.chunk import Chunk
from lit_linreg.engine.terms.schema import Kind, Notation
from lit_linreg.errors import InputError

Floats = NDArray[np.float64]
_FLOAT64 = pa.float64()


def is_number(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(test(kind) for test in tests) or kind == pa.null() or pa.types.is_duration(kind)


@dataclass(frozen=True)
class ColumnParser:
    name: str
    kind: Kind
    notation: Notation = field(default_factory=Notation)
    day_first: bool | None = None
    free: bool = False  # a feature of a new fit, which flags could read another way

    def labels(self, chunk: Chunk) -> Labels:
        return Labels.of(chunk.columns[self.name], self.notation.na_values)

    def values(self, chunk: Chunk) -> Floats:
        """Of a number or date column, with NaN where a cell is missing."""
        array = chunk.columns[self.name]
        if self.kind == "number" and array.type == _FLOAT64 and not self.notation.na_values:
            values: Floats = array.to_numpy(zero_copy_only=False)
            return values
        array = without_declared(array, self.notation.na_values)
        if array.null_count == len(array):
            return np.full(len(array), np.nan)
        is_own_type = is_date if self.kind == "date" else is_number
        if not is_text(array.type) and not is_own_type(array.type):
            raise self._refusal(chunk, array.is_valid().index(True).as_py())
        return self._days(chunk, array) if self.kind == "date" else self._numbers(chunk, array)

    def _days(self, chunk: Chunk, array: pa.Array) -> Floats:
        if is_text(array.type):
            values, stray = parse_dates(array, bool(self.day_first))
            if stray is not None:
                raise self._refusal(chunk, stray)
        else:
            values = days(array)
        if not self.notation.na_values:
            return values
        codes, _ = parse_dates(pa.array(self.notation.na_values), bool(self.day_first))
        return np.where(np.isin(np.floor(values), np.floor(codes)), np.nan, values)

    def _numbers(self, chunk: Chunk, array: pa.Array) -> Floats:
        codes = np.array(number_codes(self.notation.na_values))
        in_percent = self.notation.unit == PERCENT and is_text(array.type)
        if is_text(array.type):
            array, stray = parse_numbers(array, self.notation.decimal or ".", self.notation.unit)
            if stray is not None:
                raise self._refusal(chunk, stray)
        elif pa.types.is_decimal(array.type):  # Arrow's direct cast is not correctly rounded
            array = array.cast(pa.string())
        elif pa.types.is_floating(array.type):  # in float32, -999.9 is another number
            with np.errstate(over="ignore"):
                codes = codes.astype(array.type.to_pandas_dtype())
        values: Floats
        if pa.types.is_duration(array.type):
            values = days(array)
        else:
            values = array.cast(_FLOAT64, safe=False).to_numpy(zero_copy_only=False)
        if len(codes):
            values = np.where(np.isin(values, codes), np.nan, values)
        return values / 100 if in_percent else values

    def _refusal(self, chunk: Chunk, row: int) -> InputError:
        if self.kind == "date" and unclear_century(str(chunk.columns[self.name][row])):
            why = "does not show its century. Write the years with four digits"
        elif self.kind == "date":
            order = "day" if self.day_first else "month"
            order = "" if self.day_first is None else f" with the {order} first (--data.day_first)"
            why = f"is not a date{order}. Write it like 2024-01-31"
        elif self.notation.unit == PERCENT:
            why = "is not a percentage, as the other cells are. Correct the cell"
        else:
            comma = self.notation.decimal == ","
            mark = " with a decimal comma (--data.decimal)" if comma else ""
            why = f"is not a number{mark}. Correct the cell (a unit belongs in the header)"
        why += ", or declare it missing with --data.na_values."
        if self.free:
            why += " Or read the column as labels with --data.categorical, or use --data.drop."
        return chunk.refuse(self.name, row, why)
