"""Where a table's encoded rows are kept for a fit: nowhere, in memory, or in the cache."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from lit_linreg.data.cache import Cache, room_in
from lit_linreg.data.preparation import Loaded
from lit_linreg.data.store import Allocate, fill_store, in_memory
from lit_linreg.linalg.rows import Ranks
from lit_linreg.tables.early_sums import EarlySums
from lit_linreg.tables.encoding import Packed, Surveyed
from lit_linreg.tables.formula_passes import FormulaPasses
from lit_linreg.tables.plan import Plan
from lit_linreg.tables.provenance import provenance_of
from lit_linreg.tables.row_notes import row_notes
from lit_linreg.tables.segments import Segments
from lit_linreg.tables.split import Split
from lit_linreg.tables.split_column import split_notes, table_segments
from lit_linreg.tables.survey import Survey, survey
from lit_linreg.terms.ids import Ids
from lit_linreg.terms.provenance import Provenance
from lit_linreg.terms.schema import Schema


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

    def _learn(self, plan: Plan, found: Survey) -> tuple[Surveyed, Schema, Provenance]:
        """Split the usable rows, and learn the schema from those that train."""
        notes = row_notes(plan, found)
        with room_in(self.scratch):
            segments = table_segments(plan, found, self.split, self.scratch)
        notes += split_notes(plan, found, segments)
        table = Surveyed(plan, found, segments)
        schema, passes = table.learn_schema(self.sharers), None
        if schema.formula is not None:
            passes = FormulaPasses(table, schema, schema.formula)
            schema = replace(schema, formula=passes.learn())
        return table, schema, provenance_of(table, schema, notes, passes)


def _build(cache: Cache, chunks: Iterable[Packed], loaded: Loaded) -> Packed:
    """The store, saved with all else that `RowReader.cached` needs."""
    extras: Packed = {f"ids_{place}": each.packed for place, each in enumerate(loaded.ids)}
    if loaded.segments.keyed is not None:
        extras["keyed"] = loaded.segments.keyed

    def fill(allocate: Allocate) -> Packed:
        store = fill_store(chunks, loaded.segments, allocate)
        for name, array in extras.items():  # these are not shuffled rows
            store[name] = allocate(name, array.shape, array.dtype)
            store[name][:] = array
        return store

    saved = {"schema": loaded.schema.to_dict(), "provenance": asdict(loaded.provenance)}
    return {name: array for name, array in cache.build(fill, saved).items() if name not in extras}
