"""Refusing a row on which a formula has no value, by the cell that is to blame."""

import re

import numpy as np

from lit_linreg.linalg.arrays import LARGEST
from lit_linreg.tables.cells.reading import Floats
from lit_linreg.tables.formulas.cells import ChunkCells
from lit_linreg.terms.expressions import Expression, columns_in, walk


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
