"""Splits the rows of a user's arrays, and shuffles them into a store in memory."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from lit_linreg.engine.linalg.conversion import LARGEST, Matrix
from lit_linreg.engine.store.matrices import Matrices
from lit_linreg.engine.store.storage import Store
from lit_linreg.engine.tables.encoded_rows import EncodedRows
from lit_linreg.engine.tables.leakage import cluster_notes
from lit_linreg.engine.tables.provenance import Provenance, RowMask
from lit_linreg.engine.tables.split import Indices, Split
from lit_linreg.engine.tables.split_by import partition_arrays

# A thread copies or hashes this many entries at a time. The checksums in checkpoints depend on it.
BLOCK_ENTRIES = 2**17


def store_arrays(data: Matrices, split: Split, split_keys: Indices | None, name: str) -> Store:
    """Return a store with a shuffled float64 copy of `data`, without the rows of weight zero.

    Args:
        data: The user's arrays. A value that is not finite, or too large, is refused here.
        split: How to divide the rows into training, validation and test rows.
        split_keys: The code of each row's group or time, if the split is by group or time.
        name: What messages and reports call the data.
    """
    used = np.arange(len(data.x)) if data.weight is None else data.weight.numpy().nonzero()[0]
    keys = None if split_keys is None else split_keys[used]
    partition = partition_arrays(split, len(used), keys)

    # Position i of the store holds row `row[i]` of the used rows, and row `order[i]` of the input.
    row = np.empty(len(used), dtype=np.int64)
    row[partition.placer()(np.arange(len(used)))] = np.arange(len(used))
    order = used[row]

    arrays: dict[str, NDArray[Any]] = {"row": row}
    digests = []
    for key, matrix in {"numbers": data.x, "y": data.y, "weight": data.weight}.items():
        if matrix is not None:
            values = _as_numpy(matrix)
            arrays[key] = _take_checked_rows(values, order, data)
            digests += _block_digests(values)

    notes = []
    if data.cluster is not None:
        arrays["cluster"] = data.cluster.numpy()[order]
        notes = cluster_notes(partition, data.cluster_count, [(row, arrays["cluster"])])
    provenance = Provenance(
        name=name,
        rows=len(used),
        dropped=len(data.x) - len(used),
        clusters=[] if data.cluster is None else [data.cluster_count],
        checksum=xxhash.xxh3_64_hexdigest(b"".join(digests)),
        notes=notes,
        stretches=[] if data.weight is None else [RowMask.of("x", 0, data.weight.numpy() > 0)],
        held_out=partition.checksum,
    )
    return Store(
        schema=data.schema, provenance=provenance, partition=partition, arrays=EncodedRows(**arrays)
    )


def checksum_of(arrays: Iterable[NDArray[Any]]) -> str:
    """Return one checksum of the bytes of several arrays, in hexadecimal."""
    return xxhash.xxh3_64_hexdigest(b"".join(map(_digest, arrays)))


def _as_numpy(matrix: Matrix) -> NDArray[Any]:
    if not isinstance(matrix, torch.Tensor):
        return matrix
    if matrix.dtype == torch.bfloat16:  # NumPy has no such type.
        matrix = matrix.float()
    return matrix.cpu().numpy()


def _take_checked_rows(values: NDArray[Any], order: Indices, data: Matrices) -> NDArray[np.float64]:
    """Return `values[order]` as float64, using all cores. `data` names a bad value, if any."""
    taken = np.empty((len(order), *values.shape[1:]))
    step = _rows_per_block(values)

    def take_block(start: int) -> None:
        block = taken[start : start + step]
        rows = order[start : start + step]
        if values.dtype == np.float64 and values.flags.c_contiguous:
            values.take(rows, axis=0, out=block, mode="clip")  # This mode needs no temporary.
        else:
            block[:] = values[rows]
        if not (block.min() >= -LARGEST and block.max() <= LARGEST):  # NaN fails this test too.
            raise data.first_bad_value()

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(take_block, range(0, len(order), step)))
    return taken


def _block_digests(values: NDArray[Any]) -> list[bytes]:
    """Hash each block of `values`, in the order and the dtype that the user gave, on all cores."""
    step = _rows_per_block(values)
    blocks = (values[start : start + step] for start in range(0, len(values), step))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(_digest, blocks))


def _rows_per_block(values: NDArray[Any]) -> int:
    return max(1, BLOCK_ENTRIES // values[0].size)


def _digest(array: NDArray[Any]) -> bytes:
    return xxhash.xxh3_64_digest(np.ascontiguousarray(array).data)
