"""Encoding a scanned table: from chunks of raw cells to arrays of numbers and integer codes.

`EncodedRows` is the form in which all rows are stored and streamed. `encode_spans` makes them for
fitting and scoring, and `encode_every_row` for prediction.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from lit_linreg.engine.array_types import Floats, Indices
from lit_linreg.engine.linalg.conversion import as_tensor
from lit_linreg.engine.linalg.gram import SAMPLE_ROWS, ShiftedGram, shifted_gram
from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.rows import Batch, Rows, join
from lit_linreg.engine.linalg.sparse import is_sparse, take_rows
from lit_linreg.engine.tables.cells.column_parser import ColumnParser
from lit_linreg.engine.tables.chunk_expressions import ChunkCells
from lit_linreg.engine.tables.plan import Plan
from lit_linreg.engine.tables.readers.chunk import Chunk
from lit_linreg.engine.tables.scan import ScannedTable, UsedRows
from lit_linreg.engine.tables.split import Partition, PositionalPartition, Split
from lit_linreg.engine.tables.wide_vectors import with_vectors
from lit_linreg.engine.terms.decisions import Evaluator
from lit_linreg.engine.terms.formula import UNSEEN
from lit_linreg.engine.terms.schema import MAX_TERMS, Schema

Array = TypeVar("Array", NDArray[Any], Tensor)
OtherArray = TypeVar("OtherArray", NDArray[Any], Tensor)

# A sample is made of this many runs of consecutive rows, so that few chunks have to be parsed.
SAMPLE_RUNS = 8


@dataclass(frozen=True, kw_only=True)
class EncodedRows(Generic[Array]):
    """Rows whose cells have been turned into numbers, as NumPy arrays or as tensors.

    Labels stay integer codes until a batch is made, because dummy variables would take far more
    room. If the data has no such column, an optional field is None, though `codes` may have zero
    columns instead. The fields' names are also the names of the files in the cache.

    Attributes:
        numbers: The features that are numbers or dates, as float64 (rows, such features).
            A wide vector has a column for each entry. Sparse rows are in the CSR layout, as a SciPy
            array or a tensor. Floats of 16 or 32 bits may keep that width until a batch is made.
        y: The targets, as float64 (rows, targets). A target of classes is one column, which holds
            the index of each row's class, or `UNSEEN`.
        codes: As int32 (rows, codes), the level's index in each feature that is a label. After
            them come a formula's computed levels and tests, as `Evaluator.codes` gives them.
        weight: The sample weights, as float64 (rows,).
        levels: The level's index in each absorbed column, as int32 (rows, absorbed columns).
        cluster: The index of each row's cluster, (rows,), or (rows, 2) for two-way clustering.
        row: The number of each row among the used rows of the input, as int64 (rows,). Rows that
            are only to be predicted have none.
        period: The `Batch.period` of each row, as int64 (rows,).
        unit: The `Batch.unit` of each row, as int64 (rows,).
    """

    numbers: Array
    y: Array
    codes: Array | None = None
    weight: Array | None = None
    levels: Array | None = None
    cluster: Array | None = None
    row: Array | None = None
    period: Array | None = None
    unit: Array | None = None

    def __len__(self) -> int:
        return len(self.y)

    def arrays(self) -> dict[str, Array]:
        """Return the fields that are present, by name. `EncodedRows(**arrays)` is the inverse."""
        return {name: array for name, array in vars(self).items() if array is not None}

    def map(self, function: Callable[[Array], OtherArray]) -> "EncodedRows[OtherArray]":
        """Apply `function` to each array, for example to convert it or to move it to a device."""
        return EncodedRows(**{name: function(array) for name, array in self.arrays().items()})

    def slice(self, start: int, stop: int) -> "EncodedRows[Array]":
        """Return the rows from `start` up to `stop`, as views."""
        return self.map(partial(_take_slice, rows=slice(start, stop)))


def _take_slice(array: Array, rows: slice) -> Array:
    if isinstance(array, Tensor) and is_sparse(array):
        return take_rows(array, rows)
    return array[rows]


def encode_spans(
    table: ScannedTable,
    schema: Schema,
    partition: Partition,
    description: str,
    spans: Sequence[range],
    ranks: Ranks | None = None,
) -> Iterator[EncodedRows[NDArray[Any]]]:
    """Make one pass over the table, and yield the encoded rows of some splits.

    Each block holds the rows of one split from one chunk, in the order of the input. No block is
    empty.

    Args:
        table: The table to read.
        schema: The levels and the means to encode with.
        partition: The split of the table's used rows.
        description: The label of the progress bar.
        spans: The splits to encode, as values of `partition.spans`. One range as long as all the
            used rows selects them all, as if they were one split.
        ranks: If given, only this rank's share of the chunks is read.
    """
    encoder = _ChunkEncoder(table, schema)
    for chunk, positions, row in table.read(table.plan.names, description, ranks):
        members = partition.within(row, spans)
        order = np.concatenate(members)
        if not len(order):
            continue
        encoded = replace(encoder.encode(chunk, positions[order]), row=row[order])
        for start, stop in pairwise(accumulate(map(len, members), initial=0)):
            if stop > start:
                yield encoded.slice(start, stop)


def encode_every_row(
    table: ScannedTable, schema: Schema
) -> Iterator[tuple[Chunk, EncodedRows[NDArray[Any]]]]:
    """Yield each chunk with all of its rows encoded, for prediction.

    Rows with missing values are included, with NaN where the schema has no mean to fill in. The
    chunks also hold the raw columns of `table.plan.keep`.
    """
    plan = table.plan
    encoder = _ChunkEncoder(table, schema)
    names = list(dict.fromkeys([*plan.names, *plan.keep]))
    for chunk in plan.source.chunks(names, "Predicting"):
        yield chunk, encoder.encode(chunk, np.arange(chunk.size))


def sample_training_rows(
    plan: Plan, partition: Partition, rows: Iterable[UsedRows]
) -> Batch | None:
    """Return a `Rows.sample` from all parts of a table whose terms are its columns as they are.

    This takes a pass over `rows`, which is quick for a table in memory. A missing value becomes its
    column's median. The result is None if no training row happens to be sampled.
    """
    starts = (2 * np.arange(SAMPLE_RUNS) + 1) * partition.rows // (2 * SAMPLE_RUNS)
    wanted = np.unique(starts[:, None] + np.arange(SAMPLE_ROWS // SAMPLE_RUNS))
    wanted = wanted[wanted < partition.rows]
    wanted = wanted[partition.members(wanted)["train"]]
    runs = []
    for chunk, positions, row in rows:
        in_chunk = wanted[(wanted >= row[0]) & (wanted <= row[-1])] if len(row) else row
        if len(in_chunk):
            runs.append(_columns_as_batch(plan, chunk, positions[in_chunk - row[0]]))
    if not runs:
        return None
    sample = join(runs)
    medians = sample.x.nanmedian(0).values.nan_to_num()
    return sample._replace(x=sample.x.where(~sample.x.isnan(), medians))


class EarlySums:
    """Sums the Gram matrix of the training rows during the scan, guessing that all rows are used.

    This is only an optimisation, which saves one pass over a large table that is streamed. The
    split depends on the number of used rows, which is known only after the scan. If a row turns out
    to be unusable, the guess was wrong and the sums are discarded.

    Args:
        plan: The plan for reading the table.
        split: How to divide the rows.
        takes_sample: Whether to shift the sums by `sample_training_rows`, and not by the first
            rows. That suits a frame, which is quick to sample.

    Attributes:
        gram: The Gram matrix, or None unless the guess has proved right.
    """

    def __init__(self, plan: Plan, split: Split, takes_sample: bool) -> None:
        self._plan = plan
        self._split = split
        self._takes_sample = takes_sample
        self._rows_seen = 0
        self.gram: ShiftedGram | None = None

    @property
    def possible(self) -> bool:
        """Whether the Gram matrix can be summed during the scan.

        The terms and targets must be the columns as they are, and few enough for a dense solve.
        There must be no weights, filter, times or absorbed columns, and the split must need only
        the number of rows.
        """
        plan = self._plan
        has_labels = any(parser.kind == "label" for parser in [*plan.features, *plan.targets])
        terms_are_columns = plan.formula is None and not has_labels and not plan.absorbed
        is_narrow = len(plan.features) <= MAX_TERMS and not plan.vectors
        may_drop_rows = bool(plan.selectors) or plan.panel is not None
        return terms_are_columns and is_narrow and not may_drop_rows and not self._split.is_keyed

    def take(self, chunks: Iterable[Chunk]) -> None:
        """Sum the chunks that `scan_table` passes on, and set `gram` if they hold every row."""
        self._rows_seen = 0
        partition = PositionalPartition(self._split, self._plan.source.rows or 0)
        rows = Rows(
            read=partial(self._training_batches, chunks, partition),
            terms=len(self._plan.features),
            targets=len(self._plan.targets),
            sample=self._sample(partition) if self._takes_sample else None,
        )
        gram = shifted_gram(rows)
        if self._rows_seen == self._plan.source.rows:
            self.gram = gram

    def _sample(self, partition: Partition) -> Batch | None:
        chunks = self._plan.source.chunks(self._plan.names, "Sampling the rows")
        rows = (
            UsedRows(chunk, np.arange(chunk.size), row=chunk.first + np.arange(chunk.size))
            for chunk in chunks
        )
        return sample_training_rows(self._plan, partition, rows)

    def _training_batches(self, chunks: Iterable[Chunk], partition: Partition) -> Iterator[Batch]:
        for chunk in chunks:
            train = partition.members(self._rows_seen + np.arange(chunk.size))["train"]
            yield _columns_as_batch(self._plan, chunk, train)
            self._rows_seen += chunk.size


class _ChunkEncoder:
    """Encodes the chunks of one table with the levels and the means of one schema."""

    def __init__(self, table: ScannedTable, schema: Schema) -> None:
        self._table = table
        self._plan = table.plan
        self._formula = schema.formula
        self._levels = table.level_codes(schema)
        self._class_codes = None
        if schema.classes is not None and table.plan.has_classes:
            self._class_codes = table.class_codes(schema.classes)
        self._labels = [parser for parser in table.plan.features if parser.kind == "label"]
        self._not_labels = [parser for parser in table.plan.features if parser.kind != "label"]
        self._numeric = [parser for parser in self._not_labels if parser.vector is None]
        self._fills: dict[str, float] = {}
        for column in schema.columns:
            # No term uses an optional column's value, but NaN would mark the row as unusable.
            fill = 0.0 if column.name in table.plan.optional_columns else column.fill
            if fill is not None and table.columns[column.name].missing:
                self._fills[column.name] = fill

    def encode(self, chunk: Chunk, positions: Indices) -> EncodedRows[NDArray[Any]]:
        """Encode the rows at these positions in the chunk. The result has no row numbers."""
        plan = self._plan
        numbers, y = self._numbers_and_targets(chunk, positions)
        if plan.vectors:
            numbers = with_vectors(numbers, self._not_labels, chunk, positions)
        codes = self._codes(chunk, positions)
        weight = None
        if plan.weight is not None:
            weight = plan.weight.usable_values(chunk)[positions]

        group_codes = {
            name: self._group_codes(name, chunk, positions)
            for name in {*plan.absorbed, *plan.clusters}
        }
        levels = None
        if plan.absorbed:
            levels = np.column_stack([group_codes[name] for name in plan.absorbed])
        cluster = None
        if plan.clusters:
            ways = [group_codes[name] for name in plan.clusters]
            cluster = ways[0] if len(ways) == 1 else np.column_stack(ways)
        panel = plan.panel if plan.for_fit else None
        return EncodedRows(
            numbers=numbers,
            y=y,
            codes=codes,
            weight=weight,
            levels=levels,
            cluster=cluster,
            period=None if panel is None else panel.periods(chunk, positions),
            unit=None if panel is None else panel.units(chunk, positions),
        )

    def _group_codes(self, name: str, chunk: Chunk, positions: Indices) -> NDArray[np.int32]:
        """Return each row's group. A row to predict that has none gets the code after the last."""
        groups = self._table.groups[name]
        codes = groups.encode(chunk, positions)
        if not self._plan.targets:
            codes[codes == UNSEEN] = len(groups.ids)
        return codes

    def _codes(self, chunk: Chunk, positions: Indices) -> NDArray[np.int32]:
        """Return the `codes` of `EncodedRows`, shaped (rows, codes)."""
        columns: list[NDArray[Any]] = [
            self._levels[parser.name].encode(parser.labels(chunk))[positions]
            for parser in self._labels
        ]
        if self._formula is not None:
            cells = ChunkCells(self._plan.features, self._levels, chunk, positions)
            columns += Evaluator(cells, self._fills).codes(self._formula)
        codes = np.empty((len(positions), len(columns)), dtype=np.int32)
        for index, column in enumerate(columns):
            codes[:, index] = column
        return codes

    def _numbers_and_targets(self, chunk: Chunk, positions: Indices) -> tuple[Floats, Floats]:
        """Return the numeric features (rows, such features) and the targets (rows, targets)."""
        targets = self._plan.targets
        plain_targets = targets if self._formula is None and self._class_codes is None else []
        stacked = _stack_columns([*self._numeric, *plain_targets], chunk, positions)
        numbers = stacked[: len(self._numeric)]
        y = stacked[len(self._numeric) :]
        lacking = self._plan.branches.lacking(chunk)
        for values, parser in zip(numbers, self._numeric, strict=True):
            if parser.name in self._fills:
                values[np.isnan(values)] = self._fills[parser.name]
            elif parser.name in lacking:  # NaN would mark a row as unusable, whatever its branch.
                values[np.isnan(values) & ~lacking[parser.name][positions]] = 0.0
        if self._class_codes is not None:
            codes = self._class_codes.encode(targets[0].labels(chunk))
            y = codes[None, positions].astype(np.float64)
        elif self._formula is not None and targets:
            evaluator = Evaluator(ChunkCells(targets, self._plan.target_levels, chunk, positions))
            y = np.stack([evaluator.evaluate(target.value) for target in self._formula.targets])
        return numbers.T, y.T


def _columns_as_batch(plan: Plan, chunk: Chunk, positions: Indices) -> Batch:
    """Return some of a chunk's rows, for a plan whose terms and targets are its columns."""
    values = as_tensor(_stack_columns([*plan.features, *plan.targets], chunk, positions)).T
    return Batch(x=values[:, : len(plan.features)], y=values[:, len(plan.features) :])


def _stack_columns(parsers: Sequence[ColumnParser], chunk: Chunk, positions: Indices) -> Floats:
    """Parse columns of numbers or dates, and return some of their rows as (columns, rows).

    Arrow holds a table by columns, so this layout is the quickest to fill.
    """
    # Arrow's memory pool reuses freed buffers, which avoids page faults on every chunk.
    buffer = pa.allocate_buffer(8 * len(parsers) * len(positions))
    stacked = np.frombuffer(buffer, np.float64).reshape(len(parsers), len(positions))
    takes_every_row = np.array_equal(positions, np.arange(chunk.size))
    for values, parser in zip(stacked, parsers, strict=True):
        if takes_every_row:
            values[:] = parser.values(chunk)
        else:
            parser.values(chunk).take(positions, out=values, mode="clip")
    return stacked
