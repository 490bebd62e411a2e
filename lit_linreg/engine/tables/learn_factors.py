"""Completing a draft formula's factors with what they learn from the training rows.

A factor that reads a column of labels takes its levels from the schema: see `with_column_levels`.
A factor that is computed from numbers needs passes over their values: see `learner_of`.
"""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.tables.cells.labels import LevelCodes
from lit_linreg.engine.tables.totals import Totals
from lit_linreg.engine.terms.bases import (
    Quadrature,
    Quantiles,
    knot_probabilities,
    spline_knots,
    spline_pieces,
)
from lit_linreg.engine.terms.formula import (
    MAX_WIDE_TERMS,
    Factor,
    Levels,
    Polynomial,
    Spline,
    level_name,
)
from lit_linreg.engine.terms.schema import MAX_TERMS, Column
from lit_linreg.engine.terms.tensor_expressions import Expression, lists_to_tuples
from lit_linreg.errors import InputError, counted, listing


class Learner(Protocol):
    """Learns one factor's levels or basis, in one or more passes over the training rows."""

    def see(self, values: Floats, weight: Floats) -> None:
        """Take the factor's values and the sample weights of some training rows, each (rows,)."""

    def end_pass(self) -> Factor | None:
        """Return the finished factor, or None if the learner needs to see all the rows again."""


def learner_of(factor: Factor, allows_wide: bool) -> Learner | None:
    """Return a learner for this factor, or None if it learns nothing from its numeric values.

    As in R, the rows' weights do not shape a polynomial or a spline basis. Unless the model
    `allows_wide`, the levels are limited to those of a dense solve.
    """
    if isinstance(factor, Levels) and factor.holds != "label":
        return _LevelLearner(factor, allows_wide)
    if isinstance(factor, Polynomial) and not factor.raw:
        return _PolynomialLearner(factor)
    if isinstance(factor, Spline):
        return _SplineLearner(factor)
    return None


def with_column_levels(
    factor: Factor, columns: Sequence[Column], labels: Mapping[str, Collection[str]]
) -> Factor:
    """Return the factor with the levels of the columns of labels that it reads.

    A factor that is such a column gets the column's levels and shares. In any other factor, a label
    in a test such as `a == 'x'` is replaced by the levels that it matches. Raise InputError if the
    training rows lack a label that the formula names. `labels` has each column's labels in all the
    rows, so that one which only other rows have is not taken for a level of the same value.
    """
    by_name = {column.name: column for column in columns}
    if isinstance(factor, Levels) and factor.holds == "label":
        column = by_name[factor.column]
        return _with_levels(factor, LevelCodes(column.levels, labels[column.name]), column.shares)

    def resolve_labels(expression: Expression) -> Expression:
        if not isinstance(expression, tuple):
            return expression
        if expression[0] != "is":
            return tuple(map(resolve_labels, expression))
        _, name, *typed = expression
        codes = LevelCodes(by_name[name].levels, labels[name])
        matches = (_matching_levels(label, codes, name) for label in typed)
        return ("is", name, *(level for levels in matches for level in levels))

    return replace(factor, value=resolve_labels(factor.value))


def level_hint(label: str, levels: Sequence[str]) -> str:
    """Return the end of a message about an unknown label: the closest level, and the levels."""
    by_folded_case = {level.casefold(): level for level in levels}
    closest = difflib.get_close_matches(label.casefold(), by_folded_case, n=1)
    hint = f" Did you mean '{by_folded_case[closest[0]]}'?" if closest else ""
    return f"{hint} It has {counted(len(levels), 'level')}: {listing(map(level_name, levels))}."


