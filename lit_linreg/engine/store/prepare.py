"""From encoded rows to the batches and the passes of each split.

Absorbing the effects of a table's training rows, and what is said of that.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch

from lit_linreg.engine.linalg.effects.demean import Absorption, absorb
from lit_linreg.engine.linalg.folds import Folding
from lit_linreg.engine.linalg.gram import Gram, Summed
from lit_linreg.engine.linalg.rows import Batch, Ranks, Rows, block_rows
from lit_linreg.engine.progress import track
from lit_linreg.engine.store.batches import (
    Batches,
    Feed,
    Piece,
    Stream,
    automatic_batch_size,
    on_device,
)
from lit_linreg.engine.store.dataset import Absorbed, Dataset, Members
from lit_linreg.engine.store.shuffle import tensors
from lit_linreg.engine.tables.encode import EncodedRows
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.tables.split import Name, Segments
from lit_linreg.engine.terms.design_matrix import Expander
from lit_linreg.engine.terms.fixed_effects import Ids, unseen_notes
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError, Note, counted, listing

MAX_ENTRIES = 2**29  # levels x (terms + targets), which is 4 GB
MAX_HELD_ENTRIES = 2**24  # of the rows, which is 128 MB


def absorb_columns(
    train: Rows, ids: dict[str, Ids], provenance: Provenance
) -> tuple[Absorbed, list[Note]]:
    """`ids` are those of all the splits, by column. Every rank must call this."""
    levels = [len(each) for each in ids.values()]
    if sum(levels) * (train.terms + train.targets) > MAX_ENTRIES:
        raise InputError(
            f"The effects of {sum(levels):,} levels (--data.absorb) on {train.terms:,} terms would "
            "take over 4 GB. Fit fewer terms, or absorb their columns of labels too."
        )
    absorption = absorb(train, levels, provenance.clusters, hold=can_be_held(provenance, train))
    trained, unseen = [], {}
    for (column, each), has_rows in zip(ids.items(), absorption.trained, strict=True):
        trained.append(each.only(has_rows.numpy()))
        unseen[column] = each.only(~has_rows.numpy())
    return Absorbed(absorption, trained), [*_notes(absorption, list(ids)), *unseen_notes(unseen)]


def can_be_held(provenance: Provenance, train: Rows) -> bool:
    """Whether the rows that the effects leave are few enough to keep in memory."""
    return provenance.rows * (train.terms + 2 * train.targets + 3) <= MAX_HELD_ENTRIES


def _notes(absorption: Absorption, columns: list[str]) -> list[Note]:
    counts, notes = absorption.counts, []
    if counts.singletons:
        message = (
            f"Singletons: {counted(counts.singletons, 'row')}. Each has an effect to itself and "
            "is fitted exactly, which flatters the training scores. The errors leave them out."
        )
        notes.append(Note("singletons", message))
    if counts.sets > 1:
        message = (
            f"The levels of {listing(columns)} fall into {counts.sets:,} sets that no row "
            "connects. The coefficients are sound, but effects compare, and new pairs of levels "
            "can be predicted, only within a set."
        )
        notes.append(Note("effects_disconnected", message))
    if not absorption.converged:
        message = (
            f"The absorbed effects have not converged after {counted(absorption.steps, 'step')}: "
            f"they are off by {absorption.error:.0e} of a column's spread or more, and so both "
            "solvers' weights may be wrong. Few rows link the levels; absorb fewer columns."
        )
        notes.append(Note("effects_not_converged", message))
    return notes


BatchSize = int | Literal["auto"]
Expand = Callable[[Piece], Batch]


@dataclass(frozen=True)
class Loaded:
    """Encoded rows: the store, or a way to stream a rank's share of some spans of it."""

    schema: Schema
    provenance: Provenance
    rows: EncodedRows | Callable[[Sequence[range], Ranks], Iterable[EncodedRows]]
    segments: Segments
    gram: Gram | None = None  # of the training rows, if they were summed as they were checked
    ids: Sequence[Ids] = ()  # that the codes of each absorbed column stand for


