"""Someone else's DataLoader of (x, y) batches, seen as rows."""

from collections.abc import Iterable, Iterator
from functools import partial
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

from lit_linreg.data.ranks import raise_on_all_ranks
from lit_linreg.engine.linalg.rows import Batch, Ranks, Rows
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError


def as_batch(batch: Any) -> Batch:
    """Our own batch as it is; another's (x, y) or (x, y, weight) as 2-D float64."""
    if isinstance(batch, Batch):
        return batch
    pair = isinstance(batch, tuple | list) and len(batch) in (2, 3)
    if not pair or not all(isinstance(part, Tensor) and part.ndim for part in batch):
        raise InputError("A batch must be tensors (x, y) or (x, y, weight), with rows first.")
    x, y, *weight = (part.double() for part in batch)
    x, y = (part[:, None] if part.ndim == 1 else part for part in (x, y))
    if x.ndim != 2 or y.ndim != 2 or len(x) != len(y) or any(w.numel() != len(x) for w in weight):
        shapes = ", ".join(str(tuple(part.shape)) for part in batch)
        raise InputError(f"A batch must be rows x features and rows x targets, not {shapes}.")
    return Batch(x, y, *(part.flatten() for part in weight))


def _first_batch(loader: Iterable[Any]) -> Any:
    if isinstance(loader, Iterator):
        raise InputError("The training data is read several times, so it cannot be an iterator.")
    with torch.random.fork_rng(devices=[]):
        first = next(iter(loader), None)
    if first is None:
        raise InputError("The training loader has no batches.")
    return first


def prepare_foreign(name: str, train_loader: Any, val_loader: Any, ranks: Ranks) -> Dataset:
    """`val_loader` may be None. Every rank must call this."""
    with raise_on_all_ranks(ranks):
        batch = _first_batch(train_loader)
        first = as_batch(batch)
        schema = Schema.numbered(first.x.shape[1], first.y.shape[1])
    splits = {"train": _rows(train_loader, schema, ranks)}
    if val_loader is not None and val_loader != []:
        splits["val"] = _rows(val_loader, schema, ranks)
    sizes = {split: _count(rows) for split, rows in splits.items()}
    batch_size = sum(ranks.collect(len(first.x)))
    return Dataset(
        schema=schema,
        provenance=Provenance(name, rows=sum(sizes.values())),
        train=splits["train"],
        val=splits.get("val"),
        test=None,
        sizes=sizes,
        batch_size=batch_size,
        steps=-(-sizes["train"] // batch_size),
        batch_rows=batch_size,
        has_row_numbers=_has_row_numbers(train_loader),
        gives_vectors=batch[0].ndim == 1,
    )


def _count(rows: Rows) -> int:
    return sum(rows.ranks.collect(sum(len(block.x) for block in rows)))


def _has_row_numbers(loader: Any) -> bool:
    """Whether we can read its dataset by index. A user's own sampler hides which row is which."""
    return (
        isinstance(loader, DataLoader)
        and not isinstance(loader.dataset, IterableDataset)
        and type(loader.sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
        and loader.batch_size is not None
    )


def _rows(loader: Any, schema: Schema, ranks: Ranks) -> Rows:
    """Each row once, however the loader shuffles, pads its shards or drops its last batch."""
    if _has_row_numbers(loader):
        loader = DataLoader(
            loader.dataset,
            loader.batch_size,
            sampler=range(ranks.rank, len(loader.dataset), ranks.size),
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
        )
    elif _is_not_sharded_yet(loader):
        ranks = Ranks(device=ranks.device)  # every rank has all the rows
    return Rows(partial(_blocks, loader, ranks), len(schema.terms), len(schema.targets), ranks)


def _is_not_sharded_yet(loader: Any) -> bool:
    """Lightning adds its DistributedSampler only when training starts."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return not isinstance(loader.sampler, DistributedSampler)


def _blocks(loader: Iterable[Any], ranks: Ranks) -> Iterator[Batch]:
    seen = 0
    with torch.random.fork_rng(devices=[]):  # our passes must not change the training's shuffle
        for batch in loader:
            block = as_batch(batch).apply(lambda part: part.detach().to(ranks.device))
            places = torch.arange(seen, seen + len(block.x), device=ranks.device)
            block = block._replace(row=places * ranks.size + ranks.rank)
            seen += len(places)
            if block.weight is not None and not (block.weight >= 0).all():
                raise InputError("A batch has a weight that is negative or missing.")
            yield block if block.weight is None else block.take(block.weight > 0)
