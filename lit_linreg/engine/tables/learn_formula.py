"""The passes over a table that a formula needs: to check it in every row, and to learn its factors.

A factor such as `poly(x, 3)`, `ns(x, 4)` or `C(x)` learns its basis, knots or levels from the
training rows. Every rank makes these passes over all the rows, so that all learn exactly the same.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from lit_linreg.engine.tables.cells.column_parser import Floats
from lit_linreg.engine.tables.cells.text import is_text
from lit_linreg.engine.tables.chunk_expressions import ChunkCells, evaluate_or_refuse
from lit_linreg.engine.tables.scan import ScannedTable
from lit_linreg.engine.tables.split import Indices, Partition
from lit_linreg.engine.terms.expressions import CALENDAR, columns_in, walk
from lit_linreg.engine.terms.formula import Factor, Formula, Levels
from lit_linreg.engine.terms.learn import Learner, learner_of, with_column_levels
from lit_linreg.engine.terms.schema import MAX_TERMS, Schema
from lit_linreg.errors import Note, listing

# The number of rows with each level that the training rows lack, by factor and level.
UnseenLevels = dict[str, dict[str, int]]

_NONZERO_UTC_OFFSET = re.compile(r":\d\d[\d:.]* ?[-+](?!00:?00)\d\d")


class FormulaPasses:
    """Evaluates a formula on a table's used rows, and collects what the user should be told.

    Call `learn` for a new fit or `check` for a fitted model, and then `unseen_levels` and `notes`.
    Both refuse a row in which the formula has no value.
    """

    def __init__(self, table: ScannedTable, schema: Schema, formula: Formula) -> None:
        self._table = table
        self._schema = schema
        self._formula = formula
        self._rows_by_value: dict[str, Counter[float]] = defaultdict(Counter)
        self._columns_with_offset: set[str] = set()
        self._single_level_factors: list[str] = []

    def learn(self, partition: Partition) -> Formula:
        """Return the formula with its factors and column means learned from the training rows.

        One pass is enough, except for the quantiles at which a spline places its knots.
        """
        factors = {
            factor.name: with_column_levels(factor, self._schema.columns)
            for factor in self._formula.factors
        }
        learners = {}
        for name, factor in factors.items():
            learner = learner_of(factor)
            if learner is not None:
                learners[name] = learner

        means = self._first_pass(partition, learners)
        while True:
            for name in list(learners):
                finished = learners[name].end_pass()
                if finished is not None:
                    factors[name] = finished
                    del learners[name]
            if not learners:
                break
            self._quantile_pass(partition, learners, factors)

        self._formula = replace(self._formula, factors=tuple(factors.values()), means=means)
        self._single_level_factors = [
            name for name, factor in self._formula.levels.items() if len(factor.levels) == 1
        ]
        return self._formula

    def check(self) -> None:
        """Evaluate a formula that has already been learned, in every used row."""
        for cells, _ in self._read(self._table.plan.names, "Checking the formula"):
            self._evaluate_factors(cells)

    def unseen_levels(self) -> UnseenLevels:
        """Count the rows whose level no training row has, in factors computed from numbers."""
        unseen = {}
        for factor in self._computed_levels:
            rows = self._rows_by_value[factor.name]
            values = sorted(rows.keys() - set(factor.numbers))
            unseen[factor.name] = {factor.level_of(value): rows[value] for value in values}
        return unseen

    def notes(self) -> list[Note]:
        """Return notes on calendar functions applied in UTC, and on factors with only one level."""
        notes = []
        if self._columns_with_offset:
            message = (
                f"The times in {listing(sorted(self._columns_with_offset))} have an offset, so "
                "their calendar and hours are those of UTC. For local ones, write the times "
                "without an offset."
            )
            notes.append(Note("calendar_in_utc", message))
        if self._single_level_factors:
            message = (
                "Only one level in the training rows, so no effect: "
                f"{listing(self._single_level_factors)}."
            )
            notes.append(Note("constant", message))
        return notes

    @property
    def _computed_levels(self) -> list[Levels]:
        """The factors whose levels are computed from numbers or dates, such as `C(year)`."""
        return [factor for factor in self._formula.levels.values() if factor.holds != "label"]

    def _first_pass(self, partition: Partition, learners: dict[str, Learner]) -> dict[str, float]:
        """Check every row, show the training rows to the learners, and return the column means."""
        sums = {column.name: 0.0 for column in self._schema.columns if column.kind != "label"}
        total_weight = 0.0
        for cells, row in self._read(self._table.plan.names, "Learning the formula"):
            values = self._evaluate_factors(cells)
            train = partition.members(row)["train"]
            weight = self._weights(cells)[train]
            for name, learner in learners.items():
                learner.see(values[name][train], weight)
            for name in sums:
                sums[name] += float((weight * cells.evaluate(("column", name))[train]).sum())
            total_weight += float(weight.sum())
        return {name: total / total_weight for name, total in sums.items()}

    def _quantile_pass(
        self, partition: Partition, learners: dict[str, Learner], factors: dict[str, Factor]
    ) -> None:
        """Show the training rows again, unweighted, to the learners that seek quantiles."""
        columns = [column for name in learners for column in columns_in(factors[name].value)]
        for cells, row in self._read(list(dict.fromkeys(columns)), "Placing the knots"):
            train = partition.members(row)["train"]
            for name, learner in learners.items():
                values = cells.evaluate(factors[name].value)[train]
                learner.see(values, np.ones_like(values))

    def _read(self, names: list[str], description: str) -> Iterator[tuple[ChunkCells, Indices]]:
        """Yield the used rows of each chunk with their gaps filled, and their row numbers."""
        parsers = self._table.plan.value_parsers
        fills = {each.name: each.fill for each in self._schema.columns if each.fill is not None}
        for chunk, positions, row in self._table.read(names, description):
            yield ChunkCells(parsers, chunk, positions, fills), row

    def _weights(self, cells: ChunkCells) -> Floats:
        weight = self._table.plan.weight
        if weight is None:
            return np.ones(len(cells.positions))
        return cells.evaluate(("column", weight.name))

    def _evaluate_factors(self, cells: ChunkCells) -> dict[str, Floats]:
        """Check the targets, and return the checked values of each factor that is not a label.

        This also records the columns whose times have a UTC offset, and counts the computed levels.
        """
        has_targets = bool(self._table.plan.targets)
        if has_targets:
            for target in self._formula.targets:
                evaluate_or_refuse(target.name, target.value, cells, can_filter=True)
        values = {}
        for factor in self._formula.factors:
            if isinstance(factor, Levels) and factor.holds == "label":
                continue
            values[factor.name] = evaluate_or_refuse(
                factor.name, factor.value, cells, can_filter=has_targets
            )
            for name in _calendar_columns(factor):
                if _has_utc_offset(cells.chunk.columns[name]):
                    self._columns_with_offset.add(name)
        for factor in self._computed_levels:
            rows = self._rows_by_value[factor.name]
            if len(rows) < 2 * MAX_TERMS:  # The cap bounds the memory, even for a column of ids.
                distinct, counts = np.unique(values[factor.name], return_counts=True)
                rows.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
        return values


def _calendar_columns(factor: Factor) -> list[str]:
    """Return the columns to which a factor applies a calendar function, such as `weekday`."""
    calls = [part for part in walk(factor.value) if part[0] in CALENDAR]
    return [name for call in calls for name in columns_in(call)]


def _has_utc_offset(times: pa.Array) -> bool:
    """Return whether the times are in a zone other than UTC. Text is judged by its first cells."""
    if is_text(times.type):
        return any(_NONZERO_UTC_OFFSET.search(cell or "") for cell in times[:100].to_pylist())
    return pa.types.is_timestamp(times.type) and times.type.tz not in (None, "UTC", "+00:00")
