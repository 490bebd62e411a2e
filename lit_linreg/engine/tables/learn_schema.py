"""Learning a table's schema from its training rows, or checking a table against a model's schema.

The schema holds the levels of the labels, each level's fraction of the rows, and the means that
fill in missing values. A formula's factors, such as `poly(x, 3)`, `ns(x, 4)` or `C(x)`, also learn
a basis, knots or levels. All of this comes from the training rows alone, so that nothing about the
held-out rows leaks into the fit.
"""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Floats, Indices, Mask
from lit_linreg.engine.linalg.ranks import Ranks, collect_shares
from lit_linreg.engine.tables.absorbed_margins import Margin, MarginSearch
from lit_linreg.engine.tables.cells.column_parser import ColumnParser
from lit_linreg.engine.tables.cells.labels import Spelling, merged_spellings, sorted_levels
from lit_linreg.engine.tables.chunk_expressions import ChunkCells, evaluate_or_refuse, factor_codes
from lit_linreg.engine.tables.class_target import class_notes, learn_classes
from lit_linreg.engine.tables.learn_factors import Learner, learner_of, with_column_levels
from lit_linreg.engine.tables.readers.header import name_key
from lit_linreg.engine.tables.roles import Role
from lit_linreg.engine.tables.scan import ScannedTable
from lit_linreg.engine.tables.split import Partition
from lit_linreg.engine.tables.totals import Totals
from lit_linreg.engine.terms.classes import check_class_count, rare_class_notes
from lit_linreg.engine.terms.combinations import MAX_KEY, Combinations, keys_of
from lit_linreg.engine.terms.decisions import Evaluator
from lit_linreg.engine.terms.fixed_effects import unseen_levels
from lit_linreg.engine.terms.formula import (
    MAX_WIDE_TERMS,
    MISSING_LEVEL,
    UNSEEN,
    Factor,
    Formula,
    Levels,
    level_name,
    list_widest,
)
from lit_linreg.engine.terms.schema import Column, Schema
from lit_linreg.engine.terms.tensor_expressions import columns_in
from lit_linreg.errors import InputError, Note, counted, listing

# The number of rows with each level that the training rows lack, by factor and level.
UnseenLevels = dict[str, dict[str, int]]


def learn_schema(
    table: ScannedTable, partition: Partition, ranks: Ranks
) -> tuple[Schema, list[Note]]:
    """Learn the schema from the training rows, and return it with notes on its levels and formula.

    `ranks` share the reading of the rows, and all of them must call this function.
    """
    plan = table.plan
    target = plan.class_target
    if target is not None:
        check_class_count(target.name, len(table.counts.labels[target.name]))
    shares = collect_shares(ranks, lambda: _sum_training_rows(table, partition, ranks))
    columns = [
        _learn_column(parser, [share[parser.name] for share in shares], plan.missing == "mean")
        for parser in plan.features
    ]
    schema = _make_schema(table, columns)
    if target is not None:
        weights = sum(
            (share[target.name].label_weights.counter() for share in shares), Counter[str]()
        )
        schema = schema.with_classes(learn_classes(plan.source, target, weights))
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

    label_weights: Totals = field(default_factory=Totals)
    total: float = 0.0
    weight: float = 0.0


