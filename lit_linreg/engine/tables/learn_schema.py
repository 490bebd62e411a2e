"""Learning a table's schema from its training rows, or checking a table against a model's schema.

The schema holds the levels of the labels, each level's fraction of the rows, and the means that
fill in missing values. A formula's factors, such as `poly(x, 3)`, `ns(x, 4)` or `C(x)`, also learn
a basis, knots or levels. All of this comes from the training rows alone, so that nothing about the
held-out rows leaks into the fit.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from lit_linreg.engine.array_types import Floats, Indices
from lit_linreg.engine.linalg.ranks import Ranks, collect_shares
from lit_linreg.engine.tables.cells.column_parser import ColumnParser
from lit_linreg.engine.tables.cells.text import LevelCodes, is_text, merged_spellings, sorted_levels
from lit_linreg.engine.tables.chunk_expressions import ChunkCells, evaluate_or_refuse
from lit_linreg.engine.tables.plan import Plan
from lit_linreg.engine.tables.readers.header import name_key
from lit_linreg.engine.tables.roles import Role
from lit_linreg.engine.tables.scan import ScannedTable
from lit_linreg.engine.tables.split import Partition
from lit_linreg.engine.terms.fixed_effects import unseen_levels
from lit_linreg.engine.terms.formula import MISSING_LEVEL, Factor, Formula, Levels, level_name
from lit_linreg.engine.terms.ids import UNSEEN
from lit_linreg.engine.terms.learn_factors import Learner, learner_of, with_column_levels
from lit_linreg.engine.terms.schema import MAX_TERMS, Column, Schema
from lit_linreg.engine.terms.tensor_expressions import CALENDAR, columns_in, walk
from lit_linreg.errors import Note, counted, listing

# The number of rows with each level that the training rows lack, by factor and level.
UnseenLevels = dict[str, dict[str, int]]

_NONZERO_UTC_OFFSET = re.compile(r":\d\d[\d:.]* ?[-+](?!00:?00)\d\d")


def learn_schema(
    table: ScannedTable, partition: Partition, ranks: Ranks
) -> tuple[Schema, list[Note]]:
    """Learn the schema from the training rows, and return it with notes on its levels and formula.

    `ranks` share the reading of the rows, and all of them must call this function.
    """
    plan = table.plan
    shares = collect_shares(ranks, lambda: _sum_training_rows(table, partition, ranks))
    columns = [
        _learn_column(parser, [share[parser.name] for share in shares], plan.missing == "mean")
        for parser in plan.features
    ]
    schema = _make_schema(plan, columns)
    if schema.formula is None:
        return schema, _level_notes(table, schema, unseen_in_formula={})
    passes = _FormulaPasses(table, schema, schema.formula)
    schema = replace(schema, formula=passes.learn(partition))
    return schema, [*_level_notes(table, schema, passes.unseen_levels()), *passes.notes()]


def check_against_schema(table: ScannedTable, schema: Schema) -> list[Note]:
    """Check a table against a fitted model's schema, and return notes such as on unseen levels.

    A row that has all its inputs is refused if the model's formula is undefined or huge in it.
    """
    if schema.formula is None:
        return _level_notes(table, schema, unseen_in_formula={})
    passes = _FormulaPasses(table, schema, schema.formula)
    passes.check()
    return [*_level_notes(table, schema, passes.unseen_levels()), *passes.notes()]


@dataclass
class _FeatureSums:
    """Weighted sums of one feature over some training rows.

    Attributes:
        label_weights: For labels, the total sample weight of the rows with each label.
        total: For numbers or dates, the weighted sum of the values that are present.
        weight: The total sample weight of those values.
    """

    label_weights: Counter[str] = field(default_factory=Counter)
    total: float = 0.0
    weight: float = 0.0


def _sum_training_rows(
    table: ScannedTable, partition: Partition, ranks: Ranks
) -> dict[str, _FeatureSums]:
    """Return each feature's sums over the training rows in this rank's chunks.

    The sums of a feature that needs neither levels nor a mean are left at zero.
    """
    plan = table.plan
    sums = {parser.name: _FeatureSums() for parser in plan.features}
    summed = [each for each in plan.features if each.kind == "label" or plan.missing == "mean"]
    if not summed:
        return sums
    names = [parser.name for parser in [*summed, *plan.parsers[Role.WEIGHT]]]
    for chunk, positions, row in table.read(names, "Finding levels and means", ranks):
        train = positions[partition.members(row)["train"]]
        weight = np.zeros(chunk.size)
        weight[train] = 1 if plan.weight is None else plan.weight.values(chunk)[train]
        for parser in summed:
            feature = sums[parser.name]
            if parser.kind == "label":
                feature.label_weights.update(parser.labels(chunk).totals(weight))
            else:
                values = parser.values(chunk)
                present = (weight > 0) & ~np.isnan(values)
                feature.total += float(weight[present] @ values[present])
                feature.weight += float(weight[present].sum())
    return sums


def _learn_column(parser: ColumnParser, shares: Sequence[_FeatureSums], fill: bool) -> Column:
    """Return a feature's entry in the schema, from `shares`, the sums of each rank.

    If `fill` is true, a column of numbers or dates gets its mean, to fill in missing values.
    """
    sums = _FeatureSums()
    for share in shares:
        sums.label_weights.update(share.label_weights)
        sums.total += share.total
        sums.weight += share.weight
    if parser.kind == "label":
        weights = merged_spellings(sums.label_weights)
        levels = sorted_levels(weights)
        total_weight = weights.total()
        fractions = tuple(weights[level] / total_weight for level in levels)
        return Column(parser.name, "label", levels=levels, shares=fractions)
    mean = sums.total / (sums.weight or 1) if fill else None
    return Column(parser.name, parser.kind, fill=mean, day_first=parser.day_first)


def _make_schema(plan: Plan, columns: list[Column]) -> Schema:
    """Return the schema with these features. Its formula, if any, has yet to be learned."""
    # The schema also records the kinds of the columns that only an expression reads.
    in_expressions = plan.parsers[Role.FILTER]
    target_names = [parser.name for parser in plan.targets]
    if plan.formula is not None:
        in_expressions = [*plan.targets, *in_expressions]
        target_names = [target.name for target in plan.formula.targets]
    return Schema(
        columns=tuple(columns),
        targets=tuple(target_names),
        sample_weight=None if plan.weight is None else plan.weight.name,
        cluster=",".join(parser.name for parser in plan.clusters) or None,
        notations={each.name: each.notation for each in [*plan.absorbed, *plan.value_parsers]},
        absorbed=tuple(parser.name for parser in plan.absorbed),
        formula=plan.formula,
        where=None if plan.where is None else plan.where.text,
        other_columns=tuple(
            Column(parser.name, parser.kind, day_first=parser.day_first)
            for parser in in_expressions
        ),
    )


class _FormulaPasses:
    """Evaluates a formula on a table's used rows, and collects what the user should be told.

    Call `learn` for a new fit or `check` for a fitted model, and then `unseen_levels` and `notes`.
    `learn` and `check` refuse a row in which the formula is undefined or huge. Every rank makes
    these passes over all the rows, so that all learn exactly the same.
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
        """Check every used row, and show the training rows to the learners.

        Returns the weighted training mean of each feature that holds numbers or dates.
        """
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
        """Yield the used rows of each chunk with missing values filled, and their row numbers."""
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


