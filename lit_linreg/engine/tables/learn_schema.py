"""Learning a table's schema from its training rows, or checking a table against a model's schema.

Levels, their shares and the means that fill gaps come from the training rows alone, so that nothing
about the held-out rows leaks into the fit.
"""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lit_linreg.engine.linalg.ranks import Ranks, collect_shares
from lit_linreg.engine.tables.cells.column_parser import ColumnParser
from lit_linreg.engine.tables.cells.labels import LevelCodes, merged_spellings, sorted_levels
from lit_linreg.engine.tables.learn_formula import FormulaPasses, UnseenLevels
from lit_linreg.engine.tables.plan import Plan
from lit_linreg.engine.tables.readers.header import name_key
from lit_linreg.engine.tables.roles import Role
from lit_linreg.engine.tables.scan import ScannedTable
from lit_linreg.engine.tables.split import Partition
from lit_linreg.engine.terms.fixed_effects import UNSEEN, unseen_levels
from lit_linreg.engine.terms.formula import MISSING_LEVEL, level_name
from lit_linreg.engine.terms.schema import Column, Schema
from lit_linreg.errors import Note, counted, listing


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
    passes = FormulaPasses(table, schema, schema.formula)
    schema = replace(schema, formula=passes.learn(partition))
    return schema, [*_level_notes(table, schema, passes.unseen_levels()), *passes.notes()]


def check_against_schema(table: ScannedTable, schema: Schema) -> list[Note]:
    """Check a table against a fitted model's schema, and return notes such as on unseen levels.

    A row in which the model's formula has no value is refused.
    """
    if schema.formula is None:
        return _level_notes(table, schema, unseen_in_formula={})
    passes = FormulaPasses(table, schema, schema.formula)
    passes.check()
    return [*_level_notes(table, schema, passes.unseen_levels()), *passes.notes()]


@dataclass
class _FeatureSums:
    """Weighted sums of one feature over some training rows.

    Attributes:
        label_weights: For labels, the total weight of the rows with each label.
        total: For numbers or dates, the weighted sum of the values that are present.
        weight: The total weight of those values.
    """

    label_weights: Counter[str] = field(default_factory=Counter)
    total: float = 0.0
    weight: float = 0.0


def _sum_training_rows(
    table: ScannedTable, partition: Partition, ranks: Ranks
) -> dict[str, _FeatureSums]:
    """Sum this rank's share of the training rows, for the features that need levels or a mean."""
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


def _learn_column(parser: ColumnParser, shares: Sequence[_FeatureSums], fills_gaps: bool) -> Column:
    """Return a feature's entry in the schema, from the sums of every rank."""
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
    mean = sums.total / (sums.weight or 1) if fills_gaps else None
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
    for column in schema.labels:
        if schema.formula is None or column.name in schema.formula.levels:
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
