"""Makes a `Dataset` from a user's own DataLoader of (x, y) or (x, y, weight) batches.

The training steps use the user's loader as it is. The analytic solution and the full gradient must
see each row exactly once, so they make their own passes over the loader's data. For a loader that
is costly to read, `read_loader.py` reads it once and keeps the rows.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from lit_linreg.data.batch_hooks import same_random_state
from lit_linreg.engine.linalg.conversion import as_block, as_float64
from lit_linreg.engine.linalg.ranks import Ranks, raise_on_all_ranks
from lit_linreg.engine.linalg.rows import WIDE_BLOCK_ENTRIES, Batch, Rows, join
from lit_linreg.engine.linalg.sparse import entries_of, is_sparse
from lit_linreg.engine.linalg.sparse_input import is_sparse_input
from lit_linreg.engine.store.dataset import Dataset, SplitBlocks
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.tables.split import SplitName
from lit_linreg.engine.terms.schema import Schema, check_size
from lit_linreg.errors import InputError

# Makes one pass over a split's loader, and yields its batches as the steps get them.
Reading = Callable[[Iterable[Any], SplitName], Iterable[Any]]


def _as_it_is(loader: Iterable[Any], split: SplitName) -> Iterable[Any]:
    return loader


def dataset_from_loaders(
    name: str,
    train_loader: Any,
    val_loader: Any,
    ranks: Ranks,
    through: Reading = _as_it_is,
    allows_wide: bool = True,
) -> Dataset:
    """Return the rows of a user's loaders as a `Dataset`. Every rank must call this.

    `name` is what reports call the data, and `val_loader` may be None. Every pass goes `through`
    any batch hooks. The first batch gives the number of features and targets, and one pass over
    each loader counts its rows. `allows_wide` is the model's `Objective.allows_wide`.
    """
    with raise_on_all_ranks(ranks):
        check_rereadable(train_loader)
        raw_batch = _first_batch(through(train_loader, "train"))
        first = as_batch(raw_batch)
        check_size({"x": first.x.shape[1]}, allows_wide)
        schema = Schema.numbered(first.x.shape[1], first.y.shape[1])
    loaders: dict[SplitName, Any] = {"train": train_loader}
    if val_loader is not None and val_loader != []:
        loaders["val"] = val_loader
    splits = {
        split: _each_row_once(loader, split, schema, ranks, through)
        for split, loader in loaders.items()
    }
    sizes: dict[str, int] = {split: count_all_rows(rows) for split, rows in splits.items()}
    batch_size = sum(ranks.collect(len(first.x)))
    return Dataset(
        schema=schema,
        provenance=Provenance(name, rows=sum(sizes.values())),
        train=splits["train"],
        val=splits.get("val"),
        test=None,
        blocks=SplitBlocks(splits),
        sizes=sizes,
        batch_size=batch_size,
        steps=math.ceil(sizes["train"] / batch_size),
        batch_rows=batch_size,
        has_row_numbers=_can_read_by_index(train_loader),
        gives_vectors=raw_batch[0].ndim == 1,
    )


def check_one_loader(loaders: Any) -> None:
    """Refuse a list or a dict of DataLoaders, whose batches Lightning would combine."""
    members = list(loaders.values()) if isinstance(loaders, dict) else loaders
    if isinstance(members, list | tuple) and any(isinstance(each, DataLoader) for each in members):
        raise InputError(
            "A fit takes one loader for training and one for validation, not a collection of "
            "them. Join their data with torch's ConcatDataset, or call `trainer.validate` on each "
            "after the fit."
        )


def check_rereadable(loader: Any) -> None:
    """Refuse a training loader that one pass would use up."""
    if isinstance(loader, Iterator):
        raise InputError("The training data is read several times, so it cannot be an iterator.")


def as_batch(batch: Any, device: torch.device | None = None) -> Batch:
    """Return a user's (x, y) or (x, y, weight), or a `Batch`, as a `Batch` of float64 matrices.

    An x or y of shape (rows,) becomes one column, of shape (rows, 1). A sparse x stays sparse only
    if it is wide. A user's dense x and y are moved to any `device` before they are widened.
    """
    if isinstance(batch, Batch):
        if _is_matrix(batch.x) and _is_matrix(batch.y):
            return batch
        # A batch hook has changed a shape or a dtype.
        converted = as_batch((batch.x, batch.y), device)
        return batch._replace(x=converted.x, y=converted.y)
    is_sequence = isinstance(batch, tuple | list) and len(batch) in (2, 3)
    if not is_sequence or not all(isinstance(part, Tensor) and part.ndim for part in batch):
        raise InputError(
            "A batch must be tensors (x, y) or (x, y, weight), with the rows along the first "
            "dimension."
        )
    x = as_block(batch[0]) if is_sparse_input(batch[0]) else _as_columns(batch[0], device)
    y = _as_columns(batch[1], device)
    weight = batch[2].double().flatten() if len(batch) == 3 else None
    has_same_rows = len(y) == len(x) and (weight is None or len(weight) == len(x))
    if x.ndim != 2 or y.ndim != 2 or not has_same_rows:
        shapes = ", ".join(str(tuple(part.shape)) for part in batch)
        raise InputError(f"A batch must be rows x features and rows x targets, not {shapes}.")
    return Batch(x=x, y=y, weight=weight)


def without_weightless_rows(block: Batch) -> Batch:
    """Return `block` less its rows of sample weight 0, after checking a user's weights."""
    if block.weight is None:
        return block
    if not (block.weight >= 0).all():
        raise InputError("A batch has a weight that is negative or missing.")
    return block.take(block.weight > 0)


