"""Shuffling a table into a store when its encoded numbers are sparse.

Sparse rows differ in length, so nobody knows where a row's entries go until all the lengths are
known. The table is therefore read twice. The first pass is that of `fill_store`, with each row's
length in place of its `numbers`. The second sorts the entries into `columns` and `values`.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_linreg.engine.store.storage import BUCKET_BYTES, Allocate, NamedArrays, fill_store
from lit_linreg.engine.tables.encode import EncodedRows
from lit_linreg.engine.tables.split import Partition
from lit_linreg.engine.terms.schema import Schema

Chunks = Iterable[EncodedRows[Any]]
BUCKET_ENTRIES = BUCKET_BYTES // 12  # An entry is a float64 and an int32.


def fill_sparse_store(
    read: Callable[[], Chunks], partition: Partition, allocate: Allocate
) -> NamedArrays:
    """Return new arrays that hold each row at the position that `partition` gives it.

    `read` starts a pass over the table. Like `fill_store`, this is a bucket sort, so that a disk
    writes long runs of entries.
    """
    lengths = (replace(chunk, numbers=np.diff(chunk.numbers.indptr)) for chunk in read())
    store = fill_store(lengths, partition, allocate)
    starts = _starts(store["numbers"])
    columns = store["columns"] = allocate("columns", (int(starts[-1]),), starts.dtype)
    values = store["values"] = allocate("values", columns.shape, np.dtype(np.float64))

    # Bucket i has the positions from bounds[i] up to bounds[i + 1].
    cuts = np.searchsorted(starts, np.arange(0, starts[-1], BUCKET_ENTRIES))
    bounds = np.unique([0, *cuts, partition.rows])
    next_row = bounds[:-1].copy()
    next_entry = starts[bounds[:-1]]
    arrivals = np.empty(partition.rows, np.int64)  # The positions, as they arrive in each bucket.
    positions_of = partition.placer()
    for chunk in read():
        assert chunk.row is not None
        positions = positions_of(chunk.row)
        order = np.argsort(positions)
        for bucket, taken in enumerate(
            np.split(order, positions[order].searchsorted(bounds[1:-1]))
        ):
            rows = chunk.numbers[taken]
            entries = slice(next_entry[bucket], next_entry[bucket] + rows.nnz)
            columns[entries] = rows.indices
            values[entries] = rows.data
            arrivals[next_row[bucket] : next_row[bucket] + len(taken)] = positions[taken]
            next_entry[bucket] += rows.nnz
            next_row[bucket] += len(taken)

    for first, stop in pairwise(bounds):
        arrived = arrivals[first:stop]
        arrived_lengths = store["numbers"][arrived]
        entries = slice(starts[first], starts[stop])
        shifts = starts[arrived] - _starts(arrived_lengths)[:-1]
        places = shifts.repeat(arrived_lengths) + np.arange(arrived_lengths.sum())
        columns[places] = columns[entries].copy()
        values[places] = values[entries].copy()
    return store


def stored_rows(store: NamedArrays, schema: Schema) -> EncodedRows[NDArray[Any]]:
    """Return the rows in the arrays of `fill_sparse_store` or `fill_store`, without a copy."""
    if "values" not in store:
        return EncodedRows(**store)
    import scipy.sparse  # Only sparse data needs this import, which is slow.

    arrays = dict(store)
    starts = _starts(arrays["numbers"])
    width = sum(column.width for column in schema.columns if column.kind != "label")
    parts = (arrays.pop("values"), arrays.pop("columns"), starts)
    arrays["numbers"] = scipy.sparse.csr_array(parts, shape=(len(starts) - 1, width))
    return EncodedRows(**arrays)


def _starts(lengths: NDArray[Any]) -> NDArray[Any]:
    """Return where each row starts, and where the last one ends, as int32 if that is enough."""
    starts = np.append(0, lengths.cumsum(dtype=np.int64))
    return starts.astype(np.int32) if starts[-1] < 2**31 else starts
