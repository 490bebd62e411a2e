"""Decoding the vectors of Spark MLlib, which Parquet holds as structs.

A sparse vector has the `type` 0, its length in `size`, and the `indices` and `values` of its
entries. A dense vector has the type 1 and only `values`. One column may hold both kinds.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_linreg.errors import InputError

SPARSE = 0
DENSE = 1
FIELDS = ("type", "size", "indices", "values")


def is_spark_vector(dtype: pa.DataType) -> bool:
    """Return whether an Arrow type is that of Spark's vectors."""
    if not pa.types.is_struct(dtype):
        return False
    fields = {each.name: each.type for each in dtype}
    return (
        fields.keys() == set(FIELDS)
        and pa.types.is_integer(fields["type"])
        and _holds(fields["values"], pa.types.is_floating)
        # Some writers give no type to a field that is null in every row, and pandas turns
        # integers beside nulls into floats.
        and (fields["size"] in (pa.null(), pa.float64()) or pa.types.is_integer(fields["size"]))
        and (pa.types.is_null(fields["indices"]) or _holds(fields["indices"], pa.types.is_integer))
    )


def spark_lengths(vectors: pa.StructArray) -> pa.Array:
    """Return the length of each vector, or null where the vector is missing."""
    kind, size, _, values = _fields(vectors)
    stored = pc.list_value_length(values).cast(pa.int64())
    return pc.if_else(pc.equal(kind, DENSE), stored, size.cast(pa.int64()))


def spark_matrix(vectors: pa.StructArray, width: int, place: Callable[[int], str]) -> Any:
    """Return vectors of length `width` as the rows of a SciPy CSR array.

    A missing vector has the single entry NaN. A malformed one raises an `InputError`, which begins
    with what `place` returns for its row.
    """
    import scipy.sparse  # Only sparse data needs this import, which is slow.

    def refuse(rows: NDArray[Any], why: str) -> None:
        if len(rows):
            raise InputError(f"{place(int(rows[0]))}: {why}. Correct it, or use --data.drop.")

    kind, size, indices, values = _fields(vectors)
    indices = indices.cast(pa.large_list(pa.int64()))
    is_missing = vectors.is_null().to_numpy(zero_copy_only=False)
    is_dense = _integers(kind) == DENSE
    is_sparse = (_integers(kind) == SPARSE) & (_integers(size) >= 0)
    counts = _integers(pc.list_value_length(values), missing=0)
    index_counts = _integers(pc.list_value_length(indices), missing=0)
    is_valid = np.where(is_dense, counts == width, is_sparse & (index_counts == counts))
    refuse(np.flatnonzero(~is_valid & ~is_missing), "this is not a well-formed vector of Spark")

    starts = np.append(0, counts.cumsum())
    row_of_entry = np.arange(len(vectors)).repeat(counts)
    columns = np.arange(starts[-1]) - starts[row_of_entry]  # This is right for the dense vectors.
    columns[is_sparse[row_of_entry]] = _integers(indices.filter(is_sparse).flatten())
    is_outside = (columns < 0) | (columns >= width)
    refuse(row_of_entry[is_outside], f"the vector has an index outside its {width:,} entries")

    data = values.flatten().cast(pa.float64()).to_numpy(zero_copy_only=False)
    gaps = starts[:-1][is_missing]
    parts = (
        np.insert(data, gaps, np.nan),
        np.insert(columns, gaps, 0),
        np.append(0, (counts + is_missing).cumsum()),
    )
    matrix = scipy.sparse.csr_array(parts, shape=(len(vectors), width))
    matrix.sum_duplicates()
    return matrix


def _fields(vectors: pa.StructArray) -> list[pa.Array]:
    """Return the vectors' `FIELDS`, each of which is null where the vector is."""
    return [pc.struct_field(vectors, name) for name in FIELDS]


def _holds(dtype: pa.DataType, is_entry: Callable[[pa.DataType], bool]) -> bool:
    is_list = pa.types.is_list(dtype) or pa.types.is_large_list(dtype)
    return is_list and (is_entry(dtype.value_type) or pa.types.is_null(dtype.value_type))


def _integers(array: pa.Array, missing: int = -1) -> NDArray[np.int64]:
    integers: NDArray[np.int64] = array.cast(pa.int64()).fill_null(missing).to_numpy()
    return integers
