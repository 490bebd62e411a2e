"""The DataModule for tables with named columns."""

import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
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
from lit_linreg.data.origin import Origin
from lit_linreg.data.preparation import BatchSize, Loaded, expansion
from lit_linreg.data.ranks import raise_on_all_ranks, ranks_of
from lit_linreg.data.store import Allocate, fill_store, in_memory, tensors
from lit_linreg.errors import InputError
from lit_linreg.linalg.rows import Ranks, block_rows
from lit_linreg.tables.cells.labels import Codes
from lit_linreg.tables.encoding import Packed, Surveyed
from lit_linreg.tables.formats.frames import ArrowFrame
from lit_linreg.tables.formats.part import Layout
from lit_linreg.tables.formula_passes import FormulaPasses
from lit_linreg.tables.keys import split_notes, table_segments
from lit_linreg.tables.names import Names, name_list
from lit_linreg.tables.notation import Locale, NaValues
from lit_linreg.tables.plan import plan_fit
from lit_linreg.tables.provenance import checked_provenance, provenance_of
from lit_linreg.tables.reuse import check_vectors, model_layout, plan_use
from lit_linreg.tables.roles import ColumnSpec, Missing
from lit_linreg.tables.segments import Segments
from lit_linreg.tables.sharing import gathered
from lit_linreg.tables.shortcut import EarlySums
from lit_linreg.tables.split import Order
from lit_linreg.tables.survey import row_notes, survey
from lit_linreg.terms.effects import Effects
from lit_linreg.terms.ids import Ids
from lit_linreg.terms.provenance import Provenance
from lit_linreg.terms.schema import Mark, Schema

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
            return not self._origin.is_pipe and bool(
                self._origin.open(self._layout).header.matches(name)
            )
        return False

    def load(self, streamed: bool) -> Loaded:
        spec = self._spec
        if spec.target is None and spec.formula is None and self._origin.targets is None:
            raise InputError(
                "Name the column to predict with --data.target (for .npy, a file), or give "
                "--data.formula."
            )
        sharers = self._sharers(streamed)
        if self._origin.path is None or sharers.size > 1:
            return self._read(None, streamed, sharers)
        options = (self._spec, self._layout, self.split)
        cache = Cache(self._cache_dir, self._origin.path, self._origin.files(), options)
        cached = cache.load()
        if cached is None:
            # Of the ranks on one machine, the first reads what it may cache, for all of them.
            alone = ranks_of(self.trainer).size == 1
            takes_turns = cache.input_bytes > self._most_bytes and not (streamed and alone)
            with cache.locked() if takes_turns else nullcontext():
                if (cached := cache.load()) is None:
                    return self._read(cache, streamed, sharers)
        store, saved = cached
        provenance = Provenance.from_dict(saved["provenance"])
        segments = Segments(self.split, provenance.rows, keyed=store.pop("keyed", None))
        schema = Schema.from_dict(saved["schema"])
        ids = [Ids.unpack(store.pop(f"ids_{place}")) for place in range(len(schema.absorbed))]
        return Loaded(schema, provenance, store, segments, ids=ids)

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

    def _read(self, cache: Cache | None, streamed: bool, sharers: Ranks) -> Loaded:
        with raise_on_all_ranks(sharers), room_in(self._cache_dir):
            source, spec = self._origin.open(self._layout), self._spec
            if self._origin.targets is not None:
                spec = replace(spec, target=[n for n in source.header.names if n.startswith("y")])
            plan = plan_fit(source, spec, self._cache_dir)

        def is_large(rows: int) -> bool:
            return cache is not None and 8 * rows * (len(plan.names) + 1) > self._most_bytes

        ranks = ranks_of(self.trainer)
        # A few passes over plain numbers cost less than shuffling them into a store.
        may_stream = streamed and (source.typed or (not plan.parses_text and ranks.size == 1))
        early = EarlySums(plan, self.split)
        one_cpu = ranks.size == 1 and ranks.device.type == "cpu"
        sums_early = may_stream and one_cpu and early.possible and is_large(source.rows or 0)
        found = survey(plan, sharers, rider=early.take if sums_early else None)
        notes, rows = row_notes(plan, found), found.used
        with room_in(self._cache_dir):
            segments = table_segments(plan, found, self.split, self._cache_dir)
        notes += split_notes(plan, found, segments)
        table = Surveyed(plan, found, segments)
        schema, passes = table.learn_schema(sharers), None
        if schema.formula is not None:
            passes = FormulaPasses(table, schema, schema.formula)
            schema = replace(schema, formula=passes.learn())
        provenance = provenance_of(table, schema, notes, passes)
        ids = table.absorbed_ids
        # Absorbing is quicker in the file's order, where a level's rows tend to lie together.
        if sharers.size > 1 or (may_stream and (is_large(rows) or plan.absorbed)):
            stream = partial(table.packed, schema, "Summing over the rows")
            return Loaded(schema, provenance, stream, segments, early.gram, ids)
        chunks = table.packed(schema, "Encoding", [range(rows)])
        if cache is None or not is_large(rows):
            store = fill_store(chunks, segments, in_memory)
            return Loaded(schema, provenance, store, segments, ids=ids)

        extras: Packed = {f"ids_{place}": each.packed for place, each in enumerate(ids)}
        if segments.keyed is not None:
            extras["keyed"] = segments.keyed

        def fill(allocate: Allocate) -> Packed:
            store = fill_store(chunks, segments, allocate)
            for name, array in extras.items():  # these are not shuffled rows
                store[name] = allocate(name, array.shape, array.dtype)
                store[name][:] = array
            return store

        store = cache.build(fill, {"schema": schema.to_dict(), "provenance": asdict(provenance)})
        store = {name: array for name, array in store.items() if name not in extras}
        return Loaded(schema, provenance, store, segments, ids=ids)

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
        device, step = ranks.device, block_rows(len(schema.terms))
        if effects is not None:
            offsets = effects.offsets(table.absorbed_ids, device)
            self.notes += offsets.notes
        expand = expansion(schema, ranks, then=offsets)
        codes = [Codes(each.levels) for each in schema.labels]
        names = list(dict.fromkeys([*table.plan.names, *keep]))

        def read() -> Iterator[Query]:
            for chunk in table.plan.source.chunks(names, "Predicting"):
                packed = tensors(table.encode(schema, codes, chunk, np.arange(chunk.size)))
                for start in range(0, chunk.size, step):
                    piece = {k: v[start : start + step].to(device) for k, v in packed.items()}
                    block = expand(piece)
                    if schema.formula is not None:  # not every factor hands a missing value on
                        block.x.masked_fill_(piece["numbers"].isnan().any(1, keepdim=True), np.nan)
                    kept = {name: chunk.columns[name].slice(start, step) for name in keep}
                    yield Query(block.x, block.weight, kept, block.offset)

        return Stream(read)

    def _survey_for(
        self, schema: Schema, scored: bool, sharers: Ranks
    ) -> tuple[Surveyed, list[str]]:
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
            plan = plan_use(source, self._spec, self._cache_dir, schema, scored, keep, split_by)
        found = survey(plan, sharers)
        if not found.rows:
            raise InputError(f"{source.name} has no data rows.")
        if not found.used:  # which is refused for rows to score, with its cause
            plan.split_by = None
        with room_in(self._cache_dir):
            segments = table_segments(plan, found, replace(self.split, folds=0), self._cache_dir)
        return Surveyed(plan, found, segments), keep
