"""The DataModule for tables with named columns."""

import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import platformdirs

from lit_linreg.data.batches import Query, Stream
from lit_linreg.data.cache import Cache, room_in
from lit_linreg.data.module import RowData
from lit_linreg.data.preparation import BatchSize, Loaded
from lit_linreg.data.ranks import ranks_of
from lit_linreg.data.store import fill_store, in_memory, tensors
from lit_linreg.errors import InputError, Note, listing
from lit_linreg.linalg.rows import block_rows
from lit_linreg.tables.cells.labels import Codes
from lit_linreg.tables.cells.numbers import Mark
from lit_linreg.tables.columns import Locale
from lit_linreg.tables.encoding import Surveyed, level_notes
from lit_linreg.tables.formats.part import Layout
from lit_linreg.tables.formats.source import Source, find_files
from lit_linreg.tables.names import Names, name_list
from lit_linreg.tables.plan import ColumnSpec, Missing, Plan, plan_fit, plan_use
from lit_linreg.tables.split import Order
from lit_linreg.tables.survey import Survey, row_notes, survey
from lit_linreg.terms.expansion import Expander
from lit_linreg.terms.prepared import Provenance
from lit_linreg.terms.schema import Schema

if TYPE_CHECKING:
    Location = str | os.PathLike[str] | pd.DataFrame
else:  # LightningCLI would open the file, and look in it for the config of one of those classes
    Location = str


