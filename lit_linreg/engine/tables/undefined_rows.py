"""Leaving out the rows in which a fitted model's formula is undefined, as log(x) is at 0.

A fit refuses such a row, unless its filter excludes it. Residuals are asked for the whole table,
so for them the row is left out in the way that a row with a missing value is.
"""

from dataclasses import replace

import numpy as np

from lit_linreg.engine.linalg.conversion import LARGEST
from lit_linreg.engine.tables.chunk_expressions import ChunkCells
from lit_linreg.engine.tables.provenance import RowMask
from lit_linreg.engine.tables.scan import ScannedTable
from lit_linreg.engine.terms.decisions import Evaluator
from lit_linreg.engine.terms.formula import Levels
from lit_linreg.engine.terms.schema import Schema


def without_undefined_rows(table: ScannedTable, schema: Schema) -> ScannedTable:
    """Return the table without the used rows in which a target or a factor is undefined or huge."""
    formula = schema.formula
    if formula is None:
        return table
    expressions = [
        factor.value
        for factor in formula.factors
        if not (isinstance(factor, Levels) and factor.holds == "label")
    ]
    if schema.classes is None:
        expressions += [target.value for target in formula.targets]

    plan = table.plan
    levels = table.level_codes(schema) | dict(plan.target_levels)
    masks = {}
    for chunk, positions, _ in table.read(plan.names, "Checking the formula"):
        cells = ChunkCells(plan.value_parsers, levels, chunk, positions)
        evaluator = Evaluator(cells, schema.fills)
        is_used = np.zeros(chunk.size, dtype=bool)
        is_used[positions] = True
        for expression in expressions:
            is_used[positions] &= np.abs(evaluator.evaluate(expression)) <= LARGEST
        masks[chunk.file, chunk.first] = RowMask.of(chunk.file, chunk.first, is_used)
    return replace(table, masks=masks)
