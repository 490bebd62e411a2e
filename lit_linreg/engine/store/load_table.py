"""Where a table's encoded rows are kept for a fit: nowhere, in memory, or in the cache.

A table's rows as batches to predict: every one of them, in the order of the input.
"""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from lit_linreg.engine.linalg.rows import Ranks, block_rows
from lit_linreg.engine.store.batches import Query
from lit_linreg.engine.store.cache import Cache, room_in
from lit_linreg.engine.store.prepare import Loaded, expansion
from lit_linreg.engine.store.shuffle import Allocate, fill_store, in_memory, tensors
from lit_linreg.engine.tables.cells.labels import Codes
from lit_linreg.engine.tables.encode import EarlySums, EncodedRows, ScannedTable
from lit_linreg.engine.tables.learn_formula import FormulaPasses
from lit_linreg.engine.tables.notes import provenance_of, row_notes
from lit_linreg.engine.tables.plan import Plan
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.tables.scan import Scan, survey
from lit_linreg.engine.tables.split import Segments, Split
from lit_linreg.engine.tables.split_by import split_notes, table_segments
from lit_linreg.engine.terms.fixed_effects import Ids, Offsets
from lit_linreg.engine.terms.schema import Schema


@dataclass(frozen=True)
class RowReader:
    split: Split
    streamed: bool  # passes will do, with no shuffled batches
    ranks: Ranks
    sharers: Ranks  # those that divide the checking: all the ranks, or this one alone
    scratch: Path
    most_bytes: float  # of rows in memory
    cache: Cache | None  # None for a frame, and where the ranks share the reading

    def cached(self) -> Loaded | None:
        if self.cache is None or (found := self.cache.load()) is None:
            return None
        store, saved = found
        schema = Schema.from_dict(saved["schema"])
        provenance = Provenance.from_dict(saved["provenance"])
        segments = Segments(self.split, provenance.rows, keyed=store.pop("keyed", None))
        ids = [Ids.unpack(store.pop(f"ids_{place}")) for place in range(len(schema.absorbed))]
        return Loaded(schema, provenance, store, segments, ids=ids)

    def read(self, plan: Plan) -> Loaded:
        # A few passes over plain numbers cost less than shuffling them into a store.
        is_plain = plan.source.typed or (not plan.parses_text and self.ranks.size == 1)
        may_stream = self.streamed and is_plain
        early = EarlySums(plan, self.split)
        one_cpu = self.ranks.size == 1 and self.ranks.device.type == "cpu"
        seems_large = self._is_large(plan, plan.source.rows or 0)
        sums_early = may_stream and one_cpu and early.possible and seems_large
        found = survey(plan, self.sharers, rider=early.take if sums_early else None)
        table, schema, provenance = self._learn(plan, found)

        is_large = self._is_large(plan, found.used)
        stream = partial(table.packed, schema, "Summing over the rows")
        loaded = Loaded(schema, provenance, stream, table.segments, ids=table.absorbed_ids)
        # Absorbing is quicker in the file's order, where a level's rows tend to lie together.
        if self.sharers.size > 1 or (may_stream and (is_large or plan.absorbed)):
            return replace(loaded, gram=early.gram)
        chunks = table.packed(schema, "Encoding", [range(found.used)])
        if self.cache is not None and is_large:
            return replace(loaded, rows=_build(self.cache, chunks, loaded))
        return replace(loaded, rows=fill_store(chunks, table.segments, in_memory))

    def _is_large(self, plan: Plan, rows: int) -> bool:
        return self.cache is not None and 8 * rows * (len(plan.names) + 1) > self.most_bytes

    def _learn(self, plan: Plan, found: Scan) -> tuple[ScannedTable, Schema, Provenance]:
        """Split the usable rows, and learn the schema from those that train."""
        notes = row_notes(plan, found)
        with room_in(self.scratch):
            segments = table_segments(plan, found, self.split, self.scratch)
        notes += split_notes(plan, found, segments)
        table = ScannedTable(plan, found, segments)
        schema, passes = table.learn_schema(self.sharers), None
        if schema.formula is not None:
            passes = FormulaPasses(table, schema, schema.formula)
            schema = replace(schema, formula=passes.learn())
        return table, schema, provenance_of(table, schema, notes, passes)


def _build(cache: Cache, chunks: Iterable[EncodedRows], loaded: Loaded) -> EncodedRows:
    """The store, saved with all else that `RowReader.cached` needs."""
    extras: EncodedRows = {f"ids_{place}": each.packed for place, each in enumerate(loaded.ids)}
    if loaded.segments.keyed is not None:
        extras["keyed"] = loaded.segments.keyed

    def fill(allocate: Allocate) -> EncodedRows:
        store = fill_store(chunks, loaded.segments, allocate)
        for name, array in extras.items():  # these are not shuffled rows
            store[name] = allocate(name, array.shape, array.dtype)
            store[name][:] = array
        return store

    saved = {"schema": loaded.schema.to_dict(), "provenance": asdict(loaded.provenance)}
    return {name: array for name, array in cache.build(fill, saved).items() if name not in extras}


def table_queries(
    table: ScannedTable, schema: Schema, keep: list[str], offsets: Offsets | None, ranks: Ranks
) -> Iterator[Query]:
    """`keep` are the columns that go along with the rows."""
    expand, step = expansion(schema, ranks, then=offsets), block_rows(len(schema.terms))
    codes = [Codes(each.levels) for each in schema.labels]
    names = list(dict.fromkeys([*table.plan.names, *keep]))
    for chunk in table.plan.source.chunks(names, "Predicting"):
        packed = tensors(table.encode(schema, codes, chunk, np.arange(chunk.size)))
        for start in range(0, chunk.size, step):
            rows = slice(start, start + step)
            piece = {key: part[rows].to(ranks.device) for key, part in packed.items()}
            block = expand(piece)
            if schema.formula is not None:  # not every factor hands a missing value on
                block.x.masked_fill_(piece["numbers"].isnan().any(1, keepdim=True), np.nan)
            kept = {name: chunk.columns[name].slice(start, step) for name in keep}
            levels = None if offsets is None else offsets.own_codes(piece["levels"])
            yield Query(block.x, block.weight, kept, offset=block.offset, levels=levels)
