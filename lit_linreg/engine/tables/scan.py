"""Scanning a table: checking every cell, and finding the rows that can be used.

The scan first checks the cells, column by column, and then counts the rows. The count cannot be
made in the same pass, because it depends on which features turn out to be empty. It reads only the
labels, the weights, the filter's columns and the columns with missing values, so for many tables it
reads nothing.

A row is *selected* if it passes the filter and its weight is not zero. Other rows are treated as if
they were not in the table. A selected row is *used* if no required value is missing from it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain, takewhile
from typing import NamedTuple

import numpy as np
import xxhash

from lit_linreg.engine.array_types import Floats, Indices, Mask
from lit_linreg.engine.linalg.conversion import LARGEST
from lit_linreg.engine.linalg.ranks import Ranks, collect_shares
from lit_linreg.engine.tables.cells.column_parser import ColumnParser
from lit_linreg.engine.tables.cells.dates import has_utc_offset
from lit_linreg.engine.tables.cells.labels import Labels, LevelCodes, as_checksummed
from lit_linreg.engine.tables.cells.suspects import Extremes, looks_like_id
from lit_linreg.engine.tables.groups import Groups, PairGroups, lacks_id, read_groups
from lit_linreg.engine.tables.plan import Plan
from lit_linreg.engine.tables.provenance import RowMask
from lit_linreg.engine.tables.readers.chunk import CellError, Chunk, ChunkKey
from lit_linreg.engine.tables.readers.header import name_key
from lit_linreg.engine.tables.roles import ID_ROLES, Role
from lit_linreg.engine.tables.totals import Totals
from lit_linreg.engine.tables.wide_vectors import check_entries, checksummed_bytes
from lit_linreg.engine.terms.classes import Classes
from lit_linreg.engine.terms.ids import GroupIds
from lit_linreg.engine.terms.schema import Schema, check_size, grouping_name
from lit_linreg.errors import InputError, Note, listing

ChunkConsumer = Callable[[Iterable[Chunk]], None]
# The ids that mean "missing", for each column of an absorbed pair that has any.
MissingIds = Mapping[ColumnParser, Sequence[str]]


@dataclass
class ColumnSummary:
    """What checking the cells has found out about one column.

    Attributes:
        extremes: The smallest and largest values, among which may be a code for a missing value,
            such as -999.
        missing: The number of selected rows in which the value is missing. Missing labels are
            counted only in a target.
        has_values: Whether any selected row has a number or a date.
        digest: A checksum of the parsed values, so it does not depend on how they are written.
        looks_like_id: Whether a numeric feature that no option names seems to hold ids.
        has_utc_offset: Whether one of the plan's `clock_columns` has times in another zone.
        total: The sum of the column. With `last`, it reveals a row of totals in a text file.
        last: The value in the last row, or NaN if it is missing or the row is not selected.
    """

    extremes: Extremes
    missing: int = 0
    has_values: bool = False
    digest: str = ""
    looks_like_id: bool = False
    has_utc_offset: bool = False
    total: float = 0.0
    last: float = np.nan


@dataclass
class RowCounts:
    """How many rows are left out for each reason, and how many used rows have each label.

    Attributes:
        excluded: The rows that fail the filter.
        undecided: Those of the excluded rows for which the filter is neither true nor false.
        zero_weight: The rows that pass the filter, but have weight zero.
        incomplete: The selected rows that have their targets and weight, but lack a feature.
        no_weight: The selected rows for which an expression gives no weight.
        no_lag: The selected rows that lack an earlier row to take a lag from.
        no_id: The number of selected rows that lack a time, a unit or an id of an absorbed pair, by
            the column.
        lacking: For each column of `Plan.branches`, the selected rows that need it and lack it.
        labels: The number of used rows, by column and label. Once a rank has seen
            `Plan.max_labels` labels of a column, it counts new ones under "...".
    """

    excluded: int = 0
    undecided: int = 0
    zero_weight: int = 0
    incomplete: int = 0
    no_weight: int = 0
    no_lag: int = 0
    no_id: Counter[str] = field(default_factory=Counter)
    lacking: Counter[str] = field(default_factory=Counter)
    labels: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, other: "RowCounts") -> None:
        """Add the counts of other chunks to these."""
        self.excluded += other.excluded
        self.undecided += other.undecided
        self.zero_weight += other.zero_weight
        self.incomplete += other.incomplete
        self.no_weight += other.no_weight
        self.no_lag += other.no_lag
        self.no_id += other.no_id
        self.lacking.update(other.lacking)
        for name, rows in other.labels.items():
            self.labels[name].update(rows)


class UsedRows(NamedTuple):
    """A chunk, the positions of its used rows in it, and their numbers among all the used rows."""

    chunk: Chunk
    positions: Indices
    row: Indices


@dataclass(frozen=True, kw_only=True)
class ScannedTable:
    """A table whose cells have been checked and whose used rows are known.

    Attributes:
        plan: The plan for reading the table, without the features that turned out to be empty.
        columns: A summary of each column in `plan.value_parsers`, by name.
        masks: The used rows of each chunk, in the order of the input.
        counts: Why the other rows are not used.
        id_columns: The ids of each column that serves to cluster or is absorbed, by name.
        pairs: The pairs of ids in each such grouping of several columns, by its name.
    """

    plan: Plan
    columns: dict[str, ColumnSummary]
    masks: dict[ChunkKey, RowMask]
    counts: RowCounts
    id_columns: dict[str, Groups]
    pairs: dict[str, PairGroups]

    @property
    def groups(self) -> dict[str, Groups | PairGroups]:
        """The groups of each of the plan's `clusters` and `absorbed`, by name."""
        return {**self.id_columns, **self.pairs}

    @cached_property
    def rows(self) -> int:
        """The number of data rows in the input."""
        return sum(mask.size for mask in self.masks.values())

    @cached_property
    def used(self) -> int:
        """The number of used rows, over all splits."""
        return sum(mask.used for mask in self.masks.values())

    @property
    def dropped(self) -> int:
        """The number of selected rows that are not used, because a value is missing."""
        return self.rows - self.counts.excluded - self.counts.zero_weight - self.used

    @property
    def periods(self) -> int:
        """The number of distinct periods among the used rows, or 0 if they have none."""
        panel = self.plan.panel
        if panel is None:
            return 0
        used = [panel.starts[key] + mask.positions() for key, mask in self.masks.items()]
        return panel.count_periods(np.concatenate(used))

    @property
    def absorbed_ids(self) -> list[GroupIds]:
        """For each absorbed column, the ids that its codes stand for."""
        return [self.groups[name].ids for name in self.plan.absorbed]

    @property
    def checksum(self) -> str:
        """A checksum of the values, which ignores their notation and the order of the columns.

        It does not cover a column that serves only to cluster the rows, to split them or to place
        them in time.
        """
        digests = sorted((name_key(name), column.digest) for name, column in self.columns.items())
        for parser in self.plan.parsers[Role.ABSORB]:
            digests.append((name_key(parser.name), self.id_columns[parser.name].digest))
        return xxhash.xxh3_64_hexdigest(repr(digests).encode())

    def read(
        self, names: Sequence[str], description: str, ranks: Ranks | None = None
    ) -> Iterator[UsedRows]:
        """Make one pass over the named columns, and yield each chunk with its used rows.

        `description` labels the progress bar. Given `ranks`, only this rank's chunks are read.
        """
        for chunk in self.plan.source.chunks(names, description, ranks):
            key = (chunk.file, chunk.first)
            positions = self.masks[key].positions()
            yield UsedRows(chunk, positions, row=self._used_before[key] + np.arange(len(positions)))

    def level_codes(self, schema: Schema) -> dict[str, LevelCodes]:
        """Return what finds the schema's levels in this table, for each feature of labels."""
        day_first = {parser.name: parser.day_first for parser in self.plan.features}
        for column in schema.labels:
            known = self._level_codes.get(column.name)
            if known is None or known.levels is not column.levels:
                labels = self.counts.labels[column.name]
                codes = LevelCodes(column.levels, labels, day_first[column.name])
                self._level_codes[column.name] = codes
        return {column.name: self._level_codes[column.name] for column in schema.labels}

    def class_codes(self, classes: Classes) -> LevelCodes:
        """Return what finds the classes in this table's target."""
        (target,) = self.plan.targets
        return LevelCodes(classes.labels, self.counts.labels[target.name], target.day_first)

    def list_missing(self, parsers: Iterable[ColumnParser]) -> str:
        """List the columns that have missing values, the worst first: `area (3), price (2)`."""
        return _list_counts(self._missing_cells(parsers))

    def list_dropping_columns(self) -> str:
        """List whatever makes rows unusable by its missing values, as `list_missing` does."""
        missing = self._missing_cells(self.plan.required) | self.counts.no_id
        if self.plan.weight is not None and self.plan.targets:
            missing[self.plan.weight.name] += self.counts.no_weight
        missing["absent lags"] += self.counts.no_lag
        return _list_counts(missing)

    @property
    def absent_lag_advice(self) -> str:
        """A sentence to append to a message that lists absent lags, or "" if there are none."""
        if self.plan.panel is None or not self.counts.no_lag:
            return ""
        timeline = self.plan.panel.timeline
        return (
            f" A row has no lag at the start of a series, or after a gap in {timeline.time} (one "
            f"period is a step of {timeline.step})."
        )

    def _missing_cells(self, parsers: Iterable[ColumnParser]) -> Counter[str]:
        names = {parser.name for parser in parsers}
        cells = {name: each.missing for name, each in self.columns.items()}
        cells |= {name: self.counts.lacking[name] for name in self.plan.branches.columns}
        return Counter({name: cells[name] for name in cells if name in names})

    @cached_property
    def _level_codes(self) -> dict[str, LevelCodes]:
        """The results of `level_codes` so far. Indexing a million levels again is slow."""
        return {}

    @cached_property
    def _used_before(self) -> dict[ChunkKey, int]:
        totals = accumulate((mask.used for mask in self.masks.values()), initial=0)
        return dict(zip(self.masks, totals, strict=False))


