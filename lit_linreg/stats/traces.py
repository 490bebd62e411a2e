"""What a fit keeps for its summary, its figures and influence.csv. It is not in results.json."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lit_linreg.stats.scores import Array

EXTREMES = 10  # a sample has this many rows from each end of the values that are drawn


@dataclass(frozen=True)
class InfluenceTable:
    """Every training row, in the order of the input."""

    row: NDArray[np.int64]  # (rows,) its place there, from 1
    residual: Array  # (rows, targets)
    leverage: Array  # (rows,)
    cooks_distance: Array  # (rows, targets)


@dataclass(frozen=True)
class Sample:
    """Rows of one split, in the order of the input: all, or evenly spaced ones and the extremes."""

    split: str
    x: Array  # (rows,) the model's only column, or else the first term
    y: Array  # (rows, targets)
    weight: Array  # (rows,)
    analytic: Array  # (rows, targets) predictions
    model: Array
    row: Array  # (rows,) place among the rows used
    leverage: Array  # (rows,) zero where it was not computed
    even: NDArray[np.bool_]  # (rows,) false for a row that is here only for being extreme
    y_mean: Array  # (targets,) of the whole split
    mean_weight: float  # likewise


@dataclass(frozen=True)
class Curve:
    """The first target's predictions along the model's only column."""

    column: str
    x: Array
    analytic: Array
    model: Array


@dataclass(frozen=True)
class PenaltyTrace:
    alphas: Array
    weights: Array  # (alphas, terms) of the first target
    scores: Array  # (alphas,)
    criterion: str


@dataclass(frozen=True)
class Traces:
    train: Sample
    held_out: Sample | None
    gaps: Array  # at the start and after each epoch
    converged_gap: float
    path: Array  # (epochs + 1, 2) the first weight and bias likewise
    x_mean: Array
    x_spread: Array
    curvature: float  # the first weight's penalty is curvature * weight^2
    penalty: PenaltyTrace | None
    groups: dict[str, range]  # the places among the terms of each column's, or each product's
    originals: list[str | None]  # for each target, the column that it is the logarithm of
    curve: Curve | None = None
    influence: InfluenceTable | None = None
