"""Cuts encoded rows into batches, moves them to the device, and expands their columns into terms.

`Batches` serves one split of a store, for training or scoring. A `Query` is a batch to predict.
Queries hold every row of the input in its order, and so need neither a split nor a shuffle.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lit_linreg.engine.linalg.conversion import Matrix, as_tensor, float64_blocks
from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.rows import Batch, Unseen, block_rows, select_rows, sparse_block_rows
from lit_linreg.engine.linalg.sparse import csr, is_sparse, parts_of
from lit_linreg.engine.store.narrow_floats import feature_dtype, narrowed
from lit_linreg.engine.tables.encode import EncodedRows, encode_every_row
from lit_linreg.engine.tables.scan import ScannedTable
from lit_linreg.engine.terms.design_matrix import DesignMatrixBuilder
from lit_linreg.engine.terms.fixed_effects import Offsets
from lit_linreg.engine.terms.schema import Schema

T = TypeVar("T")
BatchSize = int | Literal["auto"]

# A rank keeps its rows on the GPU if they take less than this fraction of the GPU's free memory.
MAX_DEVICE_SHARE = 0.5
# The automatic batch size aims at `AUTO_STEPS` steps in an epoch, and is at least `AUTO_MIN_ROWS`.
AUTO_STEPS = 64
AUTO_MIN_ROWS = 32
# A wide step takes time for each term however few rows it has, so a wide epoch has fewer.
WIDE_AUTO_STEPS = 16


class Collator:
    """Turns encoded rows into a `Batch`, as the `collate_fn` of a DataLoader does.

    A label is stored as the index of its level. Its dummy terms are made only here, one batch at a
    time, and so are a formula's terms and the indicators of classes. Features of 16 or 32 bits
    become float64 here too, once they are on the device.

    Args:
        schema: Says which terms to make.
        ranks: The processes that share the rows, and this process's device.
        subtract_effects: Takes the absorbed effects out of a batch, if the model has any.
        sparse_entries: The mean number of entries in a row, if the encoded numbers are sparse.
    """

    def __init__(
        self,
        schema: Schema,
        ranks: Ranks,
        subtract_effects: Callable[[Batch], Batch] | None = None,
        sparse_entries: float | None = None,
    ) -> None:
        self.terms = schema.width
        self.targets = len(schema.targets)
        self.is_wide = schema.is_wide
        self._expand = DesignMatrixBuilder(schema, ranks.device)
        self.block_rows = self._expand.block_rows
        if self.is_wide and sparse_entries is not None:
            self.block_rows = sparse_block_rows(sparse_entries)
        self._classes = schema.classes
        if self._classes is not None:  # The indicators may be far wider than the terms.
            self.block_rows = min(self.block_rows, block_rows(self.targets))
        self.ranks = ranks
        self._subtract_effects = subtract_effects

    def __call__(self, encoded: EncodedRows[Tensor]) -> Batch:
        if encoded.numbers.dtype != torch.float64:
            encoded = replace(encoded, numbers=encoded.numbers.double())
        if is_sparse(encoded.numbers) and not self.is_wide:
            encoded = replace(encoded, numbers=encoded.numbers.to_dense())
        if self._classes is not None and encoded.y.shape[1]:  # Rows to predict have no target.
            encoded = replace(encoded, y=self._classes.indicators(encoded.y))
        batch = self._expand(encoded.arrays())
        return batch if self._subtract_effects is None else self._subtract_effects(batch)


@dataclass(frozen=True, eq=False)
class Batches:
    """The batches of one split of a store. This is our counterpart of a DataLoader.

    The batches are consecutive slices of nearly equal size. Every rank walks through the same
    batches and takes its own share of each, which may be empty. That is why this class is a plain
    iterable: Lightning would shard a DataLoader a second time, and repeat rows to pad the shards.

    Attributes:
        tensors: The whole store, on the CPU.
        span: The positions of the split's rows in the store.
        size: The most rows in a batch, over all ranks.
        collate: Turns a slice of the store into a `Batch`.
        keep_on_device: Whether a slice stays on the GPU once it has been copied there.
        on_device: The slices that have stayed on the GPU, by their positions in the store.
        order: For each position in the store, the index of its row in `tensors`. It is None if the
            rows lie in the store's order.
        epoch_seed: Returns the seed for the order of the batches, and is called as each epoch
            starts. Without it, the batches come in the order of the store.
        change: A last step for each batch, such as that of a fit with instruments.
    """

    tensors: EncodedRows[Tensor]
    span: range
    size: int
    collate: Collator
    keep_on_device: bool
    on_device: dict[range, EncodedRows[Tensor]]
    order: Tensor | None = None
    epoch_seed: Callable[[], list[int]] | None = None
    change: Callable[[Batch], Batch] | None = None

    @classmethod
    def of(
        cls,
        tensors: EncodedRows[Tensor],
        span: range,
        size: int | None,
        collate: Collator,
        order: Tensor | None = None,
    ) -> "Batches":
        """Return batches in the store's order. Without a `size`, each rank's share is one block.

        They stay on the GPU if this rank's rows of the whole store fit in half of its free memory.
        """
        return cls(
            tensors=tensors,
            span=span,
            size=size or collate.block_rows * collate.ranks.size,
            collate=collate,
            keep_on_device=_fits_on_gpu(tensors, collate.ranks),
            on_device={},
            order=order,
        )

    def shuffled(self, epoch_seed: Callable[[], list[int]]) -> "Batches":
        """Return the same batches, in an order that is drawn from `epoch_seed()` in each epoch."""
        return replace(self, epoch_seed=epoch_seed)

    def __len__(self) -> int:
        return math.ceil(len(self.span) / self.size)

    def __iter__(self) -> Iterator[Batch]:
        # This must be a generator, because Lightning makes the iterator before it sets the epoch.
        steps: Iterable[int] = range(len(self))
        if self.epoch_seed is not None:
            steps = map(int, np.random.default_rng(self.epoch_seed()).permutation(len(self)))
        shares = map(self._share, steps)
        if self.keep_on_device:
            slices: Iterable[EncodedRows[Tensor]] = map(self._slice_kept_on_device, shares)
        else:
            slices = copy_to_device(map(self._slice, shares), self.collate.ranks.device)
        batches = map(self.collate, slices)
        yield from batches if self.change is None else map(self.change, batches)

    def _share(self, step: int) -> range:
        """Return the positions in the store of this rank's share of batch number `step`."""
        ranks = self.collate.ranks
        batch = _equal_part(self.span, index=step, parts=len(self))
        return _equal_part(batch, index=ranks.rank, parts=ranks.size)

    def _slice(self, share: range) -> EncodedRows[Tensor]:
        if self.order is None:
            return self.tensors.slice(share.start, share.stop)
        rows = self.order[share.start : share.stop]
        is_consecutive = len(rows) > 0 and bool((rows.diff() == 1).all())
        # A slice may have gaps in memory, which a copy for a GPU would have to pin as well.
        if is_consecutive and self.collate.ranks.device.type == "cpu":
            return self.tensors.slice(int(rows[0]), int(rows[-1]) + 1)
        return self.tensors.map(partial(select_rows, rows=rows))

    def _slice_kept_on_device(self, share: range) -> EncodedRows[Tensor]:
        if share not in self.on_device:
            self.on_device[share] = _to_device(self._slice(share), self.collate.ranks.device)
        return self.on_device[share]


