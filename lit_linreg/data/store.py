"""The store of rows: encoded once and shuffled once, in memory or mapped from disk."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_linreg.data.encoding import Packed
from lit_linreg.data.split import Split
from lit_linreg.linalg.rows import Block
from lit_linreg.progress import track
from lit_linreg.schema import Schema
from lit_linreg.tensors import as_tensor

Allocate = Callable[[str, tuple[int, ...], np.dtype[Any]], NDArray[Any]]
BUCKET_BYTES = 2**26


def in_memory(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.empty(shape, dtype)


def fill_store(chunks: Iterable[Packed], rows: int, split: Split, allocate: Allocate) -> Packed:
    """Put each row in its place, with the writes in runs, as a disk wants them.

    Rows are first appended to the bucket that holds their place. Each bucket is then sorted.
    """
    store: Packed = {}
    height, ends = rows, [0]
    for chunk in chunks:
        if not store:
            store = {k: allocate(k, (rows, *v.shape[1:]), v.dtype) for k, v in chunk.items()}
            height = max(1, BUCKET_BYTES // sum(part[0].nbytes for part in chunk.values()))
            ends = list(range(0, rows, height))
        buckets = split.places(chunk["row"], rows) // height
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
        order = np.argsort(split.places(np.asarray(store["row"][bucket_rows]), rows))
        for part in store.values():
            part[bucket_rows] = part[bucket_rows].take(order, 0)
    return store


def tensors(packed: Packed) -> dict[str, Tensor]:
    return {key: as_tensor(part) for key, part in packed.items()}


class Expander:
    """Turns level codes into dummy terms, a batch at a time and on the batch's device."""

    def __init__(self, schema: Schema, device: torch.device) -> None:
        self._width = len(schema.terms)
        self._labels: list[tuple[slice, Tensor]] = []
        numbers, start = [], 0
        for column in schema.columns:
            if column.kind == "label":  # a row for each level, and a last one for UNSEEN (-1)
                shares = torch.tensor([column.shares], dtype=torch.float64)
                table = torch.cat([torch.eye(len(column.levels), dtype=torch.float64), shares])
                table = table[:, int(column.reference) :].contiguous().to(device)
                self._labels.append((slice(start, start + table.shape[1]), table))
            else:
                numbers.append(start)
            start += len(column.terms)
        self._numbers = torch.tensor(numbers, dtype=torch.long, device=device)

    def __call__(self, packed: dict[str, Tensor]) -> Block:
        x = packed["numbers"]
        if self._labels:
            x = x.new_empty(len(x), self._width).index_copy_(1, self._numbers, x)
            for (terms, table), codes in zip(self._labels, packed["codes"].T, strict=True):
                x[:, terms] = table[codes]
        return Block(x, packed["y"], packed.get("weight"), packed.get("cluster"), packed.get("row"))
