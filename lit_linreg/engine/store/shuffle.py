"""Shuffles a table's rows into a store, in a way that also works when the store is on disk."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_linreg.engine.progress import track
from lit_linreg.engine.tables.encoded_rows import EncodedRows
from lit_linreg.engine.tables.split import Indices, Partition

# The arrays of `EncodedRows` by name, which is how the shuffle and the cache treat them all alike.
NamedArrays = dict[str, NDArray[Any]]
# Makes an empty array, given its name, shape and dtype.
Allocate = Callable[[str, tuple[int, ...], np.dtype[Any]], NDArray[Any]]

# A bucket is a range of the store that is small enough to sort in memory.
BUCKET_BYTES = 2**26
# Until its bucket is sorted, a row's number has the row's position within the bucket in the bits
# above these. That saves an array as long as the table.
ROW_BITS = 40


def fill_store(
    chunks: Iterable[EncodedRows[NDArray[Any]]], partition: Partition, allocate: Allocate
) -> NamedArrays:
    """Return new arrays that hold each row of `chunks` at the position that `partition` gives it.

    This is a bucket sort. The first pass appends each row to the bucket that contains its
    position, and the second pass sorts each bucket. Both write long runs of rows, which a disk
    does far more quickly than it writes single rows at random.
    """
    store: NamedArrays = {}
    positions_of = partition.placer()
    bucket_rows = partition.rows
    next_free: list[int] = []  # For each bucket, the first position that is not yet written.
    for chunk in map(EncodedRows.arrays, chunks):
        if not store:  # The first chunk shows which arrays there are, and how wide.
            for name, array in chunk.items():
                store[name] = allocate(name, (partition.rows, *array.shape[1:]), array.dtype)
            row_bytes = sum(array[0].nbytes for array in chunk.values())
            bucket_rows = max(1, BUCKET_BYTES // row_bytes)
            next_free = list(range(0, partition.rows, bucket_rows))
        buckets, offsets = np.divmod(positions_of(chunk["row"]), bucket_rows)
        tagged = chunk | {"row": chunk["row"] | (offsets << ROW_BITS)}
        _append_to_buckets(store, tagged, buckets, next_free)
    starts = range(0, partition.rows, bucket_rows)
    for start in track(starts, "Shuffling", partition.rows, lambda _: bucket_rows):
        _sort_bucket(store, slice(start, start + bucket_rows))
    return store


def allocate_in_memory(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an empty array in memory. This is the `Allocate` of a store that is not cached."""
    return np.empty(shape, dtype)


def _append_to_buckets(
    store: NamedArrays, chunk: NamedArrays, buckets: Indices, next_free: list[int]
) -> None:
    """Append row i of `chunk` to bucket `buckets[i]` of `store`, and advance `next_free`."""
    # NumPy sorts narrow integers by radix sort, which is much quicker.
    order = np.argsort(buckets.astype(np.min_scalar_type(len(next_free))), kind="stable")
    grouped = {name: np.ascontiguousarray(array).take(order, 0) for name, array in chunk.items()}
    start = 0
    for bucket, size in enumerate(np.bincount(buckets).tolist()):
        destination = slice(next_free[bucket], next_free[bucket] + size)
        for name, array in grouped.items():
            store[name][destination] = array[start : start + size]
        next_free[bucket] += size
        start += size


def _sort_bucket(store: NamedArrays, bucket: slice) -> None:
    """Move each row of a bucket to the position in its row number's high bits, and clear them."""
    offsets = store["row"][bucket] >> ROW_BITS
    store["row"][bucket] &= 2**ROW_BITS - 1
    order = np.empty(len(offsets), dtype=np.int64)
    order[offsets] = np.arange(len(offsets))
    for array in store.values():
        array[bucket] = array[bucket].take(order, 0)