def scan_table(plan: Plan, ranks: Ranks, consumer: ChunkConsumer | None = None) -> ScannedTable:
    """Check every cell that the plan reads, and find the rows that can be used.

    Args:
        plan: The plan for reading the table.
        ranks: The processes that share the work, all of which must call this function. Each checks
            some of the columns, because a column's checksum needs its rows in order. Each then
            counts some of the rows.
        consumer: A function that is given the checked chunks as they pass, which saves it a pass of
            its own. The chunks end before the first one in which a value is missing.

    Raises:
        InputError: If a cell cannot be used, or if too few rows are left.
    """
    columns, empty_chunks = _check_cells(plan, ranks, consumer)
    plan = _without_empty_features(plan, columns)
    remaining = {parser.name for parser in plan.value_parsers}
    columns = {name: summary for name, summary in columns.items() if name in remaining}
    masks, counts = _count_rows(plan, columns, empty_chunks, ranks)
    id_columns = _read_id_columns(plan, masks)
    table = ScannedTable(
        plan=plan,
        columns=columns,
        masks=masks,
        counts=counts,
        id_columns=id_columns,
        pairs=_read_pairs(plan, masks, id_columns),
    )
    _refuse_too_few_rows(table)
    return table


def _list_counts(counts: Counter[str]) -> str:
    return listing(f"{name} ({count:,})" for name, count in counts.most_common() if count)


