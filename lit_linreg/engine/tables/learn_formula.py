"""The passes that a formula adds: checking it on every row, and learning from the training rows.

Every rank makes them over all the rows, so that all learn exactly the same.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from lit_linreg.engine.tables.cells.labels import is_text
from lit_linreg.engine.tables.cells.parser import Floats
from lit_linreg.engine.tables.encode import ScannedTable
from lit_linreg.engine.tables.expressions import ChunkCells, defined_values
from lit_linreg.engine.tables.split import Indices
from lit_linreg.engine.terms.expressions import CALENDAR, columns_in, walk
from lit_linreg.engine.terms.formula import Factor, Formula, Levels
from lit_linreg.engine.terms.learn import Learner, learner_of, with_column_levels
from lit_linreg.engine.terms.schema import MAX_TERMS, Schema
from lit_linreg.errors import Note, listing

_OFFSET = re.compile(r":\d\d[\d:.]* ?[-+](?!00:?00)\d\d")


class FormulaPasses:
    def __init__(self, table: ScannedTable, schema: Schema, formula: Formula) -> None:
        self._table = table
        self._schema = schema
        self._formula = formula
        self._made_labels = [each for each in formula.levels.values() if each.holds != "label"]
        self._rows: dict[str, Counter[float]] = defaultdict(Counter)  # of each of their values
        self._in_utc: set[str] = set()
        self._single: list[str] = []  # the labels that were learned to have one level

    def check(self) -> None:
        """For a formula that has been learned."""
        for cells, _ in self._cells(self._table.plan.names, "Checking the formula"):
            self._checked_values(cells)

    def learn(self) -> Formula:
        """Checks it too."""
        formula, columns = self._formula, self._schema.columns
        factors = {each.name: with_column_levels(each, columns) for each in formula.factors}
        learners = {name: made for name in factors if (made := learner_of(factors[name]))}
        means = self._first_pass(learners)
        while True:
            for name in list(learners):
                if (finished := learners[name].end_pass()) is not None:
                    factors[name] = finished
                    del learners[name]
            if not learners:
                break
            self._further_pass(learners, factors)
        self._formula = replace(formula, factors=tuple(factors.values()), means=means)
        self._single = [name for name, f in self._formula.levels.items() if len(f.levels) == 1]
        return self._formula

    def unseen(self) -> dict[str, dict[str, int]]:
        """For each factor, the rows of each level that it made and the training rows lack."""
        return {
            factor.name: {
                factor.level_of(number): self._rows[factor.name][number]
                for number in sorted(self._rows[factor.name].keys() - set(factor.numbers))
            }
            for factor in self._formula.levels.values()
            if factor.holds != "label"
        }

    def notes(self) -> list[Note]:
        notes = []
        if self._in_utc:
            message = (
                f"The times in {listing(sorted(self._in_utc))} have an offset, so their calendar "
                "and hours are those of UTC. For local ones, write the times without an offset."
            )
            notes.append(Note("calendar_in_utc", message))
        if self._single:
            message = f"Only one level in the training rows, so no effect: {listing(self._single)}."
            notes.append(Note("constant", message))
        return notes

    def _first_pass(self, learners: dict[str, Learner]) -> dict[str, float]:
        """Returns the means of the columns."""
        table = self._table
        sums = {each.name: 0.0 for each in self._schema.columns if each.kind != "label"}
        total_weight = 0.0
        for cells, row in self._cells(table.plan.names, "Learning the formula"):
            values = self._checked_values(cells)
            train = self._training(row)
            weight = self._weights(cells)[train]
            for name, learner in learners.items():
                learner.see(values[name][train], weight)
            for name in sums:
                sums[name] += float((weight * cells.value(("column", name))[train]).sum())
            total_weight += float(weight.sum())
        return {name: total / total_weight for name, total in sums.items()}

    def _further_pass(self, learners: dict[str, Learner], factors: dict[str, Factor]) -> None:
        """Only quantiles need one, and they need no weights."""
        names = {column: None for name in learners for column in columns_in(factors[name].value)}
        for cells, row in self._cells(list(names), "Placing the knots"):
            train = self._training(row)
            for name, learner in learners.items():
                values = cells.value(factors[name].value)[train]
                learner.see(values, np.ones_like(values))

    def _cells(self, names: list[str], doing: str) -> Iterator[tuple[ChunkCells, Indices]]:
        """The used rows of each chunk, and their numbers among all that are used."""
        table = self._table
        fills = {each.name: each.fill for each in self._schema.columns if each.fill is not None}
        for chunk, chosen, row in table.select(names, range(table.found.used), doing):
            yield ChunkCells(table.plan.readings, chunk, chosen, fills), row

    def _training(self, row: Indices) -> Indices:
        return self._table.segments.members(row)["train"]

    def _weights(self, cells: ChunkCells) -> Floats:
        weight = self._table.plan.weight
        return (
            np.ones(len(cells.chosen)) if weight is None else cells.value(("column", weight.name))
        )

    def _checked_values(self, cells: ChunkCells) -> dict[str, Floats]:
        """Of the factors that are computed from numbers."""
        scored = bool(self._table.plan.targets)
        for target in self._formula.targets if scored else ():
            defined_values(target.name, target.value, cells, filtered=True)
        values = {}
        for factor in self._formula.factors:
            if isinstance(factor, Levels) and factor.holds == "label":
                continue
            values[factor.name] = defined_values(factor.name, factor.value, cells, filtered=scored)
            for part in walk(factor.value):
                dates = columns_in(part) if part[0] in CALENDAR else []
                self._in_utc.update(
                    name for name in dates if _has_offset(cells.chunk.columns[name])
                )
        for factor in self._made_labels:
            if len(self._rows[factor.name]) < 2 * MAX_TERMS:  # bounded, even for a column of ids
                numbers, counts = np.unique(values[factor.name], return_counts=True)
                self._rows[factor.name].update(
                    dict(zip(numbers.tolist(), counts.tolist(), strict=True))
                )
        return values


def _has_offset(times: pa.Array) -> bool:
    """From UTC. Of text, the first cells of a chunk are enough to show it."""
    if is_text(times.type):
        return any(_OFFSET.search(cell or "") for cell in times[:100].to_pylist())
    return pa.types.is_timestamp(times.type) and times.type.tz not in (None, "UTC", "+00:00")
