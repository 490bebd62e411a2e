"""Builds the `Dataset` of a fit from the store or stream that a DataModule has loaded.

Fixed effects are absorbed here. Their mathematics is in `linalg/effects/`, and this module adds
the limits on memory, the ids of the levels, and the notes for the user.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch

from lit_linreg.engine.linalg.effects.demean import Absorption, absorb
from lit_linreg.engine.linalg.folds import FoldAssignment
from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.rows import Batch, Rows
from lit_linreg.engine.progress import track
from lit_linreg.engine.store.array_storage import ArrayView
from lit_linreg.engine.store.batches import (
    Batches,
    BatchSize,
    Collator,
    Reiterable,
    automatic_batch_size,
)
from lit_linreg.engine.store.dataset import Absorbed, Dataset, SplitBlocks
from lit_linreg.engine.store.storage import Storage, Stream
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.tables.split import Partition, SplitName
from lit_linreg.engine.terms.absent_levels import indicator_schema
from lit_linreg.engine.terms.fixed_effects import unseen_notes
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError, Note, counted, listing

# A pass over a store shows a progress bar if a rank has at least this many rows.
MIN_ROWS_FOR_PROGRESS = 10**6

# The effects have levels x (terms + targets) entries. This many take 4 GB.
MAX_EFFECT_ENTRIES = 2**29
# The demeaned rows are kept in memory if they have at most this many entries, which take 128 MB.
MAX_DEMEANED_ENTRIES = 2**24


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
    notes = schema.effective_formula.notes()

    collate = Collator(schema, ranks, sparse_entries=storage.sparse_entries)
    if batch_size == "auto":
        batch_size = automatic_batch_size(train_rows, collate)
    absorbed = None
    if schema.absorbed:
        absorbed, effect_notes = _absorb_columns(storage, schema, collate)
        collate = Collator(schema, ranks, subtract_effects=absorbed.absorption.within)
        notes += effect_notes

    loaders: dict[SplitName, Iterable[Batch]] = {
        "train": storage.batches(spans["train"], collate, batch_size),
        "val": storage.batches(spans["val"], collate),
        "test": storage.batches(spans["test"], collate),
    }
    splits = {name: _as_rows(loaders[name], span, collate) for name, span in spans.items() if span}
    if schema.is_wide:  # Each block of a pass takes time for every term, so they should be few.
        splits["train"] = _as_rows(
            storage.batches(spans["train"], collate), spans["train"], collate
        )
    if isinstance(storage, ArrayView) and not storage.is_shuffled:
        splits["train"] = replace(splits["train"], sample=storage.sample(collate))
    elif isinstance(storage, Stream) and storage.sample is not None:
        sample = storage.sample.apply(lambda part: part.to(ranks.device))
        splits["train"] = replace(splits["train"], sample=sample)

    blocks: Iterable[tuple[SplitName, Batch]]
    is_streamed = False
    train_gram = None
    if absorbed is not None and _can_hold_demeaned_rows(provenance, splits["train"]):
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
        fold_assignment=_assign_folds(storage.partition),
        level_rows=None
        if schema.absorbed or schema.is_wide
        else _level_rows(storage, schema, ranks),
        absorbed=absorbed,
    )


def _absorb_columns(
    storage: Storage, schema: Schema, collate: Collator
) -> tuple[Absorbed, list[Note]]:
    """Estimate fixed effects from the training rows, and return them with notes for the user."""
    provenance = storage.provenance
    span = storage.partition.spans["train"]
    train = _as_rows(storage.batches(span, collate), span, collate)
    # These are the ids of all the splits, so some levels may have no training rows.
    ids = dict(zip(schema.absorbed, storage.absorbed_ids, strict=True))
    levels = [len(column_ids) for column_ids in ids.values()]
    if sum(levels) * (train.terms + train.targets) > MAX_EFFECT_ENTRIES:
        raise InputError(
            f"The effects of {sum(levels):,} levels (--data.absorb) on {train.terms:,} terms would "
            "need over 4 GB of memory. Fit fewer terms, or absorb the other categorical columns "
            "too."
        )
    hold = _can_hold_demeaned_rows(provenance, train)
    absorption = absorb(train, levels, provenance.clusters, hold=hold)
    trained = []
    unseen = {}
    for (column, column_ids), is_trained in zip(ids.items(), absorption.trained, strict=True):
        trained.append(column_ids.only(is_trained.numpy()))
        unseen[column] = column_ids.only(~is_trained.numpy())
    notes = [*_absorption_notes(absorption, list(ids)), *unseen_notes(unseen)]
    return Absorbed(absorption, trained), notes


def _can_hold_demeaned_rows(provenance: Provenance, train: Rows) -> bool:
    """Return whether the rows are few enough to keep in memory with their effects subtracted."""
    # A row has terms, targets and their offsets, a sample weight, a cluster and a row number.
    entries_per_row = train.terms + 2 * train.targets + 3
    return provenance.rows * entries_per_row <= MAX_DEMEANED_ENTRIES


def _check_ranks_have_same_rows(storage: Storage, ranks: Ranks) -> None:
    provenance = storage.provenance
    if len(set(ranks.collect(provenance.recipe or provenance.checksum))) > 1:
        raise InputError(f"The ranks have read different data from {provenance.name}.")


def _as_rows(batches: Iterable[Batch], span: range, collate: Collator) -> Rows:
    """Wrap a split's batches as `Rows` for the solvers. `span` is its range of positions."""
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


def _level_rows(storage: Storage, schema: Schema, ranks: Ranks) -> Rows | None:
    """Return `Dataset.level_rows`. Nothing is built for them until they are read."""
    indicators = indicator_schema(schema)
    if indicators is None:
        return None

    def read() -> Iterable[Batch]:
        return storage.batches(storage.partition.spans["train"], Collator(indicators, ranks))

    return Rows(read=read, terms=len(indicators.terms), targets=len(schema.targets), ranks=ranks)


def _assign_folds(partition: Partition) -> FoldAssignment:
    return FoldAssignment(
        parts=partition.parts,
        part_of=lambda row: torch.from_numpy(partition.part_of(row.numpy())),
        order=partition.split.order,
        asked=partition.split.folds > 0,
    )


def _absorption_notes(absorption: Absorption, columns: list[str]) -> list[Note]:
    counts = absorption.counts
    notes = []
    if counts.singletons:
        message = (
            "The training scores are too optimistic for "
            f"{counted(counts.singletons, 'singleton row')}. A singleton has an absorbed effect of "
            "its own, so it is fitted exactly. The standard errors leave such rows out."
        )
        notes.append(Note("singletons", message))
    if counts.sets > 1:
        message = (
            f"The levels of {listing(columns)} form {counts.sets:,} separate sets that no row "
            "connects. The coefficients are valid, but you can compare effects, and predict new "
            "pairs of levels, only within one set."
        )
        notes.append(Note("effects_disconnected", message))
    if not absorption.converged:
        message = (
            "The weights of both solvers may be wrong, because the absorbed effects have not "
            f"converged after {counted(absorption.steps, 'step')}. Their error is at least "
            f"{absorption.error:.0e} of a column's spread. Few rows link the levels, so absorb "
            "fewer columns."
        )
        notes.append(Note("effects_not_converged", message))
    return notes