def _check_cells(
    plan: Plan, ranks: Ranks, consumer: ChunkConsumer | None
) -> tuple[dict[str, ColumnSummary], list[Chunk]]:
    """Return a summary of each column, and the table's chunks with their cells removed."""
    parsers = plan.value_parsers
    own_parsers = parsers[ranks.rank :: ranks.size]
    shares = collect_shares(ranks, lambda: _check_columns(plan, own_parsers, consumer))
    by_name = {name: summary for summaries, _ in shares for name, summary in summaries.items()}
    columns = {parser.name: by_name[parser.name] for parser in parsers}
    _, empty_chunks = shares[0]
    if not plan.source.typed and sum(chunk.size for chunk in empty_chunks) > 5:
        _refuse_row_of_totals(plan, columns, empty_chunks[-1])
    return columns, empty_chunks


def _check_columns(
    plan: Plan, parsers: Sequence[ColumnParser], consumer: ChunkConsumer | None
) -> tuple[dict[str, ColumnSummary], list[Chunk]]:
    """Check the cells in the columns of `parsers`, in one pass over all the rows.

    Returns a summary of each column, and the table's chunks with their cells removed. A `consumer`
    is given the checked chunks, up to the first one that has a missing value.
    """
    # A model without terms reads no values to predict, but the chunks still have to be listed.
    if not parsers and plan.value_parsers:
        return {}, []
    columns = {each.name: ColumnSummary(Extremes(dates=each.kind == "date")) for each in parsers}
    digests = {parser.name: xxhash.xxh3_64() for parser in parsers}
    empty_chunks: list[Chunk] = []
    names = list(dict.fromkeys(parser.name for parser in [*parsers, *plan.selectors]))

    def checked_chunks() -> Iterator[Chunk]:
        for chunk in plan.source.chunks(names, "Checking the cells"):
            selected = _has_weight(plan, chunk)
            if plan.where is not None:
                selected &= _is_true(plan.where.evaluate(chunk))
            if plan.panel is not None:  # An absent lag is not a missing value, and is never filled.
                selected &= ~plan.panel.lacks_lag(chunk)
            errors = []
            for parser in parsers:
                try:
                    content = _check_column(plan, parser, chunk, selected, columns[parser.name])
                except CellError as error:
                    errors.append(error)
                else:
                    digests[parser.name].update(content)
            if errors:
                raise min(errors, key=lambda error: error.row)
            if empty_chunks:  # Only the last chunk's line numbers are needed, for a row of totals.
                empty_chunks[-1] = replace(empty_chunks[-1], lines=None)
            empty_chunks.append(replace(chunk, columns={}, vectors={}))
            yield chunk

    def is_complete_so_far(_: Chunk) -> bool:
        return not any(column.missing for column in columns.values())

    chunks = checked_chunks()
    if consumer is not None:
        consumer(takewhile(is_complete_so_far, chunks))
    for _ in chunks:  # Check the chunks that no consumer has taken.
        pass
    for name, digest in digests.items():
        columns[name].digest = digest.hexdigest()
    return columns, empty_chunks


