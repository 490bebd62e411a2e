"""The store of rows: encoded once and shuffled once, in memory or mapped from disk."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lit_linreg.engine.linalg.arrays import as_tensor
from lit_linreg.engine.progress import track
from lit_linreg.engine.tables.encode import EncodedRows
from lit_linreg.engine.tables.split import Segments

Allocate = Callable[[str, tuple[int, ...], np.dtype[Any]], NDArray[Any]]
BUCKET_BYTES = 2**26
ROW_BITS = 40  # while a row waits in its bucket, the bits above these hold its place there


def in_memory(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.empty(shape, dtype)


def fill_store(
    chunks: Iterable[EncodedRows], segments: Segments, allocate: Allocate
) -> EncodedRows:
    """Put each row in its place, with the writes in runs, as a disk wants them.

    Rows are first appended to the bucket that holds their place. Each bucket is then sorted.
    """
    store: EncodedRows = {}
    rows, places_of = segments.rows, segments.placer()
    height, ends = rows, [0]
    for chunk in chunks:
        if not store:
            store = {k: allocate(k, (rows, *v.shape[1:]), v.dtype) for k, v in chunk.items()}
            height = max(1, BUCKET_BYTES // sum(part[0].nbytes for part in chunk.values()))
            ends = list(range(0, rows, height))
        buckets, within = np.divmod(places_of(chunk["row"]), height)
        chunk = chunk | {"row": chunk["row"] | within << ROW_BITS}
        order = np.argsort(buckets.astype(np.min_scalar_type(len(ends))), kind="stable")
        grouped = {key: np.ascontiguousarray(part).take(order, 0) for key, part in chunk.items()}
        start = 0
        for bucket, size in enumerate(np.bincount(buckets).tolist()):
            for key, part in grouped.items():
                store[key][ends[bucket] : ends[bucket] + size] = part[start : start + size]
            ends[bucket] += size
            start += size
    for start in track(range(0, rows, height), "Shuffling", rows, lambda _: height):
        bucket_rows = slice(start, start + height)
        within = store["row"][bucket_rows] >> ROW_BITS
        store["row"][bucket_rows] &= 2**ROW_BITS - 1
        order = np.empty(len(within), dtype=np.int64)
        order[within] = np.arange(len(within))
        for part in store.values():
            part[bucket_rows] = part[bucket_rows].take(order, 0)
    return store


def tensors(packed: EncodedRows) -> dict[str, Tensor]:
    return {key: as_tensor(part) for key, part in packed.items()}