def _sum_training_rows(
    table: ScannedTable, partition: Partition, ranks: Ranks
) -> dict[str, _FeatureSums]:
    """Return each feature's sums over the training rows in this rank's chunks.

    The sums of a feature that needs neither levels nor a mean are left at zero. A target of classes
    is summed as a feature of labels is.
    """
    plan = table.plan
    parsers = [*plan.features, *plan.targets] if plan.has_classes else plan.features
    sums = {parser.name: _FeatureSums() for parser in parsers}
    summed = [each for each in parsers if each.kind == "label" or plan.missing == "mean"]
    if not summed:
        return sums
    names = list(dict.fromkeys(parser.name for parser in [*summed, *plan.weight_parsers]))
    for chunk, positions, row in table.read(names, "Finding levels and means", ranks):
        train = positions[partition.members(row)["train"]]
        weight = np.zeros(chunk.size)
        weight[train] = 1 if plan.weight is None else plan.weight.values(chunk)[train]
        for parser in summed:
            feature = sums[parser.name]
            if parser.kind == "label":
                feature.label_weights.add_labels(parser.labels(chunk), weight)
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
    label_weights = Counter[str]()
    for share in shares:
        label_weights.update(share.label_weights.counter())
        sums.total += share.total
        sums.weight += share.weight
    if parser.kind == "label":
        weights = merged_spellings(label_weights, parser.day_first)
        levels = sorted_levels(weights)
        total_weight = weights.total()
        fractions = tuple(weights[level] / total_weight for level in levels)
        return Column(parser.name, "label", levels=levels, shares=fractions)
    if parser.vector is not None:
        return Column(parser.name, width=parser.vector.width, entry_name=parser.vector.entry_name)
    mean = sums.total / (sums.weight or 1) if fill else None
    return Column(parser.name, parser.kind, fill=mean, day_first=parser.day_first)


def _make_schema(table: ScannedTable, columns: list[Column]) -> Schema:
    """Return the schema with these features. Its formula, if any, has yet to be learned."""
    plan = table.plan
    target_names = [parser.name for parser in plan.targets]
    if plan.formula is not None:
        target_names = [target.name for target in plan.formula.targets]
    roles = (Role.ABSORB, Role.UNIT, Role.TIME)
    parsers = [*(each for role in roles for each in plan.parsers[role]), *plan.value_parsers]
    return Schema(
        columns=tuple(columns),
        targets=tuple(target_names),
        sample_weight=None if plan.weight is None else plan.weight.name,
        cluster=",".join(plan.clusters) or None,
        notations={each.name: each.notation for each in parsers},
        absorbed=tuple(plan.absorbed),
        pairs=tuple(plan.absorbed_pairs),
        computes_weight=plan.weight is not None and plan.weight.is_computed,
        formula=plan.formula,
        where=None if plan.where is None else plan.where.text,
        other_columns=tuple(_other_columns(table)),
        separator=plan.source.separator,
        timeline=None if plan.panel is None else plan.panel.timeline,
    )