def _check_column(
    plan: Plan, parser: ColumnParser, chunk: Chunk, selected: Mask, summary: ColumnSummary
) -> memoryview:
    """Check one column of a chunk, update its summary, and return the bytes for its checksum."""
    if parser.kind == "label":
        labels = Labels.of(as_checksummed(chunk, parser.name), parser.notation.na_values)
        if parser in plan.targets:  # A missing label is no class, and no input to a formula.
            summary.missing += int((labels.is_missing() & selected).sum())
        hashes = [xxhash.xxh3_64_intdigest(label.encode()) for label in labels.names]
        return np.array(hashes, dtype=np.uint64).take(labels.indices).data

    if parser.vector is not None:
        check_entries(parser.name, chunk, selected)
        is_missing = parser.is_missing(chunk)
        summary.missing += int((is_missing & selected).sum())
        summary.has_values |= bool((~is_missing & selected).any())
        return checksummed_bytes(chunk.vectors[parser.name])

    values = parser.values(chunk)
    if parser in plan.parsers[Role.WEIGHT]:
        negative = np.flatnonzero((values < 0) & selected)
        if len(negative):
            why = "is negative, but a weight (--data.sample_weight) must be 0 or more."
            raise chunk.cell_error(parser.name, negative[0], why)
    if not summary.has_values and parser.name in plan.default_features and parser.kind == "number":
        summary.looks_like_id = looks_like_id(parser.name, values)
    if parser.kind == "date" and not summary.has_utc_offset and parser.name in plan.clock_columns:
        summary.has_utc_offset = has_utc_offset(chunk.columns[parser.name])
    _check_numbers(parser.name, values, chunk, selected, summary)
    if not plan.source.typed:
        with np.errstate(all="ignore"):
            total = float(values.sum())
            summary.total += float(np.nansum(values)) if np.isnan(total) else total
        summary.last = float(values[-1]) if selected[-1] else np.nan
    return np.ascontiguousarray(values).data


def _check_numbers(
    name: str, values: Floats, chunk: Chunk, selected: Mask, summary: ColumnSummary
) -> None:
    """Refuse infinite and huge values in the selected rows, and update the column's `summary`."""
    if not selected.all():
        values = np.where(selected, values, np.nan)
    least = float(values.min())
    most = float(values.max())
    if not (least >= -LARGEST and most <= LARGEST):  # A NaN leads here too.
        huge = np.flatnonzero(np.abs(values) > LARGEST)
        if len(huge):
            what = (
                "infinite"
                if np.isinf(values[huge[0]])
                else f"larger than {LARGEST:g} in absolute value"
            )
            why = f"is {what}. Correct the cell, or declare it missing with --data.na_values."
            raise chunk.cell_error(name, huge[0], why)
        is_missing = np.isnan(values)
        summary.missing += int((is_missing & selected).sum())
        values = values[~is_missing]
        if not len(values):
            return
        least = float(values.min())
        most = float(values.max())
    summary.has_values = True
    summary.extremes.update(values, least, most)


