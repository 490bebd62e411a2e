"""Keeping a table's float16 and float32 features at their own width.

A table is encoded in float64. Where that has only widened the file's values, they are narrowed
again before they are stored or sent to a GPU, which loses nothing. `Collator` widens each batch.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lit_linreg.engine.tables.encode import EncodedRows
from lit_linreg.engine.tables.scan import ScannedTable
from lit_linreg.engine.terms.schema import Schema

EncodedChunk = EncodedRows[NDArray[Any]]


def feature_dtype(table: ScannedTable, schema: Schema) -> np.dtype[Any]:
    """Return the narrowest dtype that holds the table's encoded `numbers` exactly.

    It is float64 unless every file declares every numeric feature as float16 or float32. Sparse
    rows are float64 too, and so are rows in which a missing value is filled with a mean.
    """
    plan = table.plan
    names = [parser.name for parser in plan.features if parser.kind != "label"]
    is_filled = any(
        column.fill is not None and table.columns[column.name].missing for column in schema.columns
    )
    if is_filled or plan.sparse_entries is not None:
        return np.dtype(np.float64)
    types = {dtype for name in names for dtype in plan.source.types(name)}
    if not types or not types <= {pa.float16(), pa.float32()}:
        return np.dtype(np.float64)
    return np.dtype(np.float32 if pa.float32() in types else np.float16)


def narrowed(chunk: EncodedChunk, dtype: np.dtype[Any]) -> EncodedChunk:
    """Return the rows with their `numbers` in the table's `feature_dtype`."""
    return replace(chunk, numbers=chunk.numbers.astype(dtype, copy=False))
