"""Builds the `Dataset` of a fit from the store or stream that a DataModule has loaded."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch

from lit_linreg.engine.linalg.folds import FoldAssignment
from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.rows import Batch, Rows
from lit_linreg.engine.progress import track
from lit_linreg.engine.store.absorb import absorb_columns, can_hold_demeaned_rows
from lit_linreg.engine.store.batches import (
    Batches,
    BatchSize,
    Collator,
    Reiterable,
    automatic_batch_size,
)
from lit_linreg.engine.store.dataset import Absorbed, Dataset, SplitBlocks
from lit_linreg.engine.store.storage import Storage, Stream
from lit_linreg.engine.tables.split import Partition, SplitName
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError, Note

# A pass over a store shows a progress bar if a rank has at least this many rows.
MIN_ROWS_FOR_PROGRESS = 10**6


def prepare_dataset(
    storage: Storage, schema: Schema, ranks: Ranks, batch_size: BatchSize
) -> Dataset:
    """Return the dataset that serves the rows of `storage` as the terms of `schema`.

    If the schema absorbs columns, their fixed effects are estimated here, and subtracted from the
    rows of every split. Every rank must call this.
    """
    _check_ranks_have_same_rows(storage, ranks)
    provenance = storage.provenance
    spans = storage.partition.spans
    train_rows = len(spans["train"])
    if batch_size == "auto":
        batch_size = automatic_batch_size(train_rows, len(schema.terms))
    notes = [] if schema.formula is None else schema.formula.notes()

    collate = Collator(schema, ranks)
    absorbed = None
    if schema.absorbed:
        absorbed, effect_notes = _absorb(storage, schema, collate)
        collate = Collator(schema, ranks, subtract_effects=absorbed.absorption.subtraction)
        notes += effect_notes

    loaders: dict[SplitName, Iterable[Batch]] = {
        "train": storage.batches(spans["train"], collate, batch_size),
        "val": storage.batches(spans["val"], collate),
        "test": storage.batches(spans["test"], collate),
    }
    splits = {name: _as_rows(loaders[name], span, collate) for name, span in spans.items() if span}

    blocks: Iterable[tuple[SplitName, Batch]]
    is_streamed = False
    train_gram = None
    if absorbed is not None and can_hold_demeaned_rows(provenance, splits["train"]):
        splits["train"] = absorbed.absorption.train  # Absorbing has left these rows in memory.
        blocks = SplitBlocks(splits)
    elif isinstance(storage, Stream):
        blocks = Reiterable(partial(storage.read_all_splits, collate))
        is_streamed = True
        train_gram = storage.gram if ranks.size == 1 else None
    else:
        blocks = SplitBlocks(splits)

    steps = math.ceil(train_rows / batch_size)
    return Dataset(
        schema=schema,
        provenance=replace(provenance, notes=[*provenance.notes, *notes]),
        train=splits["train"],
        val=splits.get("val"),
        test=splits.get("test"),
        blocks=blocks,
        sizes={name: len(span) for name, span in spans.items()},
        batch_size=min(batch_size, train_rows),
        steps=steps,
        batch_rows=train_rows / steps,
        loaders=loaders,
        is_streamed=is_streamed,
        train_gram=train_gram,
        folding=_folding(storage.partition),
        absorbed=absorbed,
    )


def _check_ranks_have_same_rows(storage: Storage, ranks: Ranks) -> None:
    provenance = storage.provenance
    if len(set(ranks.collect(provenance.recipe or provenance.checksum))) > 1:
        raise InputError(f"The ranks have read different data from {provenance.name}.")


def _absorb(storage: Storage, schema: Schema, collate: Collator) -> tuple[Absorbed, list[Note]]:
    span = storage.partition.spans["train"]
    train = _as_rows(storage.batches(span, collate), span, collate)
    ids = dict(zip(schema.absorbed, storage.absorbed_ids, strict=True))
    return absorb_columns(train, ids, storage.provenance)


def _as_rows(batches: Iterable[Batch], span: range, collate: Collator) -> Rows:
    """Wrap the batches of `span` as `Rows`, the form in which the solvers make their passes."""
    return Rows(
        read=partial(_with_progress, batches, len(span) // collate.ranks.size),
        terms=collate.terms,
        targets=collate.targets,
        ranks=collate.ranks,
    )


def _with_progress(batches: Iterable[Batch], rows: int) -> Iterable[Batch]:
    # Only a store's batches need a bar, because a stream's reader shows its own.
    if isinstance(batches, Batches) and rows >= MIN_ROWS_FOR_PROGRESS:
        return track(batches, "Summing over the rows", rows, lambda batch: len(batch.x))
    return batches


def _folding(partition: Partition) -> FoldAssignment:
    return FoldAssignment(
        parts=partition.parts,
        part_of=lambda row: torch.from_numpy(partition.part_of(row.numpy())),
        order=partition.split.order,
        asked=partition.split.folds > 0,
    )