def _refuse_row_of_totals(plan: Plan, columns: dict[str, ColumnSummary], last: Chunk) -> None:
    """Refuse a last row that holds the sum of the rows above, in a target and in most columns.

    Spreadsheets often end in such a row, and in a fit it would outweigh all the data.
    """
    weights = {parser.name for parser in plan.parsers[Role.WEIGHT]}
    candidates = {
        name: column
        for name, column in columns.items()
        if name not in weights and column.last != 0 and not np.isnan(column.last)
    }
    # The total includes the last row, so it is twice a last row that sums the others.
    summed = [
        name
        for name, column in candidates.items()
        if abs(column.total - 2 * column.last) < 1e-4 * abs(column.last)
    ]
    sums_a_target = any(parser.name in summed for parser in plan.targets)
    if sums_a_target and 2 * len(summed) > len(candidates):
        raise InputError(
            f"{last.file}, {last.describe_row(last.size - 1)} is a row of totals: it holds the "
            f"sum of the rows above in {listing(summed)}. Delete it from the file."
        )


def _without_empty_features(plan: Plan, columns: dict[str, ColumnSummary]) -> Plan:
    """Leave out the features of a new fit that have no value, since every row would be dropped.

    A column that a formula names stays, and the table is then refused for its lack of rows.
    """
    if not plan.for_fit:
        return plan
    names = [parser.name for parser in plan.features]
    empty = [name for name in names if columns[name].missing and not columns[name].has_values]
    if plan.formula is not None:
        empty = [name for name in empty if name in plan.default_features]
        plan = replace(plan, formula=plan.formula.without(empty))
    if not empty:
        return plan
    if len(empty) == len(names):
        raise InputError(
            f"There are no features to fit on: {plan.source.name} has no values in "
            f"{listing(empty)}. See --data.features and --data.drop."
        )
    features = [parser for parser in plan.features if parser.name not in empty]
    note = Note(
        "columns_left_out", f"These columns are left out, because they are empty: {listing(empty)}."
    )
    return replace(
        plan, parsers={**plan.parsers, Role.FEATURE: features}, notes=[*plan.notes, note]
    )


def _count_rows(
    plan: Plan, columns: dict[str, ColumnSummary], empty_chunks: list[Chunk], ranks: Ranks
) -> tuple[dict[ChunkKey, RowMask], RowCounts]:
    """Return the used rows of every chunk, and the counts over all the chunks."""
    # Every row is used, unless a rank finds otherwise.
    masks = {
        (chunk.file, chunk.first): RowMask(chunk.file, chunk.first, chunk.size, used=chunk.size)
        for chunk in empty_chunks
    }
    counts = RowCounts()
    missing_ids = _find_missing_ids(plan)
    for rank_masks, rank_counts in collect_shares(
        ranks, lambda: _count_own_rows(plan, columns, missing_ids, ranks)
    ):
        masks.update(rank_masks)
        counts.add(rank_counts)
    return masks, counts


def _find_missing_ids(plan: Plan) -> MissingIds:
    """Read the columns of the absorbed pairs, whose missing ids make a row unusable.

    This takes a pass of its own, because whether NA is a name depends on a column's other ids.
    """
    missing_ids = {}
    for parser in plan.parsers[Role.ABSORB]:
        if parser.name in chain(*plan.absorbed_pairs):
            chunks = plan.source.chunks([parser.name], "Finding the groups")
            rows = ((chunk, np.arange(chunk.size)) for chunk in chunks)
            if missing := read_groups(parser, rows, Role.ABSORB).missing:
                missing_ids[parser] = missing
    return missing_ids


