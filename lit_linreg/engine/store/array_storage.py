"""Serves the rows of a user's arrays, from a shuffled copy or from the arrays themselves.

`store_arrays` copies the rows into a `Store`, whose batches are quick to slice in every epoch.
`view_arrays` returns an `ArrayView`, which takes each batch from the user's own memory. Both hold
out the same rows and have the same checksum.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from lit_linreg.engine.array_types import Indices
from lit_linreg.engine.linalg.conversion import (
    BFLOAT16,
    LARGEST,
    NARROW_DTYPES,
    Matrix,
    as_array,
    as_float64,
    as_tensor,
)
from lit_linreg.engine.linalg.gram import SAMPLE_ROWS
from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.engine.linalg.sparse import as_scipy, is_sparse
from lit_linreg.engine.store.batches import Batches, Collator
from lit_linreg.engine.store.matrices import Matrices
from lit_linreg.engine.store.storage import Storage, Store, digest_of
from lit_linreg.engine.tables.describe import cluster_notes
from lit_linreg.engine.tables.encode import EncodedRows
from lit_linreg.engine.tables.provenance import Provenance, RowMask
from lit_linreg.engine.tables.split import Partition, shuffled
from lit_linreg.engine.terms.classes import Classes

T = TypeVar("T")

# A thread copies or hashes this many entries at a time. The checksums in checkpoints depend on it.
BLOCK_ENTRIES = 2**17
# Features with at most this many entries are always copied, which takes only milliseconds.
MAX_SMALL_ENTRIES = 2**21


@dataclass(frozen=True, kw_only=True)
class ArrayView(Storage):
    """Rows that stay in the user's arrays, and are taken from there one batch at a time.

    Attributes:
        data: The user's arrays.
        arrays: The same rows in the order of the input, including those of weight zero. Its
            `numbers` share the memory of `data.x`.
        order: For each position that a store would have, the index of the row in `arrays`.
        shuffles: Whether `order` is that of a store. Otherwise each split's rows are in the order
            of the input, and a batch of consecutive rows needs no copy.
    """

    data: Matrices
    arrays: EncodedRows[Tensor]
    order: Tensor
    shuffles: bool

    @property
    def is_shuffled(self) -> bool:
        return self.shuffles

    def batches(self, span: range, collate: Collator, size: int | None = None) -> Batches:
        return Batches.of(self.arrays, span=span, size=size, collate=collate, order=self.order)

    def sample(self, collate: Collator) -> Batch:
        """Return this rank's share of some random training rows, for `Rows.sample`."""
        train_rows = len(self.partition.spans["train"])
        count = min(SAMPLE_ROWS, train_rows)
        order = self.order[shuffled(np.arange(count), train_rows, seed=0)]
        (batch,) = Batches.of(
            self.arrays, span=range(count), size=count, collate=collate, order=order
        )
        return batch

    def has_changed(self) -> bool:
        """Return whether the user has written to the arrays since this view was made."""
        return _checksum(self.data, checks_values=False) != self.provenance.checksum


def is_worth_viewing(data: Matrices) -> bool:
    """Return whether the features are large, dense and of a type that batches are made from.

    A wide fit makes hundreds of passes, which repay a copy.
    """
    x = data.x
    if isinstance(x, Tensor):
        is_plain = x.is_floating_point() and not is_sparse(x)
    else:
        is_plain = x.dtype in (np.float64, *NARROW_DTYPES)
    return is_plain and x.shape[0] * x.shape[1] > MAX_SMALL_ENTRIES and not data.schema.is_wide


def store_arrays(
    data: Matrices, partition: Partition, name: str, classes: Classes | None = None
) -> Store:
    """Return a store with a shuffled copy of `data`, without the rows of weight zero.

    Dense features of 16 or 32 bits keep that width, and all other values become float64.

    Args:
        data: The user's arrays. A value in a kept row is refused if it is NaN, infinite or huge.
        partition: The split of the rows whose weight is not zero.
        name: What messages and reports call the data.
        classes: The classes of the fitted model that is to score the rows, if it has any.
    """
    row = _shuffled_rows(partition)
    data, provenance = _check_and_describe(data, partition, row, name=name, classes=classes)
    order = data.used_rows[row]
    arrays = EncodedRows(
        numbers=_take_features(data.x, order),
        y=_take_targets(data.y, order),
        weight=None if data.weight is None else data.weight.numpy()[order],
        cluster=None if data.cluster is None else data.cluster.numpy()[order],
        row=row,
    )
    return Store(schema=data.schema, provenance=provenance, partition=partition, arrays=arrays)


def view_arrays(
    data: Matrices, partition: Partition, name: str, shuffles: bool, classes: Classes | None = None
) -> ArrayView:
    """Return a view of the rows of `data`, whose features must be `is_worth_viewing`.

    The arguments are those of `store_arrays`. With `shuffles`, the batches are those of its store.
    """
    row = _shuffled_rows(partition) if shuffles else _rows_by_split(partition)
    data, provenance = _check_and_describe(data, partition, row, name=name, classes=classes)
    used = data.used_rows
    row_numbers = np.zeros(len(data.x), dtype=np.int64)
    row_numbers[used] = np.arange(len(used))
    arrays = EncodedRows(
        numbers=data.x.cpu() if isinstance(data.x, Tensor) else as_tensor(data.x),
        y=as_float64(data.y).cpu(),
        weight=data.weight,
        cluster=data.cluster,
        row=torch.from_numpy(row_numbers),
    )
    return ArrayView(
        schema=data.schema,
        provenance=provenance,
        partition=partition,
        data=data,
        arrays=arrays,
        order=torch.from_numpy(used[row]),
        shuffles=shuffles,
    )


