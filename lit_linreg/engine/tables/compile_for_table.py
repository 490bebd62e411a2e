"""Compiling a formula or a filter for one table, whose columns and labels give it its meaning.

`terms/language/` compiles the text, given what each column holds. This module tells it that, and
then finds the levels that the typed labels stand for.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from lit_linreg.engine.tables.cells.column_parser import ColumnParser, is_number
from lit_linreg.engine.tables.cells.dates import is_date
from lit_linreg.engine.tables.cells.labels import LevelCodes, Spelling, level_of_each
from lit_linreg.engine.tables.cells.profile import Profile
from lit_linreg.engine.tables.cells.text import value_type
from lit_linreg.engine.tables.chunk_expressions import Filter
from lit_linreg.engine.tables.learn_factors import level_hint
from lit_linreg.engine.tables.readers.source import Source
from lit_linreg.engine.tables.sample_weights import SampleWeight
from lit_linreg.engine.terms.formula import MISSING_LEVEL, Formula
from lit_linreg.engine.terms.language.compile_expression import (
    Holds,
    compile_condition,
    compile_number,
)
from lit_linreg.engine.terms.language.formula_parser import Node
from lit_linreg.engine.terms.language.uses import Use, uses_in
from lit_linreg.engine.terms.schema import MAX_TERMS, ColumnKind, Schema
from lit_linreg.engine.terms.tensor_expressions import Expression, walk
from lit_linreg.errors import InputError


def kind_for_uses(source: Source, column: str, uses: Collection[Use]) -> ColumnKind | None:
    """Return how to read a column that can be read in two ways, or None to go by its cells.

    Value labels are their codes in arithmetic. So are Stata's months, unless they are also used as
    dates. A category of numbers or of dates is those where labels would not do.
    """
    types = source.types(column)
    has_dates = all(is_date(value_type(dtype)) for dtype in types)
    if source.has_usable_codes(column):
        if has_dates and ("date" in uses or "text" in uses):
            return "date"
        return "number" if "number" in uses or "code" in uses else None
    if all(map(pa.types.is_dictionary, types)) and ("number" in uses or "date" in uses):
        if has_dates:
            return "date"
        if all(is_number(value_type(dtype)) for dtype in types):
            return "number"
    return None


@dataclass(frozen=True)
class TableCompiler:
    """Compiles a filter or weights, and finds the levels that they or the targets compare with.

    Attributes:
        source: The table.
        parsers: The parser of each column, by name.
        profiles: The profile of at least each column that the expressions read.
        trained: The schema of the fitted model, or None for a new fit.
    """

    source: Source
    parsers: Mapping[str, ColumnParser]
    profiles: Mapping[str, Profile]
    trained: Schema | None

    def filter(self, tree: Node, id_columns: Collection[str], *, is_new: bool) -> Filter:
        """Compile `--data.where`. `is_new` is false for the filter of a fitted model's own fit.

        `id_columns` are the columns whose groups are told apart by their spelling.
        """
        parsers, holds = self._columns_in(tree, id_columns, is_new=is_new)
        condition = compile_condition(tree, holds)
        return Filter(
            text=tree.text.typed,
            condition=condition,
            parsers=parsers,
            levels=self.compared_levels([condition], "--data.where", is_new=is_new),
        )

    def sample_weight(self, tree: Node, id_columns: Collection[str]) -> SampleWeight:
        """Compile the expression of `--data.sample_weight`. `id_columns` are as for `filter`."""
        is_new = self.trained is None
        parsers, holds = self._columns_in(tree, id_columns, is_new=is_new)
        value = compile_number(tree, holds)
        if value.holds == "date":
            raise tree.mistake("this is a date, and a weight has to be a number.")
        return SampleWeight(
            name=tree.text.typed,
            parsers=parsers,
            expression=value.expression,
            levels=self.compared_levels([value.expression], tree.text.flag, is_new=is_new),
        )

    def compared_levels(
        self, expressions: Iterable[Expression], flag: str, *, is_new: bool
    ) -> dict[str, LevelCodes]:
        """Return the levels that matter to the expressions' tests of labels, by column.

        They are the levels that the tests name, and any others of the same value. Whether 7 stands
        for 07 depends on the whole column, so it is settled here and not chunk by chunk.

        Args:
            expressions: A filter's condition, or a formula's targets.
            flag: The option that they came from.
            is_new: Whether they are used for the first time. A label that the column never holds
                is then refused, as a likely slip. Otherwise the levels of the fit still hold.
        """
        typed: dict[str, list[str]] = defaultdict(list)
        for expression in expressions:
            for operation, *operands in walk(expression):
                if operation == "is":
                    typed[operands[0]] += operands[1:]
        stored = {} if is_new else self._stored_levels()

        levels = {}
        for column, labels in typed.items():
            present = sorted(self.profiles[column].labels)
            if is_new:
                _refuse_absent_labels(column, labels, present, flag)
            relevant = stored.get(column) or self._levels_like(column, labels)
            parser = self.parsers[column]
            levels[column] = LevelCodes(
                relevant, present, day_first=parser.day_first, is_exact=parser.is_exact or is_new
            )
        return levels

    def branch_levels(self, formula: Formula | None) -> dict[str, LevelCodes]:
        """Return the levels with which to decide the branches of the factors' `ifelse`, by column.

        They tell which rows can be used, so a new fit needs them before it has learned any levels.
        """
        if formula is None or not formula.conditional_columns:
            return {}
        if self.trained is not None:
            return {
                each.name: LevelCodes(each.levels, day_first=self.parsers[each.name].day_first)
                for each in self.trained.labels
            }
        return self.compared_levels(formula.expressions, "--data.formula", is_new=True)

    def _columns_in(
        self, tree: Node, id_columns: Collection[str], *, is_new: bool
    ) -> tuple[list[ColumnParser], dict[str, Holds]]:
        """Return the parser and the type of each column that a filter or the weights read.

        The parsers are copies, so that such an expression cannot change how a column is fitted.
        """
        if not is_new:
            id_columns = self._stored_levels().keys()
        parsers = []
        for name, uses in uses_in(tree).items():
            parser = self.parsers[name]
            kind = kind_for_uses(self.source, name, uses) or parser.kind
            parsers.append(replace(parser, kind=kind, is_exact=parser.is_exact or is_new))
        holds = {each.name: self._holds(each, is_id=each.name in id_columns) for each in parsers}
        return parsers, holds

    def _stored_levels(self) -> dict[str, tuple[str, ...]]:
        """Return the `compared_levels` of the model's fit, by column."""
        columns = () if self.trained is None else self.trained.other_columns
        return {column.name: column.levels for column in columns if column.levels}

    def _holds(self, parser: ColumnParser, *, is_id: bool) -> Holds:
        """Return the type that a column has in a filter."""
        kind = parser.kind
        profile = self.profiles[parser.name]
        if self.source.has_codes(parser.name):
            has_labels = profile.as_labels and self.source.has_usable_codes(parser.name)
            return "coded" if has_labels and kind == "number" else kind
        if profile.as_labels and profile.has_only_numerals:
            return "numerals"
        if is_id and kind == "number" and profile.labels:
            return "ids"
        return kind

    def _levels_like(self, column: str, typed: Sequence[str]) -> tuple[str, ...]:
        """Return the column's levels that have the value of one of the `typed` labels."""
        batches: Iterable[Sequence[str]] = [sorted(self.profiles[column].labels)]
        if len(self.profiles[column].labels) > MAX_TERMS:  # The profile has not kept them all.
            chunks = self.source.chunks([column], "Looking at the columns")
            batches = (self.parsers[column].labels(chunk).names for chunk in chunks)
        found = {MISSING_LEVEL}
        for labels in batches:
            codes = LevelCodes(labels, is_exact=False)
            found.update(level for label in typed for level in codes.matching(label))
        spellings = sorted(found)
        return tuple(sorted(set(level_of_each(spellings, Spelling.of(spellings)))))


def _refuse_absent_labels(
    column: str, typed: Sequence[str], present: Sequence[str], flag: str
) -> None:
    """Refuse a typed label that matches none of those that are `present` in the column.

    A misspelt label would otherwise go unnoticed: `sex != 'Male'` is true of every row if the file
    says `male`. A column with more than `MAX_TERMS` labels is not checked, as its profile has not
    kept them all.
    """
    if len(present) > MAX_TERMS:
        return
    codes = LevelCodes([*present, MISSING_LEVEL])
    for label in typed:
        if not codes.matching(label):
            raise InputError(
                f"{flag}: no row of {column} has the value '{label}'.{level_hint(label, present)}"
            )
