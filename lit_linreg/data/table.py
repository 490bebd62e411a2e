"""The DataModule for a table with named columns, in files or in a frame.

`Table._read` shows the steps from a file to the stored rows. They are explained in
`lit_linreg/engine/tables/`.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

import pandas as pd
import platformdirs
from numpy.typing import ArrayLike

from lit_linreg.data.base import Needs, RowData
from lit_linreg.data.ranks import ranks_of
from lit_linreg.engine import locations
from lit_linreg.engine.files import room_in
from lit_linreg.engine.linalg.ranks import Ranks, collect_shares, raise_on_all_ranks
from lit_linreg.engine.store.batches import BatchSize, Query, table_queries
from lit_linreg.engine.store.cache import Cache
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.engine.store.storage import Storage, Stream
from lit_linreg.engine.store.table_storage import StoragePolicy
from lit_linreg.engine.tables.describe import describe_table, leakage_notes
from lit_linreg.engine.tables.given_splits import (
    check_given_files,
    check_given_options,
    naming_split,
)
from lit_linreg.engine.tables.groups import match_effects
from lit_linreg.engine.tables.infer_types import Locale, NaValues
from lit_linreg.engine.tables.learn_schema import check_against_schema, learn_schema
from lit_linreg.engine.tables.plan import layout_for_model, plan_for_fit, plan_for_model
from lit_linreg.engine.tables.readers.arrow import ArrowFrame
from lit_linreg.engine.tables.readers.chunk import Layout
from lit_linreg.engine.tables.readers.header import Names, name_list
from lit_linreg.engine.tables.readers.source import Source, TableLocation
from lit_linreg.engine.tables.roles import (
    ColumnSpec,
    Missing,
    Role,
    check_fit_target,
    check_held_out_filter,
    check_table_options,
)
from lit_linreg.engine.tables.sample_weights import holds_weights, with_weights
from lit_linreg.engine.tables.scan import scan_table
from lit_linreg.engine.tables.split import Order, Split, SplitName
from lit_linreg.engine.tables.split_by import partition_table
from lit_linreg.engine.tables.undefined_rows import without_undefined_rows
from lit_linreg.engine.terms.fixed_effects import Effects
from lit_linreg.engine.terms.schema import Mark, Schema
from lit_linreg.errors import InputError, Note

if TYPE_CHECKING:
    Location = str | os.PathLike[str] | pd.DataFrame | ArrowFrame
    Weights = str | ArrayLike
else:
    # Given those classes, LightningCLI would open the file and expect the config of one of them.
    Location = str
    Weights = str

# `Table` recognises this very object, to tell its default from a 0.2 that the caller has written.
DEFAULT_TEST_FRACTION = float("0.2")
_NO_SPLIT = Split(test_fraction=0, val_fraction=0, order="ordered", seed=0)


class Table(RowData):
    """A table in files (CSV, Parquet, Excel, Stata, .npy and more) or in a frame.

    Args:
        path: A file, folder, glob or zip, which may be at a URL such as s3://bucket/sales; `-` for
            standard input; or a frame of pandas, polars or any library with Arrow's interface.
        target: The column or columns to predict, or a .npy file for features in .npy or .npz files.
            A column of words holds classes. Without a target or a formula, a fitted model scores
            or predicts every row.
        features: The columns to predict from. By default, all that have no other role.
        drop: Columns to leave out.
        categorical: Columns to treat as categories, besides those that are recognised as such.
            A target that is named here is fitted as classes.
        sample_weight: Precision weights: a column, an expression such as `1 / income`, or for a
            frame, an array or a Series. A row of weight zero is left out.
        cluster: One or two columns of group ids, or pairs as `a^b`, for clustered standard errors.
        missing: What to do if a numeric feature is missing: `drop` the row, fill in the training
            `mean`, or stop with an `error`.
        test_fraction: The fraction of the rows that is held out to score the fit.
        val_fraction: The fraction that is held out to monitor each epoch and to choose a penalty.
        split: Which rows are held out: `random` ones, the last ones (`ordered`), whole groups
            (`group`) or the latest ones (`time`).
        seed: The random seed for the split and the shuffle.
        batch_size: The number of rows in a training step, over all devices.
        cache_dir: Where a large table is cached. By default, the user's cache folder.
        memory_mb: A table counts as large if its encoded rows take more megabytes than this.
        columns: Names for all the columns of a text file or sheet, in order.
        separator: What separates the cells of a text file: one character, `tab` or `space`. By
            default it is detected.
        decimal: The decimal mark, for numbers that could be read either way.
        day_first: Whether 03/04/2024 is the 3rd of April, for dates that could be read either way.
        encoding: The character encoding of a text file.
        sheet: The sheet to read from a workbook. By default, the one that has the target.
        na_values: Other cells that mean missing, such as -200. Write `column=value` for one column.
        skip_rows: The number of lines above the header or, with `columns`, above the data. By
            default it is detected.
        escape: The character that escapes a quote in a text file, such as a backslash.
        formula: The model in R's notation, such as `log(price) ~ area * district`. It replaces
            `target` and `features`. In `y ~ x | e ~ z`, z is an instrument for e.
        where: A condition, such as `age < 50`. Only the rows that meet it are fitted and scored.
        split_by: The column of groups or times, for a split by `group` or `time`.
        folds: The number of folds for cross-validation within the training rows, or 0 for none.
        absorb: Columns to absorb as fixed effects, with one intercept for each level. There may be
            millions of levels. `a^b` has one for each pair of levels.
        test_path: Test rows that are already set aside, in any form that `path` takes. Nothing is
            learned from them. `test_fraction` is then 0.
        val_path: Validation rows that are already set aside. `val_fraction` is then 0.
        time: The column of periods, as whole numbers or dates. `lag(x, k)` and `diff(x)` need it.
        unit: The column that says whose series a row belongs to, such as a firm in a panel.
    """

    def __init__(
        self,
        path: Location,
        target: Names = None,
        features: Names = None,
        drop: Names = None,
        categorical: Names = None,
        sample_weight: Weights | None = None,
        cluster: Names = None,
        missing: Missing = "drop",
        test_fraction: float = DEFAULT_TEST_FRACTION,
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
        test_path: Location | None = None,
        val_path: Location | None = None,
        time: str | None = None,
        unit: str | None = None,
    ) -> None:
        if test_path is not None and test_fraction is DEFAULT_TEST_FRACTION:
            test_fraction = 0.0
        super().__init__(
            test_fraction=test_fraction,
            val_fraction=val_fraction,
            split=split,
            seed=seed,
            batch_size=batch_size,
            folds=folds,
        )
        cache_dir = cache_dir or platformdirs.user_cache_dir("lit-linreg")
        self._cache_dir = locations.local_only(cache_dir, "--data.cache_dir").expanduser()
        self._memory_bytes = memory_mb * 1e6
        weight_name: Names = None
        if holds_weights(sample_weight):
            path, weight_name = with_weights(path, sample_weight)
        else:
            weight_name = cast("Names", sample_weight)
        self._location = TableLocation(path, target, self._cache_dir)
        self._given_locations = self._locate_given({"val": val_path, "test": test_path})
        check_given_options(self._location, self._given_locations, self.split)
        self._spec = ColumnSpec(
            names={
                Role.TARGET: None if self._has_target_files else target,
                Role.FEATURE: features,
                Role.WEIGHT: weight_name,
                Role.CLUSTER: cluster,
                Role.SPLIT_TIME if split == "time" else Role.SPLIT_GROUP: split_by,
                Role.ABSORB: absorb,
                Role.TIME: time,
                Role.UNIT: unit,
            },
            drop=drop,
            categorical=categorical,
            formula=formula,
            where=where,
            missing=missing,
            locale=Locale(decimal=decimal, day_first=day_first),
            na_values=na_values,
        )
        check_table_options(self._spec, self.split)
        self._layout = Layout(
            expected=self._spec.expected_names,
            named=[*name_list(features), *name_list(drop)],
            columns=columns,
            separator=separator,
            encoding=encoding,
            sheet=sheet,
            skip_rows=skip_rows,
            escape=escape,
            labels=categorical,
        )
        self.path = self._location.table
        self.source = self._location.absolute
        self.given = {name: each.absolute for name, each in self._given_locations.items()}
        self.all_rows = target is None and formula is None and not self.given
        self.missing = missing
        self.day_first = day_first
        self.absorbs = self._spec.absorbs
        self.has_instruments = self._spec.has_instruments
        self.has_time = time is not None
        self.keep: Names = None  # The columns to copy into the predictions.

    def prepare(self, needs: Needs | None = None) -> Dataset:
        """Prepare the rows as `RowData` does.

        A new fit, which brings its `needs`, checks a streamed frame again. The stream shares the
        frame's memory, and the user may have written to that since the last fit.
        """
        if needs is not None and self._streams_a_frame:
            self._storage = None
            self._dataset = None
        return super().prepare(needs)

    def load(self, streamed: bool) -> Storage:
        """Return the table's rows for a new fit, from the cache or else by reading the table.

        `streamed` says that the model needs no shuffled batches, so the rows need not be stored.
        """
        check_fit_target(self._spec, has_target_files=self._has_target_files)
        policy = self._storage_policy(self._location, self.split, streamed)
        check_given_files(self._location, self._given_locations)
        return policy.load(partial(self._read, policy))

    def _read(self, policy: StoragePolicy) -> Storage:
        """Open, plan, scan, split, learn the schema, and then encode and store the rows."""
        ranks = policy.scan_ranks

        # Open the table, and plan which columns to use and how to parse them. Planning reads all of
        # a text file, and keeps the parsed chunks in a spool for the later passes.
        with raise_on_all_ranks(ranks), room_in(self._cache_dir):
            source = self._location.open(self._layout)
            plan = plan_for_fit(
                source, self._spec_with_targets(source), self._cache_dir, self._needs.allows_wide
            )

        # Check every cell, and find the rows that can be used.
        early_sums = policy.early_sums(plan)
        table = scan_table(plan, ranks, consumer=None if early_sums is None else early_sums.take)

        # Split those rows into training, validation and test rows.
        with room_in(self._cache_dir):
            partition = partition_table(table, self.split, self._cache_dir)
        split_notes = leakage_notes(table, partition)

        # Learn the levels and the means from the training rows alone.
        schema, schema_notes = learn_schema(table, partition, ranks)
        self._needs.applied_to(schema)  # This refuses too many terms before any row is stored.
        provenance = describe_table(table, partition, later_notes=[*split_notes, *schema_notes])

        # Encode the rows into a shuffled store, or leave them to be encoded on each pass.
        return policy.keep(table, partition, schema, provenance, early_sums)

    def load_for(self, schema: Schema) -> Storage:
        """Return the table's rows as a stream, for a fitted model with this schema to score."""
        if not self.all_rows:
            check_held_out_filter(self._spec, schema)
        ranks = self._scan_ranks(self._location, streamed=True)
        return self._read_for(self._location, schema, scored=True, ranks=ranks)

    def load_given(self, split: SplitName, schema: Schema, streamed: bool) -> Storage:
        """Return the rows of `val_path` or `test_path` for a fit, kept as those of `path` are."""
        location = self._given_locations[split]

        def read() -> Storage:
            stream = self._read_for(location, schema, scored=True, ranks=policy.scan_ranks)
            provenance = stream.provenance
            if location.path is None:
                provenance = replace(provenance, name=f"the frame in {split}_path")
            return policy.keep(stream.table, stream.partition, schema, provenance, early_sums=None)

        with naming_split(split):
            policy = self._storage_policy(location, _NO_SPLIT, streamed, schema)
            return policy.load(read)

    def load_given_for(self, split: SplitName, schema: Schema) -> Storage:
        """Return the rows of `val_path` or `test_path` as a stream, for a fitted model to score."""
        check_held_out_filter(self._spec, schema)
        location = self._given_locations[split]
        with naming_split(split):
            ranks = self._scan_ranks(location, streamed=True)
            return self._read_for(location, schema, scored=True, ranks=ranks)

    def queries(self, schema: Schema, effects: Effects | None = None) -> Iterable[Query]:
        """Return every row as batches for a fitted model to predict, in the order of the input.

        `effects` are the model's absorbed effects, if it has any. This also sets `notes`.
        """
        stream = self._read_for(self._location, schema, scored=False, ranks=Ranks())
        self.notes = list(stream.provenance.notes)
        if self._spec.where not in (None, "", schema.where):
            message = (
                "Prediction ignores --data.where, so every row is predicted. Select the rows first."
            )
            self.notes.append(Note("where_ignored", message))
        ranks = ranks_of(self.trainer)
        offsets = None
        if effects is not None:
            offsets = match_effects(
                effects, stream.table.absorbed_ids, self.day_first, ranks.device
            )
            self.notes += offsets.notes
        return table_queries(stream.table, schema, offsets, ranks)

    def whole_stream(self, schema: Schema, *, with_targets: bool) -> Stream:
        """Return the rows for a fitted model in the input's order, whatever its filter or weights.

        With the targets, a row in which the formula is undefined is left out, and not refused.
        """
        schema = replace(schema, where=None, sample_weight=None)
        layout = layout_for_model(self._layout, schema, scored=with_targets)
        layout = replace(layout, keep_empty_rows=True)
        with room_in(self._cache_dir):
            source = self._location.open(layout, with_targets=with_targets)
            plan = plan_for_model(
                source,
                self._spec,
                schema,
                self._cache_dir,
                scored=with_targets,
                held_out=False,
                keep=None,
            )
        table = scan_table(plan, Ranks())
        if with_targets:
            table = without_undefined_rows(table, schema)
        partition = partition_table(table, _NO_SPLIT, self._cache_dir)
        schema_notes = check_against_schema(table, schema)
        provenance = describe_table(table, partition, later_notes=schema_notes)
        return Stream.of(table, partition, schema, provenance, activity="Scoring")

    def _read_for(
        self, location: TableLocation, schema: Schema, *, scored: bool, ranks: Ranks
    ) -> Stream:
        """Take the steps of `_read` for a fitted model, whose schema is checked and not learned.

        `scored` is false for rows to predict, which need no targets. `ranks` are the processes that
        divide the scan among them. Only the table of `path` is split.
        """
        is_given = location is not self._location
        split = _NO_SPLIT if is_given else replace(self.split, folds=0)
        layout = layout_for_model(self._layout, schema, scored=scored)
        with raise_on_all_ranks(ranks), room_in(self._cache_dir):
            source = location.open(layout, with_targets=scored)
            if scored and source.is_numpy and not self._has_target_files:
                raise InputError(f"Name the .npy file of {self.path}'s targets with --data.target.")
            plan = plan_for_model(
                source,
                self._spec,
                schema,
                self._cache_dir,
                scored=scored,
                held_out=scored and not self.all_rows and not is_given,
                keep=None if scored else self.keep,
            )
        table = scan_table(plan, ranks)
        with room_in(self._cache_dir):
            partition = partition_table(table, split, self._cache_dir)
        schema_notes = check_against_schema(table, schema)
        provenance = describe_table(table, partition, later_notes=schema_notes)
        return Stream.of(table, partition, schema, provenance, activity="Scoring")

    def input_files(self, split: SplitName = "train") -> list["locations.Location"]:
        """Return every file that a split's rows are read from. A frame or a pipe has none."""
        if self.all_rows or split not in self.given:
            return [] if self._location.is_pipe else self._location.files()
        location = self._given_locations[split]
        with naming_split(split):
            return [] if location.is_pipe else location.files()

    def has_column(self, name: str) -> bool:
        """Return whether the table's header has a column with this name.

        The answer is False for a pipe, which is not read for this, and for a table that cannot be
        opened.
        """
        with suppress(InputError):
            if not self._location.is_pipe:
                return bool(self._location.open(self._layout).header.matches(name))
        return False

    @property
    def _streams_a_frame(self) -> bool:
        """Whether any of the loaded tables is a frame whose rows are read again on every pass."""
        loaded = [(self._location, self._storage)]
        loaded += [
            (self._given_locations[name], each) for name, each in self._given_storage.items()
        ]
        return any(where.path is None and isinstance(rows, Stream) for where, rows in loaded)

    @property
    def _has_target_files(self) -> bool:
        """Whether `target` names .npy files, and not columns."""
        return self._location.targets is not None

    def _spec_with_targets(self, source: Source) -> ColumnSpec:
        """Return the column options. If `target` names .npy files, their columns are the target."""
        if not self._has_target_files:
            return self._spec
        targets = [name for name in source.header.names if name.startswith("y")]
        return replace(self._spec, names={**self._spec.names, Role.TARGET: targets})

    def _locate_given(
        self, paths: dict[SplitName, Location | None]
    ) -> dict[SplitName, TableLocation]:
        locations = {}
        for split, path in paths.items():
            if path is not None:
                with naming_split(split):
                    locations[split] = TableLocation(path, target=None, scratch=self._cache_dir)
        return locations

    def _storage_policy(
        self, location: TableLocation, split: Split, streamed: bool, schema: Schema | None = None
    ) -> StoragePolicy:
        """Return how to keep a table's rows. A given table is encoded by the training `schema`."""
        scan_ranks = self._scan_ranks(location, streamed)
        return StoragePolicy(
            split=split,
            streamed=streamed,
            ranks=ranks_of(self.trainer),
            scan_ranks=scan_ranks,
            memory_bytes=self._memory_bytes,
            cache=self._cache(location, split, schema) if scan_ranks.size == 1 else None,
        )

    def _cache(self, location: TableLocation, split: Split, schema: Schema | None) -> Cache | None:
        """Return the cache for a table's files under these options. A frame has none."""
        if location.path is None:
            return None
        options = (self._spec, self._layout, split, None if schema is None else schema.to_dict())
        return Cache(self._cache_dir, location.path, location.stored_files(), options)

    def _scan_ranks(self, location: TableLocation, streamed: bool) -> Ranks:
        """Return the ranks that share the scan: all of them, or this process alone.

        They share it only for large Parquet or .npy files that will be streamed, and only if every
        rank sees the same files. A pipe is refused if there are several ranks.
        """
        ranks = ranks_of(self.trainer)
        alone = Ranks()
        if ranks.size == 1:
            return alone
        if location.is_pipe:
            raise InputError("Only one process can read a pipe. Save the table to a file.")
        if not streamed:
            return alone
        fingerprint = partial(location.fingerprint, self._memory_bytes)
        fingerprints = set(collect_shares(ranks, fingerprint))
        return ranks if len(fingerprints) == 1 and None not in fingerprints else alone
