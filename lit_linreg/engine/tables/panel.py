"""Placing a table's rows in time, by the columns of `--data.time` and `--data.unit`.

A `Panel` knows the unit and the period of every row of the input, whatever their order and before
any row is left out. A single series is a panel of one unit. It is held in memory, and each rank
builds it for itself.

`Panel.add_lags` shifts columns by some periods and gives them to the `Source`. Later steps read
them like any other column, and only ask the panel which rows have no earlier row to take them from.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from lit_linreg.engine.array_types import Floats, Indices, Integers, Mask
from lit_linreg.engine.tables.cells.column_parser import ColumnParser
from lit_linreg.engine.tables.cells.text import decoded, says_missing
from lit_linreg.engine.tables.groups import Groups, lacks_id, read_groups
from lit_linreg.engine.tables.periods import find_step, step_notes, ticks_of
from lit_linreg.engine.tables.readers.chunk import CellError, Chunk, ChunkKey, cell_text
from lit_linreg.engine.tables.readers.source import Source
from lit_linreg.engine.tables.readers.virtual_columns import HeldColumn
from lit_linreg.engine.tables.roles import Role
from lit_linreg.engine.terms.tensor_expressions import LONG_INTEGER
from lit_linreg.engine.terms.timeline import Lag, Step, Timeline
from lit_linreg.errors import InputError, Note, listing

# This stands for the unit, the time or the earlier row of a row that has none.
ABSENT = -1
_ACTIVITY = "Finding the periods"


@dataclass(frozen=True, kw_only=True)
class Panel:
    """The unit and the period of every row of a table.

    Attributes:
        timeline: The columns of times and units, the step, and the lags that have been added.
        starts: The number of the table's rows that precede each chunk.
        unit: Each row's unit as a code from 0, or `ABSENT`, shaped (rows,).
        time: The index of each row's time among the `ticks`, or `ABSENT`, shaped (rows,).
        ticks: The distinct times in rising order, as whole numbers on the scale of the step.
        has_lags: Whether each row has all the earlier rows that those lags need, shaped (rows,).
        notes: What to tell the user about how the periods and the units are told apart.
    """

    timeline: Timeline
    starts: dict[ChunkKey, int]
    unit: Integers
    time: Indices
    ticks: Integers
    has_lags: Mask
    notes: list[Note]

    @classmethod
    def read(
        cls, source: Source, time: ColumnParser, unit: ColumnParser | None, step: Step | None
    ) -> Self:
        """Read the times and the units, and refuse a unit that has a period twice.

        `step` is that of a fitted model. For a new fit it is None, and is found from the times.
        """
        starts = {}
        pieces = [np.empty(0)]
        rows = 0
        for chunk in source.chunks([time.name], _ACTIVITY):
            starts[chunk.file, chunk.first] = rows
            pieces.append(_times(time, chunk))
            rows += chunk.size
        index, times = pd.factorize(np.concatenate(pieces), sort=True)  # NaN gets the index -1.
        if not len(times):
            raise InputError(f"{source.name} has no values in '{time.name}' (--data.time).")
        step = step or find_step(times, are_dates=time.kind == "date")
        # Under a fitted model's step, several of the table's times may fall in one period.
        ticks, tick_of_time = np.unique(ticks_of(times, step), return_inverse=True)
        units, unit_notes = _read_units(source, unit, rows)
        panel = cls(
            timeline=Timeline(time=time.name, unit=None if unit is None else unit.name, step=step),
            starts=starts,
            unit=units,
            time=np.append(tick_of_time, ABSENT)[index],
            ticks=ticks,
            has_lags=np.ones(rows, dtype=bool),
            notes=[*step_notes(time.name, times, step), *unit_notes],
        )
        panel._refuse_repeats(source)
        return panel

    def add_lags(self, source: Source, lags: Mapping[Lag, ColumnParser]) -> Self:
        """Shift these columns in `source`, and return a panel that knows which rows have them all.

        Until then, the source gives the cells of a lag's column under the name of the lag.
        """
        if not lags:
            return self
        rows, keys = self._in_order()
        has_lags = self.has_lags.copy()
        for periods in {lag.periods for lag in lags}:
            earlier = self._earlier_rows(rows, keys, periods)
            has_lags &= earlier != ABSENT
            indices = pa.array(earlier, mask=earlier == ABSENT)
            for lag in (each for each in lags if each.periods == periods):
                cells, codes = _whole_column(source, lag, lags[lag])
                shifted = HeldColumn(
                    cells=cells.take(indices),
                    codes=None if codes is None else codes.take(indices),
                    starts=self.starts,
                )
                source.hold(lag.name, shifted)
        return replace(self, timeline=replace(self.timeline, lags=tuple(lags)), has_lags=has_lags)

    def rows_of(self, chunk: Chunk) -> slice:
        """Return where a chunk's rows are among all the rows of the table."""
        start = self.starts[chunk.file, chunk.first]
        return slice(start, start + chunk.size)

    def periods(self, chunk: Chunk, positions: Indices) -> Integers:
        """Return the periods of some used rows of a chunk, counted from 0 at the table's first."""
        ticks = self.ticks[self.time[self.rows_of(chunk)][positions]]
        periods: Integers = (ticks - self.ticks[0]) // self.timeline.step.size
        return periods

    def units(self, chunk: Chunk, positions: Indices) -> Integers:
        """Return the codes of the units of some used rows of a chunk."""
        return self.unit[self.rows_of(chunk)][positions]

    def unplaced(self, chunk: Chunk) -> dict[str, Mask]:
        """Return which of a chunk's rows lack their time, and which their unit, by the column."""
        rows = self.rows_of(chunk)
        lacking = {self.timeline.time: self.time[rows] == ABSENT}
        if self.timeline.unit is not None:
            lacking[self.timeline.unit] = self.unit[rows] == ABSENT
        return lacking

    def lacks_lag(self, chunk: Chunk) -> Mask:
        """Return which of a chunk's rows lack an earlier row that one of the lags needs."""
        return ~self.has_lags[self.rows_of(chunk)]

    def count_periods(self, rows: Indices) -> int:
        """Return the number of distinct periods among some used rows of the table."""
        return int(np.count_nonzero(np.bincount(self.time[rows])))

    def _in_order(self) -> tuple[Indices, Integers]:
        """Return the rows that have a unit and a time, sorted by those, and their rising keys."""
        rows = np.flatnonzero((self.unit != ABSENT) & (self.time != ABSENT))
        keys = self.unit[rows] * len(self.ticks) + self.time[rows]
        order = np.argsort(keys)
        return rows[order], keys[order]

    def _earlier_rows(self, rows: Indices, keys: Integers, periods: int) -> Indices:
        """Return for each row the row of its unit so many periods earlier, or `ABSENT`.

        `rows` and `keys` are those of `_in_order`. Searching in that order suits the CPU's cache.
        """
        earlier_time = _find(self.ticks, self.ticks - periods * self.timeline.step.size)
        time = keys % len(self.ticks)
        wanted = np.where(earlier_time[time] == ABSENT, ABSENT, keys - time + earlier_time[time])
        earlier = np.full(len(self.time), ABSENT)
        earlier[rows] = np.append(rows, ABSENT)[_find(keys, wanted)]
        return earlier

    def _refuse_repeats(self, source: Source) -> None:
        rows, keys = self._in_order()
        repeats = np.flatnonzero(np.diff(keys) == 0)
        if not len(repeats):
            return
        timeline = self.timeline
        pair = np.sort(rows[keys == keys[repeats[0]]])[:2]
        first, second = self._describe_rows(source, pair)
        advice = "If the table holds several series, name their column in --data.unit."
        if timeline.unit is not None:
            advice = "Keep one of the rows, or check --data.time and --data.unit."
        raise InputError(
            f"Two rows of one series are in the same period: {first}, and {second}. A period is a "
            f"step of {timeline.step}. {advice}"
        )

    def _describe_rows(self, source: Source, rows: Indices) -> Iterator[str]:
        """Yield the place of each of these rows of the table, with its unit and its time."""
        names = self.timeline.columns
        for chunk in source.chunks(names, _ACTIVITY):
            span = self.rows_of(chunk)
            for row in rows[(rows >= span.start) & (rows < span.stop)] - span.start:
                cells = (f"{name} {cell_text(chunk.columns[name][row].as_py())}" for name in names)
                yield f"{chunk.file}, {chunk.describe_row(row)}, with {' and '.join(cells)}"