def prepare_rows(
    loaded: Loaded,
    schema: Schema,
    ranks: Ranks,
    batch_size: BatchSize,
) -> tuple[Dataset, dict[Name, Iterable[Batch]]]:
    """The rows ready to fit, and the batches of each split. Every rank must call this."""
    if len(set(ranks.collect(loaded.provenance.recipe or loaded.provenance.checksum))) > 1:
        raise InputError(f"The ranks have read different data from {loaded.provenance.name}.")
    segments, spans = loaded.segments, loaded.segments.spans
    train_rows = len(spans["train"])
    terms = len(schema.terms)
    if batch_size == "auto":
        batch_size = automatic_batch_size(train_rows, terms)
    notes = [] if schema.formula is None else schema.formula.notes()
    expand, absorbed = expansion(schema, ranks), None
    if schema.absorbed:
        raw = make_batches(loaded, expand, terms, ranks, {"train": spans["train"]}, None)["train"]
        train = Rows(
            partial(_tracked, raw, train_rows // ranks.size), terms, len(schema.targets), ranks
        )
        ids = dict(zip(schema.absorbed, loaded.ids, strict=True))
        absorbed, effect_notes = absorb_columns(train, ids, loaded.provenance)
        expand = expansion(schema, ranks, then=absorbed.absorption.subtraction)
        notes += effect_notes
    batches = make_batches(loaded, expand, terms, ranks, spans, batch_size)
    rows = {
        name: Rows(
            read=partial(_tracked, batches[name], len(span) // ranks.size),
            terms=terms,
            targets=len(schema.targets),
            ranks=ranks,
        )
        for name, span in spans.items()
        if span
    }
    mixed = partial(_mixed, loaded, expand, terms, ranks) if callable(loaded.rows) else None
    if absorbed is not None and can_be_held(loaded.provenance, rows["train"]):
        rows["train"], mixed = absorbed.absorption.train, None
    if loaded.gram is not None and ranks.size == 1:
        rows["train"] = replace(rows["train"], read=Summed(rows["train"].read, loaded.gram))
    steps = -(-train_rows // batch_size)
    prepared = Dataset(
        schema=schema,
        provenance=replace(loaded.provenance, notes=[*loaded.provenance.notes, *notes]),
        train=rows["train"],
        val=rows.get("val"),
        test=rows.get("test"),
        sizes={name: len(span) for name, span in spans.items()},
        batch_size=min(batch_size, train_rows),
        steps=steps,
        batch_rows=train_rows / steps,
        mixed=mixed,
        absorbed=absorbed,
        folding=Folding(
            parts=segments.parts,
            part_of=lambda row: torch.from_numpy(segments.part_of(row.numpy())),
            order=segments.split.order,
            asked=segments.split.folds > 0,
        ),
    )
    return prepared, batches


def expansion(schema: Schema, ranks: Ranks, then: Callable[[Batch], Batch] | None = None) -> Expand:
    """From stored rows to a block of terms, and `then` to what absorbed effects leave of it."""
    expander = Expander(schema, ranks.device)
    return expander if then is None else lambda piece: then(expander(piece))


def _mixed(
    loaded: Loaded, expand: Expand, terms: int, ranks: Ranks
) -> Iterator[tuple[Batch, Members]]:
    """One pass for all the splits. Each block lies in one of them."""
    spans = [span for span in loaded.segments.spans.values() if span]
    for block in _stream(loaded, expand, terms, ranks, spans):
        assert block.row is not None
        members = loaded.segments.members(block.row[:1].cpu().numpy())
        yield block, {name: slice(None) for name, found in members.items() if len(found)}


def _stream(
    loaded: Loaded, expand: Expand, terms: int, ranks: Ranks, spans: list[range]
) -> Iterator[Batch]:
    assert callable(loaded.rows)
    most = block_rows(terms)  # dummies are expanded for this many rows at most
    pieces = (
        {key: part[start : start + most] for key, part in packed.items()}
        for packed in map(tensors, loaded.rows(spans, ranks))
        for start in range(0, len(packed["y"]), most)
    )
    return map(expand, on_device(pieces, ranks.device))


def make_batches(
    loaded: Loaded,
    expand: Expand,
    terms: int,
    ranks: Ranks,
    spans: dict[Name, range],
    train_size: int | None,
) -> dict[Name, Iterable[Batch]]:
    """Without a `train_size`, the training batches are as large as the others."""
    rows = loaded.rows
    if not callable(rows):
        feed, large = Feed(rows, expand, ranks), block_rows(terms) * ranks.size
        return {
            n: Batches(feed, s, train_size if n == "train" and train_size else large)
            for n, s in spans.items()
        }
    stream = partial(_stream, loaded, expand, terms, ranks)
    return {name: Stream(partial(stream, [span])) for name, span in spans.items()}


def _tracked(batches: Iterable[Batch], rows: int) -> Iterable[Batch]:
    if rows < 10**6 or isinstance(batches, Stream):  # a stream has a bar of its own
        return batches
    return track(batches, "Summing over the rows", rows, lambda block: len(block.x))