def count_all_rows(rows: Rows) -> int:
    """Count the rows of all the ranks, in one pass. Every rank must call this."""
    with raise_on_all_ranks(rows.ranks):
        own_rows = sum(len(block.x) for block in rows)
    return sum(rows.ranks.collect(own_rows))


def _is_matrix(values: Tensor) -> bool:
    has_our_layout = values.layout in (torch.strided, torch.sparse_csr)
    return has_our_layout and values.ndim == 2 and values.dtype == torch.float64


def _as_columns(values: Tensor, device: torch.device | None) -> Tensor:
    values = as_float64(values.to_dense(), device)
    return values[:, None] if values.ndim == 1 else values


def _first_batch(loader: Iterable[Any]) -> Any:
    with same_random_state():
        first = next(iter(loader), None)
    if first is None:
        raise InputError("The training loader has no batches.")
    return first


def _each_row_once(
    loader: Any, split: SplitName, schema: Schema, ranks: Ranks, through: Reading
) -> Rows:
    """Return the loader's rows as `Rows`, for this rank to sum over.

    Where the loader's dataset can be read by index, a new loader deals its rows out to the ranks in
    order. Each row then occurs once, even if the user's loader shuffles, pads its shards or drops
    its last batch. Any other loader is read as it is.
    """
    if _can_read_by_index(loader):
        loader = DataLoader(
            loader.dataset,
            batch_size=loader.batch_size,
            sampler=range(ranks.rank, len(loader.dataset), ranks.size),
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
        )
    elif _is_not_sharded_yet(loader):
        ranks = Ranks(device=ranks.device)  # Every rank has all the rows, and sums them alone.
    return Rows(
        read=lambda: _join_sparse(_read_blocks(through(loader, split), ranks)),
        terms=schema.width,
        targets=len(schema.targets),
        ranks=ranks,
    )


def _can_read_by_index(loader: Any) -> bool:
    """Return whether `loader` batches an indexable dataset with one of torch's plain samplers.

    A user's own sampler may choose only some of the rows, and hides which row is which.
    """
    return (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and type(loader.sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
        and loader.batch_size is not None
    )


def _is_not_sharded_yet(loader: Any) -> bool:
    """Return whether `loader` still lacks the DistributedSampler that Lightning adds later."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return not isinstance(loader.sampler, DistributedSampler)


def _read_blocks(loader: Iterable[Any], ranks: Ranks) -> Iterator[Batch]:
    """Yield the batches on this rank's device, with row numbers, less rows of sample weight 0."""
    seen = 0
    with same_random_state():
        for batch in loader:
            block = as_batch(batch, ranks.device)
            block = block.apply(lambda tensor: tensor.detach().to(ranks.device))
            # The ranks take turns, so this rank's i-th row is row i * size + rank of the whole.
            positions = torch.arange(seen, seen + len(block.x), device=ranks.device)
            block = block._replace(row=positions * ranks.size + ranks.rank)
            seen += len(positions)
            yield without_weightless_rows(block)


def _join_sparse(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Join sparse batches into blocks, because a product takes time for each term of each block."""
    waiting: list[Batch] = []
    entries = 0
    for batch in batches:
        if not is_sparse(batch.x):
            yield batch
            continue
        waiting.append(batch)
        entries += entries_of(batch.x)
        if entries >= WIDE_BLOCK_ENTRIES:
            yield join(waiting)
            waiting = []
            entries = 0
    if waiting:
        yield join(waiting)