def _other_columns(table: ScannedTable) -> Iterator[Column]:
    """Yield the schema's `other_columns`. A later entry for a column overrides an earlier one."""
    plan = table.plan
    for parser in plan.parsers[Role.ABSORB]:
        if table.id_columns[parser.name].are_dates:
            yield Column(parser.name, "date")
    compared = [plan.target_levels, *(each.levels for each in (plan.where, plan.weight) if each)]
    computed_targets = plan.targets if plan.formula is not None or plan.has_classes else []
    roles = (Role.FILTER, Role.WEIGHT_INPUT, Role.TIME)
    for parser in [*computed_targets, *(each for role in roles for each in plan.parsers[role])]:
        levels = {
            level for each in compared if parser.name in each for level in each[parser.name].levels
        }
        yield Column(
            parser.name,
            parser.kind,
            day_first=None if parser.kind == "label" else parser.day_first,
            levels=tuple(sorted(levels)),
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
        self._rows_by_value: dict[str, Totals] = defaultdict(Totals)
        self._unused_references: list[str] = []
        self._single_level_factors: list[str] = []

    def learn(self, partition: Partition) -> Formula:
        """Return the formula with its factors and column means learned from the training rows.

        One pass is enough, except for the quantiles at which a spline places its knots, and the
        combinations of a wide formula's crosses.
        """
        levels = self._formula.levels
        named = {name for name, factor in levels.items() if factor.reference is not None}
        factors = {
            factor.name: with_column_levels(factor, self._schema.columns, self._table.plan.labels)
            for factor in self._formula.factors
        }
        learners = {}
        for name, factor in factors.items():
            learner = learner_of(factor, self._table.plan.allows_wide)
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
        self._formula = replace(self._formula, absorbed_margins=self._margins(partition, named))
        self._formula = replace(self._formula, combinations=self._combinations(partition))
        self._unused_references = sorted(named - self._formula.reference_levels.keys())
        self._single_level_factors = [
            name for name, factor in self._formula.levels.items() if len(factor.levels) == 1
        ]
        return self._formula

    def check(self) -> None:
        """Evaluate a formula that has already been learned, in every used row."""
        for cells, evaluator, _ in self._read(self._table.plan.names, "Checking the formula"):
            self._evaluate_factors(cells, evaluator)

    def unseen_levels(self) -> UnseenLevels:
        """Count the rows whose level no training row has, in factors computed from numbers."""
        unseen = {}
        for factor in self._formula.computed_levels:
            rows = self._rows_by_value[factor.name].counter(int)
            values = sorted(rows.keys() - set(factor.numbers))
            unseen[factor.name] = {factor.level_of(value): rows[value] for value in values}
        return unseen

    def notes(self) -> list[Note]:
        """Return notes on factors with only one level, and on references that change nothing."""
        notes = []
        if self._single_level_factors:
            message = (
                "These factors have only one level in the training rows, so they have no effect: "
                f"{listing(self._single_level_factors)}."
            )
            notes.append(Note("constant", message))
        if self._unused_references:
            message = (
                f"The reference level that you named for {listing(self._unused_references)} is not "
                "used. As in R, every level gets a term when no other term represents the "
                "reference. To compare with the reference, write a * C(b, reference) instead of "
                "a:C(b, reference)."
            )
            notes.append(Note("reference_unused", message))
        return notes

    def _first_pass(self, partition: Partition, learners: dict[str, Learner]) -> dict[str, float]:
        """Check every used row, and show the training rows to the learners.

        Returns the weighted training mean of each feature that holds numbers or dates. That of a
        column which only `is.na` reads is never used, and is given as 0. A column that only
        `ifelse` reads may have missing values, and its mean is of the others.
        """
        sums = {column.name: 0.0 for column in self._schema.columns if column.kind != "label"}
        total_weights = dict.fromkeys(sums, 0.0)
        for cells, evaluator, row in self._read(self._table.plan.names, "Learning the formula"):
            values = self._evaluate_factors(cells, evaluator)
            train = partition.members(row)["train"]
            weight = self._weights(cells)[train]
            for name, learner in learners.items():
                learner.see(values[name][train], weight)
            for name in sums.keys() - self._formula.optional_columns:
                column = evaluator.evaluate(("column", name))[train]
                present_weight = weight
                if name in self._formula.conditional_columns:
                    present_weight = np.where(np.isnan(column), 0.0, weight)
                    column = np.nan_to_num(column)
                sums[name] += float((present_weight * column).sum())
                total_weights[name] += float(present_weight.sum())
        return {name: total / (total_weights[name] or 1) for name, total in sums.items()}

    def _quantile_pass(
        self, partition: Partition, learners: dict[str, Learner], factors: dict[str, Factor]
    ) -> None:
        """Show the training rows again, unweighted, to the learners that seek quantiles."""
        columns = [column for name in learners for column in columns_in(factors[name].value)]
        for _, evaluator, row in self._read(list(dict.fromkeys(columns)), "Placing the knots"):
            train = partition.members(row)["train"]
            for name, learner in learners.items():
                values = evaluator.evaluate(factors[name].value)[train]
                learner.see(values, np.ones_like(values))

    def _margins(self, partition: Partition, named: set[str]) -> tuple[Margin, ...]:
        """Return the formula's `absorbed_margins`, which takes a pass if there may be any."""
        groups = [self._table.groups[name] for name in self._table.plan.absorbed]
        search = MarginSearch(self._formula, named, groups)
        if search.is_needed:
            for cells, evaluator, row in self._read(self._table.plan.names, "Learning the formula"):
                search.see(cells, evaluator, train=partition.members(row)["train"])
        return search.absorbed_margins()

    def _combinations(self, partition: Partition) -> dict[str, Combinations]:
        """Return the formula's `combinations`, which takes a pass if a ridge would make it wide."""
        crosses = self._formula.crosses
        will_be_refused = self._formula.is_wide and not self._table.plan.allows_wide
        if will_be_refused or not crosses or not replace(self._formula, every_level=True).is_wide:
            return {}
        level_counts = {name: [len(each.levels) for each in crosses[name]] for name in crosses}
        _refuse_unnumbered_crosses(level_counts)
        factors = {factor.name: factor for cross in crosses.values() for factor in cross}
        columns = dict.fromkeys(
            name for each in factors.values() for name in columns_in(each.value)
        )
        keys = {name: Totals() for name in crosses}
        for cells, evaluator, row in self._read(list(columns), "Finding the combinations"):
            train = partition.members(row)["train"]
            codes = {
                name: factor_codes(factor, cells, evaluator)[train]
                for name, factor in factors.items()
            }
            for name, cross in crosses.items():
                cross_codes = [codes[factor.name] for factor in cross]
                keys[name].add_numbers(keys_of(cross_codes, level_counts[name]))
            _refuse_too_many_combinations({name: each.least_count for name, each in keys.items()})
        return {name: Combinations.of(each.numbers()) for name, each in keys.items()}

    def _read(
        self, names: list[str], description: str
    ) -> Iterator[tuple[ChunkCells, Evaluator, Indices]]:
        """Yield each chunk's used rows, an evaluator that fills in means, and the row numbers."""
        plan = self._table.plan
        levels = self._table.level_codes(self._schema) | dict(plan.target_levels)
        for chunk, positions, row in self._table.read(names, description):
            cells = ChunkCells(plan.value_parsers, levels, chunk, positions)
            yield cells, Evaluator(cells, self._schema.fills), row

    def _weights(self, cells: ChunkCells) -> Floats:
        weight = self._table.plan.weight
        return (
            np.ones(cells.size) if weight is None else weight.values(cells.chunk)[cells.positions]
        )

    def _evaluate_factors(self, cells: ChunkCells, evaluator: Evaluator) -> dict[str, NDArray[Any]]:
        """Check the targets, and return the checked values of each factor that is not a label.

        This also counts the rows of each computed level that may be unseen.
        """
        has_targets = bool(self._table.plan.targets)
        checked = partial(
            evaluate_or_refuse, evaluator=evaluator, cells=cells, can_filter=has_targets
        )
        if has_targets and self._schema.classes is None:
            for target in self._formula.targets:
                checked(target.name, target.value)
        values = {}
        for factor in self._formula.factors:
            if not (isinstance(factor, Levels) and factor.holds == "label"):
                values[factor.name] = checked(factor.name, factor.value)
        for factor in self._formula.computed_levels:
            values[factor.name] = evaluator.level_values(factor)
            counted_values = values[factor.name]
            if factor.levels:
                counted_values = counted_values[evaluator.level_codes(factor) == UNSEEN]
            rows = self._rows_by_value[factor.name]
            # The cap bounds the memory, even for a column of ids.
            if rows.least_count < self._table.plan.max_labels(factor.column):
                rows.add_numbers(counted_values)
        return values


def _refuse_unnumbered_crosses(level_counts: dict[str, list[int]]) -> None:
    """Refuse a cross whose possible combinations are too many for each to have a key."""
    for name, counts in level_counts.items():
        if math.prod(counts) > MAX_KEY:
            raise InputError(
                f"--data.formula: the levels of {name} can be combined in over {MAX_KEY:.0e} ways. "
                "Put fewer columns in the interaction, or join some of them into one column of "
                "labels."
            )


def _refuse_too_many_combinations(counts: dict[str, int]) -> None:
    if sum(counts.values()) > MAX_WIDE_TERMS:
        raise InputError(
            f"--data.formula makes at least {sum(counts.values()):,} terms, but a fit allows at "
            f"most {MAX_WIDE_TERMS:,}. The most terms come from {list_widest(counts)}."
        )


def _level_notes(
    table: ScannedTable, schema: Schema, unseen_in_formula: UnseenLevels
) -> list[Note]:
    """Return notes on labels that look like mistakes, and on levels that no training row has.

    `unseen_in_formula` has the unseen levels of the factors that a formula computes from numbers.
    """
    label_rows = table.counts.labels
    notes = []
    for column in schema.labels:
        notes += Spelling.of(sorted(label_rows[column.name])).notes(column.name)

    merged = [each.name for each in schema.labels if _looks_merged(label_rows[each.name])]
    if merged:
        message = (
            f"The labels in {listing(merged)} may come from merged cells: each occurs once, and "
            "most cells are empty. If a label also applies to the rows below it, copy it into "
            "those rows."
        )
        notes.append(Note("merged_cells", message))

    levels_by_column = {column.name: column.levels for column in schema.labels}
    classes = schema.classes
    if classes is not None and table.plan.has_classes:
        levels_by_column[classes.name] = classes.labels
        notes += class_notes(classes.name, table.class_codes(classes), label_rows[classes.name])
        if table.plan.for_fit:
            notes += rare_class_notes(classes.name, label_rows[classes.name])

    alike = [
        f"{name} ({' / '.join(spellings)})"
        for name, levels in levels_by_column.items()
        for spellings in _similar_levels(levels)
    ]
    if alike:
        message = (
            "Labels that differ only in letter case, spacing, a final dot or leading zeros are "
            f"treated as separate levels: {listing(alike)}."
        )
        notes.append(Note("labels_differ_in_case", message))

    unseen = dict(unseen_in_formula)
    factors = schema.effective_formula.levels.values()
    with_terms = {factor.column for factor in factors if factor.holds == "label"}
    for name, levels in table.level_codes(schema).items():
        if name in with_terms:
            labels = list(label_rows[name])
            is_unseen = levels.find(labels) == UNSEEN
            unseen[name] = {label: label_rows[name][label] for label in compress(labels, is_unseen)}
    descriptions = [
        f"{name} ({counted(sum(rows.values()), 'row')}: {listing(map(level_name, rows), 3)})"
        for name, rows in unseen.items()
        if rows
    ]
    return [*notes, *unseen_levels(descriptions)]


def _similar_levels(levels: Sequence[str]) -> list[list[str]]:
    """Return the sets of levels that differ only in case, spacing, a last dot or leading zeros."""
    by_key = defaultdict(list)
    for level in compress(levels, _may_be_similar(levels)):
        by_key[_similarity_key(level)].append(level)
    return [spellings for spellings in by_key.values() if len(spellings) > 1]


def _similarity_key(level: str) -> str:
    key = name_key(unicodedata.normalize("NFKC", level)).rstrip(".")
    return key.zfill(32) if key.isdigit() else key


def _may_be_similar(levels: Sequence[str]) -> Mask:
    """Return which levels may share their `_similarity_key`, which is too slow for millions.

    It compares a cruder key in Arrow. Only a level that is not plain ASCII needs the exact one.
    """
    keys = pa.array(levels, pa.large_string())
    is_unusual = pc.match_substring_regex(keys, "[^ -~]")
    exact = map(_similarity_key, keys.filter(is_unusual).to_pylist())
    keys = pc.replace_with_mask(keys, is_unusual, pa.array(exact, pa.large_string()))
    keys = pc.ascii_ltrim(pc.replace_substring_regex(pc.ascii_lower(keys), "[ _.]", ""), "0")
    codes = keys.dictionary_encode().indices.to_numpy()
    is_shared: Mask = np.bincount(codes)[codes] > 1
    return is_shared


def _looks_merged(label_rows: Counter[str]) -> bool:
    """Return whether each of several labels occurs once, and at least half the cells are empty.

    A spreadsheet's merged cells are saved that way.
    """
    counts = [rows for label, rows in label_rows.items() if label != MISSING_LEVEL]
    each_occurs_once = len(counts) == sum(counts)
    return len(counts) > 1 and each_occurs_once and label_rows[MISSING_LEVEL] >= len(counts)