def _find(rising: Integers, wanted: Integers) -> Indices:
    """Return the index in `rising` of each of the `wanted` values, or `ABSENT`."""
    indices = np.searchsorted(rising, wanted).clip(max=len(rising) - 1)
    return np.where(rising[indices] == wanted, indices, ABSENT)


def _whole_column(
    source: Source, lag: Lag, parser: ColumnParser
) -> tuple[pa.Array, pa.Array | None]:
    """Return the unshifted cells of a lag in all the rows, and any `Chunk.codes` of theirs.

    Chunks of different types are joined as the numbers that they hold, or else as text.
    """
    # The cells are parsed before they are shifted, so that an error names a bad cell's own place.
    name = lag.column
    parser = replace(parser, name=name)
    chunks = [chunk.renamed(lag.name, name) for chunk in source.chunks([lag.name], "Taking lags")]
    cells = [decoded(chunk.columns[name]) for chunk in chunks]
    codes = [chunk.codes[name] for chunk in chunks if name in chunk.codes]
    values = [] if parser.kind == "label" else [parser.values(chunk) for chunk in chunks]
    if len({piece.type for piece in cells}) == 1 and len(codes) in (0, len(chunks)):
        whole_codes = [piece.cast(pa.float64()) for piece in codes]
        return pa.concat_arrays(cells), pa.concat_arrays(whole_codes) if codes else None
    if parser.kind == "number":
        return pa.array(np.concatenate(values)), None
    return pa.concat_arrays([piece.cast(pa.string()) for piece in cells]), None


