"""Batches: slices of the store. Every rank walks the same ones, and takes its share of each."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lit_linreg.engine.linalg.rows import Batch, Ranks, block_rows
from lit_linreg.engine.store.shuffle import tensors
from lit_linreg.engine.tables.encode import EncodedRows

T = TypeVar("T")
Piece = dict[str, Tensor]
MAX_DEVICE_SHARE = 0.5  # of the free memory
AUTO_STEPS = 64


class Query(NamedTuple):
    """A batch to predict. Where x is missing it is NaN, and so is the prediction."""

    x: Tensor
    weight: Tensor | None
    kept: dict[str, pa.Array]  # input columns to copy to the output
    offset: Tensor | None = None  # (rows, targets) the absorbed effects, to add to the predictions
    levels: Tensor | None = None  # (rows, absorbed columns) the model's codes, or UNSEEN


def automatic_batch_size(rows: int, terms: int) -> int:
    """Whitened SGD needs a few dozen steps an epoch; more of them only cost time."""
    return min(max(32, -(-rows // AUTO_STEPS)), block_rows(terms))


class Feed:
    """Brings this rank's pieces of the store to its device."""

    def __init__(self, store: EncodedRows, expand: Callable[[Piece], Batch], ranks: Ranks) -> None:
        self.ranks, self._store = ranks, tensors(store)
        self._expand = expand
        self._resident: dict[range, Piece] | None = None
        if ranks.device.type == "cuda":
            share = sum(part.nbytes for part in store.values()) / ranks.size
            if share < MAX_DEVICE_SHARE * torch.cuda.mem_get_info(ranks.device)[0]:
                self._resident = {}

    def blocks(self, spans: Iterable[range]) -> Iterator[Batch]:
        if self._resident is not None:
            return map(self._expand, map(self._kept, spans))
        pieces = map(self._piece, spans)
        return map(self._expand, on_device(pieces, self.ranks.device))

    def _piece(self, span: range) -> Piece:
        return {key: part[span.start : span.stop] for key, part in self._store.items()}

    def _kept(self, span: range) -> Piece:
        assert self._resident is not None
        if span not in self._resident:
            piece = self._piece(span)
            self._resident[span] = {key: part.to(self.ranks.device) for key, part in piece.items()}
        return self._resident[span]


def on_device(pieces: Iterable[Piece], device: torch.device) -> Iterator[Piece]:
    """On a GPU, the next piece is copied from pinned memory while this one is in use."""
    if device.type != "cuda":
        yield from ({key: part.to(device) for key, part in piece.items()} for piece in pieces)
        return
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    ready: Piece | None = None
    for piece in pieces:
        with torch.cuda.stream(copying):
            sent = {k: part.pin_memory().to(device, non_blocking=True) for k, part in piece.items()}
        if ready is not None:
            yield ready
        computing.wait_stream(copying)
        for part in sent.values():
            part.record_stream(computing)
        ready = sent
    if ready is not None:
        yield ready


@dataclass(frozen=True)
class Batches:
    """Batches of nearly equal size, at most `size` rows over all ranks. A share may be empty.

    This is a plain iterable: in a DataLoader, Lightning would shard it again and repeat rows.
    """

    feed: Feed
    span: range
    size: int
    seed: Callable[[], list[int]] | None = None  # of the order, asked for as each epoch starts

    def __len__(self) -> int:
        return -(-len(self.span) // self.size)

    def __iter__(self) -> Iterator[Batch]:
        # A generator, since Lightning makes the iterator before it sets the epoch.
        steps = len(self)
        order = None if self.seed is None else np.random.default_rng(self.seed()).permutation(steps)
        yield from self.feed.blocks(map(self._share, range(steps) if order is None else order))

    def _share(self, step: int | np.integer) -> range:
        ranks, rows, steps = self.feed.ranks, len(self.span), len(self)
        batch = self.span[int(step) * rows // steps : (int(step) + 1) * rows // steps]
        size = len(batch)
        return batch[ranks.rank * size // ranks.size : (ranks.rank + 1) * size // ranks.size]


@dataclass(frozen=True)
class Stream(Generic[T]):
    """Batches of unknown number, read afresh from the files on each pass."""

    read: Callable[[], Iterable[T]]

    def __iter__(self) -> Iterator[T]:
        yield from self.read()
