"""From encoded rows to the batches and the passes of each split."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch

from lit_linreg.data.absorbing import absorb_columns, can_be_held
from lit_linreg.data.batches import Batches, Feed, Piece, Stream, automatic_batch_size, on_device
from lit_linreg.data.store import tensors
from lit_linreg.errors import InputError
from lit_linreg.linalg.folding import Folding
from lit_linreg.linalg.gram import Gram, Summed
from lit_linreg.linalg.rows import Block, Ranks, Rows, block_rows
from lit_linreg.report.progress import track
from lit_linreg.tables.encoding import Packed
from lit_linreg.tables.segments import Segments
from lit_linreg.tables.split import Name
from lit_linreg.terms.expansion import Expander
from lit_linreg.terms.ids import Ids
from lit_linreg.terms.prepared import Members, Prepared
from lit_linreg.terms.provenance import Provenance
from lit_linreg.terms.schema import Schema

BatchSize = int | Literal["auto"]
Expand = Callable[[Piece], Block]


@dataclass(frozen=True)
class Loaded:
    """Encoded rows: the store, or a way to stream a rank's share of some spans of it."""

    schema: Schema
    provenance: Provenance
    rows: Packed | Callable[[Sequence[range], Ranks], Iterable[Packed]]
    segments: Segments
    gram: Gram | None = None  # of the training rows, if they were summed as they were checked
    ids: Sequence[Ids] = ()  # that the codes of each absorbed column stand for


def prepare_rows(
    loaded: Loaded,
    schema: Schema,
    ranks: Ranks,
    batch_size: BatchSize,
) -> tuple[Prepared, dict[Name, Iterable[Block]]]:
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
    prepared = Prepared(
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


def expansion(schema: Schema, ranks: Ranks, then: Callable[[Block], Block] | None = None) -> Expand:
    """From stored rows to a block of terms, and `then` to what absorbed effects leave of it."""
    expander = Expander(schema, ranks.device)
    return expander if then is None else lambda piece: then(expander(piece))


def _mixed(
    loaded: Loaded, expand: Expand, terms: int, ranks: Ranks
) -> Iterator[tuple[Block, Members]]:
    """One pass for all the splits. Each block lies in one of them."""
    spans = [span for span in loaded.segments.spans.values() if span]
    for block in _stream(loaded, expand, terms, ranks, spans):
        assert block.row is not None
        members = loaded.segments.members(block.row[:1].cpu().numpy())
        yield block, {name: slice(None) for name, found in members.items() if len(found)}


def _stream(
    loaded: Loaded, expand: Expand, terms: int, ranks: Ranks, spans: list[range]
) -> Iterator[Block]:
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
) -> dict[Name, Iterable[Block]]:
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


def _tracked(batches: Iterable[Block], rows: int) -> Iterable[Block]:
    if rows < 10**6 or isinstance(batches, Stream):  # a stream has a bar of its own
        return batches
    return track(batches, "Summing over the rows", rows, lambda block: len(block.x))