def _times(parser: ColumnParser, chunk: Chunk) -> Floats:
    """Return a chunk's dates or whole numbers, with NaN where missing, and refuse anything else."""
    if parser.kind == "date":
        return parser.values(chunk)
    why = (
        "is not a period (--data.time). A period must be a whole number or a date, such as 2024-01 "
        "or 2024-01-31, and its column must not be read as labels."
    )
    try:
        times = replace(parser, kind="number").values(chunk)
    except CellError as error:
        raise chunk.cell_error(parser.name, error.row, why) from None
    is_unusable = (np.floor(times) < times) | (np.abs(times) >= LONG_INTEGER)
    if is_unusable.any():
        raise chunk.cell_error(parser.name, int(is_unusable.argmax()), why)
    return times


def _read_units(
    source: Source, parser: ColumnParser | None, rows: int
) -> tuple[Integers, list[Note]]:
    """Return the `Panel.unit` of a table of so many rows, and notes on ids that look alike."""
    if parser is None:
        return np.zeros(rows, dtype=np.int64), []

    def every_row() -> Iterator[tuple[Chunk, Indices]]:
        chunks = source.chunks([parser.name], _ACTIVITY)
        return ((chunk, np.arange(chunk.size)) for chunk in chunks)

    groups = read_groups(parser, every_row(), Role.UNIT)
    pieces = []
    for chunk, positions in every_row():
        codes = groups.encode(chunk, positions)
        if groups.missing:
            codes = np.where(lacks_id(parser, groups.missing, chunk), ABSENT, codes)
        pieces.append(codes)
    return np.concatenate(pieces, dtype=np.int64), _unit_notes(groups)


def _unit_notes(groups: Groups) -> list[Note]:
    """Return the notes on a column of units, with that on ids such as NA reworded for series."""
    notes = [note for note in groups.notes if note.code != "level_named_missing"]
    if len(notes) == len(groups.notes):
        return notes
    texts = groups.ids.texts
    names = [text for text in texts[says_missing(texts.tolist())] if text not in groups.missing]
    if not names:
        return notes
    message = (
        f"In {groups.parser.name}, {listing(names)} is treated as the name of a unit. If it means "
        "missing, declare it with --data.na_values."
    )
    return [*notes, Note("unit_named_missing", message)]
