"""What a formula learns from the training rows: the levels of numbers, bases and knots."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lit_linreg.errors import InputError
from lit_linreg.terms.bases.polynomial import Quadrature
from lit_linreg.terms.bases.quantiles import Quantiles
from lit_linreg.terms.bases.spline import knot_shares, spline_knots, spline_pieces
from lit_linreg.terms.expressions import from_json
from lit_linreg.terms.factors import Factor, Levels, Polynomial, Spline
from lit_linreg.terms.labels import with_levels
from lit_linreg.terms.schema import MOST_TERMS

Floats = NDArray[np.float64]


class _LevelLearner:
    def __init__(self, factor: Levels) -> None:
        self._factor = factor
        self._weights: dict[float, float] = defaultdict(float)

    def see(self, values: Floats, weight: Floats) -> None:
        numbers, places = np.unique(values, return_inverse=True)
        for number, total in zip(numbers.tolist(), np.bincount(places, weight), strict=True):
            self._weights[number] += float(total)
            if len(self._weights) > MOST_TERMS + 1:
                raise _mistake(
                    self._factor,
                    f"has more levels than the {MOST_TERMS:,} terms of a dense solve. Absorb "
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