def _shuffled_rows(partition: Partition) -> Indices:
    """Return the number of the used row at each position of a store."""
    numbers = np.arange(partition.rows)
    row = np.empty_like(numbers)
    row[partition.placer()(numbers)] = numbers
    return row


def _rows_by_split(partition: Partition) -> Indices:
    """Return the numbers of the training, validation and test rows, each in ascending order."""
    spans = list(partition.spans.values())
    return np.concatenate(partition.within(np.arange(partition.rows), spans))


def _check_and_describe(
    data: Matrices, partition: Partition, row: Indices, name: str, classes: Classes | None
) -> tuple[Matrices, Provenance]:
    """Check the values, and return the arrays with their final classes, and their provenance.

    `row` has the numbers of the used rows, with the training rows first.
    """
    order = data.used_rows[row]
    data, notes = data.with_classes_of(order[: len(partition.spans["train"])], fitted=classes)
    checksum = _checksum(data, checks_values=True)
    if data.cluster is not None:
        notes += cluster_notes(partition, data.cluster_count, [(row, data.cluster.numpy()[order])])
    provenance = Provenance(
        name=name,
        rows=len(row),
        dropped=len(data.x) - len(row),
        clusters=[] if data.cluster is None else [data.cluster_count],
        checksum=checksum,
        notes=notes,
        masks=[] if data.weight is None else [RowMask.of("x", 0, data.weight.numpy() > 0)],
        held_out=partition.checksum,
    )
    return data, provenance


# ---- Checking and hashing


def _checksum(data: Matrices, checks_values: bool) -> str:
    """Return a checksum of the arrays, in the order and the dtypes that the user gave.

    With `checks_values`, the same pass raises `data.first_bad_value()` if a used row has one.
    """
    digests: list[bytes] = []
    for matrix in (data.x, data.y, data.weight):
        if matrix is None:
            continue
        hash_blocks = _sparse_digests if _is_sparse(matrix) else _dense_digests
        digests += hash_blocks(matrix, data, checks_values)
    return xxhash.xxh3_64_hexdigest(b"".join(digests))


def _sparse_digests(matrix: Any, data: Matrices, checks_values: bool) -> list[bytes]:
    sparse = as_scipy(matrix.cpu())
    if checks_values and not _in_range(sparse.data) and not _in_range(sparse[data.used_rows].data):
        raise data.first_bad_value()
    return [digest_of(part) for part in (sparse.indptr, sparse.indices, sparse.data)]


def _dense_digests(matrix: Matrix, data: Matrices, checks_values: bool) -> list[bytes]:
    values = as_array(matrix)
    weight = None if data.weight is None else data.weight.numpy()

    def hash_block(rows: slice) -> bytes:
        block = np.ascontiguousarray(values[rows])
        if block.dtype == BFLOAT16:  # The checksums in checkpoints take these as float32.
            block = as_tensor(block).float().numpy()
        digest = digest_of(block)
        is_suspect = checks_values and not _in_range(block)
        if is_suspect and (weight is None or not _in_range(block[weight[rows] > 0])):
            raise data.first_bad_value()
        return digest

    return _map_blocks(hash_block, rows=len(values), like=values)


def _in_range(values: NDArray[Any]) -> bool:
    """Return whether every value is within `LARGEST` in size, which NaN is not."""
    if values.dtype == np.float16:  # NumPy compares these one at a time, which is slow.
        return bool(np.isfinite(values).all())
    return float(values.min(initial=0)) >= -LARGEST and float(values.max(initial=0)) <= LARGEST


# ---- Copying


def _take_features(x: Any, order: Indices) -> Any:
    """Return `x[order]` as a store keeps it: as a SciPy CSR array, or as a NumPy array."""
    if _is_sparse(x):
        return as_scipy(x.cpu())[order]
    values = as_array(x)
    dtype = values.dtype if values.dtype in NARROW_DTYPES else np.dtype(np.float64)
    return _take_rows(values, order, dtype=dtype)


def _take_targets(y: Matrix, order: Indices) -> NDArray[Any]:
    values = as_array(y)
    if values.dtype == BFLOAT16:  # NumPy cannot convert it.
        values = as_tensor(values).float().numpy()
    return _take_rows(values, order, dtype=np.dtype(np.float64))


def _take_rows(values: NDArray[Any], order: Indices, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return `values[order]` as `dtype`, using all cores."""
    taken = np.empty((len(order), *values.shape[1:]), dtype)

    def take_block(rows: slice) -> None:
        if values.dtype == dtype and values.flags.c_contiguous:
            values.take(order[rows], axis=0, out=taken[rows], mode="clip")  # It needs no temporary.
        else:
            taken[rows] = values[order[rows]]

    _map_blocks(take_block, rows=len(order), like=values)
    return taken


def _map_blocks(work: Callable[[slice], T], rows: int, like: NDArray[Any]) -> list[T]:
    """Call `work` on all cores, with each block of `rows` rows that are as wide as `like`."""
    step = max(1, BLOCK_ENTRIES // like[0].size)
    blocks = (slice(start, start + step) for start in range(0, rows, step))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(work, blocks))


def _is_sparse(matrix: Matrix) -> bool:
    return isinstance(matrix, Tensor) and is_sparse(matrix)