def changed_batches(batches: Iterable[Batch], change: Callable[[Batch], Batch]) -> Iterable[Batch]:
    """Return what `change` makes of each batch.

    `Batches` stay `Batches`, so that the Trainer can still count them and shuffle them.
    """
    if isinstance(batches, Batches):
        return replace(batches, change=change)
    return Reiterable(partial(map, change, batches))


@dataclass(frozen=True)
class Reiterable(Generic[T]):
    """An iterable of unknown length that calls `read` again each time that it is iterated."""

    read: Callable[[], Iterable[T]]

    def __iter__(self) -> Iterator[T]:
        yield from self.read()


class Query(NamedTuple):
    """A batch of rows to predict.

    Attributes:
        x: The terms, shaped (rows, terms). A missing value is NaN, and so is its row's prediction.
        weight: The sample weights, shaped (rows,), if the input has them.
        kept: The input columns to copy to the output, by name.
        offset: The absorbed effects to add to the predictions, shaped (rows, targets).
        levels: The index of each row's level among the model's levels of each absorbed column, or
            `UNSEEN`, shaped (rows, absorbed columns).
        unseen: What a sparse `x` leaves out for levels that the training rows lack.
    """

    x: Tensor
    weight: Tensor | None
    kept: dict[str, pa.Array]
    offset: Tensor | None = None
    levels: Tensor | None = None
    unseen: Unseen | None = None


def automatic_batch_size(rows: int, collate: Collator) -> int:
    """Return the batch size that `batch_size="auto"` stands for, given the number of training rows.

    Whitened SGD needs a few dozen steps in an epoch, and more steps only cost time. A batch is
    never larger than a block, the number of rows that the solvers sum at a time.
    """
    steps = WIDE_AUTO_STEPS if collate.is_wide else AUTO_STEPS
    return min(max(AUTO_MIN_ROWS, math.ceil(rows / steps)), collate.block_rows)


