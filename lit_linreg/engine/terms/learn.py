"""What a formula learns from the training rows: the levels of numbers, bases and knots.

Matching the labels that a formula names to the levels that a table has.
"""

import difflib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lit_linreg.engine.terms.bases import (
    Quadrature,
    Quantiles,
    knot_shares,
    spline_knots,
    spline_pieces,
)
from lit_linreg.engine.terms.expressions import Expression, from_json
from lit_linreg.engine.terms.formula import Factor, Levels, Polynomial, Spline, level_name
from lit_linreg.engine.terms.schema import MAX_TERMS, Column
from lit_linreg.errors import InputError, counted, listing


def meaning(label: str) -> str | float:
    """The same for 2 and 2.0, and for 1, true and True."""
    try:
        number = float({"true": "1", "false": "0"}.get(label.lower(), label))
    except ValueError:
        return label
    return number if abs(number) < 2**53 else label  # longer ids would round to one another


def level_hint(label: str, levels: Sequence[str]) -> str:
    by_case = {level.casefold(): level for level in levels}
    near = difflib.get_close_matches(label.casefold(), by_case, n=1)
    hint = f" Did you mean '{by_case[near[0]]}'?" if near else ""
    return f"{hint} It has {counted(len(levels), 'level')}: {listing(map(level_name, levels))}."


def with_levels(factor: Levels, levels: tuple[str, ...], shares: tuple[float, ...]) -> Levels:
    reference = levels[0]
    if factor.reference is not None:
        reference = _levels_meant(factor.reference, levels, factor.name)[0]
    return replace(factor, levels=levels, shares=shares, reference=reference)


def with_column_levels(factor: Factor, columns: Sequence[Column]) -> Factor:
    """With what has been learned of the columns of labels that it reads."""
    by_name = {column.name: column for column in columns}
    if isinstance(factor, Levels) and factor.holds == "label":
        column = by_name[factor.column]
        return with_levels(factor, column.levels, column.shares)

    def respelled(expression: Expression) -> Expression:
        if not isinstance(expression, tuple):
            return expression
        if expression[0] != "is":
            return tuple(map(respelled, expression))
        _, name, *labels = expression
        meant = (_levels_meant(label, by_name[name].levels, name) for label in labels)
        return ("is", name, *(level for levels in meant for level in levels))

    return replace(factor, value=respelled(factor.value))


def _levels_meant(label: str, levels: Sequence[str], owner: str) -> list[str]:
    if label in levels:
        return [label]
    if same := [level for level in levels if meaning(level) == meaning(label)]:
        return same
    raise InputError(
        f"--data.formula: {owner} is never '{label}' in the training rows."
        f"{level_hint(label, levels)}"
    )


Floats = NDArray[np.float64]


class _LevelLearner:
    def __init__(self, factor: Levels) -> None:
        self._factor = factor
        self._weights: dict[float, float] = defaultdict(float)

    def see(self, values: Floats, weight: Floats) -> None:
        numbers, places = np.unique(values, return_inverse=True)
        for number, total in zip(numbers.tolist(), np.bincount(places, weight), strict=True):
            self._weights[number] += float(total)
            if len(self._weights) > MAX_TERMS + 1:
                raise _mistake(
                    self._factor,
                    f"has more levels than the {MAX_TERMS:,} terms of a dense solve. Absorb "
                    "it: put its column after |, or in --data.absorb.",
                )

    def end_pass(self) -> Factor | None:
        numbers = tuple(sorted(self._weights))
        total = sum(self._weights.values())
        shares = tuple(self._weights[number] / total for number in numbers)
        levels = tuple(map(self._factor.level_of, numbers))
        return with_levels(replace(self._factor, numbers=numbers), levels, shares)


class _PolynomialLearner:
    def __init__(self, factor: Polynomial) -> None:
        self._factor = factor
        self._rule = Quadrature(factor.degree)

    def see(self, values: Floats, weight: Floats) -> None:
        self._rule.see(values)

    def end_pass(self) -> Factor | None:
        degree = self._factor.degree
        if self._rule.distinct <= degree:
            raise _mistake(
                self._factor,
                f"needs {degree + 1} different values, and the training rows have "
                f"{self._rule.distinct}. Lower the degree.",
            )
        centres, scales = self._rule.recurrence()
        return replace(self._factor, centres=centres, scales=scales)


class _SplineLearner:
    def __init__(self, factor: Spline) -> None:
        self._factor = factor
        self._quantiles = Quantiles(knot_shares(factor.df))

    def see(self, values: Floats, weight: Floats) -> None:
        self._quantiles.see(values)

    def end_pass(self) -> Factor | None:
        if not self._quantiles.end_pass():
            return None
        knots = spline_knots(self._quantiles.values)
        if knots is None:
            raise _mistake(
                self._factor,
                "has no place for its knots, as most training rows have the smallest or the "
                "largest value. Use poly(...) or C(...).",
            )
        pieces = from_json(spline_pieces(knots).tolist())
        return replace(self._factor, knots=tuple(knots.tolist()), pieces=pieces)


Learner = _LevelLearner | _PolynomialLearner | _SplineLearner


def learner_of(factor: Factor) -> Learner | None:
    """Show it the values with `see`, in passes, until `end_pass` returns the finished factor.

    As in R, the rows' weights do not shape a basis.
    """
    if isinstance(factor, Levels) and factor.holds != "label":
        return _LevelLearner(factor)
    if isinstance(factor, Polynomial) and not factor.raw:
        return _PolynomialLearner(factor)
    return _SplineLearner(factor) if isinstance(factor, Spline) else None


def _mistake(factor: Factor, why: str) -> InputError:
    return InputError(f"--data.formula: {factor.name} {why}")