def _count_own_rows(
    plan: Plan, columns: dict[str, ColumnSummary], missing_ids: MissingIds, ranks: Ranks
) -> tuple[dict[ChunkKey, RowMask], RowCounts]:
    """Return the used rows of each of this rank's chunks, and the counts over those chunks.

    Only the columns that affect the counts are read. If there are none, both results are empty.
    """
    masks: dict[ChunkKey, RowMask] = {}
    counts = RowCounts()
    incomplete = [parser for parser in plan.required if columns[parser.name].missing]
    label_parsers = [parser for parser in plan.value_parsers if parser.kind == "label"]
    needed = [*incomplete, *label_parsers, *plan.selectors, *plan.branches.parsers, *missing_ids]
    if not needed and plan.panel is None:
        return masks, counts
    names = list(dict.fromkeys(parser.name for parser in needed))
    label_rows = {parser.name: Totals(plan.max_labels(parser.name)) for parser in label_parsers}
    for chunk in plan.source.chunks(names, "Counting the rows", ranks):
        passes_filter = np.ones(chunk.size, dtype=bool)
        if plan.where is not None:
            condition = plan.where.evaluate(chunk)
            passes_filter = _is_true(condition)
            counts.excluded += int((~passes_filter).sum())
            counts.undecided += int(np.isnan(condition).sum())
        selected = passes_filter & _has_weight(plan, chunk)
        candidates = selected & _check_computed_weights(plan, chunk, selected, counts)
        no_id = {each.name: lacks_id(each, missing_ids[each], chunk) for each in missing_ids}
        if plan.panel is not None:
            no_id |= plan.panel.unplaced(chunk)
        for name, has_no_id in no_id.items():
            counts.no_id[name] += int((selected & has_no_id).sum())
            candidates &= ~has_no_id
        if plan.panel is not None:
            has_no_lag = plan.panel.lacks_lag(chunk)
            counts.no_lag += int((candidates & has_no_lag).sum())
            candidates &= ~has_no_lag
        lacking = plan.branches.lacking(chunk)
        counts.lacking.update({name: int((lacking[name] & selected).sum()) for name in lacking})
        has_target, used = _complete_rows(plan, chunk, incomplete, candidates, lacking)
        counts.zero_weight += int((passes_filter & ~selected).sum())
        counts.incomplete += int((has_target & ~used).sum())
        for parser in label_parsers:
            label_rows[parser.name].add_labels(parser.labels(chunk), used)
        _refuse_too_many_labels(plan, label_rows)
        masks[chunk.file, chunk.first] = RowMask.of(chunk.file, chunk.first, used)
    for totals in label_rows.values():
        totals.merge()
    _refuse_too_many_labels(plan, label_rows)
    counts.labels.update({name: totals.counter(int) for name, totals in label_rows.items()})
    return masks, counts


def _check_computed_weights(plan: Plan, chunk: Chunk, selected: Mask, counts: RowCounts) -> Mask:
    """Count the selected rows for which an expression gives no weight, and return those to keep.

    As in a column, a missing weight drops its row, and any other unusable one is refused. A row to
    predict is always kept: it needs its weight only for an interval, and the user cannot leave the
    weights out of the table if they are computed from a feature.
    """
    every_row = np.ones(chunk.size, dtype=bool)
    if plan.weight is None or not plan.weight.is_computed:
        return every_row
    has_weight: Mask = ~np.isnan(plan.weight.usable_values(chunk))
    counts.no_weight += int((selected & ~has_weight).sum())
    if not plan.targets:
        return every_row
    plan.weight.refuse_unusable(chunk, selected)
    return has_weight


def _refuse_too_many_labels(plan: Plan, label_rows: dict[str, Totals]) -> None:
    """Refuse a wide fit whose features have too many labels. A narrow one's plan has done that."""
    if plan.for_fit and plan.allows_wide:
        names = [parser.name for parser in plan.features if parser.kind == "label"]
        counts = {name: label_rows[name].least_count for name in names}
        if any(counts.values()):
            check_size(counts, allows_wide=True)