def copy_to_device(
    slices: Iterable[EncodedRows[Tensor]], device: torch.device
) -> Iterator[EncodedRows[Tensor]]:
    """Yield each slice of rows on `device`, given slices that are on the CPU.

    On a GPU, a second CUDA stream copies the next slice from pinned memory while the caller works
    on the current one (double buffering).
    """
    if device.type != "cuda":
        yield from (_to_device(tensors, device) for tensors in slices)
        return
    copy_stream = torch.cuda.Stream(device)
    compute_stream = torch.cuda.current_stream(device)
    previous: EncodedRows[Tensor] | None = None
    for tensors in slices:
        with torch.cuda.stream(copy_stream):
            copied = tensors.map(partial(_start_copy, device=device))
        if previous is not None:
            yield previous
        compute_stream.wait_stream(copy_stream)
        for tensor in _dense_parts(copied):
            tensor.record_stream(compute_stream)
        previous = copied
    if previous is not None:
        yield previous


def array_queries(x: Matrix, device: torch.device) -> Iterator[Query]:
    """Yield the rows of `x`, shaped (rows, terms), as float64 batches on `device`."""
    for _, block in float64_blocks(x, device=device):
        yield Query(x=block, weight=None, kept={})


def table_queries(
    table: ScannedTable, schema: Schema, offsets: Offsets | None, ranks: Ranks
) -> Iterable[Query]:
    """Return every row of a table as batches to predict. Each iteration reads the table again.

    Args:
        table: The table to predict. Its plan names the columns to copy to the output.
        schema: The fitted model's schema, which says how to encode the table.
        offsets: The model's absorbed effects for the table's levels, if it has any.
        ranks: Gives the device. The rows are not divided among the ranks.
    """
    return Reiterable(partial(_read_queries, table, schema, offsets, ranks))


def _to_device(tensors: EncodedRows[Tensor], device: torch.device) -> EncodedRows[Tensor]:
    """Return the same rows on `device`, given rows that are on the CPU."""
    if device.type == "cpu":
        return tensors
    return tensors.map(lambda tensor: tensor.to(device))


def _start_copy(tensor: Tensor, device: torch.device) -> Tensor:
    """Start to copy a tensor to a GPU through pinned memory, and return the copy at once."""
    if not is_sparse(tensor):
        return tensor.pin_memory().to(device, non_blocking=True)
    starts, columns, values = (_start_copy(part, device) for part in parts_of(tensor))
    return csr(starts, columns, values, width=tensor.shape[1])


def _dense_parts(encoded: EncodedRows[Tensor]) -> Iterator[Tensor]:
    """Yield the tensors that hold the rows' memory, of which a sparse matrix has three."""
    for tensor in encoded.arrays().values():
        yield from parts_of(tensor) if is_sparse(tensor) else [tensor]


def _fits_on_gpu(store: EncodedRows[Tensor], ranks: Ranks) -> bool:
    if ranks.device.type != "cuda":
        return False
    bytes_per_rank = sum(tensor.nbytes for tensor in _dense_parts(store)) / ranks.size
    free_bytes, _ = torch.cuda.mem_get_info(ranks.device)
    return bytes_per_rank < MAX_DEVICE_SHARE * free_bytes


def _equal_part(span: range, index: int, parts: int) -> range:
    """Cut `span` into `parts` ranges of nearly equal length, and return the one at `index`."""
    return span[index * len(span) // parts : (index + 1) * len(span) // parts]


def _read_queries(
    table: ScannedTable, schema: Schema, offsets: Offsets | None, ranks: Ranks
) -> Iterator[Query]:
    collate = Collator(
        schema, ranks, subtract_effects=offsets, sparse_entries=table.plan.sparse_entries
    )
    step = collate.block_rows
    dtype = np.dtype(np.float64) if ranks.device.type == "cpu" else feature_dtype(table, schema)
    for chunk, arrays in encode_every_row(table, schema):
        tensors = narrowed(arrays, dtype).map(as_tensor)
        for start in range(0, chunk.size, step):
            encoded = _to_device(tensors.slice(start, start + step), ranks.device)
            batch = collate(encoded)
            if schema.formula is not None:
                # Some factors of a formula turn NaN into a number, so mark those rows again.
                # Without a formula, x has its NaNs already, and may be the encoded array itself.
                has_missing = encoded.numbers.isnan().any(1, keepdim=True)
                if table.plan.panel is not None:  # An absent lag may look like a missing label.
                    lacks_lag = table.plan.panel.lacks_lag(chunk)[start : start + step, None]
                    has_missing |= torch.from_numpy(lacks_lag).to(ranks.device)
                # A formula's sparse rows all have the same number of entries.
                entries = batch.x.values().view(len(batch.x), -1) if is_sparse(batch.x) else batch.x
                entries.masked_fill_(has_missing, np.nan)
            levels = None
            if offsets is not None and encoded.levels is not None:
                levels = offsets.own_codes(encoded.levels)
            yield Query(
                x=batch.x,
                weight=batch.weight,
                kept={name: chunk.columns[name].slice(start, step) for name in table.plan.keep},
                offset=batch.offset,
                levels=levels,
                unseen=batch.unseen,
            )
