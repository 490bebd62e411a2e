"""SHIM: use table_storage.StoragePolicy and queries.table_queries."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lit_linreg.engine.files import room_in
from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.store.queries import table_queries as table_queries
from lit_linreg.engine.store.table_storage import StoragePolicy
from lit_linreg.engine.tables.encode import ScannedTable
from lit_linreg.engine.tables.learn_formula import FormulaPasses
from lit_linreg.engine.tables.notes import provenance_of, row_notes
from lit_linreg.engine.tables.plan import Plan
from lit_linreg.engine.tables.scan import survey
from lit_linreg.engine.tables.split_by import split_notes, table_segments


class RowReader:
    def __init__(self, sharers: Ranks, scratch: Path, most_bytes: float, **rest: Any) -> None:
        self.policy = StoragePolicy(scan_ranks=sharers, memory_bytes=most_bytes, **rest)
        self.scratch = scratch

    def cached(self) -> Any:
        return self.policy.cache and self.policy._from_cache(self.policy.cache)

    def read(self, plan: Plan) -> Any:
        early = self.policy.early_sums(plan)
        found = survey(plan, self.policy.scan_ranks, rider=early.take if early else None)
        notes = row_notes(plan, found)
        with room_in(self.scratch):
            segments = table_segments(plan, found, self.policy.split, self.scratch)
        notes += split_notes(plan, found, segments)
        table = ScannedTable(plan, found, segments)
        schema, passes = table.learn_schema(self.policy.scan_ranks), None
        if schema.formula is not None:
            passes = FormulaPasses(table, schema, schema.formula)
            schema = replace(schema, formula=passes.learn())
        return self.policy.keep(table, schema, provenance_of(table, schema, notes, passes), early)