def _level_notes(
    table: ScannedTable, schema: Schema, unseen_in_formula: UnseenLevels
) -> list[Note]:
    """Return notes on labels that look like mistakes, and on levels that no training row has.

    `unseen_in_formula` has the unseen levels of the factors that a formula computes from numbers.
    """
    label_rows = table.counts.labels
    notes = []

    merged = [each.name for each in schema.labels if _looks_merged(label_rows[each.name])]
    if merged:
        message = (
            f"In {listing(merged)}, each label occurs once and most cells are empty. If a label "
            "holds for the rows below it, as in merged cells, fill it down."
        )
        notes.append(Note("merged_cells", message))

    alike = [
        f"{column.name} ({' / '.join(spellings)})"
        for column in schema.labels
        for spellings in _similar_levels(column.levels)
    ]
    if alike:
        message = (
            "Labels that differ only in case, marks or leading zeros are separate levels: "
            f"{listing(alike)}."
        )
        notes.append(Note("labels_differ_in_case", message))

    unseen = dict(unseen_in_formula)
    formula_levels = schema.effective_formula.levels
    for column in schema.labels:
        if column.name in formula_levels:
            codes = LevelCodes(column.levels)
            counts = label_rows[column.name].items()
            unseen[column.name] = {label: rows for label, rows in counts if codes[label] == UNSEEN}
    descriptions = [
        f"{name} ({counted(sum(rows.values()), 'row')}: {listing(map(level_name, rows), 3)})"
        for name, rows in unseen.items()
        if rows
    ]
    return [*notes, *unseen_levels(descriptions)]


def _similar_levels(levels: Sequence[str]) -> list[list[str]]:
    """Return the sets of levels that differ only in case, spacing, a last dot or leading zeros."""
    by_key = defaultdict(list)
    for level in levels:
        key = name_key(unicodedata.normalize("NFKC", level)).rstrip(".")
        by_key[key.zfill(32) if key.isdigit() else key].append(level)
    return [spellings for spellings in by_key.values() if len(spellings) > 1]


def _looks_merged(label_rows: Counter[str]) -> bool:
    """Return whether each of several labels occurs once, and at least half the cells are empty.

    A spreadsheet's merged cells are saved that way.
    """
    counts = [rows for label, rows in label_rows.items() if label != MISSING_LEVEL]
    each_occurs_once = len(counts) == sum(counts)
    return len(counts) > 1 and each_occurs_once and label_rows[MISSING_LEVEL] >= len(counts)