def _complete_rows(
    plan: Plan,
    chunk: Chunk,
    incomplete: list[ColumnParser],
    selected: Mask,
    lacking: dict[str, Mask],
) -> tuple[Mask, Mask]:
    """Return masks of the selected rows that have their targets and weight, and of the used rows.

    `incomplete` lists the required columns that have missing values, with the features last. Under
    `--data.missing error`, a row of the first mask that lacks a feature is refused. `lacking` is
    the result of `Branches.lacking`.
    """
    has_target = selected
    complete = selected
    for parser in incomplete:
        is_missing = lacking[parser.name] if parser.name in lacking else parser.is_missing(chunk)
        if parser in plan.targets or parser in plan.parsers[Role.WEIGHT]:
            has_target = has_target & ~is_missing
            complete = has_target
        elif plan.missing == "error" and (is_missing & has_target).any():
            why = "is missing. Fill it in, or use --data.missing drop or --data.missing mean."
            raise chunk.cell_error(parser.name, int((is_missing & has_target).argmax()), why)
        else:
            complete = complete & ~is_missing
    return has_target, complete


def _read_id_columns(plan: Plan, masks: dict[ChunkKey, RowMask]) -> dict[str, Groups]:
    """Collect the ids of each cluster column and absorbed column.

    Each rank reads these few columns for itself.
    """
    # A column with two roles is read once, under the stricter one, which is sorted last.
    roles = [role for role in ID_ROLES if not role.rules.is_read_apart]
    roles.sort(key=lambda role: not role.rules.allows_missing_id)
    role_of = {parser: role for role in roles for parser in plan.parsers[role]}
    return {
        parser.name: read_groups(parser, _id_rows(plan, masks, [parser.name]), role)
        for parser, role in role_of.items()
    }


def _read_pairs(
    plan: Plan, masks: dict[ChunkKey, RowMask], id_columns: dict[str, Groups]
) -> dict[str, PairGroups]:
    """Collect the pairs of each grouping of several columns, with one pass for each `^` in it."""
    pairs: dict[str, PairGroups] = {}
    for grouping in dict.fromkeys(chain(*plan.groupings.values())):
        groups: Groups | PairGroups = id_columns[grouping[0]]
        for name in grouping[1:]:
            groups = PairGroups.read(groups, id_columns[name], _id_rows(plan, masks, grouping))
            pairs[grouping_name(grouping)] = groups
    return pairs


def _id_rows(
    plan: Plan, masks: dict[ChunkKey, RowMask], names: Sequence[str]
) -> Iterator[tuple[Chunk, Indices]]:
    """Yield each chunk of these columns, with the positions of the rows whose ids are collected.

    They are the used rows. For prediction they are all the rows, unless pairs are absorbed: a row
    that lacks part of a pair must not have a group.
    """
    takes_every_row = not plan.targets and not plan.absorbed_pairs
    for chunk in plan.source.chunks(names, "Finding the groups"):
        mask = masks[chunk.file, chunk.first]
        yield chunk, np.arange(chunk.size) if takes_every_row else mask.positions()


def _refuse_too_few_rows(table: ScannedTable) -> None:
    """Refuse an empty table, and one to fit or score that has no used rows.

    A new fit is also refused if missing features drop more rows than remain.
    """
    plan = table.plan
    counts = table.counts
    name = plan.source.name
    if not plan.for_fit and not table.rows:
        raise InputError(f"{name} has no data rows.")
    if plan.where is not None and counts.excluded == table.rows > 0:
        raise InputError(
            f"--data.where leaves no row of {name}, because none meets the condition "
            f"{plan.where.text}."
        )

    filtered_rows = table.rows - counts.excluded
    columns = table.list_dropping_columns()
    if plan.for_fit and counts.incomplete > table.used:
        raise InputError(
            f"{name}: {table.dropped:,} of {filtered_rows:,} rows would be dropped for missing "
            f"values, in {columns}. Fill them in with --data.missing mean, or leave columns out "
            "with --data.drop."
        )
    if plan.targets and not table.used:
        reason = ""
        if counts.zero_weight == filtered_rows > 0:
            reason = ": every weight is zero"
        elif columns:
            reason = f": values are missing in {columns}"
        raise InputError(f"{name} has no usable data rows{reason}.{table.absent_lag_advice}")


def _has_weight(plan: Plan, chunk: Chunk) -> Mask:
    """Return which rows have a sample weight that is not zero. In a prediction, all rows pass."""
    if plan.weight is None or not plan.targets:
        return np.ones(chunk.size, dtype=bool)
    return np.asarray(plan.weight.values(chunk) != 0)


def _is_true(condition: Floats) -> Mask:
    """Return where a filter's value is neither zero nor NaN."""
    return np.abs(condition) > 0
