"""Giving the cells of one column their values: numbers, days or labels.

Features, targets, group ids, `--data.where` and formulas all read a column by its `ColumnParser`,
and tell labels apart by `labels.py`. So a cell means the same whichever role its column has.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Floats, Mask
from lit_linreg.engine.tables.cells.dates import has_unclear_century, is_date, parse_dates, to_days
from lit_linreg.engine.tables.cells.labels import Labels, numeric_na_values
from lit_linreg.engine.tables.cells.numbers import CURRENCIES, PERCENT, exact_number, parse_numbers
from lit_linreg.engine.tables.cells.text import decoded, is_text, mask_na_values, value_type
from lit_linreg.engine.tables.readers.chunk import CellError, Chunk
from lit_linreg.engine.tables.readers.header import WideVector
from lit_linreg.engine.terms.schema import ColumnKind, Notation
from lit_linreg.engine.terms.tensor_expressions import LONG_INTEGER

_FLOAT64 = pa.float64()


@dataclass(frozen=True)
class ColumnParser:
    """The settings with which one column is read, and the methods that read it from a chunk.

    Attributes:
        name: The column's key in the chunks.
        kind: Whether the column holds numbers, dates or labels.
        notation: The column's decimal mark, unit and declared missing values.
        day_first: Whether 01/02/2024 is the 1st of February. It is None if no date depends on that.
        is_optional: Whether the column is a feature of a new fit, which could do without it. The
            error about a bad cell then also suggests dropping the column or reading it as labels.
        is_exact: The `Schema.is_exact` of the model that the column is read for.
        vector: How the column is stored, if it holds wide vectors. These have no `values`.
    """

    name: str
    kind: ColumnKind
    notation: Notation = field(default_factory=Notation)
    day_first: bool | None = None
    is_optional: bool = False
    is_exact: bool = True
    vector: WideVector | None = None

    def labels(self, chunk: Chunk) -> Labels:
        """Return the column's cells in `chunk` as labels."""
        return Labels.of(self._masked(chunk, chunk.columns[self.name]), self.notation.na_values)

    def values(self, chunk: Chunk) -> Floats:
        """Return a column of numbers or dates as float64, shaped (rows,), with NaN where missing.

        Dates are days since 1970 and percentages are fractions. Labels give their codes, or else
        the numbers that they spell. The first cell that cannot be read raises a `CellError`.
        """
        array = self._stored(chunk)
        if self.kind == "number" and array.type == _FLOAT64 and not self.notation.na_values:
            values: Floats = array.to_numpy(zero_copy_only=False)
            return values
        array = mask_na_values(array, self.notation.na_values)
        if array.null_count == len(array):
            return np.full(len(array), np.nan)
        has_right_type = is_date(array.type) if self.kind == "date" else is_number(array.type)
        if not is_text(array.type) and not has_right_type:
            raise self._cell_error(chunk, row=array.is_valid().index(True).as_py())
        return self._days(chunk, array) if self.kind == "date" else self._numbers(chunk, array)

    def exact_values(self, chunk: Chunk) -> NDArray[Any]:
        """Return the column's `values` without the rounding and widening that float64 brings.

        Floats keep their own width. If the cells have whole numbers that float64 would round, the
        result holds Python numbers, in which those are ints.
        """
        values = self.values(chunk)
        if not self.is_exact:
            return values
        array = self._stored(chunk)
        dtype = value_type(array.type)
        if pa.types.is_floating(dtype):
            return values.astype(dtype.to_pandas_dtype(), copy=False)
        long = np.flatnonzero(np.abs(values) >= LONG_INTEGER)
        if not len(long):
            return values
        cells = decoded(array).take(long).to_pylist()
        exact = values.astype(object)
        exact[long] = [
            exact_number(cell, rounded=value, decimal=self.notation.decimal or ".")
            for cell, value in zip(cells, exact[long], strict=True)
        ]
        return exact

    def is_missing(self, chunk: Chunk) -> Mask:
        """Return which of the column's cells in `chunk` are missing, shaped (rows,)."""
        if self.kind == "label":
            return self.labels(chunk).is_missing()
        if self.vector is not None:
            with np.errstate(all="ignore"):  # A row's sum is NaN if any of its entries is.
                return np.asarray(np.isnan(chunk.vectors[self.name].sum(axis=1)))
        return np.isnan(self.values(chunk))

    def _stored(self, chunk: Chunk) -> pa.Array:
        """Return the cells that `values` reads, which for numbers are any codes."""
        if self.kind != "date" and self.name in chunk.codes:
            return self._masked(chunk, chunk.codes[self.name])
        return chunk.columns[self.name]

    def _masked(self, chunk: Chunk, array: pa.Array) -> pa.Array:
        """Return value labels or their codes with null where either is declared missing."""
        if not self.notation.na_values or self.name not in chunk.codes:
            return array
        forms = (chunk.columns[self.name], chunk.codes[self.name])
        shown, stored = (Labels.of(form, self.notation.na_values).is_missing() for form in forms)
        return pc.if_else(pa.array(shown | stored), None, decoded(array))

    def _days(self, chunk: Chunk, array: pa.Array) -> Floats:
        if is_text(array.type):
            days, bad_row = parse_dates(array, bool(self.day_first))
            if bad_row is not None:
                raise self._cell_error(chunk, bad_row)
        else:
            days = to_days(array)
        if not self.notation.na_values:
            return days
        # A date that is declared missing matches at any time of that day, however it is spelled.
        missing_days, _ = parse_dates(pa.array(self.notation.na_values), bool(self.day_first))
        return np.where(np.isin(np.floor(days), np.floor(missing_days)), np.nan, days)

    def _numbers(self, chunk: Chunk, array: pa.Array) -> Floats:
        missing_values = np.array(numeric_na_values(self.notation.na_values))
        is_percentage = self.notation.unit == PERCENT and is_text(array.type)
        if is_text(array.type):
            array, bad_row = parse_numbers(array, self.notation.decimal or ".", self.notation.unit)
            if bad_row is not None:
                raise self._cell_error(chunk, bad_row)
        elif pa.types.is_decimal(array.type):
            # Arrow's direct cast from decimal to float is not correctly rounded. That from text is.
            array = array.cast(pa.string())
        elif pa.types.is_floating(array.type):
            # -999.9 in float32 differs from -999.9 in float64, so both sides are rounded alike.
            with np.errstate(over="ignore"):
                missing_values = missing_values.astype(array.type.to_pandas_dtype())
        values: Floats
        if pa.types.is_duration(array.type):
            values = to_days(array)
        else:
            values = array.cast(_FLOAT64, safe=False).to_numpy(zero_copy_only=False)
        if len(missing_values):
            values = np.where(np.isin(values, missing_values), np.nan, values)
        return values / 100 if is_percentage else values

    def _cell_error(self, chunk: Chunk, row: int) -> CellError:
        unit = self.notation.unit
        symbols = set(CURRENCIES) & set(str(chunk.columns[self.name][row]))
        if unit and unit in CURRENCIES and symbols - {unit}:
            why = (
                f"has the currency symbol {min(symbols - {unit})}, but other cells of the column "
                f"have {unit}. Convert all the amounts to one currency."
            )
            return chunk.cell_error(self.name, row, why)
        if self.kind == "date" and has_unclear_century(str(chunk.columns[self.name][row])):
            why = "does not show its century. Write the years with four digits"
        elif self.kind == "date":
            first = "day" if self.day_first else "month"
            order = "" if self.day_first is None else f" with the {first} first (--data.day_first)"
            why = f"is not a date{order}. Write it like 2024-01-31"
        elif unit == PERCENT:
            why = "is not a percentage, but the other cells are. Correct the cell"
        else:
            mark = " with a decimal comma (--data.decimal)" if self.notation.decimal == "," else ""
            why = f"is not a number{mark}. Correct the cell (a unit belongs in the header)"
        why += ", or declare it missing with --data.na_values."
        if self.is_optional:
            why += (
                " You can also read the column as labels with --data.categorical, or leave it out "
                "with --data.drop."
            )
        return chunk.cell_error(self.name, row, why)


def is_number(dtype: pa.DataType) -> bool:
    """Return whether an Arrow type is read as numbers. Booleans, durations and null count too."""
    tests = (
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_decimal,
        pa.types.is_boolean,
        pa.types.is_duration,
    )
    return any(test(dtype) for test in tests) or dtype == pa.null()