class _LevelLearner:
    """Finds the levels of a factor such as `C(x)` or `month(t)`, and each one's share of rows."""

    def __init__(self, factor: Levels, allows_wide: bool) -> None:
        self._factor = factor
        self._allows_wide = allows_wide
        self._weights = Totals()

    def see(self, values: Floats, weight: Floats) -> None:
        self._weights.add_numbers(values, weight)
        self._refuse_too_many()

    def end_pass(self) -> Factor | None:
        self._weights.merge()
        self._refuse_too_many()
        weights = self._weights.counter()
        numbers = tuple(self._weights.numbers().tolist())
        total = weights.total()
        shares = tuple(weights[number] / total for number in numbers)
        levels = tuple(map(self._factor.level_of, numbers))
        return _with_levels(replace(self._factor, numbers=numbers), LevelCodes(levels), shares)

    def _refuse_too_many(self) -> None:
        levels = self._weights.least_count
        if levels > MAX_TERMS + 1 and not self._allows_wide:
            raise _factor_error(
                self._factor,
                f"has too many levels: an ordinary (dense) fit allows at most {MAX_TERMS:,} terms. "
                "To fit them all, use --model.ridge auto, with the squared loss and no lasso. Or "
                "absorb the column: put it after |, or in --data.absorb.",
            )
        if levels > MAX_WIDE_TERMS:
            why = f"has too many levels: a fit allows at most {MAX_WIDE_TERMS:,} terms."
            raise _factor_error(self._factor, why)


class _PolynomialLearner:
    """Finds the recurrence of the orthogonal polynomials of `poly(x, degree)`, in one pass."""

    def __init__(self, factor: Polynomial) -> None:
        self._factor = factor
        self._rule = Quadrature(factor.degree)

    def see(self, values: Floats, weight: Floats) -> None:
        self._rule.update(values)

    def end_pass(self) -> Factor | None:
        degree = self._factor.degree
        if self._rule.distinct <= degree:
            raise _factor_error(
                self._factor,
                f"needs {degree + 1} different values, but the training rows have only "
                f"{self._rule.distinct}. Lower the degree.",
            )
        centres, scales = self._rule.recurrence()
        return replace(self._factor, centres=centres, scales=scales)


class _SplineLearner:
    """Finds the knots and the basis of `ns(x, df)`. The knots can take several passes."""

    def __init__(self, factor: Spline) -> None:
        self._factor = factor
        self._quantiles = Quantiles(knot_probabilities(factor.df))

    def see(self, values: Floats, weight: Floats) -> None:
        self._quantiles.update(values)

    def end_pass(self) -> Factor | None:
        if not self._quantiles.end_pass():
            return None
        knots = spline_knots(self._quantiles.values)
        if knots is None:
            raise _factor_error(
                self._factor,
                "cannot place its knots, because most training rows have the smallest or the "
                "largest value. Use poly(...) or C(...).",
            )
        pieces = spline_pieces(knots)
        if pieces is None:
            raise _factor_error(
                self._factor,
                f"has knots from {knots[0]:.3g} to {knots[-1]:.3g}, and their distances are too "
                "small or too large to cube. Multiply the values by a number that brings them near "
                "1, or take their log.",
            )
        return replace(
            self._factor, knots=tuple(knots.tolist()), pieces=lists_to_tuples(pieces.tolist())
        )


def _with_levels(factor: Levels, codes: LevelCodes, shares: tuple[float, ...]) -> Levels:
    """Return the factor with these levels. Its reference is the one it names, or else the first."""
    levels = tuple(codes.levels)
    reference = levels[0]
    if factor.reference is not None:
        reference = _matching_levels(factor.reference, codes, factor.name)[0]
    return replace(factor, levels=levels, shares=shares, reference=reference)


def _matching_levels(label: str, codes: LevelCodes, owner: str) -> list[str]:
    """Return the level that is spelled as `label`, or else all the levels with the same value.

    `owner` is the column or factor that the error names if no level matches.
    """
    matches = codes.matching(label)
    if matches:
        return matches
    raise InputError(
        f"--data.formula: no training row of {owner} has the value "
        f"'{label}'.{level_hint(label, codes.levels)}"
    )


def _factor_error(factor: Factor, why: str) -> InputError:
    return InputError(f"--data.formula: {factor.name} {why}")
