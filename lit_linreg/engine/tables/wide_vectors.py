"""Checking and encoding a table's columns of wide vectors.

A vector of more than `MAX_TERMS` entries is not expanded into a column for each. It stays one
feature, whose cells in a chunk are the rows of a matrix: a NumPy array or a SciPy CSR array.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Floats, Indices, Mask
from lit_linreg.engine.linalg.conversion import LARGEST
from lit_linreg.engine.tables.cells.column_parser import ColumnParser
from lit_linreg.engine.tables.readers.chunk import CellError, Chunk


def check_entries(name: str, chunk: Chunk, selected: Mask) -> None:
    """Refuse an infinite or huge entry in the selected rows of a column of vectors."""
    matrix = chunk.vectors[name]
    if isinstance(matrix, np.ndarray):
        is_huge = np.abs(matrix) > LARGEST
        if not is_huge.any():
            return
        rows, columns = is_huge.nonzero()
    else:
        places = np.flatnonzero(np.abs(matrix.data) > LARGEST)
        rows = np.searchsorted(matrix.indptr, places, side="right") - 1
        columns = matrix.indices[places]
    if selected[rows].any():
        first = selected[rows].argmax()
        error = CellError(
            f"{chunk.file}, column '{name}', {chunk.describe_row(rows[first])}: entry "
            f"{columns[first]} is {matrix[rows[first], columns[first]]}. Values must be finite, "
            f"and at most {LARGEST:g} in absolute value."
        )
        error.row = rows[first]
        raise error


def checksummed_bytes(matrix: Any) -> memoryview:
    """Return bytes that identify the matrix's rows, wherever the chunks begin and end."""
    if isinstance(matrix, np.ndarray):
        return np.ascontiguousarray(matrix).data
    # Each row gives the sum, modulo 2^64, of its values' hashes times an odd number per column.
    hashes = pd.util.hash_array(matrix.data) * (2 * matrix.indices.astype(np.uint64) + 1)
    totals = np.append(np.uint64(0), hashes.cumsum())
    by_row: NDArray[np.uint64] = np.diff(totals[matrix.indptr])
    return by_row.data


def with_vectors(
    numbers: Floats, features: Sequence[ColumnParser], chunk: Chunk, positions: Indices
) -> Any:
    """Return the numeric `features` side by side, each vector with a column for each entry.

    `numbers` (rows, columns) has the features that are not vectors, at these `positions` of the
    chunk. The result is sparse if any vector is.
    """
    plain_columns = iter(numbers.T)
    parts = [
        next(plain_columns)[:, None] if each.vector is None else chunk.vectors[each.name][positions]
        for each in features
    ]
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.hstack(parts)
    import scipy.sparse  # Only sparse data needs this import, which is slow.

    return scipy.sparse.hstack([scipy.sparse.csr_array(part) for part in parts], format="csr")
