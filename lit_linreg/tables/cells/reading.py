"""How one column is read, and the reading itself."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_linreg.tables.cells.dates import days, is_date, parse_dates, unclear_century
from lit_linreg.tables.cells.numbers import Mark, parse_numbers
from lit_linreg.tables.cells.text import is_text, plain
from lit_linreg.tables.formats.part import Chunk
from lit_linreg.terms.schema import Kind


def is_number(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(test(kind) for test in tests) or kind == pa.null() or pa.types.is_duration(kind)


@dataclass(frozen=True)
class Reading:
    name: str
    kind: Kind
    decimal: Mark = "."
    currency: str = ""
    day_first: bool | None = None
    free: bool = False  # a feature of a new fit, which flags could read another way

    def values(self, chunk: Chunk) -> NDArray[np.float64]:
        """Of a number or date column, with NaN where a cell is missing."""
        array = plain(chunk.columns[self.name])
        stray: int | None = None
        if is_text(array.type) and self.kind == "date":
            parsed, stray = parse_dates(array, bool(self.day_first))
            if stray is None:
                return parsed
        elif is_text(array.type):
            array, stray = parse_numbers(array, self.decimal, self.currency)
        elif not (is_date if self.kind == "date" else is_number)(array.type):
            if array.null_count == len(array):
                return np.full(len(array), np.nan)
            stray = array.is_valid().index(True).as_py()
        if stray is not None:
            raise chunk.refuse(self.name, stray, self._complaint(str(array[stray])))
        if is_date(array.type) or pa.types.is_duration(array.type):
            return days(array)
        if pa.types.is_decimal(array.type):  # Arrow's direct cast is not correctly rounded
            array = array.cast(pa.string())
        if array.type != pa.float64():
            array = array.cast(pa.float64(), safe=False)
        values: NDArray[np.float64] = array.to_numpy(zero_copy_only=False)
        return values

    def _complaint(self, cell: str) -> str:
        if self.kind == "date" and unclear_century(cell):
            text = "does not show its century. Write the years with four digits"
        elif self.kind == "date":
            order = "day" if self.day_first else "month"
            order = "" if self.day_first is None else f" with the {order} first (--data.day_first)"
            text = f"is not a date{order}. Write it like 2024-01-31, or empty the cell"
        else:
            mark = " with a decimal comma (--data.decimal)" if self.decimal == "," else ""
            text = f"is not a number{mark}. Correct the cell (a unit belongs in the header)"
        if self.free:
            text += ", read the column as labels with --data.categorical, or use --data.drop"
        return text + "."
