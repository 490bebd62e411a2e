"""From encoded rows to the batches and the passes of each split."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch

from lit_linreg.data.batches import Batches, Feed, Stream, automatic_batch_size, on_device
from lit_linreg.data.store import tensors
from lit_linreg.errors import InputError
from lit_linreg.linalg.rows import Block, Ranks, Rows, block_rows
from lit_linreg.report.progress import track
from lit_linreg.tables.encoding import Packed
from lit_linreg.tables.split import Name, Split
from lit_linreg.terms.expansion import Expander
from lit_linreg.terms.prepared import Members, Prepared, Provenance
from lit_linreg.terms.schema import Schema

BatchSize = int | Literal["auto"]


@dataclass(frozen=True)
class Loaded:
    """Encoded rows: the store, or a way to stream a rank's share of a span of it."""

    schema: Schema
    provenance: Provenance
    rows: Packed | Callable[[range, Ranks], Iterable[Packed]]


def prepare_rows(
    loaded: Loaded,
    schema: Schema,
    split: Split,
    spans: dict[Name, range],
    ranks: Ranks,
    batch_size: BatchSize,
) -> tuple[Prepared, dict[Name, Iterable[Block]]]:
    """The rows ready to fit, and the batches of each split. Every rank must call this."""
    if len(set(ranks.collect(loaded.provenance.checksum))) > 1:
        raise InputError(f"The ranks have read different data from {loaded.provenance.name}.")
    train_rows = len(spans["train"])
    terms = len(schema.terms)
    if batch_size == "auto":
        batch_size = automatic_batch_size(train_rows, terms)
    batches = make_batches(loaded, schema, ranks, spans, batch_size)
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
    notes = [] if schema.formula is None else schema.formula.notes()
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
        mixed=partial(_mixed, loaded, schema, split, ranks) if callable(loaded.rows) else None,
    )
    return prepared, batches


def _mixed(
    loaded: Loaded, schema: Schema, split: Split, ranks: Ranks
) -> Iterator[tuple[Block, Members]]:
    count = loaded.provenance.rows
    for block in make_batches(loaded, schema, ranks, {"train": range(count)}, 0)["train"]:
        assert block.row is not None
        members = split.members(block.row.cpu().numpy(), count)
        yield block, {n: torch.from_numpy(at).to(ranks.device) for n, at in members.items()}


def make_batches(
    loaded: Loaded, schema: Schema, ranks: Ranks, spans: dict[Name, range], train_size: int
) -> dict[Name, Iterable[Block]]:
    rows = loaded.rows
    if not callable(rows):
        feed, large = Feed(rows, schema, ranks), block_rows(len(schema.terms)) * ranks.size
        return {
            n: Batches(feed, s, train_size if n == "train" else large) for n, s in spans.items()
        }
    expand = Expander(schema, ranks.device)

    def stream(span: range) -> Iterator[Block]:
        most = block_rows(len(schema.terms))  # dummies are expanded for this many rows at most
        pieces = (
            {key: part[start : start + most] for key, part in packed.items()}
            for packed in map(tensors, rows(span, ranks))
            for start in range(0, len(packed["y"]), most)
        )
        return map(expand, on_device(pieces, ranks.device))

    return {name: Stream(partial(stream, span)) for name, span in spans.items()}


def _tracked(batches: Iterable[Block], rows: int) -> Iterable[Block]:
    if rows < 10**6 or isinstance(batches, Stream):  # a stream has a bar of its own
        return batches
    return track(batches, "Summing over the rows", rows, lambda block: len(block.x))