class Table(RowData):
    """A table in CSV, TSV, Parquet, Excel or .npy files, or in a DataFrame.

    Args:
        path: A file, a folder, a glob or a DataFrame.
        target: The column or columns to predict; for .npy features, a .npy file. Without it, the
            table is for a fitted model, which scores or predicts all of its rows.
        features: The columns to use. By default, all the others.
        drop: Columns to leave out.
        categorical: Further columns to read as labels.
        sample_weight: A column of precision weights. Zero is the same as no row.
        cluster: A column of group ids, for clustered standard errors.
        missing: For a missing number: `drop` the row, use the training `mean`, or `error`.
        test_fraction: The share of the rows held out to score the fit.
        val_fraction: The share held out to watch each epoch, and to choose a ridge.
        split: `random`, or `ordered` to hold out the last rows.
        seed: Of the split and the shuffle.
        batch_size: Rows in a step, over all devices.
        cache_dir: Where a large table is cached. By default, the user's cache folder.
        memory_mb: A table counts as large if its encoded rows take more megabytes than this.
        columns: Names for the columns of a file that has no header.
        separator: One character, `tab` or `space`. By default it is read off the file.
        decimal: The decimal mark, where the cells leave it open.
        day_first: Whether 03/04/2024 is the 3rd of April, where the cells leave it open.
        encoding: Of a text file.
        sheet: Of a workbook. By default, the one that has the target.
    """

    def __init__(
        self,
        path: Location,
        target: Names = None,
        features: Names = None,
        drop: Names = None,
        categorical: Names = None,
        sample_weight: str | None = None,
        cluster: str | None = None,
        missing: Missing = "drop",
        test_fraction: float = 0.2,
        val_fraction: float = 0.0,
        split: Order = "random",
        seed: int = 0,
        batch_size: BatchSize = "auto",
        cache_dir: str | None = None,
        memory_mb: float = 256,
        columns: Names = None,
        separator: str | None = None,
        decimal: Mark | None = None,
        day_first: bool | None = None,
        encoding: str = "utf-8",
        sheet: str | None = None,
    ) -> None:
        super().__init__(test_fraction, val_fraction, split, seed, batch_size)
        if missing not in ("drop", "mean", "error") or decimal not in (None, ".", ","):
            raise InputError("--data.missing is drop, mean or error, and --data.decimal is . or ,")
        self.path = path if isinstance(path, pd.DataFrame) else os.fspath(path)
        if isinstance(self.path, str):
            self.source = str(Path(self.path).expanduser().absolute())
        self.all_rows = target is None
        self.missing = missing
        self.keep: Names = None  # columns that go along with the rows to predict
        self._target_file = None
        if str(target).lower().endswith(".npy") and self._is_numpy:
            self._target_file, target = Path(str(target)).expanduser(), None
        locale = Locale(decimal, day_first)
        self._spec = ColumnSpec(
            target, features, drop, categorical, sample_weight, cluster, missing, locale
        )
        self._layout = Layout(target, columns, separator, encoding, sheet)
        self._cache_dir = Path(cache_dir or platformdirs.user_cache_dir("lit-linreg")).expanduser()
        self._most_bytes = memory_mb * 1e6

    def input_files(self) -> list[Path]:
        """Every file that the table is read from."""
        if not isinstance(self.path, str):
            return []
        files = find_files(self.path)
        if self._target_file is not None:
            files += find_files(str(self._target_file))
        return files

    def load(self, streamed: bool) -> Loaded:
        if self._spec.target is None and self._target_file is None:
            raise InputError("Name the column to predict with --data.target (for .npy, a file).")
        if isinstance(self.path, pd.DataFrame):
            return self._read(None, False)
        files = self.input_files()
        cache = Cache(self._cache_dir, self.path, files, (self._spec, self._layout, self.split))
        # Of the ranks on one machine, the first reads a file that may be large for all of them.
        with (
            cache.locked()
            if not streamed and cache.input_bytes > self._most_bytes
            else nullcontext()
        ):
            if (cached := cache.load()) is None:
                return self._read(cache, streamed)
        store, saved = cached
        return Loaded(
            Schema.from_dict(saved["schema"]), Provenance.from_dict(saved["provenance"]), store
        )

    def _read(self, cache: Cache | None, streamed: bool) -> Loaded:
        source, spec = Source(self.path, self._layout, self._target_file), self._spec
        if self._target_file is not None:
            spec = replace(spec, target=[n for n in source.header.names if n.startswith("y")])
        with room_in(self._cache_dir):
            plan = plan_fit(source, spec, self._cache_dir)
        table = Surveyed(plan, _survey_filled(plan), self.split)
        notes, rows = row_notes(plan, table.found), table.found.used
        schema = table.learn_schema()
        provenance = _provenance(table, schema, notes)
        large = cache is not None and 8 * rows * (len(plan.names) + 1) > self._most_bytes
        if large and streamed and source.typed:
            return Loaded(
                schema, provenance, partial(table.packed, schema, "Summing over the rows")
            )
        fill = partial(fill_store, table.packed(schema, "Encoding", range(rows)), rows, self.split)
        if cache is None or not large:
            return Loaded(schema, provenance, fill(in_memory))
        saved = {"schema": schema.to_dict(), "provenance": asdict(provenance)}
        return Loaded(schema, provenance, cache.build(fill, saved))

    def load_for(self, schema: Schema) -> Loaded:
        table = self._survey_for(schema, scored=True)[0]
        provenance = _provenance(table, schema, row_notes(table.plan, table.found))
        return Loaded(schema, provenance, partial(table.packed, schema, "Scoring"))

    def queries(self, schema: Schema) -> Iterable[Query]:
        table, keep = self._survey_for(schema, scored=False)
        self.notes = _provenance(table, schema, row_notes(table.plan, table.found)).notes
        device, step = ranks_of(self.trainer).device, block_rows(len(schema.terms))
        expand, codes = Expander(schema, device), [Codes(each.levels) for each in schema.labels]
        names = list(dict.fromkeys([*table.plan.names, *keep]))

        def read() -> Iterator[Query]:
            for chunk in table.plan.source.chunks(names, "Predicting"):
                packed = tensors(table.encode(schema, codes, chunk, np.arange(chunk.size)))
                for start in range(0, chunk.size, step):
                    block = expand(
                        {k: v[start : start + step].to(device) for k, v in packed.items()}
                    )
                    kept = {name: chunk.columns[name].slice(start, step) for name in keep}
                    yield Query(block.x, block.weight, kept)

        return Stream(read)

    def _survey_for(self, schema: Schema, scored: bool) -> tuple[Surveyed, list[str]]:
        """The table as a fitted model reads it, and the file's spelling of the columns to keep."""
        expected = [column.name for column in schema.columns]
        layout = replace(self._layout, expected=expected, keep_empty_rows=not scored)
        if scored and self._is_numpy and self._target_file is None:
            raise InputError(f"Name the .npy file of {self.path}'s targets with --data.target.")
        source = Source(self.path, layout, self._target_file if scored else None)
        if (
            self._is_numpy
            and len(source.header.names) != len(expected) + scored * len(schema.targets)
            and self._uses_all_columns
        ):
            raise InputError(
                f"{source.name} does not have the {len(expected):,} features of the model."
            )
        keep = [] if scored else name_list(self.keep, source.header.names)
        keep = [source.header.spelling(name, "--keep") for name in keep]
        with room_in(self._cache_dir):
            plan = plan_use(source, self._spec, self._cache_dir, schema, scored, keep)
        found = survey(plan)
        if not found.rows:
            raise InputError(f"{source.name} has no data rows.")
        return Surveyed(plan, found, self.split), keep

    @property
    def _is_numpy(self) -> bool:
        return isinstance(self.path, str) and self.path.lower().endswith(".npy")

    @property
    def _uses_all_columns(self) -> bool:
        return self._spec.features is None and self._spec.drop is None


def _survey_filled(plan: Plan) -> Survey:
    """The survey of a table without its empty columns, which would cost it every row."""
    found = survey(plan)
    rows = found.rows - found.weightless
    empty = [each.name for each in plan.features if rows and found.missing[each.name] == rows]
    if not empty:
        return found
    plan.features = [each for each in plan.features if each.name not in empty]
    plan.notes.append(Note("columns_left_out", f"Left out, as they are empty: {listing(empty)}."))
    return survey(plan)


def _provenance(table: Surveyed, schema: Schema, notes: list[Note]) -> Provenance:
    plan, found = table.plan, table.found
    notes = [*plan.notes, *notes, *level_notes(schema, found)]
    dropped, clusters = found.rows - found.used, len(found.clusters)
    return Provenance(plan.source.name, found.used, dropped, clusters, found.checksum, notes)
