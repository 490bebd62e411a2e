"""The DataModule for tables with named columns."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
import platformdirs

from lit_linreg.data.base import RowData
from lit_linreg.data.ranks import raise_on_all_ranks, ranks_of
from lit_linreg.engine.linalg.ranks import gathered
from lit_linreg.engine.linalg.rows import Ranks
from lit_linreg.engine.store.batches import Query, Stream
from lit_linreg.engine.store.cache import Cache, room_in
from lit_linreg.engine.store.inputs import Origin
from lit_linreg.engine.store.load_table import RowReader, table_queries
from lit_linreg.engine.store.prepare import BatchSize, Loaded
from lit_linreg.engine.tables.encode import ScannedTable
from lit_linreg.engine.tables.infer_types import Locale, NaValues
from lit_linreg.engine.tables.notes import checked_provenance
from lit_linreg.engine.tables.plan import (
    Plan,
    check_vectors,
    model_layout,
    plan_fit,
    plan_for_model,
)
from lit_linreg.engine.tables.readers.arrow import ArrowFrame
from lit_linreg.engine.tables.readers.chunk import Layout, Names, name_list
from lit_linreg.engine.tables.roles import ColumnSpec, Missing
from lit_linreg.engine.tables.scan import survey
from lit_linreg.engine.tables.split import Order
from lit_linreg.engine.tables.split_by import table_segments
from lit_linreg.engine.terms.fixed_effects import Effects
from lit_linreg.engine.terms.schema import Mark, Schema
from lit_linreg.errors import InputError

if TYPE_CHECKING:
    Location = str | os.PathLike[str] | pd.DataFrame | ArrowFrame
else:  # LightningCLI would open the file, and look in it for the config of one of those classes
    Location = str


class Table(RowData):
    """A table in files (CSV, Parquet, Excel, Stata, .npy and more) or in a frame.

    Args:
        path: A file, folder, glob or zip; `-` for standard input; or a frame of pandas, polars
            or any library with Arrow's interface.
        target: The column or columns to predict; for .npy features, a .npy file. Without it or a
            formula, the table is for a fitted model, which scores or predicts all of its rows.
        features: The columns to use. By default, all the others.
        drop: Columns to leave out.
        categorical: Further columns to read as labels.
        sample_weight: A column of precision weights. Zero is the same as no row.
        cluster: One or two columns of group ids, for clustered standard errors.
        missing: For a missing number: `drop` the row, use the training `mean`, or `error`.
        test_fraction: The share of the rows held out to score the fit.
        val_fraction: The share held out to watch each epoch, and to choose an alpha.
        split: `random`; `ordered` holds out the last rows, `group` whole groups, and `time` the
            latest rows.
        seed: Of the split and the shuffle.
        batch_size: Rows in a step, over all devices.
        cache_dir: Where a large table is cached. By default, the user's cache folder.
        memory_mb: A table counts as large if its encoded rows take more megabytes than this.
        columns: Names for all the columns of a text file or sheet, in order.
        separator: One character, `tab` or `space`. By default it is read off the file.
        decimal: The decimal mark, where the cells leave it open.
        day_first: Whether 03/04/2024 is the 3rd of April, where the cells leave it open.
        encoding: Of a text file.
        sheet: Of a workbook. By default, the one that has the target.
        na_values: Further cells that mean missing, such as -200; `column=value` for one column.
        skip_rows: The lines above the header or, with `columns`, above the data. By default
            they are found.
        escape: The character that escapes a quote in a text file, such as a backslash.
        formula: In R's notation, such as `log(price) ~ area * district`; instead of `target` and
            `features`.
        where: Only the rows of which this is true are fitted and scored, such as `age < 50`.
        split_by: The column of groups or times, for those splits.
        folds: For cross-validation inside the training rows.
        absorb: Columns whose levels are fixed effects. There may be millions of levels.
    """

    def __init__(
        self,
        path: Location,
        target: Names = None,
        features: Names = None,
        drop: Names = None,
        categorical: Names = None,
        sample_weight: str | None = None,
        cluster: Names = None,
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
        na_values: NaValues = None,
        skip_rows: int | None = None,
        escape: str | None = None,
        formula: str | None = None,
        where: str | None = None,
        split_by: str | None = None,
        folds: int = 0,
        absorb: Names = None,
    ) -> None:
        super().__init__(test_fraction, val_fraction, split, seed, batch_size, folds)
        if not isinstance(split_by, str | int | None):
            raise InputError("--data.split_by takes the name of a column, not its values.")
        self.split.check_key(given=split_by is not None)
        if missing not in ("drop", "mean", "error") or decimal not in (None, ".", ","):
            raise InputError("--data.missing is drop, mean or error, and --data.decimal is . or ,")
        self._cache_dir = Path(cache_dir or platformdirs.user_cache_dir("lit-linreg")).expanduser()
        self._most_bytes = memory_mb * 1e6
        self._origin = Origin(path, target, self._cache_dir)
        self.path = self._origin.table
        self.source = self._origin.absolute
        self.all_rows = target is None and formula is None
        self.missing = missing
        self.keep: Names = None  # columns that go along with the rows to predict
        if self._origin.targets is not None:
            target = None
        self._spec = ColumnSpec(
            target=target,
            features=features,
            drop=drop,
            categorical=categorical,
            sample_weight=sample_weight,
            cluster=cluster,
            missing=missing,
            locale=Locale(decimal, day_first),
            na_values=na_values,
            formula=formula,
            where=where,
            split_by=None if split_by is None else str(split_by),
            by_time=split == "time",
            absorb=absorb,
        )
        self.absorbs = self._spec.absorbs
        if self.absorbs and folds:
            raise InputError(
                "--data.folds does not go with absorbed effects, which every fold would have to "
                "learn anew. Hold rows out with --data.test_fraction."
            )
        self._layout = Layout(
            expected=self._spec.expected,
            columns=columns,
            separator=separator,
            encoding=encoding,
            sheet=sheet,
            skip_rows=skip_rows,
            escape=escape,
            numbers=[*self._spec.numeric_targets, *name_list(sample_weight), *self._spec.times],
            labels=categorical,
        )

    def input_files(self) -> list[Path]:
        """Every file that the table is read from."""
        return [] if self._origin.is_pipe else self._origin.files()

    def has_column(self, name: str) -> bool:
        """False for a pipe, whose header cannot be read twice, and for what is not a table."""
        with suppress(InputError):
            if not self._origin.is_pipe:
                return bool(self._origin.open(self._layout).header.matches(name))
        return False

    def load(self, streamed: bool) -> Loaded:
        spec = self._spec
        if spec.target is None and spec.formula is None and self._origin.targets is None:
            raise InputError(
                "Name the column to predict with --data.target (for .npy, a file), or give "
                "--data.formula."
            )
        ranks, sharers, cache = ranks_of(self.trainer), self._sharers(streamed), None
        if self._origin.path is not None and sharers.size == 1:
            options = (self._spec, self._layout, self.split)
            cache = Cache(self._cache_dir, self._origin.path, self._origin.files(), options)
        reader = RowReader(
            split=self.split,
            streamed=streamed,
            ranks=ranks,
            sharers=sharers,
            scratch=self._cache_dir,
            most_bytes=self._most_bytes,
            cache=cache,
        )
        if (cached := reader.cached()) is not None:
            return cached
        streams_alone = streamed and ranks.size == 1
        if cache is None or cache.input_bytes <= self._most_bytes or streams_alone:
            return reader.read(self._plan(sharers))
        with cache.locked():  # of the ranks on one machine, the first reads for all of them
            return reader.cached() or reader.read(self._plan(sharers))

    def _sharers(self, streamed: bool) -> Ranks:
        """The ranks that divide the checking of the table: all of them, or this one alone."""
        ranks = ranks_of(self.trainer)
        if ranks.size == 1:
            return Ranks()
        if self._origin.is_pipe:
            raise InputError("Only one process can read a pipe. Save the table to a file.")
        if not streamed:
            return Ranks()
        fingerprints = set(gathered(ranks, lambda: self._origin.fingerprint(self._most_bytes)))
        return ranks if len(fingerprints) == 1 and None not in fingerprints else Ranks()

    def _plan(self, sharers: Ranks) -> Plan:
        with raise_on_all_ranks(sharers), room_in(self._cache_dir):
            source, spec = self._origin.open(self._layout), self._spec
            if self._origin.targets is not None:
                spec = replace(spec, target=[n for n in source.header.names if n.startswith("y")])
            return plan_fit(source, spec, self._cache_dir)

    def load_for(self, schema: Schema) -> Loaded:
        if not self.all_rows and self._spec.where not in (None, schema.where or ""):
            raise InputError(
                "The fit's held-out rows are known only under its own --data.where. To score all "
                "the rows of a table that meet another, name the table with --data.path."
            )
        table = self._survey_for(schema, scored=True, sharers=self._sharers(streamed=True))[0]
        provenance = checked_provenance(table, schema)
        stream = partial(table.packed, schema, "Scoring")
        return Loaded(schema, provenance, stream, table.segments, ids=table.absorbed_ids)

    def queries(self, schema: Schema, effects: Effects | None = None) -> Iterable[Query]:
        table, keep = self._survey_for(schema, scored=False, sharers=Ranks())
        self.notes = checked_provenance(table, schema).notes
        ranks, offsets = ranks_of(self.trainer), None
        if effects is not None:
            offsets = effects.offsets(table.absorbed_ids, ranks.device)
            self.notes += offsets.notes
        return Stream(partial(table_queries, table, schema, keep, offsets, ranks))

    def _survey_for(
        self, schema: Schema, scored: bool, sharers: Ranks
    ) -> tuple[ScannedTable, list[str]]:
        """The table as a fitted model reads it, and the file's spelling of the columns to keep."""
        layout = model_layout(self._layout, self._spec, schema, scored)
        with raise_on_all_ranks(sharers), room_in(self._cache_dir):
            source = self._origin.open(layout, with_targets=scored)
            if scored and source.is_numpy and self._origin.targets is None:
                raise InputError(f"Name the .npy file of {self.path}'s targets with --data.target.")
            check_vectors(source, self._spec, schema, scored)
            keep = [] if scored else source.header.listed(self.keep)
            keep = [source.header.spelling(name, "--keep") for name in keep]
            split_by = self._spec.split_by if scored and not self.all_rows else None
            plan = plan_for_model(
                source, self._spec, self._cache_dir, schema, scored, keep, split_by
            )
        found = survey(plan, sharers)
        if not found.rows:
            raise InputError(f"{source.name} has no data rows.")
        if not found.used:  # which is refused for rows to score, with its cause
            plan.split_by = None
        with room_in(self._cache_dir):
            segments = table_segments(plan, found, replace(self.split, folds=0), self._cache_dir)
        return ScannedTable(plan, found, segments), keep
