"""The two ways of keeping loaded rows: a `Store` holds them, and a `Stream` reads them again.

SGD needs a store, because batches taken in order from a sorted file make it stall or diverge. The
analytic solver and scoring only sum over the rows, so they can stream a table of any size.

`fill_store` shuffles a table's chunks into a store, in memory or on disk. A user's arrays, which
are in memory already, are kept by `array_storage.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Indices
from lit_linreg.engine.linalg.conversion import as_tensor
from lit_linreg.engine.linalg.gram import ShiftedGram
from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.engine.progress import track
from lit_linreg.engine.store.batches import Batches, Collator, Reiterable, copy_to_device
from lit_linreg.engine.store.narrow_floats import feature_dtype, narrowed
from lit_linreg.engine.tables.encode import EncodedRows, encode_spans
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.tables.scan import ScannedTable
from lit_linreg.engine.tables.split import Partition, SplitName
from lit_linreg.engine.terms.ids import GroupIds
from lit_linreg.engine.terms.schema import Schema

# The arrays of `EncodedRows` by name, which is how the shuffle and the cache treat them all alike.
NamedArrays = dict[str, NDArray[Any]]
# Makes an empty array, given its name, shape and dtype.
Allocate = Callable[[str, tuple[int, ...], np.dtype[Any]], NDArray[Any]]

# A bucket is a range of the store that is small enough to sort in memory.
BUCKET_BYTES = 2**26
# A row's number takes this many low bits of its int64. Until its bucket is sorted, the high bits
# hold the row's position within the bucket, which saves an array as long as the table.
ROW_BITS = 40


@dataclass(frozen=True, kw_only=True)
class Storage(ABC):
    """Rows that a DataModule has checked and split, and that can be served in batches.

    Attributes:
        schema: The columns, as the rows are encoded.
        provenance: Where the rows came from, and which rows of the input were left out.
        partition: Which split and which fold each row is in.
        absorbed_ids: For each absorbed column, the distinct values that the rows' levels index.
    """

    schema: Schema
    provenance: Provenance
    partition: Partition
    absorbed_ids: Sequence[GroupIds] = ()

    @property
    def sparse_entries(self) -> float | None:
        """The mean number of entries in a row if the encoded numbers are sparse, and else None."""
        return None

    @property
    def is_shuffled(self) -> bool:
        """Whether the training batches are random samples of the rows, as SGD needs."""
        return False

    @abstractmethod
    def batches(self, span: range, collate: Collator, size: int | None = None) -> Iterable[Batch]:
        """Return this rank's share of some rows, as batches that can be iterated many times.

        Args:
            span: The rows to serve: one of `partition.spans`, or the range of all rows.
            collate: Turns encoded rows into a `Batch`.
            size: The most rows in a batch, over all ranks. By default, batches are as large as
                is efficient for a sum. A stream ignores this.
        """


@dataclass(frozen=True, kw_only=True)
class Store(Storage):
    """Rows that were encoded once and shuffled once, held in memory or mapped from the cache.

    The training rows come first, then the validation rows, then the test rows. Every split and
    every batch is therefore a slice of `arrays`.
    """

    arrays: EncodedRows[NDArray[Any]]

    @property
    def sparse_entries(self) -> float | None:
        numbers: Any = self.arrays.numbers
        return None if isinstance(numbers, np.ndarray) else numbers.nnz / len(self.arrays)

    @property
    def is_shuffled(self) -> bool:
        return True

    def batches(self, span: range, collate: Collator, size: int | None = None) -> Batches:
        return Batches.of(self.arrays.map(as_tensor), span=span, size=size, collate=collate)


@dataclass(frozen=True, kw_only=True)
class Stream(Storage):
    """Rows that are read from their table and encoded again on every pass, in the table's order.

    Attributes:
        table: The table, whose usable rows are already known.
        activity: The label of the progress bar during a pass, such as "Scoring".
        gram: The Gram matrix of the training rows, if it was summed while the table was checked.
        sample: The `Rows.sample` of the training rows, on the CPU, if one was taken.
    """

    table: ScannedTable
    activity: str
    gram: ShiftedGram | None = None
    sample: Batch | None = None

    @classmethod
    def of(
        cls,
        table: ScannedTable,
        partition: Partition,
        schema: Schema,
        provenance: Provenance,
        activity: str,
        gram: ShiftedGram | None = None,
        sample: Batch | None = None,
    ) -> "Stream":
        """Return a stream of `table`. The levels of any absorbed columns come from its scan."""
        return cls(
            schema=schema,
            provenance=provenance,
            partition=partition,
            absorbed_ids=table.absorbed_ids,
            table=table,
            activity=activity,
            gram=gram,
            sample=sample,
        )

    @property
    def sparse_entries(self) -> float | None:
        return self.table.plan.sparse_entries

    def batches(self, span: range, collate: Collator, size: int | None = None) -> Iterable[Batch]:
        return Reiterable(partial(self._read, [span], collate))

    def read_all_splits(self, collate: Collator) -> Iterator[tuple[SplitName, Batch]]:
        """Yield this rank's share of all rows in one pass, each block with its split's name."""
        spans = [span for span in self.partition.spans.values() if span]
        for block in self._read(spans, collate):
            assert block.row is not None
            # A block lies within one split, so its first row tells which.
            members = self.partition.members(block.row[:1].cpu().numpy())
            (name,) = (name for name, found in members.items() if len(found))
            yield name, block

    def _read(self, spans: list[range], collate: Collator) -> Iterator[Batch]:
        encoded = encode_spans(
            self.table, self.schema, self.partition, self.activity, spans, collate.ranks
        )
        if collate.ranks.device.type != "cpu":
            dtype = feature_dtype(self.table, self.schema)
            encoded = (narrowed(chunk, dtype) for chunk in encoded)
        chunks = (chunk.map(as_tensor) for chunk in encoded)
        # Labels become dummy terms in `collate`, so a whole chunk at once could be very large.
        step = collate.block_rows
        slices = (
            chunk.slice(start, start + step)
            for chunk in chunks
            for start in range(0, len(chunk), step)
        )
        return map(collate, copy_to_device(slices, collate.ranks.device))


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


def checksum_of(arrays: Iterable[NDArray[Any]]) -> str:
    """Return one checksum of the bytes of several arrays, in hexadecimal."""
    return xxhash.xxh3_64_hexdigest(b"".join(map(digest_of, arrays)))


def digest_of(array: NDArray[Any]) -> bytes:
    """Return the 8-byte hash of an array's values, taken row by row."""
    return xxhash.xxh3_64_digest(np.ascontiguousarray(array).data)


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
    """Sort a bucket by the positions in its row numbers' high bits, and clear those bits."""
    offsets = store["row"][bucket] >> ROW_BITS
    store["row"][bucket] &= 2**ROW_BITS - 1
    order = np.empty(len(offsets), dtype=np.int64)
    order[offsets] = np.arange(len(offsets))
    for array in store.values():
        array[bucket] = array[bucket].take(order, 0)
